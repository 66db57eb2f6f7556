"""Host counters for a command and its children, from the kernel's perf_event_open."""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from syncd.errors import InvalidInput
from syncd.tools.trace.records import Counter

_HARDWARE, _SOFTWARE = 0, 1
EVENTS = {
    "task-clock": (_SOFTWARE, 1),
    "page-faults": (_SOFTWARE, 2),
    "context-switches": (_SOFTWARE, 3),
    "cpu-migrations": (_SOFTWARE, 4),
    "minor-faults": (_SOFTWARE, 5),
    "major-faults": (_SOFTWARE, 6),
    "cycles": (_HARDWARE, 0),
    "instructions": (_HARDWARE, 1),
    "cache-references": (_HARDWARE, 2),
    "cache-misses": (_HARDWARE, 3),
    "branches": (_HARDWARE, 4),
    "branch-misses": (_HARDWARE, 5),
}
# Counted in user mode alone, these would always read zero.
_KERNEL_EVENTS = ("context-switches", "cpu-migrations")
_SYSTEM_CALL = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "loongarch64": 241, "ppc64le": 319}

# The first version of perf_event_attr: type, size, config, read_format and the flags.
_ATTRIBUTES = struct.Struct("=IIQ16xQQ16x")
_READING = struct.Struct("=QQQ")
_WITH_TIMES_ENABLED_AND_RUNNING = 0b11
_DISABLED, _INHERIT, _USER_MODE_ONLY, _ENABLE_ON_EXEC = 1, 1 << 1, 0b11 << 5, 1 << 12
_CLOSE_ON_EXEC = 8


class _Opened(NamedTuple):
    descriptor: int
    user_mode_only: bool


def parse_counters(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in EVENTS:
            raise InvalidInput(f"{name!r} is not a counter", f"Choose from {', '.join(EVENTS)}.")
    return names


@contextmanager
def counting(names: Sequence[str]) -> Iterator[Callable[[], list[Counter]]]:
    """Count events in the programs that this thread starts. Yields a function to read them."""
    with ExitStack() as stack:
        opened: dict[str, _Opened | str] = {}
        for name in dict.fromkeys(names):
            opened[name] = source = _open(name)
            if isinstance(source, _Opened):
                stack.callback(os.close, source.descriptor)
        yield lambda: [_read(name, source) for name, source in opened.items()]


def _open(name: str) -> _Opened | str:
    """Return the open counter, or the reason why it is unavailable."""
    if platform.machine() not in _SYSTEM_CALL:
        return f"not supported on {platform.machine()}"
    flags = _DISABLED | _INHERIT | _ENABLE_ON_EXEC
    descriptor = _perf_event_open(name, flags)
    user_mode_only = descriptor == -errno.EACCES and name not in _KERNEL_EVENTS
    if user_mode_only:
        descriptor = _perf_event_open(name, flags | _USER_MODE_ONLY)
    if descriptor >= 0:
        return _Opened(descriptor, user_mode_only)
    if -descriptor in (errno.EACCES, errno.EPERM):
        return "not permitted (see the sysctl kernel.perf_event_paranoid)"
    if -descriptor in (errno.ENOENT, errno.EOPNOTSUPP, errno.ENODEV, errno.ENOSYS):
        return "this machine does not have it"
    return os.strerror(-descriptor)


def _perf_event_open(name: str, flags: int) -> int:
    """Return a descriptor, or a negated errno."""
    event_type, event = EVENTS[name]
    attributes = _ATTRIBUTES.pack(
        event_type, _ATTRIBUTES.size, event, _WITH_TIMES_ENABLED_AND_RUNNING, flags
    )
    this_thread, any_cpu, no_group = 0, -1, -1
    result: int = ctypes.CDLL(None, use_errno=True).syscall(
        ctypes.c_long(_SYSTEM_CALL[platform.machine()]),
        ctypes.create_string_buffer(attributes),
        *map(ctypes.c_long, (this_thread, any_cpu, no_group, _CLOSE_ON_EXEC)),
    )
    return result if result >= 0 else -ctypes.get_errno()


def _read(name: str, source: _Opened | str) -> Counter:
    if isinstance(source, str):
        return Counter(name=name, unavailable=source)
    value, enabled, running = _READING.unpack(os.read(source.descriptor, _READING.size))
    if not running:
        return Counter(name=name, unavailable="the processor had no counter free for it")
    # A multiplexed counter is scaled up to the whole run.
    value = value * enabled // running
    if name == "task-clock":  # It runs in the kernel too, whatever the flags say.
        return Counter(name=name, value=value / 1e9, unit="s")
    return Counter(name=name, value=value, user_mode_only=source.user_mode_only)
