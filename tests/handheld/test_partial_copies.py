"""A large file is continued where it stopped only when asked, and if nothing is in doubt."""

import asyncio
import os
import random
from contextlib import contextmanager

import pytest

from syncd.errors import DeviceLost
from syncd.handheld import session, temporary_names
from syncd.tools.backup import saving
from syncd.tools.sync.folder import sync_folder
from syncd.tools.sync.models import SyncOptions
from tests.handheld.trees import read_tree, write_tree

SIZE = 2**21
DATA, OTHER = (random.Random(seed).randbytes(SIZE) for seed in (1, 2))
MTIME = 1_500_000_000
# This call carries the byte at 90%, since the first has 8 KiB and the others 64.
CALLS = 30
both_ways = pytest.mark.parametrize("way", ["pull", "push"])


@contextmanager
def counting_bytes(unit):
    """Counts what crosses the link in both directions, headers and other calls included."""
    moved, serve = [], unit.serve

    async def serve_and_count(reader, writer):
        read, write = reader.readexactly, writer.write
        reader.readexactly = lambda count: moved.append(count) or read(count)
        writer.write = lambda data: moved.append(len(data)) or write(data)
        await serve(reader, writer)

    unit.serve = serve_and_count
    yield moved
    del unit.serve


def patch(path, offset, data=b"edited", mtime=None):
    """Change some bytes, and keep the size and the mtime unless told."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(0, int(mtime * 1e9) if mtime else before.st_mtime_ns))


def make_older(part, seconds):
    milliseconds = int((temporary_names.start_time(part.name) - seconds) * 1000)
    part.rename(part.with_name(f"{part.stem[:-12]}{milliseconds:012x}.part"))


class Copy:
    """The copy of the file `big` between `here` and the handheld's folder /d, by one command."""

    def __init__(self, unit, here, command):
        self.unit, self.here, self.command = unit, here, command
        there = write_tree(unit.path("/d"), {})
        self.is_upload = command in ("push", "sync up")
        self.source_folder, self.target_folder = (here, there)[:: 1 if self.is_upload else -1]
        write_tree(here, {})
        self.source = write_tree(self.source_folder, {"big": DATA}) / "big"
        os.utime(self.source, (MTIME, MTIME))

    async def run(self, resume=True, **options):
        """Gives the share of the file's size that crossed the link."""
        options["resume"] = resume
        await self.unit.plug()
        with counting_bytes(self.unit) as moved:
            async with self.unit.open() as handheld:
                self.report = await self._start(handheld, options)
        assert self.report.failures == []
        return sum(moved) / SIZE

    def _start(self, handheld, options):
        match self.command:
            case "pull":
                return handheld.pull("/d/big", self.here, **options)
            case "push":
                return handheld.push(self.source, "/d", **options)
            case "backup":
                return saving.back_up(handheld, self.here, registry=False, **options)
        mode = "collect" if self.command == "collect" else "two-way"
        return sync_folder(handheld, self.here, "/d", SyncOptions(mode, **options))

    def when(self, at=CALLS):
        if self.is_upload:
            # Sync writes its marker first, and a legacy handheld's mtimes are tried on a file.
            earlier = (self.command == "sync up") + (self.unit.options.generation == "legacy")
            return {"call": "WriteFile", "path": ".part", "at": at + earlier}
        return {"call": "ReadFile", "path": "big", "at": at}

    async def drop(self, resume=False, **when):
        self.unit.faults.drop(**when or self.when())
        with pytest.raises(DeviceLost) as caught:
            await self.run(resume)
        await self.unit.unplug()
        return caught.value

    @property
    def parts(self):
        return list(self.target_folder.rglob(".syncd-*.part"))

    def require_finished(self, data=DATA):
        (copy,) = (one for one in self.target_folder.rglob("big") if "trash" not in str(one))
        assert copy.read_bytes() == data
        assert self.parts == []


