"""Timed reservations, forced releases, drains and the config's limits."""

import asyncio
import os
import shutil
import time
from pathlib import Path

import pytest

from syncd import errors
from syncd.bus.connection import open_bus
from syncd.bus.interfaces import Interface
from tests.daemon.sharing.machine import card, running, settle
from tests.daemon.test_access import AUTHORITY_PATH, CHECK, POLKIT, bus_includes  # noqa: F401
from tests.support.accelerators import until, until_holders
from tests.support.bus_services import serve_anyone
from tests.support.daemons import CALLER_UID, SERVICE_UID, needs_root

HOG = {"processes": [{"pid": os.getppid(), "memory": "1G"}]}


async def test_reserve_run_and_release(start_server, client, syncctl):
    server = await start_server("WX")
    (held,) = (await syncctl("reserve", "-d", "X", "--for", "4h", "--json")).json()
    assert held["holder"]["until"] - held["holder"]["since"] == pytest.approx(4 * 3600)
    # The user's own work on the card is no obstacle, and the card comes before a free one.
    server.simulator.change(server.ids["X"], HOG)
    ran = await syncctl("run", "--no-wait", "--", "sh", "-c", "echo $SYNCCTL_DEVICE")
    assert ran.out.strip() == held["id"]
    assert (await client.device("X")).holder.until == held["holder"]["until"]
    assert (await syncctl("release")).out == "released dev1\n"
    with pytest.raises(errors.Reserved, match="dev1 is in use without a reservation"):
        await client.reserve(["X"], idle=True, wait=False)
    await client.reserve_for(0.1, "W")
    await until_holders(client, [])
    assert [each.reason for each in await client.history()] == ["", "released", "", "expired"]


@needs_root
async def test_undrain_and_release_name_the_device_that_was_meant(start_server, client, syncctl):
    await start_server("W")
    await client.drain(0, "fan")
    assert (await syncctl("undrain", "0")).out == "dev0 (Simulated W) is back in service\n"
    assert "there is no reservation of dev0" in (await syncctl("release", "-d", "0")).err


async def test_timed_holds_and_drains_outlast_a_reboot(tmp_path):
    async with running(tmp_path, [card("a"), card("b")]) as machine:
        await machine.reserve(1, "a", timed=True, seconds=3600)
        machine.reservations.drains.add(machine.registry.with_id("b"), "fan", "root")
        before = machine.registry.in_order()
    shutil.rmtree(tmp_path / "run")
    async with running(tmp_path, [card("a"), card("b")]) as machine:
        assert machine.registry.in_order() == before
        with pytest.raises(errors.Reserved, match=r"by user1 .*until .*out of service: fan"):
            await machine.reserve(2, "ab", timeout=0)


async def test_a_timed_hold_is_renewed_only_while_nobody_else_waits(tmp_path):
    async with running(tmp_path, [card("a")]) as machine:
        for seconds in (100, 200):
            await machine.reserve(1, "a", timed=True, seconds=seconds)
            assert machine.holder("a").until == pytest.approx(time.time() + seconds, abs=50)
        waiter = machine.reserve(2, "a")
        await settle()
        with pytest.raises(errors.Reserved, match="user2 is waiting for it"):
            await machine.reserve(1, "a", timed=True, seconds=300)
        await machine.reserve(1, "a", timed=True, seconds=0.01)
        (await waiter).descriptor.close()


async def test_a_hold_is_shortened_only_if_its_device_is_named(start_server, syncctl):
    await start_server("W")

    async def hours_left(*options):
        (held,) = (await syncctl("reserve", "--json", *options)).json()
        return round((held["holder"]["until"] - time.time()) / 3600)

    assert await hours_left("--for", "4h") == 4
    assert await hours_left("--for", "8h") == await hours_left("--for", "5m") == 8
    assert await hours_left("--for", "1h", "-d", "0") == 1


async def test_renewing_gets_round_neither_the_longest_hold_nor_a_drain(tmp_path):
    async with running(tmp_path, [card("a")], max_hold=100) as machine:
        await machine.reserve(1, "a", timed=True, seconds=50)
        with pytest.raises(errors.LimitExceeded, match="in all"):
            await machine.reserve(1, "a", timed=True, seconds=100)
        machine.reservations.drains.add(machine.registry.with_id("a"), "fan", "root")
        with pytest.raises(errors.Reserved, match="out of service"):
            await machine.reserve(1, "a", timed=True, seconds=60)


