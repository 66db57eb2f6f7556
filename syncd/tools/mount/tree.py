"""One handheld's files, with the operations and the errors of a POSIX file system.

A name is found under any spelling, as on the handheld, but is changed only under its own.
Otherwise a copy of `README` and `readme` would lose one of them and report success.

The kernel takes each spelling of a path for a separate file, with a cache and locks of its own.
So a file that is being changed can be open under only one spelling.
"""

import asyncio
import errno
import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from syncd.errors import SyncdError
from syncd.handheld import listing, names, status, temporary_names, trees
from syncd.handheld.files import Files
from syncd.handheld.listing import ROOT_ENTRY, Entry, is_network_folder
from syncd.handheld.names import BadName
from syncd.handheld.reading import FileChanged
from syncd.handheld.session import OpenSocket
from syncd.models import HandheldInfo
from syncd.tools.mount.drafts import Draft
from syncd.tools.mount.errnos import os_error
from syncd.tools.mount.open_file import OpenFile
from syncd.tools.mount.remote import Listings, Operation, Sessions
from syncd.wince.win32 import CallFailed, Error

# The kernel reports that a file was closed only after `close` has returned.
_RELEASE_SECONDS = 2
_POLL_SECONDS = 0.01


def folder_name(info: HandheldInfo) -> str:
    """The handheld's name as one visible path component."""
    name = "".join(c if c.isprintable() and c not in "/\\" else "_" for c in info.name[:40])
    return name.strip(". ") or "Handheld"


