"""What a report keeps of a call and its reply: only what is listed here."""

import re
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

from syncd.errors import ProtocolError
from syncd.handheld.self_test import TEST_DATA
from syncd.models import Generation
from syncd.util.text import well_formed
from syncd.wince.databases import Property, Record
from syncd.wince.rapi import calls, codec, results
from syncd.wince.win32 import CallFailed

Rename = Callable[[str], str]

# How much may be parsed in all, to find what a malformed reply's error depends on.
_SEARCH_BYTES = 32 * 2**20
_NAMES = {"path", "source", "target", "pattern", "program", "subkey", "name"}
_NUMBERS = {
    *("handle", "key", "index", "oid", "type", "flags", "folder", "refresh", "size", "capacity"),
    *("access", "share", "disposition", "attributes", "distance", "method", "written", "filetime"),
}
_WORD = re.compile(rb"[^\0].{0,3}", re.DOTALL)
_XML_TAG = re.compile("(wap-provisioningdoc|(no)?(characteristic|parm)(-query)?)(-error)?")
# The markers of sync and batch hold only counts and random ids, and a replay needs them.
_MARKER = re.compile(rb'\{"version":\d(,"[a-z_]+":("[0-9a-f]+"|\d+|\{[0-9a-f":,]*\}))*\}\s*')


def _numbers(result: Any, _: Rename) -> Any:
    return result


def _named(result: Any, rename: Rename) -> Any:
    return result._replace(name=rename(result.name))


def _contents(data: bytes, _: Rename) -> bytes:
    return data if data == TEST_DATA else bytes(len(data))


def _value(value: results.Value, rename: Rename) -> Any:
    return _named(value, rename)._replace(data=_contents(value.data, rename))


def _record(record: Record, _: Rename) -> Record:
    def blank(value: int | str | bytes) -> int | str | bytes:
        if isinstance(value, str):
            return "x" * len(value)
        return bytes(len(value)) if isinstance(value, bytes) else 0

    return Record(record.oid, tuple(Property(*p[:2], blank(p.value)) for p in record.properties))


def _document(reply: results.ConfigReply, _: Rename) -> results.ConfigReply:
    """Only the tags, which show what was refused, and the type of each top section."""
    from syncd.wince.setup_files import refusals_in  # It would slow the start of every copy.

    try:
        refusals_in(reply.xml)
        root = ElementTree.fromstring(reply.xml)
    except ProtocolError:
        return reply._replace(xml="<")
    except ElementTree.ParseError:
        return reply._replace(xml="")
    sections = set(root)
    for element in root.iter():
        kind = element.get("type", "")
        element.attrib = {"type": kind} if kind.isalnum() and element in sections else {}
        element.text = element.tail = None
        if not _XML_TAG.fullmatch(element.tag):
            element.tag = "other-error" if element.tag.endswith("-error") else "other"
    return reply._replace(xml=ElementTree.tostring(root, "unicode"))


_ANSWERED_WITH_NUMBERS = """
    CreateFile WriteFile CloseHandle SetFilePointer GetFileSize SetFileTime
    GetFileAttributes SetFileAttributes CreateDirectory RemoveDirectory DeleteFile MoveFile CopyFile
    FindClose CreateProcess GetSystemInfo GetSystemPowerStatusEx GetStoreInformation SyncTimeToPc
    GetDiskFreeSpaceEx GetSystemMemoryDivision RegOpenKeyEx RegCreateKeyEx RegCloseKey RegDeleteKey
    RegDeleteValue RegSetValueEx RegQueryInfoKey CreateDatabase SetDatabaseInfo OpenDatabase
    WriteRecordProps DeleteRecord
"""
_RESULTS: dict[type, Callable[[Any, Rename], Any]] = {
    **{getattr(calls, name): _numbers for name in _ANSWERED_WITH_NUMBERS.split()},
    calls.ReadFile: _contents,
    calls.GetSpecialFolderPath: lambda path, rename: rename(path),
    calls.FindFirstFile: lambda found, rename: found._replace(entry=_named(found.entry, rename)),
    calls.FindNextFile: _named,
    calls.FindAllFiles: lambda found, rename: [_named(each, rename) for each in found],
    calls.FindAllDatabases: lambda found, rename: [_named(each, rename) for each in found],
    calls.GetVersionEx: lambda version, _: version._replace(text=""),
    calls.ProcessConfig: _document,
    calls.RegEnumKeyEx: lambda name, rename: rename(name),
    calls.RegQueryValueEx: _value,
    calls.RegEnumValue: _value,
    calls.ReadRecordProps: _record,
}


