import asyncio
import struct
import zlib
from contextlib import suppress
from operator import attrgetter

import pytest
from cabarchive import CabArchive, CabFile
from hypothesis import given, settings
from hypothesis import strategies as st

from syncd.errors import InvalidInput, SyncdError, TimedOut
from syncd.handheld import cabinets, programs
from syncd.handheld.installed_files import (
    InstallUnconfirmed,
    locate,
    put_back_kept,
    save_data_files,
)
from syncd.simulator import file_calls
from syncd.simulator import programs as simulated
from syncd.wince.setup_files import USUAL_FOLDERS, read_manifest, unpack_cabinet
from syncd.wince.win32 import CallFailed
from tests.simulator.test_registry_and_programs import SETUP, cabinet_with
from tests.support.handhelds import make_cab
from tests.support.programs import needs

NAME = 'Müller & Söhne <"Scan">'
PROGRAM = r"\Program Files\Scan\scan.exe"


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def cab(tmp_path):
    path = tmp_path / "scan 1.0.CAB"
    path.write_bytes(make_cab(NAME, {PROGRAM: b"MZ"}))
    return path


def cab_of(name, data):
    archive = CabArchive()
    archive[name] = CabFile(data)
    return archive.save()


def manifest_in(cabinet):
    return read_manifest(unpack_cabinet(cabinet) or {})


async def test_launch_quotes_arguments_and_closes_its_handles(direct, generation):
    unit, handheld = await direct(generation)
    unit.write(PROGRAM, b"MZ")
    assert await handheld.programs.launch("/Program Files/Scan/scan.exe", ["/x", 'a "b"', ""])
    assert list(unit.programs.launched) == [(PROGRAM, '/x "a \\"b\\"" ""')]
    assert unit.calls["CloseHandle"] == 2
    with pytest.raises(CallFailed, match=r"cannot start none\.exe: not found"):
        await handheld.programs.launch("none.exe")


async def test_install_reinstall_and_remove(direct, generation, cab):
    unit, handheld = await direct(generation)
    before = await handheld.programs.installed()
    assert await handheld.programs.install(cab) == programs.Installation(NAME, False)
    assert unit.read(PROGRAM) == b"MZ"
    assert set(await handheld.programs.installed()) == {*before, NAME}
    assert (await handheld.programs.install(cab)).reinstalled
    assert list(unit.path("/Temp").iterdir()) == []
    assert await handheld.programs.remove(NAME.upper()) == NAME
    assert await handheld.programs.installed() == before
    assert not unit.path(PROGRAM).exists()
    with pytest.raises(SyncdError, match="is not installed"):
        await handheld.programs.remove(NAME)


async def test_an_installer_that_installs_nothing_is_a_failure(direct, cab, monkeypatch):
    monkeypatch.setattr(programs, "LISTING_LAG_SECONDS", 0.1)
    unit, handheld = await direct()
    monkeypatch.setattr(unit.programs, "_install", lambda _: None)
    with pytest.raises(programs.InstallFailed, match="is not listed"):
        await handheld.programs.install(cab)
    assert cab.exists() and list(unit.path("/Temp").iterdir()) == []


async def test_an_installer_that_waits_keeps_its_cab_until_the_next_install(direct, cab):
    unit, handheld = await direct()
    unit.programs.install_seconds = 3600
    with pytest.raises(TimedOut, match="not installed after"):
        await handheld.programs.install(cab, timeout=0.1)
    assert [path.name for path in unit.path("/Temp").glob("*/*")] == ["scan 1.0.cab"]
    unit.programs.install_seconds = 0
    await handheld.programs.install(cab.rename(cab.with_name("what?.cab")))
    assert list(unit.path("/Temp").iterdir()) == []


async def test_two_installs_take_turns(direct, cab):
    unit, first = await direct()
    other = cab.with_name("other.cab")
    other.write_bytes(make_cab("Other"))
    async with unit.open() as second:
        done = await asyncio.gather(first.programs.install(cab), second.programs.install(other))
    assert done == [programs.Installation(name, False) for name in (NAME, "Other")]