class Tree:
    """Paths are the handheld's, with backslashes."""

    def __init__(self, info: HandheldInfo, open_socket: OpenSocket, drafts: Path) -> None:
        self._sessions = Sessions(info, open_socket)
        self._listings = Listings(self._sessions)
        self._new_draft = partial(Draft, drafts, folder_name(info))
        self._open: list[OpenFile] = []
        # How many files could not be saved, and are kept on this machine.
        self.kept = 0

    async def close(self) -> None:
        """Fail all further calls, and keep whatever is unsaved."""
        self._sessions.close()
        while self._open:
            async with (file := self._open.pop()).lock:
                self.kept += file.close_draft()
                await file.close_handle()

    async def stat(self, path: str) -> Entry:
        if entry := await self._find(path):
            return entry
        raise os_error(errno.ENOENT)

    async def listdir(self, folder: str) -> list[Entry]:
        found = await self._listings.get(folder)
        entries = dict(found.entries)
        for file in self._open_under(folder):
            if file.unsaved and names.fold(names.parent(file.path)) == names.fold(folder):
                entries[names.fold(file.entry.name)] = file.entry
        # As in a pull, other machines' shares are entered only when they are named.
        shown = [entry for entry in entries.values() if not is_network_folder(entry)]
        return [*shown, *found.clashing.values()]

    async def space(self, path: str) -> status.Volume:
        """The main storage or the card that holds a path."""
        volume = await self._listings.volume_of(path)
        return await self._sessions.query(lambda files: status.read_volume(files.session, volume))

    async def open(self, path: str, flags: int) -> OpenFile:
        """The caller must `release` the file, with the same flags."""
        entry = await self._find_for_opening(path, flags)
        if entry and is_for_writing(flags):
            _require_spelling(path, entry)
            if not is_writable(entry):
                raise os_error(errno.EACCES)
        try:
            file = await self._open_present(path, entry, flags)
        except FileChanged:
            # The old version now fails for those who have it open, so this opens the new one.
            file = await self._open_present(path, entry, flags)
        if not file.unsaved:
            await self._listings.update(path, file.entry)
        return file

    async def _open_present(self, path: str, entry: Entry | None, flags: int) -> OpenFile:
        file = await self._use(path, entry, flags)
        try:
            await file.refresh(now=True)
            if is_for_writing(flags) or not entry:
                await file.require_savable()
            if flags & os.O_TRUNC or not (entry or file.unsaved):
                await file.truncate(0)
            if flags & os.O_ACCMODE == os.O_RDWR:
                file.reserve_draft()
        except BaseException:
            await self.release(file, flags)
            await self._listings.forget()
            raise
        return file

    async def release(self, file: OpenFile, flags: int = os.O_RDONLY) -> None:
        """Save what `close` did not, such as later writes through a mapping."""
        file.users -= 1
        file.writers -= is_for_writing(flags)
        try:
            if file.needs_saving and file.owns_path and not (file.users and file.writers):
                await file.save(closing=True)
        finally:
            if not file.users:
                await self._drop(file)

    async def truncate(self, path: str, size: int) -> None:
        file = await self.open(path, os.O_WRONLY)
        try:
            await file.truncate(size)
            await file.save(closing=file.writers == 1)
        finally:
            await self.release(file, os.O_WRONLY)

    async def set_mtime(self, path: str, modified: float | None) -> None:
        """There is no call that sets a folder's mtime."""
        if not (entry := await self.stat(path)).is_folder:
            file = await self._use(path, entry, os.O_WRONLY)
            try:
                await file.set_mtime(modified)
            finally:
                await self.release(file, os.O_WRONLY)

    async def mkdir(self, path: str) -> None:
        _require_valid(path)
        await self._change(lambda files: files.mkdir(path), created=path)

    async def unlink(self, path: str) -> None:
        _require_spelling(path, await self.stat(path))
        async with self._locked(path):
            if file := self._open_at(path):
                await file.preserve()
            if not file or file.on_handheld:
                await self._change(lambda files: files.remove_file(path), removed=path)
            if file:
                file.mark_removed()

    async def rmdir(self, path: str) -> None:
        _require_spelling(path, await self.stat(path))
        if any(file.unsaved for file in self._open_under(path)):
            raise os_error(errno.ENOTEMPTY)
        await self._change(partial(_remove_folder, path), removed=path)

    async def rename(self, source: str, target: str, *, overwrite: bool) -> None:
        _require_valid(target)
        _require_spelling(source, await self.stat(source))
        respelling = names.fold(source) == names.fold(target)
        if old := None if respelling else await self._find(target):
            _require_spelling(target, old)
            if not is_writable(old):
                raise os_error(errno.EACCES)
            if old.is_folder:
                await self.rmdir(target)
        async with self._locked(source, source if respelling else target):
            moved = self._open_under(source)
            for file in moved:
                await file.save_locked()
                await file.close_handle()
            if replaced := None if respelling else self._open_at(target):
                await replaced.preserve()
            # Do not replace a file that appeared on the handheld after the lookup above.
            overwrite = overwrite and old is not None
            await self._change(
                lambda files: files.rename(source, target, overwrite=overwrite),
                removed=source,
                created=target,
            )
            if replaced:
                replaced.mark_removed()
            for file in moved:
                file.mark_moved(target + file.path[len(source) :])

    async def _find(self, path: str) -> Entry | None:
        self._sessions.require_docked()
        if path == names.ROOT:
            return ROOT_ENTRY
        if (file := self._open_at(path)) and file.unsaved:
            return file.entry
        found, name = await self._listings.get(names.parent(path)), names.base_name(path)
        if name in found.clashing:
            raise os_error(errno.EIO)
        entry = found.entries.get(names.fold(name))
        file = self._open_at(path)
        if entry and file and file.on_handheld and entry.modified == file.entry.modified:
            # The size in a listing lags while a program on the handheld has the file open.
            return entry._replace(size=max(entry.size, file.entry.size))
        return entry

    async def _find_for_opening(self, path: str, flags: int) -> Entry | None:
        if not flags & os.O_CREAT:
            return await self.stat(path)
        _require_valid(path)

        async def look(files: Files) -> Entry | None:
            there = await listing.attributes_of(files.session, path, f"cannot create {path}")
            return None if there is None else await files.stat(path)

        # The listing may be older than a file of this name.
        entry = await self._sessions.query(look)
        if entry and (flags & os.O_EXCL or entry.is_folder):
            await self._listings.update(path, entry)
            raise os_error(errno.EEXIST)
        return entry

    async def _change(
        self, operation: Operation[None], *, removed: str = "", created: str = ""
    ) -> None:
        try:
            await self._sessions.change(operation)
        except SyncdError:
            await self._listings.forget()
            raise
        if removed:
            await self._listings.remove(removed)
        if created:
            entry = await self._sessions.query(lambda files: files.stat(created))
            await self._listings.update(created, entry)

    async def _use(self, path: str, entry: Entry | None, flags: int) -> OpenFile:
        await self._require_one_spelling(path, changing=is_for_writing(flags))
        if not (file := next((f for f in self._open_under(path) if f.path == path), None)):
            file = OpenFile(path, entry, self._sessions, self._listings, self._new_draft)
            self._open.append(file)
        file.users += 1
        file.writers += is_for_writing(flags)
        return file

    async def _require_one_spelling(self, path: str, *, changing: bool) -> None:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while others := [
            file.path
            for file in self._open_under(path)
            if not file.path.startswith(path) and (changing or file.writers or file.needs_saving)
        ]:
            if time.monotonic() > deadline:
                raise CallFailed(Error.SHARING_VIOLATION, f"{path} is open as {others[0]}")
            await asyncio.sleep(_POLL_SECONDS)

    async def _drop(self, file: OpenFile) -> None:
        # It stays listed until its handle is closed, so that a rename or a removal waits for that.
        async with file.lock:
            await file.close_handle()
            if file in self._open and not file.users:
                self._open.remove(file)
                self.kept += file.close_draft()

    def _open_at(self, path: str) -> OpenFile | None:
        key = names.fold(path)
        return next((f for f in self._open if f.owns_path and names.fold(f.path) == key), None)

    def _open_under(self, path: str) -> list[OpenFile]:
        """The open files at or below a path."""
        prefix = names.join(names.fold(path), "")
        return [
            f for f in self._open if f.owns_path and f"{names.fold(f.path)}\\".startswith(prefix)
        ]

    @asynccontextmanager
    async def _locked(self, *paths: str) -> AsyncIterator[None]:
        """Hold back the reads and writes of the open files at or below these paths."""
        for path in paths:
            await self._require_one_spelling(path, changing=True)
        async with AsyncExitStack() as stack:
            for file in sorted({file for path in paths for file in self._open_under(path)}, key=id):
                await stack.enter_async_context(file.lock)
            yield


