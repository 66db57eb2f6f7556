"""The programs that do something when started: the installer of CABs, and the remover."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from syncd.errors import InvalidInput, SyncdError
from syncd.models import Generation
from syncd.simulator.file_system import FileSystem
from syncd.simulator.host_folders import fold
from syncd.simulator.registry import Registry
from syncd.wince.registry_values import KeyPath, RegistryValue
from syncd.wince.setup_files import (
    SETUP_MEMBER,
    USUAL_FOLDERS,
    branches,
    parameters,
    registry_value,
    unpack_cabinet,
)
from syncd.wince.win32 import CallFailed, Error

INSTALL_QUEUE = r"\Windows\AppMgr\Install"
_LISTS = {
    Generation.MODERN: r"HKLM\Security\AppInstall",
    Generation.LEGACY: r"HKLM\Software\Apps",
}
_ARGUMENT = re.compile(r'"([^"]*)"|(\S+)')
_LAUNCHES_KEPT = 1000


class Programs:
    def __init__(
        self,
        generation: Generation,
        files: FileSystem,
        registry: Registry,
        report: Callable[[str], None],
    ) -> None:
        self.list_key = KeyPath.parse(_LISTS[generation])
        self.launched: deque[tuple[str, str]] = deque(maxlen=_LAUNCHES_KEPT)
        # As on hardware, starting the installer succeeds before it has done anything.
        self.install_seconds = 0.05
        self._legacy = generation is Generation.LEGACY
        self._files, self._registry, self._report = files, registry, report
        self.running: set[asyncio.Task[None]] = set()

    def launch(self, program: str, arguments: str) -> None:
        name = fold(self._find(program))
        self.launched.append((program, arguments))
        self._report(f"started {program} {arguments}".rstrip())
        if name == "WCELOAD.EXE":
            self._start(partial(self._install_all, arguments))
        elif name == "UNLOAD.EXE":
            self._start(partial(self.remove, arguments))

    def installed(self) -> list[str]:
        key = self._registry.find(self.list_key)
        return [subkey.path.parts[-1] for subkey in key.subkeys.values()] if key else []

    def remove(self, name: str) -> None:
        record = self._registry.find(self.list_key.child(name))
        if record is None:
            raise CallFailed(Error.FILE_NOT_FOUND, name)
        files = self._registry.value(record.path, "Files")
        for path in files.content if files and isinstance(files.content, list) else ():
            with suppress(CallFailed):
                self._files.delete(path)
        if self._legacy:
            self._registry.set_value(record.path, "Instl", RegistryValue.of(0))
        else:
            self._registry.remove(record)
        self._report(f"removed {name}")

    async def stop(self) -> None:
        for task in self.running:
            task.cancel()
        await asyncio.gather(*self.running, return_exceptions=True)

    def _find(self, program: str) -> str:
        """The program's file name. A bare name is looked for in `\\Windows` and `\\`."""
        folders = ("",) if "\\" in program or "/" in program else ("\\Windows\\", "\\")
        for path in (folder + program + ending for folder in folders for ending in ("", ".exe")):
            place = self._files.store.locate(path)
            if place.exists and not place.is_folder:
                if not fold(place.host.name).endswith(".EXE"):
                    raise CallFailed(Error.BAD_EXE_FORMAT)
                return place.host.name
        raise CallFailed(Error.FILE_NOT_FOUND)

    def _start(self, work: Callable[[], None]) -> None:
        async def run() -> None:
            await asyncio.sleep(self.install_seconds)
            try:
                work()
                self._registry.save()
            except (SyncdError, OSError) as error:
                self._report(f"the program failed: {error}")

        task = asyncio.create_task(run())
        self.running.add(task)
        task.add_done_callback(self.running.discard)

    def _install_all(self, arguments: str) -> None:
        words = [quoted or bare for quoted, bare in _ARGUMENT.findall(arguments)]
        cabinets = [word for word in words if fold(word).endswith(".CAB")] or [
            f"{INSTALL_QUEUE}\\{entry.name}"
            for entry in self._files.store.find(INSTALL_QUEUE + r"\*.cab")
        ]
        for path in cabinets:
            try:
                self._install(path)
            except SyncdError as error:
                self._report(f"could not install {path}: {error}")
            if "/NODELETE" not in map(fold, words):
                self._files.delete(path)

    def _install(self, path: str) -> None:
        package = read_cabinet(self._files.store.existing(path).host.read_bytes())
        record = self.list_key.child(package.name)
        for file, data in package.files.items():
            self._files.put(file, data)
        for key, name, value in package.values:
            self._registry.set_value(key, name, value)
        self._registry.set_value(record, "Files", RegistryValue.of(list(package.files)))
        if self._legacy:
            self._registry.set_value(record, "Instl", RegistryValue.of(1))
        self._report(f"installed {package.name}")


@dataclass(frozen=True)
class Package:
    name: str
    files: dict[str, bytes]
    values: list[tuple[KeyPath, str, RegistryValue]]


# A rack of simulators in one process installs the same CAB, and unpacking it is slow.
@lru_cache(maxsize=1)
def read_cabinet(data: bytes) -> Package:
    """Follow its `_setup.xml`: the program's name, its files, and its text and number values."""
    members = unpack_cabinet(data) or {}
    try:
        return _read_setup(ElementTree.fromstring(members[SETUP_MEMBER]), members)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InvalidInput(f"it is not a CAB file with a usable {SETUP_MEMBER}") from error


def _read_setup(setup: Element, members: dict[str, bytes]) -> Package:
    install = parameters(setup, "Install")
    folders = {
        **USUAL_FOLDERS,
        "%INSTALLDIR%": _expand(install.get("InstallDir", ""), USUAL_FOLDERS),
    }
    files = {
        _expand(path, folders): members[source.lower()]
        for path, node in branches(setup, "FileOperation")
        if (source := parameters(node, "Extract").get("Source"))
    }
    for parameter in setup.iterfind("characteristic[@type='Registry']//parm"):
        parameter.set("value", _expand(parameter.get("value", ""), folders))
    values = [
        (KeyPath.parse(path), parameter.attrib["name"], value)
        for path, node in branches(setup, "Registry")
        for parameter in node.iterfind("parm")
        if (value := registry_value(parameter))
    ]
    return Package(install["AppName"], files, values)


def _expand(text: str, folders: dict[str, str]) -> str:
    return re.sub(r"%\w+%", lambda macro: folders.get(macro[0].upper(), macro[0]), text)
