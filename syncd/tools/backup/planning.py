"""What a restore has to write: the chosen part of a snapshot, where it differs and if it fits."""

import asyncio
import heapq
import itertools
import posixpath
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from syncd.errors import InvalidInput, SyncdError
from syncd.handheld import atomic_writes, in_use, names, writing
from syncd.handheld.device import MAX_SESSIONS, Handheld
from syncd.handheld.files import Files
from syncd.handheld.listing import NETWORK, NETWORK_NOTE, Entry, is_network_folder
from syncd.handheld.names import BadName
from syncd.handheld.reading import RunningDigest
from syncd.handheld.relative_paths import lineage, name_of, parent_of
from syncd.handheld.report import Failure, recorded
from syncd.handheld.status import FolderMissing, Volume, is_card, read_volumes
from syncd.models import Generation
from syncd.tools.backup.databases import (
    PREFIX,
    DatabaseWrite,
    find_database,
    is_live_state,
    load_database,
)
from syncd.tools.backup.history import where_else
from syncd.tools.backup.losses import ONLY_BY_NAME, Scope
from syncd.tools.backup.snapshot import (
    REGISTRY,
    DamagedSnapshot,
    SavedFile,
    SavedFolder,
    Snapshot,
    is_database_volume,
    is_system_file,
    member_of,
    on_handheld,
    saved_path,
)
from syncd.util.text import count_of, format_size, well_formed
from syncd.wince.databases import Database
from syncd.wince.reg_files import Assignment, Section, parse_reg
from syncd.wince.registry_values import KeyPath, RegistryKey
from syncd.wince.win32 import MISSING, CallFailed, Error


@dataclass
class Selection:
    """Folders come parents first, and include those above what was chosen."""

    folders: list[SavedFolder]
    files: list[SavedFile]
    sections: list[Section] = field(default_factory=list)
    databases: list[Database] = field(default_factory=list)
    leaves_databases: bool = False
    """The snapshot has databases or database volumes that are to be left alone."""
    notes: list[str] = field(default_factory=list)
    sqlite: dict[str, list[SavedFile]] = field(default_factory=dict)
    """Each SQLite database by its path: its journals, and then itself. These are not in `files`."""

    def gather_sqlite_files(self, snapshot: Snapshot) -> None:
        """Choosing any file of a database chooses all of it."""
        saved = {names.fold(file.path): file for file in snapshot.manifest.files}
        chosen, self.files = self.files, []
        for file in chosen:
            owner = in_use.database_of(file.path)
            database = saved.get(names.fold(owner or ""), file)
            if in_use.is_database(snapshot.folder / member_of(database.path)):
                journals = (saved.get(names.fold(database.path + end)) for end in in_use.JOURNALS)
                self.sqlite[database.path] = [*filter(None, journals), database]
            elif owner and in_use.is_live_journal(snapshot.folder / member_of(file.path)):
                self.notes.append(
                    f"left out {on_handheld(file.path)}, a journal without its database"
                )
            else:
                self.files.append(file)

    def leave_out_network(self) -> None:
        if any(one.card and is_on_network(one.path) for one in self.folders):
            self.folders = [one for one in self.folders if not is_on_network(one.path)]
            self.files = [one for one in self.files if not is_on_network(one.path)]
            self.notes.append(NETWORK_NOTE)

    def leave_out_databases(self, snapshot: Snapshot) -> None:
        others = [one for one in self.files if not is_database_volume(one.path)]
        self.leaves_databases = others != self.files or bool(snapshot.manifest.databases)
        self.files = others


def select(snapshot: Snapshot, scope: Scope) -> Selection:
    paths, keys, named_databases = scope.paths, scope.keys, scope.database_names
    if not scope.databases and (found := [*named_databases, *filter(is_database_volume, paths)]):
        raise InvalidInput(f"{found[0]} is a database, and those are to be left alone")
    if keys and not scope.registry:
        raise InvalidInput(f"{keys[0]} is a registry key, and the registry is to be left alone")
    selection = Selection(*_select_paths(snapshot, paths if scope.is_limited else [""]))
    if not any(map(is_on_network, paths)):
        selection.leave_out_network()
    if keys or (scope.registry and not scope.is_limited):
        selection.sections = _select_keys(snapshot, keys, selection.notes)
    if not scope.databases:
        selection.leave_out_databases(snapshot)
    elif named_databases or not scope.is_limited:
        selection.databases = _select_databases(snapshot, named_databases, selection.notes)
    selection.gather_sqlite_files(snapshot)
    return selection


def is_on_network(path: str) -> bool:
    return names.fold(path.partition("/")[0]) == names.fold(saved_path(NETWORK))


