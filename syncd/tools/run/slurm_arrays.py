"""The job arrays whose outcome is not yet in the record, and the files that their tasks use.

Each array has a folder among the logs, which the nodes share. For the task with index N:

    N.waiting   the name of the line's log, and the line
    N.started   the same file, once the task has renamed it
    N.result    the exit code, the seconds and the node
    N.slurm     Slurm's own messages

A task runs its line only if it finds one of the first two. So once they are removed, the line can
safely be submitted again, even if that task is requeued or its submission arrives late. A task
that is requeued after its line has succeeded runs nothing either.
"""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from syncd.errors import InvalidInput, SyncdError
from syncd.tools.run.lines import LINE_SCRIPT, Command
from syncd.util.durable import Versioned, decode, open_private, write_atomically
from syncd.util.text import well_formed

# The nodes need only bash. The variables have a prefix, since the line inherits any that the user
# had exported. The files are named from the current folder, so the logs may be moved meanwhile.
# Slurm's messages from before a requeue go to the log, so that they do not count against this
# attempt. The trap lets the line clean up after SIGTERM. The inner cd is there because Slurm starts
# a task in /tmp on a node that lacks the folder. Slurm kills what is left when the task ends, so
# the task waits for every process that has inherited descriptor 9 or SYNCCTL_LINE: Python's
# subprocess drops the one, and `env -i` the other.
_SCRIPT = """\
cd {logs} || exit 1
syncd_task=.{name}/$SLURM_ARRAY_TASK_ID
mv "$syncd_task.waiting" "$syncd_task.started" 2>/dev/null && syncd_first=yes || syncd_first=
{{ read -r syncd_log && IFS= read -r syncd_line; }} <"$syncd_task.started" || exit 1
grep -qs '^0 ' "$syncd_task.result" && ! grep -qsE 'CANCELLED AT|oom.kill' "$syncd_task.slurm" &&
    exit 0
(umask 077 && : >>"$syncd_log")
[ -z "$syncd_first" ] || : >"$syncd_log"
rm -f "$syncd_task.result"
cat "$syncd_task.slurm" >>"$syncd_log"
true >"$syncd_task.slurm"
trap 'exit 143' TERM
syncd_start=$(date +%s)
syncd_code=$(
    trap : TERM
    export SYNCCTL_LINE=$syncd_task
    printf %s {script} |
        (cd "$SLURM_SUBMIT_DIR" && exec bash -s -- "$syncd_line") 9>&1 >>"$syncd_log" 2>&1
    echo $?
)
while grep -qszxF "SYNCCTL_LINE=$syncd_task" /proc/[0-9]*/environ; do sleep 1; done
echo "$syncd_code $(($(date +%s) - syncd_start)) $SLURMD_NODENAME" >"$syncd_task.result"
exit "$syncd_code"
"""

# What slurmstepd writes when it stops a task. The first that matches counts.
_STOP_MESSAGES = {
    rb"Detected \d+ oom.kill event": "OUT_OF_MEMORY",
    rb"CANCELLED AT .* DUE TO TIME LIMIT": "TIMEOUT",
    rb"CANCELLED AT .* DUE TO PREEMPTION": "PREEMPTED",
    rb"CANCELLED AT .* DUE TO NODE FAILURE": "NODE_FAIL",
    rb"CANCELLED AT": "CANCELLED",
}


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    seconds: float
    node: str


class Task(BaseModel):
    key: str
    log: str


