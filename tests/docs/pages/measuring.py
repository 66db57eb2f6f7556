import re
import shutil

from tests.docs.reader import ROOT
from tests.support.programs import require
from tests.support.tracing import TRACED_PROGRAMS


async def set_up(reader):
    require("gdb")
    reader.fixture("trace_environment")
    shutil.copy(reader.fixture("c_program")("counts"), reader.folder)
    shutil.copy(TRACED_PROGRAMS / "floats.py", reader.folder)
    shutil.copy(TRACED_PROGRAMS / "floats.py", reader.folder / "train.py")
    typed = re.findall(r"^\(gdb\) (.*\n)", (ROOT / "docs" / "measuring.md").read_text(), re.M)
    reader.write("typed", "".join(typed))
    reader.before("syncctl debug -- ", "exec <typed")


def check(reader, output):
    for expected in ("counts.c:29 in main", "1 -> 2 (1 new)", "512 x int, min 12, max 12"):
        assert expected in output
    for name in ("timeline.json.gz", "flow.dot", "dumps/divide-2-1-out-after.npy", "data.npy"):
        assert (reader.folder / name).stat().st_size
