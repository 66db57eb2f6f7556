"""A call that is only a nicety may go wrong in any way, and costs only that nicety."""

import asyncio
import os

import pytest

import syncd
from syncd.handheld import names, niceties, session, writing
from syncd.tools.backup import saving
from syncd.tools.backup.restoring import restore_snapshot
from syncd.tools.mount.tree import Tree
from syncd.tools.sync.folder import sync_folder
from syncd.tools.sync.models import SyncOptions
from syncd.wince.rapi import calls, codec
from syncd.wince.win32 import Access, Disposition, Share
from tests.daemon.handhelds.test_usage import first_reading
from tests.handheld.trees import read_tree, write_tree
from tests.support.handhelds import make_cab
from tests.tools.sync.pair import pair_in, write

MTIME = 1_200_000_000
FILES = {"a": b"one", "b": b"two", "large": os.urandom(300_000)}
READINGS = {
    calls.GetVersionEx: lambda status: status.os_version,
    calls.GetSystemInfo: lambda status: status.architecture,
    calls.GetSystemPowerStatusEx: lambda status: status.battery,
    calls.GetDiskFreeSpaceEx: lambda status: not status.storage[0].uncertain or None,
    calls.GetStoreInformation: None,
    calls.GetSystemMemoryDivision: lambda status: status.memory.program_bytes,
}


@pytest.fixture(params=["fail_on", "short_reply_on", "stall_on", "hang_up_on"])
def way(request, monkeypatch):
    if request.param == "stall_on":
        monkeypatch.setattr(niceties, "STALL_SECONDS", 0.2)
    return request.param


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(session, "_RETRY_SECONDS", 0.01)


@pytest.fixture
def job(tmp_path):
    folder = write_tree(tmp_path / "job", FILES)
    for file in folder.iterdir():
        os.utime(file, (MTIME, MTIME))
    return folder


def noted_once(caplog, call):
    (note,) = caplog.messages
    return call in note and "--record" not in note


@pytest.mark.parametrize("max_sessions", [1, None])
async def test_a_push_loses_only_its_mtimes(direct, generation, way, max_sessions, job, caplog):
    write_tree(job / "bundle", {str(number): b"x" for number in range(40)})
    unit, handheld = await direct(generation, max_sessions=max_sessions, **{way: {"SetFileTime"}})
    assert (await handheld.push(job, "/Temp")).ok
    assert read_tree(unit.path("/Temp/job")) == read_tree(job)
    assert not list(unit.folder.glob("[!.]*/**/.syncd-*"))
    assert noted_once(caplog, "SetFileTime")


@pytest.mark.parametrize("name", ["a", "large"])
async def test_a_file_is_whole_if_a_later_call_goes_wrong(
    direct, generation, way, name, job, caplog
):
    unit, handheld = await direct(generation, max_sessions=1)
    await handheld.files.upload(job / "b", "/Temp/b")
    setattr(unit.options, way, {"SetFileTime"})
    reply_to = unit._reply_to

    async def lose_unclosed_data(theirs, request):
        call = codec.decode_request(unit.options.generation, request)
        ends = isinstance(call, calls.SetFileTime) and way in ("stall_on", "hang_up_on")
        if ends and theirs.handles.get(call.handle, object).written:
            (part,) = unit.path("/Temp").glob(".syncd-*")
            part.write_bytes(b"")
        return await reply_to(theirs, request)

    unit._reply_to = lose_unclosed_data
    await handheld.files.upload(job / name, f"/Temp/{name}")
    assert read_tree(unit.path("/Temp")) == {"b": FILES["b"], name: FILES[name]}
    assert noted_once(caplog, "SetFileTime")


