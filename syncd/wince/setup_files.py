"""The files that set a handheld up: CAB installers, and `wap-provisioningdoc` XML documents.

A CAB lists what it installs in `_setup.xml`, a provisioning document, or in an older binary member
named `*.000`, which cabextract's doc/wince_cab_format.html describes.
"""

import hashlib
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import cabarchive

from syncd.errors import InvalidInput, ProtocolError
from syncd.util.text import decode_text, format_size, read_limited
from syncd.wince.reg_files import Assignment, Section
from syncd.wince.registry_values import KeyPath, RegistryValue, Root

CAB_SIGNATURE = b"MSCF"
SETUP_MEMBER = "_setup.xml"
MAX_UNPACKED_BYTES = 2**30
# The folders for which macros stand, on most handhelds whose language is English.
USUAL_FOLDERS = {
    "%CE1%": r"\Program Files",
    "%CE2%": r"\Windows",
    "%CE3%": r"\Windows\Desktop",
    "%CE4%": r"\Windows\StartUp",
    "%CE5%": r"\My Documents",
    "%CE6%": r"\Program Files\Accessories",
    "%CE7%": r"\Program Files\Communications",
    "%CE8%": r"\Program Files\Games",
    "%CE9%": r"\Program Files\Pocket Outlook",
    "%CE10%": r"\Program Files\Office",
    "%CE11%": r"\Windows\Start Menu\Programs",
    "%CE14%": r"\Windows\Start Menu\Programs\Games",
    "%CE15%": r"\Windows\Fonts",
    "%CE17%": r"\Windows\Start Menu",
}

# Where the members are listed; how many folders and members there are; flags; and the sizes of
# the spare bytes after this header and after each folder, if a flag says that there are any.
_CAB_HEADER = struct.Struct("<16xI6x3H4xHB")
_HAS_SPARE_BYTES = 4
_BLOCK_BYTES = 2**15
# The signature; five sections' counts, then their offsets; where the program's name and its
# maker's are, and their lengths.
_CONTROL_HEADER = struct.Struct("<4s44x5H2x5I4x4H")
# The start of an entry in each section: strings, folders, files, keys and values. The last number
# is the length of the data that follows.
_CONTROL_ENTRIES = ("<HH", "<HH", "<HH2xIH", "<HH2xH", "<2xHHIH")
_NO_OVERWRITE, _REPLACE_ONLY, _NOT_IF_NEWER = 0x10, 0x400, 0x20000000
_VALUE_KIND, _BINARY, _TEXTS, _NUMBER = 0x10001, 0x1, 0x10000, 0x10001
_NO_CLOBBER = 0x2
# Any other parameter of `Extract` is taken to make the copy conditional.
_PLAIN_EXTRACT = {"Source", "WarnIfSkip", "NoSkip", "Shared", "NoDateCheck"}
_KEEPS_EXISTING = {"NoOverwrite"}
_SETUP_VALUE_TYPES = {"string": "sz", "integer": "dword"}
_ANSI_CODE_PAGES = (*range(1250, 1259), 874, 932, 936, 949, 950)
_DAMAGE = (
    cabarchive.CorruptionError,
    cabarchive.NotSupportedError,
    ElementTree.ParseError,
    InvalidInput,
    LookupError,
    ValueError,
    struct.error,
    zlib.error,
)

ROOT_TAG = "wap-provisioningdoc"
MAX_DOCUMENT_BYTES = 2**20
# Compression can hide a thousand times as much, and a CAB is unpacked in memory.
MAX_CPF_BYTES = 64 * 1024
MAX_DEPTH = 64

# By lower-case name.
Members = Mapping[str, bytes | memoryview]


class PackedFile(NamedTuple):
    """A file that is not `certain` may leave an existing one alone, and an `optional` one may
    rightly be absent after an install. A path in an unknown code page has other `readings`.
    """

    path: str
    size: int
    sha256: str
    certain: bool
    optional: bool = False
    readings: tuple[str, ...] = ()

    @property
    def is_executable(self) -> bool:
        return self.path.lower().endswith((".exe", ".dll", ".cpl"))


@dataclass(frozen=True)
class Manifest:
    """What a CAB installs. Paths may start with `%InstallDir%`, or a macro such as `%CE1%`.

    An older CAB does not say its code page, so a name that is not ASCII has several readings,
    and only the handheld's list shows which is right. `values` has those that are always set, to
    data that is known beforehand, and `other_values` the keys and names of the rest.
    """

    names: frozenset[str]
    files: list[PackedFile]
    values: list[Section]
    other_values: list[tuple[KeyPath, str]]
    install_dir: str = ""


def unpack_cabinet(cabinet: bytes) -> dict[str, bytes] | None:
    """The members, by lower-case name. None if the CAB is damaged, too large, or LZX or Quantum."""
    with suppress(*_DAMAGE):
        if _unpacked_size(cabinet) <= MAX_UNPACKED_BYTES:
            archive = cabarchive.CabArchive(cabinet)
            return {name.lower(): member.buf or b"" for name, member in archive.items()}
    return None


