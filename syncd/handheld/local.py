"""The local end of a copy. A new file appears whole or not at all."""

import asyncio
import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

from syncd.errors import InvalidInput, SyncdError
from syncd.handheld import temporary_names
from syncd.handheld.reading import FileChanged, OnData
from syncd.handheld.temporary_names import claim_name
from syncd.util.durable import flush_folder, lock, try_lock, write_atomically

LocalPath = str | os.PathLike[str]

_ACL = "system.posix_acl_access"


class LocalError(SyncdError):
    """A file on this machine could not be read or written."""


def as_local_path(name: str, value: LocalPath) -> Path:
    # An unset shell variable must not come to mean the current folder.
    if not (text := os.fsdecode(value)) or "\0" in text:
        raise InvalidInput(f"{name}: {text!r} is not a path")
    return Path(text)


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn an OSError into a LocalError whose message starts with `what`."""
    try:
        yield
    except OSError as error:
        raise LocalError(f"{what}: {str(error.strerror or error).lower()}") from error


def write_private(target: Path, data: bytes) -> None:
    """Write an export whole, for its owner only. A pipe or a device is written to in place."""
    with explained(f"cannot write {target}"):
        if target.exists() and not target.is_file():
            target.write_bytes(data)
        else:
            write_atomically(target.resolve(), data, mode=0o600)


def open_regular(path: Path) -> BinaryIO:
    """Open a file to read, without ever waiting on a FIFO or a device."""
    with explained(f"cannot read {path}"):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError("it is not a regular file")
        return os.fdopen(descriptor, "rb", buffering=0)


class LocalSource:
    """A file that is being copied. Reading raises FileChanged once it has changed."""

    def __init__(self, path: Path, on_data: OnData | None = None) -> None:
        self.path = path
        self._on_data = on_data
        self._passed_on = 0

    def __enter__(self) -> Self:
        self._file = open_regular(self.path)
        self.status = os.fstat(self._file.fileno())
        self.size, self.fingerprint = self.status.st_size, _fingerprint(self.status)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def read(self, offset: int, count: int) -> bytes:
        """Read on, or read again. `on_data` gets each byte once."""
        data = self.read_at(offset, count)
        if self._on_data and (new := data[self._passed_on - offset :]):
            self._passed_on += len(new)
            self._on_data(new)
        return data

    def read_at(self, offset: int, count: int) -> bytes:
        with explained(f"cannot read {self.path}"):
            data = os.pread(self._file.fileno(), count, offset)
            now = os.fstat(self._file.fileno())
        if _fingerprint(now) != self.fingerprint:
            raise FileChanged(f"cannot read {self.path}: it changed during the copy")
        return data


def _fingerprint(status: os.stat_result) -> list[int]:
    # The ctime shows an edit even if the mtime was put back.
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def make_folder(path: Path) -> bool:
    """Make sure that `path` is a real folder, and not a link to one. True if it is new."""
    with explained(f"cannot create {path}"):
        with suppress(FileExistsError):
            path.mkdir()
            return True
        if path.is_symlink():
            raise OSError("a symbolic link is in the way")
        if not path.is_dir():
            raise OSError("a file is in the way")
        return False


def clear_parts(folder: Path, *, kept_too: bool = False) -> None:
    """Remove the parts that killed runs left here. A live run holds a lock on its own."""
    with suppress(OSError):
        for path in folder.glob(temporary_names.PATTERN):
            if temporary_names.is_part(path.name) and (
                kept_too or not temporary_names.is_kept(path.name)
            ):
                remove_unless_locked(path)


def remove_unless_locked(path: Path) -> None:
    # On a FUSE disk that ignores case, a lock is not seen through another spelling of the folder.
    with suppress(OSError), claim_name(path.name) as ours:
        if not ours:
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            lock(descriptor, shared=True)
            path.unlink()
        finally:
            os.close(descriptor)


def copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the group, ACL and mode of `source`, and its owner too if we are root."""
    status = source.stat()
    owner = status.st_uid if os.geteuid() == 0 else -1
    with suppress(OSError):  # Not every file system has modes.
        acl = _acl_of(source)
        for_all = 0 if acl else status.st_mode & (status.st_mode >> 3) & 0o007
        if _acl_of(target):  # It has inherited one from its folder.
            target.chmod(0o700)
            os.removexattr(target, _ACL)
        # If we cannot give it the group, it allows only what `source` allowed to everyone.
        target.chmod(status.st_mode & 0o700 | for_all << 3 | for_all)
        if (now := target.stat()).st_gid != status.st_gid or owner not in (-1, now.st_uid):
            os.chown(target, owner, status.st_gid, follow_symlinks=False)
        if acl:
            os.setxattr(target, _ACL, acl)
        target.chmod(status.st_mode & (0o3777 if stat.S_ISDIR(status.st_mode) else 0o777))


