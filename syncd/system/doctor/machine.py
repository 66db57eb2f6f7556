"""What can be seen of this machine without the daemon, and without root."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from syncd.errors import SyncdError
from syncd.system.executables import run_tool
from syncd.system.installed_files import SERVICE_USER
from syncd.system.usb import read_attribute

_TOOL_SECONDS = 10
_UNIT_PROPERTIES = "Id,ActiveState,Result,StatusText"
_INTERFACE_UP = 0x1


@dataclass(frozen=True)
class Unit:
    name: str
    active: bool = False
    result: str = ""
    status: str = ""


@dataclass(frozen=True)
class Machine:
    root: Path = Path("/")
    service_user: str = SERVICE_USER

    def read(self, path: str) -> str:
        return read_attribute(self.root / path)

    def runs(self, program: str) -> bool:
        return any(read_attribute(file) == program for file in self.root.glob("proc/[0-9]*/comm"))

    def is_up(self, interface: str) -> bool:
        return bool(int(self.read(f"sys/class/net/{interface}/flags") or "0", 16) & _INTERFACE_UP)

    def udev_properties(self, port: Path) -> set[str]:
        """The names of what udev's rules have set on the tty or interface in this sysfs folder."""
        index = read_attribute(port / "ifindex")
        record = f"n{index}" if index else f"c{read_attribute(port / 'dev')}"
        lines = self.read(f"run/udev/data/{record}").splitlines()
        return {line[2:].partition("=")[0] for line in lines if line.startswith("E:")}

    async def has_address(self, interface: str) -> bool:
        shown = await self.ask_json("ip", "-4", "-json", "address", "show", "dev", interface)
        return any(entry.get("addr_info") for entry in shown or [])

    async def units(self, pattern: str) -> list[Unit]:
        """The matching units, or an empty list if systemd is not running."""
        if not (self.root / "run/systemd/system").is_dir():
            return []
        shown = await self.ask("systemctl", "show", f"--property={_UNIT_PROPERTIES}", "--", pattern)
        return [_parse_unit(block) for block in shown.split("\n\n") if block.strip()]

    async def ask(self, *command: str) -> str:
        """A program's output, or an empty string if it is missing or fails."""
        try:
            return await run_tool(*command, limit=_TOOL_SECONDS)
        except SyncdError:
            return ""

    async def ask_json(self, *command: str) -> Any:
        try:
            return json.loads(await self.ask(*command))
        except ValueError:
            return None

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.root / path)


def _parse_unit(block: str) -> Unit:
    values = dict(line.partition("=")[::2] for line in block.splitlines())
    return Unit(
        name=values.get("Id", ""),
        active=values.get("ActiveState") == "active",
        result=values.get("Result", ""),
        status=values.get("StatusText", ""),
    )
