"""`top`, and the live figures in `info`, `status` and the metrics."""

import asyncio
import fcntl
import json
import os
import pty
import pwd
import signal
import struct
import termios
import time
from contextlib import AsyncExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from syncd import Client, Holder
from syncd.cli.top_layout import Layout
from syncd.cli.top_monitor import Row, Snapshot
from syncd.models import (
    AcceleratorInfo,
    AcceleratorUsage,
    HandheldInfo,
    HandheldUsage,
    ProcessUsage,
    Waiter,
)
from syncd.util.processes import child_process
from tests.support.daemons import PROGRAMS, run
from tests.support.wire import modern_info

GIB = 2**30
USER = pwd.getpwuid(os.getuid()).pw_name
HOLDER = Holder(user="student", uid=1000, pid=7, why="training")
TRAINING = ProcessUsage(pid=4121, memory_bytes=60 * GIB, user="student", command="python train.py")


def gpu(number=0, holder=None, name="NVIDIA H100 80GB HBM3", **figures):
    fields = {"id": f"gpu{number}", "type": "gpu", "memory_bytes": 80 * GIB, "holder": holder}
    row = Row(AcceleratorInfo(path=f"/org/synce/dev{number}", name=name, **fields))
    row.usage = AcceleratorUsage(**figures)
    row.record_load()
    return row


def scanner(number, **figures):
    fields = {"id": str(number), "name": f"Scanner{number}", "generation": "modern"}
    return Row(HandheldInfo(path=f"/org/synce/dev{number}", **fields), HandheldUsage(**figures))


def shown(rows, **layout):
    return [line.plain for line in Layout(80, **layout).lines(Snapshot(rows, []))]


async def syncctl(*arguments, **options):
    return await run(PROGRAMS / "syncctl", *arguments, **options)


@pytest.mark.parametrize("compact", [False, True])
def test_eight_gpus_and_24_handhelds_lose_no_figure_at_80_columns(compact):
    figures = {"busy_percent": 100, "memory_used_bytes": 139 * GIB, "memory_free_bytes": GIB}
    figures |= {"temperature_celsius": 101, "power_watts": 1200, "processes": [TRAINING]}
    holder = HOLDER.model_copy(update={"since": time.time() - 7830})
    rows = [gpu(number, holder, **figures) for number in range(8)]
    rows += [scanner(n, battery_percent=100, storage_free_bytes=2**20 * 12) for n in range(8, 32)]
    text = "\n".join(line[:80] for line in shown(rows, compact=compact))
    for figure in (
        "139/140G",
        "101C",
        "1200W",
        "student for 2 h 10 min",
        "pid 4121 student 60 GiB",
    ):
        assert text.count(figure) == 8
    assert (text.count("100%"), text.count("12M" if compact else "12 MiB")) == (32, 24)
    assert all(f"Scanner{number} " in text for number in range(8, 32))


def test_the_full_bars_of_neighbouring_rows_do_not_touch():
    rows = [gpu(number, busy_percent=100) for number in range(2)]
    for row in rows:
        row.loads.append(100)
    screen = "".join(shown(rows))
    assert "■" * 6 in screen and "▇" in screen and "█" not in screen


def test_an_unknown_figure_is_not_shown_as_zero():
    lines = shown([gpu(), scanner(1)])
    assert lines[1].split()[-4:] == ["-"] * 4
    assert lines[-1].split()[-2:] == ["-"] * 2


def test_names_and_commands_stay_text():
    process = ProcessUsage(pid=1, command="sh -c '\x1b[2J[red]'")
    lines = shown(
        [gpu(name="[bold]\x1b]0;x", busy_percent=50, processes=[process])], ascii_only=True
    )
    assert r"[bold]\x1b" in lines[1]
    assert lines[-1].endswith(r"'\x1b[2J[red]'")
    assert all(line.isascii() and line.isprintable() for line in lines)


def test_an_old_reading_of_a_handheld_shows_its_age():
    assert shown([scanner(1, battery_percent=5, time=time.time() - 600)])[1].endswith("10 min ago")


