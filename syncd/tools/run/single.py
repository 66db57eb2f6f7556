"""One command on reserved devices, watched for its time limit and the end of its reservation."""

import asyncio
import os
import shutil
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from syncd.client.client import Client
from syncd.errors import DeviceLost, SyncdError
from syncd.models import AcceleratorUsage, Activity, DeviceInfo
from syncd.opencl.ranking import accelerators_in
from syncd.opencl.usage.activity import computing_processes
from syncd.opencl.visibility import PinChecker
from syncd.tools.run.claims import Claim, Notify, RunOptions, claim, within_limit
from syncd.util.durations import format_time
from syncd.util.processes import CommandNotFound, CommandNotRunnable, shell_exit_code
from syncd.util.supervising import foreground, run_command

_CHECK_SECONDS = 1


def check_command(command: Sequence[str]) -> None:
    """Report a misspelt program before waiting in the queue."""
    program = command[0]
    if shutil.which(program):
        return
    if "/" in program and os.path.lexists(program):
        raise CommandNotRunnable(f"cannot run {program}: it is not an executable file")
    raise CommandNotFound(f"{program}: command not found")


async def claim_for(client: Client, options: RunOptions, notify: Notify) -> Claim:
    """Without a count, hold every device that is named, or else the best free one."""
    held = await claim(client, await options.needs.listed(client), options, notify)
    if reservation := held.reservation:
        if reservation.until and not options.time_limit:
            end = format_time(reservation.until)
            notify(f"this machine limits holds, so this one ends at {end}")
        if options.needs.names_devices:
            await _warn_of_other_users(client, reservation.devices, notify)
    return held


async def _warn_of_other_users(client: Client, held: Sequence[DeviceInfo], notify: Notify) -> None:
    cards = [card for card in accelerators_in(held) if card.type != "cpu"]
    with suppress(SyncdError):
        usage = await client.list_usage(cards) if cards else {}
        for card in cards:
            if not isinstance(found := usage.get(card.path), AcceleratorUsage):
                continue
            if found.in_use and not _is_own_reserved_work(await client.device(card), found):
                notify(f"{card.label} is already in use; `syncctl top` says by whom")
            elif found.activity == Activity.UNKNOWN:
                notify(f"{card.label} may be in use: {found.reason}")


def _is_own_reserved_work(card: DeviceInfo, usage: AcceleratorUsage) -> bool:
    """Whether this user, and no other, is seen on the card, under a `syncctl reserve`."""
    if not card.holder or card.holder.pid:
        return False
    return {each.uid for each in computing_processes(usage)} - {None} == {card.holder.uid}


async def prepare(
    client: Client, options: RunOptions, notify: Notify
) -> tuple[Claim, dict[str, str]]:
    """The held devices, and the command's environment. A card that has gone is replaced."""
    while True:
        with ExitStack() as stack:
            held = await claim_for(client, options, notify)
            stack.callback(held.close)
            checker = PinChecker(cuda_indexes=options.cuda_indexes)
            try:
                environment = await held.environment(client, options, checker, notify)
            except DeviceLost as loss:
                if options.needs.names_devices:
                    raise
                notify(f"{loss.message}; choosing again")
            else:
                stack.pop_all()
                return held, environment


async def run_on(
    held: Claim,
    command: Sequence[str],
    environment: dict[str, str],
    time_limit: float | None,
    notify: Notify,
) -> int:
    """Run the command, release the devices, and return its exit code."""
    running = run_command(
        command,
        environment,
        pass_fds=held.descriptors,
        limit=time_limit,
        on_leftover=lambda pid: notify(
            f"the command has left process {pid} running; waiting for it"
        ),
    )
    with closing(held):
        watching = asyncio.create_task(_report_end(held, notify))
        try:
            code = await within_limit(running, time_limit, "the command", notify)
        finally:
            watching.cancel()
    if code == -signal.SIGINT and foreground() == os.getpgrp():
        # At Ctrl-C, a shell leaves its loop or script only if its child dies of the signal.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return shell_exit_code(code)


async def _report_end(held: Claim, notify: Notify) -> None:
    while not held.ended:
        await asyncio.sleep(_CHECK_SECONDS)
    labels = ", ".join(device.label for device in held.devices)
    notify(
        f"the reservation of {labels} has been ended, and the command runs on without one; "
        "`syncctl history` says why"
    )
