"""Steps look at the handheld, put right what differs, and destroy nobody's work in doing so."""

import asyncio
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from syncd.handheld.listing import Entry
from syncd.tools.batch.history import read_status
from syncd.tools.batch.written import Written
from syncd.tools.job_record import record_path
from tests.handheld.test_programs import conditional, with_lzx
from tests.handheld.trees import write_tree
from tests.support.handhelds import make_cab
from tests.support.programs import needs
from tests.tools.batch.conftest import ran

EXE, STOCK, SITE = r"\App\app.exe", r"\App\stock.db", r"\App\site.ini"
INSTALL = 'action = "install", file = "app.cab"'
IMPORT = 'action = "import", file = "a.reg"'
PUSH = 'action = "push", local = "files/.", remote = "/App"'
LAUNCH = 'action = "launch", program = "/App/app.exe"'
KEY = r"HKLM\Comm\Radio"


@pytest.fixture(autouse=True)
def release(tmp_path):
    def write(version):
        files = {EXE: b"MZ %d" % version, STOCK: b"empty %d" % version, SITE: b"defaults"}
        (tmp_path / "app.cab").write_bytes(make_cab("App", files))

    write(1)
    write_tree(tmp_path, {"files/site.ini": b"ours", "files/maps/a.map": b"map"})
    (tmp_path / "a.reg").write_text(f'[{KEY}]\n"Address"="192.0.2.1"\n"Old"=-\n')
    return write


def text(unit, name, key=KEY):
    return (value := unit.registry.get(key, name)) and value[1].decode("utf-16le").rstrip("\0")


def forget_what_was_written(job):
    """Leave the record as the second release did."""
    shutil.rmtree(record_path(job).with_suffix(".written"))


async def test_what_a_reset_or_a_user_took_away_is_put_back(dock, write_job, run_job, generation):
    once = 'action = "registry", key = "HKLM/A", name = "Once", value = "1", repeat = false'
    removals = ('action = "delete", remote = "/Logs/*"', 'action = "uninstall", name = "Game"')
    job = write_job(INSTALL, IMPORT, PUSH, once, *removals, LAUNCH)
    unit = await dock(generation, quirks={"unflushed-registry"})
    await run_job(job)
    unit.write("/Logs/today", b"work")
    (visit,) = await run_job(job)
    assert ran(visit) == []
    assert [step.confirmed for step in visit.steps] == [True] * 3 + [False] * 4

    unit.boot()
    assert text(unit, "Address") is None
    assert ran(*await run_job(job)) == ["import"]
    unit.programs.remove("App"), shutil.rmtree(unit.path("/App/maps"))
    unit.registry.set(KEY, "Old", 4, bytes(4))
    assert ran(*await run_job(job)) == ["install", "import", "push", "launch"]
    assert [unit.read(path) for path in (EXE, SITE, "/App/maps/a.map")] == [
        b"MZ 1",
        b"ours",
        b"map",
    ]
    assert (text(unit, "Address"), text(unit, "Old")) == ("192.0.2.1", None)
    assert (unit.read("/Logs/today"), text(unit, "Once", r"HKLM\A")) == (b"work", None)


async def test_a_correction_that_fails_repeats_no_deletion(dock, write_job, run_job):
    unit, job = await dock(), write_job(INSTALL, 'action = "delete", remote = "/Logs/*"')
    await run_job(job)
    unit.write(EXE, b"MZ 0"), unit.write("/Logs/today", b"work")
    with unit.held_open(EXE):
        assert "is in use" in (await run_job(job))[0].error.message
    assert ran(*await run_job(job)) == ["install"]
    assert (unit.read(EXE), unit.read("/Logs/today")) == (b"MZ 1", b"work")


async def test_changed_files_outlast_repairs_and_upgrades(dock, write_job, run_job, release):
    units, job = [await dock(), await dock()], write_job(INSTALL, PUSH)
    await run_job(job)
    units[0].write(STOCK, b"counted"), units[0].write(SITE, b"mine")
    busy, idle = await run_job(job)
    assert (ran(busy), idle.warnings, len(busy.warnings)) == ([], [], 1)
    assert f"{SITE} has changed on the handheld" in busy.warnings[0]
    assert busy.summary == "complete, but left 1 changed file"

    units[0].path(EXE).unlink()
    assert list(map(ran, await run_job(job))) == [["install"], []]
    release(2)
    busy, idle = await run_job(job)
    assert (busy.error, idle.error, len(busy.warnings)) == (None, None, 2)
    assert [[unit.read(path) for path in (EXE, STOCK, SITE)] for unit in units] == [
        [b"MZ 2", b"counted", b"mine"],
        [b"MZ 2", b"empty 2", b"ours"],
    ]
    await run_job(job, rerun=True)
    assert units[0].read(SITE) == b"mine"
    await run_job(write_job(INSTALL, PUSH + ", repeat = true"))
    assert (units[0].read(STOCK), units[0].read(SITE)) == (b"counted", b"ours")


