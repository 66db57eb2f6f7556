"""NVIDIA cards, through NVML."""

import ctypes
import struct
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pynvml as nvml

from syncd.opencl.usage.host import MPS_SERVER, REMOTE_DESKTOP, Host
from syncd.opencl.usage.readers import Card, CardFault, Figures, scaled

_LIBRARY = "libnvidia-ml.so.1"
_LOST = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
# The card never gives that figure. One that is divided by MIG refuses permission.
_NEVER_GIVEN = (
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_NO_PERMISSION,
)
# These report a bug in a program, such as a bad address. NVIDIA's k8s-device-plugin skips them too.
_PROGRAM_XIDS = {13, 31, 43, 45, 68, 109}
_MAX_EVENTS = 256
# This driver gives the pids of the caller's namespace. An older one may give the host's.
_LOCAL_PIDS_VERSION = 580

# The sizes that a process's record can have, by the version of the call. Drivers 535.43 to 535.98
# added a field without a new version, so the size is found from the records themselves.
_RECORD_BYTES = {"_v3": (24, 32), "_v2": (24, 32), "": (16,)}
_PID_AND_MEMORY = struct.Struct("IQ")
_MAX_PID = 2**31
_MAX_PROCESSES = 1024
_UNKNOWN_MEMORY = 2**64 - 1


class NvidiaReader:
    def __init__(self, host: Host) -> None:
        self._host, self._nvml = host, _Nvml(host)
        self._has_started = False
        self._handles: dict[str, Any] = {}
        self._events: dict[str, Any] = {}
        self._has_local_pids = False

    def read(self, card: Card) -> Figures:
        if not self._has_started:
            self._start(card)
        try:
            if card.id not in self._handles:
                self._handles[card.id] = self._find(card)
            return self._read(card, self._handles[card.id])
        except nvml.NVMLError as error:
            self._handles.pop(card.id, None)
            raise CardFault(f"NVML reports: {error}", lost=error.value in _LOST) from error

    def _start(self, card: Card) -> None:
        try:
            self._nvml.start(card.driver_library)
        except nvml.NVMLError as error:
            raise RuntimeError(f"cannot start {_LIBRARY}: {error}") from error
        self._has_started = True
        version = _Queries().ask(self._nvml.call, "nvmlSystemGetDriverVersion") or "0"
        gives_local_pids = int(version.split(".")[0]) >= _LOCAL_PIDS_VERSION
        self._has_local_pids = self._host.has_host_pids() or gives_local_pids

    def _find(self, card: Card) -> Any:
        if card.uuid:
            try:
                return self._nvml.call("nvmlDeviceGetHandleByUUID", f"GPU-{card.uuid}")
            except nvml.NVMLError as error:
                # A slice of a divided card has a UUID of its own, but the whole card's address.
                if error.value in _LOST or not card.pci_address:
                    raise
        return self._nvml.call("nvmlDeviceGetHandleByPciBusId", card.pci_address)

    def _read(self, card: Card, handle: Any) -> Figures:
        queries = _Queries()
        ask, call = queries.ask, self._nvml.call
        processes = ask(self._processes, handle)
        load = ask(call, "nvmlDeviceGetUtilizationRates", handle)
        memory = ask(self._memory, handle, card, processes)
        if processes is None and not load and not memory and queries.failures:
            raise queries.failures[0]
        return {
            "busy_percent": load["gpu"] if load else None,
            **(memory or {}),
            "temperature_celsius": ask(
                call, "nvmlDeviceGetTemperature", handle, nvml.NVML_TEMPERATURE_GPU
            ),
            "power_watts": scaled(ask(call, "nvmlDeviceGetPowerUsage", handle), 1000),
            "processes": processes,
            "error": ask(self._new_errors, card, handle) or "",
        }

    def _memory(self, handle: Any, card: Card, processes: list[Figures] | None) -> Figures:
        try:
            # Version 2 leaves out what the driver reserves for itself, as nvidia-smi does.
            memory = self._nvml.call("nvmlDeviceGetMemoryInfo", handle, nvml.nvmlMemory_v2)
        except nvml.NVMLError_NotSupported:
            # A card such as the GB10 has no memory of its own, and computes in the host's.
            used = sum(process["memory_bytes"] or 0 for process in processes or ())
            return {
                "memory_used_bytes": None if processes is None else used,
                "memory_free_bytes": min(self._host.memory()[1], max(card.memory_bytes - used, 0)),
            }
        except nvml.NVMLError:
            memory = self._nvml.call("nvmlDeviceGetMemoryInfo", handle)
        return {"memory_used_bytes": memory["used"], "memory_free_bytes": memory["free"]}

    def _processes(self, handle: Any) -> list[Figures]:
        ask = _Queries().ask
        computing = self._running(handle, "Compute")
        drawing = ask(self._running, handle, "Graphics") or {}
        # Clients of MPS always come with its server, which is a compute process.
        clients = ask(self._running, handle, "MPSCompute") if computing else {}
        # While its clients are unknown, the server stands for them.
        services = [REMOTE_DESKTOP] if clients is None else [REMOTE_DESKTOP, MPS_SERVER]
        found = []
        for pid, size in sorted((drawing | computing | (clients or {})).items()):
            if pid in (clients or {}):
                kind = "compute"
            elif pid not in computing:
                kind = "graphics"
            elif self._has_local_pids and self._host.service_of(pid) in services:
                kind = "service"
            else:
                kind = "compute+graphics" if pid in drawing else "compute"
            uid = self._host.owner_of(pid) if self._has_local_pids else None
            found.append({"pid": pid, "uid": uid, "memory_bytes": size, "type": kind})
        return found

    def _running(self, handle: Any, kind: str) -> dict[int, int | None]:
        """Each process's memory, by pid."""
        listed = self._nvml.list_processes(f"nvmlDeviceGet{kind}RunningProcesses", handle)
        records = bytes.fromhex(listed["records"])
        for size in _RECORD_BYTES[listed["version"]]:
            found = [
                _PID_AND_MEMORY.unpack_from(records, at * size) for at in range(listed["count"])
            ]
            if all(0 < pid < _MAX_PID for pid, _ in found):
                return {pid: None if used == _UNKNOWN_MEMORY else used for pid, used in found}
        raise nvml.NVMLError(nvml.NVML_ERROR_UNKNOWN)

    def _new_errors(self, card: Card, handle: Any) -> str:
        """The XID errors since the previous reading. NVML keeps none from before the first."""
        call = self._nvml.call
        if card.id not in self._events:
            events = self._events[card.id] = call("nvmlEventSetCreate")
            call("nvmlDeviceRegisterEvents", handle, nvml.nvmlEventTypeXidCriticalError, events)
        xids = set()
        # An empty queue is a timeout.
        with suppress(nvml.NVMLError):
            for _ in range(_MAX_EVENTS):
                xids.add(call("nvmlEventSetWait", self._events[card.id], 0)["eventData"])
        return ", ".join(f"XID {xid}" for xid in sorted(xids - _PROGRAM_XIDS))


