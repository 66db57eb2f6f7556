"""The source of handhelds: the methods of Handheld1, and their usage."""

import asyncio
import logging
import os
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from syncd.bus import names
from syncd.bus.interfaces import Interface, Method
from syncd.bus.server import Call
from syncd.config import LinkConfig
from syncd.daemon.access import USE_HANDHELD
from syncd.daemon.handhelds.control import Control
from syncd.daemon.handhelds.docks import Docks
from syncd.daemon.handhelds.links import Links
from syncd.daemon.interfaces import parse_options
from syncd.daemon.source import Parts, SharedReading, Source
from syncd.daemon.states import States
from syncd.errors import SyncdError
from syncd.models import DeviceInfo, HandheldInfo, HandheldUsage, State

if TYPE_CHECKING:
    from syncd.handheld.niceties import Niceties

READING_INTERVAL_SECONDS = 30.0

_CALLS_SECONDS = 5
# A stall must be seen within that time, or every reading would meet it again.
_STALL_SECONDS = 2.5
# How long to wait before checking again whether a handheld's sessions have ended.
_IN_USE_SECONDS = 0.9
# Older sessions need no tracking: a handheld that served this many more has room for ours.
_REMEMBERED_SESSIONS = 64
_TCP_TABLE = Path("/proc/net/tcp")
_INODE_COLUMN = 9

log = logging.getLogger(__name__)


class Handhelds(Source):
    interface = Interface(
        names.HANDHELD,
        {
            "Unlock": Method({"password": "s"}, summary="One attempt; a refusal is WrongPassword."),
            "OpenSession": Method(
                returns={"socket": "h"}, summary="A connected, blocking RAPI socket."
            ),
        },
        model=HandheldInfo,
        without=DeviceInfo,
    )
    right = USE_HANDHELD

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.docks = Docks(parts.config.handheld, parts.registry)
        self.links = Links(
            parts.config,
            parts.status,
            parts.runtime / "links",
            self.docks.answer,
            self.docks.hang_up_on,
        )
        self._monitors: dict[str, UsageMonitor] = {}
        parts.registry.observers.append(self._drop_monitor)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.docks.stop)
            stack.push_async_callback(self.links.stop)
            self.links.start()
            yield

    def read_if_due(
        self, devices: Sequence[DeviceInfo], uids: Collection[int]
    ) -> Collection[SharedReading]:
        monitors, open_sockets = [], OpenSockets()
        for device in devices:
            monitors.append(monitor := self._monitor_of(device.path))
            if device.holder is None or device.holder.uid in uids:
                monitor.read_if_due(open_sockets)
        return [monitor.reading for monitor in monitors if monitor.reading.in_progress]

    def control_for(self, path: str, uid: int) -> Control:
        """The control connection of a handheld, unless another user has reserved it."""
        control = self.docks.control_of(path)
        self.parts.reservations.require_free_for(self.parts.registry.devices[path], uid)
        return control

    async def session_for(self, path: str, uid: int) -> socket.socket:
        self.control_for(path, uid)
        return await self._monitor_of(path).open_session()

    async def unlock(self, call: Call, password: str) -> None:
        await self.control_for(call.path, call.caller.uid).unlock(password)

    async def open_session(self, call: Call) -> socket.socket:
        return await self.session_for(call.path, call.caller.uid)

    def _monitor_of(self, path: str) -> "UsageMonitor":
        if path not in self._monitors:
            control, device = self.docks.control_of(path), self.parts.registry.devices[path]
            self._monitors[path] = UsageMonitor(control, device.id, self.parts.states)
        return self._monitors[path]

    def _drop_monitor(self, old: DeviceInfo | None, new: DeviceInfo | None) -> None:
        if old and not new and (monitor := self._monitors.pop(old.path, None)):
            monitor.reading.cancel()

    def add_link(self, _call: Call, link: dict[str, Any]) -> None:
        self.links.add(parse_options(LinkConfig, link))

    def remove_link(self, _call: Call, name: str) -> None:
        self.links.remove(name)


class UsageMonitor:
    """Reads battery and storage over a short session, when nobody else is using the handheld.

    Some handhelds serve one session at a time, so callers' sessions are opened here too.
    """

    def __init__(self, control: Control, device_id: str, states: States) -> None:
        self.reading = SharedReading(self._read, READING_INTERVAL_SECONDS)
        self._control, self._id, self._states = control, device_id, states
        self._opening = 0
        self._niceties: Niceties | None = None
        # The inodes of the sockets that were handed to callers.
        self._sessions: deque[int] = deque(maxlen=_REMEMBERED_SESSIONS)

    async def open_session(self) -> socket.socket:
        self._opening += 1
        try:
            await self.reading.wait_until_done()
            sock = await self._control.open_session()
        finally:
            self._opening -= 1
        self._sessions.append(os.fstat(sock.fileno()).st_ino)
        return sock

    def read_if_due(self, open_sockets: "OpenSockets") -> None:
        if not self.reading.is_due or self._control.state is not State.READY:
            return
        if self._opening or any(inode in open_sockets for inode in self._sessions):
            self.reading.make_due_in(_IN_USE_SECONDS)
        else:
            self._sessions.clear()
            self.reading.start()

    async def _read(self) -> None:
        # Imported here, so that an idle daemon does not load the RAPI code.
        from syncd.handheld.niceties import Niceties
        from syncd.handheld.session import Session
        from syncd.handheld.status import read_usage

        control = self._control
        self._niceties = self._niceties or Niceties(control.identity.name, log.info)
        try:
            session = Session(
                await control.open_session(),
                control.generation,
                _STALL_SECONDS,
                open_socket=control.open_session,
                niceties=self._niceties,
            )
            with closing(session):
                async with asyncio.timeout(_CALLS_SECONDS):
                    percent, on_ac, free_bytes = await read_usage(session)
        except (SyncdError, OSError) as error:
            log.debug("cannot read the usage of %s: %r", control.identity.name, error)
            return
        figures = HandheldUsage(
            time=time.time(), battery_percent=percent, on_ac=on_ac, storage_free_bytes=free_bytes
        )
        self._states.record(self._id, figures, self.reading.started_at)


class OpenSockets:
    """The inodes of the TCP sockets that some process has open. The table is read at most once."""

    def __init__(self) -> None:
        self._inodes: set[int] | None = None

    def __contains__(self, inode: int) -> bool:
        if self._inodes is None:
            try:
                rows = _TCP_TABLE.read_text().splitlines()[1:]
            except OSError:
                return True
            self._inodes = {int(row.split()[_INODE_COLUMN]) for row in rows}
        return inode in self._inodes
