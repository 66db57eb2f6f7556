"""Holding devices for a command, and the environment that it gets."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from syncd.cli.sharing import place_reporter
from syncd.client.choice import Requirements, as_seen_here, limited_cards, own_allocation
from syncd.client.client import Client
from syncd.client.reservation import (
    DEVICE_VARIABLE,
    Reservation,
    holder_variables,
    inherited_reservations,
    require_others_hidden,
)
from syncd.errors import DeviceLost, SyncdError
from syncd.models import DeviceInfo
from syncd.opencl.ranking import accelerators_in, fits
from syncd.opencl.visibility import PinChecker
from syncd.util.durations import format_duration

# As timeout(1) exits.
_TIME_LIMIT_EXIT_CODE = 124

_LONGEST_WARNING_SECONDS = 300
_VISIBLE_ADVICE = (
    "To hold them all, choose with only `-d {all}`, and with --each add `--devices-per-line "
    "{count}`. If the command keeps to the device in SYNCCTL_DEVICE or PYOPENCL_CTX, or does not "
    "use OpenCL, add --allow-visible."
)

Notify = Callable[[str], None]


@dataclass(frozen=True)
class RunOptions:
    """Which devices commands get, and how they are reserved. Times are in seconds."""

    why: str
    needs: Requirements = field(default_factory=Requirements)
    wait: bool = True
    timeout: float | None = None
    time_limit: float | None = None
    cuda_indexes: bool = False
    allow_visible: bool = False
    per_device: int = 1
    devices_per_line: int = 1


@dataclass(frozen=True)
class Claim:
    devices: list[DeviceInfo]
    reservation: Reservation | None = None
    """None if an enclosing `syncctl run` holds them all."""

    @property
    def descriptors(self) -> list[int]:
        """A command that inherits these keeps the devices held, even if we are killed."""
        return [self.reservation.fileno()] if self.reservation else []

    @property
    def ended(self) -> bool:
        return bool(self.reservation and self.reservation.ended)

    def close(self) -> None:
        if self.reservation:
            self.reservation.close()

    async def environment(
        self, client: Client, options: RunOptions, checker: PinChecker, notify: Notify
    ) -> dict[str, str]:
        """Raises DeviceLost if a card turns out to have gone since the daemon last probed."""
        environment = dict(os.environ)
        if accelerators := accelerators_in(self.devices):
            pin = await checker.pin(accelerators)
            if not pin.complete:
                await _require_still_listed(client, accelerators)
            if not options.allow_visible:
                await require_others_hidden(client, accelerators, pin, _VISIBLE_ADVICE)
            environment = pin.environment
            for warning in pin.warnings:
                notify(warning)
        environment |= holder_variables(self.devices, os.environ)
        if not environment.get(DEVICE_VARIABLE):
            environment.pop(DEVICE_VARIABLE, None)
        return environment


async def _require_still_listed(client: Client, devices: Sequence[DeviceInfo]) -> None:
    try:
        await client.refresh()
        listed = {device.id for device in await client.devices()}
    except SyncdError:
        # The command does not need the daemon, and is warned of the missing device.
        return
    if lost := [device.label for device in devices if device.id not in listed]:
        raise DeviceLost(
            f"{', '.join(lost)} has gone from its driver's list",
            "`syncctl doctor` and `sudo dmesg` may say why.",
        )


async def already_ours(
    client: Client, listed: Sequence[DeviceInfo] | None, needs: Requirements
) -> list[DeviceInfo]:
    """Those that fit and that an enclosing `syncctl run` holds. Waiting for one would deadlock."""
    if not (inherited := inherited_reservations()):
        return []
    allocation = await own_allocation(await limited_cards(client, wait=False))
    return [
        as_seen_here(device, allocation)
        for device in listed or await client.accelerators()
        if device.holder and device.id in inherited and fits(device, needs.type, needs.min_memory)
    ]


async def claim(
    client: Client,
    listed: Sequence[DeviceInfo] | None,
    options: RunOptions,
    notify: Notify | None = None,
) -> Claim:
    """Hold the listed devices, or those that the daemon chooses. `notify` is told of any wait."""
    needs, count = options.needs, options.needs.count_among(listed)
    ours = (await already_ours(client, listed, needs))[:count]
    if len(ours) == count:
        return Claim(ours)
    ids = {device.id for device in ours}
    # What the daemon adds to our own must be of the same type.
    own_type = accelerators_in(ours)[0].type if ours and not listed else None
    reservation = await client.reserve(
        listed and [device for device in listed if device.id not in ids],
        count=count - len(ours),
        why=options.why,
        wait=options.wait,
        timeout=options.timeout,
        type=needs.type or own_type,
        min_memory=needs.min_memory,
        idle=needs.idle,
        time_limit=options.time_limit,
        on_wait=place_reporter(notify) if notify else None,
    )
    return Claim(ours + reservation.devices, reservation)


async def within_limit(
    running: Awaitable[int], limit: float | None, subject: str, notify: Notify
) -> int:
    """The exit code. Warns when a tenth of the time is left, or five minutes if that is less."""
    if not limit:
        return await running
    left = min(limit / 10, _LONGEST_WARNING_SECONDS)
    text = f"{subject} reaches its time limit in {format_duration(max(left, 1))}"
    warning = asyncio.get_running_loop().call_later(limit - left, notify, text)
    try:
        return await running
    except TimeoutError:
        notify(f"{subject} was ended at its time limit")
        return _TIME_LIMIT_EXIT_CODE
    finally:
        warning.cancel()
