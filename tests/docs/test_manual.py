"""Every example of the manual runs as written, and the manual stays short."""

import importlib
import importlib.util
import re

import pytest

from tests.docs.reader import ROOT, fenced_blocks, new_reader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MAX_WORDS = 18_000


def needs_of(page):
    name = "tests.docs.pages." + page.stem.lower().replace("-", "_")
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
async def test_a_page_runs_as_written(page, tmp_path, request):
    needs, text = needs_of(page), page.read_text()
    blocks = fenced_blocks(text)
    assert len(re.findall(r"^[ >]*(?:```|~~~)", text, re.M)) == 2 * len(blocks)
    async with new_reader(tmp_path, request, getattr(needs, "GPUS", 0)) as reader:
        if hasattr(needs, "set_up"):
            await needs.set_up(reader)
        output = await reader.follow(blocks)
        print(output)
        if hasattr(needs, "check"):
            needs.check(reader, output)


def test_the_manual_can_be_read_in_an_hour():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MAX_WORDS


async def test_a_wrong_example_is_noticed(tmp_path, request):
    async with new_reader(tmp_path, request, gpus=1) as reader:
        for block, complaint in [
            (("console", "$ syncctl info dev9 | cat\n$ true\n"), "exit code 4"),
            (("python", "raise SystemExit(3)\n"), "exit code 3"),
            (("toml", "key = 1\n"), "name this block's file"),
            (("sh", "sudo syncd install --quickly\n"), "No such option"),
        ]:
            with pytest.raises(Exception, match=complaint):
                await reader.follow([block])
