"""A sync with nothing to do: the whole `syncctl` process, with 4 ms added to each reply."""

import json
import statistics
import sys
from typing import NamedTuple

import pytest

from tests.support.daemons import PROGRAMS, run
from tests.tools.sync.pair import REMOTE, write

LATENCY = 0.004
FILES_IN_A_FOLDER = 100
# A small parent, since a child's peak memory starts from that of the process that forked it.
MEASURE = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
done = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE)
seconds, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
report = json.loads(done.stdout)
assert not report["changes"]
print(json.dumps([seconds, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024]))
"""

pytestmark = pytest.mark.timeout(3600)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float


@pytest.fixture
def idle_sync(dock, bus, tmp_path):
    """Sync so many files for real, then measure runs that find nothing to do."""

    async def measure(generation, files):
        unit, here = await dock(generation), tmp_path / f"local-{files}"
        for folder in (here, unit.path(REMOTE)):
            write(folder, {f"{n // FILES_IN_A_FOLDER}/{n}.csv": str(n) for n in range(files)})
        command = (PROGRAMS / "syncctl", "sync", here, REMOTE, "--json", "-d", unit.info.path)
        env = {"DBUS_SYSTEM_BUS_ADDRESS": bus.address, "XDG_STATE_HOME": tmp_path / "state"}
        assert (await run(*command, env=env)).json()["unchanged_files"] == files
        unit.options.latency, costs = LATENCY, []
        for _ in range(3):
            unit.calls.clear()
            unit.read_from.clear()
            costs.append(
                json.loads((await run(sys.executable, "-c", MEASURE, *command, env=env)).out)
            )
        return unit, Cost(*map(statistics.median, zip(*costs, strict=True)))

    return measure


async def test_calls_and_reads(idle_sync, generation, report):
    unit, cost = await idle_sync(generation, 10_000)
    name = f"idle sync of 10,000 files in 100 folders, {generation}"
    report(name, unit.calls.total(), "calls", at_most=130, detail=f"{cost.seconds:.2f} s")
    others = [path for path in unit.read_from if not path.endswith(".syncd-marker")]
    report(name, len(others), "files read besides the marker", at_most=0)


async def test_growth(idle_sync, report):
    """Linear growth makes a file cost as much in the last 90,000 as in the first 10,000.

    The base is one file. With 100, a run opens files until it has made as many calls as listing
    10,000 takes, so those would seem to cost no time on the link.
    """
    base, small, large = [(await idle_sync("modern", files))[1] for files in (1, 10_000, 100_000)]
    for name, least, middle, most in zip(Cost._fields, base, small, large, strict=True):
        ratio = ((most - middle) / 90_000) / ((middle - least) / 9_999)
        detail = f"{least:.2f} at 1 file, {middle:.2f} at 10,000, {most:.2f} at 100,000"
        subject = f"idle sync, {name.replace('_', ' ')} for each further file"
        report(subject, ratio, "times that of the first 10,000", at_most=1.5, detail=detail)
