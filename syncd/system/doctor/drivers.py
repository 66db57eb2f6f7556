"""The OpenCL drivers as the caller and the daemon see them, and the nodes that they open."""

import asyncio
import grp
import os
import pwd
import re
import stat
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from syncd.models import AcceleratorInfo, Problem
from syncd.opencl import Fault
from syncd.opencl.drivers import find_drivers
from syncd.opencl.probe.runner import Probe, probe_driver
from syncd.opencl.selectors import RUSTICL, enabling_variables
from syncd.system.doctor.findings import Finding, Service, Verdict, fine, note, problem, warning
from syncd.system.doctor.machine import Machine
from syncd.system.usb import read_attribute
from syncd.util.text import count_of

_OR_REMOVE = "or remove its .icd file; then run `syncctl refresh`."
_REINSTALL = f"Install the driver's package again, {_OR_REMOVE}"
_FAULTS: dict[str, tuple[Callable[[str, str, str], Verdict], str]] = {
    Fault.CRASHED: (problem, f"Update the driver, {_OR_REMOVE}"),
    Fault.HUNG: (
        problem,
        "See `sudo dmesg` for a GPU that needs a reset. If the driver is only slow,"
        " raise timeout under [probe] in /etc/syncd/syncd.toml, and --daemon-timeout here.",
    ),
    Fault.NO_DEVICES: (warning, f"If it should have some, load its kernel module, {_OR_REMOVE}"),
    Fault.REPEATED: (warning, "Remove one of the two files."),
    Fault.FOR_32_BIT_PROGRAMS: (note, "Nothing needs to be done: syncd ignores it."),
}
_RUSTICL_REMEDY = (
    f"Run `sudo systemctl edit syncd`, put Environment={RUSTICL}=radeonsi (or iris, nouveau,"
    " llvmpipe) under [Service], and restart syncd. Without the service, export that variable."
)
# Why a driver has no devices, and what to do, by a part of its library's name.
_NO_DEVICES = {
    "rusticl": (f"{RUSTICL} does not name a Mesa driver for this machine", _RUSTICL_REMEDY),
    "nvidia": (
        "there is no NVIDIA card, or its kernel module or device nodes are missing",
        "If there is a card, see that `nvidia-smi` lists it, then run `syncctl refresh`.",
    ),
    "igdrcl": (
        "there is no Intel GPU that it supports, or its node in /dev/dri cannot be opened",
        "If there is one, check that i915 or xe is loaded, and that you are in the group render.",
    ),
    "amdocl": (
        "there is no AMD GPU that it supports, or /dev/kfd cannot be opened",
        "If there is one, check that amdgpu is loaded, and that you are in the group render.",
    ),
}
# By the kind of the daemon's problem.
_DEVICE_PROBLEMS = {
    "device": (
        problem,
        "device-lost",
        "`sudo dmesg` may say why. Reset or reseat the card, then run `syncctl refresh`."
        " If it was removed on purpose, restart syncd to clear this.",
    ),
    "usage": (
        warning,
        "no-usage",
        "`syncctl run` passes such cards over. Check that the vendor's own tool can read them.",
    ),
}

_NODES = ("dri/renderD*", "accel/accel*", "kfd", "dxg", "nvidia[0-9]*", "nvidiactl", "nvidia-uvm")
_READ_WRITE = 0o6
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP = 0x02, 0x04, 0x08


async def examine_drivers(service: Service, timeout: float) -> list[Finding]:
    """Probe each driver as the caller, and compare that with the daemon's result."""
    drivers = find_drivers()
    listed = [
        [each for each in service.accelerators if each.driver_file == driver.file]
        for driver in drivers
    ]
    probes = await asyncio.gather(
        *(
            probe_driver(driver, timeout, enabling_variables(own) | dict(os.environ))
            for driver, own in zip(drivers, listed, strict=True)
        )
    )
    problems = service.daemon.problems if service.daemon else []
    in_daemon = {each.source: each for each in problems if each.kind == "driver"}
    findings = [
        _judge(probe, own, in_daemon.pop(probe.driver.file, None)).about(
            "driver", probe.driver.file
        )
        for probe, own in zip(probes, listed, strict=True)
    ]
    findings += [
        _judge_complaint(said.code, said.message, file).about("driver", file)
        for file, said in in_daemon.items()
        # The daemon keeps its complaint about a removed file until its next probe.
        if os.path.lexists(file)
    ]
    for each in problems:
        if each.kind in _DEVICE_PROBLEMS:
            verdict, code, remedy = _DEVICE_PROBLEMS[each.kind]
            findings.append(verdict(code, each.message, remedy).about("driver", each.source))
    remedy = "For accelerators, install your GPU's OpenCL driver, or pocl-opencl-icd for the CPU."
    none = warning("no-drivers", "no OpenCL driver is installed", remedy)
    return findings or [none.about("driver")]


