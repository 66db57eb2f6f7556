"""Running a user's command on our terminal, as if it ran alone."""

import asyncio
import os
import signal
import socket
import stat
import subprocess
import sys
import termios
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from syncd.util.processes import child_process, descendants, is_stopped, with_own_locale

_PASSED_ON = (
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGABRT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGTERM,
    signal.SIGCONT,
    signal.SIGTSTP,
    signal.SIGWINCH,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
)
# systemd and Slurm signal a job's processes one by one, within about this time.
_SAME_SIGNAL_SECONDS = 0.05
_GROUP_CHECK_SECONDS = 0.1
# Helpers, such as those of multiprocessing, end just after their parent.
_LEFTOVER_SECONDS = 1
_TERMINAL = Path("/dev/tty")

# It takes another name, so that `pkill python` leaves no signal waiting in it.
_WITNESS = f"""\
import os, _signal
os.write(os.open("/proc/self/comm", os.O_WRONLY), b"signal-witness")
while number := os.read(0, 1):
    os.write(1, b"y" if _signal.sigtimedwait(number, {_SAME_SIGNAL_SECONDS}) else b"n")
"""


async def run_command(
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    pass_fds: Sequence[int] = (),
    limit: float | None = None,
    on_leftover: Callable[[int], object] = lambda pid: None,
) -> int:
    """Run `command` on our terminal, and return its code, or minus the signal that ended it.

    It stays in our process group, so that it shares the terminal with the rest of a pipeline.

    A `limit` also covers what the command leaves running, which is waited for, and raises
    TimeoutError. `on_leftover` gets the pid of such a process.
    """
    given, descriptors = with_own_locale(environment), [*pass_fds, *_inherited_descriptors()]
    modes = _terminal_modes()
    async with AsyncExitStack() as stack:
        with closing(_Witness()) as witness, _caught([*_PASSED_ON, signal.SIGCHLD]) as signals:
            if limit:
                from syncd.util.keeper import Keeper  # It needs ctypes, which is slow to import.

                keeper = Keeper(command, given, limit, descriptors)
                kept = await stack.enter_async_context(keeper.attached())
                pid, ending = kept.pid, kept.wait(partial(_stop_soon, kept.pid))
            else:
                child = child_process(command, env=given, pass_fds=descriptors)
                process = await stack.enter_async_context(child)
                pid, ending = process.pid, process.wait()
            relay = asyncio.create_task(_relay(signals, pid, witness))
            lending = asyncio.create_task(_lend_terminal(pid))
            try:
                code = await ending
            finally:
                relay.cancel()
                lending.cancel()
                _pass_terminal(pid, os.getpgrp())
                # The socket must not close while the loop still watches it.
                await asyncio.wait([relay])
        # A shell does this after a job that was killed, and will not see that this one was.
        if code < 0 and modes and _terminal_modes():
            termios.tcsetattr(0, termios.TCSANOW, modes)
        if limit:
            try:
                await asyncio.wait_for(kept.keeper.wait(), _LEFTOVER_SECONDS)
            except TimeoutError:
                if left := descendants(kept.keeper.pid):
                    on_leftover(left[0])
    return code


class _Witness:
    """A child that blocks every signal. Nothing else shows that one was sent to our whole group."""

    def __init__(self) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-ISc", _WITNESS],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def also_got(self, number: int) -> bool:
        assert self._process.stdin and self._process.stdout
        if is_stopped(self._process.pid):
            self._process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            self._process.stdin.write(bytes([number]))
        return self._process.stdout.read(1) == b"y"

    def close(self) -> None:
        with self._process:
            self._process.kill()


@contextmanager
def _caught(numbers: Sequence[int]) -> Iterator[socket.socket]:
    """A socket that gets each signal's number. asyncio's handlers are slow to set for so many.

    A signal that is ignored, as under nohup, stays so, and the command inherits that.
    """
    caught, wakeup = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    with caught, wakeup, ExitStack() as stack:
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup.fileno()))
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield caught


async def _relay(signals: socket.socket, pid: int, witness: _Witness) -> None:
    """Pass on each signal that has not reached the command by itself."""
    while True:
        (number,) = await asyncio.get_running_loop().sock_recv(signals, 1)
        with suppress(ProcessLookupError, PermissionError, ChildProcessError):
            # timeout(1) and setsid(1) leave our group.
            has_left = os.getpgid(pid) == pid
            if number == signal.SIGCHLD:
                if stopped := os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG):
                    _stop_soon(pid, stopped.si_status)
            elif number == signal.SIGCONT:
                if is_stopped(pid):
                    os.kill(-pid if has_left else pid, number)
            elif not witness.also_got(number):
                os.kill(pid, number)
            elif has_left:
                os.killpg(pid, number)


def _stop_soon(pid: int, number: int) -> None:
    """The Ctrl-Z that stopped the command must be dealt with first."""
    asyncio.get_running_loop().call_later(_SAME_SIGNAL_SECONDS, _stop_along_with, pid, number)


def _stop_along_with(pid: int, number: int) -> None:
    """The user's shell sees only us, and takes the terminal back when we stop."""
    holder = foreground()
    # Whoever pauses only the command with SIGSTOP will also continue only the command.
    if is_stopped(pid) and (number != signal.SIGSTOP or holder in (pid, os.getpgrp())):
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(number)
        signal.signal(signal.SIGTSTP, handler)
        if holder == pid:
            _pass_terminal(os.getpgrp(), pid)


def _is_whole_job() -> bool:
    """In a script or a pipeline, others in our process group use the terminal too."""
    return os.getpgrp() == os.getpid() and not stat.S_ISFIFO(os.fstat(1).st_mode)


def _terminal_modes() -> list[Any] | None:
    with suppress(termios.error):
        if _is_whole_job() and foreground() == os.getpgrp():
            return termios.tcgetattr(0)
    return None


async def _lend_terminal(pid: int) -> None:
    """timeout(1) makes a process group of its own. Alone, that is the one that has the terminal."""
    with suppress(ProcessLookupError):
        while foreground() and _is_whole_job():
            await asyncio.sleep(_GROUP_CHECK_SECONDS)
            if os.getpgid(pid) == pid and _pass_terminal(os.getpgrp(), pid):
                # It was stopped if it has already tried to read.
                os.killpg(pid, signal.SIGCONT)


def _pass_terminal(holder: int, receiver: int) -> bool:
    """Return whether the process group `holder` had the terminal, and `receiver` has got it."""
    if foreground() != holder:
        return False
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    with suppress(OSError), _TERMINAL.open("rb", buffering=0) as terminal:
        os.tcsetpgrp(terminal.fileno(), receiver)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return foreground() == receiver


def foreground() -> int | None:
    """The process group that has our terminal, if we have one."""
    with suppress(OSError), _TERMINAL.open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno())
    return None


def _inherited_descriptors() -> Iterator[int]:
    """The shell's `3>file` or `<(command)`, and the reservation of an enclosing `syncctl run`."""
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if int(entry.name) > 2 and os.get_inheritable(int(entry.name)):
                yield int(entry.name)
