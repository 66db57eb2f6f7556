"""`syncctl batch`."""

import os
from contextlib import AsyncExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from syncd.cli.connecting import connect, target
from syncd.cli.options import JsonOption
from syncd.cli.output import (
    note_advice,
    note_loss,
    notify,
    print_csv,
    print_json,
    print_result,
    print_table,
)
from syncd.errors import InvalidInput
from syncd.tools.batch.display import display, notifications, visit_as_json
from syncd.tools.batch.history import UnitStatus, forget_unit, read_status, unseen_rows
from syncd.tools.batch.job import Job, JobFile, load_job
from syncd.tools.batch.running import Batch
from syncd.tools.batch.visit import OnChange, StepResult, Visit
from syncd.tools.job_record import StepStatus, open_record, record_path
from syncd.util.text import count_of

_MOST_PROBLEMS_LISTED = 50
_MOST_KEYS_LISTED = 10


def _flag(name: str, help: str) -> object:
    return typer.Option(name, help=help)


async def batch(
    job_file: Annotated[Path, typer.Argument(metavar="JOB.toml", help="See syncd-job(5).")],
    device: Annotated[
        str | None,
        typer.Option(
            "--device", "-d", metavar="DEVICE", help="Run only on this handheld, or this row's key."
        ),
    ] = None,
    follow: Annotated[
        bool, _flag("--follow", "Keep running, for each handheld that docks.")
    ] = False,
    on_desktop: Annotated[bool, _flag("--notify", "Show each result on the desktop.")] = False,
    check: Annotated[bool, _flag("--check", "Check the job and its table; run nothing.")] = False,
    dry_run: Annotated[
        bool, _flag("--dry-run", "Show what differs and what would run; change nothing.")
    ] = False,
    status: Annotated[bool, _flag("--status", "Show each handheld's last run.")] = False,
    forget: Annotated[
        str | None, typer.Option(metavar="UNIT", help="Drop a retired handheld from --status.")
    ] = None,
    rerun: Annotated[bool, _flag("--rerun", "Treat every step as new.")] = False,
    force: Annotated[bool, _flag("--force", "Let sync delete over half of a folder.")] = False,
    retry_unlock: Annotated[
        bool, _flag("--retry-unlock", "Offer the password once more where it was refused.")
    ] = False,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, _flag("--csv", "With --status, print CSV.")] = False,
) -> None:
    """Make every matching handheld what a job describes, doing only what is needed.

    Examples:
    syncctl batch warehouse.toml --follow
    syncctl batch warehouse.toml --status --csv
    """
    single_run_only = force or retry_unlock or dry_run or device is not None
    if follow and single_run_only:
        raise InvalidInput(
            "--device, --dry-run, --force and --retry-unlock cannot be used with --follow"
        )
    if as_csv and (as_json or not status):
        raise InvalidInput("--csv needs --status, and cannot be used with --json")
    if forget is not None:
        if single_run_only or follow or check or rerun or status:
            raise InvalidInput("--forget runs nothing, and takes only --json")
        with open_record(job_file) as record:
            unit = forget_unit(job_file, record, forget)
        print_result(unit, [f"Forgot {unit.name or unit.unit}. Its folders are kept."], as_json)
        return
    if status:
        if single_run_only or follow or check or rerun:
            raise InvalidInput("--status runs nothing, and takes only --json or --csv")
        _print_status(job_file, as_json=as_json, as_csv=as_csv)
        return
    job = load_job(job_file)
    problems = _report_problems(job)
    if check:
        _print_steps(job, as_json)
        raise typer.Exit(InvalidInput.exit_code if problems else 0)
    if target.bus:
        os.environ["SYNCCTL_BUS"] = target.bus  # For `command` steps that run syncctl.
    async with AsyncExitStack() as stack:
        record = stack.enter_context(open_record(job_file, following=follow))
        record.dry_run = dry_run
        listeners = [stack.enter_context(display(as_json=as_json, follow=follow, dry_run=dry_run))]
        if on_desktop and not dry_run:
            listeners.append(await stack.enter_async_context(notifications()))
        work = Batch(job, record, partial(_tell, listeners), rerun=rerun, force=force)
        if follow:
            await work.follow(partial(connect, shared=True), note_loss)
            return
        client = await stack.enter_async_context(connect(shared=True))
        visits = await work.run_once(client, device, retry_unlock=retry_unlock)
    if as_json:
        print_json([visit_as_json(visit) for visit in visits])
    _note_unseen_rows(job)
    _finish(visits)


