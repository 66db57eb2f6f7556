"""Reading a file on a handheld, also one that a program there is still writing."""

import asyncio
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, Self

from syncd.errors import LimitExceeded, SyncdError
from syncd.handheld import listing, names
from syncd.handheld.session import Session
from syncd.util.text import format_size
from syncd.wince.rapi import calls
from syncd.wince.win32 import MISSING, Access, CallFailed, Disposition, Error, Share

OnData = Callable[[bytes], object]

# A legacy handheld seeks by a signed 32-bit distance, so a far offset takes several calls.
_MAX_SEEK = 2**31 - 1
MAX_FILE_BYTES = 2**40
# How often `follow` looks at its file.
POLL_SECONDS = 1.0
# Opening the file can lock its writer out for a moment, so it is opened when its listing changes.
# The listing of a file that stays open may never change, so it is also opened every few polls.
_POLLS_PER_OPEN = 5


class FileChanged(SyncdError):
    """A file changed while it was being copied."""

    default_advice = "Copy it again once nothing is writing to it."


class ReadResult(NamedTuple):
    """`may_be_torn` is true if a program on the handheld had the file open for writing."""

    size: int
    may_be_torn: bool


class RunningDigest:
    """Hashes a file while it is copied, and passes each piece on to `on_data`."""

    def __init__(self, on_data: OnData | None = None) -> None:
        self.hash, self._on_data = hashlib.sha256(), on_data

    def add(self, data: bytes) -> bytes:
        self.hash.update(data)
        if self._on_data:
            self._on_data(data)
        return data


class RangeReader:
    """An open file. Programs on the handheld can still write to it, but cannot replace it."""

    def __init__(self, session: Session, path: str, handle: int) -> None:
        self.session = session
        self._handle = handle
        self._what = f"cannot read {path}"
        self._position: int | None = 0

    @classmethod
    async def open(cls, session: Session, path: str) -> Self:
        request = _open(path, Share.READ | Share.WRITE)
        return cls(session, path, await session.call(request, f"cannot read {path}"))

    def is_open_in(self, session: Session) -> bool:
        return session is self.session and not session.has_lost(self._handle)

    async def close(self) -> None:
        with suppress(SyncdError):
            await self.session.call(calls.CloseHandle(self._handle))

    async def size(self) -> int:
        if (size := await _size_of(self.session, self._handle, self._what)) > MAX_FILE_BYTES:
            raise LimitExceeded(f"{self._what}: the handheld claims that it has {size:,} bytes")
        return size

    async def read(self, offset: int, count: int) -> bytes:
        """Exactly `count` bytes. Raises FileChanged if the file ends before that."""
        await self.send(offset, count, (data := bytearray()).extend)
        return bytes(data)

    async def send(self, offset: int, count: int, on_data: OnData) -> None:
        """As `read`, but piece by piece."""
        end = offset + count
        while offset < end:
            # After a failure, the handheld's position is unknown.
            position, self._position = self._position, None
            if position != offset:
                await seek(self.session, self._handle, offset, self._what)
            request = calls.ReadFile(self._handle, min(end - offset, self.session.chunk_size))
            piece = await self.session.call(request, self._what)
            if not 0 < len(piece) <= end - offset:
                raise FileChanged(f"{self._what}: its size changed during the copy")
            self._position = offset = offset + len(piece)
            on_data(piece)


def torn_note(path: str) -> str:
    return f"{path} is open for writing on the handheld, so it is copied as it stands"


async def read_file(
    session: Session,
    path: str,
    on_data: OnData,
    *,
    size: int | None,
    shared: bool,
    offset: int = 0,
) -> ReadResult:
    """Read from `offset` to the end. The result's size counts the whole file."""
    what = f"cannot read {path}"
    handle = None
    try:
        async with session.opened(_open(path), what) as handle:
            total = await _read_to_end(session, handle, on_data, size, offset, what)
            return ReadResult(total, False)
    except CallFailed as failure:
        started = handle is not None or offset > 0
        if failure.code != Error.SHARING_VIOLATION:
            raise
        if names.fold(path) == listing.CONTACTS_FILE:
            failure.advice = "Windows keeps it open. Copy it with `syncctl pull`, or exclude it."
        if not shared or started:
            raise
    return ReadResult(await _read_while_written(session, path, on_data), True)


