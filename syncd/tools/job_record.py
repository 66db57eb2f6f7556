"""What a job has done, kept so that running it again does only what is left.

The file is JSON lines: a header, then one entry for each change. The last entry for a step wins.
A line truncated by a crash is skipped, which at worst repeats a step.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel, ValidationError

from syncd.errors import Reserved, SyncdError
from syncd.models import Info, Text
from syncd.util.durable import Versioned, decode, lock, user_state_folder, write_atomically
from syncd.util.text import well_formed

# The one step of each line in a file of commands.
RUN_STEP = "run"

_MAX_APPENDED_LINES = 10_000
_NEWEST_VERSION = 2
_SLURM_SUFFIX = ".slurm.json"


class StepStatus(StrEnum):
    NOT_STARTED = "not-started"
    IN_PROGRESS = "in-progress"
    COMPLETE = "complete"
    FAILED = "failed"


class JobRunning(Reserved):
    default_advice = "Wait for it to finish, or stop it."


class _Header(Versioned):
    job: Text = ""
    folder: Text | None = None
    """Where a file of commands is run. A record that has it is of version 2."""


class Entry(Info):
    unit: Text
    step: Text
    status: StepStatus = StepStatus.NOT_STARTED
    detail: Text = ""


class JobRecord:
    """The status of each step, by unit: a handheld's id, or a command's key."""

    def __init__(self, path: Path, job: Path, folder: Path | None = None) -> None:
        self.path = path
        # Set for a dry run, whose changes are kept in memory only.
        self.dry_run = False
        self.slurm_path = path.with_suffix(_SLURM_SUFFIX)
        self._header = _Header(job=well_formed(str(job)))
        if folder:
            self._header.version, self._header.folder = _NEWEST_VERSION, well_formed(str(folder))
        self._entries: dict[tuple[str, str], Entry] = {}
        # The file's state while `_entries` matches it.
        self._known_state: object = None
        self._appended = 0
        self.refresh()

    def refresh(self) -> None:
        """Read what another process has recorded, and drop the lines that are superseded."""
        with self._locked():
            if self._known_state == self._state() and self._appended < _MAX_APPENDED_LINES:
                return
            self._entries = read_entries(self.path)
            lines = map(_line, (self._header, *self._entries.values()))
            write_atomically(self.path, b"".join(lines))
            self._known_state, self._appended = self._state(), 0

    def entry(self, unit: str, step: str) -> Entry:
        return self._entries.get((unit, step)) or Entry(unit=unit, step=step)

    def status(self, unit: str, step: str) -> StepStatus:
        """A step that an earlier run left in progress was interrupted."""
        return self.entry(unit, step).status

    def mark(self, unit: str, step: str, status: StepStatus, detail: str = "") -> None:
        entry = Entry(unit=unit, step=step, status=status, detail=well_formed(detail))
        self._entries[unit, step] = entry
        if self.dry_run:
            return
        with self._locked():
            was_current = self._known_state == self._state()
            with self.path.open("ab") as file:
                file.write(_line(entry))
            self._known_state = self._state() if was_current else None
        self._appended += 1

    def steps(self, unit: str) -> set[str]:
        return {step for owner, step in self._entries if owner == unit}

    def forget(self, unit: str, steps: Iterable[str] | None = None) -> None:
        """Mark these steps of a unit, or all of them, as not started."""
        for step in self.steps(unit) if steps is None else steps:
            if self.status(unit, step) is not StepStatus.NOT_STARTED:
                self.mark(unit, step, StepStatus.NOT_STARTED)

    def flush(self) -> None:
        with suppress(OSError), self.path.open("rb") as file:
            os.fsync(file.fileno())

    def _state(self) -> object:
        if not self.path.exists():
            return "missing"
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with _record_errors(self.path), self.path.with_suffix(".write-lock").open("ab") as file:
            # The one other run that may have the record open holds this for a single write.
            lock(file, wait=True)
            yield


@contextmanager
def open_record(job: Path, *, following: bool = False) -> Iterator[JobRecord]:
    """Open the record of the job file `job`, for one follower and one single run at a time."""
    path = record_path(job)
    with _only_run(path, job, following=following):
        record = JobRecord(path, job.resolve())
        try:
            yield record
        finally:
            record.flush()


@contextmanager
def open_sweep_record(job: Path, keys: Set[str]) -> Iterator[JobRecord]:
    """Open the record of a file of commands, with these keys, as run from the current folder."""
    job, folder = job.resolve(), Path.cwd()
    path = record_path(job, folder)
    with _only_run(path, job):
        if not path.exists() and (former := _former_record(job, folder, keys)):
            with _only_run(former, job), _record_errors(path):
                # This goes first, so that a crash in between loses neither.
                with suppress(FileNotFoundError):
                    former.with_suffix(_SLURM_SUFFIX).rename(path.with_suffix(_SLURM_SUFFIX))
                former.rename(path)
        record = JobRecord(path, job, folder)
        try:
            yield record
        finally:
            record.flush()


def _former_record(job: Path, folder: Path, keys: Set[str]) -> Path | None:
    """The file's record of version 1, or the one from before it or its folder was moved."""
    if (without_folder := record_path(job)).exists():
        return without_folder
    for path in without_folder.parent.glob("*.jsonl"):
        with suppress(OSError, ValidationError), path.open("rb") as file:
            header = _Header.model_validate_json(file.readline())
            if Path(header.job).exists() or not job.exists():
                continue
            entries = [entry for entry in read_entries(path).values() if entry.unit in keys]
            old = Path(header.folder or Path(header.job).parent)
            new = folder if header.folder else job.parent
            if old != new and not any(_has_moved(Path(e.detail).parent, old, new) for e in entries):
                continue
            # A file that was written after that job was complete is a new job, whatever its lines.
            unfinished = any(entry.status != StepStatus.COMPLETE for entry in entries)
            if entries and (unfinished or job.stat().st_mtime <= path.stat().st_mtime):
                return path
    return None


def _has_moved(logs: Path, old: Path, new: Path) -> bool:
    """A folder that was moved has brought its logs along, and a new one has none."""
    return not old.exists() and old in logs.parents and (new / logs.relative_to(old)).exists()


@contextmanager
def _only_run(path: Path, job: Path, *, following: bool = False) -> Iterator[None]:
    suffix = ".follow-lock" if following else ".lock"
    with ExitStack() as stack:
        with _record_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock(stack.enter_context(path.with_suffix(suffix).open("ab")))
            except BlockingIOError:
                raise JobRunning(
                    f"{job} is already being {'followed' if following else 'run'}"
                ) from None
        yield


def record_path(*identity: Path) -> Path:
    """A job is known by its file, and a file of commands also by the folder that it is run in."""
    name = b"\0".join(os.fsencode(each.resolve()) for each in identity)
    return user_state_folder() / "jobs" / f"{hashlib.sha256(name).hexdigest()[:16]}.jsonl"


def read_entries(path: Path) -> dict[tuple[str, str], Entry]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    entries = {}
    with suppress(ValidationError, IndexError):
        decode(lines[0], _Header, path, _NEWEST_VERSION)
    for line in lines[1:]:
        with suppress(ValidationError):
            entry = Entry.model_validate_json(line)
            entries[entry.unit, entry.step] = entry
    return entries


def _line(model: BaseModel) -> bytes:
    return model.model_dump_json(exclude_none=True).encode() + b"\n"


@contextmanager
def _record_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SyncdError(
            f"cannot keep the job's record in {path}: {error.strerror}",
            "Make room there, or set XDG_STATE_HOME to a folder that you can write to.",
        ) from error
