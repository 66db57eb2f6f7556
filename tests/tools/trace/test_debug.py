"""`syncctl debug`, with a real gdb in batch mode."""

import asyncio
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import typer

from syncd.errors import InvalidInput, NotSupported
from syncd.tools.trace.debug.commands import debug
from tests.support.daemons import PROGRAMS
from tests.support.programs import needs
from tests.support.tracing import TRACED_PROGRAMS

pytestmark = needs("gdb")


@pytest.fixture
def debugged(trace_environment, tmp_path, monkeypatch, capfd):
    """Takes the command and gdb's commands. Gives the exit code, and the output single-spaced."""
    monkeypatch.chdir(tmp_path)

    def run(command, *commands, **options):
        with pytest.raises(typer.Exit) as ending:
            asyncio.run(debug(list(map(str, command)), batch=True, ex=list(commands), **options))
        out = re.sub(r"[ \t]+", " ", "".join(capfd.readouterr()))
        assert "Python Exception" not in out
        return ending.value.exit_code, out

    return run


def test_a_stop_before_the_nth_launch(debugged, c_program):
    code, out = debugged(
        [c_program("counts"), 7, 3],
        "ocl break kernel twice:3",
        "ocl break kernel absent",
        "run",
        "ocl kernels",
        "ocl buffers",
        "ocl print data",
        "ocl print 3[511:513]",
        "ocl print 3[511:513] int",
        "ocl save 3 work.npy int4",
        "ocl save 1 in.bin",
        "print count",
        "up",
        "print round",
        "continue",
    )
    assert code == 3 and "3 24 3\n-49\n-30\n" in out
    for expected in (
        r"Breakpoint 1, launch 3 of twice\n before clEnqueueNDRangeKernel at \S+ in launch\n",
        r"launch 3 of twice: global 512, local 64\n data = buffer 4\n",
        r"7 add\(int \*in, int \*out, int step\) \S+:\d+ in set_up\n",
        r"1 4 KiB read-only int buffer \S+counts.c:7 in main\n",
        r"4 2 KiB read-write int buffer in 3 at byte 2048 \S+counts.c:11 in main\n",
        r"buffer 4: 512 x int, min 12, max 12\n\[12 12 ",
        r"buffer 3: 2 x byte from element 511, min 0, max 3\n\[0 3\]\n",
        r"buffer 3: 2 x int from element 511, min 3, max 12\n\[ 3 12\]\n",
        r"\$1 = 512\n#\d+ .* in main .*counts.c:23\n.*\n\$2 = 2\n",
        r"ended without reaching each launch of absent",
    ):
        assert re.search(expected, out), f"{expected} in {out}"
    assert np.load("work.npy").tolist() == [[3] * 4] * 128 + [[12] * 4] * 128
    assert np.fromfile("in.bin", np.int32).tolist() == [1] * 1024


def test_a_stop_at_each_use_of_a_buffer_or_its_parts(debugged, c_program):
    code, out = debugged(
        [c_program("counts")],
        "ocl break buffer 3",
        "ocl break kernel add",
        "run",
        "continue",
        "delete 2",
        *["continue"] * 6,
    )
    assert code == 0
    assert re.findall(r"Breakpoint (\d), .*\n before clEnqueue(\w+)", out) == [
        *[("2", "NDRangeKernel")] * 2,
        ("1", "CopyBuffer"),
        *[("1", "NDRangeKernel")] * 3,
        ("1", "ReadBuffer"),
    ]


def test_maps_migrations_and_cloned_kernels_stop_too(debugged, c_program):
    breakpoints = [f"ocl break buffer {number}" for number in (5, 10, 12)]
    code, out = debugged([c_program("idioms")], *breakpoints, "run", *["continue"] * 15)
    assert code == 0
    assert re.findall(r"before clEnqueue(\w+)", out) == [
        *["MapBuffer", "UnmapMemObject", "NDRangeKernel"] * 2,
        *("FillBuffer", "WriteBufferRect", "CopyBufferRect", "CopyImageToBuffer"),
        *("ReadBufferRect", "MigrateMemObjects", "SVMMemcpy", "NDRangeKernel", "SVMMemcpy"),
    ]


def test_pyopencl_through_the_installed_program(trace_environment, tmp_path):
    script = tmp_path / "script"
    script.write_text(f"#!{sys.executable}\n{(TRACED_PROGRAMS / 'floats.py').read_text()}")
    script.chmod(0o700)
    commands = ["ocl break kernel divide:2", "run", "ocl buffers", "ocl print out", "continue"]
    options = [word for each in commands for word in ("--ex", each)]
    command = [PROGRAMS / "syncctl", "debug", "--batch", *options, "--", script]
    out = subprocess.check_output(command, text=True)
    assert f"before clEnqueueNDRangeKernel at {script}:25 in <module>" in out
    assert "by = 0.0" in out and f"{script}:22 in <module>" in out
    assert "buffer 2: 4 x float3, min 0.0, max 1.0, 1 NaN, 0 infinite" in out
    assert "[nan inf inf nan]" in out


