"""`syncctl report` against simulated handhelds."""

import asyncio

import pytest

from syncd.handheld import self_test
from syncd.handheld.self_test import SelfTest
from syncd.simulator.options import Quirk
from syncd.simulator.reports import read_report
from syncd.wince.handshake import words
from syncd.wince.win32 import Error

VISIBLE = {
    *(Quirk.REFUSES_FILE_TIMES, Quirk.IGNORES_FILE_TIMES, Quirk.CLOSE_SETS_FILE_TIME),
    *(Quirk.FIND_GIVES_NO_ERROR, Quirk.REFUSES_POWER_REFRESH, Quirk.REFUSES_CLOSE_KEY),
    Quirk.NAMED_DEFAULT_VALUE,
}


def contents(unit):
    files = [
        path for path in unit.folder.rglob("*") if unit.store.private not in (path, *path.parents)
    ]
    return sorted(files), unit.registry.dump("HKCU"), unit.registry.dump("HKLM")


async def run_on(unit, handheld):
    opened = []

    async def reopen():
        await unit.plug()
        opened.append(await unit.open().__aenter__())
        return opened[-1].session

    test = SelfTest(handheld.session, reopen)
    await test.run()
    for each in (handheld, *opened):
        await each.__aexit__()
    return test


def faults(test):
    good = ("works", "accepted", "not tried")
    return {call: said for call, said in test.checks.items() if said not in good}


@pytest.mark.parametrize("quirk", sorted(VISIBLE))
async def test_a_quirk_is_found_and_no_other(quirk, direct):
    test = await run_on(*await direct(quirks={quirk}))
    assert {name for name, present in test.quirks.items() if present} == {quirk}


async def test_a_call_works_only_if_its_effect_was_seen(direct):
    unit, handheld = await direct(quirks={Quirk.IGNORES_FILE_TIMES})
    unit.faults.reply(words(8, 0, 1), call="CopyFile")
    unit.faults.reply(words(1036, 0, 1, 1024) + bytes(1024), call="ReadFile")
    unit.faults.reply(
        words(20, 0, Error.FAILED, 8) + "<a/>".encode("utf-16-le"), call="ProcessConfig"
    )
    test = await run_on(unit, handheld)
    assert faults(test) == {
        "SetFileTime": "has no effect",
        "ReadFile": "gives a wrong result",
        "ProcessConfig": "refused: error 0x80004005",
    }
    verdicts = [test.checks[call] for call in ("CopyFile", "WriteFile", "MoveFile")]
    assert verdicts == ["accepted", "accepted", "works"]


async def test_ctrl_c_at_any_call_leaves_nothing(direct, generation):
    unit, handheld = await direct(generation)
    before, running = contents(unit), []
    await run_on(unit, handheld)
    for number in range(1, unit.calls.total() + 1):
        unit.faults.run(lambda: running.pop().cancel(), at=number)
        async with unit.open() as handheld:
            running.append(task := asyncio.create_task(run_on(unit, handheld)))
            await asyncio.wait([task])
        assert (task.cancelled(), contents(unit)) == (True, before), number


async def test_a_replayed_self_test_prints_the_same_tables(dock, syncctl, replayed, tmp_path):
    await dock(quirks={Quirk.CLOSE_SETS_FILE_TIME})
    real = await syncctl("report", tmp_path / "r.zip")
    again, lacked = await replayed(tmp_path / "r.zip", "report", tmp_path / "again.zip")
    assert (again.out.splitlines()[1:], lacked) == (real.out.splitlines()[1:], [])


async def test_a_drop_after_any_call_leaves_nothing(direct, generation):
    unit, handheld = await direct(generation)
    before = contents(unit)
    await run_on(unit, handheld)
    for number in range(1, unit.calls.total() + 1):
        unit.faults.drop(at=number, after=True)
        async with unit.open() as handheld:
            test = await run_on(unit, handheld)
        await unit.plug()
        assert (test.leftovers, contents(unit)) == ([], before), number
    assert not {"SyncTimeToPc", "CreateProcess", "WriteRecordProps"} & set(unit.calls)


@pytest.mark.parametrize(
    ("option", "verdict"),
    [
        ("fail_on", "refused: the handheld reported a failure"),
        ("hang_up_on", "ends the session"),
        ("short_reply_on", "gives a malformed reply"),
        ("stall_on", "no reply in 1 s"),
    ],
)
async def test_only_the_faulty_call_is_blamed(option, verdict, direct, monkeypatch):
    monkeypatch.setattr(self_test, "STALL_SECONDS", 1)
    test = await run_on(*await direct(**{option: {"GetFileSize"}}))
    assert faults(test) == {"GetFileSize": verdict}
    assert [call for call, said in test.checks.items() if said == "not tried"] == [
        "SyncTimeToPc",
        "CreateProcess",
    ]


@pytest.mark.parametrize("option", ["fail_on", "hang_up_on", "short_reply_on"])
async def test_no_call_is_blamed_for_data_that_was_never_written(option, direct):
    writes = {"WriteFile", "RegSetValueEx"}
    assert set(faults(await run_on(*await direct(**{option: writes})))) == writes


async def test_it_waits_for_a_handheld_to_dock_again(dock, syncctl, tmp_path):
    unit = await dock("legacy", quirks={Quirk.ZERO_TEXT_OFFSET})
    before, drop = contents(unit), unit.faults.drop(call="RegSetValueEx")
    reporting = asyncio.create_task(syncctl("report", "-d", unit.info.path, tmp_path / "r.zip"))
    await drop.reached.wait()
    await unit.plug()
    rows = [line.split(None, 1) for line in (await reporting).out.splitlines()]
    assert ["RegSetValueEx", "ends the session"] in rows and ["zero-text-offset", "yes"] in rows
    assert contents(unit) == before and len(read_report(tmp_path / "r.zip").handhelds) == 1


async def test_what_cannot_be_removed_fails_it_and_goes_next_time(dock, syncctl, tmp_path):
    unit = await dock(fail_on={"RemoveDirectory"})
    before = contents(unit)
    failed = await syncctl("report", tmp_path / "r.zip", check=False)
    assert failed.code == 1 and "could not remove \\.syncd-report" in failed.err
    unit.options.fail_on = set()
    await syncctl("report", tmp_path / "r.zip")
    assert contents(unit) == before


async def test_no_password_is_tried(dock, syncctl, tmp_path):
    unit = await dock(password="1234")
    untested = await syncctl("report", tmp_path / "r.zip", check=False)
    assert untested.code == 5 and "is locked" in untested.err
    (recorded,) = read_report(tmp_path / "r.zip").handhelds
    assert (recorded.state, recorded.handshake_is_rebuilt) == ("password-required", False)
    assert unit.password_attempts == 0


async def test_without_a_bus_it_has_the_doctors_findings(syncctl, tmp_path):
    bus = f"unix:path={tmp_path}/none"
    assert (await syncctl("--bus", bus, "report", tmp_path / "r.zip", check=False)).code == 3
    assert read_report(tmp_path / "r.zip").findings[0].code == "no-bus"
