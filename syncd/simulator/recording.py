"""Recording handhelds for a report. Whatever is private is dropped as it passes."""

import asyncio
import itertools
import platform
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from socket import socket
from typing import Any
from uuid import UUID

from syncd import __version__
from syncd.client.client import Client
from syncd.errors import DeviceLost, ProtocolError, SyncdError, TimedOut
from syncd.handheld import names, temporary_names
from syncd.handheld.session import Session
from syncd.models import Generation, HandheldInfo, State
from syncd.selection import Query
from syncd.simulator.pseudonyms import Pseudonyms
from syncd.simulator.redaction import kept_arguments, kept_reply
from syncd.simulator.reports import (
    MAX_DOCUMENT_BYTES,
    MAX_EXCHANGES,
    MAX_HANDHELDS,
    Ending,
    Exchange,
    RecordedHandheld,
    Report,
)
from syncd.wince import handshake
from syncd.wince.rapi import calls

# The rest of a report needs room too.
_MAX_RECORDED_BYTES = MAX_DOCUMENT_BYTES - 2 * 2**20
# More than the keys and numbers of an exchange take as JSON.
_EXCHANGE_BYTES = 160


@dataclass
class _Track:
    """One session. `cancelled` is a call whose reply may still come."""

    number: int
    last: Exchange | None = None
    cancelled: object = None
    has_own_file_open: bool = False


def is_same_unit(one: HandheldInfo, other: HandheldInfo) -> bool:
    """A legacy handheld has no GUID, and gets a new id each time that it docks."""
    facts = {"guid", "name", "model", "partner_ids"}
    return one.model_dump(include=facts) == other.model_dump(include=facts)


