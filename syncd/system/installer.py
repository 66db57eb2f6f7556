"""Installing on the running system: check the program, write the files, reload the services."""

import hashlib
import os
import shlex
import stat
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import syncd
from syncd.bus.names import BUS, BUS_PATH
from syncd.errors import InvalidInput, NotAuthorized, SyncdError
from syncd.system import debian
from syncd.system.executables import ToolFailed, find_tool, require_tool, run_tool
from syncd.system.installed_files import (
    SERVICE_USER,
    SYSUSERS_FILE,
    UNITS,
    Files,
    Reporter,
    Tree,
    completions,
    system_files,
)
from syncd.system.usb import usb_handhelds

_DAEMON_UNIT = "syncd.service"
# A running unit keeps its old code and settings until it is restarted.
_UNITS_TO_RESTART = (_DAEMON_UNIT, "syncd-*@*", "syncd-exporter.service")
_DAEMON_FOLDERS = ("/run/syncd", "/var/cache/syncd")
_BATCH_FOLDER = Path("/var/lib/syncd-batch")

# ProtectHome= and PrivateTmp= hide these from the units.
_HIDDEN_FOLDERS = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")
_PACKAGE = Path(syncd.__file__).parent
_OWN_ENVIRONMENT = "Run `sudo make install`, which gives syncd an environment of its own in /opt."


@dataclass(frozen=True)
class Installer:
    """With a `root`, it only stages the files there."""

    report: Reporter
    root: Path | None = None
    dry_run: bool = False

    async def install(self, manuals: Files, program: Path | None = None) -> bool:
        """Returns False if everything was already in place."""
        if self.root is None:
            self._require_root()
            if debian.is_installed():
                await self._set_up_package()
                return False
            check_running_program()
            require_tool("systemd-sysusers")
        files = system_files(program or self._program()) | manuals | completions()
        changed = self._tree.install(files, code_digest())
        # Do this even if no file changed, since an earlier run may have been interrupted here.
        if self.root is None:
            await self._put_into_effect(restart=changed)
        return changed

    async def uninstall(self) -> bool:
        """Returns False if nothing was installed."""
        if self.root is None and debian.is_running_program():
            raise SyncdError("this syncd is the Debian package's", "Run `sudo apt remove syncd`.")
        if (record := self._tree.record()) is None:
            return False
        if self.root is None:
            self._require_root()
            if _systemd_runs():
                present = [path for path in record.files if Path(path).exists()]
                await self._stop([path.name for path in present if path.parent == UNITS])
        self._tree.uninstall(record)
        if self.root is None:
            await self._reload()
        return True

    @property
    def _tree(self) -> Tree:
        return Tree(self.root or Path("/"), self.report, self.dry_run)

    def _program(self) -> Path:
        """The program's path on the target system."""
        program = running_program()
        if self.root and program.is_relative_to(self.root.resolve()):
            return "/" / program.relative_to(self.root.resolve())
        return program

    def _require_root(self) -> None:
        if os.geteuid() and not self.dry_run:
            advice = "Use sudo, or stage the files with --root."
            raise NotAuthorized("only root can change the system's files", advice)

    async def _set_up_package(self) -> None:
        """dpkg has written the files. The postinst script runs this, then restarts the units."""
        if not debian.is_running_program():
            raise SyncdError(
                "the Debian package syncd is installed, and owns the service's files",
                "Upgrade it with a package from `make deb`, or first run `sudo apt remove syncd`.",
            )
        if damaged := self._tree.outdated(system_files(Path("/usr/bin/syncd"))):
            raise SyncdError(
                f"{damaged[0]} is missing or was changed",
                "Restore it from the package's file: `sudo apt reinstall ./syncd_*.deb`.",
            )
        await self._put_into_effect(restart=False)

    async def _put_into_effect(self, *, restart: bool) -> None:
        await self._run("systemd-sysusers", str(SYSUSERS_FILE))
        await self._close_batch_folder()
        if await self._reload():
            await self._adopt_docked_handhelds()
            if restart:
                await self._run("systemctl", "try-restart", *_UNITS_TO_RESTART)

    async def _close_batch_folder(self) -> None:
        """systemd does this only when a job starts, and one that has collected may never again."""
        if _BATCH_FOLDER.is_dir():
            await self._run("chmod", "o=", str(_BATCH_FOLDER))

    async def _reload(self) -> bool:
        if not _systemd_runs():
            self.report("skip", "reloading, since systemd is not running")
            return False
        await self._run("systemctl", "daemon-reload")
        await self._run("busctl", "call", BUS, BUS_PATH, BUS, "ReloadConfig")
        if await _is_active("systemd-udevd.service"):
            await self._run("udevadm", "control", "--reload")
        if await _is_active("systemd-networkd.service"):
            await self._run("networkctl", "reload")
        return True

    async def _adopt_docked_handhelds(self) -> None:
        ports = [str(port) for handheld in usb_handhelds() for port in handheld.ports]
        if ports and find_tool("udevadm"):
            await self._run("udevadm", "trigger", "--action=change", *ports)

    async def _stop(self, units: list[str]) -> None:
        # Stop the daemon last: a stopping link unit calls it, which would start it again.
        if others := [unit.replace("@.", "@*.") for unit in units if unit != _DAEMON_UNIT]:
            await self._run("systemctl", "stop", *others)
        if _DAEMON_UNIT in units:
            await self._run("systemctl", "stop", _DAEMON_UNIT)
            await self._run("rm", "-rf", "--", *_DAEMON_FOLDERS)
        if units:
            await self._run("systemctl", "disable", "--quiet", *units)

    async def _run(self, *command: str) -> None:
        self.report("run", shlex.join(command))
        if not self.dry_run:
            await run_tool(*command)


