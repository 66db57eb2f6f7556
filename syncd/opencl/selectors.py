"""The vendors' variables that select devices: each device's word, and the inherited selection."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from urllib.parse import parse_qsl, urlencode

from syncd.models import AcceleratorInfo

CUDA = "CUDA_VISIBLE_DEVICES"
ROCM = "ROCR_VISIBLE_DEVICES"
INTEL = "ZE_AFFINITY_MASK"
RUSTICL = "RUSTICL_ENABLE"
POCL = "POCL_DEVICES"
SELECTORS = (CUDA, ROCM, INTEL, RUSTICL, POCL)
# These choose among the cards that ROCR_VISIBLE_DEVICES leaves: in HIP, and in OpenCL.
HIP = "HIP_VISIBLE_DEVICES"
ORDINAL = "GPU_DEVICE_ORDINAL"
CUDA_ORDER = "CUDA_DEVICE_ORDER"

NO_POCL_DEVICES = "none"
# Intel's driver ignores an empty mask, and skips an index that it does not have.
NO_INTEL_DEVICES = "9999"
_NVIDIA, _AMD, _INTEL = 0x10DE, 0x1002, 0x8086
_MESA_DRIVERS = {_NVIDIA: "nouveau", _AMD: "radeonsi", _INTEL: "iris"}

SLURM_JOB = "SLURM_JOB_ID"
_SAVED = "SYNCCTL_INHERITED"
_SELECTING = (*SELECTORS, HIP, ORDINAL, CUDA_ORDER)


def with_selectors(
    devices: Sequence[AcceleratorInfo], environment: Mapping[str, str]
) -> list[AcceleratorInfo]:
    """One driver's devices, as probed under `environment`, each with its selectors."""
    places: Counter[str] = Counter()
    found = []
    for device in devices:
        # Intel's index runs across the driver's platforms, and Mesa's within one of its drivers.
        family = _mesa_driver(device) if device.platform == "rusticl" else device.type
        selectors = _selectors(device, places[family], environment)
        found.append(device.model_copy(update={"environment": selectors}))
        places[family] += 1
    return found


def selectors_of(device: AcceleratorInfo) -> dict[str, str]:
    given = {name: device.environment.get(name, "") for name in SELECTORS}
    hiding = ("", NO_POCL_DEVICES, NO_INTEL_DEVICES)
    return {name: word for name, word in given.items() if word not in hiding}


def vendor_variables(devices: Sequence[AcceleratorInfo]) -> dict[str, str]:
    """The variables that should make the drivers show only these devices."""
    words: dict[str, list[str]] = {}
    for device in devices:
        for name, word in selectors_of(device).items():
            words.setdefault(name, []).append(word)
    return {name: _join(name, words[name]) for name in words}


def enabling_variables(devices: Sequence[AcceleratorInfo]) -> dict[str, str]:
    """What a process must set to see these devices at all. Only rusticl hides them by default."""
    return {name: value for name, value in vendor_variables(devices).items() if name == RUSTICL}


def is_nvidia(device: AcceleratorInfo) -> bool:
    """Whether CUDA drives it, through NVIDIA's platform or PoCL's. Mesa's go through nouveau."""
    by_vendor = vendor_id(device) == _NVIDIA and device.platform not in ("rusticl", "Clover")
    return by_vendor or device.platform.startswith("NVIDIA")


def is_mig_slice(device: AcceleratorInfo) -> bool:
    return "MIG" in device.name.split()


def is_amd_gpu(device: AcceleratorInfo) -> bool:
    return device.type == "gpu" and (vendor_id(device) == _AMD or device.platform.startswith("AMD"))


def is_intel_gpu(device: AcceleratorInfo) -> bool:
    by_vendor = vendor_id(device) == _INTEL or device.platform.startswith("Intel")
    return device.type == "gpu" and by_vendor


def source_of(device: AcceleratorInfo) -> str | None:
    """The name of the reader of a device's usage, if there is one."""
    if device.type == "cpu":
        return "cpu"
    if is_nvidia(device):
        return "nvidia" if device.pci_address or device.uuid else None
    if is_amd_gpu(device) and device.pci_address:
        return "amd"
    return "intel" if is_intel_gpu(device) and device.pci_address else None