def is_for_writing(flags: int) -> bool:
    return flags & (os.O_ACCMODE | os.O_TRUNC) != os.O_RDONLY


def is_writable(entry: Entry) -> bool:
    """A file in ROM is read-only, but a new file can hide it."""
    return entry.is_folder or entry.in_rom or not entry.read_only


def _require_spelling(path: str, entry: Entry) -> None:
    if names.base_name(path) != entry.name:
        raise CallFailed(Error.ALREADY_EXISTS, f"cannot change {path}, spelled {entry.name}")


def _require_valid(path: str) -> None:
    if not names.fits(path):
        raise os_error(errno.ENAMETOOLONG)
    if temporary_names.is_own(name := names.base_name(path)):
        raise BadName(f"cannot create {path}: names that start with .syncd- are syncd's own")
    if problem := names.remote_name_problem(name) or names.local_name_problem(name):
        raise BadName(f"cannot create {path}: {problem}")


async def _remove_folder(path: str, files: Files) -> None:
    """syncd's own files are hidden from programs, so they go with their folder."""
    entries = await files.listdir(path, recover=True)
    if any(
        not temporary_names.is_own(e.name) or temporary_names.original_name(e.name) for e in entries
    ):
        raise os_error(errno.ENOTEMPTY)
    for entry in entries:
        await files.remove_file(trees.checked_path(entry))
    await files.remove_folder(path)
