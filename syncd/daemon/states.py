"""The one state of each device: its latest reading, and what follows from that and its holder."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

from pydantic import BaseModel

from syncd.daemon.registry import Registry
from syncd.models import (
    AWAITING_READING,
    AcceleratorInfo,
    AcceleratorUsage,
    Activity,
    DeviceInfo,
    Kind,
    ProcessUsage,
    Usage,
)
from syncd.opencl.usage.activity import computing_processes, is_in_use
from syncd.util.durations import CLOCK_STEP_SECONDS
from syncd.util.text import user_name

if TYPE_CHECKING:
    from syncd.daemon.source import Source

# An accelerator's reading counts for this long. The next is due after 1 s, and late 1.8 s later.
READING_LIFETIME_SECONDS = 2.8
# A program may be starting, or between two kernels, so a card must be quiet this long to be idle.
QUIET_SECONDS = 60.0

# Longer than the pause before a reader that has failed is tried again.
_FAILURE_LIFETIME_SECONDS = 6.0
# A card that went unread for longer than this may have worked, so its idle time starts again.
_LONGEST_GAP_SECONDS = 60.0
_TICK_SECONDS = 1.0
_NAME_LIFETIME_SECONDS = 600
_IDLE_PERCENT = 5
_LATE = "its reading is late"
_NOT_SAMPLED = "it is not being read, since nobody has subscribed"


@dataclass(frozen=True)
class DeviceState:
    device: DeviceInfo
    figures: Usage
    # Why an accelerator that should have a reading has none.
    unread: str
    kept_for: str
    # Since when a held card has had next to no load, in seconds since the epoch.
    quiet_since: float | None

    @cached_property
    def usage(self) -> Usage:
        """The figures, with the activity."""
        state = {"activity": self.activity, "reason": self.reason, "idle_since": self.idle_since}
        return self.figures.model_copy(update=state)

    @property
    def awaits_reading(self) -> bool:
        """It has no reading, but not because one has failed or is late."""
        return self.unread in (AWAITING_READING, _NOT_SAMPLED)

    @property
    def has_failed(self) -> bool:
        """It has no reading, and none is on its way."""
        return bool(self.unread) and not self.awaits_reading and self.unread != _LATE

    @property
    def in_use(self) -> bool:
        return isinstance(self.figures, AcceleratorUsage) and bool(self.figures.in_use)

    @property
    def processes(self) -> list[ProcessUsage]:
        """Those that compute on it, largest first."""
        if not isinstance(self.figures, AcceleratorUsage):
            return []
        return sorted(computing_processes(self.figures), key=lambda each: -(each.memory_bytes or 0))

    @property
    def _uids(self) -> set[int | None]:
        """Who computes on it. None stands for a user who cannot be told.

        A holder's job runs as root under docker or sudo, so root's process may be the holder's.
        """
        return {
            None if each.uid == 0 and self.device.holder else each.uid for each in self.processes
        }

    @property
    def busy_for_holder(self) -> bool:
        """It is under load, which may be its holder's."""
        holder, load = self.device.holder, getattr(self.figures, "busy_percent", None) or 0
        uids = self._uids
        is_own = holder is not None and (not uids or not uids.isdisjoint({None, holder.uid}))
        return is_own and load >= _IDLE_PERCENT

    @property
    def unreserved_uids(self) -> set[int | None]:
        """Who is seen to compute on it without holding it."""
        if not self.in_use:
            return set()
        holder = self.device.holder
        return self._uids - {None, holder.uid} if holder else self._uids or {None}

    @property
    def abandoned(self) -> bool:
        """It is seen to be idle, with no process that is or may be its holder's."""
        holder, figures = self.device.holder, self.figures
        if not (holder and self.idle_since and isinstance(figures, AcceleratorUsage)):
            return False
        if figures.processes is None:
            return bool(figures.asleep)
        return not self.in_use and {None, holder.uid}.isdisjoint(p.uid for p in figures.processes)

    @property
    def idle_since(self) -> float | None:
        return self.quiet_since if self.activity is Activity.RESERVED_BUT_IDLE else None

    @cached_property
    def activity(self) -> Activity:
        holder = self.device.holder
        if self.device.out_of_service and not holder and not self.in_use:
            return Activity.OUT_OF_SERVICE
        if self.unread:
            return Activity.UNKNOWN
        if holder is None:
            unused = Activity.KEPT if self.kept_for else Activity.FREE
            return Activity.UNRESERVED_USE if self.in_use else unused
        if self.unreserved_uids:
            return Activity.USED_BY_ANOTHER
        if self.quiet_since is None:
            return Activity.RESERVED
        # It must show as idle before a short `idle_release` warns of that.
        needed = min(QUIET_SECONDS, (holder.idle_release or math.inf) / 2)
        paused = (self.figures.time or 0) - self.quiet_since < needed
        return Activity.RESERVED if paused else Activity.RESERVED_BUT_IDLE

    @cached_property
    def reason(self) -> str:
        """The activity in words."""
        holder = self.device.holder
        held = f"held by {holder.user}" if holder else ""
        match self.activity:
            case Activity.UNKNOWN:
                return self.unread
            case Activity.OUT_OF_SERVICE:
                return f"out of service: {self.device.out_of_service}"
            case Activity.KEPT:
                return f"kept for {self.kept_for}"
            case Activity.UNRESERVED_USE:
                users = self._other_users
                return "in use without a reservation" + (f" by {users}" if users else "")
            case Activity.USED_BY_ANOTHER:
                return f"used by {self._other_users}, but {held}"
            case Activity.RESERVED_BUT_IDLE:
                return f"reserved but idle: {held}"
        if holder and holder.uid and any(each.uid == 0 for each in self.processes):
            return f"{held}; root computes on it, perhaps for {holder.user}"
        return held

    @property
    def _other_users(self) -> str:
        uids = (uid for uid in self.unreserved_uids if uid is not None)
        return ", ".join(sorted(map(recent_user_name, uids)))


