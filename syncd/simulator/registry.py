"""The handheld's registry, the file that keeps it between runs, and the calls about it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from syncd.models import U32
from syncd.simulator.handles import Handles
from syncd.simulator.host_folders import SavedPart, fold
from syncd.simulator.options import Quirk, SimulatorOptions
from syncd.wince.rapi import calls, results
from syncd.wince.registry_values import KeyPath, RegistryValue, Root, check_name
from syncd.wince.win32 import CallFailed, Error

_PROTECTED = [
    KeyPath(Root.HKEY_LOCAL_MACHINE, (name,))
    for name in ("Comm", "Drivers", "Init", "Security", "System")
]

_CREATED, _OPENED = 1, 2

Item = TypeVar("Item")


def is_protected(path: KeyPath) -> bool:
    """Whether a restricted handheld's policy makes this key read-only."""
    return any(map(path.is_within, _PROTECTED))


@dataclass(eq=False)
class Key:
    """Subkeys and values are indexed by case-folded name."""

    path: KeyPath
    subkeys: dict[str, "Key"] = field(default_factory=dict)
    values: dict[str, tuple[str, RegistryValue]] = field(default_factory=dict)

    def walk(self) -> Iterator["Key"]:
        yield self
        for subkey in self.subkeys.values():
            yield from subkey.walk()


class _Saved(BaseModel):
    """For each key's path and each value's name: the type, and the data in hexadecimal."""

    model_config = ConfigDict(defer_build=True)

    keys: dict[str, dict[str, tuple[U32, str]]]


class Registry(SavedPart):
    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self.clear()

    def clear(self) -> None:
        self._roots = {root: Key(KeyPath(root)) for root in Root}

    def find(self, path: KeyPath | str) -> Key | None:
        path = KeyPath.parse(path)
        key: Key | None = self._roots[path.root]
        for name in path.parts:
            key = key and key.subkeys.get(fold(name))
        return key

    def create(self, path: KeyPath | str) -> Key:
        path = KeyPath.parse(path)
        key = self._roots[path.root]
        for name in path.parts:
            if fold(name) not in key.subkeys:
                key.subkeys[fold(name)] = Key(key.path.child(name))
                self.unsaved = True
            key = key.subkeys[fold(name)]
        return key

    def remove(self, key: Key) -> None:
        del self.create(key.path.parent).subkeys[fold(key.path.parts[-1])]
        self.unsaved = True

    def value(self, path: KeyPath | str, name: str) -> RegistryValue | None:
        key = self.find(path)
        return key.values[fold(name)][1] if key and fold(name) in key.values else None

    def set_value(self, path: KeyPath | str, name: str, value: RegistryValue) -> None:
        values = self.create(path).values
        spelling, _ = values.get(fold(name), (name, value))
        values[fold(name)] = (spelling, value)
        self.unsaved = True

    def remove_value(self, key: Key, name: str) -> None:
        del key.values[fold(name)]
        self.unsaved = True

    def _restore(self, document: Any) -> None:
        for path, values in _Saved.model_validate(document).keys.items():
            self.create(path)
            for name, (type, digits) in values.items():
                self.set_value(path, name, RegistryValue(type, bytes.fromhex(digits)))

    def _document(self) -> dict[str, Any]:
        keys = {
            str(key.path): {name: (value.type, value.data.hex()) for name, value in values}
            for root in self._roots.values()
            for key in root.walk()
            if (values := key.values.values()) or key is not root
        }
        return {"keys": keys}


