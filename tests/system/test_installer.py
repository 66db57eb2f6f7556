"""Staging with --root. The running system is changed only in the guest of `make test-system`."""

import os
import subprocess
from pathlib import Path, PurePosixPath

import pytest

from syncd import tools
from syncd.cli import syncctl, syncd
from syncd.errors import InvalidInput, SyncdError
from syncd.system.installed_files import Tree, shipped_folder, system_files
from tests.support.daemons import PROGRAMS, run
from tests.support.programs import needs

UNIT, RULES = PurePosixPath("/usr/lib/a/x.service"), PurePosixPath("/usr/lib/b/x.rules")
FILES = {UNIT: b"unit", RULES: b"rules"}


def contents(root):
    return {
        str(path.relative_to(root)): (path.stat().st_mtime_ns, path.read_bytes())
        if path.is_file()
        else None
        for path in root.rglob("*")
    }


@pytest.fixture
def said():
    return []


@pytest.fixture
def tree(tmp_path, said):
    return Tree(tmp_path / "root", lambda *words: said.append(" ".join(map(str, words))))


def staged(tree, path):
    return tree.root / path.relative_to("/")


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    root = tmp_path_factory.mktemp("package")
    command = [PROGRAMS / "syncd", "install", "--root", root]
    subprocess.run(command, check=True, capture_output=True, umask=0o077)
    return root


def test_every_shipped_file_is_staged_for_all_to_read_and_names_the_program(package):
    files = {path.name: path for path in package.rglob("*") if path.is_file()}
    shipped = [*shipped_folder("dbus").glob("[!.]*"), *shipped_folder("systemd").glob("*.*[!d]")]
    assert {path.name for path in shipped} - {"syncd.sysusers"} <= set(files)
    assert (package / "usr/lib/sysusers.d/syncd.conf").exists()
    assert {path.stat().st_mode & 0o777 for path in package.rglob("*")} == {0o644, 0o755}
    program = (PROGRAMS / "syncd").resolve()
    assert f"ExecStart={program}\n" in files["syncd.service"].read_text()
    assert f"Exec={program}\n" in files["org.synce.Syncd1.service"].read_text()


def test_each_command_has_a_manual_page(package):
    tables = {("syncctl", 1): [syncctl.COMMANDS, tools.COMMANDS], ("syncd", 8): [syncd.COMMANDS]}
    for (name, section), own in tables.items():
        groups = [group for table in own for group in table.values()]
        wanted = {name} | {f"{name}-{command}" for group in groups for command in group}
        assert {page.stem for page in package.glob(f"usr/share/man/man{section}/*")} == wanted
    files = {page.name for page in package.glob("usr/share/man/man5/*")}
    assert files == {"syncd.toml.5", "syncd-job.5", "syncd-accelerators.5"}


@needs("groff")
def test_the_pages_render_without_a_warning_and_hold_the_help(package):
    pages = sorted(package.glob("usr/share/man/*/*"))
    shown = subprocess.run(
        ["groff", "-man", "-ww", "-Tutf8", "-P-cbou", "-rLL=300n", *pages],
        capture_output=True,
        text=True,
        check=True,
    )
    assert shown.stderr == ""
    assert "syncd link serial [OPTIONS]" in shown.stdout
    assert "Say what would be done, and do nothing." in shown.stdout


async def test_a_dry_run_then_twice_for_real_then_uninstall(tmp_path):
    (tmp_path / "usr/lib/udev").mkdir(parents=True)
    (tmp_path / "usr/lib/udev/theirs").write_text("theirs")
    before = contents(tmp_path)

    async def syncd_says(*arguments):
        return (await run(PROGRAMS / "syncd", *arguments, "--root", tmp_path)).out

    planned = await syncd_says("install", "--dry-run")
    assert contents(tmp_path) == before
    assert await syncd_says("install") == planned.replace("would ", "")
    installed = contents(tmp_path)
    assert await syncd_says("install") == "Every file was in place already.\n"
    assert "would remove" in await syncd_says("uninstall", "--dry-run")
    assert contents(tmp_path) == installed
    await syncd_says("uninstall")
    assert contents(tmp_path) == before


