"""Finds the state that belongs to two folders. In any doubt, the run merges and deletes nothing.

Each folder has a marker file with a random id, since device names and addresses are not unique.
"""

import asyncio
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from syncd.handheld import names
from syncd.handheld.cleanup import find_own
from syncd.handheld.files import Files
from syncd.handheld.local import explained
from syncd.handheld.relative_paths import lineage, parent_of
from syncd.handheld.status import FolderMissing
from syncd.handheld.temporary_names import OWN_PREFIX
from syncd.handheld.writing import write_in_place
from syncd.tools.sync import formats
from syncd.tools.sync.deletions import SharedDeletions
from syncd.tools.sync.formats import exclusively, waiting_for
from syncd.tools.sync.models import LastSynced, Side, SyncReport, failure_of
from syncd.tools.sync.state import State, expire_states, find_state, state_file
from syncd.wince.win32 import CallFailed

REMOTE_MARKER = f"{OWN_PREFIX}marker"
LOCAL_MARKER = f"{OWN_PREFIX}folder"

# The temporary name that `write_atomically` uses.
_UNFINISHED_WRITE = re.compile(r"\.syncd-[0-9a-f]{16}")

_RUN_COUNTS = f"{OWN_PREFIX}runs"
# This keeps the file under `formats.MAX_BYTES`. A pair that drops out merges at its next run.
MAX_PAIRS = 1000

_PairId = Annotated[str, Field(pattern="^[0-9a-f]{20}$")]
_Count = Annotated[int, Field(ge=0, lt=2**62)]

_OLDER_COPY = {
    Side.HANDHELD: "the handheld's folder is an older copy of the one last synced",
    Side.LOCAL: "the local folder is an older copy of the one last synced",
}


class Marker(formats.SmallFile):
    """`serial` counts the runs of all pairs that changed something."""

    id: str = Field(pattern="^[0-9a-f]{32}$")
    serial: int = Field(0, ge=0, lt=2**62)

    @classmethod
    def new(cls) -> "Marker":
        return cls(id=secrets.token_hex(16))

    def advanced(self) -> "Marker":
        return self.model_copy(update={"serial": self.serial + 1})


async def read_remote_marker(files: Files, folder: str) -> Marker | None:
    path = names.join(folder, REMOTE_MARKER)
    return formats.decode(await files.read_if_small(path, formats.MAX_BYTES), Marker, path)


def read_local_marker(folder: Path) -> Marker | None:
    """A read-only folder without a marker is identified by its inode."""
    with explained(f"cannot read {folder / LOCAL_MARKER}"):
        if marker := formats.load(folder / LOCAL_MARKER, Marker):
            return marker
        if folder.is_dir() and not os.access(folder, os.W_OK):
            return Marker(id=formats.fingerprint(folder.stat().st_ino))
    return None


async def clear_unfinished_writes(folder: Path, paths: Iterable[str]) -> None:
    """Remove what a run left when it was killed while writing the marker or the run counts."""
    for path in filter(_UNFINISHED_WRITE.fullmatch, paths):
        async with waiting_for(folder / LOCAL_MARKER):
            with suppress(OSError):
                (folder / path).unlink()


def _renew_local_marker(folder: Path, stale: Marker | None) -> Marker:
    """Runs for several handhelds may share the folder, and must all get one new id."""
    marker = read_local_marker(folder)
    if marker is None or (stale and marker.id == stale.id):
        marker = Marker.new()
        formats.save(folder / LOCAL_MARKER, marker)
    return marker


class RunCounts(formats.SmallFile):
    """Each pair's own count of its runs, stored in both of its folders.

    A folder whose count is lower than the pair's state remembers was restored from an older copy.
    The marker's serial cannot show that, because other pairs advance it too.
    """

    # The marker's serial when counting began.
    first_serial: _Count = 0
    # By pair, with the one that ran last at the end.
    runs: dict[_PairId, _Count] = Field(default_factory=dict)
    # By pair, the collects that took files from this folder and could not update its state.
    collects: dict[_PairId, _Count] = Field(default_factory=dict)

    def after_run(self, pair: str, count: int) -> Self:
        others = [item for item in self.runs.items() if item[0] != pair]
        runs = dict([*others, (pair, count)][-MAX_PAIRS:])
        collects = {pair: count for pair, count in self.collects.items() if pair in runs}
        return self.model_copy(update={"runs": runs, "collects": collects})

    def after_collect(self, pairs: list[str]) -> Self:
        counted = {pair: self.collects.get(pair, 0) + 1 for pair in pairs}
        return self.model_copy(update={"collects": self.collects | counted})


def _read_local_counts(folder: Path, serial: int) -> RunCounts:
    return formats.load(folder / _RUN_COUNTS, RunCounts) or RunCounts(first_serial=serial)


