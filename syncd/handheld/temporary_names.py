"""The temporary names that syncd uses, by which a later run knows what an earlier one left.

A *part* is a new file or folder that may be unfinished. A large file's part is *kept* after an
interruption, so that it can be continued. An *old version* is the file that a part will replace,
renamed first because MoveFile never overwrites. A *new version* is a whole file on its way to the
name that an old version has freed. tests/formats/README.md lists the names.
"""

import errno
import hashlib
import itertools
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import PureWindowsPath
from typing import NamedTuple

from syncd.errors import DeviceLost
from syncd.handheld import names
from syncd.handheld.session import Session
from syncd.util.text import format_size

OWN_PREFIX = ".syncd-"
PATTERN = f"{OWN_PREFIX}*"
COLLECTING_PREFIX = f"{OWN_PREFIX}collect-"
KEEP_SECONDS = 7 * 86400

_OLD_PREFIX = f"{OWN_PREFIX}old-"
_NEW_PREFIX = f"{OWN_PREFIX}new-"
_PART = re.compile(r"\.syncd-[0-9a-f]{8}\.part")
_KEPT_PART = re.compile(r"\.syncd-[0-9a-f]{20}(?P<milliseconds>[0-9a-f]{12})\.part")
_OLD_VERSION = re.compile(r"\.syncd-(?:old|(?P<part>[0-9a-f]{8}))-(?P<name>.+)")
_UNNAMED_OLD_VERSION = re.compile(r"\.syncd-[0-9a-f]{8}\.kept")


class PartNames:
    """The names of one large file's parts: a digest of `file`, one of its source, and the time."""

    def __init__(self, file: str, fingerprint: object) -> None:
        self._of_file = OWN_PREFIX + _digest(file)[:8]
        self._of_source = self._of_file + _digest(ascii(fingerprint))[:12]
        self.pattern = f"{self._of_file}{'?' * 24}.part"

    def new(self) -> str:
        return f"{self._of_source}{int(time.time() * 1000):012x}.part"

    def has_same_source(self, name: str) -> bool:
        return name.startswith(self._of_source) and is_kept(name)


class Resumed(NamedTuple):
    """`size` bytes were there already, from a copy that began at the Unix time `started`."""

    size: int
    started: float

    def note(self, path: object) -> str:
        return f"continued {path} from the {format_size(self.size)} that an earlier run had copied"


def is_own(name: str) -> bool:
    """Whether this is one of syncd's markers or temporary files."""
    return name.lower().startswith(OWN_PREFIX)


def new_part_name() -> str:
    return f".syncd-{os.urandom(4).hex()}.part"


def new_successor_path(target: str) -> str:
    """The path for a part, whose name also tells which file it is to become."""
    name = f"{_successor_prefix(target)}{os.urandom(2).hex()}.part"
    return names.join(scratch_folder(names.parent(target)), name)


def is_successor(name: str, target: str) -> bool:
    return is_part(name) and name.startswith(_successor_prefix(target))


def is_part(name: str) -> bool:
    return bool(_PART.fullmatch(name) or _KEPT_PART.fullmatch(name))


def start_time(part_name: str) -> float:
    """The Unix time at which a large file's part was begun; 0 for any other name."""
    found = _KEPT_PART.fullmatch(part_name)
    return int(found["milliseconds"], 16) / 1000 if found else 0


def is_kept(name: str) -> bool:
    """Whether this is a part that a later run may continue."""
    return bool(_KEPT_PART.fullmatch(name)) and abs(time.time() - start_time(name)) <= KEEP_SECONDS


def is_kept_after(error: BaseException | None, name: str) -> bool:
    """A part outlasts a dropped link, a cancellation or Ctrl-C. A copy that failed starts again."""
    failed = isinstance(error, Exception) and not isinstance(error, DeviceLost)
    return error is not None and not failed and is_kept(name)


def is_leftover(name: str) -> bool:
    return is_part(name) or is_unnamed_old_version(name) or bool(replaced_name(name))


def is_unnamed_old_version(name: str) -> bool:
    return bool(_UNNAMED_OLD_VERSION.fullmatch(name))


def old_version_of(name: str) -> str | None:
    """The name that this file had, if it is an old version."""
    found = _OLD_VERSION.fullmatch(name)
    return found["name"] if found and not names.local_name_problem(found["name"]) else None


def new_version_of(name: str) -> str | None:
    """The name that this file is to get, if it is a new version."""
    return _without_prefix(name, _NEW_PREFIX)


