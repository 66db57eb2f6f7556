"""The typed client. Code that a listing does not need is imported by the method that does."""

import asyncio
import os
import re
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from syncd.bus import names
from syncd.bus.codec import Variant
from syncd.bus.connection import open_bus
from syncd.bus.properties import to_properties, variant
from syncd.client.connection import (
    DaemonConnection,
    MaxPendingCalls,
    embedded_daemon,
    over_ssh,
    shared_daemon_expected,
)
from syncd.client.events import live_events, stream_events, stream_usage, wait_until
from syncd.client.replies import (
    device_properties,
    in_order,
    parse,
    parse_device,
    parse_history_row,
    parse_usage,
)
from syncd.errors import (
    DeviceLost,
    InvalidInput,
    NoSuchDevice,
    NotSupported,
    Reserved,
    ServiceUnavailable,
)
from syncd.models import (
    AcceleratorInfo,
    DaemonInfo,
    DeviceInfo,
    Event,
    Generation,
    HandheldInfo,
    HistoryEntry,
    HistoryTotal,
    Kind,
    State,
    Usage,
    Waiter,
)
from syncd.selection import Query, as_queries, choose, matching, names_hardware, query_text
from syncd.util.durations import as_seconds
from syncd.util.text import well_formed

if TYPE_CHECKING:
    from syncd.client.reservation import Reservation
    from syncd.config import LinkConfig
    from syncd.handheld.device import Handheld
    from syncd.opencl.clock import AcceleratorClock

_DEVICE_PATH = re.compile(re.escape(names.DEVICE_PATH_PREFIX) + "[0-9]{1,18}")
_SLOW = MaxPendingCalls.SLOW

_Result = TypeVar("_Result")
_Choice = TypeVar("_Choice", Kind, State)


