"""The doctor's findings and report."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Literal

from pydantic import Field

from syncd.models import AcceleratorInfo, DaemonInfo, HandheldInfo, Info, LinkInfo, Text

REPORT_VERSION = 1

Topic = Literal["bus", "service", "rights", "link", "driver"]

# For the manual. A finding itself gives the remedy.
GLOSSARY = {
    "Codes for the bus, the service and your rights": {
        "ok": "The check found nothing wrong.",
        "no-bus": "No bus answers at the address. Accelerators are listed without one.",
        "not-installed": "syncd is not on the bus, and the bus cannot start it.",
        "does-not-start": "The daemon exits as it starts.",
        "bad-config": "/etc/syncd/syncd.toml is wrong.",
        "daemon-hung": "The daemon does not answer. Its watchdog restarts it within 30 s.",
        "policy-refuses": "The bus's policy lacks syncd's rules.",
        "version-differs": "The daemon and the client differ, as after an upgrade.",
        "name-taken": "SynCE's dccm owns org.synce.dccm, or the bus's policy keeps it from syncd.",
        "state-folder": "The history or other state is damaged, or cannot be saved.",
        "not-permitted": "You may not use handhelds, or reserve accelerators.",
    },
    "Codes for links, from the cable to a ready handheld": {
        "no-links": "Nothing on USB is known as a handheld. No warning if there are accelerators.",
        "driver-not-loaded": "ipaq or rndis_host is blacklisted or not built.",
        "driver-failed": "The driver gave up, as rndis_host does on some handhelds.",
        "wrong-driver": "Another driver has it. usbfs is a virtual machine or another program.",
        "no-udev-rules": "syncd's udev rules have not marked the device.",
        "network-manager": "The same, and NetworkManager may take the interface.",
        "modem-manager": "ModemManager may probe the port, and consume the handheld's greeting.",
        "no-pppd": "pppd is missing. Once it is installed, the link comes up by itself.",
        "link-unit-stopped": "The cable's unit is not running, as when nftables is missing.",
        "no-ppp": "The handheld has not said CLIENT, or the last call failed.",
        "no-address": "DHCP is under way, or another program changed the interface.",
        "not-listening": "The link is up, and the daemon is not.",
        "port-taken": "Another program listens on 990, which FTPS uses too, or on 5679.",
        "port-forbidden": "A daemon that is run by hand may not bind port 990.",
        "cannot-listen": "A configured address or interface does not exist.",
        "firewall": "ufw, firewalld or nftables is on, and nothing has dialled.",
        "not-dialled": "Nothing has dialled. Only a warning where the cradle may be empty.",
        "no-handshake": "It dialled, then sent nonsense or nothing.",
        "unguarded": "Other users can dial a legacy handheld.",
        "locked": "It wants its password.",
        "dropped": "It docked, then left or stopped answering.",
    },
    "Codes for OpenCL drivers": {
        "no-drivers": "None is installed.",
        "library-missing": "An .icd file names a library that cannot be loaded.",
        "driver-crashed": "It crashed when it was probed.",
        "driver-broken": "It exited, or failed a query.",
        "driver-hung": "It did not answer within --daemon-timeout, or the daemon's own limit.",
        "no-devices": "It lists nothing: it may lack a kernel module, a node or RUSTICL_ENABLE.",
        "hidden-from-you": "The daemon sees its devices, and you do not.",
        "fails-in-daemon": "It works for you, and not in the service.",
        "device-lost": "A card that was listed has gone.",
        "no-usage": "Usage cannot be read, so `run` passes those cards over unless they are named.",
        "mig-enabled": "A card is split with MIG, which is not supported.",
        "node-closed": "The user syncd cannot open a GPU's device node.",
        "node-missing": "One of NVIDIA's device nodes does not exist.",
        "driver-32-bit": "It is for 32-bit programs, which is harmless.",
        "driver-untidy": "It prints, or skips a query, which is harmless.",
        "driver-repeated": "Two files name it, which is harmless.",
    },
    "Stages: the last step that a link completed": {
        "on-usb": "The kernel sees the handheld.",
        "driver-bound": "It has a network interface or a tty.",
        "interface-up": "The interface is up.",
        "address-set": "The interface has its address.",
        "dialled-in": "The handheld has connected.",
        "handshake": "It has said what it is.",
        "unlocked": "It is ready.",
    },
}


class Severity(StrEnum):
    OK = "ok"
    WARNING = "warning"
    PROBLEM = "problem"


class Stage(StrEnum):
    """The steps from a cable to a usable handheld."""

    ON_USB = "on-usb"
    DRIVER_BOUND = "driver-bound"
    INTERFACE_UP = "interface-up"
    ADDRESS_SET = "address-set"
    DIALLED_IN = "dialled-in"
    HANDSHAKE = "handshake"
    UNLOCKED = "unlocked"


class Verdict(Info):
    """The result of one check."""

    severity: Severity
    code: str = Field(description="Stays the same when the words change.")
    message: Text
    remedy: Text = ""
    stage: Stage | None = Field(None, description="For a link, the last step that it completed.")

    def about(self, topic: Topic, subject: str = "") -> "Finding":
        return Finding(topic=topic, subject=subject, **dict(self))


class Finding(Verdict):
    topic: Topic
    subject: Text = ""


def fine(message: str, stage: Stage | None = None) -> Verdict:
    return Verdict(severity=Severity.OK, code="ok", message=message, stage=stage)


def _verdict(
    severity: Severity, code: str, message: str, remedy: str, stage: Stage | None = None
) -> Verdict:
    return Verdict(severity=severity, code=code, message=message, remedy=remedy, stage=stage)


# Nothing is wrong, unless the user expected otherwise.
note = partial(_verdict, Severity.OK)
warning = partial(_verdict, Severity.WARNING)
problem = partial(_verdict, Severity.PROBLEM)


@dataclass
class Service:
    """What the daemon told, for the checks that follow. Without one, it has only `findings`."""

    findings: list[Finding]
    daemon: DaemonInfo | None = None
    handhelds: list[HandheldInfo] = field(default_factory=list)
    accelerators: list[AcceleratorInfo] = field(default_factory=list)
    rights: dict[str, bool] = field(default_factory=dict)


class Report(Info):
    """It holds names, but no password, password key, file or environment variable."""

    version: int = REPORT_VERSION
    healthy: bool
    client_version: str
    daemon_version: Text | None
    python: str
    kernel: Text
    distribution: Text
    findings: list[Finding]
    links: list[LinkInfo]
