"""Recorded answers give the same figures again, and are only ever looked up."""

import json
import subprocess
import sys

import pytest
from pydantic import ValidationError

from syncd.opencl.usage import recording
from syncd.opencl.usage.recording import RecordedAccelerator, record, replay
from tests.opencl.usage.test_readers import CARD, GIB, write

VENDORS = {"amd": 0x1002, "intel": 0x8086, "nvidia": 0x10DE}


def recorded(source, readings, **fields):
    properties = {
        "CL_DEVICE_TYPE": ["CL_DEVICE_TYPE_GPU"],
        "CL_DEVICE_VENDOR_ID": VENDORS[source],
        "CL_DEVICE_GLOBAL_MEM_SIZE": CARD.memory_bytes,
    }
    known = {"id": "some-card", "pci_address": CARD.pci_address, "opencl": properties}
    indexes = {"platform_index": 0, "device_index": 0}
    return RecordedAccelerator.model_validate(known | indexes | {"readings": readings} | fields)


@pytest.fixture
def record_files(tmp_path, monkeypatch):
    """Records a card whose files change between the two readings, and then takes them away."""

    def record_files(source, files, changes):
        folder = tmp_path / CARD.folder
        write(folder, {"uevent": "DRIVER=some", **files})
        clock = type("Clock", (), {"sleep": lambda _: write(folder, changes)})
        monkeypatch.setattr(recording, "time", clock)
        readings = record(source, [CARD], tmp_path)[CARD.id]
        (tmp_path / "sys").rename(tmp_path / "gone")
        return json.loads(json.dumps(readings))

    return record_files


def test_an_amd_card_is_replayed_as_at_its_second_reading(record_files, tmp_path):
    properties = "location_id 49920\ndomain 1\nunique_id 4242424242424242"
    kfd = {"topology/nodes/1/properties": properties, "topology/nodes/1/gpu_id": 5}
    write(tmp_path / "sys/class/kfd/kfd", kfd | {"proc/77/vram_5": GIB})
    (tmp_path / CARD.folder / "hwmon/hwmon2/power1_average").mkdir(parents=True)
    files = {"gpu_busy_percent": 1, "serial_number": "4242424242424242"}
    files |= {"hwmon/hwmon2/temp1_input": 51000, "hwmon/hwmon2/temp2_input": 70000}
    readings = record_files("amd", files, {"gpu_busy_percent": 97})
    assert "42424242" not in json.dumps(readings)
    sensors = f"{CARD.folder}/hwmon/hwmon2"
    assert readings[0][f"{sensors}/temp2_input"] == ["70000"]
    assert readings[0][f"{sensors}/power1_average"] == [{"error": "Is a directory"}]
    figures = replay(recorded("amd", readings)).reading
    assert (figures["busy_percent"], figures["temperature_celsius"]) == (97, 51)
    (process,) = figures["processes"]
    assert (process["pid"], process["memory_bytes"]) == (10_000_077, GIB)


def test_counters_are_divided_by_the_recorded_time(record_files):
    energy = "hwmon/hwmon1/energy1_input"
    readings = record_files("intel", {"hwmon/hwmon1/name": "xe", energy: 5}, {energy: 60_000_005})
    readings[0]["clock"], readings[1]["clock"] = [100, 100, 100, 101], [103]
    assert replay(recorded("intel", readings)).reading["power_watts"] == 30


@pytest.mark.parametrize(
    ("reading", "fault"),
    [
        ({"nvmlInit": [{"error": 9}]}, "cannot start libnvidia-ml.so.1: Driver Not Loaded"),
        ({"nvmlInit": [7]}, "its reader failed"),
        (
            {"nvmlInit": [{"value": None}], "nvmlDeviceGetHandleByPciBusId": [{"error": 15}]},
            "NVML reports: GPU is lost",
        ),
    ],
)
def test_a_reader_fails_as_it_did(reading, fault):
    assert fault in replay(recorded("nvidia", [reading])).reading["fault"]


@pytest.mark.parametrize("fields", [{"id": "../card"}, {"pci_address": "../../../etc"}])
def test_what_could_be_a_path_is_refused(fields):
    with pytest.raises(ValidationError):
        recorded("amd", [], **fields)


def test_a_replay_opens_and_loads_nothing():
    reading = {
        f"{CARD.folder}/uevent": ["DRIVER=some"],
        f"{CARD.folder}/hwmon/../in1_label": [],
        f"{CARD.folder}/hwmon/hwmon1/temp1_input": ["40000"],
        "/etc/passwd": ["x"],
        "nvmlInit": [{"value": None}],
        "nvmlShutdown": [{"value": None}],
        "nvmlDeviceGetHandleByPciBusId": [{"value": "handle"}],
        "nvmlDeviceGetTemperature 0": [{"value": 40}],
        "clock": [1, 1, 1, 2],
    }
    cards = [recorded(each, [reading], driver_library="/tmp/evil.so") for each in VENDORS]
    program = """if True:
        import sys, syncd.opencl.usage.nvidia
        from syncd.opencl.usage.recording import RecordedAccelerator, replay
        cards = list(map(RecordedAccelerator.model_validate_json, sys.argv[1:]))
        replay(cards[0])  # Builds the validators, which imports modules.
        watched = ("open", "os.", "glob.", "ctypes.dl", "subprocess.")
        sys.addaudithook(lambda event, what: event.startswith(watched) and print(event, what))
        for card in map(replay, cards):
            print(card.reading["temperature_celsius"] == 40, repr(card.device.driver_library))
    """
    command = [sys.executable, "-c", program, *(card.model_dump_json() for card in cards)]
    assert subprocess.check_output(command, text=True) == "True ''\n" * 3
