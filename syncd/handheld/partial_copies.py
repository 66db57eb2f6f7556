"""Copying a large file into a part that outlasts an interruption, and continuing it when asked.

The part's name holds a digest of its source's size and times. It is continued only if those are
the same, and samples of the part match the source. Any other part of that file is removed.
"""

import asyncio
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from syncd.handheld import atomic_writes, listing, local, names, reading
from syncd.handheld.atomic_writes import RemotePart
from syncd.handheld.listing import Entry
from syncd.handheld.local import LocalError, LocalPart, LocalSource
from syncd.handheld.reading import FileChanged, OnData
from syncd.handheld.session import Session
from syncd.handheld.temporary_names import PartNames, Resumed, claim, is_part, start_time
from syncd.util.durable import user_state_folder
from syncd.wince.win32 import CallFailed

# Up to this size, starting again is cheap and nothing is kept.
MAX_SMALL_BYTES = 256 * 1024
CONTINUE_ADVICE = (
    "To keep what has arrived of large files, add --continue, or `resume = true` to a job's step."
)

# The samples come to 1% of the file at most. The last is the longest, since after a power cut a
# part may have its full size and not its last bytes.
_SAMPLES = 8
_SAMPLE_SHARE, _MAX_SAMPLE_BYTES = 1 / 2048, 4 * 1024
_TAIL_SHARE, _MAX_TAIL_BYTES = 1 / 200, 64 * 1024
_MTIME_TICK_SECONDS = 2
_LOCAL_CHUNK_BYTES = 2**20


class Download(NamedTuple):
    """A whole file in a part. `entry` describes the version that was read."""

    part: LocalPart
    entry: Entry
    may_be_torn: bool
    was_retried: bool

    async def commit(self, *, durable: bool = False) -> None:
        await self.part.commit(self.entry.modified, durable=durable)


@asynccontextmanager
async def downloading(
    session: Session,
    entry: Entry,
    target: Path,
    on_data: OnData | None,
    *,
    shared: bool,
    keep_part: bool = False,
    resume: bool = False,
    recheck: bool = False,
    attempts: int = 1,
) -> AsyncIterator[Download]:
    """Fetch a file into a part beside `target`, which is dropped unless it is committed.

    The file must have its listed size. With `recheck`, which costs a call, it must also be listed
    with that size and mtime afterwards. A file that fails these checks is tried `attempts` times.
    `on_data` gets all that each attempt reads, and what a continued part had already.
    """
    entry = entry._replace(path=names.exact_path(entry.path))
    for attempt in range(attempts):
        # A file that has just changed may do so again under the same mtime.
        keep = keep_part and attempt == 0
        async with AsyncExitStack() as stack:
            try:
                part, may_be_torn = await stack.enter_async_context(
                    _fetching(session, entry, target, on_data, shared, keep, resume)
                )
                # If a program is still writing the file, no later attempt would do better.
                if recheck and not may_be_torn:
                    await _require_unchanged(session, entry)
            except FileChanged:
                if attempts == 1:
                    raise
                now = await listing.stat(session, entry.path) or entry
                if not recheck and now.size == entry.size:
                    raise  # The cause was not a listing that is out of date.
                entry = entry._replace(size=now.size, modified=now.modified)
            else:
                yield Download(part, entry._replace(size=part.size), may_be_torn, attempt > 0)
                return
    raise FileChanged(f"cannot read {entry.path}: it keeps changing")


async def _require_unchanged(session: Session, file: Entry) -> None:
    now = await listing.stat(session, file.path)
    if not now or now.is_folder or (now.size, now.modified) != (file.size, file.modified):
        raise FileChanged(f"cannot read {file.path}: it changed during the copy")


