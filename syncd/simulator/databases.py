"""The handheld's databases, the file that keeps them, the calls about them, and samples."""

from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from syncd.simulator.handles import Handles
from syncd.simulator.host_folders import SavedPart, fold
from syncd.wince.databases import (
    MAX_NAME_CHARS,
    MAX_SORT_ORDERS,
    Database,
    Property,
    Record,
    ValueType,
    encode_properties,
    from_document,
    to_document,
)
from syncd.wince.rapi import calls, results
from syncd.wince.win32 import CallFailed, Error, to_filetime

_ADVANCES_ON_READ = 1
_SETS_TYPE, _SETS_SORT_ORDERS = 2, 4


@dataclass(eq=False)
class StoredDatabase:
    """`schema` has no records; they are in `records`, by id and in the order of their creation."""

    oid: int
    schema: Database
    records: dict[int, tuple[Property, ...]] = field(default_factory=dict)

    @property
    def whole(self) -> Database:
        return self.schema._replace(records=tuple(Record(*one) for one in self.records.items()))


class Databases(SavedPart):
    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.stored: list[StoredDatabase] = []
        self._last_oid = 0x2001000

    def new_oid(self) -> int:
        self._last_oid += 1
        return self._last_oid

    def find(self, name: str) -> StoredDatabase | None:
        return next((one for one in self.stored if fold(one.schema.name) == fold(name)), None)

    def add(self, database: Database) -> StoredDatabase:
        """A record whose id is 0 gets a new one."""
        self._last_oid = max([self._last_oid, *(record.oid for record in database.records)])
        records = {oid or self.new_oid(): properties for oid, properties in database.records}
        self.stored.append(StoredDatabase(self.new_oid(), database._replace(records=()), records))
        self.unsaved = True
        return self.stored[-1]

    def _restore(self, document: Any) -> None:
        for database in document["databases"]:
            self.add(from_document(database))

    def _document(self) -> dict[str, Any]:
        return {"databases": [to_document(one.whole) for one in self.stored]}


@dataclass
class _Search:
    oids: deque[int]


@dataclass
class _Cursor:
    database: StoredDatabase
    unread: deque[int]
    advances: bool


@dataclass
class DatabaseCalls:
    """Each method answers the call that it is named after."""

    databases: Databases
    handles: Handles

    def find_all_databases(self, call: calls.FindAllDatabases) -> list[results.DatabaseInfo]:
        return [_describe(database) for database in self._of_type(call.type)]

    def find_first_database(self, call: calls.FindFirstDatabase) -> int:
        return self.handles.add(_Search(deque(one.oid for one in self._of_type(call.type))))

    def find_next_database(self, call: calls.FindNextDatabase) -> int:
        if not (oids := self.handles.get(call.handle, _Search).oids):
            raise CallFailed(Error.NO_MORE_ITEMS)
        return oids.popleft()

    def oid_get_info(self, call: calls.OidGetInfo) -> results.DatabaseInfo:
        return _describe(self._with_oid(call.oid))

    def create_database(self, call: calls.CreateDatabase) -> int:
        name = call.name[:MAX_NAME_CHARS]
        if not name or len(call.sort_orders) > MAX_SORT_ORDERS:
            raise CallFailed(Error.INVALID_PARAMETER)
        if self.databases.find(name):
            raise CallFailed(Error.ALREADY_EXISTS)
        return self.databases.add(Database(name, call.type, call.sort_orders)).oid

    def set_database_info(self, call: calls.SetDatabaseInfo) -> None:
        database = self._with_oid(call.oid)
        if call.info.flags & _SETS_TYPE:
            database.schema = database.schema._replace(type=call.info.type)
        if call.info.flags & _SETS_SORT_ORDERS:
            database.schema = database.schema._replace(sort_orders=call.info.sort_orders)
        self.databases.unsaved = True

    def open_database(self, call: calls.OpenDatabase) -> results.OpenedDatabase:
        found = self._with_oid(call.oid) if call.oid else self.databases.find(call.name or "")
        if found is None:
            raise CallFailed(Error.FILE_NOT_FOUND)
        cursor = _Cursor(found, deque(found.records), bool(call.flags & _ADVANCES_ON_READ))
        return results.OpenedDatabase(self.handles.add(cursor), found.oid)

    def read_record_props(self, call: calls.ReadRecordProps) -> Record:
        cursor = self.handles.get(call.handle, _Cursor)
        while cursor.unread and cursor.unread[0] not in cursor.database.records:
            cursor.unread.popleft()
        if not cursor.unread:
            raise CallFailed(Error.NO_MORE_ITEMS)
        oid = cursor.unread.popleft() if cursor.advances else cursor.unread[0]
        return Record(oid, cursor.database.records[oid])

    def write_record_props(self, call: calls.WriteRecordProps) -> int:
        records = self.handles.get(call.handle, _Cursor).database.records
        if call.oid and call.oid not in records:
            raise CallFailed(Error.INVALID_PARAMETER)
        oid = call.oid or self.databases.new_oid()
        merged = {(one.id, one.type): one for one in (*records.get(oid, ()), *call.properties)}
        records[oid] = tuple(merged.values())
        self.databases.unsaved = True
        return oid

    def delete_record(self, call: calls.DeleteRecord) -> None:
        if self.handles.get(call.handle, _Cursor).database.records.pop(call.oid, None) is None:
            raise CallFailed(Error.INVALID_PARAMETER)
        self.databases.unsaved = True

    def _of_type(self, wanted: int) -> list[StoredDatabase]:
        return [one for one in self.databases.stored if wanted in (0, one.schema.type)]

    def _with_oid(self, oid: int) -> StoredDatabase:
        for database in self.databases.stored:
            if database.oid == oid:
                return database
        raise CallFailed(Error.INVALID_PARAMETER)


def _describe(database: StoredDatabase) -> results.DatabaseInfo:
    schema, records = database.schema, database.records.values()
    return results.DatabaseInfo(
        schema.name,
        database.oid,
        schema.flags,
        schema.type,
        records=len(records) & 0xFFFF,
        size=sum(len(encode_properties(properties)) for properties in records),
        sort_orders=schema.sort_orders,
    )


_COMPANY, _WORK_PHONE, _MOBILE_PHONE, _EMAIL = 0x3A16, 0x3A08, 0x3A1C, 0x4083
_SUBJECT, _LOCATION, _START, _MINUTES, _TYPE = 0x0037, 0x4208, 0x420D, 0x4213, 0x4215
_REMINDER_MINUTES, _REMINDER_ON, _REMINDER_SOUND = 0x4501, 0x4503, 0x4509
_DUE, _DONE = 0x4105, 0x410F
_ALL_DAY, _TIMED = 1, 2

_Fields = dict[int, str | int | datetime]

_SAMPLES: dict[str, list[_Fields]] = {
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
    """The made-up contacts, appointments and tasks of the demo's legacy handheld."""
    return [
        Database(name, records=tuple(map(_record, records))) for name, records in _SAMPLES.items()
    ]


def _record(fields: _Fields) -> Record:
    return Record(0, tuple(_property(id, value) for id, value in fields.items()))


def _property(id: int, value: str | int | datetime) -> Property:
    if isinstance(value, datetime):
        return Property(id, ValueType.FILETIME, to_filetime(value.timestamp()))
    return Property(id, ValueType.TEXT if isinstance(value, str) else ValueType.I32, value)