def _judge(probe: Probe, listed: list[AcceleratorInfo], in_daemon: Problem | None) -> Verdict:
    if listed and probe.fault is Fault.NO_DEVICES:
        message = f"the daemon sees {count_of(len(listed), 'device')}, and you see none"
        remedy = (
            "Check variables such as CUDA_VISIBLE_DEVICES, and that you are in the group of the"
            " GPU's node. If the card has gone, `syncctl refresh` updates the list."
        )
        return warning("hidden-from-you", message, remedy)
    if not probe.devices:
        return _judge_complaint(probe.fault, probe.complaint, probe.driver.library)
    names = ", ".join(device.name for device in probe.devices)
    found = f"{count_of(len(probe.devices), 'device')}: {names}"
    if probe.complaint:
        remedy = "Its devices are still listed. A newer driver may not do this."
        return warning("driver-untidy", f"{found}; but it {probe.complaint}", remedy)
    if in_daemon:
        message = f"it works for you, but in the daemon it {in_daemon.message}"
        remedy = (
            "Run `syncctl refresh`. If that does not help, the driver needs a file, a variable or"
            " a right that the service lacks: give it with `sudo systemctl edit syncd`."
        )
        if probe.devices[0].platform == "rusticl" and in_daemon.code == Fault.NO_DEVICES:
            remedy = _RUSTICL_REMEDY
        return problem("fails-in-daemon", message, remedy)
    return fine(found)


def _judge_complaint(fault: str, complaint: str, library: str) -> Verdict:
    if fault == Fault.NO_DEVICES:
        for name, (cause, remedy) in _NO_DEVICES.items():
            if name in Path(library).name.lower():
                return warning(fault, f"{complaint}; probably {cause}", remedy)
    verdict, remedy = _FAULTS.get(fault, (problem, _REINSTALL))
    return verdict(fault or Fault.OTHER, complaint, remedy)


def examine_device_nodes(machine: Machine) -> Iterator[Finding]:
    """The nodes that the service cannot open, for which drivers silently list no device."""
    if (user := _probing_user(machine)) is None:
        return
    groups = set(os.getgrouplist(user.pw_name, user.pw_gid))
    for pattern in _NODES:
        for node in sorted(machine.root.glob(f"dev/{pattern}")):
            with suppress(OSError):
                if not _may_open(node, user.pw_uid, groups):
                    shown = Path("/", node.relative_to(machine.root))
                    yield _inaccessible_node(node, user.pw_name).about("driver", str(shown))


def examine_nvidia(machine: Machine) -> Iterator[Finding]:
    """NVIDIA's library makes its nodes through a set-uid helper, which the service may not run."""
    cards = sorted(machine.root.glob("proc/driver/nvidia/gpus/*/information"))
    texts = "\n".join(map(read_attribute, cards))
    minors = re.findall(r"^Device Minor:\s*(\d+)", texts, re.MULTILINE)
    nodes = {"nvidiactl": "-c 255", "nvidia-uvm": "-u -c 0"} if cards else {}
    # A container is given only its own cards' nodes, and sees the others in /proc.
    if not any(machine.exists(f"dev/nvidia{minor}") for minor in minors):
        nodes |= {f"nvidia{minor}": f"-c {minor}" for minor in minors}
    for node, options in nodes.items():
        if not machine.exists(f"dev/{node}"):
            message = "NVIDIA's driver needs this node, and the service may not create it"
            remedy = f"Run `sudo nvidia-modprobe {options}`, then `syncctl refresh`."
            yield problem("node-missing", message, remedy).about("driver", f"/dev/{node}")
    slices = machine.root.glob("proc/driver/nvidia/capabilities/gpu*/mig/gi*")
    for card, count in sorted(Counter(each.parent.parent.name for each in slices).items()):
        message = f"it is split into {count_of(count, 'MIG slice')}, and at most one can be listed"
        remedy = "Turn MIG off with `sudo nvidia-smi -mig 0`, or share the slices with Slurm."
        yield warning("mig-enabled", message, remedy).about("driver", f"NVIDIA {card}")


def _probing_user(machine: Machine) -> pwd.struct_passwd | None:
    """Where syncd is not installed, the daemon runs as its caller."""
    with suppress(KeyError):
        return pwd.getpwnam(machine.service_user)
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()) if os.getuid() else None
    return None


def _may_open(node: Path, uid: int, groups: set[int]) -> bool:
    status = node.stat()
    # With an ACL, the group bits are a mask over every entry but the owner's.
    mask = status.st_mode >> 3
    entries = _access_list(node) or [(_ACL_OWNING_GROUP, mask, 0)]
    as_user = [bits & mask for tag, bits, who in entries if (tag, who) == (_ACL_USER, uid)]
    as_group = [
        bits & mask
        for tag, bits, who in entries
        if (tag == _ACL_GROUP and who in groups)
        or (tag == _ACL_OWNING_GROUP and status.st_gid in groups)
    ]
    as_owner = [status.st_mode >> 6] if status.st_uid == uid else []
    granted = as_owner or as_user or as_group or [status.st_mode]
    return any(bits & _READ_WRITE == _READ_WRITE for bits in granted)


def _access_list(node: Path) -> list[tuple[int, int, int]]:
    try:
        return list(_ACL_ENTRY.iter_unpack(os.getxattr(node, "system.posix_acl_access")[4:]))
    except OSError:
        return []


def _inaccessible_node(node: Path, user: str) -> Verdict:
    status = node.stat()
    group = str(status.st_gid)
    with suppress(KeyError):
        group = grp.getgrgid(status.st_gid).gr_name
    mode = stat.S_IMODE(status.st_mode)
    message = f"the daemon's user {user} cannot open it (group {group}, mode {mode:04o})"
    if status.st_gid and mode >> 3 & _READ_WRITE == _READ_WRITE:
        remedy = f"Run `sudo usermod -aG {group} {user}`, then restart syncd or log in again."
    else:
        remedy = 'Give it GROUP="render", MODE="0660" in a udev rule, then run `syncctl refresh`.'
    return problem("node-closed", message, remedy)
