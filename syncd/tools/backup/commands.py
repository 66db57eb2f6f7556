"""`syncctl backup`, `restore` and `snapshots`."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from syncd.cli.connecting import open_handheld
from syncd.cli.options import ContinueOption, DeviceOption, JsonOption
from syncd.cli.output import (
    answers_yes,
    finish,
    note,
    notify,
    print_json,
    print_line,
    print_table,
    progress_bar,
)
from syncd.errors import InvalidInput
from syncd.handheld.registry import FLUSH_ADVICE
from syncd.handheld.report import Failure, OnProgress
from syncd.models import Generation, HandheldInfo
from syncd.tools.backup.databases import MayReplace
from syncd.tools.backup.history import WhichSnapshot, prune
from syncd.tools.backup.restoring import DifferentModel, Restored, RestoreReport, restore_snapshot
from syncd.tools.backup.saving import back_up
from syncd.tools.backup.snapshot import SnapshotSummary, list_snapshots
from syncd.tools.sync.trash import RETENTION
from syncd.util.text import count_of, format_size

RegistryOption = Annotated[
    bool, typer.Option("--registry/--no-registry", help="Include the registry.")
]
DatabasesOption = Annotated[
    bool,
    typer.Option(
        "--databases/--no-databases", help="Include the databases; in a restore, pim.vol too."
    ),
]


async def backup(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="Where this handheld's snapshots are kept.")
    ],
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Leave out what matches, as in .gitignore, in any case."
        ),
    ] = None,
    registry: RegistryOption = True,
    databases: DatabasesOption = True,
    checksum: Annotated[
        bool, typer.Option("--checksum", help="Fetch every file, even if it looks unchanged.")
    ] = False,
    network: Annotated[
        bool, typer.Option("--network", help="Also save the file-server shares under /Network.")
    ] = False,
    resume: ContinueOption = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Save a dated snapshot of a handheld's files, registry and databases.

    Example: syncctl backup backups/scanner --exclude '/Storage Card/'
    """
    async with open_handheld(device) as handheld:
        with progress_bar() as on_progress:
            report = await back_up(
                handheld,
                folder,
                exclude=exclude or (),
                registry=registry,
                databases=databases,
                checksum=checksum,
                network=network,
                resume=resume,
                on_progress=on_progress,
            )
    if as_json:
        print_json(report)
    else:
        notify(*report.notes)
        print_line(
            f"Saved {report.snapshot}: {_files(report.files, report.bytes)}"
            f"{_databases(report.databases, report.records)} and "
            f"{count_of(report.registry_keys, 'registry key')}; "
            f"fetched {_files(report.fetched_files, report.fetched_bytes)}"
            + (f"; {len(report.failures):,} failed" if report.failures else "")
        )
    finish(report.failures)


