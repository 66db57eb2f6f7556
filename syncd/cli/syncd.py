"""The entry point of `syncd`."""

from pathlib import Path
from typing import Annotated

import typer

from syncd.cli.program import BusOption, VersionOption, make_program, run_program

COMMANDS = {
    "Trying it out": {
        "demo": ("simulator:demo", "Run a command beside a private daemon."),
        "simulate": ("simulator:simulate", "Simulate a handheld."),
        "simulate-accelerator": (
            "simulator:simulate_accelerator",
            "Simulate an accelerator, inside `syncd demo`.",
        ),
    },
    "System": {
        "install": ("system:install", "Install syncd as a system service."),
        "uninstall": ("system:uninstall", "Remove what `syncd install` made."),
        "link": ("system:link_app", "Bring up a handheld's cable."),
    },
}

app = make_program({"syncd.cli": COMMANDS})


@app.callback(invoke_without_command=True)
def syncd(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Read this file instead of /etc/syncd/syncd.toml."),
    ] = None,
    bus: BusOption = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log in detail.")] = False,
    version: VersionOption = False,
) -> None:
    """Put handhelds and accelerators on the bus. With no command, run the daemon.

    Example: syncd demo -- syncctl list
    """
    if context.invoked_subcommand is None:
        from syncd.daemon.main import run_daemon

        run_daemon(config, bus, verbose)
    else:
        from syncd.cli.connecting import target

        target.bus = bus


def main() -> None:
    run_program(app, "syncd")
