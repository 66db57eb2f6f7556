"""Simulated accelerators, in the `syncd_demo` fixture and in `syncd demo`."""

import json
import os
import sys
from pathlib import Path

import pytest

import syncd
from syncd.simulator.accelerators import load_descriptions
from tests.docs.reader import ROOT, fenced_blocks
from tests.support.daemons import PATIENCE, PROGRAMS, run

SAMPLE = Path(__file__).parent.parent / "formats/samples/accelerators-1.toml"
GIB = 2**30


async def test_a_test_adds_changes_and_removes_accelerators(syncd_demo):
    async with syncd.Client(timeout=PATIENCE) as client:
        assert await client.devices() == []
        card = syncd_demo.add_accelerator("H100", memory="80G", power_watts=None)
        assert (card.name, card.type, card.memory_bytes) == ("Simulated H100", "gpu", 80 * GIB)
        assert not syncd.is_in_use(card, await client.usage(card))

        syncd_demo.change(card, busy_percent=90, processes=[{"pid": os.getpid(), "memory": "60G"}])
        usage = await client.usage(card)
        assert (usage.busy_percent, usage.memory_free_bytes) == (90, 20 * GIB)
        assert usage.power_watts is None and usage.processes[0].user
        assert syncd.is_in_use(card, usage)

        assert usage.processes[0].uid == os.getuid()
        for trouble in ({"fault": "unreadable"}, {"fault": "none", "reading_seconds": 3600}):
            syncd_demo.change(card, **trouble)
            assert (await client.usage(card)).memory_free_bytes is None
        syncd_demo.change(card, reading_seconds=0)

        for wrong, cause in [({"busy": 1}, "busy_percent"), ({"memory_used": "81G"}, "more mem")]:
            with pytest.raises(syncd.InvalidInput, match=cause):
                syncd_demo.change(card, **wrong)
        await client.refresh()
        assert (await client.usage(card)).memory_free_bytes == 20 * GIB

        syncd_demo.remove(card)
        assert await client.list_usage([card]) == {}
        assert [problem.source for problem in (await client.daemon()).problems] == [card.id]
        with pytest.raises(syncd.InvalidInput, match="not a connected"):
            syncd_demo.remove(card)


async def test_a_test_adds_and_removes_handhelds(syncd_demo):
    old, twin = (syncd_demo.add_handheld(generation="legacy") for _ in range(2))
    locked = syncd_demo.add_handheld("Scanner", password="secret")
    assert locked.state == "password-required"
    (syncd_demo.folder_of(twin) / "note.txt").write_text("hello")
    syncd_demo.remove(old)
    assert [device.id for device in syncd.list_devices()] == [twin.id, locked.id]
    assert (await run(PROGRAMS / "syncctl", "cat", "-d", twin.id, "note.txt")).out == "hello"
    with pytest.raises(syncd.InvalidInput, match="colour: unknown key"):
        syncd_demo.add_handheld(colour="red")


async def test_another_projects_plain_test_finds_the_fixture(tmp_path):
    examples = dict(fenced_blocks((ROOT / "docs/api.md").read_text()))
    (tmp_path / "test_app.py").write_text(examples["python"])
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", "-p", "no:asyncio"]
    result = await run(*command, cwd=tmp_path, env={"SYNCCTL_BUS": "unix:path=/nonexistent"})
    assert "1 passed" in result.out


async def test_the_demo_takes_a_file_of_format_1_and_changes_from_the_shell():
    script = """
        syncd simulate-accelerator 0 --idle --memory 40G
        syncd simulate-accelerator 1 --unplug
        syncd simulate-accelerator --name Late --type custom --busy 12 --process $$:1G:1001 >&2
        busctl --json=short call org.synce.Syncd1 /org/synce org.synce.Manager1 ListUsage
    """
    command = [PROGRAMS / "syncd", "demo", "--accelerators", SAMPLE, "--", "sh", "-ec", script]
    result = await run(*command)
    assert result.err == "/org/synce/dev5\n"
    (found,) = json.loads(result.out)["data"]
    usage = {
        int(path[-1]): {name: value["data"] for name, value in figures.items()}
        for path, figures in found.items()
    }
    assert list(usage) == [0, 2, 3, 4, 5]
    assert (usage[0]["MemoryFreeBytes"], usage[0]["PowerWatts"]) == (40 * GIB, 610.5)
    assert usage[2]["Asleep"] and "BusyPercent" not in usage[2]
    assert (usage[5]["BusyPercent"], usage[5]["MemoryUsedBytes"]) == (12, GIB)
    assert usage[5]["Processes"][0]["Uid"]["data"] == 1001


async def test_the_help_names_every_type():
    shown = (await run(PROGRAMS / "syncd", "simulate-accelerator", "--help")).out
    assert "gpu, accelerator, cpu, custom" in shown


async def test_none_can_be_added_outside_the_demo(daemon, client, bus):
    variables = {"DBUS_SYSTEM_BUS_ADDRESS": bus.address}
    result = await run(PROGRAMS / "syncd", "simulate-accelerator", env=variables, check=False)
    assert (result.code, "syncd demo" in result.err) == (3, True)
    assert await client.devices() == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "version 2, which is newer"),
        ("", "accelerator: missing"),
        ('[[accelerator]]\nmemory = "lots"', r"accelerator\[1\].memory: 'lots' is not a size"),
        ("[[accelerator]]\nbusy_percent = 101", "busy_percent"),
        ("[[accelerator]]\nload = 1", "the keys allowed here are asleep, busy_percent"),
        ("[[accelerator]]\ncount = 200\n" * 2, "limit of 256"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, text, cause):
    (tmp_path / "cards.toml").write_text(text)
    with pytest.raises(syncd.InvalidInput, match=cause):
        load_descriptions(tmp_path / "cards.toml")
