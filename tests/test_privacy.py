"""Every command that writes, run on private files: other users can read nothing afterwards."""

import os
import re
import stat

import pytest

from syncd.simulator.databases import sample_databases
from tests.cli.test_help import COMMANDS
from tests.support.daemons import PROGRAMS, run
from tests.support.programs import require

# Each script runs under umask 022, in a home folder that anyone may enter. `mine` makes 0600 files,
# and `closed` a 0700 folder. $UNIT is the handheld's root. Greps show that the data has arrived.
PRELUDE = """
umask 022
mine() { for name; do echo "mine: $name" > "$name"; chmod 600 "$name"; done; }
closed() { mkdir -p "$1"; chmod 700 "$1"; echo "in $1" > "$1/unlisted"; }
"""
HANDHELD_SCRIPTS = {
    "copying": """
        mine note; closed vault
        syncctl push note vault /Temp
        echo edited | tee "$UNIT/Temp/note" > "$UNIT/Temp/vault/unlisted"
        syncctl pull /Temp/note /Temp/vault .
        grep edited note; grep edited vault/unlisted
    """,
    "trash": """
        mkdir work; mine work/deleted work/replaced work/removed-here work/edited-here
        closed work/vault; closed work/gone
        syncctl sync work /Work
        rm -r "$UNIT/Work/deleted" "$UNIT/Work/gone" work/removed-here
        echo edited | tee work/edited-here "$UNIT/Work/replaced" > "$UNIT/Work/vault/unlisted"
        syncctl sync work /Work --force
        for old in deleted replaced removed-here gone vault; do grep -r "work/$old" .; done
        syncctl trash restore work deleted removed-here gone/unlisted
        syncctl trash restore work replaced vault/unlisted --to back
        grep mine: work/deleted; grep -r work/vault back
    """,
    "conflict": """
        mkdir work; mine work/both
        syncctl sync work /Work
        echo here > work/both; echo on the handheld > "$UNIT/Work/both"
        syncctl sync work /Work || true
        grep here work/*; grep handheld work/*
    """,
    "backup": """
        mine "$UNIT/Temp/note"
        syncctl backup saved
        echo edited > "$UNIT/Temp/note"
        syncctl restore saved
        grep -r mine: saved; grep -r edited .
        syncctl export contacts contacts.vcf --from saved
        syncctl reg export HKLM machine.reg
        test -s contacts.vcf -a -s machine.reg
    """,
    "report": """
        syncctl report report.zip; syncctl ls --record listing.zip /
        test -s report.zip -a -s listing.zip
    """,
    "batch": """
        mine job.toml settings; closed scans
        cat > job.toml <<END
            match = { name = "*" }
            step = [
                { action = "push", local = "settings", remote = "/Temp", template = true },
                { action = "collect", remote = "/Temp", local = "scans" },
                { action = "command", command = "cat settings" },
            ]
END
        syncctl batch job.toml
        grep -r mine: scans; grep -r mine: .local/state
    """,
}
LINE_SCRIPTS = {
    "lines": """
        mine lines; echo 'echo output' > lines; mkdir shared
        syncctl run --each lines
        syncctl run --each - --output shared < lines
        grep -r output lines.logs; grep -r output shared
    """,
    "left-open-by-an-earlier-release": """
        mine lines; echo 'echo output' > lines
        syncctl run --each lines
        mkdir lines.logs/.lines-0123456789ab; cp lines lines.logs/.lines-0123456789ab/0.waiting
        chmod -R go+rX .local lines.logs
        syncctl run --each lines
    """,
}
ACCELERATOR_SCRIPTS = {
    "trace": """
        mine timeline.json report.json flow.dot
        outputs="--output timeline.json --report report.json --graph flow.dot"
        syncctl trace $outputs --records records --dump twice:1 -- "$PROGRAM" 2 0
        syncctl trace --replay records --report again.json
        grep twice report.json again.json; ls dumps/twice*
    """,
    "debug": """
        stop="ocl break kernel twice:1"
        syncctl debug --batch --ex "$stop" --ex run --ex 'ocl save data a.npy' \\
            --ex 'ocl save data a.bin' -- "$PROGRAM" 2 0
        test -s a.npy -a -s a.bin
    """,
}
RUN_BY_THEIR_OWN_TEST = {"syncctl mount"}
WRITE_NO_USERS_DATA_HERE = """
    syncctl list, info, top, watch, wait, refresh, clock, doctor, queue, reserve, release, drain,
        undrain, history, bench, unlock, status, cat, mkdir, mv, rm, launch, provision,
        app list, app install, app remove, reg list, reg get, reg set, reg delete, reg import,
        trash list, snapshots, exporter, manual;
    syncd demo, simulate, simulate-accelerator, install, uninstall, link rndis, link serial
"""
# All who sync a folder must read these, which hold only ids and counts.
SYNC_MARKERS = re.compile(r'\{"version":\d+(,"\w+":("[0-9a-f]+"|\d+|\{[0-9a-f":,]*\}))*\}\n')