async def test_a_change_that_the_listing_hides_is_not_overwritten(
    dock, write_job, run_job, tmp_path, monkeypatch
):
    monkeypatch.setattr("syncd.tools.batch.written._SETTLING_SECONDS", 0)
    unit, job = await dock(), write_job(PUSH)
    await run_job(job)
    unit.write(SITE, b"mine", mtime=unit.path(SITE).stat().st_mtime)
    (tmp_path / "files/site.ini").write_text("newer")
    assert (await run_job(job))[0].warnings
    assert unit.read(SITE) == b"mine"


async def test_work_that_is_set_aside_when_the_link_drops_comes_back(dock, write_job, run_job):
    unit, job = await dock(), write_job(INSTALL)
    await run_job(job)
    unit.write(STOCK, b"counted"), unit.path(EXE).unlink()
    unit.faults.drop(call="CreateProcess", after=True)
    assert (await run_job(job))[0].error
    await asyncio.gather(*unit.programs.running), await unit.plug()
    unit.write(STOCK, b"more")
    assert "Both may hold work" in (await run_job(job))[0].error.advice
    unit.path(STOCK).unlink()
    assert (await run_job(job))[0].error is None
    assert [path.read_bytes() for path in unit.path("/App").glob("stock*")] == [b"counted"]


async def test_an_edit_between_the_install_and_the_first_push_is_kept(dock, write_job, run_job):
    unit, job = await dock(), write_job(INSTALL, IMPORT, PUSH)
    unit.faults.fail(5, call="RegSetValueEx")
    assert (await run_job(job))[0].error
    unit.write(SITE, b"mine")
    assert (len((await run_job(job))[0].warnings), unit.read(SITE)) == (1, b"mine")


async def test_a_value_that_does_not_stay_fails_the_step(dock, write_job, run_job, monkeypatch):
    unit = await dock()
    monkeypatch.setattr(unit.machine.registry, "set_value", lambda *_: None)
    assert 'but "Address" in' in (await run_job(write_job(IMPORT)))[0].error.message


async def test_a_step_does_not_fight_a_later_one(dock, write_job, run_job, tmp_path):
    write_tree(tmp_path, {"north/site.ini": b"north", "north/app.exe": b"patched"})
    (tmp_path / "b.reg").write_text('[-HKLM\\Fresh]\n[HKLM\\Fresh]\n"a"="1"\n')
    (tmp_path / "tool.cab").write_bytes(make_cab("Tool", {r"\tool.exe": b"MZ"}))
    job = write_job(
        INSTALL,
        INSTALL.replace("app", "tool"),
        PUSH,
        PUSH.replace("files", "north"),
        IMPORT,
        IMPORT.replace("a.reg", "b.reg"),
        f"action = 'registry', key = '{KEY}', name = 'address', value = 'north'",
        'action = "delete", remote = "/App/maps", recursive = true',
        'action = "uninstall", name = "tool"',
    )
    unit = await dock()
    unit.registry.set(r"HKLM\Fresh", "stale", 4, bytes(4))
    assert (await run_job(job))[0].error is None
    unit.registry.set(r"HKLM\Fresh", "learnt", 4, bytes(4))
    (visit,) = await run_job(job)
    assert (ran(visit), visit.warnings) == ([], [])
    assert (unit.read(EXE), unit.read(SITE), text(unit, "Address")) == (
        b"patched",
        b"north",
        "north",
    )
    assert [*unit.registry.dump(r"HKLM\Fresh").popitem()[1]] == ["a", "learnt"]


async def test_a_cab_that_cannot_be_read_fails_the_job(
    dock, write_job, run_job, tmp_path, monkeypatch
):
    unit, cab = await dock(), tmp_path / "app.cab"
    cab.write_bytes(with_lzx(cab.read_bytes()))
    monkeypatch.setenv("PATH", str(tmp_path))
    (visit,) = await run_job(write_job(INSTALL))
    assert "cabextract" in visit.error.advice
    assert not unit.programs.launched


