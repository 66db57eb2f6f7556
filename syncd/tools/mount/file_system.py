"""What programs see in the mounted folder: one handheld, or a subfolder for each."""

import asyncio
import errno
import itertools
import os
import stat
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from syncd.handheld import names
from syncd.handheld.listing import ROOT_ENTRY, Entry
from syncd.handheld.names import BadName
from syncd.tools.mount.errnos import os_error
from syncd.tools.mount.open_file import OpenFile
from syncd.tools.mount.tree import Tree, is_for_writing, is_writable

# The key in `FileSystem.trees` of a handheld that fills the whole mount.
WHOLE_MOUNT = ""

_BLOCK_BYTES = 512
_PREFERRED_IO_BYTES = 128 * 1024
_MAX_SIZE = 2**63 - 1
_MAX_NAME_LENGTH = 255
_THREAD_SECONDS = 2

Writing = Literal["goes on", "ended", "killed"]
Result = TypeVar("Result")


@dataclass
class _Handle:
    tree: Tree
    file: OpenFile
    flags: int
    # Where the tree is on this machine.
    root: Path
    opener: int
    # Opening has emptied a file that the handheld has.
    replaces: bool
    writers: set[int] = field(default_factory=set)


class FileSystem:
    """The methods follow libfuse's callbacks, of which those on an open file get no path.

    Paths start with a slash at the mounted folder. `thread` is the id of the calling thread.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.trees: dict[str, Tree] = {}
        self._handles: dict[int, _Handle] = {}
        self._folder_handles: dict[int, str] = {}
        self._numbers = itertools.count(1)
        self._started = time.time()

    async def getattr(self, path: str | None, handle: int | None) -> dict[str, int]:
        if opened := self._handles.get(handle or 0):
            await opened.file.refresh()
            return self._attributes(opened.file.entry)
        path = path or self._folder_handles[handle or 0]
        if path == "/":
            return self._attributes(ROOT_ENTRY)
        tree, remote = self._locate(path)
        return self._attributes(await tree.stat(remote))

    async def access(self, path: str, mode: int) -> None:
        # Each of R_OK, W_OK and X_OK is the owner's permission bit, shifted.
        if mode & ~((await self.getattr(path, None))["st_mode"] >> 6):
            raise os_error(errno.EACCES)

    async def opendir(self, path: str) -> int:
        self._folder_handles[number := next(self._numbers)] = path
        return number

    async def readdir(self, _path: None, handle: int) -> list[tuple[str, int, int]]:
        """Each name with its file type. The offset of 0 tells libfuse that this is all."""
        folders, files = [".", ".."], list[str]()
        if self._is_index(path := self._folder_handles[handle]):
            folders += self.trees
        else:
            tree, remote = self._locate(path)
            for entry in await tree.listdir(remote):
                (folders if entry.is_folder else files).append(entry.name)
        return [(name, stat.S_IFDIR, 0) for name in folders] + [
            (name, stat.S_IFREG, 0) for name in files
        ]

    async def releasedir(self, _path: None, handle: int) -> None:
        del self._folder_handles[handle]

    async def statfs(self, path: str) -> dict[str, int]:
        """Sizes that are unknown are 0, which file managers take as no limit."""
        total = free = 0
        if not self._is_index(path):
            tree, remote = self._locate(path)
            if not (volume := await tree.space(remote)).uncertain:
                total, free = volume.total_bytes or 0, volume.free_bytes or 0
        return {
            **dict.fromkeys(("f_bsize", "f_frsize"), _BLOCK_BYTES),
            **dict.fromkeys(("f_bfree", "f_bavail"), free // _BLOCK_BYTES),
            "f_blocks": total // _BLOCK_BYTES,
            "f_namemax": _MAX_NAME_LENGTH,
        }

    async def open(self, path: str, flags: int, thread: int) -> int:
        tree, remote = self._locate(path, changing=True)
        root = self.folder if WHOLE_MOUNT in self.trees else self.folder / path.split("/")[1]
        file, number = await tree.open(remote, flags), next(self._numbers)
        replaces = file.on_handheld and bool(flags & os.O_TRUNC)
        self._handles[number] = _Handle(tree, file, flags, root, thread, replaces)
        if flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) == os.O_RDWR:
            # A mapping ends at the size that the kernel last saw, so make it ask again.
            with suppress(OSError):
                await _in_thread(os.stat, self.folder / path[1:])
        return number

    async def read(self, _path: None, count: int, offset: int, handle: int) -> bytes:
        return await self._handles[handle].file.read(offset, count)

    async def write(
        self, handle: int, offset: int | None, data: bytes, thread: int, *, mapped: bool
    ) -> None:
        opened = self._handles[handle]
        # A mapping's pages come from whichever program happens to flush them.
        if not mapped:
            opened.writers.add(thread)
        await opened.file.write(data, offset, mapped=mapped)

    async def truncate(self, path: str | None, handle: int | None, size: int, thread: int) -> None:
        if opened := self._handles.get(handle or 0):
            opened.writers.add(thread)
            await opened.file.truncate(size)
        elif path:
            tree, remote = self._locate(path, changing=True)
            await tree.truncate(remote, size)

    async def flush(self, handle: int, thread: int) -> None:
        opened = self._handles[handle]
        if not (is_for_writing(opened.flags) and opened.file.needs_saving):
            return
        if opened.file.owns_path:
            path = opened.root.joinpath(*opened.file.path.split("\\"))
            writing = await _state_of_writing(path, thread, opened.opener, opened.writers)
            if writing == "goes on":
                return
            if writing == "killed" and opened.replaces:
                opened.file.give_up("the program that was replacing it was killed", errno.EIO)
        opened.writers.clear()
        await opened.file.save(closing=True)

    async def fsync(self, _path: None, _data_only: int, handle: int) -> None:
        await self._handles[handle].file.save()

    async def release(self, _path: None, handle: int) -> None:
        opened = self._handles.pop(handle)
        await opened.tree.release(opened.file, opened.flags)

    async def set_mtime(self, path: str, modified: float | None) -> None:
        if not self._is_index(path):
            tree, remote = self._locate(path)
            await tree.set_mtime(remote, modified)

    async def mkdir(self, path: str, _mode: int) -> None:
        tree, remote = self._locate(path, changing=True)
        await tree.mkdir(remote)

    async def rmdir(self, path: str) -> None:
        tree, remote = self._locate(path, changing=True)
        await tree.rmdir(remote)

    async def unlink(self, path: str) -> None:
        tree, remote = self._locate(path, changing=True)
        await tree.unlink(remote)

    async def rename(self, source: str, target: str, overwrite: bool) -> None:
        tree, remote_source = self._locate(source, changing=True)
        target_tree, remote_target = self._locate(target, changing=True)
        if tree is not target_tree:
            raise os_error(errno.EXDEV)
        await tree.rename(remote_source, remote_target, overwrite=overwrite)

    def _is_index(self, path: str) -> bool:
        """Whether this is the folder that lists the handhelds."""
        return path == "/" and WHOLE_MOUNT not in self.trees

    def _locate(self, path: str, *, changing: bool = False) -> tuple[Tree, str]:
        """The handheld that a path belongs to, and the path there."""
        if "\\" in path:
            raise BadName(f"{path}: a name on a handheld cannot hold a backslash")
        parts = path.split("/")[1:]
        key = WHOLE_MOUNT if WHOLE_MOUNT in self.trees else parts.pop(0)
        if changing and not parts:
            raise os_error(errno.EACCES)
        if key not in self.trees:
            raise os_error(errno.ENOENT)
        return self.trees[key], names.ROOT + "\\".join(parts)

    def _attributes(self, entry: Entry) -> dict[str, int]:
        size = min(entry.size, _MAX_SIZE)
        modified = self._started if entry.modified is None else entry.modified
        file_mode = stat.S_IFREG | (0o644 if is_writable(entry) else 0o444)
        return {
            "st_mode": stat.S_IFDIR | 0o755 if entry.is_folder else file_mode,
            "st_nlink": 1,
            "st_uid": os.getuid(),
            "st_gid": os.getgid(),
            "st_size": size,
            "st_blocks": -(-size // _BLOCK_BYTES),
            "st_blksize": _PREFERRED_IO_BYTES,
            **dict.fromkeys(("st_atime", "st_mtime", "st_ctime"), round(modified * 1e6) * 1000),
        }


async def _in_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Run a function that calls back into the mount, or may wait for the calling program."""
    return await asyncio.wait_for(asyncio.to_thread(function, *arguments), _THREAD_SECONDS)


