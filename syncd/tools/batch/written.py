"""What a job has written on one handheld, which tells its own files from the user's work.

It outlasts a wipe, as files on a card or in flash do.
"""

import hashlib
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from syncd.handheld import names
from syncd.handheld.installed_files import sha256_of
from syncd.handheld.listing import Entry
from syncd.handheld.session import Session
from syncd.tools.job_record import JobRecord
from syncd.util.durable import Versioned, decode, write_atomically

_MOST_VERSIONS = 8
# A file can change again within one tick of its mtime, so a listing vouches only for what was read
# this long after the listing first appeared. A large file is not worth a second reading.
_SETTLING_SECONDS = 3
_LARGEST_TO_READ_TWICE = 2**20


class _File(BaseModel, defer_build=True):
    # The versions that may be replaced, each a size with a SHA-256 or an mtime, newest last.
    replaceable: list[str] = Field(default_factory=list)
    claimed: bool = False
    # While the handheld lists the file like this, its digest need not be read again.
    listing: str = ""
    sha256: str = ""
    listed_since: float = 0
    settled: bool = False


class _Stored(Versioned):
    files: dict[str, _File] = Field(default_factory=dict)
    # What single steps need to remember, by their keys.
    notes: dict[str, list[str]] = Field(default_factory=dict)
    # The keys of the pushes that the record had before this was kept. Their files are unknown.
    earlier_pushes: list[str] = Field(default_factory=list)
    # Whether a job with another record, such as another user's, had the handheld first.
    inherited: bool = False


class Written:
    def __init__(
        self, record: JobRecord, unit: str, session: Session, *, had_marker: bool = False
    ) -> None:
        self._path = record.path.with_suffix(".written") / f"{unit}.json"
        self._session, self.dry_run = session, record.dry_run
        stored = _read(self._path)
        self._saved = stored.model_dump_json().encode() if stored else b""
        self._stored = stored or _first_stored(record, unit, had_marker)
        self._seen_in_this_run: set[str] = set()
        self.notes, self.earlier_pushes = self._stored.notes, self._stored.earlier_pushes
        self.inherited = self._stored.inherited
        # The changed files that this run has left as they are, by the key of their step.
        self.left: defaultdict[str, set[str]] = defaultdict(set)

    def save(self) -> None:
        data = self._stored.model_dump_json().encode()
        if data != self._saved and not self.dry_run:
            self._path.parent.mkdir(exist_ok=True)
            write_atomically(self._path, data, flush=False)
            self._saved = data

    def allow(self, path: str, size: int, sha256_or_mtime: str | float | None) -> None:
        """Note a version that is no work of the user's."""
        version = f"{size} {sha256_or_mtime}"
        file = self._file(path)
        # It moves to the end, so that a version that the job still has is never dropped.
        others = [each for each in file.replaceable if each != version]
        file.replaceable = [*others, version][-_MOST_VERSIONS:]

    def claim(self, path: str) -> None:
        """Note that the job writes this file."""
        self._file(path).claimed = True

    def is_claimed(self, path: str) -> bool:
        return self._file(path).claimed

    def saw(self, entry: Entry, sha256: str) -> None:
        file, now = self._file(entry.path), time.time()
        if file.listing != listing_of(entry):
            file.listing, file.listed_since = listing_of(entry), now
        file.sha256 = sha256
        is_old = now - file.listed_since >= _SETTLING_SECONDS or entry.size > _LARGEST_TO_READ_TWICE
        file.settled = is_old and bool(sha256) and entry.modified is not None
        self._seen_in_this_run.add(entry.path)

    async def sha256(self, entry: Entry) -> str:
        file = self._file(entry.path)
        is_known = file.settled or entry.path in self._seen_in_this_run
        if not is_known or file.listing != listing_of(entry):
            self.saw(entry, await sha256_of(self._session, entry))
        return file.sha256

    async def may_replace(self, entry: Entry) -> bool:
        """A listing can miss a change, so a file is read before it is taken for the job's own."""
        file = self._file(entry.path)
        if entry.in_rom or listing_of(entry) in file.replaceable:
            return True
        if not any(version.startswith(f"{entry.size} ") for version in file.replaceable):
            return False
        if f"{entry.size} {file.sha256}" in file.replaceable:
            file.settled = False
        return f"{entry.size} {await self.sha256(entry)}" in file.replaceable

    def found(self, path: str, marker: str) -> None:
        """Note that this handheld has a path, which shows that the job spells it rightly."""
        self._finders_folder(path).mkdir(parents=True, exist_ok=True)
        (self._finders_folder(path) / self._path.stem).write_text(marker)

    def finders(self, path: str) -> dict[str, str]:
        """The units on which the job has found a path, each with its marker at the time."""
        return {file.name: file.read_text() for file in self._finders_folder(path).glob("*")}

    def _finders_folder(self, path: str) -> Path:
        return self._path.with_name(hashlib.sha256(names.fold(path).encode()).hexdigest()[:16])

    def _file(self, path: str) -> _File:
        return self._stored.files.setdefault(names.fold(path), _File())


def _read(path: Path) -> _Stored | None:
    with suppress(FileNotFoundError, ValidationError):
        return decode(path.read_bytes(), _Stored, path)
    return None


def _first_stored(record: JobRecord, unit: str, had_marker: bool) -> _Stored:
    """A job that is new, or was moved, goes on from the user's last job on this handheld."""
    if steps := record.steps(unit):
        return _Stored(earlier_pushes=sorted(key for key in steps if key.startswith("push-")))
    others = record.path.parent.glob(f"*.written/{unit}.json")
    last = max(others, key=lambda path: path.stat().st_mtime_ns, default=None)
    return (last and _read(last)) or _Stored(inherited=had_marker)


def listing_of(entry: Entry) -> str:
    return f"{entry.size} {entry.modified}"
