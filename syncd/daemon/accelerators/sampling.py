"""The readings of accelerators: one child and one shared reading for each vendor."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError

from syncd.daemon.accelerators.probing import Prober
from syncd.daemon.source import WAIT_SECONDS, SharedReading
from syncd.daemon.states import States
from syncd.errors import DriverFailed
from syncd.models import AcceleratorInfo, AcceleratorUsage, Text
from syncd.opencl.children import Child
from syncd.opencl.selectors import source_of
from syncd.opencl.usage.readers import Card
from syncd.util.durations import format_timestamp

READING_INTERVAL_SECONDS = 1.0
# After a source has failed, a new child is started no sooner than this.
RETRY_SECONDS = 5.0
# A child is kept this long after a reading, so that regular callers find it running.
LINGER_SECONDS = 5.0
# Starting NVML can take 30 s on a server with many cards. A child that takes longer is killed.
HUNG_SECONDS = 40.0


class _CardReading(AcceleratorUsage):
    """A card's figures, or else the fields of its CardFault."""

    fault: Text = ""
    lost: bool = False
    # An error that the driver has reported since the last reading, such as "XID 79".
    error: Text = ""


class Sampler(ABC):
    """Reads some cards together, and gives the results to `states`."""

    def __init__(self, states: States, on_complaints: Callable[[], None]) -> None:
        self.reading = SharedReading(self._read, READING_INTERVAL_SECONDS)
        self.complaints: list[str] = []
        # The last error that each card reported, by its id.
        self.errors: dict[str, str] = {}
        self._states, self._on_complaints = states, on_complaints
        self._has_failed = False
        # Of the last two readings. A 0 keeps two slow starts of a child from looking steady.
        self._durations = deque([0.0], maxlen=2)

    @abstractmethod
    def cards(self) -> list[AcceleratorInfo]: ...

    @abstractmethod
    async def ask(self, cards: Sequence[AcceleratorInfo]) -> dict[str, Any]:
        """Each card's figures, by its id. Raises DriverFailed."""

    @abstractmethod
    def remove_lost(self, card: AcceleratorInfo, why: str) -> None: ...

    def look_for_cards(self) -> None:  # noqa: B027
        """A card cannot be read, and may be gone."""

    def read_if_due(self, card: AcceleratorInfo) -> None:
        # A card that is new, or was just released, does not wait for the next regular reading.
        urgent = self._states.of(card).awaits_reading and not self._has_failed
        if self.reading.is_due or (urgent and not self.reading.in_progress):
            self.reading.start()

    async def stop(self) -> None:
        self.reading.cancel()
        await self.reading.wait_until_done()

    @property
    def _slack(self) -> float:
        """A source that is steadily slow is late only after twice its usual time."""
        return max(2 * min(self._durations) - WAIT_SECONDS, 0)

    async def _read(self) -> None:
        cards, loop = self.cards(), asyncio.get_running_loop()
        overdue = loop.call_at(self.reading.overdue_at + self._slack, self._report_delay, cards)
        try:
            answers = _validated(await self.ask(cards))
        except DriverFailed as failure:
            self._has_failed = True
            self._durations.append(0)
            self.reading.make_due_in(RETRY_SECONDS)
            self._complain([failure.message])
            for card in cards:
                self._states.record_failure(card.id, f"its reader failed: {failure.message}")
            return
        finally:
            overdue.cancel()
        self._has_failed = False
        self._durations.append(loop.time() - self.reading.started_at)
        if loop.time() >= self.reading.overdue_at:
            # Its callers gave up. Keep it for the next ones, or a slow source is never seen.
            self.reading.make_due_in(READING_INTERVAL_SECONDS)
        self._record(cards, answers)

    def _record(self, cards: Sequence[AcceleratorInfo], answers: dict[str, _CardReading]) -> None:
        now, faults = time.time(), []
        for card in cards:
            answer = answers.get(card.id) or _CardReading(fault="its reader does not list it")
            name = f"{card.label} ({card.name})"
            if answer.error:
                self.errors[card.id] = f"{name} reported {answer.error} at {format_timestamp(now)}"
            if answer.lost:
                self.remove_lost(card, answer.fault)
            elif answer.fault:
                faults.append(f"cannot read {name}: {answer.fault}")
                self._states.record_failure(card.id, answer.fault)
            else:
                figures = AcceleratorUsage(**vars(answer) | {"time": now})
                self._states.record(card.id, figures, self.reading.started_at, self._slack)
        if not set(faults) <= set(self.complaints):
            self.look_for_cards()
        self._complain(faults)

    def _report_delay(self, cards: Sequence[AcceleratorInfo]) -> None:
        self._complain([f"did not answer within {WAIT_SECONDS:g} s"])
        for card in cards:
            self._states.record_delay(card.id)

    def _complain(self, complaints: list[str]) -> None:
        if complaints or self.complaints or self.errors:
            self.complaints = complaints
            self._on_complaints()


class VendorSampler(Sampler):
    """Reads one vendor's cards in a child."""

    def __init__(
        self, source: str, prober: Prober, states: States, on_complaints: Callable[[], None]
    ) -> None:
        super().__init__(states, on_complaints)
        self._source, self._prober = source, prober
        self._child = Child("syncd.opencl.usage.worker")
        self._lingering: asyncio.Task[None] | None = None

    def cards(self) -> list[AcceleratorInfo]:
        return [each for each in self._prober.devices if source_of(each) == self._source]

    async def ask(self, cards: Sequence[AcceleratorInfo]) -> dict[str, Any]:
        if self._lingering:
            self._lingering.cancel()
        wanted = [Card.of(card)._asdict() for card in cards]
        outcome = await self._child.ask({"source": self._source, "cards": wanted}, HUNG_SECONDS)
        if outcome.failure:
            raise DriverFailed(outcome.error or outcome.failure)
        self._lingering = asyncio.create_task(self._stop_child_later())
        return dict(outcome.result)

    def remove_lost(self, card: AcceleratorInfo, why: str) -> None:
        self._prober.mark_failed(card, why)

    def look_for_cards(self) -> None:
        self._prober.request_round()

    async def stop(self) -> None:
        await super().stop()
        if self._lingering:
            self._lingering.cancel()
        await self._child.stop()

    async def _stop_child_later(self) -> None:
        await asyncio.sleep(LINGER_SECONDS)
        self._durations.append(0)
        await self._child.stop()


def _validated(answers: dict[str, Any]) -> dict[str, _CardReading]:
    try:
        return {key: _CardReading.model_validate(answer) for key, answer in answers.items()}
    except ValidationError as error:
        raise DriverFailed("gave an impossible figure") from error