def _acl_of(path: Path) -> bytes | None:
    try:
        return os.getxattr(path, _ACL)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return None


class LocalPart:
    """A temporary file beside `target`, removed on exit unless it is committed or kept."""

    def __init__(self, target: Path, name: str | None = None, *, mode: int = 0o666) -> None:
        self._mode = mode
        self.target = target
        self.path = target.parent / (name or temporary_names.new_part_name())
        self._what = f"cannot write {target}"
        self._committed = False
        self.size = 0
        self.resumed: temporary_names.Resumed | None = None

    def __enter__(self) -> Self:
        with explained(self._what), ExitStack() as claims:
            # The replacement for a private file must be private while it is written too.
            mode = 0o600 if self._replaced() else self._mode
            while not (claims.enter_context(claim_name(self.path.name)) and self._create(mode)):
                self.path = self.path.with_name(temporary_names.new_part_name())
            self._claims = claims.pop_all()
        return self

    def _create(self, mode: int) -> bool:
        """False if another run's `clear_parts` got to the file before we had locked it."""
        self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        if not (survived := try_lock(self._descriptor) and self.path.exists()):
            os.close(self._descriptor)
        return survived

    def take_over(self, verified: LocalSource) -> bool:
        """Go on with an earlier run's part. False if another run has it, or it is not ours."""
        path = verified.path
        if not self._claims.enter_context(claim_name(path.name)):
            return False
        with suppress(OSError), ExitStack() as on_failure:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
            on_failure.callback(os.close, descriptor)
            status = os.fstat(descriptor)
            # A hard link, as a backup by `cp -al` makes, must not be written through.
            if not os.path.samestat(status, verified.status) or status.st_nlink > 1:
                return False
            if status.st_uid != os.fstat(self._descriptor).st_uid or not try_lock(descriptor):
                return False
            if self._replaced():
                with suppress(OSError):  # Not every file system has modes.
                    os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, verified.size)
            self.path.unlink()
            on_failure.pop_all()
            os.close(self._descriptor)
            self.path, self._descriptor, self.size = path, descriptor, verified.size
            self.resumed = temporary_names.Resumed(
                verified.size, temporary_names.start_time(path.name)
            )
        return self.resumed is not None

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self._committed and not temporary_names.is_kept_after(error, self.path.name):
            with suppress(OSError):
                self.path.unlink()
        with suppress(OSError):
            os.close(self._descriptor)
        self._claims.close()

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with explained(self._what):
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]

    async def commit(self, modified: float | None = None, *, durable: bool = False) -> None:
        """Give the file its name. With `durable`, it is on the disk when this returns."""
        with explained(self._what):
            # Network file systems report a full disk only when a descriptor closes.
            os.close(os.dup(self._descriptor))
            old = self._replaced()
            if modified is not None:
                with suppress(OSError):  # Not every file system has times.
                    os.utime(self._descriptor, (modified, modified))
            if old:
                copy_permissions(self.target, self.path)
            if durable or old:
                await asyncio.to_thread(os.fsync, self._descriptor)
            self.path.replace(self.target)
            self._committed = True
            if durable:
                await asyncio.to_thread(flush_folder, self.target.parent)

    def _replaced(self) -> os.stat_result | None:
        try:
            old = self.target.lstat()
        except FileNotFoundError:
            return None
        if stat.S_ISLNK(old.st_mode):
            raise OSError("a symbolic link is in the way")
        if not stat.S_ISREG(old.st_mode):
            raise OSError("a folder or a special file is in the way")
        return old
