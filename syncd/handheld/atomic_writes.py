"""Writing on a handheld in steps that leave one whole copy at every moment.

Handhelds differ in their error code for a name that is taken, so after a failure we look.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from typing import Self

from syncd.errors import ProtocolError, SyncdError
from syncd.handheld import listing, names, temporary_names
from syncd.handheld.listing import Entry
from syncd.handheld.session import Session
from syncd.handheld.temporary_names import claim
from syncd.handheld.writing import KeptOpen, Source, write_all, write_file
from syncd.wince.rapi import calls
from syncd.wince.win32 import (
    MISSING,
    Access,
    Attribute,
    CallFailed,
    Disposition,
    Share,
)

# Removes an old version whose name another file has. A caller may keep a copy first.
RemoveOld = Callable[[], Awaitable[object]]


class RemotePart:
    """A whole new file under a temporary name, waiting to become `target`."""

    def __init__(self, session: Session, target: str) -> None:
        self.target = target
        self.path = temporary_names.new_successor_path(target)
        self.committed = False
        self.resumed: temporary_names.Resumed | None = None
        self._old_version: str | None = None
        self._session = session
        self._what = f"cannot write {target}"

    @asynccontextmanager
    async def written(
        self, source: Source, modified: float | None, offset: int = 0
    ) -> AsyncIterator[Self]:
        """Write the part. After the block, it is removed unless it is committed or kept."""
        session, kept = self._session, False
        with ExitStack() as claims:
            claims.enter_context(claim(session, self.path))
            try:
                try:
                    await write_file(session, self.path, source, modified, self._what, offset)
                except KeptOpen:
                    # That part is left for a later run to remove.
                    self.path, self.resumed = temporary_names.new_successor_path(self.target), None
                    claims.enter_context(claim(session, self.path))
                    await write_file(session, self.path, source, modified, self._what)
                yield self
            except BaseException as error:
                kept = temporary_names.is_kept_after(error, names.base_name(self.path))
                raise
            finally:
                if not self.committed and not kept:
                    with suppress(SyncdError):
                        await self._abandon()

    async def commit(self, *, overwrite: bool = True, existing: Entry | None = None) -> None:
        """Give the file its name. Passing the `existing` file's entry saves two calls."""
        if existing and overwrite:
            await self._swap(existing.attributes)
        elif self._old_version:
            await _take_name(self._session, self.path, self.target, self._old_version, self._what)
        else:
            try:
                await self._session.call(calls.MoveFile(self.path, self.target), self._what)
            except CallFailed as failure:
                if not overwrite or failure.code in MISSING:
                    raise
                old = await listing.attributes_of(self._session, self.target, self._what)
                if old is None:
                    raise
                await self._swap(old)
        self.committed = True
        await discard_unnamed_old_version(self._session, self.target)

    def reserve_old_version_path(self) -> str:
        """The temporary path for the file that this one replaces. The caller then renames it."""
        self._old_version = temporary_names.old_version_path(self.target, self.path)
        return self._old_version

    async def _swap(self, attributes: int) -> None:
        self.reserve_old_version_path()
        await swap(self._session, self.path, self.target, attributes, self._what)

    async def _abandon(self) -> None:
        """Remove the part, unless `settle` still needs it to put the old version back."""
        if not self._old_version or not await _exists(self._session, self._old_version, self._what):
            await self._session.call(calls.DeleteFile(self.path))


async def swap(session: Session, source: str, target: str, attributes: int, what: str) -> None:
    """Rename `source` over the file `target`, which has these attributes."""
    refuse_to_replace(attributes, what)
    if attributes & Attribute.IN_ROM:
        await _move_over_rom(session, source, target, what)
        return
    old_version = temporary_names.old_version_path(target, source)
    new_version = temporary_names.new_version_path(old_version) or ""
    if names.fold(source) in (names.fold(old_version), names.fold(new_version)):
        raise SyncdError(
            f"{what}: that temporary name is needed for the file in the way",
            "Give one of the two another name first.",
        )
    with claim(session, old_version):
        try:
            await _rename_old_version(session, target, old_version, what)
            try:
                await _take_name(session, source, target, old_version, what)
            except CallFailed:
                await _put_back(session, old_version, target, what)
                raise
        except (asyncio.CancelledError, ProtocolError):
            with suppress(SyncdError):
                await settle(session, old_version, target, source)
            raise


