"""What calls return, where that is more than one value. Times are FILETIMEs."""

from typing import NamedTuple


class FindData(NamedTuple):
    """A file or folder. Fields that FindAllFiles was not asked for are left at their defaults."""

    name: str = ""
    attributes: int = 0
    created: int = 0
    accessed: int = 0
    written: int = 0
    size_high: int = 0
    size_low: int = 0
    oid: int = 0


class Search(NamedTuple):
    handle: int
    entry: FindData


class LongWord(NamedTuple):
    """A size or a position; `high` is None where it was not asked for."""

    low: int
    high: int | None = None


class Process(NamedTuple):
    """Both handles must be closed."""

    process_handle: int
    thread_handle: int
    process_id: int
    thread_id: int


class Version(NamedTuple):
    major: int
    minor: int
    build: int
    platform: int = 3
    text: str = ""


class SystemInfo(NamedTuple):
    architecture: int
    page_size: int
    min_address: int
    max_address: int
    cpu_mask: int
    cpus: int
    cpu_type: int
    granularity: int
    level: int
    revision: int


class PowerStatus(NamedTuple):
    """All ones in a field means unknown. The first three and the backup's two are bytes."""

    ac: int
    flag: int
    percent: int
    seconds: int
    full_seconds: int
    backup_flag: int
    backup_percent: int
    backup_seconds: int
    backup_full_seconds: int


class StoreInformation(NamedTuple):
    size: int
    free: int


class DiskSpace(NamedTuple):
    available: int
    total: int
    free: int


class MemoryDivision(NamedTuple):
    store_pages: int
    ram_pages: int
    page_size: int


class ConfigReply(NamedTuple):
    """A failed call may still return a document, which says what was refused."""

    hresult: int
    xml: str

    @property
    def failed(self) -> bool:
        return bool(self.hresult >> 31)


class CreatedKey(NamedTuple):
    """`disposition` is 1 for a new key, and 2 for one that existed."""

    key: int
    disposition: int


class Value(NamedTuple):
    """A registry value. Requested with a capacity of 0, it has its `size` and no `data`."""

    type: int
    data: bytes
    size: int
    name: str = ""


class KeyInfo(NamedTuple):
    """Lengths of names leave out the NUL."""

    subkeys: int
    max_subkey_chars: int
    max_class_chars: int
    values: int
    max_name_chars: int
    max_data_bytes: int


class DatabaseInfo(NamedTuple):
    """`records` is their count, in 16 bits. Fields that were not asked for keep their defaults."""

    name: str
    oid: int = 0
    flags: int = 0
    type: int = 0
    records: int = 0
    size: int = 0
    modified: int = 0
    sort_orders: tuple[tuple[int, int], ...] = ()


class OpenedDatabase(NamedTuple):
    """`oid` comes only for a database that was opened by name."""

    handle: int
    oid: int = 0
