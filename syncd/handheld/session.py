"""One RAPI socket, with one call in flight."""

import asyncio
import fcntl
import socket
import sys
import termios
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, ClassVar, TypeVar

from syncd.errors import DeviceLost, ProtocolError, SyncdError
from syncd.models import Generation
from syncd.wince.rapi import calls, codec
from syncd.wince.win32 import CallFailed

SILENCE_SECONDS = 120.0
MAX_CHUNK_BYTES = 64 * 1024

_MIN_CHUNK_BYTES = 4 * 1024
_FIRST_CHUNK_BYTES = 8 * 1024
_CHUNK_SECONDS = 1.0
_CANCEL_GRACE_SECONDS = 2.0
_RECEIVE_BYTES = 96 * 1024
_GONE = "the handheld went away"
_UNEXPECTED_DATA = "the handheld sent data that nobody asked for"
# The daemon turns on keep-alive, which notices an unplug only while nothing is being sent.
_UNACKNOWLEDGED_MILLISECONDS = 40_000

Result = TypeVar("Result")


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
    ) -> None:
        self.generation = generation
        # The same in every process that has this handheld open.
        self.device_key = device_key
        # The same at every docking. Two legacy handhelds can share it, since they have no GUID.
        self.identity = identity
        # The file data for one call, adapted so that a call takes about a second.
        self.chunk_size = _FIRST_CHUNK_BYTES
        # What writing.py has found out about each volume.
        self.mtime_survives_close: dict[str, bool] = {}
        # A full handheld is searched for kept parts only once.
        self.has_made_room = False
        self._socket = connection
        self._silence = silence
        self._lock = asyncio.Lock()
        self._unsent = memoryview(b"")
        self._received = bytearray()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[bool] = self._loop.create_future()
        self._deadline = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._closed_because = ""
        connection.setblocking(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MILLISECONDS
            )
        self._loop.add_reader(connection.fileno(), self._on_readable)

    @property
    def closed(self) -> bool:
        return self._socket.fileno() < 0

    def close(self, because: str = "the connection to the handheld is closed") -> None:
        """Calls that are waiting, and all later ones, fail with DeviceLost and this reason."""
        if not self.closed:
            self._closed_because = because
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
            if self._timer:
                self._timer.cancel()
            self._wake(moved=False)

    def supports(self, call: type[calls.Call[Any]]) -> bool:
        return codec.supports(self.generation, call)

    async def call(self, call: calls.Call[Result], what: str = "") -> Result:
        """Make a call. Any error's message starts with `what`, such as "cannot open X".

        A refusal is CallFailed, and leaves the session usable.
        """
        what = what or f"{type(call).__name__} failed"
        async with self._lock:
            try:
                return await self._call(call)
            except CallFailed as failure:
                raise CallFailed(failure.code, what) from None
            except DeviceLost as loss:
                raise DeviceLost(f"{what}: {loss.message}") from loss
            except ProtocolError as error:
                raise ProtocolError(f"{what}: the reply is malformed: {error.message}") from error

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
            self.close(_UNEXPECTED_DATA)
        self._unsent = memoryview(codec.encode_request(self.generation, call))
        sent, started = len(self._unsent), time.monotonic()
        try:
            body = await self._exchange(call)
        except asyncio.CancelledError:
            await self._finish_cancelled(call)
            raise
        except ProtocolError as error:
            self.close(f"the connection was closed after a malformed reply: {error}")
            raise
        except BaseException:
            self.close()
            raise
        if isinstance(call, (calls.ReadFile, calls.WriteFile)):
            self._adapt_chunk_size(sent + len(body), time.monotonic() - started)
        return codec.decode_reply(self.generation, call, body)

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
        if self.closed:
            raise DeviceLost(self._closed_because)
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except BlockingIOError:
            pass
        except OSError as error:
            raise DeviceLost(f"{_GONE} ({error.strerror})") from error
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
            self.close(f"{_GONE} ({error.strerror})")
            return
        self._received += data
        if not data:
            self.close(_GONE)
        elif len(self._received) > codec.MAX_FRAME_BYTES + _RECEIVE_BYTES:
            self.close(_UNEXPECTED_DATA)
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
        while not self.closed:
            self._waiter = self._loop.create_future()
            self._deadline = self._loop.time() + self._silence
            # One timer serves many waits, since setting and cancelling one for each call is slow.
            self._timer = self._timer or self._loop.call_at(self._deadline, self._on_timer)
            if await self._waiter:
                return
            if not self.closed and undelivered == (undelivered := self._undelivered()):
                self.close(f"the handheld said nothing for {self._silence:g} seconds")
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
