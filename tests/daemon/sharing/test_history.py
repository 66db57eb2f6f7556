"""The history: its rows, its sums, and what happens to it in a crash or on a bad disk."""

import asyncio
import csv
import itertools
import logging
import os
import signal
import socket
import sqlite3
import time
from contextlib import closing

import pytest

from syncd.daemon import states, systemd
from syncd.daemon.sharing import history, store
from syncd.daemon.sharing.store import HistoryStore, Period, Use, release_of
from syncd.errors import Reserved, SyncdError
from syncd.models import HistoryEntry
from tests.daemon.sharing.machine import Clock, card, running, settle
from tests.support.accelerators import until
from tests.support.wire import modern_info

HOUR, DAY = 3600, 86400


def hold(user, device, start, end):
    grant = HistoryEntry(time=start, event="grant", device=device, name="GPU", user=user, uid=1)
    return [grant, release_of(grant, end, "released")]


def store_rows(path, rows):
    with closing(HistoryStore(path)) as opened:
        opened.write(rows, [], time.time(), time.time())


async def use_once(machine, uid=1):
    (await machine.reserve(uid, "a")).descriptor.close()
    await settle()


async def holds_of(machine):
    return {each.key: each.holds for each in await machine.history.totals("user", Period())}


def problems(machine):
    return " ".join(each.message for each in machine.status.info.problems)


async def test_rows_and_sums_in_each_form(open_folder, start_daemon, client, dial, syncctl):
    now = time.time()
    rows = hold("old", "x", now - 402 * DAY, now - 401 * DAY)
    rows += hold("ann", "x", now - 30 * HOUR, now - 20 * HOUR)
    rows += [row for n in range(1100) for row in hold("=bob", "y", now - 2000 + n, now - 1999 + n)]
    store_rows(open_folder / "state/history.sqlite", rows)
    daemon = await start_daemon()
    line = await dial(daemon.link.modern_port, modern_info("Scanner"))
    scanner = await client.wait_for("Scanner")
    line.close()
    await client.wait_gone("Scanner")

    listed = (await syncctl("history", "--json")).json()
    assert listed[:-2] == [each.model_dump() | {"pid": 0} for each in rows[2:]]
    assert [each.event for each in await client.history(device=scanner.id)] == ["dock", "undock"]
    assert f"event=dock label=dev0 device={scanner.id} name=Scanner" in daemon.log()
    table = await syncctl("history")
    assert (len(table.out.splitlines()), "last 100 rows" in table.err) == (101, True)

    sums = await syncctl("history", "--since", "1d", "--by", "user", "--csv")
    hours = {row["user"]: float(row["hours"]) for row in csv.DictReader(sums.out.splitlines())}
    assert hours == pytest.approx({"ann": 4, "'=bob": 1100 / HOUR}, abs=0.02)
    (total,) = await client.history_totals("device", until=now - 29 * HOUR)
    assert (total.key, total.seconds) == ("x", pytest.approx(HOUR))


async def test_rows_that_share_a_time_are_listed_once_across_pages(
    open_folder, start_daemon, syncctl
):
    now = time.time()
    rows = [row for n in range(1300) for row in hold(f"u{n}", "x", now - 9, now - 9 + n % 2)]
    store_rows(open_folder / "state/history.sqlite", rows)
    await start_daemon()
    listed = csv.DictReader((await syncctl("history", "--csv")).out.splitlines())
    rows.sort(key=lambda row: row.time)
    assert [(row["user"], row["event"]) for row in listed] == [(r.user, r.event) for r in rows]
    assert (await syncctl("history", "--json", "--user", "nobody")).json() == []


async def test_use_is_summed_beside_holds_as_far_as_it_was_sampled(tmp_path, monkeypatch):
    clock, cpu = Clock(monkeypatch), card("c").model_copy(update={"type": "cpu"})
    monkeypatch.setattr(history, "recent_user_name", "user{}".format)
    start = clock.now = clock.now - 10

    async def read_for(seconds, load, uids):
        for _ in range(seconds):
            machine.read("a", load, uids)
            clock.now += 1
        machine.states.record_failure("a", "unread")

    async def sums(by, **period):
        return {
            each.key: (each.seconds, each.busy_seconds, each.unreserved_seconds)
            for each in await machine.history.totals(by, Period(**period))
        }

    async with running(tmp_path, [card("a"), cpu]) as machine:
        await machine.reserve(1, "ac", count=2, timed=True, seconds=20)
        await read_for(8, 90, [1])
        await read_for(6, 0, [1])
        await read_for(6, 90, [2])
        await settle()
        await read_for(8, 90, [1, 2])
        await read_for(2, 90, None)
        clock.now += 10
    async with running(tmp_path, []) as machine:
        by_user = {"user1": (20, 8, 4), "user2": (0, 0, 10), "(unknown)": (0, 0, 2)}
        assert await sums("user", type="gpu") == by_user
        own = await machine.history.totals("user", Period(user="user1"))
        assert [(each.type, each.seconds) for each in own] == [("cpu", 20), ("gpu", 20)]
        assert await sums("type") == {"gpu": (20, 8, 16), "cpu": (20, None, None)}
        assert await sums("device", user="user2") == {"a": (0, 0, 10)}
        assert await sums("device", device="a", until=start + 4) == {"a": (4, 4, 0)}
        shares = await machine.history.totals("device", Period())
        assert [each.sampled_percent for each in shares] == [75, 0]


