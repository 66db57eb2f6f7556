"""A CAB beside a handheld: where its files go, whether they can, and whether they arrived."""

import asyncio
import re
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from syncd.errors import SyncdError
from syncd.handheld import listing, local, names
from syncd.handheld.files import Files
from syncd.handheld.listing import Entry
from syncd.handheld.reading import RunningDigest, read_from
from syncd.handheld.registry import Registry
from syncd.handheld.session import Session
from syncd.handheld.status import is_card, read_volume
from syncd.util.durable import user_state_folder
from syncd.util.text import format_size
from syncd.wince.rapi import calls
from syncd.wince.setup_files import Manifest, PackedFile, read_manifest
from syncd.wince.win32 import Access, CallFailed, Disposition, Error, Share

LARGEST_CAB_TO_UNPACK = 64 * 2**20
# A file that the installer must not replace has this after its name while the installer runs.
KEPT_SUFFIX = ".syncd-kept"

# These folders have other names in other languages, so the handheld is asked for each by its CSIDL.
_SPECIAL_FOLDERS = {
    "%CE1%": 0x26,
    "%CE4%": 7,
    "%CE5%": 5,
    "%CE11%": 2,
    "%CE15%": 0x14,
    "%CE17%": 0xB,
}
_USUAL_FOLDERS = {"%CE1%": r"\Program Files", "%CE2%": r"\Windows"}
_MACRO = re.compile(r"%(CE\d+|InstallDir)%", re.IGNORECASE)
_UNPACKING = threading.Lock()


class InstallFailed(SyncdError):
    """The installer could not succeed, or it ended without installing the whole program."""

    default_advice = "See its screen: the CAB may be for another processor, unsigned, or too large."


