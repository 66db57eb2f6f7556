"""Records of the CUDA programs in programs/, made on an NVIDIA H100 with CUDA 13.0.

The folders of files and the host's name were taken out of them afterwards.
"""

import io
import struct
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from syncd.errors import SyncdError
from syncd.tools.trace.graph import write_graph
from syncd.tools.trace.reading import read_trace
from syncd.tools.trace.records import MAGIC, RECORD, SLOT_BYTES, VERSION, Flag, Kind, open_records
from syncd.tools.trace.report import make_report
from syncd.tools.trace.summary import print_summary
from syncd.tools.trace.timeline import write_timeline
from tests.support.tracing import marked_findings

SAMPLES = Path(__file__).parent / "samples"
OPENCL_SAMPLE = SAMPLES.parents[2] / "formats" / "samples" / "trace-1.records"
ADD = "void demo::add<float>(float const*, float*, float)"
MIB = 2**20


def test_a_program_built_by_nvcc(traced):
    run = traced(replay=SAMPLES / "cuda-correct.records")
    assert run.launches == {ADD: 7, "twice": 3 + 4, "through_table(float* const*)": 1}
    assert run.transfers == {
        "host_to_device": (2, MIB + 8),
        "device_to_host": (3, MIB + 128 + 256),
        "device_to_device": (1, MIB),
    }
    assert [(each["bytes"], each["released"]) for each in run.report["buffers"]] == [
        *[(MIB, True)] * 3,
        (8, True),
    ]
    [add] = [kernel for kernel in run.report["kernels"] if kernel["name"] == ADD]
    assert [(each["buffer"], each["access"]) for each in add["arguments"]] == [
        (1, "read-only"),
        (2, "read-write"),
    ]
    assert run.report["failed_calls"] == [
        {"error": "cudaErrorMemoryAllocation", "call": "cudaMalloc", "count": 1, "cases": []}
    ]
    assert run.report["findings"] == []
    assert sum(event["ph"] == "f" for event in run.events) == 15 + 6
    assert "demo::add<float>" in run.graph


def test_cuda_mistakes(traced):
    run = traced(replay=SAMPLES / "cuda-mistakes.records")
    assert run.finding_places == marked_findings("with_nvcc.cu")
    assert {kind for kind, _ in run.finding_places} == {"never-used", "never-released"}


def test_cuda_launches_have_their_sizes_and_ranges(traced):
    run = traced(replay=SAMPLES / "cuda-failed-launches.records")
    [sizes] = next(each["sizes"] for each in run.report["kernels"] if "fill" in each["name"])
    assert (sizes["grid_size"], sizes["local_size"], sizes["launches"]) == ([4, 2], [32, 8], 3)
    assert "GRID/BLOCK" in run.err and "4x2/32x8" in run.err
    ranges = {each["name"]: each for each in run.report["ranges"]}
    assert (ranges["step"]["count"], ranges["step"]["launches"]) == (3, 6)
    busy = sum(each["seconds"] for each in run.report["kernels"])
    assert ranges["step"]["device_seconds"] == pytest.approx(busy)
    [failed] = run.report["failed_calls"]
    assert [(each["kernel"], each["site"], each["launch"]) for each in failed["cases"]] == [
        (kernel, f"failed_launches.cu:{line} in main", f"{shape}; argument 0 = buffer 1")
        for kernel, line, shape in [
            ("void demo::fill<float>(float*, float)", 24, "grid 4, block 2048"),
            ("clear(float*)", 25, "grid 0, block 64"),
            ("clear(float*)", 26, "grid 1, block 64"),
        ]
    ]


def test_long_kernel_names_are_shortened(traced):
    run = traced(replay=SAMPLES / "cuda-pytorch.records")
    [relu] = [each for each in run.report["kernels"] if "launch_clamp_scalar" in each["name"]]
    short = "vectorized_elementwise_kernel<launch_clamp_scalar>"
    assert relu["short_name"] == short and short in run.err and short in run.graph
    full_names = [each["args"]["kernel"] for each in run.events if each["name"] == short]
    assert full_names == [relu["name"]] * 5