def collected_from(name: str) -> str | None:
    """The name that this file had, if a collect has renamed it."""
    return _without_prefix(name, COLLECTING_PREFIX)


def _without_prefix(name: str, prefix: str) -> str | None:
    original = name.removeprefix(prefix)
    return original if original != name and not names.local_name_problem(original) else None


def replaced_name(name: str) -> str | None:
    """The name that is being replaced, if this is its old or its new version."""
    return old_version_of(name) or new_version_of(name)


def original_name(name: str) -> str | None:
    """The real name of a user's file that is under a temporary one."""
    return replaced_name(name) or collected_from(name)


def refuse_as_target(path: str) -> None:
    """Refuse a name that a later run would mistake for a temporary file's."""
    if is_leftover(name := names.base_name(path).lower()) or collected_from(name):
        raise names.BadName(f"cannot write {path}: syncd keeps such names for its temporary files")


def new_saved_path(path: str) -> str:
    """A permanent name for an old version whose own name has been taken."""
    ending = f".{os.urandom(2).hex()}.old"
    while not names.fits(path + ending):
        path = path[:-1]
    return path + ending


def collected_names(name: str) -> Iterator[str]:
    """The names to try when putting back a file that a collect has renamed."""
    yield name
    suffix = PureWindowsPath(name).suffix
    for number in itertools.count(1):
        yield f"{name.removesuffix(suffix)}.collected-{number}{suffix}"


def scratch_folder(folder: str) -> str:
    """The folder itself, or the nearest one above it whose path leaves room for a part."""
    while not names.fits(names.join(folder, new_part_name())):
        folder = names.parent(folder)
    return folder


def old_version_path(path: str, part: str | None = None) -> str:
    """A file's path while it is being replaced. If it fits, the name points to `part`."""
    folder, name = names.parent(path), names.base_name(path)
    choices = [names.join(folder, _OLD_PREFIX + name)]
    if part and _PART.fullmatch(names.base_name(part)) and names.parent(part) == folder:
        choices.insert(0, f"{part.removesuffix('.part')}-{name}")
    # This fallback has only a hash of the path, so only a run that knows the path can find it.
    unnamed = names.join(scratch_folder(folder), f".syncd-{_digest(path)[:8]}.kept")
    return next(filter(names.fits, choices), unnamed)


def new_version_path(old_version: str) -> str | None:
    """The `.syncd-new-NAME` path that goes with `.syncd-old-NAME`; None for other names."""
    name = _without_prefix(names.base_name(old_version), _OLD_PREFIX)
    return name and names.join(names.parent(old_version), _NEW_PREFIX + name)


def as_old_version(path: str) -> str:
    """Map `.syncd-new-NAME` to `.syncd-old-NAME`, the path under which both are claimed."""
    name = new_version_of(names.base_name(path))
    return names.join(names.parent(path), _OLD_PREFIX + name) if name else path


def part_of(old_version: str) -> str | None:
    """The path of the part that an old version's name points to."""
    found = _OLD_VERSION.fullmatch(names.base_name(old_version))
    if found and found["part"]:
        return names.join(names.parent(old_version), f".syncd-{found['part']}.part")
    return None


def _successor_prefix(target: str) -> str:
    return f".syncd-{_digest(names.base_name(target))[:4]}"


def _digest(text: str) -> str:
    return hashlib.sha256(names.fold(text).encode(errors="surrogatepass")).hexdigest()


def claim(session: Session, path: str) -> AbstractContextManager[bool]:
    """Claim a path on the handheld for the block. Gives False if another run has claimed it.

    This tells the temporary files of a live run from those that a dead one left behind. A handheld
    is docked to one machine at a time, so every live run is a process here.
    """
    return claim_name(f"{session.device_key}\0{names.fold(path)}")


@contextmanager
def claim_name(name: str) -> Iterator[bool]:
    """Claim any name that is unique on this machine, by binding an abstract socket.

    That works across users, costs no call to the handheld, and ends with the process. Runs in
    separate network namespaces miss each other's claims, so a claim only prevents needless
    failures, and no file's safety depends on one.
    """
    key = name.encode(errors="surrogatepass")
    with socket.socket(socket.AF_UNIX) as holder:
        ours = True
        try:
            holder.bind(f"\0syncd-claim-{hashlib.sha256(key).hexdigest()}")
        except OSError as error:
            ours = error.errno != errno.EADDRINUSE
        yield ours


def is_claimed(session: Session, path: str) -> bool:
    with claim(session, path) as ours:
        return not ours
