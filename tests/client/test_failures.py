"""Each failure has its own error, and leaves no descriptor, task or child behind."""

import asyncio
import gc
import os
import signal
import socket
from contextlib import asynccontextmanager

import psutil
import pytest

from syncd import errors
from syncd.bus import names
from syncd.bus.codec import Variant
from syncd.bus.connection import join_bus, open_bus, socket_address
from syncd.bus.interfaces import Interface, Method
from syncd.bus.message_bus import Bus
from syncd.client.client import Client
from tests.support.bus_services import serve_anyone
from tests.support.wire import descriptors_of, modern_info


def resources():
    return descriptors_of(), len(asyncio.all_tasks()), len(psutil.Process().children())


@asynccontextmanager
async def false_bus(path, answers):
    """Gives one answer to each thing that it hears, then hangs up."""

    async def converse(reader, writer):
        for answer in answers:
            await reader.read(4096)
            writer.write(answer)
        await reader.read(4096)
        writer.close()

    server = await asyncio.start_unix_server(converse, path)
    yield socket_address(str(path))
    server.close()


async def listing(address, timeout=60):
    async with Client(address, timeout) as client:
        return await client.devices()


@pytest.mark.filterwarnings("error")
async def test_a_thousand_failed_connections_leave_nothing(bus, open_folder):
    logged_in = [b"OK 1234\r\n", b"AGREE_UNIX_FD\r\n"]
    async with (
        false_bus(open_folder / "closes", []) as closes,
        false_bus(open_folder / "rejects", [b"REJECTED\r\n"]) as rejects,
        false_bus(open_folder / "web", [b"HTTP/1.1 400\r\n"]) as web,
        false_bus(open_folder / "garbles", [*logged_in, b"?" * 64]) as garbles,
    ):
        cases = [
            (socket_address(str(open_folder / "none")), errors.BusUnavailable),
            (closes, errors.BusUnavailable),
            (web, errors.BusUnavailable),
            (rejects, errors.AccessDenied),
            (garbles, errors.MalformedReply),
            (bus.address, errors.ServiceUnavailable),
            ("nonsense", errors.InvalidInput),
        ]
        gc.collect()
        before = resources()
        gc.disable()
        try:
            for address, expected in cases * 150:
                with pytest.raises(expected):
                    await listing(address)
            with pytest.raises(errors.ServiceUnavailable):
                await listing(bus.address)
            assert resources() == before
        finally:
            gc.enable()


async def test_a_silent_bus_is_given_up_on_and_can_be_cancelled(open_folder):
    with socket.create_server(str(open_folder / "mute"), family=socket.AF_UNIX):
        before = resources()
        address = socket_address(str(open_folder / "mute"))
        with pytest.raises(errors.BusUnavailable, match=r"within 0\.05 s"):
            await listing(address, 0.05)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(listing(address), 0.05)
        assert resources() == before


async def test_a_hung_daemon_times_out_even_in_a_slow_call(daemon, bus, syncctl):
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        async with Client(bus.address, 1) as client:
            with pytest.raises(errors.DaemonTimeout):
                await client.refresh()
        result = await syncctl("--daemon-timeout", "1", "list", check=False)
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    assert (result.code, "did not answer within 1 s" in result.err) == (3, True)


async def test_a_daemon_that_dies_in_mid_call(daemon, client, dial):
    line = await dial(daemon.link.modern_port, modern_info())
    await client.wait_for()
    opening = asyncio.create_task(client.open_session())
    await line.word()
    await daemon.stop(signal.SIGKILL)
    with pytest.raises(errors.DaemonLost):
        await opening


@pytest.mark.parametrize(
    ("signature", "answer"),
    [
        ("s", "devices"),
        ("aa{sv}", [{"Id": Variant("u", 7)}]),
        ("aa{sv}", [{"Holder": Variant("u", 7)}]),
    ],
)
async def test_a_malformed_reply(bus, signature, answer):
    class Impostor:
        def list_devices(self, _call):
            return answer

    interface = Interface(names.MANAGER, {"ListDevices": Method(returns={"devices": signature})})
    async with (
        open_bus(bus.address, 60) as connection,
        serve_anyone(connection, Impostor()) as tree,
    ):
        tree.publish(names.MANAGER_PATH, [interface])
        await connection.own_name(names.SERVICE)
        with pytest.raises(errors.MalformedReply):
            await listing(bus.address)


async def test_the_embedded_daemon_goes_with_its_client():
    before = resources()
    async with Client(timeout=60, embedded=True) as client:
        assert (await client.wait_for(kind="accelerator")).opencl
    assert resources() == before


async def test_a_bus_that_hangs_up_before_hello_leaves_no_traceback(monkeypatch, caplog):
    ours, theirs = socket.socketpair()

    async def accept_and_hang_up(_bus):
        theirs.close()

    monkeypatch.setattr(Bus, "_authenticate", accept_and_hang_up)
    with pytest.raises(errors.BusUnavailable, match="hung up while we logged in"):
        async with join_bus(ours, "a socket", 5):
            pass
    gc.collect()
    assert "never retrieved" not in caplog.text
