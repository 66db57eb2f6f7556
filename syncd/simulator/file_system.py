"""Opening, reading and changing files, refusing what a handheld would refuse."""

import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from syncd.simulator.host_folders import Volume
from syncd.simulator.options import SimulatorOptions
from syncd.simulator.store import Clock, Place, Store
from syncd.wince.win32 import Access, Attribute, CallFailed, Disposition, Error, Share

_COPY_BYTES = 2**20
_EXTRA_ATTRIBUTES = Attribute.HIDDEN | Attribute.SYSTEM
_NEED_A_FILE = (Disposition.OPEN_EXISTING, Disposition.TRUNCATE_EXISTING)
_EMPTY_THE_FILE = (Disposition.CREATE_ALWAYS, Disposition.TRUNCATE_EXISTING)


@dataclass(eq=False)
class OpenFile:
    place: Place
    stream: BinaryIO
    access: int
    share: int
    volume: Volume
    clock: Clock
    size_limit: int | None
    on_close: Callable[["OpenFile"], None]
    written: bool = False

    @property
    def size(self) -> int:
        if self.place.built_in:
            return len(self.place.built_in.data)
        return os.fstat(self.stream.fileno()).st_size

    def read(self, count: int) -> bytes:
        self._require(Access.READ)
        return self.stream.read(count)

    def write(self, data: bytes) -> int:
        """Write as much as fits, and return the count."""
        self._require(Access.WRITE)
        if not data:
            return 0
        size, position = self.size, self.stream.tell()
        count = self._largest_size(size, position + len(data)) - position
        if count <= 0:
            raise CallFailed(Error.DISK_FULL)
        written = self.stream.write(data[:count])
        self.written = True
        self.volume.account(max(position + written - size, 0))
        self.touch()
        return written

    def seek(self, distance: int, method: int) -> int:
        if method not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise CallFailed(Error.INVALID_PARAMETER)
        position = (0, self.stream.tell(), self.size)[method] + distance
        if not 0 <= position < 2**63:
            raise CallFailed(Error.INVALID_PARAMETER)
        return self.stream.seek(position)

    def set_time(self, unix_time: float) -> None:
        self._require(Access.WRITE)
        os.utime(self.stream.fileno(), (unix_time, unix_time))

    def touch(self) -> None:
        """Replace the mtime that the host gave the file with the handheld's own time."""
        if self.clock.offset:
            now = self.clock.now()
            os.utime(self.stream.fileno(), (now, now))

    def close(self) -> None:
        self.stream.close()
        self.on_close(self)

    def _largest_size(self, size: int, wanted: int) -> int:
        if wanted <= size:
            return wanted
        allowed = wanted if self.size_limit is None else min(wanted, self.size_limit)
        return size + self.volume.room_for(max(allowed - size, 0))

    def _require(self, access: Access) -> None:
        if not self.access & access:
            raise CallFailed(Error.ACCESS_DENIED)


