"""The devices and their usage as streams, and waiting for a device to appear, change or leave."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from syncd.bus import names
from syncd.bus.codec import Message
from syncd.client.connection import DaemonConnection
from syncd.client.replies import (
    device_properties,
    in_order,
    merged,
    parse,
    parse_device,
    parse_state,
)
from syncd.errors import (
    DaemonLost,
    LimitExceeded,
    MalformedReply,
    ServiceUnavailable,
    SyncdError,
    TimedOut,
    Unreachable,
)
from syncd.models import DaemonInfo, DeviceInfo, Event, Kind, Problem, State, Usage, Waiter
from syncd.selection import matching
from syncd.util.durations import as_seconds

if TYPE_CHECKING:
    from syncd.client.client import Client

MAX_UNREAD_CHANGES = 2**16

_FROM_DAEMON = f"type='signal',sender='{names.SERVICE}'"
_RULES = (
    f"{_FROM_DAEMON},interface='{names.OBJECT_MANAGER}'",
    f"type='signal',sender='{names.BUS}',member='NameOwnerChanged',arg0='{names.SERVICE}'",
)
_DEVICE_INTERFACES = (names.DEVICE, names.HANDHELD, names.ACCELERATOR)
_SIGNATURES = {
    "InterfacesAdded": "oa{sa{sv}}",
    "InterfacesRemoved": "oas",
    "PropertiesChanged": "sa{sv}as",
    "NameOwnerChanged": "sss",
}

_Happening = Literal["present", "added", "changed", "removed"]
Events = AsyncGenerator[Event, None]

# Attempts grow rarer, since a server may ban an address that keeps failing to log in.
_LONGEST_PAUSE_SECONDS = 30


class LiveEvent(Event):
    """A device's event has its `usage`, and any other has the daemon's `problems` and `waiters`."""

    usage: Usage = Field(default_factory=Usage)
    problems: Sequence[Problem] = ()
    waiters: Sequence[Waiter] = ()


class _Inbox:
    """Queues the signals that follow the snapshot and come from the daemon that sent it."""

    def __init__(self, ignored: Sequence[str]) -> None:
        self.items: asyncio.Queue[Message | SyncdError] = asyncio.Queue()
        self._ignored = ignored
        self._daemon: str | None = None

    def start(self, snapshot: Message) -> None:
        self._daemon = snapshot.sender

    def receive(self, signal: Message) -> None:
        if self._daemon is None or signal.sender not in (self._daemon, names.BUS):
            return
        if self.items.qsize() >= MAX_UNREAD_CHANGES:
            self._daemon = None
            self.items.put_nowait(LimitExceeded("too many changes have gone unread"))
        elif signal.member in _SIGNATURES and not self._is_ignored(signal):
            self.items.put_nowait(signal)

    async def next_signal(self) -> Message:
        if isinstance(item := await self.items.get(), SyncdError):
            raise item
        if item.signature != _SIGNATURES[item.member]:
            raise MalformedReply(f"the signal {item.member} carries ({item.signature})")
        return item

    def _is_ignored(self, signal: Message) -> bool:
        """Signals also arrive that another stream on this connection has asked for."""
        if not self._ignored or signal.signature != _SIGNATURES["PropertiesChanged"]:
            return False
        return signal.body[0] in self._ignored


@asynccontextmanager
async def _following(
    daemon: DaemonConnection, *, live: bool
) -> AsyncIterator[tuple[dict[str, dict[str, Any]], _Inbox]]:
    """Yield each device's properties, by path, and the inbox of all changes to them."""
    live_interfaces = (names.USAGE, names.MANAGER)
    inbox = _Inbox(ignored=() if live else live_interfaces)
    rules = [
        f"{_FROM_DAEMON},interface='{names.PROPERTIES}',arg0='{interface}'"
        for interface in _DEVICE_INTERFACES + (live_interfaces if live else ())
    ]

    async def report_loss() -> None:
        inbox.items.put_nowait(await daemon.bus.wait_ended())

    watcher = asyncio.create_task(report_loss())
    try:
        async with daemon.bus.subscribed([*_RULES, *rules], inbox.receive):
            yield device_properties(await daemon.managed_objects(on_reply=inbox.start)), inbox
    finally:
        # No await here: at exit, asyncio closes an abandoned stream's generators all at once.
        watcher.cancel()


async def stream_events(daemon: DaemonConnection) -> AsyncGenerator[Event, None]:
    """A snapshot, `synced`, then changes, with no gap or duplicate.

    It ends only by raising, as with DaemonLost when the daemon or the bus goes away.
    """
    async with _following(daemon, live=False) as (known, inbox):
        for device in in_order(known):
            yield Event(event="present", device=device)
        yield Event(event="synced")
        while True:
            for event, properties in _apply(await inbox.next_signal(), known):
                yield Event(event=event, device=parse_device(properties))


