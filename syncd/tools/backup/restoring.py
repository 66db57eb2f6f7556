"""Writes a snapshot back. It checks first, saves what it replaces, and loses no file."""

import asyncio
import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from syncd.errors import SyncdError
from syncd.handheld import atomic_writes, in_use, listing, names
from syncd.handheld.databases import Databases
from syncd.handheld.device import Handheld
from syncd.handheld.files import FileChanged, Files
from syncd.handheld.listing import CONTACTS_FILE, Entry
from syncd.handheld.reading import RunningDigest
from syncd.handheld.relative_paths import lineage
from syncd.handheld.report import Failure, OnProgress, ProgressCounter, recorded
from syncd.tools.backup.databases import (
    DatabaseWrite,
    MayReplace,
    broken_link_notes,
    plan_databases,
    size_of,
    write_database,
)
from syncd.tools.backup.draft import BackupRunning, drafting
from syncd.tools.backup.history import (
    Marks,
    choice_over,
    mark_as_restored,
    only_in_others,
    remove_expired,
    snapshot_to_restore,
    undo_folder,
    unrestored,
)
from syncd.tools.backup.losses import Scope, contents, is_file, want
from syncd.tools.backup.planning import (
    Plan,
    Selection,
    SqliteWrite,
    Write,
    make_plan,
    select,
    sessions_that_fit,
    verify,
)
from syncd.tools.backup.snapshot import (
    REGISTRY,
    Manifest,
    SavedDevice,
    SavedFile,
    Snapshot,
    has_snapshot_name,
    is_database_volume,
    member_of,
    on_handheld,
    saved_path,
    version_for,
)
from syncd.tools.sync.pairing import force_merge
from syncd.tools.sync.trash import RETENTION, remember_folder
from syncd.util.durable import when_unlocked
from syncd.util.text import count_of
from syncd.wince.reg_files import encode_reg
from syncd.wince.win32 import Attribute

_KEPT_ATTRIBUTES = Attribute.READ_ONLY | Attribute.HIDDEN | Attribute.SYSTEM
# Further than any time zone, which a handheld may have been set to on purpose.
_CLOCK_FAR_OUT_SECONDS = 86400


class DifferentModel(SyncdError):
    """The snapshot was taken from another model, whose settings may not suit this one."""

    default_advice = "Nothing was changed. To restore it all the same, add --yes."


@dataclass(frozen=True)
class Restored:
    """`action` is mkdir, create or replace for a path, and set for a registry key.

    For a database it is add-records, or replace-records if the handheld loses something.
    """

    action: str
    path: str
    size: int = 0
    newer: bool = False
    """The replaced file had a later mtime than the one from the snapshot."""
    added_records: int = 0
    deleted_records: int = 0


@dataclass
class RestoreReport:
    """What was done or, in a dry run, would be. `undo` is a snapshot of all that was replaced."""

    snapshot: Path
    dry_run: bool
    undo: Path | None = None
    changes: list[Restored] = field(default_factory=list)
    unchanged_files: int = 0
    notes: list[str] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


