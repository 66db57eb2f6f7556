"""Everyday programs on a real mount."""

import grp
import os

from tests.handheld.trees import read_tree, write_tree
from tests.support.daemons import CALLER_UID, needs_root
from tests.support.programs import needs

TREE = {"a.txt": b"one\n", "empty": b"", "sub/é ü.bin": os.urandom(300_000)}


@needs("rsync", "sqlite3", "gio")
async def test_everyday_programs(dock, generation, mounts):
    unit = await dock(generation, capacity=32 * 2**20, storage_card=8 * 2**20)
    write_tree(mounts.home / "job", TREE)
    os.utime(mounts.home / "job/a.txt", (1e9, 1e9))
    await mounts.start()

    await mounts.sh('cp -r job "$M/Temp/cp"; diff -r job "$M/Temp/cp"')
    await mounts.sh('rsync -rt job/ "$M/Temp/rsync"')
    assert ">f" not in (await mounts.sh('rsync -rti job/ "$M/Temp/rsync"')).out
    await mounts.sh('tar -C "$M/Temp" -cf t.tar rsync; mkdir "$M/tar"; tar -C "$M/tar" -xf t.tar')
    for copy in ("/Temp/cp", "/Temp/rsync", "/tar/rsync"):
        assert read_tree(unit.path(copy)) == read_tree(mounts.home / "job")
    assert unit.path("/tar/rsync/a.txt").stat().st_mtime == 1e9

    await mounts.sh('sqlite3 "$M/p.db" "create table t(x); insert into t values (1), (2)"')
    await mounts.sh('sqlite3 "$M/p.db" "update t set x = x * 7"')
    query = f"sqlite3 {unit.path('/p.db')} 'pragma integrity_check; select sum(x) from t'"
    assert (await mounts.sh(query)).out.split() == ["ok", "21"]

    await mounts.sh('cd "$M/Temp/cp"; sed -i s/one/two/ a.txt; echo 3 >> a.txt; mv a.txt A.txt')
    assert unit.read("/Temp/cp/A.txt") == b"two\n3\n"
    await mounts.sh('gio copy job/a.txt "$M/g"; echo saved | gio save "$M/g"; gio list "$M"')
    assert unit.read("/g") == b"saved\n"

    sizes = await mounts.sh('df -B1 --output=size "$M" "$M/Storage Card"')
    assert int(sizes.out.split()[1]) == 32 * 2**20
    assert generation == "legacy" or int(sizes.out.split()[2]) == 8 * 2**20
    await mounts.sh('mv "$M/tar" "$M/Storage Card"; rm -r "$M/Temp/cp"')
    assert unit.read("/Storage Card/tar/rsync/a.txt") == b"one\n"
    assert not unit.path("/tar").exists() and not unit.path("/Temp/cp").exists()

    await mounts.sh('fusermount3 -u "$M"')
    assert await mounts.ended() == 0
    assert mounts.kept() == {}


@needs("rsync")
async def test_copies_that_keep_modes_take_read_only_files(dock, generation, mounts):
    unit = await dock(generation)
    job = write_tree(mounts.home / "job", TREE)
    os.utime(job / "a.txt", (1e9, 1e9))
    (job / "a.txt").chmod(0o444)
    await mounts.start()
    await mounts.sh('tar cf t.tar -C job .; mkdir "$M/p" "$M/tar"')
    for _ in range(2):
        await mounts.sh('cp -pr job/. "$M/p"; cp -a job/. "$M/a"; rsync -aI job/ "$M/rsync"')
        await mounts.sh('tar xf t.tar -C "$M/tar"')
    for copy in map(unit.path, ("/p", "/a", "/rsync", "/tar")):
        assert read_tree(copy) == read_tree(job) and (copy / "a.txt").stat().st_mtime == 1e9


async def test_reads_and_listings_cost_few_calls(dock, generation, mounts):
    unit = await dock(generation)
    write_tree(unit.path("/Temp/many"), {f"{number}.txt": b"" for number in range(50)})
    with unit.write("/large", b"").open("r+b") as file:
        file.seek(3 * 2**30)
        file.write(b"far")
    await mounts.start()
    unit.calls.clear()
    assert (await mounts.sh('tail -c 3 "$M/large"')).out == "far"
    assert unit.calls["ReadFile"] <= 3
    unit.calls.clear()
    assert len((await mounts.sh('ls -l "$M/Temp/many"')).out.splitlines()) == 51
    assert unit.calls.total() < 10


async def test_sync_runs_beside_a_mount_of_a_handheld_that_serves_one_session(dock, mounts):
    unit = await dock(max_sessions=1)
    unit.write("/Job/a.txt", b"old")
    await mounts.start()
    do = await mounts.python()
    assert await do("f = open(M + '/Job/a.txt'); print(f.read(), end='')") == "old"
    while unit.sessions:
        await mounts.sh("sleep 0.05")
    await mounts.sh(
        "mkdir job; syncctl sync job /Job; echo newer > job/a.txt; syncctl sync job /Job"
    )
    assert (await mounts.sh('cat "$M/Job/a.txt"; ls -A "$M/Job"')).out == "newer\na.txt\n"


@needs_root
async def test_a_user_mounts_without_root(start_daemon, dock_at, mounts):
    # Only this namespace sees the new device node.
    await mounts.sh(
        "mkdir dev; mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229;"
        "mount --bind dev/fuse /dev/fuse"
    )
    unit = await dock_at(
        daemon=await start_daemon(f'[access]\ngroup = "{grp.getgrgid(CALLER_UID).gr_name}"')
    )
    os.chown(mounts.home, CALLER_UID, CALLER_UID)
    mounts.user = CALLER_UID
    await mounts.start()
    assert (await mounts.sh('echo hi > "$M/f"; stat -c %u "$M/f"')).out == f"{CALLER_UID}\n"
    assert unit.read("/f") == b"hi\n"
    # Only root may list the descriptors of a program that is exiting.
    await mounts.sh("""sh -c 'exec > "$M/f"; echo half; /bin/true; kill $$'""", check=False)
    await mounts.logged("was killed")
    assert unit.read("/f") == b"hi\n"
    mounts.process.terminate()
    assert await mounts.ended() == 143
    assert not mounts.is_mounted()
