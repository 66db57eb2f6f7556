"""Pulling and pushing files and whole folders: walk the trees, and then copy the files."""

import os
import shlex
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from syncd.errors import DeviceLost, SyncdError
from syncd.handheld import (
    atomic_writes,
    in_use,
    listing,
    local,
    names,
    partial_copies,
    temporary_names,
    writing,
)
from syncd.handheld.files import Files, OnData
from syncd.handheld.listing import Entry, ForEach
from syncd.handheld.local import as_local_path
from syncd.handheld.names import BadName
from syncd.handheld.reading import torn_note
from syncd.handheld.report import Failure, OnProgress, ProgressCounter, TransferReport, recorded
from syncd.util.text import count_of
from syncd.wince.win32 import EXISTS, MISSING, Attribute, CallFailed, Error

# A copied marker would make one handheld or folder pass for another.
_OWN_FILES_NOTE = "left out syncd's own files, whose names start with .syncd-"
_SIDE_FILES_NOTE = "left out the -wal, -shm and -journal files of SQLite databases"
_SKIPPED_NOTE = "skipped the large files that had already arrived"
_OPEN_SOURCE_ADVICE = "Close that program and repeat the command, or push a copy of the file."
_RENAMED_ADVICE = "Try again when that run has ended, and the handheld's storage is writable."

# For a few files, a failed rename finds an old file faster than listing a large folder does.
_MAX_SOURCES_WITHOUT_LISTING = 3
# A bundle is a new folder of many small files. It is renamed once, instead of once for each file.
_MIN_BUNDLE_FILES = 32
_MAX_BUNDLE_BYTES = 2**20
_SMALLEST_SQLITE_PAGE = 512


class _PullJob(NamedTuple):
    source: str
    target: Path
    entry: Entry
    is_folder: bool
    size: int


class _PushJob(NamedTuple):
    source: Path
    target: str
    existing: Entry | None
    is_folder: bool
    size: int


Job = TypeVar("Job", _PullJob, _PushJob)


class Transfer(ABC, Generic[Job]):
    """A `Job` is one file or folder, with where it goes."""

    def __init__(
        self,
        files: Files,
        for_each: ForEach[Any, Files],
        on_progress: OnProgress | None,
        *,
        resume: bool,
    ) -> None:
        self._files = files
        self._report = TransferReport()
        self._taken: dict[str, str] = {}
        self._resume = resume
        self._writers = in_use.Writers()
        self._for_each = for_each
        self._progress = ProgressCounter(on_progress)
        self._folders: list[Job] = []
        self._copies: list[Job] = []
        self._advice_after_loss = DeviceLost.default_advice

    @abstractmethod
    async def _enter(self, files: Files, folder: Job) -> None:
        """Create a folder at the target, and queue what it holds."""

    @abstractmethod
    async def _copy(self, files: Files, file: Job, on_data: OnData) -> int | None:
        """Copy a file and give its size, or None if it was left out on purpose."""

    def _note(self, text: str) -> None:
        if text not in self._report.notes:
            self._report.notes.append(text)

    async def _is_side_file(self, files: Files, source: in_use.File, target: in_use.File) -> bool:
        """Whether to leave a file out. Under a name that SQLite does not use, it does no harm."""
        if not (
            in_use.database_of(str(target))
            and await in_use.is_side_file(files.session, source, target)
        ):
            return False
        if await in_use.may_hold_changes(files.session, source):
            raise in_use.InUse("a database's journal is never copied", in_use.JOURNAL_ADVICE)
        self._note(_SIDE_FILES_NOTE)
        return True

    def _warn_against_nesting(self, source: str) -> None:
        """The target is the copy of the folder `source`, so a repeat would copy into it."""
        contents = shlex.quote(source.rstrip("/\\") + "/.")
        self._advice_after_loss = (
            f"Dock it again, keep its screen on, and repeat the command with {contents} as the "
            "source, since the target now exists."
        )

    def _queue(self, job: Job) -> None:
        if job.is_folder:
            self._folders.append(job)
        else:
            self._copies.append(job)
            self._progress.expect(job.size)

    async def _run_queues(self) -> TransferReport:
        await listing.walk(self._for_each, self._take_folders(), self._enter_or_record)
        if not self._resume and any(
            one.size > partial_copies.MAX_SMALL_BYTES for one in self._copies
        ):
            self._advice_after_loss += f" {partial_copies.CONTINUE_ADVICE}"
        try:
            await self._copy_all()
        except DeviceLost as loss:
            done = f"{count_of(self._report.files, 'file')} copied"
            unplugged = loss.advice == DeviceLost.default_advice
            advice = self._advice_after_loss if unplugged else loss.advice
            raise type(loss)(f"{loss.message} ({done})", advice) from loss
        self._report.failures.sort(key=lambda failure: failure.path)
        return self._report

    async def _copy_all(self) -> None:
        # Largest first, so that no session is left alone with a long file at the end.
        self._copies.sort(key=lambda file: -file.size)
        await self._for_each(self._copies, self._copy_or_record)

    def _take_folders(self) -> list[Job]:
        folders, self._folders = self._folders, []
        return folders

    async def _enter_or_record(self, files: Files, folder: Job) -> list[Job]:
        with recorded(self._report.failures, folder.source):
            await self._enter(files, folder)
            self._report.folders += 1
        return self._take_folders()

    async def _copy_or_record(self, files: Files, file: Job) -> None:
        with (
            self._progress.counting(file.source, file.size) as on_data,
            recorded(self._report.failures, file.source),
        ):
            try:
                size = await self._copy(files, file, on_data)
            except in_use.InUse as error:
                raise in_use.InUse(
                    f"cannot copy {file.source}: {error.message}", error.advice
                ) from error
            if size is not None:
                self._report.files += 1
                self._report.bytes += size


