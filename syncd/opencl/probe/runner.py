"""Asks each driver for its devices, in a child, and merges the answers into one list."""

import asyncio
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from pydantic import Field, ValidationError

from syncd.models import AcceleratorInfo, Info, Problem
from syncd.opencl import Fault
from syncd.opencl.children import run_child
from syncd.opencl.drivers import Driver, complaint_about_repeat, driver_environment
from syncd.opencl.probe.identity import FoundDevice, describe_devices, digest, is_same_hardware


@dataclass(frozen=True)
class Probe:
    """The result of probing a driver. It may have both devices and a complaint."""

    driver: Driver
    devices: tuple[AcceleratorInfo, ...] = ()
    complaint: str = ""
    """What the driver did wrong, as a phrase to follow its file's name."""
    fault: Fault = Fault.OTHER
    real_path: str = ""
    """The file that was loaded, which reveals a driver that is listed under two names."""
    inconclusive: bool = False
    """There was no answer, but a busy machine may be to blame."""
    survivor: asyncio.subprocess.Process | None = None

    @property
    def problem(self) -> Problem | None:
        if not self.complaint or self.fault is Fault.FOR_32_BIT_PROGRAMS:
            return None
        return Problem(
            kind="driver", source=self.driver.file, message=self.complaint, code=self.fault
        )


StartedProbes = dict[Driver, asyncio.Task[Probe]]


class _Answer(Info):
    real_path: str = ""
    devices: list[FoundDevice] = Field([])
    complaints: list[str]
    fault: Fault = Fault.OTHER


async def probe_driver(
    driver: Driver, timeout: float, environment: Mapping[str, str] = os.environ
) -> Probe:
    """Nothing that the driver does makes this raise, or take much longer than `timeout`."""
    if driver.fault:
        return Probe(driver, complaint=driver.fault, fault=driver.fault_kind)
    with _scratch_cache(environment) as cache:
        outcome = await run_child(
            "syncd.opencl.probe.worker",
            driver.library,
            environment=driver_environment(driver.library, environment) | cache,
            time_limit=timeout,
        )
    if outcome.failure:
        return Probe(
            driver,
            complaint=outcome.describe(),
            fault=outcome.fault,
            inconclusive=outcome.inconclusive,
            survivor=outcome.survivor,
        )
    try:
        answer = _Answer.model_validate(outcome.result)
    except ValidationError:
        return Probe(driver, complaint="garbled its answer")
    printed = [f"printed: {outcome.last_output}"] if outcome.last_output else []
    devices = tuple(describe_devices(driver, answer.devices, environment))
    complaint = "; ".join(answer.complaints + printed)
    return Probe(driver, devices, complaint, answer.fault, answer.real_path)


@contextmanager
def _scratch_cache(environment: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """PoCL has no devices unless it can write a cache, and a service's user has no home."""
    parent = environment.get("CACHE_DIRECTORY", "").partition(":")[0]
    try:
        scratch = tempfile.TemporaryDirectory(
            prefix="syncd-probe-",
            dir=parent if os.access(parent, os.W_OK) else None,
            ignore_cleanup_errors=True,
        )
    except OSError:
        yield {}
        return
    with scratch as folder:
        yield {"XDG_CACHE_HOME": folder, "POCL_CACHE_DIR": folder}


def without_repeats(probes: Iterable[Probe]) -> list[Probe]:
    """Where several files turn out to load one library, the first keeps its devices."""
    firsts: dict[str, Probe] = {}
    kept = []
    for probe in probes:
        first = firsts.setdefault(probe.real_path, probe) if probe.real_path else probe
        if first is not probe:
            complaint = complaint_about_repeat(probe.driver, first.driver)
            probe = replace(probe, devices=(), complaint=complaint, fault=Fault.REPEATED)
        kept.append(probe)
    return kept


def combine(probes: Iterable[Probe], listed: Sequence[AcceleratorInfo]) -> list[AcceleratorInfo]:
    """All the devices, GPUs first and by PCI address. Those already `listed` keep their ids."""
    found = [device for probe in probes for device in probe.devices]
    already_listed = {(device.id, device.driver_file) for device in listed}
    # Two versions of one vendor's driver give one card the same id.
    keeps_id: dict[str, AcceleratorInfo] = {}
    for device in sorted(found, key=lambda each: (each.id, each.driver_file) not in already_listed):
        keeps_id.setdefault(device.id, device)
    devices = []
    for device in found:
        longer_id = f"{device.id}-{digest(device.driver_file)}"
        if keeps_id[device.id] is not device or (longer_id, device.driver_file) in already_listed:
            device = device.model_copy(update={"id": longer_id})
        devices.append(device)
    # A card's views under further platforms go last, so that the first numbers follow the bus.
    first_views = {device.pci_address: device for device in reversed(devices)}

    def place(device: AcceleratorInfo) -> tuple[object, ...]:
        address = device.pci_address
        is_repeat = not address or first_views[address] is not device
        return device.type != "gpu", is_repeat, not address, len(address), address

    devices.sort(key=place)
    return [_with_twins(device, devices) for device in devices]


def _with_twins(device: AcceleratorInfo, devices: Sequence[AcceleratorInfo]) -> AcceleratorInfo:
    twins = [other.id for other in devices if is_same_hardware(device, other)]
    return device.model_copy(update={"same_hardware_as": twins})
