"""The commands and common options of `syncctl`."""

import gc
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Annotated

import typer

from syncd.cli.output import show_log
from syncd.cli.program import BusOption, VersionOption, make_program, run_program
from syncd.cli.running import runs_async
from syncd.errors import InvalidInput, ProtocolError

COMMANDS = {
    "Devices": {
        "list": ("devices:list_devices", "List the connected devices."),
        "info": ("devices:info", "Describe one device."),
        "top": ("top:top", "Show what each device is doing now."),
        "watch": ("watching:watch", "Print each change as it happens."),
        "wait": ("watching:wait", "Wait for a device, and print its path."),
        "clock": ("clock:clock", "Compare a device's clock with this machine's."),
        "doctor": ("system:doctor", "Say why a device does not appear."),
        "exporter": ("metrics:exporter", "Serve metrics to Prometheus."),
        "manual": ("manual:manual", "Print a manual page."),
    },
    "Sharing": {
        "queue": ("sharing:queue", "Show who holds what, and who waits."),
        "reserve": ("sharing:reserve", "Hold a device for a time."),
        "release": ("sharing:release", "End a reservation."),
        "drain": ("sharing:drain", "Take a device out of service."),
        "undrain": ("sharing:undrain", "Put a device back in service."),
        "history": ("history:history", "Show who held what, and for how long."),
    },
    "Accelerators": {"refresh": ("devices:refresh", "Probe the OpenCL drivers again.")},
    "Handhelds": {
        "unlock": ("handhelds:unlock", "Unlock a handheld."),
        "status": ("handhelds:status", "Show its battery, storage and memory."),
    },
}
_COMMANDS_FOR_SEVERAL_HOSTS = (None, "list", "top", "queue", "history")
_COMMANDS_OVER_SSH = (*_COMMANDS_FOR_SEVERAL_HOSTS, "info", "watch", "wait")

# The heart works without the tools, and imports one only when its command is run.
# `git rm` leaves the folder behind with its __pycache__, as a package that has no origin.
_HAS_TOOLS = (_spec := find_spec("syncd.tools")) and _spec.origin
_TOOLS = {"syncd.tools": import_module("syncd.tools").COMMANDS} if _HAS_TOOLS else {}

app = make_program({"syncd.cli": COMMANDS} | _TOOLS, first="run")


@app.callback(invoke_without_command=True)
def syncctl(
    context: typer.Context,
    bus: BusOption = None,
    host: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[USER@]HOST[:PORT]",
            help="Look at another machine, over ssh: for info, watch and wait, and for list, top, "
            "queue and history, which take several. Repeat it or use commas.",
        ),
    ] = None,
    daemon_timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS",
            min=0.01,
            max=86400,
            envvar="SYNCCTL_DAEMON_TIMEOUT",
            help="Give up on a daemon that does not answer.",
        ),
    ] = 10,
    version: VersionOption = False,
) -> None:
    """List, watch and share this machine's accelerators and handhelds. With no command, list them.

    Examples:
    syncctl list
    syncctl info /org/synce/dev0
    syncctl run --type gpu -- python train.py
    syncctl --host gpu1,gpu2 top
    """
    from syncd.cli.connecting import target
    from syncd.client.connection import ssh_destination

    # The command is loaded by now.
    gc.freeze()
    gc.enable()
    hosts = tuple(dict.fromkeys(name.strip() for each in host or () for name in each.split(",")))
    for name in hosts:
        ssh_destination(name)
    if hosts and bus is not None:
        if bus != os.environ.get("SYNCCTL_BUS"):
            raise InvalidInput("--host and --bus cannot be used together")
        bus = None
    if hosts and context.invoked_subcommand not in _COMMANDS_OVER_SSH:
        raise InvalidInput(
            "--host works only with list, info, top, watch, wait, queue and history",
            f"Run `syncctl {context.invoked_subcommand}` on that machine through ssh.",
        )
    target.bus, target.hosts, target.timeout = bus, hosts or (None,), daemon_timeout
    if target.several and context.invoked_subcommand not in _COMMANDS_FOR_SEVERAL_HOSTS:
        raise InvalidInput("only list, top, queue and history take several hosts")
    if context.invoked_subcommand is None:
        from syncd.cli.devices import list_devices

        runs_async(list_devices)()


def main() -> None:
    # Loading a command makes many objects and next to no garbage, so collecting can wait.
    gc.disable()
    # Set here, since a Python caller has no such option.
    ProtocolError.default_advice = "To report this, repeat the command with `--record FILE.zip`."
    show_log("syncd.handheld")
    run_program(app, "syncctl")