class Pull(Transfer[_PullJob]):
    """Copies from a handheld, which is not trusted."""

    async def run(self, sources: Sequence[str], target: str) -> TransferReport:
        self._new_folders: list[_PullJob] = []
        self._named_paths: set[str] = set()
        # An encrypted database has no header, so only its journal shows what it is.
        self._may_have_journal: set[str] = set()
        named: list[Entry] = []
        contents_only: list[Entry] = []
        for source in sources:
            with recorded(self._report.failures, source):
                found = await self._files.find(source)
                if names.has_wildcard(source):
                    found = self._wanted(found)
                else:
                    self._named_paths.add(found[0].path)
                (contents_only if names.ends_in_dots(source) else named).extend(found)
                self._may_have_journal.update(
                    names.fold(one.path) for one in found if one.size % _SMALLEST_SQLITE_PAGE == 0
                )
        # Follow a symlink that the user names, but never one that the handheld names.
        path = Path(os.path.realpath(target) if Path(target).is_symlink() else target)
        with local.explained(f"cannot write {target}"):
            into = path.is_dir()
        if into:
            local.clear_parts(path)
            self._queue_children(named, path)
            for entry in contents_only:
                self._queue(_pull_job(entry, path))
        elif found := named + contents_only:
            if len(sources) + len(found) > 2 or (target.endswith("/") and not found[0].is_folder):
                raise local.LocalError(f"cannot copy into {target}: no such folder")
            local.clear_parts(path.parent)
            with recorded(self._report.failures, found[0].path):
                self._queue(_pull_job(found[0], path))
            if found[0].is_folder:
                self._warn_against_nesting(found[0].path.replace("\\", "/"))
        report = await self._run_queues()
        self._set_folder_mtimes()
        return report

    def _wanted(self, entries: Sequence[Entry]) -> list[Entry]:
        """Drop syncd's own files, and `\\Network`, which is copied only when it is named."""
        wanted, paths = [], {names.fold(entry.path) for entry in entries}
        for entry in entries:
            if original := temporary_names.original_name(entry.name):
                path = names.join(names.parent(entry.path), original)
                if names.fold(path) not in paths or temporary_names.collected_from(entry.name):
                    message = f"cannot copy {path}: another run has renamed it to {entry.name}"
                    self._report.failures.append(Failure(path, message, _RENAMED_ADVICE))
            elif temporary_names.is_unnamed_old_version(entry.name):
                self._note(f"left out {entry.path}, an old version that an interrupted copy left")
            elif listing.is_network_folder(entry):
                self._note(listing.NETWORK_NOTE)
            elif not temporary_names.is_own(entry.name):
                wanted.append(entry)
            elif not temporary_names.is_leftover(entry.name):
                self._note(_OWN_FILES_NOTE)
        return wanted

    def _queue_children(self, entries: Iterable[Entry], folder: Path) -> None:
        for entry in entries:
            with recorded(self._report.failures, entry.path):
                try:
                    name = names.to_local_name(entry.name)
                except BadName as error:
                    raise BadName(f"cannot copy {entry.path}: {error.message}") from error
                names.claim(self._taken, folder / name, entry.path)
                self._queue(_pull_job(entry, folder / name))

    async def _enter(self, files: Files, folder: _PullJob) -> None:
        entries = await files.listdir(folder.source, restore=True)
        if local.make_folder(folder.target):
            self._new_folders.append(folder)
        else:
            local.clear_parts(folder.target)
        owners = (in_use.database_of(entry.path) for entry in entries if not entry.is_folder)
        self._may_have_journal.update(map(names.fold, filter(None, owners)))
        self._queue_children(self._wanted(entries), folder.target)

    async def _copy(self, files: Files, file: _PullJob, on_data: OnData) -> int | None:
        path = file.source
        if file.entry.attributes & Attribute.ROM_MODULE and path not in self._named_paths:
            self._note(f"left out the ROM modules in {names.parent(path)}, which cannot be read")
            return None
        if await self._is_side_file(files, path, file.target):
            return None
        try:
            return await self._download(files, file, on_data)
        except CallFailed as failure:
            locked = failure.code == Error.SHARING_VIOLATION and listing.is_always_open(path)
            if not locked or path in self._named_paths:
                raise
            self._note(f"left out {path}, which Windows keeps to itself")
            return None

    async def _download(self, files: Files, file: _PullJob, on_data: OnData) -> int:
        source, target = file.entry, file.target
        if names.fold(source.path) in self._may_have_journal:
            await in_use.require_no_journal(files.session, source.path)
        if (
            self._resume
            and not in_use.is_database(target)
            and not target.is_symlink()
            and await partial_copies.has_arrived(files.session, target, source)
        ):
            self._note(_SKIPPED_NOTE)
            return source.size
        async with partial_copies.downloading(
            files.session,
            source,
            target,
            on_data,
            shared=True,
            keep_part=True,
            resume=self._resume,
            attempts=2,
        ) as download:
            await in_use.require_whole(
                files.session, source.path, download.part.path, download.may_be_torn
            )
            if in_use.is_database(target):
                self._writers.require_none(target)
            await download.commit()
        if resumed := download.part.resumed:
            self._note(resumed.note(source.path))
        if download.may_be_torn:
            self._note(torn_note(source.path))
        return download.entry.size

    def _set_folder_mtimes(self) -> None:
        for folder in self._new_folders:
            if (modified := folder.entry.modified) is not None:
                with suppress(OSError):
                    os.utime(folder.target, (modified, modified))


