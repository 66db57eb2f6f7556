"""A handheld's control connection, in both generations: the handshake, passwords and sessions."""

import asyncio
import os
import secrets
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import ClassVar

from syncd.config import HandheldConfig
from syncd.daemon.handhelds import sockets
from syncd.daemon.handhelds.links import Link
from syncd.errors import (
    DeviceLost,
    LimitExceeded,
    PasswordRequired,
    ProtocolError,
    TimedOut,
    WrongPassword,
)
from syncd.models import Generation, State
from syncd.wince import handshake
from syncd.wince.handshake import LEGACY_PING, MAX_INFO_BYTES, Identity, Word, words

# The limit on unknown 32-bit messages from a docked handheld.
MAX_STRAY_WORDS = 1024

_PLATFORMS_THAT_KEEP_CASE = ("pocketpc", "smartphone")
_LOWER_CASE_ADVICE = (
    "Handhelds of this kind may expect it in lower case. Take care: wrong passwords can wipe one."
)

_LOW_HALF = 0xFFFF
_LAST_CONTROL_WORD = max(Word)

MAX_UNANSWERED_PINGS = 3
# A busy handheld can take a minute to answer. Its TCP stack still acknowledges the pings.
MAX_UNANSWERED_PINGS_ON_LIVE_LINK = 12

# SynCE, which was developed on hardware, waits this long after unlocking a legacy handheld.
_SETTLE_SECONDS = 1
_REDIAL_SECONDS = 0.25
# More than the TCP acknowledgements of our own pings add up to.
_MIN_TRAFFIC_BYTES = 512


class Control(ABC):
    """A handheld's control connection, from the handshake until it closes."""

    generation: ClassVar[Generation]
    identity: Identity

    def __init__(
        self, sock: socket.socket, link: Link, address: str, config: HandheldConfig
    ) -> None:
        self.link, self.address = link, address
        self.state = State.READY
        self.on_state_change: Callable[[], None] = lambda: None
        self._socket, self._config = sock, config
        self._key = 0
        self._stray_words = 0
        self._attempt: tuple[str, asyncio.Future[bool]] | None = None
        self._waits: set[asyncio.Timeout] = set()
        self._ended = False

    @property
    def had_password(self) -> bool:
        return self._key != 0

    @abstractmethod
    async def introduce(self, first_word: int, heard: bytearray) -> None:
        """Run the handshake until the handheld has sent its identity.

        `heard` gets what it sends after `first_word`, with only an outline of its info packet.
        """

    @abstractmethod
    async def attend(self) -> None:
        """Serve the connection. This ends only by raising, when the handheld leaves."""

    @abstractmethod
    async def _connect_session(self) -> socket.socket: ...

    def end(self) -> None:
        """Fail every call that is waiting for this handheld."""
        self._ended = True
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def open_session(self) -> socket.socket:
        """A new RAPI socket, in blocking mode, as C callers expect."""
        self._require_ready()
        async with self._waiting("open a session"):
            sock = await self._connect_session()
        sock.setblocking(True)
        return sock

    async def unlock(self, password: str) -> None:
        """Try the password once. It is not sent to a handheld that is already unlocked."""
        if self.state is State.READY:
            return
        if self.state is State.UNLOCK_ON_DEVICE:
            raise PasswordRequired(f"{self.identity.name} takes its password on its own screen", "")
        if self._attempt:
            raise LimitExceeded(f"{self.identity.name} is still checking another password")
        message = handshake.encode_password(password, self._key)
        verdict: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        async with self._waiting("answer the password"):
            self._send(message)
            self._attempt = password, verdict
            accepted = await verdict
        if not accepted:
            keeps_case = self.identity.platform.lower() in _PLATFORMS_THAT_KEEP_CASE
            advice = None if keeps_case or password == password.lower() else _LOWER_CASE_ADVICE
            raise WrongPassword(f"{self.identity.name} refused the password", advice)

    def _require_ready(self) -> None:
        if self.state is not State.READY:
            on_screen = self.state is State.UNLOCK_ON_DEVICE
            advice = "Unlock it on its own screen." if on_screen else None
            raise PasswordRequired(f"{self.identity.name} is locked", advice)

    @asynccontextmanager
    async def _waiting(self, action: str) -> AsyncIterator[None]:
        name, seconds = self.identity.name, self._config.session_timeout
        try:
            async with asyncio.timeout(0 if self._ended else seconds) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            if self._ended:
                raise DeviceLost(f"{name} has gone") from None
            raise TimedOut(f"{name} did not {action} within {seconds:g} s") from None
        except (OSError, EOFError) as error:
            raise DeviceLost(f"{name} did not {action}: {describe_loss(error)}") from error

    def _send(self, data: bytes) -> None:
        # Control messages are tiny: if one does not fit, the handheld stopped reading long ago.
        if self._socket.send(data) < len(data):
            raise BlockingIOError

    async def _hear_word(self, heard: bytearray) -> int:
        heard += words(word := await sockets.read_number(self._socket))
        return word

    async def _read_info(self, length: int, heard: bytearray) -> bytes:
        if length > MAX_INFO_BYTES:
            raise ProtocolError(f"its info packet is {length} bytes; the limit is {MAX_INFO_BYTES}")
        body = bytearray()
        try:
            return await sockets.read_exactly(self._socket, length, body)
        finally:
            heard += handshake.outline(bytes(body))

    async def _next_word(self) -> int:
        """Read the next 32-bit word, first handling any 16-bit answer to a password."""
        low = await sockets.read_number(self._socket, 2)
        while self._attempt:
            (password, verdict), self._attempt = self._attempt, None
            if low:
                self._accepted(password)
            if not verdict.done():
                verdict.set_result(bool(low))
            low = await sockets.read_number(self._socket, 2)
        return low | await sockets.read_number(self._socket, 2) << 16

    def _accepted(self, password: str) -> None:
        self._become_ready()

    def _become_ready(self) -> None:
        self.state = State.READY
        self.on_state_change()

    def _ignore(self, word: int) -> None:
        self._stray_words += 1
        if self._stray_words > MAX_STRAY_WORDS:
            raise ProtocolError(f"it keeps sending unexpected messages; the last was {word:#x}")


