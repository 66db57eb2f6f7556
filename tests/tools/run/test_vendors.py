"""`run` on machines as their owners have them: several drivers, loaders and inherited variables."""

import os
import struct
import sys
from importlib.metadata import PackageNotFoundError, files
from pathlib import Path

import pytest

import syncd
from syncd.errors import NoSuchDevice, NotSupported
from syncd.opencl.visibility import PinChecker
from tests.client.test_choice import names
from tests.support.accelerators import start_with_accelerators, until_holders
from tests.support.daemons import PROGRAMS
from tests.support.drivers import CPU, device_names, gpu, nvidia_gpu, seen_by_clinfo

AMD = {0x1001: struct.pack("I", 0x1002)}
ROCM_PLATFORM = "AMD Accelerated Parallel Processing"


def rocm_card(index):
    visible_as = f"ROCR_VISIBLE_DEVICES={index}"
    return gpu(f"gfx {index}", bus=4 + index, units=16, raw=AMD, visible_as=visible_as)


@pytest.fixture
def start(nvml, start_daemon, client):
    return lambda: start_with_accelerators(start_daemon, client, nvml.env)


@pytest.fixture
async def nvidia(drivers, nvml, start):
    """The driver lists the cards against the order of their addresses, and indexes follow those."""
    cards = [nvidia_gpu(1 + n, f"Card {n}", index=n, bus=7 + n) for n in (2, 1, 0)]
    fake = drivers.add("nvidia", devices=cards, platform="NVIDIA CUDA")
    for bus in (7, 8, 9):
        nvml.set(bus)
    await start()
    return fake


async def test_cudas_loader_sees_the_card_even_after_run_has_ended(nvidia, syncctl):
    try:
        shipped = files("nvidia-cuda-opencl")
    except PackageNotFoundError:
        pytest.skip("nvidia-cuda-opencl is not installed")
    (loader,) = (file.locate() for file in shipped if file.name == "libOpenCL.so.1")
    dump = "import json, os; print(json.dumps(dict(os.environ)))"
    environment = (await syncctl("run", "-d", "1", "--", sys.executable, "-c", dump)).json()
    cudas = environment | {"LD_LIBRARY_PATH": str(Path(loader).parent)}
    assert seen_by_clinfo(cudas) == seen_by_clinfo(environment) == ["Card 1"]


async def test_the_bus_and_python_pin_as_run_does(nvidia, client, syncctl, monkeypatch):
    published = (await client.accelerator(2)).environment
    assert seen_by_clinfo(os.environ | published) == ["Card 2"]
    shown = (await syncctl("run", "--count", "2", "env")).out
    by_run = dict(line.partition("=")[::2] for line in shown.splitlines())
    await until_holders(client, [])
    with await client.reserve(type="gpu", count=2) as held:
        assert held.environment.items() <= by_run.items()
        assert "PATH" not in held.environment
        monkeypatch.setenv("OCL_ICD_FILENAMES", "libpocl.so.2")
        assert sorted(seen_by_clinfo(os.environ | held.environment)) == ["Card 0", "Card 1"]
        assert held.environment["OCL_ICD_FILENAMES"] == ""


async def test_run_stays_within_an_inherited_set(nvidia, syncctl, tmp_path):
    given = {"CUDA_VISIBLE_DEVICES": "2"}
    assert device_names((await syncctl("run", "clinfo", "-l", env=given)).out) == ["Card 2"]

    (tmp_path / "jobs").write_text("true\ntrue\n")
    swept = await syncctl("run", "--each", tmp_path / "jobs", "--json", env=given)
    assert {line["device"] for line in swept.json()} == {"/org/synce/dev2"}

    inner = ("--", PROGRAMS / "syncctl", "run", "-d", "1", "clinfo", "-l")
    refused = await syncctl("run", *inner, env=given, check=False)
    assert (refused.code, "CUDA_VISIBLE_DEVICES=2 does not include dev1" in refused.err) == (
        4,
        True,
    )
    wider = await syncctl("run", "-d", "2", *inner, env={"CUDA_VISIBLE_DEVICES": "2,1"})
    assert device_names(wider.out) == ["Card 1"]


