"""Shows a running batch: as a live table, as a line for each step, or on the desktop."""

import asyncio
import html
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from syncd.bus.connection import open_bus
from syncd.cli.output import note, notify, print_json, print_line
from syncd.errors import SyncdError
from syncd.tools.batch.units import lasting_id
from syncd.tools.batch.visit import OnChange, StepResult, Visit
from syncd.tools.job_record import StepStatus
from syncd.util.text import format_size, printable

_MARKS = {
    StepStatus.NOT_STARTED: (".", "dim"),
    StepStatus.IN_PROGRESS: (">", "yellow"),
    StepStatus.COMPLETE: ("+", "green"),
    StepStatus.FAILED: ("X", "red"),
}
_CONFIRMED = ("#", "green")
# In the order in which they get the rows of a terminal that is too small for all.
_STATES = ("failed", "running", "waiting", "complete")
_MOST_MARKS = 10
_MOST_FINISHED_VISITS = 500
# The header, the totals, and the line that the cursor ends on.
_OTHER_LINES = 3

_NOTIFICATIONS = "org.freedesktop.Notifications"
_SERVER = (_NOTIFICATIONS, "/org/freedesktop/Notifications", _NOTIFICATIONS)
_DESKTOP_SECONDS = 5
_USUAL_TIME, _UNTIL_DISMISSED = -1, 0


def visit_as_json(visit: Visit) -> dict[str, object]:
    device = {field: getattr(visit.device, field) for field in ("path", "id", "name", "model")}
    would_run = visit.dry_run and any(step.ran for step in visit.steps)
    outcome = "outdated" if would_run else StepStatus.COMPLETE
    return device | {
        "cradle": visit.device.link,
        "unit": visit.unit or None,
        "key": visit.key or None,
        "status": StepStatus.FAILED if visit.error else outcome,
        "error": visit.error.message if visit.error else None,
        "steps": visit.steps,
        "warnings": visit.warnings,
    }


@contextmanager
def display(*, as_json: bool, follow: bool, dry_run: bool) -> Iterator[OnChange]:
    reminded: set[str] = set()
    with _progress(as_json, follow, dry_run) as show:

        def on_change(visit: Visit, step: StepResult | None) -> None:
            show(visit, step)
            if not visit.finished:
                return
            for warning in visit.warnings:
                notify(f"warning: {_subject(visit)}: {warning}")
            if follow and visit.error and visit.error.advice:
                note(f"{_subject(visit)}: {visit.error.advice}")
            for reminder in visit.reminders - reminded:
                note(reminder)
            reminded.update(visit.reminders)

        yield on_change


def _progress(as_json: bool, follow: bool, dry_run: bool) -> AbstractContextManager[OnChange]:
    def print_as_json(visit: Visit, _step: StepResult | None) -> None:
        if visit.waiting:
            note(f"{_subject(visit)}: {visit.summary}")
        elif follow and visit.finished:
            print_json(visit_as_json(visit), one_line=True)

    if as_json:
        return nullcontext(print_as_json)
    if dry_run or not sys.stdout.isatty():
        return nullcontext(_print_change)

    return _live_table(follow)


def _subject(visit: Visit) -> str:
    return f"{visit.device.label} {visit.name}"


def _print_change(visit: Visit, step: StepResult | None) -> None:
    if visit.finished or visit.waiting:
        print_line(f"{_subject(visit)}: {visit.summary}")
    elif step and step.status in (StepStatus.COMPLETE, StepStatus.NOT_STARTED):
        differences = (
            f": {'; '.join(step.differences)}" if visit.dry_run and step.differences else ""
        )
        confirmed = " (confirmed)" if step.confirmed else ""
        print_line(f"{_subject(visit)}: {step.title}: {step.detail}{differences}{confirmed}")
    sys.stdout.flush()


@contextmanager
def _live_table(follow: bool) -> Iterator[OnChange]:
    console = Console()
    visits: list[Visit] = []

    def on_change(visit: Visit, _step: StepResult | None) -> None:
        nonlocal visits
        if not any(each is visit for each in visits):
            visits = [*visits, visit]
        if follow:
            finished = [each for each in visits if each.finished and not _replaces(visit, each)]
            kept = set(map(id, finished[-_MOST_FINISHED_VISITS:]))
            visits = [each for each in visits if not each.finished or id(each) in kept]
        if visit.finished and visit.error:
            # A row has no room for a long cause, so it also goes above the table.
            line = f"{_subject(visit)}: {visit.summary}"
            console.print(Text(printable(line)), soft_wrap=True)

    # Another thread draws the table, so the list is replaced and never changed in place.
    with Live(get_renderable=lambda: render(visits, console.height), console=console):
        yield on_change


