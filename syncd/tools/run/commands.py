"""`syncctl run`: a command, or a file of them, on reserved devices."""

import os
from pathlib import Path
from typing import Annotated

import typer

from syncd.cli import sharing
from syncd.cli.connecting import connect, target
from syncd.cli.options import JsonOption
from syncd.cli.output import notify
from syncd.cli.program import passes_options_on
from syncd.errors import InvalidInput
from syncd.tools.run.claims import RunOptions
from syncd.tools.run.single import check_command, prepare, run_on

_EACH = "A file of commands"


@passes_options_on
async def run(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="What to run, after --.")
    ] = None,
    device: sharing.DevicesOption = None,
    accelerator_type: sharing.TypeOption = None,
    min_memory: sharing.MinMemoryOption = None,
    count: sharing.CountOption = None,
    no_wait: sharing.NoWaitOption = False,
    timeout: sharing.TimeoutOption = None,
    time_limit: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Warn, then end the command; exit with 124."),
    ] = None,
    why: sharing.WhyOption = None,
    cuda_indexes: Annotated[
        bool,
        typer.Option("--cuda-indexes", help="Put indexes in CUDA_VISIBLE_DEVICES, not UUIDs."),
    ] = False,
    allow_visible: sharing.AllowVisibleOption = False,
    each: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Run each line of FILE; - is stdin.", rich_help_panel=_EACH
        ),
    ] = None,
    per_device: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=64,
            help="Commands at once on a device, up to 64.",
            rich_help_panel=_EACH,
        ),
    ] = None,
    devices_per_line: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Devices for each command.", rich_help_panel=_EACH),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="For the logs, instead of FILE.logs. Needed for a pipe.",
            rich_help_panel=_EACH,
        ),
    ] = None,
    rerun: Annotated[
        bool, typer.Option("--rerun", help="Run complete commands too.", rich_help_panel=_EACH)
    ] = False,
    slurm: Annotated[
        bool,
        typer.Option(
            "--slurm",
            help="Submit them to Slurm; sbatch's options follow --.",
            rich_help_panel=_EACH,
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Reserve the best free accelerator, or a named device, and run a command on it alone.

    This is cooperative: a program that does not ask syncd can still use an accelerator.

    With --slurm, --count limits the lines that run at once, --time-limit is each line's --time, and
    --why and the options that choose, share or wait for a device are refused.

    Examples:
    syncctl run --type gpu --min-memory 16G --time-limit 4h -- python train.py
    syncctl run --each sweep.txt
    syncctl run --each sweep.txt --slurm -- --gpus=1
    """
    wait, seconds = sharing.waiting(no_wait, timeout)
    # Arguments may hold secrets, and every user can read the reason.
    program = f"--each {each.name}" if each else Path(command[0]).name if command else ""
    options = RunOptions(
        why or f"run {program}",
        sharing.requirements(device, accelerator_type, min_memory, count),
        wait,
        seconds,
        None if time_limit is None else sharing.length("--time-limit", time_limit),
        cuda_indexes,
        allow_visible,
        per_device or 1,
        devices_per_line or 1,
    )
    if target.bus:
        os.environ["SYNCCTL_BUS"] = target.bus
    if slurm and each is None:
        raise InvalidInput("--slurm works only with --each")
    local = (device, accelerator_type, min_memory, no_wait, timeout, why, cuda_indexes, per_device)
    if slurm and (any(local) or allow_visible or devices_per_line):
        raise InvalidInput(
            "with --slurm, Slurm chooses the devices and keeps the queue",
            "Give sbatch's options instead, after --, as in `--slurm -- --gpus=1`.",
        )
    if count and count < options.devices_per_line:
        raise InvalidInput("--count limits the devices in use, and is less than --devices-per-line")
    if each is not None and (slurm or not command):
        from syncd.tools.run.sweep import run_sweep

        sbatch = (command or []) if slurm else None
        await run_sweep(
            each, options, output=output, rerun=rerun, as_json=as_json, sbatch_options=sbatch
        )
    elif each is not None or not command:
        raise InvalidInput("give either a command or --each FILE", "See `syncctl run --help`.")
    elif per_device or devices_per_line or output or rerun or as_json:
        raise InvalidInput(
            "--per-device, --devices-per-line, --output, --rerun and --json work only with --each"
        )
    else:
        check_command(command)
        async with connect(shared=True) as client:
            held, environment = await prepare(client, options, notify)
        raise typer.Exit(await run_on(held, command, environment, options.time_limit, notify))


def reference() -> dict[str, object]:
    variables = {
        "SYNCCTL_DEVICE": "The device's id, if there is just one. Otherwise it is removed.",
        "SYNCCTL_RESERVED": "The ids of all that are held for the command, with commas between.",
        "SYNCCTL_DOCKER_ARGS, SYNCCTL_PODMAN_ARGS": "Options that pass the cards to a container.",
        "SYNCCTL_INHERITED": "For an inner syncctl: the variables below, as they were before.",
        "CUDA_VISIBLE_DEVICES": "The NVIDIA cards by UUID, for CUDA and OpenCL. Empty for none.",
        "CUDA_DEVICE_ORDER": "With --cuda-indexes, PCI_BUS_ID: the order in which they count.",
        "ROCR_VISIBLE_DEVICES": "The AMD GPUs, by index. Empty for none.",
        "HIP_VISIBLE_DEVICES": "With ROCm, all of those, since HIP would otherwise read CUDA's.",
        "ZE_AFFINITY_MASK": "The Intel GPUs, by index. 9999 for none.",
        "RUSTICL_ENABLE": "The cards of Mesa's rusticl, such as radeonsi:1.",
        "POCL_DEVICES": "The kind of PoCL device, or none.",
        "PYOPENCL_CTX": "The devices, for create_some_context().",
        "OCL_ICD_VENDORS": "A folder in ~/.cache/syncd/vendors with only their drivers. It stays.",
        "OCL_ICD_PLATFORM_SORT": "Always none, so that the loader keeps the platforms' order.",
    }
    return {"syncctl-run": {"Variables that the command gets": variables}}
