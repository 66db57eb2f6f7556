import io
import json
import struct
import zipfile
from pathlib import Path

import pytest

from syncd.errors import InvalidInput
from syncd.simulator.reports import MAX_DOCUMENT_BYTES, MAX_VALUES, MEMBER, parse_report
from syncd.util.durable import NewerFormat

SAMPLE = Path(__file__).parent / "samples" / "report-1.zip"
DOCUMENT = zipfile.Path(SAMPLE, MEMBER).read_bytes()


def packed(document, method=zipfile.ZIP_DEFLATED, name=MEMBER):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, document)
    return file.getvalue()


def with_false_size():
    size = MAX_DOCUMENT_BYTES + 1
    return packed(bytes(size)).replace(struct.pack("<I", size), struct.pack("<I", 100))


async def test_version_1_fails_as_it_was_recorded(replayed):
    result, lacked = await replayed(SAMPLE, "cat", "/Temp/log.txt")
    assert (result.code, lacked) == (1, [])
    assert "bytes were due where only" in result.err


def test_a_newer_version_is_refused():
    with pytest.raises(NewerFormat):
        parse_report(packed(json.dumps({"version": 2})), "it")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"text", "not a zip"),
        (lambda: packed(DOCUMENT, name="../report.json"), "no report.json at its top"),
        (lambda: packed(bytes(MAX_DOCUMENT_BYTES + 1)), "unpacked, it is over the limit"),
        (with_false_size, "CRC"),
        (lambda: packed(DOCUMENT, zipfile.ZIP_BZIP2), "another method"),
        (lambda: packed(b"[" + b"[]," * MAX_VALUES), "values"),
        (lambda: packed(b"[" * 10_000), "recursion"),
        (lambda: packed(DOCUMENT.replace(b'"handshake":"', b'"handshake":"","x":"')), "cut short"),
    ],
)
def test_a_hostile_file_is_refused(make, cause):
    with pytest.raises(InvalidInput, match=cause):
        parse_report(make(), "it")
