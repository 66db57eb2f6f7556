"""The links: keeping each listening, waking its handheld, and finding it again after a restart."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2s
from ipaddress import IPv4Address
from pathlib import Path

from syncd.config import Config, LinkConfig
from syncd.daemon.handhelds import sockets
from syncd.daemon.registry import Status
from syncd.daemon.runtime import load_record, save_record
from syncd.errors import InvalidInput, LimitExceeded, SyncdError
from syncd.models import FailedDial, Generation, LinkInfo, LinkStage, Problem, State
from syncd.util.durable import Versioned
from syncd.wince.handshake import WAKE_UP

_ACCEPTS_PER_TURN = 64
_PAUSE_SECONDS = 1
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

MAX_LINKS = 2048

_FREQUENT_WAKE_UPS = 30
_SLOW_WAKE_UP_EVERY = 5

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Link:
    """One link, and how far its handhelds have got."""

    config: LinkConfig
    status: Status
    # Added over the bus, as opposed to written in the config file.
    plugged: bool = False
    interface_index: int | None = 0
    # The errno of each port on which listening failed.
    failed_ports: dict[int, int] = field(default_factory=dict)
    dial_error: str = ""
    failed_dial: FailedDial | None = None
    handshake: bytes = b""
    dialled: bool = False
    removed: bool = False
    last_left_name: str = ""
    last_left_time: int = 0
    # The state of each docked handheld, by its id.
    docked: dict[str, State] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.config.label

    @property
    def is_cable(self) -> bool:
        """Whether only one handheld can dial in: one address, on a hot-plugged interface."""
        address = self.config.device_address
        if not (self.plugged and self.config.interface and address):
            return False
        return not IPv4Address(address).is_loopback

    @property
    def listen_error(self) -> str:
        return "; ".join(
            f"cannot listen on {self.config.local_address}:{port}: {os.strerror(number)}"
            for port, number in self.failed_ports.items()
        )

    @property
    def stage(self) -> LinkStage:
        if self.docked:
            return LinkStage.READY if State.READY in self.docked.values() else LinkStage.LOCKED
        if self.listen_error:
            return LinkStage.FAILED
        return LinkStage.DIALLED if self.dialled else LinkStage.LISTENING

    def publish(self) -> None:
        if self.removed:
            return
        failed_port = next(iter(self.failed_ports), 0)
        self.status.set_link(
            LinkInfo(
                name=self.name,
                interface=self.config.interface or "",
                local_address=self.config.local_address,
                device_address=self.config.device_address or "",
                stage=self.stage,
                error=self.listen_error or self.dial_error,
                failed_port=failed_port,
                failed_errno=self.failed_ports.get(failed_port, 0),
                handshake_hex=self.handshake.hex(),
                failed_dial=self.failed_dial,
                last_left_name=self.last_left_name,
                last_left_time=self.last_left_time,
            )
        )


# Gets the link, the generation that the port implies, the socket (to keep) and the peer's address.
OnDial = Callable[[Link, Generation, socket.socket, str], None]
_Key = tuple[str, int, str | None]


@dataclass
class _Listener:
    socket: socket.socket
    links: dict[Link, Generation] = field(default_factory=dict)


class Listeners:
    """Listening sockets. Links with one address and interface share them."""

    def __init__(self, on_dial: OnDial) -> None:
        self._on_dial = on_dial
        self._listeners: dict[_Key, _Listener] = {}

    def open(self, link: Link) -> dict[int, int]:
        """Listen on the link's two ports, and return the errno of each that fails."""
        config, failures = link.config, {}
        for generation, key in _keys(link).items():
            if key not in self._listeners:
                try:
                    sock = sockets.listen(config, key[1], before_address=link.plugged)
                except OSError as error:
                    failures[key[1]] = error.errno or 0
                    continue
                self._listeners[key] = _Listener(sock)
                self._watch(self._listeners[key])
            self._listeners[key].links[link] = generation
        return failures

    def close(self, link: Link) -> None:
        for key in _keys(link).values():
            if listener := self._listeners.get(key):
                listener.links.pop(link, None)
                if not listener.links:
                    asyncio.get_running_loop().remove_reader(listener.socket)
                    self._listeners.pop(key).socket.close()

    def _watch(self, listener: _Listener) -> None:
        if listener.socket.fileno() >= 0:
            asyncio.get_running_loop().add_reader(listener.socket, self._accept, listener)

    def _accept(self, listener: _Listener) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, (address, _) = listener.socket.accept()
            except OSError as error:
                if error.errno in _OUT_OF_RESOURCES:
                    log.warning("cannot accept a handheld: %s", error.strerror)
                    loop = asyncio.get_running_loop()
                    loop.remove_reader(listener.socket)
                    loop.call_later(_PAUSE_SECONDS, self._watch, listener)
                return
            if link := _link_for(listener, address):
                self._on_dial(link, listener.links[link], sock, address)
            else:
                log.debug("no link accepts %s", address)
                sock.close()


