"""Trying each call that syncd relies on, in a scratch folder and a scratch key.

It never sets the clock, starts a program or writes to a database, which no call can delete.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from syncd.errors import DeviceLost, ProtocolError, Reserved
from syncd.handheld import names
from syncd.handheld.session import Session
from syncd.handheld.temporary_names import OWN_PREFIX, claim
from syncd.models import Generation
from syncd.wince.rapi import calls, codec
from syncd.wince.registry_values import MAX_NAME_LENGTH, Root
from syncd.wince.win32 import (
    EXISTS,
    MISSING,
    Access,
    Attribute,
    CallFailed,
    Disposition,
    Error,
    Find,
    Share,
    to_filetime,
)

# The names are fixed, so that the next run removes whatever one had to leave.
FOLDER = f"\\{OWN_PREFIX}report"
SUBKEY = "Software\\syncd-report"
KEY = f"HKCU\\{SUBKEY}"
# A call works only if its result or its effect was seen to be right.
WORKS = "works"
ACCEPTED = "accepted"
NOT_TRIED = "not tried"
STALL_SECONDS = 10
TEST_DATA = bytes(range(256)) * 4

_ROOT = Root.HKEY_CURRENT_USER
_FILE, _COPY, _MOVED = _FILES = [names.join(FOLDER, name) for name in ("file", "copy", "moved")]
_BINARY = 3
_NAME_ROOM = MAX_NAME_LENGTH + 1
_PROGRAM_FILES = 0x26
_TIMES = to_filetime(1_000_000_000), to_filetime(1_100_000_000)
_QUERY = (
    '<wap-provisioningdoc><characteristic type="Registry">'
    f'<characteristic type="{KEY}"><parm-query name="value"/></characteristic>'
    "</characteristic></wap-provisioningdoc>"
)
# The simulator answers these for synce-database, and syncd never makes them.
_UNUSED_CALLS = (calls.FindFirstDatabase, calls.FindNextDatabase, calls.OidGetInfo)
_ENDS_OF_LISTS = (Error.NO_MORE_FILES, Error.NO_MORE_ITEMS)

Result = TypeVar("Result")
Step = Callable[[], Awaitable[object]] | calls.Call[Any]


class _Failed(Exception):
    """A call failed, which is noted, and its step cannot go on."""


class SelfTest:
    """`checks` has each call's verdict, and `quirks` those of the simulator's that could be seen.

    `reopen` gives a new session, once the handheld has ended one or docked again.
    """

    def __init__(self, session: Session, reopen: Callable[[], Awaitable[Session]]) -> None:
        self.checks: dict[str, str] = {}
        self.quirks: dict[str, bool] = {}
        self.leftovers: list[str] = []
        self._session, self._reopen = session, reopen

    async def run(self) -> None:
        steps: list[Step] = [
            *(calls.GetVersionEx(), calls.GetSystemInfo(), calls.GetSystemMemoryDivision()),
            *(calls.GetStoreInformation(), calls.GetDiskFreeSpaceEx(names.ROOT), self._power),
            *(calls.GetSpecialFolderPath(_PROGRAM_FILES), self._databases),
            *(self._in_folder, self._in_key),
        ]
        with claim(self._session, FOLDER) as ours:
            if not ours:
                raise Reserved("another report is testing this handheld", "Wait until it ends.")
            try:
                for step in steps:
                    await self._step(step)
                await self._clean_up()
            finally:
                # A drop or Ctrl-C can also come during the first try.
                await self._clean_up()
        for call in codec.layouts(self._session.generation):
            if call not in _UNUSED_CALLS:
                self.checks.setdefault(call.__name__, NOT_TRIED)

    async def _create(self, name: str, call: calls.Call[Result]) -> Any:
        """It counts as made unless that is refused, since the link may drop before the reply."""
        self.leftovers.append(name)
        try:
            return await self._call(call, *EXISTS)
        finally:
            if self._refuses(type(call)):
                self.leftovers.remove(name)

    async def _clean_up(self) -> None:
        removals = {FOLDER: calls.RemoveDirectory(FOLDER), KEY: calls.RegDeleteKey(_ROOT, SUBKEY)}
        for name in list(self.leftovers):
            for file in _FILES if name == FOLDER else ():
                await self._step(partial(self._call, calls.DeleteFile(file), 0, *MISSING))
            if await self._step(partial(self._call, removals[name], *MISSING)):
                self.leftovers.remove(name)

    async def _step(self, step: Step) -> bool:
        if self._session.closed:
            self._session = await self._reopen()
        with suppress(_Failed):
            await (self._call(step) if isinstance(step, calls.Call) else step())
            return True
        return False

    async def _call(self, call: calls.Call[Result], *expected: int) -> Any:
        """The result, or an `expected` refusal. A call's first fault is its verdict."""
        if self._session.closed or not self._session.supports(type(call)):
            raise _Failed
        try:
            async with asyncio.timeout(STALL_SECONDS):
                result = await self._session.call(call)
        except CallFailed as failure:
            if failure.code in expected:
                if failure.code in _ENDS_OF_LISTS:
                    self.checks.setdefault(type(call).__name__, ACCEPTED)
                return failure
            verdict = f"refused: {failure.cause}"
        except ProtocolError:
            verdict = "gives a malformed reply"
        except DeviceLost:
            verdict = "ends the session"
        except TimeoutError:
            verdict = f"no reply in {STALL_SECONDS} s"
        else:
            self.checks.setdefault(type(call).__name__, ACCEPTED)
            return result
        self._fault(type(call), verdict)
        raise _Failed

    def _fault(self, call: type, verdict: str) -> None:
        if self.checks.get(call.__name__, WORKS) in (WORKS, ACCEPTED):
            self.checks[call.__name__] = verdict

    def _confirm(self, *kinds: type) -> None:
        for kind in kinds:
            if self.checks.get(kind.__name__) == ACCEPTED:
                self.checks[kind.__name__] = WORKS

    async def _expect(
        self, call: calls.Call[Result], is_right: Callable[[Result], bool], *causes: type
    ) -> None:
        """A right result also confirms the earlier calls that are its `causes`."""
        with suppress(_Failed):
            if is_right(await self._call(call)):
                self._confirm(type(call), *causes)
            else:
                self._fault(type(call), "gives a wrong result")

    @asynccontextmanager
    async def _closing(self, close: calls.Call[None]) -> AsyncIterator[None]:
        """Windows CE does not remove what is open, so it is closed after Ctrl-C too."""
        try:
            yield
        finally:
            with suppress(_Failed):
                await self._call(close)

    @asynccontextmanager
    async def _file(
        self, access: Access = Access.READ, disposition: Disposition = Disposition.OPEN_EXISTING
    ) -> AsyncIterator[int]:
        handle = await self._call(calls.CreateFile(_FILE, access, Share.NONE, disposition))
        async with self._closing(calls.CloseHandle(handle)):
            yield handle

    async def _in_folder(self) -> None:
        """The steps need the folder and its file, so none is blamed if those cannot be made."""
        await self._create(FOLDER, calls.CreateDirectory(FOLDER))
        is_written = await self._step(self._write)
        if self.checks.get("CreateFile") == ACCEPTED:
            steps: list[Step] = [
                *((self._read, self._size) if is_written else ()),
                *(self._seek, self._times),
                *(calls.SetFileAttributes(_FILE, Attribute.NORMAL), calls.GetFileAttributes(_FILE)),
                *(calls.CopyFile(_FILE, _COPY, False), self._list, self._search),
                *(partial(self._call, calls.MoveFile(_FILE, _MOVED), *EXISTS), self._see_copies),
            ]
            for step in steps:
                await self._step(step)

    async def _write(self) -> None:
        async with self._file(Access.WRITE, Disposition.CREATE_ALWAYS) as handle:
            if await self._call(calls.WriteFile(handle, TEST_DATA)) != len(TEST_DATA):
                self._fault(calls.WriteFile, "gives a wrong result")
                raise _Failed

    async def _read(self) -> None:
        causes = (calls.CreateDirectory, calls.CreateFile, calls.WriteFile)
        async with self._file() as handle:
            await self._expect(calls.ReadFile(handle, 2048), TEST_DATA.__eq__, *causes)

    async def _size(self) -> None:
        async with self._file() as handle:
            await self._expect(calls.GetFileSize(handle), lambda size: size.low == len(TEST_DATA))

    async def _seek(self) -> None:
        async with self._file() as handle:
            await self._expect(calls.SetFilePointer(handle, 1, 0), lambda at: at.low == 1)

    async def _see_copies(self) -> None:
        made_by = {"copy": calls.CopyFile, "moved": calls.MoveFile}
        listed = await self._call(calls.FindAllFiles(names.join(FOLDER, "*"), Find.NAME))
        self._confirm(*(made_by[each.name] for each in listed if each.name in made_by))

    async def _times(self) -> None:
        kept = []
        for written, data in zip(_TIMES, (b"", TEST_DATA), strict=True):
            async with self._file(Access.WRITE) as handle:
                if data:
                    await self._call(calls.WriteFile(handle, data))
                await self._or_quirk(
                    calls.SetFileTime(handle, written=written), "refuses-file-times"
                )
            listed = await self._call(calls.FindAllFiles(_FILE, Find.NAME | Find.WRITTEN))
            if not listed:
                raise _Failed
            kept.append(listed[0].written == written)
        if any(kept):
            self._confirm(calls.SetFileTime)
        else:
            self._fault(calls.SetFileTime, "has no effect")
        self.quirks["ignores-file-times"] = not any(kept)
        self.quirks["close-sets-file-time"] = kept == [True, False]

    async def _list(self) -> None:
        request = calls.FindAllFiles(_FILE, Find.NAME)
        await self._expect(request, lambda found: [each.name for each in found] == ["file"])

    async def _search(self) -> None:
        handle, _ = await self._call(calls.FindFirstFile(names.join(FOLDER, "*")))
        async with self._closing(calls.FindClose(handle)):
            with suppress(_Failed):
                await self._call(calls.FindNextFile(handle), Error.NO_MORE_FILES)
        nothing = await self._call(calls.FindFirstFile(names.join(FOLDER, "none")), 0, *MISSING)
        self.quirks["find-gives-no-error"] = isinstance(nothing, CallFailed) and not nothing.code

    async def _in_key(self) -> None:
        created = await self._create(KEY, calls.RegCreateKeyEx(_ROOT, SUBKEY))
        if not isinstance(created, CallFailed):
            await self._step(
                partial(self._or_quirk, calls.RegCloseKey(created.key), "refuses-close-key")
            )
        await self._step(calls.RegEnumKeyEx(_ROOT, 0, _NAME_ROOM))
        for trial in (self._set_values, self._list_values, self._query, self._delete_value):
            await self._step(partial(self._with_key, trial))

    async def _with_key(self, trial: Callable[[int], Awaitable[None]]) -> None:
        key = await self._call(calls.RegOpenKeyEx(_ROOT, SUBKEY))
        async with self._closing(calls.RegCloseKey(key)):
            await trial(key)

    async def _set_values(self, key: int) -> None:
        for name in ("", "value"):
            await self._call(calls.RegSetValueEx(key, name, _BINARY, TEST_DATA))
        request = calls.RegQueryValueEx(key, "value", len(TEST_DATA))
        causes = (calls.RegCreateKeyEx, calls.RegOpenKeyEx, calls.RegSetValueEx)
        await self._expect(request, lambda value: value.data == TEST_DATA, *causes)

    async def _query(self, _key: int) -> None:
        reply = await self._call(calls.ProcessConfig(_QUERY))
        # It asks for the value that RegSetValueEx was to make.
        if reply.failed and self.checks.get("RegSetValueEx") in (WORKS, ACCEPTED):
            self._fault(calls.ProcessConfig, f"refused: error {reply.hresult:#x}")

    async def _list_values(self, key: int) -> None:
        found = []
        for index in range(min((await self._call(calls.RegQueryInfoKey(key))).values, 2)):
            found.append(
                await self._call(calls.RegEnumValue(key, index, _NAME_ROOM, len(TEST_DATA)))
            )
            self.quirks["named-default-value"] = any(value.name == "Default" for value in found)

    async def _delete_value(self, key: int) -> None:
        await self._call(calls.RegDeleteValue(key, "value"), *MISSING)

    async def _power(self) -> None:
        modern = self._session.generation is Generation.MODERN
        await self._call(calls.GetSystemPowerStatusEx(not modern))
        if modern:
            # syncd never asks a modern handheld for this, so a fault is no verdict on the call.
            works = await self._step(calls.GetSystemPowerStatusEx(True))
            self.quirks["refuses-power-refresh"] = not works
            self.checks["GetSystemPowerStatusEx"] = ACCEPTED

    async def _databases(self) -> None:
        for database in (await self._call(calls.FindAllDatabases()))[:1]:
            handle = (await self._call(calls.OpenDatabase(database.oid))).handle
            async with self._closing(calls.CloseHandle(handle)):
                await self._call(calls.ReadRecordProps(handle), 0, Error.NO_MORE_ITEMS)

    async def _or_quirk(self, call: calls.Call[Any], quirk_of_refusing: str) -> None:
        try:
            await self._call(call)
        finally:
            self.quirks[quirk_of_refusing] = self._refuses(type(call))

    def _refuses(self, call: type) -> bool:
        return self.checks.get(call.__name__, "").startswith("refused")
