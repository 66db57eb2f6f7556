"""The RAPI codec against recorded exchanges.

The requests in rapi-exchanges.json are the bytes that SynCE's library sent. The replies were made
up, and `result` is what that library parsed from them; none was captured from hardware.
"""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from syncd.errors import InvalidInput, NotSupported, ProtocolError, SyncdError
from syncd.models import Generation
from syncd.wince.databases import Property, ValueType
from syncd.wince.rapi import calls, codec, results
from syncd.wince.rapi.codec import layouts
from syncd.wince.rapi.forms import words
from syncd.wince.win32 import CallFailed, Error, from_filetime, to_filetime

LEGACY, MODERN = Generation.LEGACY, Generation.MODERN
EXCHANGES = json.loads(Path(__file__).with_name("rapi-exchanges.json").read_text())

each_exchange = pytest.mark.parametrize(
    "exchange", EXCHANGES, ids=lambda exchange: f"{exchange['generation']}-{exchange['call']}"
)


def recorded(exchange):
    """Its generation, its call, its request and its reply."""
    arguments = dict(exchange["arguments"])
    arguments.pop("template", None)
    if "data_hex" in arguments:
        arguments["data"] = bytes.fromhex(arguments.pop("data_hex"))
    if "class" in arguments:
        arguments["key_class"] = arguments.pop("class")
    if "sort" in arguments:
        arguments["sort_orders"] = tuple(map(tuple, arguments.pop("sort")))
    if "properties" in arguments:
        arguments["properties"] = properties(arguments)
    return (
        {1: LEGACY, 2: MODERN}[exchange["generation"]],
        getattr(calls, exchange["call"].removeprefix("Ce"))(**arguments),
        bytes.fromhex(exchange["request_hex"]),
        bytes.fromhex(exchange["reply_hex"]),
    )


def stated_error(exchange):
    result = exchange["result"]
    return result["return"] if exchange["call"].startswith("CeReg") else result.get("last_error")


def find_data(entry):
    return results.FindData(**entry)


def value(stated):
    data = bytes.fromhex(stated.get("data_hex", ""))
    size = stated.get("size", len(data))
    return results.Value(stated["type"], data, size, stated.get("name", ""))


def properties(stated):
    return tuple(
        Property(*divmod(key, 2**16), bytes.fromhex(it) if key % 2**16 == ValueType.BLOB else it)
        for key, it in stated["properties"]
    )


def database_info(stated):
    fields = {name: stated[name] for name in results.DatabaseInfo._fields if name in stated}
    assert fields.pop("sort_orders") == 0
    return results.DatabaseInfo(**fields)


STATED_RESULTS = {
    calls.FindAllDatabases: lambda stated: tuple(map(database_info, stated["entries"])),
    calls.FindFirstDatabase: lambda stated: stated["return"],
    calls.FindNextDatabase: lambda stated: stated["return"],
    calls.OidGetInfo: database_info,
    calls.CreateDatabase: lambda stated: stated["return"],
    calls.OpenDatabase: lambda stated: (stated["return"], stated.get("oid", 0)),
    calls.ReadRecordProps: lambda stated: (stated["return"], properties(stated)),
    calls.WriteRecordProps: lambda stated: stated["return"],
    calls.CreateFile: lambda stated: stated["return"],
    calls.GetFileAttributes: lambda stated: stated["return"],
    calls.ReadFile: lambda stated: bytes.fromhex(stated["data_hex"]),
    calls.WriteFile: lambda stated: stated["written"],
    calls.SetFilePointer: lambda stated: (stated["return"], stated.get("high")),
    calls.GetFileSize: lambda stated: (stated["return"], stated.get("high")),
    calls.GetSpecialFolderPath: lambda stated: stated["path"],
    calls.FindFirstFile: lambda stated: (stated["return"], find_data(stated["entry"])),
    calls.FindNextFile: lambda stated: find_data(stated["entry"]),
    calls.FindAllFiles: lambda stated: [find_data(entry) for entry in stated["entries"]],
    calls.ProcessConfig: lambda stated: results.ConfigReply(0, stated["xml"]),
    calls.RegOpenKeyEx: lambda stated: stated["key"],
    calls.RegEnumKeyEx: lambda stated: stated["name"],
    calls.RegQueryValueEx: value,
    calls.RegEnumValue: value,
}


@each_exchange
def test_a_request_equals_the_recorded_bytes_and_reads_back(exchange):
    generation, call, request, _ = recorded(exchange)
    assert codec.encode_request(generation, call) == request
    assert codec.decode_request(generation, request[4:]) == call


@each_exchange
def test_a_reply_parses_to_the_stated_result_and_writes_back(exchange):
    generation, call, _, reply = recorded(exchange)
    stated = exchange["result"]
    if code := stated_error(exchange):
        with pytest.raises(CallFailed) as failure:
            codec.decode_reply(generation, call, reply[4:])
        assert failure.value.code == code
        assert codec.encode_failure(generation, call, code) == reply
        return
    result = codec.decode_reply(generation, call, reply[4:])
    if type(call) in STATED_RESULTS:
        assert result == STATED_RESULTS[type(call)](stated)
    elif fields := {name: stated[name] for name in stated if name != "return"}:
        assert {name: getattr(result, name) for name in fields} == fields
    else:
        assert result is None
    assert codec.encode_reply(generation, call, result) == reply
    assert codec.decode_reply(generation, call, reply[4:] + b"trailing") == result


