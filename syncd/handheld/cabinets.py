"""Reading a CAB on this machine. One that cannot be read is never installed."""

import asyncio
import mmap
import re
import shutil
import subprocess
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryFile

from syncd.errors import InvalidInput
from syncd.handheld import local
from syncd.handheld.installed_files import BY_HAND, InstallFailed
from syncd.util.text import format_size
from syncd.wince.setup_files import (
    CAB_SIGNATURE,
    MAX_UNPACKED_BYTES,
    Manifest,
    Members,
    read_manifest,
    unpack_cabinet,
)

LARGEST_CAB_IN_MEMORY = 64 * 2**20

_CABEXTRACT_SECONDS = 300
# The size, the date and the name.
_LISTED_MEMBER = re.compile(r"^ *(\d+) \| [^|\n]+ \| (.*)$", re.MULTILINE)
_UNPACKING = threading.Lock()


def check_cab(path: Path) -> None:
    """Refuse a file that cannot be read, or is no CAB."""
    try:
        with local.open_regular(path) as file:
            signature = file.read(4)
    except local.LocalError as error:
        raise InvalidInput(error.message) from error
    if signature != CAB_SIGNATURE:
        raise InvalidInput(
            f"{path} is not a CAB file",
            "A desktop installer (.exe, .msi) has the handheld's CAB inside: unpack it first.",
        )


async def manifest_of(cab: Path) -> Manifest:
    """A batch needs one CAB's manifest for many handhelds, so it is unpacked only once."""

    def read() -> Manifest:
        with _UNPACKING, local.explained(f"cannot read {cab}"):
            status = cab.stat()
            return _manifest_of(cab, status.st_size, status.st_ino, status.st_ctime_ns)

    return await asyncio.to_thread(read)


@lru_cache(maxsize=32)
def _manifest_of(cab: Path, size: int, _inode: int, _changed: int) -> Manifest:
    members = unpack_cabinet(cab.read_bytes()) if size <= LARGEST_CAB_IN_MEMORY else None
    manifest = read_manifest(members or _unpack_to_disk(cab))
    if manifest is None:
        raise _refusal(cab, "it is damaged, or names no program", BY_HAND)
    return manifest


def _unpack_to_disk(cab: Path) -> Members:
    """Only cabextract reads LZX and Quantum. Empty if the CAB is damaged."""
    if not shutil.which("cabextract"):
        limit = format_size(LARGEST_CAB_IN_MEMORY)
        cause = f"it is damaged, over {limit}, or compressed with LZX or Quantum"
        raise _refusal(cab, cause, "Install the package cabextract, and try again.")

    def cabextract(option: str, output: int) -> bytes:
        return subprocess.run(
            ["cabextract", "--single", option, cab.absolute()],
            stdout=output,
            stderr=subprocess.DEVNULL,
            timeout=_CABEXTRACT_SECONDS,
            check=True,
        ).stdout

    members = {}
    with suppress(subprocess.SubprocessError), TemporaryFile() as unpacked:
        listed = _LISTED_MEMBER.findall(cabextract("--list", subprocess.PIPE).decode("latin-1"))
        total = sum(int(size) for size, _ in listed)
        if total > MAX_UNPACKED_BYTES:
            limit = format_size(MAX_UNPACKED_BYTES)
            raise _refusal(cab, f"it unpacks to more than the limit of {limit}", BY_HAND)
        # The members follow each other in one file, so no name in the CAB becomes a path here.
        cabextract("--pipe", unpacked.fileno())
        if 0 < total == unpacked.tell():
            rest = memoryview(mmap.mmap(unpacked.fileno(), total, access=mmap.ACCESS_READ))
            for size, name in listed:
                members[name.lower()], rest = rest[: int(size)], rest[int(size) :]
    return members


def _refusal(cab: Path, cause: str, advice: str) -> InstallFailed:
    return InstallFailed(f"cannot read {cab.name}, so nothing was changed: {cause}", advice)
