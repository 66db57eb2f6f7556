"""--record and --replay, with the installed programs."""

import asyncio
import os
import re
import signal

import pytest
from typer.main import get_command

from syncd.cli.help import subcommands
from syncd.cli.syncctl import app
from syncd.handheld.reading import read_bytes
from syncd.simulator.recording import Recorder, RecordingClient
from syncd.simulator.replay import options_for
from syncd.simulator.reports import read_report
from syncd.util.processes import child_process
from syncd.wince.handshake import words
from syncd.wince.win32 import Error
from tests.support.daemons import PROGRAMS

PULL = ("pull", "/Scans", ".")
PUSH = ("push", "../jobs", "/Scans")
FAILURES = {
    "short reply": (("reg", "list", "HKLM"), "RegQueryInfoKey"),
    "drop of four sessions": (PUSH, lambda f: f.drop(call="WriteFile", at=9)),
    "short listing": (("ls", "/Scans"), "FindAllFiles"),
    "short data": (PULL, lambda f: f.reply(words(16, 0, 1, 99, 7), call="ReadFile", at=3)),
    "endless reply": (("ls", "/Scans"), lambda f: f.reply(words(2**30), path="Scans")),
    "spare bytes": (
        ("cat", "/Scans/1"),
        lambda f: f.reply(words(12, 0, 0, 1, 5), call="CreateFile"),
    ),
    "refusal": (PUSH, lambda f: f.fail(Error.ACCESS_DENIED, call="MoveFile", times=None)),
    "full": (
        ("push", "../jobs/3", "/Temp"),
        lambda f: f.fail(112, call="WriteFile", at=2, times=9),
    ),
    "drop": (("pull", "/Scans/3", "."), lambda f: f.drop(call="ReadFile", at=3)),
    "clock": (("clock",), lambda f: f.fail(Error.ACCESS_DENIED, call="CreateFile")),
    "provisioning": (("provision", "../settings.xml"), lambda f: None),
    "sync": (
        ("sync", ".", "/Scans"),
        lambda f: f.fail(Error.READ_FAULT, path="Scans/2", call="ReadFile"),
    ),
}


@pytest.fixture
def places(tmp_path):
    (tmp_path / "jobs").mkdir()
    for number in range(6):
        (tmp_path / "jobs" / str(number)).write_bytes(os.urandom(number * 60_000))
    document = '<wap-provisioningdoc><characteristic type="Odd"/></wap-provisioningdoc>'
    (tmp_path / "settings.xml").write_text(document)
    for name in ("owner", "elsewhere"):
        (tmp_path / name).mkdir()
    return tmp_path / "owner", tmp_path / "elsewhere", tmp_path / "record.zip"


def errors(result):
    lines = re.sub(" If it was docked all along.*", "", result.err).splitlines()
    return [line for line in lines if not line.startswith(("Wrote ", "To report"))]


@pytest.mark.parametrize("name", FAILURES)
async def test_a_command_ends_in_the_same_way_when_replayed(name, dock, syncctl, replayed, places):
    (command, *arguments), fault = FAILURES[name]
    owner, elsewhere, file = places
    generation = "legacy" if name in ("short listing", "drop", "full", "spare bytes") else "modern"
    unit = await dock(generation, short_reply_on={fault} if isinstance(fault, str) else set())
    for number in range(6):
        unit.write(f"/Scans/{number}", os.urandom(number * 60_000))
    if callable(fault):
        fault(unit.faults)
    real = await syncctl(command, *arguments, "--record", file, check=False, cwd=owner)
    again, lacked = await replayed(file, command, *arguments, cwd=elsewhere)
    assert real.code and "--record" not in real.err
    if name == "drop of four sessions":
        # A small file's temporary name is all random, so any file in flight may be named.
        real.err, again.err = (re.sub(r"jobs\\\d", "", each.err) for each in (real, again))
    if name == "sync":
        real.err, again.err = (
            each.err.replace(str(at), "") for each, at in ((real, owner), (again, elsewhere))
        )
    assert (again.code, errors(again), lacked) == (real.code, errors(real), [])


async def test_a_hang_up_names_the_call_and_advises_recording(dock, syncctl):
    (await dock(hang_up_on={"ReadFile"})).write("/Temp/f", b"data")
    failed = await syncctl("cat", "/Temp/f", check=False)
    assert "went away after ReadFile" in failed.err and failed.err.count("--record") == 1


async def test_other_chunk_sizes_and_hidden_names_still_match(dock, syncctl, replayed, places):
    owner, elsewhere, file = places
    unit = await dock(name="Scanner", bandwidth=40_000)
    unit.write("/Scanner/log", os.urandom(60_000))
    await syncctl("pull", "--record", file, "/Scanner/log", ".", cwd=owner)
    again, lacked = await replayed(file, "pull", "/Scanner/log", ".", cwd=elsewhere)
    assert (again.code, lacked, (elsewhere / "log").read_bytes()) == (0, [], bytes(60_000))


