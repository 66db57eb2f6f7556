"""Secrets are planted, and searched for in every encoding."""

import asyncio
import itertools
import socket
import time
import zipfile
from contextlib import closing
from dataclasses import replace
from uuid import UUID

import pytest

from syncd.models import Generation
from syncd.simulator import redaction
from syncd.simulator.pseudonyms import Pseudonyms
from syncd.simulator.redaction import kept_arguments, kept_reply, read_reply
from syncd.simulator.reports import read_report
from syncd.wince import handshake
from syncd.wince.databases import Database, Property, Record, ValueType
from syncd.wince.handshake import words
from syncd.wince.rapi import calls, codec
from syncd.wince.rapi.results import FindData
from syncd.wince.win32 import Find
from tests.support.reports import leaked
from tests.wince.test_rapi import EXCHANGES, recorded

SECRET = "Tr0ub4dor-horse"


async def test_no_command_records_a_secret(dock, generation, syncctl, tmp_path):
    password, user, owner = "correct-battery", "wilhelmina", "Quentin_Blake"
    unit = await dock(generation, name=owner, password=password)
    await syncctl("unlock", "--password-stdin", "--record", tmp_path / "0.zip", input=password)
    unit.write(f"/My Documents/{user}/{unit.info.guid or owner}.txt", SECRET.encode())
    unit.write("/My Documents/.syncd-old-notes", SECRET.encode())
    unit.registry.set("HKLM/Software/Partners/P1", "PName", 1, SECRET.encode("utf-16-le"))
    contact = Record(1, (Property(0x3A06, ValueType.TEXT, SECRET),))
    unit.machine.databases.add(Database("Contacts Database", records=(contact,)))
    (tmp_path / "note").write_text(SECRET)
    (tmp_path / "settings.xml").write_text(
        '<wap-provisioningdoc><characteristic type="Registry"><characteristic type="HKCU\\A">'
        f'<parm name="key" value="{SECRET}"/></characteristic></characteristic>'
        "</wap-provisioningdoc>"
    )
    commands = [
        ("backup", "saved"),
        ("push", "note", "/Temp"),
        ("reg set", "HKCU/A", "pin", SECRET),
        ("launch", "/Temp/note", SECRET),
        ("provision", "settings.xml"),
    ]
    options = {"env": {"USER": user}, "cwd": tmp_path, "check": False}
    for number, (name, *arguments) in enumerate(commands, 1):
        await syncctl(*name.split(), "--record", f"{number}.zip", *arguments, **options)
    await syncctl("report", "report.zip", **options)
    assert {"RegSetValueEx", "CreateProcess", "ProcessConfig", "ReadFile"} <= set(unit.calls)

    secrets = [SECRET, password, user, owner, str(tmp_path), unit.info.address]
    secrets += [each.to_bytes(4, "little") for each in unit.info.partner_ids if each]
    if guid := unit.info.guid:
        secrets += [guid, UUID(guid).bytes, UUID(guid).bytes_le]
    files = sorted(tmp_path.glob("*.zip"))
    assert [leaked(file, secrets) for file in files] == [[]] * 7
    # The search does find what a report holds.
    assert leaked(files[1], ["My Documents"])
    (member,) = zipfile.ZipFile(files[1]).infolist()
    assert (member.date_time[0], member.extra, member.comment) == (1980, b"", b"")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_an_odd_reply_carries_nothing_out_and_ends_in_the_same_way(encoding):
    secret = SECRET.encode(encoding)
    for generation, call, _, frame in map(recorded, EXCHANGES):
        good = frame[4:]
        for body in (secret * 40, good + secret, good[:-1], good[:4] + secret * 40):
            outcome, kept = kept_reply(generation, call, body, str, is_own=True)
            assert outcome == read_reply(generation, call, kept)[0]
            # The word that is taken for a length stays, since the error shows it.
            assert not any(secret[at : at + 8] in kept for at in range(len(secret) - 7)), call


@pytest.mark.parametrize(
    ("call", "body"),
    [
        (calls.RegQueryValueEx(1, "PIN", 65536), words(0, 0, 4, 7391)),
        (calls.ReadFile(1, 8192), words(0, 1, 73917391) + b"and so on"),
    ],
)
def test_contents_that_are_taken_for_a_length_are_not_kept(call, body):
    outcome, kept = kept_reply(Generation.MODERN, call, body, str, is_own=False)
    assert outcome.startswith("malformed: 4,294,967,295 bytes were due")
    assert set(kept) <= {0, 1, 255}


def test_a_call_that_is_not_listed_keeps_nothing(monkeypatch):
    monkeypatch.delitem(redaction._RESULTS, calls.GetSpecialFolderPath)
    monkeypatch.delitem(redaction._RESULTS, calls.DeleteFile)
    body = words(0, len(SECRET)) + SECRET.encode("utf-16-le")
    outcome, kept = kept_reply(
        Generation.MODERN, calls.GetSpecialFolderPath(1), body, str, is_own=False
    )
    assert (outcome, kept[8:]) == ("", bytes(2 * len(SECRET)))
    assert kept_arguments(calls.DeleteFile(SECRET), str) == {}


def test_a_handshake_keeps_its_unknown_numbers_and_no_stray_bytes():
    real = handshake.Identity("Owner", "PocketPC", "X51", 5, 1, 195, 2577, (7, 8), UUID(int=9))
    other = replace(real, name="Handheld-1", partner_ids=(1, 2), guid=UUID(int=3))
    legacy = bytearray(handshake.encode_legacy_info(real) + SECRET.encode())
    legacy[12:14] = b"??"
    kept = handshake.disguise_legacy_info(bytes(legacy), other)
    assert handshake.parse_legacy_info(kept) == replace(other, guid=None) and kept[12:14] == b"??"
    kept += handshake.disguise_modern_info(
        handshake.encode_modern_info(real) + SECRET.encode(), other
    )
    assert SECRET.encode() not in kept and "Owner".encode("utf-16-le") not in kept


