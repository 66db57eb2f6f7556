"""Stored files: the private state folder, format versions, crash-safe writes, and locks."""

import asyncio
import fcntl
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from pydantic import BaseModel, Field

from syncd.errors import NotSupported

_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.1

_Model = TypeVar("_Model", bound=BaseModel)
_Result = TypeVar("_Result")


class NewerFormat(NotSupported):
    """A later release of syncd wrote this file."""


class Versioned(BaseModel, defer_build=True):
    """The base of a stored JSON document."""

    version: int = Field(default=1, ge=1)


def check_version(subject: object, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormat(
            f"{subject} has format version {version}, which is newer than this syncd can read",
            "Upgrade syncd.",
        )


def decode(data: bytes | str, model: type[_Model], subject: object, newest: int = 1) -> _Model:
    """Raises ValidationError for damage. The version goes first: a newer file need not fit."""
    check_version(subject, Versioned.model_validate_json(data).version, newest)
    return model.model_validate_json(data)


def user_state_folder() -> Path:
    """Where syncd stores things for this user. No one else can enter it."""
    from platformdirs import user_state_path  # Most commands never need it.

    folder = user_state_path("syncd").absolute()
    # If this fails, so does the first write, and its caller can say what was lost.
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    return folder


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`: a file that it creates is for its owner only."""
    return os.open(path, flags, 0o600)


def write_atomically(path: Path, data: bytes, mode: int = 0o600, *, flush: bool = True) -> None:
    """Replace `path` in one step. Without `flush`, a power cut may lose the file."""
    temporary = path.with_name(f".syncd-{os.urandom(8).hex()}")
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            # This only undoes the umask, and disks without modes, such as exFAT, may refuse it.
            with suppress(OSError):
                os.fchmod(descriptor, mode)
            if flush:
                os.fsync(descriptor)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    if flush:
        flush_folder(path.parent)


def flush_folder(folder: Path) -> None:
    """Make the creations, renames and removals in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock(file: int | BinaryIO, *, shared: bool = False, wait: bool = False) -> None:
    """Lock an open file until it is closed. Without `wait`, a taken lock raises BlockingIOError."""
    fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))


def try_lock(file: int | BinaryIO) -> bool:
    """False only if someone else has the lock; some network file systems have no locks."""
    try:
        lock(file)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


async def when_unlocked(
    attempt: Callable[[], _Result], busy: type[Exception], seconds: float = math.inf
) -> _Result:
    """Repeat an attempt while it raises `busy`, without holding up the event loop."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while True:
        try:
            return attempt()
        except busy:
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
