"""What both programs share: the table of commands, the one error handler, and the exit code."""

import gc
import importlib
import inspect
import io
import os
import signal
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn, TypeVar

import typer
from typer.core import TyperGroup

from syncd import __version__
from syncd.cli.output import note
from syncd.cli.running import Terminated, runs_async
from syncd.errors import InvalidInput, SyncdError

# For each heading in the help: each command's name, its "module:attribute", and its line there.
CommandTable = Mapping[str, Mapping[str, tuple[str, str]]]
Command = TypeVar("Command", bound=Callable[..., object])

# The headings and the commands that get --record.
_FOR_HANDHELDS = ("Handhelds", "Sync", "clock")


def passes_options_on(command: Command) -> Command:
    """Options that follow this command's first argument belong to the program that it starts."""
    vars(command)["context_settings"] = {"allow_interspersed_args": False}
    return command


def make_program(tables: Mapping[str, CommandTable], first: str = "") -> typer.Typer:
    """`tables` has one for each package. A command's module is imported only when it is run.

    The help has the headings and commands in order, but `first` opens its own heading.
    """
    found = [
        (name, (heading, f"{package}.{place}", summary))
        for package, table in tables.items()
        for heading, commands in table.items()
        for name, (place, summary) in commands.items()
    ]
    headings = [heading for _, (heading, _, _) in found]
    rows = dict(sorted(found, key=lambda row: (headings.index(row[1][0]), row[0] != first)))

    class LazyGroup(TyperGroup):
        def format_help(self, ctx: Any, formatter: Any) -> None:
            _format_help(ctx, formatter)

        def list_commands(self, ctx: Any) -> list[str]:
            return list(rows)

        def list_summaries(self) -> list[tuple[str, str, str]]:
            return [(heading, name, summary) for name, (heading, _, summary) in rows.items()]

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            if cmd_name not in rows:
                # typer needs only the names to suggest the nearest command.
                self.commands = dict.fromkeys(rows, self)
                return None
            heading, place, _ = rows[cmd_name]
            return _load(cmd_name, place, heading in _FOR_HANDHELDS or cmd_name in _FOR_HANDHELDS)

    return typer.Typer(
        cls=LazyGroup,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )


def _load(name: str, place: str, recordable: bool) -> Any:
    module, _, attribute = place.partition(":")
    target = getattr(importlib.import_module(module), attribute)
    if isinstance(target, typer.Typer):
        app = target
    else:
        app = typer.Typer(add_completion=False)
        app.command(context_settings=vars(target).get("context_settings"))(target)
    for registered in app.registered_commands:
        if inspect.iscoroutinefunction(registered.callback):
            if recordable:
                from syncd.cli.recording import with_record_option

                registered.callback = with_record_option(registered.callback)
            registered.callback = runs_async(registered.callback)
    command: Any = typer.main.get_group(app) if app is target else typer.main.get_command(app)
    command.name = name
    for each in (command, *getattr(command, "commands", {}).values()):
        each.format_help = _format_help
    return command


def _format_help(context: Any, formatter: Any) -> None:
    from syncd.cli.help import describe, write_help

    write_help(describe(context), formatter)


def _print_version(context: typer.Context, wanted: bool) -> None:
    if wanted:
        print(context.info_name, __version__)
        raise typer.Exit


BusOption = Annotated[
    str | None,
    typer.Option(
        "--bus",
        metavar="BUS",
        envvar="SYNCCTL_BUS",
        help="system (the default), session or a unix: address.",
    ),
]
VersionOption = Annotated[
    bool,
    typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
]


def run_program(app: typer.Typer, name: str) -> NoReturn:
    """Run a program to its exit. A failure is a line or two on stderr, never a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = app(prog_name=name, standalone_mode=False) or 0
        if sys.stdout:  # The shell's `>&-` leaves none.
            sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        code = 128 + signal.SIGINT
    except Terminated as ending:
        code = 128 + ending.args[0]
    except typer.TyperException as error:
        code = _report(_usage_error(error, name), name)
    except Exception as error:
        code = _report(error, name)
    # The interpreter's last search for cycles would take a tenth of a short command's time.
    gc.freeze()
    sys.exit(code)


def _usage_error(error: typer.TyperException, name: str) -> SyncdError:
    context = getattr(error, "ctx", None)
    message = " ".join(error.format_message().split())
    if context and message.startswith("Missing argument"):
        from syncd.cli.help import usage

        # Given only `pull REMOTE`, typer would say that REMOTE is the one missing.
        message = f"too few arguments; usage: {usage(context)}"
    kind = InvalidInput if error.exit_code == InvalidInput.exit_code else SyncdError
    return kind(message, f"See `{context.command_path if context else name} --help`.")


def first_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _report(error: BaseException, name: str) -> int:
    error = first_error(error)
    if isinstance(error, SyncdError):
        message, advice, code = error.message, error.advice, error.exit_code
    elif isinstance(error, OSError):
        _abandon_stdout()
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        subject = f"{error.filename}: " if error.filename else ""
        message, advice, code = f"{subject}{error.strerror or error}", "", 1
    elif os.environ.get("SYNCD_DEBUG"):
        raise error
    else:
        message, code = f"internal error: {error!r}", 1
        advice = "Run it again with SYNCD_DEBUG=1, and report the traceback."
    if message:
        note(f"{name}: {message}")
        if advice:
            note(advice)
    return code


def _abandon_stdout() -> None:
    """Keep the interpreter's last flush from failing a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
