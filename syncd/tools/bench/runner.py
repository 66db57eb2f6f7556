"""Benchmark one device in a child, and collect what it sends."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from syncd.cli.output import note
from syncd.models import AcceleratorInfo
from syncd.opencl.children import DEFAULT_SILENCE_SECONDS, work_on_device
from syncd.tools.bench.plan import Plan
from syncd.tools.bench.results import DeviceResult, Figure


async def benchmark(
    device: AcceleratorInfo, plan: Plan, *, silence_seconds: float = DEFAULT_SILENCE_SECONDS
) -> DeviceResult:
    """A driver failure is returned in the result. Each test is announced on stderr."""
    figures: list[Figure] = []
    skipped: list[str] = []
    test = ""

    def take(message: Mapping[str, Any]) -> None:
        nonlocal test
        if "test" in message:
            test = message["test"]
            note(f"{device.label}: {test} ({plan.tests.index(test) + 1}/{len(plan.tests)})")
        elif "figure" in message:
            figures.append(Figure.from_samples(test=test, **message["figure"]))
        elif "skipped" in message:
            skipped.append(message["skipped"])

    started = time.monotonic()
    outcome = await work_on_device(
        "syncd.tools.bench.worker",
        device,
        {"plan": asdict(plan)},
        silence_seconds=silence_seconds,
        on_message=take,
    )
    doing = f"the {test} test" if test else "opening the device"
    return DeviceResult(
        **device.model_dump(include={"path", "id", "name", "platform", "driver"}),
        seconds=round(time.monotonic() - started, 3),
        error=f"{doing} {outcome.describe()}" if outcome.failure else None,
        skipped=skipped,
        figures=figures,
    )
