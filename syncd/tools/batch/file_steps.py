"""Steps that copy files from a handheld, keep folders up to date, or delete files."""

import asyncio
import glob
import os
import shutil
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from string import Formatter
from tempfile import TemporaryDirectory
from typing import Annotated, ClassVar, Literal, Self
from weakref import WeakValueDictionary

from pydantic import BeforeValidator, Field, PrivateAttr

from syncd.errors import InvalidInput, SyncdError
from syncd.handheld import names, trees
from syncd.handheld.files import Files, NotFound
from syncd.handheld.listing import Entry
from syncd.handheld.relative_paths import Excludes, key_of
from syncd.handheld.report import Failure
from syncd.handheld.status import require_card
from syncd.tools.batch.fields import Excluded, Resume, Text, Texts, keyword
from syncd.tools.batch.steps import Context, SomeFilesFailed, Step, raise_for
from syncd.tools.batch.templates import Escape, Values, as_file_name
from syncd.tools.batch.units import PLACEHOLDERS, Unit, fill_path, owner_of, set_owner
from syncd.tools.sync.folder import NoRemoteFolder, sync_folder
from syncd.tools.sync.models import Action, SyncMode, SyncOptions, TooManyDeletions
from syncd.util.text import count_of, format_size
from syncd.wince.win32 import suppress_missing

_BEFORE_WIPE = "before-wipe-"
_OPTIONAL_ADVICE = "Correct the path, or add optional = true to the step if it may be missing."

# Handhelds that write to one local folder take turns, or each would see it change mid-run.
_WRITERS: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


class Delete(Step):
    confirms = True
    template_keys: ClassVar[Mapping[str, Escape]] = {"remote": as_file_name}

    action: Literal["delete"] = Field(description="Delete files. A missing one is no error.")
    remote: Texts = Field(min_length=1, description="Paths, with wildcards.")
    recursive: bool = Field(False, description="Delete folders with all that they hold.")

    @property
    def title(self) -> str:
        return f"delete {', '.join(self.remote)}"

    def remote_paths(self) -> list[str]:
        return [names.remote_path(path) for path in self.remote]

    async def decides(self, subject: str, context: Context) -> bool:
        return any(_is_within(subject, pattern) for pattern in self.remote_paths())

    async def perform(self, context: Context) -> str:
        files = context.handheld.files
        for path in self.remote_paths():
            await require_card(files, path)
        found = [entry for path in self.remote_paths() for entry in await existing(files, path)]
        if not self.recursive and (folder := next((e for e in found if e.is_folder), None)):
            raise SyncdError(f"{folder.path} is a folder", "Add recursive = true to the step.")
        failures: list[Failure] = []
        for entry in found:
            await trees.remove(files, entry, failures, force=False)
        raise_for(failures)
        return f"deleted {count_of(len(found), 'item')}" if found else "nothing to delete"

    def _check(self) -> None:
        if any(not path.strip("\\*?.") for path in self.remote_paths()):
            raise InvalidInput("remote: a job cannot delete everything on a handheld")


async def existing(files: Files, pattern: str) -> list[Entry]:
    """What matches a path or a wildcard, which is nothing if its folder is missing."""
    with suppress(NotFound), suppress_missing():
        return await files.find(pattern)
    return []


def _is_within(path: str, pattern: str) -> bool:
    parts, patterns = path.split("\\"), pattern.rstrip("\\").split("\\")
    return len(parts) >= len(patterns) and all(map(names.matches, parts, patterns))


