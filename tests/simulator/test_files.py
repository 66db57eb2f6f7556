"""The simulator refuses what a handheld refuses."""

import os

import pytest

from syncd.errors import DeviceLost
from syncd.simulator.store import COLD_BOOT_TIME
from syncd.wince.rapi import calls
from syncd.wince.win32 import (
    Access,
    Attribute,
    CallFailed,
    Disposition,
    Error,
    Share,
    from_filetime,
)

ALL_FIELDS = 0xFF


def reading(path, share=Share.READ):
    return calls.CreateFile(path, Access.READ, share, Disposition.OPEN_EXISTING)


def writing(path, disposition=Disposition.CREATE_ALWAYS):
    return calls.CreateFile(path, Access.WRITE, Share.NONE, disposition)


async def refusal(handheld, call):
    with pytest.raises(CallFailed) as caught:
        await handheld.session.call(call)
    return caught.value.code


async def listing(handheld, pattern, flags=ALL_FIELDS):
    entries = await handheld.session.call(calls.FindAllFiles(pattern, flags))
    return {entry.name: entry for entry in entries}


REFUSALS = [
    (reading(r"\Temp\none"), Error.FILE_NOT_FOUND),
    (reading(r"\None\none"), Error.PATH_NOT_FOUND),
    (reading(r"\Temp"), Error.ACCESS_DENIED),
    (reading(r"\Windows\coredll.dll"), Error.ACCESS_DENIED),
    (reading(r"\Temp\..\..\outside"), Error.INVALID_NAME),
    (reading(r"\Temp\link"), Error.ACCESS_DENIED),
    (reading(r"\.SYNCD-simulator\registry.json"), Error.ACCESS_DENIED),
    (writing(r"\TEMP\A.TXT", Disposition.CREATE_NEW), Error.FILE_EXISTS),
    (writing(r"\Temp\a.txt", 9), Error.INVALID_PARAMETER),
    (writing(r"\Temp\what?"), Error.INVALID_NAME),
    (writing("\\Temp\\\ud800"), Error.INVALID_NAME),
    (writing("\\Temp\\" + "x" * 254), Error.FILENAME_TOO_LONG),
    (writing(r"\Temp\fixed.txt"), Error.ACCESS_DENIED),
    (calls.DeleteFile(r"\Temp\fixed.txt"), Error.ACCESS_DENIED),
    (calls.DeleteFile(r"\Windows\copyrts.txt"), Error.ACCESS_DENIED),
    (calls.DeleteFile(r"\Temp"), Error.ACCESS_DENIED),
    (calls.MoveFile(r"\Temp\a.txt", r"\Temp\FIXED.txt"), Error.ALREADY_EXISTS),
    (calls.MoveFile(r"\Temp", r"\Storage Card\Temp"), Error.NOT_SAME_DEVICE),
    (calls.CopyFile(r"\Temp\fixed.txt", r"\Temp\a.txt", True), Error.FILE_EXISTS),
    (calls.CreateDirectory(r"\temp"), Error.ALREADY_EXISTS),
    (calls.RemoveDirectory(r"\Temp"), Error.DIR_NOT_EMPTY),
    (calls.RemoveDirectory(r"\Windows"), Error.DIR_NOT_EMPTY),
    (calls.RemoveDirectory(r"\Storage Card"), Error.ACCESS_DENIED),
    (calls.FindFirstFile(r"\My Documents\*"), Error.NO_MORE_FILES),
    (calls.FindFirstFile(r"\None\*"), Error.PATH_NOT_FOUND),
    (calls.ReadFile(77, 10), Error.INVALID_HANDLE),
]


async def test_refusals_have_their_codes_and_change_nothing(direct, generation, tmp_path):
    unit, handheld = await direct(generation, storage_card=2**20)
    unit.write("/Temp/a.txt", b"a")
    unit.write("/Temp/fixed.txt", b"fixed").chmod(0o444)
    unit.store.private.mkdir()
    (tmp_path / "outside").write_bytes(b"outside")
    unit.path("/Temp/link").symlink_to(tmp_path / "outside")

    assert [(call, await refusal(handheld, call)) for call, _ in REFUSALS] == REFUSALS
    assert list(await listing(handheld, r"\Temp\*")) == ["a.txt", "fixed.txt"]
    assert ".syncd-simulator" not in await listing(handheld, r"\*")
    assert (unit.read("/Temp/a.txt"), unit.read("/Temp/fixed.txt")) == (b"a", b"fixed")


@pytest.mark.parametrize("neighbours", [0, 100])
async def test_names_are_case_blind_and_keep_their_spelling(direct, neighbours):
    unit, handheld = await direct()
    for number in range(neighbours):
        unit.write(f"/Temp/{number}", b"")
    for name, data in (("Été.txt", b"1"), ("éTÉ.TXT", b"2"), ("maß", b"3"), ("MASS", b"4")):
        handle = await handheld.session.call(writing("\\temp\\" + name))
        await handheld.session.call(calls.WriteFile(handle, data))
        await handheld.session.call(calls.CloseHandle(handle))
    assert unit.read("/Temp/Été.txt") == b"2"

    await handheld.session.call(calls.MoveFile(r"\Temp\été.txt", r"\Temp\ÉTÉ.txt"))
    await handheld.session.call(calls.DeleteFile(r"\Temp\mass"))
    assert [name for name in await listing(handheld, r"\Temp\*") if not name.isdigit()] == [
        "maß",
        "ÉTÉ.txt",
    ]
    assert list(await listing(handheld, r"\Temp\é?é.*")) == ["ÉTÉ.txt"]
    assert await refusal(handheld, reading(r"\Temp\Mass")) == Error.FILE_NOT_FOUND


