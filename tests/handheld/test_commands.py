"""The commands, through the real daemon."""

import asyncio
import os
from pathlib import Path

import pytest

from syncd.handheld.registry import FLUSH_ADVICE
from tests.support.daemons import PROGRAMS
from tests.support.handhelds import make_cab

APP = "HKLM/Software/App"


async def test_reg(dock, syncctl):
    unit = await dock()
    await syncctl("reg", "set", APP, "Größe", "0x10", "--type", "dword", env={"LANG": "C"})
    await syncctl("reg", "set", APP, "größe", "7")
    await syncctl("reg", "set", APP, "@", "\x1b[2J")
    assert unit.registry.get(APP, "Größe") == (4, b"\7\0\0\0")
    assert (await syncctl("reg", "get", APP)).out == "\\x1b[2J\n"
    listed = (await syncctl("reg", "list", APP, "--json")).json()
    assert {"name": "Größe", "type": "dword", "value": 7, "data_hex": "07000000"} in listed[
        "values"
    ]

    before = unit.registry.dump(APP)
    exported = (await syncctl("reg", "export", APP, env={"PYTHONIOENCODING": "ascii"})).out
    await syncctl("reg", "delete", APP)
    wrong = await syncctl("reg", "import", "-", input=exported + "oops", check=False)
    assert (wrong.code, unit.registry.dump(APP)) == (2, {}) and "line 7" in wrong.err
    imported = (await syncctl("reg", "import", "-", "--json", input=exported)).json()
    assert imported == {"keys": 1, "values": 2, "deletions": 0, "failures": []}
    assert unit.registry.dump(APP) == before


async def test_an_ansi_file_is_never_read_by_a_silent_guess(dock, syncctl, tmp_path):
    unit, file = await dock(), tmp_path / "a.reg"
    file.write_bytes(f'[{APP}]\n"a"="počet"'.encode("cp1250"))
    assert (await syncctl("reg", "import", file, check=False)).code == 2
    assert (await syncctl("reg", "import", file, "--encoding", "1250")).err == FLUSH_ADVICE + "\n"
    assert unit.registry.get(APP, "a") == (1, "počet\0".encode("utf-16-le"))


async def test_app_and_launch(dock, syncctl, tmp_path):
    unit = await dock("legacy")
    (tmp_path / "a.cab").write_bytes(make_cab("Maker App", {r"\Windows\app.exe": b"MZ"}))
    assert (await syncctl("app", "install", tmp_path / "a.cab")).out == "Installed Maker App\n"
    assert (await syncctl("app", "list", "--json")).json() == [{"name": "Maker App"}]
    await syncctl("launch", "-d", unit.info.label, "app.exe", "-x", "a b", "-d", "notes.txt")
    assert unit.programs.launched[-1] == ("app.exe", '-x "a b" -d notes.txt')
    await syncctl("launch", "app.exe", "-debug", "-h", "--json")
    assert unit.programs.launched[-1] == ("app.exe", "-debug -h --json")
    await syncctl("app", "remove", "maker app")
    assert not unit.path("Windows/app.exe").exists()


@pytest.mark.parametrize("remote", [False, True])
async def test_app_install_saves_the_data_that_it_replaces(dock, syncctl, tmp_path, remote):
    unit = await dock()
    files = {r"\Temp\app.exe": b"MZ", r"\Temp\stock.db": b"empty", r"\Temp\help.txt": b"same"}
    for path, data in {"app.exe": b"MZ old", "stock.db": b"a day", "help.txt": b"same"}.items():
        unit.write(f"/Temp/{path}", data)
    unit.write("/Temp/a.cab", make_cab("App", files))
    cab = ("--remote", "/Temp/a.cab") if remote else (unit.path("/Temp/a.cab"),)
    result = await syncctl("app", "install", "--json", *cab, env={"XDG_STATE_HOME": tmp_path})
    (saved,) = map(Path, result.json()["saved"])
    assert (saved.read_bytes(), unit.read("/Temp/stock.db")) == (b"a day", b"empty")
    assert f"stock.db is kept as {saved}" in result.err


async def test_several_cabs_are_installed_up_to_the_first_failure(dock, syncctl):
    unit = await dock()
    for name in "ab":
        unit.write(f"/{name}.cab", make_cab(name))
    cabs = ("/a.cab", "/missing.cab", "/b.cab")
    result = await syncctl("app", "install", "--remote", "--json", *cabs, check=False)
    assert (result.code, result.json()) == (
        1,
        [{"name": "a", "reinstalled": False, "saved": []}],
    )
    await syncctl("app", "install", unit.path("/a.cab"), unit.path("/b.cab"))
    assert unit.programs.installed() == ["a", "b"]


async def test_deleting_a_tree_asks_on_a_terminal(dock, bus):
    unit = await dock()
    for key in (APP, f"{APP}/A", f"{APP}/A/B"):
        unit.registry.set(key, "n", 4, bytes(4))
    command = [PROGRAMS / "syncctl", "--bus", bus.address, "reg", "delete", "-r", APP]
    for answer, code, keys_left in ((b"\n", 1, 3), (b"y\n", 0, 0)):
        ours, theirs = os.openpty()
        os.write(ours, answer)
        child = await asyncio.create_subprocess_exec(
            *command, stdin=theirs, stdout=theirs, stderr=theirs
        )
        assert (await child.wait(), len(unit.registry.dump(APP))) == (code, keys_left)
        assert b"with 2 subkeys and 3 values? [y/N]" in os.read(ours, 4096)
        os.close(ours)
        os.close(theirs)


async def test_status_and_clock(dock, syncctl):
    unit = await dock(capacity=2**24, storage_card=2**30)
    shown = (await syncctl("status")).out
    assert "16 MiB free of 16 MiB" in shown and "1 GiB free of 1 GiB" in shown
    unit.clock.offset = -3.5 * 86400
    assert "3 days" in (await syncctl("clock")).out
    reading = (await syncctl("clock", "--set", "--local", "--json", env={"TZ": "IST-5:30"})).json()
    assert abs(reading["offset_seconds"] - 19800) < 60 and abs(unit.clock.offset - 19800) < 60
    refused = await syncctl("clock", "--seconds", "1", "-d", unit.info.label, check=False)
    assert refused.code == 2 and "for accelerators" in refused.err


async def test_synce_sees_what_we_write_and_we_see_what_it_does(synce, dock, client, generation):
    unit = await dock(generation)
    (unit.folder.parent / "a.cab").write_bytes(make_cab("Maker App"))
    async with client.open_handheld(unit.info) as handheld:
        await handheld.registry.set(APP, "ours", "Größe")
        await handheld.programs.install(unit.folder.parent / "a.cab")
        assert "Größe" in (await synce("registry", "-r", "HKLM", "Software\\App", "ours")).out
        assert "Maker App" in (await synce("list-programs")).out
        await synce("registry", "-w", "-t", "dword", "HKLM", "Software\\App", "theirs", "42")
        assert (await handheld.registry.get(APP, "theirs")).content == 42


async def test_ls_h_by_itself_is_help(syncctl):
    assert (await syncctl("ls", "-h")).out == (await syncctl("ls", "--help")).out
