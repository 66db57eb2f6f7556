"""A handheld that gives a report's recorded replies."""

import asyncio
import glob
import re
import socket
import struct
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from syncd.errors import NotSupported
from syncd.models import State
from syncd.simulator.handheld import Session, SimulatedHandheld, read_request
from syncd.simulator.options import Quirk, SimulatorOptions
from syncd.simulator.pseudonyms import PSEUDONYM
from syncd.simulator.redaction import kept_arguments, read_reply
from syncd.simulator.reports import Exchange, RecordedHandheld
from syncd.wince.rapi import calls, codec

# How long a reply waits for the one that another session got before it.
_TURN_SECONDS = 1
_OPENING_CALLS = ("CreateFile", "FindFirstFile", "OpenDatabase", "CreateProcess")
_VARYING = ("handle", "key", "size", "written", "filetime")
# A temporary name's random digits. Those of a large file's part follow a digest of its name.
_RANDOM = re.compile(
    r"(\.syncd-(?:[a-z]+-){0,2}(?:[0-9a-f]{8}(?=[0-9a-f]{24}\.part))?|\.(?=[0-9a-f]{4}\.old))"
    r"[0-9a-f]{4,}"
)
_WIDE_DIGITS = re.compile(rb"(?:[0-9a-f]\0){8,}")

# For each request, the places in the recording where it was made.
Places = dict[str, deque[int]]


def options_for(recorded: RecordedHandheld) -> dict[str, object]:
    return {
        "generation": recorded.generation,
        # The password is not in the report, so none unlocks it.
        "password": "\n" if recorded.state is State.PASSWORD_REQUIRED else None,
        "unlock_on_device": recorded.state is State.UNLOCK_ON_DEVICE,
        "rapi_delay": 3600 if recorded.opens_sessions is False else 0,
        "quirks": {quirk for quirk in Quirk if recorded.quirks.get(quirk)},
    }


def _key(call: str, request: Mapping[str, int | str]) -> str:
    """A request without what differs from run to run."""
    values = " ".join(str(value) for name, value in request.items() if name not in _VARYING)
    return _RANDOM.sub(r"\1", f"{call} {values}")


def _digits_in(request: Mapping[str, int | str]) -> list[bytes]:
    names = " ".join(value for value in request.values() if isinstance(value, str))
    return _WIDE_DIGITS.findall(names.encode("utf-16-le"))


@dataclass
class _OpenFile:
    """The calls on what a session opened last, and the recorded bytes that it has not used yet."""

    places: Places = field(default_factory=dict)
    credit: int = 0


