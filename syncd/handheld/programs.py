"""Starting, listing, installing and removing a handheld's programs.

No RAPI call waits for a process or reads its exit code, so we poll the list of programs instead.
"""

import asyncio
import os
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import list2cmdline
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from syncd.errors import InvalidInput, SyncdError, TimedOut
from syncd.handheld import listing, names, temporary_names
from syncd.handheld.cabinets import check_cab, manifest_of
from syncd.handheld.files import Files, NotFound
from syncd.handheld.installed_files import (
    BY_HAND,
    KEPT_SUFFIX,
    confirm,
    locate,
    put_back_kept,
    refuse_certain_failure,
    save_data_files,
)
from syncd.handheld.installed_files import InstallFailed as InstallFailed
from syncd.handheld.local import LocalPath, as_local_path
from syncd.handheld.registry import Registry, apply_document
from syncd.handheld.report import OnProgress, ProgressCounter
from syncd.handheld.session import Session
from syncd.util.durations import as_seconds
from syncd.util.text import format_size
from syncd.wince.rapi import calls
from syncd.wince.registry_values import KeyPath
from syncd.wince.setup_files import MAX_UNPACKED_BYTES
from syncd.wince.win32 import MISSING, Attribute, CallFailed, suppress_missing

DEFAULT_TIMEOUT = 300.0
# A finished installer has deleted its CAB and listed its program. After either, wait this long
# for the other.
LISTING_LAG_SECONDS = 2.0
DELETION_LAG_SECONDS = 30.0

_STAGING = r"\Temp\.syncd-install"
_INSTALLED = KeyPath.parse(r"HKLM\Security\AppInstall")
_KNOWN = KeyPath.parse(r"HKLM\Software\Apps")
_VERSION_VALUES = ("version", "displayversion", "appversion")
_MAX_PROVIDER_WORDS = 3
_CONFIRM = "It may be waiting for an answer on the handheld's screen."


@dataclass(frozen=True)
class Installation:
    """`saved` has this machine's copies of the data files that differed from the CAB's."""

    name: str
    reinstalled: bool
    saved: tuple[Path, ...] = ()


@dataclass(frozen=True)
class InstalledProgram:
    name: str
    version: str | None


