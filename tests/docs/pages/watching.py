GPUS = 2


async def set_up(reader):
    await reader.add_hosts()


def check(reader, output):
    assert "gpu2" in output
    assert "syncd_up 1.0" in (reader.folder / "syncd.prom").read_text()
