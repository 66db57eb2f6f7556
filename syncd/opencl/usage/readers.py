"""What all readers share, and the readers of the kernel's files: for AMD, Intel and the CPU.

They run in a child, and import little so that it starts quickly.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import PurePath
from typing import Any, NamedTuple, Protocol

from syncd.opencl.probe.decoding import pci_address
from syncd.opencl.usage.host import Host

# The fields of AcceleratorUsage.
Figures = dict[str, Any]

_SHORTEST_INTERVAL_SECONDS = 0.1
_LONGEST_INTERVAL_SECONDS = 5

_KFD = "sys/class/kfd/kfd"


class Card(NamedTuple):
    """The fields of AcceleratorInfo that a reader needs."""

    id: str
    pci_address: str = ""
    uuid: str = ""
    driver_library: str = ""
    memory_bytes: int = 0

    @classmethod
    def of(cls, info: object) -> "Card":
        return cls._make(getattr(info, field) for field in cls._fields)

    @property
    def folder(self) -> str:
        return f"sys/bus/pci/devices/{self.pci_address}"


class Reader(Protocol):
    def read(self, card: Card) -> Figures: ...


class CardFault(Exception):
    """One card cannot be read. If it is `lost`, it cannot be used either."""

    def __init__(self, message: str, *, lost: bool = False) -> None:
        super().__init__(message)
        self.lost = lost


class Rates:
    """Turns counters into their increase per second since the previous reading."""

    def __init__(self, host: Host, read_counters: Callable[[], dict[str, int | None]]) -> None:
        self._host, self._read_counters = host, read_counters
        self._previous: dict[str, int | None] = {}
        self._previous_time = -float("inf")

    def measure(self) -> dict[str, float]:
        """A counter that is missing, or has been reset, is left out."""
        clock = self._host.clock
        if clock() - self._previous_time > _LONGEST_INTERVAL_SECONDS:
            self._previous, self._previous_time = self._read_counters(), clock()
        self._host.sleep(max(0, self._previous_time + _SHORTEST_INTERVAL_SECONDS - clock()))
        before, then = self._previous, self._previous_time
        self._previous, self._previous_time = self._read_counters(), clock()
        return {
            name: (value - old) / (self._previous_time - then)
            for name, value in self._previous.items()
            if value is not None and (old := before.get(name)) is not None and value >= old
        }


def scaled(value: float | None, divisor: float) -> float | None:
    return None if value is None else round(value / divisor, 1)


def pci_folder(host: Host, card: Card) -> str:
    """The card's folder in sysfs, which must be there and have a driver."""
    if "DRIVER=" not in host.text(f"{card.folder}/uevent"):
        raise CardFault(f"the kernel has no card with a driver at {card.pci_address}")
    return card.folder


def hwmon_temperature(host: Host, folder: str) -> float | None:
    """The first sensor is the chip's edge or package."""
    return scaled(host.number(*host.glob(f"{folder}/hwmon/hwmon*/temp[1-9]_input")), 1000)


def kfd_nodes(host: Host) -> dict[str, str]:
    """The folders of the GPUs of ROCm's kernel driver, KFD, by PCI address and in its order.

    The kernel refuses to describe those that this process may not use.
    """
    found = {}
    for file in sorted(host.glob(f"{_KFD}/topology/nodes/[0-9]*/properties"), key=len):
        with suppress(ValueError, KeyError):
            values = host.table(file, "domain", "location_id")
            # The node of a CPU has no address.
            if values["domain"] or values["location_id"]:
                bus, rest = divmod(values["location_id"], 256)
                found[pci_address(values["domain"], bus, *divmod(rest, 8))] = file.removesuffix(
                    "/properties"
                )
    return found


class AmdReader:
    """Reads the files of the amdgpu driver in sysfs."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._generation: str | None = None
        self._nodes: dict[str, str] = {}
        self._seen_below_full_load: set[str] = set()

    def read(self, card: Card) -> Figures:
        host = self._host
        if (generation := host.text(f"{_KFD}/topology/generation_id")) != self._generation:
            self._generation, self._nodes = generation, kfd_nodes(host)
        if self._is_partition(card):
            return self._read_partition(card)
        folder, processes = pci_folder(host, card), self._processes(card)
        # Only an integrated GPU has a northbridge, whose voltage this is.
        integrated = "vddnb" in map(host.text, host.glob(f"{folder}/hwmon/*/in1_label"))
        load = host.number(f"{folder}/gpu_busy_percent")
        if load is not None and load < 100:
            self._seen_below_full_load.add(card.id)
        elif integrated and not processes and card.id not in self._seen_below_full_load:
            # Some Raven and Picasso chips always say 100.
            load = None
        # Some cards give the average power, and others only the present value.
        power = host.glob(f"{folder}/hwmon/*/power1_average")
        power += host.glob(f"{folder}/hwmon/*/power1_input")
        figures = {
            "busy_percent": load,
            **_amd_memory(host, folder, card.memory_bytes, integrated),
            "temperature_celsius": hwmon_temperature(host, folder),
            "power_watts": scaled(host.number(*power), 1e6),
        }
        if all(figure is None for figure in figures.values()) and processes is None:
            raise CardFault("its driver does not answer")
        return figures | {"processes": processes}

    def _is_partition(self, card: Card) -> bool:
        """KFD gives a partition's number as its PCI function, which the bus does not have."""
        return card.pci_address in self._nodes and any(
            not self._host.exists(card._replace(pci_address=address).folder)
            for address in self._nodes
            if address[:-1] == card.pci_address[:-1]
        )

    def _read_partition(self, card: Card) -> Figures:
        """The load, power and memory in sysfs are those of the whole card."""
        folder = pci_folder(self._host, card._replace(pci_address=card.pci_address[:-1] + "0"))
        if (processes := self._processes(card)) is None:
            raise CardFault("KFD does not list the processes of this partition")
        used = sum(process["memory_bytes"] for process in processes)
        return {
            "memory_used_bytes": used,
            "memory_free_bytes": max(card.memory_bytes - used, 0),
            "temperature_celsius": hwmon_temperature(self._host, folder),
            "processes": processes,
        }

    def _processes(self, card: Card) -> list[Figures] | None:
        """Those that use ROCm. Unlike fdinfo, these files can be read by every user."""
        host, node = self._host, self._nodes.get(card.pci_address)
        gpu_id = node and host.number(f"{node}/gpu_id")
        if gpu_id is None or not host.exists(f"{_KFD}/proc"):
            return None
        # A process has a file for every card, including those that it does not use.
        sizes = {
            int(PurePath(file).parent.name): host.number(file)
            for file in host.glob(f"{_KFD}/proc/[0-9]*/vram_{gpu_id}")
        }
        is_local = host.has_host_pids()
        return [
            {"pid": pid, "uid": host.owner_of(pid) if is_local else None, "memory_bytes": size}
            for pid, size in sorted(sizes.items())
            if size
        ]