class Programs:
    def __init__(self, session: Session, files: Files) -> None:
        self._session = session
        self._files = files
        self._registry = Registry(session)

    async def launch(self, program: str, arguments: str | Sequence[str] = ()) -> int:
        """Start a program and return its process id. A string of arguments is sent unquoted."""
        program = os.fsdecode(program)
        if not isinstance(arguments, str):
            arguments = [os.fsdecode(argument) for argument in arguments]
        if not program or "\0" in program + "".join(arguments):
            raise InvalidInput("a program needs a name, and its command line can hold no NUL")
        path = names.remote_path(program)
        # The handheld itself looks for a bare name, in \Windows among other places.
        program = path if "/" in program or "\\" in program else names.base_name(path)
        line = arguments if isinstance(arguments, str) else list2cmdline(arguments)
        request = calls.CreateProcess(program, line or None)
        process = await self._session.call(request, f"cannot start {program}")
        for handle in (process.process_handle, process.thread_handle):
            with suppress(SyncdError):  # The program may well have restarted the handheld.
                await self._session.call(calls.CloseHandle(handle))
        return process.process_id

    async def installed(self, among: Iterable[str] | None = None) -> list[str]:
        """The names of the programs that can be removed, in order; or only those `among` these."""
        found = await self._subkeys(_INSTALLED)
        known = await self._subkeys(_KNOWN) or [] if found is None else found
        if among is not None:
            wanted = set(map(names.fold, among))
            known = [name for name in known if names.fold(name) in wanted]
        if found is None:
            known = [name for name in known if await self._is_marked_installed(name)]
        return sorted(known, key=names.fold)

    async def with_versions(self) -> list[InstalledProgram]:
        """The installed programs, each with its version if it can be found."""
        listed = await self.installed()
        return [InstalledProgram(name, await _version(self._registry, name)) for name in listed]

    async def install(
        self,
        cab: LocalPath,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        on_progress: OnProgress | None = None,
        keep: Collection[str] | None = None,
    ) -> Installation:
        """Copy a CAB to the handheld, run the installer, and compare the result with the CAB.

        The handheld's files at the paths `keep` stay as they are, though the CAB has them too.
        Unless `keep` is given, its data files that differ from the CAB's are first saved here.
        """
        source, timeout = as_local_path("cab", cab), as_seconds("timeout", timeout)
        check_cab(source)
        progress = ProgressCounter(on_progress)
        progress.expect(source.stat().st_size)

        async def upload(copy: str) -> None:
            with progress.counting(source.name, progress.total) as on_data:
                await self._files.upload(source, copy, on_data)

        return await self._install(source, upload, timeout, keep)

    async def install_remote(self, cab: str, *, timeout: float = DEFAULT_TIMEOUT) -> Installation:
        """Install a CAB that is already on the handheld. The CAB is kept."""
        path, timeout = names.remote_path(cab), as_seconds("timeout", timeout)
        if (entry := await self._files.stat(path)) is None:
            raise NotFound(f"{path}: no such file")
        if entry.is_folder or not entry.name.lower().endswith(".cab"):
            raise InvalidInput(f"{path} is not a CAB file")
        if entry.size > MAX_UNPACKED_BYTES:
            limit = format_size(MAX_UNPACKED_BYTES)
            raise InstallFailed(f"{path} is larger than the limit of {limit}", BY_HAND)
        with TemporaryDirectory() as folder:
            source = Path(folder, names.to_local_name(_staged_name(entry.name[: -len(".cab")])))
            await self._files.download(entry, source)

            async def duplicate(copy: str) -> None:
                if entry.attributes & Attribute.READ_ONLY:
                    # CopyFile would keep the attribute, so the installer could not delete the copy.
                    await self._files.upload(source, copy)
                else:
                    await self._session.call(
                        calls.CopyFile(path, copy, False), f"cannot copy {path}"
                    )

            return await self._install(source, duplicate, timeout, None)

    async def remove(self, name: str, *, timeout: float = DEFAULT_TIMEOUT) -> str:
        """Remove a program named in any case, wait until it is gone, and return its listed name."""
        name, timeout = os.fsdecode(name), as_seconds("timeout", timeout)
        listed = next(iter(await self.installed([name])), None)
        if listed is None:
            raise SyncdError(f"{name} is not installed", "`syncctl app list` shows the names.")
        try:
            await self.launch("unload.exe", listed)
        except CallFailed as failure:
            if failure.code not in MISSING:
                raise
            await self._remove_by_configuration(listed)
        async for _ in _polling(timeout):
            if listed not in await self.installed():
                return listed
        raise TimedOut(f"{listed} is still installed after {timeout:g} seconds", _CONFIRM)

    @asynccontextmanager
    async def _staging(self, stem: str, timeout: float) -> AsyncIterator[str]:
        """A path for a copy of the CAB, which the installer deletes even when it fails.

        Installs take turns, or one would delete the other's CAB or report the other's program.
        """
        async for _ in _polling(timeout):
            with temporary_names.claim(self._session, _STAGING) as ours:
                if not ours:
                    continue
                await self._files.mkdir(_STAGING, parents=True, exist_ok=True)
                await self._empty_staging()
                installer_is_waiting = False
                try:
                    yield names.join(_STAGING, _staged_name(stem))
                except TimedOut:
                    installer_is_waiting = True
                    raise
                finally:
                    if not installer_is_waiting:
                        with suppress(SyncdError):
                            await self._empty_staging()
                            await self._files.remove_folder(_STAGING)
                return
        raise TimedOut(f"another install is still running after {timeout:g} seconds", _CONFIRM)

    async def _empty_staging(self) -> None:
        for entry in await self._files.listdir(_STAGING, recover=True):
            if not names.local_name_problem(entry.name):
                with suppress(CallFailed):
                    await self._files.remove_file(entry.path)

    async def _install(
        self,
        cab: Path,
        stage: Callable[[str], Awaitable[None]],
        timeout: float,
        keep: Collection[str] | None,
    ) -> Installation:
        """An installer that fails says nothing, and the old version is then still listed."""
        session, manifest = self._session, await manifest_of(cab)
        async with self._staging(cab.stem, timeout) as copy:
            located, before = await locate(session, manifest), await self.installed()
            at_risk = [file.path for file in located.unplaced if not file.is_executable]
            if at_risk and _among(before, manifest.names):
                raise InstallFailed(
                    f"{at_risk[0]} may hold work but cannot be found, so nothing was changed",
                    BY_HAND,
                )
            await refuse_certain_failure(session, located, cab.stat().st_size, keep or ())
            saved = await save_data_files(self._files, located) if keep is None else ()
            await stage(copy)
            # After any other failure the installer may still run, so the next install puts back.
            try:
                for path in keep or ():
                    await self._files.rename(path, path + KEPT_SUFFIX)
                conditional = {file.path for file in located.files if not file.certain}
                absent = conditional - (await listing.stat_all(session, conditional)).keys()
                name = await self._run_installer(cab.name, copy, manifest.names, before, timeout)
                await confirm(session, manifest, absent, cab.name)
            except (InstallFailed, CallFailed):
                await put_back_kept(self._files, located)
                raise
            await put_back_kept(self._files, located)
            return Installation(name, name in before, saved)

    async def _run_installer(
        self, cab_name: str, copy: str, expected: frozenset[str], before: list[str], timeout: float
    ) -> str:
        """Wait for it to end, and return the name under which its program is listed."""
        await self.launch("wceload.exe", f'"{copy}"')
        first_sign: float | None = None
        async for elapsed in _polling(timeout):
            ended = await self._files.stat(copy) is None
            listed = await self.installed()
            new = [name for name in listed if name not in before]
            name = _among(listed, expected) or next(iter(new), None)
            if name and ended:
                return name
            if ended or name in new:
                first_sign = elapsed if first_sign is None else first_sign
                if name and elapsed >= min(first_sign + DELETION_LAG_SECONDS, timeout):
                    return name
                if ended and elapsed >= min(first_sign + LISTING_LAG_SECONDS, timeout):
                    certain = len(expected) == 1
                    missing = f"{min(expected)} is not" if certain else "no new program is"
                    raise InstallFailed(f"the installer of {cab_name} ended, but {missing} listed")
        raise TimedOut(f"{cab_name} is not installed after {timeout:g} seconds", _CONFIRM)

    async def _remove_by_configuration(self, name: str) -> None:
        document = ElementTree.Element("wap-provisioningdoc")
        group = ElementTree.SubElement(document, "characteristic", type="UnInstall")
        program = ElementTree.SubElement(group, "characteristic", type=name)
        ElementTree.SubElement(program, "parm", name="uninstall", value="1")
        xml = ElementTree.tostring(document, "unicode")
        await apply_document(self._session, xml, f"cannot remove {name}")

    async def _subkeys(self, key: KeyPath) -> list[str] | None:
        with suppress_missing():
            return (await self._registry.read(key)).subkeys
        return None

    async def _is_marked_installed(self, name: str) -> bool:
        mark = await self._registry.find(_KNOWN.child(name), "Instl")
        return mark is not None and any(mark.data)


