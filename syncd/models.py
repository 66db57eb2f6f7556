"""The Info models: the single source of bus properties, interface XML, JSON and tables."""

from enum import StrEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SerializeAsAny

from syncd.util.text import well_formed

MAX_TEXT_LENGTH = 16384


class Wire(NamedTuple):
    """The D-Bus signature of a field whose Python type alone does not give it."""

    signature: str


Text = Annotated[str, AfterValidator(lambda text: well_formed(text[:MAX_TEXT_LENGTH]))]
U32 = Annotated[int, Field(ge=0, lt=2**32), Wire("u")]
U64 = Annotated[int, Field(ge=0, lt=2**64), Wire("t")]
# Seconds since the epoch, within the years that can be printed.
Moment = Annotated[float, Field(ge=-(2**35), le=2**37)]
ObjectPath = Annotated[str, Wire("o")]
OpenCLValue = bool | U64 | Text | list[Text] | list[U64]


class Kind(StrEnum):
    HANDHELD = "handheld"
    ACCELERATOR = "accelerator"


class State(StrEnum):
    READY = "ready"
    PASSWORD_REQUIRED = "password-required"
    UNLOCK_ON_DEVICE = "unlock-on-device"


class AcceleratorType(StrEnum):
    """In order of preference."""

    GPU = "gpu"
    ACCELERATOR = "accelerator"
    CPU = "cpu"
    CUSTOM = "custom"


class Activity(StrEnum):
    """What a device is doing, by its holder and its latest reading."""

    FREE = "free"
    KEPT = "kept"
    UNRESERVED_USE = "in-use-without-reservation"
    OUT_OF_SERVICE = "out-of-service"
    RESERVED = "reserved"
    RESERVED_BUT_IDLE = "reserved-but-idle"
    USED_BY_ANOTHER = "reserved-but-used-by-another"
    UNKNOWN = "unknown"


# The reason for Activity.UNKNOWN while a reading is on its way, and none has failed.
AWAITING_READING = "waiting for a reading"


class Generation(StrEnum):
    """Modern handhelds (Windows Mobile 5 and 6) dial port 990; legacy ones dial 5679."""

    MODERN = "modern"
    LEGACY = "legacy"


# A newer daemon may send values that these enums lack. Known values become members of the enum,
# and the others stay plain strings.
_ENUM_OR_TEXT = Field(union_mode="left_to_right")
OpenKind = Annotated[Kind | str, _ENUM_OR_TEXT, Wire("s")]
OpenState = Annotated[State | str, _ENUM_OR_TEXT, Wire("s")]
OpenActivity = Annotated[Activity | str, _ENUM_OR_TEXT, Wire("s")]
OpenGeneration = Annotated[Generation | str, _ENUM_OR_TEXT, Wire("s")]


class Info(BaseModel):
    """Frozen; ignores unknown fields, which a newer daemon may add."""

    # Each command builds only the validators that it uses. An empty default is written
    # as `[]`, which pydantic copies: for `default_factory=list`, Python would load its tokenizer.
    model_config = ConfigDict(frozen=True, defer_build=True)


class Holder(Info):
    """Who has reserved a device. `since` and `until` are in seconds since the epoch.

    `pid` is 0 for a reservation that no process keeps. `exited` means that the process has ended,
    and one that inherited its reservation still has it. It may be ended after `idle_release`
    seconds of idleness, and `warning` says so while that is about to happen.
    """

    user: Text
    uid: U32
    pid: U32
    why: Text
    since: Moment | None = None
    until: Moment | None = None
    exited: bool = False
    idle_release: Moment | None = None
    warning: Text = ""

    @property
    def process(self) -> str:
        """`pid 4711`, or words for a process that has ended; empty if there is none."""
        if self.exited:
            return f"a process that pid {self.pid} left running"
        return f"pid {self.pid}" if self.pid else ""