class _LocalFolderStep(Step):
    recurring = confirms = True
    local_keys = ("local",)
    template_keys: ClassVar[Mapping[str, Escape]] = {"local": as_file_name}

    local: Text = Field(description="A folder on this machine.")
    resume: Resume = False
    # Whether `local` differs between handhelds.
    _has_placeholders: bool = PrivateAttr()
    _is_dated: bool = PrivateAttr(False)
    # In a filled template, `local` as it is written, and the values.
    _written: tuple[str, Values] | None = PrivateAttr(None)

    def prepare(self, folder: Path) -> None:
        self._has_placeholders = "{" in self.local if self.template else _names_the_unit(self.local)
        self._is_dated = "{date}" in self.local.replace("{{date}}", "")
        super().prepare(folder)

    def filled(self, values: Values) -> Self:
        step, used = self.model_copy(), set(values.placeholders(self.local))
        step._written = self.local, values
        step._is_dated = "date" in used and not (values.row and "date" in values.row.cells)
        if step._is_dated and len(used) == 1:
            step._has_placeholders = False
        return Step.filled(step, values)

    def _fills_in(self, key: str) -> bool:
        return key == "local" or super()._fills_in(key)

    def _named(self, unit: Unit, name: str) -> Path:
        """Unless the path has placeholders, every step but `sync` gives a handheld a subfolder."""
        facts = unit.facts | {"name": name}
        if self._written:
            text = Values(facts, self._written[1].row).fill(self._written[0], as_file_name)
        else:
            text = fill_path(self.local, facts)
        subfolder = "" if self._has_placeholders or self.action == "sync" else "{name}-{unit}"
        return Path(self._local(text), fill_path(subfolder, facts))

    def _folder_for(self, unit: Unit) -> Path:
        """A handheld's folder stays when it is renamed, and is never a namesake's."""
        first = self._named(unit, unit.first_name or unit.info.name)
        if self._needs_owner(unit):
            own = Path(f"{first}-{unit.id}")
            return own if own.exists() or owner_of(first) not in (None, unit.id) else first
        if first.exists() or unit.id not in str(first):
            return first
        # Another user's job, or one whose record is gone, may have made it under any name.
        stand_in = f"name{unit.id}"
        pattern = glob.escape(str(self._named(unit, stand_in))).replace(stand_in, "*")
        return Path(min(glob.glob(f"{pattern}/"), default=first))  # noqa: PTH207

    def _needs_owner(self, unit: Unit) -> bool:
        """Whether the folder is meant for one handheld, though its path could be another's too."""
        path = self._named(unit, "a")
        is_for_one = self.action == "backup" or path != self._named(unit, "b")
        return is_for_one and unit.id not in str(path)

    def _take_folder(self, context: Context) -> Path:
        folder, unit = self._folder_for(context.unit), context.unit
        if self._needs_owner(unit) and not owner_of(folder):
            set_owner(folder, unit)
            if unit.id in folder.name:
                taken = folder.name.removesuffix(f"-{unit.id}")
                context.warn(f"{taken} is another handheld's folder, so this one has {folder}")
        return folder


class _TakingStep(_LocalFolderStep):
    """A step that takes files from paths that a handheld may not have yet."""

    template_keys: ClassVar[Mapping[str, Escape]] = {"local": as_file_name, "remote": as_file_name}

    optional: bool = Field(False, description="A `remote` that is missing is no error.")

    async def _do_without(self, path: str, context: Context) -> None:
        if self.optional:
            return
        unit = context.unit
        if unit.wiped or context.written.finders(path).get(unit.id, unit.marker) != unit.marker:
            context.warn(f"there has been no {path} on the handheld since it was wiped")
        elif await self._may_be_unused(path, context):
            context.warn(f"there is no {path} on the handheld yet")
        else:
            raise SomeFilesFailed(f"there is no {path} on the handheld", _OPTIONAL_ADVICE)

    async def _may_be_unused(self, path: str, context: Context) -> bool:
        return False


