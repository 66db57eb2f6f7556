"""Reads the files that size and mtime cannot decide, so that the planner has their digests."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from syncd.handheld import listing
from syncd.handheld.device import Handheld
from syncd.handheld.files import Files, OnData
from syncd.handheld.local import open_regular
from syncd.handheld.trees import CALLS_PER_SIZE_CHECK, find_stale
from syncd.tools.sync.local import LocalFolder
from syncd.tools.sync.models import (
    DIFFERENT,
    Entry,
    Obstacle,
    Records,
    Side,
    Tally,
    Trees,
    digest_known,
)
from syncd.tools.sync.remote import RemoteFolder
from syncd.tools.sync.state import State
from syncd.tools.sync.steps import (
    digests_in_renamed_folders,
    possibly_overwritten,
    possibly_renamed,
)

# A run with nothing to do spends this many calls on listing folders and opening files.
_IDLE_CALLS = 120
_FEWEST_OPENED = 6


def files_to_read(trees: Trees, records: Records, checksum: bool) -> Iterator[tuple[Side, str]]:
    """The files whose digests `make_plan` needs: those that size and mtime do not decide."""
    for side in Side:
        other = trees[side.other]
        for key, entry in trees[side].entries.items():
            record = records.get(key)
            if entry.is_folder or (record and not checksum and record.still_matches(side, entry)):
                continue
            rivals = (rival for rival in (record, other.file(key)) if rival and not rival.is_folder)
            may_be_equal = any(rival.size == entry.size for rival in rivals)
            if side is Side.HANDHELD and record and not record.handheld_times:
                # An open log may be listed as shorter than it was when it was last read.
                may_be_equal |= entry.size < record.size
            if key not in other.obstacles and may_be_equal:
                yield side, key
        yield from ((side, key) for key in possibly_renamed(trees, records, side))
        if not checksum:
            yield from ((side, key) for key in possibly_overwritten(trees, records, side))


async def correct_sizes(
    handheld: Handheld, remote: RemoteFolder, trees: Trees, state: State
) -> None:
    """Give a file whose listing is stale its true size, and times that match no record."""
    entries, records = trees[Side.HANDHELD].entries, state.records
    unchanged = {
        key: listing.Entry(remote.locate(entry.path), "", entry.size, entry.modified, 0)
        for key, entry in entries.items()
        if trees[Side.LOCAL].file(key) and not entry.is_folder
        if key in records and records[key].still_matches(Side.HANDHELD, entry)
    }
    seen_open = [unchanged[key].path for key in state.seen_open & unchanged.keys()]
    folders = sum(entry.is_folder for entry in entries.values())
    count = max((_IDLE_CALLS - folders) // CALLS_PER_SIZE_CHECK, _FEWEST_OPENED)
    stale = await find_stale(handheld, unchanged.values(), seen_open, count)
    for key, listed in unchanged.items():
        if listed.path in stale:
            entries[key] = entries[key]._replace(size=stale[listed.path] or listed.size, times="")


class _Differs(Exception):
    """Stops a read early."""


@dataclass(frozen=True)
class Comparison:
    trees: Trees
    records: Records
    local: LocalFolder
    remote: RemoteFolder
    tally: Tally

    async def run(
        self, handheld: Handheld, checksum: bool, also: Iterable[tuple[Side, str]]
    ) -> None:
        """Put digests into the trees. A file that cannot be read becomes an obstacle."""
        if not checksum:
            entries = self.trees[Side.HANDHELD].entries
            for key, digest in digests_in_renamed_folders(self.trees, self.records).items():
                entries[key] = entries[key]._replace(digest=digest)
        wanted: dict[Side, list[str]] = {side: [] for side in Side}
        for side, key in dict.fromkeys([*files_to_read(self.trees, self.records, checksum), *also]):
            wanted[side].append(key)
            self.tally.expect(self.trees[side].entries[key].size)
        for key in wanted[Side.LOCAL]:
            await self._read(Side.LOCAL, key, handheld.files)
        if wanted[Side.HANDHELD] and not self.tally.report.dry_run:
            await self.remote.clock.read(handheld.files, self.remote.root)
        await handheld.for_each(
            wanted[Side.HANDHELD], lambda files, key: self._read(Side.HANDHELD, key, files)
        )

    async def _read(self, side: Side, key: str, files: Files) -> None:
        tree = self.trees[side]
        entry = tree.entries.pop(key)
        with self.tally.attempt(entry.path, entry.size) as on_data:
            if side is Side.LOCAL:
                tree.entries[key] = await self.local.read(entry.path, on_data)
            else:
                tree.entries[key] = await self._read_remote(key, entry, files, on_data)
        if key not in tree.entries:
            tree.obstacles[key] = Obstacle(entry.path, files=(entry,))

    async def _read_remote(self, key: str, entry: Entry, files: Files, on_data: OnData) -> Entry:
        """Stop at the first difference if possible, since the file will be copied anyway."""
        remote, local = replace(self.remote, files=files), self._unchanged_local(key, entry.size)
        if local is None:
            return await remote.read(entry, on_data)
        with open_regular(self.local.locate(local.path)) as expected:

            def compare(data: bytes) -> None:
                on_data(data)
                if expected.read(len(data)) != data:
                    raise _Differs

            try:
                return await remote.read(entry, compare)
            except _Differs:
                self.local.require_same(local)
                return entry._replace(digest=DIFFERENT)

    def _unchanged_local(self, key: str, size: int) -> Entry | None:
        """The local file, if it has the same size and is unchanged since the last sync."""
        local, record = self.trees[Side.LOCAL].file(key), self.records.get(key)
        if local is None or local.size != size:
            return None
        as_recorded = record is None or digest_known(Side.LOCAL, local, record) == record.digest
        return local if as_recorded else None
