"""The stages of a link, from a cable to an unlocked handheld."""

import errno
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from syncd.models import Generation, HandheldInfo, LinkInfo, LinkStage, State
from syncd.system.doctor.findings import Finding, Service, Stage, Verdict, fine, problem, warning
from syncd.system.doctor.machine import Machine, Unit
from syncd.system.executables import find_tool
from syncd.system.links.interfaces import NAME_PREFIX, is_guarded
from syncd.system.links.serial import interface_for
from syncd.system.usb import UsbHandheld, usb_handhelds

_SERIAL_UNIT = "syncd-serial@{}.service"
_RNDIS_UNIT = "syncd-rndis@{}.service"
_SERIAL_MODE = (
    "switch the handheld to serial mode: under Settings, Connections, USB to PC,"
    " turn off advanced network functionality"
)
_INSTALL = "Run `sudo syncd install`, then dock the handheld again."

_PORTS = (990, 5679)


@dataclass(frozen=True)
class Cable:
    name: str
    interface: str = ""
    stuck: Verdict | None = None
    """None once the interface has its address."""


class Firewall(NamedTuple):
    name: str
    remedy: str


async def examine_links(service: Service, machine: Machine) -> list[Finding]:
    links = list(service.daemon.links) if service.daemon else []
    findings = []
    for cable in await _examine_cables(machine):
        link = next((each for each in links if each.interface == cable.interface != ""), None)
        if link:
            links.remove(link)
        if link and not cable.stuck:
            verdict = await _judge(link, service.handhelds, machine, docked=True)
        else:
            verdict = cable.stuck or _not_listened_to(cable)
        findings.append(verdict.about("link", cable.name))
    for link in links:
        verdict = await _judge(link, service.handhelds, machine, docked=False)
        findings.append(verdict.about("link", link.name))
    remedy = (
        "If one is docked, turn it on and try another cable; if `lsusb` shows it,"
        " the kernel does not know its model: see docs/administration.md."
    )
    configured = ", and no link is configured" if service.daemon else ""
    none = warning("no-links", f"no handheld is on USB{configured}", remedy)
    return findings or [none.about("link")]


def _not_listened_to(cable: Cable) -> Verdict:
    message = f"{cable.interface} has its address, but no daemon listens there"
    remedy = "Get the service running first, then dock the handheld again."
    return problem("not-listening", message, remedy, Stage.ADDRESS_SET)


async def _judge(
    link: LinkInfo, handhelds: list[HandheldInfo], machine: Machine, *, docked: bool
) -> Verdict:
    if link.stage is LinkStage.FAILED:
        return await _cannot_listen(link, machine)
    here = [handheld for handheld in handhelds if handheld.link == link.name]
    if exposed := next(filter(_is_open_to_all, here), None):
        return _unguarded(exposed, docked=docked)
    if locked := next((each for each in here if each.state is not State.READY), None):
        on_device = locked.state is State.UNLOCK_ON_DEVICE
        remedy = f"Run `syncctl unlock -d {locked.label}`"
        remedy += ", and type the password on the handheld." if on_device else "."
        return warning("locked", f"{locked.name} is locked", remedy, Stage.HANDSHAKE)
    if here:
        names = ", ".join(f"{handheld.name} ({handheld.label})" for handheld in here)
        return fine(f"ready: {names}", Stage.UNLOCKED)
    if link.stage is LinkStage.DIALLED:
        message = f"the handshake failed: {link.error}" if link.error else "it has said nothing yet"
        remedy = "Soft-reset it and dock it again. If it lasts, send us `syncctl report r.zip`."
        return problem("no-handshake", message, remedy, Stage.DIALLED_IN)
    if link.error or link.last_left_time:
        return _left(link, plugged_in=docked)
    return await _never_dialled(link, machine, docked=docked)


def _is_open_to_all(handheld: HandheldInfo) -> bool:
    """A modern handheld takes no calls, and the simulator on loopback guards itself."""
    return (
        handheld.generation is Generation.LEGACY
        and not handheld.address.startswith("127.")
        and not is_guarded(handheld.interface, handheld.address)
    )


def _unguarded(handheld: HandheldInfo, *, docked: bool) -> Verdict:
    message = f"other users can dial {handheld.name}, and only a password on it would stop them"
    if docked:
        return problem("unguarded", message, _INSTALL, Stage.HANDSHAKE)
    remedy = "Connect it with `syncd link`, in place of a [[link]] in the config file."
    return warning("unguarded", message, remedy, Stage.HANDSHAKE)


def _left(link: LinkInfo, *, plugged_in: bool) -> Verdict:
    facts = [link.error] if link.error else []
    if link.last_left_time:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(link.last_left_time))
        facts.insert(0, f"{link.last_left_name or 'a handheld'} docked, and left at {when}")
    remedy = "Dock it again, and keep its screen on: most handhelds drop the link as they sleep."
    verdict = problem if plugged_in and not link.error else warning
    return verdict("dropped", "; ".join(facts), remedy, Stage.HANDSHAKE)


