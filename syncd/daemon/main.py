"""Starting the daemon's parts in order, and stopping them in reverse."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from syncd.bus.connection import Connection, open_bus
from syncd.bus.names import MANAGER_PATH, SERVICE
from syncd.bus.server import ObjectTree, serve
from syncd.config import Config, load_config
from syncd.daemon import systemd
from syncd.daemon.access import Access, Members
from syncd.daemon.handhelds.source import Handhelds
from syncd.daemon.registry import Registry, Status
from syncd.daemon.runtime import runtime_folder, state_folder
from syncd.daemon.service import SOURCES, Service, member_table
from syncd.daemon.sharing.methods import SharingMethods
from syncd.daemon.sharing.reservations import Reservations
from syncd.daemon.source import Parts, Source, in_background
from syncd.daemon.states import States
from syncd.daemon.synce import standing_in_for_synce
from syncd.errors import AccessDenied, BusUnavailable
from syncd.opencl.probe.runner import StartedProbes

_BUS_TIMEOUT_SECONDS = 25
_DESCRIPTORS_WANTED = 16384

log = logging.getLogger(__name__)


def run_daemon(config_path: Path | None, bus: str | None, verbose: bool) -> None:
    config = load_config(config_path)
    systemd.set_up_logging(logging.DEBUG if verbose else logging.INFO)
    _raise_descriptor_limit()
    asyncio.run(_until_signalled(_run_on_bus(config, bus)))


async def _until_signalled(daemon: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(daemon)

    def stop() -> None:
        if not task.cancelling():
            systemd.notify("STOPPING=1")
            task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def _run_on_bus(config: Config, bus: str | None) -> None:
    async with AsyncExitStack() as stack:
        joining = open_bus(bus, _BUS_TIMEOUT_SECONDS, serving=True)
        connection = await stack.enter_async_context(joining)
        runtime = stack.enter_context(runtime_folder())
        serving = serving_devices(config, connection, runtime, state_folder(runtime))
        sources = await stack.enter_async_context(serving)
        if config.synce_compatibility:
            await stack.enter_async_context(standing_in_for_synce(bus, Handhelds.among(sources)))
        await stack.enter_async_context(in_background(systemd.feed_watchdog()))
        log.info("ready as %s", SERVICE)
        systemd.notify("READY=1")
        loss = await connection.wait_ended()
    raise BusUnavailable(f"lost the bus: {loss.message}", "")


async def serve_one_client(config: Config, sock: socket.socket, probes: StartedProbes) -> None:
    connection = Connection(sock, _BUS_TIMEOUT_SECONDS, serving=True, direct=True)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(connection.close)
        runtime = stack.enter_context(runtime_folder(temporary=True))
        await stack.enter_async_context(serving_devices(config, connection, runtime, probes=probes))
        await connection.wait_ended()


@asynccontextmanager
async def serving_devices(
    config: Config,
    connection: Connection,
    runtime: Path,
    state: Path | None = None,
    probes: StartedProbes | None = None,
) -> AsyncIterator[list[Source]]:
    """Serve every registered kind of device on `connection`, and yield their sources.

    Without a `state` folder, everything is kept in `runtime`.
    """
    registry, status, access = Registry(), Status(), Access(config.access, connection)
    states = States(registry)
    state = state or state_folder(runtime, temporary=True)
    async with AsyncExitStack() as stack:
        members: Members = {}
        gate = partial(access.gate, members)
        tree = await stack.enter_async_context(serve(connection, gate, MANAGER_PATH))
        tree.opened.clear()
        # Take the name first, so that a second daemon never touches the first one's records.
        await _own_name(connection)
        reservations = Reservations(registry, status, states, config.sharing, runtime, state)
        stack.push_async_callback(reservations.history.stop)
        parts = Parts(config, registry, states, status, access, reservations, runtime, probes or {})
        sources = [source(parts) for source in SOURCES]
        states.sources = {source.right.kind: source for source in sources}
        service = Service(parts, sources, tree)
        sharing = SharingMethods(parts, service.rights)
        members.update(member_table(tree, service, sharing, Handhelds.among(sources)))
        for source in sources:
            await stack.enter_async_context(source.running())
        stack.callback(reservations.stop)
        async with in_background(
            states.keep_current(),
            _open_when_listed(sources, tree),
            reservations.await_returning_waiters(
                lambda name: connection.call_bus("NameHasOwner", "s", name, returns="b")
            ),
        ):
            yield sources


async def _own_name(connection: Connection) -> None:
    try:
        if not connection.direct:
            await connection.own_name(SERVICE)
    except AccessDenied as refusal:
        raise AccessDenied(
            f"the bus does not let this user own the name {SERVICE}",
            "Only the service may, and `syncctl doctor` checks it. To try syncd: `syncd demo`.",
        ) from refusal


async def _open_when_listed(sources: list[Source], tree: ObjectTree) -> None:
    for source in sources:
        await source.first_listing()
    tree.opened.set()


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS_WANTED)), hard))
