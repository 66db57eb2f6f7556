"""Whatever a user wrote and did not delete ends up in the folder, under a visible name.

Random histories of edits, commands and faults are played on two PCs and two handhelds; the checks
are in stateful/. The suite plays one fixed seed. This plays new ones for half an hour:

    SYNCD_TEST_SECONDS=1800 pytest -s tests/tools/sync/test_convergence.py -k random
"""

import itertools
import os
import time

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.tools.sync.stateful.commands import command_server
from tests.tools.sync.stateful.steps import histories, play

SECONDS = float(os.environ.get("SYNCD_TEST_SECONDS", 0))
FIRST_SEED = int(os.environ.get("SYNCD_TEST_SEED", 1))
HISTORIES_PER_SEED = 6

# The shortest history for each way in which files have been, or could be, lost.
KNOWN_HISTORIES = {
    "a database is open at one run, and closed by the next": [
        ("add_rows", "desk", "wal", 1),
        ("sync_database", "two-way"),
        ("add_rows", "desk", "wal", 99),
        ("close_database",),
        ("sync_database", "two-way"),
    ],
    "a half-written file is open during a run": [
        ("edit", "desk", "old", "a"),
        ("sync_while_open", ("desk", "A"), "desk", "a", "two-way", True),
    ],
    "a file is saved through the mount around a run, and the clock is ahead": [
        ("set_clock", "A", 2),
        ("sync_while_mount_writes", ("desk", "A"), "a", "CloseHandle", 9),
    ],
    "of two interrupted copies, one has its source edited": [
        ("edit", "A", "append", "a"),
        ("drop_in_mid_file", ("desk", "A"), "two-way", "a", 2),
        ("edit", "laptop", "append", "b.txt"),
        ("drop_in_mid_file", ("laptop", "A"), "push", "b.txt", 2),
        ("edit", "A", "append", "a"),
        ("sync", ("laptop", "A")),
    ],
    "a file is edited between two attempts to copy it": [
        ("edit", "A", "append", "a"),
        ("drop_in_mid_file", ("desk", "A"), "two-way", "a", 2),
        ("edit", "A", "append", "a"),
    ],
    "a deletion is not carried over": [
        ("edit", "desk", "old", "a"),
        ("delete_on_one_side", ("desk", "A"), "desk", "a"),
    ],
    "two collects race for one name": [
        ("edit", "A", "write", "a"),
        ("edit", "B", "write", "a"),
        ("sync_side_by_side", "collect", "collect"),
    ],
    "another pair's run hides that a folder was put back": [
        ("edit", "desk", "old", "a"),
        ("settle",),
        ("edit", "desk", "write", "d/a"),
        ("sync", ("desk", "B")),
        ("put_back", "desk", 2),
    ],
    "an interrupted copy's folder is renamed to a path that is too long": [
        ("edit", "desk", "old", "d/b.txt"),
        ("settle",),
        ("edit", "A", "append", "d/a"),
        ("drop_in_mid_file", ("desk", "A"), "two-way", "d/a", 2),
        ("rename", "desk", "d", "too deep"),
        ("sync", ("desk", "A")),
    ],
    "a rename to a path that is too long": [
        ("edit", "desk", "old", "d/a"),
        ("settle",),
        ("rename", "desk", "d", "too deep"),
        ("sync", ("desk", "A")),
    ],
}


@pytest.fixture(scope="module")
def commands():
    with command_server() as server:
        yield server


@pytest.mark.timeout(SECONDS + 900)
def test_random_histories_lose_nothing(commands, tmp_path):
    deadline = time.monotonic() + SECONDS
    for number in itertools.count(FIRST_SEED):
        print(f"seed {number}", flush=True)

        @seed(number)
        @settings(
            max_examples=HISTORIES_PER_SEED,
            deadline=None,
            database=None,
            # Shrinking takes minutes, so only a long run does it.
            phases=[Phase.generate, Phase.shrink] if SECONDS else [Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(histories(), st.permutations(["modern", "legacy"]), st.booleans())
        def check(steps, generations, hard_links):
            play(commands, tmp_path, steps, generations, hard_links)

        check()
        if time.monotonic() > deadline:
            break


@pytest.mark.parametrize("name", KNOWN_HISTORIES)
def test_known_histories_lose_nothing(commands, tmp_path, name):
    play(commands, tmp_path, KNOWN_HISTORIES[name], hard_links=False)
