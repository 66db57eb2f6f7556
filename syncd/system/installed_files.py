"""The files of an installation: where each goes, the record of them, and writing them.

`uninstall` removes only what the record lists. Other files are never touched.
"""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, ValidationError
from typer.completion import get_completion_script  # type: ignore[attr-defined]

from syncd.errors import InvalidInput, SyncdError
from syncd.util.documents import describe_invalid
from syncd.util.durable import NewerFormat, Versioned, decode, write_atomically

# Contents, by absolute path on the target system.
Files = dict[PurePosixPath, bytes]

UNITS = PurePosixPath("/usr/lib/systemd/system")
USER_UNITS = PurePosixPath("/usr/lib/systemd/user")
SYSUSERS_FILE = PurePosixPath("/usr/lib/sysusers.d/syncd.conf")
MANUALS = PurePosixPath("/usr/share/man")
SERVICE_USER = "syncd"

# polkit and the bus do not search /usr/local, so everything goes under /usr.
_BUS_FOLDERS = {
    ".conf": "/usr/share/dbus-1/system.d",
    ".policy": "/usr/share/polkit-1/actions",
    ".service": "/usr/share/dbus-1/system-services",
    ".xml": "/usr/share/dbus-1/interfaces",
}
_SYSTEMD_FOLDERS = {".network": "/usr/lib/systemd/network", ".rules": "/usr/lib/udev/rules.d"}
_COMPLETIONS = {
    "bash": "/usr/share/bash-completion/completions/{}",
    "fish": "/usr/share/fish/vendor_completions.d/{}.fish",
    "zsh": "/usr/share/zsh/vendor-completions/_{}",
}
_PROGRAM = re.compile(r"/usr/bin/(syncd|syncctl)\b")
# Units and D-Bus activation files escape these characters differently.
_NOT_QUOTABLE = re.compile(r"""[%$"'\\`]""")

RECORD_FILE = PurePosixPath("/usr/share/syncd/installed.json")

# Takes a verb, and the file or command that it applies to.
Reporter = Callable[[str, object], None]


def shipped_folder(name: Literal["dbus", "systemd"]) -> Path:
    """The folder in a checkout, where it lies beside the package, or else the wheel's copy."""
    package = Path(__file__).parents[1]
    packaged = package / "data" / name
    return packaged if packaged.is_dir() else package.parent / name


def system_files(program: Path) -> Files:
    """The shipped files, pointing at `program` and at the syncctl beside it."""
    if _NOT_QUOTABLE.search(str(program)) or not str(program).isprintable():
        raise InvalidInput(
            f"systemd cannot be told to run {program}",
            "Install syncd in a folder whose name has no quote, backslash, % or $.",
        )

    def command(found: re.Match[str]) -> str:
        path = str(program.with_name(found[1]) if found[1] == "syncctl" else program)
        return f'"{path}"' if " " in path else path

    return {
        target: _PROGRAM.sub(command, source.read_text("utf-8")).encode()
        for target, source in _sources().items()
    }


def completions() -> Files:
    files = {}
    for name, (shell, path) in product(("syncctl", "syncd"), _COMPLETIONS.items()):
        variable = f"_{name.upper()}_COMPLETE"
        script = get_completion_script(prog_name=name, complete_var=variable, shell=shell)
        # zsh runs the file at the first Tab, which would otherwise only define the function.
        ending = f"\n_{name}_completion\n" if shell == "zsh" else "\n"
        files[PurePosixPath(path.format(name))] = (script + ending).encode()
    return files


def _sources() -> dict[PurePosixPath, Path]:
    sources = {
        PurePosixPath(_BUS_FOLDERS[file.suffix], file.name): file
        for file in shipped_folder("dbus").iterdir()
        if file.suffix in _BUS_FOLDERS
    }
    systemd = shipped_folder("systemd")
    for file in systemd.rglob("[!.]*"):
        if file.suffix == ".sysusers":
            sources[SYSUSERS_FILE] = file
        elif file.parent == systemd / "user":
            sources[USER_UNITS / file.name] = file
        elif file.is_file():
            folder = _SYSTEMD_FOLDERS.get(file.suffix, UNITS)
            sources[PurePosixPath(folder, file.relative_to(systemd))] = file
    return dict(sorted(sources.items()))


def _under_usr(path: PurePosixPath) -> PurePosixPath:
    if path.parts[:2] != ("/", "usr") or ".." in path.parts or "\0" in str(path):
        raise ValueError(f"{path} is not under /usr")
    return path


SystemPath = Annotated[PurePosixPath, AfterValidator(_under_usr)]