async def restore_snapshot(
    handheld: Handheld,
    folder: str | os.PathLike[str],
    paths: Sequence[str] = (),
    *,
    registry: bool = True,
    databases: bool = True,
    may_replace: MayReplace = lambda _: False,
    dry_run: bool = False,
    any_model: bool = False,
    on_progress: OnProgress | None = None,
) -> RestoreReport:
    """Restore a snapshot, or the last one in a folder. `paths` limits it to those parts.

    A database that would lose records is restored only if `may_replace` agrees.
    """
    marks, notes = Marks.among(await handheld.files.listdir()), list[str]()
    scope = Scope(paths, registry=registry, databases=databases)
    snapshot = snapshot_to_restore(Path(folder), marks, notes, scope)
    selection, was_named = select(snapshot, scope), snapshot.folder == Path(folder)
    if not was_named:
        await _stop_if_missing(handheld, snapshot, unrestored(snapshot, marks.marker, scope))
    await verify(snapshot, selection)
    report = RestoreReport(snapshot.folder, dry_run, notes=notes + selection.notes)
    if difference := _model_difference(snapshot, handheld):
        if not (any_model or dry_run):
            raise DifferentModel(difference)
        report.notes.append(difference)
    if missing := snapshot.manifest.failures:
        report.notes.append(
            f"the backup failed on {count_of(len(missing), 'item')}, which an older snapshot "
            f"may have; the first was: {missing[0]}"
        )
    expects_databases = databases and not paths and Databases(handheld.session).supported
    if expects_databases and snapshot.manifest.databases is None and not snapshot.is_undo:
        report.notes.append(
            f"{snapshot.folder} was made without databases, so contacts, calendar and tasks are "
            "not restored; `syncctl snapshots` shows whether another snapshot has them"
        )
    restore = _Restore(
        handheld, snapshot, report, ProgressCounter(on_progress), marks.marker, scope
    )
    plan = await restore.plan(selection, may_replace)
    # Whoever restores has lost something. If this snapshot has no file for them, another may.
    has_files_to_write = plan.all_writes or plan.databases or report.failures
    if not (was_named or has_files_to_write) and marks.marker == snapshot.manifest.marker:
        await _stop_if_missing(handheld, snapshot, only_in_others(snapshot, scope))
    await restore.run(selection, plan)
    finished = not report.failures
    report.failures += [_not_replaced(*held, report) for held in plan.held_by_windows.items()]
    if dry_run:
        return report
    # After a partial restore, the next backup must not hide the snapshot that has the rest.
    leaves_registry = not registry and snapshot.manifest.registry_sha256
    if finished and not (paths or selection.leaves_databases or leaves_registry):
        await mark_as_restored(handheld.files, marks, snapshot)
    if report.changes:
        report.notes += await _clock_notes(handheld)
    await asyncio.to_thread(remove_expired, undo_folder(snapshot).parent, snapshot.folder)
    return report


async def _stop_if_missing(
    handheld: Handheld, snapshot: Snapshot, in_others: Iterable[tuple[str, Path]]
) -> None:
    """Have the user choose, unless each item is a file that is back and would be left alone."""
    written = {on_handheld(file.path) for file in snapshot.manifest.files}
    for item, holder in in_others:
        if not is_file(item) or item in written or not await handheld.files.stat(item):
            raise choice_over(item, holder, snapshot)


def _not_replaced(path: str, beside: str, report: RestoreReport) -> Failure:
    held, copy = on_handheld(path), on_handheld(beside)
    message = f"cannot restore {held}, which Windows keeps open"
    if names.fold(held) == CONTACTS_FILE:
        message += ", so contacts, calendar and tasks are not restored"
    if report.dry_run or any(failure.path == copy for failure in report.failures):
        advice = f"Keep {report.snapshot / member_of(path)} for a program that reads such files."
    else:
        advice = (
            f"The saved copy is on the handheld as {copy}, for a program that reads such files. "
            "Later backups hold it until you remove it."
        )
    if is_database_volume(path):
        advice += " With --no-databases, restore leaves this file alone."
    return Failure(held, message, advice)


async def _clock_notes(handheld: Handheld) -> list[str]:
    """The flat battery that wiped a handheld has usually reset its clock too."""
    with suppress(SyncdError):
        clock = await handheld.clock.read()
        if abs(clock.offset_seconds) > _CLOCK_FAR_OUT_SECONDS:
            command = f"syncctl clock --set -d {handheld.info.path}"
            return [f"the handheld's clock shows {clock.time:%Y-%m-%d}; set it with `{command}`"]
    return []


def _model_difference(snapshot: Snapshot, handheld: Handheld) -> str | None:
    saved, docked = snapshot.manifest.device.make, SavedDevice.of(handheld.info).make
    if saved == docked:
        return None
    return f"the snapshot is of a different model, {saved}; {handheld.info.label} is {docked}"


