"""The NVIDIA reader in its child, against a stand-in for each generation of NVML."""

import asyncio
import os
import shutil
import sys
from contextlib import AsyncExitStack

import psutil
import pytest

from syncd.opencl.children import Child
from syncd.opencl.usage.host import Host
from syncd.util.processes import child_process
from tests.support.accelerators import start_with_accelerators, until
from tests.support.daemons import PATIENCE, needs_root, run
from tests.support.drivers import build_test_library
from tests.support.nvml import BOTH, COMPUTE, GRAPHICS, MPS_CLIENT, UNKNOWN_ERROR, UNSUPPORTED

MIB, GIB = 2**20, 2**30
ENDED_PID = 2**22 - 1


def request(nvml, memory=GIB):
    card = {"id": "card", "pci_address": "0000:01:00.0", "memory_bytes": memory}
    return {"source": "nvidia", "cards": [card | {"driver_library": str(nvml.library)}]}


def use_older_driver(nvml, version, calls, record_bytes):
    macros = [f'-DDRIVER="{version}"', f"-DPROCESS_CALLS={calls}", f"-DRECORD_BYTES={record_bytes}"]
    build_test_library("fake_nvml.c", nvml.library, "-Wl,-soname,libnvidia-ml.so.1", *macros)


@pytest.fixture
async def read(nvml):
    child = Child("syncd.opencl.usage.worker", os.environ | nvml.env)

    async def read(memory=GIB, **figures):
        nvml.set(1, **figures)
        return (await child.ask(request(nvml, memory), PATIENCE)).result["card"]

    yield read
    await child.stop()


@pytest.fixture
async def start_process(tmp_path):
    async def start(name, **options):
        program = shutil.copy(shutil.which("sleep"), tmp_path / name)
        return (await stack.enter_async_context(child_process([program, "600"], **options))).pid

    async with AsyncExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    "driver", [("440.33", "", 16), ("470.57", "_v2", 24), ("535.54.03", "_v3", 32)], ids=str
)
async def test_older_drivers_give_their_processes(nvml, read, driver):
    use_older_driver(nvml, *driver)
    running = [(COMPUTE, 700, GIB), (COMPUTE, 701, 5 * MIB), (BOTH, 702, -1)]
    found = await read(busy=90, used=MIB, processes=running)
    assert (found["busy_percent"], found["memory_used_bytes"]) == (90, MIB)
    sizes = [(each["pid"], each["memory_bytes"]) for each in found["processes"]]
    assert sizes == [(700, GIB), (701, 5 * MIB), (702, None)]


async def test_records_that_make_no_sense_leave_the_processes_unknown(read):
    found = await read(busy=7, processes=[(COMPUTE, 0, 4096)])
    assert (found["busy_percent"], found["processes"]) == (7, None)


async def test_a_failed_query_costs_only_its_figure(read):
    found = await read(busy=-UNKNOWN_ERROR, used=MIB)
    assert (found["busy_percent"], found["memory_used_bytes"]) == (None, MIB)
    found = await read(busy=4, used=-UNKNOWN_ERROR)
    assert (found["busy_percent"], found.get("memory_free_bytes")) == (4, None)


async def test_a_card_that_answers_nothing_is_a_fault(read):
    fault = {"fault": "NVML reports: Unknown Error", "lost": False}
    assert (await read())["processes"] == []
    # The first failure is in the queries, and the second in looking the card up again.
    assert [await read(error=UNKNOWN_ERROR), await read(error=UNKNOWN_ERROR)] == [fault, fault]
    assert (await read())["processes"] == []


async def test_a_card_without_memory_of_its_own_has_the_hosts(read):
    found = await read(120 * GIB, used=UNSUPPORTED, processes=[(COMPUTE, 700, 120 * GIB - MIB)])
    assert (found["memory_used_bytes"], found["memory_free_bytes"]) == (120 * GIB - MIB, MIB)
    found = await read(2**50, used=UNSUPPORTED)
    assert 0 < found["memory_free_bytes"] < psutil.virtual_memory().total


async def test_idle_services_are_told_from_jobs(read, start_process):
    names = ["nvidia-cuda-mps-server", "gnome-remote-desktop-daemon", "train", "client", "shell"]
    pids = [await start_process(name) for name in names]
    types = [COMPUTE, COMPUTE, COMPUTE, MPS_CLIENT, GRAPHICS]
    found = await read(processes=zip(types, pids, [27 * MIB] * 5, strict=True))
    by_pid = {each["pid"]: each["type"] for each in found["processes"]}
    assert list(map(by_pid.get, pids)) == ["service", "service", "compute", "compute", "graphics"]


@needs_root
async def test_a_process_has_its_owners_uid_until_it_ends(read):
    async with child_process(["sleep", "600"], preexec_fn=lambda: os.setuid(1234)) as job:
        found = await read(processes=[(COMPUTE, job.pid, 1), (COMPUTE, ENDED_PID, 1)])
    assert [each["uid"] for each in found["processes"]] == [1234, None]


@needs_root
async def test_a_pid_that_may_be_the_hosts_has_no_owner_in_a_container(nvml):
    use_older_driver(nvml, "470.57", "_v2", 24)
    nvml.set(1, processes=[(COMPUTE, 1, 1)])
    program = f"""
from syncd.opencl.usage.worker import work
print(work({request(nvml)!r}, print)["card"]["processes"][0]["uid"])
"""
    command = [sys.executable, "-c", program]
    inside = await run("unshare", "--pid", "--fork", "--mount-proc", *command, env=nvml.env)
    assert inside.out.split()[-1] == "None"
    if Host().has_host_pids():
        assert (await run(*command, env=nvml.env)).out.split()[-1] == "0"


async def test_an_xid_error_is_given_once_unless_a_program_caused_it(nvml, read):
    assert (await read())["error"] == ""
    for xid, error in [(79, "XID 79"), ("", ""), (31, "")]:
        (nvml.folder / "0000:01:00.0.xid").write_text(str(xid))
        assert (await read())["error"] == error


async def test_figures_from_before_a_stall_are_read_again(nvml):
    nvml.set(1)
    (nvml.folder / "hang").touch()
    program = f"""
from syncd.opencl.usage import worker
worker.STALLED_SECONDS = 0
card = worker.work({request(nvml)!r}, print)["card"]
print(card["busy_percent"], len(card["processes"]), card["error"])
"""
    reading = asyncio.create_task(run(sys.executable, "-c", program, env=nvml.env))

    async def hangs():
        return nvml.readings()

    await until(hangs)
    nvml.set(1, busy=99, processes=[(COMPUTE, 700, GIB)])
    (nvml.folder / "0000:01:00.0.xid").write_text("119")
    (nvml.folder / "hang").unlink()
    assert (await reading).out.splitlines()[-1] == "99 1 XID 119"


async def test_a_hanging_reader_ends_with_a_killed_daemon(nvml, start_daemon, client):
    nvml.add_driver(cards=1)
    (nvml.folder / "hang").touch()
    daemon = await start_with_accelerators(start_daemon, client, nvml.env)
    asking = asyncio.create_task(client.list_usage())

    async def hangs():
        return nvml.readings()

    await until(hangs)
    (reader,) = psutil.Process(daemon.process.pid).children()
    daemon.process.kill()
    await asyncio.gather(asking, return_exceptions=True)

    async def ended():
        try:
            return reader.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(ended)
