"""The report file: a zip with one JSON document, which comes from a stranger.

Nothing in it is used as a path on this machine, or run.
"""

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from syncd.errors import InvalidInput, LimitExceeded, ProtocolError, SyncdError
from syncd.models import U32, FailedDial, Generation, Problem, State, Text
from syncd.opencl.usage.recording import RecordedAccelerator
from syncd.opencl.usage.simulated import MAX_SIMULATED
from syncd.system.doctor.findings import Finding
from syncd.util.documents import describe_invalid
from syncd.util.durable import Versioned, decode, write_atomically
from syncd.wince.handshake import MAX_INFO_BYTES, parse_legacy_info, parse_modern_info

MEMBER = "report.json"
MAX_FILE_BYTES = 16 * 2**20
MAX_DOCUMENT_BYTES = 32 * 2**20
# Each value costs the parser far more memory than its text does.
MAX_VALUES = 2_000_000
MAX_HANDHELDS = 256
MAX_FAILED_DIALS = 16
MAX_EXCHANGES = 100_000

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OverflowError, RuntimeError, ValueError)

Hex = Annotated[str, Field(pattern="^([0-9a-f]{2})*$")]
Seconds = Annotated[float, Field(ge=0, le=1e9)]
Ending = Literal["hang-up", "reset", "silence"]


# Not a model, since a long copy keeps 100,000 of these in memory.
@dataclass(slots=True)
class Exchange:
    """A call, and the `received` bytes that came back. Those after `reply` are zeros.

    `outcome` is what the recording syncd made of them, and is empty for a success.
    """

    session: U32
    time: Seconds
    seconds: Seconds
    call: Text
    request: Annotated[dict[Text, int | Text], Field(max_length=16)]
    reply: Hex = ""
    received: Annotated[int, Field(ge=0, le=2**26)] = 0
    outcome: Text = ""
    ending: Ending | None = None


class RecordedHandheld(BaseModel, defer_build=True):
    """`left` means that it had gone by the end. `checks` and `quirks` come from the self-test."""

    generation: Generation
    state: State
    handshake: Hex = Field(max_length=2 * MAX_INFO_BYTES)
    handshake_is_rebuilt: bool = False
    left: bool = False
    opens_sessions: bool | None = None
    checks: dict[Text, Text] = Field(default_factory=dict, max_length=256)
    quirks: dict[Text, bool | None] = Field(default_factory=dict, max_length=256)
    exchanges: list[Exchange] = Field([], max_length=MAX_EXCHANGES, fail_fast=True)

    @model_validator(mode="after")
    def _check_handshake(self) -> Self:
        legacy = self.generation is Generation.LEGACY
        try:
            (parse_legacy_info if legacy else parse_modern_info)(bytes.fromhex(self.handshake))
        except ProtocolError as error:
            raise ValueError(error.message) from None
        return self


class Report(Versioned):
    """`command` is a command's name, without its arguments."""

    command: Text
    dropped_exchanges: int = 0
    versions: dict[Text, Text] = Field(max_length=256)
    findings: list[Finding] = Field([], max_length=4096, fail_fast=True)
    problems: list[Problem] = Field([], max_length=4096, fail_fast=True)
    failed_dials: list[FailedDial] = Field([], max_length=MAX_FAILED_DIALS, fail_fast=True)
    accelerators: list[RecordedAccelerator] = Field([], max_length=MAX_SIMULATED, fail_fast=True)
    handhelds: list[RecordedHandheld] = Field([], max_length=MAX_HANDHELDS, fail_fast=True)


def write_report(path: Path, report: Report) -> None:
    document = report.model_dump_json(exclude_none=True).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        # A bare ZipInfo has no time or owner.
        archive.writestr(zipfile.ZipInfo(MEMBER), document, zipfile.ZIP_DEFLATED)
    too_long = len(document) > MAX_DOCUMENT_BYTES or packed.tell() > MAX_FILE_BYTES
    if too_long or _count_values(document) > MAX_VALUES:
        raise LimitExceeded(f"{path} would be over a report's limits", "Record a smaller command.")
    try:
        # A flush would also wait for all that the recorded copy has written.
        write_atomically(path, packed.getvalue(), flush=False)
    except OSError as error:
        raise SyncdError(f"cannot write {path}: {error.strerror}") from error


def read_report(path: Path) -> Report:
    try:
        with path.open("rb") as file:
            return parse_report(file.read(MAX_FILE_BYTES + 1), path)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error


def parse_report(data: bytes, subject: object) -> Report:
    try:
        return decode(_unpack(data), Report, subject)
    except ValidationError as error:
        raise InvalidInput(f"{subject} is not a report: {describe_invalid(error)}") from error
    except KeyError:
        raise InvalidInput(f"{subject} is not a report: it has no {MEMBER} at its top") from None
    except _DAMAGE as error:
        raise InvalidInput(f"{subject} is not a report: {error}") from error


def _unpack(data: bytes) -> bytes:
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        member = archive.getinfo(MEMBER)
        # With other methods, zipfile unpacks more than it is asked for.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is packed with another method than deflate")
        if member.file_size > MAX_DOCUMENT_BYTES:
            raise ValueError(f"unpacked, it is over the limit of {MAX_DOCUMENT_BYTES:,} bytes")
        with archive.open(member) as file:
            document = file.read(member.file_size)
    if _count_values(document) > MAX_VALUES:
        raise ValueError(f"it is over the limit of {MAX_VALUES:,} values")
    return document


def _count_values(document: bytes) -> int:
    return sum(map(document.count, b",[{"))
