"""Moves files off a handheld.

Each file is fetched, then renamed so that no program can write to it, and read again. It is
removed only when both readings agree and the copy is on the disk.
"""

import asyncio
import itertools
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from syncd.errors import DeviceLost, SyncdError
from syncd.handheld import cleanup, in_use, names
from syncd.handheld.device import Handheld
from syncd.handheld.files import FileChanged, Files, OnData
from syncd.handheld.local import clear_parts, copy_permissions
from syncd.handheld.relative_paths import child_of, key_of, lineage, name_of, numbered, parent_of
from syncd.handheld.temporary_names import COLLECTING_PREFIX, claim
from syncd.tools.sync import disk
from syncd.tools.sync.disk import local_path
from syncd.tools.sync.formats import waiting_for
from syncd.tools.sync.local import LocalFolder, digest_of, is_regular
from syncd.tools.sync.models import (
    Action,
    ChangedMeanwhile,
    Entry,
    FileSkipped,
    Side,
    SyncChange,
    Tally,
    failure_of,
)
from syncd.tools.sync.pairing import RemoteCounts, open_state, read_local_marker, read_remote_marker
from syncd.tools.sync.remote import RemoteFolder, remote_entry, require_writable
from syncd.tools.sync.scanning import RemoteScan, being_collected
from syncd.tools.sync.state import State, find_state, state_file
from syncd.util.durable import flush_folder

# Once to fetch it, and once to verify it.
_READS = 2


class Collector:
    def __init__(
        self, handheld: Handheld, local: LocalFolder, remote: RemoteFolder, tally: Tally
    ) -> None:
        self._handheld = handheld
        self._local = local
        self._remote = remote
        self._overlaps = Overlaps(local, remote)
        self._tally = tally
        # The files that may be under their temporary names at this moment.
        self._renamed: set[str] = set()

    async def run(self, scan: RemoteScan) -> None:
        report, tree = self._tally.report, scan.tree
        report.failures += [
            failure_of(found.path, found.reason, found.advice)
            for found in tree.obstacles.values()
            if found.reason
        ]
        unfinished = being_collected(scan)
        waiting = [(entry.path, entry) for entry in tree.entries.values() if not entry.is_folder]
        everything = unfinished + waiting
        if report.dry_run:
            for path, entry in everything:
                with self._tally.attempt(path):
                    self._require_movable(path, entry)
                    report.changes.append(SyncChange(Action.COLLECT, Side.LOCAL, path, entry.size))
            return
        for folder in {parent_of(path) for path, _ in everything}:
            clear_parts(self._local.locate(folder))
        self._tally.expect(_READS * sum(entry.size for _, entry in everything))
        if not everything:
            return
        folders = {self._remote.locate(parent_of(path)) for path, _ in everything}
        async with AsyncExitStack() as held:
            await self._overlaps.open((path for path, _ in everything), held)
            await held.enter_async_context(
                cleanup.collect_log(self._handheld.session, folders, self._renamed)
            )
            try:
                # Files left by an interrupted collect are older, so they go first.
                await self._handheld.for_each(unfinished, self._collect)
                await self._handheld.for_each(waiting, self._collect)
            except DeviceLost as loss:
                loss.advice = self._renamed_advice() + loss.advice
                raise
        if self._renamed:
            report.notes.append(self._renamed_advice().strip())

    def _renamed_advice(self) -> str:
        if not self._renamed:
            return ""
        renames = ", ".join(
            f"{self._remote.locate(path)} to {name_of(_hidden(path))}"
            for path in sorted(self._renamed)
        )
        return (
            f"On the handheld, collect may have renamed {renames}. "
            "The next syncctl command that opens it, such as `syncctl ls`, undoes that. "
        )

    async def _collect(self, files: Files, item: tuple[str, Entry]) -> None:
        path, entry = item
        remote = replace(self._remote, files=files)
        with (
            self._tally.attempt(path, _READS * entry.size) as on_data,
            claim(files.session, remote.locate(_hidden(path))) as ours,
        ):
            if not ours:
                raise FileSkipped("another run is collecting it")
            self._require_movable(path, entry)
            await self._local.make_folders(parent_of(path))
            await self._move_here(remote, path, entry, on_data)

    def _require_movable(self, path: str, entry: Entry) -> None:
        require_writable(entry)
        if not names.fits(self._remote.locate(_hidden(path))):
            raise FileSkipped("its path leaves no room for a temporary name; shorten it")

    async def _move_here(
        self, remote: RemoteFolder, path: str, entry: Entry, on_data: OnData
    ) -> None:
        async with AsyncExitStack() as stack:

            async def fetch(source: Entry) -> tuple[Path, bytes]:
                fetching = remote.fetching(source, self._beside(path), on_data)
                part, _ = await stack.enter_async_context(fetching)
                await asyncio.to_thread(disk.flush, part, source.modified)
                return part, await digest_of(part)

            fetched = None
            with suppress(ChangedMeanwhile, FileChanged):
                fetched = await fetch(entry)
            await stack.enter_async_context(self._hiding(remote, path, entry))
            if not (listed := await remote.files.stat(remote.locate(_hidden(path)))):
                raise ChangedMeanwhile
            hidden = remote_entry(_hidden(path), listed)
            if not fetched or (hidden.size, hidden.modified) != (entry.size, entry.modified):
                # A program wrote to it since the listing. Now that it is hidden, none can.
                fetched = await fetch(hidden)
            part, digest = fetched
            if (await remote.read(hidden, on_data)).digest != digest:
                raise FileSkipped(
                    "two readings of it differ, so it stays on the handheld", "Repeat the command."
                )
            kept_as = await self._keep(part, path, digest)
            self._overlaps.forget(path)
            await remote.require_same(hidden)
            await remote.files.remove_file(listed.path)
        new_path = None if kept_as == path else kept_as
        change = SyncChange(Action.COLLECT, Side.LOCAL, path, hidden.size, new_path)
        self._tally.report.changes.append(change)

    @asynccontextmanager
    async def _hiding(self, remote: RemoteFolder, path: str, entry: Entry) -> AsyncIterator[None]:
        """Rename a file so that no program can write to it. If the block fails, put it back."""
        files, hidden = remote.files, remote.locate(_hidden(path))
        self._renamed.add(path)
        try:
            if entry.path == path:
                await files.rename(remote.locate(path), hidden)
            yield
        except BaseException:
            with suppress(SyncdError):
                if await files.stat(hidden):
                    await cleanup.restore_collected(files.session, hidden, remote.locate(path))
                self._renamed.discard(path)
            raise
        self._renamed.discard(path)

    def _beside(self, path: str) -> Path:
        """What to download beside. The file's own name may be taken by a folder or a link."""
        if is_regular(namesake := self._local.locate(path)):
            return namesake
        return self._local.locate(child_of(parent_of(path), COLLECTING_PREFIX))

    async def _keep(self, part: Path, path: str, digest: bytes) -> str:
        """Store the file under the first name that is free, or that holds this very file."""
        if is_regular(namesake := self._local.locate(path)):
            copy_permissions(namesake, part)
        for choice in itertools.chain([path], numbered(path, "collected")):
            target = self._local.locate(choice)
            if not os.path.lexists(target) and not in_use.is_database(target):
                with suppress(FileExistsError):  # Another handheld's run was quicker.
                    await disk.in_turn(disk.rename_to_free_name, part, target)
                    break
            elif _same_size_and_mtime(target, part) and await digest_of(target) == digest:
                await asyncio.to_thread(disk.flush, target)
                break
        await asyncio.to_thread(flush_folder, target.parent)
        return choice


