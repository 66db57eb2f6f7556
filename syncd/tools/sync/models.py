"""The terms of a sync: its errors, options and report, and what it knows of each side's files."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from syncd.errors import DeviceLost, InvalidInput, Reserved, SyncdError
from syncd.handheld.files import FileChanged, OnData
from syncd.handheld.local import LocalError
from syncd.handheld.relative_paths import Excludes
from syncd.handheld.report import Failure, OnProgress, ProgressCounter
from syncd.util.text import count_of, format_size
from syncd.wince.win32 import CallFailed, Error

# Stands in for the digest of a file that differs from both its record and the other side's copy.
DIFFERENT = b""
# Stands in for the times of a file that was deleted on one side, and is kept on the other.
DELETED = "deleted"

# The resolution of an mtime on FAT, which is the coarsest in use.
TICK_SECONDS = 2.0
# After a clock reset, every mtime is in the future. A write would change one this far ahead.
FAR_AHEAD_SECONDS = 60.0


class TooManyDeletions(SyncdError):
    """The sync would delete more than half of a folder."""

    default_advice = "Nothing was changed. If that is what you want, repeat it with --force."


class SyncRunning(Reserved):
    """Another run is working on the same folders."""

    default_advice = "Wait for it to finish."


class FileSkipped(SyncdError):
    """One file cannot be dealt with now. The run goes on without it."""


class ChangedMeanwhile(FileSkipped):
    """A file is no longer what the run saw when it made its plan."""

    def __init__(self) -> None:
        super().__init__("changed during the run; the next run takes it")


class Side(StrEnum):
    LOCAL = "local"
    HANDHELD = "handheld"

    @property
    def other(self) -> "Side":
        return Side.HANDHELD if self is Side.LOCAL else Side.LOCAL

    @property
    def place(self) -> str:
        return "in the local folder" if self is Side.LOCAL else "on the handheld"


class SyncMode(StrEnum):
    TWO_WAY = "two-way"
    PUSH = "push"
    PULL = "pull"
    COLLECT = "collect"

    def carries_from(self, side: Side) -> bool:
        """Whether changes made on `side` reach the other."""
        return self is SyncMode.TWO_WAY or (self is SyncMode.PUSH) == (side is Side.LOCAL)


class Action(StrEnum):
    """In the order of a run: what frees a name, or space on the handheld, comes first."""

    CONFLICT = "conflict"
    DELETE = "delete"
    REMOVE_FOLDER = "remove-folder"
    CREATE_FOLDER = "create-folder"
    COPY = "copy"
    REPLACE = "replace"
    COLLECT = "collect"
    RENAME = "rename"


@dataclass(frozen=True)
class SyncOptions:
    """How to sync. `exclude` and `include` hold patterns in gitignore style.

    With `resume`, a large file is continued where an interrupted run stopped.
    """

    mode: SyncMode = SyncMode.TWO_WAY
    exclude: tuple[str, ...] = ()
    dry_run: bool = False
    force: bool = False
    checksum: bool = False
    include: tuple[str, ...] = ()
    no_delete: bool = False
    resume: bool = False

    def __post_init__(self) -> None:
        if self.mode not in list(SyncMode):
            raise InvalidInput(f"{self.mode!r} is not a mode", f"Use one of {', '.join(SyncMode)}.")
        object.__setattr__(self, "mode", SyncMode(self.mode))
        for name in ("exclude", "include"):
            object.__setattr__(self, name, _patterns(name, getattr(self, name)))
        Excludes(self.exclude, self.include)
        if self.no_delete and self.mode is SyncMode.COLLECT:
            raise InvalidInput(
                "collect removes files from the handheld, so it cannot be used with --no-delete",
                "To copy them and leave them there, use --mode pull --no-delete.",
            )

    @property
    def resumes(self) -> bool:
        """A collect reads each file again before it removes it, so it may always continue."""
        return self.resume or self.mode is SyncMode.COLLECT


def _patterns(name: str, given: object) -> tuple[str, ...]:
    patterns = [*given] if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{name} must be a string or several strings, not {given!r}")
    return tuple(map(str, patterns))


@dataclass(frozen=True, slots=True)
class SyncChange:
    """Something done on `side`. Paths are relative to the folder, with `/`."""

    action: Action
    side: Side
    path: str
    size: int = 0
    new_path: str | None = None


def failure_of(path: str, reason: str, advice: str = "") -> Failure:
    """A file or folder that was left as it is, and why."""
    return Failure(path, f"{path}: {reason}", advice)


_SUMMARY_WORDS = {
    Action.DELETE: ("file", "deleted"),
    Action.CREATE_FOLDER: ("folder", "created"),
    Action.REMOVE_FOLDER: ("folder", "removed"),
    Action.RENAME: ("item", "renamed"),
    Action.CONFLICT: ("conflict", "kept twice"),
}
_TRANSFERS = (Action.COPY, Action.REPLACE, Action.COLLECT)


@dataclass
class SyncReport:
    """What a run did, or in a dry run what it would do."""

    mode: SyncMode
    dry_run: bool
    changes: list[SyncChange] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchanged_files: int = 0
    trash: Path | None = None

    @property
    def ok(self) -> bool:
        return not self.failures

    def summary(self) -> str:
        """One line, such as `2 files pushed (3 KiB), 1 file deleted, 40 files unchanged`."""
        parts = []
        fetched = "collected" if self.mode is SyncMode.COLLECT else "pulled"
        transfers = [change for change in self.changes if change.action in _TRANSFERS]
        for side, verb in ((Side.HANDHELD, "pushed"), (Side.LOCAL, fetched)):
            if sizes := [change.size for change in transfers if change.side is side]:
                parts.append(f"{count_of(len(sizes), 'file')} {verb} ({format_size(sum(sizes))})")
        counts = Counter(change.action for change in self.changes)
        parts += [
            f"{count_of(counts[action], noun)} {verb}"
            for action, (noun, verb) in _SUMMARY_WORDS.items()
            if counts[action]
        ]
        parts = parts or ["nothing to do" if self.ok else "nothing done"]
        if self.unchanged_files:
            parts.append(f"{count_of(self.unchanged_files, 'file')} unchanged")
        if self.failures:
            parts.append(f"{len(self.failures):,} failed")
        return ", ".join(parts)


class Tally(ProgressCounter):
    """Keeps a run's report and its progress up to date."""

    def __init__(self, report: SyncReport, on_progress: OnProgress | None) -> None:
        super().__init__(on_progress)
        self.report = report
        # The paths that a program on the handheld had open.
        self.seen_open: set[str] = set()

    @contextmanager
    def attempt(self, path: str, size: int = 0) -> Iterator[OnData]:
        """Work on one path, counted as `size` bytes. A failure goes into the report."""
        with self.counting(path, size) as on_data:
            try:
                yield on_data
            except DeviceLost:
                raise
            except (SyncdError, OSError) as error:
                if isinstance(error, CallFailed) and error.code == Error.SHARING_VIOLATION:
                    self.seen_open.add(path)
                advice = error.advice if isinstance(error, SyncdError) else ""
                self.report.failures.append(failure_of(path, _cause(error), advice))


