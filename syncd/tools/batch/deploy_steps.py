"""The steps that put files and programs on a handheld, and keep them as they should be."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar, Literal, NamedTuple

from pydantic import Field, PrivateAttr

from syncd.errors import InvalidInput, SyncdError
from syncd.handheld import listing, names, temporary_names
from syncd.handheld.cabinets import check_cab, manifest_of
from syncd.handheld.installed_files import (
    InstallFailed,
    Located,
    differing_files,
    locate,
    save_copy,
)
from syncd.handheld.listing import Entry
from syncd.handheld.report import TransferReport
from syncd.handheld.status import require_card
from syncd.tools.batch.fields import Encoding, Resume, Text, Texts, Timeout
from syncd.tools.batch.steps import (
    Context,
    Differences,
    FileStep,
    Step,
    file_sha256,
    raise_for,
    with_values,
)
from syncd.tools.batch.templates import Escape, Values, as_file_name, fill_file
from syncd.util.text import MAX_TEXT_FILE_BYTES
from syncd.wince.setup_files import PackedFile

# Each level takes at least two characters of a handheld's path.
MAX_FOLDER_DEPTH = names.MAX_PATH_LENGTH // 2
# Limits the search for what an earlier release pushed: the guesses, times the step's files.
_MOST_GUESSED_FILES = 10_000


class _Guess(NamedTuple):
    """What a source was at an earlier push, given that the handheld has `sha256` from it."""

    target: Entry
    sha256: str
    source_digests: dict[Path, str | None]
    cells: dict[str, str]


class Push(Step):
    local_keys = ("local",)
    template_keys: ClassVar[Mapping[str, Escape]] = {"local": as_file_name, "remote": as_file_name}

    action: Literal["push"] = Field(description="Copy files and folders to the handheld.")
    local: Texts = Field(min_length=1, description='"data/." is the contents of data.')
    remote: Text = Field(description="The folder to copy into, which is created.")
    encoding: Encoding = None
    resume: Resume = False
    _filled_files: dict[Path, bytes] = PrivateAttr(default_factory=dict)
    _cells: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def title(self) -> str:
        return f"push {', '.join(self.local)}"

    def sources(self) -> list[str]:
        return self.local

    def inputs(self) -> list[Path]:
        return [path for text in self.local for path in _tree(Path(self._local(text)))]

    def remote_paths(self) -> list[str]:
        return [names.remote_path(self.remote)]

    async def decides(self, path: str, context: Context) -> bool:
        return names.fold(path) in self._folded_targets

    async def look(self, context: Context) -> Differences:
        targets, written = self._targets, context.written
        entries = await listing.stat_all(context.handheld.session, targets)
        files = [self._packed(path, source) for path, source in targets.items() if source.is_file()]
        differing = await differing_files(files, entries, written.sha256)
        unknown = [
            file.path
            for file in differing
            if file.path in entries and not written.is_claimed(file.path)
        ]
        if unknown and written.earlier_pushes:
            await self._recognise_earlier_push(context, targets, entries, unknown)
        elif not written.inherited:
            # The job was written to replace what is there before it first runs.
            for path in unknown:
                written.allow(path, entries[path].size, await _keep_copy(entries[path], context))
        for file in files:
            written.claim(file.path)
            written.allow(file.path, file.size, file.sha256)
        found = {path: f"{path} is missing" for path in targets if path not in entries}
        found |= {file.path: text for file, text in differing.items()}
        for path in list(found):
            if await context.is_decided_later(path):
                del found[path]
            elif (
                path in entries and not self.repeat and not await written.may_replace(entries[path])
            ):
                del found[path]
                _leave_alone(path, context)
        return found

    async def perform(self, context: Context) -> str:
        handheld, targets, total = context.handheld, self._targets, TransferReport()
        await require_card(handheld.files, remote := names.remote_path(self.remote))
        await handheld.files.mkdir(remote, parents=True, exist_ok=True)
        # A missing folder is pushed whole.
        paths = [path for path in context.differences if path != remote]
        by_folder: dict[str, list[Path]] = {}
        for path in paths:
            if (folder := names.parent(path)) == remote or folder not in context.differences:
                by_folder.setdefault(folder, []).append(targets[path])
        with self._filled_copies() as copies:
            for folder, sources in by_folder.items():
                report = await handheld.push(
                    sources,
                    names.join(folder, ""),
                    resume=self.resume,
                    on_progress=context.on_progress,
                    substitutes=copies,
                )
                for text in report.notes:
                    context.warn(text)
                total.files += report.files
                total.bytes += report.bytes
                total.failures += report.failures
        raise_for(total.failures)
        # The handheld has acknowledged each byte, so the next look need only check the sizes.
        for path, entry in (await listing.stat_all(handheld.session, paths)).items():
            if not entry.is_folder:
                context.written.saw(entry, self._packed(path, targets[path]).sha256)
        return total.summary()

    @cached_property
    def _folded_targets(self) -> set[str]:
        return set(map(names.fold, self._targets))

    @cached_property
    def _targets(self) -> dict[str, Path]:
        """The source of each file and folder on the handheld, parents first."""
        remote = names.remote_path(self.remote)
        targets = {remote: self._folder}
        taken: dict[str, str] = {}
        for text in self.local:
            top = Path(self._local(text))
            base = top if names.ends_in_dots(text) and top.is_dir() else top.parent
            for source in _tree(top):
                parts = source.relative_to(base).parts
                if not parts or (source != top and any(map(temporary_names.is_own, parts))):
                    continue
                if source != top and (source.is_symlink() or not source.exists()):
                    raise SyncdError(f"cannot copy {source}: it is a symbolic link")
                try:
                    path = names.remote_path("\\".join([remote, *map(names.to_remote_name, parts)]))
                except names.BadName as error:
                    raise names.BadName(f"cannot copy {source}: {error.message}") from error
                names.claim(taken, path, source)
                targets[path] = source
        return targets

    def _packed(self, path: str, source: Path) -> PackedFile:
        if (data := self._filled_files.get(source)) is not None:
            return PackedFile(path, len(data), hashlib.sha256(data).hexdigest(), True)
        return PackedFile(path, source.stat().st_size, file_sha256(source), True)

    def _fill_contents(self, values: Values) -> None:
        files = [path for path in self.inputs() if path.is_file()]
        alone = len(files) == 1
        filled = ((path, fill_file(path, values, self.encoding, alone=alone)) for path in files)
        self._filled_files = {path: data for path, data in filled if data is not None}
        self._cells = {name: values.get(name) for name, _ in list(values.uses)}

    @contextmanager
    def _filled_copies(self) -> Iterator[dict[Path, Path]]:
        """A temporary copy of each file that was filled in, by the path of its template."""
        with TemporaryDirectory() if self._filled_files else nullcontext("") as folder:
            copies = {}
            for number, (path, data) in enumerate(self._filled_files.items()):
                copies[path] = Path(folder, f"{number}{path.suffix}")
                copies[path].write_bytes(data)
            yield copies

    async def _recognise_earlier_push(
        self,
        context: Context,
        targets: dict[str, Path],
        entries: dict[str, Entry],
        unknown: list[str],
    ) -> None:
        """Allow the files that are provably as a release with no `Written` pushed them.

        Its record has only each step's key, a digest of all the sources and cells. If taking some
        of the handheld's files for the sources of that time gives such a key, they are unchanged.
        """
        choices: list[list[_Guess | None]] = [
            [None, *await self._guesses(context, entries[path], targets[path])] for path in unknown
        ]
        # A file that the handheld lacks may be new in the job.
        added: dict[Path, str | None] = {targets[path]: None for path in targets.keys() - entries}
        keys = {key.split("-")[1] for key in context.written.earlier_pushes if key.count("-") == 2}
        for order, left_out in product((choices, [each[::-1] for each in choices]), (added, {})):
            for chosen in islice(product(*order), _MOST_GUESSED_FILES // len(targets) + 2):
                guesses = [guess for guess in chosen if guess]
                digests = left_out | {
                    k: v for guess in guesses for k, v in guess.source_digests.items()
                }
                cells = self._cells | {k: v for guess in guesses for k, v in guess.cells.items()}
                if with_values(self.digest(digests), sorted(cells.items())) in keys:
                    for guess in guesses:
                        context.written.allow(guess.target.path, guess.target.size, guess.sha256)
                    return

    async def _guesses(self, context: Context, entry: Entry, source: Path) -> list[_Guess]:
        sha256 = await context.written.sha256(entry)
        if source not in self._filled_files:
            return [_Guess(entry, sha256, {source: sha256}, {})]
        guesses = []
        with suppress(SyncdError, UnicodeError):
            data = template = await context.handheld.files.read_bytes(
                entry.path, MAX_TEXT_FILE_BYTES
            )
            # Either the template has been edited,
            for name, cell in sorted(self._cells.items(), key=lambda pair: -len(pair[1])):
                template = template.replace(cell.encode(), b"{%s}" % name.encode())
            digest = hashlib.sha256(template).hexdigest()
            guesses.append(_Guess(entry, sha256, {source: digest}, {}))
            # or the row has.
            marks = {name: f"@{number}@" for number, name in enumerate(self._cells)}
            parts = re.split(rb"@(\d+)@", fill_file(source, Values(marks), self.encoding) or b"")
            if found := re.fullmatch(b"(.*)".join(map(re.escape, parts[::2])), data):
                read = {
                    int(n): cell.decode()
                    for n, cell in zip(parts[1::2], found.groups(), strict=True)
                }
                cells = {name: read[number] for number, name in enumerate(marks) if number in read}
                if fill_file(source, Values(self._cells | cells), self.encoding) == data:
                    guesses.append(_Guess(entry, sha256, {}, cells))
        return guesses


def _tree(top: Path) -> Iterator[Path]:
    """`top` and everything below it, in sorted order. Only `top` may be a link to a folder."""
    pending = [(top, 0)]
    while pending:
        path, depth = pending.pop()
        if depth > MAX_FOLDER_DEPTH:
            raise InvalidInput(
                f"{top} is nested more deeply than the limit of {MAX_FOLDER_DEPTH} folders"
            )
        yield path
        if path.is_dir() and not (depth and path.is_symlink()):
            pending += [(child, depth + 1) for child in sorted(path.iterdir(), reverse=True)]


def _leave_alone(path: str, context: Context, run: str = "run the job") -> None:
    context.written.left[context.key].add(path)
    context.warn(
        f"{path} has changed on the handheld, and is left as it is;"
        f" to get the job's version, delete it there and {run}"
    )


async def _keep_copy(entry: Entry, context: Context) -> str:
    """Copy a file that may be someone's work to this machine, and return its digest."""
    written = context.written
    sha256 = await written.sha256(entry)
    if not (written.dry_run or entry.is_folder or await written.may_replace(entry)):
        copy = await save_copy(context.handheld.files, entry, context.unit.id, sha256)
        context.warn(f"the handheld's own {entry.path} is kept as {copy}")
    return sha256


