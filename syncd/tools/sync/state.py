"""What a pair remembers, in SQLite. It may lag behind the folders, but is never ahead."""

import secrets
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from syncd.errors import SyncdError
from syncd.tools.sync import formats
from syncd.tools.sync.models import LastSynced
from syncd.util.durable import check_version

VERSION = 1
APPLICATION_ID = int.from_bytes(b"sycd")
# Every wiped handheld leaves a state that no marker leads to any more.
UNUSED_STATE_SECONDS = 2 * 365 * 86400

_ENDING = ".sqlite"
# A pair's id starts with this much of its state's file name. The rest is random, because two
# machines can have copies of one local folder at the same path.
_NAME_DIGITS = 12

# Creating an empty state needs no fsync.
_SCHEMA = f"""
PRAGMA synchronous = OFF;
PRAGMA journal_mode = WAL;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE pairing (handheld_serial INTEGER NOT NULL, local_serial INTEGER NOT NULL) STRICT;
INSERT INTO pairing VALUES (0, 0);
CREATE TABLE records (
    key TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    is_folder INTEGER NOT NULL,
    size INTEGER NOT NULL,
    digest BLOB CHECK (is_folder OR digest IS NOT NULL),
    local_stamp TEXT,
    handheld_stamp TEXT
) STRICT, WITHOUT ROWID;
COMMIT;
"""
# A state may lack these tables. Each is created when it is first written.
_SEEN_OPEN_TABLE = "CREATE TABLE IF NOT EXISTS seen_open (key TEXT PRIMARY KEY) STRICT"
_COUNTS_TABLE = """
CREATE TABLE IF NOT EXISTS counts (
    pair TEXT PRIMARY KEY,
    handheld_runs INTEGER NOT NULL,
    local_runs INTEGER NOT NULL,
    collects INTEGER NOT NULL
) STRICT
"""
# These errors do not mean that the file is damaged.
_NOT_DAMAGE = ("BUSY", "CANTOPEN", "FULL", "IOERR", "LOCKED", "NOMEM", "PERM", "READONLY")


class Counts(NamedTuple):
    """What this pair last wrote to its folders' run counts, or read there."""

    pair: str
    handheld_runs: int = 0
    local_runs: int = 0
    collects: int = 0


def state_file(remote_id: str, local_id: str, local: Path) -> Path:
    return formats.state_path(_ENDING, remote_id, local_id, local)


def find_state(pair: str) -> Path | None:
    return next(formats.state_folder().glob(f"{pair[:_NAME_DIGITS]}*{_ENDING}"), None)


def expire_states() -> None:
    for path in formats.state_folder().glob(f"*{_ENDING}*"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > UNUSED_STATE_SECONDS:
                path.unlink()


class State:
    """Loaded whole, and written at each update. With no path, it lives only in memory."""

    def __init__(self, path: Path | None) -> None:
        self.records: dict[str, LastSynced] = {}
        # The keys of the files that a program on the handheld has ever had open during a run.
        self.seen_open: set[str] = set()
        # The markers' serial numbers when this state was last written.
        self.handheld_serial = 0
        self.local_serial = 0
        self.counts = Counts((path.name[:_NAME_DIGITS] if path else "") + secrets.token_hex(4))
        self.has_counts = False
        self.damaged = False
        self._path = path
        self.stored = False
        self._database: sqlite3.Connection | None = None
        if path and path.exists():
            with self._explained():
                self.stored = self._load(path)
            self.damaged = not self.stored

    def update(self, records: Mapping[str, LastSynced | None]) -> None:
        """Remember paths, or with None forget them."""
        kept = [(key, *record) for key, record in records.items() if record]
        forgotten = [(key,) for key, record in records.items() if not record]
        if records and self._path:
            with self._explained(), self._open(self._path) as database:
                database.executemany("REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", kept)
                database.executemany("DELETE FROM records WHERE key = ?", forgotten)
        for key, record in records.items():
            if record:
                self.records[key] = record
            else:
                self.records.pop(key, None)

    def set_serials(self, handheld: int, local: int) -> None:
        if self._path:
            with self._explained(), self._open(self._path) as database:
                database.execute(
                    "UPDATE pairing SET handheld_serial = ?, local_serial = ?", (handheld, local)
                )
        self.handheld_serial, self.local_serial = handheld, local

    def set_counts(self, **changes: Any) -> None:
        counts = self.counts._replace(**changes)
        if self._path:
            with self._explained(), self._open(self._path) as database:
                database.execute(_COUNTS_TABLE)
                database.execute("REPLACE INTO counts VALUES (?, ?, ?, ?)", counts)
        self.counts, self.has_counts = counts, True

    def add_seen_open(self, keys: set[str]) -> None:
        if (new := keys - self.seen_open) and self._path:
            with self._explained(), self._open(self._path) as database:
                database.execute(_SEEN_OPEN_TABLE)
                database.executemany("REPLACE INTO seen_open VALUES (?)", zip(new))
        self.seen_open |= new

    def flush(self) -> None:
        """Make the updates so far survive a power cut."""
        if self._database:
            with self._explained():
                self._database.execute("PRAGMA wal_checkpoint(FULL)")

    def close(self) -> None:
        if self._database:
            self._database.close()

    def _load(self, path: Path) -> bool:
        try:
            with closing(sqlite3.connect(path)) as database:
                if not _is_sound(database, path):
                    return False
                serials = database.execute(
                    "SELECT handheld_serial, local_serial FROM pairing"
                ).fetchall()
                rows = database.execute("SELECT * FROM records")
                records = {key: LastSynced(*fields) for key, *fields in rows}
                [(self.handheld_serial, self.local_serial)] = serials
                if database.execute("PRAGMA table_info(counts)").fetchall():
                    for row in database.execute("SELECT * FROM counts"):
                        self.counts, self.has_counts = Counts(*row), True
                if database.execute("PRAGMA table_info(seen_open)").fetchall():
                    self.seen_open = {key for (key,) in database.execute("SELECT * FROM seen_open")}
        except (sqlite3.DatabaseError, TypeError, ValueError) as error:
            if any(cause in getattr(error, "sqlite_errorname", "") for cause in _NOT_DAMAGE):
                raise
            return False
        self.records = records
        return True

    def _open(self, path: Path) -> sqlite3.Connection:
        if self._database is None:
            if not self.stored:
                for ending in ("-wal", "-shm", ""):
                    path.with_name(path.name + ending).unlink(missing_ok=True)
                with suppress(OSError):  # SQLite gives the reason.
                    path.touch(0o600)
            self._database = sqlite3.connect(path, check_same_thread=False)
            if not self.stored:
                self._database.executescript(_SCHEMA)
            # With WAL a commit then costs no fsync, and a power cut loses only the last few.
            self._database.execute("PRAGMA synchronous = NORMAL")
        return self._database

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise SyncdError(
                f"cannot use the sync state {self._path}: {error}",
                "Check that its disk has room and can be written, then repeat the command.",
            ) from error


def _is_sound(database: sqlite3.Connection, path: Path) -> bool:
    [(application,)] = database.execute("PRAGMA application_id")
    [(version,)] = database.execute("PRAGMA user_version")
    if application != APPLICATION_ID:
        return False
    check_version(path, version, VERSION)
    return version == VERSION and database.execute("PRAGMA quick_check").fetchall() == [("ok",)]