def _unpacked_size(cabinet: bytes) -> int:
    """cabarchive has no limit, and any number of folders or members can share the same data."""
    offset, folders, members, flags, spare, spare_each = _CAB_HEADER.unpack_from(cabinet)
    start, step = (40 + spare, 8 + spare_each) if flags & _HAS_SPARE_BYTES else (36, 8)
    blocks = sum(struct.unpack_from("<4xH", cabinet, start + n * step)[0] for n in range(folders))
    total = 0
    for _ in range(members):
        total += struct.unpack_from("<I", cabinet, offset)[0]
        offset = cabinet.index(b"\0", offset + 16, offset + 16 + 255) + 1
    return max(total, blocks * _BLOCK_BYTES)


def read_manifest(members: Members) -> Manifest | None:
    """None if the members do not describe a program."""
    by_number = {name.rpartition(".")[2]: data for name, data in members.items()}
    with suppress(*_DAMAGE):
        if SETUP_MEMBER in members:
            manifest = _read_setup(ElementTree.fromstring(bytes(members[SETUP_MEMBER])), members)
        else:
            manifest = _read_control(bytes(by_number["000"]), by_number)
        if "999" not in by_number:
            return manifest
        # That member is the CAB's own setup program, which may rewrite data and settings.
        files = [
            file if file.is_executable else file._replace(certain=False, optional=True)
            for file in manifest.files
        ]
        rewritten = [(each.key, each.assignments[0].name) for each in manifest.values]
        others = manifest.other_values + rewritten
        return replace(manifest, files=files, values=[], other_values=others)
    return None


def nested_characteristics(section: Element) -> Iterator[tuple[str, Element]]:
    """Each characteristic inside a section, with the path that the nesting spells."""
    pending = [("", section)]
    while pending:
        prefix, parent = pending.pop()
        for node in parent.iterfind("characteristic"):
            path = prefix + node.get("type", "")
            yield path, node
            pending.append((path + "\\", node))


def branches(setup: Element, kind: str) -> Iterator[tuple[str, Element]]:
    for section in setup.iterfind(f"characteristic[@type='{kind}']"):
        yield from nested_characteristics(section)


def parameters(parent: Element, kind: str) -> dict[str, str]:
    found = parent.iterfind(f"characteristic[@type='{kind}']/parm")
    return {parameter.get("name", ""): parameter.get("value", "") for parameter in found}


def registry_value(parameter: Element) -> RegistryValue | None:
    """The value that a `parm` element sets, or None if it is neither text nor a number."""
    value_type = _SETUP_VALUE_TYPES.get(parameter.get("datatype", "string"))
    if value_type is None:
        return None
    return RegistryValue.from_words([parameter.get("value", "")], value_type)


def _read_setup(setup: Element, members: Members) -> Manifest:
    files = []
    for path, node in branches(setup, "FileOperation"):
        if extract := parameters(node, "Extract"):
            conditions = extract.keys() - _PLAIN_EXTRACT
            optional = not conditions <= _KEEPS_EXISTING
            files.append(
                _packed(path, members[extract["Source"].lower()], not conditions, optional)
            )
    values, others = [], []
    for path, node in branches(setup, "Registry"):
        for parameter in node.iterfind("parm"):
            name = parameter.get("name", "")
            with suppress(InvalidInput):
                # The name Default may stand for the key's default value.
                if name == "Default" or "%" in path + name:
                    continue
                key, value = KeyPath.parse(path), registry_value(parameter)
                if value and ("%" in parameter.get("value", "") or parameter.get("nooverwrite")):
                    others.append((key, name))
                elif value:
                    values.append(Section(key, [Assignment(name, value)]))
    install = parameters(setup, "Install")
    names = frozenset([install["AppName"]])
    return Manifest(names, files, values, others, install.get("InstallDir", ""))


def _read_control(data: bytes, members: Members) -> Manifest:
    signature, *numbers, name_at, name_size, maker_at, maker_size = _CONTROL_HEADER.unpack_from(
        data
    )
    if signature != b"MSCE":
        raise ValueError("it is not a control file")
    sections = zip(_CONTROL_ENTRIES, numbers[:5], numbers[5:], strict=True)
    strings, folders, files, keys, values = (list(_entries(data, *each)) for each in sections)
    texts = {number: text.rstrip(b"\0") for number, text in strings}

    def spell(numbers: bytes) -> bytes:
        return b"\\".join(texts[each] for (each,) in struct.iter_unpack("<H", numbers) if each)

    folder_paths = {number: spell(parts) for number, parts in folders}
    key_paths = {number: (root, spell(parts)) for number, root, parts in keys}
    packed = []
    for number, folder, flags, name in files:
        paths = _readings(folder_paths[folder] + b"\\" + name.rstrip(b"\0"))
        certain = not flags & (_NO_OVERWRITE | _REPLACE_ONLY | _NOT_IF_NEWER)
        file = _packed(paths[0], members[f"{number:03}"], certain, bool(flags & _REPLACE_ONLY))
        packed.append(file._replace(readings=paths[1:]))
    settings, others = [], []
    for key, has_macros, flags, entry in values:
        with suppress(UnicodeError):
            section = _control_value(*key_paths[key], flags & _VALUE_KIND, entry)
            if not has_macros and not flags & _NO_CLOBBER:
                settings.append(section)
            elif "%" not in str(section.key) + (name := section.assignments[0].name):
                others.append((section.key, name))
    words = (data[maker_at:][:maker_size], data[name_at:][:name_size])
    name = b" ".join(word.rstrip(b"\0") for word in words).strip()
    return Manifest(frozenset(_readings(name)), packed, settings, others)


