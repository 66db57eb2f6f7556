"""Builds the model from a record file, with array operations wherever order does not matter."""

import os
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from syncd.opencl.clock import MILLION, Bracket, ClockFit, InconsistentBracketsError, fit_clock
from syncd.tools.trace.findings import Fault
from syncd.tools.trace.model import COMMAND, Device, Failure, Launch, Trace
from syncd.tools.trace.records import (
    Flag,
    Kind,
    RecordFile,
    Run,
    Stop,
    Table,
    is_call,
    is_command,
    rows,
)
from syncd.tools.trace.replay import Replay
from syncd.tools.trace.sites import resolve_sites
from syncd.util.text import format_size

_MAX_FAILED_EXECUTIONS = 1000
# Columns of the commands, and the fields of their records.
_COPIED = {
    "kind": "kind",
    "call": "call",
    "thread": "thread",
    "flags": "flags",
    "amount": "c",
    "shape": "d",
    "called": "start",
    "returned": "end",
}

_MAX_BRACKETS = 256
_MAX_TICK_NS = 10**9
# A larger timestamp means that the file is damaged.
_MAX_TIMESTAMP = 2**62

# When the call began, the device's QUEUED timestamp, when the call returned, and when the host
# saw the command complete.
_Sample = tuple[int, int, int, int]


def read_trace(records: RecordFile, run: Run) -> tuple[Trace, dict[Fault, int]]:
    """Return the model of the run, and the faults in its data flow."""
    trace = Trace(run, notes=list(run.notes))
    replay = Replay(records, trace)
    # An upper bound, even if a process that outlives the run is still finishing a record.
    room = sum(np.count_nonzero(_may_be_command(chunk)) for _, chunk in records.chunks())
    commands, count = np.zeros(room, COMMAND), 0
    replayed = np.array(list(replay.handlers))
    for first_slot, chunk in records.chunks():
        replay.take(rows(first_slot, chunk, np.isin(chunk["kind"], replayed)))
        count += _copy_commands(first_slot, chunk, commands[count:])
        _add_executions(trace, chunk[chunk["kind"] == Kind.EXECUTION], commands[:count])
        _count_calls(trace, first_slot, chunk)
    trace.commands = commands[:count]
    trace.commands["queue"], trace.commands["subject"] = replay.queues, replay.subjects
    trace.waits = np.array(replay.waits).reshape(-1, 2)
    trace.accesses = np.array(replay.accesses).reshape(-1, 2)
    trace.awaited = np.array(replay.awaited)
    if trace.ranges:
        trace.origin_ns = min(trace.ranges[0].start, trace.origin_ns or trace.ranges[0].start)
    _add_failed_executions(trace)
    _drop_unused_cuda_processes(trace)
    trace.notes += sorted({each.missing_queries or "" for each in trace.processes.values()} - {""})
    move_onto_host_clock(trace)
    _note_early_stop(trace, records)
    if run.sites is None:
        trace.run = run.model_copy(update={"sites": resolve_sites(trace.stacks)})
    return trace, replay.dataflow.faults


def note_running_processes(trace: Trace) -> None:
    """Call this just after a run. The notes go into the run too, so that kept records have them."""
    notes = [
        f"{each.name} (process {each.pid}) outlived the command, and its later work is not traced"
        for each in trace.processes.values()
        if not each.exited and os.access(f"/proc/{each.pid}/exe", os.F_OK)
    ]
    trace.notes += notes
    trace.run = trace.run.model_copy(update={"notes": trace.run.notes + notes})


def _may_be_command(chunk: Table) -> NDArray[np.bool_]:
    return np.asarray(is_command(chunk) | (chunk["kind"] == 0))


def _copy_commands(first_slot: int, chunk: Table, commands: Table) -> int:
    places = np.flatnonzero(is_command(chunk))
    for column, source in _COPIED.items():
        commands[column][: len(places)] = chunk[source][places]
    commands["slot"][: len(places)] = places + first_slot
    return len(places)


