"""The one state of each device, as Usage1, `watch_usage` and the example applets show it."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import pytest

from syncd import Client, errors
from syncd.bus import names
from syncd.bus.connection import open_bus
from syncd.config import Config, SharingConfig
from syncd.daemon import states
from syncd.daemon.accelerators import sampling
from syncd.daemon.main import serving_devices
from syncd.daemon.runtime import runtime_folder
from syncd.models import AWAITING_READING, Activity
from syncd.util.processes import child_process
from tests.support.accelerators import start_with_accelerators, until
from tests.support.daemons import PATIENCE, run
from tests.support.nvml import COMPUTE
from tests.support.programs import needs

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
CARD = "/org/synce/dev0"
MANAGER = (names.SERVICE, names.MANAGER_PATH, names.MANAGER)
STRANGER = 54321


@pytest.fixture
def serving(nvml, bus, client, monkeypatch):
    """One card, in a daemon in this process that reads it often."""
    nvml.add_driver(cards=1)
    for name, value in nvml.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sampling, "READING_INTERVAL_SECONDS", 0.02)
    monkeypatch.setattr("syncd.daemon.source.WAIT_SECONDS", PATIENCE)

    @asynccontextmanager
    async def serve(**sharing):
        config = Config(sharing=SharingConfig(**sharing))
        with runtime_folder(temporary=True) as runtime:
            async with (
                open_bus(bus.address, PATIENCE, serving=True) as connection,
                serving_devices(config, connection, runtime),
            ):
                await client.wait_for(CARD)
                yield connection

    return serve


async def properties(connection):
    call = (names.SERVICE, CARD, names.PROPERTIES)
    (found,) = await connection.call(*call, "GetAll", "s", names.USAGE)
    return found


async def until_activity(connection, wanted):
    async def reached():
        return (await properties(connection))["Activity"] == wanted

    await until(reached)


async def next_with(changes, activity, path=CARD):
    while (usage := (await anext(changes))[path]).activity != activity:
        pass
    return usage


async def test_properties_read_nothing_and_are_unknown_until_someone_subscribes(serving, nvml):
    async with serving() as connection:
        found = await properties(connection)
        assert (found["Activity"], found["Figures"], found["IdleSince"]) == ("unknown", {}, 0)
        assert "subscribed" in found["Reason"] and nvml.readings() == 0
        await connection.call(*MANAGER, "Subscribe")
        found = await properties(connection)
        assert (found["Activity"], found["Figures"]["PowerWatts"]) == ("free", 70)
        with pytest.raises(errors.InvalidInput, match="handheld or accelerator"):
            await connection.call(*MANAGER, "SubscribeTo", "s", "toaster")


@pytest.mark.parametrize("need", ["subscriber", "departed subscriber", "holder"])
async def test_sampling_ends_with_the_need_and_leaves_nothing_stale(
    serving, nvml, bus, client, monkeypatch, need
):
    monkeypatch.setattr(states, "READING_LIFETIME_SECONDS", 0.1)
    async with serving() as daemon, open_bus(bus.address, PATIENCE) as applet:
        if need == "holder":
            held = await client.reserve([CARD])
        else:
            await applet.call(*MANAGER, "Subscribe")
        nvml.set(1, busy=90)
        await until_activity(
            daemon, "reserved" if need == "holder" else "in-use-without-reservation"
        )
        if need == "holder":
            held.close()
        else:
            await (applet.call(*MANAGER, "Unsubscribe") if need == "subscriber" else applet.close())

        async def expired():
            call = (names.SERVICE, names.MANAGER_PATH, names.OBJECT_MANAGER, "GetManagedObjects")
            found = (await daemon.call(*call))[0][CARD][names.USAGE]
            return "subscribed" in found["Reason"] and found["Figures"] == {}

        await until(expired)
        await until_activity(daemon, "unknown")


async def test_always_sample_needs_no_subscriber(serving):
    async with serving(always_sample=True) as connection:
        await until_activity(connection, "free")


async def test_only_changes_are_signalled_and_device_events_have_none(serving, nvml, client):
    async with serving() as connection, aclosing(client.events()) as events:
        assert [(await anext(events)).event for _ in range(2)] == ["present", "synced"]
        async with aclosing(client.watch_usage()) as changes:
            first = await next_with(changes, "free")

            async def read_again():
                return (await properties(connection))["Figures"]["Time"] > first.time + 0.1

            await until(read_again)
            nvml.set(1, busy=30)
            assert (await anext(changes))[CARD].busy_percent == 30
            with await client.reserve([CARD]):
                assert (await anext(events)).device.holder


async def test_a_late_reading_is_unknown_until_it_comes(serving, nvml, client, monkeypatch):
    async with serving(), aclosing(client.watch_usage()) as changes:
        await next_with(changes, "free")
        monkeypatch.setattr("syncd.daemon.source.WAIT_SECONDS", 0.1)
        (nvml.folder / "hang").touch()
        late = await next_with(changes, "unknown")
        assert (late.reason, late.memory_free_bytes) == ("its reading is late", None)
        (nvml.folder / "hang").unlink()
        await next_with(changes, "free")


async def test_a_steadily_slow_card_stays_known_until_it_hangs(serving, client, monkeypatch):
    for module in ("source", "accelerators.sampling"):
        monkeypatch.setattr(f"syncd.daemon.{module}.WAIT_SECONDS", 0.1)
    monkeypatch.setattr(states, "READING_LIFETIME_SECONDS", 0.2)
    monkeypatch.setattr(states, "_TICK_SECONDS", 0.02)
    loads = iter(range(1, 6))

    async def ask(_sampler, cards):
        load = next(loads, None)
        await asyncio.sleep(0.5 if load else PATIENCE)
        return {cards[0].id: {"busy_percent": load}}

    monkeypatch.setattr(sampling.VendorSampler, "ask", ask)
    async with serving(), aclosing(client.watch_usage()) as changes:
        while (await anext(changes))[CARD].busy_percent != 2:
            pass
        seen = [(await anext(changes))[CARD].busy_percent for _ in range(4)]
        assert seen == [3, 4, 5, None]


async def test_a_card_with_a_process_is_idle_only_after_a_quiet_while(
    serving, nvml, client, monkeypatch
):
    nvml.set(1, processes=[(COMPUTE, os.getpid(), 2**20)])
    async with serving(), aclosing(client.watch_usage()) as changes:
        await next_with(changes, "in-use-without-reservation")
        before = time.time()
        with await client.reserve([CARD]):
            assert (await next_with(changes, "reserved")).idle_since is None
            granted = time.time()
            monkeypatch.setattr(states, "QUIET_SECONDS", 0)
            assert before <= (await next_with(changes, "reserved-but-idle")).idle_since <= granted
            nvml.set(1, busy=50)
            assert (await next_with(changes, "reserved")).idle_since is None


async def test_a_subscriber_sees_intruders_faults_and_losses(syncd_demo):
    card = syncd_demo.add_accelerator("H100", memory="80G")
    slow = syncd_demo.add_accelerator("Slow", reading_seconds=600)
    scanner = syncd_demo.add_handheld()
    async with Client() as client, aclosing(client.watch_usage()) as changes:
        usage = await anext(changes)
        assert (usage[slow.path].activity, usage[slow.path].reason) == ("unknown", AWAITING_READING)
        assert usage[card.path].activity is usage[scanner.path].activity is Activity.FREE
        assert usage[scanner.path].battery_percent == 80
        with await client.reserve(card):
            syncd_demo.change(card, processes=[{"pid": 1, "memory": "73G", "uid": STRANGER}])
            used = await next_with(changes, "reserved-but-used-by-another")
            assert used.reason.startswith(f"used by uid {STRANGER}, but held by ")
            assert used.processes[0].user == f"uid {STRANGER}"
        syncd_demo.change(card, fault="unreadable")
        assert "unreadable" in (await client.usage(card)).reason
        syncd_demo.change(card, fault="lost")
        while card.path in await anext(changes):
            pass


@pytest.mark.parametrize("stream", ["watch_usage", "events"])
async def test_a_program_that_breaks_out_of_a_stream_ends_quietly(syncd_demo, stream):
    program = f"""if True:
        import asyncio, syncd
        async def main():
            async with syncd.Client() as client:
                async for _ in client.{stream}():
                    break
        asyncio.run(main())
    """
    assert (await run(sys.executable, "-c", program)).err == ""


async def test_an_error_that_the_driver_reports_is_a_problem_until_a_refresh(
    serving, client, monkeypatch
):
    answers = [{"busy_percent": 1, "error": "XID 79"}]

    async def ask(_sampler, cards):
        return {cards[0].id: answers.pop() if answers else {"busy_percent": 2}}

    monkeypatch.setattr(sampling.VendorSampler, "ask", ask)
    async with serving(), aclosing(client.watch_usage()) as changes:
        while (await anext(changes))[CARD].busy_percent != 2:
            pass
        (problem,) = (await client.daemon()).problems
        assert problem.message.startswith("dev0 (Card 1) reported XID 79 at ")
        await client.refresh()
        assert (await client.daemon()).problems == []


@pytest.mark.parametrize("language", ["py", pytest.param("c", marks=needs("cc", "pkg-config"))])
async def test_the_applets_follow_the_state_across_a_restart(
    language, nvml, start_daemon, client, bus, tmp_path
):
    if language == "c":
        flags = (await run("pkg-config", "--cflags", "--libs", "gio-2.0")).out.split()
        await run("cc", "-Wall", "-Werror", EXAMPLES / "applet.c", *flags, cwd=tmp_path)
        command = [tmp_path / "a.out"]
    elif (await run("/usr/bin/python3", "-c", "import gi", check=False)).code:
        pytest.skip("needs python3-gi")
    else:
        command = ["/usr/bin/python3", EXAMPLES / "applet.py"]
    nvml.add_driver(cards=1)
    daemon = await start_with_accelerators(start_daemon, client, nvml.env)
    variables = os.environ | {"DBUS_SYSTEM_BUS_ADDRESS": bus.address}
    async with child_process(command, env=variables, stdout=subprocess.PIPE) as applet:
        await applet.stdout.readuntil(f"{CARD} free 0%\n".encode())
        await daemon.stop()
        await applet.stdout.readuntil(f"{CARD} gone\n".encode())
        nvml.set(1, busy=95)
        await start_with_accelerators(start_daemon, client, nvml.env)
        await applet.stdout.readuntil(f"{CARD} in-use-without-reservation 95%\n".encode())
