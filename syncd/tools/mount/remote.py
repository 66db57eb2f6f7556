"""The mount's view of one handheld: its session, and its recent listings and free space."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from syncd.errors import DeviceLost, NoSuchDevice, Reserved
from syncd.handheld import listing, names, status, temporary_names, writing
from syncd.handheld.device import open_session
from syncd.handheld.files import Files
from syncd.handheld.listing import Entry
from syncd.handheld.niceties import Niceties
from syncd.handheld.session import HandleLost, OpenSocket
from syncd.models import HandheldInfo

# Shorter than the start of a syncctl command, which may follow a use of the mount at once.
IDLE_SECONDS = 0.2
BUSY_SECONDS = 20.0
_RETRY_SECONDS = 0.25
FRESH_SECONDS = 2.0
# On a slow link a listing lasts longer, so that listing never takes all of the link's time.
_LIFETIME_PER_FETCH_TIME = 3
_MAX_WARNINGS = 100

Result = TypeVar("Result")
Operation = Callable[[Files], Awaitable[Result]]
log = logging.getLogger(__name__)


class Sessions:
    """Keeps a session open only while it is in use.

    Some handhelds serve one session at a time, and a mount that kept it would lock out `sync`.
    """

    def __init__(self, info: HandheldInfo, open_socket: OpenSocket) -> None:
        self._info = info
        self._open_socket = open_socket
        self._niceties = Niceties(info.name)
        self._files: Files | None = None
        # The latest session that the handheld has answered on.
        self._served: Files | None = None
        self._opening = asyncio.Lock()
        self._users = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._gone = False

    def close(self) -> None:
        """Fail every operation, now and later."""
        self._gone = True
        self._hang_up()

    def require_docked(self) -> None:
        if self._gone:
            raise DeviceLost(f"{self._info.name} is no longer mounted", "")

    @contextmanager
    def kept_open(self) -> Iterator[None]:
        self._users += 1
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                loop = asyncio.get_running_loop()
                self._idle_timer = loop.call_later(IDLE_SECONDS, self._hang_up)

    async def query(self, operation: Operation[Result]) -> Result:
        """Run what is safe to repeat. A busy handheld drops new sessions, so try for a while."""
        deadline = time.monotonic() + BUSY_SECONDS
        with self.kept_open():
            while True:
                files = None
                try:
                    result = await operation(files := await self._current())
                except (DeviceLost, NoSuchDevice) as loss:
                    self.require_docked()
                    if time.monotonic() < deadline:
                        await asyncio.sleep(_RETRY_SECONDS)
                        continue
                    if files is self._served:
                        raise
                    raise Reserved(
                        f"{self._info.name} accepts no session",
                        "It may serve only one at a time; wait for the other command to end.",
                    ) from loss
                self._served = files
                return result

    async def change(self, operation: Operation[Result]) -> Result:
        """Run what must not be repeated, on a session that is known to be served."""

        async def served(files: Files) -> Files:
            if files is not self._served:
                await listing.attributes_of(files.session, names.ROOT, "cannot reach the handheld")
            return files

        with self.kept_open():
            files = await self.query(served)
            # A nicety of another request may end the session. Handles are used before any change.
            with suppress(HandleLost):
                return await operation(files)
            return await operation(files)

    async def _current(self) -> Files:
        async with self._opening:
            self.require_docked()
            if not self._files or self._files.session.closed:
                session = await open_session(self._info, self._open_socket, self._niceties)
                if previous := self._files:
                    session.chunk_size = previous.session.chunk_size
                self._files = Files(session)
                if self._gone:
                    self._hang_up()
            return self._files

    def _hang_up(self) -> None:
        if self._files:
            self._files.session.close("the handheld is no longer mounted")


@dataclass
class Listing:
    # By folded name.
    entries: dict[str, Entry] = field(default_factory=dict)
    # By exact name: those that differ only in case from an earlier entry. The handheld might
    # take either for the other, so these are listed but cannot be used.
    clashing: dict[str, Entry] = field(default_factory=dict)
    # The folder has been cleared of what interrupted runs left, and has accepted a new file.
    prepared: bool = False


class Listings:
    """Answers each `stat`, `readdir` and `write` from what the handheld said lately."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._cached: dict[str, Listing] = {}
        # The free bytes of each volume that was measured lately, by its folded path.
        self._free: dict[str, float] = {}
        self._fetching = asyncio.Lock()
        self._warned: set[str] = set()

    async def get(self, folder: str) -> Listing:
        self._sessions.require_docked()
        key = names.fold(folder)
        if listing := self._cached.get(key):
            return listing
        async with self._fetching:
            return self._cached.get(key) or await self._fetch(folder)

    async def update(self, path: str, entry: Entry | None) -> None:
        """Record what is at a path now, which saves listing its folder again."""
        # Wait for a listing that is being fetched, since it may predate this change.
        async with self._fetching:
            if listing := self._cached.get(names.fold(names.parent(path))):
                key = names.fold(names.base_name(path))
                if entry:
                    listing.entries[key] = entry
                else:
                    listing.entries.pop(key, None)

    async def remove(self, path: str) -> None:
        """Record that a file, or a folder with all below it, has gone."""
        await self.update(path, None)
        prefix = names.join(names.fold(path), "")
        for key in [key for key in self._cached if names.join(key, "").startswith(prefix)]:
            del self._cached[key]

    async def forget(self) -> None:
        async with self._fetching:
            self._cached.clear()
            self._free.clear()

    async def volume_of(self, path: str) -> str:
        """The folded path of the card that holds a path, or the root."""
        top = names.fold(names.top_folder(path))
        entry = (await self.get(names.ROOT)).entries.get(names.base_name(top))
        return top if entry and status.is_card(entry) else names.ROOT

    async def room_for(self, path: str, size: int) -> float:
        """The free bytes for a file. Before giving less than `size`, it measures again."""
        volume = await self.volume_of(path)

        async def measure(files: Files) -> float:
            if (free := await _free_bytes(files, volume)) < size:
                await files.recover(names.parent(path))
                await writing.make_room(files.session)
                return await _free_bytes(files, volume)
            return free

        if (free := self._free.get(volume, -1)) < size:
            free = self._free[volume] = await self._sessions.query(measure)
            asyncio.get_running_loop().call_later(FRESH_SECONDS, self._free.pop, volume, None)
        return free

    def record_saved(self, size: int) -> None:
        """Subtract a saved file from every volume. At worst, one is measured again early."""
        for volume in self._free:
            self._free[volume] -= size

    async def _fetch(self, folder: str) -> Listing:
        started, listing = time.monotonic(), Listing()
        for entry in await self._sessions.query(lambda files: files.listdir(folder, restore=True)):
            if temporary_names.is_own(entry.name):
                continue
            if problem := _name_problem(entry):
                self._warn(f"left out an entry of {folder}: {problem}")
            elif (first := listing.entries.setdefault(names.fold(entry.name), entry)) is not entry:
                self._warn(f"{entry.path} cannot be used: its name clashes with {first.name}")
                if entry.name != first.name:
                    listing.clashing[entry.name] = entry
        lifetime = max(FRESH_SECONDS, _LIFETIME_PER_FETCH_TIME * (time.monotonic() - started))
        self._cached[key := names.fold(folder)] = listing
        asyncio.get_running_loop().call_later(lifetime, self._cached.pop, key, None)
        return listing

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(text)
            log.warning("%s", text)


async def _free_bytes(files: Files, path: str) -> float:
    volume = await status.read_volume(files.session, path)
    return math.inf if volume.uncertain or volume.free_bytes is None else volume.free_bytes


def _name_problem(entry: Entry) -> str | None:
    if not names.fits(entry.path):
        return "its path is too long"
    if names.remote_name_problem(entry.name):
        return f"the handheld sent the unsafe name {entry.name!r}"
    return names.local_name_problem(entry.name)
