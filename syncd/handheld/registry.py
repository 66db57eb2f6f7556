"""A handheld's settings: its registry, and the provisioning documents that change it.

Keys are named like `HKLM\\Software\\App` or `HKLM/Software/App`.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import TypeVar

from syncd.errors import InvalidInput, NotSupported, ProtocolError, SyncdError
from syncd.handheld.local import LocalPath, as_local_path, write_private
from syncd.handheld.report import Failure, recorded
from syncd.handheld.session import Session
from syncd.wince.rapi import calls, results
from syncd.wince.reg_files import Assignment, Section, encode_reg, read_reg_file
from syncd.wince.registry_values import (
    MAX_NAME_LENGTH,
    MAX_VALUE_BYTES,
    Content,
    KeyPath,
    RegistryKey,
    RegistryValue,
    Root,
    check_name,
)
from syncd.wince.setup_files import read_provisioning_file, refusals_in
from syncd.wince.win32 import MISSING, CallFailed, Error, suppress_missing

MAX_KEYS = 200_000
MAX_ITEMS_IN_A_KEY = 65_536
# Windows CE need not write its registry to storage by itself, and no RAPI call makes it do so.
FLUSH_ADVICE = (
    "Suspend the handheld (switch it off and on) before you reset it or remove its battery,"
    " or it may lose the registry changes."
)

_MAX_REFUSALS_SHOWN = 10
_NAME_ROOM = MAX_NAME_LENGTH + 1
_USUAL_DATA_ROOM = 512
_TOO_SMALL = (Error.MORE_DATA, Error.INSUFFICIENT_BUFFER)
_NO_SUCH_ROOT = (*MISSING, Error.INVALID_HANDLE, Error.INVALID_PARAMETER)

Item = TypeVar("Item")
Key = str | KeyPath


class Registry:
    """A refusal is CallFailed with its Win32 `code`. A key's default value has the empty name."""

    def __init__(self, session: Session) -> None:
        self._session = session

    async def read(self, key: Key) -> RegistryKey:
        """A key's values, and the names of its subkeys."""
        path = KeyPath.parse(key)
        what = f"cannot read {path}"
        async with self._opened(path) as handle:
            info = await self._session.call(calls.RegQueryInfoKey(handle), what)
            values = await self._values(handle, info.max_data_bytes, what) if info.values else {}
            subkeys = await self._subkeys(handle, what) if info.subkeys else []
        return RegistryKey(path, values, subkeys)

    async def read_tree(
        self, key: Key | None = None, failures: list[Failure] | None = None
    ) -> list[RegistryKey]:
        """A key and all below it, parents first; with no key, the whole registry.

        Given `failures`, a key below that cannot be read is noted there, and the rest goes on.
        """
        found: list[RegistryKey] = []
        if key is not None:
            await self._gather(KeyPath.parse(key), found, failures)
            return found
        for root in Root:
            with nullcontext() if failures is None else recorded(failures, root.name):
                try:
                    await self._gather(KeyPath(root), found, failures)
                except CallFailed as failure:
                    if root != Root.HKEY_USERS or failure.code not in _NO_SUCH_ROOT:
                        raise
        return found

    async def get(self, key: Key, name: str = "") -> RegistryValue:
        """One value. A missing one is CallFailed; `find` gives None for it."""
        path, name = KeyPath.parse(key), check_name(name)
        async with self._opened(path) as handle:
            return await self._query(handle, name, f"cannot read {_describe(path, name)}")

    async def find(self, key: Key, name: str = "") -> RegistryValue | None:
        with suppress_missing():
            return await self.get(key, name)
        return None

    async def set(
        self, key: Key, name: str, value: RegistryValue | Content, type: int | str | None = None
    ) -> None:
        """Set a value, creating its key if need be. `RegistryValue.of` gives the usual types."""
        path = KeyPath.parse(key)
        stored = value if isinstance(value, RegistryValue) else RegistryValue.of(value, type)
        assignment = Assignment(check_name(name), stored)
        async with self._opened(path, create=True) as handle:
            await self._assign(handle, path, assignment)

    async def create(self, key: Key) -> None:
        """Make sure that a key, and each above it, exists."""
        async with self._opened(KeyPath.parse(key), create=True):
            pass

    async def delete_value(self, key: Key, name: str) -> None:
        path = KeyPath.parse(key)
        async with self._opened(path) as handle:
            await self._assign(handle, path, Assignment(check_name(name), None))

    async def delete_key(self, key: Key, *, recursive: bool = False) -> None:
        """Delete a key with its values. One that has subkeys needs `recursive`."""
        path = KeyPath.parse(key)
        what = f"cannot delete {path}"
        if not path.parts:
            raise InvalidInput(f"{what}: it is a root")
        async with self._opened(path) as handle:
            subkeys = await self._subkeys(handle, what)
        if subkeys and not recursive:
            raise SyncdError(f"{what}: it has subkeys", "Use -r to delete them too.")
        for name in subkeys:
            await self.delete_key(_child(path, name), recursive=True)
        await self._session.call(calls.RegDeleteKey(path.root, path.subkey), what)

    async def apply(self, sections: Iterable[Section]) -> list[Failure]:
        """Make the changes of a `.reg` file in order, and return those that were refused."""
        failures: list[Failure] = []
        for section in sections:
            with recorded(failures, section.key):
                await self._apply(section, failures)
        return failures

    async def differences(self, sections: Iterable[Section]) -> dict[str, Section]:
        """Each change that is not in effect, by a sentence that says so without giving its data."""
        found: dict[str, Section] = {}
        for section in sections:
            with suppress_missing():
                async with self._opened(section.key) as handle:
                    if section.delete:
                        found[f"{section.key} is there"] = section
                    for change in () if section.delete else section.assignments:
                        if fault := await self._fault(handle, section.key, change):
                            found[fault] = replace(section, assignments=[change])
                continue
            if not section.delete:
                fault = f"{section.key} is missing"
                earlier = found[fault].assignments if fault in found else []
                found[fault] = replace(section, assignments=earlier + section.assignments)
        return found

    async def _fault(self, handle: int, path: KeyPath, change: Assignment) -> str | None:
        described, wanted = _describe(path, change.name), change.value
        with suppress_missing():
            value = await self._query(handle, change.name, f"cannot read {described}")
            same = wanted and (wanted.type, wanted.content) == (value.type, value.content)
            return None if same else f"{described} differs"
        return f"{described} is missing" if wanted else None

    async def import_file(self, path: LocalPath, *, encoding: str | None = None) -> list[Failure]:
        """`apply` a file. If any line of it is wrong, nothing is changed.

        A file that is not Unicode needs its `encoding`, such as `cp1251`.
        """
        return await self.apply(read_reg_file(as_local_path("path", path), encoding))

    async def export_file(self, key: Key | None, path: LocalPath) -> list[Failure]:
        """Write `read_tree(key)` as regedit would, and return the keys that could not be read."""
        failures: list[Failure] = []
        target = as_local_path("path", path)
        keys = await self.read_tree(key, failures)
        write_private(target, encode_reg(keys))
        return failures

    async def _apply(self, section: Section, failures: list[Failure]) -> None:
        if section.delete:
            with _as_line(section.line), suppress_missing():
                await self.delete_key(section.key, recursive=True)
            return
        with _as_line(section.line):
            async with self._opened(section.key, create=True) as handle:
                for change in section.assignments:
                    tolerance = nullcontext() if change.value else suppress_missing()
                    with recorded(failures, section.key), _as_line(change.line), tolerance:
                        await self._assign(handle, section.key, change)

    async def _assign(self, handle: int, path: KeyPath, assignment: Assignment) -> None:
        name, value = assignment.name, assignment.value
        if value is None:
            what = f"cannot delete {_describe(path, name)}"
            await self._session.call(calls.RegDeleteValue(handle, name), what)
        else:
            request = calls.RegSetValueEx(handle, name, value.type, value.data)
            await self._session.call(request, f"cannot set {_describe(path, name)}")

    async def _gather(
        self, path: KeyPath, found: list[RegistryKey], failures: list[Failure] | None
    ) -> None:
        key = await self.read(path)
        found.append(key)
        for name in sorted(key.subkeys, key=str.lower):
            if len(found) >= MAX_KEYS:
                raise ProtocolError(f"cannot read {path}: RegEnumKeyEx gave over {MAX_KEYS:,} keys")
            with nullcontext() if failures is None else recorded(failures, f"{path}\\{name}"):
                await self._gather(_child(path, name), found, failures)

    @asynccontextmanager
    async def _opened(self, path: KeyPath, *, create: bool = False) -> AsyncIterator[int]:
        if not path.parts:
            yield path.root
            return
        if create:
            request = calls.RegCreateKeyEx(path.root, path.subkey)
            handle = (await self._session.call(request, f"cannot create {path}")).key
        else:
            what = f"cannot open {path}"
            handle = await self._session.call(calls.RegOpenKeyEx(path.root, path.subkey), what)
        try:
            yield handle
        finally:
            with suppress(SyncdError):
                await self._session.call(calls.RegCloseKey(handle))

    async def _subkeys(self, handle: int, what: str) -> list[str]:
        def at(index: int) -> Awaitable[str]:
            return self._session.call(calls.RegEnumKeyEx(handle, index, _NAME_ROOM), what)

        return list(dict.fromkeys(await _enumerate(at, "RegEnumKeyEx", what)))

    async def _values(self, handle: int, largest: int, what: str) -> dict[str, RegistryValue]:
        def at(index: int) -> Awaitable[results.Value]:
            return self._with_room(
                lambda room: calls.RegEnumValue(handle, index, _NAME_ROOM, room), largest, what
            )

        found = await _enumerate(at, "RegEnumValue", what)
        values = {value.name: RegistryValue(value.type, value.data) for value in found}
        # Some systems list the default value under this name. On others it is an ordinary name.
        if "Default" in values and "" not in values:
            with suppress(CallFailed):
                if await self._query(handle, "", what) == values["Default"]:
                    values[""] = values.pop("Default")
        return values

    async def _query(self, handle: int, name: str, what: str) -> RegistryValue:
        found = await self._with_room(
            lambda room: calls.RegQueryValueEx(handle, name, room), _USUAL_DATA_ROOM, what
        )
        return RegistryValue(found.type, found.data)

    async def _with_room(
        self, request: Callable[[int], calls.Call[results.Value]], room: int, what: str
    ) -> results.Value:
        """Retry with a larger buffer until the value fits, since it may grow between calls."""
        room = min(max(room, 4), MAX_VALUE_BYTES)
        while True:
            try:
                value = await self._session.call(request(room), what)
                if len(value.data) >= value.size:
                    return value
            except CallFailed as failure:
                if failure.code not in _TOO_SMALL:
                    raise
            if room == MAX_VALUE_BYTES:
                raise CallFailed(Error.MORE_DATA, what)
            room = min(8 * room, MAX_VALUE_BYTES)


