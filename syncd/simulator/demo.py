"""A private syncd: its own bus, the daemon, and simulated devices."""

import asyncio
import itertools
import os
import socket
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import (
    AsyncExitStack,
    aclosing,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from syncd.bus.connection import SYSTEM_BUS_VARIABLE
from syncd.client.client import Client
from syncd.errors import InvalidInput, NoSuchDevice, ServiceUnavailable, TimedOut
from syncd.models import AcceleratorInfo, DeviceInfo, FailedDial, Generation, HandheldInfo
from syncd.opencl.usage.simulated import LISTEN_VARIABLE
from syncd.simulator.accelerators import SOCKET_VARIABLE, AcceleratorSimulator
from syncd.simulator.databases import sample_databases
from syncd.simulator.handheld import SimulatedHandheld
from syncd.simulator.options import SimulatorOptions
from syncd.simulator.replay import RecordedUnit, options_for
from syncd.simulator.reports import Report
from syncd.system.private_bus import private_bus
from syncd.util.documents import describe_invalid
from syncd.util.processes import child_process, die_with_parent, own_python

# They name the machine's own daemon and devices, which the demo does not have.
HIDDEN_VARIABLES = ("SYNCCTL_BUS", "SYNCCTL_DEVICE", "SYNCCTL_RESERVED", "NOTIFY_SOCKET")

_HOST = "127.0.0.1"
_START_SECONDS = 60
# Longer than the daemon waits for a handshake.
_DIAL_SECONDS = 20
_NAMES = {Generation.MODERN: "Simulated_WM6", Generation.LEGACY: "Simulated_PPC2003"}

Result = TypeVar("Result")


class Demo:
    def __init__(self, folder: Path, address: str, ports: Mapping[str, int]) -> None:
        self.address, self.client = address, Client(address, _START_SECONDS)
        self.accelerators = AcceleratorSimulator(folder / "simulation")
        self.variables = {
            SYSTEM_BUS_VARIABLE: address,
            SOCKET_VARIABLE: str(folder / "simulation"),
            "SYNCD_SIMULATE_HOST": _HOST,
            **{f"SYNCD_SIMULATE_{name.upper()}": str(port) for name, port in ports.items()},
        }
        self._folder, self._ports = folder, ports
        self._handhelds: dict[str, SimulatedHandheld] = {}
        self._numbers = itertools.count()

    @property
    def environment(self) -> dict[str, str]:
        """The whole environment for a program that is to use the demo."""
        kept = {name: value for name, value in os.environ.items() if name not in HIDDEN_VARIABLES}
        return kept | self.variables

    async def add_handheld(
        self,
        build: Callable[[Path, SimulatorOptions], SimulatedHandheld] = SimulatedHandheld,
        /,
        **options: object,
    ) -> HandheldInfo:
        try:
            chosen = SimulatorOptions.model_validate({"host": _HOST, **self._ports, **options})
        except ValidationError as error:
            raise InvalidInput(describe_invalid(error, SimulatorOptions)) from error
        known = {device.id for device in await self.client.devices()}
        handheld = build(self._folder / f"handheld-{next(self._numbers)}", chosen)
        async with AsyncExitStack() as on_failure:
            await on_failure.enter_async_context(handheld)
            info = await self._wait_for_new(chosen.name, known)
            on_failure.pop_all()
        self._handhelds[info.id] = handheld
        return info

    async def redial(self, dial: FailedDial) -> None:
        """Send a failed handshake again. The daemon hangs up on it, unless it has been mended."""
        port = self._ports[f"{dial.generation}_port"]
        reader, writer = await asyncio.open_connection(_HOST, port)
        with closing(writer), suppress(OSError):
            writer.write(bytes.fromhex(dial.heard_hex))
            if dial.hung_up:
                writer.write_eof()
            await asyncio.wait_for(reader.read(), _DIAL_SECONDS)

    def handheld(self, device: DeviceInfo) -> SimulatedHandheld:
        if device.id not in self._handhelds:
            raise NoSuchDevice(f"{device.name} is not one of the demo's handhelds", "")
        return self._handhelds[device.id]

    async def remove(self, device: DeviceInfo) -> None:
        if device.id in self._handhelds:
            await self._handhelds.pop(device.id).__aexit__()
            await self.client.wait_gone(device, timeout=_START_SECONDS)
        else:
            self.accelerators.unplug(device.id)

    async def stop_handhelds(self) -> None:
        async with AsyncExitStack() as stack:
            for handheld in self._handhelds.values():
                stack.push_async_exit(handheld)

    async def _wait_for_new(self, name: str, known: set[str]) -> HandheldInfo:
        try:
            async with asyncio.timeout(_START_SECONDS), aclosing(self.client.events()) as events:
                while True:
                    found = (await anext(events)).device
                    if isinstance(found, HandheldInfo) and found.id not in known:
                        return found
        except TimeoutError:
            raise TimedOut(f"{name} did not dock within {_START_SECONDS} s") from None


@asynccontextmanager
async def demo_environment(
    accelerators: Iterable[Mapping[str, object]] = (), *, real_accelerators: bool = True
) -> AsyncIterator[dict[str, str]]:
    """The demo with these simulated accelerators and two handhelds. Yields its environment."""
    async with running_demo(real_accelerators=real_accelerators) as demo:
        for fields in accelerators:
            demo.accelerators.add(fields)
        for generation, name in _NAMES.items():
            handheld = demo.handheld(await demo.add_handheld(generation=generation, name=name))
            if generation is Generation.LEGACY:
                for database in sample_databases():
                    handheld.machine.databases.add(database)
        yield demo.environment


@asynccontextmanager
async def replay_environment(
    report: Report, tell: Callable[[str], None]
) -> AsyncIterator[dict[str, str]]:
    """The demo with a report's devices and no others. Yields its environment."""
    async with running_demo(real_accelerators=False) as demo:
        tell(f"Replaying `{report.command}` of syncd {report.versions.get('client')}.")
        for accelerator in report.accelerators:
            demo.accelerators.replay(accelerator)
        for recorded in report.handhelds:
            await demo.add_handheld(partial(RecordedUnit, recorded, tell), **options_for(recorded))
        for dial in report.failed_dials:
            tell(f"Replaying a {dial.generation} handshake that failed: {dial.cause}.")
        await asyncio.gather(*map(demo.redial, report.failed_dials))
        yield demo.environment


@asynccontextmanager
async def running_demo(*, real_accelerators: bool) -> AsyncIterator[Demo]:
    """The demo with no simulated devices yet."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="syncd-demo-")))
        bus = await stack.enter_async_context(private_bus(folder))
        ports = {name: _claim_port(stack) for name in ("modern_port", "legacy_port", "rapi_port")}
        demo = Demo(folder, bus.address, ports)
        (folder / "syncd.toml").write_text(
            f'[[link]]\nname = "demo"\nlocal_address = "{_HOST}"\n'
            f"modern_port = {ports['modern_port']}\nlegacy_port = {ports['legacy_port']}\n"
            f"device_rapi_port = {ports['rapi_port']}\n"
        )
        environment = demo.environment | {LISTEN_VARIABLE: demo.variables[SOCKET_VARIABLE]}
        if not real_accelerators:
            (folder / "no-drivers").mkdir()
            environment["OCL_ICD_VENDORS"] = str(folder / "no-drivers")
        await stack.enter_async_context(demo.client)
        await stack.enter_async_context(_daemon(demo.client, folder, environment))
        stack.push_async_callback(demo.stop_handhelds)
        # Waiting for the first listing gives the real accelerators the first numbers.
        await demo.client.devices()
        yield demo


@asynccontextmanager
async def _daemon(client: Client, folder: Path, environment: dict[str, str]) -> AsyncIterator[None]:
    names = {"RUNTIME_DIRECTORY": "run", "CACHE_DIRECTORY": "cache", "STATE_DIRECTORY": "state"}
    folders = {variable: str(folder / name) for variable, name in names.items()}
    (folder / "cache").mkdir()
    with (folder / "syncd.log").open("wb") as log:
        async with child_process(
            [*own_python("syncd"), "--config", str(folder / "syncd.toml")],
            env=environment | folders,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            # Ctrl-C is meant for the user's command.
            start_new_session=True,
            preexec_fn=die_with_parent,
        ) as process:
            ready = asyncio.create_task(client.wait_for_daemon())
            ended = asyncio.create_task(process.wait())
            try:
                done, _ = await asyncio.wait(
                    [ready, ended], timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            finally:
                ready.cancel()
                ended.cancel()
            if ready not in done:
                said = Path(log.name).read_text(errors="replace").strip()
                raise ServiceUnavailable(f"the demo's daemon did not start: {said}", "")
            yield


def _claim_port(stack: AsyncExitStack) -> int:
    """Bound but not listening: nobody else is given it, and the daemon can still listen on it."""
    sock = stack.enter_context(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    sock.bind((_HOST, 0))
    return int(sock.getsockname()[1])


class SyncdDemo:
    """The demo in a thread of its own, so that both plain and async tests can use it.

    Each method blocks until the daemon shows the result.
    """

    def __init__(self, demo: Demo, loop: asyncio.AbstractEventLoop) -> None:
        self.address = demo.address
        # What a program needs in its environment to reach this daemon.
        self.variables = demo.variables
        self._demo, self._loop = demo, loop

    def add_accelerator(self, name: str = "GPU", **fields: object) -> AcceleratorInfo:
        device_id = self._demo.accelerators.add({"name": name, **fields})
        return _run(self._demo.client.accelerator(device_id), self._loop)

    def change(self, accelerator: DeviceInfo, **fields: object) -> None:
        """The fields that are not given keep their values."""
        self._demo.accelerators.change(accelerator.id, fields)

    def add_handheld(self, name: str = "Simulated", **options: object) -> HandheldInfo:
        """The options are the flags of `syncd simulate`, such as `generation` and `password`."""
        return _run(self._demo.add_handheld(name=name, **options), self._loop)

    def folder_of(self, handheld: DeviceInfo) -> Path:
        """The local folder that holds a handheld's files."""
        return self._demo.handheld(handheld).machine.store.root

    def remove(self, device: DeviceInfo) -> None:
        """Unplug an accelerator or a handheld."""
        _run(self._demo.remove(device), self._loop)


@contextmanager
def blocking_demo() -> Iterator[SyncdDemo]:
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, name="syncd-demo", daemon=True)
    thread.start()
    try:
        demo = _run(stack.enter_async_context(running_demo(real_accelerators=False)), loop)
        yield SyncdDemo(demo, loop)
    finally:
        try:
            _run(stack.aclose(), loop)
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def _run(work: Coroutine[Any, Any, Result], loop: asyncio.AbstractEventLoop) -> Result:
    return asyncio.run_coroutine_threadsafe(work, loop).result()
