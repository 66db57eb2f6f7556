"""`syncctl debug`: stop an OpenCL program at a kernel, and look at its buffers."""

from typing import Annotated

import typer

from syncd.cli.program import passes_options_on
from syncd.errors import InvalidInput


@passes_options_on
async def debug(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="What to run.")
    ] = None,
    batch: Annotated[
        bool, typer.Option("--batch", help="Exit after the --ex commands, with no prompt.")
    ] = False,
    ex: Annotated[
        list[str] | None,
        typer.Option(metavar="COMMAND", help="Run a gdb command first. Can be repeated."),
    ] = None,
    gdb: Annotated[str, typer.Option(metavar="PROGRAM", help="The gdb to use.")] = "gdb",
) -> None:
    """Run an OpenCL program under gdb, with commands for its kernels and buffers.

    At gdb's prompt, `help ocl` lists them.

    Examples:
    syncctl debug -- ./filter
    syncctl debug --batch --ex 'ocl break kernel blur:3' --ex run --ex 'ocl print 2' -- ./filter
    """
    from syncd.tools.trace.debug.session import debug_command

    if not command:
        raise InvalidInput("no command to debug", "Name it last: `syncctl debug -- ./program`.")
    commands = ex or (["run"] if batch else [])
    raise typer.Exit(await debug_command(command, gdb, commands, batch=batch))
