"""What a handheld has without a connection, and its answers to calls about itself."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from uuid import NAMESPACE_URL, uuid5
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from syncd.errors import SyncdError
from syncd.models import Generation
from syncd.simulator.databases import Databases
from syncd.simulator.file_system import FileSystem
from syncd.simulator.handles import Handles
from syncd.simulator.options import Quirk, SimulatorOptions
from syncd.simulator.programs import Programs
from syncd.simulator.registry import Registry, is_protected
from syncd.simulator.store import COLD_BOOT_TIME, Clock, Store
from syncd.wince.handshake import Identity
from syncd.wince.rapi import calls, results
from syncd.wince.rapi.results import ConfigReply
from syncd.wince.registry_values import KeyPath, RegistryValue
from syncd.wince.setup_files import nested_characteristics, registry_value
from syncd.wince.win32 import CallFailed, Error, from_filetime

_ARM = 2577

_WINDOWS_MOBILE_2003_SE = (4, 21, 1088)
_WINDOWS_CE_5 = (5, 0, 1400)
_WINDOWS_MOBILE_5 = (5, 1, 195)
_WINDOWS_MOBILE_6 = (5, 2, 1620)
_STANDARD_KEYS = (r"HKLM\Comm", r"HKLM\Software\Microsoft", r"HKLM\System", r"HKCU\Software")

_PAGE_BYTES = 4096
_PROGRAM_MEMORY_BYTES = 32 * 2**20
# The object store reports its size in 32 bits.
_LARGEST_STORE = 2**31
# With flash as the root, the object store is a small RAM disk that holds no files.
_UNUSED_STORE = results.StoreInformation(64 * 1024, 16 * 1024)
_UNKNOWN = 0xFFFFFFFF
_ARM_ARCHITECTURE = 5
_ON_MAINS, _HIGH, _CHARGING = 1, 1, 8


class Machine:
    def __init__(
        self, folder: Path, options: SimulatorOptions, report: Callable[[str], None]
    ) -> None:
        self.options = options
        self.clock = Clock()
        self.store = Store(folder, options)
        self.files = FileSystem(self.store, self.clock, options)
        self.registry = Registry(self.store.private / "registry.json")
        self.databases = Databases(self.store.private / "databases.json")
        self.programs = Programs(options.generation, self.files, self.registry, report)
        self._partnered = True

    def boot(self) -> None:
        self.store.prepare()
        self.databases.stored.clear()
        if self.databases.file.exists():
            self.databases.load()
        self.registry.clear()
        if self.registry.file.exists():
            self.registry.load()
        else:
            for key in _STANDARD_KEYS:
                self.registry.create(key)
            self.registry.set_value(r"HKLM\Ident", "Name", RegistryValue.of(self.options.name))
        self.registry.create(self.programs.list_key)
        self.registry.unsaved = self.databases.unsaved = False

    def lose_power(self) -> Path:
        """Erase the memory, as a flat battery does. Return the host folder that keeps a copy."""
        self.store.prepare()
        self.registry.save()
        self.databases.save()
        kept = self.store.wipe()
        for file in (self.registry.file, self.databases.file):
            if file.exists():
                file.rename(kept / f".{file.name}")
        self.clock.set(COLD_BOOT_TIME)
        self._partnered = False
        return kept

    @property
    def identity(self) -> Identity:
        """The GUID comes from the folder's path, so one folder is always the same handheld."""
        options, guid = self.options, uuid5(NAMESPACE_URL, self.store.root.as_uri())
        if options.generation is Generation.LEGACY:
            version = _WINDOWS_CE_5 if options.flash_root else _WINDOWS_MOBILE_2003_SE
        else:
            version = _WINDOWS_MOBILE_5 if options.password else _WINDOWS_MOBILE_6
        partners = (zlib.crc32(guid.bytes),) if self._partnered else ()
        return Identity(
            options.name, options.platform, options.model, *version, _ARM, partners, guid
        )