async def _enumerate(at: Callable[[int], Awaitable[Item]], call: str, what: str) -> list[Item]:
    found: list[Item] = []
    try:
        while len(found) <= MAX_ITEMS_IN_A_KEY:
            found.append(await at(len(found)))
    except CallFailed as failure:
        if failure.code != Error.NO_MORE_ITEMS:
            raise
        return found
    raise ProtocolError(f"{what}: {call} gave over {MAX_ITEMS_IN_A_KEY:,} items")


@contextmanager
def _as_line(line: int) -> Iterator[None]:
    """Add the `.reg` file's line number to a refusal."""
    try:
        yield
    except CallFailed as failure:
        if line:
            raise SyncdError(f"line {line}: {failure.message}", failure.advice) from failure
        raise


def _child(path: KeyPath, name: str) -> KeyPath:
    try:
        return path.child(name)
    except InvalidInput as error:
        raise ProtocolError(f"RegEnumKeyEx gave a bad subkey of {path}: {error.message}") from error


def _describe(path: KeyPath, name: str) -> str:
    return f'"{name}" in {path}' if name else f"the default value of {path}"


async def provision_from_file(session: Session, file: LocalPath, encoding: str | None) -> str:
    path = as_local_path("file", file)
    document = read_provisioning_file(path, encoding)
    return await apply_document(session, document, f"cannot apply {path}")


async def apply_document(session: Session, document: str, what: str) -> str:
    """Apply a provisioning document. Gives the reply, with the answers to any queries in it."""
    try:
        reply = await session.call(calls.ProcessConfig(document), what)
    except CallFailed as failure:
        if failure.code in (Error.NOT_IMPLEMENTED, Error.NOT_SUPPORTED):
            advice = "Provisioning is a feature of Windows Mobile. Try `syncctl reg import`."
            raise NotSupported(failure.message, advice) from failure
        raise
    if refused := refusals_in(reply.xml):
        shown = "; ".join(refused[:_MAX_REFUSALS_SHOWN])
        if len(refused) > _MAX_REFUSALS_SHOWN:
            shown += f"; and {len(refused) - _MAX_REFUSALS_SHOWN:,} more"
        raise SyncdError(
            f"{what}: the handheld refused {shown}",
            "It may not have that setting, or its security policy may forbid the change.",
        )
    if reply.failed:
        raise CallFailed(reply.hresult, what)
    return reply.xml