@pytest.mark.parametrize(
    ("message", "private"),
    [
        ("cannot load /home/ann/Top Secret/libx.so: no such file", "Secret"),
        ("cannot reach unix:path=/run/user/1000/bus", "1000"),
        ("cannot reach tcp:host=lab.example,port=4", "lab"),
        ("no handheld has dialled 10.20.30.40.", "20.30"),
        ("it came from fe80::1c2d:3e4f", "3e4f"),
        ("enx0013e0aabbcc has its address", "aabbcc"),
        ("GPU-e7f34ea0-114a-0d8c-23c0-b0b597e891a3 is lost", "114a"),
        ("the licence server on WARDROBE is down", "WARDROBE"),
        ("dev3 was lost at 2027-01-02 12:00:00 CET, while jdoe held it", "jdoe"),
        ("printed: licence 77-AB41 of Initech has expired at flex.initech.example", "nitech"),
        ("cannot load /etc/opt/Merger/libx.so", "Merger"),
        ("USB 1-2 0bb4:0b0c Quentin's phone", "Quentin"),
        ("/etc/OpenCL/vendors/wardrobe.icd", "wardrobe"),
    ],
)
def test_a_message_loses_what_is_private(message, private, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "wardrobe.example")
    pseudonyms = Pseudonyms()
    assert private not in pseudonyms.in_message(message) == pseudonyms.in_message(message)


OWNED = handshake.Identity("Quentin_Blake", "PocketPC", "X51", 5, 1, 195, 2577, (0x51525354,))
MODERN_INFO = handshake.encode_modern_info(
    replace(OWNED, guid=UUID(bytes=b"serial-number-77"), password_key=0x61626364)
)
LEGACY_INFO = handshake.encode_legacy_info(OWNED)


@pytest.mark.parametrize(
    ("kind", "sent", "cause"),
    [
        ("modern", words(0, 4, len(MODERN_INFO) - 1) + MODERN_INFO[:-1], "is cut short"),
        ("modern", words(0, 4, len(MODERN_INFO) + 9) + MODERN_INFO, "it hung up"),
        ("modern", words(0, 11), "0xb where a greeting belongs"),
        ("modern", words(0x4321), "neither a greeting nor a session"),
        ("legacy", words(0x61626364, 56) + LEGACY_INFO[:56], "points at text outside itself"),
    ],
    ids=["short", "unfinished", "odd word", "odd start", "legacy"],
)
async def test_a_failed_handshake_is_replayed(
    kind, sent, cause, daemon, syncctl, replayed, tmp_path
):
    reader, writer = await asyncio.open_connection(
        "127.0.0.1", getattr(daemon.link, f"{kind}_port")
    )
    with closing(writer):
        writer.write(sent)
        writer.write_eof()
        await reader.read()
    await syncctl("report", file := tmp_path / "r.zip")
    (dial,) = read_report(file).failed_dials
    assert cause in dial.cause and len(dial.heard_hex) == 2 * len(sent)
    assert leaked(file, ["Quentin", b"serial-num", b"dcba", b"TSRQ"]) == []
    assert cause in (await replayed(file, "doctor"))[0].out


def test_a_message_keeps_what_a_maintainer_needs():
    message = "/usr/lib/libcuda.so.1 on 0000:06:00.0 crashed with SIGSEGV: Permission denied"
    kept = "libcuda.so.1, 0000:06:00.0, SIGSEGV, Permission denied"
    assert Pseudonyms().in_message(message) == kept


def test_what_is_kept_of_a_malformed_reply_does_not_depend_on_the_clock(monkeypatch):
    call = calls.FindAllFiles("*", Find.NAME)
    entries = [FindData(f"{SECRET}{number}") for number in range(30)]
    body = codec.encode_reply(Generation.MODERN, call, entries)[4:-1]
    monkeypatch.setattr(time, "monotonic", itertools.count(step=60).__next__)
    outcome, kept = kept_reply(Generation.MODERN, call, body, str, is_own=False)
    assert outcome == read_reply(Generation.MODERN, call, kept)[0] and b"T\0r" not in kept


async def test_a_file_named_after_another_handheld_is_renamed(dock, syncctl, tmp_path):
    await dock(name="Quentin_Blake")
    (unit := await dock()).write("/Temp/from Quentin_Blake.txt", b"")
    await syncctl("ls", "-d", unit.info.path, "--record", tmp_path / "r.zip", "/Temp")
    assert leaked(tmp_path / "r.zip", ["Quentin_Blake", "from Handheld"]) == ["from Handheld"]


async def test_findings_and_problems_name_no_folder_or_other_handheld(
    start_daemon, dock_at, syncctl, open_folder, tmp_path
):
    (vendors := open_folder / "Merger Plans").mkdir()
    (vendors / "odd.icd").write_text(f"{vendors}/libmissing.so")
    variables = {"OCL_ICD_VENDORS": str(vendors)}
    daemon = await start_daemon(env=variables, accelerators=True)
    await dock_at(daemon=daemon, name="Quentin_Blake")
    chosen = await dock_at(daemon=daemon, name="Chosen_One")
    await syncctl("report", "-d", chosen.info.path, file := tmp_path / "r.zip", env=variables)
    assert read_report(file).problems[0].kind == "driver"
    assert leaked(file, ["Merger Plans", str(open_folder), "Quentin_Blake", "Chosen_One"]) == []