async def _state_of_writing(
    path: Path, closer: int, opener: int, writers: Collection[int]
) -> Writing:
    """Whether a `close` ends a program's writing. The numbers are thread ids.

    FUSE reports the close of every copy of a descriptor. A shell closes one as it sets up `> file`,
    and so does each child that a writer starts. Saving then would replace the file on the handheld
    with an empty or unfinished one. FUSE names the last close only after it has succeeded.
    """
    try:
        return await _in_thread(_judge, path, closer, opener, tuple(writers))
    except OSError:
        # /proc cannot tell, as for a program outside our pid namespace, whose id is 0.
        # If the file has only been emptied, it is saved when it is released.
        return "ended" if writers else "goes on"


def _judge(path: Path, closer: int, opener: int, writers: Collection[int]) -> Writing:
    file = path.stat()
    if _has_open_for_writing(closer, file):
        return "goes on"
    # A program that wrote must learn of a failure, even if its shell still has the file open.
    wrote = any(Path(f"/proc/{closer}/task/{writer}").exists() for writer in writers)
    if (wrote or closer == opener) and _was_killed(closer):
        return "killed"
    return "ended" if wrote or _has_open_for_writing(opener, file) is False else "goes on"


def _has_open_for_writing(thread: int, file: os.stat_result) -> bool | None:
    """None if that cannot be seen."""
    try:
        links = list(Path(f"/proc/{thread}/fd").iterdir())
    except OSError as error:
        return False if isinstance(error, FileNotFoundError) else None
    for link in links:
        with suppress(OSError):
            if link.lstat().st_mode & stat.S_IWUSR and os.path.samestat(link.stat(), file):
                return True
    return False


def _was_killed(thread: int) -> bool:
    """The 52nd field is the wait status, which a thread sets before its files are closed."""
    from_third = Path(f"/proc/{thread}/stat").read_bytes().rpartition(b")")[2].split()
    return os.WIFSIGNALED(int(from_third[52 - 3]))
