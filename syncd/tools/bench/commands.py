"""`syncctl bench`."""

import re
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, cast

import typer

from syncd.cli.connecting import connect
from syncd.cli.options import CsvOption, JsonOption
from syncd.cli.output import notify, print_json
from syncd.client.choice import Requirements, named_devices
from syncd.client.client import Client
from syncd.errors import DriverFailed, InvalidInput
from syncd.models import AcceleratorInfo, Kind
from syncd.opencl.children import DEFAULT_SILENCE_SECONDS
from syncd.tools.bench.output import print_figures, print_figures_csv
from syncd.tools.bench.plan import (
    LOOPING_TESTS,
    MAX_ITERATIONS,
    MAX_REPEATS,
    MIN_SIZE,
    SPACES,
    TESTS,
    WIDTHS,
    Plan,
)
from syncd.tools.bench.results import (
    DeviceResult,
    Report,
    check_comparable,
    compare,
    find_baseline,
    load_report,
)
from syncd.tools.bench.runner import benchmark
from syncd.tools.run.claims import Claim, RunOptions, claim
from syncd.util.text import parse_size

MAX_SIZES = 64

_MEMORY_TESTS = ("bandwidth", "latency")
_WIDTH_NAMES = {"float": 1} | {
    f"{stem}{width}": width for stem in ("", "float") for width in WIDTHS
}


