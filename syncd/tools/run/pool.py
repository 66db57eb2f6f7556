"""Spreading a sweep's lines over devices, and keeping them off a card that fails them."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Generic, TypeVar

from syncd.cli.sharing import place_reporter
from syncd.client.choice import EVERY_DEVICE
from syncd.client.client import Client
from syncd.errors import (
    DaemonLost,
    DeviceLost,
    InvalidInput,
    LimitExceeded,
    Reserved,
    ServiceUnavailable,
    SyncdError,
    Unreachable,
)
from syncd.models import AcceleratorType, AcceleratorUsage, DeviceInfo, Waiter
from syncd.opencl.ranking import accelerators_in
from syncd.opencl.visibility import PinChecker
from syncd.tools.job_record import JobRecord, StepStatus
from syncd.tools.run.claims import Claim, Notify, RunOptions, already_ours
from syncd.util.durations import format_duration

_RETRY_SECONDS = 0.5

# A card rests after this many failures in a row, and each further one doubles the longest rest.
_FAILURES_BEFORE_REST = 2
_FIRST_REST_SECONDS = 60
_LONGEST_REST_SECONDS = 3600
# A card is set aside when its failures are less likely than this, at the other cards' rate.
_BY_CHANCE = 0.01
# In the record, its steps are the ids of the cards that are set aside.
_SET_ASIDE_UNIT = "set-aside"

Item = TypeVar("Item")


class Faults:
    """Tells a bad card from bad lines, by how lines fare on the other cards.

    A card that fails lines in a row rests until a line succeeds elsewhere. If it then fails again,
    it is set aside, also for the runs that retry those lines.
    """

    def __init__(self, record: JobRecord, notify: Notify, *, afresh: bool = False) -> None:
        self._record, self._notify = record, notify
        self._in_a_row: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._ended: Counter[str] = Counter()
        self._resting: set[str] = set()
        self._on_last_try: set[str] = set()
        if afresh:
            self.forget()
        entries = (record.entry(_SET_ASIDE_UNIT, card) for card in record.steps(_SET_ASIDE_UNIT))
        self._set_aside = {e.step: e.detail for e in entries if e.status == StepStatus.FAILED}

    def note(self, devices: Sequence[DeviceInfo], *, succeeded: bool) -> None:
        for device in devices:
            self._ended[device.id] += 1
            if succeeded:
                del self._in_a_row[device.id]
                self._resting.discard(device.id)
                self._on_last_try.discard(device.id)
                self._record.forget(_SET_ASIDE_UNIT, [device.id])
                self._set_aside.pop(device.id, None)
            else:
                self._note_failure(device)
        if succeeded:
            self._on_last_try |= self._resting
            self.end_rests()

    def _note_failure(self, device: DeviceInfo) -> None:
        self._failed[device.id] += 1
        self._in_a_row[device.id] += 1
        in_a_row = self._in_a_row[device.id]
        if in_a_row >= _FAILURES_BEFORE_REST:
            self._resting.add(device.id)
        if device.id in self._on_last_try and device.id not in self._set_aside:
            sound = self._ended.keys() - self._resting - self._on_last_try
            failed, ended = (
                sum(each[card] for card in sound) for each in (self._failed, self._ended)
            )
            if ended and (failed / ended) ** in_a_row < _BY_CHANCE:
                why = f"{in_a_row} lines in a row failed on it, while lines succeeded elsewhere"
                self._set_aside[device.id] = why
                self._record.mark(_SET_ASIDE_UNIT, device.id, StepStatus.FAILED, why)
                self.announce([device])

    def announce(self, devices: Iterable[DeviceInfo]) -> None:
        for device in devices:
            if why := self._set_aside.get(device.id):
                self._notify(f"{device.label} ({device.name}) is set aside: {why}")

    def usable(self, cards: Sequence[DeviceInfo], needed: int) -> list[DeviceInfo]:
        """Where most cards fail, the lines are to blame, and none is left out."""
        kept = [card for card in cards if card.id not in self._set_aside]
        rested = [card for card in kept if card.id not in self._resting]
        enough = (each for each in (rested, kept) if len(each) >= max(needed, len(cards) / 2))
        return next(enough, list(cards))

    @property
    def rest_seconds(self) -> float | None:
        """How long to wait for another card before a resting one is tried again."""
        rows = [self._in_a_row[card] for card in self._resting - self._set_aside.keys()]
        if not rows:
            return None
        doubled = _FIRST_REST_SECONDS << min(rows) - _FAILURES_BEFORE_REST
        return min(doubled, _LONGEST_REST_SECONDS)

    def end_rests(self) -> None:
        self._resting.clear()

    def forget(self) -> None:
        self._record.forget(_SET_ASIDE_UNIT)


class DevicePool(Generic[Item]):
    """One queue of work. Each item asks the daemon for its devices, as any other request does.

    With several items to a device, a further item joins those that are running there, unless
    someone else is waiting for it or it lacks the memory.
    """

    def __init__(
        self,
        client: Client,
        options: RunOptions,
        work: Callable[[Item, Claim, dict[str, str]], Coroutine[None, None, bool]],
        notify: Notify,
        faults: Faults,
    ) -> None:
        self._client = client
        self._options = options
        self._work = work
        self._notify = notify
        self._faults = faults
        self._queue: deque[Item] = deque()
        self._checker = PinChecker(cuda_indexes=options.cuda_indexes)
        self._listed: Sequence[DeviceInfo] | None = None
        self._idle = True
        # The devices that an enclosing `syncctl run` holds. If there are any, only they are used.
        self._ours: list[DeviceInfo] = []
        self._held: list[DeviceInfo] = []
        # Those of the type that the daemon first gave, or else the listed ones.
        self._candidates: Sequence[DeviceInfo] = []
        self._released = asyncio.Event()
        # Those that were free at the start, and an event that is set once each has an item.
        self._first_devices: list[DeviceInfo] = []
        self._spread = asyncio.Event()
        self._asking: asyncio.Task[None] | None = None
        # Runs only while the pool has no device at all.
        self._timeout = asyncio.timeout(None)
        self._failure: SyncdError | None = None

    async def run(self, items: Iterable[Item]) -> None:
        self._queue.extend(items)
        needs = self._options.needs
        self._listed = listed = await needs.listed(self._client)
        if listed and len(accelerators_in(listed)) < len(listed):
            raise InvalidInput(
                "--each works on accelerators", "For handhelds, see `syncctl batch`."
            )
        # Each request is for one of them, so the daemon cannot tell that all were named.
        self._idle = not needs.names_devices or needs.count_among(listed) < len(listed or ())
        self._ours = await already_ours(self._client, listed, needs)
        self._choose_among(self._ours or listed or [])
        if 0 < len(self._ours) < self._options.devices_per_line:
            raise InvalidInput("the enclosing `syncctl run` holds fewer devices than a line needs")
        try:
            # An item whose device turns out to have gone is put back.
            while self._queue and not self._failure:
                async with asyncio.timeout(None) as self._timeout, asyncio.TaskGroup() as tasks:
                    self._restart_timeout()
                    self._asking = tasks.create_task(self._keep_asking(tasks))
        except TimeoutError:
            if not self._timeout.expired():
                raise
            waited = format_duration(self._options.timeout or 0)
            raise Reserved(f"gave up after {waited} without a device") from None
        if self._queue and self._failure:
            raise self._failure

    async def _keep_asking(self, tasks: asyncio.TaskGroup) -> None:
        size = self._options.devices_per_line
        limits = (self._options.needs.count, len(self._ours), len(self._queue) * size)
        most = min(filter(None, limits))
        try:
            while self._queue:
                own = [card for card in self._usable() if card not in self._held]
                if len(self._held) + size > most or (self._ours and len(own) < size):
                    self._spread.set()
                    self._released.clear()
                    await self._released.wait()
                elif held := (Claim(own[:size]) if self._ours else await self._next_claim()):
                    self._held += held.devices
                    self._restart_timeout()
                    tasks.create_task(self._serve(held, self._queue.popleft()))
        except SyncdError as error:
            # The items that are running go on to their end.
            self._failure = error
        finally:
            self._spread.set()

    async def _next_claim(self) -> Claim | None:
        if self._spread.is_set():
            await self._client.wait_for_daemon()
            # Very short items can exceed the daemon's rate limit, or it may just be stopping.
            with suppress(LimitExceeded, DaemonLost, ServiceUnavailable):
                return await self._wait_for_usable()
            await asyncio.sleep(_RETRY_SECONDS)
            return None
        try:
            held = await self._reserve(wait=False)
            if not self._is_usable(held):
                held.close()
                return None
            self._first_devices += held.devices
            return held
        except Reserved as refusal:
            if not (self._options.wait or self._first_devices):
                raise
            # That the pool's own devices are taken is no news.
            unused = len(self._usable()) - len(self._first_devices)
            if self._first_devices and unused >= self._options.devices_per_line:
                self._notify(f"{refusal.message}; going on")
            if not self._options.wait:
                self._listed = self._candidates = self._first_devices
            self._spread.set()
            return None

    async def _wait_for_usable(self) -> Claim | None:
        rest = self._faults.rest_seconds if len(self._usable()) < len(self._candidates) else None
        try:
            # With no line running, nothing would end a card's rest.
            held = await self._reserve(wait=not rest or bool(self._held), timeout=rest)
        except Reserved:
            if not rest:
                raise
            self._faults.end_rests()
            return None
        if self._is_usable(held):
            return held
        # The card failed a line while this request was waiting.
        held.close()
        return None

    def _choose_among(self, cards: Sequence[DeviceInfo]) -> None:
        self._candidates = cards
        usable = self._usable()
        self._faults.announce(card for card in cards if card not in usable)

    def _usable(self) -> list[DeviceInfo]:
        return self._faults.usable(self._candidates, self._options.devices_per_line)

    def _is_usable(self, held: Claim) -> bool:
        left_out = {card.id for card in self._candidates} - {card.id for card in self._usable()}
        return left_out.isdisjoint(device.id for device in held.devices)

    async def _reserve(self, *, wait: bool, timeout: float | None = None) -> Claim:
        usable, needs = self._usable(), self._options.needs
        if listed := (usable if len(usable) < len(self._candidates) else self._listed):
            connected = {device.id for device in await self._client.devices()}
            listed = [device for device in listed if device.id in connected] or listed
        reservation = await self._client.reserve(
            listed,
            count=self._options.devices_per_line,
            why=self._options.why,
            wait=wait,
            timeout=timeout,
            type=needs.type,
            min_memory=needs.min_memory,
            idle=self._idle,
            # Items that join extend a hold, so its end is not known.
            time_limit=self._options.time_limit if self._options.per_device == 1 else None,
            independent=True,
            on_wait=self._report_place,
        )
        if not self._candidates:
            like = accelerators_in(reservation.devices)[0].type
            every = replace(needs, devices=EVERY_DEVICE, type=AcceleratorType(like))
            with ExitStack() as on_failure:
                on_failure.enter_context(reservation)
                self._choose_among(await every.listed(self._client) or [])
                on_failure.pop_all()
        return Claim(reservation.devices, reservation)

    def _report_place(self, waiter: Waiter | None) -> None:
        if not self._held:
            place_reporter(self._notify)(waiter)

    def _restart_timeout(self) -> None:
        seconds = self._options.timeout if self._queue and not self._held else None
        if not self._timeout.expired():
            self._timeout.reschedule(seconds and asyncio.get_running_loop().time() + seconds)

    async def _serve(self, held: Claim, first: Item) -> None:
        try:
            environment = await held.environment(
                self._client, self._options, self._checker, self._notify
            )
        except SyncdError as error:
            self._queue.appendleft(first)
            if isinstance(error, DeviceLost) and not self._ours:
                self._notify(error.message)
            else:
                self._failure = error
                self._stop_asking()
        else:
            await self._run_items(held, environment, first)
        finally:
            held.close()
            for device in held.devices:
                self._held.remove(device)
            self._released.set()
            self._restart_timeout()

    async def _run_items(self, held: Claim, environment: dict[str, str], first: Item) -> None:
        async with asyncio.TaskGroup() as tasks:
            running = {tasks.create_task(self._run_item(first, held, environment))}
            await self._spread.wait()
            giving_way = False
            while running:
                while self._queue and len(running) < self._options.per_device and not giving_way:
                    item = self._queue.popleft()
                    running.add(tasks.create_task(self._run_item(item, held, environment)))
                if not self._queue:
                    self._stop_asking()
                _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                giving_way = bool(running) and await self._should_release(held)

    async def _run_item(self, item: Item, held: Claim, environment: dict[str, str]) -> None:
        self._faults.note(held.devices, succeeded=await self._work(item, held, environment))

    def _stop_asking(self) -> None:
        if self._asking:
            self._asking.cancel()

    async def _should_release(self, held: Claim) -> bool:
        if held.ended or not self._is_usable(held):
            return True
        # A device that is already held keeps working without the daemon.
        with suppress(Unreachable, LimitExceeded):
            if needed := self._options.needs.min_memory:
                for usage in (await self._client.list_usage(held.devices)).values():
                    free = usage.memory_free_bytes if isinstance(usage, AcceleratorUsage) else None
                    if free is not None and free < needed:
                        return True
            for device in held.devices if held.reservation else ():
                if await self._client.should_release(device):
                    return True
        return False
