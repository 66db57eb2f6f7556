"""How a command reaches the daemon, or those of several hosts."""

import asyncio
import itertools
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from syncd.cli.output import note_advice, notify
from syncd.cli.program import first_error
from syncd.client.client import Client
from syncd.client.connection import shared_daemon_expected, ssh_may_prompt
from syncd.errors import DeviceLost, MalformedReply, ServiceUnavailable, SyncdError
from syncd.selection import matching
from syncd.system.debian import install_command

if TYPE_CHECKING:
    from syncd.handheld.device import Handheld

# None is this machine.
Host = str | None
Answer = TypeVar("Answer")

# A host that has not answered for this long is called slow.
SLOW_SECONDS = 3.0
BUSY_SECONDS = 20.0
_RETRY_SECONDS = 0.25
_BUSY_ADVICE = (
    "It may serve only one session at a time: repeat this when the other command or the mount"
    " is done. If nothing else is using it, dock it again."
)


@dataclass
class Target:
    """The daemons that the program's own options name. Only several hosts are named in output."""

    bus: str | None = None
    hosts: tuple[Host, ...] = (None,)
    timeout: float = 10
    # A command that is being recorded has a client that notes the handhelds that it meets.
    new_client: Callable[..., Client] = Client

    @property
    def several(self) -> bool:
        return len(self.hosts) > 1


target = Target()


def host_cell(host: Host) -> list[str]:
    """The start of a table's row or header."""
    return [str(host)] if target.several else []


def host_key(host: Host) -> dict[str, Any]:
    """The start of a JSON object."""
    return {"host": host} if target.several else {}


def about(host: Host, message: str) -> str:
    return ": ".join([*host_cell(host), message])


@asynccontextmanager
async def connect(host: Host = None, *, shared: bool = False) -> AsyncIterator[Client]:
    """Reach the daemon. Where none is installed, run one for this command, unless `shared`."""
    host = host or target.hosts[0]
    embedded = host is None and not await shared_daemon_expected(target.bus, target.timeout)
    if embedded and shared:
        raise ServiceUnavailable(
            "this command needs the shared daemon, and syncd is not installed as a service",
            f"Install it with `{install_command()}`, or try the command inside `syncd demo`.",
        )
    if embedded:
        notify("syncd is not installed as a service; running it for this command only")
    if target.several:
        # Several prompts would fight for the terminal, and each would hold up the other hosts.
        ssh_may_prompt.set(False)
    async with target.new_client(
        target.bus, target.timeout, host=host, embedded=embedded
    ) as client:
        yield client


async def ask_hosts(
    ask: Callable[[Client, Host], Awaitable[Answer]],
    show: Callable[[dict[Host, Answer]], object],
    *,
    one_document: bool,
    shared: bool = False,
) -> None:
    """Ask all hosts at once, show their answers in the order given, and fail if any host did.

    A slow host's answer is shown by a later call of `show`, unless all must be in `one_document`.
    """
    answers: dict[Host, Answer] = {}
    failures: list[SyncdError] = []

    async def ask_one(host: Host) -> None:
        try:
            async with connect(host, shared=shared) as client:
                answers[host] = await ask(client, host)
        except Exception as error:
            if not target.several:
                raise
            # Whatever one host sends, it must not end the view of the others.
            if not isinstance(cause := first_error(error), SyncdError):
                cause = MalformedReply(f"cannot read it: {cause!r}")
            failures.append(cause)
            notify(about(host, cause.message))

    def show_answers() -> None:
        if answers:
            show({host: answers.pop(host) for host in target.hosts if host in answers})
            sys.stdout.flush()

    async with asyncio.TaskGroup() as group:
        pending = {group.create_task(ask_one(host), name=host) for host in target.hosts}
        if target.several:
            _, pending = await asyncio.wait(pending, timeout=SLOW_SECONDS)
            notify(*sorted(f"{task.get_name()} is slow; waiting for it" for task in pending))
        while pending and not one_document:
            show_answers()
            _, pending = await asyncio.wait(pending, timeout=SLOW_SECONDS)
    show_answers()
    if failures:
        note_advice(failure.advice for failure in failures)
        raise typer.Exit(failures[0].exit_code)


@asynccontextmanager
async def open_handheld(device: str | None, *, dry_run: bool = False) -> AsyncIterator["Handheld"]:
    async with connect() as client, use_handheld(client, device, dry_run=dry_run) as handheld:
        yield handheld


@asynccontextmanager
async def use_handheld(
    client: Client, device: str | None, *, dry_run: bool = False
) -> AsyncIterator["Handheld"]:
    info = await client.handheld(device)
    if not matching([info], device):
        notify(f"using {info.label} ({info.name})")
    deadline = time.monotonic() + BUSY_SECONDS
    for attempt in itertools.count():
        async with client.open_handheld(info) as handheld:
            try:
                # A handheld that serves one session at a time hangs up on a second one here.
                await (handheld.files.listdir() if dry_run else recover(handheld))
            except DeviceLost as loss:
                await asyncio.sleep(_RETRY_SECONDS)
                if info.path not in [docked.path for docked in await client.devices()]:
                    raise
                if time.monotonic() > deadline:
                    raise DeviceLost(loss.message, _BUSY_ADVICE) from loss
            else:
                yield handheld
                return
        if attempt == 0:
            notify(f"{info.name} seems busy; waiting up to {BUSY_SECONDS:g} seconds")


async def recover(handheld: "Handheld") -> None:
    for path in await handheld.recover():
        notify(f"put back {path}, which an interrupted collect had renamed")
