"""The manual pages say what every option, key, code and variable means."""

import ast
import re
from pathlib import Path

import pytest

import syncd
from syncd.cli.manual import all_pages
from syncd.config import Config
from syncd.opencl import Fault
from syncd.simulator.accelerators import DescriptionFile
from syncd.system.doctor.findings import Stage
from syncd.tools.batch.job import JobFile
from tests.support.daemons import PROGRAMS, run

SOURCE = Path(syncd.__file__).parent
PAGES = all_pages()
# Only syncd's own processes and udev rules set and read these.
PRIVATE_VARIABLES = r"SYNCCTL_LINE|SYNCD_(DEBUG_SOCKET|SIMULATE_SOCKET|SIMULATION_LISTEN|TRACE_\w+)"


def rows_of(name):
    return [row for part in PAGES[name].parts for rows in part.sections.values() for row in rows]


@pytest.mark.parametrize("name", PAGES)
def test_every_term_has_a_meaning(name):
    assert rows_of(name)
    for term, meaning in rows_of(name):
        assert not re.match(r"$|Default:|Also read|\s*\(", meaning), term


@pytest.mark.parametrize(
    ("name", "model"),
    [("syncd.toml", Config), ("syncd-job", JobFile), ("syncd-accelerators", DescriptionFile)],
)
def test_every_key_is_on_its_files_page(name, model):
    schema = model.model_json_schema()
    tables = [schema, *schema["$defs"].values()]
    keys = {key for table in tables for key in table.get("properties", ())}
    assert keys == {term for term, _ in rows_of(name)}


def test_a_key_shows_its_type_and_default():
    sections = PAGES["syncd-job"].parts[0].sections
    install = dict(sections['[[step]] with action = "install"'])
    assert list(install) == ["action", "file", "timeout"]
    assert install["file"].endswith("(string; required)")
    assert install["timeout"].endswith("(duration over 0 up to 86,400; default 300)")
    assert list(dict(sections["Every [[step]]"])) == ["repeat", "template"]


def test_the_doctors_page_has_its_codes_and_no_others():
    codes = {"ok", *Fault, *Stage}
    for path in (SOURCE / "system" / "doctor").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            # A code follows the function that makes its verdict, in a call or in a table.
            match node:
                case ast.Call(ast.Name(function), [ast.Constant(code), *_]) | ast.Tuple(
                    [ast.Name(function), ast.Constant(code), _]
                ) if function in ("problem", "warning", "note", "verdict"):
                    codes.add(code)
    assert codes == {term for term, _ in rows_of("syncctl-doctor") if not term.startswith("-")}


def test_every_variable_of_ours_is_on_some_page():
    pattern = r"\bSYNC(?:D|CTL)_[A-Z_]*[A-Z]\b"
    named = {
        name
        for path in SOURCE.rglob("*.py")
        for name in re.findall(f'"({pattern})"', path.read_text())
        if not re.fullmatch(PRIVATE_VARIABLES, name)
    }
    assert "SYNCD_ENCODING" in named
    assert named - set(re.findall(pattern, repr(PAGES))) == set()


async def test_the_pages_can_be_read_with_nothing_installed():
    async def manual(*name, **options):
        variables = {"PATH": "", "DBUS_SYSTEM_BUS_ADDRESS": "unix:path=/nonexistent"}
        return await run(PROGRAMS / "syncctl", "manual", *name, env=variables, **options)

    assert [line.split()[0] for line in (await manual()).out.splitlines()] == list(PAGES)
    assert re.search(r"\[sharing\]:\n  max_hold ", (await manual("syncd.toml")).out)
    unknown = await manual("nothing", check=False)
    assert (unknown.code, "`syncctl manual` lists them" in unknown.err) == (2, True)
