import os
import shutil

import pytest

from syncd.handheld.session import MAX_CHUNK_BYTES
from syncd.simulator.store import COLD_BOOT_TIME
from tests.tools.sync.pair import Pair, write

pytestmark = pytest.mark.usefixtures("generation")

FILES = {"a": "1", "b": "2", "d/c": "3"}


async def test_an_idle_sync_lists_each_folder_once_and_reads_only_the_marker(pair):
    await pair.start_with({f"{folder}/{file}": "x" for folder in "abcdef" for file in "123"})
    assert (await pair.sync()).summary() == "nothing to do, 18 files unchanged"
    assert list(pair.unit.read_from) == ["\\My Documents\\Survey\\.syncd-marker"]
    assert pair.unit.calls.total() <= 7 + 8 + 3 * 18


@pytest.mark.parametrize("folders", [1, 100])
async def test_an_idle_sync_opens_only_as_many_files_as_130_calls_allow(pair, folders):
    await pair.start_with({f"{number % folders}/{number}": "x" for number in range(100)})
    assert (await pair.sync()).changes == []
    assert pair.unit.calls.total() <= 130


async def test_every_time_moving_by_an_hour_costs_one_reading_and_no_conflict(pair):
    await pair.start_with(FILES)
    pair.unit.store.time_shift = 3600
    write(pair.here, {"a": "edited"})
    (pair.here / "b").unlink()
    await pair.sync()
    assert pair.both() == {"a": "edited", "d/c": "3"}
    await pair.sync()
    assert not [path for path in pair.files_read() if path.endswith("c")]


async def test_an_edit_under_a_reset_clock_wins_though_it_looks_older(pair):
    await pair.start_with(FILES)
    pair.unit.clock.set(COLD_BOOT_TIME)
    write(pair.there, {"a": "9"}, mtime=COLD_BOOT_TIME)
    await pair.sync()
    assert pair.both() == FILES | {"a": "9"}
    await pair.sync()
    assert pair.files_read() == ["\\My Documents\\Survey\\a"]


@pytest.mark.parametrize("offset", [0, -(10**8), 10**8])
async def test_a_second_edit_within_one_mtime_is_seen(pair, offset):
    pair = Pair(pair.unit, pair.here, "/Storage Card/jobs")
    # Ahead of the clock, so that it is still fresh however slow this machine is.
    pair.unit.clock.offset = offset
    mtime = pair.unit.clock.now() + 30
    for text in ("1", "2"):
        write(pair.there, {"a": text}, mtime=mtime)
        await pair.sync()
        assert pair.both() == {"a": text}


async def test_a_pushed_file_is_not_read_once_its_mtime_is_old(pair, generation):
    if generation == "legacy":
        pair.unit.options.quirks = {"refuses-file-times"}
    write(pair.here, FILES)
    await pair.sync()
    pair.unit.clock.offset = 10
    assert (await pair.sync()).changes == []
    assert len(pair.files_read()) == {"modern": 0, "legacy": 3}[generation]
    await pair.sync()
    assert pair.files_read() == []


async def test_an_edit_that_keeps_the_size_is_not_fetched_whole_twice(pair):
    await pair.start_with({"table.sdf": "0" * 2**20})
    write(pair.there, {"table.sdf": "1" + "0" * (2**20 - 1)})
    await pair.sync()
    assert pair.both()["table.sdf"].startswith("10")
    assert pair.unit.calls["ReadFile"] < 2 * 2**20 // MAX_CHUNK_BYTES


def edit_unseen(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


async def test_only_checksum_finds_an_edit_with_the_same_size_and_mtime(pair):
    await pair.start_with(FILES)
    edit_unseen(pair.there / "a", "9")
    assert (await pair.sync()).changes == []
    await pair.sync(checksum=True)
    assert pair.both() == FILES | {"a": "9"}


async def test_such_an_edit_is_still_never_overwritten_or_deleted(pair):
    await pair.start_with(FILES)
    edit_unseen(pair.there / "a", "8")
    edit_unseen(pair.there / "b", "9")
    write(pair.here, {"a": "edited"})
    (pair.here / "b").unlink()
    assert len((await pair.sync()).failures) == 2
    await pair.sync()
    assert pair.both() == {"a": "8", "a.conflict-1": "edited", "b": "9", "d/c": "3"}


async def test_a_local_edit_that_hides_its_time_is_seen(pair):
    await pair.start_with(FILES)
    before = (pair.here / "a").stat().st_ctime_ns
    while (pair.here / "a").stat().st_ctime_ns == before:
        edit_unseen(pair.here / "a", "9")
    await pair.sync()
    assert pair.both() == FILES | {"a": "9"}


async def test_swapped_local_folders_are_seen_though_their_files_have_equal_times(pair):
    for _ in range(100):
        write(pair.here, {"a": None, "b": None})
        for name, data in {"a/x": b"1", "b/x": b"2"}.items():
            # `open` would call stat, after which some kernels give each write its own ctime.
            descriptor = os.open(pair.here / name, os.O_WRONLY | os.O_CREAT)
            os.write(descriptor, data)
            os.utime(descriptor, (10**9, 10**9))
            os.close(descriptor)
        if len({(pair.here / name).stat().st_ctime_ns for name in ("a/x", "b/x")}) == 1:
            break
        shutil.rmtree(pair.here)
    else:
        pytest.skip("this kernel gives each write its own ctime")
    await pair.sync()
    for old, new in ("at", "ba", "tb"):
        (pair.here / old).rename(pair.here / new)
    await pair.sync()
    assert pair.both() == {"a/x": "2", "b/x": "1"}
