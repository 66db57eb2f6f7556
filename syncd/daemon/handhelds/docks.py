"""From an accepted connection to a listed handheld, and back."""

import asyncio
import json
import logging
import secrets
import socket
import time
from dataclasses import dataclass, field
from functools import partial

from syncd.config import HandheldConfig
from syncd.daemon.handhelds import sockets
from syncd.daemon.handhelds.control import (
    Control,
    LegacyControl,
    ModernControl,
    SessionRequests,
    describe_loss,
)
from syncd.daemon.handhelds.links import Link
from syncd.daemon.registry import HANDHELD_ID_PREFIX, Registry
from syncd.errors import LimitExceeded, NoSuchDevice, SyncdError, TimedOut
from syncd.models import FailedDial, Generation, HandheldInfo
from syncd.wince.handshake import outline, words

MAX_HALF_OPEN = 1024
MAX_HANDHELDS = 2048

_CPU_NAMES = {
    103: "SH3",
    104: "SH4",
    386: "x86",
    486: "x86",
    586: "x86",
    821: "PowerPC 821",
    1824: "ARM720",
    2080: "ARM820",
    2336: "ARM920",
    2577: "ARM",
    4000: "MIPS R4000",
    10003: "SH3",
    10004: "SH3E",
    10005: "SH4",
    70001: "ARM7TDMI",
}

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Dial:
    link: Link
    address: str
    id: str = ""
    heard: bytearray = field(default_factory=bytearray)
    task: "asyncio.Task[None]" = field(init=False)
    control: Control = field(init=False)


class Docks:
    def __init__(self, config: HandheldConfig, registry: Registry) -> None:
        self._config, self._registry = config, registry
        self._requests = SessionRequests()
        self._dials: set[_Dial] = set()
        # Oldest first, for each peer.
        self._half_open: dict[tuple[Link, str], list[_Dial]] = {}
        self._docked: dict[str, _Dial] = {}

    def control_of(self, path: str) -> Control:
        info = self._registry.devices.get(path)
        if info is None or info.id not in self._docked:
            raise NoSuchDevice(f"{path} is not a connected handheld")
        return self._docked[info.id].control

    def answer(self, link: Link, generation: Generation, sock: socket.socket, address: str) -> None:
        """Take over a connection. At the limit, the peer with the most loses its oldest one."""
        if sum(map(len, self._half_open.values())) >= MAX_HALF_OPEN:
            self._hang_up(max(self._half_open.values(), key=len)[0])
        dial = _Dial(link, address)
        dial.task = asyncio.create_task(self._attend(dial, generation, sock))
        self._dials.add(dial)
        self._half_open.setdefault((link, address), []).append(dial)

        def finished(_: object) -> None:
            # Send RST, because a FIN lingers for minutes on a dead link.
            if link.removed and link.config.interface and sock.fileno() >= 0:
                sockets.reset_on_close(sock)
            sock.close()
            self._dials.discard(dial)

        # A `finally` would not run if the task were cancelled before it started.
        dial.task.add_done_callback(finished)

    def hang_up_on(self, link: Link) -> None:
        for dial in [dial for dial in self._dials if dial.link is link]:
            self._hang_up(dial)

    async def stop(self) -> None:
        dials = list(self._dials)
        for dial in dials:
            self._hang_up(dial)
        await asyncio.gather(*(dial.task for dial in dials), return_exceptions=True)

    def _hang_up(self, dial: _Dial) -> None:
        self._forget(dial)
        if not dial.task.cancelling():
            dial.task.cancel()

    async def _attend(self, dial: _Dial, generation: Generation, sock: socket.socket) -> None:
        try:
            if await self._greet(dial, generation, sock):
                self._dock(dial)
                await dial.control.attend()
        except (SyncdError, OSError, EOFError) as error:
            cause = error.message if isinstance(error, SyncdError) else describe_loss(error)
            failure = f"dropped {dial.address}: {cause}"
            # A flood must not fill the journal.
            repeated = not dial.id and dial.link.dial_error != ""
            log.log(logging.DEBUG if repeated else logging.INFO, "%s: %s", dial.link.name, failure)
            if not dial.id or isinstance(error, SyncdError):
                dial.link.dial_error = failure
            if not dial.id:
                dial.link.failed_dial = FailedDial(
                    generation=generation,
                    cause=cause,
                    heard_hex=dial.heard.hex(),
                    hung_up=not isinstance(error, SyncdError),
                )
        finally:
            self._forget(dial)
            dial.link.publish()

    async def _greet(self, dial: _Dial, generation: Generation, sock: socket.socket) -> bool:
        """False if the connection was a RAPI session, and has been handed on."""
        link, address, seconds = dial.link, dial.address, self._config.handshake_timeout
        sockets.tune(sock)
        if not link.dialled:
            link.dialled = True
            link.publish()
        try:
            async with asyncio.timeout(seconds):
                word = await sockets.read_number(sock)
                # The first word may be a password key, or a session's secret id.
                dial.heard += outline(words(word))
                if generation is Generation.LEGACY:
                    dial.control = LegacyControl(sock, link, address, self._config)
                elif self._requests.deliver(link, address, word, sock):
                    return False
                else:
                    dial.control = ModernControl(sock, link, address, self._config, self._requests)
                await dial.control.introduce(word, dial.heard)
        except TimeoutError:
            raise TimedOut(f"it did not finish its handshake within {seconds:g} s") from None
        return True

    def _dock(self, dial: _Dial) -> None:
        control, link = dial.control, dial.link
        self._forget(dial)
        for stale in [self._docked[other] for other in link.docked]:
            if _is_redial(dial, stale):
                self._hang_up(stale)
        if len(self._docked) >= MAX_HANDHELDS:
            raise LimitExceeded(f"{MAX_HANDHELDS} handhelds are connected already")
        device_id, attachment = lasting_id(control), None
        if device_id is None or self._registry.with_id(device_id):
            attachment = describe_attachment(control)
            previous_id = self._registry.ids_before_restart.pop(attachment, None)
            device_id = previous_id or HANDHELD_ID_PREFIX + secrets.token_hex(6)
        dial.id, self._docked[device_id] = device_id, dial
        control.on_state_change = partial(self._note_state, dial)
        self._registry.add(describe(control, device_id), attachment=attachment)
        log.debug("its info packet: %s", link.handshake.hex())
        link.dial_error, link.failed_dial = "", None
        self._note_state(dial)

    def _note_state(self, dial: _Dial) -> None:
        if self._docked.get(dial.id) is dial and (info := self._registry.with_id(dial.id)):
            dial.link.docked[dial.id] = dial.control.state
            dial.link.publish()
            self._registry.replace(info.model_copy(update={"state": dial.control.state}))

    def _forget(self, dial: _Dial) -> None:
        peer = (dial.link, dial.address)
        if dial in self._half_open.get(peer, ()):
            self._half_open[peer].remove(dial)
            if not self._half_open[peer]:
                del self._half_open[peer]
        if self._docked.get(dial.id) is dial and (info := self._registry.with_id(dial.id)):
            del self._docked[dial.id], dial.link.docked[dial.id]
            dial.link.dialled = False
            dial.link.last_left_name, dial.link.last_left_time = info.name, int(time.time())
            dial.control.end()
            self._registry.remove(info.path)


