"""The sizes and the scalar arguments of launches, and how they are shown."""

import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from syncd.text import format_size
from syncd.trace.signatures import Parameter

# Added to the size of an argument that has no value: local memory, or a null buffer.
NO_VALUE = 1 << 63
_WORD_BYTES = 8
_WORD_SIZES = (1, 2, 3, 4, _WORD_BYTES)


class Axis(NamedTuple):
    global_size: int
    local_size: int  # 0 if the driver chooses it.
    offset: int


class Shape(NamedTuple):
    global_size: list[int]
    local_size: list[int] | None
    offset: list[int]

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "Shape":
        global_size, local_size, offset = map(list, zip(*axes, strict=True))
        return cls(global_size, local_size if any(local_size) else None, offset)

    @property
    def grid(self) -> list[int]:
        """The number of blocks on each axis, in CUDA's terms."""
        blocks = self.local_size or [0] * len(self.global_size)
        return [size // max(block, 1) for size, block in zip(self.global_size, blocks, strict=True)]

    def describe(self, is_cuda: bool) -> str:
        if is_cuda:
            return f"grid {format_sizes(self.grid)}, block {format_sizes(self.local_size or [0])}"
        text = f"global {format_sizes(self.global_size)}, local {format_sizes(self.local_size)}"
        return text + f", offset {','.join(map(str, self.offset))}" * any(self.offset)


def format_sizes(sizes: Sequence[int] | None) -> str:
    return "x".join(map(str, sizes)) if sizes else "auto"


def format_scalar(parameter: Parameter, size: int, value: bytes | None) -> str:
    """`value` is None if the program passed none, and empty if it was too long to record."""
    if value is None:
        is_null = size == _WORD_BYTES and not parameter.is_local
        return "NULL" if is_null else f"{format_size(size)} of local memory"
    if not value:
        return f"{size} bytes"
    element = parameter.element
    if parameter.is_pointer and not any(value):
        return "NULL"
    if parameter.is_pointer or element is None or element.size != size:
        if size not in _WORD_SIZES:
            return f"bytes {value.hex()}"
        return f"{int.from_bytes(value, sys.byteorder):#x}"
    numbers = [str(each) for each in np.frombuffer(value, element.dtype)[: element.width]]
    return numbers[0] if element.width == 1 else f"({', '.join(numbers)})"


class ScalarHistory:
    """Each value that a kernel's scalar arguments were set to. Launches look theirs up by slot."""

    __slots__ = ("_changes",)

    def __init__(self) -> None:
        # For each position, triples of slot, word and size.
        self._changes: dict[int, array[int]] = {}

    def set(self, position: int, slot: int, word: int, size: int) -> None:
        changes = self._changes.get(position) or self._changes.setdefault(position, array("Q"))
        changes.extend((slot, word, size))

    def copy_from(self, original: "ScalarHistory") -> None:
        self._changes = {position: each[-3:] for position, each in original._changes.items()}

    def at(
        self, slot: int, vectors: Mapping[int, bytes]
    ) -> Iterator[tuple[int, int, bytes | None]]:
        """Yield the position, size and bytes of each argument. `vectors` holds the long values."""
        for position, changes in self._changes.items():
            count = bisect_left(range(0, len(changes), 3), slot, key=changes.__getitem__)
            if not count:
                continue
            word, size = changes[3 * count - 2 : 3 * count]
            if size & NO_VALUE:
                yield position, size - NO_VALUE, None
            elif size in _WORD_SIZES:
                width = max(size, 4)
                yield position, size, (word % 256**width).to_bytes(width, sys.byteorder)[:size]
            elif size:
                yield position, size, vectors.get(word, b"")[:size]
