"""One run of sync on one pair of folders: the entry point for commands, jobs and Python users."""

import asyncio
import os
from contextlib import AsyncExitStack
from pathlib import Path

from syncd.errors import DeviceLost, InvalidInput
from syncd.handheld import names
from syncd.handheld.device import Handheld
from syncd.handheld.files import Files
from syncd.handheld.local import LocalPath, as_local_path, explained
from syncd.handheld.partial_copies import CONTINUE_ADVICE
from syncd.handheld.relative_paths import Excludes, key_of
from syncd.handheld.report import Failure, OnProgress
from syncd.handheld.status import FolderMissing, require_card
from syncd.tools.sync import formats, scanning
from syncd.tools.sync.collecting import Collector
from syncd.tools.sync.comparing import Comparison, correct_sizes
from syncd.tools.sync.disk import make_folders_durably, mount_point_of
from syncd.tools.sync.executor import Executor
from syncd.tools.sync.formats import exclusively
from syncd.tools.sync.local import LocalFolder
from syncd.tools.sync.models import (
    Action,
    Entry,
    Records,
    Side,
    SyncMode,
    SyncOptions,
    SyncReport,
    Tally,
    TooManyDeletions,
    Tree,
    Trees,
    ctime_ns_in,
)
from syncd.tools.sync.pairing import Pairing, clear_unfinished_writes
from syncd.tools.sync.planner import Plan, make_plan, mass_deletion, without_deletions
from syncd.tools.sync.remote import MtimeClock, RemoteFolder
from syncd.tools.sync.trash import Trash
from syncd.util.text import count_of


class NoRemoteFolder(FolderMissing):
    """The folder to take files from is missing, and no storage card or disk is to blame."""


async def sync_folder(
    handheld: Handheld,
    local: str | os.PathLike[str],
    remote: str | os.PathLike[str],
    options: SyncOptions | None = None,
    on_progress: OnProgress | None = None,
) -> SyncReport:
    """Sync a folder here with one on the handheld, or collect the handheld's files.

    A file that fails is listed in the report's `failures`, and the rest go on. After an
    exception or a cancellation, calling this again finishes the job.
    """
    options = SyncOptions() if options is None else options
    root = Path(os.path.realpath(_folder_name(local)))
    remote = names.remote_path(_folder_name(remote))
    report = SyncReport(options.mode, options.dry_run)
    device = (handheld.info.id, handheld.info.address)
    with exclusively(f"{root} and {remote}", *device, root, names.fold(remote)):
        with explained(f"cannot use {root}"):
            trash = Trash(root)
        try:
            await _Run(handheld, root, remote, options, trash, Tally(report, on_progress)).run()
        except DeviceLost as loss:
            so_far = f"So far: {report.summary()}. " if report.changes else ""
            offer = "" if options.resumes or options.checksum else f" {CONTINUE_ADVICE}"
            loss.advice = f"{so_far}{loss.advice}{offer}"
            raise
        finally:
            report.trash = trash.finish_run()
        if not options.dry_run:
            await asyncio.to_thread(trash.expire)
    report.changes.sort(key=lambda change: change.path)
    report.failures.sort(key=lambda failure: failure.path)
    return report


def _folder_name(path: LocalPath) -> str:
    if path == "":
        raise InvalidInput(
            "a folder's name is empty", "Write . for this folder, or / for the root."
        )
    as_local_path("folder", path)
    return os.fsdecode(path)


