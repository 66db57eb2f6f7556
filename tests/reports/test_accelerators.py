"""The figures of the real cards in this folder's reports."""

import json
import math
from pathlib import Path

import pytest

from syncd.opencl.usage.recording import replay
from syncd.simulator.reports import read_report
from tests.reports.test_reports import REPORTS
from tests.support.daemons import PROGRAMS, run

MIB = 2**20


@pytest.mark.parametrize("path", REPORTS, ids=lambda path: path.name)
def test_no_recorded_answer_breaks_a_reader(path):
    for card in read_report(path).accelerators:
        fault = replay(card).reading.get("fault", "")
        assert not fault.startswith("its reader failed") or "cannot start" in fault


async def test_an_h100_under_load_has_the_figures_that_nvidia_smi_gave():
    """nvidia-smi ran twice a second during the report, beside a PyTorch job with the pid 643."""
    file = Path(__file__).with_name("nvidia-h100-busy.zip")
    command = ["syncctl", "top", "--once", "--json"]
    (card,) = json.loads(
        (await run(PROGRAMS / "syncd", "demo", "--replay", file, "--", *command)).out
    )
    usage = card["usage"]
    assert (card["name"], card["activity"]) == (
        "NVIDIA H100 80GB HBM3",
        "in-use-without-reservation",
    )
    assert usage["busy_percent"] == 100
    # nvidia-smi rounds up.
    assert math.ceil(usage["memory_used_bytes"] / MIB) == 11727
    assert math.ceil(usage["memory_free_bytes"] / MIB) == 69353
    assert 59 <= usage["temperature_celsius"] <= 61
    assert 691.9 <= usage["power_watts"] <= 695.8
    (job,) = usage["processes"]
    assert (job["pid"], job["memory_bytes"], job["type"]) == (10_000_643, 11718 * MIB, "compute")
