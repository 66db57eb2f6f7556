"""Calls that a command can do without. Real handhelds may refuse them, stall or hang up."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from syncd.errors import NotSupported, ProtocolError
from syncd.wince.rapi import calls
from syncd.wince.win32 import CallFailed

if TYPE_CHECKING:
    from syncd.handheld.session import Session

STALL_SECONDS = 10.0
# A mount or the daemon runs for days, and must not pay for one bad moment all that time.
RETRY_SECONDS = 3600
# Once a call is known to work, a delay is more likely to be slow flash than a stall.
_PATIENCE_FACTOR = 3

_STORAGE = "some storage figures, such as free space"
_PURPOSES: dict[type[calls.Call[Any]], str] = {
    calls.SetFileTime: "setting mtimes",
    calls.SetFileAttributes: "setting attributes",
    calls.GetDiskFreeSpaceEx: _STORAGE,
    calls.GetStoreInformation: _STORAGE,
    calls.GetSystemPowerStatusEx: "the battery's state",
    calls.GetSystemMemoryDivision: "the division of memory",
    calls.GetVersionEx: "the system's version",
    calls.GetSystemInfo: "the processor's details",
    calls.GetSpecialFolderPath: "the names of some system folders",
}

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class CallAbandoned(NotSupported):
    """Such a call stalled, ended its session or got a malformed reply. The session is usable."""

    def __init__(self, cause: str, advice: str = "", what: str = "") -> None:
        super().__init__(f"{what}: {cause}" if what else cause, advice)
        self.cause = cause


def as_failure(kind: type, error: CallFailed | CallAbandoned) -> CallAbandoned:
    if isinstance(error, CallFailed):
        return CallAbandoned(f"{kind.__name__} failed: {error.cause}", error.advice)
    return error


class Niceties:
    """What one command has found out about one handheld. Its sessions share this."""

    def __init__(
        self, name: str = "the handheld", on_note: Callable[[str], object] = log.warning
    ) -> None:
        # The longest that any call has taken, which shows a slow link or slow flash.
        self.slowest_seconds = 0.0
        # What writing.py has found out about each volume, and its lock for finding out.
        self.mtime_survives_close: dict[str, bool | CallAbandoned] = {}
        self.mtime_trial = asyncio.Lock()
        self._name, self._on_note = name, on_note
        self._first_try = asyncio.Lock()
        self._harmless: set[type] = set()
        self._given_up: dict[type, CallAbandoned] = {}
        self._noted: set[str] = set()

    @contextmanager
    def optional(self, kind: type[calls.Call[Any]]) -> Iterator[None]:
        """Turn the failure of a block that serves this kind of call into one note."""
        try:
            yield
        except (CallFailed, CallAbandoned) as error:
            if (purpose := _PURPOSES[kind]) not in self._noted:
                self._noted.add(purpose)
                failure = as_failure(kind, error)
                advice = f". {failure.advice}" if failure.advice else ""
                self._on_note(f"{self._name}: going on without {purpose}: {failure.cause}{advice}")

    async def require(self, session: "Session", call: calls.Call[Result], what: str) -> Result:
        """For a user who asked for this very thing. Raises CallFailed or CallAbandoned."""
        kind = type(call)
        async with nullcontext() if kind in self._harmless else self._first_try:
            if earlier := self._given_up.get(kind):
                raise CallAbandoned(earlier.cause, earlier.advice, what)
            is_new = kind not in self._harmless
            seconds = STALL_SECONDS * (1 if is_new else _PATIENCE_FACTOR)
            try:
                result = await session.call_or_reconnect(
                    call, what, seconds + 2 * self.slowest_seconds, confirm=is_new
                )
            except ProtocolError as error:
                raise CallAbandoned(
                    error.message.removeprefix(f"{what}: "), error.advice, what
                ) from error
            except CallAbandoned as failure:
                self._given_up[kind] = failure
                asyncio.get_running_loop().call_later(RETRY_SECONDS, self._given_up.pop, kind, None)
                raise
            self._harmless.add(kind)
            return result
