"""One docking, from dialling the host through the password to the loss of the link."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

from syncd.errors import ProtocolError
from syncd.simulator.network import Network, streams, user_at_far_end
from syncd.simulator.options import Quirk, SimulatorOptions
from syncd.util.accepting import accept
from syncd.wince import handshake
from syncd.wince.handshake import UNLOCK_ON_DEVICE_KEY, Word, decode_password, words

# A legacy host takes a word of 0x200 or more for a password challenge, and less for a length.
_KEY_BASE = 0x200

LEGACY_PING_TIMEOUT = 15.0
LINK_ERRORS = (OSError, EOFError, ProtocolError)

Reader = asyncio.StreamReader
Writer = asyncio.StreamWriter


class Lock:
    """The password, and the state of the lock for one docking."""

    def __init__(self, options: SimulatorOptions) -> None:
        self._options = options
        self.key = 0
        self.attempts = 0
        self.opened = asyncio.Event()
        self.screen_shown = asyncio.Event()

    def engage(self) -> None:
        """Lock, if there is a password, with a fresh key."""
        self.screen_shown.clear()
        self.opened.clear()
        if self._options.unlock_on_device:
            self.key = UNLOCK_ON_DEVICE_KEY
        elif self._options.password:
            self.key = _KEY_BASE + 1 + secrets.randbelow(255)
        else:
            self.key = 0
            self.opened.set()

    def fits(self, obfuscated: bytes) -> bool:
        return decode_password(obfuscated, self.key) == self._options.password

    def attempt(self, obfuscated: bytes) -> bool:
        self.attempts += 1
        if accepted := self.fits(obfuscated):
            self.opened.set()
        return accepted


@dataclass
class Docking:
    """Its methods end only by raising one of LINK_ERRORS, perhaps in a group."""

    options: SimulatorOptions
    info_packet: bytes
    lock: Lock
    network: Network
    serve: Callable[[Reader, Writer], Awaitable[None]]
    report: Callable[[str], None]
    _pinged: asyncio.Event = field(default_factory=asyncio.Event)

    async def play_modern(self) -> None:
        async with streams(await self.network.dial(self.options.modern_port)) as (reader, writer):
            writer.write(words(Word.HELLO))
            await _expect(reader, words(Word.HELLO_ANSWER))
            # Only Windows Mobile 6 asks for the host's version.
            if handshake.parse_modern_info(self.info_packet).os_minor >= 2:
                writer.write(words(Word.VERSION_REQUEST))
                await _expect(reader, words(Word.VERSION, 8))
                await reader.readexactly(8)
            info = handshake.with_password_key(self.info_packet, self.lock.key)
            writer.write(words(Word.INFO, len(info)) + info)
            self._report_docked()
            while not self.lock.opened.is_set() and not self._unlocks_on_device:
                await self._take_modern_password(reader, writer)
            await self._follow_commands(reader, writer)

    async def play_legacy(self) -> None:
        with closing(self.network.bind_rapi_port()) as listener:
            control = await self.network.dial(self.options.legacy_port)
            async with streams(control) as (reader, writer):
                writer.write(words(self.lock.key, len(self.info_packet)) + self.info_packet)
                self._report_docked()
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._accept_sessions(listener, control, tasks))
                    while not self.lock.opened.is_set():
                        await self._take_password(await _number(reader, 2), reader, writer)
                    await self._echo_pings(reader, writer)

    @property
    def _unlocks_on_device(self) -> bool:
        return self.lock.key == handshake.UNLOCK_ON_DEVICE_KEY

    def _report_docked(self) -> None:
        locked = "" if self.lock.opened.is_set() else ", locked"
        self.report(f"docked at {self.network.host}{locked}")

    async def _take_modern_password(self, reader: Reader, writer: Writer) -> None:
        # A password's size is even, so it cannot be mistaken for the first half of a ping.
        if (size := await _number(reader, 2)) == Word.PING:
            await _expect(reader, bytes(2))
            writer.write(words(Word.PONG))
        else:
            await self._take_password(size, reader, writer)

    async def _take_password(self, size: int, reader: Reader, writer: Writer) -> None:
        accepted = self.lock.attempt(await reader.readexactly(size))
        writer.write(accepted.to_bytes(2, "little"))
        self.report("unlocked" if accepted else "refused a wrong password")

    async def _follow_commands(self, reader: Reader, writer: Writer) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                word = await _number(reader)
                if word == Word.PING:
                    tasks.create_task(self._answer_ping(writer, Word.PONG))
                elif word == Word.SESSION_REQUEST:
                    await _expect(reader, words(4))
                    tasks.create_task(self._dial_session(await reader.readexactly(4)))
                elif word == Word.SHOW_UNLOCK_SCREEN and self._unlocks_on_device:
                    tasks.create_task(self._show_unlock_screen(writer))
                elif word not in (0, Word.UNLOCK_CONFIRMED):
                    raise ProtocolError(f"the host sent the unknown word {word:#x}")

    async def _show_unlock_screen(self, writer: Writer) -> None:
        self.lock.screen_shown.set()
        self.report("the unlock screen is up")
        await self.lock.opened.wait()
        writer.write(words(0))
        self.report("unlocked")

    async def _dial_session(self, request_id: bytes) -> None:
        if self.lock.opened.is_set():
            await asyncio.sleep(self.options.rapi_delay)
            with suppress(*LINK_ERRORS):
                async with streams(await self.network.dial(self.options.modern_port)) as (
                    reader,
                    writer,
                ):
                    short = Quirk.SHORT_REQUEST_IDS in self.options.quirks
                    writer.write(request_id[:2] + bytes(2) if short else request_id)
                    await self.serve(reader, writer)

    async def _accept_sessions(
        self, listener: socket.socket, control: socket.socket, tasks: asyncio.TaskGroup
    ) -> None:
        if Quirk.RAPI_AFTER_PING in self.options.quirks:
            await self._pinged.wait()
        if self.options.rapi_delay:
            await asyncio.sleep(self.options.rapi_delay)
        listener.listen()
        while True:
            connection = await accept(listener)
            # Every local user can reach this port, and the folder may be private.
            if user_at_far_end(connection) != user_at_far_end(control):
                connection.close()
                continue
            session = tasks.create_task(self._answer_session(connection))
            # Close it even if the task is cancelled before it starts.
            session.add_done_callback(partial(_close, connection))

    async def _answer_session(self, connection: socket.socket) -> None:
        with suppress(*LINK_ERRORS):
            async with streams(connection) as (reader, writer):
                accepted = True
                if self.lock.key:
                    obfuscated = await reader.readexactly(await _number(reader, 2))
                    accepted = self.lock.opened.is_set() and self.lock.fits(obfuscated)
                    writer.write(bytes([accepted]))
                if accepted:
                    await self.serve(reader, writer)

    async def _echo_pings(self, reader: Reader, writer: Writer) -> None:
        while True:
            try:
                async with asyncio.timeout(LEGACY_PING_TIMEOUT):
                    await _expect(reader, words(handshake.LEGACY_PING))
            except TimeoutError:
                raise ProtocolError("the host stopped pinging") from None
            self._pinged.set()
            await self._answer_ping(writer, handshake.LEGACY_PING)

    async def _answer_ping(self, writer: Writer, answer: int) -> None:
        await asyncio.sleep(self.options.ping_delay)
        writer.write(words(answer))


async def _number(reader: Reader, size: int = 4) -> int:
    return int.from_bytes(await reader.readexactly(size), "little")


async def _expect(reader: Reader, expected: bytes) -> None:
    if (received := await reader.readexactly(len(expected))) != expected:
        raise ProtocolError(f"the host sent {received.hex()} in place of {expected.hex()}")


def _close(connection: socket.socket, _session: object) -> None:
    connection.close()