def vendor_id(device: AcceleratorInfo) -> object:
    return device.opencl.get("CL_DEVICE_VENDOR_ID")


def words_in(value: str) -> list[str]:
    return [word.strip() for word in value.split(",") if word.strip()]


def _selectors(
    device: AcceleratorInfo, place: int, environment: Mapping[str, str]
) -> dict[str, str]:
    """A variable that was set during the probe has renumbered the devices, so it is undone."""

    def listed(name: str) -> list[str]:
        return words_in(environment.get(name, ""))

    selectors = {}
    if is_nvidia(device):
        prefix = "MIG" if is_mig_slice(device) else "GPU"
        selectors[CUDA] = f"{prefix}-{device.uuid}" if device.uuid else _nth(listed(CUDA), place)
    version = str(device.opencl.get("CL_DEVICE_VERSION"))
    if kind := re.search(r"(?i)pocl HSTR: ([a-z0-9]+)", version):
        # PoCL 6 gives both of its CPU devices the version "cpu".
        selectors[POCL] = "basic" if device.name.startswith("cpu-minimal") else kind[1].lower()
    elif device.platform == "rusticl":
        selectors[RUSTICL] = _rusticl_word(device, place, environment.get(RUSTICL, ""))
    elif device.type == "gpu" and device.platform.startswith("AMD"):
        ordinal = _nth(listed(ORDINAL), place)
        selectors[ROCM] = _nth(listed(ROCM), int(ordinal) if ordinal.isdecimal() else place)
    elif device.type == "gpu" and device.platform.startswith("Intel"):
        selectors[INTEL] = _nth(_ascending(listed(INTEL)), place)
    return selectors


def _rusticl_word(device: AcceleratorInfo, place: int, enabled: str) -> str:
    if not (driver := _mesa_driver(device)):
        return enabled
    chosen = re.search(rf"\b{driver}:([0-9,]+)", enabled)
    return f"{driver}:{_nth(_ascending(words_in(chosen[1] if chosen else '')), place)}"


def _mesa_driver(device: AcceleratorInfo) -> str:
    if named := re.match("llvmpipe|zink", device.name):
        return named[0]
    return next((name for vendor, name in _MESA_DRIVERS.items() if vendor == vendor_id(device)), "")


def _nth(words: Sequence[str], place: int) -> str:
    return words[place] if place < len(words) else str(place)


def _ascending(words: Sequence[str]) -> list[str]:
    """Intel's driver and Mesa read their lists as sets, and keep their own order."""
    return sorted(set(words), key=lambda word: (len(word.partition(".")[0]), word))


def _join(name: str, words: Sequence[str]) -> str:
    if name != RUSTICL:
        return (" " if name == POCL else ",").join(words)
    # Mesa keeps only a driver's last mention, so its indexes go in one: `radeonsi:0,2`.
    by_driver: dict[str, str] = {}
    for word in words:
        driver, _, index = word.partition(":")
        by_driver[driver] = f"{by_driver[driver]},{index}" if driver in by_driver else word
    return ",".join(by_driver.values())


def unpinned_environment(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The environment, with the vendors' variables as they were before any `syncctl run`."""
    saved = dict(parse_qsl(environment.get(_SAVED, ""), keep_blank_values=True))
    # A job that was submitted from inside `syncctl run` has a new selection, made by Slurm.
    if saved.pop(SLURM_JOB, None) != environment.get(SLURM_JOB, ""):
        return dict(environment)
    restored = {name: value for name, value in environment.items() if name not in _SELECTING}
    return restored | {name: value for name, value in saved.items() if name in _SELECTING}


def saved_selection(environment: Mapping[str, str]) -> dict[str, str]:
    """The variable from which `unpinned_environment` restores this one in a pinned command."""
    saved = {name: environment[name] for name in _SELECTING if name in environment}
    saved[SLURM_JOB] = environment.get(SLURM_JOB, "")
    return {_SAVED: urlencode(saved, errors="replace")}
