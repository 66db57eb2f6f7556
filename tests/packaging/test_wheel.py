"""A wheel, built from the source archive and installed away from the checkout."""

import os
import re
import site
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.daemons import PROGRAMS, run

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture
async def environment(wheel, tmp_path):
    """It borrows our dependencies, but not our link to the checkout, and so needs no network."""
    folder = tmp_path / "environment"
    await run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin" / "python")
    await run(*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel, cwd=tmp_path)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


def files_in(name):
    paths = (path for path in (ROOT / name).rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(ROOT)) for path in paths if path.is_file()}


def test_it_holds_the_package_and_the_system_files_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    system = {f"syncd/data/{name}" for name in files_in("dbus") | files_in("systemd")}
    assert held == files_in("syncd") | system
    assert {"syncd/tools/trace/native/recorder.c", "syncd/data/systemd/syncd.service"} <= held


async def test_it_runs_the_main_job_and_stages_the_service(environment, tmp_path):
    programs = environment / "bin"
    where = await run(programs / "python", "-c", "import syncd; print(syncd)", cwd=tmp_path)
    assert str(environment) in where.out

    # dbus-daemon may be only in our own environment.
    variables = {"PATH": os.pathsep.join([*os.get_exec_path(), str(PROGRAMS)])}
    job = (programs / "syncd", "demo", "--", programs / "syncctl", "list", "--json")
    devices = (await run(*job, cwd=tmp_path, env=variables)).json()
    assert {"Simulated_WM6", "Simulated_PPC2003"} <= {device["name"] for device in devices}

    await run(programs / "syncd", "install", "--root", tmp_path / "stage", cwd=tmp_path)
    unit = tmp_path / "stage/usr/lib/systemd/system/syncd.service"
    assert f"ExecStart={programs}/syncd" in unit.read_text()


def test_the_source_archive_holds_what_make_deb_needs_and_the_wheel_its_licence(wheel):
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    lines = re.findall(r"DEB_SOURCES \+?= (.*)", (ROOT / "system.mk").read_text())
    sources = " ".join(lines).split()
    for name in (*sources, ".ci", "Makefile", "system.mk"):
        assert (files_in(name) or {name}) <= held
    with zipfile.ZipFile(wheel) as archive:
        assert any(name.endswith(".dist-info/licenses/LICENSE") for name in archive.namelist())