async def _take_name(
    session: Session, source: str, target: str, old_version: str, what: str
) -> None:
    """Give `source` the name that `old_version` had, and remove that.

    An old version that points to no part comes back whenever its name is free. So it must be gone
    before the new file shows, or it would return after a user had removed the new one.
    """
    if new_version := temporary_names.new_version_path(old_version):
        await session.call(calls.MoveFile(source, new_version), what)
        if saved := await _finish(session, new_version, target):
            raise SyncdError(f"{what}: another file took that name, so the new one is {saved}")
    else:
        await move_to_freed_name(session, source, target, what)
        await discard(session, old_version)


async def _finish(session: Session, new_version: str, target: str) -> str | None:
    """Remove the old version, and rename the new one. If its name is taken, returns another."""
    what = f"cannot rename {new_version} to {target}"
    await discard(session, temporary_names.old_version_path(target))
    try:
        await move_to_freed_name(session, new_version, target, what)
    except CallFailed as failure:
        if failure.code in MISSING:  # Another run has finished it.
            return None
        there = await listing.attributes_of(session, target, what)
        if there is None or there & Attribute.IN_ROM:
            raise
        return await _save(session, new_version, target, what)
    return None


async def discard_unnamed_old_version(session: Session, path: str, keep: str = "") -> None:
    """Call this when `path` is replaced or gone, so that no later run brings an old one back."""
    old_version = temporary_names.old_version_path(path)
    if temporary_names.is_unnamed_old_version(names.base_name(old_version)) and old_version != keep:
        await discard(session, old_version)


async def _exists(session: Session, path: str, what: str) -> bool:
    return await listing.attributes_of(session, path, what) is not None


async def move_to_freed_name(session: Session, source: str, target: str, what: str) -> None:
    """Rename a file to a name that has just been freed, which may have uncovered a ROM file."""
    try:
        await session.call(calls.MoveFile(source, target), what)
    except CallFailed:
        if not (await listing.attributes_of(session, target, what) or 0) & Attribute.IN_ROM:
            raise
        await _move_over_rom(session, source, target, what)


async def _move_over_rom(session: Session, source: str, target: str, what: str) -> None:
    """A ROM file cannot be renamed, but a file that is created under its name hides it."""
    try:
        try:
            # This is a single call, so an unplug cannot leave half of a system file.
            await session.call(calls.CopyFile(source, target, fail_if_exists=False), what)
        except CallFailed:
            await _copy_through_host(session, source, target, what)
    except BaseException:
        with suppress(SyncdError):
            await session.call(calls.DeleteFile(target))  # This uncovers the ROM file again.
        raise
    await session.call(calls.DeleteFile(source), what)


async def _copy_through_host(session: Session, source: str, target: str, what: str) -> None:
    read = calls.CreateFile(source, Access.READ, Share.READ, Disposition.OPEN_EXISTING)
    write = calls.CreateFile(target, Access.WRITE, Share.NONE, Disposition.CREATE_ALWAYS)
    async with session.opened(read, what) as reader, session.opened(write, what) as writer:
        while data := await session.call(calls.ReadFile(reader, session.chunk_size), what):
            await write_all(session, writer, data, what)


async def _rename_old_version(session: Session, target: str, old_version: str, what: str) -> None:
    try:
        await session.call(calls.MoveFile(target, old_version), what)
    except CallFailed as failure:
        if failure.code in MISSING:
            return
        if not await _exists(session, old_version, what):
            raise
        await settle(session, old_version, target)
        await session.call(calls.MoveFile(target, old_version), what)


