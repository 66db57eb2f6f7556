from syncd.config import load_config
from syncd.simulator.accelerators import load_descriptions
from tests.support.programs import require


async def set_up(reader):
    require("busctl", "gdbus")


def check(reader, output):
    for expected in (
        "present Simulated_WM6",
        "'Kind': <'accelerator'>",
        "1 passed",
        "Storage Card",
    ):
        assert expected in output
    assert (reader.folder / "notes" / "note.txt").read_bytes() == b"hello"
    assert len(load_descriptions(reader.folder / "cards.toml")) == 4
    assert load_config(reader.folder / "etc/syncd/syncd.toml").link[0].device_rapi_port == 9900
