import os
import shutil
import stat
import time
from datetime import UTC, datetime, timedelta

import pytest

from syncd.errors import DeviceLost, InvalidInput, SyncdError
from syncd.tools.sync.models import Side
from syncd.tools.sync.trash import Trash
from syncd.tools.trash.commands import choose
from syncd.util.durable import NewerFormat
from tests.support.daemons import CALLER_UID, SERVICE_UID, needs_root
from tests.tools.sync.pair import REMOTE, pair_in, tree, write
from tests.tools.sync.sqlite_file import NAME, Program


@pytest.fixture(autouse=True)
def sync_state(tmp_path_factory, monkeypatch):
    """Outside `tmp_path`, which is the synced folder of most of these tests."""
    monkeypatch.setenv("XDG_STATE_HOME", str(state := tmp_path_factory.mktemp("state")))
    return state / "syncd" / "sync"


def run_of(days_ago):
    return (datetime.now(UTC) - timedelta(days=days_ago)).strftime("%Y%m%d-%H%M%S.%f")


@pytest.fixture
def runs(tmp_path):
    old, new = run_of(2), run_of(1)
    files = {f"{old}/local/d/a.txt": "1", f"{old}/local/b": "2", f"{new}/handheld/d/a.txt": "3"}
    write(tmp_path / ".syncd-trash", files)
    return old, new


@pytest.mark.parametrize(
    "path", ["d", "d/", "./D/A.TXT", "d\\a.txt", "{}/d/a.txt", "A.txt", "*.TXT", "d/?.*"]
)
def test_the_newest_version_comes_back(tmp_path, runs, path):
    [file] = choose(tmp_path, [path.format(tmp_path)], None)
    assert file.restore() == tmp_path / "d/a.txt"
    assert tree(tmp_path) == {"d/a.txt": "3"}


def test_restoring_overwrites_nothing_and_can_be_repeated(tmp_path, runs):
    write(tmp_path, {"d/a.txt": "current"})
    for file in 2 * choose(tmp_path, ["."], runs[0]):
        file.restore()
    assert tree(tmp_path) == {"d/a.txt": "current", "d/a.restored-1.txt": "1", "b": "2"}


def test_a_file_in_its_folders_place_calls_for_another_folder(tmp_path, runs):
    write(tmp_path, {"d": "a file"})
    [file] = choose(tmp_path, ["d"], None)
    with pytest.raises(SyncdError, match="d is a file now"):
        file.restore()
    assert file.restore(tmp_path / "other").read_text() == "3"


def test_asking_for_what_is_not_there_is_an_error(tmp_path, runs):
    with pytest.raises(InvalidInput, match=f"holds no b from {runs[1]}"):
        choose(tmp_path, ["d", "b"], runs[1])
    for path in ("./a.txt", "*.csv", "e/*"):
        with pytest.raises(InvalidInput, match="holds no"):
            choose(tmp_path, [path], None)


def test_a_path_wins_over_a_name_and_a_name_over_a_pattern(tmp_path):
    names = ("a", "d/a", "d/b", "e/b", "d/[x]", "d/x")
    write(tmp_path / ".syncd-trash" / run_of(1) / "local", dict.fromkeys(names, "1"))
    chosen = choose(tmp_path, ["a", "b", "[x]"], None)
    assert sorted(file.path for file in chosen) == ["a", "d/[x]", "d/b", "e/b"]


def test_one_path_can_be_trashed_twice_in_a_run(tmp_path):
    trash = Trash(tmp_path)
    for text in "12":
        trash.place_for(Side.HANDHELD, "a").write_text(text)
    assert [file.file.read_text() for file in trash.files()] == ["1", "2"]


async def test_a_sync_removes_what_is_past_thirty_days_and_nothing_else(pair):
    kept = {f"{run_of(29)}/local/a": "1", "2024 notes/b": "2"}
    write(pair.here / ".syncd-trash", kept | {f"{run_of(31)}/local/a": "3"})
    await pair.sync(dry_run=True)
    assert len(pair.trashed()) == 2
    await pair.sync()
    assert tree(pair.here / ".syncd-trash") == kept


async def test_a_read_only_folder_can_be_pushed_and_has_its_trash_elsewhere(pair, monkeypatch):
    # Permissions do not bind root, who may be running this.
    monkeypatch.setattr("os.access", lambda path, mode: path != pair.here)
    for text in ("1", "22"):
        write(pair.here, {"a": text})
        assert (await pair.sync(mode="push")).ok
    assert [path.name for path in pair.here.iterdir()] == ["a"]
    assert (pair.both(), pair.trashed()) == ({"a": "22"}, [("handheld", "a", "1")])


def test_a_newer_trash_is_refused(tmp_path):
    write(tmp_path, {".syncd-trash/format.json": '{"version": 2}'})
    with pytest.raises(NewerFormat):
        Trash(tmp_path)


def open_to_others(file, top):
    """Whether a user who can enter `top` can read the file."""
    above = [folder for folder in file.parents if top in folder.parents]
    return bool(file.stat().st_mode & 0o044) and all(one.stat().st_mode & 0o011 for one in above)