class Recorder:
    def __init__(self) -> None:
        self.pseudonyms = Pseudonyms()
        self.versions = {"client": __version__, "python": platform.python_version()}
        self._started = time.monotonic()
        self._met: dict[str, tuple[HandheldInfo, RecordedHandheld]] = {}
        self._tracks: dict[Session, _Track] = {}
        self._numbers = itertools.count()
        self._log: deque[tuple[RecordedHandheld, Exchange, int]] = deque()
        self._bytes = self._dropped = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        Session.tap = self._note
        try:
            yield
        finally:
            Session.tap = None

    def report(self, command: str) -> Report:
        while self._log:
            handheld, exchange, _ = self._log.popleft()
            handheld.exchanges.append(exchange)
        handhelds = {id(handheld): handheld for _, handheld in self._met.values()}
        return Report(
            command=command,
            versions=self.versions,
            handhelds=list(handhelds.values())[-MAX_HANDHELDS:],
            dropped_exchanges=self._dropped,
        )

    async def meet(self, client: Client, info: HandheldInfo) -> RecordedHandheld:
        """The record of this handheld, which is begun when it is first met."""
        if info.id not in self._met:
            daemon = await client.daemon()
            self.versions["daemon"] = daemon.version
            self.pseudonyms.hide([info.name], "Handheld")
            await self.note_departures(client)
            packet = next((x.handshake_hex for x in daemon.links if x.name == info.link), "")
            met = self._met.values()
            earlier = next((old for was, old in met if old.left and is_same_unit(was, info)), None)
            handheld = earlier or self._describe(info, bytes.fromhex(packet))
            self._met.setdefault(info.id, (info, handheld))
        return self._met[info.id][1]

    async def note_departures(self, client: Client) -> None:
        docked = {each.path: each.name for each in await client.handhelds()}
        for info, handheld in self._met.values():
            handheld.left |= info.path not in docked
        # One handheld's files may be named after another.
        self.pseudonyms.hide(docked.values(), "Handheld")

    def _describe(self, info: HandheldInfo, packet: bytes) -> RecordedHandheld:
        if info.generation is Generation.LEGACY:
            parse, encode = handshake.parse_legacy_info, handshake.encode_legacy_info
            disguise = handshake.disguise_legacy_info
        else:
            parse, encode = handshake.parse_modern_info, handshake.encode_modern_info
            disguise = handshake.disguise_modern_info
        version = (info.os_major, info.os_minor, info.os_build, info.cpu_type)
        guid, partners = UUID(info.guid) if info.guid else None, tuple(info.partner_ids)
        real = handshake.Identity(info.name, info.platform, info.model, *version, partners, guid)
        # A link keeps only the packet of the last handheld that dialled it.
        is_rebuilt = True
        with suppress(ProtocolError):
            is_rebuilt = parse(packet) != real
        other = replace(
            real,
            name=self.pseudonyms.of(info.name, "Handheld"),
            guid=UUID(self.pseudonyms.guid(guid)) if guid and guid.int else guid,
            partner_ids=tuple(
                n and int.from_bytes(self.pseudonyms.digest(n)[:4]) for n in partners
            ),
        )
        return RecordedHandheld(
            generation=Generation(info.generation),
            state=State(info.state),
            handshake=(encode(other) if is_rebuilt else disguise(packet, other)).hex(),
            handshake_is_rebuilt=is_rebuilt,
        )

    def _note(
        self, session: Session, call: Any, started: float, body: bytes | None, rest: bytes
    ) -> None:
        # The sessions of an embedded daemon have no key, and are no part of the command.
        if (met := self._met.get(session.device_key.rpartition(" ")[0])) is None:
            return
        error = sys.exception() if body is None else None
        ending: Ending | None = None
        if error:
            ending = session.ending if session.ending in ("hang-up", "reset") else "silence"
        # Any other error's message may name the handheld.
        outcome = error.message if isinstance(error, ProtocolError) else "no reply"
        track = self._tracks.get(session)
        if track and (last := track.last):
            if track.cancelled is call:
                # Its reply was waited for again, so this note replaces the first.
                self._forget(last)
                started = self._started + last.time
            elif last.ending and ending:
                return
            elif last.ending:
                track = None  # The session has a new socket.
            elif session.ending == "garbled":
                last.received += 1  # Spare bytes followed the last reply.
                return
        track = self._tracks[session] = track or _Track(next(self._numbers))
        if isinstance(call, calls.CreateFile):
            track.has_own_file_open = temporary_names.is_own(names.base_name(call.path))
        rename = self.pseudonyms.in_name
        # Of a reply that is cut short or too long, only the length is kept.
        frame = rest[:4]
        if body is not None:
            is_own = track.has_own_file_open
            outcome, kept = kept_reply(session.generation, call, body, rename, is_own=is_own)
            frame = handshake.words(len(kept)) + kept
        track.cancelled = call if isinstance(error, asyncio.CancelledError) else None
        track.last = Exchange(
            session=track.number,
            time=round(started - self._started, 4),
            seconds=round(time.monotonic() - started, 4),
            call=type(call).__name__,
            request=kept_arguments(call, rename),
            reply=_without_last_zeros(frame).hex(),
            received=len(rest) + (0 if body is None else len(frame)),
            outcome=outcome,
            ending=ending,
        )
        self._keep(met[1], track.last)

    def _forget(self, exchange: Exchange) -> None:
        for back, (_, each, size) in enumerate(reversed(self._log), 1):
            if each is exchange:
                del self._log[-back]
                self._bytes -= size
                return

    def _keep(self, handheld: RecordedHandheld, exchange: Exchange) -> None:
        """Over a report's limits, the oldest calls go, since a failure comes last."""
        handheld.state, handheld.opens_sessions = State.READY, True
        texts = (exchange.reply, exchange.outcome, ascii(exchange.request))
        size = _EXCHANGE_BYTES + sum(map(len, texts))
        self._log.append((handheld, exchange, size))
        self._bytes += size
        while self._log and (len(self._log) > MAX_EXCHANGES or self._bytes > _MAX_RECORDED_BYTES):
            self._bytes -= self._log.popleft()[2]
            self._dropped += 1


def _without_last_zeros(frame: bytes) -> bytes:
    # rstrip alone would take longer over a chunk of zeros than all the rest of the recording.
    head = frame[:32]
    return (head if frame == head.ljust(len(frame), b"\0") else frame).rstrip(b"\0")


class RecordingClient(Client):
    def __init__(self, recorder: Recorder, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._recorder = recorder

    async def __aexit__(self, *error: object) -> None:
        try:
            with suppress(SyncdError):
                await self._recorder.note_departures(self)
        finally:
            await super().__aexit__(*error)

    async def handheld(self, query: Query = None) -> HandheldInfo:
        info = await super().handheld(query)
        if isinstance(info.generation, Generation):
            await self._recorder.meet(self, info)
        return info

    async def open_session(self, query: Query = None) -> socket:
        try:
            return await super().open_session(query)
        except (TimedOut, DeviceLost):
            if isinstance(query, HandheldInfo):
                handheld = await self._recorder.meet(self, query)
                handheld.opens_sessions = bool(handheld.opens_sessions)
            raise
