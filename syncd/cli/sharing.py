"""`syncctl reserve`, `release`, `queue`, `drain` and `undrain`, and options that `run` shares."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated

import typer

from syncd.cli.connecting import Host, ask_hosts, connect, host_cell, host_key, target
from syncd.cli.device_text import (
    WAITER_HEADER,
    describe_holder,
    describe_sharing,
    holder_age,
    note_problems,
    waiter_row,
)
from syncd.cli.options import JsonOption
from syncd.cli.output import notify, print_json, print_line, print_result, print_table
from syncd.client.choice import EVERY_DEVICE, Requirements, lost_cards, named_devices
from syncd.client.client import Client
from syncd.client.reservation import (
    DEVICE_VARIABLE,
    RESERVED_VARIABLE,
    holder_variables,
    require_others_hidden,
)
from syncd.errors import InvalidInput, NoSuchDevice
from syncd.models import AcceleratorType, DeviceInfo, Kind, Waiter
from syncd.opencl.pinning import pin_variables
from syncd.opencl.ranking import accelerators_in
from syncd.util.durations import format_duration, format_time, parse_duration
from syncd.util.text import parse_size

_VISIBLE_ADVICE = (
    "To hold them all, run `syncctl release -d {held}`, and reserve with `-d {all}`. If your "
    "programs keep to the device in SYNCCTL_DEVICE or PYOPENCL_CTX, reserve again with "
    "`-d {held} --allow-visible`."
)

# A host's waiters, and a row for each of its devices that is taken.
_QueueAnswer = tuple[list[Waiter], list[list[str]]]

DevicesOption = Annotated[
    str | None,
    typer.Option("--device", "-d", metavar="DEVICE", help="A device, a list such as 0,2, or all."),
]
TypeOption = Annotated[
    AcceleratorType | None,
    typer.Option(
        "--type",
        metavar="TYPE",
        case_sensitive=False,
        help="Only a gpu, accelerator, cpu or custom device.",
    ),
]
MinMemoryOption = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Wait for this much free memory: 16G is 16 GiB.")
]
CountOption = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="How many devices to take.")
]
NoWaitOption = Annotated[
    bool, typer.Option("--no-wait", help="Exit with 6 instead of waiting for a device.")
]
TimeoutOption = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Exit with 6 after waiting this long: 90s, 30m, 4h."),
]
WhyOption = Annotated[
    str | None, typer.Option(metavar="TEXT", help="The reason that other users see.")
]
AllowVisibleOption = Annotated[
    bool, typer.Option("--allow-visible", help="Go on if a driver cannot hide the other cards.")
]
_DevicesArgument = Annotated[
    list[str], typer.Argument(metavar="DEVICE", help="Devices, a list such as 0,2, or all.")
]


async def reserve(
    duration: Annotated[
        str, typer.Option("--for", metavar="DURATION", help="How long to hold it: 30m, 4h, 2d.")
    ],
    device: DevicesOption = None,
    of_type: TypeOption = None,
    min_memory: MinMemoryOption = None,
    count: CountOption = None,
    no_wait: NoWaitOption = False,
    timeout: TimeoutOption = None,
    why: WhyOption = None,
    env: Annotated[
        bool, typer.Option("--env", help="Print export lines that point a shell at it, for eval.")
    ] = False,
    allow_visible: AllowVisibleOption = False,
    as_json: JsonOption = False,
) -> None:
    """Hold the best free accelerator, or a named device, for a time, with no command.

    The hold outlasts logout and a reboot, and ends by itself or by `syncctl release`. Your own
    `syncctl run` uses the device without waiting. Reserve it again with -d to move the end.

    This is cooperative: a program that does not ask syncd can still use an accelerator.

    Examples:
    syncctl reserve --type gpu --for 4h --why "debugging the loader"
    eval "$(syncctl reserve --for 4h --env)"
    """
    if env and as_json:
        raise InvalidInput("give only one of --env and --json")
    seconds, (wait, limit) = length("--for", duration), waiting(no_wait, timeout)
    needs = requirements(device, of_type, min_memory, count)
    async with connect(shared=True) as client:
        listed = await needs.listed(client)
        # Only -d shortens a hold, although SYNCCTL_DEVICE names a device too.
        long_enough = listed and not device and min(map(_seconds_left, listed)) >= seconds
        held = (
            listed
            if listed and long_enough
            else await client.reserve_for(
                seconds,
                listed,
                count=needs.count_among(listed),
                why=why or "",
                wait=wait,
                timeout=limit,
                type=needs.type,
                min_memory=needs.min_memory,
                idle=needs.idle,
                on_wait=place_reporter(notify),
            )
        )
        if (holder := held[0].holder) and holder.idle_release:
            from syncd.cli.idle_warning import start_watching

            idle = format_duration(holder.idle_release)
            notify(f"this machine ends a hold that has been idle for {idle} while someone waits")
            start_watching(held, target.bus)
        if env:
            notify(*map(_describe_hold, held))
            if not allow_visible:
                await require_others_hidden(client, held, None, _VISIBLE_ADVICE)
            _print_exports(held)
        else:
            summaries = [each.model_dump(include=set(DeviceInfo.model_fields)) for each in held]
            print_result(summaries, map(_describe_hold, held), as_json)


def _seconds_left(device: DeviceInfo) -> float:
    holder = device.holder
    is_own = holder and holder.uid == os.geteuid() and not holder.pid
    return (holder.until or 0) - time.time() if holder and is_own else 0


def _print_exports(held: Sequence[DeviceInfo]) -> None:
    variables = holder_variables(held, os.environ)
    # With this one, a `run` in that shell would not ask the daemon, even after the hold has ended.
    del variables[RESERVED_VARIABLE]
    if cards := accelerators_in(held):
        variables |= pin_variables(cards, os.environ)
    # A terminal gets text, and a shell the exact values.
    write = print_line if sys.stdout.isatty() else print
    for name, value in variables.items():
        write(f"export {shlex.quote(name)}={shlex.quote(value)}")


def _describe_hold(device: DeviceInfo) -> str:
    until = device.holder and device.holder.until
    end = f" until {format_time(until)}" if until else ""
    return f"{device.label} ({device.name}) is reserved for you{end}"


async def release(
    device: DevicesOption = None,
    force: Annotated[
        bool, typer.Option("--force", help="End another user's too. For administrators.")
    ] = False,
    waiter: Annotated[
        int | None,
        typer.Option(metavar="PID", help="Cancel this process's request in the queue instead."),
    ] = None,
) -> None:
    """End the reservation of a device, or else all that you made with `syncctl reserve`.

    This is cooperative: no process is stopped. A card that is still busy afterwards counts as in
    use without a reservation, and `syncctl run` passes it over.

    Examples:
    syncctl release
    sudo syncctl release -d 2 --force
    sudo syncctl release --waiter 24011
    """
    if waiter is not None:
        if device is not None:
            raise InvalidInput("give only one of -d and --waiter")
        async with connect(shared=True) as client:
            await client.cancel_waiter(waiter)
        print_line(f"cancelled the request of pid {waiter}")
        return
    if device is not None and not device.strip():
        raise InvalidInput("-d needs a device")
    async with connect(shared=True) as client:
        queries = await _ids(client, device) if device else []
        ended = await client.release(queries, force=force) if queries or not device else []
        connected = {each.id: each for each in await client.devices()}
    for device_id in ended:
        found = connected.get(device_id)
        now = (
            f"; it is now held by {describe_holder(found.holder)}" if found and found.holder else ""
        )
        print_line(f"released {found.label if found else device_id}{now}")
    if device and not ended:
        labels = ", ".join(connected[each].label for each in queries if each in connected)
        notify(f"there is no reservation of {labels or 'any accelerator'}")
    elif not ended:
        notify("you hold nothing by `syncctl reserve`; to end a command's reservation, give -d")


async def drain(
    devices: _DevicesArgument,
    why: Annotated[str, typer.Option(metavar="TEXT", help="The reason, which every user sees.")],
) -> None:
    """Take devices out of service, until `syncctl undrain`. For administrators.

    Nobody is granted them, even after a reboot. This is cooperative: a holder keeps its device,
    and no process is stopped.

    Example: sudo syncctl drain 2 3 --why "fan failing"
    """
    async with connect(shared=True) as client:
        # Every name is looked up first, so that a misspelt one drains nothing.
        for found in [await client.device(each) for each in await _ids(client, *devices)]:
            await client.drain(found, why)
            print_line(f"{found.label} ({found.name}) is out of service")
            if found.holder:
                notify(f"{found.label} is still held by {describe_holder(found.holder)}")


async def undrain(devices: _DevicesArgument) -> None:
    """Put devices back in service. For administrators. Name an absent one by its id.

    Example: sudo syncctl undrain 2 3
    """
    async with connect(shared=True) as client:
        for device in await _ids(client, *devices):
            was_drained = await client.undrain(device)
            # A drained device need not be connected.
            with suppress(NoSuchDevice):
                found = await client.device(device)
                device = f"{found.label} ({found.name})"
            print_line(f"{device} {'is back' if was_drained else 'was'} in service")


async def _ids(client: Client, *arguments: str) -> list[str]:
    ids: list[str] = []
    for names in arguments:
        if names.strip().lower() == EVERY_DEVICE:
            ids += [each.id for each in await client.devices(Kind.ACCELERATOR)]
            continue
        try:
            ids += [each.id for each in await named_devices(client, names)]
        except NoSuchDevice:
            # The daemon also knows the id of a device that is held or drained, but unplugged.
            for name in names.split(","):
                ids += [each.source for each in await lost_cards(client, name)] or [name]
    return list(dict.fromkeys(ids))


async def queue(as_json: JsonOption = False) -> None:
    """Show who waits for a device, for what, since when and behind whom, and who holds what.

    A place counts only the earlier requests that want one of the same devices.

    Example: syncctl queue
    """

    async def ask(client: Client, host: Host) -> _QueueAnswer:
        waiters, devices = await client.queue(), await client.devices()
        cards = [each for each in devices if each.holder and each.kind == Kind.ACCELERATOR]
        usage = await client.list_usage(cards) if cards and not as_json else {}
        # A lost card has no row, although its hold lasts.
        note_problems(await lost_cards(client), None, host)
        return waiters, [
            [*host_cell(host), each.label, holder_age(each.holder), sharing]
            for each in devices
            if (sharing := describe_sharing(each, usage.get(each.path)))
        ]

    def show(answers: Mapping[Host, _QueueAnswer]) -> None:
        queued = [(host, each) for host, (waiters, _) in answers.items() for each in waiters]
        if as_json:
            print_json([host_key(host) | each.model_dump() for host, each in queued])
            return
        first = host_cell("HOST")
        if taken := [row for _, rows in answers.values() for row in rows]:
            print_table([*first, "DEVICE", "FOR", "HELD BY"], taken)
            print_line()
        if queued:
            rows = ([*host_cell(host), *waiter_row(each)] for host, each in queued)
            print_table([*first, *WAITER_HEADER], rows, right=(len(first), len(first) + 2))
        else:
            where = f" on {', '.join(map(str, answers))}" if target.several else ""
            print_line(f"Nobody is waiting{where}.")

    await ask_hosts(ask, show, one_document=as_json, shared=True)


def requirements(
    device: str | None, of_type: AcceleratorType | None, min_memory: str | None, count: int | None
) -> Requirements:
    if not (device or of_type or min_memory or count):
        device = os.environ.get(DEVICE_VARIABLE)
    memory = 0 if min_memory is None else parse_size(min_memory)
    return Requirements(device or None, of_type, memory, count)


def waiting(no_wait: bool, timeout: str | None) -> tuple[bool, float | None]:
    """Whether to wait, and for how many seconds at most."""
    if no_wait and timeout is not None:
        raise InvalidInput("--no-wait and --timeout cannot be used together")
    seconds = None if timeout is None else parse_duration(timeout)
    return not no_wait and seconds != 0, seconds or None


def length(option: str, text: str) -> float:
    if not (seconds := parse_duration(text)):
        raise InvalidInput(f"{option} must be more than 0")
    return seconds


def place_reporter(notify: Callable[[str], object]) -> Callable[[Waiter | None], None]:
    def report(waiter: Waiter | None) -> None:
        if waiter is None:
            notify("the daemon has stopped; waiting for it, to keep the place in the queue")
        else:
            notify(f"{waiter.reason}; at place {waiter.place} in the queue; waiting")

    return report