async def bench(
    tests: Annotated[
        list[str] | None,
        typer.Argument(metavar="TEST", help=f"{', '.join(TESTS)}. All by default."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(
            "--device",
            "-d",
            envvar="SYNCCTL_DEVICE",
            metavar="DEVICES",
            help="A list such as 0,2, or all. A lone accelerator is implied.",
        ),
    ] = None,
    sizes: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="For bandwidth, latency and transfer: 64K,10M,1GiB."),
    ] = None,
    vector: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help="For bandwidth and arithmetic: widths from 1, 2, 4, 8 and 16."
        ),
    ] = None,
    repeats: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=MAX_REPEATS,
            help="Samples for each figure, up to 1,000. Default: 7, and 3 for builds.",
        ),
    ] = None,
    iterations: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=MAX_ITERATIONS,
            help="Rounds of a kernel's loop, up to 100,000; for latency, loads in a sample.",
        ),
    ] = None,
    in_global: Annotated[bool, typer.Option("--global", help="Test global memory.")] = False,
    in_local: Annotated[bool, typer.Option("--local", help="Test local memory.")] = False,
    in_private: Annotated[bool, typer.Option("--private", help="Test private memory.")] = False,
    old_file: Annotated[
        Path | None,
        typer.Option("--compare", metavar="OLD.json", help="Flag changes since that --json run."),
    ] = None,
    timeout: Annotated[
        int,
        typer.Option(metavar="SECONDS", min=1, max=86400, help="Give up on a silent driver."),
    ] = round(DEFAULT_SILENCE_SECONDS),
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Fail at once if the device is reserved.")
    ] = False,
    as_csv: CsvOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure accelerators: kernel overhead, memory, transfers, arithmetic and branching.

    With no test named, --global, --local and --private choose bandwidth and latency.

    Examples:
    syncctl bench
    syncctl bench bandwidth --global --sizes 64K,10M,1GiB
    """
    if as_csv and as_json:
        raise InvalidInput("--csv and --json cannot be used together")
    named = zip(SPACES, (in_global, in_local, in_private), strict=True)
    spaces = [space for space, wanted in named if wanted]
    plan = make_plan(tests or [], sizes, vector, spaces, repeats, iterations)
    old = load_report(old_file) if old_file else None
    if old:
        check_comparable(old, plan)
    started = datetime.now(UTC).isoformat(timespec="seconds")

    results: list[DeviceResult] = []
    async with connect() as client:
        devices = await _choose_devices(client, device)
        for each in devices:
            plan.check_fits(each)
        # An embedded daemon has no other users to exclude.
        held = Claim([])
        if not client.embedded:
            held = await claim(
                client, devices, RunOptions("syncctl bench", wait=not no_wait), notify
            )
        with closing(held):
            # One at a time, since devices share the host's processors, memory and links.
            for each in devices:
                baseline = _baseline_for(old, each, alone=len(devices) == 1) if old else None
                result = await benchmark(each, plan, silence_seconds=timeout)
                results.append(compare(baseline, result) if baseline else result)
                if not (as_csv or as_json):
                    print_figures(results[-1], baseline, first=len(results) == 1)
    if as_json:
        print_json(Report(started=started, iterations=iterations, devices=results))
    elif as_csv:
        print_figures_csv(results)
    _fail_for_errors(devices, results)


async def _choose_devices(client: Client, query: str | None) -> list[AcceleratorInfo]:
    if query and Requirements(query).names_devices:
        named = await named_devices(client, query, Kind.ACCELERATOR)
        return cast(list[AcceleratorInfo], named)
    # If `all` finds none, asking for the only accelerator raises the usual error.
    return (await client.accelerators() if query else []) or [await client.accelerator()]


def _baseline_for(old: Report, device: AcceleratorInfo, *, alone: bool) -> DeviceResult | None:
    baseline = find_baseline(old, device, alone=alone)
    if baseline is None:
        notify(f"the old report has no figures for {device.label} ({device.name})")
    return baseline


def _fail_for_errors(devices: Sequence[AcceleratorInfo], results: Sequence[DeviceResult]) -> None:
    failures = [
        f"{device.label} ({device.name}): {result.error}"
        for device, result in zip(devices, results, strict=True)
        if result.error
    ]
    notify(*failures[:-1])
    if failures:
        advice = "Name the other tests to run them alone; `syncctl doctor` checks drivers."
        if "Final linking of kernel" in failures[-1]:
            advice = "PoCL links kernels with a C toolchain (Debian: `apt install gcc libc6-dev`)."
        raise DriverFailed(failures[-1], advice)


def make_plan(
    tests: Sequence[str],
    sizes: str | None,
    vector: str | None,
    spaces: Sequence[str],
    repeats: int | None,
    iterations: int | None,
) -> Plan:
    plan = Plan(
        tests=_parse_tests(tests) if tests else _MEMORY_TESTS if spaces else TESTS,
        sizes=() if sizes is None else parse_sizes(sizes),
        widths=() if vector is None else parse_widths(vector),
        spaces=tuple(spaces),
        repeats=repeats,
        iterations=iterations,
    )
    _refuse_idle_options(plan)
    return plan


def parse_sizes(text: str) -> tuple[int, ...]:
    """Split sizes at commas or spaces, but not at the space in `64 K`."""
    parts = [part for part in re.split(r",|\s(?=[0-9])", text) if part.strip()]
    sizes = sorted({parse_size(part.strip()) for part in parts or [text]})
    if sizes[0] < MIN_SIZE:
        raise InvalidInput(
            f"a size of {sizes[0]} bytes is too small to measure; the least is {MIN_SIZE}",
            "Give each size its own unit, as in 64K,128K.",
        )
    if len(sizes) > MAX_SIZES:
        raise InvalidInput(f"--sizes lists {len(sizes)} sizes, and the limit is {MAX_SIZES}")
    return tuple(sizes)


def parse_widths(text: str) -> tuple[int, ...]:
    names = _words(text)
    for name in names:
        if name not in _WIDTH_NAMES:
            raise InvalidInput(f"{name!r} is not a vector width", "Choose from 1, 2, 4, 8 and 16.")
    return tuple(sorted({_WIDTH_NAMES[name] for name in names}))


def _refuse_idle_options(plan: Plan) -> None:
    """Refuse an option that no chosen test uses, since the figures would be misleading."""
    for option, given, tests in (
        ("--sizes", plan.sizes, (*_MEMORY_TESTS, "transfer")),
        ("--vector", plan.widths, ("bandwidth", "arithmetic")),
        ("--iterations", plan.iterations, LOOPING_TESTS),
        *((f"--{space}", True, _MEMORY_TESTS) for space in plan.spaces),
    ):
        if given and set(tests).isdisjoint(plan.tests):
            raise InvalidInput(
                f"{option} has no effect on {' or '.join(plan.tests)}",
                f"Leave it out, or name one of its tests: {', '.join(tests)}.",
            )


def _parse_tests(arguments: Sequence[str]) -> tuple[str, ...]:
    names = _words(" ".join(arguments))
    for name in names:
        if name not in TESTS:
            raise InvalidInput(
                f"there is no test named {name!r}", f"Choose from {', '.join(TESTS)}."
            )
    return tuple(dict.fromkeys(names))


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split() or [text]