class RemoteCounts:
    """The file in one folder of a handheld. Call `read` before `write`."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files = files
        self._path = names.join(folder, _RUN_COUNTS)
        self._size = 0

    async def read(self) -> RunCounts:
        data = await self._files.read_if_small(self._path, formats.MAX_BYTES)
        self._size = len(data)
        return formats.decode(data, RunCounts, self._path) or RunCounts()

    async def write(self, counts: RunCounts) -> None:
        # Writing in place cannot shorten the file, so spaces cover the rest of the old text.
        await write_in_place(self._files.session, self._path, counts.encode().ljust(self._size))


async def open_state(path: Path, what: str, held: AsyncExitStack) -> State:
    """Lock and load a pair's state, until `held` closes."""
    held.enter_context(exclusively(what, path))
    state = await asyncio.to_thread(State, path)
    held.push_async_callback(asyncio.to_thread, state.close)
    return state


class Pairing:
    """The planner uses `records`. On a `doubted` side, a missing file does not count as deleted."""

    def __init__(
        self, files: Files, local: Path, remote: str, report: SyncReport, held: AsyncExitStack
    ) -> None:
        self.state = State(None)
        self.records: Mapping[str, LastSynced] = {}
        self.doubted: set[Side] = set()
        self.deletions = SharedDeletions(local, "", {})
        self._files = files
        self._local = local
        self._remote = remote
        self._marker_path = names.join(remote, REMOTE_MARKER)
        self._report = report
        self._held = held
        self._remote_marker: Marker | None = None
        self._local_marker: Marker | None = None
        self._remote_counts = RemoteCounts(files, remote)
        self._collects = 0

    async def open(self) -> None:
        """Lock and load the state. A dry run writes no marker."""
        remote = self._remote_marker = await read_remote_marker(self._files, self._remote)
        local = self._local_marker = read_local_marker(self._local)
        await self._load_state()
        serials = {
            Side.HANDHELD: (remote, self.state.handheld_serial),
            Side.LOCAL: (local, self.state.local_serial),
        }
        if older := [side for side, (now, last) in serials.items() if now and now.serial < last]:
            await self._merge(_OLDER_COPY[older[-1]], older)
        elif self.state.damaged:
            await self._merge("the record of the last sync is damaged", [])
        elif not self.state.stored:
            cause = "these folders have not been synced before, or one was moved, wiped or restored"
            await self._merge(cause, [])

    async def recheck(self) -> bool:
        """Compare the run counts with the state, and return True if the plan must be made again.

        This is separate from `open` so that a run with nothing to do reads only the marker.
        """
        if not self.state.stored:
            return False
        counts = await self._read_counts()
        if older := self._older_sides(self.state, counts):
            await self._current_remote_marker(required=True)
            await self._merge(_OLDER_COPY[older[-1]], older)
            return True
        self._collects = counts[Side.HANDHELD].collects.get(self.state.counts.pair, 0)
        if self._collects == self.state.counts.collects:
            return False
        self.doubted.add(Side.HANDHELD)
        self._report.notes.append(
            "files were collected from the handheld's folder elsewhere; deleting nothing here"
        )
        return True

    async def begin_changes(self, records: dict[str, LastSynced | None], deleting: bool) -> None:
        """Count this run in the folders first, so that the state is never ahead of them."""
        if self._remote_marker and self._local_marker:
            async with self._remote_turn():
                if remote := await self._current_remote_marker(required=deleting):
                    await self._count_on_handheld(remote)
            await self.count_locally()
        self.state.update(records)
        self.state.set_counts(collects=self._collects)

    def trust_state(self) -> None:
        """After a pass over the folders, the state is up to date, whatever was doubted before."""
        self.records, self.doubted = self.state.records, set()

    async def share_deletions(self) -> None:
        if self._remote_marker:
            async with waiting_for(self._local / LOCAL_MARKER):
                if self._current_local_marker():
                    await asyncio.to_thread(self.deletions.update, self.state.records)

    async def count_locally(self) -> None:
        """Count this run in the local folder, unless the disk is read-only or full."""
        async with waiting_for(self._local / LOCAL_MARKER):
            with suppress(OSError):
                await asyncio.to_thread(self._count_in_local_folder)

    def _count_in_local_folder(self) -> None:
        if not (local := self._current_local_marker()) or not os.access(self._local, os.W_OK):
            return
        state, count = self.state, self.state.counts.local_runs + 1
        counts = _read_local_counts(self._local, local.serial)
        formats.save(self._local / _RUN_COUNTS, counts.after_run(state.counts.pair, count))
        state.set_counts(local_runs=count)
        formats.save(self._local / LOCAL_MARKER, local.advanced())
        state.set_serials(state.handheld_serial, local.advanced().serial)

    async def _count_on_handheld(self, remote: Marker) -> None:
        state, count = self.state, self.state.counts.handheld_runs + 1
        with suppress(CallFailed):  # A write-protected card can still be pulled from.
            # If this write is interrupted, the damaged marker only causes a merge.
            remote = remote.advanced()
            await write_in_place(self._files.session, self._marker_path, remote.encode())
            state.set_serials(remote.serial, state.local_serial)
        with suppress(CallFailed):
            counts = await self._remote_counts.read()
            await self._remote_counts.write(counts.after_run(state.counts.pair, count))
            state.set_counts(handheld_runs=count)

    def _remote_turn(self) -> AbstractAsyncContextManager[None]:
        return waiting_for(self._remote_marker and self._remote_marker.id)

    async def _read_counts(self) -> dict[Side, RunCounts]:
        async with self._remote_turn():
            remote = await self._remote_counts.read()
        with explained(f"cannot read {self._local / _RUN_COUNTS}"):
            serial = self._local_marker.serial if self._local_marker else 0
            return {Side.HANDHELD: remote, Side.LOCAL: _read_local_counts(self._local, serial)}

    @staticmethod
    def _older_sides(state: State, counts: dict[Side, RunCounts]) -> list[Side]:
        last = {Side.HANDHELD: state.counts.handheld_runs, Side.LOCAL: state.counts.local_runs}
        older = [side for side in last if counts[side].runs.get(state.counts.pair, 0) < last[side]]
        # A state without a count must predate the counting.
        if not last[Side.LOCAL] and state.local_serial > counts[Side.LOCAL].first_serial:
            older.append(Side.LOCAL)
        return older

    async def _merge(self, cause: str, older: list[Side]) -> None:
        """Start a new state. An older copy gets a new marker, so that all of its pairs merge."""
        self._report.notes.append(f"{cause}; merging, and deleting nothing")
        self.doubted = set(Side)
        if older or not (self._remote_marker and self._local_marker):
            self.state = State(None)
            if not self._report.dry_run:
                await self._renew_markers(older)
                await self._load_state()
                expire_states()
        self.records = await self._inherited_records(bool(older))

    async def _inherited_records(self, is_older: bool) -> dict[str, LastSynced]:
        """The records that these folders had under another path or marker, if they still hold.

        They tell which side has edited a file since, which would otherwise be a conflict.
        For an older copy, only the deletions that a run with `no_delete` recorded still hold.
        """
        counts = await self._read_counts()
        for pair in reversed(counts[Side.HANDHELD].runs):
            if pair in counts[Side.LOCAL].runs and (path := find_state(pair)):
                earlier = await asyncio.to_thread(State, path)
                if earlier.counts.pair == pair:
                    is_older = is_older or bool(self._older_sides(earlier, counts))
                    return {
                        key: record
                        for key, record in earlier.records.items()
                        if not is_older or any(map(record.is_deleted, Side))
                    }
        return {}

    async def _renew_markers(self, older: list[Side]) -> None:
        stale = self._local_marker
        if stale is None or Side.LOCAL in older:
            async with waiting_for(self._local / LOCAL_MARKER):
                with explained(f"cannot write {self._local / LOCAL_MARKER}"):
                    renewed = await asyncio.to_thread(_renew_local_marker, self._local, stale)
            self._local_marker = renewed
        if self._remote_marker is None or Side.HANDHELD in older:
            self._remote_marker = None
            try:
                marker = Marker.new()
                await self._files.write_bytes(self._marker_path, marker.encode())
                self._remote_marker = marker
            except CallFailed as failure:
                reason = f"cannot write the marker, so this run is not remembered: {failure.cause}"
                self._report.failures.append(failure_of(REMOTE_MARKER, reason, failure.advice))

    async def _current_remote_marker(self, required: bool) -> Marker | None:
        """A card or a disk may have been changed since its marker was first read."""
        now = await read_remote_marker(self._files, self._remote)
        same = now and self._remote_marker and now.id == self._remote_marker.id
        if required and not (same and self._current_local_marker()):
            raise FolderMissing("a folder was replaced during the run, so nothing was changed")
        return now if same else None

    def _current_local_marker(self) -> Marker | None:
        """The marker as it is now, unless the folder has been replaced by another."""
        now = read_local_marker(self._local)
        return now if now and self._local_marker and now.id == self._local_marker.id else None

    async def _load_state(self) -> None:
        if self._remote_marker and self._local_marker:
            path = state_file(self._remote_marker.id, self._local_marker.id, self._local)
            self.state = await open_state(path, f"{self._local} and {self._remote}", self._held)
            self.records = self.state.records
            self.deletions = SharedDeletions(self._local, self._remote_marker.id, self.records)
            with suppress(OSError):
                os.utime(path)


async def force_merge(files: Files, paths: Iterable[str]) -> list[str]:
    """Make every pair that syncs one of these files merge at its next run.

    An older file from a backup would otherwise look like an edit, and replace newer work on the
    other side. The paths are from the handheld's root, with `/`. Returns the pairs' folders.
    """
    synced = []
    for folder in sorted({above for path in paths for above in (*lineage(parent_of(path)), "")}):
        remote = names.remote_path(folder)
        found = {entry.name: entry.path for entry in await find_own(files.session, remote)}
        if _RUN_COUNTS in found:
            # With a count of 0, each pair finds its old state, and sees that the folder is older.
            counts_file = RemoteCounts(files, remote)
            counts = await counts_file.read()
            await counts_file.write(
                counts.model_copy(update={"runs": dict.fromkeys(counts.runs, 0)})
            )
        if REMOTE_MARKER in found:
            await files.remove_file(found[REMOTE_MARKER])
            synced.append(remote)
    return synced