@dataclass
class RegistryCalls:
    """Each method answers the call that it is named after."""

    registry: Registry
    options: SimulatorOptions
    handles: Handles

    def reg_open_key_ex(self, call: calls.RegOpenKeyEx) -> int:
        return self.handles.add(self._key(call.key, call.subkey).path)

    def reg_create_key_ex(self, call: calls.RegCreateKeyEx) -> results.CreatedKey:
        path = self._path(call.key, call.subkey)
        if self.registry.find(path):
            return results.CreatedKey(self.handles.add(path), _OPENED)
        self._check_changeable(path)
        self.registry.create(path)
        return results.CreatedKey(self.handles.add(path), _CREATED)

    def reg_close_key(self, call: calls.RegCloseKey) -> None:
        if call.key not in tuple(Root):
            self.handles.close(call.key, KeyPath)
        if Quirk.REFUSES_CLOSE_KEY in self.options.quirks:
            raise CallFailed(Error.INVALID_HANDLE)

    def reg_delete_key(self, call: calls.RegDeleteKey) -> None:
        key = self._key(call.key, call.subkey)
        self._check_changeable(key.path)
        if key.subkeys or not key.path.parts:
            raise CallFailed(Error.ACCESS_DENIED)
        self.registry.remove(key)

    def reg_delete_value(self, call: calls.RegDeleteValue) -> None:
        key = self._key(call.key)
        self._check_changeable(key.path)
        if fold(name := self._stored_name(call.name)) not in key.values:
            raise CallFailed(Error.FILE_NOT_FOUND)
        self.registry.remove_value(key, name)

    def reg_set_value_ex(self, call: calls.RegSetValueEx) -> None:
        path, value = self._key(call.key).path, RegistryValue.of(call.data, call.type)
        self._check_changeable(path)
        self.registry.set_value(path, self._stored_name(check_name(call.name)), value)

    def reg_query_value_ex(self, call: calls.RegQueryValueEx) -> results.Value:
        value = self.registry.value(self._key(call.key).path, self._stored_name(call.name))
        if value is None:
            raise CallFailed(Error.FILE_NOT_FOUND)
        return _value_within(value, call.capacity)

    def reg_enum_key_ex(self, call: calls.RegEnumKeyEx) -> str:
        subkey = _nth(self._key(call.key).subkeys.values(), call.index)
        return _name_within(subkey.path.parts[-1], call.name_capacity)

    def reg_enum_value(self, call: calls.RegEnumValue) -> results.Value:
        name, value = _nth(self._key(call.key).values.values(), call.index)
        return _value_within(value, call.capacity, _name_within(name, call.name_capacity))

    def reg_query_info_key(self, call: calls.RegQueryInfoKey) -> results.KeyInfo:
        key = self._key(call.key)
        return results.KeyInfo(
            subkeys=len(key.subkeys),
            max_subkey_chars=max(map(_length, key.subkeys), default=0),
            max_class_chars=0,
            values=len(key.values),
            max_name_chars=max(map(_length, key.values), default=0),
            max_data_bytes=max((len(value.data) for _, value in key.values.values()), default=0),
        )

    def _stored_name(self, name: str) -> str:
        named_default = Quirk.NAMED_DEFAULT_VALUE in self.options.quirks
        return "Default" if named_default and not name else name

    def _path(self, handle: int, subkey: str) -> KeyPath:
        base = KeyPath(Root(handle)) if handle in tuple(Root) else self.handles.get(handle, KeyPath)
        return KeyPath(base.root, (*base.parts, *filter(None, subkey.split("\\"))))

    def _key(self, handle: int, subkey: str = "") -> Key:
        if (key := self.registry.find(self._path(handle, subkey))) is None:
            raise CallFailed(Error.FILE_NOT_FOUND)
        return key

    def _check_changeable(self, path: KeyPath) -> None:
        if self.options.restricted and is_protected(path):
            raise CallFailed(Error.ACCESS_DENIED)


def _nth(items: Iterable[Item], index: int) -> Item:
    for item in islice(items, index, None):
        return item
    raise CallFailed(Error.NO_MORE_ITEMS)


def _length(name: str) -> int:
    return len(name.encode("utf-16-le", "surrogatepass")) // 2


def _name_within(name: str, capacity: int) -> str:
    if _length(name) >= capacity:
        raise CallFailed(Error.MORE_DATA)
    return name


def _value_within(value: RegistryValue, capacity: int, name: str = "") -> results.Value:
    if 0 < capacity < len(value.data):
        raise CallFailed(Error.MORE_DATA)
    return results.Value(value.type, value.data if capacity else b"", len(value.data), name)
