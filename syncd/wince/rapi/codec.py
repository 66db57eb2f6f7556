"""Calls and their replies as frames, for both ends, and the layout of each call.

Encoders give a whole frame. Decoders take what follows the frame's length word.
"""

import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from syncd.errors import InvalidInput, NotSupported
from syncd.models import Generation
from syncd.wince.databases import Record
from syncd.wince.rapi import calls, forms, results, structures
from syncd.wince.rapi.calls import Call, ReadFile
from syncd.wince.rapi.forms import (
    CODE,
    DATA,
    FILETIME,
    FILETIME_POINTER,
    FLAG,
    HANDLE,
    NULL,
    OK,
    OK_WITH_LENGTH,
    POINTED_TEXT,
    POINTED_WORD,
    POINTER,
    ROOM,
    SIGNED,
    WORD,
    WORD_POINTER,
    ZERO,
    Form,
    Outcome,
    Reader,
    Slot,
    filler,
    inside,
    optional,
    record,
    structure,
    words,
)
from syncd.wince.win32 import CallFailed, hresult

MAX_FRAME_BYTES = 32 * 2**20

_MAX_TRAILING_BYTES = 4096

Result = TypeVar("Result")

Slots = list[Slot | tuple[str, Form]]


class Layout(NamedTuple):
    """`result` is a function of the call where the reply's shape follows the request."""

    call: type[calls.Call[Any]]
    opcode: int
    arguments: Slots
    outcome: Outcome = OK
    result: Form | Callable[[Any], Form] = forms.NOTHING


_HANDLE = ("handle", WORD)
_KEY = ("key", WORD)
_INDEX = ("index", WORD)
_FILE_TIMES = ("created", "accessed", "written")
_OPEN_MODE: Slots = [
    *[(name, WORD) for name in ("access", "share", "disposition", "attributes")],
    ZERO,
]
_TEXT = forms.or_else(forms.MODERN_TEXT, "")
_WORD_ROOM = filler(ROOM, 4)
_PROCESS = structure("<4I", results.Process)
_SYSTEM = structure("<H2x7I2H", results.SystemInfo)
_POWER = structure("<3Bx2Ix2Bx2I", results.PowerStatus)
_STORE = structure("<2I", results.StoreInformation)
_POSITION = record(results.LongWord, ("low", WORD))


def supports(generation: Generation, call: type[Call[Any]]) -> bool:
    return call in layouts(generation)


def encode_request(generation: Generation, call: Call[Any]) -> bytes:
    opcode = _layout(generation, type(call)).opcode
    try:
        return _frame(words(opcode), _arguments(generation, opcode).pack(call))
    except struct.error as error:
        raise InvalidInput(f"a number is out of range for {type(call).__name__}") from error


def reply_limit(call: Call[Any]) -> int:
    """The longest reply to wait for."""
    return call.size + _MAX_TRAILING_BYTES if isinstance(call, ReadFile) else MAX_FRAME_BYTES


def decode_reply(generation: Generation, call: Call[Result], body: bytes) -> Result:
    """The result, or CallFailed, or ProtocolError. Trailing bytes are ignored."""
    layout, reader = _layout(generation, type(call)), Reader(body)
    if generation == Generation.LEGACY and reader.word() == 1 and (code := reader.word()):
        raise CallFailed(code)
    layout.outcome.check(reader)
    return cast(Result, _result(layout, call).unpack(reader))


def decode_request(generation: Generation, body: bytes) -> Call[Any]:
    """The call, or NotSupported for an unknown opcode, or ProtocolError."""
    reader = Reader(body)
    call: Call[Any] = _arguments(generation, reader.word()).unpack(reader)
    return call


def encode_reply(generation: Generation, call: Call[Result], result: Result) -> bytes:
    layout = _layout(generation, type(call))
    return _frame(_status(generation), layout.outcome.success, _result(layout, call).pack(result))


def encode_failure(generation: Generation, call: Call[Any] | None, code: int) -> bytes:
    """The reply to a call that failed; with None, to one that was not understood."""
    if call is not None:
        return _frame(_status(generation), _layout(generation, type(call)).outcome.failure(code))
    if generation == Generation.LEGACY:
        return _frame(words(1, hresult(code)))
    return _frame(words(code))


def _frame(*parts: bytes) -> bytes:
    return b"".join((words(sum(map(len, parts))), *parts))


def _status(generation: Generation) -> bytes:
    return words(0) if generation == Generation.LEGACY else b""


def _layout(generation: Generation, call: type[Call[Any]]) -> Layout:
    if (layout := layouts(generation).get(call)) is None:
        raise NotSupported(f"a {generation} handheld has no {call.__name__} call")
    return layout


