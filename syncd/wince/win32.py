"""The Win32 vocabulary that RAPI borrows: error codes, file flags, times and letter case."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from syncd.errors import SyncdError

MAX_PATH = 260  # UTF-16 units, with the NUL
INVALID_HANDLE = 0xFFFFFFFF

_TICKS_PER_SECOND = 10**7
_SECONDS_BEFORE_1970 = 11644473600
_WRAPPED_WIN32 = 0x8007


class Error(IntEnum):
    FILE_NOT_FOUND = 2
    PATH_NOT_FOUND = 3
    TOO_MANY_OPEN_FILES = 4
    ACCESS_DENIED = 5
    INVALID_HANDLE = 6
    NOT_ENOUGH_MEMORY = 8
    OUT_OF_MEMORY = 14
    NOT_SAME_DEVICE = 17
    NO_MORE_FILES = 18
    WRITE_PROTECT = 19
    NOT_READY = 21
    WRITE_FAULT = 29
    READ_FAULT = 30
    GEN_FAILURE = 31
    SHARING_VIOLATION = 32
    HANDLE_DISK_FULL = 39
    NOT_SUPPORTED = 50
    BAD_NETWORK_PATH = 53
    FILE_EXISTS = 80
    INVALID_PARAMETER = 87
    DISK_FULL = 112
    INSUFFICIENT_BUFFER = 122
    INVALID_NAME = 123
    DIR_NOT_EMPTY = 145
    ALREADY_EXISTS = 183
    BAD_EXE_FORMAT = 193
    FILENAME_TOO_LONG = 206
    MORE_DATA = 234
    NO_MORE_ITEMS = 259
    NOT_IMPLEMENTED = 0x80004001
    FAILED = 0x80004005


MISSING = frozenset({Error.FILE_NOT_FOUND, Error.PATH_NOT_FOUND, Error.NO_MORE_FILES})
EXISTS = frozenset({Error.FILE_EXISTS, Error.ALREADY_EXISTS})
FULL = frozenset({Error.DISK_FULL, Error.HANDLE_DISK_FULL})

_CAUSES: dict[int, str] = {
    0: "the handheld gave no reason",
    Error.FILE_NOT_FOUND: "not found",
    Error.PATH_NOT_FOUND: "no such folder",
    Error.TOO_MANY_OPEN_FILES: "too many files are open on the handheld",
    Error.ACCESS_DENIED: "access denied",
    Error.INVALID_HANDLE: "it is no longer open",
    Error.NOT_ENOUGH_MEMORY: "the handheld is out of memory",
    Error.OUT_OF_MEMORY: "the handheld is out of memory",
    Error.NOT_SAME_DEVICE: "the two paths are on different volumes",
    Error.NO_MORE_FILES: "not found",
    Error.WRITE_PROTECT: "the card is write-protected",
    Error.NOT_READY: "the card is not ready",
    Error.WRITE_FAULT: "the storage could not be written",
    Error.READ_FAULT: "the storage could not be read",
    Error.GEN_FAILURE: "the handheld reported a failure",
    Error.SHARING_VIOLATION: "it is in use on the handheld",
    Error.HANDLE_DISK_FULL: "no space left on the handheld",
    Error.NOT_SUPPORTED: "the handheld does not support that",
    Error.BAD_NETWORK_PATH: "the handheld cannot reach the file server",
    Error.FILE_EXISTS: "it already exists",
    Error.INVALID_PARAMETER: "the handheld refused a parameter",
    Error.DISK_FULL: "no space left on the handheld",
    Error.INSUFFICIENT_BUFFER: "the data is larger than expected",
    Error.INVALID_NAME: "the handheld refused the name",
    Error.DIR_NOT_EMPTY: "the folder is not empty",
    Error.ALREADY_EXISTS: "it already exists",
    Error.BAD_EXE_FORMAT: "it is not a program for this handheld",
    Error.FILENAME_TOO_LONG: "the path is too long",
    Error.MORE_DATA: "the data is larger than expected",
    Error.NO_MORE_ITEMS: "there are no more items",
    Error.NOT_IMPLEMENTED: "the handheld does not support that",
    Error.FAILED: "the handheld reported a failure",
}
_ADVICE: dict[int, str] = {
    Error.ACCESS_DENIED: "It may be read-only or in ROM, or the device's policy may forbid it.",
    Error.SHARING_VIOLATION: "Close the program that has it open, and try again.",
    **dict.fromkeys(
        FULL,
        "Free some space, or use a storage card. Old handhelds limit a file in memory to 16 MB.",
    ),
}


class CallFailed(SyncdError):
    """The handheld refused a call. `code` is a Win32 code, or an HRESULT that wraps none."""

    def __init__(self, code: int, what: str = "") -> None:
        self.code = code & 0xFFFF if code >> 16 == _WRAPPED_WIN32 else code
        number = f"{self.code:#x}" if self.code > 0xFFFF else f"{self.code:d}"
        self.cause = _CAUSES.get(self.code, f"Windows error {number}")
        super().__init__(f"{what}: {self.cause}" if what else self.cause, _ADVICE.get(self.code))


@contextmanager
def suppress_missing() -> Iterator[None]:
    """Leave the block if a file or a key is not there. Any other refusal is raised."""
    try:
        yield
    except CallFailed as failure:
        if failure.code not in MISSING:
            raise


def hresult(code: int) -> int:
    """A Win32 code as an HRESULT."""
    return code if code > 0xFFFF else _WRAPPED_WIN32 << 16 | code


class Attribute(IntEnum):
    READ_ONLY = 0x1
    HIDDEN = 0x2
    SYSTEM = 0x4
    FOLDER = 0x10
    ARCHIVE = 0x20
    IN_ROM = 0x40
    NORMAL = 0x80
    TEMPORARY = 0x100
    COMPRESSED = 0x800
    ROM_MODULE = 0x2000


class Access(IntEnum):
    READ = 0x80000000
    WRITE = 0x40000000


class Share(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class Disposition(IntEnum):
    CREATE_NEW = 1
    CREATE_ALWAYS = 2
    OPEN_EXISTING = 3
    OPEN_ALWAYS = 4
    TRUNCATE_EXISTING = 5


class Find(IntEnum):
    """The fields that FindAllFiles is to send, and its filters."""

    ATTRIBUTES = 0x1
    CREATED = 0x2
    ACCESSED = 0x4
    WRITTEN = 0x8
    SIZE_HIGH = 0x10
    SIZE_LOW = 0x20
    OID = 0x40
    NAME = 0x80
    SKIP_HIDDEN = 0x2000
    FOLDERS_ONLY = 0x4000
    SKIP_ROM_MODULES = 0x8000


def to_filetime(seconds: float) -> int:
    """Unix time as a FILETIME, clamped to its range."""
    ticks = round(seconds * _TICKS_PER_SECOND) + _SECONDS_BEFORE_1970 * _TICKS_PER_SECOND
    return min(max(ticks, 1), 2**63 - 1)


def from_filetime(ticks: int) -> float:
    return (ticks - _SECONDS_BEFORE_1970 * _TICKS_PER_SECOND) / _TICKS_PER_SECOND


def fold(name: str) -> str:
    """Equal for names that differ only in case. Letters map one to one, so ß is not ss."""
    if name.isascii():
        return name.upper()
    return "".join(upper if len(upper := letter.upper()) == 1 else letter for letter in name)
