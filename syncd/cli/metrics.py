"""Prometheus's metrics, and `syncctl exporter`, which serves them."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

import typer
from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from syncd.cli.connecting import SLOW_SECONDS
from syncd.cli.devices import read_usage
from syncd.cli.output import notify
from syncd.cli.top_monitor import Monitor
from syncd.client.client import Client
from syncd.errors import InvalidInput, SyncdError
from syncd.models import (
    AcceleratorInfo,
    AcceleratorUsage,
    Activity,
    DaemonInfo,
    DeviceInfo,
    Kind,
    LinkStage,
    State,
    Usage,
    Waiter,
)
from syncd.util.text import printable

_LOOPBACK = "127.0.0.1"
# Prometheus has given all of 9100 to 9999 to other exporters.
_PORT = 19795
# Between scrapes, only to find a daemon that has fallen silent, and to connect again.
_CHECK_SECONDS = 30
_ACTIVITIES: dict[str, Iterable[str]] = {
    Kind.ACCELERATOR: Activity,
    Kind.HANDHELD: (Activity.FREE, Activity.KEPT, Activity.OUT_OF_SERVICE, Activity.RESERVED),
}

_ACCELERATOR_GAUGES = {
    "memory_bytes": "Global memory.",
    "compute_units": "Compute units.",
    "clock_hz": "Highest clock rate.",
}
# Each is named after its field in the usage models.
_USAGE_GAUGES = {
    "accelerator_busy_percent": "How much of the time it is working.",
    "accelerator_memory_used_bytes": "Memory in use.",
    "accelerator_memory_free_bytes": "Free memory.",
    "accelerator_temperature_celsius": "Temperature.",
    "accelerator_power_watts": "Power draw.",
    "accelerator_in_use": "1 while someone is computing on it.",
    "handheld_battery_percent": "Charge of the main battery.",
    "handheld_on_ac": "1 while it is on mains power.",
    "handheld_storage_free_bytes": "Free main storage.",
}


async def exporter(
    listen: Annotated[
        str, typer.Option(metavar="ADDRESS", help="HOST:PORT, or only a PORT on loopback.")
    ] = f"{_LOOPBACK}:{_PORT}",
) -> None:
    """Serve the devices, their usage and the queue to Prometheus, over HTTP.

    Whoever can reach the address sees who holds and uses each device. While the daemon does not
    answer, the only metric is syncd_up, which is then 0. An unknown figure has no sample.

    Example: syncctl exporter --listen 0.0.0.0:19795
    """
    host, port = _parse_address(listen)
    monitor, registry = Monitor(None, None, _CHECK_SECONDS), CollectorRegistry()
    registry.register(_LiveMetrics(monitor, asyncio.get_running_loop()))
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(monitor.follow(notify, shared=True))
        await monitor.started.wait()
        try:
            start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            advice = "Give another address with --listen."
            raise SyncdError(f"cannot listen on {listen}: {error}", advice) from error
        notify(f"serving metrics on {f'[{host}]' if ':' in host else host}:{port}")


def reference() -> dict[str, object]:
    gauges = _Metrics([], {}, [], DaemonInfo(version="")).collect()
    terms = {f"{each.name}{{{','.join(each._labelnames)}}}": each.documentation for each in gauges}
    return {"syncctl-exporter": {"Gauges, with their labels": terms}}


def _parse_address(text: str) -> tuple[str, int]:
    with suppress(ValueError):
        address = urlsplit(f"//:{text}" if text.isdecimal() else f"//{text}")
        if address.port and not address.path:
            return address.hostname or _LOOPBACK, address.port
    raise InvalidInput(
        f"{text!r} is not an address", "Write it as 19795, 0.0.0.0:19795 or [::1]:19795."
    )


async def print_metrics(client: Client, devices: Sequence[DeviceInfo]) -> None:
    usage = await read_usage(client, devices)
    metrics = _Metrics(devices, usage, await client.queue(), await client.daemon())
    print(generate_latest(metrics).decode(), end="")


@dataclass
class _Metrics(Collector):
    devices: Sequence[DeviceInfo]
    usage: Mapping[str, Usage]
    waiters: Sequence[Waiter]
    daemon: DaemonInfo

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield _up(True)
        yield from _device_metrics(self.devices)
        yield from _usage_metrics(self.devices, self.usage)
        yield from _hold_metrics(self.devices)
        yield from _queue_metrics(self.devices, self.waiters)
        yield from _daemon_metrics(self.daemon)


class _LiveMetrics(Collector):
    """The HTTP server calls it from threads of its own."""

    def __init__(self, monitor: Monitor, loop: asyncio.AbstractEventLoop) -> None:
        self._monitor, self._loop = monitor, loop

    def describe(self) -> Iterable[GaugeMetricFamily]:
        return _Metrics([], {}, [], DaemonInfo(version="")).collect()

    def collect(self) -> Iterable[GaugeMetricFamily]:
        metrics = asyncio.run_coroutine_threadsafe(self._read(), self._loop).result()
        return metrics.collect() if metrics else [_up(False)]

    async def _read(self) -> _Metrics | None:
        """Silence does not show that a state is current, so each scrape asks the daemon."""
        client, state = self._monitor.client, self._monitor.snapshot()
        if not state.trouble:
            with suppress(SyncdError, TimeoutError):
                calls = asyncio.gather(client.list_usage(), client.queue(), client.daemon())
                live = await asyncio.wait_for(calls, SLOW_SECONDS)
                return _Metrics([row.device for row in state.rows], *live)
        return None


def _up(answers: bool) -> GaugeMetricFamily:
    return _gauge("up", "1 while the daemon answers.", "", [([], answers)])


def _gauge(
    name: str, summary: str, labels: str, samples: Sequence[tuple[Sequence[object], float]]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"syncd_{name}", summary, labels=labels.split())
    for values, value in samples:
        family.add_metric([printable(each) for each in values], value)
    return family


def _with_unknown(known: Iterable[str], *seen: str) -> list[str]:
    """The known values, then any others that a newer daemon has sent."""
    return list(dict.fromkeys([*known, *seen]))


def _device_metrics(devices: Sequence[DeviceInfo]) -> Iterator[GaugeMetricFamily]:
    kinds = _with_unknown(Kind, *(each.kind for each in devices))
    counts = [([kind], sum(each.kind == kind for each in devices)) for kind in kinds]
    yield _gauge("devices", "Connected devices.", "kind", counts)
    facts = [([d.id, d.label, d.kind, d.name, d.vendor, d.model], 1) for d in devices]
    yield _gauge("device_info", "What a device is.", "id device kind name vendor model", facts)
    states = [
        ([d.id, at], d.state == at)
        for d in devices
        for at in _with_unknown(State if d.kind == Kind.HANDHELD else (), d.state)
    ]
    yield _gauge("device_state", "1 for the state that a device is in.", "id state", states)
    held = [([d.id, d.holder.user if d.holder else ""], d.holder is not None) for d in devices]
    yield _gauge("device_reserved", "1 while a device is reserved.", "id user", held)
    accelerators = [each for each in devices if isinstance(each, AcceleratorInfo)]
    cards = [([each.id, each.type, each.pci_address, each.uuid], 1) for each in accelerators]
    yield _gauge("accelerator_info", "Which card it is.", "id type pci_address uuid", cards)
    for field, summary in _ACCELERATOR_GAUGES.items():
        values = [([each.id], getattr(each, field)) for each in accelerators]
        yield _gauge(f"accelerator_{field}", summary, "id", values)


def _usage_metrics(
    devices: Sequence[DeviceInfo], usage: Mapping[str, Usage]
) -> Iterator[GaugeMetricFamily]:
    """A figure that a device cannot give has no sample."""
    readings = [(device, usage[device.path]) for device in devices if device.path in usage]

    def samples(field: str) -> list[tuple[Sequence[object], float]]:
        values = ((device.id, getattr(reading, field, None)) for device, reading in readings)
        return [([device_id], value) for device_id, value in values if value is not None]

    yield _gauge("usage_time_seconds", "When the usage was read.", "id", samples("time"))
    activities = [
        ([device.id, activity], reading.activity == activity)
        for device, reading in readings
        if reading.activity
        for activity in _with_unknown(_ACTIVITIES.get(device.kind, ()), reading.activity)
    ]
    yield _gauge("device_activity", "1 for what a device is doing.", "id activity", activities)
    idle = [
        ([device.id, device.holder.user], max(time.time() - reading.idle_since, 0))
        for device, reading in readings
        if device.holder and reading.idle_since
    ]
    yield _gauge("accelerator_idle_seconds", "How long a held card has been idle.", "id user", idle)
    for name, summary in _USAGE_GAUGES.items():
        yield _gauge(name, summary, "id", samples(name.partition("_")[2]))
    cards = [(d, each) for d, each in readings if isinstance(each, AcceleratorUsage) and each.time]
    counts = [([d.id], len(each.processes)) for d, each in cards if each.processes is not None]
    yield _gauge("accelerator_processes", "Processes that have it open.", "id", counts)
    memory: Counter[tuple[str, str]] = Counter()
    for device, reading in cards:
        for process in reading.processes or ():
            if process.memory_bytes is not None:
                memory[device.id, process.user or ""] += process.memory_bytes
    summary = "Memory in use by a user's processes."
    yield _gauge("accelerator_user_memory_bytes", summary, "id user", list(memory.items()))


def _hold_metrics(devices: Sequence[DeviceInfo]) -> Iterator[GaugeMetricFamily]:
    holders = [([d.id, d.holder.user], d.holder) for d in devices if d.holder]
    starts = [(labels, holder.since) for labels, holder in holders if holder.since]
    yield _gauge("device_reserved_since_seconds", "When its hold began.", "id user", starts)
    ends = [(labels, holder.until) for labels, holder in holders if holder.until]
    yield _gauge("device_reserved_until_seconds", "When its hold will end.", "id user", ends)
    drained = [([d.id, d.out_of_service], bool(d.out_of_service)) for d in devices]
    yield _gauge("device_out_of_service", "1 while a device is drained.", "id why", drained)


def _queue_metrics(
    devices: Sequence[DeviceInfo], waiters: Sequence[Waiter]
) -> Iterator[GaugeMetricFamily]:
    yield _gauge("queue_length", "Requests that are waiting.", "", [([], len(waiters))])
    wanted = [([d.id], sum(d.path in each.devices for each in waiters)) for d in devices]
    yield _gauge("device_waiters", "Waiting requests that could use a device.", "id", wanted)
    ids = {device.path: device.id for device in devices}
    starts = [
        (
            [
                *(position, each.user, each.count),
                ",".join(ids[path] for path in each.devices if path in ids),
                ",".join(each.behind),
            ],
            each.since,
        )
        for position, each in enumerate(waiters, 1)
    ]
    labels = "position user count ids behind"
    yield _gauge("waiter_since_seconds", "When a waiting request was made.", labels, starts)


def _daemon_metrics(daemon: DaemonInfo) -> Iterator[GaugeMetricFamily]:
    yield _gauge("build_info", "The daemon's version.", "version", [([daemon.version], 1)])
    yield _gauge(
        "problems", "Drivers, devices and links that failed.", "", [([], len(daemon.problems))]
    )
    yield _gauge("drivers_pending", "Drivers still being probed.", "", [([], len(daemon.pending))])
    stages = [
        ([link.name, at], link.stage == at)
        for link in daemon.links
        for at in _with_unknown(LinkStage, link.stage)
    ]
    yield _gauge("link_stage", "1 for the stage that a link has reached.", "link stage", stages)
