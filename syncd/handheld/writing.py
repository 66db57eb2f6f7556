"""Filling a file on a handheld, and setting its mtime. atomic_writes.py then gives it its name."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from syncd.errors import ProtocolError, SyncdError
from syncd.handheld import listing, names, temporary_names
from syncd.handheld.listing import Entry, is_network_folder
from syncd.handheld.niceties import RETRY_SECONDS, CallAbandoned, as_failure
from syncd.handheld.reading import seek
from syncd.handheld.session import HandleLost, Session
from syncd.handheld.temporary_names import claim, is_claimed
from syncd.models import Generation
from syncd.wince.rapi import calls
from syncd.wince.win32 import FULL, Access, CallFailed, Disposition, Error, Share, to_filetime

# Given an offset and a count, it gives at most that many bytes, and none at the end.
Source = Callable[[int, int], bytes]

_MAX_FOLDERS_TO_SEARCH = 10_000
# No clock is likely to show this time, in 2001, so closing a file would not set it.
_TRIAL_MTIME = 10**9
_MAX_REWRITTEN_BYTES = 256 * 1024
_RELEASE_SECONDS = 3.0
_POLL_SECONDS = 0.05
_FAT_TICK_SECONDS = 2


class KeptOpen(SyncdError):
    """A call that stalled still has the file open, so it cannot be written or renamed."""

    default_advice = "Reset the handheld, and repeat the command."


def from_bytes(data: bytes) -> Source:
    return lambda offset, count: data[offset : offset + count]


async def write_file(
    session: Session, path: str, source: Source, modified: float | None, what: str, offset: int = 0
) -> None:
    """Create a file or, from `offset`, continue one. Its name or its folder must be temporary.

    A file is known to be whole only once it is closed, and setting its mtime may end the session.
    So the safe order is to open it again for that. This doubles a small file's calls, so a small
    file gets its mtime at once, and is written again if its handle is lost.
    """
    survives_close = None
    if modified is not None:
        with session.niceties.optional(calls.SetFileTime):
            survives_close = await require_mtimes(session, names.parent(path), what)
    disposition = Disposition.OPEN_EXISTING if offset else Disposition.CREATE_NEW
    request = calls.CreateFile(path, Access.WRITE, Share.NONE, disposition)
    try:
        async with session.opened(request, what) as handle:
            size = await _fill(session, handle, source, offset, what)
            if modified is not None and survives_close and size <= _MAX_REWRITTEN_BYTES:
                await session.ask(calls.SetFileTime(handle, written=to_filetime(modified)), what)
                return
    except HandleLost:
        await _wait_until_released(session, path, what)
        await _overwrite(session, path, source, what)
    if modified is not None and survives_close is not None:
        await try_to_set_mtime(session, path, modified, what)


async def write_in_place(session: Session, path: str, data: bytes) -> None:
    """Create a small file, or overwrite its start. An interruption can leave it partly written.

    This needs no temporary copy, so it works on a full handheld too.
    """
    await _overwrite(session, path, from_bytes(data), f"cannot write {path}")


async def _overwrite(session: Session, path: str, source: Source, what: str) -> None:
    request = calls.CreateFile(path, Access.WRITE, Share.NONE, Disposition.OPEN_ALWAYS)
    async with session.opened(request, what) as handle:
        await _fill(session, handle, source, 0, what)


async def try_to_set_mtime(session: Session, path: str, modified: float, what: str) -> None:
    with session.niceties.optional(calls.SetFileTime):
        await _set_time(session, path, modified, what)


async def set_mtime(session: Session, path: str, modified: float, what: str) -> Entry | None:
    """Any failure is raised, also if the handheld only claims to have set it."""
    await _set_time(session, path, modified, what)
    require_mtime(entry := await listing.stat(session, path), modified, what)
    return entry


def require_mtime(entry: Entry | None, modified: float, what: str) -> None:
    if not _has_mtime(entry, modified):
        raise CallAbandoned("the handheld did not keep the time from SetFileTime", what=what)


async def require_mtimes(session: Session, folder: str, what: str) -> bool:
    """Raise unless files here can be given an mtime. True if that may be done before closing.

    Each volume is tried on a file of no value, since a call that stalls may keep its file open.
    """
    known, volume = session.niceties.mtime_survives_close, names.fold(names.top_folder(folder))
    async with session.niceties.mtime_trial:
        if volume not in known:
            try:
                known[volume] = await _try_mtime(session, folder, what)
            except CallFailed:
                return False  # It has no room for the file, say. The real write will tell why.
            except CallAbandoned as failure:
                known[volume] = failure
                asyncio.get_running_loop().call_later(RETRY_SECONDS, known.pop, volume)
    if isinstance(found := known[volume], CallAbandoned):
        raise CallAbandoned(found.cause, found.advice, what)
    return found


async def _try_mtime(session: Session, folder: str, what: str) -> bool:
    path = names.join(temporary_names.scratch_folder(folder), temporary_names.new_part_name())
    request = calls.CreateFile(path, Access.WRITE, Share.NONE, Disposition.CREATE_NEW)
    with claim(session, path):
        try:
            async with session.opened(request, what) as handle:
                # On a legacy handheld, closing a file that was written to may reset its mtime.
                if session.generation is Generation.LEGACY:
                    await write_all(session, handle, b"\n", what)
                setting = calls.SetFileTime(handle, written=to_filetime(_TRIAL_MTIME))
                try:
                    await session.niceties.require(session, setting, what)
                except CallFailed as refusal:
                    raise as_failure(calls.SetFileTime, refusal) from refusal
            if not (survives := _has_mtime(await listing.stat(session, path), _TRIAL_MTIME)):
                await set_mtime(session, path, _TRIAL_MTIME, what)
            return survives
        except CallAbandoned:
            with suppress(KeptOpen):
                await _wait_until_released(session, path, what)
            raise
        finally:
            with suppress(SyncdError):
                await session.call(calls.DeleteFile(path))


async def _fill(session: Session, handle: int, source: Source, position: int, what: str) -> int:
    """Write from `position` to the source's end, and give the file's size."""
    if position:
        await seek(session, handle, position, what)
    while data := source(position, session.chunk_size):
        try:
            await write_all(session, handle, data, what)
        except CallFailed as failure:
            if failure.code not in FULL or not await make_room(session):
                raise
            # Some of the data may have been written.
            await seek(session, handle, position, what)
            await write_all(session, handle, data, what)
        position += len(data)
    return position


async def make_room(session: Session) -> bool:
    """Remove the kept parts, which must never be why a file does not fit. True if any went."""
    if session.has_made_room:
        return False
    session.has_made_room, freed = True, False
    searched = itertools.count(1)

    async def clear(session: Session, folder: str) -> list[str]:
        nonlocal freed
        if next(searched) > _MAX_FOLDERS_TO_SEARCH or not names.fits(names.join(folder, "*")):
            return []
        listed = await listing.find_all(session, folder, "*", f"cannot list {folder}")
        entries = [entry for entry in listed if not names.local_name_problem(entry.name)]
        # Recovery needs to see the part that was replacing a file.
        if not any(temporary_names.replaced_name(entry.name) for entry in entries):
            for entry in entries:
                if temporary_names.start_time(entry.name) and not is_claimed(session, entry.path):
                    with suppress(CallFailed):
                        await session.call(
                            calls.DeleteFile(entry.path), f"cannot remove {entry.path}"
                        )
                        freed = True
        return [one.path for one in entries if one.is_folder and not is_network_folder(one)]

    await listing.walk(partial(listing.in_turn, session), [names.ROOT], clear)
    return freed


async def write_all(session: Session, handle: int, data: bytes, what: str) -> None:
    while data:
        written = await session.call(calls.WriteFile(handle, data), what)
        if written > len(data):
            raise ProtocolError(f"{what}: the reply to WriteFile claims more bytes than were sent")
        if not written:
            raise CallFailed(Error.DISK_FULL, what)
        data = data[written:]


async def _set_time(session: Session, path: str, modified: float, what: str) -> None:
    request = calls.CreateFile(path, Access.WRITE, Share.READ, Disposition.OPEN_EXISTING)
    try:
        async with session.opened(request, what) as handle:
            setting = calls.SetFileTime(handle, written=to_filetime(modified))
            await session.niceties.require(session, setting, what)
    except CallAbandoned:
        await _wait_until_released(session, path, what)
        raise


def _has_mtime(entry: Entry | None, modified: float) -> bool:
    return abs(((entry and entry.modified) or 0) - modified) <= _FAT_TICK_SECONDS


async def _wait_until_released(session: Session, path: str, what: str) -> None:
    """A handheld closes the files of a session a moment after it ends."""
    request = calls.CreateFile(path, Access.WRITE, Share.READ, Disposition.OPEN_EXISTING)
    deadline = time.monotonic() + _RELEASE_SECONDS
    while time.monotonic() < deadline:
        with suppress(CallFailed):
            async with session.opened(request, what):
                return
        await asyncio.sleep(_POLL_SECONDS)
    raise KeptOpen(f"{what}: a session that has ended still has it open")