def _amd_memory(host: Host, folder: str, opencl_bytes: int, integrated: bool) -> Figures:
    """The pool that OpenCL reports: the card's own (VRAM), or its share of the host's (GTT)."""

    def size(name: str) -> int | None:
        return host.number(f"{folder}/mem_info_{name}")

    if (vram := size("vram_total")) is None:
        return {}
    pool, total, gtt = "vram", vram, size("gtt_total") or 0
    # A discrete card's GTT is often about as large as its VRAM, so size alone cannot tell.
    gtt_is_closer = abs(gtt - opencl_bytes) < abs(vram - opencl_bytes)
    if gtt and (opencl_bytes > vram or (integrated and gtt_is_closer)):
        pool, total = "gtt", gtt
    if (used := size(f"{pool}_used")) is None:
        return {}
    return {"memory_used_bytes": used, "memory_free_bytes": max(total - used, 0)}


class IntelReader:
    """Reads the files of the i915 and xe drivers in sysfs. Neither gives memory there."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._rates: dict[str, Rates] = {}

    def read(self, card: Card) -> Figures:
        folder = pci_folder(self._host, card)
        counters = partial(_intel_counters, self._host, folder)
        rates = self._rates.setdefault(card.id, Rates(self._host, counters)).measure()
        idle_ms = rates.pop("idle_ms", None)
        # The whole card's counter comes before its package's, but on some cards it stays at 0.
        microwatts = next(filter(None, rates.values()), None)
        return {
            # The share of time outside the idle state (RC6), which is an upper bound on the load.
            "busy_percent": None if idle_ms is None else scaled(max(1000 - idle_ms, 0), 10),
            "temperature_celsius": hwmon_temperature(self._host, folder),
            "power_watts": scaled(microwatts, 1e6),
        }


def _intel_counters(host: Host, folder: str) -> dict[str, int | None]:
    idle = [f"{folder}/tile0/gt0/gtidle/idle_residency_ms"]
    # With RC6 turned off, the counter stands still and the card would seem fully busy.
    # The counter under power/ is the lower of the compute and the media unit's, so it comes last.
    switches = (f"{folder}/drm/card*/{part}/rc6_enable" for part in ("gt/gt0", "power"))
    for switch in chain.from_iterable(map(host.glob, switches)):
        if host.number(switch):
            idle.append(f"{PurePath(switch).parent}/rc6_residency_ms")
    # The monitors named i915_gt0 and so on each cover only a part of the card.
    energy = {
        PurePath(file).name: host.number(file)
        for file in host.glob(f"{folder}/hwmon/*/energy[1-9]_input")
        if host.text(f"{PurePath(file).parent}/name") in ("i915", "xe")
    }
    if (idle_ms := host.number(*idle)) is None and any(map(host.exists, idle)):
        raise CardFault("its driver does not answer")
    return {"idle_ms": idle_ms, **energy}


class CpuReader:
    """A CPU device's figures are those of the host, from /proc/stat and /proc/meminfo."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._ticks = Rates(host, self._read_ticks)

    def read(self, card: Card) -> Figures:
        ticks = self._ticks.measure()
        busy, idle = ticks.get("busy", 0), ticks.get("idle", 0)
        used, free = self._host.memory()
        return {
            "busy_percent": round(100 * busy / (busy + idle), 1) if busy + idle else None,
            "memory_used_bytes": used,
            "memory_free_bytes": free,
        }

    def _read_ticks(self) -> dict[str, int | None]:
        # The columns after the eighth count guests, whose time is in the first two as well.
        columns = [int(ticks) for ticks in self._host.text("proc/stat").split()[1:9]]
        idle = columns[3] + columns[4]  # idle and iowait
        return {"busy": sum(columns) - idle, "idle": idle}
