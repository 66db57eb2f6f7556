"""Starting child processes, and stopping them with their offspring."""

import asyncio
import errno
import os
import shutil
import signal
import subprocess
import sys
from asyncio.subprocess import Process
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from syncd.errors import SyncdError

_STOP_GRACE_SECONDS = 5
_STOP_CHECK_SECONDS = 0.02
_KILL_WAIT_SECONDS = 1
_PR_SET_PDEATHSIG = 1
_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


class CommandNotFound(SyncdError):
    exit_code = 127


class CommandNotRunnable(SyncdError):
    exit_code = 126


def with_own_locale(environment: Mapping[str, str]) -> dict[str, str]:
    """Started in the C locale, Python sets LC_CTYPE (PEP 538). A user's command gets the user's."""
    restored = dict(environment)
    if restored.get("LC_CTYPE") in _COERCED_LOCALES:
        with suppress(OSError):
            started_with = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
            del restored["LC_CTYPE"]
            for name, _, value in (each.partition("=") for each in started_with):
                if name == "LC_CTYPE":
                    restored[name] = value
    return restored


@asynccontextmanager
async def child_process(command: Sequence[str], **options: Any) -> AsyncIterator[Process]:
    """A child that does not outlive the block: if it still runs then, its tree is stopped."""
    try:
        process = await _start(command, options)
    except FileNotFoundError as error:
        raise CommandNotFound(f"{command[0]}: command not found") from error
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = getattr(error, "strerror", None) or error
        raise CommandNotRunnable(f"cannot run {command[0]}: {cause}") from error
    try:
        yield process
    finally:
        if process.returncode is None:
            await stop_tree(process)


async def _start(command: Sequence[str], options: dict[str, Any]) -> Process:
    try:
        return await asyncio.create_subprocess_exec(*command, **options)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return await asyncio.create_subprocess_exec(*through_shell(command), **options)


def through_shell(command: Sequence[str]) -> list[str]:
    """A shell runs a script that has no `#!`, and refuses another machine's program with 126."""
    return [shutil.which("bash") or "/bin/sh", "-c", 'exec "$0" "$@"', *command]


async def stop_tree(child: Process, grace: float = _STOP_GRACE_SECONDS) -> None:
    """Stop the child and the process group that it leads, if any.

    A child that is stuck in the kernel survives, with no `returncode`.
    """
    await _stop(partial(_signal_child, child), grace)
    with suppress(TimeoutError):
        async with asyncio.timeout(max(grace, _KILL_WAIT_SECONDS)):
            await child.wait()


async def stop_descendants(root: int, grace: float = _STOP_GRACE_SECONDS) -> None:
    """Stop every process below `root`, whatever its group or session."""

    def send(number: int) -> bool:
        return sum(_kill(pid, number) for pid in descendants(root)) > 0

    await _stop(send, grace)
    # One may have forked since the list was made.
    await _repeat(send, signal.SIGKILL, _KILL_WAIT_SECONDS)


async def _stop(send: Callable[[int], bool], grace: float) -> None:
    """Send SIGTERM, and SIGKILL to what is left after `grace` seconds, or at once if that is 0."""
    try:
        if grace and send(signal.SIGTERM):
            # A stopped process could not clean up.
            send(signal.SIGCONT)
            await _repeat(send, 0, grace)
    finally:
        send(signal.SIGKILL)


async def _repeat(send: Callable[[int], bool], number: int, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while send(number):
                await asyncio.sleep(_STOP_CHECK_SECONDS)


def _signal_child(child: Process, number: int) -> bool:
    """Return whether there was a process to signal."""
    # Not Process.send_signal(): it may reap the child behind asyncio's back.
    return _kill(-child.pid, number) or (child.returncode is None and _kill(child.pid, number))


def descendants(root: int) -> list[int]:
    children = defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):  # noqa: PTH208
        if (fields := _status_fields(pid)) and fields[0] != "Z":
            children[int(fields[1])].append(pid)
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def is_stopped(pid: int) -> bool:
    return _status_fields(pid)[:1] == ["T"]


def _status_fields(pid: int) -> list[str]:
    """The state, the parent and so on, or nothing if the process has gone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    return []


def _kill(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def die_with_parent() -> None:
    """As a child's `preexec_fn`: it gets SIGTERM when we end, even if we were killed."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def own_python(module: str, *options: str) -> list[str]:
    """A command that runs a module of this very syncd, and never one from the current folder."""
    start = (
        "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module(%r, {}, '__main__')"
    )
    options += ("-I" if sys.flags.isolated else "-P",)
    return [sys.executable, *options, "-c", start % module, str(Path(__file__).parents[2])]


def shell_exit_code(returncode: int) -> int:
    """A death by signal N becomes 128 + N."""
    return 128 - returncode if returncode < 0 else returncode


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
