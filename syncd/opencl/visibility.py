"""Asks the drivers which devices a process sees, since none of the vendors' variables is standard.

`PinChecker` tries a pin before a command starts. `find_allocation` finds the GPUs that this process
was given, by Slurm or by a variable such as CUDA_VISIBLE_DEVICES.
"""

import asyncio
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from syncd.errors import DriverFailed
from syncd.models import AcceleratorInfo
from syncd.opencl import Fault
from syncd.opencl.drivers import Driver
from syncd.opencl.pinning import PYOPENCL, STALE, pin_variables, pyopencl_choice
from syncd.opencl.probe.identity import locate
from syncd.opencl.probe.runner import Probe, probe_driver
from syncd.opencl.selectors import (
    CUDA,
    CUDA_ORDER,
    HIP,
    INTEL,
    ORDINAL,
    ROCM,
    SELECTORS,
    SLURM_JOB,
    is_nvidia,
    selectors_of,
    unpinned_environment,
    vendor_variables,
    words_in,
)
from syncd.util.text import count_of

CHECK_SECONDS = 20


@dataclass(frozen=True)
class Pin:
    environment: dict[str, str]
    """The whole environment for the command."""
    warnings: list[str]
    """Where the command will see more than was chosen, or less."""
    complete: bool = True
    """False if a chosen device was not found."""
    others: Sequence[AcceleratorInfo] = ()
    """What the drivers show besides the chosen devices."""


class PinChecker:
    """Pins any number of commands. Devices that get the same variables share one probe."""

    def __init__(self, base: Mapping[str, str] = os.environ, *, cuda_indexes: bool = False) -> None:
        self._base, self._cuda_indexes = unpinned_environment(base), cuda_indexes
        self._probes: dict[tuple[object, ...], asyncio.Task[Probe]] = {}

    async def pin(self, devices: Sequence[AcceleratorInfo]) -> Pin:
        if not (groups := _by_driver(devices)):
            return Pin(dict(self._base), [])
        environment = {name: value for name, value in self._base.items() if name not in STALE}
        environment |= pin_variables(devices, environment)
        if self._cuda_indexes and (cards := list(filter(is_nvidia, devices))):
            environment |= await self._as_indexes(cards, environment)
        results = await asyncio.gather(*(self._check(own, environment) for own in groups))
        places = [place for found, _, _ in results for place in found]
        if len(places) == len(devices):
            environment.pop(PYOPENCL, None)
            environment |= pyopencl_choice(places)
        return Pin(
            environment,
            [warning for _, _, warning in results if warning],
            len(places) == sum(map(len, groups)),
            [other for _, others, _ in results for other in others],
        )

    async def _as_indexes(
        self, cards: list[AcceleratorInfo], environment: Mapping[str, str]
    ) -> dict[str, str]:
        """Count the cards that this process can open, which in a control group is not all."""
        unfiltered = {name: value for name, value in environment.items() if name != CUDA}
        seen = (await self._probe(cards[0], unfiltered)).devices
        in_bus_order = sorted(seen, key=lambda card: card.pci_address)
        indexes = [in_bus_order.index(place) for place in locate(cards, seen)]
        indexes = indexes or [card.device_index for card in cards]
        return {CUDA: ",".join(map(str, indexes)), CUDA_ORDER: "PCI_BUS_ID"}

    async def _check(
        self, devices: list[AcceleratorInfo], environment: dict[str, str]
    ) -> tuple[list[AcceleratorInfo], list[AcceleratorInfo], str]:
        """One driver's devices as the command will see them, the others that it will see, and a
        warning. May undo variables.
        """
        labels = ", ".join(device.label for device in devices)
        probe = await self._probe(devices[0], environment)
        places = locate(devices, probe.devices)
        if not places and not probe.inconclusive and (names := vendor_variables(devices)):
            # A variable that hides the chosen device is worse than none.
            inherited = {name: self._base[name] for name in names if name in self._base}
            others = {name: value for name, value in environment.items() if name not in names}
            without = await self._probe(devices[0], others | inherited)
            if places := locate(devices, without.devices):
                probe = without
                for name in names:
                    del environment[name]
                environment |= inherited
                if ROCM in names:
                    # These indexes counted among the chosen cards, and would now mean others.
                    del environment[HIP]
        extra, warning = [each for each in probe.devices if each not in places], ""
        if not places:
            cause = probe.complaint or "shows other devices than it shows the daemon"
            warning = f"the command may not find {labels}: here, {probe.driver.file} {cause}"
        elif extra:
            warning = (
                f"{devices[0].platform} cannot be narrowed to {labels};"
                f" the command will also see {count_of(len(extra), 'other device')}"
            )
        return places, extra, warning

    async def _probe(self, device: AcceleratorInfo, environment: Mapping[str, str]) -> Probe:
        driver = Driver(device.driver_file, device.driver_library)
        key = (driver, *map(environment.get, SELECTORS))
        if key not in self._probes:
            probing = probe_driver(driver, CHECK_SECONDS, dict(environment))
            self._probes[key] = asyncio.create_task(probing)
        return await self._probes[key]


