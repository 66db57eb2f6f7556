"""Records what the readers learn about each accelerator, and gives it to them again elsewhere."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import Field, JsonValue

from syncd.models import Text
from syncd.opencl.channel import Send, serve
from syncd.opencl.drivers import Driver
from syncd.opencl.probe.identity import FoundDevice, describe_device
from syncd.opencl.selectors import source_of
from syncd.opencl.usage.host import Host
from syncd.opencl.usage.readers import Card, Figures
from syncd.opencl.usage.simulated import MAX_SIMULATED, ReplayedAccelerator
from syncd.opencl.usage.worker import open_reader, read_card

_PAUSE_SECONDS = 1.0
_MAX_QUESTIONS = 4096
# No process has a pid above 2**22, so a client cannot take a replayed one for one of its own.
_PID_OFFSET = 10_000_000

# Each question's answers, in the order in which they came.
Reading = Annotated[dict[str, list[JsonValue]], Field(max_length=_MAX_QUESTIONS)]
DeviceId = Annotated[str, Field(pattern=r"^[a-z][a-z0-9]*-[A-Za-z0-9:.-]{1,128}$")]


class RecordedAccelerator(FoundDevice):
    """It names no driver, so nothing can be loaded for a card that is replayed."""

    id: DeviceId
    pci_address: str = Field("", pattern=r"^[0-9a-f:.]{0,40}$")
    same_hardware_as: list[DeviceId] = Field([], max_length=MAX_SIMULATED)
    readings: list[Reading] = Field([], max_length=2)
    # What the reader's child did instead of answering, such as "crashed with SIGSEGV".
    failure: Text = ""


class Recorder(Host):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._reading: Reading = {}
        self._matched: list[str] = []

    def answer(self, question: str, find_out: Callable[[], Any]) -> Any:
        found = find_out()
        # A handle is an address in this process, and means nothing elsewhere.
        kept = json.loads(json.dumps(found, default=lambda _: "handle"))
        self._reading.setdefault(question, []).append(kept)
        return found

    def glob(self, pattern: str) -> list[str]:
        self._matched += (names := super().glob(pattern))
        return names

    def take_reading(self, source: str, card: Card) -> Reading:
        self._reading, self._matched = {}, []
        _read(source, card, self)
        # A sensor that the reader passed over may be the one that it should have read.
        for name in sorted(set(self._matched) - set(self._reading)):
            self.text(name)
        return self._reading


class Player(Host):
    """It only looks questions up, so nothing in a recording is ever opened or called."""

    def __init__(self) -> None:
        self.reading: Reading = {}

    def answer(self, question: str, find_out: Callable[[], Any]) -> Any:
        answers = self.reading.get(question) or [None]
        return answers.pop(0) if len(answers) > 1 else answers[0]

    def glob(self, pattern: str) -> list[str]:
        return sorted(name for name in self.reading if PurePosixPath(name).match(pattern))

    def sleep(self, seconds: float) -> None:
        """The recorded clock has moved on already."""


def record(source: str, cards: Sequence[Card], root: Path) -> dict[str, list[Reading]]:
    """Each card has a reader of its own, so that it can be replayed by itself."""
    recorders = {card: Recorder(root) for card in cards}
    first = {card: recorders[card].take_reading(source, card) for card in cards}
    time.sleep(_PAUSE_SECONDS)
    return {card.id: [first[card], recorders[card].take_reading(source, card)] for card in cards}


def replay(recorded: RecordedAccelerator) -> ReplayedAccelerator:
    """The card, with the figures that its reader gives at the last of the recorded readings."""
    known = recorded.model_dump(include={"id", "pci_address", "same_hardware_as"})
    device = describe_device(Driver("", ""), recorded).model_copy(update=known)
    if not (source := source_of(device)):
        return ReplayedAccelerator(device=device, reading={})
    card, player = Card.of(device), Player()
    figures: Figures = {"fault": f"its reader {recorded.failure or 'was not recorded'}"}
    for reading in recorded.readings:
        player.reading = {question: list(answers) for question, answers in reading.items()}
        figures = _read(source, card, player)
    for process in figures.get("processes") or ():
        process["pid"] += _PID_OFFSET
    return ReplayedAccelerator(device=device, reading=figures)


def _read(source: str, card: Card, host: Host) -> Figures:
    try:
        return read_card(open_reader(source, host), card, host)
    except Exception as error:
        # The answers that break a reader are the ones most worth recording and replaying.
        return {"fault": f"its reader failed: {error}"}


def _work(request: Mapping[str, Any], _send: Send) -> dict[str, list[Reading]]:
    return record(request["source"], [Card(**fields) for fields in request["cards"]], Path("/"))


if __name__ == "__main__":
    serve(_work)