async def test_a_batch_records_each_handheld(dock, syncctl, replayed, places):
    owner, _, file = places
    await dock("legacy", name="One")
    (await dock(name="Two")).faults.fail(
        Error.DISK_FULL, call="CreateFile", path="Temp", times=None
    )
    step = '{ action = "push", local = "../settings.xml", remote = "/Temp" }'
    (owner / "job.toml").write_text(f'match = {{ name = "*" }}\nstep = [{step}]\n')
    real = await syncctl("batch", "--record", file, owner / "job.toml", check=False)
    again, lacked = await replayed(file, "batch", owner / "job.toml")
    assert (real.code, again.code, lacked) == (1, 1, [])
    assert len(read_report(file).handhelds) == 2
    assert (again.out + again.err).count("no space") == (real.out + real.err).count("no space") > 0


async def test_ctrl_c_saves_the_call_that_hung(dock, bus, tmp_path):
    unit, file = await dock(), tmp_path / "record.zip"
    hang = unit.faults.hang(path="Temp")
    command = [PROGRAMS / "syncctl", "--bus", bus.address, "ls", "--record", file, "/Temp"]
    async with child_process(list(map(str, command)), stderr=asyncio.subprocess.DEVNULL) as child:
        await hang.reached.wait()
        child.send_signal(signal.SIGINT)
        assert await child.wait() == 130
    exchanges = read_report(file).handhelds[0].exchanges
    assert [each for each in exchanges if each.ending == "silence"] == exchanges[-1:]


async def test_a_locked_handheld_is_replayed_locked(dock, syncctl, replayed, tmp_path):
    await dock("legacy", password="1234")
    real = await syncctl("ls", "--record", tmp_path / "record.zip", check=False)
    assert (await replayed(tmp_path / "record.zip", "ls"))[0].code == real.code == 5


@pytest.mark.parametrize(
    "name",
    ["photo.jpg", "photos.zip", "missing/record.zip", "pipe.zip", 300 * "x" + ".zip"],
    ids=lambda name: name[:20],
)
async def test_an_unfit_file_is_refused_first(name, dock, syncctl, tmp_path):
    unit = await dock()
    for mine in ("photo.jpg", "photos.zip"):
        (tmp_path / mine).write_text("mine")
    os.mkfifo(tmp_path / "pipe.zip")
    refused = await syncctl("mkdir", "--record", tmp_path / name, "/New", check=False)
    assert (refused.code, unit.calls) == (2, {})
    assert {path.read_text() for path in tmp_path.glob("photo*")} == {"mine"}


async def test_a_file_that_the_command_made_is_not_replaced(dock, syncctl, tmp_path):
    (await dock()).write("/photos.zip", b"mine")
    pull = ("pull", "--record", "photos.zip", "/photos.zip", ".")
    assert "is no report" in (await syncctl(*pull, cwd=tmp_path, check=False)).err
    assert (tmp_path / "photos.zip").read_bytes() == b"mine"


def test_each_command_that_opens_a_handheld_has_the_option():
    context = get_command(app).make_context("syncctl", [], resilient_parsing=True)
    leaves = [leaf for each in subcommands(context) for leaf in list(subcommands(each)) or [each]]
    recordable = {
        leaf.command_path.removeprefix("syncctl ")
        for leaf in leaves
        if any("--record" in parameter.opts for parameter in leaf.command.params)
    }
    assert {name.split()[0] for name in recordable} == {
        *("unlock", "status", "clock", "ls", "cat", "push", "pull", "mkdir", "mv", "rm", "mount"),
        *("launch", "app", "reg", "provision", "sync", "backup", "restore", "export", "batch"),
    }


async def test_a_long_copy_keeps_its_latest_calls_and_none_of_its_data(dock, bus, monkeypatch):
    monkeypatch.setattr("syncd.simulator.recording.MAX_EXCHANGES", 5)
    (await dock()).write("/large", os.urandom(2**20))
    recorder = Recorder()
    with recorder.listening():
        async with RecordingClient(recorder, bus.address) as client, client.open_handheld() as unit:
            await read_bytes(unit.session, "\\large", 2**20)
    report = recorder.report("pull")
    exchanges = report.handhelds[0].exchanges
    assert (len(exchanges), exchanges[-1].call) == (5, "CloseHandle") and report.dropped_exchanges
    assert max(len(each.reply) for each in exchanges) < 64


async def test_a_handheld_that_opens_no_session_is_replayed_so(
    start_daemon, dock_at, syncctl, tmp_path
):
    await dock_at(daemon=await start_daemon("[handheld]\nsession_timeout = 0.5\n"), rapi_delay=60)
    assert (await syncctl("ls", "--record", tmp_path / "record.zip", check=False)).code == 6
    assert options_for(read_report(tmp_path / "record.zip").handhelds[0])["rapi_delay"] > 60


async def test_a_temporary_name_in_a_reply_is_that_of_the_replay(dock, syncctl, replayed, tmp_path):
    await dock()
    await syncctl("clock", "--record", tmp_path / "record.zip")
    again, lacked = await replayed(tmp_path / "record.zip", "clock")
    assert (again.code, lacked) == (0, [])


async def test_a_mount_saves_its_record_in_the_folder_where_it_began(dock, mounts):
    await dock()
    await mounts.start("--record", "mount.zip")
    await mounts.sh('echo text > "$M/Temp/note"; fusermount3 -u "$M"')
    assert await mounts.ended() == 0
    exchanges = read_report(mounts.home / "mount.zip").handhelds[0].exchanges
    assert "WriteFile" in [each.call for each in exchanges]