@pytest.mark.parametrize("deleted", ["here", "there"])
@pytest.mark.parametrize("restored", ["in place", "over open namesakes", "elsewhere"])
async def test_a_private_file_stays_private(pair, tmp_path, deleted, restored):
    private = {"key": "1", "closed/deep/a": "2"}
    await pair.start_with(private | {"b": "3", "c": "4", "d": "5"})
    pair.here.chmod(0o777)
    (pair.here / "key").chmod(0o600)
    (pair.here / "closed").chmod(0o700)
    (getattr(pair, deleted) / "key").unlink()
    shutil.rmtree(getattr(pair, deleted) / "closed")
    assert (await pair.sync()).ok
    if restored == "over open namesakes":
        write(pair.here, dict.fromkeys(private, "for all"))
    to = tmp_path / "elsewhere" if restored == "elsewhere" else None
    files = Trash(pair.here).files()
    assert {file.path: file.restore(to).read_text() for file in files} == private
    for file in files:
        assert not open_to_others(file.file, pair.here)
        assert not open_to_others(file.restore(to), to or pair.here)


async def test_a_shared_folder_keeps_its_permissions_in_the_trash_and_after_it(pair):
    await pair.start_with({"d/a": "1", "b": "2", "c": "3"})
    modes = {".": 0o2770, "d": 0o2770, "d/a": 0o660}
    for path, mode in modes.items():
        (pair.here / path).chmod(mode)
    shutil.rmtree(pair.there / "d")
    assert (await pair.sync()).ok and not (pair.here / "d").exists()
    choose(pair.here, ["a"], None)[0].restore()
    for path, mode in (modes | {".syncd-trash": 0o2775}).items():
        assert stat.S_IMODE((pair.here / path).stat().st_mode) == mode


def test_a_run_that_an_earlier_release_left_open_is_closed_and_found_again(tmp_path, runs):
    files = Trash(tmp_path).files()
    assert len(files) == 3 and not any(open_to_others(file.file, tmp_path) for file in files)
    [file] = choose(None, ["a.txt"], runs[0])
    assert not open_to_others(file.restore(), tmp_path)
    write(tmp_path / ".syncd-trash" / run_of(3), {"handheld/key": "4"})
    assert not open_to_others(choose(None, ["key"], None)[0].restore(), tmp_path)


