"""Every command's `--help`."""

import re
import shlex
import sys

import pytest
import typer

from syncd.cli import syncctl, syncd
from syncd.cli.help import describe, subcommands
from tests.support.daemons import run


def _walk(context):
    yield context
    for inner in subcommands(context):
        yield from _walk(inner)


def _commands(name, app):
    program = typer.main.get_command(app)
    top = program.context_class(program, info_name=name, **program.context_settings)
    return {context.command_path: context for context in _walk(top)}


COMMANDS = _commands("syncctl", syncctl.app) | _commands("syncd", syncd.app)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_no_python_type_and_ends_with_an_example(name):
    shown = COMMANDS[name].get_help()
    assert not re.search(r"<(bool|str|int|float|list|path)|<=x|x>=|\{[A-Z]+\}|\.{4}", shown)
    assert re.search(rf"\nExamples?:\n(  .*\n)*  .*{name}\b.*(\n  .*)*$", shown)


@pytest.mark.parametrize("name", COMMANDS)
def test_examples_use_only_options_that_exist(name):
    for example in describe(COMMANDS[name]).examples:
        words = shlex.split(re.sub(r'^eval "\$\((.*)\)"$', r"\1", example), comments=True)
        words = words[words.index(name.split()[0]) :]
        path, known = [], set()
        for word in words:
            if word in ("--", "|", "&&", ">") or (path[-1:] == ["launch"] and ".exe" in word):
                break
            if context := COMMANDS.get(" ".join([*path, word])):
                path.append(word)
                parameters = context.command.get_params(context)
                known = {flag for each in parameters for flag in each.opts + each.secondary_opts}
            elif word.startswith("--"):
                assert word.partition("=")[0] in known, example
            elif re.fullmatch("-[A-Za-z]+", word):
                assert {f"-{letter}" for letter in word[1:]} <= known, example


async def test_importing_the_commands_changes_nothing_in_the_process():
    script = (
        "import gc; before = gc.get_threshold(), list(gc.callbacks)\n"
        "import syncd.cli.syncctl, asyncio.sslproto\n"
        "print(asyncio.sslproto.ssl is not None, before == (gc.get_threshold(), gc.callbacks))"
    )
    assert (await run(sys.executable, "-c", script)).out == "True True\n"


def test_the_heart_and_sharing_come_first():
    first, second, *_ = describe(COMMANDS["syncctl"]).sections.values()
    assert [first[0][0], first[1][0], second[0][0]] == ["list", "info", "run"]


@pytest.mark.parametrize(
    ("words", "question", "answer"),
    [
        ("--help", "'syncd.models' in sys.modules", "False"),
        ("doctor --help", "'syncd.cli.manual' in sys.modules", "False"),
        ("list --json --csv", "gc.isenabled()", "True"),
    ],
)
async def test_a_command_loads_only_what_it_needs_and_then_collects_garbage(
    words, question, answer
):
    script = (
        f"import atexit, gc, sys; atexit.register(lambda: print({question}))\n"
        "from syncd.cli.syncctl import main; main()"
    )
    ran = await run(sys.executable, "-c", script, *words.split(), check=False)
    assert ran.out.splitlines()[-1] == answer