@dataclass
class _Restore:
    _handheld: Handheld
    _snapshot: Snapshot
    _report: RestoreReport
    _progress: ProgressCounter
    _marker: str | None
    _scope: Scope

    def __post_init__(self) -> None:
        self._asked_for = {item for item, _ in contents(self._snapshot, self._scope)}
        self._databases = Databases(self._handheld.session)

    async def plan(self, selection: Selection, may_replace: MayReplace) -> Plan:
        report = self._report
        self._want(self._asked_for)
        # Any question comes first, since comparing the files can take an hour.
        database_writes = await plan_databases(
            self._databases, selection.databases, may_replace, report.failures
        )
        plan = await make_plan(
            self._handheld, selection, report.failures, recover=not report.dry_run
        )
        plan.databases = database_writes
        self._want([])
        return plan

    async def run(self, selection: Selection, plan: Plan) -> None:
        report = self._report
        self._want(plan.items())
        jobs = await sessions_that_fit(
            self._handheld, plan, report.notes, report.failures, dry_run=report.dry_run
        )
        report.unchanged_files = plan.unchanged_files
        progress = self._progress
        progress.expect(
            sum(new.size + (old.size if old else 0) for new, old, *_ in plan.all_writes)
        )
        progress.expect(sum(write.size for write in plan.databases))
        if not report.dry_run:
            report.undo = await self._save_undo(plan)
            await self._warn_synced_pairs(plan)
        await self._make_folders(plan)
        await self._handheld.for_each(plan.writes, self._restore_file, jobs)
        await self._handheld.for_each(plan.sqlite, self._restore_sqlite_files, jobs)
        report.changes.sort(key=lambda change: names.fold(change.path))
        for write in plan.databases:
            await self._restore_database(write)
        report.notes += broken_link_notes(selection.databases, plan.databases)
        # The registry comes last, so that no setting names a program that is not back yet.
        await self._restore_registry(plan)
        self._want([])

    def _want(self, unwritten: Iterable[str]) -> None:
        """Record what is still to be written, with all that has failed or is in a failed folder."""
        if not self._report.dry_run:
            failed = tuple(failure.path + "\\" for failure in self._report.failures)
            left = [item for item in self._asked_for if (item + "\\").startswith(failed)]
            want(self._snapshot, self._marker, self._scope, [*unwritten, *left])

    async def _save_undo(self, plan: Plan) -> Path | None:
        """Save what the plan replaces, if anything, as a snapshot that can itself be restored.

        A file that cannot be saved is taken out of the plan, and a SQLite database is saved whole.
        """
        old_files = [{write.file.path: write.existing} for write in plan.writes if write.existing]
        old_files += [database.old for database in plan.sqlite if database.old]
        old_databases = [one.existing for one in plan.databases if one.existing and one.loss]
        if not (old_files or plan.old_keys or old_databases):
            return None
        source, saved = self._snapshot, dict[str, SavedFile]()
        place = undo_folder(source)
        needed = {above for group in old_files for path in group for above in lineage(path)}
        folders = [one for one in source.manifest.folders if one.path in needed]
        folders.sort(key=lambda folder: folder.path)

        async def fetch(files: Files, group: dict[str, Entry]) -> None:
            fetched, what = [], on_handheld(min(group))
            with recorded(self._report.failures, what), draft.saving(what):
                for path, entry in group.items():
                    with self._progress.counting(entry.path, entry.size) as on_data:
                        digest = RunningDigest(on_data)
                        await files.download(
                            entry, draft.staging_path(path), digest.add, durable=True
                        )
                    fetched.append(SavedFile.of(entry, path, digest.hash.hexdigest()))
                for file in fetched:
                    draft.add_fetched(member_of(file.path), draft.staging_path(file.path))
                    saved[file.path] = file

        with ExitStack() as stack:
            # Several handhelds may be restored from one folder at once.
            draft = await when_unlocked(lambda: stack.enter_context(drafting(place)), BackupRunning)
            remember_folder(place.parent)
            for folder in folders:
                draft.add_folder(member_of(folder.path))
            await self._handheld.for_each(old_files, fetch)
            plan.writes = [one for one in plan.writes if not one.existing or one.file.path in saved]
            plan.sqlite = [one for one in plan.sqlite if one.old.keys() <= saved.keys()]
            if not (saved or plan.old_keys or old_databases):
                return None
            databases = [draft.add_database(database) for database in old_databases]
            now, in_folder = (
                datetime.now(UTC).replace(microsecond=0),
                has_snapshot_name(source.folder),
            )
            manifest = Manifest(
                version=version_for(databases),
                created=now,
                expires=now + RETENTION,
                device=SavedDevice.of(self._handheld.info),
                marker=self._marker,
                wanted=dict.fromkeys(plan.items(), source.folder.name) if in_folder else {},
                registry_sha256=draft.add_document(Path(REGISTRY), encode_reg(plan.old_keys)),
                folders=folders,
                files=[saved[path] for path in sorted(saved)],
                databases=databases,
                failures=[],
            )
            return draft.publish(manifest)

    async def _warn_synced_pairs(self, plan: Plan) -> None:
        paths = (write.file.path for write in plan.all_writes)
        self._report.notes += [
            f"{folder} is a synced folder; its next sync will merge, and keep both versions of "
            "each file that differs"
            for folder in await force_merge(self._handheld.files, paths)
        ]

    async def _make_folders(self, plan: Plan) -> None:
        for path in map(on_handheld, plan.folders):
            with recorded(self._report.failures, path):
                if not self._report.dry_run:
                    await self._handheld.files.mkdir(path, exist_ok=True)
                self._report.changes.append(Restored("mkdir", path))

    async def _restore_file(self, files: Files, write: Write) -> None:
        with recorded(self._report.failures, on_handheld(write.file.path)):
            if not self._report.dry_run:
                await self._write(files, write)
            self._report_write(write)

    async def _restore_sqlite_files(self, files: Files, database: SqliteWrite) -> None:
        old, writes = database
        with recorded(self._report.failures, path := on_handheld(writes[-1].file.path)):
            if not self._report.dry_run:
                for member in (path + ending for ending in ("", *in_use.JOURNALS)):
                    await _require_unchanged(files, member, old.get(saved_path(member)))
                for entry in old.values():
                    await files.remove_file(entry.path)
            for write in writes:
                if not self._report.dry_run:
                    await self._write(files, write._replace(existing=None))
                self._report_write(write)
            self._report.notes += [
                f"{entry.path} is not the restored database's journal, so it goes to the trash"
                for entry in old.values()
                if all(entry != write.existing for write in writes)
            ]

    def _report_write(self, write: Write) -> None:
        action, path = "replace" if write.existing else "create", on_handheld(write.file.path)
        self._report.changes.append(Restored(action, path, write.file.size, write.replaces_newer))
        if not write.file.settled:
            self._report.notes.append(
                f"{path} was in use during the backup, so its last changes may be missing"
            )

    async def _write(self, files: Files, write: Write) -> None:
        path, member = on_handheld(write.file.path), member_of(write.source or write.file.path)
        with (
            self._progress.counting(path, write.file.size) as on_data,
            self._snapshot.open(member) as source,
        ):
            digest = RunningDigest(on_data)

            def take(offset: int, count: int) -> bytes:
                if not source.seek(
                    offset
                ):  # If it is written again, that copy is the one to check.
                    digest.hash = hashlib.sha256()
                return digest.add(source.read(count))

            async with atomic_writes.staged(files.session, path, take, write.file.modified) as part:
                if digest.hash.hexdigest() != write.file.sha256:
                    raise SyncdError(self._snapshot.mismatch(member).message)
                if in_the_way := write.existing or write.in_rom:
                    await _require_unchanged(files, path, in_the_way)
                    if in_use.is_database(self._snapshot.folder / member):
                        await in_use.require_no_journal(files.session, path)
                await part.commit(overwrite=in_the_way is not None, existing=in_the_way)
        if attributes := write.file.attributes & _KEPT_ATTRIBUTES:
            await listing.set_attributes(files.session, path, attributes)

    async def _restore_database(self, write: DatabaseWrite) -> None:
        with recorded(self._report.failures, write.path):
            if not self._report.dry_run:
                await write_database(
                    self._databases,
                    write,
                    lambda added: self._progress.advance(write.path, size_of(added)),
                )
            self._report.changes.append(
                Restored(
                    "replace-records" if write.loss else "add-records",
                    write.path,
                    write.size,
                    added_records=len(write.missing),
                    deleted_records=len(write.extra),
                )
            )

    async def _restore_registry(self, plan: Plan) -> None:
        for section in plan.sections:
            refused = [] if self._report.dry_run else await self._handheld.registry.apply([section])
            self._report.failures += refused
            if not refused:
                self._report.changes.append(Restored("set", str(section.key)))


async def _require_unchanged(files: Files, path: str, listed: Entry | None) -> None:
    if await files.stat(path) != listed:
        raise FileChanged(
            f"cannot restore {path}: it changed during the restore",
            "Close the program that writes to it, and restore again.",
        )
