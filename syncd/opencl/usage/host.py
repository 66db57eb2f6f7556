"""Everything that a reader learns from the machine, so that it can be recorded and replayed.

Files are named from the root, as in `sys/class/kfd`.
"""

import time
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import Any

OWNER_QUESTION = "owner of process"
# The kernel gives its first pid namespace this fixed inode number.
_HOST_PID_NAMESPACE = 0xEFFFFFFC

# These keep a compute context open while they do nothing. The kernel cuts names at 15 bytes.
MPS_SERVER, REMOTE_DESKTOP = "MPS server", "remote desktop"
_SERVICES = {"nvidia-cuda-mps": MPS_SERVER} | dict.fromkeys(
    ("gnome-remote-de", "krdpserver", "nxnode.bin", "rustdesk", "sunshine"), REMOTE_DESKTOP
)


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def answer(self, question: str, find_out: Callable[[], Any]) -> Any:
        """The answer is a JSON value. It goes into public reports, so it holds nothing private."""
        return find_out()

    def glob(self, pattern: str) -> list[str]:
        return sorted(str(path.relative_to(self._root)) for path in self._root.glob(pattern))

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def clock(self) -> float:
        return float(self.answer("clock", time.monotonic))

    def exists(self, name: str) -> bool:
        return self.answer(name, lambda: self._read(name)) is not None

    def text(self, name: str, *keys: str) -> str:
        """The lines that start with one of `keys`, or else the first line.

        Empty if the file is missing, or if the driver refuses to give this figure.
        """
        found = self.answer(name, lambda: self._read(name, *keys))
        return found if isinstance(found, str) else ""

    def number(self, *names: str) -> int | None:
        """The number in the first of these files that has one."""
        lines = map(self.text, names)
        return next((int(line) for line in lines if line.removeprefix("-").isdecimal()), None)

    def table(self, name: str, *keys: str) -> dict[str, int]:
        """The number after each of `keys`, in a file that has a line for each."""
        rows = map(str.split, self.text(name, *keys).splitlines())
        return {key: int(value) for key, value, *_ in rows}

    def memory(self) -> tuple[int, int]:
        """The bytes that are used, and those that are available."""
        kib = self.table("proc/meminfo", "MemTotal:", "MemAvailable:")
        return (kib["MemTotal:"] - kib["MemAvailable:"]) * 1024, kib["MemAvailable:"] * 1024

    def has_host_pids(self) -> bool:
        """In a container, a pid from a driver may be the host's, and mean another process here."""
        return bool(self.answer("has the host's pids", _has_host_pids))

    def owner_of(self, pid: int) -> Any:
        """The effective uid of a process, or None if it has ended or /proc hides it."""
        return self.answer(f"{OWNER_QUESTION} {pid}", lambda: _owner_of(pid))

    def service_of(self, pid: int) -> Any:
        """Which kind of service a process is, or None."""
        comm = f"proc/{pid}/comm"
        return self.answer(
            f"service of process {pid}", lambda: _SERVICES.get(str(self._read(comm)))
        )

    def _read(self, name: str, *keys: str) -> str | dict[str, object] | None:
        try:
            with FileIO(f"{self._root}/{name}") as file:
                lines = file.readall().decode(errors="replace").split("\n")
        except FileNotFoundError:
            return None
        except OSError as error:
            return {"error": error.strerror}
        return "\n".join(line for line in lines if line.startswith(keys)) if keys else lines[0]


def _has_host_pids() -> bool:
    return Path("/proc/self/ns/pid").stat().st_ino == _HOST_PID_NAMESPACE


def _owner_of(pid: int) -> int | None:
    try:
        return Path(f"/proc/{pid}").stat().st_uid
    except OSError:
        return None
