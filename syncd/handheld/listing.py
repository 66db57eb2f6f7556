"""What is in a handheld's folders, and which of it Windows CE itself manages.

A listing never mistakes a missing folder, or a failure, for an empty folder.
"""

import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from syncd.errors import ProtocolError, SyncdError
from syncd.handheld import names
from syncd.handheld.session import Session
from syncd.wince.rapi import calls
from syncd.wince.rapi.results import FindData
from syncd.wince.rapi.structures import MAX_LISTING_ENTRIES
from syncd.wince.win32 import MISSING, Attribute, CallFailed, Error, Find, from_filetime

_FIELDS = Find.NAME | Find.ATTRIBUTES | Find.WRITTEN | Find.SIZE_HIGH | Find.SIZE_LOW
_NO_MATCH = (Error.FILE_NOT_FOUND, Error.NO_MORE_FILES)
_NO_REASON = 0

# Contacts and the calendar on Windows Mobile. It can be read, but Windows never closes it.
CONTACTS_FILE = names.fold("\\pim.vol")
NETWORK = "\\Network"
NETWORK_NOTE = f"left out {NETWORK}, which holds other machines' shares; name it to include it"

# The mail and settings databases at the root, and the registry's hives wherever they are.
_ALWAYS_OPEN = re.compile(r"\\(cemail|mxip_\w+)\.vol|.*\\(system|user)\.hv", re.IGNORECASE)

Worker = TypeVar("Worker")
Folder = TypeVar("Folder")
# Like `Handheld.for_each`: it runs a function on each folder, and gives it a worker to use.
ForEach = Callable[[list[Folder], Callable[[Worker, Folder], Awaitable[object]]], Awaitable[None]]


class Entry(NamedTuple):
    """A file or folder on a handheld. `modified` is Unix time, or None where it has none.

    The name is as the handheld sent it: see `names.to_local_name` before putting it in a path.
    """

    path: str
    name: str
    size: int
    modified: float | None
    attributes: int

    @property
    def is_folder(self) -> bool:
        return bool(self.attributes & Attribute.FOLDER)

    @property
    def read_only(self) -> bool:
        return bool(self.attributes & Attribute.READ_ONLY)

    @property
    def in_rom(self) -> bool:
        return bool(self.attributes & (Attribute.IN_ROM | Attribute.ROM_MODULE))


ROOT_ENTRY = Entry(names.ROOT, "", 0, None, Attribute.FOLDER)


async def walk(
    for_each: ForEach[Folder, Worker],
    tops: Iterable[Folder],
    enter: Callable[[Worker, Folder], Awaitable[Iterable[Folder]]],
) -> None:
    """Walk down level by level. `enter` deals with a folder, and gives those to enter next."""
    pending = list(tops)

    async def visit(worker: Worker, folder: Folder) -> None:
        below = await enter(worker, folder)
        pending.extend(below)

    while pending:
        level, pending = pending, []
        await for_each(level, visit)


async def in_turn(
    worker: Worker, folders: list[Folder], work: Callable[[Worker, Folder], Awaitable[object]]
) -> None:
    """A `for_each` for a caller that has only one session."""
    for folder in folders:
        await work(worker, folder)


async def list_folder(session: Session, folder: str) -> list[Entry]:
    what = f"cannot list {folder}"
    if not names.fits(names.join(folder, "*")):
        await _require_folder(session, folder, what)
        return []  # The folder's path is too long for it to hold any file.
    found = await find_all(session, folder, "*", what)
    if not found:
        found = await _find_one_by_one(session, folder, "*", what)
    if not found:
        await _require_folder(session, folder, what)
    return found


async def stat(session: Session, path: str) -> Entry | None:
    """The entry at a path, or None if there is none. A failed lookup raises."""
    if path == names.ROOT:
        return ROOT_ENTRY
    name = names.base_name(path)
    found = await search(session, names.parent(path), name, f"cannot find {path}")
    if not found:
        return None
    entry = min(found, key=lambda entry: entry.name != name)
    # Accept the handheld's letter case, but never a different name.
    if names.fold(entry.name) != names.fold(name):
        return entry._replace(path=path, name=name)
    return entry


