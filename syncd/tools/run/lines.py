"""A sweep's lines: reading and checking them, and running those that the record leaves."""

import asyncio
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from syncd.client.client import Client
from syncd.errors import InvalidInput, NotSupported
from syncd.tools.job_record import RUN_STEP, JobRecord, StepStatus
from syncd.tools.run.claims import Claim, Notify, RunOptions, within_limit
from syncd.tools.run.pool import DevicePool, Faults
from syncd.util.durable import open_private, try_lock
from syncd.util.keeper import TOLD_TO_STOP, Keeper
from syncd.util.processes import with_own_locale
from syncd.util.text import (
    MAX_TEXT_FILE_BYTES,
    decode_text,
    format_size,
    read_limited,
    well_formed,
    with_lf,
)

MAX_COMMANDS = 100_000
# Each line becomes one argument of the shell, and this is Linux's limit for an argument.
MAX_COMMAND_BYTES = 2**17 - 1

_RUNNING_CHECK_SECONDS = 0.1
_SHELL_SYNTAX = r"[\\|`~\[\]{}]"

# `bash -s` gets the line as its argument. A job that the line neither waits for by name nor kills
# can fail it, unless it was told to stop: by a signal, or by an EXIT trap that is still to run.
# With `bash -c`, or in `$(jobs -p)`, a job that has already ended would not be listed; one that a
# signal ended never is. Waiting for `$!` would make bash forget a pipeline's listed pid, so it
# comes last.
LINE_SCRIPT = f"""\
{{
syncd_count() {{
    [[ $2 =~ ^(0|{"|".join(map(str, TOLD_TO_STOP))})$ || $syncd_tended == *" $1 "* ]] ||
        syncd_failure=$2
}}
syncd_count_jobs() {{
    local - job jobs; set +eum
    shopt -s lastpipe; jobs -p | mapfile -t jobs; shopt -u lastpipe
    for job in "${{jobs[@]}}"; do builtin wait "$job"; syncd_count "$job" $?; done
    [[ ! $! ]] || builtin kill -0 "$!" 2>/dev/null ||
        {{ builtin wait "$!" 2>/dev/null; syncd_count "$!" $(($? > 128 ? $? : 0)); }}
}}
wait() {{ (($#)) || syncd_count_jobs; syncd_tended+=" $* "; builtin wait "$@"; }}
kill() {{
    builtin kill "$@" || return
    [[ $1 == -0 ]] || syncd_tended+=" $* $(jobs -p "${{@: -1}}" 2>/dev/null || true) "
}}
exec </dev/null; syncd_text=$1; shift; eval "$syncd_text"
syncd_code=$?
[[ $(trap -p EXIT) ]] || syncd_count_jobs
exit "${{syncd_failure:-$syncd_code}}"
}}
"""
# An `&` that starts a job, and not one of `&&`, `|&`, `2>&1` or `&>log`.
_JOB = r"(?<![&|<>;])&(?![&>])"
_QUOTED_OR_COMMENT = r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+"|\s#.*"""
# The script above sees the jobs of a plain `wait`. Those that a trap kills may end in any way.
_TENDS_ITS_JOBS = r"^[^(|]*\bwait\b|\btrap\b.*\bkill\b"