@dataclass
class _Reading:
    """What was last learnt of one device. The times are the event loop's."""

    figures: Usage = field(default_factory=Usage)
    failure: str = ""
    expires_at: float | None = None
    # How much longer than usual the next reading may take, since the source is steadily slow.
    slack: float = 0
    released_at: float = -math.inf

    @property
    def lifetime(self) -> float:
        return READING_LIFETIME_SECONDS + self.slack


class QuietSpell(BaseModel, defer_build=True):
    """The `seconds` for which a held card was seen with next to no load, leaving out gaps."""

    held_since: float | None
    # By the monotonic clock, which runs on across a restart of the daemon.
    seen_at: float
    seconds: float = 0


class States:
    """Keeps each device's state, and has the sources read for as long as someone needs it."""

    def __init__(self, registry: Registry) -> None:
        # Each gets the state before and after a change. A new device has none before.
        self.observers: list[Callable[[DeviceState | None, DeviceState], None]] = []
        self.sources: dict[str, Source] = {}
        self.quiet_spells: dict[str, QuietSpell] = {}
        self._registry, self._loop = registry, asyncio.get_running_loop()
        # These three are keyed by the devices' ids.
        self._states: dict[str, DeviceState] = {}
        self._readings: dict[str, _Reading] = {}
        self._kept_for: Mapping[str, str] = {}
        # Those that are held, or still have the processes that they had when a hold ended.
        self._watched_cards: set[str] = set()
        self._someone_waits = False
        self._subscribed_uids: Mapping[str, Collection[int]] = {}
        self._sampled_kinds: set[str] = set()
        self._wake = asyncio.Event()
        registry.observers.append(self._notice_device)

    def of(self, device: DeviceInfo) -> DeviceState:
        return self._states[device.id]

    def quiet_seconds(self, device: DeviceInfo) -> float:
        spell = self.quiet_spells.get(device.id)
        return spell.seconds if spell else 0

    async def read(self, devices: Sequence[DeviceInfo], uid: int) -> None:
        """Bring these states up to date for the user `uid`. It takes at most 2 s."""
        # A reading that began before a release does not count, so it may take a second one.
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                for _ in range(2):
                    readings = [
                        reading
                        for kind, source in self.sources.items()
                        for reading in source.read_if_due(self._of_kind(kind, devices), [uid])
                        if reading.in_progress
                    ]
                    for reading in readings:
                        await reading.wait()
                    devices = [each for each in devices if self._awaits_reading(each.id)]
                    if not (readings and devices):
                        return
                    limit.reschedule(max(reading.overdue_at for reading in readings))

    def record(self, device_id: str, figures: Usage, started: float, slack: float = 0) -> None:
        """`started` is the event loop's time when the reading began."""
        if reading := self._readings.get(device_id):
            if started < reading.released_at:
                self._wake.set()
            else:
                reading.slack = slack
                self._store(device_id, figures, "")

    def record_failure(self, device_id: str, reason: str) -> None:
        if device_id in self._readings:
            self._store(device_id, Usage(), reason)

    def record_delay(self, device_id: str) -> None:
        """The reading in progress is overdue."""
        if reading := self._readings.get(device_id):
            delay = _LATE if reading.figures.time else AWAITING_READING
            self._store(device_id, Usage(), reading.failure or delay)

    def set_kept(self, users_by_id: Mapping[str, str]) -> None:
        """For whom each free device is kept."""
        before, self._kept_for = self._kept_for, users_by_id
        for device in self._registry.with_ids(dict(before.items() ^ users_by_id.items())):
            self._update(device)

    def set_waiting(self, someone_waits: bool) -> None:
        self._someone_waits = someone_waits
        self._adjust_sampling()

    def set_subscribers(self, uids_by_kind: Mapping[str, Collection[int]]) -> None:
        """Sample the devices of these kinds, for these users."""
        self._subscribed_uids = uids_by_kind
        self._adjust_sampling()

    async def keep_current(self) -> None:
        """Start readings as they fall due, and drop old ones. With neither to do, it sleeps."""
        while True:
            self._wake.clear()
            due = [
                reading.due_at
                for kind in list(self._sampled_kinds)
                for reading in self.sources[kind].read_if_due(
                    self._of_kind(kind, self._registry.in_order()),
                    self._subscribed_uids.get(kind, ()),
                )
            ]
            now = self._loop.time()
            if self._sampled_kinds:
                due.append(now + _TICK_SECONDS)
            due += self._expire_readings(now)
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min((at for at in due if at > now), default=None)):
                    await self._wake.wait()

    def _of_kind(self, kind: str, devices: Sequence[DeviceInfo]) -> list[DeviceInfo]:
        return [each for each in devices if each.kind == kind and each.id in self._states]

    def _awaits_reading(self, device_id: str) -> bool:
        state = self._states.get(device_id)
        return state is not None and state.awaits_reading

    def _store(self, device_id: str, figures: Usage, failure: str) -> None:
        reading, device = self._readings[device_id], self._states[device_id].device
        reading.figures, reading.failure = _judged(device, figures), failure
        # A handheld's activity does not rest on its figures, which are kept with their time.
        if isinstance(device, AcceleratorInfo):
            lifetime = _FAILURE_LIFETIME_SECONDS if failure else reading.lifetime
            reading.expires_at = self._loop.time() + lifetime
            if device.kind not in self._sampled_kinds:
                self._wake.set()
        self._update(device)
        if device_id in self._watched_cards and not (device.holder or self.of(device).processes):
            self._watched_cards.remove(device_id)
            self._adjust_sampling()

    def _expire_readings(self, now: float) -> list[float]:
        """Returns when the others will expire."""
        sampled = Kind.ACCELERATOR in self._sampled_kinds
        for device_id, reading in self._readings.items():
            if reading.expires_at and reading.expires_at <= now:
                reading.figures = Usage()
                reading.failure = (reading.failure or _LATE) if sampled else ""
                reading.expires_at = now + READING_LIFETIME_SECONDS if sampled else None
                self._update(self._states[device_id].device)
        return [each.expires_at for each in self._readings.values() if each.expires_at]

    def _adjust_sampling(self) -> None:
        kinds = set(self._subscribed_uids)
        if self._someone_waits or self._watched_cards:
            kinds.add(Kind.ACCELERATOR)
        if kinds != self._sampled_kinds:
            self._sampled_kinds = kinds
            self._wake.set()
            for state in list(self._states.values()):
                if state.unread:
                    self._update(state.device)

    def _notice_device(self, old: DeviceInfo | None, new: DeviceInfo | None) -> None:
        if isinstance(new, AcceleratorInfo) and new.holder:
            self._watched_cards.add(new.id)
        elif old and not (new and self._states[old.id].processes):
            self._watched_cards.discard(old.id)
        if new:
            reading = self._readings.setdefault(new.id, _Reading())
            if isinstance(new, AcceleratorInfo) and (not old or (old.holder and not new.holder)):
                # The last reading would show a released card with its holder's load.
                if not reading.failure:
                    self._readings[new.id] = _Reading(released_at=self._loop.time())
                self._wake.set()
            self._update(new)
        elif old:
            del self._states[old.id], self._readings[old.id]
        self._adjust_sampling()

    def _update(self, device: DeviceInfo) -> None:
        old, reading = self._states.get(device.id), self._readings[device.id]
        unread = reading.failure
        if not (unread or reading.figures.time) and self.sources[device.kind].needs_reading(device):
            unread = AWAITING_READING if device.kind in self._sampled_kinds else _NOT_SAMPLED
        quiet_since = self._quiet_since(device, reading.figures, old)
        kept_for = self._kept_for.get(device.id, "")
        new = DeviceState(device, reading.figures, unread, kept_for, quiet_since)
        if new != old:
            self._states[device.id] = new
            for observer in self.observers:
                observer(old, new)

    def _quiet_since(
        self, device: DeviceInfo, figures: Usage, old: DeviceState | None
    ) -> float | None:
        if not device.holder or (figures.time and not _is_quiet(figures)):
            self.quiet_spells.pop(device.id, None)
        if not (device.holder and _is_quiet(figures)):
            return None
        now, spell = time.monotonic(), self.quiet_spells.get(device.id)
        if not (
            spell
            and spell.held_since == device.holder.since
            and 0 <= now - spell.seen_at <= _LONGEST_GAP_SECONDS
        ):
            spell = QuietSpell(held_since=device.holder.since, seen_at=now)
        shown = old and old.quiet_since
        if shown and now - spell.seen_at <= self._readings[device.id].lifetime:
            spell.seconds += now - spell.seen_at
        spell.seen_at, self.quiet_spells[device.id] = now, spell
        since = time.time() - spell.seconds
        # A value that stays the same wakes no subscriber.
        return shown if shown and abs(since - shown) < CLOCK_STEP_SECONDS else since


def recent_user_name(uid: int) -> str:
    """For use at every reading: a look-up may ask a slow LDAP server, and blocks the event loop."""
    return _user_name_during(uid, time.monotonic() // _NAME_LIFETIME_SECONDS)


@lru_cache(1024)
def _user_name_during(uid: int, _period: float) -> str:
    return user_name(uid)


def _judged(device: DeviceInfo, figures: Usage) -> Usage:
    """A card's figures, with whether it is in use and the names of its processes' users."""
    if not isinstance(figures, AcceleratorUsage):
        return figures
    processes = figures.processes and [
        each if each.uid is None else each.model_copy(update={"user": recent_user_name(each.uid)})
        for each in figures.processes
    ]
    return figures.model_copy(update={"processes": processes, "in_use": is_in_use(device, figures)})


def _is_quiet(figures: Usage) -> bool:
    if not isinstance(figures, AcceleratorUsage):
        return False
    load = 0 if figures.asleep else figures.busy_percent
    return load is not None and load < _IDLE_PERCENT
