"""Someone who types the manual's examples into one shell, in a new demo and an empty folder.

- `sh` blocks, and the `$` lines of `console` blocks, run under `bash -e -o pipefail`.
- A block whose first line is a comment with only a file's name is saved under that name.
- Any other `python` block is run, by pytest if it defines tests.
- `sudo` runs nothing. Its command is checked against what syncd ships.
"""

import asyncio
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import pytest
import typer

from syncd.cli import syncctl, syncd
from syncd.simulator.demo import demo_environment
from syncd.util.processes import child_process
from tests.support.daemons import PROGRAMS, free_port, needs_root, run
from tests.support.ssh import SSHD, serving_ssh, set_up_ssh

ROOT = Path(__file__).parents[2]
_PAGE_SECONDS = 150
_FILE_NAME = re.compile(r"(?:#|//|;|/\*|<!--) ([\w.@/-]+\.\w+)(?: \*/| -->)?\n")
_PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.M)
# They would reach this machine's own init, or another machine.
_REFUSED = (
    "ssh",
    "systemctl",
    "systemd-run",
    "journalctl",
    "loginctl",
    "udevadm",
    "apt",
    "apt-get",
)
_ROOT_PROGRAMS = {"apt", "cp", "dmesg", "install", "journalctl", "modprobe", "tee", "usermod"}
_PRELUDE = """\
trap 'echo "exit code $? from: $BASH_COMMAND" >&2' ERR
exits_with() { code=0; eval "$2" || code=$?; test $code = "$1"; }
until_it_prints() {
    : >"$PRINTED"; eval "exec $1" >"$PRINTED" 2>&1 &
    until test -s "$PRINTED" || ! kill -0 $!; do sleep 0.05; done
    kill $! || true; code=0; wait $! || code=$?
    cat "$PRINTED"; test $code = 0 -o $code = 143
}
"""


def fenced_blocks(text):
    """Each block's language and text."""
    found = re.findall(r"^( *)```(.*)\n((?s:.*?))^\1```", text, re.M)
    return [(language, re.sub(f"(?m)^{indent}", "", code)) for indent, language, code in found]