async def _cannot_listen(link: LinkInfo, machine: Machine) -> Verdict:
    restart = "then run `sudo systemctl restart syncd`."
    if link.failed_errno == errno.EADDRINUSE:
        sockets = await machine.ask("ss", "-Hltnp", f"sport = :{link.failed_port}")
        holder = re.search(r'"(.+?)",pid=(\d+)', sockets)
        who = f"{holder[1]} (process {holder[2]})" if holder else "what `sudo ss -ltnp` shows there"
        return problem("port-taken", link.error, f"Stop {who}, {restart}", Stage.ADDRESS_SET)
    if link.failed_errno == errno.EACCES:
        remedy = "Port 990 needs CAP_NET_BIND_SERVICE: run the daemon as the installed service."
        return problem("port-forbidden", link.error, remedy, Stage.ADDRESS_SET)
    remedy = f"Compare the link's local_address and interface with `ip address`, {restart}"
    return problem("cannot-listen", link.error, remedy)


async def _never_dialled(link: LinkInfo, machine: Machine, *, docked: bool) -> Verdict:
    # With no cable to look at, the cradle may simply be empty.
    verdict = problem if docked else warning
    message = f"no handheld has dialled {link.local_address}"
    if firewall := await find_firewall(machine, link.interface):
        remedy = f"Let TCP ports 990 and 5679 in: {firewall.remedy}"
        message += f", and the firewall {firewall.name} is on"
        return verdict("firewall", message, remedy, Stage.ADDRESS_SET)
    remedy = (
        "Turn it on, allow connections to a PC in its settings, and dock it again. A firewall"
        " must let TCP ports 990 and 5679 in; `sudo syncctl doctor` sees more of them."
    )
    return verdict("not-dialled", message, remedy, Stage.ADDRESS_SET)


async def _examine_cables(machine: Machine) -> list[Cable]:
    """Every handheld on USB, and every other serial port that a unit serves."""
    handhelds = usb_handhelds(machine.root)
    cables = [await _usb_cable(machine, handheld) for handheld in handhelds]
    on_usb = {port.name for handheld in handhelds for port in handheld.ports}
    for unit in await machine.units(_SERIAL_UNIT.format("*")):
        tty = unit.name.partition("@")[2].removesuffix(".service")
        if tty not in on_usb:
            port = machine.root / "sys/class/tty" / tty
            stuck = await _serial_obstacle(machine, port, on_usb=False)
            cables.append(Cable(f"/dev/{tty}", _ppp_interface(port), stuck))
    return cables


async def _usb_cable(machine: Machine, handheld: UsbHandheld) -> Cable:
    name = " ".join(filter(None, ("USB", handheld.socket, handheld.ids, handheld.product)))
    if not handheld.ports:
        return Cable(name, stuck=_without_driver(machine, handheld))
    if handheld.transport == "rndis":
        port = handheld.ports[0]
        return Cable(name, port.name, await _rndis_obstacle(machine, port))
    # Of several ports, only one carries PPP.
    port = max(handheld.ports, key=lambda port: machine.is_up(_ppp_interface(port)))
    return Cable(name, _ppp_interface(port), await _serial_obstacle(machine, port, on_usb=True))


def _without_driver(machine: Machine, handheld: UsbHandheld) -> Verdict:
    driver = handheld.driver
    or_else = f" If that does not help, {_SERIAL_MODE}." if handheld.transport == "rndis" else ""
    if others := [bound for bound in handheld.bound_drivers if bound != driver]:
        message = f"the driver {others[0]} has taken it, and it needs {driver}"
        remedy = f"Stop whatever uses it through {others[0]}, then dock it again.{or_else}"
        return problem("wrong-driver", message, remedy, Stage.ON_USB)
    if not machine.exists(f"sys/bus/usb/drivers/{driver}"):
        message = f"the kernel has not loaded {driver}"
        remedy = f"Run `sudo modprobe {driver}`, and see that /etc/modprobe.d allows it.{or_else}"
        return problem("driver-not-loaded", message, remedy, Stage.ON_USB)
    remedy = f"`sudo dmesg | grep {driver}` says why. Dock it again.{or_else}"
    return problem("driver-failed", f"{driver} failed to take it", remedy, Stage.ON_USB)


