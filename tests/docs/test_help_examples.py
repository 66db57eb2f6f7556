"""The examples in each command's `--help`, run in the demo as they are written."""

import re
import shlex
from contextlib import AsyncExitStack

import pytest

from syncd.cli.help import describe
from syncd.simulator.databases import sample_databases
from syncd.simulator.demo import running_demo
from tests.cli.test_help import COMMANDS
from tests.docs.reader import Reader, parse
from tests.support.handhelds import make_cab
from tests.support.programs import require
from tests.support.tracing import TRACED_PROGRAMS

EXAMPLES = list(dict.fromkeys(e for each in COMMANDS.values() for e in describe(each).examples))
# They need root, a mount namespace, other machines or minutes, or would listen beyond loopback.
ONLY_PARSED = r"sudo |.*(--host|--slurm|0\.0\.0\.0)|syncctl (mount|bench$)"
FOR_ACCELERATORS = (
    r"eval|syncd (demo --gpus|simulate-accelerator)|syncctl (list|info|top|refresh|clock -d 0"
    r"|doctor|manual|run|queue|reserve|release|history|bench|trace|debug)"
)
PROGRAM = r"\Program Files\Scan\scan.exe"
PROVISIONING = r"""<wap-provisioningdoc><characteristic type="Registry">
<characteristic type="HKLM\Software\Acme"><parm name="Network" value="depot"/></characteristic>
</characteristic></wap-provisioningdoc>"""


def blocks(for_accelerators):
    return [
        ("sh", f"{example}\n")
        for example in EXAMPLES
        if not re.match(ONLY_PARSED, example)
        and bool(re.match(FOR_ACCELERATORS, example)) == for_accelerators
    ]


@pytest.mark.parametrize("example", [each for each in EXAMPLES if re.match(ONLY_PARSED, each)])
def test_an_example_that_cannot_run_here_is_accepted(example):
    parse(shlex.split(example.removeprefix("sudo ")))


@pytest.fixture
async def demo_and_reader(tmp_path, request, trace_environment):
    async with AsyncExitStack() as stack:
        demo = await stack.enter_async_context(running_demo(real_accelerators=True))
        yield demo, Reader(tmp_path, demo.environment, stack, request)


async def test_the_examples_for_accelerators(demo_and_reader):
    require("gdb")
    demo, reader = demo_and_reader
    for _ in range(3):
        demo.accelerators.add({"memory": "80G"})
    reader.write("train.py", "print('trained')\n")
    reader.write("sweep.txt", "python train.py\n")
    for name in ("counts.c", "common.h"):
        reader.write(name, (TRACED_PROGRAMS / name).read_text().replace("twice", "blur"))
    await reader.shell("gcc -g -pthread -o filter counts.c -lOpenCL")
    reader.before("syncctl release", "unset CUDA_VISIBLE_DEVICES SYNCCTL_DEVICE SYNCCTL_RESERVED")
    reader.before("syncctl bench", "export SYNCCTL_DEVICE=0")
    assert "trained" in await reader.follow(blocks(for_accelerators=True))
    assert list(reader.folder.glob("dumps/blur*"))


async def test_the_examples_for_handhelds(demo_and_reader):
    demo, reader = demo_and_reader
    options = {"name": "Scanner7", "model": "MC9090", "generation": "legacy"}
    volumes = {"storage_card": 2**20, "built_in_flash": 2**20}
    machine = demo.handheld(await demo.add_handheld(**options, **volumes)).machine
    for database in sample_databases():
        machine.databases.add(database)
    await demo.add_handheld(name="Modern")
    reader.variables["SYNCCTL_DEVICE"] = "Scanner7"
    reader.copy_examples()
    inventory = make_cab("Inventory", {r"\Program Files\Inventory\inventory.exe": b"MZ"})
    for name, content in {
        "scan.cab": make_cab("Acme Scan", {PROGRAM: b"MZ"}),
        "netcf.cab": make_cab("Runtime", {r"\Windows\runtime.dll": b"MZ"}),
        "warehouse/inventory.cab": inventory,
        "scanner.reg": 'REGEDIT4\n[HKEY_LOCAL_MACHINE\\Software\\Acme]\n"Port"="4"\n',
        "wifi.xml": PROVISIONING,
        "serial.txt": "07142520\n",
        **dict.fromkeys(("job/a.csv", "survey/day1.csv", "scanner.log", "b.csv"), "4711\n"),
    }.items():
        reader.write(name, content)
    await reader.shell("""
        syncctl app install scan.cab; syncctl reg import scanner.reg
        syncctl push job scanner.log b.csv /Temp; syncctl push scanner.log '/My Documents/c.csv'
        syncctl push scan.cab '/Storage Card'; syncctl push serial.txt /IPSM
    """)
    reader.before("syncctl provision", "SYNCCTL_DEVICE=Modern \\")
    reader.before("syncctl reg export", "syncctl reg import scanner.reg")
    reader.before(
        "syncctl trash restore day1.csv",
        "syncctl rm '/My Documents/Survey/day1.csv'; syncctl sync survey '/My Documents/Survey'",
    )
    reader.before("syncctl restore backups/ipaq", "syncctl backup backups/ipaq")
    reader.before("syncctl batch warehouse.toml --status", "syncctl batch warehouse.toml")
    for start in ("watch", "cat -f", "batch warehouse.toml --follow"):
        reader.runs_until_stopped(f"syncctl {start}")
    reader.runs_until_stopped("syncd simulate scanner")
    await reader.follow(blocks(for_accelerators=False))
    assert (reader.folder / "recovered" / "day1.csv").read_text() == "4711\n"