def test_it_says_who_uses_a_held_card_and_why_one_is_kept_or_unknown():
    used = {
        "activity": "reserved-but-used-by-another",
        "reason": "used by ben, but held by student",
    }
    rows = [
        gpu(0, HOLDER, **used),
        gpu(1, activity="kept", reason="kept for ada"),
        gpu(2, HOLDER, activity="unknown", reason="its reading is late"),
    ]
    assert [line.strip() for line in shown(rows)[2::2]] == [
        "used by ben, but held by student (training)",
        "kept for ada",
        "unknown: its reading is late; reserved by student (training)",
    ]


def test_it_says_for_how_long_a_held_card_has_been_idle():
    idle = {"activity": "reserved-but-idle", "reason": "reserved but idle: held by student"}
    row = gpu(0, HOLDER, idle_since=time.time() - 9 * 3600 - 5, **idle)
    assert shown([row])[2].endswith("held by student, idle for 9 h (training)")
    warned = HOLDER.model_copy(update={"warning": "idle for 9 h while ada waits"})
    assert "idle for 9 h while ada waits" in shown([gpu(0, warned, **idle)])[2]


def test_a_user_is_found_as_holder_by_process_or_as_a_waiter_for_a_kept_card():
    rows = [
        gpu(0, HOLDER),
        gpu(1, processes=[TRAINING]),
        gpu(2, activity="kept"),
        gpu(3, activity="kept"),
        gpu(4, processes=[ProcessUsage(pid=9, user="student2")]),
    ]
    wants = {"place": 1, "count": 2, "devices": [rows[2].device.path, rows[4].device.path]}
    waiter = Waiter(**dict(HOLDER) | {"since": 1}, **wants, behind=[], reason="")
    snapshot = Snapshot(rows, waiters=[waiter])
    assert snapshot.only("student", None).rows == rows[:3]
    assert snapshot.only("a", None).rows == []


async def test_it_shows_the_queue_and_filters_by_user(syncd_demo):
    card = syncd_demo.add_accelerator("H100")
    syncd_demo.add_accelerator("A100")
    queued = asyncio.Event()
    async with Client() as holder, Client() as waiter:
        with await holder.reserve(card):
            asking = waiter.reserve(card, why="my turn", on_wait=lambda _: queued.set())
            waiting = asyncio.create_task(asking)
            await queued.wait()
            mine, theirs = await asyncio.gather(
                syncctl("top", "--user", USER), syncctl("top", "--user", "nobody")
            )
        (await waiting).close()
    assert "H100" in mine.out and "A100" not in mine.out
    header, row = mine.out.splitlines()[-2:]
    assert header.startswith("PLACE") and row.split()[:2] == ["1", USER] and "my turn" in row
    assert theirs.out == "No device shown is held or used by nobody.\n"


async def test_one_off_commands_wait_for_a_slow_first_reading_and_say_so(syncd_demo):
    card = syncd_demo.add_accelerator("H100", busy_percent=95, reading_seconds=600)
    commands = (["top", "--once"], ["info"], ["list", "--prometheus"])
    async with AsyncExitStack() as stack:
        running = [
            await stack.enter_async_context(
                child_process([PROGRAMS / "syncctl", *command], stdout=-1, stderr=-1)
            )
            for command in commands
        ]
        for each in running:
            assert b"for the first reading of dev0" in await each.stderr.readline()
        syncd_demo.change(card, reading_seconds=0)
        top, info, metrics = [(await each.communicate())[0] for each in running]
    assert b"95%" in top and b"95%" in info
    assert b'syncd_device_activity{activity="in-use-without-reservation",id=' in metrics


async def test_watch_tells_of_changes_of_activity_and_not_of_load(syncd_demo):
    card = syncd_demo.add_accelerator("H100")
    async with (
        child_process([PROGRAMS / "syncctl", "watch"], stdout=-1) as watch,
        Client() as client,
    ):
        await watch.stdout.readuntil(b"synced\n")
        for percent in (30, 95):
            syncd_demo.change(card, busy_percent=percent)
            assert (await client.usage(card)).busy_percent == percent
        line = await watch.stdout.readline()
    assert line.startswith(b"activity dev0 Simulated H100 (in use without a reservation) at ")