async def read_bytes(session: Session, path: str, limit: int) -> bytes:
    content = bytearray()

    def gather(data: bytes) -> None:
        content.extend(data)
        if len(content) > limit:
            raise LimitExceeded(f"cannot read {path}: it is larger than {format_size(limit)}")

    await read_file(session, path, gather, size=None, shared=False)
    return bytes(content)


async def _read_while_written(session: Session, path: str, on_data: OnData) -> int:
    """Read a file twice. A writer may append, but any other change could mix two versions."""
    what, first, second = f"cannot read {path}", RunningDigest(on_data), RunningDigest()
    size = await read_from(session, path, 0, first.add)
    async with session.opened(_open(path, Share.READ | Share.WRITE), what) as handle:
        await RangeReader(session, path, handle).send(0, size, second.add)
    if first.hash.digest() != second.hash.digest():
        raise FileChanged(f"{what}: it changed during the copy")
    return size


async def read_ranges(
    session: Session, path: str, ranges: Iterable[tuple[int, int]]
) -> list[bytes]:
    """The bytes at each offset and length."""
    async with session.opened(_open(path), f"cannot read {path}") as handle:
        reader = RangeReader(session, path, handle)
        return [await reader.read(offset, length) for offset, length in ranges]


async def read_from(session: Session, path: str, offset: int, on_data: OnData) -> int:
    """Read from `offset` to the present end, without locking a writer out. Gives the size."""
    what = f"cannot read {path}"
    try:
        async with session.opened(_open(path, Share.READ | Share.WRITE), what) as handle:
            size = await _size_of(session, handle, what)
            await RangeReader(session, path, handle).send(offset, size - offset, on_data)
    except CallFailed as failure:
        if failure.code == Error.SHARING_VIOLATION and listing.is_always_open(path):
            failure.advice = "Windows keeps that file to itself, so it can never be copied."
        raise
    return size


def _open(path: str, share: int = Share.READ) -> calls.CreateFile:
    return calls.CreateFile(path, Access.READ, share, Disposition.OPEN_EXISTING)


async def _size_of(session: Session, handle: int, what: str) -> int:
    """The present size. A listing's may be out of date while a program writes the file."""
    low, high = await session.call(calls.GetFileSize(handle), what)
    return (high or 0) << 32 | low


async def seek(session: Session, handle: int, offset: int, what: str) -> None:
    steps, rest = divmod(offset, _MAX_SEEK)
    await session.call(calls.SetFilePointer(handle, rest, os.SEEK_SET), what)
    for _ in range(steps):
        await session.call(calls.SetFilePointer(handle, _MAX_SEEK, os.SEEK_CUR), what)


async def _read_to_end(
    session: Session,
    handle: int,
    on_data: OnData,
    size: int | None,
    offset: int,
    what: str,
) -> int:
    total = offset
    if offset:
        await seek(session, handle, offset, what)
    while True:
        wanted = session.chunk_size
        data = await session.call(calls.ReadFile(handle, wanted), what)
        total += len(data)
        if size is not None and (total > size or (total < size and not data)):
            raise FileChanged(f"{what}: its size changed during the copy")
        if data:
            on_data(data)
        if not data or (total == size and len(data) < wanted):
            return total


async def follow(
    session: Session, path: str, on_data: OnData, on_note: Callable[[str], object]
) -> None:
    """Pass on the whole file, and then whatever is added, as `tail -F` does, until cancelled."""
    offset = 0

    def take(data: bytes) -> None:
        nonlocal offset
        offset += len(data)
        on_data(data)

    seen = await listing.stat(session, path)
    await read_from(session, path, 0, take)
    for poll in itertools.count(1):
        await asyncio.sleep(POLL_SECONDS)
        listed = await listing.stat(session, path)
        if listed is None:
            if seen:
                on_note(f"{path} has gone; waiting for a new file of that name")
            seen, offset = None, 0
        elif listed != seen or poll % _POLLS_PER_OPEN == 0:
            try:
                if await read_from(session, path, offset, take) < offset:
                    on_note(f"{path} has shrunk; following it from its start")
                    offset = 0
                    await read_from(session, path, 0, take)
                seen = listed
            except FileChanged:
                pass  # The next poll sees its new size.
            except CallFailed as failure:
                if failure.code not in MISSING | {Error.SHARING_VIOLATION}:
                    raise
