"""A file that programs have open. Reads go to the handheld until the first write makes a draft."""

import asyncio
import errno
import logging
import math
import os
import time
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress

from syncd.errors import SyncdError
from syncd.handheld import atomic_writes, names, writing
from syncd.handheld.clock import MTIME_RESOLUTION, Clock
from syncd.handheld.files import Files
from syncd.handheld.listing import Entry
from syncd.handheld.reading import FileChanged, RangeReader
from syncd.handheld.session import HandleLost
from syncd.tools.mount.drafts import Draft
from syncd.tools.mount.errnos import errno_of, for_log, os_error
from syncd.tools.mount.remote import FRESH_SECONDS, IDLE_SECONDS, Listings, Sessions
from syncd.wince.win32 import MISSING, CallFailed

_COPY_BYTES = 2**20
_SAMPLE_BYTES = 4096
# A larger file is not fetched merely because it is removed while a program has it open.
_MAX_PRESERVED_BYTES = 2**20

log = logging.getLogger(__name__)


class OpenFile:
    """All programs that have one file open share this. `entry` is None for a new file."""

    def __init__(
        self,
        path: str,
        entry: Entry | None,
        sessions: Sessions,
        listings: Listings,
        new_draft: Callable[[int], Draft],
    ) -> None:
        self.path = path
        self.users = self.writers = 0
        self.lock = asyncio.Lock()
        # It has been deleted or replaced through the mount, so writes to it go nowhere.
        self.removed = False
        self._sessions = sessions
        self._listings = listings
        self._new_draft = new_draft
        self._remote = entry and RemoteFile(sessions, entry)
        self._draft: Draft | None = None
        # The mtime that a program has set since its last write. Otherwise the handheld's clock
        # gives it, since sync judges by that clock whether a file may have changed again.
        self._chosen_mtime: float | None = None
        # When the handheld last dated a save of this file.
        self._dated_at = 0.0
        # Room on this machine for the draft, taken before the first write.
        self._reserved: Draft | None = None
        # The size up to which the next save is known to fit on the handheld.
        self._room = 0.0
        # A program has changed the file, or tried to, since it was last saved.
        self.needs_saving = False
        self._failure_logged = False
        # The errno that every further use gives.
        self._broken = 0

    @property
    def unsaved(self) -> bool:
        return self._draft is not None and self._draft.unsaved

    @property
    def on_handheld(self) -> bool:
        return self._remote is not None

    @property
    def owns_path(self) -> bool:
        """Whether a program that opened the path now would get this file."""
        return not (self.removed or self._broken or (self._remote and self._remote.changed))

    @property
    def entry(self) -> Entry:
        if self._draft and (self.unsaved or self.removed or not self._remote):
            status = os.fstat(self._draft.descriptor)
            return Entry(self.path, names.base_name(self.path), status.st_size, status.st_mtime, 0)
        assert self._remote
        return self._remote.entry

    async def refresh(self, *, now: bool = False) -> None:
        """Take in a change on the handheld, or fail if it contradicts what programs have read."""
        self._require_usable()
        if self._remote and not self.unsaved and (now or self._remote.check_is_due):
            async with self.lock:
                await self._refresh_locked(now=now)

    async def _refresh_locked(self, *, now: bool) -> None:
        self._require_usable()
        if not self._remote or self.unsaved or self.removed:
            return
        known = self._remote.entry
        await self._remote.check(now=now)
        if self._draft:
            await self._remote.require_version(known)

    async def read(self, offset: int, count: int) -> bytes:
        async with self.lock:
            self._require_usable()
            if self._draft:
                return self._draft.read(offset, count)
            assert self._remote
            return await self._remote.read(offset, count)

    async def write(self, data: bytes, offset: int | None, *, mapped: bool = False) -> None:
        """An offset of None appends."""
        async with self._editing():
            # A mapping cannot report an error, so take its data. A failed save then keeps it.
            if not mapped:
                end = (self.entry.size if offset is None else offset) + len(data)
                await self._require_room(max(end, self.entry.size))
            draft = await self._changed_draft()
            draft.write(data, draft.size if offset is None else offset)

    async def truncate(self, size: int) -> None:
        async with self._editing():
            await self._require_room(size)
            (await self._changed_draft(limit=size)).resize(size)

    async def require_savable(self) -> None:
        """Refuse now what the save would refuse, since shells and scripts ignore a failed close."""
        async with self.lock:
            if not self.unsaved:
                await self.close_handle()
                await self._sessions.change(self._try_saving)

    def reserve_draft(self) -> None:
        """Fail now if this machine has no room, since a write through a mapping cannot fail."""
        if not self._draft:
            self._reserved = self._reserved or self._new_draft(self.entry.size)

    def give_up(self, reason: object, number: int) -> None:
        """Keep the changes off the handheld, and fail every further use with this errno."""
        self._broken = self._broken or number
        if not self._failure_logged:
            self._log_failure(f"{self.path} was not saved: {reason}")

    async def set_mtime(self, modified: float | None) -> None:
        """None means the present time."""
        async with self.lock:
            what = f"cannot set the mtime of {self.path}"
            if self._draft and self.unsaved:
                if modified is not None:
                    folder = names.parent(self.path)
                    await self._sessions.change(
                        lambda files: writing.require_mtimes(files.session, folder, what)
                    )
                os.utime(self._draft.descriptor, None if modified is None else (modified, modified))
                self._chosen_mtime = modified
                return

            async def change(files: Files) -> Entry | None:
                if (mtime := modified) is None:
                    mtime = (await Clock(files.session, files).read()).time.timestamp()
                return await writing.set_mtime(files.session, self.path, mtime, what)

            await self._refresh_locked(now=self._draft is not None)
            await self.close_handle()
            await self._record(await self._sessions.change(change))

    async def save(self, *, closing: bool = False) -> None:
        """Put the draft on the handheld. After a failure at `close`, it is never tried again."""
        async with self.lock:
            wanted = self._chosen_mtime if self.needs_saving and not self.removed else None
            await self.save_locked(closing=closing)
            if wanted is not None:
                writing.require_mtime(self.entry, wanted, f"saved {self.path} without its mtime")

    async def save_locked(self, *, closing: bool = False) -> None:
        if not self.needs_saving or self.removed:
            return
        if self._broken or not self._draft:
            raise os_error(self._broken or errno.EIO)
        try:
            await self.close_handle()
            saved = await self._sessions.change(self._upload)
        except (SyncdError, OSError) as error:
            self._broken = errno_of(error) if closing else 0
            if closing:
                self._draft.mark_finished()
            self._log_failure(error)
            await asyncio.to_thread(self._draft.make_durable)
            await self._listings.forget()
            raise os_error(errno_of(error)) from error
        self.needs_saving, self._failure_logged, self._room = False, False, 0
        self._draft.mark_saved()
        self._listings.record_saved(self._draft.size)
        await self._record(saved)

    async def preserve(self) -> None:
        """Fetch a small file that is about to be removed, so that its readers can finish."""
        if not self._draft and self.users and self.entry.size <= _MAX_PRESERVED_BYTES:
            with suppress(SyncdError, OSError):
                self._draft = await self._fetch(None)
        await self.close_handle()

    def mark_removed(self) -> None:
        self.removed = True
        if not self._draft:
            self._broken = errno.ESTALE

    def mark_moved(self, path: str) -> None:
        self.path = path
        if self._remote:
            self._remote.entry = self._remote.entry._replace(path=path, name=names.base_name(path))

    async def close_handle(self) -> None:
        if self._remote:
            await self._remote.close()

    def close_draft(self) -> bool:
        """Remove the draft, unless it holds what the handheld never got. True if it is kept."""
        if self.needs_saving and not self.removed:
            self.give_up("the mount has ended", errno.EIO)
        kept = self.unsaved and self._failure_logged
        for draft in filter(None, (self._draft, self._reserved)):
            draft.close(keep=kept and draft.unsaved)
        self._draft, self._reserved, self._broken = None, None, errno.EIO
        return kept

    def _log_failure(self, message: object) -> None:
        self._failure_logged = True
        kept = f"; {self._draft.whereabouts}" if self._draft and self._draft.unsaved else ""
        log.error("%s", for_log(message, kept))

    def _require_usable(self) -> None:
        self._sessions.require_docked()
        if self._broken:
            raise os_error(self._broken)
        if self._remote and self._remote.changed:
            raise os_error(errno.ESTALE)

    @asynccontextmanager
    async def _editing(self) -> AsyncIterator[None]:
        async with self.lock:
            self.needs_saving = True
            try:
                self._require_usable()
                yield
            except (SyncdError, OSError) as error:
                # The file lacks a piece, so `close` must not put it on the handheld.
                self.give_up(os.strerror(errno_of(error)), errno_of(error))
                raise

    async def _require_room(self, size: int) -> None:
        if size > self._room and not self.removed:
            self._room = await self._listings.room_for(self.path, size)
            if size > self._room:
                raise os_error(errno.ENOSPC)
            if self._room == math.inf:
                # The handheld does not tell its free space, so see whether it takes any data.
                sample = bytes(min(size, _SAMPLE_BYTES))
                await self._sessions.change(lambda files: self._try_writing(files, sample))

    async def _changed_draft(self, limit: int | None = None) -> Draft:
        self._draft = self._draft or await self._fetch(limit)
        self._draft.mark_unsaved(self.path)
        self._chosen_mtime = None
        return self._draft

    async def _fetch(self, limit: int | None) -> Draft:
        """A draft with the file's contents, or with only their first `limit` bytes."""
        draft, self._reserved = self._reserved or self._new_draft(0), None
        try:
            if self._remote and limit != 0:
                await self._remote.copy_to(draft, limit)
        except BaseException:
            draft.close(keep=False)
            raise
        return draft

    async def _try_saving(self, files: Files) -> None:
        """A save creates a part in the folder, and renames the file, which must be closed."""
        listing = await self._listings.get(folder := names.parent(self.path))
        if not listing.prepared:
            await files.recover(folder)
            await self._try_writing(files, b"")
            listing.prepared = True
        if self._remote and not self._remote.entry.in_rom:
            await atomic_writes.require_closed(files.session, self.path)

    async def _try_writing(self, files: Files, data: bytes) -> None:
        async with atomic_writes.staged(files.session, self.path, writing.from_bytes(data), None):
            pass

    async def _upload(self, files: Files) -> Entry | None:
        assert self._draft
        mtime, old = self._chosen_mtime, self._remote.entry if self._remote else None
        # Two saves within one tick of the handheld's clock must not look like one version.
        later = old.modified + MTIME_RESOLUTION if old and old.modified else None
        if mtime is None and time.monotonic() - self._dated_at < MTIME_RESOLUTION:
            mtime = later
        async with atomic_writes.staged(files.session, self.path, self._draft.read, mtime) as part:
            # A file that was deleted on the handheld is written anew, since that loses nothing.
            present = await files.stat(self.path) if old else None
            if old and present and not same_version(present, old):
                raise FileChanged(f"cannot write {self.path}: it has changed on the handheld")
            await part.commit(overwrite=present is not None, existing=present)
        self._dated_at = time.monotonic() if mtime is None else 0
        saved = await files.stat(self.path)
        if mtime is None and later and saved and old and same_version(saved, old):
            # It is saved, so this must neither fail it nor have it repeated.
            with suppress(HandleLost, writing.KeptOpen):
                what = f"cannot write {self.path}"
                await writing.try_to_set_mtime(files.session, self.path, later, what)
            return await files.stat(self.path)
        return saved

    async def _record(self, entry: Entry | None) -> None:
        """Treat the version that this mount has just written as the open one."""
        if entry:
            self._remote = self._remote or RemoteFile(self._sessions, entry)
            self._remote.adopt(entry, rewritten=self._draft is not None)
        await self._listings.update(self.path, entry)


