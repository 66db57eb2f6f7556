"""`syncctl launch` and `syncctl app`."""

from pathlib import Path
from typing import Annotated

import typer

from syncd.cli.connecting import open_handheld
from syncd.cli.options import DeviceOption, JsonOption
from syncd.cli.output import notify, print_json, print_line, print_result, progress_bar
from syncd.cli.program import passes_options_on
from syncd.handheld.cabinets import check_cab
from syncd.handheld.programs import DEFAULT_TIMEOUT, Installation, Programs

TimeoutOption = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", min=0, help="How long to wait; the handheld may ask its user to confirm."
    ),
]

app = typer.Typer(
    help="List, install and remove a handheld's programs.\n\nExample: syncctl app install scan.cab",
)


@passes_options_on
async def launch(
    program: Annotated[
        str,
        typer.Argument(metavar="PROGRAM", help="A path, or the name of a program in \\Windows."),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARGS", help="Passed on, options too."),
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a program on a handheld. Its output and exit code cannot be read.

    Example: syncctl launch -d Scanner '/Program Files/Scan/scan.exe' -debug
    """
    async with open_handheld(device) as handheld:
        process_id = await handheld.programs.launch(program, arguments or ())
    started = f"Started {program} as process {process_id:#010x}"
    print_result({"program": program, "process_id": process_id}, [started], as_json)


@app.command("list")
async def list_programs(device: DeviceOption = None, as_json: JsonOption = False) -> None:
    """List the installed programs.

    Example: syncctl app list
    """
    async with open_handheld(device) as handheld:
        installed = await handheld.programs.installed()
    print_result([{"name": name} for name in installed], installed, as_json)


@app.command()
async def install(
    cabs: Annotated[
        list[str], typer.Argument(metavar="CAB", help="The .cab files, in the order to install.")
    ],
    remote: Annotated[
        bool, typer.Option("--remote", help="The files are on the handheld. They are kept.")
    ] = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Install CABs, and compare each with the handheld afterwards. Stops at the first failure.

    Examples:
    syncctl app install netcf.cab scan.cab
    syncctl app install --remote '/Storage Card/scan.cab'
    """
    for cab in () if remote else cabs:
        check_cab(Path(cab))
    done: list[Installation] = []
    try:
        async with open_handheld(device) as handheld:
            for cab in cabs:
                done.append(await _install(handheld.programs, cab, timeout, remote=remote))
                for copy in done[-1].saved:
                    notify(f"the handheld's own {copy.name} is kept as {copy}")
                if not as_json:
                    print_line(f"Installed {done[-1].name}")
    finally:
        if as_json and done:
            print_json(done if len(cabs) > 1 else done[0])


async def _install(programs: Programs, cab: str, timeout: float, *, remote: bool) -> Installation:
    if remote:
        return await programs.install_remote(cab, timeout=timeout)
    with progress_bar() as on_progress:
        return await programs.install(cab, timeout=timeout, on_progress=on_progress)


@app.command()
async def remove(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="As `syncctl app list` shows it, in any case.")
    ],
    timeout: TimeoutOption = DEFAULT_TIMEOUT,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove a program, and check that it is gone.

    Example: syncctl app remove 'Acme Scan'
    """
    async with open_handheld(device) as handheld:
        removed = await handheld.programs.remove(name, timeout=timeout)
    print_result({"name": removed}, [f"Removed {removed}"], as_json)
