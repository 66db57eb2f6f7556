"""All of the doctor's checks in order, and the first of them: the bus, the service and rights."""

import os
import platform
from collections.abc import Iterator

from syncd import __version__
from syncd.bus.connection import address_of, open_bus
from syncd.bus.names import ACTIONS, SERVICE
from syncd.client.client import Client
from syncd.config import DEFAULT_PATH, AccessConfig, load_config
from syncd.errors import (
    AccessDenied,
    DaemonTimeout,
    InvalidInput,
    MalformedReply,
    SyncdError,
    Unreachable,
)
from syncd.models import DaemonInfo, Kind
from syncd.system.debian import install_command
from syncd.system.doctor.drivers import examine_device_nodes, examine_drivers, examine_nvidia
from syncd.system.doctor.findings import (
    Finding,
    Report,
    Service,
    Severity,
    Verdict,
    fine,
    problem,
    warning,
)
from syncd.system.doctor.links import examine_links
from syncd.system.doctor.machine import Machine
from syncd.util.text import user_name

_RIGHTS = {Kind.HANDHELD: "use handhelds", Kind.ACCELERATOR: "reserve accelerators"}


async def examine(bus: str | None, timeout: float, machine: Machine) -> Report:
    """`timeout` is for the bus, for the daemon and for each driver."""
    service = await _examine_service(bus, timeout, machine)
    links = await examine_links(service, machine)
    drivers = await examine_drivers(service, timeout)
    rights = _judge_rights(service.rights) if service.daemon else {}
    has_accelerators = service.accelerators or any(each.code == "ok" for each in drivers)
    if has_accelerators and links[0].code == "no-links":
        # On a GPU server, having no handheld, or no right to use one, is not a problem.
        links = [_excused(links[0])]
        if rights:
            rights[Kind.HANDHELD] = _excused(rights[Kind.HANDHELD])
    findings = [
        *service.findings,
        *rights.values(),
        *links,
        *drivers,
        *examine_device_nodes(machine),
        *examine_nvidia(machine),
    ]
    return Report(
        healthy=all(finding.severity is not Severity.PROBLEM for finding in findings),
        client_version=__version__,
        daemon_version=service.daemon.version if service.daemon else None,
        python=platform.python_version(),
        kernel=f"{platform.release()} {platform.machine()}",
        distribution=_distribution(),
        findings=findings,
        links=service.daemon.links if service.daemon else [],
    )


def _excused(finding: Finding) -> Finding:
    return finding.model_copy(update={"severity": Severity.OK})


def _distribution() -> str:
    try:
        return platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        return ""


async def _examine_service(bus: str | None, timeout: float, machine: Machine) -> Service:
    address = address_of(bus)
    try:
        offered = await _is_offered(bus, timeout)
    except Unreachable as error:
        remedy = "Start it (`sudo systemctl start dbus`), or try syncd without it: `syncd demo`."
        return Service([problem("no-bus", error.message, remedy).about("bus", address)])
    reached = fine("it answers").about("bus", address)
    if not offered:
        message = (
            "syncd is neither running nor installed on this bus,"
            " so no accelerator can be reserved and no handheld can connect"
        )
        remedy = f"Install it with `{install_command()}`."
        return Service([reached, problem("not-installed", message, remedy).about("service")])
    try:
        async with Client(bus, timeout) as client:
            daemon, handhelds = await client.daemon(), await client.handhelds()
            accelerators, rights = await client.accelerators(), await client.rights()
    except SyncdError as error:
        return Service([reached, (await _explain(error, machine)).about("service")])
    return Service([reached, *_judge_daemon(daemon)], daemon, handhelds, accelerators, rights)


async def _is_offered(bus: str | None, timeout: float) -> bool:
    async with open_bus(bus, timeout) as connection:
        running = await connection.call_bus("NameHasOwner", "s", SERVICE, returns="b")
        startable = await connection.call_bus("ListActivatableNames", "", returns="as")
    return running or SERVICE in startable


async def _explain(error: SyncdError, machine: Machine) -> Verdict:
    if isinstance(error, AccessDenied):
        return problem("policy-refuses", error.message, error.advice)
    if isinstance(error, MalformedReply):
        return problem("version-differs", error.message, error.advice)
    try:
        if machine.exists(config := str(DEFAULT_PATH.relative_to("/"))):
            load_config(machine.root / config)
    except InvalidInput as fault:
        remedy = "Correct it, then run `sudo systemctl restart syncd`."
        return problem("bad-config", f"the daemon cannot start: {fault.message}", remedy)
    failures = [unit.result for unit in await machine.units("syncd.service") if not unit.active]
    if isinstance(error, DaemonTimeout) and not failures:
        return problem("daemon-hung", error.message, error.advice)
    outcome = "".join(f" (systemd: {result})" for result in failures if result != "success")
    remedy = "`journalctl -u syncd` says why; afterwards run `sudo systemctl restart syncd`."
    return problem("does-not-start", error.message + outcome, remedy)


def _judge_daemon(daemon: DaemonInfo) -> Iterator[Finding]:
    if daemon.version == __version__:
        yield fine(f"syncd {daemon.version} is running").about("service")
    else:
        message = f"the daemon is version {daemon.version}, and this syncctl is {__version__}"
        remedy = "After an upgrade, run `sudo systemctl restart syncd`."
        yield warning("version-differs", message, remedy).about("service")
    for trouble in daemon.problems:
        if trouble.kind == "bus":
            remedy = f"`busctl status {trouble.source}` names its owner; stop that, restart syncd."
            yield warning("name-taken", trouble.message, remedy).about("bus", trouble.source)
        elif trouble.kind in ("history", "state"):
            remedy = (
                "Remove a damaged file, and restart syncd. Otherwise check that the disk has room, "
                "and that the daemon's user can write there."
            )
            yield warning("state-folder", trouble.message, remedy).about("service", trouble.source)


def _judge_rights(rights: dict[str, bool]) -> dict[Kind, Finding]:
    findings = {}
    for kind, words in _RIGHTS.items():
        if rights.get(ACTIONS[kind]):
            findings[kind] = fine(f"you may {words}").about("rights")
        else:
            remedy = (
                f"Run `sudo usermod -aG {AccessConfig().group} {user_name(os.getuid())}`,"
                f" or allow {ACTIONS[kind]} in a polkit rule."
            )
            findings[kind] = warning("not-permitted", f"you may not {words}", remedy).about(
                "rights"
            )
    return findings
