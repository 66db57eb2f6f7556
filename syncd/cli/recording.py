"""`--record FILE.zip`, which every handheld command has, and the writing of a report."""

import functools
import inspect
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from syncd.cli.connecting import target
from syncd.cli.output import note, notify
from syncd.errors import InvalidInput, ProtocolError, SyncdError

if TYPE_CHECKING:
    from syncd.simulator.recording import Recorder
    from syncd.simulator.reports import Report

AsyncCommand = Callable[..., Coroutine[Any, Any, None]]

_RecordOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE.zip", help="Save its calls and replies, for a bug report."),
]
_CONTENTS = (
    "It holds versions and models, and the names, sizes and times of the files, keys, values and"
    " databases that were used or listed, but not their contents. It has no password or command"
    " line, and the names and ids of users, hosts and devices are replaced. Nothing was sent."
)


def with_record_option(command: AsyncCommand) -> AsyncCommand:
    @functools.wraps(command)
    async def run(*, record: Path | None, recorded: typer.Context, **given: Any) -> None:
        if record is None:
            await command(**given)
            return
        record = record.absolute()  # libfuse changes the current folder.
        with recording(record) as recorder:
            try:
                await command(**given)
            except BaseException:
                try:
                    save(record, recorder.report(recorded.command_path))
                except SyncdError as error:
                    notify(error.message)  # The command's own failure gives the exit code.
                raise
            save(record, recorder.report(recorded.command_path))

    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    added = [
        keyword("record", default=None, annotation=_RecordOption),
        keyword("recorded", annotation=typer.Context),
    ]
    own = inspect.signature(command).parameters.values()
    vars(run)["__signature__"] = inspect.Signature([*own, *added])
    return run


@contextmanager
def recording(file: Path) -> Iterator["Recorder"]:
    """Record every handheld that is opened in the block. An unfit `file` is refused first."""
    # Only a recorded command pays for these imports.
    from syncd.simulator.recording import Recorder, RecordingClient
    from syncd.simulator.reports import read_report

    if file.suffix.lower() != ".zip":
        raise InvalidInput(f"{file} does not end in .zip", "Name the report's file, as report.zip.")
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        raise InvalidInput(f"cannot write {file}: its folder is missing or read-only")
    if file.exists() and file.stat().st_size:
        try:
            read_report(file)
        except InvalidInput:
            raise InvalidInput(f"{file} exists, and is no report", "Name another file.") from None
    recorder = Recorder()
    ProtocolError.default_advice = ""  # It advises --record.
    target.new_client = functools.partial(RecordingClient, recorder)
    with recorder.listening():
        yield recorder


def save(file: Path, report: "Report", also_holds: str = "") -> None:
    from syncd.simulator.reports import write_report

    write_report(file, report)
    note(f"Wrote {file}. {_CONTENTS} {also_holds}".rstrip())
    if report.dropped_exchanges:
        notify(
            f"the first {report.dropped_exchanges:,} calls did not fit; record a smaller command"
        )
