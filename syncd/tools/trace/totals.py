"""The totals of a run: by kernel, direction of transfer, device, call and NVTX range."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from syncd.tools.trace.kernel_names import short_names
from syncd.tools.trace.model import Argument, Process, Queue, Trace
from syncd.tools.trace.records import Direction, Flag, Kind, Table

_NANOSECONDS = 1e9
_MAX_SIZES = 32
# Kept records can hold only the first of these calls, which FLAG_QUERY on a note then says.
LIMITED_QUERIES = (
    "cudaGetDevice",
    "cuCtxGetDevice",
    "cuCtxGetDevice_v2",
    "cuCtxGetCurrent",
    "cuKernelGetName",
    "cuDevicePrimaryCtxGetState",
)


@dataclass(frozen=True)
class SizeTotal:
    global_size: list[int]
    local_size: list[int] | None
    offset: list[int]
    launches: int
    grid_size: list[int] | None  # For CUDA, whose block is the local size.


@dataclass(frozen=True)
class KernelTotal:
    """The times cover the timed launches, and are None if there were none."""

    name: str
    launches: int
    timed_launches: int
    seconds: float | None
    min_seconds: float | None
    max_seconds: float | None
    arguments: list[dict[str, object]]
    sizes: list[SizeTotal]  # The commonest first.
    last_arguments: list[dict[str, object]]
    short_name: str


@dataclass(frozen=True)
class TransferTotal:
    direction: str
    count: int
    blocking: int
    bytes: int
    seconds: float | None
    bytes_per_second: float | None


@dataclass(frozen=True)
class DeviceTotal:
    """From the start of the device's first command to the end of its last."""

    name: str
    type: str
    busy_seconds: float
    idle_seconds: float
    clock_error_seconds: float | None


@dataclass(frozen=True)
class CallTotal:
    name: str
    count: int
    seconds: float
    at_least: bool  # Later calls of this name were not recorded.


def access_name(reads: bool, writes: bool) -> str:
    return "read-write" if reads == writes else "read-only" if reads else "write-only"


def launches_by_binding(trace: Trace) -> list[int]:
    subjects = trace.commands["subject"][trace.commands["kind"] == Kind.LAUNCH]
    return list(np.bincount(subjects, minlength=len(trace.bindings)).tolist())


def kernel_totals(trace: Trace) -> list[KernelTotal]:
    """Kernels of one name count together. The one that took longest comes first."""
    arguments: dict[str, Counter[Argument]] = defaultdict(Counter)
    for binding, count in zip(trace.bindings, launches_by_binding(trace), strict=True):
        for argument in binding.arguments:
            arguments[binding.kernel.name][argument] += count
    totals, short = [], short_names(kernel.name for kernel in trace.kernels)
    for name, places in launches_by_name(trace).items():
        durations = trace.commands["duration"][places[trace.commands["timed"][places]]]
        totals.append(
            KernelTotal(
                name,
                len(places),
                len(durations),
                float(durations.sum()) / _NANOSECONDS if len(durations) else None,
                float(durations.min()) / _NANOSECONDS if len(durations) else None,
                float(durations.max()) / _NANOSECONDS if len(durations) else None,
                [_argument_total(argument, count) for argument, count in arguments[name].items()],
                _size_totals(trace, places),
                _argument_values(trace, int(places[-1])),
                short[name],
            )
        )
    return sorted(totals, key=lambda total: -(total.seconds or 0))


def launches_by_name(trace: Trace) -> dict[str, NDArray[np.intp]]:
    """Return the indexes in `trace.commands` of each kernel's launches, in order."""
    names = dict.fromkeys(binding.kernel.name for binding in trace.bindings)
    commands, numbers = trace.commands, {name: number for number, name in enumerate(names)}
    places = np.flatnonzero(commands["kind"] == Kind.LAUNCH)
    of_binding = np.array([numbers[binding.kernel.name] for binding in trace.bindings], np.int32)
    named = of_binding[commands["subject"][places]]
    ends = np.cumsum(np.bincount(named, minlength=len(names)))
    groups = np.split(places[np.argsort(named, kind="stable")], ends)
    return dict(zip(names, groups, strict=False))


def _size_totals(trace: Trace, places: NDArray[np.intp]) -> list[SizeTotal]:
    keys, counts = np.unique(trace.commands["shape"][places], return_counts=True)
    is_cuda = trace.bindings[trace.commands["subject"][places[0]]].kernel.process.is_cuda
    return [
        SizeTotal(*shape, int(counts[index]), shape.grid if is_cuda else None)
        for index in np.argsort(-counts, kind="stable")[:_MAX_SIZES]
        if (shape := trace.shape(int(keys[index])))
    ]


def _argument_values(trace: Trace, place: int) -> list[dict[str, object]]:
    binding = trace.bindings[trace.commands["subject"][place]]
    values = trace.argument_values(binding, int(trace.commands["slot"][place]))
    return [
        {"index": at, "name": binding.kernel.signature.parameter(at).name or None, "value": value}
        for at, value in values.items()
    ]


