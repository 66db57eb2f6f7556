"""`syncctl trace`: what a program does on an accelerator."""

import gzip
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from syncd.cli.output import notify
from syncd.cli.program import passes_options_on
from syncd.errors import InvalidInput
from syncd.util.durable import open_private
from syncd.util.text import format_size, parse_size, well_formed

if TYPE_CHECKING:
    from syncd.tools.trace.dumps import DumpRequest
    from syncd.tools.trace.records import Run

_SMALLEST_LIMIT, _LARGEST_LIMIT = 64 * 2**10, 2**40
_DEFAULT_LIMIT = "1G"
_DUMP_FOLDER = "dumps"
_RULES = "rules"
_GZIP_LEVEL = 6  # The default, 9, takes several times as long and saves little.


class _Outputs(NamedTuple):
    timeline: Path | None
    report: Path | None
    graph: Path | None
    records: Path | None


def _file_option(*names: str, help: str) -> Any:
    return typer.Option(*names, metavar="FILE", help=help, readable=False)


@passes_options_on
async def trace(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="What to run.")
    ] = None,
    timeline: Annotated[
        Path | None,
        _file_option(
            "--output", "-o", help="Write a timeline for Perfetto, compressed if FILE ends in .gz."
        ),
    ] = None,
    report: Annotated[Path | None, _file_option(help="Write the summary as JSON.")] = None,
    graph: Annotated[
        Path | None, _file_option(help="Write the flow between kernels and buffers, for Graphviz.")
    ] = None,
    dump: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KERNEL[:N]",
            help="Save an OpenCL kernel's buffers before and after each launch, or its Nth.",
        ),
    ] = None,
    dump_folder: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER", help="Where the dumps go.", show_default=_DUMP_FOLDER, readable=False
        ),
    ] = None,
    dump_max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Stop dumping at this total size.", show_default=_DEFAULT_LIMIT
        ),
    ] = None,
    counters: Annotated[
        str, typer.Option(metavar="NAME,...", help="Host counters, such as task-clock,cycles.")
    ] = "",
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Stop recording when the records reach this size.",
            show_default=_DEFAULT_LIMIT,
        ),
    ] = None,
    records: Annotated[
        Path | None,
        _file_option(
            help="Keep the records, for --replay. They hold the command line and kernels' source."
        ),
    ] = None,
    replay: Annotated[
        Path | None, _file_option(help="Report on kept records, and run nothing.")
    ] = None,
    all_calls: Annotated[
        bool,
        typer.Option("--all-calls", help="Record CUDA's queries too, such as cudaGetDevice."),
    ] = False,
) -> None:
    """Run an OpenCL or CUDA program, and show what it did on the device.

    Examples:
    syncctl trace -o timeline.json -- python train.py
    syncctl trace --dump blur:3 -- ./filter
    """
    from syncd.tools.trace.counters import parse_counters
    from syncd.tools.trace.recording import create_rules, record_command
    from syncd.util.processes import shell_exit_code

    outputs = _Outputs(timeline, report, graph, records)
    _check_files([path for path in outputs if path], replay)
    if not dump and (dump_folder, dump_max_size) != (None, None):
        raise InvalidInput(
            "--dump-folder and --dump-max-size need --dump", "Name a kernel, as in `--dump blur`."
        )
    if replay:
        if command or counters or dump or all_calls or max_size is not None:
            raise InvalidInput(
                "--replay runs nothing, so it takes no command, "
                "--counters, --dump, --max-size or --all-calls"
            )
        raise typer.Exit(0 if _write_outputs(replay, None, outputs) else 1)
    if not command:
        raise InvalidInput("no command to trace", "Name it last: `syncctl trace -- ./program`.")
    names = parse_counters(counters)
    max_bytes = _parse_limit("--max-size", max_size)
    request = (
        _dump_request(dump, dump_folder or Path(_DUMP_FOLDER), dump_max_size) if dump else None
    )
    with tempfile.TemporaryDirectory(prefix="syncd-trace-") as folder:
        path = Path(folder).absolute() / "records"
        rules = path.with_name(_RULES) if request else None
        if request and rules:
            create_rules(rules, request.rules, request.max_bytes)
        run = await record_command(command, path, max_bytes, names, rules, all_calls)
        all_written = _write_outputs(path, run, outputs, request)
    raise typer.Exit(shell_exit_code(run.returncode or 0) or int(not all_written))


