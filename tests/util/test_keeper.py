"""Running a command in the background, to the end of all that it starts."""

import asyncio
import os

import psutil
import pytest

from syncd.util.keeper import Keeper
from syncd.util.processes import CommandNotFound


async def test_a_missing_program_is_reported():
    with pytest.raises(CommandNotFound):
        await Keeper(["no-such-program"], os.environ).run()


@pytest.mark.parametrize("turns", range(1, 8))
async def test_cancelling_during_the_start_leaves_nothing_running(tmp_path, turns):
    running = asyncio.create_task(Keeper(["sleep", "170"], os.environ).run(cwd=tmp_path))
    for _ in range(turns):
        await asyncio.sleep(0)
    running.cancel()
    await asyncio.wait([running])
    assert str(tmp_path) not in [each.info["cwd"] for each in psutil.process_iter(["cwd"])]
