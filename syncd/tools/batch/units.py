"""The handhelds of a job: telling them apart, and unlocking them with its password.

Each gets a random marker file, whose loss shows a cold boot. Some wipe themselves after a few wrong
passwords, so a refusal is remembered.
"""

import asyncio
import hashlib
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Self

from pydantic import Field, ValidationError, model_validator

from syncd.client.client import Client
from syncd.errors import InvalidInput, NoSuchDevice, NotAuthorized, PasswordRequired, WrongPassword
from syncd.handheld.files import Files
from syncd.models import HandheldInfo, State
from syncd.tools.batch.fields import JobTable, Text, local_path
from syncd.tools.batch.table import Row
from syncd.util.durable import Versioned, decode, user_state_folder, write_atomically
from syncd.util.text import read_limited

MARKER_PATH = "\\.syncd-unit"
# What a local folder's path may hold without `template = true`.
PLACEHOLDERS = ("name", "model", "unit", "date")
FACTS = (*PLACEHOLDERS, "id", "link")

_MAX_MARKER_BYTES = 65536
_MAX_PART_LENGTH = 48

_MAX_FILE_BYTES = 4096
_ADVICE = (
    "The password is not offered to that handheld or cradle again. Unlock it with `syncctl unlock`,"
    " or correct the password and run the job once with --retry-unlock."
)


class UnitMarker(Versioned):
    unit: str = Field(pattern="^[0-9a-f]{12}$")


@dataclass(frozen=True)
class Unit:
    # Outlasts renames and cold boots. It is the marker that the handheld had when it was first met.
    id: str
    info: HandheldInfo
    row: Row | None
    marker: str
    # Its folders keep this name.
    first_name: str
    # Whether it was wiped, and has not had a complete run since.
    wiped: bool = False
    # Whether none of this user's jobs has met it before.
    is_new: bool = False
    day: date = field(default_factory=date.today)

    @property
    def facts(self) -> dict[str, str]:
        info = self.info
        values = (info.name, info.model, self.id, str(self.day), lasting_id(info) or "", info.link)
        return dict(zip(FACTS, values, strict=True))


def fill_path(path: str, facts: dict[str, str]) -> str:
    """Replace the placeholders. Each becomes one file name, whatever the handheld is called."""
    return path.format_map({key: _file_name(facts[key]) for key in PLACEHOLDERS})


def owner_of(folder: Path) -> str | None:
    """The unit that first wrote to a local folder whose path does not hold one."""
    with suppress(FileNotFoundError):
        return _owner_file(folder).read_text()
    return None


def set_owner(folder: Path, unit: Unit) -> None:
    _owner_file(folder).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(_owner_file(folder), unit.id.encode())


def _owner_file(folder: Path) -> Path:
    digest = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:16]
    return user_state_folder() / "folder-owners-1" / digest


async def read_marker(files: Files) -> str | None:
    data = await files.read_if_small(MARKER_PATH, _MAX_MARKER_BYTES)
    with suppress(ValidationError):
        return decode(data, UnitMarker, MARKER_PATH).unit
    return None


def new_marker() -> str:
    return secrets.token_hex(6)


async def write_marker(files: Files, marker: str) -> None:
    await files.write_bytes(MARKER_PATH, UnitMarker(unit=marker).model_dump_json().encode() + b"\n")


def _file_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text[:_MAX_PART_LENGTH]).lstrip("-") or "_"


def lasting_id(device: HandheldInfo) -> str | None:
    """The id that a handheld keeps between dockings. A legacy one gets a new id each time."""
    return device.id if device.guid and device.guid in device.id else None


class UnlockSection(JobTable):
    password_file: Text | None = Field(None, description="Its first line, in UTF-8.")
    credential: Text | None = Field(None, description="A name from a service's LoadCredential=.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.password_file is None) == (self.credential is None):
            raise ValueError("give one of password_file and credential")
        return self

    def path(self, folder: Path) -> Path:
        if self.password_file:
            return Path(local_path(folder, self.password_file))
        if not (credentials := os.environ.get("CREDENTIALS_DIRECTORY")):
            raise InvalidInput(
                f"the credential {self.credential} exists only inside a systemd service",
                f"Add LoadCredential={self.credential}:FILE to the service, or use password_file.",
            )
        return Path(credentials, str(self.credential))

    def password(self, folder: Path) -> str:
        """The file's first line. A guess at its encoding could use up one of the attempts."""
        path = self.path(folder)
        try:
            text = read_limited(path, _MAX_FILE_BYTES).decode("utf-8-sig")
        except UnicodeError:
            raise InvalidInput(f"{path} is not UTF-8 text", "Save it as UTF-8.") from None
        password = text.partition("\n")[0].removesuffix("\r")
        if not password or "\0" in password:
            raise InvalidInput(f"the first line of {path} is not a password")
        return password


class Unlocker:
    """Refusals are stored for all of a user's jobs, as one file for each handheld and cradle."""

    def __init__(self) -> None:
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def unlock(self, client: Client, device: HandheldInfo, password: str) -> None:
        async with self._turns[device.link]:
            if (await client.handheld(device)).state is not State.PASSWORD_REQUIRED:
                return
            _check_never_refused(device, await client.handhelds())
            # Stored first: after a crash or an unplug, the handheld may have counted the attempt.
            for path in _refusal_files(device):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, b"")
            try:
                await client.unlock(device, password)
            except WrongPassword as error:
                raise WrongPassword(error.message, f"{error.advice} {_ADVICE}") from error
            except (InvalidInput, NoSuchDevice, NotAuthorized):
                _remove(_refusal_files(device))  # The daemon did not pass the password on.
                raise
            _remove(_refusal_files(device))


def forget_refusals(devices: Iterable[HandheldInfo]) -> None:
    """Only for those that are locked now, since the others cannot show that the password fits."""
    for device in devices:
        if device.state is State.PASSWORD_REQUIRED:
            _remove([*_refusal_files(device), *_refusals_of_lookalikes(device)])


def _check_never_refused(device: HandheldInfo, docked: Iterable[HandheldInfo]) -> None:
    if any(path.exists() for path in _refusal_files(device)):
        where = f"it or on its cradle, {device.link}"
    # One that is still docked elsewhere cannot be this handheld.
    elif _refusals_of_lookalikes(device) - {_own_refusal_file(other) for other in docked}:
        where = "a handheld of the same name and model"
    else:
        return
    raise PasswordRequired(
        f"{device.name} is locked, and a password failed earlier for {where}", _ADVICE
    )


def _refusal_files(device: HandheldInfo) -> list[Path]:
    return [_refusal_file("link", device.link), _own_refusal_file(device)]


def _own_refusal_file(device: HandheldInfo) -> Path:
    """A legacy handheld's id lasts for one docking, so its file is in a folder for its name."""
    file = _refusal_file("id", device.id)
    return file if lasting_id(device) else _lookalikes_folder(device) / file.name


def _refusals_of_lookalikes(device: HandheldInfo) -> set[Path]:
    return set() if lasting_id(device) else set(_lookalikes_folder(device).glob("id-*"))


def _lookalikes_folder(device: HandheldInfo) -> Path:
    return _refusal_file("name", f"{device.name}\n{device.model}")


def _refusal_file(kind: str, name: str) -> Path:
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return user_state_folder() / "refused-passwords-1" / f"{kind}-{digest}"


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
