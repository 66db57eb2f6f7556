"""A hold on devices, and the request that waits for one."""

import asyncio
import itertools
import logging
import math
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from io import FileIO
from typing import TYPE_CHECKING, Self

from syncd.bus.names import MANAGER, MANAGER_PATH, SERVICE, WARNED_MODE_BIT
from syncd.bus.properties import variant
from syncd.client.choice import as_seen_here, limited_cards, outside, own_allocation
from syncd.client.connection import DaemonConnection, MaxPendingCalls
from syncd.client.replies import parse, user_and_command
from syncd.errors import (
    DaemonLost,
    DeviceLost,
    InvalidInput,
    NoSuchDevice,
    NotSupported,
    Reserved,
    ServiceUnavailable,
    SyncdError,
)
from syncd.models import AcceleratorType, DeviceInfo, HandheldInfo, Kind, Waiter
from syncd.opencl.pinning import container_variables, pin_variables
from syncd.opencl.probe.identity import locate
from syncd.opencl.ranking import accelerators_in, fits
from syncd.opencl.selectors import saved_selection, selectors_of, unpinned_environment
from syncd.opencl.visibility import Pin, PinChecker
from syncd.selection import Query, as_queries, choose, names_hardware, query_text
from syncd.util.durations import MAX_SECONDS, as_seconds, parse_duration
from syncd.util.text import parse_size, printable, well_formed

if TYPE_CHECKING:
    from syncd.client.client import Client

RESERVED_VARIABLE = "SYNCCTL_RESERVED"
DEVICE_VARIABLE = "SYNCCTL_DEVICE"

_FIRST_LOOK_SECONDS = 0.05
_LOOK_SECONDS = 2.0
# A reading that takes less than this is not worth a message.
_USUAL_READING_SECONDS = 1.5
_WARNING_CHECK_SECONDS = 0.5
_RETURN_SECONDS = 30
_SHOWN_COMMAND_LENGTH = 60
_TAGS = itertools.count()

_Reply = tuple[FileIO | None, list[str]]


class Reservation:
    """Lasts until every copy of its descriptor is closed, so a crash releases it."""

    def __init__(self, descriptor: FileIO, devices: list[DeviceInfo]) -> None:
        # Without their holder, they equal those of a listing that was made before.
        self.devices = [device.model_copy(update={"holder": None}) for device in devices]
        # The holder is another if the device is also under the user's timed hold.
        holder = devices[0].holder
        self.until = holder.until if holder and holder.pid else None
        self._descriptor = descriptor
        if holder and holder.idle_release:
            # A thread, since the holder may block, or have no event loop at all.
            watched = weakref.ref(descriptor), ", ".join(device.label for device in devices)
            threading.Thread(target=_log_idle_warnings, args=watched, daemon=True).start()

    @property
    def environment(self) -> dict[str, str]:
        """The variables that `syncctl run` would set, to add to `os.environ` or to a child's."""
        pin = pin_variables(accelerators_in(self.devices), os.environ)
        return pin | holder_variables(self.devices, os.environ)

    @property
    def ended(self) -> bool:
        """Whether it is closed, or the daemon has ended it: by force, or at a time limit."""
        # The descriptor is a FIFO, which the daemon deletes when the reservation ends.
        return self._descriptor.closed or os.fstat(self.fileno()).st_nlink == 0

    def fileno(self) -> int:
        return self._descriptor.fileno()

    def close(self) -> None:
        self._descriptor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _log_idle_warnings(descriptor: Callable[[], FileIO | None], labels: str) -> None:
    """Runs until the descriptor is closed. Unless logging is set up, the warning goes to stderr."""
    warned = False
    with suppress(OSError, ValueError):
        while held := descriptor():
            was_warned, warned = warned, bool(os.fstat(held.fileno()).st_mode & WARNED_MODE_BIT)
            # A reservation that its program has dropped must not be kept alive from here.
            del held
            if warned and not was_warned:
                logging.getLogger("syncd").warning(
                    "syncd: your reservation of %s is idle while someone waits, and will be "
                    "released once nothing runs on it; `syncctl queue` says from when",
                    labels,
                )
            time.sleep(_WARNING_CHECK_SECONDS)


def holder_variables(devices: Sequence[DeviceInfo], base: Mapping[str, str]) -> dict[str, str]:
    """What tells a command, and its own `syncctl` calls, which devices are held for it."""
    held = inherited_reservations() | {device.id for device in devices}
    variables = {RESERVED_VARIABLE: ",".join(sorted(held))}
    if len(devices) == 1:
        variables[DEVICE_VARIABLE] = devices[0].id
    elif DEVICE_VARIABLE in base and base[DEVICE_VARIABLE] not in held:
        # A value from the user's shell would send the command to a device that is not held.
        variables[DEVICE_VARIABLE] = ""
    if accelerators := accelerators_in(devices):
        variables |= container_variables(accelerators) | saved_selection(unpinned_environment(base))
    return variables


def inherited_reservations() -> set[str]:
    """The ids of the devices that an enclosing `syncctl run` holds for us."""
    return set(filter(None, os.environ.get(RESERVED_VARIABLE, "").split(",")))