async def _put_back(session: Session, old_version: str, target: str, what: str) -> None:
    """Undo the rename. If some other file has taken the name, keep both."""
    with suppress(CallFailed):
        await move_to_freed_name(session, old_version, target, what)
        return
    with suppress(CallFailed):
        if await _exists(session, old_version, what) and await _exists(session, target, what):
            saved = await _save(session, old_version, target, what)
            raise SyncdError(
                f"{what}: a second file has that name, and the first is now {saved}",
                "The handheld may hold two names that differ only in case.",
            )


async def _save(session: Session, old_version: str, target: str, what: str) -> str:
    saved = temporary_names.new_saved_path(target)
    await session.call(calls.MoveFile(old_version, saved), what)
    return saved


async def require_closed(session: Session, path: str) -> None:
    """Fail as replacing the file would, if a program has it open."""
    alone = calls.CreateFile(path, Access.READ, Share.NONE, Disposition.OPEN_EXISTING)
    async with session.opened(alone, f"cannot write {path}"):
        pass


def refuse_to_replace(attributes: int, what: str) -> None:
    if attributes & Attribute.FOLDER:
        raise SyncdError(f"{what}: a folder is in the way")
    if attributes & Attribute.READ_ONLY and not attributes & Attribute.IN_ROM:
        raise SyncdError(f"{what}: it is read-only")


def staged(
    session: Session, target: str, source: Source, modified: float | None
) -> AbstractAsyncContextManager[RemotePart]:
    """Write a part. It is removed on exit unless it was committed."""
    return RemotePart(session, target).written(source, modified)


@asynccontextmanager
async def staged_folder(session: Session, target: str) -> AsyncIterator[str]:
    """A temporary folder to fill with files. It then becomes `target`, or is removed."""
    part = names.join(names.parent(target), temporary_names.new_part_name())
    what = f"cannot create {target}"
    with claim(session, part):
        try:
            await session.call(calls.CreateDirectory(part), what)
            yield part
            await session.call(calls.MoveFile(part, target), what)
        except BaseException:
            with suppress(SyncdError):
                await remove_part_folder(session, part)
            raise


async def settle(
    session: Session,
    old_version: str,
    target: str,
    successor: str | None = None,
    remove_old: RemoveOld | None = None,
) -> bool:
    """Put an old version back, or remove it if the new one arrived. True if it was put back.

    `successor` is the new one's temporary path. While it exists, any `target` is an unrelated file.
    The old version may be gone already.
    """
    what = f"cannot restore {target} from {old_version}"
    new_version = temporary_names.new_version_path(old_version)
    if new_version and await _exists(session, new_version, what):
        await _finish(session, new_version, target)
        return False
    if part := temporary_names.part_of(old_version):
        if not await _exists(session, part, what):
            # The new version arrived. If it has gone since, then a user removed it.
            await discard(session, old_version)
            return False
        successor = part
    try:
        await move_to_freed_name(session, old_version, target, what)
    except CallFailed as failure:
        there = await listing.attributes_of(session, target, what)
        if there is None or there & Attribute.IN_ROM:
            if failure.code not in MISSING:
                raise
        elif temporary_names.is_own(names.base_name(target)):
            await discard(session, old_version)  # An old marker is of no use beside a newer one.
        elif successor and await _exists(session, successor, what):
            await _save(session, old_version, target, what)
        elif remove_old:
            await remove_old()
        else:
            await discard(session, old_version)
        return False
    return True


async def discard(session: Session, leftover: str) -> None:
    """Remove a temporary file if possible. Otherwise a later run removes it."""
    with suppress(CallFailed):
        await session.call(calls.DeleteFile(leftover), f"cannot remove {leftover}")


async def remove_part_folder(session: Session, part: str) -> None:
    for entry in await listing.list_folder(session, part):
        if not names.local_name_problem(entry.name):
            await discard(session, entry.path)
    await session.call(calls.RemoveDirectory(part), f"cannot remove {part}")