def test_an_upgrade_replaces_adds_and_removes(tree):
    tree.install(FILES, "old")
    added = UNIT.with_name("y.service")
    assert tree.install({UNIT: b"newer", added: b"added"}, "new")
    assert [staged(tree, path).read_bytes() for path in (UNIT, added)] == [b"newer", b"added"]
    assert not staged(tree, RULES).exists()
    tree.uninstall(tree.record())
    assert contents(tree.root) == {}


def test_new_code_with_the_same_files_counts_as_a_change(tree):
    assert [tree.install(FILES, build) for build in ("one", "one", "two")] == [True, False, True]


def test_a_file_of_someone_elses_stops_it_before_any_change(tree):
    staged(tree, RULES).parent.mkdir(parents=True)
    staged(tree, RULES).write_text("theirs")
    before = contents(tree.root)
    with pytest.raises(SyncdError, match="was not made by"):
        tree.install(FILES, "")
    assert contents(tree.root) == before


def test_an_edited_file_is_neither_overwritten_nor_removed(tree, said):
    tree.install(FILES, "")
    staged(tree, UNIT).write_text("edited")
    with pytest.raises(SyncdError, match="was changed after"):
        tree.install(FILES, "")
    tree.uninstall(tree.record())
    assert list(contents(tree.root)) == ["usr", "usr/lib", "usr/lib/a", "usr/lib/a/x.service"]
    assert any(line.startswith("keep") for line in said)


def test_an_installation_that_is_cut_short_can_be_removed(tree):
    def interrupt(_verb, path):
        if path.name == RULES.name:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Tree(tree.root, interrupt).install(FILES, "")
    assert staged(tree, UNIT).exists()
    tree.uninstall(tree.record())
    assert contents(tree.root) == {}


def test_a_link_out_of_the_root_is_not_followed(tree, tmp_path):
    (tmp_path / "outside").mkdir()
    (tree.root / "usr").mkdir(parents=True)
    (tree.root / "usr/lib").symlink_to(tmp_path / "outside")
    with pytest.raises(InvalidInput, match="leads out"):
        tree.install(FILES, "")
    assert os.listdir(tmp_path / "outside") == []  # noqa: PTH208


def test_a_path_with_a_space_is_quoted():
    unit = system_files(Path("/opt/my tools/syncd"))[
        PurePosixPath("/usr/lib/systemd/system/syncd-rndis@.service")
    ]
    assert b'ExecStart="/opt/my tools/syncd" link rndis' in unit


@pytest.mark.parametrize("folder", ["a%h", "a$HOME", 'a"b', "a\nUser=root"])
def test_a_path_that_a_unit_would_misread_is_refused(folder):
    with pytest.raises(InvalidInput):
        system_files(Path("/opt", folder, "syncd"))


@needs("make")
@pytest.mark.parametrize(
    ("present", "refusal"),
    [
        ("elsewhere", ""),
        ("env/pyvenv.cfg", ""),
        ("env/.made-by-make-install", ""),
        ("env/theirs", "holds other files"),
        ("bin/syncctl", "would be overwritten"),
    ],
)
def test_make_install_takes_no_place_that_is_in_use(tmp_path, present, refusal):
    for folder in ("env", "bin"):
        (tmp_path / folder).mkdir()
    (tmp_path / "bin/syncd").symlink_to(PROGRAMS / "syncd")
    (tmp_path / present).touch()
    places = [f"INSTALL_DIR={tmp_path}/env", f"BINDIR={tmp_path}/bin"]
    command = ["make", "-f", Path(__file__).parents[2] / "system.mk", "room-to-install", *places]
    made = subprocess.run(command, capture_output=True, text=True)
    assert bool(made.returncode) == bool(refusal)
    assert refusal in made.stderr