async def _rndis_obstacle(machine: Machine, port: Path) -> Verdict | None:
    stage = Stage.INTERFACE_UP if machine.is_up(port.name) else Stage.DRIVER_BOUND
    properties = machine.udev_properties(port)
    if "NM_UNMANAGED" not in properties and machine.runs("NetworkManager"):
        message = f"NetworkManager has not been told to ignore {port.name}"
        return problem("network-manager", message, _INSTALL, stage)
    if stage is Stage.INTERFACE_UP and await machine.has_address(port.name):
        return None
    if "SYNCD_LINK" not in properties:
        return _no_rules(port, stage)
    unit = await _unit(machine, _RNDIS_UNIT.format(port.name))
    if not unit.active:
        return _not_running(unit, stage)
    lack = "has no address" if stage is Stage.INTERFACE_UP else "is down"
    remedy = (
        "It takes a few seconds. If it persists, another program is changing the interface:"
        f" tell it to ignore it, then run `sudo systemctl restart {unit.name}`."
    )
    return problem("no-address", f"{port.name} {lack}", remedy, stage)


async def _serial_obstacle(machine: Machine, port: Path, *, on_usb: bool) -> Verdict | None:
    stage, interface = Stage.DRIVER_BOUND, _ppp_interface(port)
    if machine.is_up(interface) and await machine.has_address(interface):
        return None
    if not find_tool("pppd"):
        message = "a serial link needs pppd, which is not installed"
        return problem("no-pppd", message, "Install the package ppp.", stage)
    properties = machine.udev_properties(port)
    if machine.runs("ModemManager") and _modem_manager_may_probe(properties):
        message = f"ModemManager may open {port.name} and consume the handheld's greeting"
        rule = f'KERNEL=="{port.name}", ENV{{SYNCD_LINK}}="serial"'
        remedy = f"Put `{rule}` in /etc/udev/rules.d/60-handheld.rules, and reboot."
        return problem("modem-manager", message, _INSTALL if on_usb else remedy, stage)
    if on_usb and "SYNCD_LINK" not in properties:
        return _no_rules(port, stage)
    unit = await _unit(machine, _SERIAL_UNIT.format(port.name))
    if not unit.active:
        return _not_running(unit, stage)
    remedy = (
        "Turn the handheld on, allow connections to a PC in its settings, and dock it again."
        + ("" if on_usb else " Both ends must be set to the same speed.")
    )
    # On a plain serial port, this may only mean that the cradle is empty.
    verdict = problem if on_usb else warning
    return verdict("no-ppp", unit.status or "PPP is not up", remedy, stage)


def _modem_manager_may_probe(properties: set[str]) -> bool:
    return "ID_MM_CANDIDATE" in properties and properties.isdisjoint(
        {"ID_MM_DEVICE_IGNORE", "ID_MM_PORT_IGNORE"}
    )


def _no_rules(port: Path, stage: Stage) -> Verdict:
    return problem(
        "no-udev-rules", f"syncd's udev rules have not seen {port.name}", _INSTALL, stage
    )


def _not_running(unit: Unit, stage: Stage) -> Verdict:
    message = f"{unit.name} is not running" + (f": {unit.status}" if unit.status else "")
    remedy = f"See `journalctl -u {unit.name}`, then run `sudo systemctl restart {unit.name}`."
    return problem("link-unit-stopped", message, remedy, stage)


async def _unit(machine: Machine, name: str) -> Unit:
    return next(iter(await machine.units(name)), Unit(name))


def _ppp_interface(port: Path) -> str:
    return interface_for(Path("/dev", port.name))


async def find_firewall(machine: Machine, interface: str) -> Firewall | None:
    """The firewall in use, which can drop a handheld's call unseen, and the command that opens it.

    Only root sees a bare nftables one.
    """
    listed = ",".join(map(str, _PORTS))
    # A cradle's interface gets a new name at each docking, so the rule must match them all.
    cradle = interface.startswith(NAME_PREFIX)
    if "ENABLED=yes" in machine.read("etc/ufw/ufw.conf").splitlines():
        place = f" on {NAME_PREFIX + '+' if cradle else interface}" if interface else ""
        return Firewall("ufw", f"sudo ufw allow in{place} to any port {listed} proto tcp")
    if machine.runs("firewalld"):
        ports = " ".join(f"--add-port={port}/tcp" for port in _PORTS)
        return Firewall("firewalld", f"sudo firewall-cmd {ports}")
    ruleset = await machine.ask_json("nft", "--json", "list", "chains") or {}
    for chain in (entry.get("chain", {}) for entry in ruleset.get("nftables", [])):
        filters_ipv4 = chain.get("family") in ("ip", "inet") and chain.get("hook") == "input"
        if filters_ipv4 and chain.get("policy") == "drop":
            place = " ".join(chain[key] for key in ("family", "table", "name"))
            name = NAME_PREFIX + "*" if cradle else interface
            match = f'iifname "{name}" ' if interface else ""
            rule = f"{match}tcp dport {{ {listed} }} accept"
            return Firewall("nftables", f"sudo nft 'insert rule {place} {rule}'")
    return None
