"""`syncctl --host`, through a real sshd on loopback and systemd-stdio-bridge."""

import asyncio
import json
import os
import pty
import signal
from urllib.parse import unquote

import pytest

from syncd.client.client import Client
from syncd.util.processes import child_process
from syncd.util.text import user_name
from tests.support.accelerators import start_with_accelerators, until
from tests.support.daemons import PATIENCE, PROGRAMS, free_port, needs_root
from tests.support.nvml import COMPUTE
from tests.support.ssh import SSHD, serving_ssh, set_up_ssh
from tests.support.wire import modern_info

pytestmark = [needs_root, pytest.mark.skipif(SSHD is None, reason="needs sshd")]


@pytest.fixture
async def ssh(tmp_path):
    """Variables under which `ssh` uses only this test's key and settings."""
    await set_up_ssh(tmp_path)
    path = f"{tmp_path}:{os.environ['PATH']}"
    return {"PATH": path, "DBUS_SYSTEM_BUS_ADDRESS": "unix:path=/nonexistent"}


@pytest.fixture
async def over_ssh(bus, open_folder, tmp_path, ssh):
    port = free_port()
    async with serving_ssh(tmp_path, port, open_folder / "bus"):
        yield port, ssh


@pytest.fixture
async def two_hosts(daemon, client, dial, over_ssh, syncd_demo, tmp_path):
    """The first has a handheld, and the second a card. Each has its own bus, daemon and sshd."""
    await dial(daemon.link.modern_port, modern_info("Far away"))
    await client.wait_for()
    syncd_demo.add_accelerator("H100", busy_percent=95)
    socket = unquote(syncd_demo.address.removeprefix("unix:path=").partition(",")[0])
    async with serving_ssh(tmp_path, free_port(), socket) as second:
        yield f"root@127.0.0.1:{over_ssh[0]}", second


def started(*arguments, env, **options):
    options = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE} | options
    return child_process([PROGRAMS / "syncctl", *arguments], env=os.environ | env, **options)


async def test_list_info_and_watch(daemon, client, dial, syncctl, over_ssh):
    port, variables = over_ssh
    host = ("--host", f"root@127.0.0.1:{port}")
    line = await dial(daemon.link.modern_port, modern_info("Far away"))
    await client.wait_for()
    assert "Far away" in (await syncctl(*host, "list", env=variables)).out
    assert (await syncctl(*host, "info", "--json", env=variables)).json()["model"] == "MC9090"
    command = [PROGRAMS / "syncctl", *host, "watch", "--json"]
    options = {"env": os.environ | variables, "stdout": asyncio.subprocess.PIPE}
    async with child_process(command, **options) as watch:
        events = [json.loads(await watch.stdout.readline())["event"] for _ in range(2)]
        line.close()
        events.append(json.loads(await watch.stdout.readline())["event"])
    assert events == ["present", "synced", "removed"]


async def test_failures(syncctl, over_ssh):
    closed = f"127.0.0.1:{free_port()}"
    refused = await syncctl("--host", closed, "list", env=over_ssh[1], check=False)
    assert (refused.code, "Connection refused" in refused.err) == (3, True)
    assert (await syncctl("--host=-V", "list", check=False)).code == 2
    assert (await syncctl("--host", closed, "ls", check=False)).code == 2


async def test_several_hosts_are_in_one_view(two_hosts, syncctl, ssh):
    first, second = two_hosts
    both = ("--host", f"{first},{second}", "--host", first)
    commands = (
        ["list"],
        ["top"],
        ["list", "--json"],
        ["top", "--once", "--json"],
        ["list", "--csv"],
    )
    table, top, listed, read, csv = [await syncctl(*both, *each, env=ssh) for each in commands]
    assert [line.split()[:3] for line in table.out.splitlines()] == [
        ["HOST", "DEVICE", "KIND"],
        [first, "dev0", "handheld"],
        [second, "dev0", "accelerator"],
    ]
    header, card, *_, handheld = top.out.splitlines()
    assert header.split()[:2] == ["HOST", "DEVICE"]
    assert card.startswith(f"{second} dev0   Simulated H100") and "95%" in card
    assert handheld.startswith(f"{first} dev0   Far away")
    for result in (listed, read):
        found = [(each["host"], each["name"]) for each in result.json()]
        assert found == [(first, "Far away"), (second, "Simulated H100")]
    assert [line.split(",")[0] for line in csv.out.splitlines()] == ["host", first, second]