def _keys(link: Link) -> dict[Generation, _Key]:
    config = link.config
    return {
        Generation.MODERN: (config.local_address, config.modern_port, config.interface),
        Generation.LEGACY: (config.local_address, config.legacy_port, config.interface),
    }


def _link_for(listener: _Listener, address: str) -> Link | None:
    """The link that names this peer, or else one that takes any."""
    for wanted in (address, None):
        for link in listener.links:
            if link.config.device_address == wanted:
                return link
    return None


class SavedLink(Versioned):
    link: LinkConfig


class Links:
    """Plugged links are remembered in `folder`, one file each."""

    def __init__(
        self,
        config: Config,
        status: Status,
        folder: Path,
        on_dial: OnDial,
        hang_up: Callable[[Link], None],
    ) -> None:
        self._config, self._status, self._folder = config, status, folder
        self._listeners, self._hang_up = Listeners(on_dial), hang_up
        self._links: dict[str, Link] = {}
        self._upkeep: dict[str, asyncio.Task[None]] = {}

    def start(self) -> None:
        for config in self._config.link:
            self._open(Link(config, self._status))
        for path in sorted(self._folder.glob("*.json")):
            try:
                config = load_record(path, SavedLink).link
            except SyncdError as error:
                log.warning("ignoring a link: %s", error)
                continue
            if config.label in self._links or _interface_index(config) is None:
                path.unlink()
            else:
                self._open(Link(config, self._status, plugged=True))

    async def stop(self) -> None:
        tasks = list(self._upkeep.values())
        for link in list(self._links.values()):
            self._close(link)
        await asyncio.gather(*tasks, return_exceptions=True)

    def add(self, config: LinkConfig) -> None:
        """Add a plugged link, or replace the one of that name."""
        if known := self._links.get(config.label):
            if known.config == config:
                self._listen(known)
                return
            self.remove(config.label)
        if len(self._links) >= MAX_LINKS:
            raise LimitExceeded(f"there are already {MAX_LINKS} links")
        save_record(self._file_of(config.label), SavedLink(link=config))
        self._open(Link(config, self._status, plugged=True))

    def remove(self, name: str) -> None:
        if link := self._links.get(name):
            if not link.plugged:
                raise InvalidInput(f"the link {name} comes from the config file; change it there")
            self._close(link)
            self._file_of(name).unlink(missing_ok=True)

    def _file_of(self, name: str) -> Path:
        return self._folder / f"{blake2s(name.encode(), digest_size=16).hexdigest()}.json"

    def _open(self, link: Link) -> None:
        log.info("link %s is up on %s", link.name, link.config.local_address)
        self._links[link.name] = link
        self._listen(link)
        self._upkeep[link.name] = asyncio.create_task(self._keep_up(link))

    def _close(self, link: Link) -> None:
        log.info("link %s is down", link.name)
        link.removed = True
        self._upkeep.pop(link.name).cancel()
        self._listeners.close(link)
        self._hang_up(link)
        del self._links[link.name]
        self._status.remove_link(link.name)
        if link.listen_error:
            self._report_problems()

    def _listen(self, link: Link) -> None:
        """Listen. Sockets are tied to an interface's index, so a new index needs new sockets."""
        index = _interface_index(link.config)
        if index != link.interface_index:
            self._listeners.close(link)
            self._hang_up(link)
            link.interface_index = index
        before, link.failed_ports = link.failed_ports, self._listeners.open(link)
        link.publish()
        if link.failed_ports != before:
            self._report_problems()

    def _report_problems(self) -> None:
        failed = (link for link in self._links.values() if link.listen_error)
        self._status.set_problems(
            "link",
            [Problem(kind="link", source=link.name, message=link.listen_error) for link in failed],
        )

    async def _keep_up(self, link: Link) -> None:
        unanswered = 0
        while link.config.wake or link.config.interface or link.listen_error:
            due = unanswered < _FREQUENT_WAKE_UPS or unanswered % _SLOW_WAKE_UP_EVERY == 0
            if link.config.wake and due and not link.docked:
                _wake(link.config)
            unanswered = 0 if link.docked else unanswered + 1
            await asyncio.sleep(self._config.handheld.wake_interval)
            self._listen(link)


def _wake(config: LinkConfig) -> None:
    assert config.device_address is not None
    try:
        sockets.send_datagram(config, config.device_address, config.device_wake_port, WAKE_UP)
    except OSError as error:
        log.debug("cannot wake %s: %s", config.device_address, error.strerror)


def _interface_index(config: LinkConfig) -> int | None:
    """0 for a link without an interface; None if its interface is gone."""
    try:
        return socket.if_nametoindex(config.interface) if config.interface else 0
    except OSError:
        return None