async def test_roots_process_on_a_held_card_may_be_the_holders(tmp_path, monkeypatch):
    clock = Clock(monkeypatch)
    async with running(tmp_path, [card("a")]) as machine:

        def state_with(*uids):
            clock.now += 1
            machine.read("a", 90, uids)
            return machine.states.of(machine.registry.with_id("a"))

        await machine.reserve(1, "a", timed=True, seconds=20)
        state = state_with(0)
        assert state.activity == "reserved"
        assert state.reason == "held by user1; root computes on it, perhaps for user1"
        with pytest.raises(Reserved, match="is in use for root by process 7"):
            await machine.reserve(1, "a", idle=True, timeout=0)
        assert state_with(0, 2).activity == "reserved-but-used-by-another"
        (total,) = await machine.history.totals("user", Period())
        assert (total.key, total.busy_seconds, total.unreserved_seconds) == ("user1", 1, 0)


async def test_a_name_is_not_looked_up_at_every_reading(tmp_path, monkeypatch):
    clock, asked = Clock(monkeypatch), []
    monkeypatch.setattr(states, "user_name", lambda uid: asked.append(uid) or f"name{len(asked)}")
    async with running(tmp_path, [card("a")]) as machine:
        for _ in range(20):
            machine.read("a", 90, [54321, 54321])
            clock.now += 1
        # The 20 s may span the end of a name's lifetime.
        assert len(asked) in (1, 2)
        earlier = len(asked)
        clock.now += HOUR
        machine.read("a", 90, [54321])
        assert machine.states.of(card("a")).reason.endswith(f"by name{earlier + 1}")


async def test_a_command_that_outlasts_its_hold_is_still_counted(start_server, client, syncctl):
    server = await start_server("W", '[sharing]\nmax_hold = "1.5s"\n')
    with await client.reserve("W"):
        work = {"busy_percent": 90, "processes": [{"pid": os.getpid(), "memory": "1G"}]}
        server.simulator.change(server.ids["W"], work)

        async def counted():
            totals = await client.history_totals("user")
            # A single reading counts for less than 3 s.
            return totals and (totals[0].unreserved_seconds or 0) > 3

        await until(counted)
    (total,) = (await syncctl("history", "--by", "type", "--type", "gpu", "--json")).json()
    assert (total["type"], total["seconds"]) == ("gpu", pytest.approx(1.5))
    assert 0 < total["busy_seconds"] < total["unreserved_seconds"]
    header, row = map(str.split, (await syncctl("history", "--by", "user")).out.splitlines())
    assert (header[1], row[1], "UNRESERVED" in header) == ("TYPE", "gpu", True)
    assert (await syncctl("history", "--by", "user", "--json")).json()[0]["type"] == "gpu"


async def test_a_wrong_clock_deletes_nothing_and_bills_nothing(tmp_path, monkeypatch):
    clock = Clock(monkeypatch)
    async with running(tmp_path, [card("a")]) as machine:
        await use_once(machine)
    for clock.step in (500 * DAY, 900 * DAY, -9000 * DAY):
        async with running(tmp_path, [card("a")]) as machine:
            await holds_of(machine)
    clock.step, clock.now = 0, clock.now + 1
    async with running(tmp_path, [card("a")]) as machine:
        with (await machine.reserve(2, "a")).descriptor:
            clock.step, clock.now = HOUR, clock.now + 5
        await settle()
        totals = await machine.history.totals("user", Period())
        assert {each.key: each.seconds for each in totals} == {"user1": 0, "user2": 5}
        # This also waits for a write in the background, which would straddle the jump.
        assert await holds_of(machine) == {"user1": 1, "user2": 1}
        clock.now += 401 * DAY
        assert await holds_of(machine) == {}