# As in `$(dirname $(pwd))`, `$((1 + 2))` and `SEEDS=(1 2)`.
_BRACKETED = r"[$=]\((?:[^()]|\([^()]*\))*+\)"
_WORD = rf"""(?:{_BRACKETED}|[^\s;&|<>()'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*+")++"""
_SHELL_SETTERS = (
    r"cd|pushd|popd|export|unset|declare|readonly|set|shopt|alias|umask|ulimit|source|\."
    r"|typeset|unalias|trap"
    r"|(?:conda|mamba|micromamba)\s+(?:de)?activate|module\s+(?:load|add|unload|purge)"
)
# What an `eval` does is unknown, unless it is of a hook such as `conda shell.bash hook`.
_HOOK = r"shell[. ]\w*\s?hook|hook bash|shellenv|(?:py|rb)env init|opam env|ssh-agent"
_SETTING = "|".join(
    (
        rf"(?:{_SHELL_SETTERS})(?:\s+{_WORD})*+",
        rf"(?:\w+\+?(?==){_WORD}\s*)++",
        rf"""eval\s+"?\$\((?=[^()]*\b(?:{_HOOK})\b)[^();&|]*\)"?""",
        rf"exec(?:\s*[\d&]?[<>]+&?\s*(?:>\([^()]*\)|{_WORD}))++",
        # A function's definition, or its first line.
        r"(?:function\s+[\w-]+|[\w-]+(?=\s*\())\s*(?:\(\)\s*)?\{(?:\$\{[^{}]*\}|[^{}])*+(?:\}|$)",
    )
)
_ONLY_SETTINGS = re.compile(
    rf"(?:{_SETTING})(?:\s*(?:;|&&|\|\|)\s*(?:{_SETTING}|exit\s*\d*))*+[\s;]*(?:#.*)?"
)

# A line's log, or a Slurm array's folder.
_OWN_NAME = re.compile(r"\d{4,}-[0-9a-f]{8}(\.failed)?\.log|\.[\w.-]+-[0-9a-f]{12}")


@dataclass(frozen=True)
class Command:
    line: int
    text: str
    data: bytes
    """What the shell gets. It is not recoded from a code page, since a file's name is its bytes."""
    key: str
    """Stays the same when other lines are added, removed or moved."""

    @property
    def log_name(self) -> str:
        """Runs of one file from two folders share the log folder, but no log."""
        digest = hashlib.sha256(self.key.encode() + bytes(Path.cwd())).hexdigest()
        return f"{self.line:04}-{digest[:8]}.log"

    @property
    def may_orphan_jobs(self) -> bool:
        """Otherwise an orphan is a program's helper, whose exit code says nothing of it."""
        runs_quoted_text = re.search(r"sh +-\w*c\b|\beval\b", self.text)
        code = self.text if runs_quoted_text else re.sub(_QUOTED_OR_COMMENT, "_", self.text)
        return bool(re.search(_JOB, code)) and not re.search(_TENDS_ITS_JOBS, self.text)


def read_commands(path: Path) -> list[Command]:
    """Blank lines and comments are skipped. A repeated line runs once for each occurrence."""
    commands: list[Command] = []
    repeats: Counter[str] = Counter()
    content = read_limited(path, MAX_TEXT_FILE_BYTES)
    decoded, raw_lines = decode_text(content, path), content.splitlines()
    for number, line in enumerate(with_lf(decoded.text).split("\n"), 1):
        text = line.strip()
        if not text or text.startswith("#"):
            continue
        data = text.encode() if decoded.codec.startswith("utf") else raw_lines[number - 1].strip()
        _check_line(text, data, f"{path}, line {number}")
        if len(commands) == MAX_COMMANDS:
            raise InvalidInput(f"{path} has more than {MAX_COMMANDS:,} commands", "Split it.")
        repeats[text] += 1
        key = hashlib.sha256(f"{repeats[text]} {text}".encode()).hexdigest()[:32]
        commands.append(Command(number, text, data, key))
    return commands