class _Nvml:
    """The library's calls, made through the host. A structure is given as a dict."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def start(self, driver_library: str) -> None:
        def start() -> None:
            # Container runtimes put it beside the OpenCL driver, and do not always tell the linker.
            if (driver := Path(driver_library)).is_absolute():
                with suppress(OSError):
                    ctypes.CDLL(str(driver.with_name(_LIBRARY)))
            # This attaches to every card. With NVML_INIT_FLAG_NO_ATTACH, none can be found.
            nvml.nvmlInit()
            self._library = ctypes.CDLL(_LIBRARY)

        self._answer("nvmlInit", start)

    def call(self, name: str, *arguments: Any) -> Any:
        numbers = [str(each) for each in arguments if isinstance(each, int)]
        return self._answer(" ".join([name, *numbers]), lambda: getattr(nvml, name)(*arguments))

    def list_processes(self, name: str, handle: Any) -> Any:
        """Undecoded, since pynvml has no first version of these calls and assumes a record size."""

        def list_processes() -> dict[str, object]:
            versions = (each for each in _RECORD_BYTES if hasattr(self._library, name + each))
            if (version := next(versions, None)) is None:
                raise nvml.NVMLError(nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            count, size = ctypes.c_uint(_MAX_PROCESSES), max(_RECORD_BYTES[version])
            buffer = ctypes.create_string_buffer(size * count.value)
            if code := getattr(self._library, name + version)(handle, ctypes.byref(count), buffer):
                raise nvml.NVMLError(code)
            records = buffer.raw[: size * count.value].hex()
            return {"version": version, "count": count.value, "records": records}

        return self._answer(name, list_processes)

    def _answer(self, question: str, call: Callable[[], Any]) -> Any:
        def find_out() -> dict[str, Any]:
            try:
                value = call()
            except nvml.NVMLError as error:
                return {"error": error.value}
            if isinstance(value, ctypes.Structure):
                value = {name: getattr(value, name) for name, *_ in value._fields_}
            return {"value": value}

        answer = self._host.answer(question, find_out) or {}
        if "value" not in answer:
            raise nvml.NVMLError(answer.get("error", nvml.NVML_ERROR_FUNCTION_NOT_FOUND))
        return answer["value"]


class _Queries:
    """One query that fails costs only its own figure, unless it says that the card is lost."""

    def __init__(self) -> None:
        self.failures: list[Exception] = []

    def ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return query(*arguments)
        except nvml.NVMLError as error:
            if error.value in _LOST:
                raise
            if error.value not in _NEVER_GIVEN:
                self.failures.append(error)
            return None


class Peaks(NamedTuple):
    """The most that a card's hardware can do. A figure that NVML does not give is 0."""

    core_megahertz: int = 0
    memory_megahertz: int = 0
    memory_bus_bits: int = 0
    pcie_generation: int = 0
    pcie_lanes: int = 0


def read_peaks(uuid: str) -> Peaks:
    ask = _Queries().ask
    try:
        nvml.nvmlInit()
        handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        return Peaks(
            ask(nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_SM) or 0,
            ask(nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_MEM) or 0,
            ask(nvml.nvmlDeviceGetMemoryBusWidth, handle) or 0,
            ask(nvml.nvmlDeviceGetMaxPcieLinkGeneration, handle) or 0,
            ask(nvml.nvmlDeviceGetMaxPcieLinkWidth, handle) or 0,
        )
    except nvml.NVMLError:
        return Peaks()
