"""The kinds of record, their fields, and the code page of their notes.

The command's help imports this, so it imports no converter.
"""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from enum import StrEnum
from typing import Self, TypeVar

from syncd.util.text import WrongEncoding, well_formed
from syncd.wince.databases import Property, Record, ValueType
from syncd.wince.registry_values import KeyPath, RegistryValue

CATEGORIES = 0x4005
NOTE_TEXT = 0x1000
NOTE_BLOB = 0x0017

_NO_DATE = datetime(4501, 1, 1, tzinfo=UTC)
_EPOCH = datetime(1601, 1, 1, tzinfo=UTC)
_FURTHEST_EAST = timedelta(hours=13, minutes=45)
# These times in UTC are midnight on both sides of the date line.
_SHARED_MIDNIGHTS = {
    time(10): "such dates are a day early if the handheld's zone is UTC+14",
    time(11): "such dates are a day late if the handheld's zone is UTC-11",
}
_RICH_NOTE = b"{\\pwi"
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f]")
_INTEGERS = (ValueType.I16, ValueType.I32, ValueType.U16, ValueType.U32, ValueType.BOOL)
_NAMES = {
    0x0001: "the time zone of a recurrence",
    0x0016: "category numbers or ink",
    NOTE_BLOB: "a note in ink or rich text",
    0x0026: "priority",
    0x0030: "attendees",
    0x0067: "the id that Outlook uses",
    0x4015: "recurrence",
    0x4028: "project",
    0x4501: "reminder time",
    0x4503: "reminder",
    0x4509: "reminder sound",
    0x450A: "reminder options",
}

Value = TypeVar("Value")

NLS_KEY = KeyPath.parse(r"HKLM\nls")

# A language is the low ten bits of a locale's id. One that has several scripts is listed by locale.
_LANGUAGES = {
    "cp874": "1e",
    "cp932": "11",
    "cp936": "804 1004",
    "cp949": "12",
    "cp950": "404 c04 1404",
    "cp1250": "05 0e 15 18 1b 1c 24 41a 81a",
    "cp1251": "02 19 22 23 2f c1a",
    "cp1252": "03 06 07 09 0a 0b 0c 0f 10 13 14 16 1d 21 2d",
    "cp1253": "08",
    "cp1254": "1f",
    "cp1255": "0d",
    "cp1256": "01 20 29",
    "cp1257": "25 26 27",
    "cp1258": "2a",
}
_CODE_PAGES = {int(id, 16): page for page, ids in _LANGUAGES.items() for id in ids.split()}


class Kind(StrEnum):
    CONTACTS = "contacts"
    CALENDAR = "calendar"
    TASKS = "tasks"

    @property
    def noun(self) -> str:
        return {"contacts": "contact", "calendar": "appointment", "tasks": "task"}[self]

    @property
    def database_name(self) -> str:
        return f"{self.noun.title()}s Database"


