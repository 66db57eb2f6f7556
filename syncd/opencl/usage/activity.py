"""The one rule for whether someone is computing on a card."""

from syncd.models import AcceleratorInfo, AcceleratorUsage, DeviceInfo, ProcessUsage, Usage

# A desktop can keep a card a third busy at its lowest clock rate.
_BUSY_PERCENT = 80
# Compositors, browsers and services such as an MPS server open small compute contexts too.
_DESKTOP_PROCESS_BYTES = 2**30
# An idle card has memory in use for its driver and, where processes are unknown, for a desktop.
_IDLE_BYTES = 2 * 2**30
_IDLE_SHARE = 0.25
# An integrated GPU keeps the whole desktop in the host's memory, which can fill a quarter of it.
_INTEGRATED_IDLE_SHARE = 0.5


def is_in_use(device: DeviceInfo, usage: Usage | None) -> bool:
    """Whether someone is computing on an accelerator, with or without a reservation.

    False if nothing is known, and for a CPU, which always has other work and shares it out itself.
    """
    # Either mistake would otherwise pass for a free card.
    if not isinstance(device, DeviceInfo):
        raise TypeError(f"device must be an Info model, not {type(device).__name__}")
    if not isinstance(usage, Usage | None):
        raise TypeError(f"usage must be the usage of one device, not {type(usage).__name__}")
    if not (isinstance(device, AcceleratorInfo) and isinstance(usage, AcceleratorUsage)):
        return False
    if device.type == "cpu":
        return False
    if computing_processes(usage) or (usage.busy_percent or 0) >= _BUSY_PERCENT:
        return True
    # Not every process can be seen: some drivers list none, and a container hides those outside it.
    listed = sum(process.memory_bytes or 0 for process in usage.processes or ())
    unexplained = (usage.memory_used_bytes or 0) - listed
    integrated = device.opencl.get("CL_DEVICE_HOST_UNIFIED_MEMORY")
    share = _INTEGRATED_IDLE_SHARE if integrated else _IDLE_SHARE
    return unexplained > max(_IDLE_BYTES, share * device.memory_bytes)


def computing_processes(usage: AcceleratorUsage) -> list[ProcessUsage]:
    """The processes that are not just part of a desktop."""
    return [process for process in usage.processes or () if _is_computing(process)]


def _is_computing(process: ProcessUsage) -> bool:
    if process.type in ("compute+graphics", "service"):
        return (process.memory_bytes or 0) >= _DESKTOP_PROCESS_BYTES
    return process.type != "graphics"
