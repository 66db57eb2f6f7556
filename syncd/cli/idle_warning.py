"""A hold by `syncctl reserve` has no process to warn. This one stays behind on its terminal."""

import asyncio
import fcntl
import os
import subprocess
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress

from syncd.cli.output import notify, until_stdout_closes
from syncd.client.client import Client
from syncd.errors import SyncdError
from syncd.models import DeviceInfo
from syncd.util.processes import own_python

_CHECK_SECONDS = 2


def start_watching(held: Sequence[DeviceInfo], bus: str | None) -> None:
    if sys.stderr.isatty():
        command = [*own_python(__name__), bus or "", *(each.id for each in held)]
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=sys.stderr, cwd="/", start_new_session=True
        )


async def _watch(bus: str | None, ids: Sequence[str]) -> None:
    """Ends with the holds, or when the terminal closes. It outlasts a restart of the daemon."""
    warnings = {each: "" for each in ids if _lock(bus, each, fcntl.LOCK_EX | fcntl.LOCK_NB)}
    async with until_stdout_closes(), Client(bus) as client:
        while warnings:
            await client.wait_for_daemon()
            with suppress(SyncdError):
                for device in await client.devices():
                    if device.id in warnings:
                        _report(device, warnings)
                        if device.id not in warnings:
                            _lock(bus, device.id, fcntl.LOCK_UN)
            await asyncio.sleep(_CHECK_SECONDS)


def _lock(bus: str | None, device_id: str, operation: int) -> bool:
    """A hold's watcher locks one byte of the terminal, so that a renewal adds no second one."""
    offset = zlib.crc32(repr((os.geteuid(), bus, device_id)).encode())
    with suppress(BlockingIOError):
        fcntl.lockf(sys.stdout, operation, 1, offset)
        return True
    return False


def _report(device: DeviceInfo, warnings: dict[str, str]) -> None:
    holder = device.holder
    if not holder or holder.uid != os.geteuid():
        if warnings.pop(device.id):
            notify(f"your reservation of {device.label} has ended; `syncctl history` says why")
    elif holder.warning != warnings[device.id]:
        warnings[device.id] = holder.warning
        if holder.warning:
            notify(f"your reservation of {device.label} has been {holder.warning}")


if __name__ == "__main__":
    with suppress(OSError, SyncdError):
        asyncio.run(_watch(sys.argv[1] or None, sys.argv[2:]))