def _add_executions(trace: Trace, executions: Table, commands: Table) -> None:
    if not len(executions) or not len(commands):
        return
    slots = executions["a"].astype(np.int64)
    # Searching copies the column, so only the part that these executions refer to is searched.
    recent = commands[min(bisect_left(commands["slot"], slots.min()), len(commands) - 1) :]
    places = np.minimum(np.searchsorted(recent["slot"], slots), len(recent) - 1)
    known = recent["slot"][places] == slots
    places, executions = places[known], executions[known]
    start, end, failed = executions["start"], executions["end"], executions["status"] != 0
    recent["timed"][places] = ~failed & (start > 0) & (end >= start)
    recent["status"][places] = executions["status"]
    recent["start"][places], recent["end"][places] = start, end
    recent["queued"][places] = executions["b"]
    recent["seen"][places] = np.maximum(executions["c"].astype(np.int64), 1)
    calls, statuses = recent["call"][places[failed]], executions["status"][failed]
    trace.failures.update(zip(calls.tolist(), statuses.tolist(), strict=True))


def _add_failed_executions(trace: Trace) -> None:
    """Add the launches that the driver accepted, and that then failed on the device."""
    commands = trace.commands
    places = np.flatnonzero((commands["status"] != 0) & (commands["kind"] == Kind.LAUNCH))
    failed = commands[places[:_MAX_FAILED_EXECUTIONS]]
    for call, status, subject, slot, shape in failed[
        ["call", "status", "subject", "slot", "shape"]
    ].tolist():
        binding = trace.bindings[subject]
        launch = Launch(binding, slot, shape)
        trace.failure_details.append(Failure(call, status, kernel=binding.kernel, launch=launch))


def _count_calls(trace: Trace, first_slot: int, chunk: Table) -> None:
    chosen = is_call(chunk)
    calls = chunk[chosen]
    if not len(calls):
        return
    counts = np.bincount(calls["call"])
    spent = np.bincount(calls["call"], np.maximum(calls["end"] - calls["start"], 0))
    for call in np.flatnonzero(counts).tolist():
        trace.call_counts[call] += int(counts[call])
        trace.call_nanoseconds[call] += int(spent[call])
    failed = calls[calls["status"] != 0]
    is_probe = failed["flags"] & Flag.PROBE != 0
    trace.failures.update(failed[~is_probe][["call", "status"]].tolist())
    trace.probes.update(failed[is_probe][["call", "status", "a"]].tolist())
    trace.origin_ns = trace.origin_ns or int(calls["start"][0])
    _note_last_calls(trace, first_slot, chunk, chosen)


def _note_last_calls(trace: Trace, first_slot: int, chunk: Table, calls: NDArray[np.bool_]) -> None:
    places = np.flatnonzero(calls)[::-1]
    _, latest = np.unique(chunk["thread"][places], return_index=True)
    wanted = calls & (chunk["end"] == 0)
    wanted[places[latest]] = True
    for record in rows(first_slot, chunk, wanted):
        thread = trace.threads.get(record.thread)
        # Prefer a call that never returned to the later calls that its callbacks made.
        if thread and (not record.end or not thread.last_call or thread.last_call.end):
            thread.last_call = record


def _drop_unused_cuda_processes(trace: Trace) -> None:
    """Drop processes that made no CUDA call: NVIDIA's OpenCL driver loads our CUDA library too."""
    callers = {thread.process for thread in trace.threads.values() if thread.last_call}
    callers |= {trace.threads[each.thread].process for each in trace.ranges}
    trace.processes = {
        number: process
        for number, process in trace.processes.items()
        if process in callers or not process.is_cuda
    }


def _note_early_stop(trace: Trace, records: RecordFile) -> None:
    causes = {
        Stop.LIMIT: f"at the limit of {format_size(records.max_bytes)} (--max-size)",
        Stop.NO_SPACE: "when its file could not grow (set TMPDIR to a folder with more room)",
    }
    for stop, cause in causes.items():
        if records.stopped == stop:
            trace.is_truncated = True
            trace.notes.append(f"recording stopped {cause}; this covers only the start of the run")