@pytest.mark.parametrize("mode", [0o644, 0o444])
async def test_a_cab_on_the_handheld_is_installed_and_kept(direct, cab, mode, monkeypatch):
    monkeypatch.setattr(programs, "LISTING_LAG_SECONDS", 0.05)
    unit, handheld = await direct(storage_card=2**20)
    unit.write("/Storage Card/scan.cab", cab.read_bytes()).chmod(mode)
    for reinstalled in (False, True):
        done = await handheld.programs.install_remote("/Storage Card/scan.cab")
        assert done == programs.Installation(NAME, reinstalled)
    assert unit.read("/Storage Card/scan.cab") == cab.read_bytes()
    assert list(unit.path("/Temp").iterdir()) == []
    unit.write("/bad.cab", b"MSCF")
    with pytest.raises(programs.InstallFailed):
        await handheld.programs.install_remote("/bad.cab")


@pytest.mark.parametrize(
    ("method", "arguments", "keywords"),
    [
        ("programs.launch", [None], {}),
        ("programs.launch", ["a.exe", [1]], {}),
        ("programs.launch", ["a.exe", 1], {}),
        ("programs.install", [3], {}),
        ("programs.install", [""], {}),
        ("programs.install", ["a.cab"], {"timeout": "5"}),
        ("programs.install_remote", [None], {}),
        ("programs.remove", [None], {}),
        ("programs.remove", ["App"], {"timeout": float("nan")}),
        ("registry.read", [None], {}),
        ("registry.get", ["HKLM/Ident", None], {}),
        ("registry.set", ["HKLM/Ident", "a", None], {}),
        ("registry.set", ["HKLM/Ident", "a", [1]], {}),
        ("registry.delete_key", [7], {}),
        ("registry.import_file", [None], {}),
        ("registry.export_file", ["HKLM", ""], {}),
        ("provision", [b"<xml/>"], {}),
    ],
)
async def test_a_wrong_argument_is_refused_before_any_call(direct, method, arguments, keywords):
    unit, handheld = await direct()
    with pytest.raises((TypeError, InvalidInput)):
        await attrgetter(method)(handheld)(*arguments, **keywords)
    assert unit.calls.total() == 0


async def test_a_program_that_stays_is_not_reported_as_removed(direct, cab):
    unit, handheld = await direct("legacy")
    await handheld.programs.install(cab)
    unit.programs.install_seconds = 3600
    with pytest.raises(TimedOut, match="still installed"):
        await handheld.programs.remove(NAME, timeout=0.1)


async def test_what_is_no_cab_never_reaches_the_handheld(direct, tmp_path):
    unit, handheld = await direct()
    (tmp_path / "setup.exe").write_bytes(b"MZ")
    for name, cause in [("setup.exe", "not a CAB"), ("none", "no such file"), ("", "regular")]:
        with pytest.raises(InvalidInput, match=cause):
            await handheld.programs.install(tmp_path / name)
    assert unit.calls.total() == 0


def older_cab(maker):
    control = b"MSCE" + bytes(80) + struct.pack("<4H", 100, 5, 105, len(maker) + 1) + bytes(8)
    return cab_of("0000Scan.000", control + b"Scan\0" + maker + b"\0")


def test_an_older_cab_names_its_program_in_its_control_file():
    assert manifest_in(older_cab(b"Acme")).names == {"Acme Scan"}


