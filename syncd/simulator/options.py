"""The kind of handheld to simulate, and how it misbehaves."""

from enum import StrEnum
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from syncd.config import Address, Port
from syncd.models import Generation
from syncd.wince.handshake import LEGACY_PORT, MAX_PASSWORD_LENGTH, MODERN_PORT
from syncd.wince.rapi.calls import Call

MAX_NAME_LENGTH = 31

Seconds = Annotated[float, Field(ge=0, le=3600)]
Size = Annotated[int, Field(ge=0, lt=2**63)]


class NetworkFolder(StrEnum):
    """The state of `\\Network`, whose subfolders are shares on file servers."""

    CONNECTED = "connected"
    UNREACHABLE = "unreachable"


class Quirk(StrEnum):
    """A behaviour that some real handhelds have, or may have. syncd copes with each."""

    REFUSES_FILE_TIMES = "refuses-file-times"
    IGNORES_FILE_TIMES = "ignores-file-times"
    CLOSE_SETS_FILE_TIME = "close-sets-file-time"
    # FindFirstFile fails with a last error of 0.
    FIND_GIVES_NO_ERROR = "find-gives-no-error"
    # A legacy handheld opens its RAPI port only after the first ping.
    RAPI_AFTER_PING = "rapi-after-ping"
    # The legacy info packet gives the model an offset of 0.
    ZERO_TEXT_OFFSET = "zero-text-offset"
    # Only the low 16 bits of a session request's id are echoed.
    SHORT_REQUEST_IDS = "short-request-ids"
    # A correction of 10 seconds or less is ignored.
    CLOCK_TOLERANCE = "clock-tolerance"
    # The modern power status call fails if it asks for a fresh reading.
    REFUSES_POWER_REFRESH = "refuses-power-refresh"
    REFUSES_CLOSE_KEY = "refuses-close-key"
    # A key's default value is listed under the name Default.
    NAMED_DEFAULT_VALUE = "named-default-value"
    # The registry is saved only by an install or a suspend, which SIGUSR1 simulates.
    UNFLUSHED_REGISTRY = "unflushed-registry"


def _option(
    heading: str,
    default: object,
    help: str,
    metavar: str | None = None,
    *,
    flag: str | None = None,
    from_environment: bool = False,
    **limits: Any,
) -> Any:
    """A field that is also an option of `syncd simulate`."""
    shown: dict[str, Any] = {
        "heading": heading,
        "metavar": metavar,
        "flag": flag,
        "from_environment": from_environment,
    }
    return Field(default, description=help, json_schema_extra=shown, **limits)


_handheld = partial(_option, "Handheld")
_trouble = partial(_option, "Trouble")
_network = partial(_option, "Network")
_setting = partial(_network, from_environment=True)


def _calls(help: str) -> Any:
    return _trouble(frozenset(), f"{help} Repeatable.", "CALL")


class SimulatorOptions(BaseModel):
    """Times are in seconds and sizes in bytes. Most may be changed while it runs."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, defer_build=True)

    platform: str = Field("PocketPC", max_length=64)
    password: str | None = Field(None, min_length=1, max_length=MAX_PASSWORD_LENGTH, repr=False)

    generation: Generation = _handheld(Generation.MODERN, "Windows Mobile 5 and 6, or earlier.")
    name: str = _handheld("Simulated", "Up to 31 characters.", max_length=MAX_NAME_LENGTH)
    model: str = _handheld("Simulator", "The model that it reports.", max_length=64)
    unlock_on_device: bool = _handheld(False, "Lock its own screen; Enter unlocks it.")
    capacity: Size | None = _handheld(
        None, "Its memory, as 64M; else the host's free space.", "SIZE"
    )
    storage_card: Size | None = _handheld(None, "Insert a card of this size.", "SIZE")
    max_file_size: Size | None = _handheld(None, "The largest file in memory.", "SIZE")
    restricted: bool = _handheld(False, "Make \\Windows and the system's keys in HKLM read-only.")
    system_files: bool = _handheld(
        True, "List the files that the system keeps open, such as cemail.vol."
    )
    built_in_flash: Size | None = _handheld(None, "Mount flash as \\IPSM.", "SIZE")
    flash_root: bool = _handheld(False, "If legacy, be Windows CE 5 with flash as the root.")
    network_folder: NetworkFolder | None = _handheld(
        None, "Show file-server shares under \\Network."
    )

    open_logs: tuple[str, ...] = _trouble(
        (),
        "Keep this file open for writing, allowing readers. Repeatable.",
        "PATH",
        flag="--open-log",
    )
    quirks: frozenset[Quirk] = _trouble(
        frozenset(), f"Repeatable. One of: {', '.join(Quirk)}.", "NAME", flag="--quirk"
    )
    fail_on: frozenset[str] = _calls("Refuse this RAPI call, as SetFileTime.")
    stall_on: frozenset[str] = _calls("Never answer this call.")
    hang_up_on: frozenset[str] = _calls("End the session at this call.")
    short_reply_on: frozenset[str] = _calls("Send half of this call's reply.")
    rapi_delay: Seconds = _trouble(0, "Open its RAPI port or sessions late.", "SECONDS")
    ping_delay: Seconds = _trouble(0, "Answer each ping late.", "SECONDS")
    latency: Seconds = _trouble(0, "Delay each reply, as 0.004.", "SECONDS")
    bandwidth: int | None = _trouble(None, "Bytes a second for all sessions, as 9K.", "SIZE", gt=0)
    max_sessions: int | None = _trouble(None, "Hang up on sessions beyond these.", "COUNT", ge=0)
    start_delay: Seconds = _trouble(0, "Wait before the first dial.", "SECONDS")
    drop_after: Size | None = _trouble(None, "Drop the link once, after this much traffic.", "SIZE")

    redial: bool = _network(True, "Dial again when the link is lost, or else exit with 1.")
    wait_for_wake_up: bool = _network(False, "Dial only when the host's datagram comes.")
    host: Address = _setting("127.0.0.1", "The address to dial.", "ADDRESS")
    source_address: Address | None = _network(None, "The handheld's own address.", "ADDRESS")
    modern_port: Port = _setting(MODERN_PORT, "The host's modern port.", "PORT")
    legacy_port: Port = _setting(LEGACY_PORT, "The host's legacy port.", "PORT")
    rapi_port: Port = _setting(MODERN_PORT, "A legacy handheld's RAPI port.", "PORT")
    wake_port: Port = _network(LEGACY_PORT, "Its UDP port for wake-ups.", "PORT")

    @property
    def rapi_opens_late(self) -> bool:
        return self.rapi_delay > 0 or Quirk.RAPI_AFTER_PING in self.quirks

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        known = {call.__name__ for call in Call.__subclasses__()}
        if odd := (self.fail_on | self.stall_on | self.hang_up_on | self.short_reply_on) - known:
            raise ValueError(f"{min(odd)} is not a RAPI call; they are {', '.join(sorted(known))}")
        if self.flash_root and self.generation is Generation.MODERN:
            raise ValueError("--flash-root is a Windows CE 5 handheld: add --generation legacy")
        if self.unlock_on_device and self.generation is Generation.LEGACY:
            raise ValueError("only a modern handheld can be unlocked on its own screen")
        if self.unlock_on_device and self.password:
            raise ValueError("a handheld takes its password from the host or on its screen")
        return self