async def verify(snapshot: Snapshot, selection: Selection) -> None:
    damage: list[str] = []
    for file in itertools.chain(selection.files, *selection.sqlite.values()):
        try:
            await asyncio.to_thread(snapshot.verify, member_of(file.path), file.sha256, file.size)
        except DamagedSnapshot as error:
            damage.append(error.message)
    if damage:
        more = f"; {count_of(len(damage), 'file')} in all are damaged" if damage[1:] else ""
        raise DamagedSnapshot(damage[0] + more)


def _select_paths(
    snapshot: Snapshot, paths: list[str]
) -> tuple[list[SavedFolder], list[SavedFile]]:
    folders, files = snapshot.manifest.folders, snapshot.manifest.files
    held = _held_by(snapshot)
    if missing := [path for path in paths if names.fold(path) not in held]:
        advice = where_else(snapshot, lambda other: names.fold(missing[0]) in _held_by(other))
        raise InvalidInput(f"/{missing[0]} is not in the snapshot {snapshot.folder}", advice)
    tops = set(map(names.fold, paths))
    above = {folder for top in tops for folder in lineage(top)}

    def is_chosen(path: str) -> bool:
        return not tops.isdisjoint(["", *lineage(names.fold(path))])

    needed = [one for one in folders if is_chosen(one.path) or names.fold(one.path) in above]
    needed.sort(key=lambda folder: folder.path)
    return needed, [file for file in files if is_chosen(file.path)]


def _held_by(snapshot: Snapshot) -> set[str]:
    folders, files = snapshot.manifest.folders, snapshot.manifest.files
    return {"", *(names.fold(one.path) for one in folders), *(names.fold(f.path) for f in files)}


def _select_databases(snapshot: Snapshot, named: list[str], notes: list[str]) -> list[Database]:
    saved = snapshot.manifest.databases or []
    for name in named:
        if not find_database(snapshot, name):
            held = ", ".join(one.name for one in saved) or "none"
            raise InvalidInput(
                f"the database {name} is not in the snapshot {snapshot.folder}",
                where_else(snapshot, partial(find_database, name=name)) or f"It has {held}.",
            )
    if named:
        saved = [one for one in saved if names.fold(one.name) in map(names.fold, named)]
    elif not snapshot.is_undo and (live := [one.name for one in saved if is_live_state(one.name)]):
        saved = [one for one in saved if one.name not in live]
        notes.append(
            f"databases that hold the system's own state are not restored: {', '.join(live)}; "
            f"to restore one, give '{PREFIX}NAME' as a path"
        )
    return [load_database(snapshot, one) for one in saved]


def _select_keys(snapshot: Snapshot, keys: list[KeyPath], notes: list[str]) -> list[Section]:
    saved: list[Section] = []
    if snapshot.manifest.registry_sha256:
        saved = parse_reg(snapshot.registry_text(), str(snapshot.folder / REGISTRY))
    else:
        notes.append(f"{snapshot.folder} was made without the registry, so no setting is restored")
    for key in keys:
        if not any(section.key.is_within(key) for section in saved):
            raise InvalidInput(f"{key} is not in the snapshot {snapshot.folder}")
    skipped = [top for top in ONLY_BY_NAME if not any(key.is_within(top) for key in keys)]
    return [
        Section(
            one.key, [Assignment(each.name, each.value) for each in one.assignments if each.value]
        )
        for one in saved
        if not one.delete
        and (not keys or any(map(one.key.is_within, keys)))
        and not any(map(one.key.is_within, skipped))
    ]


class NoRoom(SyncdError):
    """The handheld has too little free space for the restore."""

    default_advice = "Nothing was changed. Free some space, or restore only some paths."


class Write(NamedTuple):
    """`existing` is a file that is replaced. `in_rom` is one that only becomes hidden."""

    file: SavedFile
    existing: Entry | None
    in_rom: Entry | None = None
    source: str | None = None
    """Its path in the snapshot, if it is written under another."""

    @property
    def replaces_newer(self) -> bool:
        """Only a hint, since a flat battery resets the handheld's clock."""
        saved, now = self.file.modified, self.existing.modified if self.existing else None
        return saved is not None and now is not None and now > saved


class SqliteWrite(NamedTuple):
    """A database that has a journal, on the handheld or in the snapshot.

    The old database is removed first and the new one is written last, so that neither is ever
    there without its own journal.
    """

    old: dict[str, Entry]
    writes: list[Write]