def exposed(folder):
    """The files that another user can read, and the names from closed folders that they can see."""
    for path in sorted(folder.iterdir()):
        mode = path.lstat().st_mode
        if path.name == "unlisted":
            yield path
        elif stat.S_ISDIR(mode) and mode & 0o011:
            yield from exposed(path)
        elif stat.S_ISREG(mode) and mode & 0o044:
            text = path.read_text(errors="replace")
            if text and not SYNC_MARKERS.fullmatch(text):
                yield path


@pytest.fixture
def assert_private(bus, tmp_path):
    async def run_script(script, **variables):
        (home := tmp_path / "home").mkdir()
        variables |= {
            "DBUS_SYSTEM_BUS_ADDRESS": bus.address,
            "HOME": home,
            "TMPDIR": home,
            "XDG_STATE_HOME": None,
            "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
        }
        await run("sh", "-ecx", PRELUDE + script, env=variables, cwd=home)
        assert [str(path.relative_to(home)) for path in exposed(home)] == []

    return run_script


def test_every_command_is_accounted_for():
    scripts = "".join((HANDHELD_SCRIPTS | LINE_SCRIPTS | ACCELERATOR_SCRIPTS).values())
    commands = {name for name in COMMANDS if not any(f"{name} " in each for each in COMMANDS)}
    harmless = {
        f"{program} {name.strip()}"
        for program, names in (each.split(None, 1) for each in WRITE_NO_USERS_DATA_HERE.split(";"))
        for name in names.split(",")
    }
    never_run = {name for name in commands if f"{name} " not in scripts}
    assert never_run == harmless | RUN_BY_THEIR_OWN_TEST


@pytest.mark.parametrize("name", HANDHELD_SCRIPTS)
async def test_with_a_handheld(name, dock, assert_private):
    unit = await dock("legacy")
    for database in sample_databases():
        unit.machine.databases.add(database)
    await assert_private(HANDHELD_SCRIPTS[name], UNIT=unit.folder)


@pytest.mark.parametrize("name", LINE_SCRIPTS)
async def test_with_a_file_of_commands(name, machine, assert_private):
    await assert_private(LINE_SCRIPTS[name])


@pytest.mark.parametrize("name", ACCELERATOR_SCRIPTS)
async def test_with_an_accelerator(name, trace_environment, c_program, assert_private):
    require("gdb")
    await assert_private(ACCELERATOR_SCRIPTS[name], PROGRAM=c_program("counts"))


async def test_what_the_mount_could_not_save(dock, mounts):
    unit = await dock()
    await mounts.start()
    do = await mounts.python()
    await do("file = open(f'{M}/Temp/unlisted', 'w'); file.write('mine'); file.flush()")
    await unit.unplug()
    await do("file.close()")
    await mounts.ended()
    await run("grep", "-r", "mine", mounts.home / "state")
    assert list(exposed(mounts.home)) == []
