"""The manual's examples, run as they are written."""

import re
import sys

import pytest

import syncd
from tests.docs.reader import ROOT
from tests.docs.test_manual import PAGES
from tests.support.daemons import PROGRAMS, run
from tests.support.programs import needs


async def in_demo(script, folder):
    command = (PROGRAMS / "syncd", "demo", "--", "sh", "-ec", script)
    return await run(*command, cwd=folder, env={"HOME": folder, "XDG_STATE_HOME": None})


def python_examples():
    for path in sorted((ROOT / "docs" / "examples").rglob("*.py")):
        # It runs for ever, in the system's Python, and has a test of its own.
        if path.name != "applet.py":
            yield pytest.param(path.read_text(), id=path.name)


@pytest.mark.parametrize("code", list(python_examples()))
async def test_a_python_example_runs_in_a_new_demo(code, tmp_path):
    if "dbus_next" in code and sys.version_info >= (3, 15):
        pytest.skip("stock dbus-next does not import here")
    (tmp_path / "example.py").write_text(code)
    runner = "-m pytest" if re.search(r"^(async )?def test_", code, re.M) else ""
    result = await in_demo(f'"{sys.executable}" {runner} example.py', tmp_path)
    # Each example prints something, so silence means that its main function never ran.
    assert result.out.strip()
    assert "Traceback" not in result.err and "never awaited" not in result.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_example_is_fenced_so_that_it_would_be_missed(page):
    fences = re.findall(r"^[ >]*(?:```|~~~) *py.*", page.read_text(), re.M | re.I)
    assert set(fences) <= {"```python"}


def test_the_api_page_names_all_that_is_exported():
    page = (ROOT / "docs" / "api.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page))))
    methods = [name for name in dir(syncd.Client) if not name.startswith("_")]
    assert {*syncd.__all__, *methods} - named == set()


@needs("cc", "/usr/include/systemd/sd-bus.h")
async def test_the_c_example(tmp_path):
    source = ROOT / "docs" / "examples" / "list_devices.c"
    await run("cc", "-Wall", "-Wextra", "-Werror", source, "-lsystemd", cwd=tmp_path)
    lines = (await in_demo("./a.out", tmp_path)).out.splitlines()
    assert (lines[0], lines[-1]) == ("/org/synce/dev0 accelerator", "holding /org/synce/dev0")


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
