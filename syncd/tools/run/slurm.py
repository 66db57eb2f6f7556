"""Submitting lines to Slurm as job arrays, as fast as the site allows, and following them."""

import asyncio
import time
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from syncd.errors import NotSupported
from syncd.tools.job_record import RUN_STEP, JobRecord, JobRunning, StepStatus
from syncd.tools.run.claims import Notify
from syncd.tools.run.lines import Command, CommandJob, CommandResult
from syncd.tools.run.slurm_arrays import JobArray, Outcome, read_arrays, save_arrays
from syncd.tools.run.slurm_programs import (
    STOPPED_STATES,
    QueuedTask,
    QueueFull,
    Site,
    SlurmFailed,
    SubmitLimit,
    read_queue,
    read_site,
    submit_script,
)
from syncd.util.text import count_of

# Each poll costs the controller a request, so they become rarer as the job goes on.
_SHORTEST_POLL_SECONDS = 0.5
_LONGEST_POLL_SECONDS = 30


@dataclass(frozen=True)
class SlurmOptions:
    title: str
    sbatch: Sequence[str] = ()
    at_once: int | None = None


@dataclass(frozen=True)
class EndedTask:
    key: str
    id: str
    log: Path
    status: StepStatus
    state: str | None
    """Slurm's word for how it ended, if that is still known."""
    started: bool
    outcome: Outcome | None


class Tracker:
    """Knows which lines Slurm has, and moves each outcome into the record when its task ends."""

    def __init__(self, record: JobRecord, site: Site, logs: Path) -> None:
        self._record = record
        self._site = site
        self._logs = logs
        self.arrays = read_arrays(record.slurm_path)
        self.queue: list[QueuedTask] = []
        for array in self.arrays:
            if array.cluster != site.cluster:
                raise JobRunning(
                    f"lines of this file were submitted to the cluster {array.cluster}, "
                    f"and this is {site.cluster}",
                    f"Run it there. If that cluster is gone, remove {record.slurm_path}.",
                )

    @property
    def keys(self) -> set[str]:
        """The lines that Slurm has."""
        return {task.key for array in self.arrays for task in array.tasks.values()}

    def ids_of(self, keys: Container[str]) -> Iterator[str]:
        """What scancel needs for these lines: the job's id, where that means no other line."""
        for array in self.arrays:
            indexes = [index for index, task in array.tasks.items() if task.key in keys]
            if array.job and len(indexes) == len(array.tasks):
                yield array.job
            else:
                yield from map(array.task_id, indexes)

    async def submit(self, lines: Sequence[Command], options: SlurmOptions) -> str:
        """Return the job's id. After an error, `update` finds out whether Slurm has the lines."""
        array = JobArray.plan(options.title, self._site.cluster, self._logs, lines)
        # Saved first, so that a run which is killed during sbatch leaves the name to look for.
        self.arrays.append(array)
        self._save()
        array.write_lines(lines)
        job = await submit_script(
            array.script, options.sbatch, array.sbatch_options(options.at_once)
        )
        self._confirm(array, job)
        return job

    async def update(self) -> list[EndedTask]:
        """Record and return the tasks that have ended. Forget those that Slurm never got."""
        self.queue = await read_queue()
        for array in self.arrays:
            array.find_moved_logs(self._logs)
        for array in [array for array in self.arrays if array.job is None]:
            await self._look_for(array)
        listed = {(task.job, task.index): task for task in self.queue}
        ended = []
        for array in self.arrays:
            for index in list(array.tasks):
                task = listed.get((array.job or "", str(index)))
                if task is None or task.ended:
                    ended.append(self._collect(array, index, task.state if task else None))
        if ended:
            self._save()
        return ended

    async def _look_for(self, array: JobArray) -> None:
        # Slurm also lists an array that it refused for asking too much of a node, as FAILED.
        if all(task.ended for task in self.queue if task.name == array.name):
            for index in list(array.tasks):
                if array.withdraw(index) or not array.has_started(index):
                    del array.tasks[index]
            if array.tasks:
                # Either these ended long ago, or they have started since the queue was read.
                self.queue = await read_queue()
        if job := next((task.job for task in self.queue if task.name == array.name), None):
            self._confirm(array, job)
        else:
            self._save()

    def _confirm(self, array: JobArray, job: str) -> None:
        for index, task in array.tasks.items():
            self._record.mark(task.key, RUN_STEP, StepStatus.IN_PROGRESS, str(array.log(index)))
        array.job = job
        self._save()

    def _collect(self, array: JobArray, index: int, state: str | None) -> EndedTask:
        started = not array.withdraw(index)
        if state not in STOPPED_STATES:
            state = array.stopped_state(index) or state
        outcome = None if state in STOPPED_STATES else array.outcome(index)
        # The result is missing if the logs were deleted. A task exits with 0 only if its line does.
        succeeded = outcome.exit_code == 0 if outcome else state == "COMPLETED"
        status = StepStatus.COMPLETE if succeeded else StepStatus.FAILED
        key, log = array.tasks[index].key, array.log(index)
        self._record.mark(key, RUN_STEP, status, str(log))
        array.close(index)
        del array.tasks[index]
        return EndedTask(key, array.task_id(index), log, status, state, started, outcome)

    def _save(self) -> None:
        # An outcome must be on disk before the task's files go.
        self._record.flush()
        save_arrays(self._record.slurm_path, self.arrays)
        self.arrays = [array for array in self.arrays if array.tasks]


