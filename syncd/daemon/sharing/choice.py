"""Which devices could serve a request, and which of those will do, by what they are doing now."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from syncd.daemon.states import DeviceState
from syncd.errors import NoSuchDevice
from syncd.models import AcceleratorInfo, AcceleratorUsage, DeviceInfo, Holder
from syncd.opencl.ranking import accelerators_in, best_first, fits, is_integrated, type_rank
from syncd.opencl.selectors import is_intel_gpu, is_mig_slice
from syncd.util.text import count_of, format_size

_DRIVER_BYTES = 2**30
_LOADED_PERCENT = 20
_NAMED_PROCESSES = 3


class Obstacle(NamedTuple):
    """Why a free card does not meet a request's conditions, and the processes that this names."""

    reason: str
    pids: Sequence[int] = ()


def best_accelerators(devices: Sequence[DeviceInfo], of_type: str | None) -> list[AcceleratorInfo]:
    """Unless a type is asked for, only those of the best type that is there."""
    cards = best_first(accelerators_in(devices))
    return [card for card in cards if of_type or type_rank(card) == type_rank(cards[0])]


def fitting(
    devices: Sequence[DeviceInfo], count: int, of_type: str | None, min_memory: int
) -> list[DeviceInfo]:
    """Those of the right type and size. Raises NoSuchDevice if there are fewer than `count`."""
    found = [device for device in devices if fits(device, of_type, min_memory)]
    if len(found) >= count:
        return found
    wanted = count_of(count, f"{of_type} device" if of_type else "device")
    if min_memory:
        wanted += f" with {format_size(min_memory)} of memory"
    present = ", ".join(
        f"{device.label} ({device.type}, {format_size(device.memory_bytes)})"
        if isinstance(device, AcceleratorInfo)
        else f"{device.label} ({device.kind})"
        for device in devices
    )
    raise NoSuchDevice(
        f"needs {wanted}, and found {len(found) or 'none'} among {present or 'those available'}",
        "`syncctl list` shows what is connected. Where there are GPUs, any other device is given "
        "only by its name or its type.",
    )


def find_obstacle(
    state: DeviceState, caller: Holder, *, idle: bool, min_memory: int
) -> Obstacle | None:
    """For a device that is free, or under the caller's own timed hold."""
    device, usage = state.device, state.figures
    if state.awaits_reading:
        return Obstacle(f"{device.label} has not been read yet")
    if state.unread:
        return Obstacle(f"{device.label} cannot be read: {state.unread}")
    # A card that can never give figures has no reading, and one that is asleep is empty.
    if not (isinstance(device, AcceleratorInfo) and isinstance(usage, AcceleratorUsage)):
        return None
    is_empty = usage.asleep or (_never_gives_memory(device, usage) and not state.in_use)
    shortage = "" if is_empty else _memory_shortage(device, usage, min_memory)
    pids = [each.pid for each in state.processes if not device.holder or each.uid != caller.uid]
    if device.holder:
        # Root's process may be the holder's container, but that is not known.
        others = {each.uid for each in state.processes} - {None, caller.uid}
        user = "root" if others == {0} else "another user"
        taken, use = state.in_use and bool(others), f"is reserved, but is in use for {user}"
    else:
        # A caller that has already opened the card must not wait for itself.
        taken, use = state.in_use and pids != [caller.pid], "is in use without a reservation"
    if not (taken and (idle or shortage)):
        return Obstacle(f"{device.label} {shortage}") if shortage else None
    named = pids[:_NAMED_PROCESSES]
    if named:
        use += " by " + ", ".join(f"process {pid}" for pid in named)
    if len(pids) > len(named):
        use += f" and {len(pids) - len(named)} more"
    return Obstacle(f"{device.label} {use}" + (f", and {shortage}" if shortage else ""), named)


def _memory_shortage(device: AcceleratorInfo, usage: AcceleratorUsage, wanted: int) -> str:
    if usage.memory_free_bytes is None:
        return "does not say how much of its memory is free" if wanted else ""
    # The driver keeps a little of an unused card, and waiting would never free that.
    unused = not usage.processes and (usage.memory_used_bytes or 0) <= _DRIVER_BYTES
    if usage.memory_free_bytes >= wanted or (unused and _has_own_memory(device)):
        return ""
    return f"has only {format_size(usage.memory_free_bytes)} free"


def _never_gives_memory(device: AcceleratorInfo, usage: AcceleratorUsage) -> bool:
    """Waiting for the figure would never end, so such a card is judged by its size."""
    return usage.memory_free_bytes is None and (is_intel_gpu(device) or is_mig_slice(device))


def _has_own_memory(device: AcceleratorInfo) -> bool:
    return device.type != "cpu" and not is_integrated(device)


def idle_first(states: Sequence[DeviceState]) -> list[str]:
    """Their ids, with idle ones first within each run of one class of device."""
    models = [state.device.model for state in states]

    def device_class(state: DeviceState) -> object:
        if not isinstance(state.device, AcceleratorInfo):
            return state.device.id
        return state.device.type, is_integrated(state.device)

    def load(state: DeviceState) -> tuple[bool, int, int]:
        usage = state.figures
        if not isinstance(usage, AcceleratorUsage) or getattr(state.device, "type", "") == "cpu":
            usage = AcceleratorUsage()
        return (
            (usage.busy_percent or 0) >= _LOADED_PERCENT,
            models.index(state.device.model),
            (usage.memory_used_bytes or 0) // _DRIVER_BYTES,
        )

    groups = itertools.groupby(states, device_class)
    return [state.device.id for _, group in groups for state in sorted(group, key=load)]
