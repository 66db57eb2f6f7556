"""The tests of global, local and private memory: bandwidth and latency."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from syncd.tools.bench.harness import (
    Array,
    Harness,
    Kernels,
    Macros,
    Trial,
    check,
    run_trials,
    sweep_sizes,
    vector_type,
)
from syncd.tools.bench.plan import MAX_PRIVATE_SIZE, WIDTHS

FLOAT_BYTES = 4
VECTORS_PER_ROUND = 4
# Bytes that each work-item reads from global memory. On a GPU this is small, so that the running
# work-groups read adjacent addresses and none finds another's data in a cache.
GPU_ITEM_BYTES = 128
CPU_ITEM_BYTES = 2**18
GPU_ROUNDS_UNROLLED = 4
SMALL_MEMORY_ROUNDS = 1024
PRIVATE_GROUP_SIZE = 64
# A size past this is certainly in no cache, so the memory's own limit applies.
UNCACHED_BYTES = 2**29
_PATTERN_FLOATS = 2**20 + 16
_LARGEST_VALUE = 3
# A work-item adds up in a float, which holds every whole number only up to 2**24.
_MOST_EXACT_ROUNDS = 2**24 // (VECTORS_PER_ROUND * (_LARGEST_VALUE + 1))

# Each link gets its own cache line. No device has longer lines than this.
LINK_BYTES = 128
FEWEST_LOADS = 4096
# A longer ring fits in no cache, so it needs no warm-up.
MOST_WARM_UP_LOADS = 2**19
_SPACING = LINK_BYTES // 4


@dataclass(frozen=True)
class Layout:
    """How a kernel divides `size` bytes into tiles."""

    space: str
    size: int
    width: int
    sharers: int
    """The work-items that share a tile."""
    rounds: int
    streams: int
    """The parts of the memory that are read side by side: 1 or 4."""

    @property
    def tile_floats(self) -> int:
        return self.sharers * VECTORS_PER_ROUND * self.width

    @property
    def tiles(self) -> int:
        return self.size // (self.tile_floats * FLOAT_BYTES)

    @property
    def floats(self) -> int:
        return self.tiles * self.tile_floats

    def arguments(self) -> tuple[np.uint32, np.uint32]:
        return np.uint32(self.floats // self.width), np.uint32(self.rounds)

    def macros(self) -> Macros:
        length = {"LENGTH": self.floats // self.width} if self.space == "private" else {}
        return {
            f"IN_{self.space.upper()}": 1,
            "WIDTH": self.width,
            "SHARERS": self.sharers,
            "STREAMS": self.streams,
        } | length


def measure_bandwidth(harness: Harness) -> None:
    """The bandwidth of each memory, over sizes and vector widths."""
    _Bandwidth(harness).measure()


class _Bandwidth:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        # Small whole numbers add up exactly in any order.
        pattern = np.random.default_rng().integers(_LARGEST_VALUE + 1, size=_PATTERN_FLOATS)
        self._source = harness.upload(pattern.astype(np.float32))
        self._running_totals = np.cumsum(np.insert(pattern, 0, 0))
        self._last_written = _LARGEST_VALUE

    def measure(self) -> None:
        harness = self._harness
        layouts = [
            self._layout(space, *case) for space in harness.spaces for case in self._cases(space)
        ]
        unrolling = {"ROUNDS_UNROLLED": 1 if harness.is_cpu else GPU_ROUNDS_UNROLLED}
        built = harness.build("bandwidth", [{**layout.macros(), **unrolling} for layout in layouts])
        data = self._filled(max(layout.size for layout in layouts))
        cases = list(zip(layouts, built, strict=True))
        for layout, kernels in cases:
            self._read(kernels, data, layout)
        # Writing destroys the pattern, so it comes last.
        writes = [(layout, kernels) for layout, kernels in cases if layout.space == "global"]
        if writes and not (harness.plan.sizes or harness.plan.widths):
            writes = [max(writes, key=lambda case: case[0].size)]
        for layout, kernels in writes:
            self._write(kernels, data, layout)

    def _cases(self, space: str) -> list[tuple[int, int]]:
        """Sizes and widths: every size at one width, then every width at the largest size."""
        harness = self._harness
        sizes = harness.sizes(space, sweep_sizes(space, 2**28 if harness.is_cpu else 2**30))
        if harness.plan.widths:
            return [(size, width) for width in harness.plan.widths for size in sizes]
        native = harness.device.native_vector_width_float
        usual = native if native in (8, 16) else 4
        others = [(max(sizes), width) for width in WIDTHS if width != usual]
        return [(size, usual) for size in sizes] + others

    def _filled(self, size: int) -> cl.Buffer:
        data = self._harness.allocate(size)
        for offset in range(0, size, self._source.size):
            count = min(self._source.size, size - offset)
            cl.enqueue_copy(
                self._harness.queue, data, self._source, byte_count=count, dst_offset=offset
            )
        return data

    def _layout(self, space: str, size: int, width: int) -> Layout:
        harness, round_bytes = self._harness, VECTORS_PER_ROUND * width * FLOAT_BYTES
        sharers = 1 if space == "private" else harness.usual_group_size
        # At most a sixteenth of the size is left outside whole tiles.
        while sharers > 1 and size % (sharers * round_bytes) > size // 16:
            sharers //= 2
        if space == "global":
            rounds = math.ceil((CPU_ITEM_BYTES if harness.is_cpu else GPU_ITEM_BYTES) / round_bytes)
        else:
            # Filling the memory must be a small part of the time.
            rounds = max(SMALL_MEMORY_ROUNDS, 64 * size // (sharers * round_bytes))
            rounds = min(rounds, _MOST_EXACT_ROUNDS)
        # A Xeon's prefetcher follows a single stream at only 0.7 of the core's bandwidth.
        streams = VECTORS_PER_ROUND if space == "global" and harness.is_cpu else 1
        return Layout(space, size, width, sharers, harness.plan.iterations or rounds, streams)

    def _read(self, kernels: Kernels, data: cl.Buffer, layout: Layout) -> None:
        harness, name = self._harness, f"read_{layout.space}"
        arguments: list[object] = [data, *layout.arguments()]
        group_size = layout.sharers
        if layout.space == "local":
            arguments.append(cl.LocalMemory(layout.floats * FLOAT_BYTES))
        elif layout.space == "private":
            group_size = min(harness.group_size(kernels[name]), PRIVATE_GROUP_SIZE)
        expected_total = partial(self._total_read, layout, group_size)
        groups = self._fewest_groups(layout)
        trial = Trial(
            name, kernels[name], arguments, groups, group_size, layout.rounds, expected_total
        )
        run_trials(harness, trial)
        self._report("read", layout, trial)

    def _write(self, kernels: Kernels, data: cl.Buffer, layout: Layout) -> None:
        harness, name, groups = self._harness, "write_global", self._fewest_groups(layout)
        arguments = [data, *layout.arguments(), self._fresh_value()]
        # This kernel adds nothing to the sums.
        trial = Trial(
            name, kernels[name], arguments, groups, layout.sharers, layout.rounds, lambda _: 0
        )
        run_trials(harness, trial)
        self._check_written(kernels, data, layout)
        # Repeated passes would hide skipped writes, so check a single pass too.
        self._pass_once(kernels[name], data, layout, self._fresh_value())
        self._check_written(kernels, data, layout)
        self._report("write", layout, trial)

    def _fresh_value(self) -> np.float32:
        self._last_written += 1
        return np.float32(self._last_written)

    def _check_written(self, kernels: Kernels, data: cl.Buffer, layout: Layout) -> None:
        """Sum the buffer on the device, which is faster than copying it to the host."""
        self._harness.clear_sums()
        self._pass_once(kernels["read_global"], data, layout)
        in_four = sum(range(self._last_written, self._last_written + VECTORS_PER_ROUND))
        self._harness.check_sums("write_global", layout.floats // VECTORS_PER_ROUND * in_four)

    def _pass_once(self, kernel: cl.Kernel, data: cl.Buffer, layout: Layout, *more: Any) -> None:
        harness, rounds = self._harness, math.gcd(layout.tiles, 1024)
        kernel.set_args(harness.sums, data, *replace(layout, rounds=rounds).arguments(), *more)
        harness.finish(harness.launch(kernel, layout.tiles // rounds, layout.sharers))

    def _fewest_groups(self, layout: Layout) -> int:
        one_pass = math.ceil(layout.tiles / layout.rounds) if layout.space == "global" else 0
        return max(one_pass, self._harness.full_load())

    def _total_read(self, layout: Layout, group_size: int, groups: int) -> int:
        if layout.space == "global":
            return self._total_of_tiles(layout, groups * layout.rounds)
        one_walk = self._total_of_tiles(layout, layout.rounds)
        if layout.space == "local":
            return one_walk * groups
        # Every other work-item adds one to each value in its own copy.
        return (2 * one_walk + layout.rounds * layout.tile_floats) * groups * group_size // 2

    def _total_of_tiles(self, layout: Layout, count: int) -> int:
        """The sum of the first `count` tiles, wrapping round at the end of the buffer."""
        passes, rest = divmod(count, layout.tiles)
        starts = range(0, layout.floats, layout.floats // layout.streams)
        in_each = rest * layout.tile_floats // layout.streams
        last_pass = sum(self._total_before(at + in_each) - self._total_before(at) for at in starts)
        return passes * self._total_before(layout.floats) + last_pass

    def _total_before(self, index: int) -> int:
        copies, rest = divmod(index, _PATTERN_FLOATS)
        return copies * int(self._running_totals[-1]) + int(self._running_totals[rest])

    def _report(self, action: str, layout: Layout, trial: Trial) -> None:
        cached = layout.space == "global" and layout.size < UNCACHED_BYTES
        self._harness.report(
            f"{layout.space} {action}",
            {"type": vector_type("float", layout.width), "size_bytes": layout.size},
            trial.rates(layout.rounds * VECTORS_PER_ROUND * layout.width * FLOAT_BYTES),
            "B/s",
            trial.name,
            limit=None if cached else self._harness.limits.get(layout.space),
        )


def measure_latency(harness: Harness) -> None:
    """The time of one load that waits for the one before it, in each memory."""
    [kernels] = harness.build("latency", [{"PRIVATE_LENGTH": MAX_PRIVATE_SIZE // 4}])
    for space in harness.spaces:
        sizes = harness.sizes(space, sweep_sizes(space, 2**28))
        for order in ("random", "sequential") if space == "global" else ("random",):
            for size in sizes:
                visits = np.arange(size // LINK_BYTES, dtype=np.uint32)
                if order == "random":
                    np.random.default_rng().shuffle(visits)
                chase = _Chase(harness, kernels, space, visits)
                name = f"{space} {order}"
                harness.report(name, {"size_bytes": size}, chase.time_loads(), "s", chase.name)


class _Chase:
    """A ring whose links visit the lines of a buffer in the order of `visits`."""

    def __init__(self, harness: Harness, kernels: Kernels, space: str, visits: Array) -> None:
        self._harness = harness
        self._visits = visits
        self._loads_done = 0
        self.name = f"chase_{space}"
        self._kernel = kernels[self.name]
        self._ring = self._make_ring(kernels["spread_links"])
        self._position = harness.upload(np.array([visits[0] * _SPACING], np.uint32))
        arguments: list[Any] = [np.uint32(0), self._position, self._ring]
        if space != "global":
            arguments += [np.uint32(len(visits) * _SPACING), np.uint32(_SPACING)]
        if space == "local":
            arguments.append(cl.LocalMemory(self._ring.size))
        self._kernel.set_args(*arguments)

    def time_loads(self) -> list[float]:
        harness = self._harness
        if len(self._visits) <= MOST_WARM_UP_LOADS:
            harness.finish(self._follow(len(self._visits)))
        multiple = harness.scale_up(
            lambda multiple: self._follow(multiple * FEWEST_LOADS), most=2**16
        )
        loads = harness.plan.iterations or multiple * FEWEST_LOADS
        # After whole laps, the check could not tell this kernel from one that did nothing.
        if loads % len(self._visits) == 0:
            loads += 1
        return [self._checked_seconds(loads) / loads for _ in range(harness.repeats)]

    def _checked_seconds(self, loads: int) -> float:
        seconds = self._harness.seconds(lambda: self._follow(loads))
        expected = self._visits[self._loads_done % len(self._visits)] * _SPACING
        check(self.name, self._harness.download(self._position, 1)[0] == expected)
        return seconds

    def _make_ring(self, spread_links: cl.Kernel) -> cl.Buffer:
        links = np.empty(len(self._visits), np.uint32)
        links[self._visits] = np.roll(self._visits, -1)
        ring, packed = self._harness.allocate(len(links) * LINK_BYTES), self._harness.upload(links)
        spread_links.set_args(ring, packed, np.uint32(_SPACING))
        self._harness.finish(self._harness.launch(spread_links, len(links), 1))
        return ring

    def _follow(self, loads: int) -> cl.Event:
        self._kernel.set_arg(0, np.uint32(loads))
        self._loads_done += loads
        return self._harness.launch(self._kernel, 1, 1)
