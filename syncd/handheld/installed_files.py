"""A CAB beside a handheld: where its files go, whether they can, and whether they arrived."""

import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from syncd.errors import SyncdError
from syncd.handheld import listing, names
from syncd.handheld.files import Files
from syncd.handheld.listing import Entry
from syncd.handheld.reading import RunningDigest, read_from
from syncd.handheld.registry import Registry
from syncd.handheld.session import Session
from syncd.handheld.status import is_card, read_volume
from syncd.util.durable import user_state_folder
from syncd.util.text import format_size
from syncd.wince.rapi import calls
from syncd.wince.setup_files import USUAL_FOLDERS, Manifest, PackedFile
from syncd.wince.win32 import Access, CallFailed, Disposition, Error, Share

BY_HAND = (
    "To install it unchecked, `syncctl backup` the handheld, `syncctl push` the CAB, and"
    " `syncctl launch wceload.exe` with its path."
)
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
_MACRO = re.compile(r"%(CE\d+|InstallDir)%", re.IGNORECASE)


class InstallFailed(SyncdError):
    """The installer could not succeed, or it ended without installing the whole program."""

    default_advice = "See its screen: the CAB may be for another processor, unsigned, or too large."


class InstallUnconfirmed(InstallFailed):
    """The installer ended, but the handheld does not show whether it did its work."""

    default_advice = "Check the program's version on the handheld."


@dataclass(frozen=True)
class Located:
    """A CAB's files at this handheld's paths, and those whose folder it does not reveal."""

    files: list[PackedFile]
    unplaced: list[PackedFile]

    @property
    def kept_paths(self) -> list[str]:
        return [file.path + KEPT_SUFFIX for file in self.files]


async def locate(session: Session, manifest: Manifest) -> Located:
    default, home = manifest.install_dir, manifest.install_dir
    for name in sorted(manifest.names):
        # The installer notes here the folder that its user chose, which may be on a card.
        with suppress(CallFailed):
            key = rf"HKLM\Software\Apps\{name}"
            chosen = (await Registry(session).get(key, "InstallDir")).content
            home = chosen if isinstance(chosen, str) and chosen else home
    folders: dict[str, str | None] = {"%CE2%": USUAL_FOLDERS["%CE2%"]}

    async def expand(path: str) -> str | None:
        top, _, rest = path.partition("\\")
        if default and names.fold(path).startswith(names.fold(names.join(default, ""))):
            top, rest = "%InstallDir%", path[len(default) :]
        if home and top.upper() == "%INSTALLDIR%":
            top, _, rest = names.join(home, rest).partition("\\")
        if _MACRO.fullmatch(top):
            if (macro := top.upper()) not in folders:
                folders[macro] = await _special_folder(session, macro)
            top = folders[macro] or top
        return None if _MACRO.search(path := names.join(top, rest)) else names.remote_path(path)

    located = Located([], [])
    for file in manifest.files:
        paths = [path for each in (file.path, *file.readings) if (path := await expand(each))]
        if file.readings:
            # The right reading is the one that the handheld has.
            found = await listing.stat_all(session, [*paths, *(p + KEPT_SUFFIX for p in paths)])
            paths = [path.removesuffix(KEPT_SUFFIX) for path in found] or paths
        if paths:
            located.files.append(file._replace(path=paths[0]))
        else:
            located.unplaced.append(file)
    return located


async def _special_folder(session: Session, macro: str) -> str | None:
    """The handheld's own answer, or else the usual folder if it has that."""
    if macro in _SPECIAL_FOLDERS:
        request = calls.GetSpecialFolderPath(_SPECIAL_FOLDERS[macro])
        if folder := await session.ask(request, f"cannot find the folder {macro}"):
            return folder
    usual = USUAL_FOLDERS.get(macro)
    return usual if usual and await listing.stat_all(session, [usual]) else None


async def refuse_certain_failure(
    session: Session, located: Located, cab_size: int, keep: Collection[str]
) -> None:
    """The installer overwrites in place, so one that stops halfway leaves a broken program."""
    paths = [file.path for file in located.files]
    wanted = [*paths, *map(names.top_folder, paths), *(path + KEPT_SUFFIX for path in keep)]
    entries = await listing.stat_all(session, wanted)
    needed = Counter({names.ROOT: cab_size})
    for file in located.files:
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


async def save_data_files(files: Files, located: Located) -> tuple[Path, ...]:
    """Copy to this machine the data files that the installer would change: they may hold work."""
    data = {file.path: file for file in located.files if not file.is_executable}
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


async def put_back_kept(files: Files, located: Located) -> None:
    for path in await listing.stat_all(files.session, located.kept_paths):
        target = path.removesuffix(KEPT_SUFFIX)
        # With the installer's copy gone, one call puts it back, so a drop cannot hide it.
        with suppress(CallFailed):
            await files.remove_file(target)
        await files.rename(path, target, overwrite=True)


async def confirm(
    session: Session, manifest: Manifest, absent: Collection[str], cab_name: str
) -> None:
    """Raise unless the handheld is as the CAB must leave it. It lacked the files at `absent`."""
    located, registry = await locate(session, manifest), Registry(session)
    entries = await listing.stat_all(session, [file.path for file in located.files])

    def must_match(file: PackedFile) -> bool:
        could_be_kept = file.path in entries and file.path not in absent
        return file.certain or not (file.optional or could_be_kept)

    compared = [file for file in located.files if must_match(file) or file.is_executable]
    differing = await differing_files(compared, entries, partial(sha256_of, session))
    faults = [text for file, text in differing.items() if must_match(file)]
    faults += await registry.differences(manifest.values)
    for key, name in manifest.other_values:
        if await registry.find(key, name) is None:
            faults.append(f'"{name}" in {key} is missing')
    ended = f"the installer of {cab_name} ended, but"
    if faults:
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise InstallFailed(f"{ended} {faults[0]}{more}")
    if located.unplaced:
        path = located.unplaced[0].path
        raise InstallUnconfirmed(f"unconfirmed: {ended} the folder of {path} is unknown")
    # The CAB may let newer ones stay. If all have stayed, the installer may as well have failed.
    executables = {file for file in located.files if file.is_executable}
    if executables and executables <= differing.keys():
        raise InstallUnconfirmed(f"unconfirmed: {ended} no executable is the CAB's")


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