class _Run:
    def __init__(
        self,
        handheld: Handheld,
        local: Path,
        remote: str,
        options: SyncOptions,
        trash: Trash,
        tally: Tally,
    ) -> None:
        self._handheld = handheld
        self._options = options
        self._excludes = Excludes(options.exclude, options.include)
        self._tally = tally
        self._report = tally.report
        self._local = LocalFolder(local, trash)
        self._remote = RemoteFolder(
            handheld.files,
            remote,
            trash,
            MtimeClock(),
            tally,
            trusts_mtimes=not options.checksum,
            resume=options.resumes,
            shared=options.mode is SyncMode.PULL,
        )
        self._remote_exists = False

    async def run(self) -> None:
        files, local, remote = self._handheld.files, self._local.root, self._remote.root
        self._remote_exists = await _prepare_folders(files, local, remote, self._options)
        if self._options.mode is SyncMode.COLLECT:
            collector = Collector(self._handheld, self._local, self._remote, self._tally)
            scan = await self._scan_remote(Tree())
            await self._hold_back({Side.HANDHELD: scan.tree}, {})
            await collector.run(scan)
            return
        async with AsyncExitStack() as held:
            pairing = Pairing(files, local, remote, self._report, held)
            await pairing.open()
            report, earlier_failures = self._report, len(self._report.failures)
            if await self._sync(pairing):
                # Another run wrote a file before we could. A second pass keeps both versions.
                unchanged_files = report.unchanged_files
                del report.failures[earlier_failures:]
                pairing.trust_state()
                await self._sync(pairing)
                report.unchanged_files = unchanged_files
                report.notes[:] = list(dict.fromkeys(report.notes))
            if not self._options.dry_run:
                pairing.state.add_seen_open(set(map(key_of, self._tally.seen_open)))
                await pairing.share_deletions()

    async def _sync(self, pairing: Pairing) -> bool:
        """Scan, plan and act. Return True if a local file changed just before it was written."""
        here = await self._scan_local()
        scanned = {Side.LOCAL: here, Side.HANDHELD: (await self._scan_remote(here)).tree}
        await self._hold_back(scanned, pairing.records)
        if self._options.mode.carries_from(Side.HANDHELD):
            await correct_sizes(self._handheld, self._remote, scanned, pairing.state)
        earlier_failures = len(self._report.failures)
        trees, plan = await self._plan(scanned, pairing)
        has_changes = bool(plan.steps or plan.records or not pairing.state.has_counts)
        read_failures = slice(earlier_failures, len(self._report.failures))
        if (has_changes or plan.notes) and await pairing.recheck():
            del self._report.failures[read_failures]
            trees, plan = await self._plan(scanned, pairing)
            has_changes = True
        self._review(plan, trees)
        if self._options.dry_run:
            self._report.changes += [step.change for step in plan.steps]
            return False
        if has_changes:
            deleting = any(step.action is Action.DELETE for step in plan.steps)
            await pairing.begin_changes(plan.records, deleting)
        if not plan.steps:
            return False
        await self._remote.clock.read(self._handheld.files, self._remote.root)
        self._local.expect_successors(plan.gone_from_handheld)
        executor = Executor(self._handheld, self._local, self._remote, pairing.state, self._tally)
        try:
            await executor.run(plan.steps)
        finally:
            # A backup of the folder that was taken during this run is an older copy too.
            await pairing.count_locally()
        return executor.met_local_change

    async def _hold_back(self, trees: Trees, records: Records) -> None:
        """Leave out the files that belong to running programs."""
        files, local, remote = self._handheld.files, self._local.root, self._remote.root
        await scanning.hold_back_databases(trees, records, files, local, remote)
        if paths := {path for tree in trees.values() for path in tree.editors_files}:
            self._report.notes.append(
                f"left out {count_of(len(paths), 'file')} named like an editor's lock or swap "
                f"file, such as {min(paths)}; `--exclude '!PATTERN'` takes those that match"
            )

    async def _plan(self, scanned: Trees, pairing: Pairing) -> tuple[Trees, Plan]:
        trees = {side: tree.copy() for side, tree in scanned.items()}
        records, state, options = pairing.records, pairing.state, self._options
        if pairing.doubted:
            records = without_deletions(records, trees, pairing.doubted)
        if restored := self._restored(trees, records):
            records = {key: record for key, record in records.items() if key not in restored}
        comparison = Comparison(trees, records, self._local, self._remote, self._tally)
        maybe_kept = pairing.deletions.candidates(trees, records)
        await comparison.run(self._handheld, options.checksum, maybe_kept)
        if kept := pairing.deletions.as_records(trees, records):
            records = {**records, **kept}
        plan = await asyncio.to_thread(
            make_plan,
            trees,
            records,
            options.mode,
            self._remote.can_hold,
            not options.include,
            options.no_delete,
        )
        if records is not state.records:
            forgotten = dict.fromkeys(state.records.keys() - records.keys())
            inherited = {key: one for key, one in records.items() if one != state.records.get(key)}
            plan.records = {**forgotten, **inherited, **plan.records}
        return trees, plan

    def _restored(self, trees: Trees, records: Records) -> set[str]:
        """Files that were trashed after they were recorded, and are back. They count as new."""
        touched = {
            key: entry
            for key, entry in trees[Side.LOCAL].entries.items()
            if key in records and key not in trees[Side.HANDHELD].entries
            if not (entry.is_folder or records[key].still_matches(Side.LOCAL, entry))
        }
        trashed = self._remote.trash.files() if touched else []
        return {
            key
            for key, status in ((key_of(one.path), one.file.stat()) for one in trashed)
            if (entry := touched.get(key))
            and (entry.size, entry.modified) == (status.st_size, status.st_mtime)
            and ctime_ns_in(records[key].local_times)
            < status.st_ctime_ns
            <= ctime_ns_in(entry.times)
        }

    def _review(self, plan: Plan, trees: Trees) -> None:
        self._report.failures += plan.failures
        self._report.notes += plan.notes
        self._report.unchanged_files = plan.unchanged_files
        if not self._options.force and (warning := mass_deletion(plan, trees)):
            if not self._options.dry_run:
                raise TooManyDeletions(warning)
            self._report.failures.append(Failure(".", warning, "A real run needs --force."))

    async def _scan_local(self) -> Tree:
        root = self._local.root
        if self._options.dry_run and not root.exists():
            return Tree()
        tree = await asyncio.to_thread(scanning.scan_local, root, self._excludes, self._remote.root)
        if not self._options.dry_run:
            scanning.clear_local_parts(root, tree, resume=self._remote.resume)
            paths = [obstacle.path for obstacle in tree.obstacles.values()]
            await clear_unfinished_writes(root, paths)
        return tree

    async def _scan_remote(self, here: Tree) -> scanning.RemoteScan:
        """List the handheld's side, after undoing what an interrupted run left half done."""
        if not self._remote_exists:
            return scanning.RemoteScan(Tree())
        scan = await scanning.scan_remote(self._handheld, self._remote.root, self._excludes)
        if not self._options.dry_run:
            if displaced := self._displaced(scan, here):
                await scanning.put_back(displaced, self._remote, self._tally)
                scan = await scanning.scan_remote(self._handheld, self._remote.root, self._excludes)
            await scanning.clear_remote_parts(scan, self._remote)
        elif self._displaced(scan, here):
            self._report.notes.append(
                "an interrupted run left files under temporary names; a real run renames them first"
            )
        scanning.mark_as_obstacles(scan.tree, self._displaced(scan, here))
        return scan

    def _displaced(self, scan: scanning.RemoteScan, here: Tree) -> list[tuple[str, Entry]]:
        known = (entry.path for tree in (here, scan.tree) for entry in tree.entries.values())
        displaced = scanning.being_replaced(scan, self._remote, known)
        if self._options.mode is not SyncMode.COLLECT:
            displaced += scanning.being_collected(scan)
        return displaced