def test_a_name_that_is_in_two_trashes_needs_its_folder(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        Trash(tmp_path / name).place_for(Side.LOCAL, "x").write_text(name)
    with pytest.raises(InvalidInput, match=f"{tmp_path}/a and {tmp_path}/b"):
        choose(None, ["x"], None)


async def test_what_a_mount_could_not_save_comes_back_here(syncctl, tmp_path, sync_state):
    unsaved = {"2026-03-02-141502-Scanner-k3x9/Job/a.csv": "1", "other/.syncd-copy": "2"}
    write(sync_state.with_name("unsaved"), unsaved)
    (here := tmp_path / "here").mkdir()
    env = {"XDG_STATE_HOME": str(sync_state.parents[1])}
    [file] = (await syncctl("trash", "list", "--json", env=env)).json()
    assert (file["side"], file["path"]) == ("mount", "Job/a.csv")
    await syncctl("trash", "restore", "--run", file["run"], ".", cwd=here, env=env)
    assert tree(here) == {"Job/a.csv": "1"} and not open_to_others(here / "Job/a.csv", here)


@pytest.mark.parametrize(
    ("cwd", "path"), [(".", "s/d/a"), ("s/d", "./a"), ("s/d", "."), ("s", "d"), ("t", "../s/d/a")]
)
def test_a_path_is_taken_from_the_current_folder(tmp_path, monkeypatch, cwd, path):
    for name in "st":
        (tmp_path / name / "d").mkdir(parents=True)
        for trashed in ("d/a", "b"):
            Trash(tmp_path / name).place_for(Side.LOCAL, trashed).write_text(name)
    monkeypatch.chdir(tmp_path / cwd)
    assert [file.restore() for file in choose(None, [path], None)] == [tmp_path / "s/d/a"]


async def test_a_subfolder_and_a_backup_folder_as_arguments(syncctl, tmp_path, runs, sync_state):
    async def trash(*arguments):
        env = {"XDG_STATE_HOME": str(sync_state.parents[1])}
        return (await syncctl("trash", *arguments, "--json", cwd=tmp_path, env=env)).json()

    write(tmp_path, {"d/other": "4", "bk/.syncd-replaced/2026-03-02T141502Z/files/c": "5"})
    assert [file["path"] for file in await trash("list", "d")] == ["d/a.txt"] * 2
    assert [file["path"] for file in await trash("restore", "d", "b")] == ["d/a.txt", "b"]
    await trash("list", "bk")
    assert [file["path"] for file in await trash("restore", "c")] == ["c"]


async def test_a_database_and_its_journal_are_named_once(syncctl, tmp_path, sync_state):
    (kept := tmp_path / ".syncd-trash" / run_of(1) / "handheld").mkdir(parents=True)
    Program(kept).crash()
    (kept / f"{NAME}-shm").unlink()
    env = {"XDG_STATE_HOME": str(sync_state.parents[1])}
    result = await syncctl("trash", "restore", tmp_path, ".", env=env)
    assert result.out.splitlines() == [str(tmp_path / NAME)] and (tmp_path / f"{NAME}-wal").exists()


@needs_root
async def test_root_leaves_a_file_with_its_owner(pair):
    await pair.start_with({"d/a": "1"})
    for path, mode in {"d": 0o700, "d/a": 0o600}.items():
        os.chown(pair.here / path, CALLER_UID, CALLER_UID)
        (pair.here / path).chmod(mode)
    write(pair.there, {"d/a": "22"})
    assert (await pair.sync()).ok and pair.both() == {"d/a": "22"}
    [old] = Trash(pair.here).files()
    for path in (pair.here / "d/a", old.file, old.file.parent):
        assert (path.stat().st_uid, path.stat().st_mode & 0o077) == (CALLER_UID, 0)


@needs_root
@pytest.mark.parametrize(("group", "mode"), [(0, 0o777), (65534, 0o2770)])
async def test_two_users_get_back_what_they_could_read(
    start_daemon, dock_at, syncctl, open_folder, group, mode
):
    async def run_as(user, *arguments):
        env = {"XDG_STATE_HOME": open_folder / str(user)}
        return await syncctl(*arguments, user=user, groups=[65534], env=env)

    async def listed_for(user):
        return [file["path"] for file in (await run_as(user, "trash", "list", "--json")).json()]

    unit = await dock_at(daemon=await start_daemon('[access]\ngroup = "nogroup"\n'))
    here, owner, other = open_folder / "shared", CALLER_UID, SERVICE_UID
    for folder in (here, open_folder / str(owner), open_folder / str(other)):
        folder.mkdir()
        os.chown(folder, -1, group)
        folder.chmod(mode)
    write(unit.path(REMOTE), dict.fromkeys("abcdefgh", "1"))
    for user in (owner, other):
        await run_as(user, "sync", here, REMOTE)
    for path in (unit.path(REMOTE) / "a", here / "b"):
        path.unlink()
    write(here, {"c": "22"})
    await run_as(other, "sync", here, REMOTE)
    assert await listed_for(owner) == ["a", "c"]
    assert (await run_as(owner, "trash", "restore", "a", "c")).err == ""
    assert "Only the owner can read" in (await run_as(other, "trash", "restore", "b")).err
    assert stat.S_IMODE((here / "b").stat().st_mode) == 0o600
    (here / "b").chmod(0o644)
    (here / "d").chmod(0o600)
    (unit.path(REMOTE) / "d").unlink()
    await run_as(owner, "sync", here, REMOTE)
    assert sorted(tree(unit.path(REMOTE))) == ["a", "b", "c", "c.restored-1", *"efgh"]
    assert await listed_for(other) == ["a", "b", "c"]


async def test_an_earlier_trashing_does_not_undo_a_later_deletion(tmp_path):
    async with pair_in(tmp_path) as pair:
        await pair.start_with({"kept": "0"})
        recent = time.time()
        for _ in range(2):
            write(pair.here, {"a": "1"}, mtime=recent)
            await pair.sync()
            pair.unit.path(f"{REMOTE}/a").unlink()
            await pair.sync()
            assert tree(pair.here) == {"kept": "0"}


@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.parametrize("between", ["nothing", "a dry run", "a run that dies"])
async def test_a_restored_file_stays_for_a_pair_that_never_saw_it_go(
    pair, second_user, fresh, between
):
    # Ahead of the clock, so that it is still fresh however slow this machine is.
    write(pair.here, {"a": "1", "b": "2"}, mtime=time.time() + 30 if fresh else None)
    await pair.sync()
    await second_user.sync()
    (pair.there / "a").unlink()
    await second_user.sync()
    if between == "a dry run":
        await pair.sync(dry_run=True)
    elif between == "a run that dies":
        pair.unit.faults.drop(call="FindAllFiles", path="Survey/*")
        with pytest.raises(DeviceLost):
            await pair.sync()
    choose(pair.here, ["a"], None)[0].restore()
    (pair.there / "b").unlink()
    for dry_run in (True, False):
        changes = (await pair.sync(dry_run=dry_run)).changes
        assert sorted((one.path, one.action) for one in changes) == [("a", "copy"), ("b", "delete")]
    assert pair.both() == {"a": "1"}
    (pair.here / "a").chmod(0o600)
    (pair.there / "a").unlink()
    await pair.sync()
    assert pair.both() == {}


async def test_trashing_a_lookalike_does_not_undo_a_deletion(pair):
    fresh = time.time() + 30
    write(pair.here, {"a": "1", "kept": "0"}, mtime=fresh)
    await pair.sync()
    # As when another handheld's version, of the same size and time, is replaced by this one.
    write(pair.here / ".syncd-trash", {f"{run_of(0)}/handheld/a": "2"}, mtime=fresh)
    (pair.there / "a").unlink()
    await pair.sync()
    assert pair.both() == {"kept": "0"}