@pytest.mark.parametrize(
    ("maker", "code_page"), [("Müller", "cp1252"), ("Склад", "cp1251"), ("倉庫", "cp932")]
)
async def test_an_older_cab_s_name_is_the_listed_one_or_is_not_shown(
    direct, cab, monkeypatch, maker, code_page
):
    monkeypatch.setattr(programs, "LISTING_LAG_SECONDS", 0.05)
    unit, handheld = await direct("legacy")
    cab.write_bytes(older_cab(maker.encode(code_page)))
    unit.registry.set(r"HKLM\Software\Apps\Завод Scan", "Instl", 4, b"\1\0\0\0")
    with pytest.raises(programs.InstallFailed, match="no new program is listed"):
        await handheld.programs.install(cab)
    unit.registry.set(rf"HKLM\Software\Apps\{maker} Scan", "Instl", 4, b"\1\0\0\0")
    assert await handheld.programs.install(cab) == programs.Installation(f"{maker} Scan", True)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.sampled_from(["_setup.xml", "a.000"]), st.binary(), st.integers(0, 200), st.binary())
def test_any_bytes_give_a_name_or_none(member, content, at, patch):
    whole = make_cab()
    for data in (cab_of(member, content), whole[:at] + patch + whole[at + len(patch) :], patch):
        assert (found := manifest_in(data)) is None or found.names == {"Maker App"}


async def test_clearing_the_staging_folder_follows_no_name_out_of_it(direct, generation, cab):
    unit, handheld = await direct(generation)
    unit.write("/precious.txt", b"kept")
    unit.write("/Temp/.syncd-install/abandoned.cab", b"old")
    unit.add_listed("/Temp/.syncd-install", r"..\..\precious.txt")
    await handheld.programs.install(cab)
    assert unit.read("/precious.txt") == b"kept"
    assert not unit.path("/Temp/.syncd-install/abandoned.cab").exists()


def version(number, size=20_000):
    files = {r"%CE1%\Scan\scan.exe": bytes([number]) * size, r"%CE1%\Scan\help.txt": b"%d" % number}
    return make_cab(NAME, files, {(r"HKLM\Software\Scan", "Version"): str(number)})


@pytest.mark.parametrize("remote", [False, True])
async def test_an_upgrade_that_must_fail_leaves_the_old_version(direct, generation, cab, remote):
    unit, handheld = await direct(generation, capacity=200_000)

    async def install(data):
        if remote:
            unit.write("/scan.cab", data)
            return await handheld.programs.install_remote("/scan.cab")
        cab.write_bytes(data)
        return await handheld.programs.install(cab)

    await install(version(1))
    with pytest.raises(programs.InstallFailed, match=r"installing needs .* nothing was changed"):
        await install(version(2, size=300_000))
    with unit.held_open(PROGRAM), pytest.raises(programs.InstallFailed, match="exe is in use"):
        await install(version(2))
    assert (unit.read(PROGRAM), len(unit.programs.launched)) == (b"\1" * 20_000, 1)
    assert (await install(version(2))).reinstalled


@pytest.mark.parametrize(
    ("skipped", "fault"),
    [("files.put", r"\.(exe|txt) differs \(and 1 more"), ("registry.set_value", '"Version" in')],
)
async def test_an_installer_that_fails_in_silence_is_found_out(
    direct, cab, monkeypatch, skipped, fault
):
    unit, handheld = await direct()
    cab.write_bytes(version(1))
    await handheld.programs.install(cab)
    part, method = skipped.split(".")
    monkeypatch.setattr(getattr(unit.machine, part), method, lambda *_: None)
    cab.write_bytes(version(2))
    with pytest.raises(programs.InstallFailed, match=fault):
        await handheld.programs.install(cab)


def with_lzx(cabinet):
    """The same members as one stored block of LZX, laid out as [MS-CAB] and [MS-PATCH] say."""
    entries = data = b""
    for name, member in (members := unpack_cabinet(cabinet)).items():
        entries += struct.pack("<2I4H", len(member), len(data), 0, 33, 0, 0) + name.encode() + b"\0"
        data += member
    bits = 3 << 28 | len(data) << 4
    block = struct.pack("<2H3I", bits >> 16, bits & 0xFFFF, 1, 1, 1) + data + bytes(len(data) % 2)
    start = 44 + len(entries)
    size = start + 8 + len(block)
    header = struct.pack("<4s4xI4xI4x2B5H", b"MSCF", size, 44, 3, 1, 1, len(members), 0, 0, 0)
    folder = struct.pack("<I2H", start, 1, 15 << 8 | 3)
    return header + folder + entries + struct.pack("<I2H", 0, len(block), len(data)) + block


