"""The calls, each as its arguments and the type of its result. Times are FILETIMEs."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from syncd.wince.databases import Property, Record
from syncd.wince.rapi import results
from syncd.wince.win32 import MAX_PATH, Attribute

ALL_DATABASE_FIELDS = 0x1FF

Result = TypeVar("Result")


class Call(Generic[Result]):
    """A request, whose successful reply holds a `Result`."""


@dataclass
class CreateFile(Call[int]):
    """Returns a handle."""

    path: str
    access: int
    share: int
    disposition: int
    attributes: int = Attribute.NORMAL


@dataclass
class ReadFile(Call[bytes]):
    """Returns no bytes at the end of the file."""

    handle: int
    size: int


@dataclass
class WriteFile(Call[int]):
    """Returns the count of bytes written, which may be short."""

    handle: int
    data: bytes


@dataclass
class CloseHandle(Call[None]):
    handle: int


@dataclass
class SetFilePointer(Call[results.LongWord]):
    """`method` is 0, 1 or 2, as for lseek. Legacy handhelds take no `distance_high`."""

    handle: int
    distance: int
    method: int
    distance_high: int | None = None


@dataclass
class GetFileSize(Call[results.LongWord]):
    handle: int
    want_high: bool = True


@dataclass
class SetFileTime(Call[None]):
    """A time that is None is left unchanged."""

    handle: int
    created: int | None = None
    accessed: int | None = None
    written: int | None = None


@dataclass
class GetFileAttributes(Call[int]):
    path: str


@dataclass
class SetFileAttributes(Call[None]):
    """Legacy only."""

    path: str
    attributes: int


@dataclass
class CreateDirectory(Call[None]):
    path: str


@dataclass
class RemoveDirectory(Call[None]):
    path: str


@dataclass
class DeleteFile(Call[None]):
    path: str


@dataclass
class MoveFile(Call[None]):
    """Never overwrites."""

    source: str
    target: str


@dataclass
class CopyFile(Call[None]):
    source: str
    target: str
    fail_if_exists: bool


@dataclass
class GetSpecialFolderPath(Call[str]):
    folder: int
    capacity: int = MAX_PATH


@dataclass
class FindFirstFile(Call[results.Search]):
    pattern: str


@dataclass
class FindNextFile(Call[results.FindData]):
    handle: int


@dataclass
class FindClose(Call[None]):
    handle: int


@dataclass
class FindAllFiles(Call[list[results.FindData]]):
    """An empty list may also mean that the folder is missing, or that the call failed."""

    pattern: str
    flags: int


@dataclass
class CreateProcess(Call[results.Process]):
    """Legacy handhelds take no `flags`."""

    program: str
    command_line: str | None = None
    flags: int = 0


@dataclass
class GetVersionEx(Call[results.Version]):
    """The version of Windows CE."""


@dataclass
class GetSystemInfo(Call[results.SystemInfo]):
    """The processor and its address space."""


@dataclass
class GetSystemPowerStatusEx(Call[results.PowerStatus]):
    refresh: bool = True


@dataclass
class GetStoreInformation(Call[results.StoreInformation]):
    """The size of the object store."""


@dataclass
class GetDiskFreeSpaceEx(Call[results.DiskSpace]):
    """Modern only."""

    path: str


@dataclass
class GetSystemMemoryDivision(Call[results.MemoryDivision]):
    """Legacy only."""


@dataclass
class SyncTimeToPc(Call[None]):
    """The reply has only a last error, which may be stale: read the clock to confirm.

    The meaning of the last word is unknown. SynCE sends 10000, which may be a tolerance in
    milliseconds, within which the clock is left alone.
    """

    filetime: int
    tolerance: int = 10000


@dataclass
class ProcessConfig(Call[results.ConfigReply]):
    """`flags` is 1 to apply, 2 for metadata."""

    xml: str
    flags: int = 1


@dataclass
class RegOpenKeyEx(Call[int]):
    """Returns a key."""

    key: int
    subkey: str


@dataclass
class RegCreateKeyEx(Call[results.CreatedKey]):
    key: int
    subkey: str
    key_class: str | None = None


@dataclass
class RegCloseKey(Call[None]):
    key: int


@dataclass
class RegDeleteKey(Call[None]):
    key: int
    subkey: str


@dataclass
class RegDeleteValue(Call[None]):
    key: int
    name: str


@dataclass
class RegSetValueEx(Call[None]):
    key: int
    name: str
    type: int
    data: bytes


@dataclass
class RegQueryValueEx(Call[results.Value]):
    """`capacity` is room for the data in bytes; 0 asks for its size alone."""

    key: int
    name: str
    capacity: int


@dataclass
class RegEnumKeyEx(Call[str]):
    """Returns a subkey's name. `name_capacity` is room in characters, with the NUL."""

    key: int
    index: int
    name_capacity: int


@dataclass
class RegEnumValue(Call[results.Value]):
    key: int
    index: int
    name_capacity: int
    capacity: int


@dataclass
class RegQueryInfoKey(Call[results.KeyInfo]):
    key: int


@dataclass
class FindAllDatabases(Call[tuple[results.DatabaseInfo, ...]]):
    """Legacy only, as are all the calls below. Type 0 means any; `flags` chooses the fields."""

    type: int = 0
    flags: int = ALL_DATABASE_FIELDS


@dataclass
class FindFirstDatabase(Call[int]):
    """Returns a handle for FindNextDatabase."""

    type: int = 0


@dataclass
class FindNextDatabase(Call[int]):
    """Returns an object id."""

    handle: int


@dataclass
class OidGetInfo(Call[results.DatabaseInfo]):
    oid: int


@dataclass
class CreateDatabase(Call[int]):
    """Returns an object id."""

    name: str
    type: int
    sort_orders: tuple[tuple[int, int], ...]


@dataclass
class SetDatabaseInfo(Call[None]):
    """`info.flags` says which fields to set: 2 for the type, and 4 for the sort orders."""

    oid: int
    info: results.DatabaseInfo


@dataclass
class OpenDatabase(Call[results.OpenedDatabase]):
    """By `name` if `oid` is 0. With flag 1, each read moves on to the next record."""

    oid: int
    name: str | None = None
    sort_property: int = 0
    flags: int = 1


@dataclass
class ReadRecordProps(Call[Record]):
    """After the last record it fails, with NO_MORE_ITEMS or 0. Flag 1 allows any size."""

    handle: int
    flags: int = 1


@dataclass
class WriteRecordProps(Call[int]):
    """With `oid` 0 it creates a record. Returns the record's id."""

    handle: int
    oid: int
    properties: tuple[Property, ...]


@dataclass
class DeleteRecord(Call[None]):
    handle: int
    oid: int