def _systemd_runs() -> bool:
    return Path("/run/systemd/system").is_dir()


async def _is_active(unit: str) -> bool:
    try:
        await run_tool("systemctl", "is-active", "--quiet", unit)
    except ToolFailed:
        return False
    return True


class UnfitProgram(SyncdError):
    """The service cannot run the program, or it would be unsafe to."""


def running_program() -> Path:
    """The `syncd` script of the environment that we run in."""
    for candidate in (Path(sysconfig.get_path("scripts"), "syncd"), Path(sys.argv[0])):
        if candidate.name == "syncd" and candidate.is_file():
            return candidate.resolve()
    raise InvalidInput("cannot find the syncd program", "Install the package with pip first.")


def code_digest() -> str:
    """A hash that tells two builds of the same version apart."""
    digest = hashlib.sha256()
    for file in sorted(_PACKAGE.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def check_running_program() -> None:
    """Link units run these files as root, and the daemon runs them as an unprivileged user."""
    program, environment_file = running_program(), Path(sys.prefix, "pyvenv.cfg")
    executables = [program, program.with_name("syncctl"), Path(sys.executable)]
    libraries = {Path(sysconfig.get_path(name)) for name in ("purelib", "platlib", "stdlib")}
    read = [path for path in (_PACKAGE, environment_file, *sorted(libraries)) if path.exists()]
    check_fitness(executables, read)


def check_fitness(executables: Iterable[Path], read: Iterable[Path]) -> None:
    """Refuse unless anyone can run and read these, and only root can change them."""
    for path in executables:
        _check_parents(path)
        _check_entry(path.resolve(), stat.S_IROTH | stat.S_IXOTH)
    for path in read:
        _check_parents(path)
        for inside in path.resolve().rglob("*"):
            if inside.is_symlink() and inside.exists():
                _check_parents(inside)
            # Python ignores byte code that it cannot read.
            _check_entry(inside, 0 if "__pycache__" in inside.parts else None)
        _check_entry(path.resolve(), None)


def _check_parents(path: Path) -> None:
    for step in _path_components(path):
        if str(step) in _HIDDEN_FOLDERS:
            raise UnfitProgram(
                f"the service could not run {path}: its sandbox hides {step}", _OWN_ENVIRONMENT
            )
        _check_entry(step, stat.S_IXOTH if step.is_dir() else 0)


def _path_components(path: Path) -> Iterator[Path]:
    """Every folder and symbolic link that the kernel visits to resolve `path`."""
    for step in (*reversed(path.parents), path):
        yield step
        if step.is_symlink():
            yield from _path_components(
                Path(os.path.normpath(step.parent.resolve() / step.readlink()))
            )


def _check_entry(path: Path, needed: int | None) -> None:
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        return
    if needed is None:
        needed = stat.S_IROTH | (stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else 0)
    if status.st_mode & needed != needed:
        raise UnfitProgram(
            f"the user {SERVICE_USER} could not run syncd: {path} is closed to it",
            f"Open it with `chmod o+rX {path}`. Or: {_OWN_ENVIRONMENT}",
        )
    writers = stat.S_IWOTH | (stat.S_IWGRP if status.st_gid else 0)
    if status.st_uid or status.st_mode & writers:
        raise UnfitProgram(
            f"someone other than root can write to {path}, and parts of syncd run as root",
            f"Close it with `chown root {path}; chmod go-w {path}`. Or: {_OWN_ENVIRONMENT}",
        )