def describe_loss(error: OSError | EOFError) -> str:
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "it hung up"


class Requester:
    """One docked handheld's side of the requests."""

    def __init__(self, link: Link, address: str, send: Callable[[bytes], None]) -> None:
        self.link, self.address, self.send = link, address, send
        # A handheld may echo only the low half of an id. That half is short enough to guess, so
        # it stops counting after one wrong guess, or once the handheld has echoed a whole id.
        self.low_half_counts = True
        self._counter = count()

    def next_id(self) -> int:
        if self.link.is_cable:
            # Nobody else can use a cable's address, and handhelds are known to accept small ids.
            return next(self._counter) % _LOW_HALF + 1
        # Neither half looks like a greeting, and the whole is positive even if read as signed.
        high = secrets.choice(range(1, 2**15))
        return high << 16 | secrets.choice(range(_LAST_CONTROL_WORD + 1, _LOW_HALF + 1))


@dataclass(eq=False)
class _Request:
    requester: Requester
    id: int
    arrival: asyncio.Future[socket.socket] = field(default_factory=asyncio.Future)

    def is_answered_by(self, word: int) -> bool:
        return word == self.id or (self.requester.low_half_counts and word == self.id & _LOW_HALF)


class SessionRequests:
    """The RAPI connections that modern handhelds have been asked to make.

    A request carries an id. The handheld dials in again and sends the id back. The new connection
    must come from the address that was asked, on the same link.

    Other hosts count ids from 1, so only small ids are known to work on hardware. They are used on
    a USB or serial cable, where the address alone proves who is dialling. On loopback or a network,
    other processes and hosts can share the handheld's address, so there the id is a random secret.
    """

    def __init__(self) -> None:
        self._pending: dict[tuple[Link, str], list[_Request]] = {}

    async def ask(self, requester: Requester) -> socket.socket:
        peer = (requester.link, requester.address)
        pending = self._pending.setdefault(peer, [])
        request = _Request(requester, requester.next_id())
        while any(other.id & _LOW_HALF == request.id & _LOW_HALF for other in pending):
            request.id = requester.next_id()
        pending.append(request)
        try:
            requester.send(handshake.session_request(request.id))
            return await request.arrival
        except BaseException:
            if request.arrival.done() and not request.arrival.cancelled():
                request.arrival.result().close()
            raise
        finally:
            pending.remove(request)
            if not pending:
                del self._pending[peer]

    def deliver(self, link: Link, address: str, first_word: int, sock: socket.socket) -> bool:
        """Take over a connection that answers a request. False if it opens with a greeting."""
        pending = self._pending.get((link, address), [])
        for request in pending:
            if request.is_answered_by(first_word) and not request.arrival.done():
                if first_word == request.id:
                    request.requester.low_half_counts = False
                request.arrival.set_result(socket.socket(fileno=sock.detach()))
                return True
        if first_word <= _LAST_CONTROL_WORD:
            return False
        for request in pending:
            request.requester.low_half_counts = False
        raise ProtocolError("it opened with neither a greeting nor a session that we asked for")