def kept_arguments(call: calls.Call[Any], rename: Rename) -> dict[str, int | str]:
    kept: dict[str, int | str] = {}
    for field, value in vars(call).items() if type(call) in _RESULTS else ():
        if field in _NAMES and value is not None:
            kept[field] = well_formed(rename(value))
        elif field in _NUMBERS and value is not None:
            kept[field] = int(value)
        elif field == "data":
            kept["size"] = len(value)
    return kept


def read_reply(generation: Generation, call: calls.Call[Any], body: bytes) -> tuple[str, Any]:
    """The outcome, which is empty for a success, and the result or the error."""
    try:
        return "", codec.decode_reply(generation, call, body)
    except CallFailed as failure:
        return f"refused: {failure.cause} ({failure.code})", failure
    except ProtocolError as error:
        return f"malformed: {error.message}", error


def kept_reply(
    generation: Generation, call: calls.Call[Any], body: bytes, rename: Rename, *, is_own: bool
) -> tuple[str, bytes]:
    """An outcome, and a body that gives it. `is_own` means that a file of syncd's is open."""
    outcome, result = read_reply(generation, call, body)
    keep, rebuilt = _RESULTS.get(type(call)), None
    if isinstance(result, CallFailed):
        rebuilt = codec.encode_failure(generation, call, result.code)[4:]
    elif is_own and isinstance(result, bytes) and _MARKER.fullmatch(result):
        rebuilt = codec.encode_reply(generation, call, result)[4:]
    elif keep and not outcome:
        rebuilt = codec.encode_reply(generation, call, keep(result, rename))[4:]
        # Any bytes pass for numbers, and a reply that is too long may be something else.
        if keep is _numbers and isinstance(result, tuple) and any(body[len(rebuilt) + 4 :]):
            rebuilt = None

    def has_same_outcome(other: bytes) -> bool:
        return other == body or read_reply(generation, call, other)[0] == outcome

    if rebuilt is not None and has_same_outcome(rebuilt := rebuilt.ljust(len(body), b"\0")):
        return outcome, rebuilt
    kept = _skeleton(body, has_same_outcome)
    if keep in (_contents, _value, _record):
        # What was taken for a length, and is too large for one, may be the start of the contents.
        longest = call.size if isinstance(call, calls.ReadFile) else len(body)
        kept = _WORD.sub(lambda word: _at_most(word[0], longest), kept)
        outcome = read_reply(generation, call, kept)[0]
    return outcome, kept


def _at_most(word: bytes, longest: int) -> bytes:
    return word if int.from_bytes(word, "little") <= longest else b"\xff" * len(word)


def _skeleton(body: bytes, has_same_outcome: Callable[[bytes], bool]) -> bytes:
    """Zero each byte that the outcome does not depend on, which leaves flags and lengths.

    If that takes too many tries, the result is empty, and so malformed in another way.
    """
    tries, spans = _SEARCH_BYTES // (len(body) + 1), [(0, len(body))]
    while spans:
        if (tries := tries - 1) < 0:
            return b""
        start, end = spans.pop()
        blanked = body[:start] + bytes(end - start) + body[end:]
        if blanked == body or has_same_outcome(blanked):
            body = blanked
        elif end - start > 1:
            spans += [(start, (start + end) // 2), ((start + end) // 2, end)]
    return body
