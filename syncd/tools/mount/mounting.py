"""Mounting a folder, keeping it in step with the docked handhelds, and unmounting it."""

import asyncio
import errno
import logging
import os
import re
import shutil
import subprocess
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from syncd.client.client import Client
from syncd.client.events import follow_events
from syncd.errors import DeviceLost, InvalidInput, NotSupported, SyncdError
from syncd.handheld.local import explained
from syncd.models import Generation, HandheldInfo, State
from syncd.tools.mount.drafts import drafts_folder, find_abandoned
from syncd.tools.mount.file_system import WHOLE_MOUNT, FileSystem
from syncd.tools.mount.tree import Tree, folder_name
from syncd.util.text import count_of

Connect = Callable[[], AbstractAsyncContextManager[Client]]

_FUSERMOUNT = "fusermount3"
_DEVICE = Path("/dev/fuse")
# libfuse returns at once after an unmount, unless a program still has something open.
_EXIT_SECONDS = 0.3

log = logging.getLogger(__name__)


async def mount_one(client: Client, info: HandheldInfo, folder: Path) -> None:
    """Return when the folder is unmounted. Raises DeviceLost when the handheld leaves."""

    async def fail_when_gone() -> None:
        await client.wait_gone(info.path)
        raise DeviceLost(
            f"{info.name} has gone",
            "Mount it again when `syncctl list` shows it. `mount --follow` does that by itself.",
        )

    _report_abandoned()
    files = FileSystem(prepare(folder))
    tree = Tree(info, partial(client.open_session, info), drafts_folder())
    files.trees[WHOLE_MOUNT] = tree
    async with mounted(files) as unmounted:
        log.info("%s is mounted on %s", info.name, files.folder)
        await _first_to_end(unmounted.wait(), fail_when_gone())
    if tree.kept:
        raise SyncdError(
            f"could not save {count_of(tree.kept, 'file')} to {info.name}",
            "`syncctl trash list` shows what was written.",
        )


async def mount_each(connect: Connect, folder: Path) -> None:
    """Show each handheld as a subfolder while it is ready, until the folder is unmounted."""
    _report_abandoned()
    files = FileSystem(prepare(folder))
    async with mounted(files) as unmounted:
        await _first_to_end(unmounted.wait(), _Subfolders(files).follow(connect))


class _Subfolders:
    _client: Client

    def __init__(self, files: FileSystem) -> None:
        self._files = files
        # By the device's object path.
        self._names: dict[str, str] = {}

    async def follow(self, connect: Connect) -> None:
        @asynccontextmanager
        async def connect_and_remember() -> AsyncIterator[Client]:
            async with connect() as self._client:
                yield self._client

        events = follow_events(
            connect_and_remember, lambda loss: log.warning("%s; waiting for it", loss.message)
        )
        async with aclosing(events):
            async for event in events:
                if event.event == "synced":
                    log.info("docked handhelds appear in %s", self._files.folder)
                elif isinstance(info := event.device, HandheldInfo):
                    ready = info.state is State.READY and isinstance(info.generation, Generation)
                    if ready and event.event != "removed":
                        self._show(info)
                    else:
                        await self._hide(info)

    def _show(self, info: HandheldInfo) -> None:
        if info.path not in self._names:
            name = folder_name(info)
            while name in self._files.trees:
                name += f"-{info.label}"
            open_socket = partial(self._client.open_session, info)
            self._files.trees[name] = Tree(info, open_socket, drafts_folder())
            self._names[info.path] = name
            log.info("%s is mounted on %s", info.name, self._files.folder / name)

    async def _hide(self, info: HandheldInfo) -> None:
        if name := self._names.pop(info.path, None):
            await self._files.trees.pop(name).close()
            log.info("%s has gone from %s", info.name, self._files.folder / name)


def _report_abandoned() -> None:
    if found := find_abandoned(drafts_folder()):
        files = count_of(len(found), "file")
        log.warning("an earlier mount could not save %s; see `syncctl trash list`", files)


async def _first_to_end(*coroutines: Coroutine[Any, Any, object]) -> None:
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()


def require_fuse() -> None:
    missing = NotSupported(
        "mounting needs FUSE 3, which is not installed",
        "Install the package fuse3, as with `sudo apt install fuse3` or `sudo dnf install fuse3`.",
    )
    if not shutil.which(_FUSERMOUNT):
        raise missing
    try:
        import syncd.tools.mount.fuse_binding  # noqa: F401
    except OSError:
        raise missing from None
    if not _DEVICE.exists():
        raise NotSupported(
            f"mounting needs {_DEVICE}, which is missing",
            "Run `sudo modprobe fuse`, or start the container with `--device /dev/fuse`.",
        )
    if not os.access(_DEVICE, os.R_OK | os.W_OK):
        raise NotSupported(
            f"mounting needs {_DEVICE}, which you may not open",
            f"Its usual mode is 666: `sudo chmod 666 {_DEVICE}`.",
        )


def prepare(given: Path) -> Path:
    """Make sure that there is an empty folder to mount on, and give its real path."""
    folder = Path(os.path.realpath(given))
    with explained(f"cannot mount on {given}"):
        if is_our_mount(folder):
            if _answers(folder):
                raise InvalidInput(
                    f"{given} is mounted already", f"Unmount it with `{_FUSERMOUNT} -u FOLDER`."
                )
            _unmount(folder)
            log.warning("cleared the dead mount that an earlier run left on %s", folder)
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
        if not folder.is_dir() or any(folder.iterdir()):
            raise InvalidInput(f"{given} is not an empty folder", "Name an empty or a new one.")
    return folder


@asynccontextmanager
async def mounted(files: FileSystem) -> AsyncIterator[asyncio.Event]:
    """Gives an event that is set when someone else unmounts the folder."""
    from syncd.tools.mount.fuse_binding import Requests, serve

    loop, requests = asyncio.get_running_loop(), Requests()
    answered, ended = asyncio.Event(), asyncio.Event()

    def announce(*events: asyncio.Event) -> None:
        for event in events:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(event.set)

    def run() -> None:
        try:
            with suppress(RuntimeError):  # libfuse has printed the reason.
                serve(files, requests, lambda: announce(answered))
        finally:
            announce(ended, answered)

    threading.Thread(target=run, name="fuse", daemon=True).start()
    try:
        await answered.wait()
        await asyncio.sleep(0)
        if ended.is_set():
            raise SyncdError(f"cannot mount on {files.folder}: FUSE refused")
        yield ended
    finally:
        try:
            await requests.stop()
        finally:
            while files.trees:
                await files.trees.popitem()[1].close()
            if not ended.is_set() and is_our_mount(files.folder):
                _unmount(files.folder)
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), _EXIT_SECONDS)


def is_our_mount(folder: Path) -> bool:
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], bytes(folder))
    mounts = (line.split(b" ") for line in Path("/proc/self/mounts").read_bytes().split(b"\n"))
    return any(fields[1:3] == [escaped, b"fuse.syncd"] for fields in mounts)


def _answers(folder: Path) -> bool:
    try:
        folder.stat()
    except OSError as error:
        return error.errno not in (errno.ENOTCONN, errno.ECONNABORTED)
    return True


def _unmount(folder: Path) -> None:
    """Detach the mount even if programs are using it."""
    done = subprocess.run([_FUSERMOUNT, "-u", "-z", "--", folder], capture_output=True, text=True)
    if done.returncode and is_our_mount(folder):
        raise SyncdError(f"cannot unmount {folder}: {done.stderr.strip()}")
