"""One run of a job on one handheld: which steps are due, and what became of each."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from syncd.errors import SyncdError
from syncd.handheld.device import Handheld
from syncd.handheld.report import Progress
from syncd.models import HandheldInfo
from syncd.tools.batch.steps import Context, SomeFilesFailed, Step
from syncd.tools.batch.units import Unit
from syncd.tools.batch.written import Written
from syncd.tools.job_record import JobRecord, StepStatus
from syncd.util.text import count_of


@dataclass
class StepResult:
    title: str
    status: StepStatus = StepStatus.NOT_STARTED
    detail: str = ""
    # False for a step that had nothing to do. In a dry run, whether it would run.
    ran: bool = False
    # Whether its effect was seen on the handheld in this run.
    confirmed: bool = False
    differences: list[str] = field(default_factory=list)


@dataclass
class Visit:
    device: HandheldInfo
    steps: list[StepResult] = field(default_factory=list)
    # Set once the handheld has been reached, even if it then turns out to have no row.
    marker: str = ""
    identity: Unit | None = None
    # The value by which its row in the job's table was looked up.
    key: str = ""
    # Why it has not started, such as "to be unlocked".
    waiting: str = ""
    warnings: list[str] = field(default_factory=list)
    # The files that have changed on the handheld, and so are not as the job describes them.
    left: set[str] = field(default_factory=set)
    reminders: set[str] = field(default_factory=set)
    # Of the step that is running.
    progress: Progress | None = None
    dry_run: bool = False
    finished: bool = False
    error: SyncdError | None = None

    @property
    def unit(self) -> str:
        return self.identity.id if self.identity else ""

    @property
    def name(self) -> str:
        """Identical handhelds are told apart by their keys."""
        is_new = self.key.casefold() not in ("", self.device.name.casefold())
        return f"{self.device.name} ({self.key})" if is_new else self.device.name

    @property
    def summary(self) -> str:
        """What it is doing, or how it ended."""
        running = [step.title for step in self.steps if step.status is StepStatus.IN_PROGRESS]
        if not self.finished:
            return running[0] if running else f"waiting {self.waiting}".strip()
        if not self.error:
            ran = sum(step.ran for step in self.steps)
            if self.dry_run:
                return f"{count_of(ran, 'step')} would run"
            if self.left:
                return f"complete, but left {count_of(len(self.left), 'changed file')}"
            return "complete" if ran else "complete, nothing left to do"
        failed = [step for step in self.steps if step.status is StepStatus.FAILED]
        causes = [f"{step.title}: {step.detail}" for step in failed]
        if all(step.detail != self.error.message for step in failed):
            causes.append(": ".join([*running, self.error.message]))
        return "failed: " + "; ".join(causes)

    @property
    def stopped_at(self) -> StepResult | None:
        """The first step that was started and is not complete."""
        unfinished = (StepStatus.FAILED, StepStatus.IN_PROGRESS)
        return next((step for step in self.steps if step.status in unfinished), None)


# Called after every change, with the step that it concerns, if any.
OnChange = Callable[[Visit, StepResult | None], None]


@dataclass(frozen=True)
class StepRunner:
    visit: Visit
    # By the keys under which they are recorded, in order.
    steps: dict[str, Step]
    record: JobRecord
    on_change: OnChange
    force: bool

    async def run(self, handheld: Handheld, unit: Unit, written: Written) -> None:
        """Perform the steps that are due. Raises the failure that stops the rest, if one does."""
        keys = list(self.steps)
        # A step that is changed and then changed back must not count as complete.
        unfilled = tuple(f"{step.action}-" for step in self.steps.values() if step.problem)
        gone = self.record.steps(unit.id) - self.steps.keys()
        gone = {key for key in gone if not key.startswith(unfilled)}
        self.record.forget(unit.id, gone)
        for key in gone:
            written.notes.pop(key, None)
        usable = {key: step for key, step in self.steps.items() if not step.problem}
        notes = {key: await step.before_job(handheld) for key, step in usable.items()}
        if first := notes.get(keys[0]):
            written.notes[keys[0]] = first
        unfinished: list[Step] = []
        previous_ran = True
        for index, result in enumerate(self.visit.steps):
            step, later = self.steps[key := keys[index]], keys[index + 1 :]
            if step.problem:
                self._show(result, StepStatus.FAILED, step.problem.message)
                raise step.problem
            afresh = self.record.status(unit.id, key) is not StepStatus.COMPLETE or bool(
                step.repeat
            )
            context = Context(
                handheld,
                unit,
                self.force,
                partial(self._warn, step),
                self._on_progress,
                written,
                key,
                afresh,
                [usable[each] for each in later if each in usable],
            )
            next_notes = {each: note for each in later[:1] if (note := notes.get(each)) is not None}
            try:
                await self._converge(context, result, previous_ran, unfinished, next_notes)
            except Exception as error:
                self._mark(context, result, StepStatus.FAILED, explain(error).message)
                if not isinstance(error, SomeFilesFailed):
                    raise
                self.visit.error = self.visit.error or error
                unfinished.append(step)
            finally:
                written.save()
            previous_ran = result.ran

    async def _converge(
        self,
        context: Context,
        result: StepResult,
        previous_ran: bool,
        unfinished: list[Step],
        next_notes: dict[str, list[str]],
    ) -> None:
        """Look, act if need be, and look again. A step that cannot look goes by the record."""
        step, earlier = self.steps[context.key], self.record.entry(context.unit.id, context.key)
        found = await step.look(context) if context.afresh or step.repeat is None else None
        is_due = context.afresh or step.is_due_again(previous_ran) if found is None else bool(found)
        changed = context.written.left[context.key]
        self.visit.left |= changed
        is_right = not changed
        unchanged = f"left {count_of(len(changed), 'changed file')}" if changed else "already right"
        if not is_due and not context.afresh:
            result.confirmed = found is not None and is_right
            self._show(result, earlier.status, "done earlier" if found is None else unchanged)
            return
        if cause := next(filter(step.overlaps, unfinished), None):
            self._show(result, result.status, f"skipped, because {cause.title} is unfinished")
            return
        if found or earlier.status is not StepStatus.COMPLETE:
            self._forget_later_steps(context, earlier.status)
        if not is_due:
            result.confirmed = is_right
            self._mark(context, result, StepStatus.COMPLETE, unchanged)
            return
        result.ran, result.differences = True, list((found or {}).values())
        if self.record.dry_run:
            self._show(result, result.status, "would run")
            return
        context.written.notes.update(next_notes)
        context.written.save()
        self._mark(context, result, StepStatus.IN_PROGRESS, "")
        detail = await step.perform(replace(context, differences=found or {}))
        if step.reminder:
            self.visit.reminders.add(step.reminder)
        if left := await step.look(replace(context, afresh=False)):
            raise SyncdError(f"it was done, but {next(iter(left.values()))}")
        result.confirmed = step.confirms or (left is not None and is_right)
        self._mark(context, result, StepStatus.COMPLETE, detail)

    def _forget_later_steps(self, context: Context, earlier: StepStatus) -> None:
        """A new or changed step may undo later ones: a CAB resets the settings that follow it."""
        step, keys = self.steps[context.key], list(self.steps)
        later = keys[keys.index(context.key) + 1 :]
        if earlier is StepStatus.COMPLETE:
            later = [k for k in later if step.resets_later_steps and self.steps[k].follows_resets]
        elif step.repeats and (step.recurring or earlier is not StepStatus.NOT_STARTED):
            later = []
        self.record.forget(context.unit.id, later)

    def _on_progress(self, progress: Progress) -> None:
        self.visit.progress = progress

    def _warn(self, step: Step, text: str) -> None:
        if (warning := f"{step.title}: {text}") not in self.visit.warnings:
            self.visit.warnings.append(warning)

    def _mark(self, context: Context, result: StepResult, status: StepStatus, detail: str) -> None:
        # A correction that failed would otherwise pass for a new step, and repeat the later ones.
        if context.afresh or self.steps[context.key].recurring:
            self.record.mark(context.unit.id, context.key, status, detail)
        self._show(result, status, detail)

    def _show(self, result: StepResult, status: StepStatus, detail: str) -> None:
        result.status, result.detail = status, detail
        self.visit.progress = None
        self.on_change(self.visit, result)


def explain(error: Exception) -> SyncdError:
    if isinstance(error, SyncdError):
        return error
    if isinstance(error, OSError):
        return SyncdError(f"{error.filename or 'this machine'}: {error.strerror}")
    return SyncdError(f"internal error: {error!r}")