def _by_driver(devices: Sequence[AcceleratorInfo]) -> list[list[AcceleratorInfo]]:
    """Simulated accelerators, which have no driver, are left out."""
    groups: dict[str, list[AcceleratorInfo]] = {}
    for device in devices:
        groups.setdefault(device.driver_library, []).append(device)
    return [group for library, group in groups.items() if library]


@dataclass
class Allocation:
    renumbered: dict[str, AcceleratorInfo] = field(default_factory=dict)
    """By id, the permitted cards of a limited driver, with the selectors that work here."""
    excluded: dict[str, str] = field(default_factory=dict)
    """By id, what excludes the card: a variable with its value, or the Slurm job."""


async def find_allocation(
    devices: Sequence[AcceleratorInfo], environment: Mapping[str, str]
) -> Allocation:
    """An index in a variable counts the cards that the process can open, in the driver's order."""
    allocation, job = Allocation(), environment.get(SLURM_JOB)
    has_nvidia = any(map(is_nvidia, devices))
    for cards in _by_driver([device for device in devices if device.type == "gpu"]):
        names = [name for name in _variables_for(cards, has_nvidia) if name in environment]
        if not names and not job:
            continue
        seen = await _visible(cards[0], names, environment) if names else []
        for place in seen:
            for card in locate([place], [c for c in cards if c.id not in allocation.renumbered]):
                own = {"environment": selectors_of(place)}
                allocation.renumbered[card.id] = card.model_copy(update=own)
        cause = f"Slurm job {job}" if job else f"{names[0]}={environment[names[0]]}"
        allocation.excluded |= {c.id: cause for c in cards if c.id not in allocation.renumbered}
    # Mesa's view of a card is permitted exactly where the vendor's view is.
    for device in devices:
        for twin in device.same_hardware_as:
            if twin in allocation.renumbered:
                allocation.excluded.pop(device.id, None)
            elif twin in allocation.excluded and device.id not in allocation.renumbered:
                allocation.excluded[device.id] = allocation.excluded[twin]
    return allocation


def _variables_for(cards: Sequence[AcceleratorInfo], has_nvidia: bool) -> list[str]:
    """The variables that can limit these cards, the strongest first."""
    own = vendor_variables(cards)
    if ROCM in own:
        # HIP reads CUDA's variable too, but beside an NVIDIA card it is meant for that one.
        return [ROCM, HIP, ORDINAL] + ([] if has_nvidia else [CUDA])
    return [name for name in (CUDA, INTEL) if name in own]


async def _visible(
    card: AcceleratorInfo, names: Sequence[str], environment: Mapping[str, str]
) -> list[AcceleratorInfo]:
    driver = Driver(card.driver_file, card.driver_library)
    # Slurm may set GPU_DEVICE_ORDINAL to the same indexes as ROCR_VISIBLE_DEVICES. Applying them
    # twice would hide every card.
    probed_with = {name: value for name, value in environment.items() if name != ORDINAL}
    probe = await probe_driver(driver, CHECK_SECONDS, probed_with)
    if not probe.devices and probe.fault is not Fault.NO_DEVICES:
        raise DriverFailed(
            f"cannot tell which cards {names[0]} selects: {driver.file} {probe.complaint}",
            "`syncctl doctor` checks the drivers.",
        )
    seen = [device for device in probe.devices if device.type == "gpu"]
    # ROCm's OpenCL has applied only ROCR_VISIBLE_DEVICES, so apply the second variable here.
    above = HIP if HIP in names else names[0]
    if ROCM not in selectors_of(card) or above == ROCM:
        return seen
    chosen = words_in(environment[above])
    return [device for index, device in enumerate(seen) if str(index) in chosen]