class Client:
    """A connection to the daemon, as an async context manager.

    `bus` is `system` (the default), `session` or an address. `host` reaches another machine over
    ssh. `embedded` runs a private daemon for as long as the client is open. A daemon that is
    silent for `timeout` seconds raises DaemonTimeout.
    """

    def __init__(
        self,
        bus: str | None = None,
        timeout: float = 10,
        *,
        host: str | None = None,
        embedded: bool = False,
    ) -> None:
        if (bus is not None) + (host is not None) + bool(embedded) > 1:
            raise InvalidInput("give only one of bus, host and embedded")
        self.embedded = embedded
        self._bus, self._timeout, self._host = bus, as_seconds("timeout", timeout), host
        self._stack = AsyncExitStack()
        self._opened: DaemonConnection | None = None

    async def __aenter__(self) -> Self:
        if self._opened:
            raise InvalidInput("this client is open already")
        if self._host is not None:
            route = over_ssh(self._host, self._timeout)
        elif self.embedded:
            route = embedded_daemon(self._timeout)
        else:
            route = open_bus(self._bus, self._timeout)
        connection = await self._stack.enter_async_context(route)
        self._opened = DaemonConnection(connection, local=self._host is None)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._opened = None
        await self._stack.aclose()

    async def devices(
        self, kind: Kind | str | None = None, *, full: bool = False
    ) -> list[DeviceInfo]:
        """The devices, in the order of their numbers.

        Each has only the fields that all kinds share, unless `full` asks for its kind's own model.
        """
        kind = _as_choice(Kind, kind)
        if full:
            objects = await self._daemon.managed_objects()
            return matching(in_order(device_properties(objects)), None, kind)
        (found,) = await self._daemon.call_manager("ListDevices", returns="aa{sv}")
        return matching((parse(DeviceInfo, each) for each in found), None, kind)

    async def device(self, query: Query = None, kind: Kind | str | None = None) -> DeviceInfo:
        """Everything about one device."""
        kind = _as_choice(Kind, kind)
        if isinstance(query, DeviceInfo):
            # A restarted daemon numbers its devices afresh, so the id must match too.
            with suppress(NoSuchDevice):
                if (info := await self.device(query.path, kind)).id == query.id:
                    return info
        path = query_text(query)
        if not _DEVICE_PATH.fullmatch(path):
            path = (await self._named(path, kind)).path
        try:
            (found,) = await self._daemon.call(
                path, names.DEVICE, "GetAllProperties", returns="a{sv}"
            )
        except NoSuchDevice:
            raise NoSuchDevice(f"no device is connected as {path}") from None
        return choose([parse_device(found)], path, kind)

    async def _named(self, query: str, kind: Kind | None = None) -> DeviceInfo:
        return choose(await self.devices(full=names_hardware(query)), query, kind)

    async def handheld(self, query: Query = None) -> HandheldInfo:
        info = await self.device(query, Kind.HANDHELD)
        assert isinstance(info, HandheldInfo)
        return info

    async def accelerator(self, query: Query = None) -> AcceleratorInfo:
        info = await self.device(query, Kind.ACCELERATOR)
        assert isinstance(info, AcceleratorInfo)
        return info

    async def handhelds(self) -> list[HandheldInfo]:
        return [info for info in await self.devices(full=True) if isinstance(info, HandheldInfo)]

    async def accelerators(self) -> list[AcceleratorInfo]:
        return [info for info in await self.devices(full=True) if isinstance(info, AcceleratorInfo)]

    async def usage(self, query: Query = None) -> Usage:
        """What a device is doing now, as an AcceleratorUsage or a HandheldUsage."""
        device = await self._named(query_text(query))
        return (await self._parse_usage({device.path: await self._get_usage(device)}))[device.path]

    async def list_usage(self, devices: Iterable[DeviceInfo] | None = None) -> dict[str, Usage]:
        """The usage of every device, or of only these, by path. Any that has gone is left out."""
        if devices is None:
            (found,) = await self._daemon.call_manager(
                "ListUsage", returns="a{oa{sv}}", limit=_SLOW
            )
            return await self._parse_usage(found)
        queries = [query_text(device) for device in as_queries(devices)]
        connected, answers = await self.devices(full=names_hardware(*queries)), {}

        async def ask(query: str) -> None:
            with suppress(NoSuchDevice, DeviceLost):
                device = choose(connected, query)
                answers[device.path] = await self._get_usage(device)

        await asyncio.gather(*map(ask, queries))
        return await self._parse_usage(answers)

    def watch_usage(self, kind: Kind | str | None = None) -> AsyncGenerator[dict[str, Usage], None]:
        """The usage of all devices, or of one kind, by path: at once, and after each change."""
        return stream_usage(live_events(self, _as_choice(Kind, kind)))

    async def daemon(self) -> DaemonInfo:
        """The daemon's version, problems, pending drivers and links."""
        return parse(DaemonInfo, await self._daemon.manager_properties())

    async def rights(self) -> dict[str, bool]:
        """For each polkit action, whether we have it without a prompt."""
        (found,) = await self._daemon.call_manager("GetRights", returns="a{sb}")
        return dict(found)

    async def refresh(self) -> None:
        """Probe the OpenCL drivers again. Any that takes over 4 s is left as pending."""
        await self._daemon.call_manager("Refresh", returns="", limit=_SLOW)

    def events(self) -> AsyncGenerator[Event, None]:
        """`present` for each device, `synced`, then `added`, `changed` and `removed`."""
        return stream_events(self._daemon)

    async def wait_for(
        self,
        query: Query = None,
        *,
        kind: Kind | str | None = None,
        state: State | str | None = None,
        timeout: float | None = None,
    ) -> DeviceInfo:
        """Wait until a matching device is there, in `state` if one is given."""
        kind, state = _as_choice(Kind, kind), _as_choice(State, state)
        return (await wait_until(self.events(), query_text(query), kind, state, timeout))[0]

    async def wait_gone(
        self, query: Query = None, *, kind: Kind | str | None = None, timeout: float | None = None
    ) -> None:
        """Wait until no matching device is left."""
        kind = _as_choice(Kind, kind)
        await wait_until(self.events(), query_text(query), kind, None, timeout, gone=True)

    async def wait_for_daemon(self) -> None:
        """Wait until the daemon is on the bus, without starting it."""
        await self._daemon.bus.wait_for_name(names.SERVICE)

    async def unlock(self, query: Query, password: str) -> None:
        """Offer the password once. A refusal raises WrongPassword."""
        async with self._using(query) as path:
            await self._daemon.call(
                path, names.HANDHELD, "Unlock", "s", password, returns="", limit=_SLOW
            )

    async def open_session(self, query: Query = None) -> socket.socket:
        """A connected RAPI socket, in blocking mode, for the caller to close."""
        self._require_local("use a handheld")
        async with self._using(query) as path:
            (given,) = await self._daemon.call(
                path, names.HANDHELD, "OpenSession", returns="h", limit=_SLOW
            )
        with given:
            return socket.socket(fileno=os.dup(given.fileno()))

    @asynccontextmanager
    async def open_handheld(self, query: Query = None) -> AsyncIterator["Handheld"]:
        """A handheld's files, registry, programs and clock."""
        from syncd.handheld.device import Handheld

        info = await self.handheld(query)
        if not isinstance(info.generation, Generation):
            raise NotSupported(
                f"this client cannot talk to handhelds of the generation {info.generation!r}",
                "Upgrade syncd's Python package to the daemon's version.",
            )

        async def open_socket() -> socket.socket:
            try:
                return await self.open_session(info)
            except NoSuchDevice:
                raise DeviceLost(f"{info.name} has gone") from None

        async with Handheld(info, open_socket) as handheld:
            yield handheld

    async def measure_clock(self, query: Query = None, seconds: float = 1) -> "AcceleratorClock":
        """How an accelerator's timestamps convert to the host's clock."""
        from syncd.opencl.clock import measure_clock

        self._require_local("measure a clock")
        seconds = as_seconds("seconds", seconds)
        return await measure_clock(await self.accelerator(query), seconds)

    async def add_link(self, link: "LinkConfig") -> None:
        """For root. The link outlasts a restart of the daemon, but not of the machine."""
        await self._daemon.call_manager("AddLink", "a{sv}", to_properties(link), returns="")

    async def remove_link(self, name: str) -> None:
        await self._daemon.call_manager("RemoveLink", "s", name, returns="")

    async def reserve(
        self,
        devices: Query | Iterable[str | int | DeviceInfo] = None,
        *,
        count: int = 1,
        why: str = "",
        wait: bool = True,
        timeout: float | str | None = None,
        type: str | None = None,
        min_memory: int | str | None = None,
        idle: bool | None = None,
        time_limit: float | str | None = None,
        independent: bool = False,
        on_wait: Callable[[Waiter | None], None] | None = None,
    ) -> "Reservation":
        """Hold `count` of `devices`, earlier ones first; a count of 0 takes all that are free.

        With no `devices`, the daemon chooses as it does for `syncctl run`. `min_memory` (bytes, or
        a text such as "16G") must be free. A card that someone is computing on, or that cannot be
        read, is passed over unless the very devices are named; `idle` turns that on or off.

        `time_limit` tells others when the hold will end; the daemon ends it 30 s after that.
        `independent` promises that this client's other holds do not wait for this one, so it never
        overtakes. `on_wait` gets the place in the queue whenever that changes, and None while the
        daemon is down. The place outlasts a restart of the daemon.

        Raises Reserved when they are taken and `wait` is off, or after `timeout`, such as "1m".
        """
        from syncd.client.reservation import Reservation, ReserveCall, as_duration, as_timeout

        self._require_shared_daemon()
        call = ReserveCall(self, self._daemon, count, why, bool(wait), as_timeout(timeout), on_wait)
        if time_limit is not None:
            call.options["TimeLimit"] = as_duration("time_limit", time_limit)
        if independent:
            call.options["Independent"] = True
        descriptor, granted = await call.run(devices, type, min_memory, idle)
        assert descriptor is not None
        return Reservation(descriptor, granted)

    async def reserve_for(
        self,
        duration: float | str,
        devices: Query | Iterable[str | int | DeviceInfo] = None,
        *,
        count: int = 1,
        why: str = "",
        wait: bool = True,
        timeout: float | str | None = None,
        type: str | None = None,
        min_memory: int | str | None = None,
        idle: bool | None = None,
        on_wait: Callable[[Waiter | None], None] | None = None,
    ) -> list[DeviceInfo]:
        """Hold devices for this user, for seconds or a text such as "4h", or until `release`.

        The hold outlasts this program. The other arguments are those of `reserve`.
        """
        from syncd.client.reservation import ReserveCall, as_duration, as_timeout

        self._require_shared_daemon()
        call = ReserveCall(self, self._daemon, count, why, bool(wait), as_timeout(timeout), on_wait)
        call.seconds = as_duration("the duration", duration)
        _, granted = await call.run(devices, type, min_memory, idle)
        return granted

    async def release(
        self, devices: Query | Iterable[Query] = None, *, force: bool = False
    ) -> list[str]:
        """End the holds on these devices, or else this user's timed ones, and return their ids.

        With `force`, an administrator ends another user's. No process is stopped.
        """
        queries = [query_text(device) for device in as_queries(devices)]
        arguments = ("asa{sv}", queries, {"Force": variant(bool(force))})
        (ids,) = await self._daemon.call_manager("Release", *arguments, returns="as", limit=_SLOW)
        return list(ids)

    async def should_release(self, device: Query) -> bool:
        """Whether someone else is waiting for this device. Ask between two pieces of work."""
        # An Info is not looked up, so that a device that has gone gives True and no error.
        if not isinstance(device, DeviceInfo):
            device = await self.device(device)
        (wanted,) = await self._daemon.call_manager("ShouldRelease", "s", device.id, returns="b")
        return bool(wanted)

    async def queue(self) -> list[Waiter]:
        """Who is waiting for a device, in the order of asking."""
        (found,) = await self._daemon.call_manager("ListQueue", "a{sv}", {}, returns="aa{sv}")
        return [parse(Waiter, each) for each in found]

    async def cancel_waiter(self, pid: int) -> None:
        """Fail that process's requests in the queue. Another user's needs an administrator."""
        if not 0 <= pid < 2**32:
            raise InvalidInput(f"{pid} is not a pid")
        await self._daemon.call_manager("CancelWaiter", "u", pid, returns="", limit=_SLOW)

    async def drain(self, query: Query, why: str) -> None:
        """For an administrator: grant the device to nobody until `undrain`. A hold on it stays."""
        arguments = ("ss", query_text(query), well_formed(why[:1024]))
        await self._daemon.call_manager("Drain", *arguments, returns="", limit=_SLOW)

    async def undrain(self, query: Query) -> bool:
        """For an administrator. Returns whether the device was out of service."""
        arguments = ("s", query_text(query))
        (was,) = await self._daemon.call_manager("Undrain", *arguments, returns="b", limit=_SLOW)
        return bool(was)

    async def history(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        user: str | None = None,
        device: Query = None,
        type: str | None = None,
        last: int | None = None,
    ) -> list[HistoryEntry]:
        """What happened, oldest first, or only the `last` rows. Times are Unix times."""
        if last is not None and last < 0:
            raise InvalidInput(f"last must be 0 or more, not {last}")
        options = await self._history_options(since, until, user, device, type)
        entries: list[HistoryEntry] = []
        while (last is None or len(entries) < last) and (rows := await self._history_page(options)):
            entries += map(parse_history_row, rows)
            options["Before"] = variant(rows[-1][0])
        entries = entries[:last]
        entries.reverse()
        return sorted(entries, key=lambda entry: entry.time)

    async def stream_history(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        user: str | None = None,
        device: Query = None,
        type: str | None = None,
    ) -> AsyncIterator[HistoryEntry]:
        """The rows of `history`, without holding them all in memory."""
        options = await self._history_options(since, until, user, device, type)
        options["After"] = variant(0)
        while rows := await self._history_page(options):
            for row in rows:
                yield parse_history_row(row)
            options["After"], options["Since"] = map(variant, rows[-1][:2])

    async def history_totals(
        self,
        by: Literal["user", "device", "type"],
        *,
        since: float | None = None,
        until: float | None = None,
        user: str | None = None,
        device: Query = None,
        type: str | None = None,
    ) -> list[HistoryTotal]:
        """How long devices were held and used within the period; open holds count up to now."""
        arguments = ("sa{sv}", by, await self._history_options(since, until, user, device, type))
        (found,) = await self._daemon.call_manager(
            "SumHistory", *arguments, returns="aa{sv}", limit=_SLOW
        )
        return [parse(HistoryTotal, each) for each in found]

    @property
    def _daemon(self) -> DaemonConnection:
        if self._opened is None:
            raise InvalidInput(
                "the client is not open", "Use it in `async with Client() as client`."
            )
        return self._opened

    def _require_local(self, action: str) -> None:
        if self._host is not None:
            raise NotSupported(
                f"cannot {action} on another machine", "Run this there, through ssh."
            )

    def _require_shared_daemon(self) -> None:
        self._require_local("reserve a device")
        if self.embedded:
            raise ServiceUnavailable("a reservation means nothing without the shared daemon")

    @asynccontextmanager
    async def _using(self, query: Query) -> AsyncIterator[str]:
        """Yield a handheld's path, and add the holder to a Reserved error, which lacks it."""
        info = await self.handheld(query)
        try:
            yield info.path
        except Reserved as refusal:
            refusal.holder = info.holder
            raise

    async def _get_usage(self, device: DeviceInfo) -> Any:
        (found,) = await self._daemon.call(
            device.path, names.DEVICE, "GetUsage", returns="a{sv}", limit=_SLOW
        )
        return found

    async def _parse_usage(self, answers: dict[str, Any]) -> dict[str, Usage]:
        local = await self._daemon.shares_pids()
        return {path: parse_usage(found, name_processes=local) for path, found in answers.items()}

    async def _history_page(self, options: dict[str, Variant]) -> list[list[Any]]:
        (rows,) = await self._daemon.call_manager(
            "ListHistory", "a{sv}", options, returns=names.HISTORY_ROWS, limit=_SLOW
        )
        return list(rows)

    async def _history_options(
        self,
        since: float | None,
        until: float | None,
        user: str | None,
        device: Query,
        type: str | None,
    ) -> dict[str, Variant]:
        options: dict[str, object] = {
            name.title(): as_seconds(name, moment)
            for name, moment in (("since", since), ("until", until))
            if moment is not None
        }
        if user is not None:
            options["User"] = well_formed(user)
        if type is not None:
            options["Type"] = well_formed(type).lower()
        if query := query_text(device):
            try:
                options["Device"] = (await self._named(query)).id
            except NoSuchDevice as missing:
                # The query may be the id of a disconnected device, unless it is a device number.
                if query.removeprefix(names.DEVICE_PATH_PREFIX).removeprefix("dev").isdecimal():
                    advice = "Name a device that has left by its id, which `syncctl history` shows."
                    raise NoSuchDevice(missing.message, advice) from None
                options["Device"] = well_formed(query)
        return {name: variant(value) for name, value in options.items()}