def test_a_year_of_eight_busy_cards_stays_under_50_mb(tmp_path):
    """A tenth of it: on each card, a job every hour, and two users who did not reserve it."""
    cards = [card(f"gpu-{n}-3be57b02-f381-5d1d-8ed2-4df301a7d5b3") for n in range(8)]
    rows, uses, first = [], [], int(time.time() // HOUR) - 876
    for hour, each in itertools.product(range(first, first + 876), cards):
        times = hour * HOUR + 0.1, hour * HOUR + 3599.1
        rows += hold("annabel", each.id, *times)
        for user in ("", "annabel", "benedict", "cleopatra"):
            uses.append(Use(hour, each.id, user, *times, 0.1, 0.1, 0.1))
    with closing(HistoryStore(tmp_path / "h")) as opened:
        opened.write(rows, [], time.time(), 400 * DAY, cards, uses)
        assert len(opened.totals("user", Period(), [], time.time())) == 3
    print((tmp_path / "h").stat().st_size)
    assert 10 * (tmp_path / "h").stat().st_size < 50e6


async def test_a_crash_leaves_no_hold_open(start_server, client):
    server = await start_server("WX")
    with await client.reserve("W") as kept:
        with await client.reserve("X"):
            await client.history()
            await server.stop(signal.SIGKILL)
            crashed = time.time()
        await start_server("WX")
        *grants, lost = await client.history()
        assert [each.device for each in grants] == [server.ids["W"], server.ids["X"]]
        assert (lost.device, lost.reason, lost.time < crashed) == (server.ids["X"], "lost", True)
        first, second = [await client.history_totals("device") for _ in range(2)]
        assert first[0].key == kept.devices[0].id and second[0].seconds > first[0].seconds
        assert second[1].seconds == first[1].seconds


async def test_an_open_hold_is_confirmed_while_it_lasts(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "HEARTBEAT_SECONDS", 0.01)
    async with running(tmp_path, [card("a")]) as machine:
        with (await machine.reserve(1, "a")).descriptor:
            await holds_of(machine)
            with closing(sqlite3.connect(tmp_path / "state/history.sqlite")) as database:
                while database.execute("SELECT seen - time FROM open_holds").fetchone()[0] < 0.2:
                    await asyncio.sleep(0.02)


@pytest.mark.parametrize("offset", [0, 4096])
async def test_a_damaged_store_is_kept_reported_and_replaced(tmp_path, offset):
    path = tmp_path / "state/history.sqlite"
    store_rows(path, hold("ann", "a", time.time() - 9, time.time()))
    damaged = path.read_bytes()[:offset].ljust(path.stat().st_size, b"x")
    path.write_bytes(damaged)
    async with running(tmp_path, [card("a")]) as machine:
        await use_once(machine)
        assert await holds_of(machine) == {"user1": 1}
        (kept,) = path.parent.glob("*.damaged-*[0-9]")
        assert kept.read_bytes() == damaged and kept.name in problems(machine)
        kept.unlink()
        await holds_of(machine)
        assert not problems(machine)


async def test_a_full_store_is_reported_and_catches_up(tmp_path, monkeypatch):
    pages, connect = [10], sqlite3.connect

    def connect_to_small_disk(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute(f"PRAGMA max_page_count = {pages[0]}")
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_to_small_disk)
    async with running(tmp_path, [card("a")]) as machine:
        for _ in range(150):
            await use_once(machine)
        assert (await holds_of(machine)).get("user1", 0) < 150
        assert "database or disk is full" in problems(machine)
        pages[0] = 1000
        assert await holds_of(machine) == {"user1": 150}
        assert not problems(machine)


async def test_a_newer_store_is_left_alone(tmp_path):
    path = tmp_path / "state/history.sqlite"
    store_rows(path, [])
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    before = path.read_bytes()
    async with running(tmp_path, [card("a")]) as machine:
        await use_once(machine)
        with pytest.raises(SyncdError, match="format version 3"):
            await holds_of(machine)
        assert "format version 3" in problems(machine)
    assert path.read_bytes() == before


def test_the_oldest_rows_go_when_there_are_too_many(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_ROWS", 2)
    store_rows(tmp_path / "h", hold("ann", "a", 1, 2) + hold("bob", "a", 3, 4))
    assert [row[1] for row in HistoryStore(tmp_path / "h").page(Period())] == [4, 3]


async def test_the_journal_gets_fields_that_text_cannot_forge(open_folder, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "syncd")
    monkeypatch.setattr(systemd, "JOURNAL_SOCKET", str(open_folder / "journal"))
    monkeypatch.setenv("JOURNAL_STREAM", f"{os.fstat(2).st_dev}:{os.fstat(2).st_ino}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as journal:
        journal.bind(systemd.JOURNAL_SOCKET)
        async with running(open_folder, [card("a")]) as machine:
            grant = hold("ann", "a", 1, 2)[0].model_copy(update={"why": "x\nSYNCD_USER=root"})
            machine.history.record(grant)
        fields = dict(line.split("=", 1) for line in journal.recv(4096).decode().splitlines())
    assert (fields["SYNCD_EVENT"], fields["SYNCD_USER"]) == ("grant", "ann")
    assert fields["MESSAGE"].endswith(r'user=ann uid=1 why="x\nSYNCD_USER=root"')