@cache
def _arguments(generation: Generation, opcode: int) -> Form:
    for layout in layouts(generation).values():
        if layout.opcode == opcode:
            return record(layout.call, *layout.arguments)
    raise NotSupported(f"no {generation} call has the opcode {opcode:#x}")


def _result(layout: Layout, call: Call[Any]) -> Form:
    return layout.result if isinstance(layout.result, Form) else layout.result(call)


@cache
def layouts(generation: Generation) -> dict[type[calls.Call[Any]], Layout]:
    legacy = generation == Generation.LEGACY
    if legacy:
        own = [*_legacy_files(), *_legacy_system(), *_legacy_registry(), *_legacy_databases()]
    else:
        own = [*_modern_files(), *_modern_system(), *_modern_registry()]
    return {layout.call: layout for layout in (*_shared_layouts(legacy), *own)}


def _shared_layouts(legacy: bool) -> Iterator[Layout]:
    """Calls that differ only in their opcodes and in how they carry text."""
    counted = forms.COUNTED_TEXT if legacy else forms.MODERN_TEXT
    text = forms.or_else(counted, "")
    pointed = POINTED_TEXT if legacy else _TEXT
    ends: Slots = [("source", pointed), ("target", pointed)]

    def row(call: Any, old: int, new: int, *rest: Any) -> Layout:
        return Layout(call, old if legacy else new, *rest)

    yield row(calls.CloseHandle, 0x08, 0x19, [_HANDLE])
    want_high = ("want_high", forms.converted(ROOM, lambda wanted: 4 * wanted, bool))
    size = record(results.LongWord, ("low", WORD), ("high", WORD_POINTER))
    yield row(calls.GetFileSize, 0x1D, 0x2E, [_HANDLE, want_high], HANDLE, size)
    yield row(calls.GetFileAttributes, 0x03, 0x14, [("path", text)], HANDLE, WORD)
    yield row(calls.RemoveDirectory, 0x18, 0x29, [("path", pointed)])
    yield row(calls.DeleteFile, 0x1C, 0x2D, [("path", pointed)])
    yield row(calls.MoveFile, 0x1A, 0x2B, ends)
    yield row(calls.CopyFile, 0x1B, 0x2C, [*ends, ("fail_if_exists", FLAG)])
    special = [("folder", WORD), ("capacity", WORD)]
    path = forms.followed_by(forms.NAME, lambda _: b"\0\0")
    yield row(calls.GetSpecialFolderPath, 0x44, 0x4B, special, forms.COUNT, path)

    pattern = ("pattern", text)
    search = record(results.Search, _HANDLE, ("entry", structures.FIND_DATA))
    yield row(calls.FindFirstFile, 0x00, 0x11, [pattern], forms.HANDLE_WITH_LENGTH, search)
    yield row(calls.FindNextFile, 0x01, 0x12, [_HANDLE], OK_WITH_LENGTH, structures.FIND_DATA)
    yield row(calls.FindClose, 0x02, 0x13, [_HANDLE])
    yield row(
        calls.FindAllFiles,
        0x09,
        0x1A,
        [pattern, ("flags", WORD)],
        forms.LEGACY_LISTING if legacy else forms.MODERN_LISTING,
        lambda call: structures.file_listing(call.flags, 2 if legacy else 1),
    )

    yield row(calls.GetVersionEx, 0x3B, 0x43, [], OK_WITH_LENGTH, structures.VERSION)
    now = [("filetime", FILETIME), ZERO, ("tolerance", WORD)]
    last_error = forms.followed_by(forms.NOTHING, lambda _: words(0))
    yield row(calls.SyncTimeToPc, 0x37, 0x01, now, forms.UNCHECKED, last_error)

    yield row(calls.RegOpenKeyEx, 0x1E, 0x2F, [_KEY, ("subkey", text)], CODE, WORD)
    new_key = [_KEY, ("subkey", text), ("key_class", counted)]
    yield row(calls.RegCreateKeyEx, 0x20, 0x31, new_key, CODE, structure("<2I", results.CreatedKey))
    yield row(calls.RegCloseKey, 0x21, 0x32, [_KEY], CODE)
    yield row(calls.RegDeleteKey, 0x22, 0x33, [_KEY, ("subkey", pointed)], CODE)
    yield row(calls.RegDeleteValue, 0x24, 0x35, [_KEY, ("name", pointed)], CODE)