def list_devices(
    kind: Kind | str | None = None,
    *,
    bus: str | None = None,
    host: str | None = None,
    timeout: float = 10,
) -> list[DeviceInfo]:
    """The full Info model of every device, or of those of one kind.

    Where syncd is not installed as a service, a private daemon runs for this call.
    """
    shared = Client(bus, timeout, host=host)

    async def fetch() -> list[DeviceInfo]:
        installed = host is not None or await shared_daemon_expected(bus, timeout)
        async with shared if installed else Client(timeout=timeout, embedded=True) as client:
            return await client.devices(kind, full=True)

    return _run_blocking(fetch())


@contextmanager
def reserve(
    devices: Query | Iterable[str | int | DeviceInfo] = None,
    *,
    bus: str | None = None,
    allow_visible: bool = False,
    **options: Any,
) -> Iterator["Reservation"]:
    """Client.reserve for blocking code, with its options.

    Within the block, `os.environ` has the variables that `syncctl run` would set. If a driver would
    still show another card, this raises NotSupported, unless that is allowed.
    """
    from syncd.client.reservation import require_others_hidden

    advice = (
        "Reserve {all} with count={count}. If this program keeps to the reservation's devices, "
        "pass allow_visible=True."
    )

    async def ask() -> "Reservation":
        async with Client(bus) as client, AsyncExitStack() as on_failure:
            held = on_failure.enter_context(await client.reserve(devices, **options))
            if not allow_visible:
                await require_others_hidden(client, held.devices, None, advice)
            on_failure.pop_all()
            return held

    with _run_blocking(ask()) as held:
        variables = held.environment
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield held
        finally:
            for name in variables:
                os.environ.pop(name, None)
            os.environ.update(before)


def _run_blocking(work: Coroutine[Any, Any, _Result]) -> _Result:
    """The caller's thread may be running an event loop already, as a notebook's is."""
    interrupted: Future[None] = Future()

    async def run() -> _Result:
        task = asyncio.create_task(work)
        asyncio.wrap_future(interrupted).add_done_callback(lambda _: task.cancel())
        return await task

    pool = ThreadPoolExecutor(max_workers=1)
    outcome = pool.submit(asyncio.run, run())
    try:
        return outcome.result()
    finally:
        # After Ctrl-C the work must stop, but waiting for that would delay the caller.
        if not outcome.done():
            interrupted.set_result(None)
        pool.shutdown(wait=False)


def _as_choice(choices: type[_Choice], value: str | None) -> _Choice | None:
    try:
        return None if value is None else choices(value)
    except ValueError:
        noun = choices.__name__.lower()
        raise InvalidInput(f"{value!r} is not a {noun}: give {' or '.join(choices)}") from None
