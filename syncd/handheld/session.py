"""One RAPI socket, with one call in flight."""

import asyncio
import fcntl
import socket
import sys
import termios
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, ClassVar, Literal, TypeVar, cast

from syncd.errors import DeviceLost, ProtocolError, SyncdError
from syncd.handheld.niceties import CallAbandoned, Niceties
from syncd.models import Generation
from syncd.wince.rapi import calls, codec
from syncd.wince.win32 import CallFailed

SILENCE_SECONDS = 120.0
MAX_CHUNK_BYTES = 64 * 1024

_MIN_CHUNK_BYTES = 4 * 1024
_FIRST_CHUNK_BYTES = 8 * 1024
_CHUNK_SECONDS = 1.0
_CANCEL_GRACE_SECONDS = 2.0
# A handheld that serves one session at a time hangs up on the next until it has ended the last.
_RECONNECT_SECONDS = 20.0
_RETRY_SECONDS = 0.25
_RECEIVE_BYTES = 96 * 1024
_CLOSED = "the connection to the handheld is closed"
_GONE = "the handheld went away"
# The daemon turns on keep-alive, which notices an unplug only while nothing is being sent.
_UNACKNOWLEDGED_MILLISECONDS = 40_000

Result = TypeVar("Result")
# Why a socket was closed. With "silence" it was this end that gave up.
Ending = Literal["hang-up", "reset", "silence", "garbled"]
OpenSocket = Callable[[], Awaitable[socket.socket]]


class SessionEnded(DeviceLost):
    """The handheld is still docked, but syncd had to end the session."""

    exit_code = ProtocolError.exit_code


class HandleLost(SessionEnded):
    """The handle died with an earlier socket. The session works, so it can be opened again."""


class _Handle(int):
    """A new socket uses the same numbers again, for other files."""

    connection: socket.socket


