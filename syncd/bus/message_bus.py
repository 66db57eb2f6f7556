"""dbus-next's MessageBus, made safe for a system service.

The library logs in, numbers and writes messages, and matches replies to calls. Each override here
says which fault of the library it corrects.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import Any

from dbus_next.aio import MessageBus
from dbus_next.auth import AuthExternal

from syncd.bus import codec, failures
from syncd.bus.codec import Message, MessageType
from syncd.bus.names import BUS
from syncd.errors import DaemonLost, MalformedReply, SyncdError

MAX_CALL_BYTES = 2**16
MAX_UNSENT_BYTES = 64 * 2**20

_MAX_HEADER_BYTES = 8192
_MAX_DESCRIPTORS = 16
_MAX_LINE_BYTES = 512
_READ_BYTES = 2**16
_REPLIES = (MessageType.METHOD_RETURN, MessageType.ERROR)

Receiver = Callable[[Message], None]


class Bus(MessageBus):
    """Owns `sock`, and passes each call and signal that arrives to `receiver`.

    A `serving` bus accepts no descriptors, and no body over MAX_CALL_BYTES. One that is not
    `local` logs in as whichever user the far end sees, and passes no descriptors.
    """

    unique_name: Any

    def __init__(self, sock: socket.socket, receiver: Receiver, *, serving: bool, local: bool):
        self._sock, self._receiver, self._serving = sock, receiver, serving
        self.failure: SyncdError | None = None
        self.ended = asyncio.Event()
        self.unsent: dict[asyncio.Future[None], Message] = {}
        self._unsent_bytes = self._bytes_to_skip = 0
        self._received = bytearray()
        self._received_files: list[FileIO] = []
        super().__init__("unix:", auth=_Login(), negotiate_unix_fd=local)

    async def connect(self) -> MessageBus:
        try:
            return await super().connect()
        except OSError:
            # If Hello cannot be written, the library would later fail a future that nobody awaits.
            self._method_return_handlers.clear()
            raise

    def start_without_login(self) -> None:
        """For a socket that leads straight to a peer, with no bus between."""
        self.unique_name = ":direct"
        self._loop.add_reader(self._fd, self._message_reader)

    def request(self, call: Message, on_reply: Receiver | None) -> asyncio.Future[Message | None]:
        """Send a call. The future gives its reply, or None if the connection ends first."""
        future: asyncio.Future[Message | None] = self._loop.create_future()

        def deliver(reply: Message | None, _error: object) -> None:
            if not future.done():
                future.set_result(reply)
                if reply and on_reply:
                    on_reply(reply)
            elif reply:
                reply.close()

        self._call(call, deliver)
        return future

    def abandon(self, call: Message) -> None:
        """The library would wait forever for a reply that never comes."""
        self._method_return_handlers.pop(call.serial, None)

    def send(self, message: Any) -> None:
        """The library neither closes the descriptors that it has sent, nor bounds its queue."""
        if self.failure:
            message.close()
            return
        message.serial = message.serial or self.next_serial()
        written = _Written()
        self._writer.schedule_write(message, written)
        written.add_done_callback(self._release)
        self.unsent[written] = message
        self._unsent_bytes += len(message.encoded)
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            self._finalize(DaemonLost("the bus has stopped reading"))

    def disconnect(self) -> None:
        self._finalize(DaemonLost("the connection is closed", ""))

    def next_serial(self) -> int:
        """The library's serial number would overflow its 32 bits."""
        self._serial: int = self._serial % (2**32 - 1) + 1
        return self._serial

    def _release(self, written: asyncio.Future[None]) -> None:
        message = self.unsent.pop(written)
        message.close()
        self._unsent_bytes -= len(message.encoded)

    def _setup_socket(self) -> None:
        self._sock.setblocking(False)
        self._fd = self._sock.fileno()
        self._stream: Any = self._sock.makefile("wb", buffering=0)

    async def _auth_readline(self) -> str:
        """The library loops forever if the peer hangs up."""
        line = b""
        while not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
            if not (part := await self._loop.sock_recv(self._sock, _MAX_LINE_BYTES)):
                raise ConnectionResetError
            line += part
        return line.decode().strip()

    def _finalize(self, error: Any = None) -> None:
        """The library takes a full socket for a lost one, and never closes the socket."""
        if self.failure or isinstance(error, BlockingIOError):
            return
        if not isinstance(error, SyncdError):
            error = DaemonLost(f"the connection to the bus broke: {error.strerror}")
        self.failure, self._user_disconnect = error, True
        super()._finalize(error)
        for owned in (self._stream, self._sock, *self._received_files, *self.unsent.values()):
            owned.close()
        for written in self.unsent:
            written.cancel()
        self.ended.set()

    def _message_reader(self) -> None:
        """The library decodes whatever arrives, of any size, until the socket is empty.

        Any caller could stall the event loop that way, so we read once and decode only headers.
        """
        try:
            self._receive()
            while not self.failure and self._take_message():
                pass
        except (OSError, SyncdError) as error:
            self._finalize(error)

    def _receive(self) -> None:
        # The kernel closes the descriptors for which we leave no room.
        room = 0 if self._serving else socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
        data, controls, _, _ = self._sock.recvmsg(_READ_BYTES, room, socket.MSG_CMSG_CLOEXEC)
        for _, kind, numbers in controls:
            if kind == socket.SCM_RIGHTS:
                self._received_files += map(FileIO, memoryview(numbers).cast("i"))
        if not data:
            raise DaemonLost("the connection to the bus was closed")
        self._received += data

    def _take_message(self) -> bool:
        """Consume one message, or skip part of one that is too large. False if more must come."""
        buffer = self._received
        skipped = min(self._bytes_to_skip, len(buffer))
        del buffer[:skipped]
        self._bytes_to_skip -= skipped
        if len(buffer) < codec.FIXED_HEADER_BYTES:
            return False
        header, body = codec.frame_size(buffer)
        if header <= _MAX_HEADER_BYTES:
            oversized = body > (MAX_CALL_BYTES if self._serving else codec.MAX_BODY_BYTES)
            end = header if oversized else header + body
            if len(buffer) < end:
                return False
            # One message that the library rejects must not cost us the connection.
            with suppress(MalformedReply):
                parts = bytes(buffer[:header]), bytes(buffer[header:end])
                message = codec.decode(*parts, self._received_files)
                message.oversized = oversized
                self._route(message)
        self._bytes_to_skip = header + body
        return True

    def _route(self, message: Message) -> None:
        if message.message_type is MessageType.ERROR and not self.unique_name:
            # The library would take the text of a refused Hello for our name.
            raise failures.from_reply(message, BUS)
        if message.message_type not in _REPLIES:
            message.close()
            self._receiver(message)
        elif message.reply_serial in self._method_return_handlers:
            self._on_message(message)
        else:
            message.close()


class _Written(asyncio.Future[None]):
    """Done once a message has been written."""

    def set_exception(self, _error: object) -> None:
        """The library reports a full socket here, though the message will still be written."""


class _Login(AuthExternal):
    """Names no uid, so the bus takes the socket's, which works in a user namespace too.

    Both mechanisms then get an empty DATA challenge, which the library takes for a refusal.
    """

    def _authentication_start(self, negotiate_unix_fd: bool = False) -> str:
        self.negotiate_unix_fd = negotiate_unix_fd
        return "AUTH EXTERNAL" if negotiate_unix_fd else "AUTH ANONYMOUS"

    def _receive_line(self, line: str) -> Any:
        if self.negotiating_fds:
            # A bus that cannot pass descriptors is still good for listing.
            return "BEGIN"
        return "DATA" if line.startswith("DATA") else super()._receive_line(line)
