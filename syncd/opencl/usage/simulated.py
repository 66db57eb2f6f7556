"""What the simulator sends to a daemon to add, change or unplug a simulated accelerator.

Each request is a line of JSON on a Unix socket. The reply is a JSON string: the error, or empty.
"""

import os
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from syncd.errors import InvalidInput
from syncd.models import U32, AcceleratorInfo, Measurement, Percent
from syncd.opencl.usage.readers import Figures
from syncd.util.text import parse_size

# The demo sets this for its daemon alone. Without it, no simulated accelerator can appear.
LISTEN_VARIABLE = "SYNCD_SIMULATION_LISTEN"
PLATFORM = "Simulated"
MAX_SIMULATED = 256


def _bytes_in(size: object) -> object:
    try:
        return parse_size(size) if isinstance(size, str) else size
    except InvalidInput as error:
        raise ValueError(error.message) from None


# A number of bytes, or a text such as "80G".
Size = Annotated[int, BeforeValidator(_bytes_in), Field(ge=0, lt=2**60)]


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class SimulatedProcess(_Strict):
    pid: int = Field(ge=1, lt=2**32, description="It need not exist.")
    uid: U32 | None = Field(default_factory=os.getuid, description="By default, yours.")
    memory: Size = Field(0, description="What it uses on the card.")
    type: Literal["compute", "graphics", "compute+graphics"] = Field(
        "compute", description="How it uses the card."
    )


class AcceleratorDescription(_Strict):
    # A figure that is None is one that the card cannot give.
    name: str = Field("GPU", min_length=1, max_length=64, description='Shown after "Simulated".')
    type: Literal["gpu", "cpu", "accelerator", "custom"] = Field(
        "gpu", description="Its OpenCL type."
    )
    memory: Size = Field(16 * 2**30, description="All that it has.")
    compute_units: int = Field(64, ge=1, lt=2**32, description="As OpenCL counts them.")
    busy_percent: Percent | None = Field(0, description="Its load.")
    memory_used: Size | None = Field(None, description="By default, that of its processes.")
    temperature_celsius: Measurement | None = Field(35, description="Its temperature.")
    power_watts: Measurement | None = Field(20, description="The power that it draws.")
    processes: list[SimulatedProcess] | None = Field(
        [], max_length=256, description="Its users' programs."
    )
    asleep: bool = Field(False, description="Whether it is powered down, and gives no figures.")
    reading_seconds: float = Field(0, ge=0, le=86400, description="How long each reading takes.")
    fault: Literal["none", "unreadable", "lost"] = Field(
        "none", description="What a reading finds."
    )

    def info(self, device_id: str) -> AcceleratorInfo:
        name = f"{PLATFORM} {self.name.removeprefix(PLATFORM).strip()}".strip()
        return AcceleratorInfo(
            id=device_id,
            name=name,
            model=name,
            vendor=PLATFORM,
            platform=PLATFORM,
            type=self.type,
            compute_units=self.compute_units,
            memory_bytes=self.memory,
            opencl={"CL_DEVICE_TYPE": [f"CL_DEVICE_TYPE_{self.type.upper()}"]},
        )

    def figures(self) -> Figures:
        """What a vendor's reader would answer for this card, after `reading_seconds`."""
        if self.fault != "none":
            return {"fault": f"the simulator made it {self.fault}", "lost": self.fault == "lost"}
        if self.asleep:
            return {"asleep": True}
        processes = [
            {"pid": each.pid, "uid": each.uid, "memory_bytes": each.memory, "type": each.type}
            for each in self.processes or ()
        ]
        return {
            "busy_percent": self.busy_percent,
            "memory_used_bytes": self.memory_used_bytes,
            "memory_free_bytes": self.memory - self.memory_used_bytes,
            "temperature_celsius": self.temperature_celsius,
            "power_watts": self.power_watts,
            "processes": None if self.processes is None else processes,
        }

    @property
    def memory_used_bytes(self) -> int:
        if self.memory_used is not None:
            return self.memory_used
        return sum(process.memory for process in self.processes or ())

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        if self.memory_used_bytes > self.memory:
            raise ValueError("more memory is used than the accelerator has")
        return self


class ReplayedAccelerator(_Strict):
    """A card from a report, with what its vendor's reader made of the recorded answers."""

    device: AcceleratorInfo
    reading: Figures
    reading_seconds: ClassVar[float] = 0

    def info(self, device_id: str) -> AcceleratorInfo:
        return self.device.model_copy(update={"id": device_id})

    def figures(self) -> Figures:
        return self.reading


class SimulationRequest(_Strict):
    """`fields` are those of AcceleratorDescription. A change keeps those that it leaves out.

    For a replay, they are those of ReplayedAccelerator.
    """

    action: Literal["add", "replay", "change", "unplug"]
    id: str
    fields: dict[str, object] = Field(default_factory=dict)
