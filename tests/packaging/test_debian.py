"""What can be checked without building the package. The guest of `make test-system` installs it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from syncd.errors import SyncdError
from syncd.system import debian
from syncd.system.installed_files import Tree, completions
from syncd.system.installer import Installer
from tests.support.daemons import PROGRAMS, run

LICENCES = Path(__file__).parents[2] / "debian" / "licences.py"
INFO = "new-1.dist-info"


def list_licences(root, declared, files):
    metadata = {f"{INFO}/METADATA": f"Name: new\nVersion: 1\n{declared}\n"}
    for name, text in (metadata | files).items():
        path = root / "usr/lib/syncd/lib/python3.11/site-packages" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return subprocess.run([sys.executable, LICENCES, root], capture_output=True, text=True)


def bill(licence):
    part = {"name": "crate", "version": "2", "licenses": [{"expression": licence}]}
    return {f"{INFO}/sboms/new.cyclonedx.json": json.dumps({"components": [part]})}


NOTICE = {f"{INFO}/licenses/LICENSE": "terms"}
MIT = "License-Expression: MIT"


def test_a_library_is_listed_with_its_notices_and_what_it_has_compiled_in(tmp_path):
    files = NOTICE | bill("(MIT OR GPL-2.0-only) AND Zlib")
    done = list_licences(tmp_path, "Classifier: License :: OSI Approved :: BSD License", files)
    assert f"new 1: BSD License\n  {INFO}/licenses/LICENSE\n  compiled in: crate 2" in done.stdout


@pytest.mark.parametrize(
    ("declared", "files", "complaint"),
    [
        (MIT, {}, "new has no licence file"),
        ("", NOTICE, "new is under ''"),
        (f"{MIT} AND (GPL-3.0-only OR LGPL-3.0-only)", NOTICE, "new is under"),
        (MIT, NOTICE | bill("GPL-3.0-only"), "crate, in new, is under"),
        (MIT, NOTICE | {"new/.libs/libreadline.so": ""}, "bundles libreadline.so"),
    ],
)
def test_the_build_fails_on_terms_that_nobody_has_read(tmp_path, declared, files, complaint):
    done = list_licences(tmp_path, declared, files)
    assert (done.returncode, complaint in done.stderr) == (1, True)


async def test_another_syncd_does_not_install_over_the_package(tmp_path, monkeypatch):
    monkeypatch.setattr(debian, "ENVIRONMENT", tmp_path)
    (tmp_path / ".made-by-make-deb").touch()
    with pytest.raises(SyncdError, match="Debian package"):
        await Installer(print, dry_run=True).install({})
    assert debian.install_command() == "sudo syncd install"


async def test_the_installed_completion_completes_in_bash(tmp_path):
    Tree(tmp_path, print).install(completions(), "")
    script = f"""
        . {tmp_path}/usr/share/bash-completion/completions/syncctl
        COMP_WORDS=(syncctl rese) COMP_CWORD=1
        $(complete -p syncctl | cut -d' ' -f5) {PROGRAMS}/syncctl
        echo $COMPREPLY
    """
    assert (await run("bash", "-c", script)).out == "reserve\n"
