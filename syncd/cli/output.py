"""Printing and asking. What passes through here reaches the terminal as text, not controls."""

import asyncio
import json
import logging
import select
import shutil
import sys
import textwrap
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Protocol

import typer
from pydantic_core import to_jsonable_python

from syncd.cli.running import interruptible
from syncd.errors import SyncdError
from syncd.util.text import printable

if TYPE_CHECKING:
    from syncd.handheld.report import Failure

_GAP = "  "
_NARROWEST_COLUMN = 12
_FORMULA_STARTS = ("=", "+", "-", "@")
_REDRAW_SECONDS = 0.1


def print_line(text: object = "") -> None:
    print(printable(text))


def print_lines(lines: Iterable[object]) -> None:
    for line in lines:
        print_line(line)


def print_result(value: object, lines: Iterable[object], as_json: bool) -> None:
    """A command's result: `value` for scripts, or `lines` for people."""
    if as_json:
        print_json(value)
    else:
        print_lines(lines)


def note(text: object) -> None:
    """A line for the user, on stderr, so that stdout holds data alone."""
    print(printable(text), file=sys.stderr)


def notify(*messages: str) -> None:
    """Notes under the program's name."""
    for message in messages:
        note(f"syncctl: {message}")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # A terminal that has closed must not fail the call that is being reported.
        with suppress(OSError):
            notify(record.getMessage())


def show_log(name: str) -> None:
    """Print what a package logs as notes."""
    log = logging.getLogger(name)
    log.handlers, log.propagate = [_Notes()], False
    log.setLevel(logging.INFO)


def note_loss(loss: SyncdError) -> None:
    notify(f"{loss.message}; waiting for it")


def note_advice(advice: Iterable[str]) -> None:
    """Give each piece of advice once."""
    for line in dict.fromkeys(filter(None, advice)):
        note(line)


def finish(failures: Sequence["Failure"]) -> None:
    """End a command that carried on past single failures: list them, and exit with 1."""
    notify(*(failure.message for failure in failures))
    note_advice(failure.advice for failure in failures)
    if failures:
        raise typer.Exit(1)


def print_json(value: object, *, one_line: bool = False) -> None:
    """Print models, dataclasses, paths and plain values. Escaped to ASCII, it suits any locale."""
    print(json.dumps(value, indent=None if one_line else 2, default=to_jsonable_python), flush=True)


def print_csv(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    import csv

    writer = csv.writer(sys.stdout, lineterminator="\n")
    if header:
        writer.writerow(header)
    writer.writerows([_csv_cell(cell) for cell in row] for row in rows)


def print_table(
    header: Sequence[str] | None, rows: Iterable[Sequence[object]], *, right: Collection[int] = ()
) -> None:
    """Aligned columns, cut to fit a terminal and whole in a pipe; `right` lists number columns."""
    lines = [[printable(cell) for cell in row] for row in (*([header] if header else ()), *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    if widths and sys.stdout.isatty():
        _narrow(widths, shutil.get_terminal_size().columns - len(_GAP) * (len(widths) - 1))
    for line in lines:
        cells = (_fit(cell, widths[column], column in right) for column, cell in enumerate(line))
        print(_GAP.join(cells).rstrip())


def format_fields(fields: Iterable[tuple[str, object]]) -> Iterator[str]:
    """Names and values, one pair a line; on a terminal long values wrap."""
    pairs = [(printable(name), printable(value)) for name, value in fields]
    indent = max((len(name) for name, _ in pairs), default=0) + len(_GAP)
    room = max(shutil.get_terminal_size().columns - indent, 2 * _NARROWEST_COLUMN)
    for name, value in pairs:
        lines = textwrap.wrap(value, room) if sys.stdout.isatty() else [value]
        for title, line in zip_longest([name], lines, fillvalue=""):
            yield (title.ljust(indent) + line).rstrip()


@asynccontextmanager
async def until_stdout_closes() -> AsyncIterator[None]:
    """End with BrokenPipeError as soon as the reader leaves, not at the next line printed."""
    with select.epoll() as hang_ups:
        # Files cannot be watched, and need not be.
        with suppress(OSError, ValueError):
            hang_ups.register(sys.stdout.fileno(), select.EPOLLERR)
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as limit:

                def stop() -> None:
                    loop.remove_reader(hang_ups.fileno())
                    limit.reschedule(0)

                loop.add_reader(hang_ups.fileno(), stop)
                yield
        except TimeoutError:
            raise BrokenPipeError from None
        finally:
            loop.remove_reader(hang_ups.fileno())


def is_interactive() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))


def answers_yes(question: str) -> bool:
    print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    with interruptible():
        return sys.stdin.readline().strip().lower() in ("y", "yes")


def confirm(question: str) -> None:
    """On a terminal, raise unless the user agrees. Scripts are never asked."""
    if is_interactive() and not answers_yes(question):
        raise SyncdError("nothing was deleted")


class Step(Protocol):
    @property
    def path(self) -> object: ...
    @property
    def done_bytes(self) -> int: ...
    @property
    def total_bytes(self) -> int: ...


@contextmanager
def progress_bar(*, wanted: bool = True) -> Iterator[Callable[[Step], None] | None]:
    """Gives the function to call at each step, or None if stderr is not a terminal.

    The bar shows the rate and the time left, and is erased at the end.
    """
    if not wanted or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    name = Column(ratio=1, no_wrap=True, overflow="ellipsis")
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False, table_column=name),
        progress.BarColumn(bar_width=20),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        expand=True,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task, due = bar.add_task("", total=None), 0.0

    def show(step: Step) -> None:
        nonlocal due
        if time.monotonic() >= due or step.done_bytes >= step.total_bytes:
            due = time.monotonic() + _REDRAW_SECONDS
            path = printable(step.path)
            bar.update(task, description=path, completed=step.done_bytes, total=step.total_bytes)

    with bar:
        yield show


def _csv_cell(cell: object) -> object:
    if cell is None or isinstance(cell, int | float):
        return cell
    text = printable(cell)
    # A spreadsheet would run it as a formula.
    return "'" + text if text.lstrip().startswith(_FORMULA_STARTS) else text


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _narrow(widths: list[int], room: int) -> None:
    while sum(widths) > room and max(widths) > _NARROWEST_COLUMN:
        widths[widths.index(max(widths))] -= 1


def _fit(text: str, width: int, right: bool) -> str:
    if _width(text) > width:
        text = text[:width]
        while _width(text) >= width:
            text = text[:-1]
        text += "…"
    padding = " " * (width - _width(text))
    return padding + text if right else text + padding
