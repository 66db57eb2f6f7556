"""Running a command under a keeper: a process that adopts its orphans and enforces its time limit.

The keeper is a fork of ours, which costs a short command a fraction of what a new Python would. It
carries on if we are killed or stopped, and exits after the last process that the command started.
"""

import asyncio
import ctypes
import errno
import os
import signal
import socket
import subprocess
import time
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from syncd.util.durations import KILL_AFTER_SECONDS, MAX_SECONDS
from syncd.util.processes import child_process, shell_exit_code, stop_descendants, through_shell

# The exit codes of a process that was told to stop: by SIGHUP, SIGINT, SIGPIPE or SIGTERM.
TOLD_TO_STOP = (129, 130, 141, 143)

_REPORT_BYTES = 16
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


@dataclass
class Keeper:
    """Each way to run a command lasts until all that it started has ended, and raises TimeoutError
    if that was at the limit. Cancelling stops them all.
    """

    command: Sequence[str]
    env: Mapping[str, str]
    limit: float | None = None
    pass_fds: Sequence[int] = ()
    """These stay open until everything has ended."""
    receipt: int | None = None
    """So does this one, which then gets a byte if the command succeeded."""
    orphans_count: bool = False
    """Whether an orphan's failure is the command's, unless it was told to stop."""

    async def run(self, **options: Any) -> int:
        """Run it in a session of its own, and return its exit code as a shell gives it."""
        options.setdefault("stdin", subprocess.DEVNULL)
        async with self._running(None, start_new_session=True, **options) as keeper:
            return shell_exit_code(await keeper.wait())

    @asynccontextmanager
    async def attached(self) -> AsyncIterator["KeptProcess"]:
        """Run it in our process group, with our terminal."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with ours, theirs:
            async with self._running(theirs.fileno()) as keeper:
                theirs.close()
                pid = await asyncio.get_running_loop().sock_recv(ours, _REPORT_BYTES)
                yield KeptProcess(int(pid), keeper, ours)

    @asynccontextmanager
    async def _running(self, reports: int | None, **options: Any) -> AsyncIterator[Process]:
        become = partial(self._become, reports)
        forked = child_process(self.command, env=self.env, preexec_fn=become, **options)
        async with AsyncExitStack() as stack:
            # Cancelled while it starts a child, asyncio would kill that and leave the command.
            starting = asyncio.create_task(stack.enter_async_context(forked))
            try:
                yield (keeper := await asyncio.shield(starting))
                if await keeper.wait() == -signal.SIGALRM:
                    raise TimeoutError
            except asyncio.CancelledError:
                keeper = await starting
                with suppress(ProcessLookupError):
                    os.kill(keeper.pid, signal.SIGTERM)
                await stop_descendants(keeper.pid)
                raise

    def _become(self, reports: int | None) -> None:
        """This runs in the fork, in place of an exec. It dies of SIGALRM at the limit."""
        _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        # Under our name, `killall -9 syncctl` would kill the keeper too.
        _prctl(_PR_SET_NAME, b"command-keeper")
        kept = [*self.pass_fds] if self.receipt is None else [*self.pass_fds, self.receipt]
        try:
            command = self._start(kept, detached=reports is None)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.ENOMEM):
                raise
            # The exec that follows fails in the same way, and subprocess reports that.
            return
        code = 1
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            # This escapes a shell's `kill -9 %1`. Without job control, it would let Ctrl-Z hang.
            if os.getpgrp() != os.getsid(0):
                os.setpgid(0, 0)
            for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {*kept, reports}:  # noqa: PTH208
                with suppress(OSError):
                    os.close(descriptor)
            code = self._reap(command.pid, partial(_report, reports))
            # A command that was told to stop may exit with 0 all the same.
            if not code and signal.SIGTERM in signal.sigpending():
                code = 128 + signal.SIGTERM
            if not code and self.receipt is not None:
                os.write(self.receipt, b"0")
        except TimeoutError:
            # The daemon goes by the monotonic clock too, so the command and its hold end together.
            asyncio.run(stop_descendants(os.getpid(), KILL_AFTER_SECONDS))
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
            signal.raise_signal(signal.SIGALRM)
        finally:
            os._exit(code)

    def _start(self, kept: Sequence[int], *, detached: bool) -> subprocess.Popen[Any]:
        start = partial(subprocess.Popen, env=self.env, pass_fds=kept, start_new_session=detached)
        try:
            return start(self.command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        return start(through_shell(self.command))

    def _reap(self, command: int, report: Callable[[int], None]) -> int:
        """Return the exit code once no child is left. Reports the pid, and then each status."""
        report(command)
        code, deadline = 0, time.monotonic() + (MAX_SECONDS if self.limit is None else self.limit)
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return code
            if pid == command:
                report(status)
            if pid and not os.WIFSTOPPED(status):
                ended = shell_exit_code(os.waitstatus_to_exitcode(status))
                if pid == command:
                    code = ended or code
                elif self.orphans_count and ended not in TOLD_TO_STOP:
                    code = code or ended
            if not pid:
                if (left := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                signal.sigtimedwait([signal.SIGCHLD], left)


def _report(reports: int | None, number: int) -> None:
    if reports is not None:
        with suppress(OSError):
            os.write(reports, b"%d" % number)


@dataclass
class KeptProcess:
    """A command that is its keeper's child, so that only the keeper sees it stop or end."""

    pid: int
    keeper: Process
    reports: socket.socket

    async def wait(self, on_stop: Callable[[int], object]) -> int:
        """Return its code, or minus the signal that ended it. `on_stop` gets a stopping signal."""
        while report := await asyncio.get_running_loop().sock_recv(self.reports, _REPORT_BYTES):
            if not os.WIFSTOPPED(status := int(report)):
                return os.waitstatus_to_exitcode(status)
            on_stop(os.WSTOPSIG(status))
        return await self.keeper.wait()
