"""The model of a traced run. Objects are numbered from 1, since drivers reuse their handles."""

import sys
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from syncd.tools.trace.records import Direction, Flag, Kind, Run, Table, TraceRecord
from syncd.tools.trace.signatures import Parameter, Signature
from syncd.util.text import format_size

# Added to the size of an argument that has no value: local memory, or a null buffer.
NO_VALUE = 1 << 63
_WORD_BYTES = 8
_WORD_SIZES = (1, 2, 3, 4, _WORD_BYTES)

# One row for each command that a queue accepted, in the order of their calls.
COMMAND = np.dtype(
    [("kind", "u1"), ("timed", "?"), ("call", "u2"), ("thread", "u4"), ("flags", "u4")]
    # The subject is the index of a launch's binding, or a transfer's direction.
    + [(name, "i4") for name in ("queue", "subject")]
    # The amount counts work-items or bytes.
    + [(name, "i8") for name in ("slot", "amount", "called", "returned")]
    # By the device's clock. `start` and `end` are then moved onto the host's.
    + [(name, "i8") for name in ("queued", "start", "end", "duration")]
    # When the host learnt that it was complete, and the error if it failed on the device.
    + [("seen", "i8"), ("status", "i4")]
    # A key of `Trace.shapes`, for a launch.
    + [("shape", "u8")]
)


class Axis(NamedTuple):
    global_size: int
    local_size: int  # 0 if the driver chooses it.
    offset: int


