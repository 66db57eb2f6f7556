from syncd.config import load_config
from tests.docs.pages.start_handheld import set_up  # noqa: F401


def check(reader, output):
    [link] = load_config(reader.folder / "etc/syncd/syncd.toml").link
    assert str(link.device_address) == "192.168.131.129"
    assert (reader.folder / "report.zip").exists()