async def test_the_queues_of_three_hosts_are_all_shown(two_hosts, syncd_demo, syncctl, ssh):
    first, second = two_hosts
    third = second.removeprefix("root@")
    hosts = ("--host", first, "--host", second, "--host", third, "queue")
    nobody = await syncctl(*hosts, env=ssh)
    assert nobody.out == f"Nobody is waiting on {first}, {second}, {third}.\n"
    card, queued = syncd_demo.add_accelerator("Forgotten"), asyncio.Event()
    async with Client(syncd_demo.address) as holder, Client(syncd_demo.address) as waiter:
        with await holder.reserve(card):
            waiting = asyncio.create_task(waiter.reserve(card, on_wait=lambda _: queued.set()))
            await queued.wait()
            table, as_json = [await syncctl(*hosts, *each, env=ssh) for each in ([], ["--json"])]
        (await waiting).close()
    assert [line.split()[:2] for line in table.out.splitlines()] == [
        *(["HOST", "DEVICE"], [second, "dev1"], [third, "dev1"]),
        [],
        *(["HOST", "PLACE"], [second, "1"], [third, "1"]),
    ]
    assert table.out.count(f"root (pid {os.getpid()})") >= 2
    assert [(each["host"], each["place"]) for each in as_json.json()] == [(second, 1), (third, 1)]


async def test_the_history_of_several_hosts(two_hosts, client, syncd_demo, syncctl, ssh):
    (first, second), down = two_hosts, f"127.0.0.1:{free_port()}"
    async with Client(syncd_demo.address) as other:
        for each in (client, other):
            await each.reserve_for("1h", "dev0")
    hosts = ("--host", first, "--host", down, "--host", second, "history")
    forms = ([], ["--json"], ["--csv"], ["--by", "device"], ["--by", "user", "--json"])
    results = [await syncctl(*hosts, *each, env=ssh, check=False) for each in forms]
    assert all(each.code == 3 and down in each.err for each in results)
    table, as_json, csv, by_device, by_user = results
    assert [row.split()[0] for row in table.out.splitlines() if " grant " in row] == [first, second]
    grants = {(each["host"], each["name"]) for each in as_json.json() if each["event"] == "grant"}
    assert grants == {(first, "Far away"), (second, "Simulated H100")}
    assert {row.split(",")[0] for row in csv.out.splitlines()} == {"host", first, second}
    assert [row.split()[:2] for row in by_device.out.splitlines()] == [
        ["HOST", "DEVICE"],
        [first, "dev0"],
        [second, "dev0"],
    ]
    assert [(each["host"], each["holds"]) for each in by_user.json()] == [(first, 1), (second, 1)]


async def test_hosts_that_are_down_or_slow_hold_up_no_other(two_hosts, daemon, ssh):
    (slow, sound), down = two_hosts, f"127.0.0.1:{free_port()}"
    os.kill(daemon.pid, signal.SIGSTOP)
    arguments = ("--daemon-timeout", str(PATIENCE), "--host", f"{down},{slow},{sound}", "list")
    async with started(*arguments, env=ssh) as listing:
        try:
            assert sound.encode() in await listing.stdout.readuntil(b"H100")
        finally:
            os.kill(daemon.pid, signal.SIGCONT)
        late, errors = (each.decode() for each in await listing.communicate())
    assert (listing.returncode, "Far away" in late) == (3, True)
    assert f"{slow} is slow" in errors
    assert f"syncctl: {down}: " in errors and "Connection refused" in errors


