"""`syncctl run --each`."""

import asyncio
import json
import os
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pytest

from syncd.client.choice import Requirements
from syncd.errors import LimitExceeded, Reserved
from syncd.tools.job_record import JobRecord
from syncd.tools.run.claims import RunOptions
from syncd.tools.run.pool import DevicePool, Faults
from syncd.util.processes import is_stopped
from tests.support.accelerators import start_with_accelerators, until, until_holders
from tests.support.daemons import needs_root
from tests.support.drivers import device_names


class Work:
    """Items that last until they are let go."""

    def __init__(self, client, items, **options):
        self.started, self.notes, self.devices = asyncio.Queue(), [], {}
        self._gates = [asyncio.Event() for _ in range(items)]
        options = RunOptions(**{"needs": Requirements(), "why": "test", **options})
        self.task = asyncio.create_task(self._run(client, options, items))

    async def _run(self, client, options, items):
        with tempfile.TemporaryDirectory() as folder:
            faults = Faults(JobRecord(Path(folder, "record"), Path("jobs")), self.notes.append)
            await DevicePool(client, options, self._work, self.notes.append, faults).run(
                range(items)
            )

    async def _work(self, item, held, environment):
        assert environment["SYNCCTL_DEVICE"] == held.devices[0].id
        self.devices[item] = held.devices[0].label
        self.started.put_nowait(held.devices[0].label)
        return await self._gates[item].wait()

    async def next_devices(self, count):
        return Counter([await self.started.get() for _ in range(count)])

    def finish(self, *items):
        for item in items:
            self._gates[item].set()


async def test_each_device_has_its_workers_and_is_freed_when_idle(machine, client):
    work = Work(client, 5, per_device=2)
    assert await work.next_devices(4) == {"dev0": 2, "dev1": 2}
    first = work.devices[0]
    work.finish(0)
    assert await work.started.get() == first
    work.finish(1, 2, 3)
    await until_holders(client, [first])
    work.finish(4)
    await work.task
    await until_holders(client, [])


async def test_no_device_takes_a_second_item_while_another_has_none(machine, client):
    work = Work(client, 3, needs=Requirements("all"), per_device=3)
    assert await work.next_devices(3) == {"dev0": 1, "dev1": 1, "dev2": 1}
    work.finish(0, 1, 2)
    await work.task


async def test_a_busy_device_joins_when_it_is_freed_and_is_never_waited_for(machine, client):
    with await client.reserve(["dev2"]):
        with await client.reserve(["dev1"]):
            work = Work(client, 3, needs=Requirements("all"))
            assert await work.started.get() == "dev0"
        assert await work.started.get() == "dev1"
        work.finish(0, 1, 2)
        await work.task
    await until_holders(client, [])


async def test_with_every_device_busy_it_waits_or_fails(machine, client):
    with await client.reserve(["dev0", "dev1"], count=2):
        with pytest.raises(Reserved):
            await Work(client, 1, wait=False).task
        work = Work(client, 1)

        async def told():
            return work.notes

        await until(told)
    work.finish(0)
    await work.task
    assert work.notes[0].endswith("; waiting")


async def test_a_sweep_outlasts_a_restart_of_the_daemon(machine, client, nvml, start_daemon):
    with await client.reserve(["dev1"]):
        work = Work(client, 3)
        await work.started.get()
        await machine.stop(signal.SIGKILL)
        work.finish(0, 1, 2)
        await start_with_accelerators(start_daemon, client, nvml.env)
        await work.task
    assert await work.next_devices(2) == {"dev0": 2}


async def test_a_sweep_that_asks_too_often_slows_down(machine, client, monkeypatch):
    work = Work(client, 2, needs=Requirements(count=1))
    await work.started.get()
    reserve = client.reserve

    async def refuse_once(*_, **__):
        monkeypatch.setattr(client, "reserve", reserve)
        raise LimitExceeded("too many reservations")

    monkeypatch.setattr(client, "reserve", refuse_once)
    work.finish(0, 1)
    await work.task
    assert (client.reserve, list(work.devices)) == (reserve, [0, 1])