class DeviceInfo(Info):
    """What every device has. `==` with a subclass compares only these shared fields."""

    path: ObjectPath = Field("/", description="The object path, such as /org/synce/dev0.")
    id: Text = Field(description="Unique among connected devices.")
    kind: OpenKind = Field(description="handheld or accelerator.")
    name: Text
    vendor: Text = ""
    model: Text = ""
    state: OpenState = Field(
        State.READY, description="ready, password-required or unlock-on-device."
    )
    holder: Holder | None = Field(
        None,
        description="User, Uid, Pid, Why, Since, Until, Exited, IdleRelease and Warning; "
        "empty when free.",
    )
    out_of_service: Text = Field("", description="Why an administrator has drained it, if one has.")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DeviceInfo) and DeviceInfo in (type(self), type(other)):
            return self._summary() == other._summary()
        return super().__eq__(other)

    def __hash__(self) -> int:
        return hash(self._summary())

    def _summary(self) -> tuple[object, ...]:
        return tuple(getattr(self, field) for field in DeviceInfo.model_fields)

    @property
    def label(self) -> str:
        """The short name of the path: `dev0`."""
        return self.path.rpartition("/")[2]

    @property
    def number(self) -> int:
        """The 0 of `dev0`."""
        return int("".join(filter(str.isdecimal, self.label)) or 0)

    @property
    def hardware_ids(self) -> list[str]:
        """Its own id, then those under which the same hardware is listed again."""
        return [self.id]


class HandheldInfo(DeviceInfo):
    """A Windows CE or Windows Mobile device."""

    kind: Kind = Kind.HANDHELD
    generation: OpenGeneration = Field(description="modern or legacy.")
    os_major: U32 = 0
    os_minor: U32 = 0
    os_build: U32 = 0
    platform: Text = ""
    cpu: Text = ""
    cpu_type: U32 = 0
    guid: Text = Field("", description="Empty on legacy handhelds, which have none.")
    partner_ids: list[U32] = Field([])
    link: Text = Field("", description="The name of the link that it dialled in on.")
    interface: Text = ""
    address: Text = ""
    host_address: Text = ""


class AcceleratorInfo(DeviceInfo):
    """An OpenCL device."""

    kind: Kind = Kind.ACCELERATOR
    type: Text = Field(description="gpu, cpu, accelerator or custom.")
    platform: Text = ""
    driver: Text = Field("", description="The driver's version.")
    driver_file: Text = Field("", description="Its .icd file, or its library if it has none.")
    driver_library: Text = ""
    platform_index: U32 = Field(0, description="Counted within its driver.")
    device_index: U32 = Field(0, description="Counted within its platform.")
    opencl_version: Text = ""
    compute_units: U32 = 0
    clock_hz: U64 = 0
    memory_bytes: U64 = 0
    uuid: Text = ""
    pci_address: Text = ""
    same_hardware_as: list[Text] = Field(
        [], description="The ids of this card under other platforms."
    )
    environment: dict[Text, Text] = Field(
        {}, description="The variables that make a program see only this device."
    )
    extensions: list[Text] = Field([])
    opencl: dict[Text, OpenCLValue] = Field(
        {}, description="Every device and platform property, by its CL_ name."
    )

    @property
    def hardware_ids(self) -> list[str]:
        return [self.id, *self.same_hardware_as]


MODEL_BY_KIND: dict[str, type[DeviceInfo]] = {
    Kind.HANDHELD: HandheldInfo,
    Kind.ACCELERATOR: AcceleratorInfo,
}


class Problem(Info):
    """Something that failed, and why."""

    kind: Text = Field(description="driver, device, usage, link, bus, history or state.")
    source: Text = Field(
        description="The driver's file, the device's id, the reader, link, bus name or file."
    )
    message: Text
    code: Text = Field("", description="For a driver, the doctor's code for what it did.")


class LinkStage(StrEnum):
    FAILED = "failed"
    LISTENING = "listening"
    DIALLED = "dialled"
    LOCKED = "locked"
    READY = "ready"


class FailedDial(Info):
    """A handshake that failed. Of its info packet, `heard_hex` has only zeros and small numbers."""

    generation: Generation
    cause: Text
    heard_hex: str = Field(pattern="^([0-9a-f]{2})*$", max_length=2**14)
    hung_up: bool


class LinkInfo(Info):
    """A network path on which handhelds may connect, and the stage that the last one reached."""

    name: Text
    interface: Text = ""
    local_address: Text
    device_address: Text = ""
    stage: Annotated[LinkStage | str, _ENUM_OR_TEXT, Wire("s")]
    error: Text = Field("", description="Why listening, or the last handshake, failed.")
    failed_port: U32 = Field(0, description="The first port on which listening failed, or 0.")
    failed_errno: U32 = Field(0, description="The errno with which it failed.")
    handshake_hex: Text = Field("", description="The last info packet, without its password key.")
    failed_dial: FailedDial | None = Field(None, description="The last, until a handheld docks.")
    last_left_name: Text = Field("", description="The name of the last handheld that left.")
    last_left_time: U64 = Field(0, description="When it left, in Unix time; 0 if none has.")