def _check_line(text: str, data: bytes, place: str) -> None:
    if "\0" in text:
        raise InvalidInput(f"{place}: contains a NUL character", "Save the file as UTF-8 text.")
    # In Shift-JIS, GBK and Big5, the second byte of a character can be one of these.
    if len(re.findall(_SHELL_SYNTAX.encode(), data)) != len(re.findall(_SHELL_SYNTAX, text)):
        raise InvalidInput(
            f"{place}: the shell would take half of a character for its own syntax",
            "Save the file as UTF-8 with a BOM.",
        )
    if len(data) > MAX_COMMAND_BYTES:
        raise InvalidInput(
            f"{place}: longer than the limit of {format_size(MAX_COMMAND_BYTES + 1)}",
            "Put the command in a script, and list the script instead.",
        )
    if (len(text) - len(text.rstrip("\\"))) % 2:
        raise InvalidInput(f"{place}: ends in a backslash", "Write each command on one line.")
    # The subshell may collect a quick failure before it exits, and Slurm's nodes have no keeper.
    if re.search(rf"{_JOB}\s*\)", re.sub(_QUOTED_OR_COMMENT, "_", text)):
        raise InvalidInput(
            f"{place}: a subshell ends in `&`, which would hide a failure of that job",
            "Put the `&` after the bracket, as in `(cd exp && ./train.sh) &`.",
        )
    if _ONLY_SETTINGS.fullmatch(text):
        raise InvalidInput(
            f"{place}: only changes its own shell, and each line gets a new one",
            "Do that before you start syncctl, or put it in front of each command that needs it, "
            "as in `cd exp && ./train.sh`. To run a script, write `bash SCRIPT`.",
        )


@dataclass(frozen=True)
class CommandResult:
    line: int
    command: str
    status: StepStatus
    log: str
    device: str | None = None
    """This and the next two are None for a command that an earlier run completed."""
    exit_code: int | None = None
    seconds: float | None = None
    devices: Sequence[str] = ()