class Shape(NamedTuple):
    global_size: list[int]
    local_size: list[int] | None
    offset: list[int]

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "Shape":
        global_size, local_size, offset = map(list, zip(*axes, strict=True))
        return cls(global_size, local_size if any(local_size) else None, offset)

    @property
    def grid(self) -> list[int]:
        """The number of blocks on each axis, in CUDA's terms."""
        blocks = self.local_size or [0] * len(self.global_size)
        return [size // max(block, 1) for size, block in zip(self.global_size, blocks, strict=True)]

    def describe(self, is_cuda: bool) -> str:
        if is_cuda:
            return f"grid {format_sizes(self.grid)}, block {format_sizes(self.local_size or [0])}"
        text = f"global {format_sizes(self.global_size)}, local {format_sizes(self.local_size)}"
        return f"{text}, offset {','.join(map(str, self.offset))}" if any(self.offset) else text


def format_sizes(sizes: Sequence[int] | None) -> str:
    return "x".join(map(str, sizes)) if sizes else "auto"


def format_scalar(parameter: Parameter, size: int, value: bytes | None) -> str:
    """`value` is None if the program passed none, and empty if it was too long to record."""
    if value is None:
        is_null = size == _WORD_BYTES and not parameter.is_local
        return "NULL" if is_null else f"{format_size(size)} of local memory"
    if not value:
        return f"{size} bytes"
    element = parameter.element
    if parameter.is_pointer and not any(value):
        return "NULL"
    if parameter.is_pointer or element is None or element.size != size:
        if size not in _WORD_SIZES:
            return f"bytes {value.hex()}"
        return f"{int.from_bytes(value, sys.byteorder):#x}"
    numbers = [str(each) for each in np.frombuffer(value, element.dtype)[: element.width]]
    return numbers[0] if element.width == 1 else f"({', '.join(numbers)})"


class ScalarHistory:
    """Each value that a kernel's scalar arguments were set to. Launches look theirs up by slot."""

    __slots__ = ("_changes",)

    def __init__(self) -> None:
        # For each position, triples of slot, word and size.
        self._changes: dict[int, array[int]] = {}

    def set(self, position: int, slot: int, word: int, size: int) -> None:
        changes = self._changes.get(position) or self._changes.setdefault(position, array("Q"))
        changes.extend((slot, word, size))

    def copy_from(self, original: "ScalarHistory") -> None:
        self._changes = {position: each[-3:] for position, each in original._changes.items()}

    def at(
        self, slot: int, vectors: Mapping[int, bytes]
    ) -> Iterator[tuple[int, int, bytes | None]]:
        """Yield the position, size and bytes of each argument. `vectors` holds the long values."""
        for position, changes in self._changes.items():
            count = bisect_left(range(0, len(changes), 3), slot, key=changes.__getitem__)
            if not count:
                continue
            word, size = changes[3 * count - 2 : 3 * count]
            if size & NO_VALUE:
                yield position, size - NO_VALUE, None
            elif size in _WORD_SIZES:
                width = max(size, 4)
                yield position, size, (word % 256**width).to_bytes(width, sys.byteorder)[:size]
            elif size:
                yield position, size, vectors.get(word, b"")[:size]


@dataclass(eq=False)
class Process:
    """One program's use of one API, up to its exit or its exec."""

    pid: int = 0
    name: str = ""
    is_cuda: bool = False
    exited: bool = False  # Its exit handlers ran, so whatever it still holds has leaked.
    has_untraced_work: bool = False
    missing_queries: str | None = None  # The note that says which of them were not recorded.


@dataclass(eq=False)
class Thread:
    process: Process
    id: int = 0
    name: str = ""
    last_call: TraceRecord | None = None


@dataclass(eq=False)
class Device:
    """A device in one process. `name` and `identity` match it across processes."""

    name: str = "unknown device"
    type: str = "Device"
    identity: int = 0
    tick_ns: int = 1
    markers: list[TraceRecord] = field(default_factory=list)
    clock_error_ns: int | None = None


@dataclass(eq=False, slots=True)
class Resource:
    number: int
    process: Process
    site: int = 0
    references: int = 1

    @property
    def released(self) -> bool:
        return self.references <= 0


@dataclass(eq=False, slots=True)
class Queue(Resource):
    device: Device = field(default_factory=Device)
    out_of_order: bool = False
    finishes: int = 0
    finished_before_slot: int = 0
    waits_for_host: bool = False  # It waited on a user event, so its work may be delayed.


@dataclass(eq=False, slots=True)
class Program(Resource):
    source: str = ""


@dataclass(eq=False, slots=True)
class Buffer(Resource):
    size: int = 0
    flags: int = 0
    parent: "Buffer | None" = None
    offset: int = 0  # Within the root.
    used: bool = False

    @property
    def root(self) -> "Buffer":
        return self.parent or self

    @property
    def label(self) -> str:
        return f"{'image' if self.flags & Flag.IMAGE else 'buffer'} {self.number}"


@dataclass(eq=False, slots=True)
class Kernel(Resource):
    name: str = "unknown kernel"
    program: Program | None = None
    signature: Signature = field(default_factory=Signature)


class Argument(NamedTuple):
    """A buffer passed to a kernel, and what the kernel is allowed to do with it."""

    position: int
    buffer: Buffer
    parameter: Parameter
    reads: bool
    writes: bool


@dataclass(eq=False, slots=True)
class Binding:
    """A kernel and the buffers that are passed to it. Many launches share one."""

    index: int
    kernel: Kernel
    arguments: tuple[Argument, ...]
    scalars: ScalarHistory = field(default_factory=ScalarHistory)


class Launch(NamedTuple):
    binding: Binding
    slot: int
    shape: int


class Range(NamedTuple):
    """A range or a mark from NVTX."""

    name: str
    thread: int
    start: int
    end: int  # 0 if the program never ended it.
    is_nested: bool
    is_mark: bool


class DumpedArgument(NamedTuple):
    kernel: Kernel
    number: int  # Of the launch.
    argument: Argument
    offset: int  # In the file of copies.
    size: int
    status: int


class SkippedDump(NamedTuple):
    kernel: str
    number: int  # Of the launch.
    limit: str
    end: int  # The size that the file of copies would have needed.


@dataclass(slots=True)
class Failure:
    """A call that failed, with whatever helps to explain it."""

    call: int = 0
    status: int = 0
    site: int = 0
    query: int = 0
    kernel: Kernel | None = None
    argument: int | None = None
    launch: Launch | None = None
    log: str | None = None


@dataclass(frozen=True)
class Driver:
    name: str
    version: str
    library: str


@dataclass
class Trace:
    run: Run
    notes: list[str] = field(default_factory=list)
    is_truncated: bool = False
    drivers: list[Driver] = field(default_factory=list)
    processes: dict[int, Process] = field(default_factory=dict)
    threads: dict[int, Thread] = field(default_factory=dict)
    queues: list[Queue] = field(default_factory=list)
    programs: list[Program] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    bindings: list[Binding] = field(default_factory=list)
    commands: Table = field(default_factory=lambda: np.zeros(0, COMMAND))
    events: int = 0
    # Pairs of slots: a command or a wait, and a command that it waits for (0: a user event).
    waits: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    # Pairs of a transfer's slot and a buffer's number, negated if the buffer is written.
    accesses: NDArray[np.int64] = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    # The slots of commands that the program waited for to their end.
    awaited: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    stacks: dict[int, str] = field(default_factory=dict)
    call_names: dict[int, str] = field(default_factory=dict)
    error_names: dict[tuple[int, int], str] = field(default_factory=dict)
    call_counts: Counter[int] = field(default_factory=Counter)
    call_nanoseconds: Counter[int] = field(default_factory=Counter)
    failures: Counter[tuple[int, int]] = field(default_factory=Counter)
    failure_details: list[Failure] = field(default_factory=list)
    # Calls whose error only answered a question, by call, status and query.
    probes: Counter[tuple[int, int, int]] = field(default_factory=Counter)
    shapes: dict[int, tuple[Axis, ...]] = field(default_factory=dict)
    vectors: dict[int, bytes] = field(default_factory=dict)  # Long scalar arguments, by hash.
    dumped: list[DumpedArgument] = field(default_factory=list)
    skipped_dumps: list[SkippedDump] = field(default_factory=list)
    ranges: list[Range] = field(default_factory=list)
    origin_ns: int = 0

    def last_ns(self) -> int:
        """The time of the last thing that is known to have happened."""
        calls = [each.last_call for each in self.threads.values() if each.last_call]
        return max(
            int(self.commands["end"].max(initial=0)),
            max((max(each.start, each.end) for each in calls), default=0),
            max((max(each.start, each.end) for each in self.ranges), default=0),
        )

    def shape(self, key: int) -> Shape | None:
        return Shape.of(self.shapes[key]) if key in self.shapes else None

    def argument_values(self, binding: Binding, slot: int) -> dict[int, str]:
        """The scalars and buffers that were passed to the launch in this slot, by position."""
        values = {
            position: format_scalar(binding.kernel.signature.parameter(position), size, value)
            for position, size, value in binding.scalars.at(slot, self.vectors)
        }
        # A CUDA argument can be a structure that points into several buffers.
        buffers: dict[int, list[str]] = {}
        for each in binding.arguments:
            buffers.setdefault(each.position, []).append(each.buffer.label)
        values |= {position: ", ".join(labels) for position, labels in buffers.items()}
        return dict(sorted(values.items()))

    def call_name(self, call: int) -> str:
        return self.call_names.get(call, "unknown call")

    def error_name(self, call: int, status: int) -> str:
        return self.error_names.get((call, status)) or f"error {status}"

    def is_python_site(self, site: int) -> bool:
        return self.stacks.get(site, "").startswith("python")

    def place_of(self, resource: Resource | Failure) -> str | None:
        site = (self.run.sites or {}).get(resource.site)
        return site.place if site else None

    def queue_name(self, queue: Queue) -> str:
        return f"{queue.device.type} queue {queue.number} on {self.run.host}"

    def command_name(self, kind: int, call: int, subject: int) -> str:
        if kind == Kind.LAUNCH:
            return self.bindings[subject].kernel.name
        if kind == Kind.TRANSFER:
            return Direction(subject).name.lower().replace("_", " ")
        return self.call_name(call)