class Pull(_TakingStep):
    action: Literal["pull"] = Field(description="Copy into the handheld's own folder.")
    remote: Texts = Field(min_length=1, description="Paths, with wildcards.")

    @property
    def title(self) -> str:
        return f"pull {', '.join(self.remote)}"

    def remote_paths(self) -> list[str]:
        return [names.remote_path(path) for path in self.remote]

    async def perform(self, context: Context) -> str:
        folder = self._take_folder(context)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [path for path in self.remote if await self._is_wanted(path, context)]
        async with _turn_to_write(folder):
            # With no record, there is no telling whether a folder under its name predates a wipe.
            if context.unit.wiped or (context.unit.is_new and self._needs_owner(context.unit)):
                await asyncio.to_thread(self._keep_old_copies, folder, context)
            if not paths:
                return "nothing to pull"
            report = await context.handheld.pull(
                paths, folder, resume=self.resume, on_progress=context.on_progress
            )
        for text in report.notes:
            context.warn(text)
        raise_for(report.failures, SomeFilesFailed)
        return report.summary()

    async def _is_wanted(self, path: str, context: Context) -> bool:
        files = context.handheld.files
        if await existing(files, path):
            context.written.found(names.remote_path(path), context.unit.marker)
            return True
        await require_card(files, names.remote_path(path))
        try:
            await self._do_without(names.remote_path(path), context)
        except SomeFilesFailed:
            return True  # The copy reports it, and takes the other paths.
        return False

    def _keep_old_copies(self, folder: Path, context: Context) -> None:
        """A wiped handheld's programs make empty files with the same names as the full ones."""
        patterns = [names.base_name(path) or "*" for path in self.remote_paths()]
        kept = folder / f"{_BEFORE_WIPE}{context.unit.marker}"
        for path in list(folder.iterdir()):
            if path.name.startswith(_BEFORE_WIPE) or (kept / path.name).exists():
                continue
            if any(names.matches(path.name, pattern) for pattern in patterns):
                kept.mkdir(exist_ok=True)
                with TemporaryDirectory(dir=kept) as unfinished:
                    copy = shutil.copytree if path.is_dir() else shutil.copy2
                    Path(copy(path, Path(unfinished, path.name))).rename(kept / path.name)
                context.warn(f"what was pulled before the wipe is kept as {kept / path.name}")


class Backup(_LocalFolderStep):
    action: Literal["backup"] = Field(description="Add a snapshot to the handheld's own folder.")
    exclude: Excluded = Field(default_factory=list)
    registry: bool = Field(True, description="Include the registry.")
    keep: int | None = Field(None, ge=1, strict=True, description="Prune to this many snapshots.")

    def _check(self) -> None:
        Excludes(self.exclude)
        if self._is_dated:
            raise InvalidInput("local: snapshots are dated, and need one folder; remove {date}")

    def restore_command(self, unit: Unit) -> str:
        """What puts back a handheld that has been wiped since its last snapshot, if it has one."""
        from syncd.tools.backup import history

        folder = self._folder_for(unit)
        found = list(history.readable_snapshots(folder, [])) if folder.is_dir() else []
        # Several handhelds may have used a folder that has no owner yet.
        is_own = not self._needs_owner(unit) or owner_of(folder)
        if not found or not (is_own or len({each.manifest.marker for each in found}) == 1):
            return ""
        snapshots = history.snapshots_to_keep(folder, found[0].folder.name)
        return history.restore_command(snapshots, unit.info.id)

    async def perform(self, context: Context) -> str:
        from syncd.tools.backup.history import prune
        from syncd.tools.backup.saving import back_up

        folder = self._take_folder(context)
        folder.mkdir(parents=True, exist_ok=True)
        async with _turn_to_write(folder):
            report = await back_up(
                context.handheld,
                folder,
                exclude=self.exclude,
                registry=self.registry,
                resume=self.resume,
                on_progress=context.on_progress,
            )
            if self.keep and not report.failures:
                await asyncio.to_thread(prune, folder, self.keep)
        for text in report.notes:
            context.warn(text)
        raise_for(report.failures)
        return (
            f"{count_of(report.files, 'file')} ({format_size(report.bytes)}) in {report.snapshot}"
        )


class _SyncStep(_TakingStep):
    remote: Text = Field(description="A folder on the handheld.")
    exclude: Excluded = Field(default_factory=list)
    include: Texts = Field(default_factory=list, description="Take only the files that match.")

    @property
    def title(self) -> str:
        return f"{self.action} {self.remote}"

    def remote_paths(self) -> list[str]:
        return [names.remote_path(self.remote)]

    def _check(self) -> None:
        super()._check()
        self._options()

    def _options(self) -> SyncOptions:
        return SyncOptions(SyncMode.COLLECT, tuple(self.exclude), include=tuple(self.include))

    async def _sync(self, context: Context, folder: Path) -> str:
        options = replace(self._options(), force=context.force, resume=self.resume)
        try:
            async with nullcontext() if options.mode is SyncMode.PUSH else _turn_to_write(folder):
                report = await sync_folder(
                    context.handheld, folder, self.remote, options, context.on_progress
                )
        except NoRemoteFolder:
            await self._do_without(names.remote_path(self.remote), context)
            return f"nothing to {options.mode}"
        except TooManyDeletions as error:
            raise TooManyDeletions(
                error.message,
                "That folder was not changed. To allow the deletions, run the job once with"
                f" `--force -d {context.unit.info.label}`.",
            ) from error
        context.written.found(names.remote_path(self.remote), context.unit.marker)
        for text in report.notes:
            context.warn(text)
        for change in report.changes:
            if change.action is Action.CONFLICT:
                context.warn(f"{change.path} differs between the sides; see {change.new_path} too")
        raise_for(report.failures, SomeFilesFailed)
        return report.summary()


