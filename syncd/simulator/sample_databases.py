"""The made-up contacts, appointments and tasks of the demo's legacy handheld."""

from datetime import UTC, datetime

from syncd.wince.databases import Database, Property, Record, ValueType
from syncd.wince.win32 import to_filetime

_COMPANY, _WORK_PHONE, _MOBILE_PHONE, _EMAIL = 0x3A16, 0x3A08, 0x3A1C, 0x4083
_SUBJECT, _LOCATION, _START, _MINUTES, _TYPE = 0x0037, 0x4208, 0x420D, 0x4213, 0x4215
_REMINDER_MINUTES, _REMINDER_ON, _REMINDER_SOUND = 0x4501, 0x4503, 0x4509
_DUE, _DONE = 0x4105, 0x410F
_ALL_DAY, _TIMED = 1, 2

_Fields = dict[int, str | int | datetime]

_RECORDS: dict[str, list[_Fields]] = {
    "Contacts Database": [
        {_COMPANY: "Site office", _WORK_PHONE: "+44 20 7946 0000", _EMAIL: "site@example.org"},
        {_COMPANY: "Café on the pier", _MOBILE_PHONE: "+44 7700 900000"},
    ],
    "Appointments Database": [
        {
            _SUBJECT: "Survey the north pier",
            _LOCATION: "Gate 2",
            _START: datetime(2004, 3, 1, 9, tzinfo=UTC),
            _MINUTES: 90,
            _TYPE: _TIMED,
            _REMINDER_ON: 1,
            _REMINDER_MINUTES: 15,
            _REMINDER_SOUND: "Alarm1.wav",
        },
        {
            _SUBJECT: "Stocktaking",
            _START: datetime(2004, 3, 5, tzinfo=UTC),
            _MINUTES: 1,
            _TYPE: _ALL_DAY,
        },
    ],
    "Tasks Database": [
        {_SUBJECT: "Charge the spare battery", _DUE: datetime(2004, 3, 2, tzinfo=UTC)},
        {_SUBJECT: "Order labels", _DONE: 1},
    ],
}


def sample_databases() -> list[Database]:
    return [
        Database(name, records=tuple(map(_record, records))) for name, records in _RECORDS.items()
    ]


def _record(fields: _Fields) -> Record:
    return Record(0, tuple(_property(id, value) for id, value in fields.items()))


def _property(id: int, value: str | int | datetime) -> Property:
    if isinstance(value, datetime):
        return Property(id, ValueType.FILETIME, to_filetime(value.timestamp()))
    return Property(id, ValueType.TEXT if isinstance(value, str) else ValueType.I32, value)