async def test_a_second_run_does_what_is_left(machine, syncctl, tmp_path):
    lines = ["clinfo -l; echo a >> ran", "# note", "echo b >> ran; echo why >&2; test -e mended"]
    (tmp_path / "jobs").write_text("\n".join(lines))

    async def run(*options):
        (tmp_path / "ran").write_text("")
        result = await syncctl("run", "--each", "jobs", *options, cwd=tmp_path, check=False)
        return result, sorted((tmp_path / "ran").read_text().split())

    first, ran = await run("--json")
    good, bad = first.json()
    assert (first.code, ran) == (1, ["a", "b"])
    assert (bad["line"], bad["status"], bad["exit_code"]) == (3, "failed", 1)
    assert Path(bad["log"]).read_text() == "why\n"
    name = {"/org/synce/dev0": "Small", "/org/synce/dev1": "Large"}[good["device"]]
    assert device_names(Path(good["log"]).read_text()) == [name]

    (tmp_path / "mended").touch()
    (tmp_path / "jobs").write_text("\n".join(["echo c >> ran", *lines]))
    second, ran = await run()
    assert (second.code, ran) == (0, ["b", "c"])
    assert "3 of 3 commands complete, 1 in an earlier run" in second.out
    assert device_names(Path(good["log"]).read_text()) == [name]
    assert (await run())[1] == []
    assert (await run("--rerun"))[1] == ["a", "b", "c"]


async def test_commands_may_come_from_a_pipe_in_any_locale(machine, syncctl, tmp_path):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0"}
    options = ("--each", "-", "--output", tmp_path / "out")
    await syncctl("run", *options, input="cat; echo größe", env=ascii_only)
    assert [log.read_bytes() for log in (tmp_path / "out").iterdir()] == ["größe\n".encode()]


async def start_sleeper(start_run, folder, *options, wrapper=""):
    """The first time, the command's child sleeps; returns the run and that child."""
    (folder / "job.sh").write_text("echo $$ > new; mv new pid; exec sleep 170")
    (folder / "jobs").write_text(f"test -e pid || {wrapper} sh job.sh")
    running = await start_run("--each", "jobs", *options)
    await until(lambda: asyncio.to_thread((folder / "pid").exists))
    return running, psutil.Process(int((folder / "pid").read_text()))


@pytest.mark.parametrize("wrapper", ["timeout 1h", "setsid --fork"])
async def test_ctrl_c_stops_all_that_the_commands_started(
    machine, client, start_run, tmp_path, wrapper
):
    running, sleeper = await start_sleeper(start_run, tmp_path, wrapper=wrapper)
    rival = await start_run("--each", "jobs")
    assert b"already being run" in (await rival.communicate())[1]
    running.send_signal(signal.SIGINT)
    assert (await running.wait(), sleeper.is_running()) == (130, False)
    await until_holders(client, [])
    again = await start_run("--each", "jobs")
    assert b"1 of 1 command complete;" in (await again.communicate())[0]