@asynccontextmanager
async def _fetching(
    session: Session,
    entry: Entry,
    target: Path,
    on_data: OnData | None,
    shared: bool,
    keep_part: bool,
    resume: bool,
) -> AsyncIterator[tuple[LocalPart, bool]]:
    """One attempt. Gives the part, and whether a program had the file open for writing."""
    name, fingerprint, earlier = None, [], None
    # Without an mtime, nothing would show that the file has changed.
    if keep_part and entry.size > MAX_SMALL_BYTES and entry.modified is not None:
        fingerprint = await listing.fingerprint(session, entry.path)
    if fingerprint:
        _remove_old_journals()
        parts = PartNames(f"{session.identity} {entry.path}", fingerprint)
        name = parts.new()
        earlier = await _earlier_download(session, entry, target.parent, parts, resume=resume)
    with LocalPart(target, name) as part:

        def keep(data: bytes) -> None:
            part.write(data)
            if on_data:
                on_data(data)

        if earlier and part.take_over(earlier):
            with LocalSource(part.path, on_data) as copied:
                await _skip(copied, part.size)
        part.size, may_be_torn = await reading.read_file(
            session, entry.path, keep, size=entry.size, shared=shared, offset=part.size
        )
        if part.resumed and await listing.fingerprint(session, entry.path) != fingerprint:
            raise FileChanged(f"cannot read {entry.path}: it changed during the copy")
        yield part, may_be_torn
    if earlier:
        local.remove_unless_locked(earlier.path)  # It is still there if it was not taken over.


async def _earlier_download(
    session: Session, entry: Entry, folder: Path, parts: PartNames, *, resume: bool
) -> LocalSource | None:
    """The part to continue, if any. The file's other parts are removed."""
    found = None
    for path in list(folder.glob(parts.pattern)):
        if resume and not found and parts.has_same_source(path.name):
            with suppress(LocalError, FileChanged), LocalSource(path) as part:
                if part.size <= entry.size and await _agree(session, part, entry.path, part.size):
                    found = part
                    continue
        local.remove_unless_locked(path)
    return found


@asynccontextmanager
async def uploading(
    session: Session, source: LocalSource, target: str, modified: float, *, resume: bool
) -> AsyncIterator[RemotePart]:
    """Send a file into a part. `source` is read whole, including what was there already."""
    part, what, offset = RemotePart(session, target), f"cannot write {target}", 0
    parts = PartNames(names.base_name(target), [str(source.path.absolute()), *source.fingerprint])
    kept_path = names.join(names.parent(target), parts.new())
    with ExitStack() as claims:
        if source.size > MAX_SMALL_BYTES and names.fits(kept_path):
            _remove_old_journals()
            part.path = kept_path
            # Continue one of the file's parts, and remove the others that no live run is writing.
            for old in await listing.find_all(session, names.parent(target), parts.pattern, what):
                if not (is_part(old.name) and claims.enter_context(claim(session, old.path))):
                    continue
                fits = resume and parts.has_same_source(old.name) and old.size <= source.size
                if fits and not offset and await _agree(session, source, old.path, old.size):
                    part.path, offset = old.path, old.size
                    part.resumed = Resumed(offset, start_time(old.name))
                else:
                    await atomic_writes.discard(session, old.path)
        await _skip(source, offset)
        async with part.written(source.read, modified, offset):
            yield part


def _remove_old_journals() -> None:
    """Earlier releases stored each copy's progress here. Their parts are ordinary leftovers."""
    shutil.rmtree(user_state_folder() / "copies", ignore_errors=True)


async def has_arrived(session: Session, here: Path, there: Entry | None) -> bool:
    """Whether one large file is already a copy of the other, by size, mtime and samples."""
    if there is None or there.modified is None or there.size <= MAX_SMALL_BYTES:
        return False
    with suppress(LocalError), LocalSource(here) as file:
        same_time = abs(file.status.st_mtime - there.modified) < _MTIME_TICK_SECONDS
        if same_time and file.size == there.size:
            return await _agree(session, file, there.path, there.size)
    return False


async def _agree(session: Session, here: LocalSource, there: str, size: int) -> bool:
    """Compare samples of the first `size` bytes of a file here and one on the handheld."""
    ranges = list(_sample_ranges(size))
    try:
        samples = await reading.read_ranges(session, there, ranges)
    except (CallFailed, FileChanged):
        return False
    return size > 0 and samples == [here.read_at(*each) for each in ranges]


def _sample_ranges(size: int) -> Iterator[tuple[int, int]]:
    """The offset and length of each sample, from the first byte to the last."""
    length = min(int(size * _SAMPLE_SHARE), _MAX_SAMPLE_BYTES)
    for number in range(_SAMPLES):
        yield size * number // _SAMPLES, length
    length = min(int(size * _TAIL_SHARE), _MAX_TAIL_BYTES)
    yield size - length, length


async def _skip(file: LocalSource, count: int) -> None:
    """Read past the bytes that need no copying, so that digests and progress include them."""
    for offset in range(0, count, _LOCAL_CHUNK_BYTES):
        file.read(offset, min(count - offset, _LOCAL_CHUNK_BYTES))
        await asyncio.sleep(0)
