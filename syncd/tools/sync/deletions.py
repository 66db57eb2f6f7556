"""Shares the deletions that `no_delete` did not carry over, through a file in the local folder.

A pair with no record of the copy that was kept, such as another user's, would take it for a new
file. Everyone can read the list, so it holds only hashes, salted with the handheld's marker.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import Field

from syncd.handheld.local import explained
from syncd.handheld.relative_paths import lineage, name_of, parent_of
from syncd.handheld.temporary_names import OWN_PREFIX
from syncd.tools.sync import formats
from syncd.tools.sync.models import Entry, LastSynced, Records, Side, Trees

# Enough for 900,000 files.
_MAX_BYTES = 64 * 2**20


class KeptCopies(formats.SmallFile):
    """From a hash of each copy's side, key and size, to a hash of its contents."""

    files: dict[str, str] = Field(default_factory=dict)


class SharedDeletions:
    """`records` are the pair's own, before the run."""

    def __init__(self, local: Path, remote_id: str, records: Records) -> None:
        self._salt = remote_id
        self._path = local / f"{OWN_PREFIX}deleted-{formats.fingerprint(remote_id)}"
        with explained(f"cannot read {self._path}"):
            self._listed = (formats.load(self._path, KeptCopies, _MAX_BYTES) or KeptCopies()).files
        self._own = self._hashes(records)

    def candidates(self, trees: Trees, records: Records) -> Iterator[tuple[Side, str]]:
        """The files that look new, but are listed. `as_records` needs their digests."""
        for side, tree in trees.items() if self._listed else ():
            for key in tree.entries.keys() - records.keys() - trees[side.other].entries.keys():
                if self._name_hash(side, key, tree.entries[key]) in self._listed:
                    yield side, key

    def as_records(self, trees: Trees, records: Records) -> dict[str, LastSynced]:
        """A record of each candidate that is unedited, and of the folders deleted with it."""
        found = {}
        for side, key in self.candidates(trees, records):
            file = trees[side].entries[key]
            if self._listed[self._name_hash(side, key, file)] != self._content_hash(file):
                continue
            record = LastSynced(name_of(file.path), False, file.size, file.digest)
            found[key] = record.kept_only_on(side, file.trusted_times)
            for folder in lineage(parent_of(key)):
                if folder not in records and folder not in trees[side.other].entries:
                    found[folder] = LastSynced(name_of(trees[side].entries[folder].path), True)
        return found

    def update(self, records: Records) -> None:
        """List the pair's deletions after the run. Others stay, as it may exclude those files."""
        files = {name: self._listed[name] for name in self._listed.keys() - self._own.keys()}
        files |= self._hashes(records)
        with suppress(OSError):  # A read-only folder can still be pushed.
            if not files and self._listed:
                self._path.unlink()
            elif files != self._listed:
                formats.save(self._path, KeptCopies(files=files))

    def _hashes(self, records: Records) -> dict[str, str]:
        return {
            self._name_hash(side.other, key, record): self._content_hash(record)
            for side in Side
            for key, record in records.items()
            if record.is_deleted(side)
        }

    def _name_hash(self, side: Side, key: str, file: Entry | LastSynced) -> str:
        return formats.fingerprint(self._salt, side, key, file.size)

    def _content_hash(self, file: Entry | LastSynced) -> str:
        return formats.fingerprint(self._salt, file.digest and file.digest.hex())
