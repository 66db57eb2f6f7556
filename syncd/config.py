"""The daemon's configuration file."""

from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from syncd.errors import InvalidInput
from syncd.util.documents import format_version, load_toml
from syncd.util.durations import MAX_SECONDS, parse_duration

DEFAULT_PATH = Path("/etc/syncd/syncd.toml")
FORMAT_VERSION = 1
DEFAULT_PROBE_SECONDS = 20


def _one_host(text: str) -> str:
    try:
        address = IPv4Address(text)
    except ValueError:
        raise ValueError(f"{text!r} is not an IPv4 address such as 192.168.131.1") from None
    if address.is_unspecified or address.is_multicast:
        raise ValueError(f"{text} is not the address of one host")
    return text


def _seconds(value: object) -> object:
    try:
        return parse_duration(value) if isinstance(value, str) else value
    except InvalidInput as error:
        raise ValueError(f'{error.message}; write seconds, or "30m", "4h" or "2d"') from None


Duration = Annotated[
    float,
    Field(gt=0, le=MAX_SECONDS, strict=True, json_schema_extra={"format": "duration"}),
    BeforeValidator(_seconds),
]
Address = Annotated[str, AfterValidator(_one_host)]
Port = Annotated[int, Field(ge=1, le=65535)]


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", str_strip_whitespace=True, defer_build=True
    )


class LinkConfig(_Section):
    name: str = Field("", max_length=256, description="By default, the interface or an address.")
    local_address: Address = Field(description="The IPv4 address to listen on.")
    device_address: Address | None = Field(None, description="Accept only this peer.")
    interface: str | None = Field(
        None,
        pattern=r"^[!-.0-9;-~]{1,15}$",
        description="Bind to it, so that links may share addresses.",
    )
    wake: bool = Field(False, description="Send the UDP wake-up until the handheld dials.")
    modern_port: Port = Field(990, description="Where Windows Mobile 5 and 6 dial.")
    legacy_port: Port = Field(5679, description="Where older handhelds dial.")
    device_rapi_port: Port = Field(990, description="A legacy handheld's port for sessions.")
    device_wake_port: Port = Field(5679, description="The handheld's port for the wake-up.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.wake and not self.device_address:
            raise ValueError("wake needs a device_address to send to")
        if self.modern_port == self.legacy_port:
            raise ValueError("modern_port and legacy_port must differ")
        return self

    @property
    def label(self) -> str:
        return self.name or self.interface or self.device_address or self.local_address


class ProbeConfig(_Section):
    timeout: float = Field(
        DEFAULT_PROBE_SECONDS,
        gt=0,
        le=600,
        description="Seconds until a silent driver's probe is killed.",
    )
    first_listing_wait: float = Field(
        3, ge=0, le=3, description="Seconds that the first listing waits for the drivers."
    )


class HandheldConfig(_Section):
    handshake_timeout: float = Field(
        15, gt=0, le=600, description="For a handheld to say what it is."
    )
    session_timeout: float = Field(
        8, gt=0, le=600, description="For a RAPI connection, or the verdict on a password."
    )
    ping_interval: float = Field(
        5, gt=0, le=600, description="A legacy handheld may miss 12 pings, or 3 on a dead link."
    )
    wake_interval: float = Field(
        2, gt=0, le=600, description="Between wake-ups, and between tries of a link that failed."
    )


class AccessConfig(_Section):
    group: str = Field("syncd-users", description="Its members may use handhelds.")
    anyone_may_reserve_accelerators: bool = Field(
        True, description="If false, only those who may use handhelds."
    )


class SharingConfig(_Section):
    max_hold: Duration | None = Field(
        None, description="Each hold ends after this long. Asking for longer is refused."
    )
    max_devices_per_user: int | None = Field(
        None, ge=1, strict=True, description="A user at the limit waits, and holds nobody else up."
    )
    idle_release: Duration | None = Field(
        None, description="End a hold that has been idle this long while another user waits."
    )
    always_sample: bool = Field(
        False, strict=True, description="Read the devices even while nobody needs it."
    )
    history_days: int = Field(
        400, ge=1, le=36500, strict=True, description="How long the history is kept."
    )


class Config(_Section):
    """The daemon's settings, in /etc/syncd/syncd.toml.

    The file is optional. Restart the daemon after a change. A duration is a number of seconds, or
    text such as "30m", "4h" or "2d".

    Cables need no [[link]]. Links with one local_address and no interface share a listener, and
    are told apart by device_address. With no link configured or plugged in, no TCP port is open.
    """

    version: Annotated[int, format_version(FORMAT_VERSION)] = FORMAT_VERSION
    link: list[LinkConfig] = Field(
        [],
        max_length=1024,
        description="An IPv4 path on which handhelds may dial in.",
    )
    probe: ProbeConfig = Field(
        default_factory=ProbeConfig, description="How OpenCL drivers are asked for their devices."
    )
    handheld: HandheldConfig = Field(
        default_factory=HandheldConfig,
        description="Timeouts and intervals for handhelds, in seconds.",
    )
    access: AccessConfig = Field(
        default_factory=AccessConfig,
        description="Who may use devices, besides root, syncd and whoever polkit approves.",
    )
    sharing: SharingConfig = Field(
        default_factory=SharingConfig,
        description="Limits on reservations, which are off by default, and the history.",
    )
    synce_compatibility: bool = Field(True, description="Also own SynCE's name, org.synce.dccm.")

    @model_validator(mode="after")
    def _links_differ(self) -> Self:
        labels = [link.label for link in self.link]
        for number, label in enumerate(labels):
            if label in labels[:number]:
                raise ValueError(f"link[{number + 1}].name: another link is also called {label!r}")
        return self


def load_config(path: Path | None) -> Config:
    """A missing file is an error only if `path` names it."""
    if path is None and not DEFAULT_PATH.exists():
        return Config()
    return load_toml(path or DEFAULT_PATH, Config)