async def test_a_cab_whose_files_are_conditional_is_upgraded_and_repaired(
    dock, write_job, run_job, tmp_path
):
    unit, job = await dock(), write_job(INSTALL)
    for prices in (b"old", b"new"):
        cab = make_cab("App", {EXE: b"MZ", r"\App\prices": prices})
        (tmp_path / "app.cab").write_bytes(conditional(cab))
        assert (await run_job(job))[0].steps[0].confirmed
        assert unit.read("/App/prices") == prices
    unit.path(EXE).unlink()
    assert (ran(*await run_job(job)), unit.read(EXE)) == (["install"], b"MZ")


@pytest.mark.parametrize("edit", ["nothing", "file", "template", "row"])
async def test_a_record_that_has_no_files_still_tells_whose_they_are(
    dock, write_job, run_job, tmp_path, edit
):
    write_tree(tmp_path, {"files/site.ini": b"asset={asset}\r\n", "files/stock.db": b"empty"})
    (tmp_path / "units.csv").write_text("name,asset\nA,A17\nB,B18\n")
    job = write_job(PUSH + ", template = true", tables='[units]\nfile = "units.csv"')
    idle, busy = await dock(name="A"), await dock(name="B")
    await run_job(job)
    forget_what_was_written(job)
    idle.write(STOCK, b"counted"), busy.write(SITE, b"asset=B81\r\n")
    changes = {
        "file": {"files/maps/a.map": b"new map", "files/added": b"1"},
        "template": {"files/site.ini": b"number={asset}\r\n"},
        "row": {"units.csv": b"name,asset\nA,A27\nB,B28\n"},
    }
    write_tree(tmp_path, changes.get(edit, {}))
    assert [len(visit.warnings) for visit in await run_job(job)] == [1, 1]
    assert (idle.read(STOCK), busy.read(SITE)) == (b"counted", b"asset=B81\r\n")
    site = {"template": b"number=A17\r\n", "row": b"asset=A27\r\n"}.get(edit, b"asset=A17\r\n")
    assert idle.read(SITE) == site
    assert busy.read("/App/maps/a.map") == (tmp_path / "files/maps/a.map").read_bytes()
    write_tree(tmp_path, {"files/maps/a.map": b"newest", "files/stock.db": b"empty 2"})
    await run_job(job)
    assert [unit.read("/App/maps/a.map") for unit in (idle, busy)] == [b"newest"] * 2
    assert (idle.read(STOCK), busy.read(STOCK)) == (b"counted", b"empty 2")


async def test_a_document_that_decodes_differently_is_applied_again(
    dock, write_job, run_job, tmp_path, monkeypatch
):
    document = (
        '<wap-provisioningdoc><characteristic type="Registry"><characteristic type="HKLM\\A">'
        '<parm name="Site" value="Склад"/></characteristic></characteristic></wap-provisioningdoc>'
    )
    (tmp_path / "a.xml").write_bytes(document.encode("cp1251"))
    job = write_job('action = "provision", file = "a.xml"', 'action = "delete", remote = "/a"')
    unit = await dock()
    monkeypatch.setenv("SYNCD_ENCODING", "1252")
    await run_job(job)
    monkeypatch.setenv("SYNCD_ENCODING", "1251")
    assert ran(*await run_job(job)) == ["provision"]
    assert (text(unit, "Site", r"HKLM\A"), ran(*await run_job(job))) == ("Склад", [])
    forget_what_was_written(job)
    assert [ran(*await run_job(job)) for _ in range(2)] == [["provision"], []]


async def test_a_wait_takes_only_a_file_that_came_after_the_launch(
    dock, write_job, run_job, monkeypatch
):
    wait = 'action = "wait", file = "/*.done", timeout = 0.01'
    unit, job = await dock(), write_job(LAUNCH, wait)
    unit.write(EXE, b"MZ"), unit.write("/export.done", b"", mtime=10**9)
    assert "a new /*.done did not appear" in (await run_job(job))[0].error.message
    unit.write("/export.done", b"")
    (visit,) = await run_job(job)
    assert (ran(visit), visit.error) == (["wait"], None)

    job = write_job(LAUNCH + ", repeat = true", wait)
    assert (await run_job(job))[0].error
    monkeypatch.setattr(unit.programs, "launch", lambda *_: unit.write("/export.done", b"quick"))
    assert (await run_job(job))[0].error is None


async def test_the_steps_before_an_empty_cell_run(dock, write_job, run_job, tmp_path):
    job = write_job(
        'action = "collect", remote = "/Scans", local = "scans"',
        'action = "registry", key = "HKLM/A", value = "{asset}", template = true',
        'action = "delete", remote = "/Logs/*"',
        tables='[units]\nfile = "units.csv"',
    )
    unit, visits = await dock(), []
    for day, asset in enumerate(["1", "", "1"]):
        (tmp_path / "units.csv").write_text(f"name,asset\nSimulated,{asset}\n")
        unit.write(f"/Scans/{day}.csv", b"scan")
        visits += await run_job(job)
        assert list(tmp_path.glob(f"scans/*/{day}.csv"))
    assert "row 2: the cell" in visits[1].error.message
    assert [step.status for step in visits[1].steps] == ["complete", "failed", "not-started"]
    assert ran(visits[2]) == ["collect"]


