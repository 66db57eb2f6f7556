"""The IPv4 sockets of a link. Each is tied to its interface, so that links may share addresses."""

import asyncio
import fcntl
import socket
import struct
import termios
from collections.abc import Iterator
from contextlib import closing, contextmanager

from syncd.config import LinkConfig

_BACKLOG = 1024
_IP_FREEBIND = 15  # missing from the socket module
# A silent unplug is noticed after 10 s of quiet and six unanswered probes, 5 s apart.
_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 6}


def listen(link: LinkConfig, port: int, *, before_address: bool) -> socket.socket:
    """With `before_address`, the interface need not have its address yet."""
    with _socket_on(link, socket.SOCK_STREAM) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if before_address:
            sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, True)
        sock.bind((link.local_address, port))
        sock.listen(_BACKLOG)
        return sock


async def connect(link: LinkConfig, address: str, port: int) -> socket.socket:
    with _socket_on(link, socket.SOCK_STREAM) as sock:
        sock.bind((link.local_address, 0))
        await asyncio.get_running_loop().sock_connect(sock, (address, port))
        tune(sock)
        return sock


def send_datagram(link: LinkConfig, address: str, port: int, data: bytes) -> None:
    with _socket_on(link, socket.SOCK_DGRAM) as sock, closing(sock):
        sock.bind((link.local_address, 0))
        sock.sendto(data, (address, port))


def tune(sock: socket.socket) -> None:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for option, value in _KEEP_ALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def reset_on_close(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", True, 0))


def has_unacknowledged_data(sock: socket.socket) -> bool:
    return any(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))


async def read_exactly(sock: socket.socket, size: int, into: bytearray | None = None) -> bytes:
    """Read without buffering, since the socket may be handed on. Raises EOFError at EOF.

    An empty `into` keeps what had come, if the rest never does.
    """
    data = bytearray() if into is None else into
    while len(data) < size:
        # sock_recv does not yield while there is data, so a flood would hold up everyone else.
        await asyncio.sleep(0)
        if not (part := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise EOFError
        data += part
    return bytes(data)


async def read_number(sock: socket.socket, size: int = 4) -> int:
    return int.from_bytes(await read_exactly(sock, size), "little")


@contextmanager
def _socket_on(link: LinkConfig, kind: socket.SocketKind) -> Iterator[socket.socket]:
    """A new socket, which is closed if the block fails."""
    sock = socket.socket(socket.AF_INET, kind)
    try:
        sock.setblocking(False)
        if link.interface:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.interface.encode())
        yield sock
    except BaseException:
        sock.close()
        raise