class Sync(_SyncStep):
    action: Literal["sync"] = Field(description="Sync `local` itself, adding no subfolder.")
    mode: Annotated[SyncMode, BeforeValidator(keyword)] = Field(
        SyncMode.TWO_WAY, description="As `syncctl sync --mode`."
    )
    no_delete: bool = Field(False, description="Delete nothing, and bring no deleted file back.")

    def _options(self) -> SyncOptions:
        return replace(super()._options(), mode=self.mode, no_delete=self.no_delete)

    def _check(self) -> None:
        super()._check()
        local = Path(self._local(self.local))
        is_fixed = not (self._has_placeholders or self._is_dated)
        if self.mode is SyncMode.PUSH and is_fixed and not local.is_dir():
            raise InvalidInput(f"{local} is not a folder")

    async def perform(self, context: Context) -> str:
        if self.mode is SyncMode.PUSH and context.unit.id not in str(
            source := self._named(context.unit, context.unit.info.name)
        ):
            # A folder that is only read can be shared, and is chosen by the present name.
            return await self._sync(context, source)
        folder = self._take_folder(context)
        is_new = self.mode is SyncMode.TWO_WAY and self._has_placeholders and not folder.exists()
        if is_new and not await context.handheld.files.stat(self.remote):
            # A new or wiped handheld has neither folder, and the user cannot know this one's name.
            folder.mkdir(parents=True, exist_ok=True)
        return await self._sync(context, folder)


class Collect(_SyncStep):
    action: Literal["collect"] = Field(description="Move files into the handheld's own folder.")

    async def decides(self, subject: str, context: Context) -> bool:
        inside = names.join(names.remote_path(self.remote), "")
        key = key_of(subject[len(inside) :].replace("\\", "/"))
        is_taken = not Excludes(self.exclude, self.include).match(key, is_folder=False)
        return _is_within(subject, inside + "*") and is_taken

    async def perform(self, context: Context) -> str:
        return await self._sync(context, self._take_folder(context))

    async def _may_be_unused(self, path: str, context: Context) -> bool:
        """A program makes its folder when it first saves, so an unused handheld has none."""
        if finders := context.written.finders(path):
            return context.unit.id not in finders
        files, parent = context.handheld.files, names.parent(path)
        if parent == names.ROOT or not await files.stat(parent):
            return False
        beside = await files.listdir(parent)
        found = {names.fold(entry.name): entry.path for entry in beside if entry.is_folder}
        if alike := get_close_matches(names.fold(names.base_name(path)), found, cutoff=0.75):
            message = f"there is no {path} on the handheld, but there is {found[alike[0]]}"
            raise SomeFilesFailed(message, _OPTIONAL_ADVICE)
        has_files = not all(entry.is_folder for entry in beside)
        return context.unit.is_new and not (has_files or context.written.inherited)


def _names_the_unit(path: str) -> bool:
    """Whether a path differs between handhelds. Outside a template, it follows `str.format`."""
    try:
        used = [part[1:] for part in Formatter().parse(path) if part[1] is not None]
    except ValueError as error:
        raise InvalidInput(f"{path}: {error}") from error
    if any(name not in PLACEHOLDERS or style or how for name, style, how in used):
        raise InvalidInput(
            f"{path}: the placeholders are {{name}}, {{model}}, {{unit}} and {{date}}",
            "To fill in a column of the [units] table, add template = true to the step.",
        )
    return any(name != "date" for name, _, _ in used)


def _turn_to_write(folder: Path) -> asyncio.Lock:
    return _WRITERS.setdefault(os.path.realpath(folder), asyncio.Lock())