class JobArray(BaseModel):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")]
    cluster: str
    logs: str
    job: str | None = None
    """None until Slurm is known to have accepted it. Until then, it is looked for by name."""
    tasks: dict[int, Task]

    @classmethod
    def plan(cls, title: str, cluster: str, logs: Path, lines: Sequence[Command]) -> "JobArray":
        if well_formed(str(logs)) != str(logs):
            raise InvalidInput(f"the path {logs} is not UTF-8", "Name another with --output.")
        if "\\" in str(logs):
            # Slurm drops it, and then expands no pattern in the path.
            raise InvalidInput(f"the path {logs} has a backslash", "Name another with --output.")
        name = re.sub(r"[^A-Za-z0-9.-]", "_", title)[:40] + "-" + os.urandom(6).hex()
        tasks = {n: Task(key=line.key, log=line.log_name) for n, line in enumerate(lines)}
        return cls(name=name, cluster=cluster, logs=str(logs), tasks=tasks)

    @property
    def folder(self) -> Path:
        return Path(self.logs, f".{self.name}")

    @property
    def script(self) -> str:
        return _SCRIPT.format(
            logs=shlex.quote(self.logs), name=self.name, script=shlex.quote(LINE_SCRIPT)
        )

    def find_moved_logs(self, logs: Path) -> None:
        """Look for the folder among today's logs, and then in each folder beside them."""
        if not self.folder.exists():
            places = (logs / self.folder.name, *logs.parent.glob(f"*/{self.folder.name}"))
            self.logs = next((str(each.parent) for each in places if each.exists()), self.logs)

    def task_id(self, index: int) -> str:
        return f"{self.job or self.name}_{index}"

    def log(self, index: int) -> Path:
        return Path(self.logs, self.tasks[index].log)

    def sbatch_options(self, at_once: int | None) -> list[str]:
        indexes = f"0-{len(self.tasks) - 1}" + (f"%{at_once}" if at_once else "")
        messages = str(self.folder).replace("%", "%%") + "/%a.slurm"
        return [
            f"--array={indexes}",
            f"--job-name={self.name}",
            f"--output={messages}",
            f"--error={messages}",
            "--open-mode=append",
        ]

    def write_lines(self, lines: Sequence[Command]) -> None:
        self.folder.mkdir(0o700)
        for index, line in enumerate(lines):
            with open(self._file(index, "waiting"), "wb", opener=open_private) as file:
                file.write(b"%b\n%b\n" % (line.log_name.encode(), line.data))

    def withdraw(self, index: int) -> bool:
        """Return True if the task has not started, in which case it never will."""
        try:
            self._file(index, "waiting").unlink()
        except FileNotFoundError:
            return False
        return True

    def has_started(self, index: int) -> bool:
        return any(self._file(index, kind).exists() for kind in ("started", "result"))

    def outcome(self, index: int) -> Outcome | None:
        with suppress(FileNotFoundError, ValueError):
            code, seconds, node = self._file(index, "result").read_text().split()
            return Outcome(int(code), int(seconds), node)
        return None

    def stopped_state(self, index: int) -> str | None:
        """A stopped line may still exit with 0, and the controller soon forgets that it was."""
        messages = self._messages(index)
        found = (state for text, state in _STOP_MESSAGES.items() if re.search(text, messages))
        return next(found, None)

    def close(self, index: int) -> None:
        """Keep the task from running again, and add Slurm's messages to the line's log."""
        self._file(index, "started").unlink(missing_ok=True)
        if messages := self._messages(index):
            with open(self.log(index), "ab", opener=open_private) as log:
                log.write(messages)

    def _messages(self, index: int) -> bytes:
        with suppress(FileNotFoundError):
            return self._file(index, "slurm").read_bytes()
        return b""

    def _file(self, index: int, kind: str) -> Path:
        return self.folder / f"{index}.{kind}"


class _Saved(Versioned):
    arrays: list[JobArray]


def read_arrays(path: Path) -> list[JobArray]:
    if not path.exists():
        return []
    try:
        return decode(path.read_bytes(), _Saved, path).arrays
    except ValidationError:
        raise SyncdError(
            f"{path} is damaged, so it is not known which lines Slurm has",
            "Remove it once `squeue --me` lists none of them.",
        ) from None


def save_arrays(path: Path, arrays: Sequence[JobArray]) -> None:
    """Arrays with no tasks left are dropped, with their folders."""
    if unfinished := [array for array in arrays if array.tasks]:
        write_atomically(path, _Saved(arrays=unfinished).model_dump_json().encode())
    else:
        path.unlink(missing_ok=True)
    for array in arrays:
        if not array.tasks:
            shutil.rmtree(array.folder, ignore_errors=True)