async def stat_all(session: Session, paths: Iterable[str]) -> dict[str, Entry]:
    """The entries of those paths that exist, with one listing for each folder."""
    wanted = {path: names.fold(path) for path in paths}
    listed = {names.ROOT: ROOT_ENTRY}
    for folder in dict.fromkeys(map(names.parent, wanted)):
        entries = await search(session, folder, "*", f"cannot list {folder}")
        listed |= {names.fold(entry.path): entry for entry in entries}
    return {path: listed[folded] for path, folded in wanted.items() if folded in listed}


async def search(session: Session, folder: str, pattern: str, what: str) -> list[Entry]:
    """What the handheld matches to a name or a wildcard; nothing if the folder is missing."""
    found = await find_all(session, folder, pattern, what)
    try:
        return found or await _find_one_by_one(session, folder, pattern, what)
    except CallFailed as failure:
        if failure.code != Error.PATH_NOT_FOUND:
            raise
        return []


async def find_all(session: Session, folder: str, pattern: str, what: str) -> list[Entry]:
    """Search in one call. An empty result may also mean a missing folder or a failure."""
    try:
        found = await session.call(calls.FindAllFiles(names.join(folder, pattern), _FIELDS), what)
    except CallFailed:
        return []
    return [_entry(folder, data) for data in found]


async def fingerprint(session: Session, path: str) -> list[int]:
    """A file's size, times and object id, which tell it from most others. Empty if it is gone."""
    with suppress(CallFailed):
        request = calls.FindAllFiles(path, _FIELDS | Find.CREATED | Find.OID)
        for data in await session.call(request, f"cannot find {path}"):
            return [data.size_high << 32 | data.size_low, data.written, data.created, data.oid]
    return []


async def _find_one_by_one(session: Session, folder: str, pattern: str, what: str) -> list[Entry]:
    try:
        handle, first = await session.call(calls.FindFirstFile(names.join(folder, pattern)), what)
    except CallFailed as failure:
        if failure.code in _NO_MATCH:
            return []
        if failure.code == _NO_REASON and await _may_be_no_match(session, folder, pattern, what):
            return []
        raise
    found = [first]
    try:
        while len(found) <= MAX_LISTING_ENTRIES:
            found.append(await session.call(calls.FindNextFile(handle), what))
        raise ProtocolError(f"{what}: FindNextFile gave over {MAX_LISTING_ENTRIES:,} entries")
    except CallFailed as failure:
        if failure.code != Error.NO_MORE_FILES:
            raise
    finally:
        with suppress(SyncdError):
            await session.call(calls.FindClose(handle))
    return [_entry(folder, data) for data in found]


async def _may_be_no_match(session: Session, folder: str, pattern: str, what: str) -> bool:
    """Check a search that failed without an error code. An unreadable folder still raises."""
    if names.has_wildcard(pattern):
        await attributes_of(session, folder, what)
        return True
    return await attributes_of(session, names.join(folder, pattern), what) is None


async def attributes_of(session: Session, path: str, what: str) -> int | None:
    """A path's attributes, or None if nothing is there. A failed lookup raises."""
    try:
        return await session.call(calls.GetFileAttributes(path), what)
    except CallFailed as failure:
        if failure.code not in MISSING:
            raise
        return None


async def set_attributes(session: Session, path: str, attributes: int) -> None:
    """A nicety. It does nothing on a modern handheld, which has no known call for it."""
    what = f"cannot set the attributes of {path}"
    await session.ask(calls.SetFileAttributes(path, attributes), what)


async def _require_folder(session: Session, folder: str, what: str) -> None:
    if folder == names.ROOT:
        return
    if not (await attributes_of(session, folder, what) or 0) & Attribute.FOLDER:
        raise CallFailed(Error.PATH_NOT_FOUND, what)


def _entry(folder: str, data: FindData) -> Entry:
    size = 0 if data.attributes & Attribute.FOLDER else data.size_high << 32 | data.size_low
    modified = from_filetime(data.written) if data.written else None
    return Entry(names.join(folder, data.name), data.name, size, modified, data.attributes)


def is_always_open(path: str) -> bool:
    """Whether the system keeps this file to itself, so that no user can close it."""
    return bool(_ALWAYS_OPEN.fullmatch(path))


def is_network_folder(entry: Entry) -> bool:
    """It has a storage card's attributes, but its subfolders are on file servers."""
    mounted = entry.is_folder and bool(entry.attributes & Attribute.TEMPORARY)
    return mounted and names.fold(entry.path) == names.fold(NETWORK)
