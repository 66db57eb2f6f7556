"""The commands that set up and check the service: `install`, `uninstall`, `doctor` and `link`."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import typer

from syncd.bus import names
from syncd.bus.connection import open_bus
from syncd.cli.connecting import connect, target
from syncd.cli.options import JsonOption
from syncd.cli.output import format_fields, note, print_line, print_result
from syncd.cli.program import first_error
from syncd.config import AccessConfig, LinkConfig
from syncd.daemon import systemd
from syncd.errors import InvalidInput, SyncdError, Unreachable
from syncd.system.doctor.examination import examine
from syncd.system.doctor.findings import GLOSSARY, Finding, Severity
from syncd.system.doctor.machine import Machine
from syncd.system.installed_files import SERVICE_USER
from syncd.system.installer import Installer
from syncd.system.links.interfaces import guarded, index_of
from syncd.system.links.rndis import serve_rndis
from syncd.system.links.serial import DEFAULT_SPEED, interface_for, serve_serial
from syncd.util.text import printable

RootOption = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="Only change the files under DIR, as packagers do."),
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", "-n", help="Say what would be done, and do nothing.")
]


async def install(
    root: RootOption = None,
    program: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="With --root: where syncd will be on the target system."),
    ] = None,
    dry_run: DryRunOption = False,
) -> None:
    """Install syncd as a system service.

    Installs the units, udev rules, bus policy, polkit actions and manual pages, creates the
    service's user, and reloads systemd, udev and the bus. It is safe to run again.

    Example: sudo syncd install --dry-run
    """
    # The pages are made from every command, which `doctor` and `link` need not load.
    from syncd.cli.manual import manual_files

    if program and not (root and program.is_absolute() and program.name):
        raise InvalidInput("--program takes an absolute path, and only together with --root")
    if not await _installer(root, dry_run).install(manual_files(), program):
        print_line("Every file was in place already.")
    elif root is None and not dry_run:
        print_line("Installed. Plug in a handheld, or run `syncctl list`.")
        group = AccessConfig().group
        print_line(f"To let a user reach handhelds over ssh too: usermod -aG {group} USER")


async def uninstall(root: RootOption = None, dry_run: DryRunOption = False) -> None:
    """Stop the service, and remove what `syncd install` made.

    Files that were edited since are kept, as are /etc/syncd and the service's user and groups.

    Example: sudo syncd uninstall
    """
    if not await _installer(root, dry_run).uninstall():
        print_line("Nothing is installed.")
    elif root is None and not dry_run:
        print_line(f"Uninstalled. The user {SERVICE_USER} and its groups are kept.")


def _installer(root: str | None, dry_run: bool) -> Installer:
    # An unset shell variable must mean neither the running system nor the current folder.
    if root is not None and (not root or Path(root).is_file()):
        raise InvalidInput(f"--root takes a folder, and {root!r} is not one")

    def report(verb: str, subject: object) -> None:
        print_line(f"{'would ' if dry_run else ''}{verb} {subject}")

    return Installer(report, None if root is None else Path(root), dry_run)


def reference() -> dict[str, object]:
    return {"syncctl-doctor": GLOSSARY}


async def doctor(as_json: JsonOption = False) -> None:
    """Say why a device does not appear, and what to do about it.

    Checks the bus, the service, your rights, each link and each OpenCL driver, with or without a
    daemon, and changes nothing. Exits 1 if it finds a problem. --json gives a report for a bug
    ticket, with each link's raw handshake and no secrets.

    Example: syncctl doctor
    """
    report = await examine(target.bus, target.timeout, Machine())
    fields = (line for finding in report.findings for line in _finding_fields(finding))
    print_result(report, format_fields(fields), as_json)
    if not report.healthy:
        raise typer.Exit(1)


def _finding_fields(finding: Finding) -> Iterator[tuple[str, str]]:
    label = "PROBLEM" if finding.severity is Severity.PROBLEM else finding.severity.value
    subject = f"{finding.topic} {finding.subject}".strip()
    yield label, f"{subject}: {finding.message}"
    if finding.stage and finding.remedy:
        yield "", f"Stage reached: {finding.stage.value}"
    # This finding is not a fault, but it may be why the user ran the doctor.
    if finding.remedy and (finding.severity is not Severity.OK or finding.code == "no-links"):
        yield "", finding.remedy


link_app = typer.Typer(
    help="Bring up a handheld's cable, and have the daemon listen on it.\n\n"
    "udev starts these for handhelds on USB. They need root, and run until stopped or unplugged."
    " Meanwhile an nftables rule lets only the daemon dial the handheld."
    "\n\nExample: sudo syncd link serial /dev/ttyS0"
)


@link_app.command()
async def rndis(
    interface: Annotated[str, typer.Argument(help="The handheld's network interface.")],
) -> None:
    """Connect a handheld that appears as a USB network interface.

    Takes the two addresses from its DHCP server, and never a route or a name server. With no
    answer, this machine is 169.254.2.2 and the handheld 169.254.2.1.

    Example: sudo syncd link rndis usb0
    """
    index_of(interface)
    async with _as_unit(interface):
        await serve_rndis(interface, _Host())


@link_app.command()
async def serial(
    port: Annotated[Path, typer.Argument(help="Such as /dev/ttyUSB0 or /dev/ttyS0.")],
    speed: Annotated[int, typer.Option(metavar="BAUD", help="As set on the handheld.")] = (
        DEFAULT_SPEED
    ),
    flow_control: Annotated[
        bool, typer.Option(help="Use RTS and CTS. Turn this off for a three-wire cable.")
    ] = True,
) -> None:
    """Connect a handheld on a USB or RS-232 serial port.

    Answers its CLIENT greeting and runs pppd, again after each hang-up.

    Example: sudo syncd link serial /dev/ttyS0 --speed 19200
    """
    async with _as_unit(interface_for(port)):
        await serve_serial(port, _Host(), speed=speed, flow_control=flow_control)


class _Host:
    @asynccontextmanager
    async def announced(self, link: LinkConfig) -> AsyncIterator[None]:
        try:
            async with connect(shared=True) as client:
                await client.add_link(link)
            yield
        finally:
            await _withdraw(link.label)

    def report(self, stage: str) -> None:
        note(stage)
        systemd.notify(f"STATUS={printable(stage)}")


async def _withdraw(label: str) -> None:
    try:
        async with connect(shared=True) as client:
            await client.remove_link(label)
    except Unreachable as error:
        note(f"could not tell the daemon that {label} is gone: {error.message}")


async def _daemon_uid() -> int:
    async with connect(shared=True) as client, open_bus(target.bus, target.timeout) as bus:
        await client.daemon()  # The bus starts it, if need be.
        return int(await bus.call_bus("GetConnectionUnixUser", "s", names.SERVICE, returns="u"))


@asynccontextmanager
async def _as_unit(interface: str) -> AsyncIterator[None]:
    systemd.notify("READY=1")
    try:
        async with guarded(interface, await _daemon_uid()):
            yield
    except* SyncdError as errors:
        # The doctor reads the cause from the unit's status.
        systemd.notify(f"STATUS={printable(first_error(errors))}")
        raise