class RecordedUnit(SimulatedHandheld):
    """Any session may make a recorded call. The simulator answers the others, with a note."""

    def __init__(
        self,
        recorded: RecordedHandheld,
        tell: Callable[[str], None],
        folder: Path,
        options: SimulatorOptions,
    ) -> None:
        super().__init__(folder, options)
        self._recorded, self._exchanges, self._tell = recorded, recorded.exchanges, tell
        self._places: Places = {}
        self._after_opening: dict[int, Places] = defaultdict(dict)
        self._played: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._in_step = True
        self._live_digits: dict[bytes, bytes] = {}
        self._unrecorded: set[type] = set()
        opened: dict[int, int] = {}
        for place, each in sorted(enumerate(self._exchanges), key=lambda pair: pair[1].time):
            on_handle = "handle" in each.request and each.session in opened
            places = self._after_opening[opened[each.session]] if on_handle else self._places
            places.setdefault(_key(each.call, each.request), deque()).append(place)
            if each.call in _OPENING_CALLS and not each.outcome:
                opened[each.session] = place
        # A pseudonym matches whatever the command has in its place.
        self._patterns = {
            key: "*".join(map(glob.escape, PSEUDONYM.split(key)))
            for key in self._places
            if PSEUDONYM.search(key)
        }

    def info_packet(self) -> bytes:
        return bytes.fromhex(self._recorded.handshake)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        session, file = Session(self.machine), _OpenFile()
        try:
            while True:
                request = await read_request(reader)
                reply = None
                with suppress(NotSupported):
                    call = codec.decode_request(self.options.generation, request)
                    reply = await self._recorded_reply(call, file)
                if isinstance(reply, Exchange):
                    writer.write(self._frame(reply))
                    await writer.drain()
                    if reply.ending:
                        await self._end(reply, reader, writer)
                        return
                else:
                    writer.write(reply or await self._reply_to(session, request) or b"")
        finally:
            session.handles.close_all()

    async def _end(
        self, exchange: Exchange, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if exchange.ending == "silence":
            await reader.read()
        elif exchange.ending == "reset":
            no_lingering = struct.pack("ii", 1, 0)
            connection = writer.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_lingering)
        if self._recorded.left and exchange is self._exchanges[-1]:
            self.drop_link()

    async def _recorded_reply(
        self, call: calls.Call[Any], file: _OpenFile
    ) -> Exchange | bytes | None:
        request = kept_arguments(call, str)
        key = _key(type(call).__name__, request)
        if key in file.places and isinstance(call, calls.ReadFile | calls.WriteFile):
            return await self._transfer(call, int(request["size"]), file.places[key], file)
        if file.places.get(key):
            return await self._in_turn(file.places[key].popleft())
        if key not in self._places:
            key = next((old for old, like in self._patterns.items() if fnmatchcase(key, like)), key)
        if type(call).__name__ in _OPENING_CALLS and key not in self._places:
            file.places = {}
        if not (places := self._places.get(key)):
            if type(call) not in self._unrecorded:
                self._unrecorded.add(type(call))
                self._tell(f"the report has no reply to `{key.strip()}`; the simulator answers")
            return None
        # They go round, so that a command can be replayed again.
        place = places[0]
        places.rotate(-1)
        if after := self._after_opening.get(place):
            file.places, file.credit = {key: deque(each) for key, each in after.items()}, 0
        old, new = _digits_in(self._exchanges[place].request), _digits_in(request)
        self._live_digits |= {
            was: now for was, now in zip(old, new, strict=False) if len(was) == len(now)
        }
        return await self._in_turn(place)

    async def _transfer(
        self, call: calls.Call[Any], wanted: int, places: deque[int], file: _OpenFile
    ) -> Exchange | bytes:
        """Chunks follow the link's speed, so the recorded ones are split and joined to fit."""
        reads = isinstance(call, calls.ReadFile)
        while file.credit < wanted and places:
            exchange = await self._in_turn(places.popleft())
            frame, asked = self._frame(exchange), exchange.request.get("size")
            outcome, result = read_reply(self.options.generation, call, frame[4:])
            if outcome or exchange.ending or int.from_bytes(frame[:4], "little") != len(frame) - 4:
                return exchange
            moved = len(result) if reads else result
            if not file.credit and moved != asked and (moved <= wanted or wanted == asked):
                return exchange
            file.credit += moved
            if moved != asked:
                break
        moved = min(wanted, file.credit) if reads else wanted
        file.credit = max(file.credit - moved, 0)
        return codec.encode_reply(self.options.generation, call, bytes(moved) if reads else moved)

    async def _in_turn(self, place: int) -> Exchange:
        """Keep to the recorded order, so that the same session fails first."""
        exchange = self._exchanges[place]
        if place == 0 and self._played[0].is_set():
            self._played.clear()
            self._in_step = True
        if self._in_step and place and self._exchanges[place - 1].session != exchange.session:
            try:
                await asyncio.wait_for(self._played[place - 1].wait(), _TURN_SECONDS)
            except TimeoutError:
                self._in_step = False
        self._played[place].set()
        return exchange

    def _frame(self, exchange: Exchange) -> bytes:
        frame = bytes.fromhex(exchange.reply).ljust(exchange.received, b"\0")
        if not exchange.call.startswith("Find"):
            return frame
        return _WIDE_DIGITS.sub(lambda found: self._live_digits.get(found[0], found[0]), frame)