def _hidden(path: str) -> str:
    return child_of(parent_of(path), COLLECTING_PREFIX + name_of(path))


def _same_size_and_mtime(target: Path, part: Path) -> bool:
    """Both are on one disk, which has rounded their mtimes alike."""
    if not is_regular(target):
        return False
    old, new = target.stat(), part.stat()
    return (old.st_size, old.st_mtime_ns) == (new.st_size, new.st_mtime_ns)


class Overlaps:
    """Tells synced pairs about collected files, which they would otherwise take for deleted ones.

    These are the pairs whose handheld folder is the collected one, or lies above or below it.
    """

    def __init__(self, local: LocalFolder, remote: RemoteFolder) -> None:
        self._local = local
        self._remote = remote
        self._states: list[tuple[str, State]] = []

    async def open(self, paths: Iterable[str], held: AsyncExitStack) -> None:
        """Lock and load each pair that may know one of these files, until `held` closes."""
        parents = {_slashed(self._remote.locate(parent_of(path))) for path in paths}
        for folder in {above for parent in parents for above in (*lineage(parent), "")}:
            await self._open_pairs_of(folder, held)

    def forget(self, path: str) -> None:
        """Remove the file from each pair's state, so that its local copy counts as new."""
        file = key_of(_slashed(self._remote.locate(path)))
        for prefix, state in self._states:
            if file.startswith(prefix) and (key := file.removeprefix(prefix)) in state.records:
                state.update({key: None})
                state.flush()

    async def _open_pairs_of(self, folder: str, held: AsyncExitStack) -> None:
        files, remote = self._remote.files, names.remote_path(folder)
        if not (found := await read_remote_marker(files, remote)):
            return
        counts_file = RemoteCounts(files, remote)
        async with waiting_for(found.id):
            counts = await counts_file.read()
            paths = {*map(find_state, counts.runs), self._matching_state(folder, found.id)}
            states = [await open_state(path, remote, held) for path in paths if path]
            # We cannot update the state of another user's or PC's pair, so count the collect.
            known = {state.counts.pair for state in states}
            if others := [pair for pair in counts.runs if pair not in known]:
                await counts_file.write(counts.after_collect(others))
        self._states += [(key_of(folder + "/").lstrip("/"), state) for state in states]

    def _matching_state(self, folder: str, remote_id: str) -> Path | None:
        """A pair that has no run count yet is found by its local folder."""
        root = _slashed(self._remote.root)
        levels_up = len(list(lineage(root))) - len(list(lineage(folder)))
        if levels_up > len(self._local.root.parents):
            return None
        if levels_up > 0:
            local = self._local.root.parents[levels_up - 1]
        else:
            local = local_path(self._local.root, folder[len(root) :].lstrip("/"))
        found = read_local_marker(local)
        return state_file(remote_id, found.id, local) if found else None


def _slashed(remote: str) -> str:
    return remote.replace("\\", "/").strip("/")
