"""`syncctl bench` beside clpeak, and `syncctl clock`, on each PoCL device and NVIDIA card.

Both programs start with empty kernel caches.
"""

import json
import os
import re
import shutil
import subprocess
import time

import pytest

from syncd.opencl.clock import measure_clock
from syncd.opencl.drivers import driver_environment, find_drivers
from syncd.opencl.probe.runner import probe_driver
from tests.support.daemons import PROGRAMS

GIGA = 1e9
CLOCK_RUNS = 5

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(params=["pocl", "nvidia"])
async def device(request):
    for driver in find_drivers():
        if request.param in driver.library:
            for found in (await probe_driver(driver, 60)).devices:
                return found
    return pytest.skip(f"there is no {request.param} device")


def timed(command, environment, cache):
    cache.mkdir()
    caches = dict.fromkeys(("POCL_CACHE_DIR", "CUDA_CACHE_PATH"), str(cache))
    started = time.perf_counter()
    output = subprocess.check_output(command, env={**environment, **caches})
    return output, time.perf_counter() - started


def run_clpeak(device, folder):
    """Its best figure in each group, in base units, and its time."""
    place = ["-p", str(device.platform_index), "-d", str(device.device_index)]
    command = ["clpeak", *place]
    # It gets the same pinned threads that `syncctl bench` asks PoCL for.
    environment = driver_environment(device.driver_library) | {"POCL_AFFINITY": "1"}
    output, seconds = timed(command, environment, folder / "theirs")

    def best(pattern):
        lines = re.search(pattern, output.decode(), re.DOTALL)[0]
        return max(map(float, re.findall(r": ([\d.]+)", lines))) * GIGA

    return {
        "global read": best(r"Global memory bandwidth.*?\n\n"),
        "float multiply-add": best(r"Single-precision compute.*?\n\n"),
        "pinned to device": best(r"enqueueWriteBuffer .*?\n"),
        "pinned to host": best(r"enqueueReadBuffer .*?\n"),
    }, seconds


def best_uncached(figures, name):
    named = [figure for figure in figures if figure["name"] == name]
    largest = max(figure["parameters"].get("size_bytes", 0) for figure in named)
    at_largest = [each for each in named if each["parameters"].get("size_bytes", 0) == largest]
    return max(at_largest, key=lambda figure: figure["median"])


@pytest.mark.skipif(not shutil.which("clpeak"), reason="clpeak is not installed")
async def test_beside_clpeak(device, start_daemon, bus, report, tmp_path):
    await start_daemon(accelerators=True)
    theirs, their_seconds = run_clpeak(device, tmp_path)
    command = [PROGRAMS / "syncctl", "--bus", bus.address, "bench", "-d", device.id, "--json"]
    output, seconds = timed(command, os.environ, tmp_path / "ours")
    figures = json.loads(output)["devices"][0]["figures"]

    on_gpu = device.type == "gpu"
    targets = dict(
        zip(theirs, (0.99, 0.99, 2, 2) if on_gpu else (0.95, 2, None, None), strict=True)
    )
    for name, target in targets.items():
        ours = best_uncached(figures, name)
        detail = f"{ours['median'] / GIGA:,.1f} against {theirs[name] / GIGA:,.1f} G{ours['unit']}"
        if ours["limit"]:
            detail += f"; {ours['median'] / ours['limit']:.1%} of {ours['limit'] / GIGA:,.1f}"
        ratio = ours["median"] / theirs[name]
        report(f"{device.name}: {name}", ratio, "x clpeak", at_least=target, detail=detail)
    if (rate := best_uncached(figures, "float multiply-add"))["limit"]:
        share = 100 * rate["median"] / rate["limit"]
        report(f"{device.name}: float multiply-add", share, "% of its limit", at_least=97)
    name, detail = f"{device.name}: default run", f"{seconds:.1f} s against {their_seconds:.1f} s"
    report(name, seconds / their_seconds, "x clpeak's time", at_most=0.25, detail=detail)
    if on_gpu:
        report(name, seconds, "s", at_most=15)


async def test_clock_bound(device, report):
    clocks = [await measure_clock(device) for _ in range(CLOCK_RUNS)]
    if device.type == "cpu":
        assert all(abs(clock.offset_ns) <= clock.error_ns for clock in clocks)
    drift = f"drift {clocks[-1].drift_ppm:+.2f} ± {clocks[-1].drift_error_ppm:.2f} ppm"
    report(
        f"{device.name}: clock bound, worst of {CLOCK_RUNS}",
        max(clock.error_ns for clock in clocks) / 1000,
        "µs",
        at_most=2 if device.type == "cpu" else 10,
        detail=f"{'/'.join({clock.method for clock in clocks})}; {drift}",
    )