def _staged_name(stem: str) -> str:
    name = f"{stem[:60]}.cab"
    return "setup.cab" if names.remote_name_problem(name) else name


def _among(listed: list[str], wanted: Iterable[str]) -> str | None:
    folded = set(map(names.fold, wanted))
    return next((one for one in listed if names.fold(one) in folded), None)


async def _polling(timeout: float) -> AsyncIterator[float]:
    """Yield the elapsed seconds at growing intervals, until `timeout` has passed."""
    started, elapsed = time.monotonic(), 0.0
    yield elapsed
    while elapsed < timeout:
        await asyncio.sleep(min(0.05 + elapsed / 4, 2, timeout - elapsed))
        yield (elapsed := time.monotonic() - started)


async def _version(registry: Registry, program: str) -> str | None:
    for key in _likely_keys(program):
        with suppress(CallFailed, InvalidInput):
            for name, value in (await registry.read(key)).values.items():
                if name.lower() in _VERSION_VALUES and isinstance(value.content, str | int):
                    return str(value.content)
    return None


def _likely_keys(program: str) -> Iterator[str]:
    """The installer has no standard place for a version, so a program keeps its own somewhere."""
    for parent in (r"Security\AppInstall", r"Software\Apps", "Software"):
        yield rf"HKLM\{parent}\{program}"
    # The installer lists a program as its provider's name, a space, and its own.
    words = program.split(" ")
    for count in range(1, min(len(words), _MAX_PROVIDER_WORDS + 1)):
        yield "\\".join(("HKLM", "Software", " ".join(words[:count]), " ".join(words[count:])))
