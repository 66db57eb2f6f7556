"""The mistakes with buffers that a program's calls and flags prove.

The records say what a kernel may do with a buffer, but not what it did. So a bad read or a lost
result is reported only for a transfer, and only if no behaviour of the kernels could excuse it.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from syncd.tools.trace.model import Binding, Buffer, Trace
from syncd.tools.trace.records import Flag
from syncd.util.text import format_size

# The limit is for one buffer, since every access searches them all.
_MAX_UNREAD_RESULTS = 64


class Fault(NamedTuple):
    kind: Literal["never-used", "never-released", "read-before-written", "result-overwritten"]
    buffer: Buffer
    message: str


@dataclass(eq=False, slots=True)
class _Contents:
    """What is known of the contents of a buffer and its sub-buffers."""

    # The edges of the ranges that may have been written: start, end, start, end...
    written: list[int] = field(default_factory=list)
    unread_results: dict[tuple[int, int], str] = field(default_factory=dict)  # Kernels' names.
    is_tracked: bool = True

    def has_written(self, start: int, end: int) -> bool:
        edge = bisect_right(self.written, start)
        return edge % 2 == 1 or (edge < len(self.written) and self.written[edge] < end)

    def read(self, start: int, end: int) -> None:
        for first, last in list(self.unread_results):
            if first < end and start < last:
                del self.unread_results[first, last]

    def write(self, start: int, end: int) -> None:
        first, last = bisect_left(self.written, start), bisect_right(self.written, end)
        self.written[first:last] = [start] * (1 - first % 2) + [end] * (1 - last % 2)


class Dataflow:
    def __init__(self) -> None:
        self._contents: dict[Buffer, _Contents] = {}
        self._faults: Counter[Fault] = Counter()
        self._latest_binding: Binding | None = None  # None once a transfer has followed it.

    @property
    def faults(self) -> dict[Fault, int]:
        """Each fault, and how often it happened."""
        return {
            fault: count
            for fault, count in self._faults.items()
            if self._contents_of(fault.buffer).is_tracked
        }

    def stop_tracking(self, buffer: Buffer) -> None:
        """Report no faults for this buffer, because the records miss some of its accesses."""
        buffer.used = buffer.root.used = True
        self._contents_of(buffer).is_tracked = False

    def assume_written(self, buffer: Buffer) -> None:
        self._contents_of(buffer).write(buffer.offset, buffer.offset + buffer.size)

    def transfer(self, call: str, buffer: Buffer, flags: int, offset: int, size: int) -> None:
        buffer.used = buffer.root.used = True
        self._latest_binding = None
        contents = self._contents_of(buffer)
        start, end = buffer.offset + offset, buffer.offset + min(offset + size, buffer.size)
        if start >= end:
            return
        if flags & Flag.READS:
            if not (flags & Flag.WRITES or contents.has_written(start, end)):
                message = f"read by {call} before anything wrote it"
                self._faults[Fault("read-before-written", buffer, message)] += 1
            contents.read(start, end)
        if flags & Flag.WRITES:
            if not flags & Flag.INEXACT:
                self._overwrite(call, buffer, start, end)
            contents.write(start, end)

    def launch(self, binding: Binding) -> None:
        # Launches come in millions, and one that repeats the latest changes nothing.
        if binding is self._latest_binding:
            return
        self._latest_binding = binding
        for argument in binding.arguments:
            buffer = argument.buffer
            # Drivers do not enforce a buffer's flags, and programs such as hashcat rely on that.
            if argument.parameter.may_read:
                self._contents_of(buffer).read(buffer.offset, buffer.offset + buffer.size)
            if argument.parameter.may_write:
                self.assume_written(buffer)
        if output := _only_output(binding):
            results = self._contents_of(output).unread_results
            if len(results) < _MAX_UNREAD_RESULTS:
                results[output.offset, output.offset + output.size] = binding.kernel.name

    def _overwrite(self, call: str, buffer: Buffer, start: int, end: int) -> None:
        results = self._contents_of(buffer).unread_results
        for first, last in list(results):
            if start <= first and last <= end:
                kernel = results.pop((first, last))
                message = f"the result of {kernel} was overwritten by {call} before anyone read it"
                self._faults[Fault("result-overwritten", buffer, message)] += 1

    def _contents_of(self, buffer: Buffer) -> _Contents:
        root = buffer.root
        contents = self._contents.get(root)
        if contents is None:
            contents = self._contents[root] = _Contents(is_tracked=not root.flags & Flag.SHARED)
            if root.flags & Flag.FILLED:
                contents.write(0, root.size)
        return contents


def _only_output(binding: Binding) -> Buffer | None:
    """Return the buffer that holds all that the launch can have done, if there is one."""
    # A kernel that works with addresses may write to host memory or a global variable too.
    has_addresses = any(each.buffer.flags & Flag.ADDRESS for each in binding.arguments)
    if has_addresses or binding.kernel.signature.may_print:
        return None
    outputs = [each for each in binding.arguments if each.parameter.may_write]
    return outputs[0].buffer if len(outputs) == 1 and outputs[0].writes else None


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    buffers: list[int]
    site: str | None
    count: int


def list_findings(trace: Trace, faults: Mapping[Fault, int]) -> list[Finding]:
    groups: dict[tuple[str, str, str | None], Counter[Buffer]] = defaultdict(Counter)
    for (kind, buffer, problem), count in _all_faults(trace, faults):
        if _is_made_by_program(trace, buffer):
            groups[kind, problem, trace.place_of(buffer)][buffer] += count
    return [
        Finding(
            kind,
            f"{_name(list(counts), site)}: {problem}{_repeats(counts)}",
            [buffer.number for buffer in counts],
            site,
            counts.total(),
        )
        for (kind, problem, site), counts in groups.items()
    ]


def _all_faults(trace: Trace, faults: Mapping[Fault, int]) -> Iterator[tuple[Fault, int]]:
    for fault, count in faults.items():
        if not fault.buffer.process.has_untraced_work:
            yield fault, count
    # A killed process might still have used and released its buffers.
    ended = [each for each in trace.buffers if each.process.exited and not trace.is_truncated]
    for buffer in ended:
        if not buffer.used and not buffer.process.has_untraced_work:
            yield Fault("never-used", buffer, "not passed to any launch or transfer that ran"), 1
    for buffer in ended:
        # Python need not free its objects at exit.
        if not buffer.released and not trace.is_python_site(buffer.site):
            yield Fault("never-released", buffer, "never released"), 1


def _is_made_by_program(trace: Trace, buffer: Buffer) -> bool:
    """Leave out the memory pools of CUDA libraries, which are kept on purpose."""
    site = (trace.run.sites or {}).get(buffer.site)
    return not buffer.process.is_cuda or bool(site and site.in_program)


def _name(buffers: list[Buffer], site: str | None) -> str:
    others = f" and {len(buffers) - 1:,} more" if len(buffers) > 1 else ""
    size = format_size(sum(buffer.size for buffer in buffers))
    return f"{buffers[0].label}{others} ({size}{f', made at {site}' if site else ''})"


def _repeats(counts: Counter[Buffer]) -> str:
    return f", {counts.total():,} times" if counts.total() > len(counts) else ""