def _tell(listeners: list[OnChange], visit: Visit, step: StepResult | None) -> None:
    for listener in listeners:
        listener(visit, step)


def _report_problems(job: Job) -> bool:
    """A bad row fails only its own handheld, so a run goes on after listing them."""
    notify(*(f"warning: {warning}" for warning in job.warnings))
    problems = list(islice(job.row_problems(), _MOST_PROBLEMS_LISTED + 1))
    notify(*(problem.message for problem in problems[:_MOST_PROBLEMS_LISTED]))
    if len(problems) > _MOST_PROBLEMS_LISTED:
        notify("more rows have problems")
    note_advice(problem.advice for problem in problems)
    return bool(problems)


def _print_steps(job: Job, as_json: bool) -> None:
    titles = [step.title for step in job.steps.values()]
    lines = [f"{number}. {title}" for number, title in enumerate(titles, 1)]
    if job.table:
        lines.append(f"{job.table.path.name}: {count_of(len(job.table.rows), 'row')}")
    print_result([{"title": title} for title in titles], lines, as_json)


def _print_status(path: Path, *, as_json: bool, as_csv: bool) -> None:
    try:
        job = load_job(path)
    except InvalidInput as error:
        if not record_path(path).exists():
            raise
        notify(f"warning: {error.message}; showing the recorded results only")
        job = None
    units = read_status(path, job)
    if as_json:
        print_json(units)
    elif as_csv:
        rows = (unit.model_dump(mode="json").values() for unit in units)
        print_csv(list(UnitStatus.model_fields), map(list, rows))
    elif not units:
        notify(f"this user has not run {path} on any handheld")
    else:
        header = ("NAME", "KEY", "CRADLE", "UNIT", "LAST RUN", "STATUS", "FAILED STEP", "CAUSE")
        table = [header, *map(_status_row, units)]
        used = [column for column in zip(*table, strict=True) if any(column[1:])]
        lines = list(zip(*used, strict=True))
        print_table(lines[0], [[cell or "-" for cell in line] for line in lines[1:]])
    if any(unit.status == StepStatus.FAILED for unit in units):
        raise typer.Exit(1)


def _status_row(unit: UnitStatus) -> tuple[str, ...]:
    time = unit.last_run and f"{unit.last_run.astimezone():%Y-%m-%d %H:%M}"
    names = (unit.name, unit.key, unit.cradle, unit.unit)
    cells = (*names, time, unit.status, unit.failed_step, unit.cause)
    return tuple(cell or "" for cell in cells)


def _note_unseen_rows(job: Job) -> None:
    if keys := [row.key for row in unseen_rows(job)]:
        more = ", and more that --status lists" if len(keys) > _MOST_KEYS_LISTED else ""
        listed = ", ".join(keys[:_MOST_KEYS_LISTED]) + more
        notify(f"no handheld has been seen yet for {count_of(len(keys), 'row')}: {listed}")


def _finish(visits: list[Visit]) -> None:
    """If every handheld failed with the same exit code, use that code instead of 1."""
    failures = [visit.error for visit in visits if visit.error]
    if codes := [failure.exit_code for failure in failures]:
        notify(f"the job is unfinished on {len(codes)} of {count_of(len(visits), 'handheld')}")
        fallback = "Once the cause is put right, run the job again to do what is left."
        note_advice(failure.advice or fallback for failure in failures)
        raise typer.Exit(codes[0] if codes == [codes[0]] * len(visits) else 1)


def reference() -> dict[str, object]:
    return {"syncd-job": JobFile}