async def test_an_open_file_is_shared_only_as_its_opener_allows(direct, generation):
    unit, handheld = await direct(generation)
    unit.write("/Temp/a", b"a")
    async with unit.open() as other:
        handle = await other.session.call(reading(r"\Temp\a"))
        for call in (
            writing(r"\Temp\a"),
            reading(r"\Temp\a", Share.NONE),
            calls.DeleteFile(r"\Temp\a"),
            calls.MoveFile(r"\Temp", r"\Moved"),
        ):
            assert await refusal(handheld, call) == Error.SHARING_VIOLATION
        assert await refusal(handheld, calls.ReadFile(int(handle), 1)) == Error.INVALID_HANDLE
        assert await refusal(other, calls.WriteFile(handle, b"b")) == Error.ACCESS_DENIED
        assert await handheld.files.read_bytes(r"\Temp\a") == b"a"


@pytest.mark.parametrize("limit", ["capacity", "max_file_size"])
async def test_a_full_memory_takes_what_fits_and_leaves_the_card_alone(direct, generation, limit):
    unit, handheld = await direct(generation, storage_card=1000, **{limit: 100})
    handle = await handheld.session.call(writing(r"\Temp\a"))
    assert await handheld.session.call(calls.WriteFile(handle, bytes(150))) == 100
    assert await refusal(handheld, calls.WriteFile(handle, b"x")) == Error.DISK_FULL

    await handheld.files.write_bytes(r"\Storage Card\b", bytes(900))
    move = calls.MoveFile(r"\Storage Card\b", r"\Temp\b")
    assert await refusal(handheld, move) == Error.DISK_FULL
    assert unit.read("/Storage Card/b") == bytes(900)
    assert not unit.path("/Temp/b").exists()


async def test_listings_show_sizes_stamps_and_attributes(direct, generation):
    unit, handheld = await direct(generation, storage_card=2**20)
    os.truncate(unit.write("/Temp/huge", b""), 5 * 2**30)
    unit.write("/Temp/a", b"", mtime=1_000_000_001.7)
    unit.write("/Storage Card/a", b"", mtime=1_000_000_001.7)

    temp, card = await listing(handheld, r"\Temp\*"), await listing(handheld, r"\Storage Card\*")
    assert (temp["huge"].size_high, temp["huge"].size_low) == (1, 2**30)
    assert from_filetime(temp["a"].written) == 1_000_000_001
    assert from_filetime(card["a"].written) == 1_000_000_000
    root = await listing(handheld, r"\*")
    assert root["Storage Card"].attributes == Attribute.FOLDER | Attribute.TEMPORARY
    assert (await listing(handheld, r"\Windows\*"))["coredll.dll"].attributes & Attribute.IN_ROM
    assert "coredll.dll" not in await listing(handheld, r"\Windows\*", ALL_FIELDS | 0x8000)


async def test_seeking_in_a_file(direct, generation):
    unit, handheld = await direct(generation)
    call = handheld.session.call
    handle = await call(writing(r"\Temp\a"))
    await call(calls.WriteFile(handle, b"0123456789"))
    assert (await call(calls.SetFilePointer(handle, -4, os.SEEK_END))).low == 6
    await call(calls.WriteFile(handle, b"ab"))
    assert await call(calls.GetFileSize(handle)) == (10, 0)
    assert await refusal(handheld, calls.SetFilePointer(handle, -9, 1)) == Error.INVALID_PARAMETER
    assert unit.read("/Temp/a") == b"012345ab89"


async def test_policy_protects_system_files_and_keys(direct):
    _, handheld = await direct(restricted=True)
    assert await refusal(handheld, writing(r"\windows\new")) == Error.ACCESS_DENIED
    new_key = calls.RegCreateKeyEx(0x80000002, r"security\New")
    assert await refusal(handheld, new_key) == Error.ACCESS_DENIED
    await handheld.session.call(writing(r"\Temp\new"))


async def test_a_cold_boot_spares_the_card_and_destroys_nothing_on_the_host(direct, generation):
    unit, _ = await direct(generation, storage_card=2**20)
    unit.write("/My Documents/day.csv", b"measurements")
    unit.write("/Storage Card/kept", b"kept")
    unit.registry.set(r"HKLM\Software\App", "n", 4, bytes(4))

    await unit.cold_boot()

    async with unit.open() as handheld:
        assert await listing(handheld, r"\My Documents\*") == {}
        assert await handheld.files.read_bytes(r"\Storage Card\kept") == b"kept"
        await handheld.files.write_bytes(r"\Temp\new", b"new")
        written = (await listing(handheld, r"\Temp\*"))["new"].written
    assert 0 <= from_filetime(written) - COLD_BOOT_TIME < 120
    assert unit.registry.get(r"HKLM\Software\App", "n") is None
    assert [path.read_bytes() for path in unit.store.private.rglob("day.csv")] == [b"measurements"]


@pytest.mark.parametrize("after", [False, True])
async def test_a_link_dropped_at_a_call(direct, after):
    unit, handheld = await direct()
    unit.faults.drop(call="CreateDirectory", at=2, after=after)
    await handheld.session.call(calls.CreateDirectory(r"\One"))
    with pytest.raises(DeviceLost):
        await handheld.session.call(calls.CreateDirectory(r"\Two"))
    assert unit.path("/Two").exists() == after


async def test_an_odd_name_is_listed_and_can_be_read(direct):
    unit, handheld = await direct()
    unit.add_listed("/Temp", "../x", b"odd")
    assert list(await listing(handheld, r"\Temp\*")) == ["../x"]
    handle = await handheld.session.call(reading(r"\Temp\../x"))
    assert await handheld.session.call(calls.ReadFile(handle, 9)) == b"odd"