@dataclass
class Plan:
    folders: list[str] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    sqlite: list[SqliteWrite] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    old_keys: list[RegistryKey] = field(default_factory=list)
    """The values that `sections` overwrite."""
    databases: list[DatabaseWrite] = field(default_factory=list)
    unchanged_files: int = 0
    held_by_windows: dict[str, str] = field(default_factory=dict)
    """Files that differ but that Windows never lets go of, and where each one's copy goes."""

    @property
    def all_writes(self) -> list[Write]:
        return self.writes + [write for database in self.sqlite for write in database.writes]

    def items(self) -> list[str]:
        files = [on_handheld(write.file.path) for write in self.all_writes]
        keys = [well_formed(str(section.key)) for section in self.sections]
        return [*files, *(write.path for write in self.databases), *keys]


async def make_plan(
    handheld: Handheld, selection: Selection, failures: list[Failure], *, recover: bool
) -> Plan:
    planner = _Planner(handheld, recover)
    await planner.list_folder("")
    for folder in selection.folders:
        with recorded(failures, on_handheld(folder.path)):
            await planner.add_folder(folder)

    async def add_file(files: Files, file: SavedFile) -> None:
        with recorded(failures, on_handheld(file.path)):
            await planner.add_file(files, file)

    await handheld.for_each(selection.files, add_file)
    for path, saved in selection.sqlite.items():
        with recorded(failures, on_handheld(path)):
            await planner.add_sqlite_files(handheld.files, path, saved)
    # The snapshot may already have the copy that an earlier restore put beside a held file.
    chosen = {file.path for file in selection.files}
    plan = planner.plan
    plan.writes = [one for one in plan.writes if not (one.source and one.file.path in chosen)]
    for section in selection.sections:
        with recorded(failures, section.key):
            await planner.add_section(section)
    return plan


class _Planner:
    def __init__(self, handheld: Handheld, recover: bool) -> None:
        self.plan = Plan()
        self._handheld, self._recover = handheld, recover
        # The entries of each folder, by folded name. Nothing is restored to a folder not here.
        self._listings: dict[str, dict[str, Entry]] = {}

    async def add_folder(self, folder: SavedFolder) -> None:
        if parent_of(folder.path) not in self._listings:
            return
        existing, what = self._look_up(folder.path), f"cannot restore {on_handheld(folder.path)}"
        # Creating the folder would fill main storage, and make the card mount under another name.
        if folder.card and not (existing and (is_card(existing) or is_network_folder(existing))):
            raise FolderMissing(f"{what}: the card is not in", "Insert it, and restore again.")
        if existing is None:
            self.plan.folders.append(folder.path)
            self._listings[folder.path] = {}
        elif existing.is_folder:
            await self.list_folder(folder.path)
        else:
            raise SyncdError(f"{what}: a file is in the way")

    async def add_file(self, files: Files, file: SavedFile, source: str | None = None) -> None:
        if parent_of(file.path) not in self._listings:
            return
        existing, path = self._look_up(file.path), on_handheld(file.path)
        if existing is None:
            self.plan.writes.append(Write(file, None, source=source))
        elif existing.in_rom and not existing.is_folder:
            self.plan.writes.append(Write(file, None, in_rom=existing))
        elif await _has_contents(files, existing, file):
            self.plan.unchanged_files += 1
        elif is_system_file(file.path) and await _is_in_use(files, existing):
            await self._add_beside(files, file)
        else:
            atomic_writes.refuse_to_replace(existing.attributes, f"cannot restore {path}")
            self.plan.writes.append(Write(file, existing, source=source))

    async def add_sqlite_files(self, files: Files, database: str, saved: list[SavedFile]) -> None:
        if parent_of(database) not in self._listings:
            return
        paths = (database + ending for ending in ("", *in_use.JOURNALS))
        old = {path: entry for path in paths if (entry := self._look_up(path))}
        if len(saved) == 1 and old.keys() <= {database}:
            await self.add_file(files, saved[0])
            return
        writes = [Write(file, self._look_up(file.path)) for file in saved]
        same = [now and await _has_contents(files, now, file) for file, now, *_ in writes]
        if all(same) and len(old) == len(saved):
            self.plan.unchanged_files += len(saved)
            return
        for entry in old.values():
            atomic_writes.refuse_to_replace(entry.attributes, f"cannot restore {entry.path}")
        self.plan.sqlite.append(SqliteWrite(old, writes))

    async def add_section(self, section: Section) -> None:
        try:
            current = await self._handheld.registry.read(section.key)
        except CallFailed as failure:
            if failure.code not in MISSING:
                raise
            self.plan.sections.append(section)
            return
        values = {names.fold(name): value for name, value in current.values.items()}
        changes = [
            one for one in section.assignments if values.get(names.fold(one.name)) != one.value
        ]
        if changes:
            self.plan.sections.append(Section(section.key, changes))
        if old := {one.name: was for one in changes if (was := values.get(names.fold(one.name)))}:
            self.plan.old_keys.append(RegistryKey(section.key, old))

    async def _add_beside(self, files: Files, file: SavedFile) -> None:
        """Write a copy beside the open file, so that later snapshots hold it too."""
        stem, extension = posixpath.splitext(file.path)
        path = self.plan.held_by_windows[file.path] = f"{stem}.saved-{file.sha256[:8]}{extension}"
        await self.add_file(files, file.model_copy(update={"path": path}), file.path)

    async def list_folder(self, folder: str) -> None:
        entries = await self._handheld.files.listdir(on_handheld(folder), recover=self._recover)
        self._listings[folder] = {names.fold(entry.name): entry for entry in entries}

    def _look_up(self, path: str) -> Entry | None:
        if problem := names.remote_name_problem(name_of(path)):
            raise BadName(f"cannot restore {on_handheld(path)}: {problem}")
        return self._listings[parent_of(path)].get(names.fold(name_of(path)))


