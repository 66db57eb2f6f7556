"""The behaviours that owners and other clients report, seen through bare RAPI calls."""

import asyncio
import socket

import pytest

from syncd.errors import DeviceLost, ProtocolError
from syncd.wince.rapi import calls
from syncd.wince.win32 import Access, CallFailed, Disposition, Error, Share, to_filetime

SHARE_ALL = Share.READ | Share.WRITE
ROM_FILE = r"\Windows\copyrts.txt"


async def error_of(handheld, call):
    try:
        await handheld.session.call(call)
    except CallFailed as failure:
        return failure.code
    return None


def reading(path, share):
    return calls.CreateFile(path, Access.READ, share, Disposition.OPEN_EXISTING)


def writing(path, disposition):
    return calls.CreateFile(path, Access.WRITE, Share.NONE, disposition)


@pytest.mark.parametrize(
    ("path", "readable"), [(r"\cemail.vol", False), (r"\pim.vol", True), (r"\scan.log", True)]
)
async def test_a_file_that_is_open_for_writing(direct, path, readable):
    unit, handheld = await direct(open_logs=["/SCAN.log"])
    unit.write("/scan.log", b"1")
    assert await handheld.files.stat(path)
    refused = [
        reading(path, Share.READ),
        writing(path, Disposition.CREATE_ALWAYS),
        calls.DeleteFile(path),
        calls.MoveFile(path, r"\moved"),
    ]
    assert {await error_of(handheld, call) for call in refused} == {Error.SHARING_VIOLATION}
    assert (await error_of(handheld, reading(path, SHARE_ALL)) is None) == readable


@pytest.mark.parametrize("restricted", [False, True])
async def test_a_rom_file_is_shadowed_until_the_copy_is_deleted(direct, restricted):
    _, handheld = await direct(restricted=restricted)
    original = await handheld.files.read_bytes(ROM_FILE)
    assert await error_of(handheld, calls.MoveFile(ROM_FILE, r"\a")) == Error.ACCESS_DENIED
    create = writing(ROM_FILE, Disposition.CREATE_ALWAYS)
    if restricted:
        assert await error_of(handheld, create) == Error.ACCESS_DENIED
        return
    await handheld.session.call(calls.CloseHandle(await handheld.session.call(create)))
    assert [entry.size for entry in await handheld.files.glob("/Windows/*.txt")] == [0]
    await handheld.files.remove_file(ROM_FILE)
    assert await handheld.files.read_bytes(ROM_FILE) == original


async def test_shares_and_flash_survive_a_cold_boot(direct):
    unit, handheld = await direct(network_folder="connected", built_in_flash=2**20)
    assert await error_of(handheld, calls.GetDiskFreeSpaceEx(r"\Network"))
    files = [unit.write(f"/{top}/a", b"") for top in ("Network", "IPSM", "Temp")]
    await unit.cold_boot()
    assert [file.exists() for file in files] == [True, True, False]


@pytest.mark.parametrize(
    ("quirk", "error", "kept"),
    [
        ([], None, True),
        (["refuses-file-times"], Error.NOT_SUPPORTED, False),
        (["ignores-file-times"], None, False),
        (["close-sets-file-time"], None, False),
    ],
)
async def test_a_time_set_before_closing(direct, generation, quirk, error, kept):
    unit, handheld = await direct(generation, quirks=quirk)
    async with handheld.session.opened(writing(r"\a", Disposition.CREATE_NEW), "") as handle:
        await handheld.session.call(calls.WriteFile(handle, b"1"))
        setting = calls.SetFileTime(handle, written=to_filetime(10**9))
        assert await error_of(handheld, setting) == error
    assert (unit.path("/a").stat().st_mtime == 10**9) == kept


async def test_a_late_rapi_port_refuses_connections(dock):
    unit = await dock("legacy", rapi_delay=600)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((unit.info.address, unit.options.rapi_port))


@pytest.mark.parametrize("suspended", [False, True])
async def test_an_unflushed_registry_is_saved_only_by_a_suspend(direct, suspended):
    unit, handheld = await direct(quirks=["unflushed-registry"])
    await handheld.registry.set("HKLM/Software/App", "Port", 4)
    if suspended:
        unit.suspend()
    await unit.unplug()
    unit.boot()
    assert bool(unit.registry.get("HKLM/Software/App", "Port")) == suspended


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ("fail_on", CallFailed),
        ("stall_on", TimeoutError),
        ("hang_up_on", DeviceLost),
        ("short_reply_on", ProtocolError),
    ],
)
async def test_one_call_can_be_made_to_go_wrong(direct, generation, option, error, monkeypatch):
    monkeypatch.setattr("syncd.handheld.session._CANCEL_GRACE_SECONDS", 0)
    _, handheld = await direct(generation, **{option: {"GetSystemInfo"}})
    assert (await handheld.session.call(calls.GetVersionEx())).major
    with pytest.raises(error):
        async with asyncio.timeout(0.1 if error is TimeoutError else None):
            await handheld.session.call(calls.GetSystemInfo())


async def test_an_unknown_call_cannot_be_made_to_go_wrong(direct):
    with pytest.raises(ValueError, match="SetTime is not a RAPI call"):
        await direct(stall_on={"SetTime"})
