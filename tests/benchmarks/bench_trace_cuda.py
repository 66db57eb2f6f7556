"""The time that tracing adds to PyTorch programs, beside the time that torch.profiler adds.

It needs an NVIDIA GPU, and a Python with PyTorch: `python3`, or the one named in TORCH_PYTHON.

Processes differ in speed by some percent, and so do moments. So each way of running has several
processes, and all take turns at short bursts. The profiler's start and stop are left out.
"""

import gzip
import json
import os
import statistics
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from syncd.tools.trace.libraries import has_cuda_driver
from tests.benchmarks.bench_trace import SYNCCTL

PYTHON = os.environ.get("TORCH_PYTHON", "python3")
WORKER = (PYTHON, Path(__file__).with_name("pytorch_workloads.py"))
WORKLOADS = (
    *("transformer", "small_operations", "perceptron", "convolutions", "decoding", "copies"),
    *("streams", "graphs"),
    # Do not tune the tracer on these two: they show whether a gain carries over.
    *("recurrent", "clustering"),
)
PROCESSES, ROUNDS, BURST_SECONDS = 3, 7, 0.05
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module", autouse=True)
def pytorch_with_a_gpu():
    if not has_cuda_driver() or subprocess.run([PYTHON, "-c", "import torch"]).returncode:
        pytest.skip("needs an NVIDIA GPU and PyTorch (set TORCH_PYTHON)")


def seconds_each(worker, workload, steps):
    print(workload, steps, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def median_steps(workers, workload):
    """The workers are in threes: untraced, profiled and traced."""
    for worker in workers:
        seconds_each(worker, workload, 2)
    steps = round(BURST_SECONDS / seconds_each(workers[0], workload, 20)) + 1
    times = [seconds_each(worker, workload, steps) for _ in range(ROUNDS) for worker in workers]
    return [statistics.median(times[way::3]) for way in range(3)]


def test_time_added(report, tmp_path):
    summaries = [tmp_path / f"{number}.json" for number in range(PROCESSES)]
    commands = [
        command
        for summary in summaries
        for command in (
            WORKER,
            (*WORKER, "profile"),
            (SYNCCTL, "trace", "--max-size", "4G", "--report", summary, "--", *WORKER),
        )
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        workers = [stack.enter_context(subprocess.Popen(each, **pipes)) for each in commands]
        medians = {workload: median_steps(workers, workload) for workload in WORKLOADS}
        for worker in workers:
            worker.stdin.close()
    for summary in summaries:
        found = json.loads(summary.read_text())
        busy = {each["name"] for each in found["ranges"] if each["device_seconds"]}
        assert busy >= set(WORKLOADS) and not found["truncated"]
        assert all(each["timed_launches"] == each["launches"] for each in found["kernels"])
    for workload, (plain, profiled, traced) in medians.items():
        name, ratio = f"trace: time added to {workload}", (traced - plain) / (profiled - plain)
        detail = (
            f"{found['devices'][0]['name']}; a step takes {plain * 1e6:.0f} us, "
            f"{traced / plain:.2f}x traced and {profiled / plain:.2f}x profiled"
        )
        report(name, ratio, "x torch.profiler's", at_most=0.5, detail=detail)
    plain, _, traced = medians["transformer"]
    report("trace: training step to untraced", traced / plain, "x", at_most=1.15)


def test_compressed_timeline(report, tmp_path):
    timeline = tmp_path / "timeline.json.gz"
    command = [SYNCCTL, "trace", "-o", timeline, "--", *WORKER]
    subprocess.run(command, input=b"transformer 200\n", check=True, capture_output=True)
    size, plain = timeline.stat().st_size, len(gzip.decompress(timeline.read_bytes()))
    detail = f"{size / 1e6:.1f} MB of {plain / 1e6:.0f} MB"
    report("trace: compressed timeline of training", size / plain, "x", at_most=0.1, detail=detail)
