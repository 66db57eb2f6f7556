"""The accelerators' part of a report."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any

from syncd.models import AcceleratorInfo, OpenCLValue
from syncd.opencl.children import DEFAULT_SILENCE_SECONDS, run_child
from syncd.opencl.selectors import source_of
from syncd.opencl.usage import recording
from syncd.opencl.usage.host import OWNER_QUESTION
from syncd.opencl.usage.readers import Card
from syncd.opencl.usage.recording import Reading, RecordedAccelerator
from syncd.simulator.pseudonyms import Pseudonyms

# Far above the uids of local users, so that a replay shows nobody's name.
_FIRST_UID = 70_000


async def record_accelerators(
    infos: Sequence[AcceleratorInfo], pseudonyms: Pseudonyms
) -> list[RecordedAccelerator]:
    """`infos` must be of this machine. Simulated ones, which have no driver, are left out."""
    infos = [info for info in infos if info.driver_library]
    sources = set(filter(None, map(source_of, infos)))
    results = await asyncio.gather(*(_record(each, infos, pseudonyms) for each in sources))
    by_id = {device_id: fields for result in results for device_id, fields in result.items()}
    recorded = [
        RecordedAccelerator(
            id=pseudonyms.in_id(info.id),
            same_hardware_as=list(map(pseudonyms.in_id, info.same_hardware_as)),
            opencl={name: _public(name, value, pseudonyms) for name, value in info.opencl.items()},
            **info.model_dump(include={"pci_address", "platform_index", "device_index"}),
            **by_id.get(info.id, {}),
        )
        for info in infos
    ]
    _replace_uids([reading for each in recorded for reading in each.readings])
    return recorded


async def _record(
    source: str, infos: Sequence[AcceleratorInfo], pseudonyms: Pseudonyms
) -> dict[str, dict[str, Any]]:
    """The `readings` or the `failure` of each of a reader's cards, by its id."""
    cards = [Card.of(info) for info in infos if source_of(info) == source]
    outcome = await run_child(
        recording.__name__,
        {"source": source, "cards": [card._asdict() for card in cards]},
        environment=os.environ,
        time_limit=DEFAULT_SILENCE_SECONDS,
    )
    if outcome.failure:
        failure = f"failed: {outcome.fault} {pseudonyms.in_message(outcome.describe())}".rstrip()
        return {card.id: {"failure": failure} for card in cards}
    return {card.id: {"readings": outcome.result[card.id]} for card in cards}


def _public(name: str, value: OpenCLValue, pseudonyms: Pseudonyms) -> OpenCLValue:
    # A host may be named gpu or intel, which are words in the names of flags and extensions too.
    if not isinstance(value, str) or name.endswith("_EXTENSIONS"):
        return value
    # All zeros means that the driver has none.
    if name.endswith(("_UUID_KHR", "_LUID_KHR")) and value.strip("0-"):
        return pseudonyms.guid(value)
    return pseudonyms.in_name(value)


def _replace_uids(readings: Sequence[Reading]) -> None:
    stand_ins: dict[Any, int | None] = {None: None}
    for reading in readings:
        for question, uids in reading.items():
            if question.startswith(OWNER_QUESTION):
                uids[:] = [stand_ins.setdefault(uid, _FIRST_UID + len(stand_ins)) for uid in uids]