@pytest.fixture
def copy_by(direct, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SETTLING_SECONDS", 0)
    # However busy this machine is, calls have their full size.
    monkeypatch.setattr(session, "_CHUNK_SECONDS", 1000)

    async def make(command, generation="modern", **options):
        unit, _ = await direct(generation, system_files=False, **options)
        return Copy(unit, tmp_path / "here", command)

    return make


@pytest.mark.parametrize("command", ["pull", "push", "sync down", "sync up", "collect", "backup"])
async def test_after_a_drop_at_90_percent_15_percent_at_most_crosses(copy_by, generation, command):
    copy = await copy_by(command, generation)
    assert ("add --continue" in (await copy.drop()).advice) == (command != "collect")
    (part,) = copy.parts
    # The call in flight would have taken it past 90%.
    assert 0.87 < part.stat().st_size / SIZE < 0.9
    assert 0.1 < await copy.run(resume=command != "collect") - (command == "collect") <= 0.15
    copy.require_finished()
    if command == "backup":
        assert copy.report.fetched_bytes < 0.15 * SIZE
    else:
        assert any(note.startswith("continued ") for note in copy.report.notes)
    if command.startswith("sync"):
        assert await copy.run() < 0.01


@pytest.mark.parametrize("command", ["pull", "push", "sync down", "sync up", "backup"])
async def test_a_plain_repeat_gives_one_whole_version_and_clears_the_part(copy_by, command):
    copy = await copy_by(command)
    await copy.drop()
    patch(copy.source, 5000)
    patch(copy.source, SIZE - 10)
    assert await copy.run(resume=False) > 1
    copy.require_finished(copy.source.read_bytes())


@both_ways
async def test_many_drops_and_a_cancellation_add_up(copy_by, way):
    copy = await copy_by(way)
    await copy.drop(**copy.when(at=12))
    await copy.drop(resume=True, call="SetFilePointer", at=3)
    await copy.drop(resume=True, **copy.when(at=20))
    running = asyncio.create_task(copy.run())
    copy.unit.faults.run(running.cancel, **copy.when(at=19 if way == "pull" else 2))
    with pytest.raises(asyncio.CancelledError):
        await running
    assert await copy.run() < 0.15
    copy.require_finished()


@pytest.mark.parametrize("command", ["push", "sync up", "collect"])
@pytest.mark.parametrize("after", [False, True])
async def test_a_whole_part_is_not_copied_again(copy_by, command, after):
    copy = await copy_by(command)
    if command == "push":
        write_tree(copy.target_folder, {"big": b"old"})
    at = 2 if command == "push" else 1
    await copy.drop(call="MoveFile", path="big", at=at, after=after and command != "sync up")
    await copy.unit.plug()
    async with copy.unit.open() as handheld:
        await handheld.recover()
    assert await copy.run() - (command == "collect") < 0.03
    copy.require_finished()


@both_ways
@pytest.mark.parametrize("change", ["mtime", "size", "replaced", "rewritten"])
async def test_a_changed_source_starts_again(copy_by, way, change):
    copy = await copy_by(way)
    await copy.drop()
    if change == "mtime":
        patch(copy.source, 5000, mtime=MTIME + 2)
    elif change == "size":
        patch(copy.source, 5000)
        patch(copy.source, SIZE)
    elif change == "rewritten":
        patch(copy.source, 0, OTHER)
    else:
        saved = write_tree(copy.source_folder, {"new": DATA}) / "new"
        patch(saved, 5000, mtime=MTIME)
        saved.replace(copy.source)
    assert await copy.run() > 1
    copy.require_finished(copy.source.read_bytes())


async def test_no_edit_of_a_local_source_is_missed(copy_by):
    copy = await copy_by("push")
    await copy.drop()
    patch(copy.source, 5000)
    assert await copy.run() > 1
    copy.require_finished(copy.source.read_bytes())


@pytest.mark.parametrize("resume", [False, True])
async def test_nor_is_one_during_the_copy(copy_by, resume):
    copy = await copy_by("push")
    await copy.drop(**copy.when(at=12))

    def edit():
        patch(copy.source, 5000)
        patch(copy.source, SIZE - 10)

    copy.unit.faults.run(edit, **copy.when(at=3))
    with pytest.raises(AssertionError, match="changed during the copy"):
        await copy.run(resume)
    assert read_tree(copy.target_folder) == {}


@pytest.mark.parametrize("attempt", ["first", "second"])
async def test_a_source_that_changes_during_an_attempt_is_never_mixed(copy_by, attempt):
    copy = await copy_by("pull")

    def edit():
        patch(copy.source, 5000)
        patch(copy.source, SIZE - 10, mtime=MTIME + 2)

    if attempt == "first":
        copy.unit.faults.run(edit, **copy.when(at=10))
    await copy.drop()
    if attempt == "second":
        # The first two calls look for a journal, and the next reads the samples.
        copy.unit.faults.run(edit, call="CreateFile", path="big", at=4)
        with pytest.raises(AssertionError, match="changed during the copy"):
            await copy.run()
        assert read_tree(copy.here) == {}
    await copy.run()
    copy.require_finished(copy.source.read_bytes())


@pytest.mark.parametrize("command", ["pull", "sync down", "collect"])
async def test_another_handheld_with_the_same_path_starts_again(copy_by, generation, command):
    """A DirectUnit has no GUID or partner, so nothing but the file tells these two apart."""
    first, second = [await copy_by(command, generation) for _ in range(2)]
    patch(second.source, 5000)
    expected = second.source.read_bytes()
    await first.drop()
    await second.run()
    second.require_finished(expected)


async def test_the_part_of_one_handheld_outlasts_the_runs_of_another(copy_by):
    first, second = await copy_by("sync down"), await copy_by("sync down", name="Other")
    second.source.unlink()
    await first.drop()
    await second.run()
    assert await first.run() < 0.15
    first.require_finished()


@both_ways
@pytest.mark.parametrize("damage", ["cut short", "zeros", "edited", "longer", "gone"])
async def test_a_damaged_part_is_not_trusted(copy_by, way, damage):
    copy = await copy_by(way)
    await copy.drop()
    (part,) = copy.parts
    size = part.stat().st_size
    if damage == "cut short":
        os.truncate(part, size - 40_000)
    elif damage == "zeros":
        patch(part, size - 512, bytes(512))
    elif damage == "edited":
        patch(part, 0)
    elif damage == "longer":
        patch(part, SIZE)
    else:
        part.unlink()
    moved = await copy.run()
    copy.require_finished()
    assert damage != "cut short" or moved < 0.25


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
async def test_a_part_that_is_a_link_is_not_written_through(copy_by, tmp_path, link):
    copy = await copy_by("pull")
    await copy.drop()
    (part,) = copy.parts
    other = part.rename(tmp_path / "other")
    before = other.read_bytes()
    getattr(part, link)(other)
    await copy.run()
    assert (other.read_bytes(), (copy.here / "big").read_bytes()) == (before, DATA)


@both_ways
async def test_a_state_folder_that_cannot_be_written_fails_no_copy(copy_by, monkeypatch, way):
    monkeypatch.setenv("XDG_STATE_HOME", "/dev/null/state")
    copy = await copy_by(way)
    await copy.drop()
    await copy.run()
    copy.require_finished()


@both_ways
async def test_two_runs_at_once_never_share_a_part(copy_by, way):
    copy = await copy_by(way)
    await copy.drop()

    async def second_run():
        async with copy.unit.open() as handheld:
            assert (await copy._start(handheld, {"resume": True})).notes == []

    copy.unit.faults.run(second_run, **copy.when(at=11 if way == "pull" else 2))
    await copy.run()
    assert len(copy.report.notes) == 1
    copy.require_finished()


async def test_an_open_log_is_never_continued(copy_by):
    copy = await copy_by("pull", open_logs=("\\d\\big",))
    await copy.drop(**copy.when(at=12))
    assert await copy.run() > 1
    copy.require_finished()


@pytest.mark.parametrize("command", ["sync down", "backup"])
async def test_checksum_does_not_rely_on_the_mtime(copy_by, command):
    copy = await copy_by(command)
    await copy.drop()
    patch(copy.source, 5000)
    await copy.run(checksum=True)
    (copied,) = copy.here.rglob("big")
    assert copied.read_bytes() == copy.source.read_bytes()


async def test_sync_checks_a_file_whose_mtime_was_too_recent_to_show_an_edit(copy_by):
    copy = await copy_by("sync down")
    os.utime(copy.source)
    await copy.drop()
    patch(copy.source, 5000)
    make_older(*copy.parts, seconds=60)
    copy.unit.clock.offset += 60
    assert await copy.run() < 0.15
    await copy.run()
    copy.require_finished(copy.source.read_bytes())


async def test_collect_removes_nothing_on_the_strength_of_a_mixed_copy(copy_by):
    copy = await copy_by("collect")
    await copy.drop()
    patch(copy.source, 5000)
    expected = copy.source.read_bytes()
    with pytest.raises(AssertionError, match="two readings of it differ"):
        await copy.run()
    assert (copy.source.read_bytes(), read_tree(copy.here)) == (expected, {})
    await copy.run()
    copy.require_finished(expected)


@pytest.mark.parametrize("then", ["deleted", "edited", "checksum"])
async def test_sync_loses_nothing_on_the_strength_of_a_mixed_copy(copy_by, then):
    copy = await copy_by("sync down")
    await copy.drop()
    patch(copy.source, 5000)
    patch(copy.source, SIZE - 10)
    expected, local = copy.source.read_bytes(), copy.here / "big"
    await copy.run()
    assert local.read_bytes() not in (DATA, expected)
    if then != "checksum":
        local.unlink() if then == "deleted" else local.write_bytes(OTHER)
        with pytest.raises(AssertionError, match="changed during the run"):
            await copy.run()
    await copy.run(checksum=then == "checksum")
    assert local.read_bytes() == copy.source.read_bytes() == expected


async def test_a_kept_part_is_nobodys_file(copy_by, tmp_path):
    copy = await copy_by("push")
    await copy.drop()
    await copy.unit.plug()
    async with copy.unit.open() as handheld:
        assert await handheld.files.listdir("/d", restore=True) == []
        assert (await handheld.pull("/d", tmp_path / "pulled")).notes == []
        options = SyncOptions(resume=True)
        assert (await sync_folder(handheld, tmp_path / "synced", "/d", options)).changes == []
        await saving.back_up(handheld, tmp_path / "backups", registry=False)
    assert list(tmp_path.rglob("*.part")) == copy.parts
    assert await copy.run() < 0.15


@both_ways
async def test_a_part_expires(copy_by, way):
    copy = await copy_by(way)
    await copy.drop()
    await copy.unit.plug()
    copy.unit.write("/Temp/small", b"1")
    async with copy.unit.open() as handheld:
        for days, parts in (6, 1), (2, 0):
            make_older(*copy.parts, seconds=days * 86400)
            await handheld.pull("/Temp/small", copy.here)
            await handheld.push(copy.here / "small", "/d")
            assert len(copy.parts) == parts


@pytest.mark.parametrize("command", ["sync down", "sync up"])
async def test_sync_removes_the_part_of_a_file_that_has_gone(copy_by, command):
    copy = await copy_by(command)
    await copy.drop()
    copy.source.unlink()
    await copy.run(resume=False)
    assert copy.parts == []


@both_ways
async def test_a_kept_part_does_not_keep_its_folder_alive(copy_by, way):
    copy = await copy_by(way)
    await copy.unit.plug()
    copy.source.rename(saved := copy.here.with_name("saved"))
    here, there = (write_tree(folder / "sub", {}) for folder in (copy.here, copy.unit.path("/d")))
    async with copy.unit.open() as handheld:
        await sync_folder(handheld, copy.here, "/d")
        copy.unit.faults.drop(**copy.when())
        with pytest.raises(DeviceLost):
            if way == "push":
                await handheld.push(saved, "/d/sub")
            else:
                await handheld.pull(f"/Temp/{saved.rename(copy.unit.path('/Temp/big')).name}", here)
    assert len(copy.parts) == 1
    (here if way == "push" else there).rmdir()
    copy.command = "sync"
    await copy.run()
    assert not here.exists() and not there.exists()


@pytest.mark.parametrize("name", ["big", "another"])
async def test_a_kept_part_gives_way_on_a_full_handheld(copy_by, generation, name):
    copy = await copy_by("push", generation, capacity=SIZE * 3 // 2)
    await copy.drop()
    copy.source = write_tree(copy.here, {name: OTHER}) / name
    await copy.run()
    assert read_tree(copy.target_folder) == {name: OTHER}


async def test_a_kept_part_in_another_folder_gives_way_too(copy_by):
    copy = await copy_by("push", capacity=SIZE * 3 // 2)
    await copy.drop()
    await copy.unit.plug()
    async with copy.unit.open() as handheld:
        assert (await handheld.push(copy.source, "/Temp")).ok
    assert copy.parts == [] and copy.unit.read("/Temp/big") == DATA


@both_ways
async def test_the_advice_for_a_new_folder_works(copy_by, way):
    copy = await copy_by(way)
    source, target = ("/d", copy.here / "new") if way == "pull" else (copy.here, "/d/new")
    copy.unit.faults.drop(**copy.when())
    with pytest.raises(DeviceLost) as caught:
        async with copy.unit.open() as handheld:
            await getattr(handheld, way)(source, target)
    assert f"with {source}/. as the source" in caught.value.advice
    await copy.unit.plug()
    async with copy.unit.open() as handheld:
        assert (await getattr(handheld, way)(f"{source}/.", target, resume=True)).notes
    assert read_tree(copy.target_folder) == {"new": None, "new/big": DATA}


@both_ways
@pytest.mark.parametrize("edited", [None, "source", "target"])
async def test_continuing_skips_a_large_file_that_had_arrived(copy_by, way, edited):
    copy = await copy_by(way)
    write_tree(copy.source_folder, {"small": b"1"})
    source, target = ("/d/.", copy.here) if way == "pull" else (f"{copy.here}/.", "/d")
    copy._start = lambda handheld, more: getattr(handheld, way)(source, target, jobs=1, **more)
    await copy.drop(path="small")
    if edited:
        patch(getattr(copy, f"{edited}_folder") / "big", 5000, mtime=MTIME + 2)
    assert (await copy.run() < 0.02) == (not edited)
    assert copy.report.files == 2
    copy.require_finished(copy.source.read_bytes())
    assert await copy.run(resume=False) > 1


async def test_a_name_that_is_not_utf8_is_continued(copy_by, tmp_path):
    copy = Copy((await copy_by("pull")).unit, tmp_path / os.fsdecode(b"caf\xe9"), "pull")
    await copy.drop()
    assert await copy.run() < 0.15
