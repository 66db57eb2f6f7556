"""The readers of sysfs and /proc, on folders laid out as the kernel's documents describe."""

import os
from functools import cache

import pytest

from syncd.models import AcceleratorInfo
from syncd.opencl.selectors import source_of
from syncd.opencl.usage import host
from syncd.opencl.usage.host import Host
from syncd.opencl.usage.readers import Card, CpuReader
from syncd.opencl.usage.worker import open_reader, read_card

GIB = 2**30
CARD = Card("card", "0001:c3:00.0", memory_bytes=8 * GIB)
# A reader is kept for as long as its host is the same.
host_at = cache(Host)


def write(folder, files):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


def read(source, root, files, card=CARD):
    write(root / card.folder, {"uevent": "DRIVER=some\nPCI_CLASS=30000", **files})
    figures = read_card(open_reader(source, host_at(root)), card, host_at(root))
    return {name: value for name, value in figures.items() if value is not None}


@pytest.fixture
def while_waiting(monkeypatch):
    """`while_waiting(folder, files)` has the files written during a reader's wait."""

    class Clock:
        now, changes = 1000.0, None

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            write(*self.changes)

    monkeypatch.setattr(host, "time", clock := Clock())
    return lambda *changes: setattr(clock, "changes", changes)


def test_an_amd_card(tmp_path):
    files = {
        "gpu_busy_percent": 42,
        "mem_info_vram_used": 3 * GIB,
        "mem_info_vram_total": 8 * GIB,
        "mem_info_gtt_total": 32 * GIB,
        "hwmon/hwmon7/temp1_input": 51000,
        "hwmon/hwmon7/temp2_input": 70000,
        "hwmon/hwmon7/power1_cap": 300_000_000,
        "hwmon/hwmon7/power1_average": 123_450_001,
    }
    assert read("amd", tmp_path, files) == {
        "busy_percent": 42,
        "memory_used_bytes": 3 * GIB,
        "memory_free_bytes": 5 * GIB,
        "temperature_celsius": 51,
        "power_watts": 123.5,
    }


APU = {"hwmon/hwmon1/in1_label": "vddnb", "hwmon/hwmon1/power1_input": 9_000_000}


@pytest.mark.parametrize(
    ("kind", "vram", "gtt", "used_and_free"),
    [
        pytest.param(APU, 2, 8, (7, 1), id="small carve-out"),
        pytest.param(APU, 96, 8, (7, 1), id="large carve-out that ROCm leaves unused"),
        pytest.param(APU, 8, 4, (1, 7), id="large carve-out that ROCm uses"),
        pytest.param({}, 9, 8, (1, 8), id="discrete"),
    ],
)
def test_amd_memory_is_the_pool_that_opencl_reports(tmp_path, kind, vram, gtt, used_and_free):
    sizes = {"vram_used": 1, "vram_total": vram, "gtt_used": 7, "gtt_total": gtt}
    files = {f"mem_info_{name}": size * GIB for name, size in sizes.items()}
    found = read("amd", tmp_path, files | kind)
    assert (found["memory_used_bytes"] / GIB, found["memory_free_bytes"] / GIB) == used_and_free


def test_an_apus_full_load_counts_once_it_has_been_seen_to_move(tmp_path):
    assert read("amd", tmp_path, APU | {"gpu_busy_percent": 100}) == {"power_watts": 9}
    for load in (3, 100):
        assert read("amd", tmp_path, {"gpu_busy_percent": load})["busy_percent"] == load
    assert read("amd", tmp_path / "discrete", {"gpu_busy_percent": 100})["busy_percent"] == 100


def write_kfd(root, nodes, processes):
    files = {f"proc/{name}": size for name, size in processes.items()}
    for node, (gpu_id, domain, place) in enumerate([(0, 0, 0), *nodes]):
        files[f"topology/nodes/{node}/gpu_id"] = gpu_id
        files[f"topology/nodes/{node}/properties"] = f"location_id {place}\ndomain {domain}"
    write(root / "sys/class/kfd/kfd", files)


def test_rocm_processes_are_those_with_memory_on_this_card(tmp_path):
    processes = {"77/vram_111": 5, "77/vram_222": 0, f"{os.getpid()}/vram_222": GIB}
    write_kfd(tmp_path, [(111, 0, 0xC300), (222, 1, 0xC300)], processes)
    uid = os.getuid() if Host().has_host_pids() else None
    assert read("amd", tmp_path, APU | {"gpu_busy_percent": 100}) == {
        "busy_percent": 100,
        "power_watts": 9,
        "processes": [{"pid": os.getpid(), "uid": uid, "memory_bytes": GIB}],
    }


def test_each_partition_of_a_card_has_its_own_figures(tmp_path):
    write_kfd(tmp_path, [(111, 1, 0xC300), (222, 1, 0xC301)], {"88/vram_222": 7 * GIB})
    whole = {"gpu_busy_percent": 90, "mem_info_vram_used": 7 * GIB, "mem_info_vram_total": 16 * GIB}
    idle = {"memory_used_bytes": 0, "memory_free_bytes": 8 * GIB, "processes": []}
    assert read("amd", tmp_path, whole) == idle
    second = CARD._replace(id="second", pci_address="0001:c3:00.1")
    taken = read_card(open_reader("amd", host_at(tmp_path)), second, host_at(tmp_path))
    assert (taken["memory_free_bytes"], taken["processes"][0]["pid"]) == (GIB, 88)


