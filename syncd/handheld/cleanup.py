"""Dealing with what interrupted runs left on a handheld.

Any command may `restore` a user's file to its name. Only one that writes may `clear_parts`.
Both leave alone whatever a live run has claimed.
"""

import asyncio
import itertools
import json
import os
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress

from pydantic import ValidationError

from syncd.errors import InvalidInput, LimitExceeded, SyncdError
from syncd.handheld import atomic_writes, listing, names, reading, temporary_names, writing
from syncd.handheld.listing import Entry
from syncd.handheld.session import Session
from syncd.handheld.temporary_names import claim, is_claimed
from syncd.util.durable import NewerFormat, Versioned, decode
from syncd.wince.rapi import calls
from syncd.wince.win32 import Attribute, CallFailed

# A live run keeps a file renamed for only a few calls.
_LIVE_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.01
_MAX_NAMES_TO_TRY = 1000
_MAX_LOG_BYTES = 2**22
_LOG_PREFIX = f"{temporary_names.OWN_PREFIX}collecting-"


async def find_own(session: Session, folder: str, what: str = "") -> list[Entry]:
    """A folder's `.syncd-*` entries, in one call."""
    if not names.fits(names.join(folder, temporary_names.PATTERN)):
        return []
    what = what or f"cannot list {folder}"
    return await listing.find_all(session, folder, temporary_names.PATTERN, what)


async def restore(session: Session, entries: Sequence[Entry]) -> bool:
    """Give files their names back. True if the folder's listing may now be out of date."""
    hidden = [(one, name) for one in entries if (name := temporary_names.original_name(one.name))]
    for entry, name in hidden:
        target = names.join(names.parent(entry.path), name)
        waiting = (one.path for one in entries if temporary_names.is_successor(one.name, target))
        try:
            await put_back(session, entry.path, target, successor=next(waiting, None))
        except CallFailed:
            # A collect's file stays in the listing, for the caller to report.
            if not temporary_names.collected_from(entry.name):
                raise
    return bool(hidden)


async def put_back(
    session: Session,
    path: str,
    target: str,
    *,
    successor: str | None = None,
    remove_old: atomic_writes.RemoveOld | None = None,
) -> str | None:
    """Deal with the file `target`, which a dead run left at `path`. Gives its path if it is back.

    The options are those of `atomic_writes.settle`.
    """
    with claim(session, old_version := temporary_names.as_old_version(path)) as ours:
        if not ours or await listing.attributes_of(session, path, f"cannot find {path}") is None:
            return None
        if temporary_names.collected_from(names.base_name(path)):
            return await restore_collected(session, path, target)
        is_back = await atomic_writes.settle(session, old_version, target, successor, remove_old)
        return target if is_back else None


async def wait_for_replacements(session: Session, entries: Sequence[Entry]) -> None:
    """Wait briefly for live runs, so that a reader does not miss a file that is being replaced."""
    old_versions = [
        temporary_names.as_old_version(one.path)
        for one in entries
        if temporary_names.replaced_name(one.name)
    ]
    with suppress(TimeoutError):
        async with asyncio.timeout(_LIVE_WAIT_SECONDS):
            while any(is_claimed(session, path) for path in old_versions):
                await asyncio.sleep(_POLL_SECONDS)


async def restore_collected(session: Session, hidden: str, target: str) -> str:
    """Undo a collect's rename, and give the file's path. A newer file keeps the name."""
    folder, original, what = (
        names.parent(target),
        names.base_name(target),
        f"cannot put back {target}",
    )
    for name in itertools.islice(temporary_names.collected_names(original), _MAX_NAMES_TO_TRY):
        there = await listing.attributes_of(session, path := names.join(folder, name), what)
        if there is None or there & Attribute.IN_ROM:
            break
    await atomic_writes.move_to_freed_name(session, hidden, path, what)
    return path


async def clear_parts(
    session: Session, entries: Sequence[Entry], *, kept_too: bool = False
) -> None:
    """Remove the unfinished copies of dead runs. Call `restore` first: it needs to see them."""
    for part in entries:
        if temporary_names.is_part(part.name) and not is_claimed(session, part.path):
            if part.is_folder:
                await _discard_folder(session, part.path)
            elif kept_too or not temporary_names.is_kept(part.name):
                await _discard_file(session, part.path)


async def _discard_file(session: Session, part: str) -> None:
    """Remove a part, unless an old version points to it and would look obsolete without it."""
    pattern = names.base_name(part).removesuffix(".part") + "-*"
    if not await listing.search(session, names.parent(part), pattern, f"cannot remove {part}"):
        await atomic_writes.discard(session, part)


async def _discard_folder(session: Session, part: str) -> None:
    # Rename it first, so that a run that is still filling it cannot publish half of it.
    ours = names.join(names.parent(part), temporary_names.new_part_name())
    with suppress(CallFailed):
        await session.call(calls.MoveFile(part, ours), f"cannot remove {part}")
        await atomic_writes.remove_part_folder(session, ours)


class _Log(Versioned):
    folders: list[str]


@asynccontextmanager
async def collect_log(
    session: Session, folders: Collection[str], renamed: Collection[str]
) -> AsyncIterator[None]:
    """Keep a file at the root that names the folders in which a collect is renaming files.

    If the link drops, it lets the next command, on any machine, put those files back. It outlasts
    the block if `renamed` is not empty by then.
    """
    path = names.join(names.ROOT, _LOG_PREFIX + os.urandom(4).hex())
    source = writing.from_bytes(json.dumps({"version": 1, "folders": sorted(folders)}).encode())
    with claim(session, path):
        try:
            with suppress(CallFailed):  # A full handheld must still be collected from.
                await writing.write_file(session, path, source, None, f"cannot write {path}")
            yield
        finally:
            if not renamed:
                with suppress(SyncdError):
                    await atomic_writes.discard(session, path)


async def undo_collects(session: Session) -> list[str]:
    """Act on the logs of dead runs, and give the paths of the files that are back."""
    restored: list[str] = []
    logs = await listing.find_all(
        session, names.ROOT, f"{_LOG_PREFIX}*", f"cannot list {names.ROOT}"
    )
    for log in logs:
        if not log.name.startswith(_LOG_PREFIX) or names.local_name_problem(log.name):
            continue
        # A log that cannot be finished now stays for the next command.
        with (
            claim(session, log.path) as ours,
            suppress(CallFailed, InvalidInput, LimitExceeded, NewerFormat),
        ):
            if ours:
                folders = parse_collect_log(
                    await reading.read_bytes(session, log.path, _MAX_LOG_BYTES)
                )
                if all([await _put_back_in(session, folder, restored) for folder in folders]):
                    await atomic_writes.discard(session, log.path)
    return restored


def parse_collect_log(data: bytes) -> list[str]:
    """The folders. A torn log has none, since no file is renamed until the log is whole."""
    try:
        folders = decode(data, _Log, "a collect's log").folders
        return [names.remote_path(folder) for folder in folders]
    except (ValidationError, InvalidInput):
        return []


async def _put_back_in(session: Session, folder: str, restored: list[str]) -> bool:
    """False if something is left to do, as when the folder's card is out."""
    finished = await listing.stat(session, names.top_folder(folder)) is not None
    for entry in await find_own(session, folder):
        if original := temporary_names.collected_from(entry.name):
            target = names.join(folder, original)
            try:
                if path := await put_back(session, entry.path, target):
                    restored.append(path)
            except CallFailed:
                finished = False
    return finished
