"""What all steps have in common, and the step that runs a command on this machine."""

import hashlib
import os
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr

from syncd.client.reservation import RESERVED_VARIABLE, inherited_reservations
from syncd.errors import InvalidInput, SyncdError, TimedOut
from syncd.handheld import names
from syncd.handheld.device import Handheld
from syncd.handheld.report import Failure, OnProgress
from syncd.tools.batch.fields import (
    JobTable,
    Text,
    Timeout,
    Verbatim,
    as_list,
    local_path,
)
from syncd.tools.batch.table import Row, normalised
from syncd.tools.batch.templates import Escape, Values, as_file_name
from syncd.tools.batch.units import Unit
from syncd.tools.batch.written import Written
from syncd.util.keeper import Keeper
from syncd.util.processes import with_own_locale

_WINDOWS_PATH = re.compile(r"^[A-Za-z]:[\\/]|\\")
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]\w*\}?|%[A-Za-z_]\w*%")
_PLACEHOLDER = re.compile(r"\{[A-Za-z_]\w*\}")
_LARGEST_FILE_TO_SEARCH = 2**16

_KEYS_NOT_IN_DIGEST = {"repeat", "resume", "optional", "keep"}
_TAIL_BYTES = 1024


# What is not as a step describes it: a sentence for each path, value or program.
Differences = dict[str, str]


@dataclass(frozen=True)
class Context:
    """What a step works with. `force` turns off sync's guards, as its `--force` does."""

    handheld: Handheld
    unit: Unit
    force: bool
    warn: Callable[[str], None]
    on_progress: OnProgress
    written: Written
    # The step's key in the record.
    key: str
    # False once the step has been complete: it then only corrects what has drifted since.
    afresh: bool
    later: Sequence["Step"]
    differences: Differences = field(default_factory=dict)

    async def is_decided_later(self, subject: str) -> bool:
        """A correction leaves alone what a later step of the job replaces or removes."""
        return not self.afresh and any([await step.decides(subject, self) for step in self.later])


class SomeFilesFailed(SyncdError):
    """The step dealt with every other file, so later steps that avoid its folder can run."""