async def test_a_stall_that_never_frees_its_file_costs_no_file(direct, job, monkeypatch):
    monkeypatch.setattr(niceties, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(writing, "_RELEASE_SECONDS", 0)
    unit, handheld = await direct()
    unit.faults.hang(call="SetFileTime", times=None)
    assert (await handheld.push(job, "/Temp")).ok
    assert {name: unit.read(f"/Temp/job/{name}") for name in FILES} == FILES
    assert unit.calls["SetFileTime"] == 1


@pytest.mark.parametrize("name", ["a", "large", "bundle"])
async def test_nor_does_one_that_follows_a_good_trial(direct, name, job, monkeypatch, caplog):
    monkeypatch.setattr(niceties, "STALL_SECONDS", 0.1)
    monkeypatch.setattr(writing, "_RELEASE_SECONDS", 0.1)
    files = {str(number): b"x" for number in range(40)}
    write_tree(job / "bundle", files)
    unit, handheld = await direct()
    unit.faults.hang(call="SetFileTime", at=2, times=None)
    assert (await handheld.push(job / name, "/Temp")).ok
    if name == "bundle":
        assert read_tree(unit.path("/Temp/bundle")) == files
    else:
        assert unit.read(f"/Temp/{name}") == FILES[name]
    assert noted_once(caplog, "SetFileTime")


@pytest.mark.parametrize("command", ["sync", "restore"])
async def test_a_file_that_is_written_again_keeps_its_digest(
    direct, command, job, tmp_path, sync_state, monkeypatch
):
    monkeypatch.setattr(saving, "SETTLING_SECONDS", 0)
    unit, handheld = await direct(system_files=False)
    if command == "restore":
        write_tree(unit.path("/job"), FILES)
        snapshot = (await saving.back_up(handheld, tmp_path / "vault")).snapshot
        unit, handheld = await direct(system_files=False)
    handheld.session.niceties.mtime_survives_close[names.fold("\\job")] = True
    unit.options.hang_up_on = {"SetFileTime"}
    if command == "restore":
        assert (await restore_snapshot(handheld, snapshot)).failures == []
    else:
        assert (await sync_folder(handheld, job, "/job")).ok
        assert not (await sync_folder(handheld, job, "/job", SyncOptions(checksum=True))).changes
    assert {name: unit.read(f"/job/{name}") for name in FILES} == FILES


async def test_a_healthy_handheld_has_one_trial_and_an_idle_sync_none(direct, job, sync_state):
    unit, handheld = await direct()
    assert (await sync_folder(handheld, job, "/job")).ok
    assert unit.calls["SetFileTime"] == len(FILES) + 1
    unit.calls.clear()
    async with unit.open() as again:
        assert not (await sync_folder(again, job, "/job")).changes
    assert not unit.calls["SetFileTime"]


async def test_a_slow_handheld_is_not_taken_for_a_stalled_one(direct, job, monkeypatch, caplog):
    monkeypatch.setattr(niceties, "STALL_SECONDS", 0.05)
    unit, handheld = await direct()
    unit.faults.run(lambda: asyncio.sleep(0.2), call="CreateFile")
    unit.faults.run(lambda: asyncio.sleep(0.2), call="SetFileTime")
    await handheld.files.upload(job / "a", "/a")
    assert (unit.path("/a").stat().st_mtime, caplog.messages) == (MTIME, [])


async def test_a_spare_reply_costs_only_the_nicety(direct, caplog):
    unit, handheld = await direct()
    refusal = codec.encode_failure(unit.options.generation, calls.GetVersionEx(), 1)
    unit.faults.reply(2 * refusal, call="GetVersionEx")
    status = await handheld.status()
    assert status.battery and not status.os_version and noted_once(caplog, "GetVersionEx")


@pytest.mark.parametrize("call", READINGS, ids=lambda call: call.__name__)
async def test_status_tells_the_rest(direct, generation, way, call, caplog):
    unit, handheld = await direct(generation, max_sessions=1, capacity=2**24)
    before = await handheld.status()
    setattr(unit.options, way, {call.__name__})
    status = await handheld.status()
    if not handheld.session.supports(call):
        assert (status, caplog.messages) == (before, [])
        return
    assert noted_once(caplog, call.__name__)
    if call is calls.GetStoreInformation:
        modern = generation == "modern"
        assert (status.memory.store_bytes if modern else status.storage[0].free_bytes) is None
    else:
        assert READINGS[call](status) is None
    assert status.battery or status.os_version


@pytest.mark.parametrize("call", ["GetSystemPowerStatusEx", "SetFileTime"])
async def test_an_unplug_during_a_nicety_is_a_lost_device(direct, generation, call, job, caplog):
    unit, handheld = await direct(generation)
    unit.faults.drop(call=call)
    with pytest.raises(syncd.DeviceLost):
        await handheld.status()
        await handheld.push(job, "/Temp")
    assert caplog.messages == []


async def test_a_handle_of_the_ended_session_reaches_no_other_file(direct):
    _, handheld = await direct(hang_up_on={"GetVersionEx"})

    def create(path):
        request = calls.CreateFile(path, Access.WRITE, Share.NONE, Disposition.CREATE_NEW)
        return handheld.session.call(request)

    old = await create("\\a")
    await handheld.status()
    assert await create("\\b") == old
    with pytest.raises(syncd.HandleLost):
        await handheld.session.call(calls.WriteFile(old, b"for a"))


async def test_sync_settles_without_mtimes(tmp_path, sync_state, generation, way):
    async with pair_in(tmp_path, generation, max_sessions=1, **{way: {"SetFileTime"}}) as pair:
        for files in ({"a": "one", "b": "two"}, {"a": "new", "b": "two"}):
            write(pair.here, files)
            assert (await pair.sync()).ok and pair.both() == files
            again = await pair.sync()
            assert again.ok and not again.changes and not pair.leftovers()


@pytest.mark.parametrize("call", ["GetSpecialFolderPath", "free space"])
async def test_a_program_is_installed(direct, generation, way, call, tmp_path, caplog):
    if call == "free space":
        call = "GetDiskFreeSpaceEx" if generation == "modern" else "GetStoreInformation"
    (cab := tmp_path / "app.cab").write_bytes(make_cab(files={"%CE5%\\read.me": b"text"}))
    unit, handheld = await direct(generation, **{way: {call}})
    await handheld.programs.install(cab)
    assert unit.read("/My Documents/read.me") == b"text" and noted_once(caplog, call)


@pytest.mark.parametrize("call", ["SetFileTime", "SetFileAttributes", "GetStoreInformation"])
async def test_a_snapshot_is_restored(direct, way, call, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(saving, "SETTLING_SECONDS", 0)
    unit, handheld = await direct("legacy", system_files=False)
    for name in "ab":
        unit.write(f"/Jobs/{name}", FILES[name], MTIME).chmod(0o444)
    snapshot = (await saving.back_up(handheld, tmp_path / "vault")).snapshot
    unit, handheld = await direct("legacy", system_files=False, **{way: {call}})
    report = await restore_snapshot(handheld, snapshot)
    assert report.failures == [] and not any("space" in note for note in report.notes)
    assert read_tree(unit.path("/Jobs")) == {name: FILES[name] for name in "ab"}
    assert noted_once(caplog, call)
    assert (await restore_snapshot(handheld, snapshot)).changes == []


async def test_the_daemon_reads_the_rest(dock, client, generation, way):
    await dock(generation, max_sessions=1, **{way: {"GetSystemPowerStatusEx"}})
    usage = await first_reading(client)
    assert usage.storage_free_bytes and usage.battery_percent is None


async def test_a_job_converges_without_mtimes(dock, syncctl, job):
    unit = await dock(max_sessions=1, hang_up_on={"SetFileTime"})
    step = '{action = "push", local = "job/.", remote = "/App"}'
    (path := job.with_suffix(".toml")).write_text(f'match = {{name = "*"}}\nstep = [{step}]')
    first = await syncctl("batch", path)
    assert first.err.count("syncctl: Simulated: going on without setting mtimes") == 1
    assert read_tree(unit.path("/App")) == FILES
    (visit,) = (await syncctl("batch", path, "--json")).json()
    assert not visit["steps"][0]["ran"]


async def test_on_a_mount_it_is_an_error_to_whoever_asked(dock, mounts):
    unit = await dock("legacy", max_sessions=1)
    for name in ("a", *(ways := ("fail_on", "short_reply_on", "hang_up_on"))):
        unit.write(name, b"one", MTIME)
    await mounts.start()
    do = await mounts.python()
    await do("reader = open(M + '/a', 'rb', 0); reader.read(1)")
    for way in ways:
        setattr(unit.options, way, {"SetFileTime", "GetStoreInformation"})
        for ask in (f"touch {way}", f"touch -d @1000000000 new-{way}"):
            assert (await mounts.sh(f'cd "$M"; {ask}', check=False)).code == 1, (way, ask)
        await mounts.sh(f'df "$M"; echo {way} > "$M/b"')
        assert unit.read("/b") == f"{way}\n".encode()
        setattr(unit.options, way, set())
    assert await do("print(reader.read(), end='')") == "b'ne'"
    assert "--record" in await mounts.logged("the reply to SetFileTime is malformed")


async def test_a_mount_s_save_reports_an_mtime_that_a_stall_has_cost(direct, tmp_path, monkeypatch):
    monkeypatch.setattr(niceties, "STALL_SECONDS", 0.1)
    unit, _ = await direct()
    tree = Tree(unit.info, unit.open_socket, tmp_path / "drafts")
    file = await tree.open("\\new", os.O_WRONLY | os.O_CREAT)
    await file.write(b"data", 0)
    await file.set_mtime(MTIME)
    unit.options.stall_on = {"SetFileTime", "GetDiskFreeSpaceEx"}
    with pytest.raises(syncd.NotSupported, match="new without its mtime"):
        await file.save(closing=True)
    assert (await tree.space("\\")).uncertain
    await tree.close()
    assert unit.read("/new") == b"data" and not tree.kept


async def test_a_mount_s_open_files_outlast_a_nicety_that_ends_the_session(direct, tmp_path):
    unit, _ = await direct()
    unit.write("/old", FILES["large"])
    tree = Tree(unit.info, unit.open_socket, tmp_path / "drafts")
    new = await tree.open("\\new", os.O_WRONLY | os.O_CREAT)
    await new.write(FILES["large"], 0)
    old = await tree.open("\\old", os.O_RDONLY)
    assert await old.read(0, 10) == FILES["large"][:10]
    unit.options.hang_up_on = {"GetDiskFreeSpaceEx"}
    writing_began = unit.faults.run(lambda: None, call="WriteFile").reached
    saving_it = asyncio.create_task(new.save())
    await writing_began.wait()
    assert (await tree.space("\\")).uncertain
    assert await old.read(10, 10) == FILES["large"][10:20]
    await saving_it
    await tree.close()
    assert unit.read("/new") == FILES["large"] and not list(unit.folder.glob(".syncd-*.part"))
