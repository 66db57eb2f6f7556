"""Runs code that loads a vendor's library in a child, where a crash or a hang does no harm."""

import asyncio
import json
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from syncd.models import AcceleratorInfo
from syncd.opencl import Fault
from syncd.opencl.drivers import driver_environment
from syncd.opencl.selectors import enabling_variables, unpinned_environment
from syncd.util.processes import own_python, signal_name, stop_tree
from syncd.util.text import printable

MAX_MESSAGE_BYTES = 16 * 2**20
_KEPT_OUTPUT_BYTES = 4096
_QUOTED_CHARACTERS = 200
_READ_BYTES = 2**16

OnMessage = Callable[[Any], None]

DEFAULT_SILENCE_SECONDS = 60.0
_QUIET_LIBRARIES = {
    "PYOPENCL_NO_CACHE": "1",  # The cache is a database in the user's home.
    "OPENBLAS_NUM_THREADS": "1",  # numpy would start threads that spin for a while.
}


@dataclass(frozen=True)
class Outcome:
    """How a child answered a request, or failed to."""

    result: Any = None
    """What the child's function returned, unless there is a failure."""
    failure: str = ""
    """A phrase to follow the driver's name, such as "crashed with SIGSEGV". Empty on success."""
    fault: Fault = Fault.OTHER
    error: str = ""
    """What the child's function raised, if that was the failure."""
    last_output: str = ""
    """The last line on its stdout or stderr, safe to print."""
    survivor: asyncio.subprocess.Process | None = None
    """The child, if even SIGKILL did not end it."""
    inconclusive: bool = False
    """The driver may not be at fault: the child timed out, was killed or never started."""

    def describe(self) -> str:
        """The failure together with the last output."""
        if self.last_output:
            return f"{self.failure}; last output: {self.last_output}"
        return self.failure


class Child:
    """Runs `module`, which calls `channel.serve`. A request starts it if it is not running."""

    def __init__(self, module: str, environment: Mapping[str, str] = os.environ) -> None:
        self._module, self._environment = module, environment
        self._process: asyncio.subprocess.Process | None = None
        self._stopped = True

    async def ask(
        self, request: object, time_limit: float, on_message: OnMessage | None = None
    ) -> Outcome:
        """Make one request at a time. A failure or a cancellation stops the child.

        The time limit starts again at each message that `on_message` takes.
        """
        if self._stopped or not self._is_alive:
            await self.stop()
            # A process that is stuck in the kernel survives SIGKILL, and so would the next one.
            if self._is_alive:
                return self._with_survivor(Outcome(failure="hangs", fault=Fault.HUNG))
            try:
                await self._start()
            except OSError as error:
                return Outcome(failure=f"could not be started: {error.strerror}", inconclusive=True)
        try:
            outcome = await self._exchange(request, time_limit, on_message)
        except BaseException:
            await self.stop()
            raise
        outcome = replace(outcome, last_output=self._output.last_line())
        if not outcome.failure:
            return outcome
        await self.stop()
        return self._with_survivor(outcome)

    async def stop(self) -> None:
        """Kill the child, with whatever the driver has started."""
        if self._process and (not self._stopped or self._is_alive):
            self._stopped = True
            with self._sockets:
                await stop_tree(self._process, grace=0)

    @property
    def _is_alive(self) -> bool:
        return self._process is not None and self._process.returncode is None

    def _with_survivor(self, outcome: Outcome) -> Outcome:
        if self._process is None or not self._is_alive:
            return outcome
        failure = f"{outcome.failure} and cannot be killed (process {self._process.pid})"
        return replace(outcome, failure=failure, survivor=self._process)

    async def _start(self) -> None:
        with ExitStack() as stack:
            self._channel, their_channel = map(stack.enter_context, socket.socketpair())
            output, their_output = map(stack.enter_context, socket.socketpair())
            self._channel.setblocking(False)
            self._output = stack.enter_context(closing(_Output(output)))
            with their_channel, their_output:
                self._process = await asyncio.create_subprocess_exec(
                    # A warning would be taken for the driver's output.
                    *own_python(self._module, "-Wignore"),
                    *(str(their_channel.fileno()), str(os.getpid())),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=their_output.fileno(),
                    stderr=their_output.fileno(),
                    pass_fds=[their_channel.fileno()],
                    env=self._environment,
                    start_new_session=True,
                )
            # A process that the driver forked may hold the channel open after the child has died.
            self._exit_code = asyncio.create_task(self._process.wait())
            self._exit_code.add_done_callback(partial(_shut_down, self._channel))
            stack.callback(self._exit_code.cancel)
            self._sockets, self._stopped = stack.pop_all(), False

    async def _exchange(
        self, request: object, limit: float, on_message: OnMessage | None
    ) -> Outcome:
        loop, pending = asyncio.get_running_loop(), bytearray()
        try:
            async with asyncio.timeout(limit) as timeout:
                with suppress(ConnectionError):
                    await loop.sock_sendall(self._channel, json.dumps(request).encode() + b"\n")
                while chunk := await _receive(self._channel):
                    pending += chunk
                    if len(pending) > MAX_MESSAGE_BYTES:
                        return Outcome(failure=f"sent more than {MAX_MESSAGE_BYTES >> 20} MiB")
                    if b"\n" not in chunk:
                        continue
                    if on_message and not timeout.expired():
                        timeout.reschedule(loop.time() + limit)
                    *lines, pending = pending.split(b"\n")
                    for line in lines:
                        if outcome := _handle_line(line, on_message):
                            return outcome
                return _unexpected_exit(await self._exit_code)
        except TimeoutError:
            failure = f"did not answer within {limit:g} s"
            return Outcome(failure=failure, fault=Fault.HUNG, inconclusive=True)


