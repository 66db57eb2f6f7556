"""The local folder of a pair. Each change first checks that the file is as the plan saw it."""

import asyncio
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from syncd.handheld.files import OnData
from syncd.handheld.in_use import Writers
from syncd.handheld.local import copy_permissions, make_folder, open_regular
from syncd.handheld.relative_paths import lineage, unnumbered
from syncd.tools.sync import disk
from syncd.tools.sync.models import (
    TICK_SECONDS,
    ChangedMeanwhile,
    Entry,
    Side,
    is_settled,
)
from syncd.tools.sync.steps import Successors
from syncd.tools.sync.trash import Trash
from syncd.util.durable import flush_folder

_CHUNK_BYTES = 2**20
_FAT_RESOLUTION_NS = 10**7
_READ_BITS = stat.S_IRGRP | stat.S_IROTH


def local_entry(path: str, status: os.stat_result) -> Entry:
    if stat.S_ISDIR(status.st_mode):
        return Entry(path, is_folder=True)
    # The ctime shows an edit even if the mtime was put back.
    times = f"{status.st_mtime_ns}:{status.st_ctime_ns}"
    # Files that were written together share both times, and renaming their folders changes
    # neither. A disk with coarse times, such as FAT, may have no lasting inodes.
    if status.st_ctime_ns % _FAT_RESOLUTION_NS:
        times += f":{status.st_ino}"
    return Entry(path, False, status.st_size, status.st_mtime, times)


def is_regular(file: Path) -> bool:
    return file.is_file() and not file.is_symlink()


async def digest_of(file: Path, on_data: OnData | None = None) -> bytes:
    digest = hashlib.sha256()
    with open_regular(file) as stream:
        while data := stream.read(_CHUNK_BYTES):
            digest.update(data)
            if on_data:
                on_data(data)
            await asyncio.sleep(0)
    return digest.digest()


