"""A handheld's clock. No call reads it, so it is read from the mtime of a new file."""

import math
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from syncd.errors import SyncdError
from syncd.handheld import names, writing
from syncd.handheld.files import Files
from syncd.handheld.listing import Entry
from syncd.handheld.session import Session
from syncd.wince.rapi import calls
from syncd.wince.win32 import CallFailed, to_filetime

MTIME_RESOLUTION = 2

_PROBE_PREFIX = r"\.syncd-clock-"
_ABANDONED_SECONDS = 60
_POSSIBLE_TOLERANCE_SECONDS = calls.SyncTimeToPc.tolerance // 1000
_WHAT = "cannot read the clock"


@dataclass(frozen=True)
class HandheldClock:
    """`time` is the handheld's UTC time. The offset is that minus this machine's time."""

    time: datetime
    offset_seconds: int
    error_seconds: int


class Clock:
    def __init__(self, session: Session, files: Files) -> None:
        self._session = session
        self._files = files

    async def read(self) -> HandheldClock:
        path = _PROBE_PREFIX + os.urandom(4).hex()
        try:
            before = time.time()
            what = f"{_WHAT}, which needs a temporary file"
            await writing.write_file(self._session, path, writing.from_bytes(b"\n"), None, what)
            after = time.time()
            probes = await self._files.glob(_PROBE_PREFIX + "*")
        finally:
            with suppress(SyncdError):
                await self._files.remove_file(path)
        mtimes = (probe.modified for probe in probes if names.fold(probe.path) == names.fold(path))
        mtime = next(mtimes, None)
        if mtime is None:
            raise SyncdError(f"{_WHAT}: the handheld gave a new file no time")
        await self._remove_abandoned(probes, mtime)
        # An mtime is rounded down to a whole second, which loses half a second on average.
        offset = round(mtime + 0.5 - (before + after) / 2)
        return HandheldClock(_as_date(mtime), offset, MTIME_RESOLUTION + int((after - before) / 2))

    async def set(self, *, local: bool = False) -> HandheldClock:
        """Set it to this machine's time, and read it back to confirm.

        With `local` it gets local wall time in place of UTC, for a handheld with no time zone.
        """
        shift = time.localtime().tm_gmtoff if local else 0
        reading, miss = await self._set_and_check(shift)
        if miss and abs(miss) <= _POSSIBLE_TOLERANCE_SECONDS + reading.error_seconds:
            # The handheld may ignore a small correction, so make two large ones.
            await self._send(shift + 3 * _POSSIBLE_TOLERANCE_SECONDS)
            reading, miss = await self._set_and_check(shift)
        if miss:
            raise SyncdError(
                f"cannot set the clock: it is still {miss:+,} seconds out",
                "The device's policy may forbid it, or another program may be setting it.",
            )
        return reading

    async def _set_and_check(self, shift: int) -> tuple[HandheldClock, int]:
        """The new reading, and how many seconds it is out: 0 if within the error of measurement."""
        sent = time.time()
        await self._send(shift)
        delay = math.ceil(time.time() - sent)
        try:
            reading = await self.read()
        except CallFailed as failure:
            message = f"the time was sent, but is not confirmed: {failure.message}"
            raise SyncdError(message, failure.advice) from failure
        miss = reading.offset_seconds - shift
        return reading, miss if abs(miss) > reading.error_seconds + delay else 0

    async def _send(self, shift: int) -> None:
        request = calls.SyncTimeToPc(to_filetime(round(time.time()) + shift))
        await self._session.call(request, "cannot set the clock")

    async def _remove_abandoned(self, probes: list[Entry], now: float) -> None:
        for probe in probes:
            old = abs((probe.modified or 0) - now) > _ABANDONED_SECONDS
            ours = probe.path.startswith(_PROBE_PREFIX) and not names.local_name_problem(probe.name)
            if old and ours:
                with suppress(CallFailed):
                    await self._files.remove_file(probe.path)


def _as_date(mtime: float) -> datetime:
    try:
        return datetime.fromtimestamp(0, UTC) + timedelta(seconds=int(mtime))
    except OverflowError:
        raise SyncdError(f"{_WHAT}: it is past the year 9999") from None