async def live_events(
    client: "Client", kind: Kind | None, *, sampled: Kind | None = None, poll: float | None = None
) -> AsyncGenerator[LiveEvent, None]:
    """The events of one kind of device or all, with changes of usage among them.

    A `changed` with no device comes each time that no change is left unread. The daemon samples
    the devices of the kind `sampled`, or else of `kind`, until the stream is closed. The queue is
    not signalled, so it is asked for every `poll` seconds, which also finds a silent daemon.
    """
    daemon, loop = client._daemon, asyncio.get_running_loop()
    local = await daemon.shares_pids()

    def with_usage(event: _Happening, properties: dict[str, Any]) -> Iterator[LiveEvent]:
        if kind in (None, properties.get("Kind")):
            usage = parse_state(properties, name_processes=local)
            yield LiveEvent(event=event, device=parse_device(properties), usage=usage)

    async with daemon.subscribed(sampled or kind), _following(daemon, live=True) as (known, inbox):
        manager = await daemon.manager_properties()
        problems, waiters = (
            parse(DaemonInfo, manager).problems,
            await client.queue() if poll else (),
        )
        for device in in_order(known):
            for event in with_usage("present", known[device.path]):
                yield event
        yield LiveEvent(event="synced", problems=problems, waiters=waiters)
        asked_at = loop.time()
        while True:
            try:
                async with asyncio.timeout_at(poll and asked_at + poll):
                    signal = await inbox.next_signal()
            except TimeoutError:
                waiters, asked_at = await client.queue(), loop.time()
            else:
                if signal.member == "PropertiesChanged" and signal.path == names.MANAGER_PATH:
                    manager |= signal.body[1]
                    problems = parse(DaemonInfo, manager).problems
                for change in _apply(signal, known):
                    for event in with_usage(*change):
                        yield event
            if inbox.items.empty():
                yield LiveEvent(event="changed", problems=problems, waiters=waiters)


async def stream_usage(
    events: AsyncGenerator[LiveEvent, None],
) -> AsyncGenerator[dict[str, Usage], None]:
    """A reader that falls behind skips to the latest state."""
    usage: dict[str, Usage] = {}
    given = None
    async with aclosing(events):
        async for event in events:
            if event.device and event.event == "removed":
                del usage[event.device.path]
            elif event.device:
                usage[event.device.path] = event.usage
            elif usage != given:
                given = dict(usage)
                yield dict(usage)


def _remember(known: dict[str, DeviceInfo], event: Event) -> None:
    """Apply an event to a mapping from paths to devices."""
    if event.device and event.event == "removed":
        del known[event.device.path]
    elif event.device:
        known[event.device.path] = event.device


def _apply(
    signal: Message, known: dict[str, dict[str, Any]]
) -> Iterator[tuple[_Happening, dict[str, Any]]]:
    """What the signal says has happened to a device, if anything, and that device's properties."""
    subject, detail, *_ = signal.body
    if signal.member == "NameOwnerChanged":
        if subject == names.SERVICE and detail:
            raise DaemonLost("the daemon has stopped")
    elif signal.member == "InterfacesAdded" and names.DEVICE in detail:
        known[subject] = merged(detail)
        yield "added", known[subject]
    elif signal.member == "InterfacesRemoved" and names.DEVICE in detail and subject in known:
        yield "removed", known.pop(subject)
    elif signal.member == "PropertiesChanged" and signal.path in known:
        known[signal.path].update(detail)
        yield "changed", known[signal.path]


async def wait_until(
    events: Events,
    query: str,
    kind: Kind | None,
    state: State | None,
    timeout: float | None,
    *,
    gone: bool = False,
) -> list[DeviceInfo]:
    """The matching devices, once there are some, or none if they are to be `gone`.

    The timeout starts after the snapshot, so 0 checks the present state.
    """
    now = asyncio.get_running_loop().time()
    deadline = None if timeout is None else now + as_seconds("timeout", timeout)
    devices: dict[str, DeviceInfo] = {}
    with suppress(TimeoutError):
        async with aclosing(events), asyncio.timeout(None) as limit:
            async for event in events:
                _remember(devices, event)
                if event.event == "present":
                    continue
                found = matching(devices.values(), query, kind)
                if bool(found := [each for each in found if state in (None, each.state)]) != gone:
                    return found
                if event.event == "synced":
                    limit.reschedule(deadline)
    subject = repr(query) if query else f"any {kind or 'device'}"
    goal = "leave" if gone else f"be {state}" if state else "appear"
    raise TimedOut(f"gave up after {timeout:g} s waiting for {subject} to {goal}")


async def follow_events(
    connect: Callable[[], AbstractAsyncContextManager["Client"]],
    on_loss: Callable[[Unreachable], None],
    stream: Callable[["Client"], Events] = lambda client: client.events(),
    *,
    never_give_up: bool = False,
) -> AsyncGenerator[Event, None]:
    """Events across restarts of the daemon, and of the bus. `on_loss` gets each new cause.

    When the daemon stops, each device is `removed`; when it is back, each is `added` again.
    It may raise only if the first daemon cannot be reached, or for a fault that will not pass.
    """
    known: dict[str, DeviceInfo] = {}
    started = stopped = False
    cause, pause = "", 1
    while True:
        try:
            async with connect() as client:
                if stopped:
                    # Only wait: a call would restart a daemon that someone stopped on purpose.
                    await client.wait_for_daemon()
                async with aclosing(stream(client)) as events:
                    async for event in events:
                        _remember(known, event)
                        renamed = started and event.event == "present"
                        yield event.model_copy(update={"event": "added"}) if renamed else event
                        if event.event == "synced":
                            started, cause, pause = True, "", 1
        except Exception as error:
            may_pass = isinstance(error, Unreachable) and not isinstance(error, MalformedReply)
            if not (never_give_up or (started and may_pass)):
                raise
            for path in list(known):
                yield Event(event="removed", device=known.pop(path))
            if str(error) != cause:
                on_loss(Unreachable(cause := str(error)))
            stopped = isinstance(error, DaemonLost | ServiceUnavailable)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
