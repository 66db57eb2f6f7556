"""Each vendor's way of naming its devices, in variables and for containers."""

import os
import struct
import subprocess
import sys

import pytest

from syncd.models import AcceleratorInfo
from syncd.opencl import pinning
from syncd.opencl.pinning import pin_variables
from syncd.opencl.probe import identity
from syncd.opencl.probe.runner import probe_driver
from syncd.opencl.selectors import vendor_variables, with_selectors
from syncd.opencl.usage.host import Host
from tests.support.drivers import gpu

NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086


def card(platform, vendor=0, **fields):
    fields = {"id": "", "name": "", "type": "gpu", "driver_library": platform, **fields}
    return AcceleratorInfo(platform=platform, opencl={"CL_DEVICE_VENDOR_ID": vendor}, **fields)


def test_intels_index_runs_across_its_platforms():
    cards = with_selectors([card("Intel(R) OpenCL", platform_index=n) for n in (0, 1)], {})
    variables = pin_variables(cards[1:], {})
    assert (variables["ZE_AFFINITY_MASK"], variables["PYOPENCL_CTX"]) == ("1", "0:0")


def test_rusticl_counts_within_each_of_mesas_drivers():
    cards = [card("rusticl", vendor) for vendor in (AMD, INTEL, AMD, NVIDIA)]
    cards.append(card("rusticl", name="llvmpipe (LLVM 15.0.6, 256 bits)", type="cpu"))
    assert vendor_variables(with_selectors(cards, {})) == {
        "RUSTICL_ENABLE": "radeonsi:0,1,iris:0,nouveau:0,llvmpipe:0"
    }


@pytest.mark.parametrize(
    ("platform", "probed_under", "second"),
    [
        ("AMD", {"ROCR_VISIBLE_DEVICES": "3,GPU-ab12"}, "GPU-ab12"),
        ("AMD", {"ROCR_VISIBLE_DEVICES": "4,5,6", "GPU_DEVICE_ORDINAL": "0,2"}, "6"),
        ("Intel", {"ZE_AFFINITY_MASK": "10,2"}, "10"),
        ("NVIDIA", {"CUDA_VISIBLE_DEVICES": "1,3"}, "3"),
        ("rusticl", {"RUSTICL_ENABLE": "iris,radeonsi:1,3"}, "radeonsi:3"),
    ],
)
def test_a_variable_that_renumbered_the_cards_is_undone(platform, probed_under, second):
    cards = with_selectors([card(platform, AMD)] * 2, probed_under)
    assert list(cards[1].environment.values()) == [second]


def test_hip_is_not_left_to_read_a_variable_that_is_meant_for_other_cards():
    amd, nvidia = with_selectors([card("AMD", AMD), card("NVIDIA", uuid="1-2")], {})
    both = pin_variables([amd, nvidia], {})
    assert (both["CUDA_VISIBLE_DEVICES"], both["HIP_VISIBLE_DEVICES"]) == ("GPU-1-2", "0")
    alone = pin_variables([amd], {"CUDA_VISIBLE_DEVICES": "3", "GPU_DEVICE_ORDINAL": "3"})
    assert (alone["CUDA_VISIBLE_DEVICES"], alone["GPU_DEVICE_ORDINAL"]) == ("", "0")


def test_every_other_vendors_cards_are_hidden():
    names = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]
    cards = with_selectors([card("AMD", AMD)] * 2, {})[1:]
    cards += [*with_selectors([card("NVIDIA", uuid="1")], {}), *with_selectors([card("Intel")], {})]
    found = [
        list(map(pin_variables([each], {}).get, [*names, "ZE_AFFINITY_MASK"])) for each in cards
    ]
    assert found == [["", "1", "0", "9999"], ["GPU-1", "", None, "9999"], ["", "", None, "0"]]


def test_a_user_without_a_cache_folder_can_still_pin(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    folder = pin_variables([card("libsome.so")], {})["OCL_ICD_VENDORS"]
    assert (tmp_path / folder / "0.icd").read_text() == "libsome.so\n"


def test_the_options_for_containers_survive_a_shell(tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "PCI_DEVICES", tmp_path)
    (tmp_path / "0000:04:00.0/drm/renderD129").mkdir(parents=True)
    cards = with_selectors([card("NVIDIA", uuid="a"), card("NVIDIA", uuid="b")], {})
    variables = pinning.container_variables([*cards, card("AMD", pci_address="0000:04:00.0")])

    def words(name):
        script = f"printf '%s\\n' ${name}"
        return subprocess.check_output(["/bin/sh", "-c", script], env=variables, text=True).split()

    nodes = ["--device=/dev/kfd", "--device=/dev/dri/renderD129"]
    assert words("SYNCCTL_DOCKER_ARGS") == ['--gpus="device=GPU-a,GPU-b"', *nodes]
    by_cdi = [f"--device=nvidia.com/gpu=GPU-{uuid}" for uuid in "ab"]
    assert words("SYNCCTL_PODMAN_ARGS") == by_cdi + nodes


async def test_amd_cards_in_several_pci_domains(drivers, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "Host", lambda: Host(tmp_path))
    folder = tmp_path / "sys/class/kfd/kfd/topology"
    cards = [
        gpu(extensions="cl_amd_device_attribute_query", raw={0x4037: topology})
        for topology in (struct.pack("I17x3B", 1, bus, 0, 0) for bus in (0xC1, 0xC1, 0))
    ]
    driver = drivers.add("rocm", devices=cards, platform="AMD").driver

    async def addresses():
        return [device.pci_address for device in (await probe_driver(driver, 60)).devices]

    assert await addresses() == ["", "", ""]
    nodes = {0: (0, 0, 0), 2: (440, 0, 0xC100), 9: (440, 1, 0xC100), 10: (440, 2, 0)}
    for number, (simds, domain, location) in nodes.items():
        (folder / f"nodes/{number}").mkdir(parents=True)
        text = f"simd_count {simds}\nlocation_id {location}\ndomain {domain}\n"
        (folder / f"nodes/{number}/properties").write_text(text)
    assert await addresses() == ["0000:c1:00.0", "0001:c1:00.0", "0002:00:00.0"]


async def test_opencl_device_finds_a_device_whatever_the_loader_lists(drivers):
    """The loader lists only Oclgrind, so PoCL's indexes would lead to that."""
    devices = (await probe_driver(drivers.add_installed("oclgrind"), 60)).devices
    pocl = drivers.add_installed("pocl")
    environment = {**os.environ, **drivers.env, "POCL_DEVICES": "basic pthread"}
    devices += (await probe_driver(pocl, 60, environment)).devices
    (drivers.folder / "pocl.icd").unlink()
    script = """if True:
        import sys, numpy, pyopencl, syncd
        for text in sys.argv[1:]:
            device = syncd.opencl_device(syncd.AcceleratorInfo.model_validate_json(text))
            queue = pyopencl.CommandQueue(pyopencl.Context([device]))
            buffer, back = pyopencl.Buffer(queue.context, 0, 1), numpy.zeros(1, "B")
            pyopencl.enqueue_copy(queue, buffer, b"*")
            pyopencl.enqueue_copy(queue, back, buffer)
            print(device.name, back[0])
    """
    command = [sys.executable, "-c", script, *(each.model_dump_json() for each in devices)]
    shown = subprocess.check_output(command, env=environment, text=True)
    assert len(devices) == 3
    assert shown.splitlines() == [f"{device.name} 42" for device in devices]
