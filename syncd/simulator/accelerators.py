"""Simulated accelerators: their description file, and the requests that plug them in."""

import json
import secrets
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from syncd.errors import InvalidInput, ServiceUnavailable
from syncd.opencl.usage.recording import RecordedAccelerator, replay
from syncd.opencl.usage.simulated import MAX_SIMULATED, AcceleratorDescription
from syncd.util.documents import format_version, load_toml

SOCKET_VARIABLE = "SYNCD_SIMULATE_SOCKET"
FORMAT_VERSION = 1

_REPLY_SECONDS = 60


class _Entry(AcceleratorDescription):
    count: int = Field(1, ge=1, le=MAX_SIMULATED, description="How many there are like it.")


class DescriptionFile(BaseModel, extra="forbid", defer_build=True):
    """The accelerators that `syncd demo --accelerators FILE` simulates.

    Memory is a number of bytes, or text such as "80G".
    """

    version: Annotated[int, format_version(FORMAT_VERSION)] = FORMAT_VERSION
    accelerator: list[_Entry] = Field(
        min_length=1, max_length=MAX_SIMULATED, description="At most 256 in all."
    )


def load_descriptions(path: Path) -> list[dict[str, object]]:
    """The fields of each accelerator in a user's file."""
    entries = load_toml(path, DescriptionFile).accelerator
    if sum(entry.count for entry in entries) > MAX_SIMULATED:
        raise InvalidInput(f"{path}: more than the limit of {MAX_SIMULATED} accelerators")
    return [entry.model_dump(exclude={"count"}) for entry in entries for _ in range(entry.count)]


class AcceleratorSimulator:
    """Each method returns once the daemon at `socket_path` shows the result.

    The fields are those of AcceleratorDescription.
    """

    def __init__(self, socket_path: Path) -> None:
        self._socket_path = socket_path

    def add(self, fields: Mapping[str, object]) -> str:
        """Return the new device's id."""
        device_id = f"simulated-{secrets.token_hex(4)}"
        self._request("add", device_id, fields)
        return device_id

    def replay(self, recorded: RecordedAccelerator) -> None:
        self._request("replay", recorded.id, replay(recorded).model_dump())

    def change(self, device_id: str, fields: Mapping[str, object]) -> None:
        self._request("change", device_id, fields)

    def unplug(self, device_id: str) -> None:
        self._request("unplug", device_id, {})

    def _request(self, action: str, device_id: str, fields: Mapping[str, object]) -> None:
        request = json.dumps({"action": action, "id": device_id, "fields": dict(fields)})
        try:
            with socket.socket(socket.AF_UNIX) as sock, sock.makefile() as replies:
                sock.settimeout(_REPLY_SECONDS)
                sock.connect(str(self._socket_path))
                sock.sendall(request.encode() + b"\n")
                refusal = json.loads(replies.readline())
        except (OSError, ValueError) as error:
            raise ServiceUnavailable(
                f"no daemon takes simulated accelerators at {self._socket_path}: {error}",
                "Run this inside `syncd demo`.",
            ) from error
        if refusal:
            raise InvalidInput(refusal)