def _dump_request(launches: list[str], folder: Path, max_size: str | None) -> "DumpRequest":
    from syncd.tools.trace.dumps import DumpRequest
    from syncd.tools.trace.recording import MAX_RULES, parse_launches

    if len(launches) > MAX_RULES:
        raise InvalidInput(f"--dump can be given at most {MAX_RULES} times")
    if well_formed(str(folder)) != str(folder):
        raise InvalidInput(f"cannot write dumps in {folder}: its name is not UTF-8")
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not existing.is_dir():
        raise InvalidInput(f"cannot write dumps in {folder}: {existing} is not a folder")
    if not os.access(existing, os.W_OK):
        raise InvalidInput(f"cannot write dumps in {folder}: permission denied")
    rules = [parse_launches(each) for each in launches]
    return DumpRequest(rules, folder, _parse_limit("--dump-max-size", max_size))


def _parse_limit(option: str, text: str | None) -> int:
    size = parse_size(_DEFAULT_LIMIT if text is None else text)
    if not _SMALLEST_LIMIT <= size <= _LARGEST_LIMIT:
        limits = f"{format_size(_SMALLEST_LIMIT)} and {format_size(_LARGEST_LIMIT)}"
        raise InvalidInput(f"{option} must be between {limits}")
    return size


def _check_files(outputs: list[Path], replay: Path | None) -> None:
    """Refuse bad paths before the run, which may be long or hard to repeat."""
    taken = {replay.resolve()} if replay else set()
    for path in outputs:
        if str(path) == "-":
            raise InvalidInput("cannot write to stdout, which the command keeps", "Name a file.")
        if path.is_dir():
            raise InvalidInput(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise InvalidInput(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InvalidInput(f"cannot write {path}: permission denied")
        if path.resolve() in taken and not path.is_char_device():
            raise InvalidInput(f"{path} is named twice", "Give each option a file of its own.")
        taken.add(path.resolve())


def _write_outputs(
    path: Path, run: "Run | None", outputs: _Outputs, request: "DumpRequest | None" = None
) -> bool:
    """Print the summary and write the files. False if one of them could not be written."""
    from pydantic_core import to_json

    from syncd.tools.trace.dumps import Dumps, save_dumps
    from syncd.tools.trace.graph import write_graph
    from syncd.tools.trace.reading import note_running_processes, read_trace
    from syncd.tools.trace.records import open_records
    from syncd.tools.trace.report import make_report
    from syncd.tools.trace.summary import print_summary
    from syncd.tools.trace.timeline import write_timeline

    with open_records(path) as records:
        model, faults = read_trace(records, run or records.saved_run())
        if run:
            note_running_processes(model)
        dumps = save_dumps(model, request, path.with_name(_RULES)) if request else Dumps()
        model.notes += dumps.notes
        report = make_report(model, faults, dumps.saved)
        written = [
            _write(outputs.records, "wb", lambda file: records.save(file, model.run)),
            _write(
                outputs.report, "wb", lambda file: file.write(to_json(report, indent=2) + b"\n")
            ),
            _write(outputs.graph, "w", lambda file: write_graph(model, file)),
            _write(
                outputs.timeline,
                "wt",
                lambda file: write_timeline(model, records, file),
                may_compress=True,
            ),
        ]
    _print_on_stderr(lambda: print_summary(report))
    return all(written) and dumps.is_complete


def _print_on_stderr(print_all: Callable[[], None]) -> None:
    """A stderr that is closed, or that nobody reads, must not change the exit code."""
    if sys.stderr is None:
        return
    try:
        with redirect_stdout(sys.stderr):
            print_all()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _write(
    path: Path | None, mode: str, write: Callable[[Any], object], *, may_compress: bool = False
) -> bool:
    if path is None:
        return True
    encoding = None if "b" in mode else "utf-8"
    file: Any
    try:
        # Outputs are private, because they hold the program's command line and arguments.
        with open(path, mode, encoding=encoding, opener=open_private) as file:
            if may_compress and path.suffix.lower() == ".gz":
                with gzip.open(file.buffer, mode, _GZIP_LEVEL, encoding) as compressed:
                    write(compressed)
            else:
                write(file)
    except OSError as error:
        notify(f"cannot write {path}: {error.strerror}")
        return False
    return True


def reference() -> dict[str, object]:
    from syncd.tools.trace.counters import EVENTS

    variables = {
        "CC": "The C compiler that builds the tracer at its first use. Default: cc.",
        "CUDA_HOME, CUDA_PATH": "A CUDA toolkit in which to look for CUPTI.",
    }
    return {"syncctl-trace": {"Names": {"--counters": ", ".join(EVENTS)}, "Environment": variables}}
