"""The history's SQLite file. Everything here blocks, so the daemon calls it from threads."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from syncd.formats import check_version
from syncd.models import HistoryEntry, HistoryTotal

FORMAT_VERSION = 1
# Beyond this many, the oldest rows go whatever their age, so that a flood cannot fill the disk.
MAX_ROWS = 5_000_000
PAGE_ROWS = 2000

_BUSY_SECONDS = 1
_FIELDS = tuple(HistoryEntry.model_fields)
_COLUMNS = ", ".join(_FIELDS)
_MARKS = ", ".join("?" * len(_FIELDS))
_DEFINITIONS = """
    time REAL NOT NULL, event TEXT NOT NULL, device TEXT NOT NULL, name TEXT NOT NULL,
    user TEXT NOT NULL, uid INTEGER, pid INTEGER, why TEXT NOT NULL, reason TEXT NOT NULL,
    seconds REAL
"""
# A release holds the length of its hold, so the sums need no other row, and only one index.
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE events (id INTEGER PRIMARY KEY, {_DEFINITIONS});
    CREATE INDEX by_time ON events (time);
    CREATE INDEX releases ON events (user, device, time, seconds, name) WHERE seconds IS NOT NULL;
    CREATE TABLE open_holds ({_DEFINITIONS}, seen REAL NOT NULL);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_FILTER = "(:user IS NULL OR user = :user) AND (:device IS NULL OR device = :device)"

GroupBy = Literal["user", "device"]


class Period(BaseModel, extra="forbid", defer_build=True):
    """Which part of the history a caller wants."""

    since: float = Field(0, allow_inf_nan=False)
    until: float = Field(2.0**62, allow_inf_nan=False)
    user: str | None = None
    device: str | None = None
    # Only rows that are older than the one with this number.
    before: int = Field(2**63 - 1, ge=0, lt=2**63)

    def seconds_of(self, grant: HistoryEntry, now: float) -> float | None:
        """How much of a hold that is still open lies in the period, if any of it does."""
        chosen = self.user in (None, grant.user) and self.device in (None, grant.device)
        seconds = min(now, self.until) - max(grant.time, self.since)
        return seconds if chosen and seconds >= 0 else None


def release_of(grant: HistoryEntry, at: float, reason: str) -> HistoryEntry:
    fields = {"event": "release", "time": at, "reason": reason, "seconds": max(at - grant.time, 0)}
    return grant.model_copy(update=fields)


def is_damage(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class HistoryStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None

    def set_aside(self, suffix: str) -> None:
        """Keep a damaged file under another name, so that the next write starts a new one."""
        self.close()
        for ending in ("-wal", "-shm", ""):
            if (path := Path(f"{self.path}{ending}")).exists():
                path.rename(f"{self.path}{suffix}{ending}")

    def missed_while_stopped(self, inherited: Collection[HistoryEntry]) -> list[HistoryEntry]:
        """The rows that make the file agree with the holds that outlasted the last daemon.

        Any other hold ended unseen, and is counted up to the last time that it was seen.
        """
        rows = self._open().execute(f"SELECT {_COLUMNS}, seen FROM open_holds").fetchall()
        stored = {(grant.device, grant.time): (grant, seen) for grant, seen in map(_split, rows)}
        alive = {(grant.device, grant.time): grant for grant in inherited}
        ended = (stored[key] for key in stored.keys() - alive.keys())
        missed = [release_of(grant, seen, "lost") for grant, seen in ended]
        missed += [alive[key] for key in alive.keys() - stored.keys()]
        return sorted(missed, key=lambda entry: entry.time)

    def write(
        self,
        entries: Iterable[HistoryEntry],
        open_holds: Iterable[HistoryEntry],
        now: float,
        keep_seconds: float,
    ) -> int:
        """One transaction, so that open holds and rows agree. Returns the last row's id."""
        with self._open() as database:
            database.execute("DELETE FROM events WHERE time < ?", [now - keep_seconds])
            database.executemany(
                f"INSERT INTO events ({_COLUMNS}) VALUES ({_MARKS})", map(_values, entries)
            )
            database.execute(
                "DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", [MAX_ROWS]
            )
            database.execute("DELETE FROM open_holds")
            database.executemany(
                f"INSERT INTO open_holds VALUES ({_MARKS}, ?)",
                ([*_values(grant), now] for grant in open_holds),
            )
            return int(database.execute("SELECT ifnull(max(id), 0) FROM events").fetchone()[0])

    def page(self, period: Period) -> list[list[Any]]:
        """The newest rows of the period, newest first, each with its number in front."""
        with self._reading() as database:
            rows = database.execute(
                "SELECT id, time, event, device, name, user, ifnull(uid, 0), ifnull(pid, 0), why, "
                "reason, ifnull(seconds, 0.0) FROM events NOT INDEXED "
                f"WHERE id < :before AND time >= :since AND time < :until AND {_FILTER} "
                f"ORDER BY id DESC LIMIT {PAGE_ROWS}",
                dict(period),
            )
            return list(map(list, rows))

    def totals(
        self, by: GroupBy, period: Period, open_holds: Sequence[HistoryEntry], now: float
    ) -> list[HistoryTotal]:
        """Only the part of each hold that lies in the period counts. The largest comes first."""
        with self._reading() as database:
            rows = database.execute(
                "SELECT user, device, max(name), count(*), "
                "sum(min(time, :until) - max(time - seconds, :since)) "
                "FROM events INDEXED BY releases WHERE seconds IS NOT NULL "
                f"AND id < :before AND time >= :since AND time - seconds < :until AND {_FILTER} "
                "GROUP BY user, device",
                dict(period),
            ).fetchall()
        for grant in open_holds:
            if (seconds := period.seconds_of(grant, now)) is not None:
                rows.append((grant.user, grant.device, grant.name, 1, seconds))
        groups = defaultdict(list)
        for user, device, name, holds, seconds in rows:
            groups[user if by == "user" else device].append((name, holds, seconds))
        totals = [
            HistoryTotal(
                key=key,
                name=key if by == "user" else max(name for name, _, _ in group),
                holds=sum(holds for _, holds, _ in group),
                seconds=sum(seconds for _, _, seconds in group),
            )
            for key, group in groups.items()
        ]
        return sorted(totals, key=lambda total: (-total.seconds, total.key))

    def _open(self) -> sqlite3.Connection:
        if self._writer is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            database = sqlite3.connect(self.path, timeout=_BUSY_SECONDS)
            try:
                version = self._version_of(database)
                # With a write-ahead log, a long sum does not hold up the writer.
                database.execute("PRAGMA journal_mode = WAL")
                if not version:
                    database.executescript(_SCHEMA)
            except BaseException:
                database.close()
                raise
            self._writer = database
        return self._writer

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        address = f"{self.path.absolute().as_uri()}?mode=ro"
        with closing(sqlite3.connect(address, timeout=_BUSY_SECONDS, uri=True)) as database:
            self._version_of(database)
            yield database

    def _version_of(self, database: sqlite3.Connection) -> int:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        check_version(self.path, version, FORMAT_VERSION)
        return int(version)


def _values(entry: HistoryEntry) -> list[object]:
    return [getattr(entry, name) for name in _FIELDS]


def _split(row: Sequence[Any]) -> tuple[HistoryEntry, float]:
    return HistoryEntry(**dict(zip(_FIELDS, row, strict=False))), row[-1]
