"""The copies on this machine that programs write to, until they are saved to the handheld.

Each has a folder of its own. While it has unsaved changes, it is named after its path on the
handheld, so that its owner can recognise it even if the mount is killed.
"""

import os
import shlex
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from syncd.util.durable import flush_folder, lock, user_state_folder

_NOTHING_UNSAVED = ".syncd-copy"
_FINISHED = ".syncd-finished"


def drafts_folder() -> Path:
    return user_state_folder() / "unsaved"


def is_finished(folder: Path) -> bool:
    """Whether the program wrote all of this folder's draft and closed it."""
    return (folder / _FINISHED).exists()


class Draft:
    def __init__(self, parent: Path, handheld: str, size: int) -> None:
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        prefix = f"{time.strftime('%Y-%m-%d-%H%M%S')}-{handheld}-"
        self._folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        self.path = self._folder / _NOTHING_UNSAVED
        self.descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            lock(self.descriptor)
            self.resize(size)
        except OSError:
            self.close(keep=False)
            raise

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @property
    def whereabouts(self) -> str:
        command = shlex.join(["syncctl", "trash", "restore", "--run", self._folder.name, "."])
        state = "" if is_finished(self._folder) else "it may be unfinished; "
        return f"your data is kept in {self.path}; {state}to get it back: {command}"

    @property
    def unsaved(self) -> bool:
        return self.path.name != _NOTHING_UNSAVED

    def mark_unsaved(self, remote_path: str) -> None:
        if not self.unsaved:
            target = self._folder.joinpath(*remote_path.split("\\"))
            target.parent.mkdir(parents=True, exist_ok=True)
            self.path = self.path.rename(target)

    def mark_finished(self) -> None:
        with suppress(OSError):
            (self._folder / _FINISHED).touch(0o600)

    def mark_saved(self) -> None:
        self.path = self.path.rename(self._folder / _NOTHING_UNSAVED)

    def resize(self, size: int) -> None:
        """Leave no hole, since a write through a mapping cannot report that the disk is full."""
        if size > self.size:
            os.posix_fallocate(self.descriptor, self.size, size - self.size)
        os.ftruncate(self.descriptor, size)

    def write(self, data: bytes, offset: int) -> None:
        if offset > self.size:
            self.resize(offset)
        while data:
            written = os.pwrite(self.descriptor, data, offset)
            data, offset = data[written:], offset + written

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self.descriptor, count, offset)

    def make_durable(self) -> None:
        with suppress(OSError):
            os.fsync(self.descriptor)
            flush_folder(self.path.parent)

    def close(self, *, keep: bool) -> None:
        if keep:
            self.make_durable()
        else:
            shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self.descriptor)


def find_abandoned(parent: Path) -> list[Path]:
    """The unsaved files of earlier mounts. Copies that hold nothing unsaved are removed."""
    found = []
    for path in sorted(parent.glob("*/**/*")):
        # This skips folders, which cannot be opened, and drafts that a live mount has locked.
        with suppress(OSError), path.open("rb") as file:
            lock(file)
            if path.name == _NOTHING_UNSAVED:
                shutil.rmtree(path.parent)
            elif path.name != _FINISHED:
                found.append(path)
    return found