class LocalFolder:
    def __init__(self, root: Path, trash: Trash) -> None:
        self.root = root
        self._trash = trash
        self._writers = Writers()
        # What this run has renamed, by the old path, with the new path; and the folders it made.
        self._renamed: dict[str, tuple[Entry, str]] = {}
        self._created: set[Path] = set()
        self._private = Successors()

    def locate(self, path: str) -> Path:
        return disk.local_path(self.root, path)

    def stat(self, path: str) -> Entry:
        """The file as it is now, before its contents are read."""
        try:
            status = self.locate(path).lstat()
        except FileNotFoundError:
            raise ChangedMeanwhile from None
        if not stat.S_ISREG(status.st_mode):
            raise ChangedMeanwhile
        return local_entry(path, status)._replace(settled=_is_settled_here(status.st_mtime))

    def require_same(self, entry: Entry) -> None:
        now = self.stat(entry.path)
        if (now.size, now.times) != (entry.size, entry.times):
            raise ChangedMeanwhile

    def require_closed(self, path: str) -> None:
        self._writers.require_none(self.locate(path))

    def expect_successors(self, gone: Iterable[Entry]) -> None:
        """The handheld has lost these files, so a new one may be one of them, edited."""
        readers = {}
        for file in gone:
            with suppress(OSError):
                readers[file] = _readers(self.root, self.locate(file.path))
        private = (file for file in readers if readers[file] != _READ_BITS)
        self._private = Successors(sorted(private, key=readers.__getitem__))

    def predecessor(self, path: str) -> Path:
        """The file whose permissions a download to `path` takes, or else that path."""
        conflict_copy = self._renamed[path][1] if path in self._renamed else path
        old_name = self._private.of(Entry(path)) or path
        files = map(self.locate, (path, conflict_copy, unnumbered(path), old_name))
        return next(filter(is_regular, files), self.locate(path))

    async def read(self, path: str, on_data: OnData | None = None) -> Entry:
        entry = self.stat(path)
        digest = await digest_of(self.locate(path), on_data)
        self.require_same(entry)
        return entry._replace(digest=digest)

    async def make_folders(self, path: str) -> None:
        """Create a folder and those above it, never through a symbolic link."""
        for folder in map(self.locate, reversed(list(lineage(path)))):
            if make_folder(folder):
                self._created.add(folder)
                await asyncio.to_thread(flush_folder, folder.parent)

    async def change_case(self, path: str, new_path: str) -> None:
        source = self.locate(path)
        if source.is_file():
            self.require_closed(path)
        with _name_must_be_free():
            await disk.in_turn(disk.change_case, source, self.locate(new_path))

    async def rename(self, old: Entry, new_path: str) -> None:
        source, target = self.locate(old.path), self.locate(new_path)

        def prepare() -> None:
            self.require_same(old)
            self.require_closed(old.path)
            self._keep_as_private(source, target, source)

        with _name_must_be_free():
            await disk.in_turn(disk.rename_checked, source, target, prepare)
        self._renamed[old.path] = old, new_path

    async def delete(self, old: Entry) -> None:
        check = await self._verify(old)
        backup = self._trash.place_for(Side.LOCAL, old.path)
        await disk.in_turn(disk.rename_checked, self.locate(old.path), backup, check)

    async def place(
        self, part: Path, path: str, modified: float | None, old: Entry | None
    ) -> Entry:
        """Durably give a finished download its name. Only the file `old` may be replaced."""
        target = self.locate(path)
        if is_regular(predecessor := self.predecessor(path)):
            copy_permissions(predecessor, part)
            self._keep_as_private(predecessor, target, part)
        await asyncio.to_thread(disk.flush, part, modified)
        before = old or (self._renamed[path][0] if path in self._renamed else None)
        if before and local_entry(path, part.stat()).times == before.times:
            # FAT has no ctime, so other pairs of this folder would not see that the file changed.
            await asyncio.to_thread(disk.flush, part, part.stat().st_mtime + TICK_SECONDS)
        written = part.stat()
        with _name_must_be_free():
            if old:
                check = await self._verify(old)
                backup = self._trash.place_for(Side.LOCAL, old.path)
                await disk.in_turn(disk.replace_checked, part, target, backup, check)
            else:
                await disk.in_turn(disk.rename_to_free_name, part, target)
        placed, inode = self.stat(path), target.lstat().st_ino
        if old:
            await asyncio.to_thread(flush_folder, backup.parent)
        await asyncio.to_thread(flush_folder, target.parent)
        untouched = (placed.size, placed.modified) == (written.st_size, written.st_mtime)
        untouched = untouched and inode == written.st_ino
        return placed._replace(size=written.st_size, settled=placed.settled and untouched)

    def _keep_as_private(self, source: Path, target: Path, file: Path) -> None:
        """Before `file` becomes `target`, shut out those whom the folders of `source` shut out."""
        # A folder that is renamed on the handheld is made anew here, and must stay private.
        guard = min(self._created.intersection(target.parents), default=file)
        for folder in set(source.parents).difference(target.parents):
            mode = folder.stat().st_mode
            denied = sum(bits for bits in (stat.S_IRWXG, stat.S_IRWXO) if not mode & bits & 0o111)
            if (now := stat.S_IMODE(guard.stat().st_mode)) & denied:
                guard.chmod(now & ~denied)

    async def _verify(self, old: Entry) -> Callable[[], None]:
        """Check a file's contents, and return a quick check that it is still that file."""
        self.require_same(old)
        file = self.locate(old.path)
        # On FAT, another run's replacement can have the same size and times.
        inode = file.lstat().st_ino
        if (await self.read(old.path)).digest != old.digest:
            raise ChangedMeanwhile

        def check() -> None:
            self.require_same(old)
            self.require_closed(old.path)
            if file.lstat().st_ino != inode:
                raise ChangedMeanwhile

        return check


@contextmanager
def _name_must_be_free() -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        raise ChangedMeanwhile from None


def _readers(root: Path, file: Path) -> int:
    """The read bits of a file for its group and others, less those that its folders shut out."""
    bits = file.stat().st_mode & _READ_BITS
    for folder in file.relative_to(root).parents[:-1]:
        bits &= (root / folder).stat().st_mode << 2  # The search bit, in the read bit's place.
    return bits


def _is_settled_here(modified: float) -> bool:
    return is_settled(modified, time.time() - TICK_SECONDS)