async def test_hosts_leave_top_and_rejoin_it(two_hosts, daemon, ssh, tmp_path, open_folder):
    port = free_port()
    arguments = ("--host", ",".join([*two_hosts, f"root@127.0.0.1:{port}"]), "top", "--json")
    async with started(*arguments, "--interval", "0.1", env=ssh) as top:

        async def until_shown(*words):
            while True:
                rows = json.loads(await top.stdout.readline())
                shown = [row.get("error") or row["name"] for row in rows]
                if all(word in text for word, text in zip(words, shown, strict=True)):
                    return

        await until_shown("Far away", "H100", "Connection refused")
        async with serving_ssh(tmp_path, port, open_folder / "bus"):
            await until_shown("Far away", "H100", "Far away")
            os.kill(daemon.pid, signal.SIGSTOP)
            try:
                await until_shown("slow", "H100", "slow")
            finally:
                os.kill(daemon.pid, signal.SIGCONT)
            await until_shown("Far away", "H100", "Far away")


async def test_with_several_hosts_ssh_does_not_prompt(daemon, over_ssh, tmp_path, open_folder):
    port, variables = over_ssh
    screen, terminal = pty.openpty()
    settings = "PubkeyAuthentication no"
    async with serving_ssh(tmp_path, free_port(), open_folder / "bus", settings) as asking:
        hosts = f"{asking},root@127.0.0.1:{port}"
        command = ["setsid", "--ctty", PROGRAMS / "syncctl", "--host", hosts, "list", "--json"]
        options = {"env": os.environ | variables, "stdin": terminal, "stdout": -1, "stderr": -1}
        async with child_process(command, **options) as listing:
            out, errors = await listing.communicate()
    os.close(screen), os.close(terminal)
    assert (listing.returncode, json.loads(out)) == (3, [])
    assert b"Permission denied" in errors and b"ssh-agent" in errors


async def test_what_a_host_sends_stays_text(daemon, over_ssh, tmp_path, open_folder, syncctl):
    port, variables = over_ssh
    settings = r"ForceCommand printf '\033[2Jgone\n' >&2"
    async with serving_ssh(tmp_path, free_port(), open_folder / "bus", settings) as odd:
        hosts = f"{odd},root@127.0.0.1:{port}"
        shown = await syncctl("--host", hosts, "top", env=variables, check=False)
    assert shown.code != 0 and shown.out.startswith(f"root@127.0.0.1:{port}: No devices")
    assert rf"{odd}: \x1b[2Jgone" in shown.err and "\x1b" not in shown.err


@pytest.mark.parametrize(
    ("hosts", "command", "complaint"),
    [
        ("{0},a@{0}", ["info"], "only list, top, queue and history"),
        ("{0},a@{0}", ["list", "--prometheus"], "takes one host"),
        ("{0},-V", ["list"], "'-V' is not a host"),
        ("{0},", ["list"], "'' is not a host"),
    ],
)
async def test_what_several_hosts_cannot_do(syncctl, ssh, hosts, command, complaint):
    hosts = hosts.format(f"127.0.0.1:{free_port()}")
    refused = await syncctl("--host", hosts, *command, env=ssh, check=False)
    assert (refused.code, complaint in refused.err) == (2, True)


async def test_the_other_machines_pids_are_not_looked_up_here(
    nvml, start_daemon, client, over_ssh, monkeypatch
):
    nvml.add_driver(cards=1)
    nvml.set(1, processes=[(COMPUTE, os.getpid(), 1)])
    await start_with_accelerators(start_daemon, client, nvml.env)

    async def named_here():
        return any(process.command for process in (await client.usage()).processes or ())

    await until(named_here)
    port, variables = over_ssh
    monkeypatch.setenv("PATH", variables["PATH"])
    async with Client(timeout=PATIENCE, host=f"root@127.0.0.1:{port}") as remote:
        (process,) = (await remote.usage()).processes
    assert (process.pid, process.user, process.command) == (
        os.getpid(),
        user_name(os.getuid()),
        None,
    )
