"""The job file: which handhelds, and which steps."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from syncd.errors import InvalidInput, SyncdError
from syncd.models import DeviceInfo, Kind
from syncd.tools.batch import deploy_steps, file_steps, setup_steps
from syncd.tools.batch.fields import Duration, JobTable, Texts, keyword, local_path
from syncd.tools.batch.steps import Command, Step, file_state, with_values
from syncd.tools.batch.table import BadRow, Row, UnitsSection, UnitsTable
from syncd.tools.batch.templates import Escape, UnknownColumn, Values
from syncd.tools.batch.units import FACTS, UnlockSection
from syncd.util.documents import format_version, load_toml
from syncd.util.text import WrongEncoding

FORMAT_VERSION = 1
MAX_STEPS = 256

# Stands in for a handheld while a job is checked.
_SAMPLE_FACTS = dict.fromkeys(FACTS, "1")


def _normalise_action(table: object) -> object:
    if isinstance(table, dict) and "action" in table:
        return table | {"action": keyword(table["action"])}
    return table


_AnyStep = Annotated[
    deploy_steps.Push
    | file_steps.Pull
    | file_steps.Delete
    | file_steps.Sync
    | file_steps.Collect
    | file_steps.Backup
    | deploy_steps.Install
    | setup_steps.Uninstall
    | setup_steps.Launch
    | setup_steps.Wait
    | setup_steps.Import
    | setup_steps.SetValue
    | setup_steps.Provision
    | setup_steps.SetClock
    | Command,
    Field(discriminator="action"),
    BeforeValidator(_normalise_action),
]


class Match(JobTable):
    model: Texts = Field(["*"], min_length=1, description="Wildcards, in any letter case.")
    name: Texts = Field(["*"], min_length=1, description="The same. Both keys must fit.")

    def fits(self, device: DeviceInfo) -> bool:
        return device.kind is Kind.HANDHELD and all(
            any(fnmatchcase(text.strip().casefold(), each.casefold()) for each in patterns)
            for text, patterns in ((device.model, self.model), (device.name, self.name))
        )


class JobFile(JobTable):
    r"""A job for `syncctl batch`: which handhelds, and which steps.

    Local paths start at the job file's folder, and ~ is the home folder. Write a path that has
    backslashes in single quotes, as '\temp', or use /. One string may stand for an array of them.
    A duration is a number of seconds, or text such as "90s" or "24h". A string holds up to 4,096
    characters, or 65,536 in `command` and `value`.

    A handheld's own folder is local/{name}-{unit}, or `local` itself if that holds {name}, {model}
    or {unit}. Each becomes one file name. {date} gives 2027-01-31, but `backup` refuses it.

    In a step with template = true, {column} is the cell of the handheld's row, in paths, arguments,
    values and the files that the step reads. {name}, {model}, {unit}, {id}, {link} and {date} are
    its own facts, unless a column has that name. Write {{word}} to keep {word}.

    A `command` gets those facts as SYNCD_NAME, SYNCD_MODEL, SYNCD_UNIT, SYNCD_ID, SYNCD_LINK and
    SYNCD_DATE, and each cell as SYNCD_COLUMN_ and its column's name. A legacy handheld has no id.
    """

    version: Annotated[int, format_version(FORMAT_VERSION)] = FORMAT_VERSION
    match: Match = Field(description="Which handhelds, so that no job runs on all by accident.")
    every: Duration | None = Field(
        None, description="With --follow, run again this long after each run."
    )
    units: UnitsSection | None = Field(None, description="A table with a row for each handheld.")
    unlock: UnlockSection | None = Field(
        None, description="The password to offer, by one of its two keys."
    )
    step: list[_AnyStep] = Field(
        min_length=1, max_length=MAX_STEPS, description="Up to 256, which run in order."
    )


class Job:
    """Get one from `load_job`."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.absolute().parent
        self._file_states = {path: file_state(path)}
        written = load_toml(path, JobFile)
        self.match, self.unlock, self.every = written.match, written.unlock, written.every
        self.table: UnitsTable | None = None
        if written.units:
            self._watch(Path(local_path(self.folder, written.units.file)))
            self.table = UnitsTable(written.units, self.folder)
        if self.unlock and self.unlock.password_file:
            self.unlock.password(self.folder)
        self.warnings: list[str] = []
        self._digests: list[tuple[Step, str]] = []
        columns = self.table.rows[0].cells if self.table else {}
        for number, step in enumerate(written.step, 1):
            with self._errors_of_step(number):
                step.prepare(self.folder)
                self._watch(*() if step.template else step.inputs())
                self._digests.append((step, "unfilled" if step.template else step.digest()))
                self.warnings += [
                    f"{path}: step[{number}].{each}" for each in step.warnings(columns)
                ]
        # By the keys under which they are recorded, in order, and with no template filled in.
        self.steps = _by_key(self._digests)

    def reloaded(self) -> "Job":
        """The job as its files are now."""
        unchanged = all(file_state(path) == state for path, state in self._file_states.items())
        return self if unchanged else load_job(self.path)

    def steps_for(self, facts: dict[str, str], row: Row | None) -> dict[str, Step]:
        """One handheld's steps. One that cannot be filled in has a `problem`."""
        digests = []
        for number, (step, digest) in enumerate(self._digests, 1):
            values, used = Values(facts, row), []
            if step.template:
                try:
                    with self._errors_of_step(number):
                        step = step.filled(values)
                        digest = step.digest()
                    used = sorted({(name, values.get(name)) for name, _ in list(values.uses)})
                except InvalidInput as error:
                    step = step.failing(error)
            if row and isinstance(step, Command):
                used += sorted(row.cells.items())
            digests.append((step, with_values(digest, used)))
        return _by_key(digests)

    def row_problems(self) -> Iterator[InvalidInput]:
        """The first problem of each row that has one. A fault of the job itself is raised."""
        templates = [(n, step) for n, (step, _) in enumerate(self._digests, 1) if step.template]
        known_uses: dict[object, set[tuple[str, Escape]]] = {}
        for row in self.table.rows if self.table else [None]:
            try:
                if self.table and row:
                    self.table.check(row)
                for number, step in templates:
                    self._check_template(number, step, Values(_SAMPLE_FACTS, row), known_uses)
            except InvalidInput as error:
                if row is None or isinstance(error, UnknownColumn | WrongEncoding):
                    raise
                yield error if isinstance(error, BadRow) else row.error(error.message, error.advice)

    def _check_template(
        self,
        number: int,
        step: Step,
        values: Values,
        known_uses: dict[object, set[tuple[str, Escape]]],
    ) -> None:
        """Build a step once for each set of source files. For other rows, check only the cells."""
        with self._errors_of_step(number):
            names = [name for text in step.sources() for name in values.placeholders(text)]
            sources = (number, *map(values.get, names))
            if sources in known_uses:
                for name, escape in known_uses[sources]:
                    values.get(name, escape)
            # A file that is named after a handheld's own facts can be found only once it docks.
            elif all(values.row and name in values.row.cells for name in names):
                step.filled(values)
                known_uses[sources] = values.uses

    def _watch(self, *paths: Path) -> None:
        self._file_states |= {path: file_state(path) for path in paths}

    @contextmanager
    def _errors_of_step(self, number: int) -> Iterator[None]:
        try:
            yield
        except SyncdError as error:
            kind = type(error) if isinstance(error, InvalidInput) else InvalidInput
            raise kind(f"{self.path}: step[{number}]: {error.message}", error.advice) from error
        except OSError as error:
            cause = f"cannot read {error.filename}: {error.strerror}"
            raise InvalidInput(f"{self.path}: step[{number}]: {cause}") from error


def load_job(path: Path) -> Job:
    """Read a job and check all of it, including every file that it names."""
    return Job(path)


def _by_key(digests: list[tuple[Step, str]]) -> dict[str, Step]:
    keyed, seen = {}, Counter[str]()
    for step, digest in digests:
        seen[digest] += 1
        keyed[f"{step.action}-{digest}-{seen[digest]}"] = step
    return keyed