class InstallRecord(Versioned):
    model_config = ConfigDict(frozen=True)

    code_sha256: str = ""
    files: dict[SystemPath, str] = Field(default_factory=dict, description="SHA-256, by path.")
    folders: list[SystemPath] = Field(default_factory=list, description="Those that we created.")

    def encode(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


def decode_record(data: bytes, file: Path) -> InstallRecord:
    try:
        return decode(data, InstallRecord, file)
    except NewerFormat as error:
        raise InvalidInput(error.message, "Uninstall with the syncd that wrote it.") from error
    except ValidationError as error:
        raise InvalidInput(
            f"{file} is damaged, or is not JSON that syncd wrote: {describe_invalid(error)}",
            "Delete it, then run `syncd install` to recreate it.",
        ) from error


@dataclass(frozen=True)
class Tree:
    root: Path
    report: Reporter
    dry_run: bool = False

    def record(self) -> InstallRecord | None:
        file = self._locate(RECORD_FILE)
        try:
            return decode_record(file.read_bytes(), file)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def outdated(self, files: Files) -> list[PurePosixPath]:
        return [path for path in files if self._digest(path) != _sha256(files[path])]

    def install(self, files: Files, code_digest: str) -> bool:
        """Replace the last installation with `files`. Returns False if nothing changed."""
        old = self.record() or InstallRecord()
        digests = {path: _sha256(content) for path, content in files.items()}
        outdated = self.outdated(files)
        self._refuse_to_overwrite(outdated, old)
        folders = sorted({*old.folders, *self._missing_folders([*files, RECORD_FILE])})
        new = InstallRecord(code_sha256=code_digest, files=digests, folders=folders)
        if new == old and not outdated:
            return False
        # Write the record first, so that an interrupted installation can still be removed.
        self._write(RECORD_FILE, InstallRecord(files=digests | old.files, folders=folders).encode())
        for path in outdated:
            self.report("write", self._locate(path))
            self._write(path, files[path])
        self._remove_files({path: old.files[path] for path in old.files if path not in files})
        self.report("write", self._locate(RECORD_FILE))
        self._write(RECORD_FILE, new.encode())
        return True

    def uninstall(self, record: InstallRecord) -> None:
        self._remove_files(record.files)
        self._remove(RECORD_FILE)
        for folder in [] if self.dry_run else sorted(record.folders, reverse=True):
            with suppress(OSError):  # Others have put files there since.
                self._locate(folder).rmdir()

    def _refuse_to_overwrite(self, paths: Iterable[PurePosixPath], record: InstallRecord) -> None:
        for path in paths:
            if self._digest(path) not in (None, record.files.get(path)):
                origin = "was changed after" if path in record.files else "was not made by"
                raise SyncdError(
                    f"{self._locate(path)} {origin} `syncd install`, and would be overwritten",
                    "Move it away. Changes of your own belong under /etc: see `systemctl edit`.",
                )

    def _remove_files(self, files: dict[PurePosixPath, str]) -> None:
        for path, installed in files.items():
            if (digest := self._digest(path)) == installed:
                self._remove(path)
            elif digest is not None:
                self.report("keep", f"{self._locate(path)}, which was changed after installation")

    def _remove(self, path: PurePosixPath) -> None:
        self.report("remove", self._locate(path))
        if not self.dry_run:
            self._locate(path).unlink()

    def _write(self, path: PurePosixPath, content: bytes) -> None:
        if self.dry_run:
            return
        self.root.mkdir(parents=True, exist_ok=True)
        for folder in sorted(self._missing_folders([path])):
            self._locate(folder).mkdir()
            self._locate(folder).chmod(0o755)  # Override the umask.
        write_atomically(self._locate(path), content, 0o644)

    def _missing_folders(self, paths: Iterable[PurePosixPath]) -> set[PurePosixPath]:
        folders = {folder for path in paths for folder in path.parents[:-1]}
        return {folder for folder in folders if not self._locate(folder).exists()}

    def _digest(self, path: PurePosixPath) -> str | None:
        """None for a missing file, and an empty string for anything but a regular file."""
        file = self._locate(path)
        if file.is_symlink() or (file.exists() and not file.is_file()):
            return ""
        return _sha256(file.read_bytes()) if file.exists() else None

    def _locate(self, path: PurePosixPath) -> Path:
        located = self.root / path.relative_to("/")
        if not located.parent.resolve().is_relative_to(self.root.resolve()):
            raise InvalidInput(f"{located} leads out of {self.root} through a symbolic link")
        return located


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
