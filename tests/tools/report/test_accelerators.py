"""Accelerators in `syncctl report` and in its replay, through a stand-in for NVML."""

import json
import os
import shutil
import zipfile
from uuid import UUID

from syncd.simulator.reports import MEMBER, read_report
from syncd.util.processes import child_process
from tests.support.accelerators import start_with_accelerators
from tests.support.daemons import PROGRAMS, run
from tests.support.drivers import nvidia_gpu
from tests.support.nvml import COMPUTE, UNKNOWN_ERROR

MIB = 2**20
SECRET_UUID = UUID("5ec2e7aa-1234-4abc-9def-0123456789ab")


async def test_cards_are_replayed_without_what_is_private(
    nvml, start_daemon, client, syncctl, tmp_path
):
    nvml.add_driver(cards=2)
    first = nvidia_gpu(SECRET_UUID.int, "Card of plantedlogin", bus=1)
    nvml.driver.set_devices([first, nvml.cards[1]])
    await start_with_accelerators(start_daemon, client, nvml.env)
    program = shutil.copy(shutil.which("sleep"), tmp_path / "plantedjob")
    file = tmp_path / "report.zip"
    async with child_process([program, "918273645"]) as job:
        nvml.set(1, busy=91, used=300 * MIB, processes=[(COMPUTE, job.pid, 200 * MIB)])
        nvml.set(2, error=UNKNOWN_ERROR)
        await syncctl("report", file, env=nvml.env | {"USER": "plantedlogin"})

    document = zipfile.ZipFile(file).read(MEMBER).decode().replace("-", "").lower()
    for secret in ("planted", "918273645", SECRET_UUID.hex, tmp_path.name):
        assert secret not in document and secret.encode().hex() not in document
    card, _ = read_report(file).accelerators
    assert card.id == f"nvidia-{card.opencl['CL_DEVICE_UUID_KHR']}"
    (uid,), (uid_again,) = (each[f"owner of process {job.pid}"] for each in card.readings)
    assert uid == uid_again != os.getuid()

    command = ["syncctl", "top", "--once", "--json"]
    shown = await run(PROGRAMS / "syncd", "demo", "--replay", file, "--", *command)
    busy, broken = (each["usage"] for each in json.loads(shown.out))
    assert (busy["activity"], busy["busy_percent"]) == ("in-use-without-reservation", 91)
    assert (busy["memory_used_bytes"], busy["power_watts"]) == (300 * MIB, 70)
    (process,) = busy["processes"]
    assert (process["memory_bytes"], process["user"]) == (200 * MIB, f"uid {uid}")
    assert (broken["activity"], broken["reason"]) == ("unknown", "NVML reports: Unknown Error")