def _entries(data: bytes, layout: str, count: int, offset: int) -> Iterator[tuple[Any, ...]]:
    """Each entry's numbers, and then its data."""
    for _ in range(count):
        *numbers, size = struct.unpack_from(layout, data, offset)
        offset += struct.calcsize(layout) + size
        yield *numbers, data[offset - size : offset]


def _control_value(root: int, key: bytes, kind: int, entry: bytes) -> Section:
    """Raises UnicodeError for text that is not ASCII."""
    name, _, data = entry.partition(b"\0")
    if kind in (_NUMBER, _BINARY):
        value = RegistryValue.of(data, "dword" if kind == _NUMBER else "binary")
    else:
        texts = data.decode("ascii").rstrip("\0").split("\0")
        value = RegistryValue.of(texts if kind == _TEXTS else texts[0])
    path = KeyPath.parse(f"{list(Root)[root - 1].name}\\{key.decode('ascii')}")
    return Section(path, [Assignment(name.decode("ascii"), value)])


def _readings(name: bytes) -> tuple[str, ...]:
    found = []
    for code_page in _ANSI_CODE_PAGES:
        with suppress(UnicodeError):
            found.append(name.decode(f"cp{code_page}"))
    return tuple(dict.fromkeys(found))


def _packed(path: str, data: bytes | memoryview, certain: bool, optional: bool) -> PackedFile:
    return PackedFile(path, len(data), hashlib.sha256(data).hexdigest(), certain, optional)


def read_provisioning_file(path: Path, encoding: str | None = None) -> str:
    """The checked document in an XML or `.cpf` file, without its declaration and comments."""
    data = read_limited(path, MAX_DOCUMENT_BYTES)
    if data.startswith(CAB_SIGNATURE):
        data = _document_in_cpf(data, path)
    # The parser could follow a declaration itself, but not to Shift-JIS or GBK.
    text = decode_text(data, path, encoding).text
    try:
        root = _parse(text)
    except ValueError as error:
        raise InvalidInput(f"{path}: {error}") from error
    if root.tag != ROOT_TAG:
        raise InvalidInput(f"{path}: its root element is <{root.tag:.60}>, not <{ROOT_TAG}>")
    if not len(root):
        raise InvalidInput(f"{path} holds no settings")
    return ElementTree.tostring(root, "unicode")


def refusals_in(reply: str) -> list[str]:
    """The elements that the handheld has marked as failed, by adding `-error` to their tags."""
    try:
        return list(_refusals(_parse(reply), ())) if reply else []
    except ValueError as error:
        raise ProtocolError(f"the reply to ProcessConfig is malformed: {error}") from error


def _refusals(parent: Element, above: tuple[str, ...]) -> Iterator[str]:
    for element in parent:
        path = (*above, element.get("type") or element.get("name") or element.tag)
        if element.tag.endswith("-error"):
            reason = element.get("desc")
            yield " > ".join(path) + (f" ({reason})" if reason else "")
        yield from _refusals(element, path)


def _parse(text: str) -> Element:
    if "<!ENTITY" in text:
        raise ValueError("entity declarations are not allowed")
    try:
        root = ElementTree.fromstring(text.removeprefix("\ufeff").rstrip("\x1a"))
    except ElementTree.ParseError as error:
        raise ValueError(f"not well-formed XML: {error}") from error
    level = [root]
    for _ in range(MAX_DEPTH):
        level = [child for element in level for child in element]
    if level:
        raise ValueError(f"nested more deeply than the limit of {MAX_DEPTH} levels")
    return root


def _document_in_cpf(data: bytes, path: Path) -> bytes:
    """A `.cpf` file is a CAB whose only member is the document."""
    advice = "If it installs a program or files, use `syncctl app install`."
    if len(data) > MAX_CPF_BYTES:
        limit = format_size(MAX_CPF_BYTES)
        raise InvalidInput(f"{path} is larger than the limit of {limit} for a .cpf file", advice)
    if (members := unpack_cabinet(data)) is None:
        raise InvalidInput(f"{path} is damaged, or is compressed with a method other than MSZIP")
    if list(members) != [SETUP_MEMBER]:
        raise InvalidInput(f"{path} must hold {SETUP_MEMBER} and nothing else", advice)
    if len(members[SETUP_MEMBER]) > MAX_DOCUMENT_BYTES:
        limit = format_size(MAX_DOCUMENT_BYTES)
        raise InvalidInput(f"the document in {path} is larger than the limit of {limit}")
    return members[SETUP_MEMBER]
