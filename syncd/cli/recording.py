"""`--record FILE.zip`, which every handheld command has, and the writing of a report."""

import functools
import inspect
import os
import stat
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from syncd.cli.connecting import target
from syncd.cli.output import note, notify
from syncd.errors import DeviceLost, InvalidInput, ProtocolError, SyncdError

if TYPE_CHECKING:
    from syncd.simulator.recording import Recorder
    from syncd.simulator.reports import Report

AsyncCommand = Callable[..., Coroutine[Any, Any, None]]

_RecordOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE.zip", help="Save its calls and replies, for a bug report."),
]
_IF_STILL_DOCKED = "If it was docked all along, add `--record FILE.zip` to report this."
_CONTENTS = (
    "It holds versions and models, and the names, sizes and times of the files, programs, keys,"
    " values and databases that were used or listed, but not their contents. In those names, this"
    " machine's users and host name, the handhelds' names, GUIDs and mail addresses are replaced,"
    " and nothing else. It has no password or command line. Nothing was sent."
)


def with_record_option(command: AsyncCommand) -> AsyncCommand:
    own = dict(inspect.signature(command).parameters)
    # typer fills only one parameter with its context, so the command's own is shared.
    takes_context = own.pop("context", None) is not None

    @functools.wraps(command)
    async def run(*, record: Path | None, context: typer.Context, **given: Any) -> None:
        if takes_context:
            given["context"] = context
        if record is None:
            try:
                await command(**given)
            except DeviceLost as loss:
                # A unit that hangs up or stalls on a call looks like one that was unplugged.
                if ProtocolError.default_advice not in loss.advice:
                    loss.advice = f"{loss.advice} {_IF_STILL_DOCKED}".lstrip()
                raise
            return
        record = record.absolute()  # libfuse changes the current folder.
        with recording(record) as recorder:
            try:
                await command(**given)
            except BaseException:
                try:
                    save(record, recorder.report(context.command_path))
                except SyncdError as error:
                    notify(error.message)  # The command's own failure gives the exit code.
                raise
            save(record, recorder.report(context.command_path))

    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    added = [
        keyword("record", default=None, annotation=_RecordOption),
        keyword("context", annotation=typer.Context),
    ]
    vars(run)["__signature__"] = inspect.Signature([*own.values(), *added])
    return run


@contextmanager
def recording(file: Path) -> Iterator["Recorder"]:
    """Record every handheld that is opened in the block. An unfit `file` is refused first."""
    # Only a recorded command pays for these imports.
    from syncd.simulator.recording import Recorder, RecordingClient

    _check_target(file)
    recorder = Recorder()
    ProtocolError.default_advice = ""  # It advises --record.
    target.new_client = functools.partial(RecordingClient, recorder)
    with recorder.listening():
        yield recorder


def _check_target(file: Path) -> None:
    """Only an earlier report, or an empty file, is ever replaced."""
    from syncd.simulator.reports import read_report

    if file.suffix.lower() != ".zip":
        raise InvalidInput(f"{file} does not end in .zip", "Name the report's file, as report.zip.")
    if not os.access(f"{file.parent}/.", os.W_OK):
        raise InvalidInput(f"cannot write {file}: its folder is missing or read-only")
    taken = InvalidInput(f"{file} exists, and is no report", "Name another file.")
    try:
        if not stat.S_ISREG((status := file.stat()).st_mode):
            raise taken
        if status.st_size:
            read_report(file)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InvalidInput(f"cannot write {file}: {error.strerror}") from error
    except InvalidInput:
        raise taken from None


def save(file: Path, report: "Report", also_holds: str = "") -> None:
    from syncd.simulator.reports import write_report

    _check_target(file)  # The command may have put a file there, as `pull` can.
    write_report(file, report)
    note(f"Wrote {file}. {_CONTENTS} {also_holds}".rstrip())
    if report.dropped_exchanges:
        notify(
            f"the first {report.dropped_exchanges:,} calls did not fit; record a smaller command"
        )
