"""Moves device times onto the host's clock.

A command's QUEUED timestamp is taken during the call that enqueues it. Each command therefore
bounds the offset between the two clocks (a "bracket"), as the markers of `syncctl clock` do.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from syncd.opencl.clock.fit import MILLION, Bracket, ClockFit, InconsistentBracketsError, fit_clock
from syncd.trace.model import Device, Trace
from syncd.trace.records import Table

_MAX_BRACKETS = 256
_MAX_TICK_NS = 10**9
# A larger timestamp means that the file is damaged.
_MAX_TIMESTAMP = 2**62

# When the call began, the device's QUEUED timestamp, when the call returned, and when the host
# saw the command complete.
_Sample = tuple[int, int, int, int]


def move_onto_host_clock(trace: Trace) -> None:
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
            _convert(device, commands, places)
    # Within the fit's error, a command can seem to start before it was enqueued.
    commands["start"] = np.maximum(commands["start"], commands["called"])
    commands["end"] = np.maximum(commands["end"], commands["start"])


def _convert(device: Device, commands: Table, places: NDArray[np.intp]) -> None:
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
