"""Paths inside a folder, with `/`: their keys on either side, and the patterns that select them."""

import fnmatch
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath

from pathspec import GitIgnoreSpec

from syncd.errors import InvalidInput
from syncd.handheld.names import fold

MAX_NAME_BYTES = 255

MAX_PATTERN_LENGTH = 1024
# What LibreOffice, Microsoft Office, Vim, Emacs and Kate keep beside a file while it is open.
_EDITORS_FILES = (".~lock.*#", "~$*", ".*.sw[g-p]", ".#*", "[#]*#", ".*.kate-swp")
# One expression, since every file's name is tried.
_EDITORS_NAME = re.compile("|".join(map(fnmatch.translate, _EDITORS_FILES)), re.IGNORECASE)

_HOW = "Write it as in .gitignore, with / between folders: *.tmp, cache/, /logs/*.txt."
# A Windows-style separator would be read as an escape and match nothing, so `collect` would take
# files that were meant to stay.
_BACKSLASH_BETWEEN_FOLDERS = re.compile(r"\\[\w*.]")
_SELECTS_NOTHING = re.compile(r"[!#]|\s*$")
_TRAILING_SPACES = re.compile(r"(?<!\\) +$")
_ANYTHING_INSIDE = re.compile(r"/\*{2,}$")
# pathspec also matches a path through the folders above it, which git does not. Ending both the
# pattern and the path with a character that no name holds makes it match the whole path only.
_END = "\0"


def key_of(path: str) -> str:
    """A key that is equal for paths which differ only in letter case or Unicode form."""
    return fold(unicodedata.normalize("NFC", path))


def parent_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def child_of(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def lineage(path: str) -> Iterator[str]:
    """The path, then each folder above it."""
    while path:
        yield path
        path = parent_of(path)


def unnumbered(path: str) -> str:
    """The path that a conflict copy or a collected file was named after."""
    return re.sub(r"\.(conflict|collected)-\d+(?=(\.[^./]*)?$)", "", path)


def numbered(path: str, label: str, fits: Callable[[str], bool] = bool) -> Iterator[str]:
    """Yield `a.LABEL-1.txt`, `a.LABEL-2.txt` and so on, keeping the extension.

    A long name is shortened until a Linux disk can hold it and `fits` accepts its path.
    """
    folder, name = parent_of(path), PurePosixPath(name_of(path))
    for number in itertools.count(1):
        stem, suffix = name.stem, name.suffix
        while True:
            choice = f"{stem}.{label}-{number}{suffix}"
            short_enough = len(choice.encode(errors="replace")) <= MAX_NAME_BYTES
            if (short_enough and fits(child_of(folder, choice))) or len(stem + suffix) <= 1:
                break
            stem, suffix = (
                (stem[:-1], suffix) if len(stem) > 1 else (stem, suffix[:-1].rstrip(". "))
            )
        yield child_of(folder, choice)


class Patterns:
    """Patterns in gitignore style. Like a handheld, they ignore letter case."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._files, self._folders = GitIgnoreSpec([]), GitIgnoreSpec([])
        for pattern in patterns:
            trimmed = _TRAILING_SPACES.sub("", pattern)
            compiled = _compile(pattern, trimmed.removesuffix("/"))
            self._folders += compiled
            if not trimmed.endswith("/"):
                self._files += compiled

    def check(self, key: str, is_folder: bool) -> bool | None:
        """Whether the last pattern that matches this very path is a plain one, and not a `!`."""
        spec = self._folders if is_folder else self._files
        return spec.check_file(key + _END).include if spec else None

    def covers(self, key: str) -> bool:
        """Whether a file matches. If no pattern names it, the folders above it decide."""
        verdicts = (self.check(path, path != key) for path in lineage(key))
        return next((verdict for verdict in verdicts if verdict is not None), False)


class Excludes:
    """With `include`, every file that those patterns do not cover is excluded too."""

    def __init__(self, patterns: Sequence[str], include: Sequence[str] = ()) -> None:
        self._exclude = Patterns(patterns)
        self._include = Patterns(include) if include else None
        # `*.xls` is not meant to take the lock file `~$a.xls`.
        self._by_name = Patterns([one for one in include if not name_of(one).startswith("*")])
        # An unset shell variable can cause this. The run would copy nothing, yet succeed.
        if include and all(_SELECTS_NOTHING.match(pattern) for pattern in include):
            raise InvalidInput(
                "the patterns to include match no file: each is empty, or starts with ! or #",
                "Name the files to take, as '*.csv'. To leave files out, exclude them instead.",
            )

    def match(self, key: str, is_folder: bool) -> bool:
        """Whether a path is excluded, given that the folders above it are not."""
        if self._exclude.check(key, is_folder):
            return True
        return not (is_folder or self._include is None or self._include.covers(key))

    def is_editors_file(self, key: str) -> bool:
        """Whether a file is named like a lock or swap file, and no pattern asks for it."""
        if not _EDITORS_NAME.match(name_of(key)):
            return False
        return self._exclude.check(key, False) is None and not self._by_name.check(key, False)


def _compile(pattern: str, body: str) -> GitIgnoreSpec:
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise InvalidInput(f"a pattern has over {MAX_PATTERN_LENGTH} characters")
    if _BACKSLASH_BETWEEN_FOLDERS.search(pattern):
        raise InvalidInput(f"the pattern {pattern} has \\ between folders", _HOW)
    try:
        GitIgnoreSpec.from_lines([key_of(pattern)])
        return GitIgnoreSpec.from_lines([key_of(_ANYTHING_INSIDE.sub("/**/*", body)) + _END])
    except (ValueError, re.error) as error:
        raise InvalidInput(f"{pattern!r} is not a valid pattern", _HOW) from error
