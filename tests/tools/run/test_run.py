"""`syncctl run` with one command."""

import json
import os
import signal

import pytest

from tests.support.accelerators import until_holders
from tests.support.daemons import PROGRAMS
from tests.support.drivers import device_names

SYNCCTL = PROGRAMS / "syncctl"
UNTIL_A_LINE = ("--", "sh", "-c", "echo $$; read line; exit 42")


@pytest.mark.parametrize("limit", [(), ("--time-limit", "1h")])
async def test_a_script_needs_no_interpreter_line(machine, syncctl, tmp_path, limit):
    program = tmp_path / "my job"
    program.write_text('echo "$1"; exit 42\n')
    program.chmod(0o755)
    ran = await syncctl("run", *limit, "--", program, "a $b", check=False)
    assert (ran.code, ran.out) == (42, "a $b\n")
    program.write_bytes(b"\x7fELF" + bytes(60))
    assert (await syncctl("run", *limit, "--", program, check=False)).code == 126


async def test_the_command_sees_only_the_best_free_device(machine, client, syncctl):
    async def seen(*options):
        result = await syncctl("run", *options, "--", "clinfo", "-l")
        assert not result.err
        await until_holders(client, held)
        return device_names(result.out)

    held = []
    assert await seen() == ["Large"]
    assert await seen("--count", "2") == ["Small", "Large"]
    with await client.reserve(["dev1"]):
        held = ["dev1"]
        assert await seen() == ["Small"]
        with await client.reserve(["dev0"]):
            held = ["dev0", "dev1"]
            assert (await syncctl("run", "--no-wait", "true", check=False)).code == 6
            assert await seen("--type", "cpu") == ["Processor"]


async def test_a_device_named_in_the_shell_is_not_passed_on_with_others(machine, syncctl):
    script = 'echo "${SYNCCTL_DEVICE-unset}"'
    result = await syncctl("run", "-d", "0,1", "sh", "-c", script, env={"SYNCCTL_DEVICE": "2"})
    assert result.out == "unset\n"


async def test_callers_wait_their_turn_or_fail_at_once(machine, client, syncctl, start_run):
    first = await start_run("-d", "1", "--why", "training", *UNTIL_A_LINE)
    await first.stdout.readline()
    refused = await syncctl("run", "-d", "large", "--no-wait", "true", check=False)
    assert refused.code == 6
    assert f"pid {first.pid}: training" in refused.err

    second = await start_run("--type", "GPU", "--min-memory", "16G", "echo", "-n", "my turn")
    assert (await second.stderr.readline()).endswith(b"; waiting\n")
    await first.communicate(b"\n")
    assert first.returncode == 42
    assert (await second.communicate(), second.returncode) == ((b"my turn", b""), 0)


async def test_a_signal_reaches_the_command(machine, client, start_run, tmp_path):
    running = await start_run(*UNTIL_A_LINE)
    await running.stdout.readline()
    running.terminate()
    assert await running.wait() == 128 + signal.SIGTERM
    await until_holders(client, [])
    assert not list(tmp_path.glob("syncctl-*"))


async def test_the_device_is_held_for_as_long_as_the_command_lives(machine, client, start_run):
    running = await start_run("--", "sh", "-c", "echo $$; exec sleep 170")
    command = int(await running.stdout.readline())
    try:
        running.kill()
        await client.refresh()
        assert (await client.device("dev1")).holder.why == "run sh"
    finally:
        os.kill(command, signal.SIGKILL)
    await until_holders(client, [])


async def test_a_nested_run_uses_the_device_that_is_held_for_it(machine, syncctl):
    inner = (SYNCCTL, "run", "--no-wait", "--type", "gpu", "--", "clinfo", "-l")
    assert device_names((await syncctl("run", "-d", "0", "--", *inner)).out) == ["Small"]


async def test_a_handheld_is_passed_on_to_the_commands_own_calls(dock, bus, syncctl, tmp_path):
    await dock()
    unit = await dock("legacy")
    script = f'{SYNCCTL} run --no-wait true && {SYNCCTL} info --json "$SYNCCTL_DEVICE"'
    result = await syncctl(
        *("--bus", bus.address, "run", "-d", unit.info.path, "--", "sh", "-c", script),
        env={"DBUS_SYSTEM_BUS_ADDRESS": f"unix:path={tmp_path}/none"},
    )
    info = json.loads(result.out)
    assert (info["path"], info["holder"]["why"]) == (unit.info.path, "run sh")


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ((), 2, "either a command or --each"),
        (("--rerun", "true"), 2, "only with --each"),
        (("--min-memory", "lots", "true"), 2, "not a size"),
        (("no-such-program",), 127, "command not found"),
        (("./no-such-program",), 127, "command not found"),
        ((__file__,), 126, "not an executable file"),
        (("--each", "-"), 2, "--output"),
    ],
)
async def test_mistakes_are_caught_before_the_daemon_is_asked(syncctl, arguments, code, cause):
    result = await syncctl("run", *arguments, check=False)
    assert result.code == code
    assert cause in result.err