def _cause(error: BaseException) -> str:
    """Describe an error without the temporary file names, which mean nothing to the user."""
    if isinstance(error, CallFailed):
        return error.cause
    if isinstance(error, FileChanged):
        return ChangedMeanwhile().message
    if isinstance(error, LocalError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, OSError):
        return f"{error.strerror or error} (on this machine)".lower()
    return str(error)


class Entry(NamedTuple):
    """A file or a folder."""

    path: str
    is_folder: bool = False
    size: int = 0
    modified: float | None = None
    # The mtime, and on this machine the ctime and inode. Never compare it across the two sides.
    times: str = ""
    digest: bytes | None = None
    read_only: bool = False
    # False if the mtime was so recent when the file was read that a write might not change it.
    settled: bool = True

    @property
    def trusted_times(self) -> str | None:
        return self.times if self.settled else None


class Obstacle(NamedTuple):
    """A path that cannot be synced, or one that is excluded, in which case it has no reason."""

    path: str
    reason: str = ""
    # The files at or under it, any of which may be a synced file under a new name.
    files: tuple[Entry, ...] = ()
    # True for a folder whose contents are unknown.
    unlisted: bool = False
    is_mount: bool = False
    advice: str = ""


@dataclass
class Tree:
    """One side, by key. Nothing at or under an obstacle is touched, on either side."""

    entries: dict[str, Entry] = field(default_factory=dict)
    obstacles: dict[str, Obstacle] = field(default_factory=dict)
    editors_files: list[str] = field(default_factory=list)

    def copy(self) -> "Tree":
        return Tree(dict(self.entries), dict(self.obstacles))

    def file(self, key: str) -> Entry | None:
        entry = self.entries.get(key)
        return None if entry is None or entry.is_folder else entry


class LastSynced(NamedTuple):
    """A path as it was when both sides last agreed. Untrusted times match no entry's."""

    name: str
    is_folder: bool = False
    size: int = 0
    digest: bytes | None = None
    local_times: str | None = None
    handheld_times: str | None = None

    def still_matches(self, side: Side, entry: Entry) -> bool:
        """Whether size and times alone show that the file still has the recorded contents."""
        return self.times_on(side) == entry.times and self.size == entry.size

    def times_on(self, side: Side) -> str | None:
        return self.local_times if side is Side.LOCAL else self.handheld_times

    def is_deleted(self, side: Side) -> bool:
        return self.times_on(side) == DELETED

    def had_mtime(self, side: Side, entry: Entry, copy: Entry) -> bool:
        """Whether `entry` has the mtime that this file had on `side`, or else that its copy has."""
        if times := self.times_on(side):
            return times.partition(":")[0] == entry.times.partition(":")[0]
        return abs((entry.modified or 0) - (copy.modified or 0)) < TICK_SECONDS

    def kept_only_on(self, side: Side, times: str | None) -> "LastSynced":
        here, there = (times, DELETED) if side is Side.LOCAL else (DELETED, times)
        return self._replace(local_times=here, handheld_times=there)


Trees = Mapping[Side, Tree]
Records = Mapping[str, LastSynced]


def record_of(name: str, local: Entry, handheld: Entry, digest: bytes | None) -> LastSynced:
    # Even an untrusted ctime tells when the file was put there.
    local_times = local.trusted_times or f"{local.times}:unsettled"
    return LastSynced(name, False, local.size, digest, local_times, handheld.trusted_times)


def ctime_ns_in(local_times: str | None) -> int:
    """0 if it is not known."""
    found = re.match(r"[^:]*:([0-9]+)", local_times or "")
    return int(found[1]) if found else 0


def digest_known(side: Side, entry: Entry, record: LastSynced | None) -> bytes | None:
    if entry.digest is None and record and record.still_matches(side, entry):
        return record.digest
    return entry.digest


def is_settled(modified: float | None, earliest: float, seconds_before: float = 0) -> bool:
    """Whether a write would change this mtime, given the earliest mtime that it could set.

    `seconds_before` extends the question to writes that were made that long ago.
    """
    first, last = earliest - seconds_before, earliest + FAR_AHEAD_SECONDS
    return modified is not None and not first <= modified <= last
