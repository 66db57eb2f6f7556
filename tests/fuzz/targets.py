"""Each parser, with inputs to start from. Whatever the bytes, it gives a value or a SyncdError."""

import io
import json
import struct
import tempfile
import zipfile
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import openpyxl
from pydantic import ValidationError
from pydantic_core import to_json

from syncd.bus import codec as bus_codec
from syncd.bus.properties import to_properties
from syncd.config import load_config
from syncd.errors import SyncdError
from syncd.handheld import cleanup
from syncd.models import HandheldInfo
from syncd.opencl.drivers import Driver
from syncd.opencl.probe.identity import FoundDevice, describe_devices
from syncd.opencl.probe.properties import CORE_PROPERTIES, EXTENSION_PROPERTIES
from syncd.opencl.usage import recording
from syncd.simulator.accelerators import load_descriptions
from syncd.simulator.databases import Databases
from syncd.simulator.options import SimulatorOptions
from syncd.simulator.redaction import kept_reply, read_reply
from syncd.simulator.replay import RecordedUnit, options_for
from syncd.simulator.reports import MEMBER, parse_report
from syncd.system.links import dhcp
from syncd.tools.batch.job import load_job
from syncd.tools.batch.table import UnitsSection, UnitsTable
from syncd.tools.batch.templates import Values, fill_file
from syncd.tools.export.exporting import KnownUids, convert
from syncd.tools.export.records import Kind
from syncd.tools.run.lines import read_commands
from syncd.tools.run.slurm_arrays import read_arrays
from syncd.tools.run.slurm_programs import parse_queue
from syncd.tools.sync import formats as sync_formats
from syncd.tools.sync.pairing import RunCounts
from syncd.tools.trace.debug.answers import select
from syncd.tools.trace.debug.snapshot import LiveBuffer, MemoryKind, Snapshot
from syncd.tools.trace.graph import write_graph
from syncd.tools.trace.kernel_names import short_names
from syncd.tools.trace.reading import read_trace
from syncd.tools.trace.recording import parse_launches
from syncd.tools.trace.records import open_records
from syncd.tools.trace.report import make_report
from syncd.tools.trace.signatures import cuda_parameters, opencl_signature
from syncd.tools.trace.summary import print_summary
from syncd.tools.trace.timeline import write_timeline
from syncd.util.durations import parse_duration, parse_moment
from syncd.wince import databases, handshake
from syncd.wince.rapi import codec as rapi_codec
from syncd.wince.reg_files import read_reg_file
from syncd.wince.setup_files import (
    read_manifest,
    read_provisioning_file,
    refusals_in,
    unpack_cabinet,
)
from tests.handheld.test_programs import SETUP, control_file
from tests.support.databases import EVERY_TYPE, blob, database
from tests.support.handhelds import make_cab
from tests.support.wire import legacy_info, modern_info
from tests.tools.export.records import WITH_EXCEPTIONS
from tests.wince.test_rapi import EXCHANGES, recorded

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "formats" / "samples"
TARGETS = {}

