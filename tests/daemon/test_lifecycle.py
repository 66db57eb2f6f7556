import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from syncd import errors
from syncd.config import load_config
from tests.support.daemons import PROGRAMS, free_link, needs_root, run
from tests.support.wire import descriptors_of, modern_info, settled_descriptors

LINK = '[[link]]\nlocal_address = " 127.0.0.1 "\nname = "café"\n'


async def test_sigterm_is_a_clean_stop(daemon, client, dial):
    line = await dial(daemon.link.modern_port, modern_info())
    await client.wait_for()
    assert await daemon.stop() == 0
    assert await daemon.notification() == "STOPPING=1"
    assert await line.until_closed() == b""


async def test_losing_the_bus_is_a_failure(daemon, bus):
    os.kill(bus.process.pid, signal.SIGKILL)
    assert await daemon.process.wait() == 3
    assert "lost the bus" in daemon.log()


async def test_a_second_daemon_leaves_at_once(daemon, bus):
    result = await run(PROGRAMS / "syncd", "--bus", bus.address, check=False)
    assert (result.code, "already owns" in result.err) == (1, True)


async def test_the_watchdog_is_fed(start_daemon):
    daemon = await start_daemon(env={"WATCHDOG_USEC": "20000"})
    assert [await daemon.notification() for _ in range(3)] == ["WATCHDOG=1"] * 3


async def test_with_no_link_no_port_is_open_and_no_driver_loaded(start_daemon, client):
    daemon = await start_daemon(link=False, accelerators=True)
    await client.wait_for(kind="accelerator")
    assert psutil.Process(daemon.pid).net_connections("inet") == []
    mapped = Path(f"/proc/{daemon.pid}/maps").read_text().lower()
    assert not [name for name in ("opencl", "pocl", "numpy") if name in mapped]


async def test_a_taken_port_is_a_problem_until_it_is_free(start_daemon, client, dial, syncctl):
    link = free_link()
    with socket.create_server(("127.0.0.1", link.modern_port)):
        await start_daemon("[handheld]\nwake_interval = 0.05\n", link=link)
        (problem,) = (await client.daemon()).problems
        assert (problem.kind, problem.source) == ("link", "test")
        assert f"{link.modern_port}: Address already in use" in (await syncctl("list")).err
    while (await client.daemon()).problems:
        pass
    await dial(link.modern_port, modern_info())
    await client.wait_for()


@needs_root
async def test_a_plugged_link_outlasts_a_restart_and_leaves_nothing(start_daemon, client, dial):
    daemon, link = await start_daemon(link=False), free_link(name="../cradle")
    await client.add_link(link)
    await client.add_link(free_link(name="gone", interface="nosuch0"))
    await daemon.stop(signal.SIGKILL)
    daemon = await start_daemon(link=False)
    line = await dial(link.modern_port, modern_info())
    assert (await client.wait_for()).link == "../cradle"
    assert [(each.name, each.stage) for each in (await client.daemon()).links] == [
        ("../cradle", "ready")
    ]
    before = await settled_descriptors(daemon, client)
    for _ in range(2):
        await client.remove_link("../cradle")
    await line.until_closed()
    assert (await client.devices(), (await client.daemon()).links) == ([], [])
    assert descriptors_of(daemon.pid) == before - 3
    assert list((daemon.runtime / "links").iterdir()) == []


@needs_root
async def test_a_configured_link_cannot_be_changed_over_the_bus(daemon, client):
    for change in (client.remove_link("test"), client.add_link(free_link())):
        with pytest.raises(errors.InvalidInput, match="config file"):
            await change


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "c.toml").write_bytes(LINK.replace("\n", "\r\n").encode(encoding))
    (link,) = load_config(tmp_path / "c.toml").link
    assert (link.local_address, link.name) == ("127.0.0.1", "café")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (LINK.replace("127.0.0.1", "127.0.0"), r"link\[1\]\.local_address: .*not an IPv4 address"),
        (LINK.replace("local_", "locl_"), r"link\[1\]\.locl_address: unknown key"),
        (LINK + "wake = true", "wake needs a device_address"),
        (LINK + LINK, r"link\[2\]\.name: another link"),
        ("version = 2", "version: this file has format version 2, which is newer"),
        ("[[link]", "not valid TOML.*line 1"),
    ],
)
def test_a_config_error_names_the_file_the_key_and_the_cause(tmp_path, text, complaint):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(errors.InvalidInput, match=r"c\.toml: .*" + complaint):
        load_config(tmp_path / "c.toml")
