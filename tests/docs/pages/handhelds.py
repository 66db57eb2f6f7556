import os
import shutil

from tests.support.handhelds import make_cab


async def set_up(reader):
    reader.write("scan.cab", make_cab("Acme Scan", {r"\Program Files\Scan\scan.exe": b"MZ"}))
    if shutil.which("fusermount3") and os.access("/dev/fuse", os.W_OK):
        reader.runs_until_stopped("syncctl mount")
    else:
        reader.tested_by(
            "syncctl mount", "tests/tools/mount/test_programs.py::test_everyday_programs"
        )
    reader.tested_by(
        "systemctl --user enable --now syncd-mount",
        "tests/system_guest/checks/test_mount.py"
        "::test_the_user_unit_shows_a_handheld_while_it_is_docked",
    )


def check(reader, output):
    assert (reader.folder / "points.csv").read_text() == "51.5,-0.1\n"
    assert '"Port"=dword:00000004' in (reader.folder / "acme.reg").read_text("utf-16")
    assert "Removed Acme Scan" in output