def move_onto_host_clock(trace: Trace) -> None:
    """Convert the devices' times.

    A command's QUEUED timestamp is taken during the call that enqueues it. Each command therefore
    bounds the offset between the two clocks (a "bracket"), as the markers of `syncctl clock` do.
    """
    commands = trace.commands
    commands["duration"] = (commands["end"] - commands["start"]) * commands["timed"]
    # CUDA needs no conversion, because CUPTI takes its timestamps from the host's clock.
    queues = [queue for queue in trace.queues if not queue.process.is_cuda]
    for device in dict.fromkeys(queue.device for queue in queues):
        indexes = [queue.number - 1 for queue in queues if queue.device is device]
        places = np.flatnonzero(commands["timed"] & np.isin(commands["queue"], indexes))
        if len(places) > 1 and not np.ptp(commands["start"][places]):
            # Some drivers give every command the same placeholders.
            commands["timed"][places] = commands["duration"][places] = 0
            trace.notes.append(f"the timestamps of {device.name} never change, so none is used")
        elif len(places):
            _convert_times(device, commands, places)
    # Within the fit's error, a command can seem to start before it was enqueued.
    commands["start"] = np.maximum(commands["start"], commands["called"])
    commands["end"] = np.maximum(commands["end"], commands["start"])


def _convert_times(device: Device, commands: Table, places: NDArray[np.intp]) -> None:
    markers = [(each.start, each.b, each.end, each.c) for each in device.markers]
    samples = sorted(filter(_is_usable, markers + _narrowest_brackets(commands, places)))
    fits = list(_fit_in_pieces(samples, min(max(device.tick_ns, 1), _MAX_TICK_NS)))
    if not fits:
        commands["start"][places] = commands["called"][places]
        commands["end"][places] = commands["called"][places] + commands["duration"][places]
        return
    pieces = np.searchsorted([since for since, _ in fits[1:]], commands["called"][places], "right")
    device.clock_error_ns = 0
    for piece, (_, fit) in enumerate(fits):
        chosen = places[pieces == piece]
        if not len(chosen):
            continue
        extremes = commands["start"][chosen].min(), commands["end"][chosen].max()
        device.clock_error_ns = max(
            device.clock_error_ns, *map(fit.error_at_ns, map(int, extremes))
        )
        for column in ("start", "end"):
            elapsed = commands[column][chosen] - fit.device_ns
            gained = elapsed * (fit.drift_ppm / (MILLION + fit.drift_ppm))
            commands[column][chosen] = fit.host_ns + elapsed - np.rint(gained).astype(np.int64)


def _is_usable(sample: _Sample) -> bool:
    called, queued, returned, seen = sample
    return (
        0 < queued < _MAX_TIMESTAMP
        and 0 < called <= min(returned, seen)
        and max(sample) < _MAX_TIMESTAMP
    )


def _narrowest_brackets(commands: Table, places: NDArray[np.intp]) -> list[_Sample]:
    """Split the run into sections, and return the narrowest bracket of each."""
    samples: list[_Sample] = []
    for section in np.array_split(places, min(len(places), _MAX_BRACKETS)):
        widths = commands["returned"][section] - commands["called"][section]
        best = commands[section[np.argmin(widths.astype(np.uint64))]]
        samples.append(best[["called", "queued", "returned", "seen"]].item())
    return samples


def _fit_in_pieces(samples: list[_Sample], tick_ns: int) -> Iterator[tuple[int, ClockFit]]:
    """Yield each fit with the host time at which it starts. A clock that jumps needs several."""
    if not samples:
        return
    tight = [Bracket(called, queued, returned) for called, queued, returned, _ in samples]
    # Some drivers take the QUEUED timestamp only after the call has returned.
    loose = [Bracket(called, queued, max(ends)) for called, queued, *ends in samples]
    for brackets in (tight, loose):
        try:
            fit = fit_clock(brackets, tick_ns)
        except InconsistentBracketsError:
            continue
        yield samples[0][0], fit
        return
    if middle := len(samples) // 2:
        yield from _fit_in_pieces(samples[:middle], tick_ns)
        yield from _fit_in_pieces(samples[middle:], tick_ns)