def _legacy_files() -> Iterator[Layout]:
    path = ("path", forms.or_else(forms.COUNTED_TEXT, ""))
    yield Layout(calls.CreateFile, 0x05, [*_OPEN_MODE, path], HANDLE, WORD)
    yield Layout(calls.ReadFile, 0x06, [_HANDLE, ("size", ROOM), ZERO], OK_WITH_LENGTH, DATA)
    data = ("data", forms.or_else(optional(DATA), b""))
    yield Layout(calls.WriteFile, 0x07, [_HANDLE, data, ZERO], OK_WITH_LENGTH, WORD)
    seek: Slots = [_HANDLE, ("distance", SIGNED), ZERO, ("method", WORD)]
    yield Layout(calls.SetFilePointer, 0x15, seek, HANDLE, _POSITION)
    times = [(name, FILETIME_POINTER) for name in _FILE_TIMES]
    yield Layout(calls.SetFileTime, 0x3A, [_HANDLE, *times])
    yield Layout(calls.SetFileAttributes, 0x04, [("attributes", WORD), path])
    yield Layout(calls.CreateDirectory, 0x17, [("path", POINTED_TEXT), ZERO])


def _modern_files() -> Iterator[Layout]:
    yield Layout(calls.CreateFile, 0x16, [("path", _TEXT), *_OPEN_MODE], HANDLE, WORD)
    yield Layout(calls.ReadFile, 0x17, [_HANDLE, ("size", WORD)], OK_WITH_LENGTH, DATA)
    yield Layout(calls.WriteFile, 0x18, [_HANDLE, ("data", DATA)], OK_WITH_LENGTH, WORD)
    long_position = structure("<2I", results.LongWord)
    yield Layout(
        calls.SetFilePointer,
        0x26,
        [_HANDLE, ("distance", SIGNED), ("distance_high", optional(SIGNED)), ("method", WORD)],
        HANDLE,
        lambda call: _POSITION if call.distance_high is None else long_position,
    )
    times = [(name, optional(FILETIME, mark=8)) for name in _FILE_TIMES]
    yield Layout(calls.SetFileTime, 0x42, [_HANDLE, *times])
    yield Layout(calls.CreateDirectory, 0x28, [("path", _TEXT)])


def _legacy_system() -> Iterator[Layout]:
    command: Slots = [("program", POINTED_TEXT), ("command_line", forms.TEXT_POINTER)]
    command += [*[ZERO] * 7, filler(ROOM, 16)]
    yield Layout(calls.CreateProcess, 0x19, command, OK, inside(POINTER, _PROCESS))
    system = inside(POINTER, _SYSTEM)
    yield Layout(calls.GetSystemInfo, 0x2F, [filler(ROOM, 36)], forms.ERROR_ALONE, system)
    power: Slots = [filler(ROOM, 24), ("refresh", FLAG)]
    yield Layout(calls.GetSystemPowerStatusEx, 0x41, power, OK, inside(POINTER, _POWER))
    yield Layout(calls.GetStoreInformation, 0x29, [filler(ROOM, 8)], OK, inside(POINTER, _STORE))
    pages = [(name, POINTED_WORD) for name in results.MemoryDivision._fields]
    division = record(results.MemoryDivision, *pages)
    yield Layout(calls.GetSystemMemoryDivision, 0x28, [_WORD_ROOM] * 3, OK, division)
    document: Slots = [("xml", POINTED_TEXT), ("flags", WORD)]
    reply = record(results.ConfigReply, ("hresult", WORD), ("xml", POINTED_TEXT))
    yield Layout(calls.ProcessConfig, 0x56, document, forms.BARE_HRESULT, reply)


def _modern_system() -> Iterator[Layout]:
    command: Slots = [("program", _TEXT), ("command_line", forms.MODERN_TEXT)]
    command += [*[ZERO] * 3, ("flags", WORD), *[ZERO] * 3]
    yield Layout(calls.CreateProcess, 0x2A, command, OK, _PROCESS)
    yield Layout(calls.GetSystemInfo, 0x3D, [filler(ROOM, 36)], forms.ERROR_ALONE, _SYSTEM)
    yield Layout(calls.GetSystemPowerStatusEx, 0x49, [("refresh", FLAG)], forms.BARE_OK, _POWER)
    yield Layout(calls.GetStoreInformation, 0x39, [], OK, _STORE)
    space = structure("<3Q", results.DiskSpace)
    yield Layout(calls.GetDiskFreeSpaceEx, 0x5C, [("path", _TEXT)], OK, space)
    document: Slots = [("xml", _TEXT), ("flags", WORD)]
    reply = record(results.ConfigReply, ("hresult", WORD), ("xml", _TEXT))
    yield Layout(calls.ProcessConfig, 0x0E, document, forms.HRESULT, reply)