async def restore(
    folder: Annotated[
        Path,
        typer.Argument(metavar="FOLDER", help="A snapshot, or the folder of them."),
    ],
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Only these files, folders, keys and db:NAME."),
    ] = None,
    registry: RegistryOption = True,
    databases: DatabasesOption = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Check and list the changes, but write nothing.")
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Write to a different model without asking.")
    ] = False,
    replace_databases: Annotated[
        bool,
        typer.Option(
            "--replace-databases",
            help="Delete records that the snapshot lacks, without asking. --yes does not.",
        ),
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Verify a snapshot and write it back. It deletes no file; what it replaces goes to the trash.

    Examples:
    syncctl restore backups/scanner --dry-run
    syncctl restore backups/scanner '/My Documents/job' HKLM/Software/Acme
    syncctl restore backups/ipaq 'db:Contacts Database'
    """
    async with open_handheld(device, dry_run=dry_run) as handheld:

        async def attempt(*, any_model: bool) -> RestoreReport:
            with _progress_and_questions() as (on_progress, ask):
                return await restore_snapshot(
                    handheld,
                    folder,
                    paths or (),
                    registry=registry,
                    databases=databases,
                    dry_run=dry_run,
                    any_model=any_model,
                    may_replace=(lambda _: True) if replace_databases or dry_run else ask,
                    on_progress=on_progress,
                )

        try:
            report = await attempt(any_model=yes)
        except WhichSnapshot as choice:
            given = {"--no-registry": not registry, "--no-databases": not databases, "-n": dry_run}
            options = [name for name in given if given[name]]
            commands = (
                _restore_command(handheld.info, one, *(paths or ()), *options)
                for one in choice.choices
            )
            advice = f"Nothing was changed. Run `{'` or `'.join(commands)}`."
            raise InvalidInput(choice.message, advice) from choice
        except DifferentModel as difference:
            if not sys.stdin.isatty():
                raise
            _ask_to_go_on(difference.message)
            report = await attempt(any_model=True)
    if as_json:
        print_json(report)
    else:
        _show_restore(report, handheld.info)
    finish(report.failures)


def snapshots(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A backup folder.")],
    keep: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Remove all but the newest N, and any still needed."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the snapshots in a backup folder, and what restores have replaced.

    Example: syncctl snapshots backups/scanner
    """
    if keep:
        notify(f"removed {count_of(len(prune(folder, keep)), 'snapshot')}")
    failures: list[Failure] = []
    found = list_snapshots(folder, failures)
    if as_json:
        print_json(found)
    elif found:
        rows = [
            (one.snapshot, one.device.name, f"{one.files:,}", format_size(one.bytes), _remarks(one))
            for one in found
        ]
        print_table(("SNAPSHOT", "DEVICE", "FILES", "SIZE", "NOTES"), rows, right=(2, 3))
    elif not failures:
        notify(f"there is no snapshot in {folder}")
    finish([replace(failure, advice="") for failure in failures])


def _remarks(summary: SnapshotSummary) -> str:
    remarks = [
        summary.kind == "undo" and "undoes a restore",
        summary.expires and f"kept until {summary.expires:%Y-%m-%d}",
        summary.wiped_since and "after a wipe or swap",
        summary.databases and count_of(sum(summary.databases.values()), "database record"),
        not summary.registry and "no registry",
        summary.failures and f"{len(summary.failures):,} failed",
    ]
    return ", ".join(remark for remark in remarks if isinstance(remark, str))


@contextmanager
def _progress_and_questions() -> Iterator[tuple[OnProgress, MayReplace]]:
    """The bar is taken down during a question, since it would draw over it."""
    with ExitStack() as bar:
        show = bar.enter_context(progress_bar())

        def ask(loss: str) -> bool:
            nonlocal show
            if not sys.stdin.isatty():
                return False
            bar.close()
            notify(loss)
            agreed = answers_yes(f"Replace it? A copy is kept for {RETENTION.days} days.")
            show = bar.enter_context(progress_bar())
            return agreed

        yield lambda step: show and show(step), ask


def _ask_to_go_on(warning: str) -> None:
    notify(warning)
    if not answers_yes("Its settings may not suit this one. Restore it?"):
        raise DifferentModel("nothing was restored", "")


def _show_restore(report: RestoreReport, device: HandheldInfo) -> None:
    notify(*report.notes)
    if report.dry_run:
        rows = [(_action(one), _subject(one)) for one in report.changes]
        print_table(None, rows)
    databases = [change for change in report.changes if change.action.endswith("-records")]
    replaces_records = any(change.action == "replace-records" for change in databases)
    sizes = [change.size for change in report.changes if change.action in ("create", "replace")]
    keys = sum(change.action == "set" for change in report.changes)
    print_line(
        f"{'Would restore' if report.dry_run else 'Restored'} {_files(len(sizes), sum(sizes))}"
        f"{_databases(len(databases), sum(one.added_records for one in databases))} and "
        f"{count_of(keys, 'registry key')} from {report.snapshot}; "
        f"{count_of(report.unchanged_files, 'file')} unchanged"
        + (f"; {len(report.failures):,} failed" if report.failures else "")
    )
    if report.dry_run and replaces_records:
        note("Each replace-records needs a yes on a terminal, or --replace-databases.")
    if report.undo:
        _show_undo(report.undo, report.changes, device, replaces_records)
    if keys and not report.dry_run:
        note(FLUSH_ADVICE)
        note("After that, a soft reset makes it read the restored settings.")


def _show_undo(
    undo: Path, changes: list[Restored], device: HandheldInfo, replaces_records: bool
) -> None:
    newer = sum(change.newer for change in changes)
    including = f", including {count_of(newer, 'newer file')}," if newer else ""
    note(f"What it replaced{including} is kept for {RETENTION.days} days.")
    if any(change.action == "replace" for change in changes):
        command = ["syncctl", "trash", "restore", str(undo.parent.parent), ".", "--run", undo.name]
        note(f"To copy those files here: {shlex.join(command)}")
    options = ["--replace-databases"] if replaces_records else []
    note(f"To put it all back: {_restore_command(device, undo, *options)}")


def _restore_command(device: HandheldInfo, snapshot: Path, *arguments: str) -> str:
    # A legacy handheld gets a new id each time it docks.
    which = device.name if device.generation == Generation.LEGACY else device.id
    return shlex.join(
        ["syncctl", "restore", "-d", which or device.label, str(snapshot), *arguments]
    )


def _action(change: Restored) -> str:
    return f"{change.action} newer" if change.newer else change.action


def _subject(change: Restored) -> str:
    if not change.action.endswith("-records"):
        return change.path
    return f"{change.path} (+{change.added_records:,}, -{change.deleted_records:,})"


def _databases(count: int, records: int) -> str:
    return f", {count_of(count, 'database')} ({count_of(records, 'record')})" if count else ""


def _files(count: int, size: int) -> str:
    return f"{count_of(count, 'file')} ({format_size(size)})"
