"""What could lose data, or report a false success."""

import asyncio
import signal
import time
from contextlib import closing
from itertools import pairwise

import pytest

from syncd.wince.win32 import Access, Disposition, Error, Share
from tests.handheld.trees import read_tree
from tests.support.daemons import PATIENCE


@pytest.fixture
async def unit(dock, mounts):
    unit = await dock()
    unit.write("/Job/a.txt", b"old", mtime=1e9)
    await mounts.start()
    return unit


async def test_a_write_appears_whole_and_a_failure_keeps_both_versions(unit, mounts):
    do = await mounts.python()
    await do("f = open(M + '/Job/a.txt', 'wb', 0); os.close(os.dup(f.fileno())); f.write(b'new')")
    await do("subprocess.run('true'); os.system('true')")
    assert unit.read("/Job/a.txt") == b"old"
    assert (await mounts.sh('cat "$M/Job/a.txt"')).out == "new"

    unit.faults.fail(Error.DISK_FULL, call="WriteFile", times=None)
    assert await do("os.fsync(f.fileno())") == "ENOSPC"
    assert await do("f.close()") == "ENOSPC"
    assert "unsaved" in await mounts.logged("your data is kept in")
    copied = await mounts.sh('echo text | cat > "$M/Job/b.txt"', check=False)
    assert copied.code and "No space left" in copied.err
    assert [path.name for path in unit.path("/Job").iterdir()] == ["a.txt"]
    assert (await mounts.sh('cat "$M"/Job/*')).out == "old"
    assert mounts.kept() == {"Job/a.txt": b"new", "Job/b.txt": b"text\n"}


async def test_a_file_that_changes_on_the_handheld_while_it_is_open(unit, mounts):
    do = await mounts.python()
    await do("f = open(M + '/Job/a.txt', 'ab', 0); f.write(b' ours')")
    unit.write("/Job/a.txt", b"theirs")
    assert await do("f.close()") == "ESTALE"
    assert (unit.read("/Job/a.txt"), mounts.kept()) == (b"theirs", {"Job/a.txt": b"old ours"})

    await do("f = open(M + '/Job/a.txt', 'rb', 0); f.read()")
    unit.write("/Job/a.txt", b"theirs grew")
    await mounts.sh('cat "$M/Job/a.txt"')
    assert await do("print(f.read(99).decode(), end='')") == "grew"
    unit.write("/Job/a.txt", b"another and longer file")
    assert (await mounts.sh('cat "$M/Job/a.txt"')).out == "another and longer file"
    assert await do("f.read(99)") == "ESTALE"

    unit.write("/Job/appeared", b"")
    await mounts.sh("timeout 30 sh -c 'until test -e \"$M/Job/appeared\"; do sleep 0.2; done'")


async def test_writes_are_dated_by_the_handhelds_clock_so_that_sync_sees_each(unit, mounts):
    unit.machine.clock.set(ahead := time.time() + 7200)
    do, mtimes = await mounts.python(), []
    for text in ("one", "two", "six"):
        assert await do(f"with open(M + '/Job/a.txt', 'w') as f: f.write('{text}')") == ""
        mtimes.append(int(unit.path("/Job/a.txt").stat().st_mtime))
    await do("f = open(M + '/Job/a.txt', 'r+b', 0)")
    for text in (b"ten", b"one", b"two"):
        assert await do(f"os.pwrite(f.fileno(), {text}, 0); os.fsync(f.fileno())") == ""
        mtimes.append(int(unit.path("/Job/a.txt").stat().st_mtime))
    assert min(mtimes) >= ahead - 2 and all(old != new for old, new in pairwise(mtimes))

    await mounts.sh('touch -d @1000000000 "$M/Job/a.txt" "$M/Job/b"; touch "$M/Job/a.txt" "$M/c"')
    assert unit.path("/Job/b").stat().st_mtime == 1e9
    assert min(unit.path(path).stat().st_mtime for path in ("/Job/a.txt", "/c")) >= ahead - 2


