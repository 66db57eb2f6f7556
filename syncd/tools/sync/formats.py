"""The small JSON files that sync keeps, and the paths and locks in its state folder."""

import fcntl
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict, ValidationError

from syncd.handheld.in_use import FLOCK
from syncd.handheld.local import explained
from syncd.tools.sync.models import SyncRunning
from syncd.util import durable
from syncd.util.durable import user_state_folder, when_unlocked, write_atomically

MAX_BYTES = 65536


class SmallFile(durable.Versioned):
    model_config = ConfigDict(frozen=True, strict=True)

    def encode(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


Document = TypeVar("Document", bound=SmallFile)


def decode(data: bytes, model: type[Document], subject: object) -> Document | None:
    """Return None for damaged bytes, which callers treat as a missing file."""
    try:
        return durable.decode(data, model, subject)
    except ValidationError:
        return None


def load(path: Path, model: type[Document], limit: int = MAX_BYTES) -> Document | None:
    try:
        with path.open("rb") as file:
            return decode(file.read(limit), model, path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def save(path: Path, document: SmallFile) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Several users may sync one folder, and these files hold only ids, counts and hashes.
    write_atomically(path, document.encode(), 0o644)


def state_folder() -> Path:
    return user_state_folder() / "sync"


def state_path(ending: str, *subjects: object) -> Path:
    return state_folder() / (fingerprint(*subjects) + ending)


def fingerprint(*subjects: object) -> str:
    """A stable hash of the subjects, in hex."""
    text = "\0".join(map(str, subjects))
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


@asynccontextmanager
async def waiting_for(subject: object) -> AsyncIterator[None]:
    """Wait for a lock that is only ever held briefly."""
    with ExitStack() as held:
        await when_unlocked(
            lambda: held.enter_context(exclusively(str(subject), subject)), SyncRunning
        )
        yield


@contextmanager
def exclusively(what: str, *subjects: object) -> Iterator[None]:
    """Hold a lock or raise SyncRunning. It is among one user's runs, and ends with the process."""
    folder = state_folder()
    with explained(f"cannot use the state folder {folder}"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder / "locks", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        # Each lock is one byte of a shared file.
        offset = int(fingerprint(*subjects)[:15], 16)
        try:
            # An OFD lock belongs to the descriptor, so it also works within one process.
            request = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        except (BlockingIOError, PermissionError):
            raise SyncRunning(f"another sync of {what} is already running") from None
        yield
    finally:
        os.close(descriptor)