def _argument_total(argument: Argument, launches: int) -> dict[str, object]:
    return {
        "index": argument.position,
        "name": argument.parameter.name or None,
        "buffer": argument.buffer.number,
        "access": access_name(argument.reads, argument.writes),
        "launches": launches,
    }


def transfer_totals(trace: Trace) -> list[TransferTotal]:
    commands, totals = trace.commands, []
    is_transfer = commands["kind"] == Kind.TRANSFER
    for direction in Direction:
        chosen = is_transfer & (commands["subject"] == direction)
        if not chosen.any():
            continue
        timed = chosen & commands["timed"]
        seconds = float(commands["duration"][timed].sum()) / _NANOSECONDS if timed.any() else None
        totals.append(
            TransferTotal(
                direction.name.lower(),
                int(chosen.sum()),
                int(np.count_nonzero(commands["flags"][chosen] & Flag.BLOCKING)),
                int(commands["amount"][chosen].sum()),
                seconds,
                float(commands["amount"][timed].sum()) / seconds if seconds else None,
            )
        )
    return totals


def device_totals(trace: Trace) -> list[DeviceTotal]:
    """A device that several processes use is idle only while none of them keeps it busy."""
    devices: dict[tuple[str, int], list[Queue]] = defaultdict(list)
    for queue in trace.queues:
        devices[queue.device.name, queue.device.identity].append(queue)
    commands, totals = trace.commands, []
    is_work = commands["timed"] & (commands["kind"] != Kind.COMMAND)
    for queues in devices.values():
        chosen = is_work & np.isin(commands["queue"], [queue.number - 1 for queue in queues])
        if not chosen.any():
            continue
        busy, idle = _busy_and_idle(commands["start"][chosen], commands["end"][chosen])
        errors = [queue.device.clock_error_ns for queue in queues]
        error = max((each / _NANOSECONDS for each in errors if each is not None), default=None)
        totals.append(DeviceTotal(queues[0].device.name, queues[0].device.type, busy, idle, error))
    return totals


def _busy_and_idle(starts: NDArray[np.int64], ends: NDArray[np.int64]) -> tuple[float, float]:
    # With starts and ends sorted separately, the idle periods run from end n to start n + 1.
    starts, ends = np.sort(starts), np.sort(ends)
    idle = int(np.maximum(starts[1:] - ends[:-1], 0).sum())
    return (int(ends[-1]) - int(starts[0]) - idle) / _NANOSECONDS, idle / _NANOSECONDS


def call_totals(trace: Trace) -> list[CallTotal]:
    totals = []
    lacks_queries = any(each.missing_queries is not None for each in trace.processes.values())
    for call, count in trace.call_counts.items():
        name, seconds = trace.call_name(call), trace.call_nanoseconds[call] / _NANOSECONDS
        at_least = trace.is_truncated or (lacks_queries and name in LIMITED_QUERIES)
        totals.append(CallTotal(name, count, seconds, at_least))
    return sorted(totals, key=lambda total: -total.seconds)


@dataclass(frozen=True)
class RangeTotal:
    """The NVTX ranges of one name, and the work that their process enqueued within them."""

    name: str
    count: int
    seconds: float
    launches: int
    device_seconds: float


def range_totals(trace: Trace) -> list[RangeTotal]:
    """Ranges of one name count together. The one that took longest comes first."""
    spans: dict[Process, list[tuple[int, int, int]]] = defaultdict(list)
    numbers: dict[str, int] = {}
    last_ns = trace.last_ns()
    for each in trace.ranges:
        if not each.is_mark:
            span = numbers.setdefault(each.name, len(numbers)), each.start, each.end or last_ns
            spans[trace.threads[each.thread].process].append(span)
    sums = np.zeros((len(numbers), 4))
    for process, listed in spans.items():
        named, starts, ends = np.array(listed).T
        commands = _commands_of(trace, process)
        first, last = commands["called"].searchsorted((starts, ends))
        launches = np.append(0, np.cumsum(commands["kind"] == Kind.LAUNCH))
        busy = np.append(0, np.cumsum(commands["duration"] * commands["timed"]))
        columns = (
            np.ones(len(named)),
            ends - starts,
            *(s[last] - s[first] for s in (launches, busy)),
        )
        np.add.at(sums, named, np.column_stack(columns))
    totals = [
        RangeTotal(name, int(count), host / _NANOSECONDS, int(launched), device / _NANOSECONDS)
        for name, (count, host, launched, device) in zip(numbers, sums.tolist(), strict=True)
    ]
    return sorted(totals, key=lambda total: -total.seconds)


def _commands_of(trace: Trace, process: Process) -> Table:
    """Return the commands of all threads, since PyTorch runs a backward pass in another one."""
    queues = [queue.number - 1 for queue in trace.queues if queue.process is process]
    commands = trace.commands[np.isin(trace.commands["queue"], queues)]
    return commands[np.argsort(commands["called"])]