class Fields:
    """One record's fields. It notes which are read, so that the others can be reported."""

    def __init__(self, record: Record, code_page: str | None = None) -> None:
        self._record, self._code_page = record, code_page
        self._unread = set(record.properties)
        # Each doubt that only the user can settle, with the value that was written.
        self.guesses: dict[str, str] = {}

    def with_values(self, *values: Property) -> Self:
        """A copy in which these properties take the place of any with the same id."""
        replaced = {one.id for one in values}
        kept = (one for one in self._record.properties if one.id not in replaced)
        copy = type(self)(Record(self._record.oid, (*values, *kept)), self._code_page)
        self._unread.update(values)
        copy._unread = self._unread
        return copy

    def unmapped(self) -> set[str]:
        """The names of the fields that hold something and have not been read."""
        return {
            f"{_NAMES.get(one.id, 'unknown field')} ({one.id:#06x})"
            for one in self._unread
            if one.value
        }

    def text(self, id: int) -> str:
        found = self._take(id, ValueType.TEXT)
        return _plain(found) if isinstance(found, str) else ""

    def number(self, id: int) -> int | None:
        found = self._take(id, *_INTEGERS)
        return found if isinstance(found, int) else None

    def choice(self, id: int, meanings: dict[int, Value]) -> Value | None:
        """What the number means. One with no known meaning counts as not read."""
        found = self._find(id, *_INTEGERS)
        if found and isinstance(found.value, int) and found.value in meanings:
            self._unread.discard(found)
            return meanings[found.value]
        return None

    def blob(self, id: int) -> bytes:
        found = self._take(id, ValueType.BLOB)
        return found if isinstance(found, bytes) else b""

    def moment(self, id: int) -> datetime | None:
        found = self._find(id, ValueType.FILETIME)
        if not (found and isinstance(found.value, int) and found.value):
            return None
        since_epoch = timedelta(seconds=found.value // 10**7)
        if since_epoch <= _NO_DATE - _EPOCH:
            self._unread.discard(found)
        return _EPOCH + since_epoch if since_epoch < _NO_DATE - _EPOCH else None

    def day(self, id: int) -> date | None:
        """A date is stored as midnight: either as it is, or converted to UTC from local time."""
        if (moment := self.moment(id)) is None:
            return None
        could_be_midnight = moment.minute % 15 == 0 and not moment.second
        day = (moment + _FURTHEST_EAST * could_be_midnight).date()
        if doubt := _SHARED_MIDNIGHTS.get(moment.time()):
            self.guesses[doubt] = str(day)
        return day

    def categories(self) -> list[str]:
        return [name for part in self.text(CATEGORIES).split(",") if (name := part.strip())]

    def note(self) -> str:
        texts = [self.text(NOTE_TEXT), self._blob_note()]
        return "\n".join(dict.fromkeys(filter(None, texts)))

    def _blob_note(self) -> str:
        found = self._find(NOTE_BLOB, ValueType.BLOB)
        if not (found and isinstance(found.value, bytes)) or found.value.startswith(_RICH_NOTE):
            return ""
        # A byte 3 pads the text to an even length.
        data = found.value.rstrip(b"\0\3")
        if b"\0" in data:
            return ""
        try:
            text = data.decode(self._code_page or "ascii")
        except UnicodeError:
            raise WrongEncoding(
                f"is not {self._code_page} text"
                if self._code_page
                else "is in an unknown code page",
                "Name the handheld's code page with --encoding: 1252 for Western languages, 1250"
                " for Central European ones, 1251 for Cyrillic, 932 for Japanese.",
            ) from None
        self._unread.discard(found)
        return _plain(text)

    def _find(self, id: int, *types: int) -> Property | None:
        matches = (one for one in self._record.properties if one.id == id and one.type in types)
        return next(matches, None)

    def _take(self, id: int, *types: int) -> int | str | bytes | None:
        if found := self._find(id, *types):
            self._unread.discard(found)
        return found.value if found else None


def _plain(text: str) -> str:
    """Neither vCard nor iCalendar can hold a control character, other than a tab or newline."""
    return _CONTROLS.sub(" ", re.sub("\r\n?", "\n", well_formed(text)))


def code_page_of(nls_values: Mapping[str, RegistryValue | None]) -> str | None:
    """The code page of notes, by the values in `NLS_KEY`. None if it is not known.

    Microsoft's "NLS Registry Settings" for Windows CE says that DefaultLCID is the locale, and
    that DefaultACP overrides its code page.
    """
    contents = {name.lower(): value.content for name, value in nls_values.items() if value}
    if "defaultacp" in contents:
        page = f"cp{contents['defaultacp']!r}"
        return page if page in _LANGUAGES else None
    if not isinstance(locale := contents.get("defaultlcid"), int):
        return None
    return _CODE_PAGES.get(locale & 0xFFFF) or _CODE_PAGES.get(locale & 0x3FF)
