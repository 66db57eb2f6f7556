"""A handheld at the far end of a veth pair, played byte by byte."""

import asyncio
import socket
import sys
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from syncd.config import LinkConfig
from tests.daemon.handhelds.test_many_cradles import HANDHELD, HOST, wire
from tests.support.daemons import needs_root, run
from tests.support.namespaces import inside, new_namespace
from tests.support.wire import Line, legacy_info, modern_info, words

pytestmark = needs_root

IP_FREEBIND = 15
SEND_SOCKETS = """
import socket
made = [socket.socket() for _ in range(16)]
socket.send_fds(socket.socket(fileno=0), [b"x"], [each.fileno() for each in made])
"""


async def sockets_in(namespace, stack):
    ours, theirs = map(stack.enter_context, socket.socketpair())
    command = [*inside(namespace), sys.executable, "-I", "-c", SEND_SOCKETS]
    await (await asyncio.create_subprocess_exec(*command, stdin=theirs)).wait()
    return [stack.enter_context(socket.socket(fileno=fd)) for fd in socket.recv_fds(ours, 1, 16)[1]]


@pytest.fixture
async def cable(start_daemon, client):
    async with AsyncExitStack() as stack:
        host, handheld = await new_namespace(stack), await new_namespace(stack)
        await run(*inside(host), "ip", "link", "set", "lo", "up")
        await start_daemon("[handheld]\nping_interval = 0.2\n", link=False, prefix=inside(host))
        await wire(host, handheld, "cradle")
        link = LinkConfig(local_address=HOST, device_address=HANDHELD, interface="cradle")
        await client.add_link(link)
        spare = {namespace: await sockets_in(namespace, stack) for namespace in (host, handheld)}

        async def dial(namespace, port, first_bytes):
            sock = spare[namespace].pop()
            sock.connect((HOST, port))
            line = Line(*await asyncio.open_connection(sock=sock))
            # This also keeps the writer, which would close the socket when it is collected.
            stack.callback(lambda: line.writer.transport.abort())
            line.send(first_bytes)
            return line

        yield SimpleNamespace(host=host, handheld=handheld, dial=dial, spare=spare)


async def test_ids_count_from_one_and_a_local_process_cannot_use_them(cable, client):
    line = await cable.dial(cable.handheld, 990, modern_info())
    await client.wait_for()
    # Among these are 2, 4 and 6, which also open a control connection.
    for request_id in range(1, 8):
        opening = asyncio.create_task(client.open_session())
        await line.expect(words(5, 4, request_id))
        await (await cable.dial(cable.host, 990, words(request_id) + b"wrong")).until_closed()
        await cable.dial(cable.handheld, 990, words(request_id) + b"right")
        with await opening as sock:
            assert sock.recv(8) == b"right"


async def test_a_local_process_cannot_dial_from_the_handhelds_address(cable):
    sock = cable.spare[cable.host].pop()
    sock.setsockopt(socket.IPPROTO_IP, IP_FREEBIND, True)  # This needs no privilege.
    sock.bind((HANDHELD, 0))
    with pytest.raises(OSError, match=r"unreachable|Invalid argument"):
        sock.connect((HOST, 990))


async def test_a_dead_link_is_given_up_sooner_than_a_slow_handheld(cable, client):
    await cable.dial(cable.handheld, 5679, legacy_info())
    await client.wait_for()
    await run(*inside(cable.handheld), "ip", "address", "flush", "dev", "usb0")
    await client.wait_gone()
    assert int((await client.daemon()).links[0].error.split()[-2]) < 12