def _is_redial(new: _Dial, old: _Dial) -> bool:
    """Whether `old` is a stale connection of the same handheld, left by an unnoticed unplug."""
    if new.address != old.address:
        return False
    if lasting_id(new.control):
        return lasting_id(new.control) == lasting_id(old.control)
    only_one_fits = new.link.config.device_address is not None
    return only_one_fits and new.control.identity == old.control.identity


def lasting_id(control: Control) -> str | None:
    """An id that is the same at every docking, or None for a handheld without a GUID."""
    guid = control.identity.guid
    return f"{HANDHELD_ID_PREFIX}{guid}" if guid and guid.int else None


def describe_attachment(control: Control) -> str:
    """A text that stays the same for as long as this handheld stays in its cradle.

    Unplugging a cable removes its network interface, and the next one gets a new index.
    """
    link, identity = control.link, control.identity
    place = [link.name, link.interface_index, control.address]
    return json.dumps([*place, identity.name, identity.model, identity.partner_ids])


def describe(control: Control, device_id: str) -> HandheldInfo:
    identity, link = control.identity, control.link.config
    return HandheldInfo(
        id=device_id,
        name=identity.name,
        model=identity.model,
        state=control.state,
        generation=control.generation,
        os_major=identity.os_major,
        os_minor=identity.os_minor,
        os_build=identity.os_build,
        platform=identity.platform,
        cpu=_CPU_NAMES.get(identity.cpu_type, ""),
        cpu_type=identity.cpu_type,
        guid=str(identity.guid or ""),
        partner_ids=list(identity.partner_ids),
        link=link.label,
        interface=link.interface or "",
        address=control.address,
        host_address=link.local_address,
    )