class Reader:
    def __init__(self, top, environment, stack, request):
        self.folder, self.bin, self._top = top / "home" / "work", top / "bin", top
        self.stack, self.fixture = stack, request.getfixturevalue
        self.folder.mkdir(parents=True)
        self.bin.mkdir()
        self.variables = {
            name: value for name, value in environment.items() if not name.startswith("XDG_")
        } | {
            "HOME": str(self.folder.parent),
            "PATH": f"{self.bin}:{PROGRAMS}:{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(self.fixture("trace_cache")),
            "PIP_NO_INDEX": "1",
            "PRINTED": str(top / "printed"),
        }
        self._changes = []
        self.program("sudo", f"printf '%s\\0' \"$@\" >>{top}/sudo; echo >>{top}/sudo; cat")
        for name in _REFUSED:
            self.program(name, f"echo 'the set-up of this page has no {name}' >&2; exit 127")

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def program(self, name, script):
        """Put a shell script on the PATH."""
        (self.bin / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.bin / name).chmod(0o755)

    def copy_examples(self):
        shutil.copytree(ROOT / "docs" / "examples", self.folder, dirs_exist_ok=True)

    async def add_hosts(self):
        """Every host's name leads to a real sshd on loopback, which has this demo's bus."""
        if needs_root.args[0] or SSHD is None:
            pytest.skip("needs root and sshd")
        port, address = free_port(), self.variables["DBUS_SYSTEM_BUS_ADDRESS"]
        await set_up_ssh(self.bin, f"-o HostName=127.0.0.1 -o LogLevel=ERROR -l root -p {port}")
        socket = unquote(address.removeprefix("unix:path=").partition(",")[0])
        await self.stack.enter_async_context(serving_ssh(self.bin, port, socket))

    def add_slurm(self):
        if needs_root.args[0]:
            pytest.skip(needs_root.kwargs["reason"])
        self.variables["PATH"] = f"{self.fixture('cluster').bin}:{self.variables['PATH']}"

    # Each of these four takes the beginning of a line, and fails if the page has no such line.

    def before(self, start, script):
        """Something happens first, such as an edit or a second handheld's arrival."""
        self._changes.append((start, lambda line: f"{script}\n{line}"))

    def fails(self, start, code):
        self._changes.append((start, lambda line: f"exits_with {code} {shlex.quote(line)}"))

    def runs_until_stopped(self, start):
        """It is stopped once it has printed something."""
        self._changes.append((start, lambda line: f"until_it_prints {shlex.quote(line)}"))

    def tested_by(self, start, test):
        """It cannot run in the demo, and `test`, given as "tests/FILE::NAME", runs it."""
        file, name = test.split("::")
        assert f"def {name}(" in (ROOT / file).read_text(), test
        self._changes.append((start, lambda line: ":"))

    async def follow(self, blocks):
        """Returns all that the examples printed."""
        script = "".join(self._commands(n, *block) for n, block in enumerate(blocks))
        for start, change in self._changes:
            line = rf"(?m)^{re.escape(start)}(?:.*\\\n)*.*"
            script, count = re.subn(line, lambda found, change=change: change(found[0]), script)
            assert count, f"no example begins with {start!r}"
        output = await self.shell(script)
        with suppress(FileNotFoundError):
            for command in (self._top / "sudo").read_text().split("\0\n")[:-1]:
                await _check_as_root(command.split("\0"))
        return output

    async def shell(self, script):
        """What it leaves in the background goes on until the page ends."""
        log = self._top / f"output-{len(list(self._top.glob('output-*')))}"
        with log.open("wb") as output:
            shell = await self.stack.enter_async_context(
                child_process(
                    ["bash", "-e", "-o", "pipefail", "-c", _PRELUDE + script],
                    cwd=self.folder,
                    env=self.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            )
        self.stack.callback(_end_group, shell.pid)
        with suppress(TimeoutError):
            await asyncio.wait_for(shell.wait(), _PAGE_SECONDS)
        printed = log.read_text(errors="replace")
        assert shell.returncode == 0, printed[-3000:]
        assert "Traceback" not in printed and "never awaited" not in printed, printed
        return printed

    def _commands(self, number, language, code):
        source = self._top / f"block_{number}.py"
        source.write_text(code)
        if named := _FILE_NAME.match(code):
            # A file of the system's, such as /etc/syncd/syncd.toml, is saved below the folder.
            return f"install -D {source} {named[1].lstrip('/')}\n"
        if language == "python":
            runner = "-m pytest -q" if re.search(r"^(async )?def test_", code, re.M) else ""
            return f"{shlex.quote(sys.executable)} {runner} {source}\n"
        if language == "console":
            assert _PROMPTED.search(code), f"a console block has no command:\n{code}"
            return "".join(_PROMPTED.findall(code))
        assert language in ("sh", "text"), f"name this block's file, or mark it `text`:\n{code}"
        return code if language == "sh" else ""


def _end_group(leader):
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)


@asynccontextmanager
async def new_reader(top, request, gpus=0):
    async with AsyncExitStack() as stack:
        demo = demo_environment([{}] * gpus, real_accelerators=not gpus)
        yield Reader(top, await stack.enter_async_context(demo), stack, request)


def parse(words):
    """Raises unless syncd or syncctl accepts this command line. Runs no command."""
    name, *arguments = words
    command = typer.main.get_command({"syncd": syncd, "syncctl": syncctl}[Path(name).name].app)
    context = None
    while True:
        context = command.make_context(name, arguments, parent=context)
        if not hasattr(command, "list_commands") or not context._protected_args:
            return
        name, command, arguments = command.resolve_command(
            context, [*context._protected_args, *context.args]
        )


async def _check_as_root(words):
    while words[0].startswith("-"):
        words = words[2 if words[0] == "-u" else 1 :]
    program = Path(words[0]).name
    if program in ("syncd", "syncctl"):
        parse(words)
    elif program == "make":
        rules = "".join(path.read_text() for path in [ROOT / "Makefile", *ROOT.glob("*.mk")])
        assert re.search(rf"^{words[1]}:", rules, re.M), words
    elif program == "systemctl":
        assert re.search(rf"^  {words[1]}\b", (await run("systemctl", "--help")).out, re.M), words
        for unit in (word for word in words if word.startswith("syncd")):
            assert list((ROOT / "systemd").glob(re.sub("@.*", "@", unit) + ".*")) or (
                (ROOT / "systemd" / unit).exists()
            ), words
    else:
        assert program in _ROOT_PROGRAMS, words