def test_every_layout_has_a_recorded_exchange():
    witnessed = {(generation, type(call)) for generation, call, _, _ in map(recorded, EXCHANGES)}
    known = {(generation, call) for generation in Generation for call in layouts(generation)}
    # SynCE cannot parse the reply to the first, and lacks the next two, which are tested below.
    # The last was not recorded; test_databases.py compares it with SynCE's structure.
    assert known - witnessed == {
        (LEGACY, calls.SetFileTime),
        (LEGACY, calls.SetDatabaseInfo),
    }


@pytest.mark.parametrize("generation", Generation)
def test_every_failure_reads_back_as_one(generation):
    has_no_way_to_fail = {
        calls.FindAllDatabases,
        calls.SyncTimeToPc,
        *([calls.FindAllFiles] * (generation == LEGACY)),
    }
    for found, call, _, _ in map(recorded, EXCHANGES):
        if found == generation and type(call) not in has_no_way_to_fail:
            for failed in (call, None):
                if (generation, type(call), failed) == (MODERN, calls.GetSystemPowerStatusEx, None):
                    continue
                with pytest.raises(CallFailed):
                    codec.decode_reply(generation, call, codec.encode_failure(found, failed, 5)[4:])


def test_a_failure_may_stop_after_its_error_word():
    with pytest.raises(CallFailed, match="in use") as failure:
        codec.decode_reply(MODERN, calls.ReadFile(1, 16), words(32))
    assert failure.value.code == Error.SHARING_VIOLATION


def test_a_stale_last_error_does_not_spoil_a_success():
    assert codec.decode_reply(MODERN, calls.CreateFile("\\a", 0, 0, 2), words(183, 7)) == 7


def test_a_legacy_status_carries_an_hresult():
    call = calls.DeleteFile("\\a")
    with pytest.raises(CallFailed, match="access denied"):
        codec.decode_reply(LEGACY, call, words(1, 0x80070005))
    assert codec.decode_reply(LEGACY, call, words(1, 0, 0, 1)) is None


def test_legacy_data_that_fills_its_room_is_cut_to_size():
    reply = words(0, 0, 0, 1, 4, 1, 3, 1, 8, 1) + b"abcdefgh" + words(1, 4, 1, 3)
    assert codec.decode_reply(LEGACY, calls.RegQueryValueEx(1, "v", 8), reply).data == b"abc"


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        (calls.ReadFile(1, 16), words(0, 1, 2**32 - 1)),
        (calls.FindAllFiles("\\*", 0), words(0, 1, 2**32 - 1)),
        (calls.FindAllFiles("\\*", 0x80), words(0, 1, 2, 4) + b"a\0\0\0"),
        (calls.FindAllFiles("\\*", 0x80), words(0, 1, 1, 600) + b"a\0" * 300),
        (calls.FindNextFile(1), words(0, 1, 640) + b"a\0" * 320),
        (calls.DeleteFile("\\a"), b""),
    ],
)
def test_lengths_from_the_handheld_are_bounded(call, reply):
    with pytest.raises(ProtocolError):
        codec.decode_reply(MODERN, call, reply)


@pytest.mark.parametrize("generation", Generation)
@pytest.mark.parametrize("name", ["測量.csv", "🙂", "odd\ud800"])
def test_any_name_survives_a_listing(generation, name):
    call, entries = calls.FindAllFiles("\\*", 0xFF), [results.FindData(name, size_high=1)]
    reply = codec.encode_reply(generation, call, entries)
    assert codec.decode_reply(generation, call, reply[4:]) == entries


def test_legacy_file_times_are_laid_out_as_classicsync_sends_them():
    time = words(1, 8, 1, 0x55667788, 0x11223344)
    setting = calls.SetFileTime(7, written=0x1122334455667788)
    assert codec.encode_request(LEGACY, setting) == words(36, 0x3A, 7, 0, 0) + time


def test_what_cannot_be_sent_is_refused():
    with pytest.raises(NotSupported, match="legacy handheld has no GetDiskFreeSpaceEx"):
        codec.encode_request(LEGACY, calls.GetDiskFreeSpaceEx("\\"))
    with pytest.raises(NotSupported, match="0x7777"):
        codec.decode_request(MODERN, words(0x7777))
    with pytest.raises(InvalidInput):
        codec.encode_request(MODERN, calls.CloseHandle(2**32))


def test_times_convert_both_ways():
    assert to_filetime(1_200_000_000) == 128444736000000000
    assert from_filetime(128444736000000000) == 1_200_000_000
    assert to_filetime(-(10**12)) == 1


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from(EXCHANGES), st.integers(4, 80), st.integers(0, 8), st.binary(max_size=8))
def test_damaged_frames_give_a_value_or_an_error(exchange, start, length, noise):
    generation, call, request, reply = recorded(exchange)
    with suppress(SyncdError):
        codec.decode_reply(generation, call, reply[4:start] + noise + reply[start + length :])
    with suppress(SyncdError):
        codec.decode_request(generation, request[4:start] + noise + request[start + length :])