async def test_a_slurm_job_that_was_given_no_gpu_gets_none(nvidia, client, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    with pytest.raises(NoSuchDevice, match="Slurm job 77 does not include"):
        await client.reserve(type="gpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert await names(client) == ["Card 0", "Card 1"]


async def test_cuda_indexes_count_in_the_order_of_the_bus(nvidia, syncctl):
    script = "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER; clinfo -l"
    result = await syncctl("run", "-d", "0", "--cuda-indexes", "sh", "-c", script)
    assert result.out.startswith("0 PCI_BUS_ID\n")
    assert (device_names(result.out), result.err) == (["Card 0"], "")


async def test_a_card_is_named_by_its_address_or_uuid(nvidia, client, syncctl):
    uuid = f"GPU-{(await client.accelerator('00000000:09:00.0')).uuid}"
    assert device_names((await syncctl("run", "-d", uuid, "clinfo", "-l")).out) == ["Card 2"]
    assert "Card 1" in (await syncctl("info", "08:00.0")).out
    assert list(await client.list_usage(["07:00.0"])) == ["/org/synce/dev0"]


async def test_a_card_that_has_gone_is_not_started_on(nvidia, client, syncctl):
    nvidia.set_devices([nvidia_gpu(2, "Card 1", bus=8)])
    result = await syncctl("run", "clinfo", "-l")
    assert (device_names(result.out), "dev0 has gone" in result.err) == (["Card 1"], True)
    assert [device.label for device in await client.devices()] == ["dev1"]


async def test_the_vendors_view_of_a_card_is_chosen(drivers, start, client, monkeypatch):
    views = [gpu("radeonsi", bus=4 + n, units=32, raw=AMD) for n in (0, 1)]
    drivers.add("a-rusticl", devices=views, platform="rusticl")
    drivers.add("b-clover", devices=[gpu("No address", units=32, raw=AMD)], platform="Clover")
    drivers.add("rocm", devices=[rocm_card(0), rocm_card(1)], platform=ROCM_PLATFORM)
    await start()
    assert await names(client) == ["gfx 0", "gfx 1"]
    with await client.reserve(idle=False) as held:
        assert held.environment["ROCR_VISIBLE_DEVICES"] == "0"
        assert held.environment["CUDA_VISIBLE_DEVICES"] == ""
    mesa = (await client.accelerator(1)).environment
    assert (mesa["RUSTICL_ENABLE"], mesa.get("CUDA_VISIBLE_DEVICES")) == ("radeonsi:1", "")

    slurm = ("ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "CUDA_VISIBLE_DEVICES")
    for variables in (slurm, ["HIP_VISIBLE_DEVICES"], ["CUDA_VISIBLE_DEVICES"]):
        with monkeypatch.context() as patch:
            for name in variables:
                patch.setenv(name, "1")
            with await client.reserve(count=0, idle=False) as held:
                (card,) = held.devices
            pin = await PinChecker().pin([card])
            assert (seen_by_clinfo(pin.environment), pin.warnings) == (["gfx 1"], [])
            chosen = [pin.environment.get(name) for name in (*slurm, "HIP_VISIBLE_DEVICES")]
            assert chosen == ["1", None, "", "0"]
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    with pytest.raises(NoSuchDevice, match="does not include"):
        await names(client, devices="gfx 0")


async def test_a_card_that_cannot_be_hidden_must_be_held_too(drivers, start, syncctl, tmp_path):
    drivers.add("deaf", devices=[gpu(), gpu()])
    await start()
    (tmp_path / "jobs").write_text("echo x >>ran\n" * 3)
    one, each = ("sh", "-c", "echo x >>ran"), ("--each", "jobs")
    for what in (one, each):
        refused = await syncctl("run", *what, cwd=tmp_path, check=False)
        assert (refused.code, "Fake cannot hide dev" in refused.err) == (1, True)
    assert not (tmp_path / "ran").exists()
    choice, per_line = (words.split() for words in refused.err.split("`")[1::2])
    assert (await syncctl("run", *choice, *one, cwd=tmp_path)).err == ""
    await syncctl("run", *choice, *per_line, *each, cwd=tmp_path)
    inner = (PROGRAMS / "syncctl", "run", "-d", "1")
    await syncctl("run", *choice, *inner, *one, cwd=tmp_path)
    allowed = await syncctl("run", "--allow-visible", *one, cwd=tmp_path)
    assert "cannot be narrowed" in allowed.err
    assert (tmp_path / "ran").read_text() == "x\n" * 6


async def test_a_shell_or_a_program_is_not_pinned_beside_a_visible_card(
    drivers, start, client, syncctl, bus
):
    drivers.add("deaf", devices=[gpu(), gpu()])
    await start()
    with pytest.raises(NotSupported, match="cannot hide dev1"), syncd.reserve(0, bus=bus.address):
        pass
    for options in ({"devices": [0, 1], "count": 2}, {"allow_visible": True}):
        with syncd.reserve(bus=bus.address, **options):
            assert "PYOPENCL_CTX" in os.environ
    await until_holders(client, [])
    reserve = ("reserve", "--for", "1h", "--env")
    refused = await syncctl(*reserve, check=False)
    assert (refused.code, refused.out) == (1, "")
    release, both, allowed = (words.split() for words in refused.err.split("`")[1::2])
    assert "export PYOPENCL_CTX=0:0\n" in (await syncctl(*reserve, *allowed)).out
    await syncctl(*release[1:])
    assert "export PYOPENCL_CTX=0:0,1\n" in (await syncctl(*reserve, *both)).out


async def test_a_check_with_no_answer_does_not_count_as_hiding(drivers, start, bus, monkeypatch):
    drivers.add("deaf", devices=[gpu(), gpu()])
    await start()
    monkeypatch.setattr("syncd.opencl.visibility.CHECK_SECONDS", 0)
    with pytest.raises(NotSupported, match="cannot hide dev1"), syncd.reserve(0, bus=bus.address):
        pass


async def test_a_processor_that_cannot_be_hidden_stops_nothing(drivers, start, syncctl):
    drivers.add("deaf", devices=[gpu(), gpu("Processor", type=CPU)])
    await start()
    assert "will also see 1 other device" in (await syncctl("run", "true")).err


async def test_an_emulator_comes_after_the_processor(drivers, start, client):
    emulator = "Intel(R) FPGA Emulation Device"
    drivers.add("intel", devices=[gpu(emulator, type=8), gpu("Processor", type=CPU)])
    await start()
    assert await names(client) == ["Processor"]
    assert await names(client, devices="all") == ["Processor", emulator]