async def _has_contents(files: Files, existing: Entry, file: SavedFile) -> bool:
    if existing.is_folder or existing.size != file.size:
        return False
    digest = RunningDigest()
    try:
        await files.read(existing.path, digest.add, size=existing.size, shared=True)
    except CallFailed as failure:
        if failure.code != Error.SHARING_VIOLATION or not is_system_file(file.path):
            raise
        return False
    return digest.hash.hexdigest() == file.sha256


async def _is_in_use(files: Files, existing: Entry) -> bool:
    try:
        await files.read(existing.path, len)
    except CallFailed as failure:
        if failure.code != Error.SHARING_VIOLATION:
            raise
        return True
    return False


async def sessions_that_fit(
    handheld: Handheld, plan: Plan, notes: list[str], failures: list[Failure], *, dry_run: bool
) -> int:
    """How many files may be written at once; NoRoom if a volume is too full even for one."""
    by_volume = await _writes_by_volume(handheld, plan)
    record_bytes = sum(write.size for write in plan.databases)
    is_short = any(
        volume.free_bytes is not None and _peak_bytes(writes, 1) + record_bytes > volume.free_bytes
        for volume, writes in by_volume.items()
    )
    if is_short and not dry_run and await writing.make_room(handheld.session):
        by_volume = await _writes_by_volume(handheld, plan)
    sessions = MAX_SESSIONS
    for volume, writes in by_volume.items():
        free, place = volume.free_bytes, names.base_name(volume.path) or "main storage"
        if free is None:
            # Otherwise the call for it has failed, which has had its note.
            if handheld.info.generation == Generation.LEGACY and volume.path != names.ROOT:
                notes.append(f"the free space of {place} is not checked: the handheld cannot tell")
            continue
        if _peak_bytes(writes, 1) > free and not volume.uncertain:
            # A spare copy of a file that Windows holds must not keep the user's own files out.
            for copy in [write for write in writes if write.source]:
                writes.remove(copy)
                plan.writes.remove(copy)
                path = on_handheld(copy.file.path)
                failures.append(Failure(path, f"there is no room for {path}"))
        if (needed := _peak_bytes(writes, 1)) > free:
            figures = f"{format_size(needed)} is needed, and {format_size(free)} is free"
            if not volume.uncertain:
                raise NoRoom(f"not enough space in {place}: {figures}")
            notes.append(
                f"{place} may be too full: {figures} in the object store; going on, "
                "since this handheld may keep its files in flash memory"
            )
        if _peak_bytes(writes, MAX_SESSIONS) > free:
            sessions = 1
    return sessions


async def _writes_by_volume(handheld: Handheld, plan: Plan) -> dict[Volume, list[Write]]:
    volumes = {names.fold(volume.path): volume for volume in await read_volumes(handheld.session)}
    found: dict[Volume, list[Write]] = {}
    for write in plan.all_writes:
        if not is_on_network(write.file.path):
            top = names.fold(names.top_folder(on_handheld(write.file.path)))
            found.setdefault(volumes.get(top, volumes[names.ROOT]), []).append(write)
    return found


def _peak_bytes(writes: list[Write], at_once: int) -> int:
    """The most space needed at any moment: an old file stays until the new one is complete."""
    overlaps = [min(write.file.size, write.existing.size) for write in writes if write.existing]
    growth = sum(write.file.size for write in writes) - sum(overlaps)
    return growth + sum(heapq.nlargest(at_once, overlaps))