async def test_a_dry_run_shows_what_differs_and_changes_nothing(
    dock, write_job, run_job, syncctl, batch, tmp_path
):
    def everything():
        files = [*unit.folder.rglob("*"), *(tmp_path / "xdg-state").rglob("*.json")]
        return {
            path: path.read_bytes()
            for path in files
            if path.is_file() and path.name != "registry.json"
        }

    unit, job = await dock(), write_job(INSTALL, IMPORT, PUSH, LAUNCH)
    assert ran(*await batch(job, "--dry-run")) == ["install", "import", "push", "launch"]
    assert not unit.calls.keys() & {"WriteFile", "RegSetValueEx", "CreateProcess"}
    await run_job(job)
    unit.write(EXE, b"MZ"), unit.registry.set(KEY, "Address", 4, bytes(4))
    before = everything()
    lines = (await syncctl("batch", job, "--dry-run")).out.splitlines()
    assert [line.partition(": ")[2] for line in lines] == [
        rf"install app.cab: would run: {EXE} differs",
        r'import a.reg: would run: "Address" in HKEY_LOCAL_MACHINE\Comm\Radio differs',
        "push files/.: already right (confirmed)",
        "launch /App/app.exe: would run",
        "3 steps would run",
    ]
    assert everything() == before
    assert ran(*await run_job(job)) == ["install", "import", "launch"]


@pytest.mark.parametrize("newcomer", ["user", "path"])
async def test_a_job_with_no_record_leaves_the_days_work(
    dock, write_job, run_job, tmp_path, monkeypatch, newcomer
):
    unit, job = await dock(), write_job(PUSH)
    await run_job(job)
    unit.write(SITE, b"counted")
    if newcomer == "user":
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    else:
        job = job.rename(tmp_path / "moved.toml")
        (tmp_path / "files/maps/a.map").write_text("new map")
    for _ in range(2):
        (visit,) = await run_job(job)
        assert (unit.read(SITE), len(visit.warnings)) == (b"counted", 1)
        assert not visit.steps[0].confirmed
        assert SITE in read_status(job, None)[0].cause
    assert unit.read("/App/maps/a.map") == (tmp_path / "files/maps/a.map").read_bytes()


async def test_a_first_push_keeps_a_copy_of_what_it_replaces(dock, write_job, run_job, tmp_path):
    unit, job = await dock(), write_job(PUSH, tables='[units]\nfile = "units.csv"')
    unit.write(SITE, b"older than any job")
    (tmp_path / "units.csv").write_text("name\nAnother\n")
    assert (await run_job(job))[0].error
    (tmp_path / "units.csv").write_text("name\nSimulated\n")
    (warning,) = (await run_job(job))[0].warnings
    assert unit.read(SITE) == b"ours"
    assert Path(warning.partition(" is kept as ")[2]).read_bytes() == b"older than any job"


@needs("cabextract")
async def test_an_upgrade_from_a_large_cab_keeps_the_days_work(
    dock, write_job, run_job, release, monkeypatch
):
    monkeypatch.setattr("syncd.handheld.cabinets.LARGEST_CAB_IN_MEMORY", 10)
    unit, job = await dock(), write_job(INSTALL, PUSH)
    await run_job(job)
    unit.write(SITE, b"mine"), unit.write(STOCK, b"counted"), release(2)
    (visit,) = await run_job(job)
    assert visit.summary == "complete, but left 2 changed files"
    assert [unit.read(path) for path in (EXE, SITE, STOCK)] == [b"MZ 2", b"mine", b"counted"]
    assert ran(*await run_job(job)) == []
    unit.programs.remove("App")
    assert ran(*await run_job(job)) == ["install", "push"]


async def test_a_cabs_file_stays_the_jobs_own_however_often_a_push_changes(tmp_path):
    record = SimpleNamespace(path=tmp_path / "job.jsonl", dry_run=False, steps=lambda _: {})
    written = Written(record, "unit", session=None)
    as_installed = Entry(r"\site.ini", "site.ini", 8, 1000.0, 0)
    for row in range(20):
        written.allow(as_installed.path, as_installed.size, as_installed.modified)
        written.allow(as_installed.path, 100 + row, f"digest {row}")
        assert await written.may_replace(as_installed)