class CommandJob:
    def __init__(
        self,
        commands: Sequence[Command],
        record: JobRecord,
        logs: Path,
        on_result: Callable[[CommandResult], None],
        notify: Notify,
    ) -> None:
        self.record = record
        self.logs = logs.absolute()
        self._on_result = on_result
        self._notify = notify
        self.commands = commands
        self._time_limit: float | None = None
        self._to_reset: list[str] = []
        self.results: list[CommandResult] = []

    async def run(
        self, client: Client, options: RunOptions, *, rerun: bool, skip: Container[str] = ()
    ) -> None:
        """Run what is left on this machine. One command's failure stops no other."""
        self._time_limit = options.time_limit
        if not (left := self.start(rerun=rerun, skip=skip)):
            return
        if not shutil.which("bash"):
            raise NotSupported("lines run in bash, which is not on PATH", "Install bash.")
        faults = Faults(self.record, self._notify, afresh=rerun)
        # What outlives a killed run is waited for last, and with no device held meanwhile.
        outliving = {command.key for command in left if self._is_running(command)}
        for late in (False, True):
            due = [command for command in left if (command.key in outliving) == late]
            if due := await self.still_to_run(due):
                await DevicePool(client, options, self._run_one, self._notify, faults).run(due)
        if all(result.status == StepStatus.COMPLETE for result in self.results):
            faults.forget()

    def start(self, *, rerun: bool, skip: Container[str]) -> list[Command]:
        """Return the commands to run. Those whose key is in `skip` are running elsewhere."""
        self._close_old_logs()
        ours = [command for command in self.commands if command.key not in skip]
        for command in ours:
            self._count_unseen_success(command)
        left = [command for command in ours if rerun or not self._was_completed(command)]
        if left:
            self._make_log_folder()
        self._to_reset = [
            each.key
            for each in left
            if self.record.status(each.key, RUN_STEP) == StepStatus.COMPLETE
        ]
        return left

    def reset_for_rerun(self, keep: Container[str] = ()) -> None:
        """Call this only once work has begun, so that a refused --rerun keeps the record."""
        while self._to_reset:
            if (key := self._to_reset.pop()) not in keep:
                self.record.mark(key, RUN_STEP, StepStatus.NOT_STARTED)

    async def still_to_run(self, commands: Sequence[Command]) -> list[Command]:
        """A command that has outlived a killed run is waited for, and its success counts."""
        left = []
        for command in commands:
            last = self.record.entry(command.key, RUN_STEP)
            if self._is_running(command):
                self._notify(
                    f"a command of an earlier run is still writing to {last.detail}; waiting"
                )
            while self._is_running(command):
                await asyncio.sleep(_RUNNING_CHECK_SECONDS)
            self._count_unseen_success(command)
            if last.status != StepStatus.IN_PROGRESS or not self._was_completed(command):
                left.append(command)
        return left

    def _is_running(self, command: Command) -> bool:
        last = self.record.entry(command.key, RUN_STEP)
        if last.status == StepStatus.IN_PROGRESS:
            with suppress(FileNotFoundError), self._receipt(last.detail).open("r+b") as receipt:
                return not try_lock(receipt)
        return False

    def _count_unseen_success(self, command: Command) -> None:
        last = self.record.entry(command.key, RUN_STEP)
        with suppress(FileNotFoundError):
            if last.status == StepStatus.IN_PROGRESS and self._receipt(last.detail).read_bytes():
                self._conclude(command, StepStatus.COMPLETE, last.detail)

    def _was_completed(self, command: Command) -> bool:
        """If so, it is added to the results."""
        last = self.record.entry(command.key, RUN_STEP)
        if last.status != StepStatus.COMPLETE:
            return False
        self.results.append(
            CommandResult(command.line, command.text, StepStatus.COMPLETE, last.detail)
        )
        return True

    def _receipt(self, log: str) -> Path:
        """A file that is locked while a command runs, and not empty once it has succeeded."""
        digest = hashlib.sha256(well_formed(log).encode()).hexdigest()[:32]
        return self.record.path.with_name(f"{digest}.running")

    def _conclude(self, command: Command, status: StepStatus, log: str) -> None:
        self.record.mark(command.key, RUN_STEP, status, log)
        self._receipt(log).unlink(missing_ok=True)

    def report(self, result: CommandResult) -> None:
        self.results.append(result)
        self._on_result(result)

    def _close_old_logs(self) -> None:
        """The folder may be one that the user shares, so only what syncctl made is changed."""
        for path in self.logs.glob("*"):
            if _OWN_NAME.fullmatch(path.name) and not path.is_symlink():
                with suppress(OSError):  # It is another user's, or the disk has no modes.
                    path.chmod(path.stat().st_mode & 0o700)

    def _make_log_folder(self) -> None:
        try:
            self.logs.mkdir(0o700, parents=True, exist_ok=True)
            # It may be there from another user's run of this file.
            tempfile.TemporaryFile(dir=self.logs).close()
        except OSError as error:
            raise InvalidInput(
                f"cannot write to the folder {self.logs}: {error.strerror}",
                "Name another with --output.",
            ) from error

    async def _run_one(self, command: Command, held: Claim, environment: dict[str, str]) -> bool:
        """Return whether it succeeded."""
        self.reset_for_rerun()
        log, started = str(self.logs / command.log_name), time.monotonic()
        with (
            open(log, "wb", opener=open_private) as output,
            open(self._receipt(log), "wb", opener=open_private) as receipt,
            _script_pipe() as script,
        ):
            try_lock(receipt)
            self.record.mark(command.key, RUN_STEP, StepStatus.IN_PROGRESS, log)
            keeper = Keeper(
                ["bash", "-s", "--", os.fsdecode(command.data)],
                with_own_locale(environment),
                self._time_limit,
                held.descriptors,
                receipt.fileno(),
                orphans_count=command.may_orphan_jobs,
            )
            running = keeper.run(stdin=script, stdout=output, stderr=output)
            code = await within_limit(running, keeper.limit, f"line {command.line}", self._notify)
        seconds = round(time.monotonic() - started, 3)
        status = StepStatus.FAILED if code else StepStatus.COMPLETE
        self._conclude(command, status, log)
        paths = [device.path for device in held.devices]
        self.report(
            CommandResult(command.line, command.text, status, log, paths[0], code, seconds, paths)
        )
        return not code


def _script_pipe() -> FileIO:
    reading, writing = os.pipe()
    with FileIO(writing, "w") as pipe:
        pipe.write(LINE_SCRIPT.encode())
    return FileIO(reading)
