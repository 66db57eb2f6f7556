"""A handheld's battery, storage, memory and system. What it does not tell is None."""

import re
from dataclasses import dataclass

from syncd.errors import SyncdError
from syncd.handheld import listing, names
from syncd.handheld.files import Files
from syncd.handheld.listing import is_network_folder
from syncd.handheld.session import Session
from syncd.models import Generation
from syncd.wince.rapi import calls
from syncd.wince.win32 import Attribute

_ARCHITECTURES = {0: "x86", 1: "MIPS", 4: "SH", 5: "ARM"}
_POWER_SOURCES = {0: "battery", 1: "mains", 2: "backup"}
_BATTERY_STATES = {0x08: "charging", 0x04: "critical", 0x02: "low", 0x01: "high"}
_FIRST_VERSION_WITH_FLASH_ROOT = 5
_WHAT = "cannot read the handheld's status"
_NO_BATTERY = 0x80
_UNKNOWN_BYTE = 0xFF
_UNKNOWN_WORD = 0xFFFFFFFF
# Creating a folder of such a name would fill the handheld's memory and make it rename the card.
_CARD_NAME = re.compile(r"\b(card|carte|scheda|tarjeta|disk|sd|sdmmc|sdcard)\d*\b|karte\d*$", re.I)


class FolderMissing(SyncdError):
    """A folder, or the card or disk that holds it, is not there."""


@dataclass(frozen=True)
class Battery:
    """`state` is charging, critical, low or high."""

    state: str | None
    percent: int | None
    seconds_left: int | None


@dataclass(frozen=True)
class Volume:
    """Main storage, at the root, or a card. A legacy handheld cannot measure a card.

    With `uncertain`, the sizes are those of the object store, and the root may be on flash instead.
    """

    path: str
    total_bytes: int | None
    free_bytes: int | None
    uncertain: bool = False


@dataclass(frozen=True)
class Memory:
    """How memory is divided. Only a legacy handheld tells the programs' share."""

    program_bytes: int | None
    store_bytes: int | None
    page_bytes: int | None


@dataclass(frozen=True)
class HandheldStatus:
    """`power_source` is mains, battery or backup."""

    os_version: str | None
    architecture: str | None
    power_source: str | None
    battery: Battery | None
    backup_battery: Battery | None
    storage: list[Volume]
    memory: Memory


async def read_status(session: Session) -> HandheldStatus:
    version = await session.ask(calls.GetVersionEx(), _WHAT)
    system = await session.ask(calls.GetSystemInfo(), _WHAT)
    power = await session.ask(_power_request(session), _WHAT)
    return HandheldStatus(
        os_version=f"{version.major}.{version.minor}.{version.build}" if version else None,
        architecture=_ARCHITECTURES.get(system.architecture) if system else None,
        power_source=_POWER_SOURCES.get(power.ac) if power else None,
        battery=_battery(power.flag, power.percent, power.seconds) if power else None,
        backup_battery=(
            _battery(power.backup_flag, power.backup_percent, power.backup_seconds)
            if power
            else None
        ),
        storage=await read_volumes(session),
        memory=await _memory(session, system.page_size if system else None),
    )


async def read_usage(session: Session) -> tuple[int | None, bool | None, int | None]:
    """The battery's percentage, whether it is on mains, and the free bytes of main storage."""
    power = await session.ask(_power_request(session), _WHAT)
    battery = _battery(power.flag, power.percent, power.seconds) if power else None
    source = _POWER_SOURCES.get(power.ac) if power else None
    root = await read_volume(session, names.ROOT)
    return (
        battery.percent if battery else None,
        source == "mains" if source else None,
        None if root.uncertain else root.free_bytes,
    )


async def read_volumes(session: Session) -> list[Volume]:
    """Main storage, then each card that is in."""
    entries = await listing.list_folder(session, names.ROOT)
    cards = sorted(entry.path for entry in entries if is_card(entry))
    return [await read_volume(session, path) for path in (names.ROOT, *cards)]


async def require_card(files: Files, remote: str, was_on_card: bool = False) -> bool:
    """Return whether a path is on a storage card. Raise FolderMissing if that card is out."""
    top_path = names.top_folder(names.remote_path(remote))
    top = await files.stat(top_path)
    if top is None and (was_on_card or _CARD_NAME.search(top_path)):
        raise FolderMissing(
            f"{top_path} is not on the handheld, so nothing was changed",
            "Put the card in. If this is no card, create the folder with `syncctl mkdir`.",
        )
    return top is not None and is_card(top)


def is_card(entry: listing.Entry) -> bool:
    """Whether this is a card or built-in flash. Windows CE marks their folders as temporary."""
    mounted = entry.is_folder and bool(entry.attributes & Attribute.TEMPORARY)
    return mounted and names.parent(entry.path) == names.ROOT and not is_network_folder(entry)


async def read_volume(session: Session, path: str) -> Volume:
    # SynCE's clients always end the path with a backslash.
    if space := await session.ask(calls.GetDiskFreeSpaceEx(names.join(path, "")), _WHAT):
        return Volume(path, space.total, space.available)
    if path == names.ROOT and (store := await session.ask(calls.GetStoreInformation(), _WHAT)):
        version = await session.ask(calls.GetVersionEx(), _WHAT)
        uncertain = version is None or version.major >= _FIRST_VERSION_WITH_FLASH_ROOT
        return Volume(path, store.size, store.free, uncertain)
    return Volume(path, None, None)


async def _memory(session: Session, page_size: int | None) -> Memory:
    if division := await session.ask(calls.GetSystemMemoryDivision(), _WHAT):
        page = division.page_size
        return Memory(division.ram_pages * page, division.store_pages * page, page)
    store = await session.ask(calls.GetStoreInformation(), _WHAT)
    return Memory(None, store.size if store else None, page_size)


def _power_request(session: Session) -> calls.GetSystemPowerStatusEx:
    # Other hosts ask only legacy handhelds for a fresh reading, so nothing else is known to work.
    return calls.GetSystemPowerStatusEx(session.generation is Generation.LEGACY)


def _battery(flag: int, percent: int, seconds: int) -> Battery | None:
    flag = 0 if flag == _UNKNOWN_BYTE else flag
    if flag & _NO_BATTERY:
        return None
    return Battery(
        state=next((state for bit, state in _BATTERY_STATES.items() if flag & bit), None),
        percent=percent if percent <= 100 else None,
        seconds_left=None if seconds == _UNKNOWN_WORD else seconds,
    )
