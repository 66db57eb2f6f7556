"""The child that reads one source. It answers each list of cards with their figures."""

import time
from collections.abc import Mapping
from functools import cache
from typing import Any

from syncd.opencl.channel import Send, serve
from syncd.opencl.usage.host import Host
from syncd.opencl.usage.readers import (
    AmdReader,
    Card,
    CardFault,
    CpuReader,
    Figures,
    IntelReader,
    Reader,
)

# After a pass that took this long, its first figures are too old to be given as current.
STALLED_SECONDS = 3.0

_HOST = Host()


def work(request: Mapping[str, Any], _send: Send) -> dict[str, Figures]:
    reader = open_reader(request["source"], _HOST)
    cards = [Card(**fields) for fields in request["cards"]]
    started = time.monotonic()
    found = {card.id: read_card(reader, card, _HOST) for card in cards}
    if time.monotonic() - started > STALLED_SECONDS:
        for card in cards:
            # The driver reports each error only once.
            error = found[card.id].get("error")
            found[card.id] = read_card(reader, card, _HOST) | ({"error": error} if error else {})
    return found


@cache
def open_reader(source: str, host: Host) -> Reader:
    """A reader is kept, since it has the counters of the previous reading."""
    if source == "nvidia":
        from syncd.opencl.usage.nvidia import NvidiaReader

        return NvidiaReader(host)
    if source == "cpu":
        return CpuReader(host)
    return AmdReader(host) if source == "amd" else IntelReader(host)


def read_card(reader: Reader, card: Card, host: Host) -> Figures:
    # This one file can be read without waking the card.
    status = host.text(f"{card.folder}/power/runtime_status") if card.pci_address else ""
    if status in ("suspended", "suspending"):
        return {"asleep": True}
    try:
        return reader.read(card)
    except CardFault as fault:
        return {"fault": str(fault), "lost": fault.lost}


if __name__ == "__main__":
    serve(work)
