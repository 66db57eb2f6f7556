"""A command under `syncctl run` gets its signals and its terminal as it does alone."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from syncd.util.processes import child_process
from tests.support.accelerators import until, until_holders
from tests.support.daemons import PROGRAMS

# Real-time signals queue, so a second copy cannot merge with the first. SIGRTMAX is the last to
# be passed on, and shows that nothing is still under way.
REPORTER = """\
import signal
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGRTMIN, signal.SIGRTMIN + 1, signal.SIGRTMAX}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGRTMAX:
    print("got", int(number), flush=True)
"""


# With a time limit, the command is its keeper's child.
with_and_without_limit = pytest.mark.parametrize("limit", ["", "--time-limit=1h"])


@with_and_without_limit
@pytest.mark.parametrize("wrapper", [(), ("setsid",)])
async def test_each_signal_arrives_once(machine, start_run, wrapper, limit):
    running = await start_run(*limit.split(), "--", *wrapper, sys.executable, "-c", REPORTER)
    await running.stdout.readline()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGRTMIN):
        for send in (os.killpg, os.kill):
            send(running.pid, number)
            assert await running.stdout.readline() == b"got %d\n" % number
            # The kernel merges a signal with its twin while `run` has not yet taken that one.
            running.send_signal(signal.SIGRTMIN + 1)
            assert await running.stdout.readline() == b"got %d\n" % (signal.SIGRTMIN + 1)
    running.send_signal(signal.SIGRTMAX)
    assert (await running.stdout.read(), await running.wait()) == (b"", 0)


class Terminal:
    def __init__(self, descriptor, shell):
        self._descriptor, self.shell, self._unread = descriptor, psutil.Process(shell.pid), ""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    async def expect(self, text):
        """Return what came before it."""

        async def shown():
            with suppress(BlockingIOError):
                self._unread += os.read(self._descriptor, 2**16).decode()
            return text in self._unread

        await until(shown)
        before, _, self._unread = self._unread.partition(text)
        return before


@pytest.fixture
async def terminal(machine, bus, tmp_path):
    """An interactive bash."""
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    (tmp_path / "reporter.py").write_text(REPORTER)
    variables = {
        "DBUS_SYSTEM_BUS_ADDRESS": bus.address,
        "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
        "HISTFILE": "",
        "PS1": "prompt>",
        "TERM": "dumb",
    }
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command = [
        "env",
        "--default-signal",
        "setsid",
        "--ctty",
        "bash",
        "--norc",
        "--noediting",
        "-ib",
    ]
    async with child_process(command, env=os.environ | variables, cwd=tmp_path, **streams) as shell:
        os.close(theirs)
        try:
            yield Terminal(ours, shell)
        finally:
            os.close(ours)


@with_and_without_limit
async def test_keys_and_job_control(terminal, limit):
    terminal.type(f"syncctl run {limit} -- python reporter.py\n")
    await terminal.expect("ready")
    (job,) = terminal.shell.children()
    terminal.type("\x03")
    await terminal.expect("got 2")
    terminal.type("\x1a")
    await terminal.expect("Stopped")
    below = job.children(recursive=True)
    assert [each.status() for each in below if each.cmdline()[1:] == ["reporter.py"]] == ["stopped"]
    terminal.type("bg; kill %1\n")
    assert "got" not in await terminal.expect("got 15")
    terminal.type("fg; echo code=$?.\n")
    await terminal.expect("reporter.py")
    job.send_signal(signal.SIGRTMAX)
    assert "got" not in await terminal.expect("code=0.")


async def test_a_command_that_suspends_itself_gives_the_terminal_back(terminal):
    terminal.type("syncctl run -- sh -c 'kill -TSTP $$; read code; exit $code'\n")
    await terminal.expect("Stopped")
    terminal.type("fg; echo code=$?.\n42\n")
    await terminal.expect("code=42.")


@with_and_without_limit
async def test_a_command_that_leaves_the_process_group_has_the_terminal(terminal, limit):
    reader = "timeout 1h sh -c 'while read word; do echo $word-read; done'"
    terminal.type(f"for n in 1 2; do syncctl run {limit} -- {reader}; done\nfirst\n")
    await terminal.expect("first-read")
    terminal.type("\x03")
    await terminal.expect("prompt>")
    terminal.type(f"syncctl run {limit} -- {reader}\nsecond\n")
    assert "syncctl:" not in await terminal.expect("second-read")
    terminal.type("\x1a")
    await terminal.expect("Stopped")
    terminal.type("fg; echo code=$?.\nthird\n")
    await terminal.expect("third-read")
    terminal.type("\x04")
    await terminal.expect("code=0.")


async def test_an_inner_shell_can_be_suspended(terminal):
    terminal.type("syncctl run -- bash --norc --noediting\nsuspend\n")
    await terminal.expect("Stopped")
    terminal.type("fg; echo code=$?.\nexit 42\n")
    await terminal.expect("code=42.")


async def test_a_command_that_is_killed_leaves_the_terminal_usable(terminal):
    terminal.type("syncctl run -- sh -c 'stty -echo; kill -KILL $$'; echo code=$?.\n")
    await terminal.expect("code=137.")
    terminal.type("stty -a; echo code=$?.\n")
    assert " echo " in (await terminal.expect("code=0.")).rpartition("speed")[2]


async def test_the_exit_code_comes_back_with_stdout_closed(terminal):
    terminal.type("syncctl run -- sh -c 'exit 42' >&-; echo code=$?.\n")
    await terminal.expect("code=42.")


async def test_a_pipeline_shares_the_terminal_and_the_shells_descriptors(terminal):
    pager = "(read first; echo $first-shown; read key </dev/tty; echo $key-read; touch go)"
    waiting = "sh -c 'cat $0; until [ -e go ]; do sleep 0.02; done' <(echo text)"
    terminal.type(f"syncctl run -- {waiting} | {pager}\n")
    await terminal.expect("text-shown")
    terminal.type("q\n")
    await terminal.expect("q-read")


async def test_ctrl_c_ends_the_shells_loop(terminal):
    sleeper = """python -c "print('round', $n, flush=True); import time; time.sleep(170)" """
    terminal.type(f"for n in 1 2; do syncctl run -- {sleeper}; done\n")
    await terminal.expect("round 1")
    terminal.type("\x03")
    await terminal.expect("prompt>")
    terminal.type("echo code=$?.\n")
    await terminal.expect("code=130.")


async def test_a_time_limit_covers_what_the_command_leaves_running(machine, syncctl):
    script = "setsid sleep 170 >/dev/null 2>&1 & echo $!"
    result = await syncctl("run", "--time-limit", "1", "sh", "-c", script, check=False)
    assert (result.code, psutil.pid_exists(int(result.out))) == (124, False)


async def test_ctrl_c_stops_what_is_waited_for_under_a_time_limit(machine, start_run):
    running = await start_run("--time-limit", "1h", "sh", "-c", "setsid sleep 170 & echo $!")
    sleeper = psutil.Process(int(await running.stdout.readline()))
    assert b"has left process %d running" % sleeper.pid in await running.stderr.readline()
    os.killpg(running.pid, signal.SIGINT)
    assert (await running.wait(), sleeper.is_running()) == (130, False)


async def test_a_time_limit_outlasts_the_killing_of_the_shells_job(terminal):
    terminal.type("syncctl run --time-limit 2 setsid sh -c 'echo =$$=$?; exec sleep 170' &\n")
    sleeper = psutil.Process(int((await terminal.expect("=0")).rpartition("=")[2]))
    terminal.type("kill -9 %1\n")
    await terminal.expect("Killed")
    await until(lambda: asyncio.to_thread(lambda: not sleeper.is_running()))


@pytest.mark.parametrize(("command", "code"), [("1h true", 0), ("0.2 sleep 170", 124)])
async def test_a_time_limit_leaves_alone_what_the_shell_started(terminal, command, code):
    # bash starts the reader as a child of the process that becomes syncctl.
    terminal.type(f"syncctl run --time-limit {command} > >(cat; echo log-$?); echo code=$?.\n")
    shown = await terminal.expect(f"code={code}.")
    assert "left process" not in shown
    if "log-0" not in shown:
        await terminal.expect("log-0")


CHECKPOINTING_CELL = """\
import os, time
try:
    print(os.environ["SYNCCTL_DEVICE"], flush=True)
    time.sleep(170)
except KeyboardInterrupt:
    time.sleep(0.3)
    print("saved", flush=True)
"""


async def test_jupyters_stop_button_leaves_a_checkpoint_alone(
    machine, client, bus, tmp_path, monkeypatch
):
    jupyter = pytest.importorskip("jupyter_client.manager")
    kernel = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": [str(PROGRAMS / "syncctl"), "run", "--", *kernel], "display_name": "GPU"}
    (tmp_path / "kernels/gpu").mkdir(parents=True)
    (tmp_path / "kernels/gpu/kernel.json").write_text(json.dumps(spec))
    for name in ("JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("DBUS_SYSTEM_BUS_ADDRESS", bus.address)
    manager, notebook = await jupyter.start_new_async_kernel(kernel_name="gpu")

    async def printed():
        while (message := await notebook.get_iopub_msg())["msg_type"] not in ("stream", "error"):
            pass
        return message["content"].get("text", "error").strip()

    try:
        for _ in range(3):
            notebook.execute(CHECKPOINTING_CELL)
            assert await printed() == (await client.device("dev1")).id
            await manager.interrupt_kernel()
            assert await printed() == "saved"
    finally:
        notebook.stop_channels()
        await manager.shutdown_kernel()
    await until_holders(client, [])