def _pull_job(source: Entry, target: Path) -> _PullJob:
    if temporary_names.is_own(source.name) and temporary_names.is_own(target.name):
        raise BadName(
            f"cannot copy {source.path}: it is one of syncd's own files",
            "To look at it, give the copy another name.",
        )
    return _PullJob(source.path, target, source, source.is_folder, source.size)


class Push(Transfer[_PushJob]):
    """Copies to a handheld."""

    async def run(
        self, sources: Sequence[str], target: str, substitutes: Mapping[Path, Path]
    ) -> TransferReport:
        self._substitutes = {
            as_local_path("substitutes", name): as_local_path("substitutes", contents)
            for name, contents in substitutes.items()
        }
        self._bundles: list[tuple[_PushJob, list[_PushJob]]] = []
        path = names.remote_path(target)
        await self._files.recover(names.parent(path))
        found = await self._files.stat(path)
        if found and found.is_folder:
            await self._queue_inside(sources, found)
        elif len(sources) != 1 or (target.endswith(("/", "\\")) and not Path(sources[0]).is_dir()):
            raise CallFailed(Error.PATH_NOT_FOUND, f"cannot copy into {path}")
        else:
            with recorded(self._report.failures, sources[0]):
                self._queue(job := self._job(Path(sources[0]), path, found, follow=True))
                if job.is_folder:
                    self._warn_against_nesting(sources[0])
        return await self._run_queues()

    async def _queue_inside(self, sources: Sequence[str], folder: Entry) -> None:
        if len(sources) > _MAX_SOURCES_WITHOUT_LISTING:
            present = _by_name(await self._files.listdir(folder.path, recover=True))
        else:
            await self._files.recover(folder.path)
            present = {}
        for text in sources:
            with recorded(self._report.failures, source := Path(text)):
                if names.ends_in_dots(text) and source.is_dir():
                    self._queue(self._job(source, folder.path, folder, follow=True))
                else:
                    self._queue(
                        _with_existing(self._child(source, folder.path, follow=True), present)
                    )

    def _child(self, source: Path, folder: str, *, follow: bool) -> _PushJob:
        try:
            target = names.remote_path(names.join(folder, names.to_remote_name(source.name)))
        except BadName as error:
            raise BadName(f"cannot copy {source}: {error.message}") from error
        job = self._job(source, target, None, follow=follow)
        names.claim(self._taken, target, source)
        return job

    def _job(self, source: Path, target: str, existing: Entry | None, *, follow: bool) -> _PushJob:
        source = self._substitutes.get(source, source)
        with local.explained(f"cannot read {source}"):
            status = source.stat(follow_symlinks=follow)
        temporary_names.refuse_as_target(target)
        if temporary_names.is_own(names.base_name(target)):
            raise BadName(f"cannot write {target}: names that start with .syncd- are syncd's own")
        if not stat.S_ISDIR(status.st_mode) and not stat.S_ISREG(status.st_mode):
            kind = "a symbolic link" if stat.S_ISLNK(status.st_mode) else "not a regular file"
            raise SyncdError(f"cannot copy {source}: it is {kind}")
        return _PushJob(source, target, existing, stat.S_ISDIR(status.st_mode), status.st_size)

    async def _enter(self, files: Files, folder: _PushJob) -> None:
        with local.explained(f"cannot list {folder.source}"):
            paths = sorted(folder.source.iterdir())
        children = []
        for path in paths:
            # A user's file under a temporary name is reported, and not passed over.
            if not temporary_names.is_own(path.name) or temporary_names.original_name(path.name):
                with recorded(self._report.failures, path):
                    children.append(self._child(path, folder.target, follow=False))
            elif not temporary_names.is_part(path.name):
                self._note(_OWN_FILES_NOTE)
        if _can_bundle(folder, children) and not await files.stat(folder.target):
            self._bundles.append((folder, children))
            self._progress.expect(_total_size(children))
        else:
            await self._queue_one_by_one(files, folder, children)

    async def _queue_one_by_one(
        self, files: Files, folder: _PushJob, children: list[_PushJob]
    ) -> None:
        present = await _make_or_list(files, folder)
        for child in children:
            self._queue(_with_existing(child, present))

    async def _copy_all(self) -> None:
        for folder, children in self._bundles:
            done_before = self._progress.done
            try:
                await self._copy_bundle(folder, children)
            except DeviceLost:
                raise
            except SyncdError:
                # Retry file by file, so that the report names the culprit and the rest arrive.
                self._progress.done = done_before
                self._progress.total -= _total_size(children)
                with recorded(self._report.failures, folder.source):
                    await self._queue_one_by_one(self._files, folder, children)
        await super()._copy_all()

    async def _copy_bundle(self, folder: _PushJob, children: list[_PushJob]) -> None:
        async def write(files: Files, file: _PushJob) -> None:
            self._writers.require_none(file.source)
            path = names.remote_path(names.join(part, names.base_name(file.target)))
            with local.LocalSource(file.source) as source:
                modified, what = source.status.st_mtime, f"cannot write {file.target}"
                await writing.write_file(files.session, path, source.read, modified, what)
            self._progress.advance(file.source, file.size)

        async with atomic_writes.staged_folder(self._files.session, folder.target) as part:
            await self._for_each(children, write)
        self._report.files += len(children)
        self._report.bytes += _total_size(children)

    async def _copy(self, files: Files, file: _PushJob, on_data: OnData) -> int | None:
        if await self._is_side_file(files, file.source, file.target):
            return None
        self._writers.require_none(file.source, _OPEN_SOURCE_ADVICE)
        if in_use.is_database(file.source):
            await in_use.require_no_journal(files.session, file.target)
        if self._resume and file.size > partial_copies.MAX_SMALL_BYTES:
            there = file.existing or await files.stat(file.target)
            if await partial_copies.has_arrived(files.session, file.source, there):
                self._note(_SKIPPED_NOTE)
                return file.size
        if file.existing:
            atomic_writes.refuse_to_replace(file.existing.attributes, f"cannot write {file.target}")
        async with files.uploading(file.source, file.target, on_data, resume=self._resume) as part:
            if part.resumed:
                self._note(part.resumed.note(file.source))
            try:
                await part.commit(existing=file.existing)
            except CallFailed as failure:
                if failure.code not in MISSING | EXISTS:
                    raise
        if not part.committed:
            # A run that cannot see our claims took our temporary files for leftovers.
            await files.upload(file.source, file.target)
        return file.size


def _with_existing(job: _PushJob, present: Mapping[str, Entry]) -> _PushJob:
    return job._replace(existing=present.get(names.fold(names.base_name(job.target))))


def _total_size(files: list[_PushJob]) -> int:
    return sum(file.size for file in files)


def _can_bundle(folder: _PushJob, children: list[_PushJob]) -> bool:
    return (
        folder.existing is None
        and not names.remote_name_problem(names.base_name(folder.target))
        and len(children) >= _MIN_BUNDLE_FILES
        and not any(child.is_folder or in_use.database_of(child.target) for child in children)
        and _total_size(children) <= _MAX_BUNDLE_BYTES
    )


async def _make_or_list(files: Files, folder: _PushJob) -> dict[str, Entry]:
    if (existing := folder.existing) is None:
        try:
            await files.mkdir(folder.target)
            return {}
        except CallFailed:
            if not (existing := await files.stat(folder.target)):
                raise
    if not existing.is_folder:
        raise SyncdError(f"cannot create {folder.target}: a file is in the way")
    return _by_name(await files.listdir(folder.target, recover=True))


def _by_name(entries: list[Entry]) -> dict[str, Entry]:
    return {names.fold(entry.name): entry for entry in entries}