async def require_others_hidden(
    client: "Client", devices: Sequence[DeviceInfo], pin: Pin | None, advice: str
) -> None:
    """Raises NotSupported if the variables for these devices leave another card visible.

    No harm comes of seeing a CPU, which is shared anyway, or a card that nobody else can hold.
    `advice` may name the devices as {held}, and with the visible ones as {all} and {count}.
    """
    held = accelerators_in(devices)
    if not (pin := pin or await PinChecker().pin(held)).warnings:
        return
    ours = inherited_reservations().union(*(card.hardware_ids for card in held))
    drivers = {card.driver_library for card in held}
    visible = [
        card
        for card in await client.accelerators()
        if card.id not in ours and card.type != "cpu" and card.driver_library in drivers
        # Where the check gave no answer, a card that no variable can hide counts as visible.
        if locate([card], pin.others) or not (pin.complete or selectors_of(card))
    ]
    if visible:
        own, others = ([card.label for card in cards] for cards in (held, visible))
        raise NotSupported(
            f"{visible[0].platform} cannot hide {', '.join(others)}, so a program could compute "
            "on a card that someone else holds",
            advice.format(held=",".join(own), all=",".join(own + others), count=len(own + others)),
        )


@dataclass
class ReserveCall:
    """One request for devices. It reports its place, and keeps it when the daemon restarts."""

    client: "Client"
    daemon: DaemonConnection
    count: int
    why: str
    wait: bool
    timeout: float | None
    on_wait: Callable[[Waiter | None], None] | None
    # The length of a hold that has no descriptor.
    seconds: float | None = None
    options: dict[str, object] = field(default_factory=dict)
    # Empty if the choice is left to the daemon.
    named: list[DeviceInfo] = field(default_factory=list)
    # Identifies this request among those of its connection.
    tag: str = field(default_factory=lambda: str(next(_TAGS)))

    def __post_init__(self) -> None:
        self.count, self.why = operator.index(self.count), well_formed(self.why[:1024])
        if not 0 <= self.count < 2**32:
            raise InvalidInput("a reservation needs a count of 0 or more")

    async def run(
        self,
        devices: Query | Iterable[Query],
        type: str | None,
        min_memory: int | str | None,
        idle: bool | None,
    ) -> tuple[FileIO | None, list[DeviceInfo]]:
        of_type, memory = _as_type(type), _as_size(min_memory)
        conditions = {"Type": of_type, "MinFreeMemory": memory or None}
        conditions["Idle"] = None if idle is None else bool(idle)
        self.options |= {name: value for name, value in conditions.items() if value is not None}
        if devices is not None:
            self.named = await self._find(as_queries(devices))
        if len(self.named) != (self.count or 1):
            # A daemon that cannot choose refuses this option. Without it, it would give any device.
            self.options.setdefault("Type", "")
        cards = []
        if not self.named or any(each.kind == Kind.ACCELERATOR for each in self.named):
            cards = await limited_cards(self.client, wait=self.wait and not self.named)
        allocation = await own_allocation(cards)
        if cards:
            self.options["Among"] = [
                card.id for card in cards if card.id not in allocation.excluded
            ]
        try:
            descriptor, paths = await self._request()
        except NoSuchDevice:
            ids = {each.id for each in self.named or cards}
            fitting = [each for each in cards if each.id in ids and fits(each, of_type, memory)]
            if excluded := [each for each in fitting if each.id in allocation.excluded]:
                raise outside(allocation, excluded) from None
            raise
        with ExitStack() as on_failure:
            if descriptor:
                on_failure.enter_context(descriptor)
            granted = [as_seen_here(await self.client.device(path), allocation) for path in paths]
            on_failure.pop_all()
        return descriptor, granted

    async def _find(self, given: list[Query]) -> list[DeviceInfo]:
        if not given:
            raise InvalidInput("a reservation needs at least one device")
        queries = [query_text(device) for device in given]
        if len(given) == 1 and isinstance(given[0], HandheldInfo):
            # Skip the listing: a batch reserves handhelds one by one, which would be quadratic.
            return [await self.client.device(given[0])]
        connected = await self.client.devices(full=names_hardware(*queries))
        return [choose(connected, query) for query in queries]

    async def _request(self) -> _Reply:
        try:
            return await self._outlast_restarts()
        except Reserved as refusal:
            if refusal.pids:
                named = refusal.message + await self._describe(refusal.pids)
                raise Reserved(named, refusal.advice, refusal.holder) from None
            raise
        except InvalidInput as error:
            if error.message.endswith("unknown key"):
                advice = "Upgrade the service, and restart it."
                raise NotSupported("the daemon is older than this program", advice) from error
            raise
        except asyncio.CancelledError:
            cancel = (SERVICE, MANAGER_PATH, MANAGER, "CancelReserve", "s", self.tag)
            self.daemon.bus.tell(*cancel)
            raise

    async def _outlast_restarts(self) -> _Reply:
        started, restarted = time.monotonic(), False
        while True:
            try:
                return await (self._resume(started) if restarted else self._call(self.timeout))
            except (DaemonLost, ServiceUnavailable):
                if not self.wait:
                    raise
            restarted = True
            if self.on_wait:
                self.on_wait(None)
            # This raises DaemonLost if it is the bus that has gone.
            returning = self.daemon.bus.wait_for_name(SERVICE)
            try:
                await asyncio.wait_for(returning, self._time_left(started))
            except TimeoutError:
                raise DaemonLost(
                    f"gave up after {self.timeout:g} s: the daemon has stopped",
                    ServiceUnavailable.default_advice,
                ) from None

    def _time_left(self, started: float) -> float | None:
        if self.timeout is None:
            return None
        # Never 0: the daemon takes that as "do not wait", and gives a different message.
        return max(round(started + self.timeout - time.monotonic(), 1), 0.1)

    async def _resume(self, started: float) -> _Reply:
        try:
            return await self._call(self._time_left(started), Resume=True)
        except InvalidInput:
            # No place was kept, so join the queue again.
            await self._await_named(min(self._time_left(started) or math.inf, _RETURN_SECONDS))
            return await self._call(self._time_left(started))

    async def _await_named(self, seconds: float) -> None:
        """A new daemon numbers its devices afresh, and handhelds dial in some time after it."""
        deadline = time.monotonic() + seconds
        while self.named:
            connected = {device.id: device for device in await self.client.devices()}
            found = [connected[each.id] for each in self.named if each.id in connected]
            if len(found) >= (self.count or 1):
                self.named = found
                return
            if time.monotonic() >= deadline:
                raise DeviceLost("a device that was waited for has gone", "")
            await asyncio.sleep(_LOOK_SECONDS)

    async def _call(self, timeout: float | None, **more: object) -> _Reply:
        options = self.options | more | {"Wait": self.wait, "Tag": self.tag}
        options |= {"Inherited": sorted(inherited_reservations()), "HolderInError": True}
        if timeout is not None:
            options["Timeout"] = timeout
        given = {name: variant(value) for name, value in options.items()}
        first = ([device.path for device in self.named], self.count, self.why)
        limit = MaxPendingCalls.QUEUED if self.wait else MaxPendingCalls.SLOW
        call = partial(self.daemon.call_manager, limit=limit)
        reporter = asyncio.create_task(self._report_place())
        try:
            if self.seconds is None:
                descriptor, paths = await call("Reserve", "aousa{sv}", *first, given, returns="hao")
                return descriptor, paths
            (paths,) = await call(
                "ReserveFor", "aousda{sv}", *first, self.seconds, given, returns="ao"
            )
            return None, paths
        finally:
            reporter.cancel()

    async def _report_place(self) -> None:
        started, delay, told = time.monotonic(), _FIRST_LOOK_SECONDS, None
        own = {"Tag": variant(self.tag)}
        while self.on_wait:
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LOOK_SECONDS)
            with suppress(SyncdError):
                (found,) = await self.daemon.call_manager(
                    "ListQueue", "a{sv}", own, returns="aa{sv}"
                )
                if not found:
                    continue
                waiter = parse(Waiter, found[0])
                # A card is read again whenever it is released, which is no news either.
                is_usual = told or time.monotonic() - started < _USUAL_READING_SECONDS
                if not (waiter.reading and is_usual) and (waiter.place, waiter.reading) != told:
                    told = waiter.place, waiter.reading
                    reason = waiter.reason + await self._describe(waiter.pids)
                    self.on_wait(waiter.model_copy(update={"reason": reason}))

    async def _describe(self, pids: Sequence[int]) -> str:
        """Whose these processes are, as a text to append to the daemon's reason."""
        if not (pids and await self.daemon.shares_pids()):
            return ""
        text = ""
        for pid in pids:
            user, command = user_and_command(pid)
            if user:
                text += f"; process {pid} is {user}'s: {(command or '?')[:_SHOWN_COMMAND_LENGTH]}"
        return printable(text)


def as_duration(name: str, value: float | str) -> float:
    """Seconds, or a text such as "4h"."""
    seconds = parse_duration(value) if isinstance(value, str) else as_seconds(name, value)
    if not 0 < seconds <= MAX_SECONDS:
        raise InvalidInput(f"{name} must be more than 0 seconds, and at most {MAX_SECONDS}")
    return seconds


def as_timeout(value: float | str | None) -> float | None:
    if isinstance(value, str):
        return parse_duration(value)
    return None if value is None else as_seconds("timeout", value)


def _as_type(name: str | None) -> str | None:
    if name is not None and name.lower() not in list(AcceleratorType):
        raise InvalidInput(f"{name!r} is not a type: give one of {', '.join(AcceleratorType)}")
    return name and name.lower()


def _as_size(size: int | str | None) -> int:
    if size is None or isinstance(size, str):
        return 0 if size is None else parse_size(size)
    if not 0 <= size < 2**64:
        raise InvalidInput(f"min_memory must be 0 or more bytes, not {size}")
    return int(size)
