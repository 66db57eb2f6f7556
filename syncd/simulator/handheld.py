"""A simulated handheld, which dials the host and serves its RAPI sessions at a link's pace."""

import asyncio
import errno
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, Self

from pydantic.alias_generators import to_snake

from syncd.errors import InvalidInput, NotSupported, ProtocolError, SyncdError
from syncd.models import Generation
from syncd.simulator.databases import DatabaseCalls
from syncd.simulator.docking import Docking, Lock
from syncd.simulator.file_calls import FileCalls
from syncd.simulator.handles import Handles
from syncd.simulator.host_folders import SavedPart
from syncd.simulator.machine import Machine, SystemCalls
from syncd.simulator.network import Network
from syncd.simulator.options import Quirk, SimulatorOptions
from syncd.simulator.registry import RegistryCalls
from syncd.wince import handshake
from syncd.wince.rapi import codec
from syncd.wince.rapi.calls import Call
from syncd.wince.win32 import CallFailed, Error

REDIAL_SECONDS = 0.5
TIMER_STEP = 0.001

_MODEL_OFFSET_FIELD = 0x20
_HOST_ERRORS = {
    errno.EACCES: Error.ACCESS_DENIED,
    errno.EDQUOT: Error.DISK_FULL,
    errno.EEXIST: Error.ALREADY_EXISTS,
    errno.EFBIG: Error.DISK_FULL,
    errno.EINVAL: Error.INVALID_PARAMETER,
    errno.EMFILE: Error.TOO_MANY_OPEN_FILES,
    errno.ENAMETOOLONG: Error.FILENAME_TOO_LONG,
    errno.ENOENT: Error.FILE_NOT_FOUND,
    errno.ENOSPC: Error.DISK_FULL,
    errno.ENOTDIR: Error.PATH_NOT_FOUND,
    errno.ENOTEMPTY: Error.DIR_NOT_EMPTY,
    errno.EPERM: Error.ACCESS_DENIED,
    errno.EROFS: Error.WRITE_PROTECT,
}

_method_name = cache(to_snake)


class Session:
    """One RAPI session: a call in, its result or a Win32 error out."""

    def __init__(self, machine: Machine) -> None:
        self.handles = Handles()
        self._groups = (
            FileCalls(machine, self.handles),
            RegistryCalls(machine.registry, machine.options, self.handles),
            SystemCalls(machine, self.handles),
            DatabaseCalls(machine.databases, self.handles),
        )
        for volume in (machine.store.memory, *machine.store.mounts.values()):
            volume.forget_usage()

    def perform(self, call: Call[Any]) -> Any:
        handler = self._handler_for(call)
        try:
            return handler(call)
        except OSError as error:
            raise CallFailed(_HOST_ERRORS.get(error.errno or 0, Error.GEN_FAILURE)) from error
        except InvalidInput as error:
            raise CallFailed(Error.INVALID_PARAMETER) from error

    def _handler_for(self, call: Call[Any]) -> Any:
        name = _method_name(type(call).__name__)
        for group in self._groups:
            if hasattr(group, name):
                return getattr(group, name)
        raise CallFailed(Error.NOT_IMPLEMENTED)


class Wire:
    """The link's bandwidth, which all sessions of one handheld share."""

    def __init__(self, options: SimulatorOptions) -> None:
        self._options = options
        self._busy_until = 0.0

    def arrival_time(self, now: float, byte_count: int) -> float:
        if self._options.bandwidth is None:
            return now + self._options.latency
        self._busy_until = max(now, self._busy_until) + byte_count / self._options.bandwidth
        return self._busy_until + self._options.latency