REG = rb"""REGEDIT4
; a comment
[HKLM\Software\A]
@="text \" \\"
"n"=dword:0000002a
"m"=multi_sz:"a","b"
"h"=hex(7):61,00,\
  00,00
"gone"=-
[-HKEY_CURRENT_USER\B]
"""
CONFIG = b'[[link]]\nlocal_address = "127.0.0.1"\nwake = false\n[probe]\ntimeout = 1.5\n'
DHCP_ACK = (
    bytes.fromhex("45000000 00000000 40110000 a9fe0201 ffffffff 00430044 00000000 020106")
    + bytes(233)
    + bytes.fromhex("63825363 350105 3604a9fe0201 ff")
)
PROBED = {
    "CL_DEVICE_NAME": "card",
    "CL_PLATFORM_NAME": "NVIDIA CUDA",
    "CL_DEVICE_TYPE": ["CL_DEVICE_TYPE_GPU"],
    "CL_DEVICE_VERSION": "OpenCL 3.0 CUDA",
    "CL_DEVICE_MAX_CLOCK_FREQUENCY": 1980,
    "CL_DEVICE_MAX_COMPUTE_UNITS": 132,
    "CL_DEVICE_EXTENSIONS": "cl_khr_fp64",
    "CL_DEVICE_UUID_KHR": "e7f34ea0-114a-0d8c-23c0-b0b597e891a3",
    "CL_DEVICE_PCI_BUS_ID_NV": 6,
    "CL_DEVICE_PCI_SLOT_ID_NV": 0,
}
RECORDED = [recorded(exchange) for exchange in EXCHANGES]
PROPERTY_GROUPS = [*CORE_PROPERTIES.values(), *EXTENSION_PROPERTIES.values()]
DECODERS = list(dict.fromkeys(decode for group in PROPERTY_GROUPS for *_, decode in group))


def target(*seeds):
    def register(parse):
        def attempt(data):
            with suppress(SyncdError):
                parse(data)

        attempt.parse, attempt.seeds = parse, seeds
        TARGETS[parse.__name__] = attempt

    return register


@cache
def scratch():
    return tempfile.TemporaryDirectory()


def saved(data):
    path = Path(scratch().name, "input")
    path.write_bytes(data)
    return path


def must_suit_the_bus(info):
    """A failure here is ours, so it is no SyncdError."""
    try:
        bus_codec.encode_body("a{sv}", [to_properties(info)])
    except SyncdError as error:
        raise AssertionError(info) from error


def must_be_listable(identity):
    fields = ("name", "model", "platform", "os_major", "os_minor", "os_build", "cpu_type")
    facts = {field: getattr(identity, field) for field in fields}
    must_suit_the_bus(HandheldInfo(id="id", generation="modern", **facts))


@target((SAMPLES / "collect-log-1.json").read_bytes())
def collect_logs(data):
    cleanup.parse_collect_log(data)


@target((SAMPLES / "sync-run-counts-1" / "handheld-runs.json").read_bytes())
def sync_run_counts(data):
    if counts := sync_formats.decode(data, RunCounts, "counts"):
        assert sync_formats.decode(counts.encode(), RunCounts, "counts") == counts


@target(modern_info()[8:])
def modern_handshake(data):
    assert len(handshake.outline(data)) == len(data)
    must_be_listable(real := handshake.parse_modern_info(data))
    disguised = handshake.disguise_modern_info(data, replace(real, name="Other"))
    assert handshake.parse_modern_info(disguised) == replace(real, name="Other", password_key=0)
    assert handshake.parse_modern_info(handshake.without_password_key(data)).password_key == 0


@target(legacy_info()[8:])
def legacy_handshake(data):
    must_be_listable(real := handshake.parse_legacy_info(data))
    disguised = handshake.disguise_legacy_info(data, replace(real, name="Other"))
    assert handshake.parse_legacy_info(disguised).name in ("Other", "")


@target(*(bytes([number]) + reply[4:] for number, (*_, reply) in enumerate(RECORDED)))
def rapi_reply(data):
    generation, call, *_ = RECORDED[int.from_bytes(data[:1]) % len(RECORDED)]
    rapi_codec.decode_reply(generation, call, data[1:])


@target(*(bytes([number]) + request[4:] for number, (*_, request, _) in enumerate(RECORDED)))
def rapi_request(data):
    rapi_codec.decode_request(RECORDED[int.from_bytes(data[:1]) % len(RECORDED)][0], data[1:])


@target(bytes([len(EVERY_TYPE)]) + databases.encode_properties(EVERY_TYPE))
def database_record(data):
    properties = databases.decode_properties(data[1:], int.from_bytes(data[:1]))
    again = databases.encode_properties(properties)
    assert databases.decode_properties(again, len(properties)) == properties