@needs_root
async def test_only_an_administrator_forces_or_drains(start_server, client, bus, syncctl):
    await start_server("W", '[access]\ngroup = "nogroup"\n')
    asked = []

    class Authority:
        def check_authorization(self, _call, _subject, action, *_):
            asked.append(action)
            return [True, False, {}]

    commands = [("release", "-d", "0", "--force"), ("drain", "0", "--why", "fan"), ("undrain", "0")]
    with await client.reserve("W") as held:
        for command in [("release", "-d", "0"), *commands]:
            assert (await syncctl(*command, user=CALLER_UID, check=False)).code == 5
        assert not held.ended
        async with (
            open_bus(bus.address, 60) as connection,
            serve_anyone(connection, Authority()) as tree,
        ):
            interface = Interface(f"{POLKIT}.Authority", {"CheckAuthorization": CHECK})
            tree.publish(AUTHORITY_PATH, [interface])
            await connection.own_name(POLKIT)
            for command in commands:
                await syncctl(*command, user=CALLER_UID)
        assert held.ended
    assert asked == ["org.synce.Syncd1.administer"] * 3
    _, release, *others = await client.history()
    assert release.reason == "forced by nobody"
    assert [(each.event, each.uid) for each in others] == [("drain", 65534), ("undrain", 65534)]


@needs_root
async def test_a_state_folder_that_cannot_be_written_stops_no_reservation(
    start_daemon, dock_at, client, open_folder
):
    (open_folder / "closed").mkdir(mode=0o555)
    env = {"STATE_DIRECTORY": str(open_folder / "closed")}
    await dock_at(daemon=await start_daemon(env=env, user=SERVICE_UID))
    assert (await client.reserve_for("1h", "0"))[0].holder.pid == 0
    with pytest.raises(errors.SyncdError, match="cannot write"):
        await client.drain("0", "cracked")
    assert not (await client.device("0")).out_of_service
    assert "history" in [each.kind for each in (await client.daemon()).problems]


async def test_the_longest_hold_ends_the_reservation_and_not_the_command(
    start_server, client, start_run
):
    await start_server("W", '[sharing]\nmax_hold = "1s"\n')
    with pytest.raises(errors.LimitExceeded, match="at most 1 s"):
        await client.reserve_for("2s")
    process = await start_run("--", "cat")
    async for line in process.stderr:
        if b"the reservation of dev0 has been ended" in line:
            break
    assert (await client.device("W")).holder is None
    assert await process.communicate(b"alive") == (b"alive", b"")


async def test_a_time_limit_warns_and_ends_all_that_the_command_started(
    start_server, client, start_run, syncctl
):
    await start_server("W")
    process = await start_run(
        "--time-limit", "2s", "--", "sh", "-c", "(setsid sleep 600 & echo $!); sleep 600; true"
    )
    orphan = int(await process.stdout.readline())
    holder = (await client.device("W")).holder
    assert holder.until - holder.since == pytest.approx(2)
    _, said = await process.communicate()
    assert process.returncode == 124
    assert said.index(b"reaches its time limit in") < said.index(b"was ended at its time limit")
    status = Path(f"/proc/{orphan}/status")
    assert not status.exists() or "zombie" in status.read_text()
    with await client.reserve("W"):
        refused = await syncctl("run", "--timeout", "0.2s", "--", "true", check=False)
    assert (refused.code, "gave up after 0.2 s" in refused.err) == (6, True)


async def test_a_sweep_gives_way_between_lines(start_server, client, start_run, syncctl, tmp_path):
    await start_server("WX")
    jobs = tmp_path / "jobs"
    line = "touch started; while [ ! -e go ]; do sleep 0.02; done; echo {} >> done\n"
    jobs.write_text("".join(map(line.format, range(8))) + "sleep 600\n")
    sweep = await start_run("--each", "jobs", "--time-limit", "3", "--json")
    await until_holders(client, ["dev0", "dev1"])
    # The third line asks before the other user does, and the fourth after.
    await until(client.queue)
    places = asyncio.Queue()
    turn = asyncio.create_task(client.reserve(["W", "X"], count=2, on_wait=places.put_nowait))
    await places.get()
    (tmp_path / "go").touch()
    with await turn:
        assert len((tmp_path / "done").read_text().split()) == 3
        (tmp_path / "other").write_text("true\n")
        late = await syncctl("run", "--each", tmp_path / "other", "--timeout", "0.3", check=False)
        assert (late.code, "at place 2 in the queue" in late.err) == (6, True)
    said = (await sweep.communicate())[1].decode()
    assert sorted((tmp_path / "done").read_text().split()) == list("01234567")
    assert (sweep.returncode, "line 9 was ended at its time limit" in said) == (1, True)