class Session:
    """Owns the socket. Calls from several tasks take turns; handles belong to their session."""

    # For --record. It gets each call, its start, any whole reply, and the bytes that are left over.
    tap: ClassVar[Callable[["Session", Any, float, bytes | None, bytes], None] | None] = None

    def __init__(
        self,
        connection: socket.socket,
        generation: Generation,
        silence: float = SILENCE_SECONDS,
        *,
        device_key: str = "",
        identity: str = "",
        open_socket: OpenSocket | None = None,
        niceties: Niceties | None = None,
    ) -> None:
        self.generation = generation
        # The same in every process that has this handheld open.
        self.device_key = device_key
        # The same at every docking. Two legacy handhelds can share it, since they have no GUID.
        self.identity = identity
        # The file data for one call, adapted so that a call takes about a second.
        self.chunk_size = _FIRST_CHUNK_BYTES
        self.niceties = niceties or Niceties()
        # A full handheld is searched for kept parts only once.
        self.has_made_room = False
        self._open_socket = open_socket
        self._silence = silence
        self._lock = asyncio.Lock()
        self._unsent = memoryview(b"")
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[bool] = self._loop.create_future()
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._latest_call = "connecting"
        # While this is set, the end of the socket is not the end of the session.
        self._may_reconnect = False
        self._attach(connection)

    def _attach(self, connection: socket.socket) -> None:
        self._socket, self._received, self._is_served = connection, bytearray(), False
        self._closed_because = ""
        self.ending: Ending | None = None
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MILLISECONDS
            )
        self._loop.add_reader(connection.fileno(), self._on_readable)

    @property
    def closed(self) -> bool:
        return bool(self._closed_because) and not self._may_reconnect

    @property
    def is_reconnecting(self) -> bool:
        return self._may_reconnect and (bool(self._closed_because) or not self._is_served)

    def close(self, because: str = _CLOSED) -> None:
        """Calls that are waiting, and all later ones, fail with DeviceLost and this reason."""
        self._may_reconnect = False
        self._hang_up(because)

    def _hang_up(self, because: str, ending: Ending = "silence") -> None:
        if not self._closed_because:
            self._closed_because, self.ending = because, ending
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            self._wake(moved=False)

    def supports(self, call: type[calls.Call[Any]]) -> bool:
        return codec.supports(self.generation, call)

    def has_lost(self, handle: int) -> bool:
        return isinstance(handle, _Handle) and handle.connection is not self._socket

    async def call(self, call: calls.Call[Result], what: str = "") -> Result:
        """Make a call. Any error's message starts with `what`, such as "cannot open X".

        A refusal is CallFailed, and leaves the session usable.
        """
        async with self._lock:
            return await self._explained(call, what)

    async def ask(self, call: calls.Call[Result], what: str) -> Result | None:
        """Make a call that is only a nicety. However it fails, that gives None and one note."""
        if self.supports(kind := type(call)):
            with self.niceties.optional(kind):
                return await self.niceties.require(self, call, what)
        return None

    async def call_or_reconnect(
        self, call: calls.Call[Result], what: str, silence: float, *, confirm: bool
    ) -> Result:
        """As `call`, but after a stall or a hang-up, go on with a new socket: CallAbandoned.

        `confirm` also catches a handheld that answers and then hangs up, or says too much.
        """
        async with self._lock:
            # The call must not be blamed for a session that was never served, or is over.
            if self._closed_because or not self._is_served:
                await self._ping(what)
            usual, self._silence = self._silence, min(silence, self._silence)
            self._may_reconnect = True
            try:
                try:
                    return await self._explained(call, what)
                finally:
                    if (confirm or self._received) and not self._closed_because:
                        await self._ping(what)
            except (DeviceLost, ProtocolError):
                if not (cause := self._closed_because):
                    raise
                if not await self._reconnect():
                    raise DeviceLost(f"{what}: {cause}") from None
                if cause.startswith(_GONE):
                    cause = f"the handheld ended the session at {type(call).__name__}"
                raise CallAbandoned(cause, ProtocolError.default_advice, what) from None
            finally:
                self._silence, self._may_reconnect = usual, False

    async def _reconnect(self) -> bool:
        deadline = self._loop.time() + _RECONNECT_SECONDS
        while self._open_socket and self._may_reconnect and self._loop.time() < deadline:
            try:
                self._attach(await self._open_socket())
            except (SyncdError, OSError):
                return False
            if not self._may_reconnect:
                self.close()
            with suppress(DeviceLost):
                await self._ping("")
                return True
            await asyncio.sleep(_RETRY_SECONDS)
        return False

    async def _ping(self, what: str) -> None:
        with suppress(CallFailed):
            await self._explained(calls.GetFileAttributes("\\"), what)

    async def _explained(self, call: calls.Call[Result], what: str) -> Result:
        name = type(call).__name__
        what, handle = what or f"{name} failed", getattr(call, "handle", getattr(call, "key", 0))
        if self.has_lost(handle):
            raise HandleLost(f"{what}: another call has ended its session", "Try again.")
        try:
            return cast(Result, self._with_marked_handle(call, await self._call(call)))
        except CallFailed as failure:
            raise CallFailed(failure.code, what) from None
        except DeviceLost as loss:
            if self.ending == "garbled":
                raise SessionEnded(f"{what}: {loss}", ProtocolError.default_advice) from loss
            raise DeviceLost(f"{what}: {loss}") from loss
        except ProtocolError as error:
            raise ProtocolError(f"{what}: the reply to {name} is malformed: {error}") from error

    def _with_marked_handle(self, call: calls.Call[Any], result: Any) -> Any:
        for field in {"handle", "key"}.intersection(getattr(result, "_fields", ())):
            return result._replace(**{field: self._marked(getattr(result, field))})
        opens = isinstance(call, (calls.CreateFile, calls.RegOpenKeyEx, calls.FindFirstDatabase))
        return self._marked(result) if opens else result

    def _marked(self, number: int) -> int:
        handle = _Handle(number)
        handle.connection = self._socket
        return handle

    @asynccontextmanager
    async def opened(self, request: calls.CreateFile, what: str) -> AsyncIterator[int]:
        """An open handle. A failure to close is raised, since it can mean a full disk."""
        handle = await self.call(request, what)
        try:
            yield handle
        except BaseException:
            with suppress(SyncdError):
                await self.call(calls.CloseHandle(handle))
            raise
        await self.call(calls.CloseHandle(handle), what)

    async def _call(self, call: calls.Call[Result]) -> Result:
        if self._received:
            self._refuse_spare_data()
        self._latest_call = type(call).__name__
        self._unsent = memoryview(codec.encode_request(self.generation, call))
        sent, started = len(self._unsent), time.monotonic()
        try:
            body = await self._exchange(call)
        except asyncio.CancelledError:
            await self._finish_cancelled(call)
            raise
        except ProtocolError as error:
            cause = f"the session ended after a malformed reply to {self._latest_call}: {error}"
            self._hang_up(cause, "garbled")
            raise
        except BaseException:
            self._hang_up(_CLOSED)
            raise
        self._is_served, seconds = True, time.monotonic() - started
        self.niceties.slowest_seconds = max(self.niceties.slowest_seconds, seconds)
        if isinstance(call, (calls.ReadFile, calls.WriteFile)):
            self._adapt_chunk_size(sent + len(body), seconds)
        return codec.decode_reply(self.generation, call, body)

    def _refuse_spare_data(self) -> None:
        cause = f"the handheld sent data that nobody asked for after {self._latest_call}"
        self._hang_up(cause, "garbled")

    async def _finish_cancelled(self, call: calls.Call[Any]) -> None:
        """Give a cancelled call a moment to end, so that its caller can still clean up.

        Replies carry no request id, so a socket with a reply outstanding cannot be reused.
        """
        usable = False
        try:
            with suppress(TimeoutError, SyncdError):
                async with asyncio.timeout(_CANCEL_GRACE_SECONDS):
                    body = await self._exchange(call)
                    if isinstance(call, calls.CreateFile):
                        await self._close_abandoned(call, body)
                usable = True
        finally:
            if not usable:
                self.close()

    async def _close_abandoned(self, call: calls.CreateFile, body: bytes) -> None:
        with suppress(CallFailed):
            await self._call(calls.CloseHandle(codec.decode_reply(self.generation, call, body)))

    async def _exchange(self, call: calls.Call[Any]) -> bytes:
        """Send what is unsent and take one reply. If cancelled, it can be resumed."""
        body, started = None, time.monotonic()
        try:
            while self._unsent and not self._send():
                self._loop.add_writer(self._socket.fileno(), self._on_writable)
                await self._wait()
            while (body := self._take_frame(codec.reply_limit(call))) is None:
                await self._wait()
            return body
        finally:
            if Session.tap:
                Session.tap(self, call, started, body, bytes(self._received))

    def _send(self) -> bool:
        """Send what the socket will take. True once the whole request has been sent."""
        if self._closed_because:
            raise DeviceLost(self._closed_because)
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError as error:
            self._hang_up(f"{_GONE} after {self._latest_call} ({error.strerror})", "reset")
            raise DeviceLost(self._closed_because) from error
        return not self._unsent

    def _on_writable(self) -> None:
        self._loop.remove_writer(self._socket.fileno())
        self._wake(moved=True)

    def _on_readable(self) -> None:
        try:
            data = self._socket.recv(_RECEIVE_BYTES)
        except BlockingIOError:
            return
        except OSError as error:
            self._hang_up(f"{_GONE} after {self._latest_call} ({error.strerror})", "reset")
            return
        self._received += data
        if not data:
            self._hang_up(f"{_GONE} after {self._latest_call}", "hang-up")
        elif len(self._received) > codec.MAX_FRAME_BYTES + _RECEIVE_BYTES:
            self._refuse_spare_data()
        self._wake(moved=True)

    def _take_frame(self, limit: int) -> bytes | None:
        if len(self._received) < 4:
            return None
        length = int.from_bytes(self._received[:4], "little")
        if length > limit:
            raise ProtocolError(f"its {length:,} bytes are over the limit of {limit:,}")
        if len(self._received) < 4 + length:
            return None
        body = bytes(self._received[4 : 4 + length])
        del self._received[: 4 + length]
        return body

    async def _wait(self) -> None:
        """Wait until bytes move in either direction, so that a slow link never times out."""
        undelivered = 0
        while not self._closed_because:
            self._waiter = self._loop.create_future()
            self._deadline = self._loop.time() + self._silence
            # One timer serves many waits, since setting and cancelling one for each call is slow.
            if self._timer and self._timer.when() > self._deadline:
                self._timer.cancel()
                self._timer = None
            self._timer = self._timer or self._loop.call_at(self._deadline, self._on_timer)
            if await self._waiter:
                return
            if not self._closed_because and undelivered == (undelivered := self._undelivered()):
                silence = f"{self._silence:.3g} seconds after {self._latest_call}"
                self._hang_up(f"the handheld said nothing for {silence}")
        raise DeviceLost(self._closed_because)

    def _on_timer(self) -> None:
        self._timer = None
        if self._loop.time() < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._on_timer)
        else:
            self._wake(moved=False)

    def _wake(self, *, moved: bool) -> None:
        if not self._waiter.done():
            self._waiter.set_result(moved)

    def _undelivered(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)), sys.byteorder)

    def _adapt_chunk_size(self, moved: int, seconds: float) -> None:
        # A small call measures the latency and not the rate.
        if moved >= _MIN_CHUNK_BYTES:
            fitting = int(moved * _CHUNK_SECONDS / max(seconds, 1e-6)) & -_MIN_CHUNK_BYTES
            self.chunk_size = min(max(fitting, _MIN_CHUNK_BYTES), MAX_CHUNK_BYTES)