async def test_renaming_and_removing_open_files(unit, mounts):
    do = await mounts.python()
    await do("os.chdir(M + '/Job'); old = open('a.txt', 'rb', 0); new = open('t', 'wb', 0)")
    assert await do("new.write(b'new'); os.rename('t', 'a.txt'); new.write(b'er')") == ""
    assert await do("os.rename('../Job', '../Moved'); new.close()") == ""
    assert await do("print(old.read(9).decode(), end='')") == "old"
    assert await do("f = open('x', 'wb', 0); os.unlink('x'); f.write(b'x'); f.close()") == ""
    assert {p.name: p.read_bytes() for p in unit.path("/Moved").iterdir()} == {"a.txt": b"newer"}

    await do("open('b', 'w').close(); import ctypes; libc = ctypes.CDLL(None)")
    exchange = "print(libc.renameat2(-100, b'a.txt', -100, b'b', 2), end='')"
    assert await do(exchange) == "-1"
    assert (unit.read("/Moved/a.txt"), unit.read("/Moved/b")) == (b"newer", b"")


async def test_names_in_another_case_and_hostile_names(unit, mounts):
    for name in ("..", "../up", "a\\b", "a*", "\x1b[2J"):
        unit.add_listed("/Odd", name)
    unit.write("/Odd/fine", b"")
    assert (await mounts.sh('ls -A "$M/Odd"; cat "$M/job/A.TXT"')).out == "fine\nold"
    assert "unsafe name" in await mounts.logged("left out")

    do = await mounts.python()
    await do("os.chdir(M + '/Job'); open('b', 'w').close()")
    for change in ("open('A.TXT', 'w')", "os.rename('b', 'A.TXT')", "os.unlink('A.TXT')"):
        assert await do(change) == "EEXIST"
    for name in ("a:b", "..\\\\x", "dot.", ".syncd-old-a.txt"):
        assert await do(f"open('{name}', 'w')") == "EINVAL"
    assert unit.read("/Job/a.txt") == b"old"
    with unit.held_open("\\Job\\a.txt"):
        assert await do("open('a.txt')") == "EBUSY"


async def test_an_unplug_fails_calls_unmounts_and_keeps_unsaved_data(unit, mounts):
    do = await mounts.python()
    await do("f, g = (open(M + '/Job/' + name, 'wb', 0) for name in ('a.txt', 'b'))")
    await do("f.write(b'closing'); g.write(b'open')")
    stuck = unit.faults.hang(call="WriteFile")
    closing = asyncio.create_task(do("f.close()"))
    await asyncio.wait_for(stuck.reached.wait(), PATIENCE)
    await unit.unplug()
    assert await closing == "EIO"
    assert await mounts.ended() == 7
    assert not mounts.is_mounted()
    assert await do("g.close()") == "ENOTCONN"
    assert mounts.log.count("your data is kept in") == 2
    assert mounts.kept() == {"Job/a.txt": b"closing", "Job/b": b"open"}
    assert unit.read("/Job/a.txt") == b"old"


async def test_a_full_handheld_fails_the_write_and_keeps_the_old_file(dock, generation, mounts):
    unit = await dock(generation, capacity=2**20)
    unit.write("/Temp/h", b"old")
    await mounts.start()
    await mounts.sh('head -c 2M /dev/zero > big; mkdir bound; mount --bind "$M" bound')
    for command in (
        'cat big > "$M/temp/h"',
        "bash -c 'cat big > bound/Temp/h'",
        "unshare -pf sh -c 'cat big > bound/Temp/h'",
        'python -c "print(\'x\' * 2000000)" > "$M/Temp/g"',
        'head -c 600K big > "$M/Temp/fits"; python -c "print(\'x\' * 600000)" > "$M/Temp/g"',
    ):
        assert (await mounts.sh(f"exec 2> errors; {command}", check=False)).code
        assert "No space left" in (mounts.home / "errors").read_text()
    assert sorted(path.name for path in unit.path("/Temp").iterdir()) == ["fits", "h"]
    assert unit.read("/Temp/h") == b"old"


async def test_a_shell_learns_that_the_handheld_would_refuse_the_save(dock, generation, mounts):
    unit = await dock(generation, restricted=True)
    unit.write("/Temp/log", b"old")
    await mounts.start()
    mode = (Access.WRITE, Share.READ, Disposition.OPEN_EXISTING)
    with closing(unit.machine.files.open("\\Temp\\log", *mode)):
        for target, cause in (
            (">> Temp/log", "busy"),
            ("> Temp/log", "busy"),
            ("> Windows/new", "denied"),
        ):
            echoed = await mounts.sh(f'cd "$M"; echo new {target}', check=False)
            assert echoed.code and cause in echoed.err
        assert (await mounts.sh('cat "$M/Temp/log"')).out == "old"
    assert mounts.kept() == {}
    await mounts.sh('echo er >> "$M/Temp/log"')
    assert {path.name: path.read_text() for path in unit.path("/Temp").iterdir()} == {
        "log": "older\n"
    }