class DaemonInfo(Info):
    """The daemon itself."""

    version: Text
    problems: list[Problem] = Field([], description="What has failed: Kind, Source, Message, Code.")
    pending: list[Text] = Field([], description="Drivers still being probed.")
    links: list[LinkInfo] = Field([])


class Waiter(Info):
    """A request in the queue, for `count` of `devices`.

    `place` is 1 if no earlier request wants any of those. `behind` has the users who hold one,
    then those who asked earlier. `pids` are the processes that `reason` says are using a card.
    `reading` means that a card which it could have is still to be probed or read.
    """

    place: U32
    user: Text
    uid: U32
    pid: U32
    why: Text
    since: Moment
    count: U32
    devices: list[ObjectPath]
    min_free_memory_bytes: U64 = 0
    behind: list[Text]
    reason: Text
    pids: list[U32] = Field([])
    reading: bool = False


class HistoryEntry(Info):
    """A grant, warning, release, dock, undock, drain or undrain of the device with the id `device`.

    A release has the hold's length in `seconds`, and how it ended in `reason`.
    """

    time: Moment
    event: Text
    device: Text
    name: Text = ""
    user: Text = ""
    uid: U32 | None = None
    pid: U32 | None = None
    why: Text = ""
    reason: Text = ""
    seconds: Moment | None = None


class HistoryTotal(Info):
    """The device time of a user, a device or a type. `key` is its name, or the device's id.

    A user has one for each `type` of device, since a CPU's hours do not add to a GPU's.
    `seconds` were held, and `busy_seconds` of them under load. `unreserved_seconds` were used
    without a hold. Those two cover the `sampled_percent` of the period, and are None if that is 0.
    """

    key: Text
    name: Text
    holds: U64
    seconds: float
    busy_seconds: float | None = None
    unreserved_seconds: float | None = None
    sampled_percent: float = 0
    type: Text = ""


class Event(Info):
    """One entry in the stream of changes to the device list.

    A stream starts with `present` for each device, then `synced`; changes follow.
    """

    event: Literal["present", "synced", "added", "changed", "removed"]
    device: HandheldInfo | AcceleratorInfo | SerializeAsAny[DeviceInfo] | None = None


Percent = Annotated[float, Field(ge=0, le=100)]
Measurement = Annotated[float, Field(allow_inf_nan=False)]


class Usage(Info):
    """What a device was doing at `time`, in seconds since the epoch. None means no reading.

    The daemon gives the `activity`, its `reason` in words, and since when a held card is idle.
    """

    time: Moment | None = None
    activity: OpenActivity | None = None
    reason: Text | None = None
    idle_since: Moment | None = None


class ProcessUsage(Info):
    """A process on an accelerator. `type` is compute, graphics, compute+graphics or service.

    `uid` is None if the daemon cannot tell whose it is. The client fills in `command`, if the
    process is on its machine and visible to it.
    """

    pid: U32
    uid: U32 | None = None
    memory_bytes: U64 | None = None
    type: Text = "compute"
    user: Text | None = None
    command: Text | None = None


class AcceleratorUsage(Usage):
    """`processes` is empty if there are none, and None if they are unknown.

    A GPU that is `asleep` has no other figures, since reading them would wake it.
    `in_use` is the daemon's verdict on these figures.
    """

    busy_percent: Percent | None = None
    memory_used_bytes: U64 | None = None
    memory_free_bytes: U64 | None = None
    temperature_celsius: Measurement | None = None
    power_watts: Measurement | None = None
    processes: list[ProcessUsage] | None = None
    asleep: bool | None = None
    in_use: bool | None = None


class HandheldUsage(Usage):
    """`storage_free_bytes` is that of main storage, without cards."""

    battery_percent: Annotated[U32, Field(le=100)] | None = None
    on_ac: bool | None = None
    storage_free_bytes: U64 | None = None


USAGE_BY_KIND: dict[str, type[Usage]] = {
    Kind.HANDHELD: HandheldUsage,
    Kind.ACCELERATOR: AcceleratorUsage,
}
