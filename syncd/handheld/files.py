"""A handheld's files, through one session. Paths take either slash and start at the root."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from syncd.errors import InvalidInput, LimitExceeded, SyncdError
from syncd.handheld import (
    atomic_writes,
    cleanup,
    listing,
    local,
    names,
    partial_copies,
    temporary_names,
    writing,
)
from syncd.handheld.atomic_writes import RemotePart
from syncd.handheld.listing import Entry, is_network_folder
from syncd.handheld.local import LocalPath, as_local_path
from syncd.handheld.names import BadName, RemotePath
from syncd.handheld.reading import FileChanged as FileChanged
from syncd.handheld.reading import OnData as OnData
from syncd.handheld.reading import ReadResult, read_bytes, read_file
from syncd.handheld.session import Session
from syncd.wince.rapi import calls
from syncd.wince.win32 import MISSING, CallFailed, Error

MAX_READ_BYTES = 64 * 2**20


class NotFound(SyncdError):
    """The handheld has nothing at a path."""


class Files:
    """A call that the handheld refuses raises CallFailed, and a local failure LocalError."""

    def __init__(self, session: Session) -> None:
        self.session = session

    async def listdir(
        self, folder: RemotePath = names.ROOT, *, restore: bool = False, recover: bool = False
    ) -> list[Entry]:
        """A folder's entries, in the handheld's order. A missing folder is an error.

        With `restore`, files that an interrupted run had renamed are first put back, and unfinished
        copies are not listed. `recover` also removes those that no run will continue.
        """
        folder = names.exact_path(folder)
        entries = await listing.list_folder(self.session, folder)
        if restore:
            await cleanup.wait_for_replacements(self.session, entries)
        if (restore or recover) and await cleanup.restore(self.session, entries):
            entries = await listing.list_folder(self.session, folder)
        if recover:
            await cleanup.clear_parts(self.session, entries)
            return [entry for entry in entries if not temporary_names.is_leftover(entry.name)]
        return [entry for entry in entries if not (restore and temporary_names.is_part(entry.name))]

    async def recover(self, folder: RemotePath) -> None:
        """Clear or restore what interrupted runs left in a folder, without listing it all."""
        found = await cleanup.find_own(
            self.session, temporary_names.scratch_folder(names.exact_path(folder))
        )
        await cleanup.restore(self.session, found)
        await cleanup.clear_parts(self.session, found)

    async def stat(self, path: RemotePath) -> Entry | None:
        """The entry at a path, or None if there is none. A failed lookup raises."""
        return await listing.stat(self.session, names.exact_path(path))

    async def glob(self, pattern: RemotePath) -> list[Entry]:
        """The entries that match a path, which may have `*` and `?` in any part."""
        pattern = names.remote_path(pattern)
        if not names.has_wildcard(pattern):
            return [entry] if (entry := await self.stat(pattern)) else []
        folders = await _parent_folders(self.session, pattern, enter_network=True)
        return await _matches_in(self.session, folders, pattern)

    async def find(self, pattern: RemotePath) -> list[Entry]:
        """Look up a path or a wildcard as the commands do: at least one entry, or NotFound.

        Files that an interrupted run had renamed are first put back. A wildcard matches
        temporary files only if it starts with `.syncd-`, and does not reach into `\\Network`.
        """
        path = names.remote_path(pattern)
        if names.has_wildcard(path):
            folders = await _parent_folders(self.session, path, enter_network=False)
            for folder in folders:
                await self._restore(folder, path)
            matches = await _matches_in(self.session, folders, path)
            if not temporary_names.is_own(names.base_name(path)):
                matches = [
                    entry for entry in matches if not temporary_names.is_leftover(entry.name)
                ]
            if matches:
                return matches
            raise NotFound(f"{path}: nothing matches")
        try:
            if path != names.ROOT and not temporary_names.is_own(names.base_name(path)):
                await self._restore(names.parent(path), path)
        except CallFailed:
            if not await self.stat(path):  # Otherwise the trouble was with another file.
                raise
        if entry := await self.stat(path):
            return [entry]
        raise NotFound(f"{path}: no such file or folder")

    async def _restore(self, folder: str, wanted: str) -> None:
        found = await cleanup.find_own(self.session, folder, f"cannot find {wanted}")
        await cleanup.wait_for_replacements(self.session, found)
        await cleanup.restore(self.session, found)

    async def read(
        self, path: RemotePath, on_data: OnData, *, size: int | None = None, shared: bool = False
    ) -> ReadResult:
        """Pass a file to `on_data` piece by piece.

        Passing the `size` from a listing saves a call, and any other size raises FileChanged.
        With `shared`, a file that a program is writing is read too, up to its present end.
        """
        return await read_file(
            self.session, names.exact_path(path), on_data, size=size, shared=shared
        )

    async def read_bytes(self, path: RemotePath, limit: int = MAX_READ_BYTES) -> bytes:
        """A whole file. One of more than `limit` bytes raises LimitExceeded."""
        return await read_bytes(self.session, names.exact_path(path), limit)

    async def read_if_small(self, path: RemotePath, max_bytes: int) -> bytes:
        """A file that is missing or too large reads as empty."""
        try:
            return await self.read_bytes(path, max_bytes)
        except LimitExceeded:
            return b""
        except CallFailed as failure:
            if failure.code in MISSING:
                return b""
            raise

    async def write_bytes(self, path: RemotePath, data: bytes, *, overwrite: bool = True) -> None:
        """Create or replace a file, whole or not at all."""
        # By itself, `bytes` would turn a number into that many zeros.
        source = writing.from_bytes(bytes(memoryview(data)))
        async with atomic_writes.staged(self.session, _new_target(path), source, None) as part:
            await part.commit(overwrite=overwrite)

    async def download(
        self,
        entry: Entry | RemotePath,
        target: LocalPath,
        on_data: OnData | None = None,
        *,
        durable: bool = False,
        shared: bool = False,
    ) -> ReadResult:
        """Copy a file to this machine atomically, with its mtime. `target` cannot be a symlink."""
        if not isinstance(entry, Entry):
            (entry,) = await self.find(names.exact_path(entry))
        if entry.is_folder:
            raise InvalidInput(f"{entry.path} is a folder", "Copy folders with `Handheld.pull`.")
        async with partial_copies.downloading(
            self.session, entry, as_local_path("target", target), on_data, shared=shared
        ) as download:
            await download.commit(durable=durable)
        return ReadResult(download.entry.size, download.may_be_torn)

    async def upload(
        self, source: LocalPath, path: RemotePath, on_data: OnData | None = None
    ) -> None:
        """Copy a file to the handheld, whole or not at all, with its mtime where possible."""
        path = _new_target(path)
        with local.LocalSource(as_local_path("source", source), on_data) as file:
            modified = file.status.st_mtime
            async with atomic_writes.staged(self.session, path, file.read, modified) as part:
                await part.commit()

    @asynccontextmanager
    async def uploading(
        self,
        source: LocalPath,
        path: RemotePath,
        on_data: OnData | None = None,
        *,
        modified: float | None = None,
        resume: bool = False,
    ) -> AsyncIterator[RemotePart]:
        """`upload` in two steps: the part is whole on entry, and dropped unless committed.

        `modified` is an mtime to set in place of the source's. A large file's part outlasts an
        interruption, and with `resume` an earlier run's part is continued.
        """
        path = _new_target(path)
        with local.LocalSource(as_local_path("source", source), on_data) as file:
            modified = modified or file.status.st_mtime
            async with partial_copies.uploading(
                self.session, file, path, modified, resume=resume
            ) as part:
                yield part

    async def mkdir(
        self, path: RemotePath, *, parents: bool = False, exist_ok: bool = False
    ) -> None:
        path = names.remote_path(path)
        what = f"cannot create {path}"
        if path == names.ROOT and exist_ok:
            return
        try:
            await self.session.call(calls.CreateDirectory(_new_target(path)), what)
        except CallFailed as failure:
            if parents and (failure.code in MISSING or not await self.stat(names.parent(path))):
                await self.mkdir(names.parent(path), parents=True, exist_ok=True)
                await self.mkdir(path, exist_ok=exist_ok)
            elif not (exist_ok and (entry := await self.stat(path)) and entry.is_folder):
                raise

    async def rename(
        self, source: RemotePath, target: RemotePath, *, overwrite: bool = False
    ) -> None:
        """Rename or move a file or a folder. Only a file is ever overwritten."""
        source, target = names.exact_path(source), _valid_target(target)
        what = f"cannot move {source} to {target}"
        if names.fold(target).startswith(names.join(names.fold(source), "")):
            raise BadName(f"{what}: that is inside itself")
        try:
            if temporary_names.is_own(names.base_name(source)):
                await atomic_writes.move_to_freed_name(self.session, source, target, what)
            else:
                await self.session.call(calls.MoveFile(source, target), what)
        except CallFailed as failure:
            if not overwrite or failure.code in MISSING:
                raise
            moved, old = await self.stat(source), await self.stat(target)
            if not moved or not old or moved.is_folder or names.fold(source) == names.fold(target):
                raise
            await atomic_writes.swap(self.session, source, target, old.attributes, what)
        await atomic_writes.discard_unnamed_old_version(self.session, source, keep=target)

    async def remove_file(self, path: RemotePath) -> None:
        path = names.exact_path(path)
        await self.session.call(calls.DeleteFile(path), f"cannot remove {path}")
        await atomic_writes.discard_unnamed_old_version(self.session, path)

    async def remove_folder(self, path: RemotePath) -> None:
        """Remove a folder that is empty, or holds only what interrupted copies left."""
        path = names.exact_path(path)
        request, what = calls.RemoveDirectory(path), f"cannot remove {path}"
        try:
            await self.session.call(request, what)
        except CallFailed:
            entries = await listing.find_all(self.session, path, "*", what)
            if not entries or not all(temporary_names.is_part(entry.name) for entry in entries):
                raise
            await cleanup.clear_parts(self.session, entries, kept_too=True)
            await self.session.call(request, what)


def _new_target(path: RemotePath) -> str:
    temporary_names.refuse_as_target(path := _valid_target(path))
    return path


def _valid_target(path: RemotePath) -> str:
    path = names.exact_path(path)
    if path == names.ROOT:
        raise CallFailed(Error.ALREADY_EXISTS, f"cannot create {path}")
    if problem := names.remote_name_problem(names.base_name(path)):
        raise BadName(f"cannot create {path}: {problem}")
    return path


async def _parent_folders(session: Session, pattern: str, *, enter_network: bool) -> list[str]:
    """The folders in which the pattern's last part must be matched."""
    parent = names.parent(pattern)
    if not names.has_wildcard(parent):
        return [parent]
    above = await _parent_folders(session, parent, enter_network=enter_network)
    return [
        entry.path
        for entry in await _matches_in(session, above, parent)
        if entry.is_folder
        and not names.local_name_problem(entry.name)
        and (enter_network or not is_network_folder(entry))
    ]


async def _matches_in(session: Session, folders: list[str], pattern: str) -> list[Entry]:
    """The entries of these folders that match the pattern's last part."""
    name, found = names.base_name(pattern), []
    for folder in folders:
        found += await listing.search(session, folder, name, f"cannot list {folder}")
    # A card may also match 8.3 short names, so that `*.htm` would return `a.html`.
    return [entry for entry in found if names.matches(entry.name, name)]