async def test_a_shell_learns_of_a_full_card_that_does_not_tell_its_space(dock, mounts):
    unit = await dock("legacy", storage_card=2**20)
    unit.write("/Storage Card/filler", bytes(2**20))
    await mounts.start()
    script = """bash -c 'echo new > "$M/Storage Card/log"'"""
    echoed = await mounts.sh(script, check=False)
    assert echoed.code and "No space left" in echoed.err
    await mounts.sh(f'rm "$M/Storage Card/filler"; {script}')
    assert read_tree(unit.path("/Storage Card")) == {"log": b"new\n"}


async def test_a_failed_save_that_a_shell_ignored_fails_the_mount(unit, mounts):
    unit.options.fail_on = {"MoveFile"}
    await mounts.sh('echo new > "$M/Job/a.txt"; fusermount3 -u "$M"')
    assert await mounts.ended() == 1 and "could not save 1 file" in mounts.log
    assert (unit.read("/Job/a.txt"), mounts.kept()) == (b"old", {"Job/a.txt": b"new\n"})


async def test_the_trash_tells_a_cut_off_file_and_stays_out_of_the_mount(dock, mounts):
    unit = await dock(capacity=2**20)
    await mounts.start()
    await mounts.sh('head -c 2M /dev/zero > "$M/Temp/cut"', check=False)
    await mounts.logged("may be unfinished")
    unit.faults.fail(Error.DISK_FULL, call="WriteFile", times=None)
    await mounts.sh('echo text | cat > "$M/Temp/whole"', check=False)
    for name in ("cut", "whole"):
        restored = await mounts.sh(f"syncctl trash restore {name}")
        assert ("may be unfinished" in restored.err) == (name == "cut")

    refused = await mounts.sh('cd "$M/Temp"; syncctl trash restore whole', check=False)
    assert refused.code == 2 and "--to" in refused.err
    assert list(unit.path("/Temp").iterdir()) == []


async def test_a_killed_program_leaves_the_file_that_it_was_replacing(unit, mounts):
    script = """sh -c 'exec > "$M/Job/{}"; printf half; kill $$'"""
    for name in ("a.txt", "new"):
        await mounts.sh(script.format(name), check=False)
    assert (unit.read("/Job/a.txt"), unit.read("/Job/new")) == (b"old", b"half")

    advice = (await mounts.logged("was killed")).partition("to get it back: ")[2]
    await mounts.sh(advice)
    assert (mounts.home / "Job/a.txt").read_bytes() == b"half"
    (draft,) = mounts.home.glob("state/syncd/unsaved/*/Job/a.txt")
    assert [path.stat().st_mode & 0o077 for path in (draft, *draft.parents[1:4])] == [0] * 4


async def test_a_file_that_is_being_changed_is_open_under_one_spelling(unit, mounts):
    copied = await mounts.sh('cp "$M/Job/a.txt" "$M/job/a.txt"', check=False)
    assert copied.code and "busy" in copied.err
    assert (await mounts.sh('diff "$M/Job/a.txt" "$M/job/A.txt"; cat "$M/job/a.txt"')).out == "old"
    await mounts.sh('rm "$M/Job/a.txt"; echo new > "$M/job/a.txt"')
    assert unit.read("/Job/a.txt") == b"new\n"


async def test_a_mapping_loses_nothing_to_a_full_disk_on_this_machine(unit, mounts):
    unit.write("/Job/a.txt", bytes(100_000))
    fill = "head -c 1M /dev/zero > state/filler || true"
    await mounts.sh(f"mkdir -p state; mount -t tmpfs -o size=256k tmpfs state; {fill}")
    do = await mounts.python()
    assert await do("f = open(M + '/Job/a.txt', 'r+b')") == "ENOSPC"

    await mounts.sh("rm state/filler")
    await do("import mmap; f = open(M + '/Job/a.txt', 'r+b'); m = mmap.mmap(f.fileno(), 0)")
    await mounts.sh(fill)
    assert await do("m[-3:] = b'new'; m.close(); f.close()") == ""
    assert unit.read("/Job/a.txt") == bytes(99_997) + b"new"