async def run_child(
    module: str,
    request: object,
    *,
    environment: Mapping[str, str],
    time_limit: float,
    on_message: OnMessage | None = None,
) -> Outcome:
    """Start a child for this one request."""
    child = Child(module, environment)
    outcome = await child.ask(request, time_limit, on_message)
    if not outcome.failure:
        await child.stop()
    return outcome


async def _receive(channel: socket.socket) -> bytes:
    try:
        return await asyncio.get_running_loop().sock_recv(channel, _READ_BYTES)
    except ConnectionError:
        return b""


def _shut_down(channel: socket.socket, _exit_code: object) -> None:
    with suppress(OSError):
        channel.shutdown(socket.SHUT_RDWR)


def _handle_line(line: bytearray, on_message: OnMessage | None) -> Outcome | None:
    try:
        kind, value = json.loads(line)
    except (ValueError, TypeError, RecursionError):
        return Outcome(failure="garbled its answer")
    if kind == "result":
        return Outcome(result=value)
    if kind == "error":
        error = printable(str(value))
        return Outcome(failure=f"failed: {error}", error=error)
    if on_message:
        on_message(value)
    return None


def _unexpected_exit(code: int) -> Outcome:
    if code >= 0:
        return Outcome(failure=f"exited with code {code}", fault=Fault.CRASHED)
    name = signal_name(-code)
    failure = f"was killed by {name}" if name in {"SIGKILL", "SIGTERM"} else f"crashed with {name}"
    return Outcome(failure=failure, fault=Fault.CRASHED, inconclusive=name == "SIGKILL")


class _Output:
    """Reads what a child prints, and keeps the end of it."""

    def __init__(self, output: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket = output
        self._printed = b""
        output.setblocking(False)
        self._loop.add_reader(output, self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket)

    def last_line(self) -> str:
        for _ in range(MAX_MESSAGE_BYTES // _READ_BYTES):
            if not self._read():
                break
        lines = self._printed.decode(errors="replace").strip().splitlines()
        return printable(lines[-1].strip()[-_QUOTED_CHARACTERS:]) if lines else ""

    def _read(self) -> bool:
        try:
            chunk = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return False
        if not chunk:
            self.close()
        self._printed = (self._printed + chunk)[-_KEPT_OUTPUT_BYTES:]
        return bool(chunk)


async def work_on_device(
    module: str,
    device: AcceleratorInfo,
    request: Mapping[str, object],
    *,
    silence_seconds: float,
    on_message: OnMessage = lambda message: None,
) -> Outcome:
    """Call `module.work(device, request, send)` in a child, until it ends or stops sending."""
    base = unpinned_environment() | enabling_variables([device])
    environment = driver_environment(device.driver_library, base) | _QUIET_LIBRARIES
    # Unpinned, PoCL's threads often share one processor for the whole of a short kernel. PoCL pins
    # them by processor number, which is right only if we may use every processor.
    if len(os.sched_getaffinity(0)) == os.cpu_count():
        environment.setdefault("POCL_AFFINITY", "1")
    return await run_child(
        "syncd.opencl.loading",
        {**request, "module": module, "device": device.model_dump(mode="json")},
        environment=environment,
        time_limit=silence_seconds,
        on_message=on_message,
    )
