"""What real handhelds are reported to do: open files, ROM, `\\Network` and file times."""

import os
from contextlib import closing

import pytest

from syncd.errors import DeviceLost
from syncd.wince.win32 import Access, CallFailed, Disposition, Error, Share
from tests.handheld.trees import read_tree, write_tree

ROM_FILE = "/Windows/copyrts.txt"
MTIME = 1_200_000_000


def open_as_a_logger(unit, path):
    mode = (Access.WRITE, Share.READ, Disposition.OPEN_EXISTING)
    return closing(unit.machine.files.open(path, *mode))


async def test_a_growing_log_is_pulled_with_a_warning(direct, generation, tmp_path):
    unit, handheld = await direct(generation)
    log = unit.write("/Temp/log", b"one\n")
    unit.faults.run(lambda: log.write_bytes(b"one\ntwo\n"), call="CreateFile")
    unit.faults.run(lambda: log.write_bytes(b"one\ntwo\nthree\n"), call="ReadFile")
    with open_as_a_logger(unit, "/Temp/log"):
        report = await handheld.pull("/Temp/log", tmp_path)
        with pytest.raises(CallFailed, match="in use"):
            await handheld.files.read_bytes("/Temp/log")
    assert (report.ok, report.bytes, (tmp_path / "log").read_bytes()) == (True, 8, b"one\ntwo\n")
    assert "is open for writing" in report.notes[0]


async def test_an_open_file_that_is_edited_while_it_is_read_is_never_mixed(direct, tmp_path):
    unit, handheld = await direct()
    table = unit.write("/Temp/table", b"a" * 100_000)
    target = write_tree(tmp_path / "copy", {"table": b"old"})
    unit.faults.run(lambda: table.write_bytes(b"b" * 100_000), call="ReadFile", at=2)
    with open_as_a_logger(unit, "/Temp/table"):
        (failure,) = (await handheld.pull("/Temp/table", target)).failures
    assert "changed during the copy" in failure.message
    assert read_tree(target) == {"table": b"old"}


async def test_a_file_that_never_opens_fails_only_if_it_is_named(direct, tmp_path):
    _, handheld = await direct(system_files=True)
    target = write_tree(tmp_path / "copy", {})
    report = await handheld.pull("/*.vol", target)
    assert (report.ok, report.files, list(read_tree(target))) == (True, 1, ["pim.vol"])
    assert any("cemail.vol" in note for note in report.notes)
    (failure,) = (await handheld.pull("/cemail.vol", target)).failures
    assert "never be copied" in failure.advice


@pytest.mark.parametrize("source", ["/", "/*", "/*/*"])
async def test_network_shares_are_pulled_only_by_name(direct, tmp_path, source):
    unit, handheld = await direct(network_folder="connected")
    unit.write("/Network/share/plan", b"theirs")
    unit.write("/Temp/a", b"ours")
    target = write_tree(tmp_path / "copy", {})
    await handheld.pull(source, target)
    assert {b"ours", b"theirs"} & set(read_tree(target).values()) == {b"ours"}
    assert (await handheld.pull("/network", target)).ok
    assert read_tree(target)["Network/share/plan"] == b"theirs"


@pytest.mark.parametrize("copies", [True, False], ids=["CopyFile works", "CopyFile is refused"])
async def test_a_rom_file_is_hidden_by_a_push_and_uncovered_by_rm(
    direct, generation, tmp_path, copies
):
    unit, handheld = await direct(generation)
    original = await handheld.files.read_bytes(ROM_FILE)
    if not copies:
        unit.faults.fail(Error.ACCESS_DENIED, call="CopyFile", times=None)
    for content in (b"first", b"second"):
        (tmp_path / "new").write_bytes(content)
        assert (await handheld.push(tmp_path / "new", ROM_FILE)).ok
        assert read_tree(unit.path("/Windows"))["copyrts.txt"] == content
        assert not list(unit.path("/Windows").glob(".syncd*"))
    await handheld.files.remove_file(ROM_FILE)
    assert await handheld.files.read_bytes(ROM_FILE) == original


async def test_a_failed_copy_over_rom_uncovers_the_original(direct):
    unit, handheld = await direct()
    unit.faults.fail(Error.ACCESS_DENIED, call="CopyFile")
    unit.faults.fail(Error.DISK_FULL, call="WriteFile", path="copyrts")
    with pytest.raises(CallFailed, match="no space"):
        await handheld.files.write_bytes(ROM_FILE, b"new")
    assert (await handheld.files.stat(ROM_FILE)).in_rom


async def test_a_copy_that_hid_a_rom_file_returns_after_an_unplug(direct):
    unit, handheld = await direct()
    await handheld.files.write_bytes(ROM_FILE, b"first")
    unit.faults.drop(call="CopyFile")
    with pytest.raises(DeviceLost):
        await handheld.files.write_bytes(ROM_FILE, b"second")
    await unit.plug()
    async with unit.open() as handheld:
        await handheld.files.recover("/Windows")
        assert await handheld.files.read_bytes(ROM_FILE) == b"first"


async def test_a_search_that_fails_with_no_error_code_is_checked(direct, generation):
    unit, handheld = await direct(generation, quirks={"find-gives-no-error"})
    write_tree(unit.path("/d"), {"empty": None, "a": b""})
    assert await handheld.files.listdir("/d/empty") == await handheld.files.glob("/d/*.x") == []
    assert await handheld.files.stat("/d/missing") is None
    with pytest.raises(CallFailed, match="no such folder"):
        await handheld.files.listdir("/d/missing")
    unit.faults.fail(0, call="FindAllFiles")
    unit.faults.fail(0, call="FindFirstFile")
    with pytest.raises(CallFailed, match="no reason"):
        await handheld.files.stat("/d/a")


@pytest.mark.parametrize(
    ("quirks", "kept", "opens"),
    [
        (set(), True, 6),
        ({"close-sets-file-time"}, True, 12),
        ({"refuses-file-times"}, False, 7),
        ({"ignores-file-times"}, False, 8),
    ],
)
async def test_a_legacy_handheld_keeps_mtimes_if_it_can(direct, tmp_path, quirks, kept, opens):
    unit, handheld = await direct("legacy", quirks=quirks)
    job = write_tree(tmp_path / "job", dict.fromkeys("abcde", b"x"))
    for file in job.iterdir():
        os.utime(file, (MTIME, MTIME))
    report = await handheld.push(job, "/Temp", jobs=1)
    assert (report.ok, report.notes, unit.calls["CreateFile"]) == (True, [], opens)
    assert {entry.modified == MTIME for entry in await handheld.files.listdir("/Temp/job")} == {
        kept
    }


async def test_pulling_everything_notes_the_rom_modules(direct, generation, tmp_path):
    _, handheld = await direct(generation)
    report = await handheld.pull("/", tmp_path / "all")
    assert report.ok and any("ROM modules in \\Windows" in note for note in report.notes)
    assert [path.name for path in (tmp_path / "all/Windows").glob("*.*")] == ["copyrts.txt"]
    assert not (await handheld.pull("/Windows/pword.exe", tmp_path)).ok
