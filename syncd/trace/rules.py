"""The file that tells the layer which launches to dump, or where to stop.

native/opencl_inspect.h defines its layout. It lasts for one run, so it has no version.
"""

import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from syncd.errors import InvalidInput

MAX_RULES = 64
_HEADER = struct.Struct("=IIQQQ")
_RULE = struct.Struct("=232sQQQ")
DATA_START = 2**15
_LAUNCHES = re.compile(r"([^\W\d][\w$]*)(?::([1-9][0-9]{0,17}))?")
_MAX_NAME_BYTES = 231


class Rule(NamedTuple):
    """Matches a kernel's launches, or else a buffer's uses. The default matches nothing."""

    kernel: str = ""
    nth: int = 0  # 0 for every launch.
    buffer: int = 0

    def __str__(self) -> str:
        if self.buffer:
            return f"any use of buffer {self.buffer}"
        return (
            f"launch {self.nth} of {self.kernel}" if self.nth else f"each launch of {self.kernel}"
        )


def parse_launches(text: str) -> Rule:
    found = _LAUNCHES.fullmatch(text)
    if not found or len(found[1].encode()) > _MAX_NAME_BYTES:
        raise InvalidInput(
            f"{text!r} is not a kernel's name, or a name and a launch's number",
            "Write it like blur, or blur:3 for its third launch.",
        )
    return Rule(found[1], int(found[2] or 0))


def create_rules(path: Path, rules: Sequence[Rule], dump_bytes: int) -> None:
    """Create the file for dumps. It is sparse, with room for `dump_bytes` after the rules."""
    with path.open("xb") as file:
        file.write(_pack(rules, is_debugging=False, capacity=DATA_START + dump_bytes))
        file.truncate(DATA_START + dump_bytes)


def set_breakpoints(path: Path, rules: Sequence[Rule]) -> None:
    """Write in place, since a running program has the file mapped."""
    path.touch()
    with path.open("r+b") as file:
        file.write(_pack(rules, is_debugging=True, capacity=0).ljust(DATA_START, b"\0"))


def _pack(rules: Sequence[Rule], *, is_debugging: bool, capacity: int) -> bytes:
    header = _HEADER.pack(is_debugging, len(rules), capacity, DATA_START, 0)
    return header + b"".join(_RULE.pack(each.kernel.encode(), *each[1:], 0) for each in rules)