class Install(FileStep):
    """Once installed, a program is judged by its entry and executables, since it edits its data."""

    resets_later_steps = True

    action: Literal["install"] = Field(description="Install a CAB.")
    timeout: Timeout = 300

    def _check(self) -> None:
        check_cab(self.path)

    async def decides(self, path: str, context: Context) -> bool:
        name, packed = names.fold(names.base_name(path)), (await manifest_of(self.path)).files
        # Asking the handheld for its folders takes calls, which most paths do not need.
        readings = (each for file in packed for each in (file.path, *file.readings))
        if all(names.fold(names.base_name(each)) != name for each in readings):
            return False
        located = await self._located(context)
        return any(names.fold(file.path) == names.fold(path) for file in located.files)

    async def look(self, context: Context) -> Differences | None:
        handheld, written = context.handheld, context.written
        manifest, located = await manifest_of(self.path), await self._located(context)
        found = {}
        expected = written.notes.get(context.key) or sorted(manifest.names)
        if not await handheld.programs.installed(among=expected):
            if await context.is_decided_later(expected[0]):
                return None
            found["entry"] = f"{expected[0]} is not installed"
        for file in located.files:
            written.allow(file.path, file.size, file.sha256)
        files = [f for f in located.files if f.is_executable or context.afresh]
        kept = located.kept_paths
        entries = await listing.stat_all(handheld.session, [*(f.path for f in files), *kept])
        found |= {path: f"an interrupted install left {path}" for path in kept if path in entries}
        # A new step must not take an old version for its own, so where it cannot tell, it runs.
        confirmed = not (located.unplaced or (context.afresh and manifest.other_values))
        for file, text in (await differing_files(files, entries, written.sha256)).items():
            if not file.certain and (file.optional or file.path in entries):
                confirmed = False
            elif await self._keeps(context, file, entries.get(file.path)):
                # A later step that has this file reports on it itself.
                if not await replace(context, afresh=False).is_decided_later(file.path):
                    _leave_alone(file.path, context, "run the job there with --rerun")
            elif not await context.is_decided_later(file.path):
                found[file.path] = text
        if context.afresh:
            found |= {text: text for text in await handheld.registry.differences(manifest.values)}
        return found if found or confirmed else None

    async def perform(self, context: Context) -> str:
        session, written = context.handheld.session, context.written
        files = {file.path: file for file in (await self._located(context)).files}
        entries = await listing.stat_all(session, files)
        differing = await differing_files(files.values(), entries, written.sha256)
        keep = [f.path for f in differing if await self._keeps(context, f, entries.get(f.path))]
        for path in files.keys() - keep:
            written.claim(path)
        written.save()
        try:
            done = await context.handheld.programs.install(
                self.path, timeout=self.timeout, on_progress=context.on_progress, keep=keep
            )
        except InstallFailed:
            # What the installer wrote, perhaps only in part, must not pass for the user's work.
            for path, entry in (await listing.stat_all(session, files.keys() - keep)).items():
                if entry != entries.get(path):
                    written.allow(path, entry.size, entry.modified)
            raise
        written.notes[context.key] = [done.name]
        for path, entry in (await listing.stat_all(session, files)).items():
            if files[path].is_executable and files[path].certain:
                written.saw(entry, files[path].sha256)
        return f"installed {done.name}"

    async def _located(self, context: Context) -> Located:
        return await locate(context.handheld.session, await manifest_of(self.path))

    async def _keeps(self, context: Context, file: PackedFile, entry: Entry | None) -> bool:
        """Whether the handheld's copy, which differs from the CAB's, must outlast the installer."""
        if entry is None or file.is_executable or self.repeat:
            return False
        return not await context.written.may_replace(entry) or await context.is_decided_later(
            file.path
        )