async def test_a_mapping_covers_what_was_added_under_another_spelling(unit, mounts):
    do = await mounts.python()
    await do("import ctypes, mmap; libc = ctypes.CDLL(None); libc.mmap.restype = ctypes.c_void_p")
    await do("os.stat(M + '/job/a.txt'); os.truncate(M + '/Job/a.txt', 9000)")
    # Python's own mmap would ask for the size first.
    await do("fd = os.open(M + '/job/a.txt', os.O_RDWR); both = mmap.PROT_READ | mmap.PROT_WRITE")
    await do("start = libc.mmap(None, 9000, both, mmap.MAP_SHARED, fd, ctypes.c_long())")
    assert await do("ctypes.memmove(start + 8997, b'end', 3); os.close(fd)") == ""
    assert unit.read("/Job/a.txt") == b"old" + bytes(8994) + b"end"


async def test_a_mapping_of_a_file_that_has_changed_fails_the_close(unit, mounts):
    do = await mounts.python()
    await do("import mmap; f = open(M + '/Job/a.txt', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0]")
    while unit.sessions:
        await asyncio.sleep(0.02)
    unit.write("/Job/a.txt", b"theirs")
    assert await do("m[:] = b'new'; m.close(); f.close()") == "ESTALE"
    await mounts.logged("was not saved")
    assert unit.read("/Job/a.txt") == b"theirs"


async def test_the_next_mount_clears_a_killed_one_and_names_its_unsaved_files(unit, mounts):
    again = await mounts.sh('syncctl mount "$M"', check=False)
    assert again.code == 2 and "mounted already" in again.err
    do = await mounts.python()
    await do("f = open(M + '/Job/a.txt', 'wb', 0); f.write(b'pending')")
    await do("g = open(M + '/saved', 'wb', 0); os.fsync(g.fileno())")
    mounts.process.kill()
    await mounts.ended()
    await mounts.start()
    assert "could not save" in mounts.log and "cleared the dead mount" in mounts.log
    assert mounts.kept() == {"Job/a.txt": b"pending"}
    assert (await mounts.sh('cat "$M/Job/a.txt"')).out == "old"


async def test_following_handhelds(start_daemon, dock_at, client, mounts):
    daemon = await start_daemon()
    locked = await dock_at("legacy", daemon=daemon, name="Twin", password="1234")
    assert (await mounts.sh('syncctl mount "$M"', check=False)).code == 5
    await mounts.start("--follow")
    first = await dock_at(daemon=daemon, name="Twin")
    await mounts.logged("is mounted on")
    assert (await mounts.sh('ls "$M"')).out == "Twin\n"
    await client.unlock(locked.info, "1234")
    await mounts.logged("is mounted on")
    await mounts.sh('cd "$M"; echo 1 > Twin/f; echo 2 > Twin-dev0/f; mv Twin/f Twin-dev0/g')
    assert (locked.read("/f"), locked.read("/g")) == (b"2\n", b"1\n")
    assert (await mounts.sh('mkdir "$M/new"', check=False)).code

    await locked.unplug()
    await mounts.logged("has gone from")
    assert (await mounts.sh('ls "$M"')).out == "Twin\n"
    await daemon.stop()
    await mounts.logged("waiting for it")
    assert (await mounts.sh('ls "$M"')).out == ""
    await start_daemon()
    await mounts.logged("is mounted on")
    await mounts.sh('echo 3 > "$M/Twin/h"')
    assert first.read("/h") == b"3\n"


async def test_missing_fuse_is_explained(syncctl, tmp_path):
    result = await syncctl("mount", tmp_path, env={"PATH": str(tmp_path)}, check=False)
    assert result.code == 1 and "apt install fuse3" in result.err


async def test_a_full_disk_on_this_machine_leaves_the_handhelds_version(unit, mounts):
    await mounts.sh("mkdir -p state; mount -t tmpfs -o size=256k tmpfs state")
    copied = await mounts.sh('head -c 1M /dev/zero > big; cp big "$M/Job/a.txt"', check=False)
    assert copied.code and "No space left" in copied.err
    assert unit.read("/Job/a.txt") == b"old"
    await mounts.logged("your data is kept in")
    await mounts.sh('rm -r state/syncd/unsaved/*; echo new | cat > "$M/Job/a.txt"')
    assert unit.read("/Job/a.txt") == b"new\n"


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGTERM, 7), (signal.SIGKILL, 3)])
async def test_the_daemons_end_unmounts_and_keeps_unsaved_data(daemon, unit, mounts, ending, code):
    do = await mounts.python()
    await do("f = open(M + '/Job/a.txt', 'wb', 0); f.write(b'pending')")
    await daemon.stop(ending)
    assert await mounts.ended() == code
    assert not mounts.is_mounted()
    assert (unit.read("/Job/a.txt"), mounts.kept()) == (b"old", {"Job/a.txt": b"pending"})
