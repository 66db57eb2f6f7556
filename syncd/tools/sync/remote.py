"""The handheld's folder of a pair, through one session.

Before a file is deleted or replaced, it is copied to the trash, given a temporary name so that no
program can write to it, and checked to be unchanged.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from syncd.errors import SyncdError
from syncd.handheld import atomic_writes, in_use, listing, names, partial_copies, temporary_names
from syncd.handheld.files import Files, OnData
from syncd.handheld.reading import RunningDigest, torn_note
from syncd.handheld.temporary_names import OWN_PREFIX, claim
from syncd.handheld.writing import from_bytes
from syncd.tools.sync import disk
from syncd.tools.sync.models import (
    FAR_AHEAD_SECONDS,
    TICK_SECONDS,
    ChangedMeanwhile,
    Entry,
    FileSkipped,
    Side,
    Tally,
    is_settled,
)
from syncd.tools.sync.trash import Trash
from syncd.util.durable import flush_folder
from syncd.wince.win32 import CallFailed


def remote_entry(path: str, listed: listing.Entry) -> Entry:
    if listed.is_folder:
        return Entry(path, is_folder=True)
    times = "" if listed.modified is None else f"{listed.modified:.6f}"
    return Entry(path, False, listed.size, listed.modified, times, read_only=listed.read_only)


def remote_path(root: str, path: str) -> str:
    return names.join(root, path.replace("/", "\\")) if path else root


class MtimeClock:
    """The mtime that a write on the handheld would get now. Before `read`, no mtime is trusted."""

    def __init__(self) -> None:
        self._mtime: float | None = None
        self._read_at = 0.0

    async def read(self, files: Files, folder: str) -> None:
        """RAPI has no call for the time, so create an empty file on the same volume."""
        target = names.join(folder, OWN_PREFIX)
        with suppress(CallFailed):
            async with atomic_writes.staged(files.session, target, from_bytes(b""), None) as part:
                if entry := await files.stat(part.path):
                    self._mtime, self._read_at = entry.modified, time.monotonic()

    def is_settled(self, modified: float | None, since: float | None = None) -> bool:
        """Whether a write now, or at any moment from the Unix time `since`, changes this mtime."""
        if self._mtime is None:
            return False
        whole_ticks = (time.monotonic() - self._read_at) // TICK_SECONDS * TICK_SECONDS
        seconds_before = 0 if since is None else max(time.time() - since, 0) + TICK_SECONDS
        return is_settled(modified, self._mtime + whole_ticks, seconds_before)


@dataclass(frozen=True)
class RemoteFolder:
    files: Files
    root: str
    trash: Trash
    clock: MtimeClock
    tally: Tally
    # False with --checksum, since continuing a download relies on the file's mtime.
    trusts_mtimes: bool
    resume: bool
    # Whether to read files that programs are writing. Only a run that changes none of them may.
    shared: bool

    def locate(self, path: str) -> str:
        return remote_path(self.root, path)

    def can_hold(self, path: str) -> bool:
        return names.fits(self.locate(path))

    async def require_same(self, entry: Entry, at: str | None = None) -> None:
        listed = await self.files.stat(at or self.locate(entry.path))
        now = listed and remote_entry(entry.path, listed)
        if not now or (now.is_folder, now.size, now.times) != (False, entry.size, entry.times):
            raise ChangedMeanwhile

    async def read(self, entry: Entry, on_data: OnData | None, at: str | None = None) -> Entry:
        settled, hasher = self.clock.is_settled(entry.modified), RunningDigest(on_data)
        path = at or self.locate(entry.path)
        result = await self.files.read(path, hasher.add, size=entry.size, shared=self.shared)
        if result.may_be_torn:
            self.tally.seen_open.add(entry.path)
            return entry._replace(size=result.size, digest=hasher.hash.digest(), settled=False)
        await self.require_same(entry, at)
        return entry._replace(digest=hasher.hash.digest(), settled=settled)

    @asynccontextmanager
    async def fetching(
        self, entry: Entry, target: Path, on_data: OnData | None
    ) -> AsyncIterator[tuple[Path, Entry]]:
        """Download to a temporary file beside `target`, which is dropped unless it is moved."""
        settled, hasher = self.clock.is_settled(entry.modified), RunningDigest(on_data)
        listed = listing.Entry(self.locate(entry.path), "", entry.size, entry.modified, 0)
        async with partial_copies.downloading(
            self.files.session,
            listed,
            target,
            hasher.add,
            shared=self.shared,
            keep_part=self.trusts_mtimes,
            resume=self.resume,
            recheck=True,
        ) as (part, _, may_be_torn, _):
            if may_be_torn:
                self.tally.seen_open.add(entry.path)
            await in_use.require_whole(self.files.session, listed.path, part.path, may_be_torn)
            if may_be_torn:
                self.tally.report.notes.append(torn_note(entry.path))
                entry, settled = entry._replace(size=part.size), False
            if part.resumed:
                self.tally.report.notes.append(part.resumed.note(entry.path))
                settled = self.clock.is_settled(entry.modified, since=part.resumed.started)
            yield part.path, entry._replace(digest=hasher.hash.digest(), settled=settled)

    async def store(self, source: Path, path: str, old: Entry | None, on_data: OnData) -> Entry:
        """Upload a file. Only the file `old` may be replaced."""
        if old:
            require_writable(old)
        hasher = RunningDigest(on_data)
        modified = _distinct_mtime(source, old) if old else None
        async with self.files.uploading(
            source, self.locate(path), hasher.add, modified=modified, resume=self.resume
        ) as part:
            if part.resumed:
                self.tally.report.notes.append(part.resumed.note(path))
            listed = await self.files.stat(part.path)
            if listed is None:
                raise ChangedMeanwhile
            settled = self.clock.is_settled(listed.modified)
            if old:
                async with self._removing(old, part.reserve_old_version_path(), on_data):
                    await part.commit(overwrite=False)
            else:
                await part.commit(overwrite=False)
        return remote_entry(path, listed)._replace(digest=hasher.hash.digest(), settled=settled)

    async def delete(self, old: Entry, on_data: OnData) -> None:
        require_writable(old)
        temporary = temporary_names.old_version_path(self.locate(old.path))
        async with self._removing(old, temporary, on_data):
            await self.files.remove_file(temporary)

    async def copy_to_trash(self, entry: Entry, path: str, on_data: OnData | None) -> Path:
        """Put a copy in the trash under `path`. If the entry has a digest, the copy must match."""
        trashed = self.trash.place_for(Side.HANDHELD, path)
        download = self.trash.downloads_folder() / trashed.name
        # Reading all of it now is what finds an edit that kept the size and the mtime.
        strict = replace(self, trusts_mtimes=False, shared=False)
        async with strict.fetching(entry, download, on_data) as (part, fetched):
            if entry.digest not in (None, fetched.digest):
                raise ChangedMeanwhile
            await asyncio.to_thread(disk.flush, part, entry.modified)
            self.trash.set_permissions(part, path)
            await disk.in_turn(disk.rename_to_free_name, part, trashed)
            await asyncio.to_thread(flush_folder, trashed.parent)
        return trashed

    @asynccontextmanager
    async def _removing(self, old: Entry, temporary: str, on_data: OnData) -> AsyncIterator[None]:
        """Copy a file to the trash, and free its name by renaming it to `temporary`.

        If the block fails, the file goes back.
        """
        settled = self.clock.is_settled(old.modified)
        trashed = await self.copy_to_trash(old, old.path, on_data)
        untouched = True
        with claim(self.files.session, temporary):
            try:
                await self.files.rename(self.locate(old.path), temporary)
                if settled:
                    await self.require_same(old, temporary)
                elif (await self.read(old, None, temporary)).digest != old.digest:
                    raise ChangedMeanwhile
                untouched = False
                yield
            except BaseException as error:
                with suppress(SyncdError):
                    await self.files.rename(temporary, self.locate(old.path))
                # A file that stays in use would otherwise add a copy to the trash at every run.
                if untouched and isinstance(error, CallFailed):
                    trashed.unlink()
                raise


def _distinct_mtime(source: Path, old: Entry) -> float | None:
    """A later mtime, if other PCs could take the new file for this or a recent old version."""
    new = source.stat()
    if old.modified is None or new.st_size != old.size:
        return None
    close = -FAR_AHEAD_SECONDS < new.st_mtime - old.modified < TICK_SECONDS
    return old.modified + TICK_SECONDS if close else None


def require_writable(entry: Entry) -> None:
    if entry.read_only:
        raise FileSkipped("it is read-only on the handheld")