@pytest.mark.parametrize(
    ("source", "file"),
    [("amd", "gpu_busy_percent"), ("intel", "tile0/gt0/gtidle/idle_residency_ms")],
)
def test_a_card_that_answers_nothing_is_a_fault(tmp_path, source, file):
    assert read(source, tmp_path, {file: ""})["fault"] == "its driver does not answer"


def test_intel_power_comes_from_the_counter_that_moves(tmp_path, while_waiting):
    card, package = "hwmon/hwmon4/energy1_input", "hwmon/hwmon4/energy2_input"
    while_waiting(tmp_path / CARD.folder, {package: 3_000_005})
    files = {"hwmon/hwmon4/name": "xe", card: 0, package: 5}
    assert read("intel", tmp_path, files) == {"power_watts": 30}


@pytest.mark.parametrize(
    ("driver", "idle"),
    [("i915", "drm/card1/power/rc6_residency_ms"), ("xe", "tile0/gt0/gtidle/idle_residency_ms")],
)
def test_an_intel_card(tmp_path, while_waiting, driver, idle):
    whole, part = "hwmon/hwmon4/energy1_input", "hwmon/hwmon3/energy1_input"
    files = {idle: 5000, whole: 10**9, part: 0, "drm/card1/power/rc6_enable": 1}
    files |= {"hwmon/hwmon4/name": driver, "hwmon/hwmon3/name": "i915_gt0"}
    while_waiting(tmp_path / CARD.folder, {idle: 5025, whole: 10**9 + 4_000_000, part: 1})
    assert read("intel", tmp_path, files) == {"busy_percent": 75, "power_watts": 40}


def test_i915s_compute_unit_is_read_and_not_its_media_unit(tmp_path, while_waiting):
    files = {}
    for part, idle_ms in {"gt/gt0": 9000, "gt/gt1": 100, "power": 100}.items():
        files[f"drm/card1/{part}/rc6_enable"] = 1
        files[f"drm/card1/{part}/rc6_residency_ms"] = idle_ms
    while_waiting(tmp_path / CARD.folder, {"drm/card1/gt/gt0/rc6_residency_ms": 9090})
    assert read("intel", tmp_path, files) == {"busy_percent": 10}


def test_an_intel_card_without_an_idle_state_or_with_a_reset_counter(tmp_path, while_waiting):
    files = {"drm/card0/power/rc6_enable": 0, "drm/card0/power/rc6_residency_ms": 0}
    files |= {"hwmon/hwmon1/name": "i915", "hwmon/hwmon1/energy1_input": 900}
    while_waiting(tmp_path / CARD.folder, {"hwmon/hwmon1/energy1_input": 3})
    assert read("intel", tmp_path, files) == {}


def test_the_processor(tmp_path, while_waiting):
    memory = "MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable:  600 kB\nHugePages_Total: 0"
    write(tmp_path / "proc", {"stat": "cpu  100 0 0 100 0 0 0 0 0 0", "meminfo": memory})
    while_waiting(tmp_path / "proc", {"stat": "cpu  120 5 5 160 10 0 0 0 20 0"})
    assert CpuReader(Host(tmp_path)).read(Card("cpu")) == {
        "busy_percent": 30,
        "memory_used_bytes": 400 * 1024,
        "memory_free_bytes": 600 * 1024,
    }


@pytest.mark.parametrize("source", ["amd", "intel", "nvidia"])
def test_a_sleeping_card_is_not_read(tmp_path, source):
    files = {"power/runtime_status": "suspended", "gpu_busy_percent": 1}
    assert read(source, tmp_path, files) == {"asleep": True}


def test_a_card_that_the_kernel_has_dropped_is_a_fault(tmp_path):
    found = read("amd", tmp_path, {"uevent": "PCI_CLASS=30000"})
    assert found["fault"] == "the kernel has no card with a driver at 0001:c3:00.0"


@pytest.mark.parametrize(
    ("platform", "vendor_id", "type", "address", "source"),
    [
        ("NVIDIA CUDA", 0x10DE, "gpu", "0000:01:00.0", "nvidia"),
        ("rusticl", 0x10DE, "gpu", "0000:01:00.0", None),
        ("rusticl", 0x1002, "gpu", "0000:01:00.0", "amd"),
        ("Clover", 0x1002, "gpu", "", None),
        ("Intel(R) OpenCL Graphics", 0x8086, "gpu", "0000:00:02.0", "intel"),
        ("Intel(R) OpenCL", 0x8086, "cpu", "", "cpu"),
        ("Intel(R) FPGA Emulation Platform", 0x1172, "accelerator", "", None),
    ],
)
def test_which_reader_a_device_gets(platform, vendor_id, type, address, source):
    properties = {"CL_DEVICE_VENDOR_ID": vendor_id}
    device = AcceleratorInfo(
        id="a", name="a", type=type, platform=platform, pci_address=address, opencl=properties
    )
    assert source_of(device) == source