async def test_a_time_limit_ends_all_that_a_line_started(machine, start_run, tmp_path):
    limit = ("--time-limit", "2", "--json")
    running, sleeper = await start_sleeper(start_run, tmp_path, *limit, wrapper="setsid --fork")
    (result,) = json.loads((await running.communicate())[0])
    assert (result["exit_code"], sleeper.is_running()) == (124, False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("what", [("--each", "jobs"), ("sh", "jobs")])
async def test_a_time_limit_holds_without_syncctl(
    machine, client, start_run, tmp_path, what, number
):
    (tmp_path / "job.sh").write_text("echo $$ > new; mv new pid; exec sleep 170")
    (tmp_path / "jobs").write_text("env -i setsid --fork sh job.sh")
    running = await start_run("--time-limit", "2", *what)
    await until(lambda: asyncio.to_thread((tmp_path / "pid").exists))
    running.send_signal(number)
    sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
    await until(lambda: asyncio.to_thread(lambda: not sleeper.is_running()))
    if number == signal.SIGSTOP:
        running.send_signal(signal.SIGCONT)
        assert b"was ended at its time limit" in (await running.communicate())[1]
    await until_holders(client, [])


async def test_a_command_that_outlives_a_killed_run_is_not_run_twice_at_once(
    machine, start_run, tmp_path
):
    killed, sleeper = await start_sleeper(start_run, tmp_path)
    try:
        killed.kill()
        await killed.wait()
        again = await start_run("--each", "jobs")
        assert b"of an earlier run is still writing" in await again.stderr.readline()
    finally:
        os.kill(sleeper.pid, signal.SIGKILL)
    assert b"1 of 1 command complete;" in (await again.communicate())[0]


async def test_that_wait_holds_no_device_and_no_other_line_up(machine, client, start_run, tmp_path):
    killed, sleeper = await start_sleeper(start_run, tmp_path, "-d", "1")
    try:
        killed.kill()
        await killed.wait()
        with (tmp_path / "jobs").open("a") as jobs:
            jobs.write("\ntouch added")
        again = await start_run("--each", "jobs", "--json")
        assert b"of an earlier run is still writing" in await again.stderr.readline()
        assert (tmp_path / "added").exists()
        other = await client.reserve("dev0")
    finally:
        sleeper.kill()
    with other:
        result, _ = json.loads((await again.communicate())[0])
    assert result["device"] == "/org/synce/dev1"


async def test_a_stopped_line_is_woken_to_clean_up(machine, start_run, tmp_path):
    (tmp_path / "jobs").write_text(
        "trap 'touch saved' TERM; echo $$ >new; mv new pid; kill -STOP $$"
    )
    running = await start_run("--each", "jobs")
    await until(lambda: asyncio.to_thread((tmp_path / "pid").exists))
    await until(lambda: asyncio.to_thread(is_stopped, int((tmp_path / "pid").read_text())))
    running.terminate()
    await running.wait()
    assert (tmp_path / "saved").exists()


async def test_a_line_that_succeeds_after_its_run_was_killed_is_complete(
    machine, start_run, tmp_path
):
    (tmp_path / "jobs").write_text("echo x >>ran; until [ -e go ]; do sleep 0.02; done")
    killed = await start_run("--each", "jobs")
    await until(lambda: asyncio.to_thread((tmp_path / "ran").exists))
    # As `killall -9 syncctl` would.
    run = psutil.Process(killed.pid)
    for process in [each for each in (run, *run.children()) if each.name() == "syncctl"]:
        process.kill()
    await killed.wait()
    again = await start_run("--each", "jobs")
    await again.stderr.readline()
    (tmp_path / "go").touch()
    assert b"1 in an earlier run" in (await again.communicate())[0]
    assert (tmp_path / "ran").read_text() == "x\n"


async def test_lines_run_in_bash_and_last_as_long_as_what_they_start(machine, syncctl, tmp_path):
    (tmp_path / "leaves-helper").write_text("(sleep 0.1; exit 1) &")
    codes = {
        "sh leaves-helper 'a=1&b=2' R\\&D # this & that": 0,
        "sh leaves-helper & sh leaves-helper & wait": 0,
        "true | cat & true | cat & sleep 0.1": 0,
        "true | false & sleep 0.1": 1,
        "sleep 170 & kill -KILL $!": 0,
        "sleep 170 & kill -KILL %1": 0,
        "sleep 170 & trap 'kill -KILL $!' EXIT": 0,
        "sh -c 'kill -KILL $$' & wait $! || true": 0,
        "(exit 2) & sleep 170 & sleep 0.1; kill $!": 2,
        "(sleep 0.1; exit 3) & while kill -0 $!; do sleep 0.1; done": 3,
        "echo 4 | while read n; do (sleep 0.2; exit $n) & done; wait": 4,
        "sh -c 'sleep 0.1; exit 3' &> run1.log": 3,
        "sh -c 'sleep 0.1; exit 4' & true": 4,
        "false &": 1,
        "sh -c 'exit 5' & sleep 0.1": 5,
        "sh -c 'exit 6' & sleep 0.1; sleep 0.1 &": 6,
        "sh -c 'kill -KILL $$' & sleep 0.1": 137,
        "false & wait $! || true": 0,
        "sh -c 'exit 3' & true & wait; true": 3,
        "sh -c 'sleep 0.1; kill -KILL $$' & sleep 0.2 & wait": 137,
        "set -eu; sleep 0.1 & { false || true; } & wait": 0,
        "sleep 170 & kill -KILL $!; wait": 0,
        "(sh -c 'sleep 0.2; exit 7' & true); true": 7,
        "echo 8 | while read n; do (sleep 0.2; exit $n) & done": 8,
        "sh -c '(sleep 0.2; exit 9) &'": 9,
        "(sleep 170 & sleep 0.1; kill $!)": 0,
        "setsid --fork sh -c 'sleep 0.1; exit 1' 2>&1 && true": 0,
        "setsid --fork sh -c 'sleep 0.2; touch late'": 0,
        "test -e late": 0,
        "sleep 170 & sleep 0.1; kill $!": 0,
        "sleep 170 & trap 'kill $!' EXIT; sleep 0.1": 0,
        "exec > >(cat); test $# = 0": 0,
        "true &&": 2,
    }
    (tmp_path / "jobs").write_text("\n".join(codes))
    options = ("--each", "jobs", "--count", "1", "--json")
    results = (await syncctl("run", *options, cwd=tmp_path, check=False)).json()
    assert {each["command"]: each["exit_code"] for each in results} == codes


async def test_a_record_belongs_to_its_folder_and_follows_a_move(machine, syncctl, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir()
    second.mkdir()
    (tmp_path / "template").write_text("pwd; echo x >>ran")
    shutil.copy2(tmp_path / "template", first / "jobs")

    async def times_run(file, folder):
        await syncctl("run", "--each", file, cwd=folder)
        return len((folder / "ran").read_text().split())

    assert [await times_run(first / "jobs", each) for each in (first, second, first)] == [1, 1, 1]
    assert len(list((first / "jobs.logs").iterdir())) == 2
    (first / "jobs").rename(first / "renamed")
    moved = first.rename(tmp_path / "moved")
    assert await times_run("renamed", moved) == 1
    (moved / "renamed").unlink()
    (moved / "new").write_text("pwd; echo x >>ran")
    assert await times_run("new", moved) == 2
    shutil.rmtree(moved)
    (third := tmp_path / "third").mkdir()
    shutil.copy2(tmp_path / "template", third / "jobs")
    assert await times_run("jobs", third) == 1


@needs_root
async def test_a_second_user_of_a_file_is_told_to_name_a_log_folder(machine, syncctl, open_folder):
    open_folder.chmod(0o777)
    (open_folder / "jobs").write_text("true")
    await syncctl("run", "--each", "jobs", cwd=open_folder)
    other = {"cwd": open_folder, "env": {"XDG_STATE_HOME": str(open_folder)}, "user": 65534}
    refused = await syncctl("run", "--each", "jobs", check=False, **other)
    assert (refused.code, "--output" in refused.err) == (2, True)
    await syncctl("run", "--each", "jobs", "--output", "mine", **other)


async def test_a_line_may_take_several_devices(machine, syncctl, tmp_path):
    (tmp_path / "jobs").write_text("clinfo -l\n" * 2)
    options = ("run", "--each", "jobs", "--json", "--devices-per-line")
    assert (await syncctl(*options, "3", cwd=tmp_path, check=False)).code == 4
    assert (await syncctl(*options, "2", "--count=1", cwd=tmp_path, check=False)).code == 2
    results = (await syncctl(*options, "2", cwd=tmp_path)).json()
    assert [len(each["devices"]) for each in results] == [2, 2]
    assert device_names(Path(results[1]["log"]).read_text()) == ["Small", "Large"]


@pytest.mark.parametrize("options", [(), ("--count", "1")])
async def test_a_card_that_alone_keeps_failing_is_set_aside(
    machine, client, syncctl, tmp_path, options
):
    bad = (await client.device("dev1")).id
    (tmp_path / "jobs").write_text(f"[ $SYNCCTL_DEVICE != {bad} ] && sleep 0.1\n" * 12)
    first = await syncctl("run", "--each", "jobs", *options, cwd=tmp_path, check=False)
    assert "dev1 (Large) is set aside" in first.err
    assert "3 commands failed" in first.err
    again = await syncctl("run", "--each", "jobs", *options, cwd=tmp_path)
    assert "dev1 (Large) is set aside" in again.err


async def test_lines_that_fail_everywhere_set_no_card_aside(machine, syncctl, tmp_path):
    (tmp_path / "jobs").write_text("false\n" * 12 + "true\n" * 4)
    result = await syncctl("run", "--each", "jobs", cwd=tmp_path, check=False)
    assert "12 commands failed" in result.err and "set aside" not in result.err
