"""What the simulator keeps in host folders, and tracks about their names and free space."""

import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from syncd.errors import InvalidInput
from syncd.util.documents import describe_invalid
from syncd.util.durable import NewerFormat, check_version, write_atomically
from syncd.util.text import read_text_file

FORMAT_VERSION = 1
MAX_FILE_BYTES = 256 * 2**20

# Smaller folders are not cached, so an edit from the host is always seen at once.
_MIN_NAMES_TO_CACHE = 64


def fold(name: str) -> str:
    """Equal for names that differ only in case.

    How Windows CE compares letters outside ASCII is not known. The client compares them in upper
    case; this uses lower case, so that tests do not rest on the client's guess.
    """
    if name.isascii():
        return name.upper()
    return "".join(letter.upper() if letter.isascii() else letter.lower()[0] for letter in name)


class SavedPart(ABC):
    """A part of the handheld's memory that a JSON file keeps between runs."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.unsaved = False

    @abstractmethod
    def _restore(self, document: Any) -> None: ...

    @abstractmethod
    def _document(self) -> dict[str, Any]: ...

    def load(self) -> None:
        part = type(self).__name__.lower()
        advice = f"Remove the file to start without its {part}."
        try:
            document = json.loads(read_text_file(self.file, MAX_FILE_BYTES, encoding="utf-8"))
            check_version(self.file, document["version"], FORMAT_VERSION)
            self._restore(document)
        except NewerFormat as error:
            raise InvalidInput(error.message, error.advice) from error
        except ValidationError as error:
            raise InvalidInput(f"{self.file}: {describe_invalid(error)}", advice) from error
        except (InvalidInput, ValueError) as error:
            raise InvalidInput(f"{self.file}: {error}", advice) from error
        except (KeyError, TypeError, RecursionError) as error:
            raise InvalidInput(f"{self.file}: not a simulator's {part}", advice) from error
        self.unsaved = False

    def save(self) -> None:
        """Write the file, if anything has changed."""
        if self.unsaved:
            self.file.parent.mkdir(exist_ok=True)
            data = json.dumps({"version": FORMAT_VERSION, **self._document()}).encode()
            # Waiting for the disk would delay the replies of every simulator in this process.
            write_atomically(self.file, data, flush=False)
            self.unsaved = False


@dataclass
class _Names:
    folder_time: int
    by_folded: dict[str, str]


class CaseIndex:
    """Finds a name in a host folder whatever its letter case."""

    def __init__(self) -> None:
        self._folders: dict[Path, _Names] = {}

    def spelling(self, folder: Path, name: str) -> str | None:
        names = self._current(folder)
        if names is None:
            folder_time = folder.stat().st_mtime_ns
            listed = os.listdir(folder)  # noqa: PTH208 (making Paths is far slower)
            names = _Names(folder_time, dict(zip(map(fold, listed), listed, strict=True)))
            if len(names.by_folded) >= _MIN_NAMES_TO_CACHE:
                self._folders[folder] = names
        return names.by_folded.get(fold(name))

    @contextmanager
    def changing(self, *, gone: Path | None = None, new: Path | None = None) -> Iterator[None]:
        """Update the cache for our own change, so that filling a folder takes linear time."""
        if not self._folders:
            yield
            return
        known = {path.parent: self._current(path.parent) for path in (gone, new) if path}
        yield
        for folder, names in known.items():
            if names:
                names.folder_time = folder.stat().st_mtime_ns
        if gone and (names := known[gone.parent]):
            names.by_folded.pop(fold(gone.name), None)
        if new and (names := known[new.parent]):
            names.by_folded[fold(new.name)] = new.name

    def _current(self, folder: Path) -> _Names | None:
        names = self._folders.get(folder)
        if names and names.folder_time != folder.stat().st_mtime_ns:
            del self._folders[folder]
            return None
        return names


class Volume:
    """A host folder that stands in for one of a handheld's volumes."""

    def __init__(
        self,
        root: Path,
        capacity: Callable[[], int | None],
        mtime_resolution: int,
        skipped: Collection[str] = (),
    ) -> None:
        self.root = root
        self.mtime_resolution = mtime_resolution
        self._capacity = capacity
        self._skipped = skipped
        self._used: int | None = None

    def space(self) -> tuple[int, int]:
        """Total and free bytes: the host's own, unless a capacity is set."""
        capacity = self._capacity()
        if capacity is None:
            usage = shutil.disk_usage(self.root)
            return usage.total, usage.free
        self._used = _measure(str(self.root), self._skipped)
        return capacity, max(capacity - self._used, 0)

    def room_for(self, wanted: int) -> int:
        """How many of `wanted` more bytes fit."""
        capacity = self._capacity()
        if capacity is None or (self._used is not None and self._used + wanted <= capacity):
            return wanted
        return min(wanted, self.space()[1])

    def account(self, growth: int) -> None:
        if self._used is not None:
            self._used += growth

    def forget_usage(self) -> None:
        """Measure again when next asked, since the folder may have been changed from the host."""
        self._used = None


def _measure(folder: str, skipped: Collection[str] = ()) -> int:
    total = 0
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                total += entry.stat().st_size
            elif entry.is_dir(follow_symlinks=False) and entry.name not in skipped:
                total += _measure(entry.path)
    return total