class Step(JobTable, ABC):
    # Whether the step runs every time by default, instead of only until it is complete.
    recurring: ClassVar[bool] = False
    # The keys that hold paths on this machine.
    local_keys: ClassVar[tuple[str, ...]] = ()
    # The keys in which a template is filled in, and how a value is escaped in each.
    template_keys: ClassVar[Mapping[str, Escape]] = {}
    # Printed once after any step of this kind has run.
    reminder: ClassVar[str] = ""
    # Whether `perform` itself checks its effect.
    confirms: ClassVar[bool] = False
    # Whether even a correction by this step may undo what the later ones did.
    resets_later_steps: ClassVar[bool] = False

    action: str
    repeat: bool | None = Field(
        None, description="true runs it every time, even over changed files. false runs it once."
    )
    template: bool = Field(False, description="Fill in each handheld's values.")
    _folder: Path = PrivateAttr()
    _problem: InvalidInput | None = PrivateAttr(None)

    @property
    def title(self) -> str:
        return self.action

    @property
    def repeats(self) -> bool:
        return self.recurring if self.repeat is None else self.repeat

    @property
    def follows_resets(self) -> bool:
        """Whether it runs again after a program is put back. Only what cannot look has to."""
        return self.action in ("launch", "provision", "command") and self.repeat is not False

    @property
    def problem(self) -> InvalidInput | None:
        """Why this template could not be filled in for its handheld."""
        return self._problem

    def failing(self, problem: InvalidInput) -> Self:
        step = self.model_copy()
        step._problem = problem
        return step

    def is_due_again(self, previous_ran: bool) -> bool:
        """Whether the step runs although it is complete."""
        return self.repeats

    def prepare(self, folder: Path) -> None:
        """Resolve local paths against `folder`, and refuse what can be seen to be wrong."""
        self._folder = folder
        if not self.template:
            self._check()

    def filled(self, values: Values) -> Self:
        """A copy of a template step with one handheld's values, checked as `prepare` would."""
        changes: dict[str, object] = {}
        for key, escape in self._escapes().items():
            written = getattr(self, key)
            if isinstance(written, str):
                changes[key] = values.fill(written, escape)
            elif isinstance(written, list):
                changes[key] = [values.fill(text, escape) for text in written]
        step = self.model_copy(update=changes)
        step._check()
        step._fill_contents(values)
        return step

    def sources(self) -> Sequence[str]:
        """The paths of `inputs`, as they are written."""
        return ()

    def inputs(self) -> Sequence[Path]:
        """The local files whose change makes this a new step."""
        return ()

    def digest(self, instead: Mapping[Path, str | None] = {}) -> str:
        """Changes when the step or one of its files does, but not when the step is moved.

        `instead` gives other digests for some of the files, or None for one to leave out.
        """
        keys = self.model_dump_json(exclude=_KEYS_NOT_IN_DIGEST, exclude_defaults=True)
        digest = hashlib.sha256(keys.encode())
        for path in self.inputs():
            if (given := instead.get(path, "")) is not None:
                digest.update(os.fsencode(os.path.relpath(path, self._folder)) + b"\0")
                if path.is_file():
                    digest.update(bytes.fromhex(given or file_sha256(path)))
        return digest.hexdigest()[:16]

    def remote_paths(self) -> Sequence[str]:
        """The files and folders on the handheld that the step is known to use."""
        return ()

    def overlaps(self, other: "Step") -> bool:
        return any(_overlap(a, b) for a in self.remote_paths() for b in other.remote_paths())

    def warnings(self, columns: Container[str]) -> Iterator[str]:
        """Values that are valid, but unlikely to mean what their author intended."""
        for key, text in self._texts():
            if key in self.local_keys and _WINDOWS_PATH.search(text):
                yield f"{key}: {text} looks like a Windows path, but is used as a name on Linux"
            elif key in self.local_keys and (found := _VARIABLE.search(text)):
                yield f"{key}: {found[0]} is not expanded; write ~ for the home folder"
            elif not self._fills_in(key) and (found := _PLACEHOLDER.search(text)):
                yield f"{key}: {found[0]} is not filled in here, and is used as it is written"
        for path in () if self.template or not columns else self.inputs():
            if name := _first_column_in(path, columns):
                yield f"template: is not set, so {{{name}}} in {path.name} is not filled in"

    async def decides(self, subject: str, context: Context) -> bool:
        """Whether this step replaces or removes a path, or a program of this name."""
        return False

    async def before_job(self, handheld: Handheld) -> list[str] | None:
        """What to note for this step if the step before it runs."""
        return None

    async def look(self, context: Context) -> Differences | None:
        """Compare the handheld with the step. None if that cannot be done."""
        return None

    @abstractmethod
    async def perform(self, context: Context) -> str:
        """Return a summary of what was done, or raise if any of it was not."""

    def _check(self) -> None:
        self.remote_paths()
        for path in self.inputs():
            if not os.access(path, os.R_OK):
                raise InvalidInput(f"cannot read {path}")

    def _escapes(self) -> Mapping[str, Escape]:
        return self.template_keys

    def _fill_contents(self, values: Values) -> None:
        """Fill in the files that the step reads."""

    def _fills_in(self, key: str) -> bool:
        return self.template and key in self._escapes()

    def _texts(self) -> Iterator[tuple[str, str]]:
        for key, value in self:
            if isinstance(texts := as_list(value), list):
                yield from ((key, text) for text in texts)

    def _local(self, text: str) -> str:
        return local_path(self._folder, text)


class FileStep(Step):
    """A step that applies one local file."""

    local_keys = ("file",)
    template_keys: ClassVar[Mapping[str, Escape]] = {"file": as_file_name}

    file: Text = Field(description="A file on this machine.")

    @property
    def title(self) -> str:
        return f"{self.action} {self.file}"

    @property
    def path(self) -> Path:
        return Path(self._local(self.file))

    def sources(self) -> list[str]:
        return [self.file]

    def inputs(self) -> list[Path]:
        return [self.path]


def with_values(digest: str, used: list[tuple[str, str]]) -> str:
    """A step's digest, made to depend on the names and values that the step uses too."""
    return hashlib.sha256(repr((digest, used)).encode()).hexdigest()[:16] if used else digest


def file_sha256(path: Path) -> str:
    """Each handheld needs this, so a file is read again only if it changes."""
    return _file_sha256(path, file_state(path))