def render(visits: list[Visit], height: int) -> Group:
    """One line for each handheld that fits, and the totals."""
    by_urgency = sorted(visits, key=lambda visit: -_STATES.index(_state(visit)))
    shown = set(map(id, by_urgency[-max(height - _OTHER_LINES, 1) :]))
    table = Table(
        Column("DEVICE", no_wrap=True),
        Column("NAME", no_wrap=True, max_width=18),
        Column("CRADLE", no_wrap=True, max_width=12),
        Column("STEPS", no_wrap=True),
        Column("STATUS", no_wrap=True, ratio=1),
        box=None,
        pad_edge=False,
        expand=True,
    )
    for visit in (visit for visit in visits if id(visit) in shown):
        # Identical handhelds are told apart by their keys. The cradle has a column of its own.
        name = visit.device.name if visit.key in ("", visit.device.link) else visit.key
        facts = (visit.device.label, name, visit.device.link)
        status = Text(printable(_percent_done(visit) + visit.summary), "red" if visit.error else "")
        table.add_row(*(Text(printable(fact)) for fact in facts), _marks(visit), status)
    counts = Counter(map(_state, visits))
    totals = ", ".join(f"{counts[state]} {state}" for state in _STATES if counts[state])
    if hidden := len(visits) - len(shown):
        totals += f" ({hidden} not shown)"
    return Group(table, Text(totals or "Waiting for a handheld.", "dim"))


def _state(visit: Visit) -> str:
    if visit.error:
        return "failed"
    if visit.finished:
        return "complete"
    return "running" if visit.stopped_at else "waiting"


def _replaces(new: Visit, old: Visit) -> bool:
    """Whether `old` is an earlier visit of the same handheld."""
    if new is old:
        return False
    if not old.unit and (old.device.name, old.device.link) == (new.device.name, new.device.link):
        return True
    identities = [(visit.unit, visit.key, lasting_id(visit.device)) for visit in (new, old)]
    return any(ours and ours == theirs for ours, theirs in zip(*identities, strict=True))


def _marks(visit: Visit) -> Text:
    if len(visit.steps) <= _MOST_MARKS:
        return Text.assemble(
            *(_CONFIRMED if step.confirmed else _MARKS[step.status] for step in visit.steps)
        )
    complete = sum(step.status is StepStatus.COMPLETE for step in visit.steps)
    return Text(f"{complete}/{len(visit.steps)}")


def _percent_done(visit: Visit) -> str:
    progress = visit.progress
    if visit.finished or not progress or not progress.total_bytes:
        return ""
    percent = min(100 * progress.done_bytes // progress.total_bytes, 100)
    return f"{percent}% of {format_size(progress.total_bytes)}: "


@asynccontextmanager
async def notifications() -> AsyncIterator[OnChange]:
    """Results on the desktop. If it shows none, there is one warning, and the job goes on."""
    sending: set[asyncio.Task[None]] = set()
    warned = False

    async def send(summary: str, lines: list[str], icon: str, duration: int) -> None:
        nonlocal warned
        body = "\n".join(printable(line) for line in lines if line)
        try:
            # A new connection each time, since a follower can outlive a desktop session.
            async with open_bus("session", _DESKTOP_SECONDS) as bus:
                (features,) = await bus.call(*_SERVER, "GetCapabilities", returns="as")
                # The summary never holds markup.
                if "body-markup" in features:
                    body = html.escape(body, quote=False)
                message = ("syncd", 0, icon, printable(summary), body)
                await bus.call(
                    *_SERVER, "Notify", "susssasa{sv}i", *message, [], {}, duration, returns="u"
                )
        except SyncdError as error:
            if not warned:
                notify(f"warning: cannot show notifications: {error.message}")
            warned = True

    def on_change(visit: Visit, _step: StepResult | None) -> None:
        cradle = f"In the cradle {visit.device.link}."
        if visit.finished and visit.error:
            lines = [visit.summary.removeprefix("failed: "), visit.error.advice]
            lines += [*visit.warnings[:3], cradle]
            message = send(f"{visit.name} failed", lines, "dialog-error", _UNTIL_DISMISSED)
        elif visit.finished:
            lines = [
                f"The job is {visit.summary if visit.left else 'complete'}.",
                *visit.warnings[:3],
                *visit.reminders,
                cradle,
            ]
            message = send(f"{visit.name} is safe to unplug", lines, "pda", _USUAL_TIME)
        elif visit.waiting:
            message = send(f"{visit.name} is {visit.summary}", [cradle], "pda", _USUAL_TIME)
        else:
            return
        sending.add(task := asyncio.create_task(message))
        task.add_done_callback(sending.discard)

    try:
        yield on_change
    finally:
        await asyncio.gather(*sending)