class InstallUnconfirmed(InstallFailed):
    """The CAB cannot be read and listed nothing new, as after both an upgrade and a failure."""

    default_advice = (
        "If it upgrades a program, check the version on the handheld. A CAB of up to 64 MiB, with"
        " MSZIP compression or none, can be confirmed."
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
    return read_manifest(cab.read_bytes()) if size <= LARGEST_CAB_TO_UNPACK else Manifest()


async def locate(session: Session, manifest: Manifest) -> Manifest:
    """The manifest with this handheld's paths. A file whose folder is unknown is left out."""
    default, home = manifest.install_dir, manifest.install_dir
    if len(manifest.names) == 1:
        # The installer notes here the folder that its user chose, which may be on a card.
        with suppress(CallFailed):
            key = rf"HKLM\Software\Apps\{min(manifest.names)}"
            chosen = (await Registry(session).get(key, "InstallDir")).content
            home = chosen if isinstance(chosen, str) and chosen else home
    folders: dict[str, str | None] = {"%CE2%": _USUAL_FOLDERS["%CE2%"]}
    files = []
    for file in manifest.files:
        top, _, rest = file.path.partition("\\")
        if default and names.fold(file.path).startswith(names.fold(names.join(default, ""))):
            top, rest = "%InstallDir%", file.path[len(default) :]
        if home and top.upper() == "%INSTALLDIR%":
            top, _, rest = names.join(home, rest).partition("\\")
        if _MACRO.fullmatch(top):
            if (macro := top.upper()) not in folders:
                folders[macro] = await _special_folder(session, macro)
            top = folders[macro] or _USUAL_FOLDERS.get(macro, top)
            file = file._replace(certain=file.certain and bool(folders[macro]))
        if not _MACRO.search(path := names.join(top, rest)):
            files.append(file._replace(path=names.remote_path(path)))
    return replace(
        manifest, files=files, whole=manifest.whole and len(files) == len(manifest.files)
    )


async def _special_folder(session: Session, macro: str) -> str | None:
    if macro not in _SPECIAL_FOLDERS:
        return None
    request = calls.GetSpecialFolderPath(_SPECIAL_FOLDERS[macro])
    return await session.ask(request, f"cannot find the folder {macro}")


async def refuse_certain_failure(
    session: Session, manifest: Manifest, cab_size: int, keep: Collection[str]
) -> None:
    """The installer overwrites in place, so one that stops halfway leaves a broken program."""
    paths = [file.path for file in manifest.files]
    wanted = [*paths, *map(names.top_folder, paths), *(path + KEPT_SUFFIX for path in keep)]
    entries = await listing.stat_all(session, wanted)
    needed = Counter({names.ROOT: cab_size})
    for file in manifest.files:
        old, top = entries.get(file.path), entries.get(names.top_folder(file.path))
        if file.path + KEPT_SUFFIX in entries:
            raise InstallFailed(
                f"an interrupted install left {file.path}{KEPT_SUFFIX}, and {file.path} has"
                " changed since",
                "Both may hold work. Copy them with `syncctl pull`, and remove one of them.",
            )
        if old and (file.certain or file.path in keep) and await _is_in_use(session, old.path):
            raise InstallFailed(
                f"{file.path} is in use, so nothing was changed",
                "Close the program on the handheld, and try again.",
            )
        if file.certain or not old:
            reused = old.size if old and file.path not in keep else 0
            needed[top.path if top and is_card(top) else names.ROOT] += max(file.size - reused, 0)
    for path, size in needed.items():
        volume = await read_volume(session, path)
        if volume.free_bytes is not None and not volume.uncertain and size > volume.free_bytes:
            raise InstallFailed(
                f"installing needs {format_size(size)} in {path}, which has"
                f" {format_size(volume.free_bytes)} free, so nothing was changed",
                "Make room on the handheld, and try again.",
            )


async def _is_in_use(session: Session, path: str) -> bool:
    request = calls.CreateFile(path, Access.WRITE, Share.NONE, Disposition.OPEN_EXISTING)
    try:
        async with session.opened(request, f"cannot open {path}"):
            return False
    except CallFailed as failure:
        return failure.code == Error.SHARING_VIOLATION


async def save_data_files(files: Files, manifest: Manifest) -> tuple[Path, ...]:
    """Copy to this machine the data files that the installer would change: they may hold work."""
    data = {file.path: file for file in manifest.files if not file.is_executable}
    saved = []
    for path, entry in (await listing.stat_all(files.session, data)).items():
        sha256 = await sha256_of(files.session, entry)
        if sha256 and sha256 != data[path].sha256:
            saved.append(await save_copy(files, entry, "installs", sha256))
    return tuple(saved)


async def save_copy(files: Files, entry: Entry, group: str, sha256: str) -> Path:
    folder = user_state_folder() / "replaced" / group / sha256[:16]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    await files.download(entry, folder / entry.name, durable=True)
    return folder / entry.name


async def put_back_kept(files: Files, manifest: Manifest) -> None:
    for path in await listing.stat_all(files.session, kept_paths(manifest)):
        target = path.removesuffix(KEPT_SUFFIX)
        # With the installer's copy gone, one call puts it back, so a drop cannot hide it.
        with suppress(CallFailed):
            await files.remove_file(target)
        await files.rename(path, target, overwrite=True)


def kept_paths(manifest: Manifest) -> list[str]:
    return [file.path + KEPT_SUFFIX for file in manifest.files]


async def sha256_of(session: Session, entry: Entry) -> str:
    """Empty for a folder, and for a file that a program keeps to itself."""
    digest = RunningDigest()
    try:
        await read_from(session, entry.path, 0, digest.add)
    except CallFailed as failure:
        if failure.code not in (Error.SHARING_VIOLATION, Error.ACCESS_DENIED):
            raise
        return ""
    return digest.hash.hexdigest()


async def differing_files(
    files: Iterable[PackedFile],
    entries: dict[str, Entry],
    sha256: Callable[[Entry], Awaitable[str]],
) -> dict[PackedFile, str]:
    """Those that the handheld does not have, each with a sentence that says so."""
    found = {}
    for file in files:
        if (entry := entries.get(file.path)) is None:
            found[file] = f"{file.path} is missing"
        elif entry.size != file.size or await sha256(entry) != file.sha256:
            found[file] = f"{file.path} differs"
    return found