@target((SAMPLES / "simulator-databases-1.json").read_bytes())
def database_documents(data):
    (stored := Databases(saved(data))).load()
    for each in stored.stored:
        for properties in each.records.values():
            databases.encode_properties(properties)


@target(WITH_EXCEPTIONS)
def recurrence_and_note(data):
    for kind in Kind:
        convert(kind, database("", [blob(0x4015, data), blob(0x17, data)]), KnownUids(), "latin1")


@target(REG, REG.decode().encode("utf-16"))
def reg_file(data):
    read_reg_file(saved(data))


@target(CONFIG, CONFIG.decode().encode("utf-16"))
def config_file(data):
    load_config(saved(data))


@target((ROOT / "docs/examples/surveyor.toml").read_bytes())
def job_file(data):
    # A push would read whichever of this machine's folders the mutation names.
    if b"push" not in data.lower():
        list(load_job(saved(data)).row_problems())


@target(b'Fleet\r\nName;Asset\r\n"a;b";="007"\r\n')
def units_table(data):
    path = saved(data)
    table = UnitsTable(UnitsSection(file=path.name), path.parent)
    table.row_for(table.rows[0].key)


def workbook_parts():
    book = openpyxl.Workbook()
    book.active.append(["Name", "Asset"])
    book.active.append(["a", 7])
    book.active["B2"].number_format = "000"
    book.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


WORKBOOK, SHEET = workbook_parts(), "xl/worksheets/sheet1.xml"


