"""`syncd demo`, `simulate` and `simulate-accelerator`."""

import asyncio
import inspect
import os
import signal
import sys
from ipaddress import IPv4Address
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, get_args

import typer
from pydantic import ValidationError

from syncd.cli.connecting import connect
from syncd.cli.output import note, print_line
from syncd.cli.program import Command, passes_options_on
from syncd.errors import InvalidInput, ServiceUnavailable
from syncd.models import AcceleratorType
from syncd.opencl.usage.simulated import MAX_SIMULATED
from syncd.simulator.accelerators import SOCKET_VARIABLE, AcceleratorSimulator, load_descriptions
from syncd.simulator.demo import demo_environment, replay_environment
from syncd.simulator.handheld import SimulatedHandheld
from syncd.simulator.network import keep_line_up
from syncd.simulator.options import SimulatorOptions
from syncd.simulator.reports import read_report
from syncd.util.processes import shell_exit_code
from syncd.util.supervising import run_command
from syncd.util.text import parse_size

PASSWORD_VARIABLE = "SYNCD_SIMULATE_PASSWORD"
# The fields of SimulatorOptions that are options of `simulate`, and how each is shown.
_FIELDS: dict[str, Any] = {
    key: field.json_schema_extra
    for key, field in SimulatorOptions.model_fields.items()
    if field.description
}


@passes_options_on
async def demo(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="-- COMMAND", help="By default, a shell.")
    ] = None,
    gpus: Annotated[
        int, typer.Option(metavar="COUNT", min=0, max=MAX_SIMULATED, help="Add simulated GPUs.")
    ] = 0,
    accelerators: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Add simulated accelerators: see syncd-accelerators(5)."),
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(metavar="FILE.zip", help="Show a report's devices, and no others."),
    ] = None,
) -> None:
    """Run a command beside a private daemon, with two simulated handhelds.

    It lists this machine's accelerators, unless you ask for simulated ones.

    Examples:
    syncd demo -- syncctl list
    syncd demo --gpus 4
    syncd demo --replay report.zip -- syncctl list
    """
    simulated = (load_descriptions(accelerators) if accelerators else []) + [{}] * gpus
    if replay and simulated:
        raise InvalidInput("--replay cannot be used with --gpus or --accelerators")
    async with (
        replay_environment(read_report(replay), note)
        if replay
        else demo_environment(simulated, real_accelerators=not simulated)
    ) as environment:
        # The syncctl beside this syncd, even where its environment is not activated.
        programs = Path(sys.argv[0]).absolute().parent
        if (programs / "syncctl").exists() and str(programs) not in os.get_exec_path():
            environment["PATH"] = os.pathsep.join([str(programs), *os.get_exec_path()])
        if not command:
            note("This shell has a syncd of its own. Try `syncctl list`; `exit` removes it all.")
        returncode = await run_command(command or [os.environ.get("SHELL") or "sh"], environment)
    raise typer.Exit(shell_exit_code(returncode))


def _with_simulator_options(command: Command) -> Command:
    """Replace the command's `**given` with an option for each of `_FIELDS`."""
    *own, _ = inspect.signature(command).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *map(_parameter, _FIELDS)])
    return command


def _parameter(key: str) -> inspect.Parameter:
    field, shown = SimulatorOptions.model_fields[key], _FIELDS[key]
    typed: Any = str | None if shown["metavar"] in ("SIZE", "ADDRESS") else field.annotation
    default, flag = field.default, shown["flag"] or _flag(key)
    if isinstance(default, tuple | frozenset):
        typed, default = GenericAlias(list, get_args(typed)[0]), None
    option = typer.Option(
        default,
        f"{flag}/--no-{flag.removeprefix('--')}" if default is True else flag,
        help=field.description,
        metavar=shown["metavar"],
        rich_help_panel=shown["heading"],
        envvar=f"SYNCD_SIMULATE_{key.upper()}" if shown["from_environment"] else None,
    )
    return inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=typed)


def _flag(key: str) -> str:
    return "the password" if key == "password" else "--" + key.replace("_", "-")


@_with_simulator_options
async def simulate(
    folder: Annotated[Path, typer.Argument(help="The handheld's files. Made if it is missing.")],
    password_stdin: Annotated[
        bool,
        typer.Option(
            "--password-stdin",
            help=f"Lock it with the first line of stdin. Or set {PASSWORD_VARIABLE}.",
            rich_help_panel="Handheld",
        ),
    ] = False,
    cold_boot: Annotated[
        bool,
        typer.Option(
            "--cold-boot",
            help="Start as after a flat battery, with only its mounted volumes intact.",
            rich_help_panel="Trouble",
        ),
    ] = False,
    serial: Annotated[
        Path | None,
        typer.Option(
            metavar="TTY",
            help="Greet the host here, then run pppd. Needs root and --host.",
            rich_help_panel="Network",
        ),
    ] = None,
    **given: Any,
) -> None:
    """Simulate a handheld that serves FOLDER and dials in over TCP, until stopped.

    Example: syncd simulate scanner --name Scanner --capacity 64M --storage-card 2G
    """
    options = _options(given, _password(password_stdin))
    if serial and IPv4Address(options.host).is_loopback:
        raise InvalidInput("--serial needs --host, the address of the host's end of the line")

    def tell(news: str) -> None:
        note(f"{options.name}: {news}")

    handheld = SimulatedHandheld(folder, options, tell)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, handheld.suspend)
    with handheld.machine.store.locked():
        if cold_boot:
            tell(f"cold boot; what its memory held is in {handheld.machine.lose_power()}")
        async with handheld, asyncio.TaskGroup() as tasks:
            if options.unlock_on_device:
                tasks.create_task(_unlock_on_enter(handheld))
            if serial:
                tasks.create_task(keep_line_up(serial, tell))
            await handheld.wait_until_off()


