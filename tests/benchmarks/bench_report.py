"""`syncctl report` and --record: whole processes, 4 ms added to each reply."""

import os
import shutil
import statistics
import time

import pytest

from tests.benchmarks.bench_transfer import LATENCY, small_files
from tests.handheld.trees import write_tree

ROUNDS = 5

pytestmark = pytest.mark.timeout(900)


async def seconds(command):
    start = time.perf_counter()
    await command
    return time.perf_counter() - start


async def test_a_report(dock, generation, syncctl, report, tmp_path):
    await dock(generation, latency=LATENCY)
    taken = await seconds(syncctl("report", tmp_path / "report.zip"))
    report(f"report of one handheld, {generation}", taken, "s", at_most=10)


@pytest.mark.parametrize("way", ["pull", "push"])
@pytest.mark.parametrize("files", ["one file of 64 MiB", "400 files of 1 KiB"])
async def test_recording_a_copy(dock, syncctl, report, tmp_path, way, files):
    unit = await dock(latency=LATENCY)
    here, there = (tmp_path / "here", f"{tmp_path}/here"), (unit.path("/Temp"), "/Temp")
    (sources, source), (targets, target) = (here, there) if way == "push" else (there, here)
    write_tree(sources / "job", small_files() if "400" in files else {"a": os.urandom(64 * 2**20)})
    targets.mkdir(exist_ok=True)
    times = {(): [], ("--record", tmp_path / "record.zip"): []}
    for _ in range(ROUNDS):
        for options, taken in times.items():
            taken.append(await seconds(syncctl(way, *options, f"{source}/job", target)))
            shutil.rmtree(targets / "job")
            (tmp_path / "record.zip").unlink(missing_ok=True)
    plain, recorded = map(statistics.median, times.values())
    detail = f"{recorded:.2f} s, {plain:.2f} s without"
    report(f"{way} {files} with --record", recorded / plain, "x", at_most=1.05, detail=detail)