@dataclass(frozen=True)
class SlurmResult(CommandResult):
    node: str | None = None
    slurm_task: str | None = None
    slurm_state: str | None = None


class SlurmJob:
    def __init__(self, job: CommandJob, site: Site, notify: Notify) -> None:
        self._job = job
        self._site = site
        self._notify = notify
        self._tracker = Tracker(job.record, site, job.logs)
        self._commands = {command.key: command for command in job.commands}
        self._unsubmitted: list[Command] = []
        self._array_size = site.max_array_tasks
        self._started = time.monotonic()
        self._said: set[str] = set()

    @classmethod
    async def resume(cls, job: CommandJob, notify: Notify) -> "SlurmJob":
        """Record what has ended since the last run, and find what Slurm still has."""
        self = cls(job, await read_site(), notify)
        if self._tracker.arrays:
            self._report_earlier_failures(await self._tracker.update())
        if self.submitted:
            notify(f"Slurm still has {count_of(len(self.submitted), 'line')} from an earlier run")
        if gone := self._tracker.keys - self._commands.keys():
            notify(
                f"Slurm still has {count_of(len(gone), 'line')} that the file no longer has; "
                f"to cancel: scancel {' '.join(self._tracker.ids_of(gone))}"
            )
        return self

    @property
    def submitted(self) -> set[str]:
        """The keys of the file's lines that Slurm has."""
        return self._tracker.keys & self._commands.keys()

    async def run(self, options: SlurmOptions, *, rerun: bool) -> None:
        self._unsubmitted = self._job.start(rerun=rerun, skip=self.submitted)
        if self._unsubmitted and not self._array_size:
            raise NotSupported("this cluster allows no job arrays: its MaxArraySize is 0")
        self._unsubmitted = await self._job.still_to_run(self._unsubmitted)
        await self.follow(options)

    async def follow(self, options: SlurmOptions | None = None) -> None:
        """Return once every line has ended. Cancelling this leaves the tasks with Slurm."""
        try:
            while self._unsubmitted or self.submitted:
                if options:
                    await self._submit_what_fits(options)
                await self._pause()
                await self._update()
        except BaseException:
            if jobs := [array.job for array in self._tracker.arrays if array.job]:
                self._notify(
                    "what was submitted stays with Slurm; "
                    "run this again, without --rerun, to follow it, "
                    f"or cancel it with: scancel {' '.join(jobs)}"
                )
            raise

    def _report_earlier_failures(self, ended: list[EndedTask]) -> None:
        """Nobody has seen these, and the next attempt would empty their logs."""
        failed = [task for task in ended if task.status == StepStatus.FAILED and task.started]
        for task in failed:
            with suppress(FileNotFoundError):
                task.log.rename(task.log.with_suffix(".failed.log"))
        if failed:
            self._notify(
                f"{count_of(len(failed), 'line')} failed or left no result since the last run; "
                f"any output is kept in {failed[0].log.parent}/*.failed.log"
            )

    async def _submit_what_fits(self, options: SlurmOptions) -> None:
        """A user cannot always read the limit on submitted jobs, so a refused array is halved."""
        refused = False
        # Slurm applies a limit on running tasks to each array separately.
        while self._unsubmitted and not (options.at_once and self.submitted):
            lines = self._unsubmitted[: self._array_size]
            had_jobs = self._has_jobs()
            try:
                await self._submit(lines, options)
            except (SubmitLimit, QueueFull) as refusal:
                refused, self._array_size = True, max(len(lines) // 2, 1)
                if len(lines) > 1:
                    continue
                if isinstance(refusal, SubmitLimit) and not (had_jobs or self._has_jobs()):
                    # No job of this user's will end and make room.
                    raise
                self._say_once("Slurm takes no more jobs for now; the rest follow as there is room")
                return
            if not refused:
                self._array_size = min(self._array_size * 2, self._site.max_array_tasks)

    def _has_jobs(self) -> bool:
        return bool(self._tracker.arrays) or not all(task.ended for task in self._tracker.queue)

    async def _submit(self, lines: Sequence[Command], options: SlurmOptions) -> None:
        try:
            job = await self._tracker.submit(lines, options)
            self._notify(f"submitted {count_of(len(lines), 'line')} as Slurm job {job}")
            taken = {line.key for line in lines}
        except SlurmFailed:
            # Slurm may have accepted the array although its answer was lost.
            taken = {task.key for task in await self._update()} | self.submitted
            if taken.isdisjoint(line.key for line in lines):
                raise
        self._job.reset_for_rerun(keep=taken)
        self._unsubmitted = [line for line in self._unsubmitted if line.key not in taken]

    async def _update(self) -> list[EndedTask]:
        ended = await self._update_when_reachable()
        for task in ended:
            if command := self._commands.get(task.key):
                self._job.report(_result(command, task))
            if task.state == "FAILED" and not task.started:
                self._say_once(f"a task could not start; can the nodes write to {task.log.parent}?")
        jobs = {array.job for array in self._tracker.arrays}
        ours = [task for task in self._tracker.queue if task.job in jobs and not task.ended]
        if all(task.state == "PENDING" for task in ours):
            for reason in {task.reason for task in ours} - {"None"}:
                self._say_once(f"waiting in Slurm's queue: {reason}")
        return ended

    async def _update_when_reachable(self) -> list[EndedTask]:
        """Tasks outlast a restart of the controller."""
        while True:
            try:
                return await self._tracker.update()
            except SlurmFailed as error:
                self._say_once(f"{error.message}; still trying")
                await self._pause()

    async def _pause(self) -> None:
        seconds = max((time.monotonic() - self._started) / 20, _SHORTEST_POLL_SECONDS)
        await asyncio.sleep(min(seconds, _LONGEST_POLL_SECONDS))

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._notify(text)


def _result(command: Command, task: EndedTask) -> SlurmResult:
    outcome = task.outcome
    return SlurmResult(
        command.line,
        command.text,
        task.status,
        str(task.log),
        exit_code=outcome.exit_code if outcome else None,
        seconds=outcome.seconds if outcome else None,
        node=outcome.node if outcome else None,
        slurm_task=task.id,
        # Slurm keeps no trace of a task that was cancelled while its array was waiting.
        slurm_state=task.state or (None if task.started else "CANCELLED"),
    )