class FileSystem:
    def __init__(self, store: Store, clock: Clock, options: SimulatorOptions) -> None:
        self.store = store
        self._clock = clock
        self._options = options
        self._open_files: set[OpenFile] = set()

    def open(
        self, path: str, access: int, share: int, disposition: int, attributes: int = 0
    ) -> OpenFile:
        place = self.store.locate(path)
        _check_disposition(place, disposition)
        if place.built_in and place.built_in.in_rom and disposition == Disposition.CREATE_ALWAYS:
            place = Place(place.host)  # The new file shadows the one in ROM.
        fresh = not place.exists or disposition in _EMPTY_THE_FILE
        if changes := fresh or bool(access & Access.WRITE):
            self._check_writable(place)
        needed = access | Access.WRITE if changes else access
        if place.built_in and place.built_in.share is not None:
            holders = [(place.host, int(Access.WRITE), place.built_in.share)]
        else:
            holders = list(self._holders())
        for host, their_access, their_share in holders:
            shared = _permits(their_share, needed) and _permits(share, their_access)
            if host == place.host and not shared:
                raise CallFailed(Error.SHARING_VIOLATION)
        volume = self.store.volume_of(place.host)
        limit = self._options.max_file_size if volume is self.store.memory else None
        stream = self._create(place, attributes) if fresh else _open_existing(place, changes)
        file = OpenFile(
            place, stream, access, share, volume, self._clock, limit, self._open_files.discard
        )
        self._open_files.add(file)
        if fresh:
            file.touch()
        return file

    def make_folder(self, path: str) -> None:
        place = self.store.locate(path)
        if place.exists:
            raise CallFailed(Error.ALREADY_EXISTS)
        self.store.check_changeable(place)
        with self.store.index.changing(new=place.host):
            place.host.mkdir()

    def remove_folder(self, path: str) -> None:
        place = self.store.existing(path)
        self.store.check_changeable(place)
        if not place.is_folder:
            raise CallFailed(Error.PATH_NOT_FOUND)
        if self.store.find(path + "\\*"):
            raise CallFailed(Error.DIR_NOT_EMPTY)
        with self.store.index.changing(gone=place.host):
            place.host.rmdir()
        self.store.extra_attributes.pop(place.host, None)

    def delete(self, path: str) -> None:
        place = self.store.existing(path)
        self._check_writable(place)
        self._check_closed(place.host)
        with self.store.index.changing(gone=place.host):
            place.host.unlink()
        self._forget(place)

    def move(self, source_path: str, target_path: str) -> None:
        source, target = self.store.existing(source_path), self.store.locate(target_path)
        self.store.check_changeable(source)
        self._check_closed(source.host)
        if target.host == source.host:
            respelt = target_path.replace("/", "\\").rstrip("\\").rpartition("\\")[2]
            target = Place(source.host.with_name(respelt))
        if target.exists:
            raise CallFailed(Error.ALREADY_EXISTS)
        self.store.check_changeable(target)
        if self.store.volume_of(source.host) is self.store.volume_of(target.host):
            with self.store.index.changing(gone=source.host, new=target.host):
                source.host.rename(target.host)
            if extra := self.store.extra_attributes.pop(source.host, 0):
                self.store.extra_attributes[target.host] = extra
        elif source.is_folder:
            raise CallFailed(Error.NOT_SAME_DEVICE)
        else:
            self._check_writable(source)
            self.copy(source_path, target_path, Disposition.CREATE_NEW)
            self.delete(source_path)

    def copy(self, source_path: str, target_path: str, disposition: Disposition) -> None:
        reading = (Access.READ, Share.READ, Disposition.OPEN_EXISTING)
        with closing(self.open(source_path, *reading)) as source:
            target = self.open(target_path, Access.WRITE, Share.NONE, disposition)
            try:
                with closing(target):
                    while chunk := source.read(_COPY_BYTES):
                        _write_all(target, chunk)
                    if source.place.status:
                        target.set_time(source.place.status.st_mtime)
            except CallFailed:
                self.delete(target_path)
                raise

    def put(self, path: str, data: bytes) -> None:
        """Write a whole file, and any folders that it needs, as a program on the handheld would."""
        names = path.split("\\")
        for depth in range(1, len(names)):
            if not self.store.locate(folder := "\\".join(names[:depth])).exists:
                self.make_folder(folder)
        with closing(self.open(path, Access.WRITE, Share.NONE, Disposition.CREATE_ALWAYS)) as file:
            _write_all(file, data)

    def set_attributes(self, path: str, attributes: int) -> None:
        place = self.store.existing(path)
        self.store.check_changeable(place)
        if place.status and not place.is_folder:
            writable = 0 if attributes & Attribute.READ_ONLY else stat.S_IWUSR
            place.host.chmod(stat.S_IMODE(place.status.st_mode) & ~stat.S_IWUSR | writable)
        self.store.extra_attributes[place.host] = attributes & _EXTRA_ATTRIBUTES

    def _create(self, place: Place, attributes: int) -> BinaryIO:
        mode = 0o444 if attributes & Attribute.READ_ONLY else 0o666
        flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with self.store.index.changing(new=place.host):
            stream = io.FileIO(os.open(place.host, flags, mode), "r+")
        self._forget(place)
        if attributes & _EXTRA_ATTRIBUTES:
            self.store.extra_attributes[place.host] = attributes & _EXTRA_ATTRIBUTES
        return stream

    def _forget(self, place: Place) -> None:
        self.store.extra_attributes.pop(place.host, None)
        if place.status:
            self.store.volume_of(place.host).account(-place.status.st_size)

    def _check_writable(self, place: Place) -> None:
        self.store.check_changeable(place)
        if place.is_folder or (place.status and not place.status.st_mode & stat.S_IWUSR):
            raise CallFailed(Error.ACCESS_DENIED)

    def _check_closed(self, host: Path) -> None:
        depth = len(host.parts)
        if any(held.parts[:depth] == host.parts for held, _, _ in self._holders()):
            raise CallFailed(Error.SHARING_VIOLATION)

    def _holders(self) -> Iterator[tuple[Path, int, int]]:
        """The host path, access and share mode of each file that a session or program has open."""
        for file in self._open_files:
            yield file.place.host, file.access, file.share
        for path in self._options.open_logs:
            with suppress(CallFailed):
                yield self.store.existing(path).host, Access.WRITE, Share.READ


def _permits(share: int, access: int) -> bool:
    pairs = ((Access.READ, Share.READ), (Access.WRITE, Share.WRITE))
    return all(share & allowed for wanted, allowed in pairs if access & wanted)


def _check_disposition(place: Place, disposition: int) -> None:
    if disposition not in tuple(Disposition):
        raise CallFailed(Error.INVALID_PARAMETER)
    if place.is_folder:
        raise CallFailed(Error.ACCESS_DENIED)
    if place.exists and disposition == Disposition.CREATE_NEW:
        raise CallFailed(Error.FILE_EXISTS)
    if not place.exists and disposition in _NEED_A_FILE:
        raise CallFailed(Error.FILE_NOT_FOUND)


def _open_existing(place: Place, for_writing: bool) -> BinaryIO:
    if place.built_in is None:
        return io.FileIO(place.host, "r+" if for_writing else "r")
    if place.built_in.attributes & Attribute.ROM_MODULE:
        raise CallFailed(Error.ACCESS_DENIED)
    return io.BytesIO(place.built_in.data)


def _write_all(file: OpenFile, data: bytes) -> None:
    if file.write(data) < len(data):
        raise CallFailed(Error.DISK_FULL)
