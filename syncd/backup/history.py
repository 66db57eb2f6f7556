"""Which handheld each snapshot belongs to, and which snapshot a restore should take.

A handheld is recognised by empty files at its root, which a wipe removes. One, its marker, holds a
random id in its name. The others name the ids whose snapshots have been restored to it.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from syncd.backup.databases import has_new_records
from syncd.backup.snapshot import (
    MANIFEST,
    DamagedSnapshot,
    Snapshot,
    has_snapshot_name,
    is_system_file,
    snapshot_folders,
)
from syncd.errors import InvalidInput
from syncd.handheld.files import Files
from syncd.handheld.listing import Entry
from syncd.text import count_of, format_size
from syncd.wince.win32 import CallFailed

_MARKER_PREFIX = ".syncd-backup-"
_RESTORED_PREFIX = ".syncd-backup-restored-"
_MARKER = re.compile(re.escape(_MARKER_PREFIX) + "([0-9a-f]{32})")


class WhichSnapshot(InvalidInput):
    """The newest snapshot may not be the one that is wanted."""

    default_advice = "Nothing was changed. Name the one that you want, in place of their folder."


@dataclass(frozen=True)
class Marks:
    """The handheld's marker, and all the names at its root."""

    marker: str | None
    names: frozenset[str]

    @classmethod
    def among(cls, top: list[Entry]) -> Self:
        markers = [found[1] for entry in top if (found := _MARKER.fullmatch(entry.name))]
        return cls(min(markers, default=None), frozenset(entry.name for entry in top))

    def was_restored_from(self, snapshot: Snapshot) -> bool:
        return _restored_mark(snapshot) in self.names


async def leave_marker(files: Files) -> str:
    marker = os.urandom(16).hex()
    await files.write_bytes(_MARKER_PREFIX + marker, b"")
    return marker


async def mark_as_restored(files: Files, marks: Marks, snapshot: Snapshot) -> None:
    """Tell later backups that the wipe is undone. If this fails, a later restore just asks."""
    manifest = snapshot.manifest
    wiped = manifest.marker != marks.marker or manifest.wiped_since
    if wiped and not marks.was_restored_from(snapshot):
        with suppress(CallFailed):
            await files.write_bytes(_restored_mark(snapshot), b"")


def readable_snapshots(folder: Path, notes: list[str]) -> Iterator[Snapshot]:
    """Newest first."""
    for path in snapshot_folders(folder):
        try:
            yield Snapshot.load(path)
        except DamagedSnapshot as damage:
            notes.append(damage.message)


def where_else(snapshot: Snapshot, has_it: Callable[[Snapshot], object]) -> str:
    """Advise an older snapshot, since a deletion is often noticed only after the next backup."""
    others = (
        readable_snapshots(snapshot.folder.parent, []) if has_snapshot_name(snapshot.folder) else ()
    )
    holder = next(filter(has_it, others), None)
    return f"The newest that has it is {holder.folder}; name that one." if holder else ""


def last_snapshot(folder: Path, marker: str | None, notes: list[str]) -> Snapshot | None:
    """This handheld's last snapshot, or else the newest of all."""
    newest = None
    for snapshot in readable_snapshots(folder, notes):
        if marker in (None, snapshot.manifest.marker):
            return snapshot
        newest = newest or snapshot
    return newest


def wiped_since(last: Snapshot, marker: str | None, marks: Marks) -> str | None:
    """The name of the last snapshot before a wipe, unless the handheld was restored since."""
    with suppress(DamagedSnapshot):
        if any(map(marks.was_restored_from, _back_through_wipes(last))):
            return None
    if last.manifest.marker != marker:
        return last.folder.name
    return last.manifest.wiped_since if _before_wipe(last) else None


def snapshot_to_restore(folder: Path, marks: Marks, notes: list[str]) -> Snapshot:
    """`folder` itself, or this handheld's last snapshot in it that did not follow a wipe."""
    if has_snapshot_name(folder) or os.path.lexists(folder / MANIFEST):
        return Snapshot.load(folder)
    if not folder.is_dir() or not (found := snapshot_folders(folder)):
        raise InvalidInput(f"there is no snapshot in {folder}", "`syncctl backup` makes one.")
    chosen = newest = Snapshot.load(found[0])
    if marks.marker not in (None, newest.manifest.marker):
        chosen = last_snapshot(folder, marks.marker, notes) or newest
        if chosen.folder != newest.folder:
            notes.append(f"{newest.folder} is of another handheld, so it is skipped")
    for older in _back_through_wipes(chosen):
        if older is not chosen:
            _require_nothing_new(chosen, older)
            notes.append(f"{chosen.folder} followed a wipe and has nothing new, so it is skipped")
            chosen = older
    return chosen


def _require_nothing_new(after: Snapshot, before: Snapshot) -> None:
    held = {(file.path, file.sha256) for file in before.manifest.files}
    users_files = [file for file in after.manifest.files if not is_system_file(file.path)]
    has_new_files = any((file.path, file.sha256) not in held for file in users_files)
    if has_new_files or has_new_records(after, before):
        raise WhichSnapshot(
            f"the handheld was wiped or swapped between {_describe(before)} and {_describe(after)}"
        )


def _back_through_wipes(snapshot: Snapshot) -> Iterator[Snapshot]:
    yield snapshot
    while before := _before_wipe(snapshot):
        yield (snapshot := Snapshot.load(before))


def _before_wipe(snapshot: Snapshot) -> Path | None:
    name = snapshot.manifest.wiped_since
    # Follow only older names, so that an edited manifest cannot cause a loop.
    if name and name < snapshot.folder.name and (path := snapshot.folder.with_name(name)).is_dir():
        return path
    return None


def _restored_mark(snapshot: Snapshot) -> str:
    return _RESTORED_PREFIX + (snapshot.manifest.marker or "unmarked")


def _describe(snapshot: Snapshot) -> str:
    files = snapshot.manifest.files
    size = format_size(sum(file.size for file in files))
    records = sum(database.records for database in snapshot.manifest.databases or ())
    in_databases = f", {count_of(records, 'record')}" if records else ""
    return f"{snapshot.folder} ({count_of(len(files), 'file')}, {size}{in_databases})"
