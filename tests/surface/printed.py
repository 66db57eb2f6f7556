"""The JSON keys that the commands really print, one line each."""

import json
import shlex
import sys

from syncd.simulator.demo import demo_environment
from tests.support.daemons import PROGRAMS, run
from tests.support.handhelds import make_cab

# Each with the name that its keys are listed under, in an order that gives it something to show.
COMMANDS = [
    ("list", "run -d 0 -- syncctl list --json"),
    ("info accelerator", "info 0 --json"),
    ("info handheld", "info --json"),
    ("top", "top --once --json"),
    (None, "reserve -d 0 --for 1h"),
    ("queue", "queue --json"),
    (None, "release -d 0"),
    ("history", "history --json"),
    ("history --by user", "history --by user --json"),
    ("status --all", "status --all --json"),
    ("doctor", "doctor --json"),
    ("status", "status --json"),
    ("clock handheld", "clock --json"),
    ("clock accelerator", "clock -d 0 --seconds 0.2 --json"),
    ("push", "push data /Temp --json"),
    ("ls", "ls /Temp/data --json"),
    ("app install", "app install app.cab --json"),
    ("app list", "app list --json"),
    ("launch", "launch --json /Temp/app.exe"),
    ("app remove", "app remove App --json"),
    ("reg import", "reg import a.reg --json"),
    ("reg get", "reg get HKLM/Software/A Name --json"),
    ("reg list", "reg list HKLM/Software/A --json"),
    ("sync", "sync data /Temp/synced --json"),
    ("backup", "backup saved --json"),
    ("export", "export calendar -d Simulated_PPC2003 calendar.ics --json"),
    ("snapshots", "snapshots saved --json"),
    (None, "rm /Temp/synced/a.txt"),
    ("restore", "restore saved --dry-run --json"),
    (None, "sync data /Temp/synced"),
    ("trash list", "trash list data --json"),
    ("trash restore", "trash restore data a.txt --json"),
    ("batch", "batch job.toml --json"),
    ("batch --status", "batch job.toml --status --json"),
    ("run --each", "run -d 0 --each commands.txt --json"),
    ("bench", "bench transfer -d 0 --sizes 64K --repeats 1 --json"),
    ("trace", f"trace --report report.json -- {shlex.quote(sys.executable)} program.py"),
]
FILES = {
    "data/a.txt": "a",
    "data/b:c.txt": "a name that a handheld cannot hold",
    "a.reg": '[HKLM\\Software\\A]\n"Name"="x"\n',
    "job.toml": 'match = {name = "*"}\nstep = [{action = "clock"}]\n',
    "commands.txt": "true\n",
    "program.py": """
import pyopencl as cl
context = cl.create_some_context(interactive=False)
queue, flags = cl.CommandQueue(context), cl.mem_flags.READ_WRITE
used, unused = cl.Buffer(context, flags, 4), cl.Buffer(context, flags, 4)
program = cl.Program(context, "kernel void one(global int *out) { *out = 1; }").build()
program.one(queue, (1,), None, used)
cl.enqueue_copy(queue, bytearray(4), used)
try:
    cl.Buffer(context, flags, 2**60)
except cl.Error:
    pass
""",
}
# Their keys are the device's, not ours.
OPEN_MAPS = (".opencl", ".environment", ".unmapped")


def keys_of(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from keys_of(item, path + "[]")
    elif isinstance(value, dict) and not path.endswith(OPEN_MAPS):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys_of(item, f"{path}.{key}")


async def printed(folder):
    (folder / "data").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    (folder / "app.cab").write_bytes(make_cab("App", {r"\Temp\app.exe": b"MZ"}))
    lines = set()
    async with demo_environment() as environment:
        environment |= {
            "PATH": f"{PROGRAMS}:{environment['PATH']}",
            "SYNCCTL_DEVICE": "Simulated_WM6",
            "XDG_STATE_HOME": str(folder / "state"),
        }
        for name, command in COMMANDS:
            arguments = shlex.split(command)
            result = await run(
                PROGRAMS / "syncctl", *arguments, env=environment, cwd=folder, check=False
            )
            if name:
                text = (folder / "report.json").read_text() if name == "trace" else result.out
                assert text, result
                lines |= {f"json {name} {key}" for key in keys_of(json.loads(text))}
    return lines