def _legacy_registry() -> Iterator[Layout]:
    name = ("name", POINTED_TEXT)
    # Each buffer is followed by a second copy of its size.
    name_room: Slots = [
        ("name_capacity", forms.converted(ROOM, lambda room: 2 * room, lambda size: size // 2)),
        Slot("name_capacity", WORD_POINTER, kept=False),
    ]
    value_room: Slots = [NULL, _WORD_ROOM, ("capacity", ROOM)]
    value_room.append(Slot("capacity", WORD_POINTER, kept=False))
    data: Slots = [("data", forms.or_else(POINTER, b""))]
    data.append(Slot("data", forms.converted(WORD, len, int), kept=False))
    yield Layout(calls.RegSetValueEx, 0x27, [_KEY, name, ("type", WORD), *data], CODE)
    yield Layout(
        calls.RegQueryValueEx,
        0x26,
        [_KEY, name, *value_room],
        CODE,
        lambda call: structures.legacy_value(call.capacity, named=False),
    )
    subkey: Slots = [_KEY, _INDEX, *name_room, *[NULL] * 4]
    yield Layout(calls.RegEnumKeyEx, 0x1F, subkey, CODE, structures.LEGACY_KEY_NAME)
    yield Layout(
        calls.RegEnumValue,
        0x23,
        [_KEY, _INDEX, *name_room, *value_room],
        CODE,
        lambda call: structures.legacy_value(call.capacity, named=True),
    )
    counts = [(field, POINTED_WORD) for field in results.KeyInfo._fields]
    yield Layout(
        calls.RegQueryInfoKey,
        0x25,
        [_KEY, *[NULL] * 3, *[_WORD_ROOM] * 6, NULL, NULL],
        CODE,
        forms.followed_by(record(results.KeyInfo, NULL, NULL, *counts), lambda _: bytes(8)),
    )


def _legacy_databases() -> Iterator[Layout]:
    kind, oid, flags = ("type", WORD), ("oid", WORD), ("flags", WORD)
    yield Layout(
        calls.FindAllDatabases,
        0x2C,
        [kind, ("flags", forms.SHORT)],
        forms.DATABASE_LISTING,
        lambda call: structures.database_listing(call.flags),
    )
    yield Layout(calls.FindFirstDatabase, 0x0A, [kind], HANDLE, WORD)
    yield Layout(calls.FindNextDatabase, 0x0B, [_HANDLE], forms.COUNT, WORD)
    yield Layout(calls.OidGetInfo, 0x0C, [oid], OK, structures.OBJECT_INFO)
    schema: Slots = [kind, ("sort_orders", structures.SORT_ORDERS)]
    schema.append(("name", forms.or_else(forms.COUNTED_TEXT, "")))
    yield Layout(calls.CreateDatabase, 0x0D, schema, forms.COUNT, WORD)
    yield Layout(calls.SetDatabaseInfo, 0x14, [oid, ("info", structures.NEW_INFO)])
    yield Layout(
        calls.OpenDatabase,
        0x0E,
        [oid, ("sort_property", WORD), flags, ("name", structures.LAST_TEXT)],
        HANDLE,
        lambda call: record(results.OpenedDatabase, _HANDLE, *([] if call.oid else [oid])),
    )
    every_property: Slots = [_HANDLE, flags, *[ZERO] * 3, filler(forms.SHORT, 0)]
    found = record(Record, oid, ("properties", structures.READ_PROPERTIES))
    yield Layout(calls.ReadRecordProps, 0x10, every_property, forms.RECORD, found)
    written: Slots = [_HANDLE, oid, ("properties", structures.WRITTEN_PROPERTIES)]
    yield Layout(calls.WriteRecordProps, 0x11, written, forms.COUNT, WORD)
    yield Layout(calls.DeleteRecord, 0x12, [_HANDLE, oid])


def _modern_registry() -> Iterator[Layout]:
    name, name_room, room = ("name", _TEXT), ("name_capacity", WORD), ("capacity", WORD)
    yield Layout(calls.RegSetValueEx, 0x38, [_KEY, name, ("type", WORD), ("data", DATA)], CODE)
    yield Layout(
        calls.RegQueryValueEx,
        0x37,
        [_KEY, name, room],
        CODE,
        lambda call: structures.modern_value(call.capacity, named=False),
    )
    subkey: Slots = [_KEY, _INDEX, name_room, ZERO, ZERO]
    yield Layout(calls.RegEnumKeyEx, 0x30, subkey, CODE, structures.MODERN_KEY_NAME)
    yield Layout(
        calls.RegEnumValue,
        0x34,
        [_KEY, _INDEX, name_room, room],
        CODE,
        lambda call: structures.modern_value(call.capacity, named=True),
    )
    counts = record(results.KeyInfo, ZERO, *[(field, WORD) for field in results.KeyInfo._fields])
    yield Layout(calls.RegQueryInfoKey, 0x36, [_KEY, ZERO, ZERO], CODE, counts)