@lru_cache(maxsize=65536)
def _file_sha256(path: Path, _state: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_state(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def raise_for(failures: Sequence[Failure], error: type[SyncdError] = SyncdError) -> None:
    if failures:
        more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
        raise error(failures[0].message + more, failures[0].advice)


def _first_column_in(path: Path, columns: Container[str]) -> str | None:
    if not path.is_file() or path.stat().st_size > _LARGEST_FILE_TO_SEARCH:
        return None
    # Without its NULs, the ASCII in a UTF-16 file reads the same as in any other.
    text = path.read_bytes().replace(b"\0", b"").decode(errors="replace")
    names = (found[1:-1] for found in _PLACEHOLDER.findall(text))
    return next((name for name in names if len(name) > 1 and normalised(name) in columns), None)


def _overlap(first: str, second: str) -> bool:
    """Whether one path is, or may match, the other or a folder above it."""
    pairs = zip(first.split("\\"), second.split("\\"), strict=False)
    return all(names.has_wildcard(a + b) or names.matches(a, b) for a, b in pairs if a and b)


class Command(Step):
    action: Literal["command"] = Field(description="Run a command here, in the job's folder.")
    command: Annotated[Verbatim | list[Verbatim], Field(min_length=1)] = Field(
        description="A string is a shell script. An array is a program and its arguments."
    )
    timeout: Timeout = 300

    @property
    def title(self) -> str:
        first = (
            self.command.strip().partition("\n") if isinstance(self.command, str) else self.command
        )
        return f"command {first[0]:.60}"

    def prepare(self, folder: Path) -> None:
        if self.template and isinstance(self.command, str):
            raise InvalidInput(
                "a shell script cannot be a template, because the shell would run the values",
                'Use its variables, as "$SYNCD_COLUMN_ASSET", or give a list of arguments.',
            )
        super().prepare(folder)

    def filled(self, values: Values) -> Self:
        """The first word is a path, so a value in it stays within one name."""
        program, *arguments = list(self.command)
        words = [values.fill(program, as_file_name), *map(values.fill, arguments)]
        step = self.model_copy(update={"command": words})
        step._check()
        return step

    def inputs(self) -> list[Path]:
        """A script that the list names by a path."""
        is_path = isinstance(self.command, list) and "/" in self.command[0]
        return [Path(self._local(self.command[0]))] if is_path else []

    def sources(self) -> list[str]:
        return list(self.command[:1])

    async def perform(self, context: Context) -> str:
        words = ["/bin/sh", "-c", self.command] if isinstance(self.command, str) else self.command
        words = [*map(str, self.inputs() or words[:1]), *words[1:]]
        self._refuse_bad_cells(context.unit.row, words)
        with tempfile.TemporaryFile() as output:
            keeper = Keeper(words, _environment(context.unit), self.timeout)
            try:
                code = await keeper.run(cwd=self._folder, stdout=output, stderr=output)
            except TimeoutError:
                raise TimedOut(f"it did not end within {self.timeout:g} seconds") from None
            output.seek(max(output.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        if code:
            raise SyncdError(f"exit code {code}: {last_line}".removesuffix(": "))
        return last_line or "done"

    def _refuse_bad_cells(self, row: Row | None, words: list[str]) -> None:
        """A bad cell gets no variable. A command that names that variable must not run without."""
        for column in row.cells if row else ():
            if row and (fault := row.fault(column)):
                texts = [*map(os.fsencode, words), *(path.read_bytes() for path in self.inputs())]
                name = os.fsencode(_variable(f"column_{column}")) + rb"\b"
                if any(re.search(name, text) for text in texts):
                    raise fault

    def _fills_in(self, key: str) -> bool:
        # Braces are ordinary syntax in a shell script.
        return self.template or isinstance(self.command, str)


def _variable(name: str) -> str:
    return "SYNCD_" + re.sub(r"\W+", "_", name).strip("_").upper()


def _environment(unit: Unit) -> dict[str, str]:
    values = unit.facts
    if row := unit.row:
        values |= {f"column_{name}": row.cells[name] for name in row.cells if not row.fault(name)}
    variables = {_variable(name): text.replace("\0", "") for name, text in values.items()}
    # With these, `syncctl` in the command uses this handheld, and does not wait for it.
    held = ",".join(sorted({*inherited_reservations(), unit.info.id}))
    variables |= {"SYNCCTL_DEVICE": unit.info.id, RESERVED_VARIABLE: held}
    return with_own_locale(os.environ) | variables