class ModernControl(Control):
    """Windows Mobile 5 and 6. Not all answer pings, so EOF or TCP keep-alive shows an unplug."""

    generation = Generation.MODERN

    def __init__(
        self,
        sock: socket.socket,
        link: Link,
        address: str,
        config: HandheldConfig,
        requests: SessionRequests,
    ) -> None:
        super().__init__(sock, link, address, config)
        self._requests = requests
        self._requester = Requester(link, address, self._send)

    async def introduce(self, first_word: int, heard: bytearray) -> None:
        word = first_word
        while word != Word.INFO:
            if not self._answer_greeting(word):
                raise ProtocolError(f"it sent {word:#x} where a greeting belongs")
            word = await self._hear_word(heard)
        body = await self._read_info(await self._hear_word(heard), heard)
        self.identity = handshake.parse_modern_info(body)
        self.link.handshake = handshake.without_password_key(body)
        self._key = self.identity.password_key
        if self._key == handshake.UNLOCK_ON_DEVICE_KEY:
            self.state = State.UNLOCK_ON_DEVICE
            self._send(words(Word.SHOW_UNLOCK_SCREEN))
        elif self._key:
            self.state = State.PASSWORD_REQUIRED

    async def attend(self) -> None:
        while True:
            word = await self._next_word()
            if word == Word.HELLO and self.state is State.UNLOCK_ON_DEVICE:
                self._send(handshake.UNLOCK_ACKNOWLEDGEMENT)
                self._become_ready()
            elif not self._answer_greeting(word):
                self._ignore(word)

    async def _connect_session(self) -> socket.socket:
        return await self._requests.ask(self._requester)

    def _answer_greeting(self, word: int) -> bool:
        if word == Word.HELLO:
            self._send(words(Word.HELLO_ANSWER))
        elif word == Word.VERSION_REQUEST:
            self._send(handshake.HOST_VERSION)
        elif word != Word.PONG:
            return False
        self._ignore(word)
        return True


class LegacyControl(Control):
    """Windows CE 2 to Windows Mobile 2003."""

    generation = Generation.LEGACY
    # Every RAPI connection asks for the password again.
    _password_message = b""
    _usable_at = 0.0
    _unanswered_pings = 0

    @cached_property
    def _offering_password(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def introduce(self, first_word: int, heard: bytearray) -> None:
        self._key = first_word
        while not (length := await self._hear_word(heard)):
            self._ignore(length)
        body = await self._read_info(length, heard)
        self.link.handshake = body
        self.identity = handshake.parse_legacy_info(body)
        if self._key:
            self.state = State.PASSWORD_REQUIRED

    async def attend(self) -> None:
        if self.state is State.READY:
            self._send_ping()
        tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._ping())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _listen(self) -> None:
        while True:
            word = await self._next_word()
            if word == LEGACY_PING and self._unanswered_pings:
                self._unanswered_pings = self._stray_words = 0
            else:
                self._ignore(word)

    async def _ping(self) -> None:
        received = self._bytes_received()
        while True:
            await asyncio.sleep(self._config.ping_interval)
            if self.state is not State.READY:
                continue
            # On a serial line an echo can queue behind a copy, so other traffic counts too.
            before, received = received, self._bytes_received()
            if received - before > _MIN_TRAFFIC_BYTES:
                self._unanswered_pings = 0
            link_is_dead = sockets.has_unacknowledged_data(self._socket)
            limit = MAX_UNANSWERED_PINGS if link_is_dead else MAX_UNANSWERED_PINGS_ON_LIVE_LINK
            if self._unanswered_pings >= limit:
                raise TimedOut(f"it did not answer {self._unanswered_pings} pings")
            self._send_ping()

    def _send_ping(self) -> None:
        """The first is sent without delay, because some handhelds serve RAPI only after it."""
        self._unanswered_pings += 1
        self._send(words(LEGACY_PING))

    def _bytes_received(self) -> int:
        """The interface's byte count, or 0 if other handhelds may share the interface."""
        config = self.link.config
        if not (config.interface and config.device_address):
            return 0
        try:
            return int(Path("/sys/class/net", config.interface, "statistics/rx_bytes").read_text())
        except OSError:
            return 0

    def _accepted(self, password: str) -> None:
        self._password_message = handshake.encode_password(password, self._key)
        self._usable_at = asyncio.get_running_loop().time() + _SETTLE_SECONDS
        self._send_ping()
        super()._accepted(password)

    async def _connect_session(self) -> socket.socket:
        loop = asyncio.get_running_loop()
        # Stop just short of the time limit, so that the caller learns of the refusal.
        last_dial = loop.time() + self._config.session_timeout - 2 * _REDIAL_SECONDS
        if not self.had_password:
            return await self._dial(last_dial)
        await asyncio.sleep(self._usable_at - loop.time())
        # One at a time, so that a password which has been changed is refused only once.
        async with self._offering_password:
            self._require_ready()
            sock = await self._dial(last_dial)
            try:
                await loop.sock_sendall(sock, self._password_message)
                if not await sockets.read_number(sock, 1):
                    self._lock_again()
            except BaseException:
                sock.close()
                raise
        return sock

    async def _dial(self, last_dial: float) -> socket.socket:
        """The RAPI port may open some seconds after the handheld has introduced itself."""
        config = self.link.config
        while True:
            try:
                return await sockets.connect(config, self.address, config.device_rapi_port)
            except ConnectionRefusedError:
                if asyncio.get_running_loop().time() >= last_dial:
                    raise
            await asyncio.sleep(_REDIAL_SECONDS)

    def _lock_again(self) -> None:
        """Forget a refused password, because offering it again could wipe the handheld."""
        self._password_message, self.state = b"", State.PASSWORD_REQUIRED
        self.on_state_change()
        raise WrongPassword(
            f"{self.identity.name} no longer accepts its password", "Dock it again, and unlock it."
        )