@needs("cabextract")
@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", ["lzx", "large"])
async def test_a_large_or_lzx_cab_is_checked_as_any_other(direct, cab, monkeypatch, kind, remote):
    unit, handheld = await direct()
    cab.write_bytes(version(1))
    await handheld.programs.install(cab)
    unit.write("/Program Files/Scan/help.txt", b"notes")
    if kind == "lzx":
        cab.write_bytes(with_lzx(version(2)))
        monkeypatch.setattr(simulated, "unpack_cabinet", lambda _: unpack_cabinet(version(2)))
    else:
        cab.write_bytes(version(2))
        monkeypatch.setattr(cabinets, "LARGEST_CAB_IN_MEMORY", 10)
    unit.write("/scan.cab", cab.read_bytes())
    installer = handheld.programs
    done = await (installer.install_remote("/scan.cab") if remote else installer.install(cab))
    assert [path.read_bytes() for path in done.saved] == [b"notes"]
    assert (done.reinstalled, unit.read(PROGRAM)) == (True, b"\2" * 20_000)


@pytest.mark.parametrize(
    ("obstacle", "words"),
    [
        ("no tool", "Install the package cabextract"),
        pytest.param("cut short", "it is damaged, or names no", marks=needs("cabextract")),
        pytest.param("too large", "more than the limit", marks=needs("cabextract")),
    ],
)
async def test_a_cab_that_cannot_be_read_is_refused(direct, cab, monkeypatch, obstacle, words):
    unit, handheld = await direct()
    cab.write_bytes(with_lzx(version(1))[: -100 if obstacle == "cut short" else None])
    if obstacle == "no tool":
        monkeypatch.setenv("PATH", str(cab.parent))
    if obstacle == "too large":
        monkeypatch.setattr(cabinets, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(programs.InstallFailed, match="nothing was changed") as refusal:
        await handheld.programs.install(cab)
    assert words in refusal.value.message + refusal.value.advice
    assert unit.calls.total() == 0


def of_zeros(members, folders=1):
    """All of its folders, and all of its members, share 32 MiB of data."""
    packed = b"CK" + zlib.compress(bytes(2**15), wbits=-15)
    blocks = (struct.pack("<I2H", 0, len(packed), 2**15) + packed) * 1024
    entries = b"".join(
        struct.pack("<2I4H", size, 0, 0, 33, 0, 0) + n + b"\0" for n, size in members
    )
    start = 36 + 8 * folders + len(entries)
    counts = (start + len(blocks), start - len(entries), 3, 1, folders, len(members), 0, 0, 0)
    header = struct.pack("<4s4xI4xI4x2B5H", b"MSCF", *counts)
    return header + struct.pack("<I2H", start, 1024, 1) * folders + entries + blocks


def test_a_small_cab_cannot_fill_the_memory():
    assert unpack_cabinet(of_zeros([(b"a", 3)])) == {"a": bytes(3)}
    assert unpack_cabinet(of_zeros([(b"a", 3)], folders=33)) is None
    assert unpack_cabinet(of_zeros([(b"%d" % n, 2**25) for n in range(33)])) is None


@needs("cabextract")
async def test_a_members_name_cannot_hide_the_size_of_the_next(tmp_path):
    members = [each for n in range(33) for each in ((b"\n0 | ", 0), (b"%d" % n, 2**25))]
    (tmp_path / "app.cab").write_bytes(of_zeros(members))
    with pytest.raises(programs.InstallFailed, match="more than the limit"):
        await cabinets.manifest_of(tmp_path / "app.cab")


def conditional(cabinet):
    """Every file and value of the CAB gives way to one that the handheld has."""
    archive = CabArchive(cabinet)
    setup = archive["_setup.xml"].buf
    setup = setup.replace(b'<parm name="Source"', b'<parm name="NoOverwrite"/><parm name="Source"')
    archive["_setup.xml"] = CabFile(setup.replace(b'name="Version"', b'nooverwrite="1" name="V"'))
    return archive.save()


@pytest.mark.parametrize(
    ("part", "replacement", "fault"),
    [
        ("files", lambda put: lambda *_: None, "is missing"),
        ("files", lambda put: lambda path, data: put(path, data[:100]), "exe differs"),
        ("registry", lambda put: lambda *given: given[1] == "V" or put(*given), '"V" in'),
    ],
)
async def test_what_is_conditional_must_arrive_where_it_was_missing(
    direct, cab, monkeypatch, part, replacement, fault
):
    unit, handheld = await direct()
    cab.write_bytes(conditional(version(1)))
    owner, method = getattr(unit.machine, part), {"files": "put", "registry": "set_value"}[part]
    monkeypatch.setattr(owner, method, replacement(getattr(owner, method)))
    with pytest.raises(programs.InstallFailed, match=fault):
        await handheld.programs.install(cab)


async def test_an_upgrade_that_replaces_no_executable_is_unconfirmed(direct, cab, monkeypatch):
    unit, handheld = await direct()
    cab.write_bytes(conditional(version(1)))
    await handheld.programs.install(cab)
    monkeypatch.setattr(unit.machine.files, "put", lambda *_: None)
    unit.write("/Program Files/Scan/help.txt", b"notes")
    assert (await handheld.programs.install(cab)).reinstalled
    cab.write_bytes(conditional(version(2)))
    with pytest.raises(InstallUnconfirmed, match="no executable is the CAB's"):
        await handheld.programs.install(cab)


async def test_a_folder_that_no_call_names_is_looked_for(direct, cab, monkeypatch):
    cab.write_bytes(make_cab("Chess", {r"%CE8%\scores.db": b"none"}))
    unit, handheld = await direct()
    await handheld.programs.install(cab)
    unit.write("/Program Files/Games/scores.db", b"won")
    (saved,) = (await handheld.programs.install(cab)).saved
    assert saved.read_bytes() == b"won"

    monkeypatch.setattr(simulated, "USUAL_FOLDERS", {"%CE8%": r"\Spiele"})
    cab.write_bytes(make_cab("Schach", {r"%CE8%\scores.db": b"none"}))
    unit, handheld = await direct()
    with pytest.raises(InstallUnconfirmed, match=r"scores\.db is unknown"):
        await handheld.programs.install(cab)
    unit.write("/Spiele/scores.db", b"won")
    with pytest.raises(programs.InstallFailed, match="nothing was changed"):
        await handheld.programs.install(cab)
    assert unit.read("/Spiele/scores.db") == b"won"


async def test_files_are_looked_for_where_this_handheld_puts_them(direct, cab, monkeypatch):
    monkeypatch.setitem(file_calls._SPECIAL_FOLDERS, 0x26, r"\Programme")
    monkeypatch.setattr(simulated, "USUAL_FOLDERS", USUAL_FOLDERS | {"%CE1%": r"\Programme"})
    unit, handheld = await direct()
    cab.write_bytes(version(3))
    assert (await handheld.programs.install(cab)).name == NAME
    assert unit.read("/Programme/Scan/help.txt") == b"3"

    on_card = r"\Storage Card\Scan"
    unit.registry.set(r"HKLM\Software\Apps\Acme Scan", "InstallDir", 1, on_card.encode("utf-16le"))
    located = await locate(handheld.session, manifest_in(cabinet_with(SETUP)))
    assert [file.path for file in located.files] == [on_card + r"\scan.exe"]


def control_file(data_name=b"stock.db"):
    """Laid out as cabextract's wince_cab_format.html says. Its wince_info reads the same."""

    def entry(layout, *numbers, data):
        return struct.pack(layout, *numbers, len(data)) + data

    texts = [b"%CE1%", b"Scan", b"Software", b"Acme"]
    sections = [
        [entry("<HH", number, data=text + b"\0") for number, text in enumerate(texts, 1)],
        [entry("<HH", 1, data=struct.pack("<3H", 1, 2, 0))],
        [
            entry("<HHHIH", 1, 1, 1, 0x40000002, data=b"scan.exe\0"),
            entry("<HHHIH", 2, 1, 2, 0x10, data=data_name + b"\0"),
        ],
        [entry("<HHHH", 1, 3, 0, data=struct.pack("<3H", 3, 4, 0))],
        [
            entry("<HHHIH", 1, 1, 0, 0x10001, data=b"Port\0\4\0\0\0"),
            entry("<HHHIH", 2, 1, 0, 0, data=b"\0depot\0"),
            entry("<HHHIH", 3, 1, 0, 0x10000, data=b"Codes\0EAN\0QR\0\0"),
            entry("<HHHIH", 4, 1, 0, 1, data=b"Key\0\xff\0"),
            entry("<HHHIH", 5, 1, 1, 0, data=b"Home\0%InstallDir%\0"),
            entry("<HHHIH", 6, 1, 0, 2, data=b"User\0nobody\0"),
        ],
        [],
    ]
    body, offsets = b"Scan\0Acme\0", []
    for section in sections:
        offsets.append(100 + len(body))
        body += b"".join(section)
    places = struct.pack("<6H6I8H", *map(len, sections), *offsets, 100, 5, 105, 5, 0, 0, 0, 0)
    return b"MSCE" + bytes(44) + places + body


def test_an_older_cab_lists_its_files_and_values_in_its_control_file():
    archive = CabArchive()
    for name, data in {"0000Scan.000": control_file(), "a.002": b"db", "b.001": b"MZ!"}.items():
        archive[name] = CabFile(data)
    manifest = manifest_in(archive.save())
    assert [(file.path, file.size, file.certain) for file in manifest.files] == [
        (r"%CE1%\Scan\scan.exe", 3, True),
        (r"%CE1%\Scan\stock.db", 2, False),
    ]
    assert {str(section.key) for section in manifest.values} == {
        r"HKEY_LOCAL_MACHINE\Software\Acme"
    }
    found = {each.name: each.value.content for one in manifest.values for each in one.assignments}
    assert found == {"Port": 4, "": "depot", "Codes": ["EAN", "QR"], "Key": b"\xff\0"}
    assert [name for _, name in manifest.other_values] == ["Home", "User"]


@pytest.mark.parametrize(("name", "code_page"), [("Склад.db", "cp1251"), ("倉庫.db", "cp932")])
async def test_a_data_file_is_saved_whatever_the_code_page_of_its_name(direct, name, code_page):
    unit, handheld = await direct("legacy")
    unit.write(f"/Program Files/Scan/{name}", b"counted")
    members = {"a.000": control_file(name.encode(code_page)), "a.001": b"MZ", "a.002": b"empty"}
    located = await locate(handheld.session, read_manifest(members))
    (saved,) = await save_data_files(handheld.files, located)
    assert (saved.name, saved.read_bytes()) == (name, b"counted")


@pytest.mark.parametrize("moves", range(1, 6))
async def test_a_drop_leaves_a_kept_file_where_the_next_install_looks(direct, moves):
    unit, handheld = await direct("legacy")
    unit.write("/Temp/site.ini", b"defaults"), unit.write("/Temp/site.ini.syncd-kept", b"work")
    manifest = manifest_in(make_cab("App", {r"\Temp\site.ini": b"defaults"}))
    located = await locate(handheld.session, manifest)
    unit.faults.drop(call="MoveFile", at=moves)
    with suppress(SyncdError):
        await put_back_kept(handheld.files, located)
    (work,) = (path for path in unit.path("/Temp").iterdir() if path.read_bytes() == b"work")
    assert work.name in ("site.ini", "site.ini.syncd-kept")