class Place(formats.SmallFile):
    """Where the two folders were stored at the last run."""

    mount_depth: int
    on_card: bool


async def _prepare_folders(files: Files, local: Path, remote: str, options: SyncOptions) -> bool:
    """Check that both folders are really there, and create them where that is safe.

    Return whether the remote folder exists now. Only a dry run leaves it missing.
    """
    place_file = formats.state_path(".place", local, names.fold(remote))
    with explained(f"cannot use {local}"):
        last = formats.load(place_file, Place)
        mount_depth = _check_local(local, last, options)
    found = await files.stat(remote)
    on_card = bool(last and last.on_card)
    if not (last and found):
        on_card = await require_card(files, remote, on_card)
    if found and not found.is_folder:
        raise InvalidInput(f"{remote} is a file on the handheld, not a folder")
    if not found and not options.mode.carries_from(Side.LOCAL):
        raise NoRemoteFolder(f"there is no folder {remote} on the handheld, so nothing was changed")
    if not found and not local.exists():
        raise FolderMissing(f"neither {local} nor {remote} on the handheld exists")
    if options.dry_run:
        return found is not None
    if not found:
        await files.mkdir(remote, parents=True, exist_ok=True)
    with explained(f"cannot create {local}"):
        await asyncio.to_thread(make_folders_durably, local)
    now = Place(mount_depth=mount_depth, on_card=on_card)
    if now != last:
        with explained(f"cannot write {place_file}"):
            await asyncio.to_thread(formats.save, place_file, now)
    return True


def _check_local(local: Path, last: Place | None, options: SyncOptions) -> int:
    """Check the local folder, and return the depth of its mount point."""
    if local.exists() and not local.is_dir():
        raise InvalidInput(f"{local} is a file, not a folder")
    mount_point = mount_point_of(local)
    if last and len(mount_point.parts) < last.mount_depth and not options.force:
        raise FolderMissing(
            f"{Path(*local.parts[: last.mount_depth])} is not mounted, so nothing was changed",
            "Mount it. If the folder now lives on another disk, repeat the command with --force.",
        )
    if options.mode is SyncMode.PUSH and not local.exists():
        raise FolderMissing(f"there is no folder {local}, so nothing was changed")
    return len(mount_point.parts)