@dataclass
class SystemCalls:
    """Each method answers the call that it is named after."""

    machine: Machine
    handles: Handles

    def create_process(self, call: calls.CreateProcess) -> results.Process:
        self.machine.programs.launch(call.program, call.command_line or "")
        process, thread = self.handles.add(call.program), self.handles.add(call.program)
        return results.Process(process, thread, process_id=process, thread_id=thread)

    def get_version_ex(self, _call: calls.GetVersionEx) -> results.Version:
        identity = self.machine.identity
        return results.Version(identity.os_major, identity.os_minor, identity.os_build)

    def get_system_info(self, _call: calls.GetSystemInfo) -> results.SystemInfo:
        return results.SystemInfo(
            _ARM_ARCHITECTURE, _PAGE_BYTES, 0x10000, 0x7FFFFFFF, 1, 1, _ARM, 0x10000, 4, 0
        )

    def get_system_power_status_ex(self, call: calls.GetSystemPowerStatusEx) -> results.PowerStatus:
        options = self.machine.options
        modern = options.generation is Generation.MODERN
        if call.refresh and modern and Quirk.REFUSES_POWER_REFRESH in options.quirks:
            raise CallFailed(Error.INVALID_PARAMETER)
        main, backup = (_CHARGING, 80, _UNKNOWN, _UNKNOWN), (_HIGH, 100, _UNKNOWN, _UNKNOWN)
        return results.PowerStatus(_ON_MAINS, *main, *backup)

    def get_store_information(self, _call: object) -> results.StoreInformation:
        if self.machine.options.flash_root:
            return _UNUSED_STORE
        total, free = self.machine.store.memory.space()
        return results.StoreInformation(min(total, _LARGEST_STORE), min(free, _LARGEST_STORE))

    def get_disk_free_space_ex(self, call: calls.GetDiskFreeSpaceEx) -> results.DiskSpace:
        place = self.machine.store.locate(call.path)
        if not place.is_folder:
            raise CallFailed(Error.PATH_NOT_FOUND)
        if self.machine.store.is_on_network(place.host):
            raise CallFailed(Error.NOT_SUPPORTED)
        total, free = self.machine.store.volume_of(place.host).space()
        return results.DiskSpace(free, total, free)

    def get_system_memory_division(self, call: object) -> results.MemoryDivision:
        sizes = (self.get_store_information(call).size, _PROGRAM_MEMORY_BYTES)
        return results.MemoryDivision(sizes[0] // _PAGE_BYTES, sizes[1] // _PAGE_BYTES, _PAGE_BYTES)

    def sync_time_to_pc(self, call: calls.SyncTimeToPc) -> None:
        wanted = from_filetime(call.filetime)
        close_enough = abs(wanted - self.machine.clock.now()) * 1000 <= call.tolerance
        if not (close_enough and Quirk.CLOCK_TOLERANCE in self.machine.options.quirks):
            self.machine.clock.set(wanted)

    def process_config(self, call: calls.ProcessConfig) -> results.ConfigReply:
        if self.machine.options.generation is Generation.LEGACY:
            raise CallFailed(Error.NOT_IMPLEMENTED)
        return _process_document(self.machine, call.xml)


def _process_document(machine: Machine, xml: str) -> ConfigReply:
    """The reply is the document itself, with queries answered and failures marked."""
    try:
        document = ElementTree.fromstring(xml)
    except (ElementTree.ParseError, ValueError) as error:
        raise CallFailed(Error.INVALID_PARAMETER) from error
    for section in document:
        if section.get("type") == "UnInstall":
            _uninstall(machine, section)
        elif section.get("type") == "Registry" and section.tag == "characteristic":
            _configure_registry(machine, section)
        else:
            section.tag += "-error"
    failed = any(element.tag.endswith("-error") for element in document.iter())
    return ConfigReply(Error.FAILED if failed else 0, ElementTree.tostring(document, "unicode"))


def _uninstall(machine: Machine, section: Element) -> None:
    if section.tag == "characteristic-query":
        section.tag = "characteristic"
        for name in machine.programs.installed():
            ElementTree.SubElement(section, "characteristic", type=name)
    for program in section.iterfind("*/parm[@name='uninstall'][@value='1']/.."):
        machine.programs.remove(program.get("type", ""))


def _configure_registry(machine: Machine, section: Element) -> None:
    for path, parent in [("", section), *nested_characteristics(section)]:
        for element in parent:
            try:
                if element.tag != "characteristic":
                    _set_or_query(machine, KeyPath.parse(path), element)
            except SyncdError:
                element.tag += "-error"


def _set_or_query(machine: Machine, key: KeyPath, element: Element) -> None:
    name = element.get("name", "")
    if element.tag == "parm-query" and (found := machine.registry.value(key, name)):
        element.tag = "parm"
        element.set("value", str(found.content))
    elif element.tag != "parm" or (value := registry_value(element)) is None:
        raise CallFailed(Error.NOT_IMPLEMENTED)
    elif machine.options.restricted and is_protected(key):
        raise CallFailed(Error.ACCESS_DENIED)
    else:
        machine.registry.set_value(key, name, value)
