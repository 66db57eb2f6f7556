"""`syncctl export`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from syncd.cli.connecting import open_handheld
from syncd.cli.options import DeviceOption, JsonOption
from syncd.cli.output import finish, notify, print_json, print_line
from syncd.errors import InvalidInput, NotSupported, SyncdError
from syncd.handheld.databases import Databases
from syncd.handheld.local import write_private
from syncd.tools.backup.databases import PREFIX, find_database, load_database
from syncd.tools.backup.history import (
    Marks,
    choice_over,
    snapshot_to_restore,
    unrestored,
    where_else,
)
from syncd.tools.backup.losses import Scope
from syncd.tools.backup.snapshot import SavedDatabase, Snapshot
from syncd.tools.export.records import NLS_KEY, Kind, code_page_of
from syncd.util.durable import user_state_folder
from syncd.util.text import count_of, named_codec
from syncd.wince.databases import Database
from syncd.wince.reg_files import parse_reg
from syncd.wince.win32 import CallFailed, fold


async def export(
    kind: Annotated[Kind, typer.Argument(metavar="contacts|calendar|tasks", help="What to save.")],
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The .vcf or .ics file, or - for stdout.")
    ],
    snapshot: Annotated[
        Path | None,
        typer.Option("--from", metavar="FOLDER", help="Read a snapshot, or the last in a folder."),
    ] = None,
    encoding: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The code page of notes; by default, by its locale."),
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Save a legacy handheld's contacts as vCard, or its calendar or tasks as iCalendar.

    Examples:
    syncctl export contacts contacts.vcf
    syncctl export calendar calendar.ics --from backups/ipaq
    """
    from syncd.tools.export.exporting import KnownUids, convert

    named, to_stdout = encoding and named_codec(encoding), str(file) == "-"
    if to_stdout and as_json:
        raise InvalidInput("--json needs a FILE, since both would go to stdout")
    if snapshot and device:
        notify(f"reading {snapshot}, and not the handheld {device}")
    database, own = (
        _from_snapshot(kind, snapshot) if snapshot else await _from_handheld(kind, device)
    )
    uid_file = user_state_folder() / f"exported-{kind}.json"
    known = KnownUids.load(uid_file)
    data, report = convert(kind, database, known, named or named_codec(own))
    if not report.records:
        finish(report.failures)
    known.save(uid_file)
    if to_stdout:
        sys.stdout.buffer.write(data)
    else:
        write_private(file, data)
    if as_json:
        print_json(report)
    else:
        for name, count in report.unmapped.items():
            notify(f"not exported: {name}, in {count_of(count, kind.noun)}")
        notify(*report.notes)
        if not to_stdout:
            print_line(f"Exported {count_of(report.records, kind.noun)} to {file}")
    finish(report.failures)


def _from_snapshot(kind: Kind, folder: Path) -> tuple[Database, str | None]:
    """The database, and the handheld's code page if it is known."""
    notes: list[str] = []
    scope = Scope([PREFIX + kind.database_name])
    snapshot = snapshot_to_restore(folder, Marks.among([]), notes, scope)
    if snapshot.folder != folder and (lacking := next(unrestored(snapshot, None, scope), None)):
        raise choice_over(*lacking, snapshot)
    notify(*notes)

    def with_records(one: Snapshot) -> SavedDatabase | None:
        found = find_database(one, kind.database_name)
        return found if found and found.records else None

    if not (saved := with_records(snapshot)):
        raise SyncdError(
            f"{snapshot.folder} has no {kind.noun}s, so nothing was written",
            where_else(snapshot, with_records) or "Only a legacy handheld's snapshots have them.",
        )
    return load_database(snapshot, saved), _saved_code_page(snapshot)


def _saved_code_page(snapshot: Snapshot) -> str | None:
    # The records can be exported without the registry, which a snapshot may lack.
    with suppress(SyncdError):
        values = {
            each.name: each.value
            for section in parse_reg(snapshot.registry_text())
            if fold(str(section.key)) == fold(str(NLS_KEY))
            for each in section.assignments
        }
        return code_page_of(values)
    return None


async def _from_handheld(kind: Kind, device: str | None) -> tuple[Database, str | None]:
    async with open_handheld(device) as handheld:
        databases = Databases(handheld.session)
        if not databases.supported:
            raise NotSupported(
                f"cannot export from {handheld.info.label}: Windows Mobile 5 and 6 have no known "
                "calls for databases",
                r"They are in \pim.vol, which `syncctl pull` copies for a program that reads it.",
            )
        database, code_page = await databases.read(kind.database_name), None
        with suppress(CallFailed):
            code_page = code_page_of((await handheld.registry.read(NLS_KEY)).values)
    # An empty file must not take the place of the export from before a flat battery.
    if not (database and database.records):
        raise SyncdError(
            f"{handheld.info.label} has no {kind.noun}s, so nothing was written",
            "If its battery ran flat, name a backup with --from.",
        )
    return database, code_page