def test_an_ordinary_breakpoint_bad_commands_and_a_crash(debugged, c_program):
    code, out = debugged(
        [c_program("awkward"), "crash"],
        "ocl buffers",
        "ocl break buffer x",
        "break run_add",
        "run",
        "ocl print 1[0] int",
        "ocl print 2",
        "ocl print 1 real",
        "ocl print 1[5000]",
        "ocl save 1 missing/file",
        "continue",
    )
    assert code == 139
    for expected in (
        "the program is not running",
        "usage: ocl break",
        "[21]",
        "there is no buffer 2",
        "'real' is not an OpenCL type",
        "buffer 1 has 4,096 elements",
        "missing/file: No such file",
    ):
        assert expected in out


@pytest.mark.parametrize("language", ["auto", "fortran"])
def test_a_pointer_into_an_allocation_in_any_language(debugged, c_program, tmp_path, language):
    (tmp_path / "inner").mkdir()
    code, out = debugged(
        [c_program("awkward"), "svm"],
        "ocl break kernel twice",
        "run",
        f"set language {language}",
        "cd inner",
        "ocl save data ~data.npy",
        "ocl print 1[511:513]",
        "show language",
    )
    assert code == 0 and "data = buffer 1 at byte 2048" in out and "[ 0 21]" in out
    assert f'language is "{language}' in out
    assert np.load(tmp_path / "inner" / "~data.npy").tolist() == [21] * 512


def test_no_thread_releases_a_buffer_while_it_is_read(debugged, c_program, monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "165")
    commands = "ocl break kernel twice", "run", "ocl print 2[0]", "continue"
    code, out = debugged([c_program("awkward"), "released"], *commands)
    assert code == 0 and "buffer 2: 1 x int" in out


def test_next_goes_on_in_the_programs_own_code(debugged, c_program):
    commands = "ocl break kernel twice:3", "run", "next", "backtrace 1", "ocl print 4[0]"
    code, out = debugged([c_program("counts")], *commands)
    assert code == 0 and re.search(r"#0 +launch .*common.h", out) and "[24]" in out


def test_a_linked_program_has_types(debugged, c_program):
    code, out = debugged([c_program("awkward"), "linked"], "ocl break kernel twice", "run")
    assert code == 0 and "data = buffer 1" in out


def test_a_breakpoints_commands_can_continue_at_the_prompt(trace_environment, c_program):
    typed = ["ocl break kernel twice", "commands", "ocl print data[0]", "continue", "end", "run"]
    command = [PROGRAMS / "syncctl", "debug", "--", c_program("counts")]
    out = subprocess.check_output(command, input="\n".join([*typed, ""]), text=True)
    assert re.findall(r"(?m)^\[ ?(\d+)\]", out) == ["3", "6", "12"] and "exited normally" in out


def test_a_failed_command_fails_the_batch(debugged):
    code, out = debugged(["true"], "ocl print 1", "run")
    assert code == 1 and "layer never started" in out


def test_a_launcher_fails_the_batch_unless_it_uses_exec(debugged, c_program):
    commands = "ocl break kernel twice:3", "run"
    code, out = debugged(["sh", "-c", '"$0"; true', c_program("counts")], *commands)
    assert code == 1 and "start it with `exec`" in out
    code, out = debugged(["sh", "-c", 'exec "$0"', c_program("counts")], *commands)
    assert code == 0 and "Breakpoint 1, launch 3 of twice" in out


@pytest.mark.parametrize("mistake", ["ocl break kernel twise", "no-such-command"])
def test_a_mistyped_name_fails_the_batch(debugged, c_program, mistake):
    code, out = debugged([c_program("counts")], mistake, "run")
    assert code == 1 and mistake.split()[-1] in out and "exited normally" in out


@needs("addr2line", "readelf")
def test_binutils_alone_names_the_header_too(debugged, c_program, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if "llvm" in name else which(name))
    _, out = debugged([c_program("counts")], "ocl break kernel twice", "run", "ocl buffers")
    assert re.search(r"before clEnqueueNDRangeKernel at \S*common.h:58 in launch", out)
    assert "/counts.c:7 in main" in out


@needs("llvm-addr2line")
def test_a_call_in_a_header_names_the_header(debugged, c_program):
    _, out = debugged([c_program("counts")], "ocl break kernel twice", "run")
    assert re.search(r"before clEnqueueNDRangeKernel at \S+/common.h:\d+ in launch", out)


def test_no_buffer_is_read_after_ctrl_c(debugged):
    """The thread may be within malloc, where a call into the driver would deadlock."""
    code, out = debugged(["sh", "-c", "kill -INT $$"], "run", "ocl print 1")
    assert code == 1 and "was interrupted" in out


def test_a_batch_that_never_runs_the_program_is_refused(debugged):
    with pytest.raises(InvalidInput, match="never started"):
        debugged(["true"], "ocl break kernel add")


@pytest.mark.parametrize(("gdb", "words"), [("/absent", "needs gdb"), ("false", "run Python")])
def test_an_unusable_gdb_is_explained(debugged, gdb, words):
    with pytest.raises(NotSupported, match=words):
        debugged(["true"], gdb=gdb)