async def test_every_command_shows_the_same_figures(syncd_demo):
    process = {"pid": os.getpid(), "memory": "60G"}
    busy = syncd_demo.add_accelerator("H100", memory="80G", busy_percent=95, processes=[process])
    held = syncd_demo.add_accelerator("A100")
    syncd_demo.add_handheld("Scanner")
    async with Client() as client:
        with await client.reserve(held, why="notebook"):
            top, as_json, info, info_json, status, metrics = await asyncio.gather(
                syncctl("top", "--once"),
                syncctl("top", "--once", "--json"),
                syncctl("info", "h100"),
                syncctl("info", "h100", "--json"),
                syncctl("status", "-d", "h100"),
                syncctl("list", "--prometheus"),
            )
    for text in (top.out, info.out, status.out):
        assert all(each in text for each in ("95%", "in use without a reservation"))
        assert f"pid {os.getpid()} {USER} 60 GiB " in text
    assert f"reserved by {USER} for " in top.out
    assert "80% mains" in top.out

    rows = as_json.json()
    activities = ["in-use-without-reservation", "reserved", "free"]
    assert [row["activity"] for row in rows] == activities
    assert rows[0]["usage"]["memory_free_bytes"] == 20 * GIB
    assert info_json.json()["usage"]["processes"] == rows[0]["usage"]["processes"]

    samples = {
        (family.name, sample.labels.get("id")): sample.value
        for family in text_string_to_metric_families(metrics.out)
        for sample in family.samples
    }
    assert samples["syncd_accelerator_busy_percent", busy.id] == 95
    assert [samples["syncd_accelerator_in_use", each.id] for each in (busy, held)] == [1, 0]
    assert samples["syncd_handheld_battery_percent", rows[2]["id"]] == 80
    assert ("syncd_handheld_battery_percent", busy.id) not in samples


async def test_list_shows_and_filters_by_type(syncd_demo):
    syncd_demo.add_accelerator("H100", memory="80G")
    syncd_demo.add_accelerator("EPYC", type="cpu")
    syncd_demo.add_handheld()
    _header, row = (await syncctl("list", "--type", "GPU")).out.splitlines()
    assert row.endswith("H100  gpu, 80 GiB")
    (listed,) = (await syncctl("list", "--type", "cpu", "--json")).json()
    assert listed["name"].endswith("EPYC")


async def test_status_with_no_handheld_fails_and_prints_no_accelerators(start_daemon, bus):
    daemon = await start_daemon(link=False, accelerators=True)
    shown = await syncctl("--bus", bus.address, "status", check=False)
    assert (shown.out, "top --once" in shown.err) == ("", True)
    assert shown.code == 4, "`if syncctl status` must not take an accelerator for a handheld"
    assert (await syncctl("--bus", bus.address, "status", "--json", check=False)).code == 4
    await daemon.stop()
    await start_daemon(accelerators=True)
    expected = await syncctl("--bus", bus.address, "status", check=False)
    assert (expected.code, expected.out) == (4, "")


async def test_json_lines_go_on_after_a_restart(start_daemon, bus, dial):
    command = [PROGRAMS / "syncctl", "--bus", bus.address, "top", "--json", "--interval", "0.1"]
    daemon = await start_daemon()
    async with child_process(command, stdout=-1, stderr=-1) as top:
        for name in ("Before", "After"):
            await dial(daemon.link.modern_port, modern_info(name))
            while [row["name"] for row in json.loads(await top.stdout.readline())] != [name]:
                pass
            await daemon.stop(signal.SIGKILL)
            assert b"waiting for it" in await top.stderr.readline()
            daemon = await start_daemon()


async def test_on_a_terminal_it_updates_scrolls_and_restores_the_terminal(syncd_demo):
    cards = [syncd_demo.add_accelerator(f"Card{number}") for number in range(8)]
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 6, 80, 0, 0))
    before = termios.tcgetattr(terminal)

    async def until(wanted):
        seen = b""
        while wanted not in seen:
            seen += await asyncio.to_thread(os.read, screen, 65536)
        return seen

    variables = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    command = [PROGRAMS / "syncctl", "top", "--interval", "0.1"]
    async with child_process(command, env=variables | {"TERM": "xterm"}, **streams) as top:
        assert b"Card7" not in await until(b"lines 1-5 of 9")
        syncd_demo.change(cards[0], busy_percent=93)
        await until(b"93%")
        os.write(screen, b"\x1b[6~\x1b[6~")
        await until(b"Card7")
        os.write(screen, b"q")
        await until(b"\x1b[?1049l")
        assert await top.wait() == 0
    assert termios.tcgetattr(terminal) == before
    os.close(screen), os.close(terminal)
