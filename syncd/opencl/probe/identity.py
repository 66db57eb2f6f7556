"""Builds a device's Info from its properties, with an id that is stable across restarts."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence

from syncd.models import U32, AcceleratorInfo, Info, OpenCLValue, Text
from syncd.opencl.drivers import Driver
from syncd.opencl.probe.decoding import pci_address
from syncd.opencl.selectors import ROCM, selectors_of, with_selectors
from syncd.opencl.usage.host import Host
from syncd.opencl.usage.readers import kfd_nodes

Properties = Mapping[str, OpenCLValue]

# A device that claims several types, as the Oclgrind simulator does, runs on the CPU.
_TYPES = ("cpu", "gpu", "accelerator")
_MEGAHERTZ = 10**6


class FoundDevice(Info):
    """A device as the probe child reports it."""

    platform_index: U32
    device_index: U32
    opencl: dict[Text, OpenCLValue]


def describe_devices(
    driver: Driver, found: Sequence[FoundDevice], environment: Mapping[str, str] = os.environ
) -> list[AcceleratorInfo]:
    """The Infos of the devices that one driver showed under `environment`, with distinct ids."""
    devices = [describe_device(driver, device) for device in found]
    devices = _with_pci_domains(with_selectors(devices, environment))
    # Some drivers give every card one UUID, and the parts of a divided card share its address.
    uses = Counter(key for device in devices for key in _hardware_ids(device))
    alike: Counter[str] = Counter()
    named = []
    for device in devices:
        unique = next((key for key in _hardware_ids(device) if uses[key] == 1), None)
        if unique is None:
            stem = f"{_platform_tag(device)}-{digest(device.platform, device.name)}"
            unique = f"{stem}-{alike[stem]}"
            alike[stem] += 1
        named.append(device.model_copy(update={"id": unique}))
    return named


def locate(
    devices: Sequence[AcceleratorInfo], seen: Sequence[AcceleratorInfo]
) -> list[AcceleratorInfo]:
    """Each of `devices` among those `seen` in another probe, or nothing if one is missing."""
    left, places = list(seen), []
    for device in devices:
        alike = [each for each in left if _could_be(each, device)]
        if not alike:
            return []
        # Indexes shift when devices are hidden, so they only break ties.
        alike = [each for each in alike if selectors_of(each) == selectors_of(device)] or alike
        places.append(next((each for each in alike if each.id == device.id), alike[0]))
        left.remove(places[-1])
    return places


def _could_be(one: AcceleratorInfo, other: AcceleratorInfo) -> bool:
    # An AMD card's address is left out while another visible card makes it ambiguous.
    addresses = {one.pci_address, other.pci_address} - {""}
    return (one.name, one.uuid) == (other.name, other.uuid) and len(addresses) <= 1


def is_same_hardware(one: AcceleratorInfo, other: AcceleratorInfo) -> bool:
    """Whether these are one card, seen through two platforms."""
    if (one.driver_file, one.platform_index) == (other.driver_file, other.platform_index):
        return False
    if one.pci_address and other.pci_address:
        return one.pci_address == other.pci_address
    return bool(one.uuid) and one.uuid == other.uuid


def claimed_types(properties: Properties) -> list[str]:
    claimed = properties.get("CL_DEVICE_TYPE")
    flags = claimed if isinstance(claimed, list) else []
    return [name for name in _TYPES if f"CL_DEVICE_TYPE_{name.upper()}" in flags] or ["custom"]


def digest(*parts: str) -> str:
    return f"{zlib.crc32(ascii(parts).encode()):08x}"


def describe_device(driver: Driver, found: FoundDevice) -> AcceleratorInfo:
    """What follows from a device's own properties. It has no id yet."""
    properties = found.opencl
    name = _text(properties, "CL_DEVICE_NAME") or "Unnamed device"
    uuid = _text(properties, "CL_DEVICE_UUID_KHR")
    return AcceleratorInfo(
        id="",
        name=name,
        vendor=_text(properties, "CL_DEVICE_VENDOR"),
        model=_text(properties, "CL_DEVICE_BOARD_NAME_AMD") or name,
        type=claimed_types(properties)[0],
        platform=_text(properties, "CL_PLATFORM_NAME"),
        driver=_text(properties, "CL_DRIVER_VERSION"),
        driver_file=driver.file,
        driver_library=driver.library,
        platform_index=found.platform_index,
        device_index=found.device_index,
        opencl_version=_opencl_version(_text(properties, "CL_DEVICE_VERSION")),
        compute_units=_number(properties, "CL_DEVICE_MAX_COMPUTE_UNITS") % 2**32,
        clock_hz=_number(properties, "CL_DEVICE_MAX_CLOCK_FREQUENCY") % 2**32 * _MEGAHERTZ,
        memory_bytes=_number(properties, "CL_DEVICE_GLOBAL_MEM_SIZE"),
        uuid=uuid if uuid.strip("0-") else "",
        pci_address=_pci_address(properties),
        extensions=_text(properties, "CL_DEVICE_EXTENSIONS").split(),
        opencl=properties,
    )


