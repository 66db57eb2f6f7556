"""The only importer of mfusepy. libfuse's threads hand each request to the event loop."""

import asyncio
import ctypes
import errno
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, TypeVar

from syncd.errors import SyncdError
from syncd.tools.mount.errnos import errno_of, for_log, os_error
from syncd.tools.mount.file_system import FileSystem

# Left to itself, mfusepy prefers libfuse 2.
os.environ.setdefault("FUSE_LIBRARY_NAME", "fuse3")
import mfusepy

SUBTYPE = "syncd"
_RENAME_NOREPLACE = 1
_UTIME_NOW, _UTIME_OMIT = 2**30 - 1, 2**30 - 2
_FIRST_VERSION_WITH_MAX_THREADS = (3, 12)
# The callbacks that FileSystem takes as they come.
_PASSED_ON = (
    *("getattr", "access", "statfs", "read", "fsync", "release", "unlink"),
    *("opendir", "readdir", "releasedir", "mkdir", "rmdir"),
)
# Programs meet these in normal use, and the errno says all that there is to say.
_NOT_LOGGED = (errno.ENOENT, errno.ENOTEMPTY, errno.EXDEV)

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class Requests:
    """Runs coroutines on the event loop for other threads, and turns failures into errnos."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._running: set[asyncio.Task[Any]] = set()
        self._stopped = False
        self._last_message = ""

    def run(self, request: Coroutine[Any, Any, Result]) -> Result:
        if self._stopped:
            request.close()
            raise os_error(errno.EIO)
        try:
            return asyncio.run_coroutine_threadsafe(self._serve(request), self._loop).result()
        except CancelledError:
            raise os_error(errno.EIO) from None

    async def stop(self) -> None:
        """Refuse new requests, and cancel the others, which then remove their temporary files."""
        self._stopped = True
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    async def _serve(self, request: Coroutine[Any, Any, Result]) -> Result:
        task = asyncio.current_task()
        assert task
        self._running.add(task)
        try:
            return await request
        except SyncdError as error:
            if errno_of(error) not in _NOT_LOGGED and error.message != self._last_message:
                self._last_message = error.message
                log.warning("%s", for_log(error))
            raise os_error(errno_of(error)) from None
        finally:
            self._running.remove(task)


def _caller() -> int:
    return int(mfusepy.fuse_get_context()[2])


class _Operations:
    """The callbacks that mfusepy looks for."""

    use_ns = flag_nopath = flag_nullpath_ok = True

    def __init__(self, files: FileSystem, requests: Requests, on_ready: Callable[[], object]):
        self._files, self._run, self._on_ready = files, requests.run, on_ready
        for name in _PASSED_ON:
            setattr(self, name, partial(self._pass_on, getattr(files, name)))

    def _pass_on(self, method: Callable[..., Coroutine[Any, Any, Result]], *given: Any) -> Result:
        return self._run(method(*given))

    def init(self, _path: str) -> None:
        self._on_ready()

    def open(self, path: str, flags: int) -> int:
        try:
            return self._run(self._files.open(path, flags, _caller()))
        except FileNotFoundError:
            # The kernel still remembers the name. This makes it look again, and then create it.
            raise os_error(errno.ESTALE) from None

    def create(self, path: str, _mode: int, flags: int) -> int:
        return self._run(self._files.open(path, flags | os.O_CREAT, _caller()))

    def write(self, _path: None, data: bytes, offset: int, info: Any) -> None:
        # The kernel's idea of where the file ends may be out of date. These flags are those of this
        # one write, so a page that comes from a mapping never appends.
        place, mapped = None if info.flags & os.O_APPEND else offset, bool(info.writepage)
        self._run(self._files.write(info.fh, place, data, _caller(), mapped=mapped))

    def truncate(self, path: str | None, size: int, handle: int | None) -> None:
        self._run(self._files.truncate(path, handle, size, _caller()))

    def flush(self, _path: None, handle: int) -> None:
        self._run(self._files.flush(handle, _caller()))

    def utimens(self, path: str | None, times: tuple[int, int]) -> None:
        # Only ftruncate comes without a path, and it has set the mtime already.
        if path and (nanoseconds := times[1]) != _UTIME_OMIT:
            modified = None if nanoseconds == _UTIME_NOW else nanoseconds / 1e9
            self._run(self._files.set_mtime(path, modified))

    def rename(self, source: str, target: str, flags: int) -> None:
        if flags & ~_RENAME_NOREPLACE:
            raise os_error(errno.EINVAL)
        self._run(self._files.rename(source, target, not flags))

    def chown(self, *_: object) -> None:
        """Handhelds have no owners or modes, but a refusal would fail `cp -p` and editors.

        Nor does a mode make a file read-only, or the next `rsync -a` could not replace it.
        """

    chmod = chown

    def link(self, *_: object) -> None:
        raise os_error(errno.EPERM)

    symlink = mknod = link


class _Fuse(mfusepy.FUSE):  # type: ignore[misc]
    """Passes on arguments that mfusepy drops. It would take an exchange for a plain rename."""

    def rename_fuse_3(self, old: bytes, new: bytes, flags: int) -> None:
        self.operations.rename(self._decode(old), self._decode(new), flags)

    def truncate_fuse_3(self, path: bytes | None, length: int, fip: Any) -> None:
        handle = fip.contents.fh if fip else None
        self.operations.truncate(path and self._decode(path), length, handle)

    def write(self, _path: None, buffer: Any, size: int, offset: int, fip: Any) -> int:
        self.operations.write(None, ctypes.string_at(buffer, size), offset, fip.contents)
        return size

    def _decode(self, path: bytes) -> str:
        return path.decode(self.encoding, self.errors)


def serve(files: FileSystem, requests: Requests, on_ready: Callable[[], object]) -> None:
    """Mount, and block until the folder is unmounted. Raises RuntimeError if it cannot mount."""
    options: dict[str, object] = {}
    if (mfusepy.fuse_version_major, mfusepy.fuse_version_minor) >= _FIRST_VERSION_WITH_MAX_THREADS:
        # With the default of 10, calls that wait for one slow handheld would hold up the others.
        options.update(max_threads=64, max_idle_threads=10)
    _Fuse(
        _Operations(files, requests, on_ready),
        str(files.folder),
        foreground=True,
        fsname=SUBTYPE,
        subtype=SUBTYPE,
        # Otherwise libfuse renames an open file to .fuse_hidden… before it is replaced, and an
        # unplug at that moment would leave it so. In return, fstat on the replaced file gives
        # ESTALE, since libfuse finds files by their paths.
        hard_remove=True,
        # A size that the kernel had cached would cut short a file that has since grown.
        attr_timeout=0,
        entry_timeout=1,
        **options,
    )
