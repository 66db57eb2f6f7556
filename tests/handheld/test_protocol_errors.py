"""A protocol error names its call, and on the command line it advises --record."""

import pytest

import syncd


@pytest.mark.parametrize(
    ("call", "command"),
    [
        ("FindAllFiles", ["ls"]),
        ("ReadFile", ["pull", "/Jobs", "out"]),
        ("ReadFile", ["sync", "out", "/Jobs"]),
        ("ReadFile", ["backup", "vault"]),
        ("WriteFile", ["batch", "job.toml"]),
    ],
)
async def test_a_command_names_the_call_and_advises(dock, syncctl, tmp_path, call, command):
    unit = await dock(short_reply_on={call})
    unit.write("/Jobs/a", b"contents")
    step = '{action = "push", local = "job.toml", remote = "/Temp"}'
    (tmp_path / "job.toml").write_text(f'match = {{name = "*"}}\nstep = [{step}]')
    arguments = [
        tmp_path / each if each in ("out", "vault", "job.toml") else each for each in command
    ]
    result = await syncctl(*arguments, check=False)
    assert result.code == 1 and f"the reply to {call} is malformed" in result.out + result.err
    assert result.err.count("--record FILE.zip") == 1


@pytest.mark.parametrize("command", [["pull", "/Jobs", "out"], ["sync", "out", "/Jobs"]])
async def test_an_oversized_reply_is_no_unplug(dock, syncctl, tmp_path, command):
    unit = await dock(max_sessions=1)
    for name in "ab":
        unit.write(f"/Jobs/{name}", b"contents")
    unit.faults.reply((2**31).to_bytes(4, "little"), call="ReadFile", times=None)
    arguments = [tmp_path / each if each == "out" else each for each in command]
    result = await syncctl(*arguments, check=False)
    assert result.code == 1 and "over the limit" in result.err and "Dock it" not in result.err


async def test_a_python_caller_is_not_told_of_an_option(direct, generation):
    _, handheld = await direct(generation, short_reply_on={"FindAllFiles"})
    with pytest.raises(syncd.ProtocolError, match="reply to FindAllFiles") as caught:
        await handheld.files.listdir()
    assert caught.value.advice == ""


async def test_a_command_that_is_being_recorded_does_not_advise_it(dock, syncctl, tmp_path):
    await dock(short_reply_on={"FindAllFiles"})
    result = await syncctl("ls", "--record", tmp_path / "report.zip", check=False)
    assert "the reply to FindAllFiles is malformed" in result.err and "--record" not in result.err
