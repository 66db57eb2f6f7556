"""Converts a whole database, keeps each record's UID, and reports what the result lacks."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self
from uuid import NAMESPACE_OID, uuid5

from icalendar import Component
from pydantic import Field, ValidationError

from syncd.errors import InvalidInput, SyncdError
from syncd.handheld.local import explained
from syncd.handheld.report import Failure
from syncd.tools.export import calendar
from syncd.tools.export.contacts import name_and_number, to_vcard
from syncd.tools.export.records import Fields, Kind
from syncd.util.durable import Versioned, decode, write_atomically
from syncd.util.text import WrongEncoding, count_of
from syncd.wince.databases import Database, Record

# A record, its title, and a detail that tells it from others with that title: a number or a time.
Described = tuple[Record, str, str]


class _Keys(NamedTuple):
    """A hash of what each kind of change leaves of a record, or "" if that is too little."""

    unchanged: str
    restored: str
    edited: str
    restored_and_edited: str


class KnownUids(Versioned):
    """Gives a record the UID that it had at earlier exports, so that an import does not double it.

    Nothing in a record lasts: a restore changes its id, and an edit anything else. So each UID is
    stored under several keys. A record that matches none gets a UID that was never given out,
    since a doubled entry loses nothing, and one that is taken for another overwrites it.
    """

    # Identical records share a key. The latest UID comes first.
    uids: dict[str, list[str]] = Field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        with explained(f"cannot read {path}"):
            data = path.read_bytes() if path.exists() else b"{}"
        try:
            return decode(data, cls, path)
        except ValidationError as error:
            advice = "Delete it. Records that were restored or renamed will get new UIDs."
            raise SyncdError(f"{path} is damaged", advice) from error

    def save(self, path: Path) -> None:
        with explained(f"cannot keep the UIDs in {path}"):
            write_atomically(path, self.model_dump_json().encode())

    def assign(self, records: Sequence[Described]) -> list[str]:
        """A different UID for each record. The surest matches of all records are made first."""
        keys = [_keys(*each) for each in records]
        uids, taken = [""] * len(records), set[str]()
        # Handhelds number their records alike, and have no lasting id. So an id and a title count
        # only if some record is unchanged, id and all, which shows that the database is known.
        is_known = any(each.unchanged in self.uids for each in keys)
        usable = keys if is_known else [each._replace(edited="") for each in keys]
        for keys_of_one_kind in zip(*usable, strict=True):
            for index, key in enumerate(keys_of_one_kind):
                free = (uid for uid in self.uids.get(key, ()) if uid not in taken)
                uids[index] = uids[index] or next(free, "")
                taken.add(uids[index])
        taken.update(*self.uids.values())
        for index, (record, title, _) in enumerate(records):
            # The first choice needs no stored state, so every machine starts with the same UIDs.
            names = (f"syncd {record.oid} {title}" + " " * spaces for spaces in count())
            new = (str(uuid5(NAMESPACE_OID, name)) for name in names)
            uid = uids[index] = uids[index] or next(uid for uid in new if uid not in taken)
            taken.add(uid)
            for key in filter(None, keys[index]):
                self.uids[key] = list(dict.fromkeys([uid, *self.uids.get(key, ())]))
        return uids


def _keys(record: Record, title: str, detail: str) -> _Keys:
    # A snapshot gives each type as an enum, and a handheld as a number.
    oid, content = record.oid, [(one.id, int(one.type), one.value) for one in record.content]
    keys = [(oid, content), (content,), (oid, title), (title, detail)]
    return _Keys._make(
        "" if "" in key else hashlib.sha256(ascii(key).encode()).hexdigest()[:20] for key in keys
    )


@dataclass
class ExportReport:
    """`unmapped` counts the records that have each field which the file lacks."""

    records: int = 0
    unmapped: dict[str, int] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def convert(
    kind: Kind, database: Database, known: KnownUids, code_page: str | None = None
) -> tuple[bytes, ExportReport]:
    """`code_page` is that of the notes which are not stored as Unicode."""
    report, unmapped = ExportReport(), Counter[str]()
    cards: list[bytes] = []
    components: list[Component] = []
    to_components = calendar.to_events if kind is Kind.CALENDAR else calendar.to_todos
    describe = name_and_number if kind is Kind.CONTACTS else calendar.subject_and_time
    described = [(record, *describe(Fields(record))) for record in database.records]

    def fail(title: str, outcome: str, cause: str) -> None:
        report.failures.append(Failure(title, f"{title!r} is {outcome}: {cause}"))

    earlier, guesses = set[str]().union(*known.uids.values()), dict[str, str]()
    uids = dict(zip(known.assign(described), described, strict=True))
    for uid, (record, title, _) in uids.items():
        fields = Fields(record, code_page)
        try:
            if kind is Kind.CONTACTS:
                cards.append(to_vcard(fields, uid))
            else:
                components += to_components(fields, uid, partial(fail, title, "written only once"))
        except WrongEncoding as error:
            raise WrongEncoding(f"the note of {title!r} {error.message}", error.advice) from None
        except InvalidInput as error:
            fail(title, "left out", error.message)
        except OverflowError:
            fail(title, "left out", "one of its times is out of range")
        else:
            report.records += 1
            unmapped.update(fields.unmapped())
            for doubt, value in fields.guesses.items():
                guesses.setdefault(doubt, f"{title!r} is written with {value}; {doubt}")
    report.notes += guesses.values()
    new = [title for uid, (_, title, _) in uids.items() if uid not in earlier]
    if new and earlier - uids.keys():
        report.notes.append(
            f"no earlier export had {count_of(len(new), kind.noun)}, such as {new[0]!r}; "
            "if you renamed one, remove the old entry after importing"
        )
    report.unmapped = dict(sorted(unmapped.items()))
    return b"".join(cards) if kind is Kind.CONTACTS else calendar.to_calendar(components), report
