"""`syncctl report`."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from syncd.cli.connecting import connect, target
from syncd.cli.output import notify, print_line, print_table
from syncd.cli.recording import recording, save
from syncd.client.client import Client
from syncd.errors import AccessDenied, DeviceLost, MalformedReply, SyncdError, Unreachable
from syncd.handheld.self_test import ACCEPTED, SelfTest
from syncd.handheld.session import Session
from syncd.models import AcceleratorInfo, Generation, HandheldInfo, Problem
from syncd.simulator.options import Quirk
from syncd.simulator.pseudonyms import Pseudonyms
from syncd.simulator.recording import Recorder, is_same_unit
from syncd.simulator.reports import MAX_FAILED_DIALS, RecordedHandheld
from syncd.system.doctor.examination import examine
from syncd.system.doctor.findings import Finding
from syncd.system.doctor.machine import Machine
from syncd.tools.report.accelerators import record_accelerators
from syncd.wince.handshake import has_zero_text_offset

REDOCK_SECONDS = 30

_PAUSE_SECONDS = 0.25
_ALSO_HOLDS = (
    "It also holds each accelerator's properties and readings, with PCI addresses and process ids,"
    " the numbers in any failed handshake, and the codes of the doctor's findings and the daemon's"
    " problems, with the drivers, devices and system errors that they name."
)
_LEFTOVER_ADVICE = "Dock it and run this again, or remove them on the handheld."

Told = TypeVar("Told", Finding, Problem)


async def report(
    file: Annotated[Path, typer.Argument(metavar="FILE.zip", help="The file to write.")],
    device: Annotated[
        str | None,
        typer.Option("--device", "-d", metavar="DEVICE", help="Only this one. By default, all."),
    ] = None,
) -> None:
    """Save what a maintainer needs in order to mend a fault without your hardware.

    It tries each call on a handheld, in a scratch folder and key that it removes. It never sets the
    clock, installs or tries a password. The file is safe to attach to a public report.

    Example: syncctl report report.zip
    """
    parts: dict[str, Any] = {}
    gaps: list[SyncdError] = []
    with recording(file) as recorder:
        pseudonyms, leftovers = recorder.pseudonyms, list[str]()
        try:
            async with connect() as client:
                chosen = (
                    [await client.device(device)] if device else await client.devices(full=True)
                )
                for info in chosen:
                    if isinstance(info, HandheldInfo) and isinstance(info.generation, Generation):
                        leftovers += await _test(client, info, recorder, gaps)
                cards = [info for info in chosen if isinstance(info, AcceleratorInfo)]
                parts["accelerators"] = await record_accelerators(cards, pseudonyms)
                problems = (await client.daemon()).problems
        except (Unreachable, AccessDenied, MalformedReply) as error:
            notify(f"{error.message}; the report has only what the doctor finds")
            problems = []
            gaps.append(error)
    examined = await examine(target.bus, target.timeout, Machine())
    parts["findings"] = [_public(each, pseudonyms) for each in examined.findings]
    parts["problems"] = [_public(each, pseudonyms) for each in problems]
    failed_dials = [link.failed_dial for link in examined.links if link.failed_dial]
    parts["failed_dials"] = failed_dials[:MAX_FAILED_DIALS]
    recorder.versions |= {
        "daemon": examined.daemon_version or "",
        "kernel": pseudonyms.in_name(examined.kernel),
        "distribution": examined.distribution,
    }
    save(file, recorder.report("syncctl report").model_copy(update=parts), _ALSO_HOLDS)
    if leftovers:
        raise SyncdError(f"could not remove {', '.join(leftovers)}", _LEFTOVER_ADVICE)
    if gaps:
        raise typer.Exit(gaps[0].exit_code)


def _public(told: Told, pseudonyms: Pseudonyms) -> Told:
    """A remedy follows from the code, and is left out."""
    texts = told.model_dump(include={"message", "subject", "source"})
    public = {field: pseudonyms.in_message(text) for field, text in texts.items()}
    return told.model_copy(update=public | ({"remedy": ""} if isinstance(told, Finding) else {}))


async def _test(
    client: Client, info: HandheldInfo, recorder: Recorder, gaps: list[SyncdError]
) -> list[str]:
    """Run the self-test and print its table. Returns what is left on the handheld."""
    recorded, test = await recorder.meet(client, info), None
    others = {each.id for each in await client.devices()} - {info.id}
    async with AsyncExitStack() as sessions:
        has_gone = False

        async def reopen() -> Session:
            nonlocal has_gone
            try:
                async with asyncio.timeout(0 if has_gone else REDOCK_SECONDS):
                    await asyncio.sleep(_PAUSE_SECONDS)
                    docked = await _once_docked(client, info, others)
            except TimeoutError:
                has_gone = True
                raise DeviceLost(f"{info.name} did not dock again") from None
            return (await sessions.enter_async_context(client.open_handheld(docked))).session

        try:
            handheld = await sessions.enter_async_context(client.open_handheld(info))
            test = SelfTest(handheld.session, reopen)
            await test.run()
        except SyncdError as error:
            notify(f"{info.label} is not fully tested: {error.message}. {error.advice}")
            gaps.append(error)
            # The message may name whoever has reserved it.
            recorded.checks["OpenSession"] = f"failed: {type(error).__name__}"
        except asyncio.CancelledError:
            if test and test.leftovers:
                notify(f"could not remove {', '.join(test.leftovers)}. {_LEFTOVER_ADVICE}")
            raise
    if test:
        recorded.checks |= test.checks
        recorded.quirks |= test.quirks
    if recorded.generation is Generation.LEGACY and not recorded.handshake_is_rebuilt:
        packet = bytes.fromhex(recorded.handshake)
        recorded.quirks[Quirk.ZERO_TEXT_OFFSET] = has_zero_text_offset(packet)
    _print_results(info, recorded)
    return [f"{name} from {info.name}" for name in (test.leftovers if test else ())]


async def _once_docked(client: Client, info: HandheldInfo, others: set[str]) -> HandheldInfo:
    async with aclosing(client.events()) as events:
        while True:
            event = await anext(events)
            if event.event == "synced":
                notify(f"{info.name} has gone; waiting {REDOCK_SECONDS} s for it to dock again")
            found = event.device if event.event != "removed" else None
            if (
                isinstance(found, HandheldInfo)
                and found.id not in others
                and is_same_unit(found, info)
            ):
                return found


def _print_results(info: HandheldInfo, recorded: RecordedHandheld) -> None:
    print_line(f"{info.label}: {info.name} ({info.model}, {info.generation}, {info.state})")
    print_table(["CALL", "RESULT"], sorted(recorded.checks.items()))
    print_line(f'"{ACCEPTED}" means that it gave a proper reply, whose truth was not checked.')
    print_line()
    words = {True: "yes", False: "no", None: "not tested"}
    print_table(["QUIRK", "PRESENT"], [(each, words[recorded.quirks.get(each)]) for each in Quirk])
    print_line()