def same_version(one: Entry, other: Entry) -> bool:
    return (one.size, one.modified) == (other.size, other.modified)


class RemoteFile:
    """Reads one version of a file on the handheld, and fails rather than mix it with another.

    An idle handle is closed, since it keeps others from replacing the file. So the file is
    compared with `entry` each time that it is opened again, and every few seconds.
    """

    def __init__(self, sessions: Sessions, entry: Entry) -> None:
        self.entry = entry
        self.changed = False
        self._existed = False
        self._sessions = sessions
        self._lock = asyncio.Lock()
        self._reader: RangeReader | None = None
        self._session_use = ExitStack()
        self._closer: asyncio.Task[None] | None = None
        self._checked_at = self._used_at = 0.0
        # The checksum of each piece that was read since the file last grew, by offset and length.
        self._pieces: dict[tuple[int, int], int] = {}

    async def check(self, *, now: bool = False) -> None:
        """Raise FileChanged if what has been read no longer belongs to the file."""
        if now or self.changed or self.check_is_due:
            self._checked_at = 0
            await self.read(0, 0)

    async def require_version(self, version: Entry) -> None:
        """Raise FileChanged even if the file has only grown, as a draft would lack its end."""
        if not same_version(version, self.entry):
            self.changed = True
            await self.close()
            raise self._change()

    async def read(self, offset: int, count: int) -> bytes:
        async with self._lock:
            if self.changed:
                raise self._change()
            try:
                return await self._sessions.query(lambda files: self._read(files, offset, count))
            except FileChanged:
                self.changed = True
                await self._close()
                raise
            finally:
                self._used_at = time.monotonic()

    async def copy_to(self, draft: Draft, limit: int | None) -> None:
        await self.check()
        version = self.entry
        draft.resize(size := min(version.size, limit or version.size))
        for offset in range(0, size, _COPY_BYTES):
            draft.write(await self.read(offset, min(size - offset, _COPY_BYTES)), offset)
        await self.close()
        await self.require_version(version)

    def adopt(self, entry: Entry, *, rewritten: bool) -> None:
        """Take this as the version that is open."""
        self.entry, self._checked_at, self._existed = entry, time.monotonic(), True
        if rewritten:
            self._pieces.clear()

    async def close(self) -> None:
        """Close the handle. A later read opens it again."""
        async with self._lock:
            await self._close()

    @property
    def check_is_due(self) -> bool:
        return time.monotonic() - self._checked_at > FRESH_SECONDS

    def _change(self) -> FileChanged:
        return FileChanged(f"{self.entry.path} changed on the handheld while it was open", "")

    async def _read(self, files: Files, offset: int, count: int) -> bytes:
        if not self._reader or not self._reader.is_open_in(files.session):
            self._reader = await self._open(files)
        if self.check_is_due:
            await self._compare(files, self._reader)
        if (count := min(count, self.entry.size - offset)) <= 0:
            return b""
        data = await self._reader.read(offset, count)
        self._pieces[offset, count] = zlib.crc32(data)
        return data

    async def _open(self, files: Files) -> RangeReader:
        await self._close()
        try:
            reader = await RangeReader.open(files.session, self.entry.path)
        except CallFailed as failure:
            if failure.code in MISSING and self._existed:
                raise self._change() from None
            raise
        self._checked_at = 0
        self._session_use.enter_context(self._sessions.kept_open())
        self._closer = asyncio.create_task(self._close_when_idle())
        return reader

    async def _compare(self, files: Files, reader: RangeReader) -> None:
        if not (listed := await files.stat(self.entry.path)):
            raise self._change()
        present = listed._replace(size=await reader.size())
        if self._pieces and not same_version(present, self.entry):
            if present.size <= self.entry.size:
                raise self._change()
            # A log that has only grown can still be followed.
            for piece, checksum in self._pieces.items():
                if zlib.crc32(await reader.read(*piece)) != checksum:
                    raise self._change()
            self._pieces = dict([max(self._pieces.items())])
        self.adopt(present, rewritten=False)

    async def _close_when_idle(self) -> None:
        while True:
            await asyncio.sleep(IDLE_SECONDS / 2)
            if not self._lock.locked() and time.monotonic() - self._used_at >= IDLE_SECONDS:
                self._closer = None
                await self.close()
                return

    async def _close(self) -> None:
        reader, self._reader = self._reader, None
        if self._closer:
            self._closer.cancel()
        with self._session_use:
            if reader:
                await reader.close()