class Pacer:
    """Delays the replies of one session.

    The event loop rounds each sleep up to a millisecond, which would turn 4 ms into 4.5.
    What one sleep overshoots is taken off the next, so the delays add up to what was asked.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._overshoot = 0.0

    async def delay(self, byte_count: int) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        arrival = self._wire.arrival_time(now, byte_count)
        if arrival <= now:
            return
        due = arrival - self._overshoot
        await asyncio.sleep(due - now)
        self._overshoot = min(loop.time() - due, 2 * TIMER_STEP)


class SimulatedHandheld:
    """Inside `async with`, it dials in the background. `report` gets a line for each event."""

    def __init__(
        self,
        folder: Path,
        options: SimulatorOptions | None = None,
        report: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.options = options or SimulatorOptions()
        self.machine = Machine(folder, self.options, report)
        self.lock = Lock(self.options)
        self.network = Network(self.options)
        self.sessions: set[Session] = set()
        self._report = report
        self._last_report = ""
        self._wire = Wire(self.options)
        self._bytes_carried = 0
        self._docking: asyncio.Task[None] | None = None
        self._dialling: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self.boot()
        await self.plug()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.unplug()
        finally:
            await self.machine.programs.stop()
            self._save_memory()

    def boot(self) -> None:
        try:
            self.machine.boot()
        except OSError as error:
            raise self.machine.store.unusable(error) from error

    async def plug(self) -> None:
        if self._dialling is None or self._dialling.done():
            self._dialling = asyncio.create_task(self._keep_dialling())

    async def unplug(self) -> None:
        """Stop dialling. If an error had already stopped it, raise that error."""
        dialling, self._dialling = self._dialling, None
        if dialling:
            dialling.cancel()
            await asyncio.wait([dialling])
            if not dialling.cancelled():
                dialling.result()

    async def wait_until_off(self) -> None:
        """Return once it has stopped dialling, or raise why it cannot dial."""
        if self._dialling:
            await asyncio.wait([self._dialling])
            await self.unplug()

    def unlock(self) -> None:
        """The user types the password on the handheld's own screen."""
        if self.options.unlock_on_device:
            self.lock.opened.set()

    def suspend(self) -> None:
        """The user switches the handheld off and on again, which flushes its registry."""
        self._save(self.machine.registry)
        self._report("suspended and resumed")

    def drop_link(self) -> None:
        if self._docking:
            self._docking.cancel()

    def info_packet(self) -> bytes:
        if self.options.generation is Generation.MODERN:
            return handshake.encode_modern_info(self.machine.identity)
        info = handshake.encode_legacy_info(self.machine.identity)
        if Quirk.ZERO_TEXT_OFFSET in self.options.quirks:
            return info[:_MODEL_OFFSET_FIELD] + bytes(4) + info[_MODEL_OFFSET_FIELD + 4 :]
        return info

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one RAPI session, unless there are too many."""
        limit = self.options.max_sessions
        if limit is not None and len(self.sessions) >= limit:
            return
        session, pacer = Session(self.machine), Pacer(self._wire)
        self.sessions.add(session)
        try:
            while True:
                size = len(request := await read_request(reader))
                reply = await self._reply_to(session, request)
                if reply is None:
                    await reader.read()  # It stalls until the host hangs up.
                    return
                self._carry(size + len(reply))
                await pacer.delay(size + len(reply))
                writer.write(reply)
                await writer.drain()
        finally:
            self.sessions.remove(session)
            session.handles.close_all()
            self._save_memory()

    async def answer(self, session: Session, call: Call[Any]) -> bytes:
        """The reply to one call, or CallFailed. Override it to watch calls or to add faults."""
        return codec.encode_reply(self.options.generation, call, session.perform(call))

    async def _reply_to(self, session: Session, request: bytes) -> bytes | None:
        options, generation = self.options, self.options.generation
        try:
            call = codec.decode_request(generation, request)
        except NotSupported:
            return codec.encode_failure(generation, None, Error.NOT_IMPLEMENTED)
        if (name := type(call).__name__) in options.stall_on:
            return None
        if name in options.hang_up_on:
            raise EOFError
        if name in options.fail_on:
            return codec.encode_failure(generation, call, Error.GEN_FAILURE)
        try:
            reply = await self.answer(session, call)
        except CallFailed as failure:
            reply = codec.encode_failure(generation, call, failure.code)
        if name in options.short_reply_on:
            length = (len(reply) - 4) // 2
            return length.to_bytes(4, "little") + reply[4 : 4 + length]
        return reply

    def _carry(self, byte_count: int) -> None:
        before, self._bytes_carried = self._bytes_carried, self._bytes_carried + byte_count
        limit = self.options.drop_after
        if limit is not None and before <= limit < self._bytes_carried:
            self.drop_link()
            raise EOFError

    def _save_memory(self) -> None:
        self._save(self.machine.databases)
        if Quirk.UNFLUSHED_REGISTRY not in self.options.quirks:
            self._save(self.machine.registry)

    def _save(self, part: SavedPart) -> None:
        try:
            part.save()
        except OSError as error:
            self._report(f"cannot save {part.file}: {error.strerror}")

    async def _keep_dialling(self) -> None:
        await asyncio.sleep(self.options.start_delay)
        while True:
            cause = await self._dock_once()
            if not self.options.redial:
                raise SyncdError(f"not docked at {self.options.host}: {cause}")
            self._report_once(f"not docked at {self.options.host}: {cause}; dialling again")
            await asyncio.sleep(REDIAL_SECONDS)

    async def _dock_once(self) -> str:
        """Dial, stay as long as the link lasts, and say why it ended."""
        # Not a TaskGroup, which loses a cancellation that comes just as the link fails.
        docking = self._docking = asyncio.create_task(self._play())
        try:
            await asyncio.wait([docking])
        finally:
            docking.cancel()
            (ending,) = await asyncio.gather(docking, return_exceptions=True)
        return _cause_of(ending)

    async def _play(self) -> None:
        if self.options.wait_for_wake_up:
            self._report_once("waiting for the host's wake-up")
            await self.network.wait_for_wake_up()
        self.lock.engage()
        docking = Docking(
            self.options,
            self.info_packet(),
            self.lock,
            self.network,
            self.serve,
            self._report_once,
        )
        if self.options.generation is Generation.LEGACY:
            await docking.play_legacy()
        else:
            await docking.play_modern()

    def _report_once(self, message: str) -> None:
        """Report a failure to dock only once, however often it repeats."""
        if message != self._last_report or not message.startswith("not docked"):
            self._report(message)
        self._last_report = message


async def read_request(reader: asyncio.StreamReader) -> bytes:
    size = int.from_bytes(await reader.readexactly(4), "little")
    if size > codec.MAX_FRAME_BYTES:
        raise ProtocolError(f"the host sent a request of {size:,} bytes")
    return await reader.readexactly(size)


def _cause_of(ending: BaseException | None) -> str:
    """Describe why a docking ended. An exception that is not a link failure is raised."""
    while isinstance(ending, BaseExceptionGroup):
        ending = ending.exceptions[0]
    match ending:
        case None | asyncio.CancelledError():
            return "the link dropped"
        case OSError():
            return os.strerror(ending.errno) if ending.errno else "no answer"
        case EOFError():
            return "the host hung up"
        case ProtocolError():
            return ending.message
    raise ending
