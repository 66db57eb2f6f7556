"""With `no_delete`, the other side keeps its copy of a deleted file, which does not come back."""

import shutil
import time

import pytest

from syncd.tools.sync.pairing import force_merge
from tests.tools.sync.pair import REMOTE, tree, write

pytestmark = pytest.mark.parametrize("mode", ["two-way", "pull"])


async def test_nothing_is_deleted_and_nothing_returns(pair, mode):
    await pair.start_with({"d/gone": "1", "edited": "2", "moved": "3", "old/a": "4", "empty": None})
    shutil.rmtree(pair.there / "d")
    (pair.there / "empty").rmdir()
    (pair.there / "moved").rename(pair.there / "new")
    (pair.there / "old").rename(pair.there / "renamed")
    write(pair.there, {"edited": "22"})
    there = tree(pair.there)
    assert (await pair.sync(mode=mode, no_delete=True)).ok
    assert tree(pair.here) == there | {"d/gone": "1", "empty": None}
    assert (await pair.sync(mode=mode, no_delete=True)).changes == []
    # A later run that forgets the option does not catch up on the deleted files.
    assert (await pair.sync(mode=mode)).ok
    assert (tree(pair.here), tree(pair.there)) == (there | {"d/gone": "1"}, there)


async def test_a_new_file_neither_replaces_nor_renames_a_kept_one(pair, mode):
    await pair.start_with({"a.csv": "monday", "b.csv": "same"})
    (pair.there / "a.csv").unlink()
    (pair.there / "b.csv").unlink()
    await pair.sync(mode=mode, no_delete=True)
    write(pair.there, new := {"a.csv": "tuesday", "c.csv": "same"})
    for _ in range(2):
        assert (await pair.sync(mode=mode, no_delete=True)).ok
    assert tree(pair.here) == new | {"a.conflict-1.csv": "monday", "b.csv": "same"}
    assert tree(pair.there) == new


async def test_a_kept_file_makes_way_for_a_folder(pair, mode):
    await pair.start_with({"x": "1"})
    (pair.there / "x").unlink()
    write(pair.there, {"x/y": "2"})
    assert (await pair.sync(mode=mode, no_delete=True)).ok
    assert tree(pair.here) == {"x.conflict-1": "1", "x/y": "2"}


async def test_a_file_that_is_put_back_is_new_once_the_kept_copy_is_gone(pair, mode):
    await pair.start_with({"a": "1"})
    (pair.there / "a").unlink()
    await pair.sync(mode=mode, no_delete=True)
    (pair.here / "a").rename(pair.there / "a")
    assert (await pair.sync(mode=mode)).ok and pair.both() == {"a": "1"}


async def test_what_is_deleted_on_the_receiving_side_stays_away(pair, mode):
    await pair.start_with({"done/a": "1", "b": "2", "edited": "3"})
    shutil.rmtree(pair.here / "done")
    (pair.here / "edited").unlink()
    write(pair.there, {"edited": "33"})
    for _ in range(2):
        assert (await pair.sync(mode=mode, no_delete=True)).ok
        assert tree(pair.here) == {"b": "2", "edited": "33"}
    assert (await pair.sync(mode=mode)).ok
    assert "done/a" in tree(pair.there).keys() - tree(pair.here).keys()


@pytest.mark.parametrize("settled", [True, False])
async def test_another_file_with_the_same_contents_is_no_rename(pair, mode, settled):
    mode = mode.replace("pull", "push")
    write(pair.here, {"mon.csv": "1"}, mtime=None if settled else time.time())
    await pair.sync(mode=mode, no_delete=True)
    (pair.here / "mon.csv").unlink()
    write(pair.here, {"tue.csv": "1"})
    await pair.sync(mode=mode, no_delete=True)
    assert tree(pair.there) == {"mon.csv": "1", "tue.csv": "1"}


@pytest.mark.parametrize("cause", ["moved", "restored"])
async def test_a_merge_brings_back_no_deleted_file(pair, mode, cause):
    await pair.start_with({"a": "1", "b": "22", "c": "333"})
    (pair.here / "a").unlink()
    (pair.there / "b").unlink()
    await pair.sync(mode=mode, no_delete=True)
    if cause == "moved":
        pair.here = pair.here.rename(pair.here.with_name("elsewhere"))
    else:
        async with pair.unit.open() as handheld:
            await force_merge(handheld.files, [f"{REMOTE[1:]}/c"])
    assert "merging" in (await pair.sync(mode=mode, no_delete=True)).notes[0]
    assert (await pair.sync(mode=mode, no_delete=True)).ok
    assert (sorted(tree(pair.here)), sorted(tree(pair.there))) == (["b", "c"], ["a", "c"])


async def test_a_wiped_handheld_is_refilled(pair, mode):
    mode = mode.replace("pull", "push")
    await pair.start_with({"a": "1", "b": "22"})
    (pair.there / "a").unlink()
    assert (await pair.sync(mode=mode, no_delete=True)).changes == []
    shutil.rmtree(pair.there)
    await pair.sync(mode=mode, no_delete=True)
    assert pair.both() == {"a": "1", "b": "22"}


@pytest.mark.parametrize("runner", ["a new user", "a user who missed them", "a lost state"])
async def test_a_pair_with_no_record_brings_back_no_deleted_file(
    pair, second_user, sync_state, mode, runner
):
    await pair.start_with({"c": "0"})
    if runner == "a user who missed them":
        await second_user.sync()
    await pair.start_with({"a": "1", "d/b": "2", "edited": "3"})
    for name in ("a", "edited"):
        (pair.here / name).unlink()
    shutil.rmtree(pair.there / "d")
    await pair.sync(mode=mode, no_delete=True)
    write(pair.there, {"edited": "4", "new": "5"})
    if runner == "a lost state":
        shutil.rmtree(sync_state)
    first = pair if runner == "a lost state" else second_user
    changes = (await first.sync(mode=mode, no_delete=True, dry_run=True)).changes
    assert [change.path for change in changes] == ["edited", "new"]
    for each in (first, first, pair):
        assert (await each.sync(mode=mode, no_delete=True)).ok
        both = {"c": "0", "edited": "4", "new": "5"}
        assert (tree(pair.here), tree(pair.there)) == (both | {"d/b": "2"}, both | {"a": "1"})


async def test_a_deletion_is_forgotten_with_the_kept_copy(pair, second_user, mode):
    await pair.start_with({"a": "1"})
    (pair.here / "a").unlink()
    await pair.sync(mode=mode, no_delete=True)
    (pair.there / "a").unlink()
    await pair.sync(mode=mode, no_delete=True)
    assert pair.leftovers() == []
    write(pair.there, {"a": "1"})
    await second_user.sync(mode=mode, no_delete=True)
    assert pair.both() == {"a": "1"}
