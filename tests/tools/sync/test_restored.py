"""Folders that are put back from older copies, moved, or collected from behind a pair's back."""

import shutil

import pytest

from syncd.tools.backup import saving
from syncd.tools.backup.restoring import restore_snapshot
from tests.tools.sync.pair import Pair, tree, write

FILES = {"a": "1", "d/b": "2"}


def put_back(copy, folder, over=False):
    if not over:
        shutil.rmtree(folder)
    shutil.copytree(copy, folder, dirs_exist_ok=True)


@pytest.fixture
def second_pc(second_user, tmp_path):
    """The same handheld folder, synced with another local folder and state folder."""
    second_user.here = tmp_path / "second-local"
    return second_user


async def keep_busy(pair):
    """Make more changing runs than the other pair has made since the copy."""
    for number in range(3):
        write(pair.there, {"count": "x" * number})
        assert (await pair.sync()).ok


@pytest.mark.parametrize("over", [False, True])
async def test_another_handheld_does_not_hide_a_restored_local_folder(pair, direct, tmp_path, over):
    other = Pair((await direct())[0], pair.here)
    await pair.start_with(FILES)
    await other.sync()
    shutil.copytree(pair.here, tmp_path / "copy")
    write(pair.there, {"a": "later", "new": "3"})
    await pair.sync()
    put_back(tmp_path / "copy", pair.here, over)
    await keep_busy(other)
    for dry_run in (True, False):
        [note] = (await pair.sync(dry_run=dry_run)).notes
        assert "local folder is an older copy" in note
    await other.sync()
    expected = FILES | {"a": "later", "a.conflict-1": "1", "new": "3", "count": "xx"}
    assert pair.both() == other.both() == expected


async def test_another_pc_does_not_hide_a_restored_handheld_folder(pair, second_pc, tmp_path):
    await pair.start_with(FILES)
    await second_pc.sync()
    shutil.copytree(pair.there, tmp_path / "copy")
    write(pair.here, {"a": "later", "new": "3"})
    await pair.sync()
    put_back(tmp_path / "copy", pair.there)
    await keep_busy(second_pc)
    assert "handheld's folder is an older copy" in (await pair.sync()).notes[0]
    assert pair.both() == FILES | {"a.conflict-1": "later", "new": "3", "count": "xx"}


async def test_two_pcs_taking_turns_never_need_a_merge(pair, second_pc):
    await pair.start_with(FILES)
    await second_pc.sync()
    for each, name in ((pair, "a"), (second_pc, "d/b")):
        (each.here / name).unlink()
        for turn in (each, pair, second_pc):
            assert (await turn.sync()).notes == []
    assert pair.both() == second_pc.both() == {"d": None}


async def test_another_pc_sees_a_pushed_edit_that_kept_its_size_and_mtime(pair, second_pc):
    for text in "12":
        write(pair.here, {"a": text}, mtime=10**9)
        for each in (pair, second_pc):
            await each.sync()
        assert second_pc.both() == {"a": text}


async def test_a_copy_taken_during_a_run_is_an_older_copy(pair, tmp_path):
    await pair.start_with(FILES)
    write(pair.there, {"new": "3"})

    def copy():
        shutil.copytree(pair.here, tmp_path / "copy")

    pair.unit.faults.run(copy, call="ReadFile", path="new")
    await pair.sync()
    put_back(tmp_path / "copy", pair.here)
    await pair.sync()
    assert pair.both() == FILES | {"new": "3"}


@pytest.mark.parametrize("event", ["moved", ".syncd-folder", ".syncd-marker"])
async def test_an_edit_on_one_side_is_no_conflict_under_a_new_identity(pair, tmp_path, event):
    await pair.start_with(FILES | {"c": "3"})
    if event == "moved":
        pair = Pair(pair.unit, pair.here.rename(tmp_path / "moved"))
    else:
        ((pair.here if event == ".syncd-folder" else pair.there) / event).unlink()
    write(pair.here, {"a": "edited here"})
    write(pair.there, {"d/b": "edited there"})
    (pair.here / "c").unlink()
    assert "deleting nothing" in (await pair.sync()).notes[0]
    assert pair.both() == {"a": "edited here", "d/b": "edited there", "c": "3"}
    (pair.here / "c").unlink()
    assert (await pair.sync()).notes == []
    assert "c" not in pair.both()


async def test_removing_the_run_counts_makes_restored_files_conflicts(pair):
    await pair.start_with(FILES)
    write(pair.there, {"a": "from a backup"})
    (pair.here / ".syncd-runs").unlink()
    assert "deleting nothing" in (await pair.sync()).notes[0]
    assert pair.both() == FILES | {"a": "from a backup", "a.conflict-1": "1"}


async def test_an_older_copy_at_another_path_reverts_nothing(pair, tmp_path):
    await pair.start_with(FILES)
    copy = Pair(pair.unit, shutil.copytree(pair.here, tmp_path / "copy"))
    write(pair.there, {"a": "later"})
    await pair.sync()
    await copy.sync()
    assert copy.both() == FILES | {"a": "later", "a.conflict-1": "1"}


@pytest.mark.parametrize("collected", ["", "/..", "/d"])
async def test_files_collected_into_another_folder_are_not_deleted(pair, tmp_path, collected):
    await pair.start_with({"d/a.csv": "1", "b.ini": "2"})
    inbox = Pair(pair.unit, tmp_path / "inbox", pair.remote + collected)
    assert len((await inbox.sync(mode="collect", exclude=["*.ini"])).changes) == 1
    (pair.there / "b.ini").unlink()
    assert (await pair.sync(mode="pull")).notes == []
    assert tree(pair.here) == {"d/a.csv": "1"}


async def test_files_collected_by_another_pc_are_not_deleted(pair, second_pc):
    await pair.start_with(FILES)
    await second_pc.sync(mode="collect", exclude=["a"])
    assert "were collected" in (await pair.sync(mode="pull")).notes[0]
    assert tree(pair.here) == FILES
    (pair.there / "a").unlink()
    assert (await pair.sync(mode="pull")).notes == []
    assert tree(pair.here) == {"d/b": "2"}


async def test_a_restored_backup_replaces_no_newer_work(pair, second_pc, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "SETTLING_SECONDS", 0)
    await pair.start_with(FILES)
    async with pair.unit.open() as handheld:
        await saving.back_up(handheld, tmp_path / "backups", registry=False)
        write(pair.here, {"d/b": "newer"})
        assert (await pair.sync()).ok and (await second_pc.sync()).ok
        restored = await restore_snapshot(handheld, tmp_path / "backups", registry=False)
    assert "Survey is a synced folder" in restored.notes[-1]
    for each in (pair, second_pc):
        assert "merging" in (await each.sync()).notes[0]
        assert {"2", "newer"} <= set(each.both().values())
        assert "newer" not in [text for *_, text in each.trashed()]


@pytest.mark.parametrize("side", ["here", "there"])
@pytest.mark.parametrize("replaced", ["the folder", "its files, after the advice"])
async def test_a_copy_without_sync_s_own_files_undoes_no_later_work(pair, side, replaced):
    await pair.start_with(FILES)
    write(pair.here, {"a": "later", "new": "3"})
    await pair.sync()
    if replaced == "the folder":
        shutil.rmtree(getattr(pair, side))
    else:
        (getattr(pair, side) / "new").unlink()
        (pair.here / ".syncd-runs").unlink()
    write(getattr(pair, side), FILES)
    assert "deleting nothing" in (await pair.sync()).notes[0]
    assert sorted(pair.both().values()) == ["1", "2", "3", "later"]