def test_a_killed_cuda_program(traced):
    run = traced(replay=SAMPLES / "cuda-killed.records")
    assert (run.code, run.report["signal"]) == (0, "SIGKILL")
    assert [each["name"] for each in run.report["in_flight"]] == ["spin(long long)", "twice"]
    assert "libcuda.so.1" in run.err and "cudaLaunchKernel (returned)" in run.err


def test_pytorch_and_its_pools_earn_no_finding(traced):
    run = traced(replay=SAMPLES / "cuda-pytorch.records")
    assert [count for name, count in run.launches.items() if "launch_clamp_scalar" in name] == [5]
    assert {count for name, count in run.launches.items() if "gemm" in name} == {5}
    assert run.transfers == {"host_to_device": (1, 2**18), "device_to_host": (1, 2**18)}
    assert not all(buffer["released"] for buffer in run.report["buffers"])
    assert run.report["findings"] == []


def test_counts_beyond_the_limit_on_queries_say_at_least(traced, tmp_path):
    assert "at least" not in traced(replay=SAMPLES / "cuda-pytorch.records").err
    data = bytearray((SAMPLES / "cuda-pytorch.records").read_bytes())
    slots = np.frombuffer(data, RECORD, len(data) // SLOT_BYTES)
    last_call = np.flatnonzero(slots["kind"] == Kind.CALL)[-1]
    slots["kind"][last_call], slots["flags"][last_call] = Kind.UNTRACED, Flag.QUERY
    (tmp_path / "limited").write_bytes(data)
    run = traced(replay=tmp_path / "limited")
    calls = {each["name"]: each["at_least"] for each in run.report["calls"]}
    assert calls["cudaGetDevice"] and not calls["cudaLaunchKernel"]
    assert ", at least " in run.err.splitlines()[0]


@pytest.mark.parametrize(
    ("sample", "notes"), [("cuda-correct", ["no queries"]), ("opencl-without-layers", [])]
)
def test_missing_queries_are_noted_only_for_cuda_programs(traced, tmp_path, sample, notes):
    with open_records(SAMPLES / f"{sample}.records") as records:
        slots = np.concatenate([chunk for _, chunk in records.chunks()])
    added = np.zeros(1, RECORD)
    added["kind"], added["flags"], added["thread"] = Kind.UNTRACED, Flag.QUERY, slots["thread"][0]
    text = struct.pack("=HH60s", Kind.TEXT, 10, b"no queries")
    header = struct.pack("=8sIIQQ32x", MAGIC, VERSION, 0, *[len(slots) + 3] * 2)
    (tmp_path / "noted").write_bytes(header + slots.tobytes() + added.tobytes() + text)
    assert traced(replay=tmp_path / "noted").report["notes"] == notes


def test_nvidias_opencl_behind_a_loader_without_layers(traced):
    run = traced(replay=SAMPLES / "opencl-without-layers.records")
    assert not run.report["traced"] and "never started" in run.err


def test_kept_records_give_the_same_report(traced, c_program, tmp_path):
    first = traced(c_program("mistakes"), records=tmp_path / "kept", counters="task-clock")
    report = first.report
    again = traced(replay=tmp_path / "kept")
    assert (again.report, again.err) == (report, first.err)


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "records"


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    sample=st.sampled_from(
        [OPENCL_SAMPLE, SAMPLES / "cuda-mistakes.records", SAMPLES / "cuda-failed-launches.records"]
    ),
    chance=st.randoms(use_true_random=True),
)
def test_damaged_records_give_a_report_or_an_error(damaged, sample, chance):
    data = bytearray(sample.read_bytes())
    for _ in range(chance.choice([1, 10, 100])):
        slot = chance.randrange(len(data) // SLOT_BYTES) * SLOT_BYTES
        size = chance.choice([1, 8])
        values = [
            chance.randrange(41).to_bytes(size, "little"),
            b"\xff" * size,
            chance.randbytes(size),
        ]
        place = slot + chance.choice([0, chance.randrange(0, SLOT_BYTES, size)])
        data[place : place + size] = chance.choice(values)
    damaged.write_bytes(data)
    with suppress(SyncdError), open_records(damaged) as records:
        trace, faults = read_trace(records, records.saved_run())
        write_graph(trace, io.StringIO())
        write_timeline(trace, records, io.StringIO())
        with redirect_stdout(io.StringIO()) as summary:
            print_summary(make_report(trace, faults))
        assert summary.getvalue().startswith("syncctl trace: ")
