"""Goes through the records in order, and builds the objects, arguments and dependencies."""

import struct
import sys
from array import array
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field

from syncd.tools.trace.findings import Dataflow
from syncd.tools.trace.kernel_names import demangle
from syncd.tools.trace.model import (
    NO_VALUE,
    Argument,
    Axis,
    Binding,
    Buffer,
    Device,
    Driver,
    DumpedArgument,
    Failure,
    Kernel,
    Launch,
    Process,
    Program,
    Queue,
    Range,
    Resource,
    ScalarHistory,
    SkippedDump,
    Thread,
    Trace,
)
from syncd.tools.trace.records import Direction, Flag, Kind, RecordFile, TraceRecord
from syncd.tools.trace.signatures import Signature, cuda_parameters, opencl_signature

# Pairs of a parameter's position and a buffer that it refers to.
BufferArguments = tuple[tuple[int, Buffer], ...]

_DEVICE_TYPES = {1 << 2: "GPU", 1 << 1: "CPU", 1 << 3: "Accelerator"}


class Allocations:
    """The live buffers that are identified by address: CUDA and shared virtual memory."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self.by_start: dict[int, Buffer] = {}
        self.not_escaped: set[Buffer] = set()
        self.since_launch: list[Buffer] = []  # Those that were made after the latest launch.

    def add(self, start: int, buffer: Buffer) -> None:
        if start not in self.by_start:
            insort(self._starts, start)
        self.by_start[start] = buffer
        self.not_escaped.add(buffer)
        self.since_launch.append(buffer)

    def remove(self, start: int) -> Buffer | None:
        if start in self.by_start:
            del self._starts[bisect_right(self._starts, start) - 1]
            self.not_escaped.discard(self.by_start[start])
        return self.by_start.pop(start, None)

    def find(self, address: int) -> tuple[Buffer | None, int]:
        """The buffer that holds the address, and the offset there."""
        place = bisect_right(self._starts, address)
        if place:
            start = self._starts[place - 1]
            if address - start < self.by_start[start].size:
                return self.by_start[start], address - start
        return None, 0


@dataclass(eq=False, slots=True)
class KernelState:
    """A kernel, and the arguments that are set on it now."""

    kernel: Kernel
    values: dict[int, Buffer | int] = field(default_factory=dict)
    binding: Binding | None = None  # None once a buffer among the values has changed.
    known_bindings: dict[BufferArguments, Binding] = field(default_factory=dict)
    scalars: ScalarHistory = field(default_factory=ScalarHistory)

    def copy_arguments(self, original: "KernelState") -> "KernelState":
        self.values.update(original.values)
        self.scalars.copy_from(original.scalars)
        return self

    def buffers(self) -> BufferArguments:
        return tuple((at, value) for at, value in self.values.items() if type(value) is Buffer)

    def bind(self, passed: BufferArguments, bindings: list[Binding]) -> Binding:
        """Return the binding for these buffers, and append it to `bindings` if it is new."""
        binding = self.known_bindings.get(passed)
        if binding is None:
            arguments = tuple(self._argument(*each) for each in passed)
            binding = Binding(len(bindings), self.kernel, arguments, self.scalars)
            self.known_bindings[passed] = binding
            bindings.append(binding)
            for _, buffer in passed:
                buffer.used = buffer.root.used = True
        return binding

    def failed_binding(self, passed: BufferArguments) -> Binding:
        """Return a binding without listing it, since no launch has run with it."""
        arguments = tuple(self._argument(*each) for each in passed)
        return Binding(-1, self.kernel, arguments, self.scalars)

    def _argument(self, position: int, buffer: Buffer) -> Argument:
        parameter = self.kernel.signature.parameter(position)
        # Drivers do not enforce a buffer's flags, so the kernel's declaration comes first.
        reads = parameter.may_read and bool(buffer.flags & Flag.READS or not parameter.may_write)
        writes = parameter.may_write and bool(buffer.flags & Flag.WRITES or not parameter.may_read)
        return Argument(position, buffer, parameter, reads, writes)


@dataclass(eq=False)
class Handles:
    """A released handle keeps its meaning until the driver hands it out again."""

    process: Process
    resources: dict[int, Resource] = field(default_factory=dict)
    kernels: dict[int, KernelState] = field(default_factory=dict)
    devices: dict[int, Device] = field(default_factory=dict)
    events: dict[int, int] = field(default_factory=dict)  # Maps to the slot of the event's command.
    queues: list[Queue] = field(default_factory=list)
    allocations: Allocations = field(default_factory=Allocations)

    def device(self, handle: int) -> Device:
        return self.devices.get(handle) or self.devices.setdefault(handle, Device())

    def live_buffer(self, handle: int) -> Buffer | None:
        found = self.resources.get(handle)
        return found if type(found) is Buffer and found.references > 0 else None

    def forked(self, child: Process) -> "Handles":
        """Copy the handles for a forked child."""
        kernels = {
            handle: KernelState(state.kernel).copy_arguments(state)
            for handle, state in self.kernels.items()
        }
        return Handles(child, copy(self.resources), kernels, copy(self.devices), copy(self.events))


@dataclass(slots=True)
class _Caller:
    """A thread, and the call that its next records belong to."""

    handles: Handles
    call: TraceRecord | None = None
    queue: Queue | None = None
    command: int = 0
    pointers: list[tuple[int, Buffer]] = field(default_factory=list)
    pending_failure: Failure | None = None  # Awaits its FAILURE record.
    last_failure: Failure | None = None


class Replay:
    def __init__(self, records: RecordFile, trace: Trace) -> None:
        self._text_of, self._trace = records.text_of, trace
        self._handles: dict[int, Handles] = {}
        self._callers: dict[int, _Caller] = defaultdict(lambda: _Caller(Handles(Process())))
        self._any_queue_waits_for_host = False
        self.dataflow = Dataflow()
        # These become columns of `trace.commands`, and the trace's arrays of pairs.
        self.queues, self.subjects = array("i"), array("i")
        self.waits, self.accesses, self.awaited = array("q"), array("q"), array("q")
        self.handlers: dict[int, Callable[[_Caller, TraceRecord], None]] = {
            kind.value: getattr(self, f"_on_{kind.name.lower()}")
            for kind in set(Kind) - {Kind.TEXT, Kind.EXECUTION, Kind.CALL}
        }

    def take(self, records: Iterable[TraceRecord]) -> None:
        handlers, callers = self.handlers, self._callers
        for record in records:
            handlers[record.kind](callers[record.thread], record)

    # Processes, threads and names.

    def _on_process(self, _: _Caller, record: TraceRecord) -> None:
        process = Process(record.b, self._text_of(record), bool(record.flags & Flag.CUDA))
        parent = self._handles.get(record.c)
        self._handles[record.a] = parent.forked(process) if parent else Handles(process)
        self._trace.processes[record.a] = process

    def _on_thread(self, caller: _Caller, record: TraceRecord) -> None:
        caller.handles = self._handles.get(record.a, caller.handles)
        thread = Thread(caller.handles.process, record.b, self._text_of(record))
        self._trace.threads[record.thread] = thread

    def _on_exit(self, caller: _Caller, _: TraceRecord) -> None:
        caller.handles.process.exited = True

    def _on_call_name(self, _: _Caller, record: TraceRecord) -> None:
        self._trace.call_names[record.call] = self._text_of(record)

    def _on_error_name(self, _: _Caller, record: TraceRecord) -> None:
        self._trace.error_names[record.call, record.status] = self._text_of(record)

    def _on_site(self, _: _Caller, record: TraceRecord) -> None:
        self._trace.stacks[record.a] = self._text_of(record)

    def _on_driver(self, _: _Caller, record: TraceRecord) -> None:
        driver = Driver(*(self._text_of(record) + "\t\t").split("\t")[:3])
        if driver not in self._trace.drivers:
            self._trace.drivers.append(driver)

    def _on_untraced(self, caller: _Caller, record: TraceRecord) -> None:
        process, note = caller.handles.process, self._text_of(record)
        if record.flags & Flag.QUERY:
            process.missing_queries = note
            return
        process.has_untraced_work = True
        if note not in self._trace.notes:
            self._trace.notes.append(note)

    def _on_range(self, _: _Caller, record: TraceRecord) -> None:
        if record.thread in self._trace.threads:
            name, is_nested = sys.intern(self._text_of(record)), bool(record.flags & Flag.NESTED)
            times, is_mark = (record.start, record.end), record.kind == Kind.MARK
            self._trace.ranges.append(Range(name, record.thread, *times, is_nested, is_mark))

    _on_mark = _on_range

    # Objects.

    def _on_device(self, caller: _Caller, record: TraceRecord) -> None:
        device = caller.handles.device(record.a)
        device.name, device.identity, device.tick_ns = self._text_of(record), record.c, record.d
        device.type = next(
            (name for bit, name in _DEVICE_TYPES.items() if record.b & bit), "Device"
        )

    def _on_queue(self, caller: _Caller, record: TraceRecord) -> None:
        handles = caller.handles
        # CUDA's handles are never reused, and another thread may be the first to mention one.
        if not handles.process.is_cuda:
            handles.resources.pop(record.a, None)
        queue = self._queue(handles, record.a)
        queue.device = handles.device(record.b)
        queue.out_of_order = bool(record.flags & Flag.OUT_OF_ORDER)

    def _on_bracket(self, caller: _Caller, record: TraceRecord) -> None:
        self._queue(caller.handles, record.a).device.markers.append(record)

    def _on_program(self, caller: _Caller, record: TraceRecord) -> None:
        number, handles = len(self._trace.programs) + 1, caller.handles
        program = Program(number, handles.process, record.d, source=self._text_of(record))
        handles.resources[record.a] = program
        self._trace.programs.append(program)

    def _on_kernel(self, caller: _Caller, record: TraceRecord) -> None:
        handles, (name, *declared) = caller.handles, self._text_of(record).split("\n")
        if handles.process.is_cuda:
            kernel = self._kernel(handles, record.a).kernel
            kernel.name = demangle(name) or kernel.name
            kernel.signature = Signature(cuda_parameters(kernel.name))
            return
        handles.kernels.pop(record.a, None)
        state, program = self._kernel(handles, record.a), handles.resources.get(record.b)
        kernel = state.kernel
        kernel.name, kernel.site = name, record.d
        kernel.program = program if isinstance(program, Program) else None
        source = kernel.program.source if kernel.program else ""
        kernel.signature = opencl_signature(name, tuple(declared), source)
        if record.c in handles.kernels:
            state.copy_arguments(handles.kernels[record.c])

    def _on_buffer(self, caller: _Caller, record: TraceRecord) -> None:
        number, handles = len(self._trace.buffers) + 1, caller.handles
        buffer = Buffer(number, handles.process, record.d, size=record.b, flags=record.flags)
        self._trace.buffers.append(buffer)
        if record.flags & Flag.ADDRESS:
            handles.allocations.add(record.a, buffer)
        else:
            handles.resources[record.a] = buffer

    def _on_sub_buffer(self, caller: _Caller, record: TraceRecord) -> None:
        buffer = caller.handles.live_buffer(record.a)
        parent = caller.handles.resources.get(record.b)
        if buffer and isinstance(parent, Buffer) and parent.number < buffer.number:
            buffer.parent, buffer.offset = parent.root, parent.offset + record.c

    def _on_event(self, caller: _Caller, record: TraceRecord) -> None:
        caller.handles.events[record.a] = min(record.b, record.slot)
        self._trace.events += 1

    def _on_retain(self, caller: _Caller, record: TraceRecord) -> None:
        _count_reference(caller.handles, record, +1)

    def _on_release(self, caller: _Caller, record: TraceRecord) -> None:
        allocations = caller.handles.allocations
        if not record.flags & Flag.ADDRESS:
            _count_reference(caller.handles, record, -1)
        elif not record.status:
            for start in [record.a] if record.a else list(allocations.by_start):
                if buffer := allocations.remove(start):
                    buffer.references = 0

    # Arguments.

    def _on_argument(self, caller: _Caller, record: TraceRecord) -> None:
        handles = caller.handles
        state = handles.kernels.get(record.a)
        if state is None:
            return
        if record.status:
            caller.pending_failure = Failure(kernel=state.kernel, argument=record.b)
            return
        if record.flags & Flag.ADDRESS:
            buffer = handles.allocations.find(record.c)[0]
        else:
            buffer = handles.live_buffer(record.c)
        before = state.values.get(record.b)
        if before is not buffer and (buffer or type(before) is Buffer):
            state.binding = None
        state.values[record.b] = buffer or record.c
        if record.flags & Flag.NO_VALUE:
            state.scalars.set(record.b, record.slot, 0, record.d | NO_VALUE)
        elif not buffer and (before != record.c or not record.c):
            state.scalars.set(record.b, record.slot, record.c, record.d)

    def _on_value(self, _: _Caller, record: TraceRecord) -> None:
        known, part = self._trace.vectors.get(record.a, b""), struct.pack("=3Q", *record[-3:])
        if len(known) == record.call * len(part):
            self._trace.vectors[record.a] = known + part

    def _on_axis(self, _: _Caller, record: TraceRecord) -> None:
        axes = self._trace.shapes.get(record.a, ())
        if len(axes) == record.call:
            self._trace.shapes[record.a] = (*axes, Axis(record.b, record.c, record.d))

    def _on_pointer(self, caller: _Caller, record: TraceRecord) -> None:
        buffer = caller.handles.allocations.find(record.a)[0]
        if buffer and (record.b, buffer) not in caller.pointers:
            caller.pointers.append((record.b, buffer))

    def _on_escape(self, caller: _Caller, record: TraceRecord) -> None:
        allocations = caller.handles.allocations
        if not record.a:
            self._stop_tracking_all(allocations)
        elif buffer := allocations.find(record.a)[0]:
            self.dataflow.stop_tracking(buffer)

    # Commands.

    def _on_launch(self, caller: _Caller, record: TraceRecord) -> None:
        pointers = caller.pointers
        if record.flags & Flag.DERIVED:
            pointers = []
        elif pointers:
            caller.pointers = []
        if record.status:
            caller.call = None
            if failed := caller.handles.kernels.get(record.b):
                passed = tuple(pointers) or failed.buffers()
                launch = Launch(failed.failed_binding(passed), record.slot, record.d)
                caller.pending_failure = Failure(kernel=failed.kernel, launch=launch)
            return
        state = self._kernel(caller.handles, record.b)
        if caller.handles.process.is_cuda:
            binding = state.bind(tuple(pointers), self._trace.bindings)
            self._allow_for_stored_pointers(caller.handles.allocations, binding)
        else:
            binding = state.binding or state.bind(state.buffers(), self._trace.bindings)
            state.binding = binding
            self.dataflow.launch(binding)
        if self._enqueue(caller, record, binding.index).waits_for_host:
            self._stop_tracking_arguments(binding.index)

    def _allow_for_stored_pointers(self, allocations: Allocations, binding: Binding) -> None:
        """A CUDA kernel can reach any allocation, through an address that it finds in memory."""
        while allocations.since_launch:
            self.dataflow.assume_written(allocations.since_launch.pop())
        if allocations.not_escaped and any(
            each.parameter.is_pointer and not each.parameter.element for each in binding.arguments
        ):
            self._stop_tracking_all(allocations)

    def _on_dump(self, caller: _Caller, record: TraceRecord) -> None:
        if not (caller.call and caller.call.kind == Kind.LAUNCH):
            return
        binding = self._trace.bindings[self.subjects[caller.command]]
        if limit := self._text_of(record):
            skipped = SkippedDump(binding.kernel.name, record.d, limit, record.b)
            self._trace.skipped_dumps.append(skipped)
            return
        self._trace.dumped += [
            DumpedArgument(binding.kernel, record.d, argument, record.b, record.c, record.status)
            for argument in binding.arguments
            if argument.position == record.a
        ]

    def _on_transfer(self, caller: _Caller, record: TraceRecord) -> None:
        if record.status:
            caller.call = None
            return
        self._enqueue(caller, record, min(record.b, Direction.UNKNOWN))
        if record.flags & Flag.BLOCKING and record.end:
            self.awaited.append(record.slot)

    def _on_command(self, caller: _Caller, record: TraceRecord) -> None:
        if record.status:
            caller.call = None
        else:
            self._enqueue(caller, record, 0)

    def _on_access(self, caller: _Caller, record: TraceRecord) -> None:
        call, handles = caller.call, caller.handles
        if record.flags & Flag.ADDRESS:
            buffer, offset = handles.allocations.find(record.a)
        else:
            buffer, offset = handles.live_buffer(record.a), record.b
        if not (call and buffer and caller.queue):
            return
        if caller.queue.waits_for_host:
            self.dataflow.stop_tracking(buffer)
        name = self._trace.call_name(call.call)
        self.dataflow.transfer(name, buffer, record.flags, offset, record.c)
        for flag, number in ((Flag.READS, buffer.number), (Flag.WRITES, -buffer.number)):
            if record.flags & flag:
                self.accesses.extend((call.slot, number))
        if call.kind == Kind.TRANSFER and call.b == Direction.UNKNOWN:
            self._infer_direction(caller.command, record.flags)

    def _infer_direction(self, command: int, access: int) -> None:
        """An address outside every allocation is host memory. The source is recorded first."""
        if access & Flag.READS:
            self.subjects[command] = Direction.DEVICE_TO_HOST
        elif self.subjects[command] == Direction.DEVICE_TO_HOST:
            self.subjects[command] = Direction.DEVICE_TO_DEVICE
        else:
            self.subjects[command] = Direction.HOST_TO_DEVICE

    # Failures.

    def _on_failure(self, caller: _Caller, record: TraceRecord) -> None:
        failure = caller.last_failure = caller.pending_failure or Failure()
        caller.pending_failure = None
        failure.call, failure.status = record.call, record.status
        failure.query, failure.site = record.b, record.d
        self._trace.failure_details.append(failure)

    def _on_build_log(self, caller: _Caller, record: TraceRecord) -> None:
        failure, program = caller.last_failure, caller.handles.resources.get(record.a)
        if failure and failure.log is None:
            failure.log = self._text_of(record).strip()
            # pyopencl builds without the interpreter's lock, so only the program has a Python line.
            if program and self._trace.is_python_site(program.site):
                failure.site = program.site

    # Order.

    def _on_wait(self, caller: _Caller, record: TraceRecord) -> None:
        caller.call, caller.queue = None if record.status else record, None

    def _on_waits_for(self, caller: _Caller, record: TraceRecord) -> None:
        call, awaited = caller.call, caller.handles.events.get(record.a, 0)
        if call is None:
            return
        self.waits.extend((call.slot, awaited))
        if caller.queue is None:
            if call.end and awaited:
                self.awaited.append(awaited)
        # Once some work is held back by a user event, whatever waits on any event may be too.
        elif not awaited or self._any_queue_waits_for_host:
            self._any_queue_waits_for_host = caller.queue.waits_for_host = True
            if call.kind == Kind.LAUNCH:
                self._stop_tracking_arguments(self.subjects[caller.command])

    def _on_finish(self, caller: _Caller, record: TraceRecord) -> None:
        if record.status or not record.end:
            return
        handles = caller.handles
        for queue in [handles.resources.get(record.a)] if record.a else handles.queues:
            if isinstance(queue, Queue):
                queue.finishes += 1
                queue.finished_before_slot = record.slot

    def _enqueue(self, caller: _Caller, record: TraceRecord, subject: int) -> Queue:
        queue = self._queue(caller.handles, record.a)
        # A derived command is recorded by another thread, at any time.
        if not record.flags & Flag.DERIVED:
            caller.call, caller.queue, caller.command = record, queue, len(self.queues)
        self.queues.append(queue.number - 1)
        self.subjects.append(subject)
        return queue

    def _stop_tracking_all(self, allocations: Allocations) -> None:
        while allocations.not_escaped:
            self.dataflow.stop_tracking(allocations.not_escaped.pop())

    def _stop_tracking_arguments(self, binding: int) -> None:
        for argument in self._trace.bindings[binding].arguments:
            self.dataflow.stop_tracking(argument.buffer)

    def _queue(self, handles: Handles, handle: int) -> Queue:
        queue = handles.resources.get(handle)
        if type(queue) is not Queue:
            queue = handles.resources[handle] = Queue(len(self._trace.queues) + 1, handles.process)
            handles.queues.append(queue)
            self._trace.queues.append(queue)
        return queue

    def _kernel(self, handles: Handles, handle: int) -> KernelState:
        state = handles.kernels.get(handle)
        if state is None:
            kernel = Kernel(len(self._trace.kernels) + 1, handles.process)
            self._trace.kernels.append(kernel)
            handles.resources[handle] = kernel
            state = handles.kernels[handle] = KernelState(kernel)
        return state


def _count_reference(handles: Handles, record: TraceRecord, change: int) -> None:
    resource = handles.resources.get(record.a)
    # A forked child's retains and releases do not affect its parent's objects.
    if resource and resource.process is handles.process and not record.status:
        resource.references += change