@target(WORKBOOK[SHEET])
def units_worksheet(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in (WORKBOOK | {SHEET: data}).items():
            archive.writestr(name, content)
    TARGETS["units_table"].parse(file.getvalue())


@target(b'a={name} {{name}} {"b": 1}\r\n', "{name}".encode("utf-16"))
def template(data):
    fill_file(saved(data), Values({"name": "é"}), None)


@target(b"# a comment\r\necho one\n\n  echo two\n")
def command_file(data):
    read_commands(saved(data))


@target((SAMPLES / "accelerators-1.toml").read_bytes())
def accelerator_descriptions(data):
    load_descriptions(saved(data))


@target(make_cab("App", {r"\a.exe": b"MZ"}))
def cabinet(data):
    read_manifest(unpack_cabinet(data) or {})


@target(control_file(), SETUP)
def cabinet_manifest(data):
    """A CAB's checksums would keep most changes from reaching the manifest's parsers."""
    for name in ("0000Scan.000", "_setup.xml"):
        read_manifest({name.lower(): data, "b.001": b"MZ", "a.002": b"db"})


@target(b'<wap-provisioningdoc><parm-error name="a" desc="b"/></wap-provisioningdoc>')
def provisioning_file(data):
    refusals_in(read_provisioning_file(saved(data)))


@target(DHCP_ACK)
def dhcp_reply(data):
    dhcp.decode_reply(data)


@target(bytes(5), bytes(69))
def driver_answer(data):
    with suppress(struct.error):  # the probe reports it as a failed query
        DECODERS[int.from_bytes(data[:1]) % len(DECODERS)](data[1:])


@target(json.dumps({"platform_index": 0, "device_index": 0, "opencl": PROBED}).encode())
def probe_result(data):
    try:
        found = FoundDevice.model_validate_json(data)
    except ValidationError:
        return
    first, second = describe_devices(Driver("a.icd", "a.so"), [found, found])
    assert first.id != second.id
    must_suit_the_bus(first)


@target(*(path.read_bytes() for path in sorted(SAMPLES.glob("*.records"))))
def trace_records(data):
    with open_records(saved(data)) as records, redirect_stdout(io.StringIO()):
        trace, faults = read_trace(records, records.saved_run())
        report = make_report(trace, faults)
        to_json(report)
        print_summary(report)
        write_graph(trace, io.StringIO())
        write_timeline(trace, records, timeline := io.StringIO())
    json.loads(timeline.getvalue())


@target((SAMPLES / "slurm-arrays-1.json").read_bytes())
def slurm_arrays(data):
    for array in read_arrays(saved(data)):
        assert array.folder.parent == Path(array.logs)


@target(b"7|0|RUNNING|None|sweep.txt-5f0c\n9|N/A|PENDING|Priority|a|b\n")
def slurm_queue(data):
    assert len(parse_queue(data.decode(errors="replace"))) <= data.count(b"|") // 4


@target(b"blur", b"blur:3")
def kernel_launches(data):
    rule = parse_launches(data.decode(errors="surrogateescape"))
    assert rule.kernel.encode() and rule.nth >= 0


@target(b"""#define real float4
typedef unsigned int count; // a comment
kernel void k(global const real *in, global real *out, count n) {
    int i = get_global_id(0); if (i < n) out[i] = in[i] * 2; }""")
def kernel_source(data):
    assert len(opencl_signature("k", ("",) * 3, data.decode(errors="replace")).parameters) == 3


@target((ROOT / "tests/tools/trace/samples/pytorch-kernels.txt").read_bytes())
def kernel_names(data):
    names = set(data.decode(errors="replace").splitlines())
    assert len(set(short_names(names).values())) == len(names)
    for name in names:
        cuda_parameters(name)


@target(b"1[2:5] float4", b"1[7]")
def buffer_selection(data):
    unused = dict.fromkeys(LiveBuffer.model_fields, 0)
    buffer = LiveBuffer(**unused | {"id": 1, "kind": MemoryKind.BUFFER, "size": 1000})
    snapshot = Snapshot(definitions={}, sources={}, buffers=[buffer], last_id=2, stop=None)
    text, _, type_name = data.decode(errors="surrogateescape").partition(" ")
    offset, size = select(snapshot, text, type_name, None).byte_range
    assert 0 <= offset < offset + size <= buffer.size


@target(b"1h30m", b"90", b"2026-03-01T14:30+01:00")
def duration_or_moment(data):
    text = data.decode(errors="surrogateescape")
    assert isinstance(parse_moment(text), float)
    assert parse_duration(text) >= 0


def _signal():
    values = [{"a": bus_codec.Variant("as", ["x"]), "b": bus_codec.Variant("t", 1)}, "/o"]
    header = {"path": "/a", "interface": "b.c", "member": "D", "serial": 1}
    return bus_codec.Message(**header, signature="a{sv}o", body=values)._marshall()


@target(_signal())
def bus_message(data):
    if len(data) >= bus_codec.FIXED_HEADER_BYTES:
        header, _ = bus_codec.frame_size(data)
        assert isinstance(bus_codec.decode(data[:header], data[header:], []).body, list)


REPORTS = [SAMPLES / "report-1.zip", *sorted((ROOT / "tests/reports").glob("*.zip"))]


@target(*(path.read_bytes() for path in REPORTS))
def report_file(data):
    report = parse_report(data, "it")
    for accelerator in report.accelerators:
        recording.replay(accelerator)
    for handheld in report.handhelds:
        options = SimulatorOptions(**options_for(handheld))
        RecordedUnit(handheld, print, Path(scratch().name), options).info_packet()


@target(*(zipfile.Path(path, MEMBER).read_bytes() for path in REPORTS))
def report_document(data):
    """A zip's checksum would stop nearly all damage before the document is read."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr(MEMBER, data)
    TARGETS["report_file"].parse(packed.getvalue())


@target(*(bytes([number]) + reply[4:] for number, (*_, reply) in enumerate(RECORDED)))
def redacted_reply(data):
    generation, call, *_ = RECORDED[int.from_bytes(data[:1]) % len(RECORDED)]
    outcome, kept = kept_reply(generation, call, data[1:], str, is_own=False)
    assert read_reply(generation, call, kept)[0] == outcome