def _password(from_stdin: bool) -> str | None:
    if not from_stdin:
        return os.environ.get(PASSWORD_VARIABLE) or None
    if password := sys.stdin.readline(4096).removeprefix("\ufeff").rstrip("\r\n"):
        return password
    raise InvalidInput("--password-stdin found no password on stdin")


def _options(given: dict[str, Any], password: str | None) -> SimulatorOptions:
    values = {
        key: _parse_size(key, value) if _FIELDS[key]["metavar"] == "SIZE" else value
        for key, value in given.items()
        if value is not None
    }
    try:
        return SimulatorOptions(**values, password=password)
    except ValidationError as error:
        fault = error.errors()[0]
        flag = "".join(f"{_flag(str(key))}: " for key in fault["loc"])
        raise InvalidInput(flag + fault["msg"].removeprefix("Value error, ")) from None


def _parse_size(key: str, text: str) -> int:
    try:
        return parse_size(text)
    except InvalidInput as error:
        raise InvalidInput(f"{_flag(key)}: {error.message}", error.advice) from None


async def _unlock_on_enter(handheld: SimulatedHandheld) -> None:
    """Read stdin only while the unlock screen is up, so that piped input is not lost."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    while True:
        await handheld.lock.screen_shown.wait()
        handheld.lock.screen_shown.clear()
        readable.clear()
        try:
            loop.add_reader(0, readable.set)
        except OSError:
            readable.set()  # A regular file cannot be watched, and is always ready.
        try:
            await readable.wait()
        finally:
            loop.remove_reader(0)
        if not os.read(0, 4096):
            return
        handheld.unlock()


def _option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


async def simulate_accelerator(
    device: Annotated[
        str | None, typer.Argument(help="The one to change. Without it, a new one is added.")
    ] = None,
    name: Annotated[str | None, _option("--name", "TEXT", 'Shown after "Simulated".')] = None,
    kind: Annotated[
        str | None, _option("--type", "TYPE", f"One of {', '.join(AcceleratorType)}.")
    ] = None,
    memory: Annotated[str | None, _option("--memory", "SIZE", "Its memory, such as 80G.")] = None,
    busy: Annotated[float | None, _option("--busy", "PERCENT", "Its load.")] = None,
    memory_used: Annotated[
        str | None, _option("--memory-used", "SIZE", "By default, that of its processes.")
    ] = None,
    temperature: Annotated[
        float | None, _option("--temperature", "CELSIUS", "Its temperature.")
    ] = None,
    power: Annotated[float | None, _option("--power", "WATTS", "The power that it draws.")] = None,
    processes: Annotated[
        list[str] | None,
        _option("--process", "PID:SIZE[:UID]", "A process that computes on it. Repeatable."),
    ] = None,
    reading_seconds: Annotated[
        float | None, _option("--reading-seconds", "SECONDS", "How long each reading takes.")
    ] = None,
    fault: Annotated[str | None, _option("--fault", "FAULT", "unreadable, lost or none.")] = None,
    idle: Annotated[bool, typer.Option("--idle", help="End all load and processes.")] = False,
    unplug: Annotated[bool, typer.Option("--unplug", help="Remove it.")] = False,
) -> None:
    """Inside `syncd demo`, add a simulated accelerator, change its usage, or unplug it.

    Examples:
    syncd simulate-accelerator --name H100 --memory 80G
    syncd simulate-accelerator dev3 --busy 95 --process $$:60G
    syncd simulate-accelerator dev3 --unplug
    """
    given = {
        "name": name,
        "type": kind,
        "memory": memory,
        "busy_percent": busy,
        "memory_used": memory_used,
        "temperature_celsius": temperature,
        "power_watts": power,
        "processes": [_process(text) for text in processes] if processes else None,
        "reading_seconds": reading_seconds,
        "fault": fault,
    }
    fields: dict[str, object] = {"busy_percent": 0, "memory_used": None, "processes": []}
    fields = (fields if idle else {}) | {k: v for k, v in given.items() if v is not None}
    if unplug and (fields or device is None):
        raise InvalidInput("--unplug takes a device, and no other option")
    if not (socket_path := os.environ.get(SOCKET_VARIABLE)):
        raise ServiceUnavailable(
            "accelerators are simulated only in the demo", "Run this inside `syncd demo`."
        )
    simulator = AcceleratorSimulator(Path(socket_path))
    async with connect() as client:
        if device is None:
            print_line((await client.accelerator(simulator.add(fields))).path)
        elif unplug:
            simulator.unplug((await client.accelerator(device)).id)
        else:
            simulator.change((await client.accelerator(device)).id, fields)


def _process(text: str) -> dict[str, object]:
    parts = zip(("pid", "memory", "uid"), text.split(":", 2), strict=False)
    return {key: part for key, part in parts if part}