def _hardware_ids(device: AcceleratorInfo) -> list[str]:
    keys = (device.uuid, device.pci_address and f"pci-{device.pci_address}")
    return [f"{_platform_tag(device)}-{key}" for key in keys if key]


def _platform_tag(device: AcceleratorInfo) -> str:
    if device.platform == "Portable Computing Language":
        return "pocl"
    word = re.search("[a-z][a-z0-9]{0,15}", device.platform.lower())
    return word[0] if word else "opencl"


def _opencl_version(stated: str) -> str:
    found = re.match(r"OpenCL (\d+\.\d+)", stated)
    return found[1] if found else ""


def _pci_address(properties: Properties) -> str:
    address = _text(properties, "CL_DEVICE_PCI_BUS_INFO_KHR")
    address = address or _text(properties, "CL_DEVICE_TOPOLOGY_AMD")
    if not address and "CL_DEVICE_PCI_BUS_ID_NV" in properties:
        domain, bus, slot = (
            _number(properties, f"CL_DEVICE_PCI_{part}_ID_NV") for part in ("DOMAIN", "BUS", "SLOT")
        )
        address = pci_address(domain, bus, slot, 0)
    # All zeros is the host bridge, which is what drivers say when they do not know.
    return address if address.strip("0:.") else ""


def _text(properties: Properties, name: str) -> str:
    return str(properties.get(name, ""))


def _number(properties: Properties, name: str) -> int:
    value = properties.get(name)
    return value if isinstance(value, int) else 0


def _with_pci_domains(devices: Sequence[AcceleratorInfo]) -> list[AcceleratorInfo]:
    """AMD's driver gives a PCI address without its domain, which the kernel's topology has.

    `devices` are those of one driver. An address that remains ambiguous is left empty.
    """
    if not any(map(_lacks_domain, devices)):
        return list(devices)
    known = list(kfd_nodes(Host()))
    addresses = [_full_address(each, known) if _lacks_domain(each) else None for each in devices]
    uses = Counter(addresses)
    return [
        device
        if address is None
        else device.model_copy(update={"pci_address": address if uses[address] == 1 else ""})
        for device, address in zip(devices, addresses, strict=True)
    ]


def _lacks_domain(device: AcceleratorInfo) -> bool:
    has_full_address = device.opencl.get("CL_DEVICE_PCI_BUS_INFO_KHR")
    return bool(device.opencl.get("CL_DEVICE_TOPOLOGY_AMD")) and not has_full_address


def _full_address(device: AcceleratorInfo, known: Sequence[str]) -> str:
    place = str(device.opencl["CL_DEVICE_TOPOLOGY_AMD"]).partition(":")[2]
    matches = [address for address in known if address.partition(":")[2] == place]
    if len(matches) <= 1:
        return matches[0] if matches else device.pci_address
    # ROCm numbers its cards in the order of the kernel's nodes.
    by_index = {str(index): address for index, address in enumerate(known)}
    address = by_index.get(device.environment.get(ROCM, ""), "")
    return address if address in matches else ""
