"""The types of the values in a job file."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from syncd.errors import InvalidInput
from syncd.util.documents import BACKSLASH_ADVICE
from syncd.util.durations import parse_duration


class JobTable(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, defer_build=True)


def local_path(folder: Path, text: str) -> str:
    """Not a Path, which would drop the "/." that asks for a folder's contents."""
    return os.path.join(folder, os.path.expanduser(text))  # noqa: PTH111, PTH118


def keyword(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def as_seconds(value: object) -> object:
    try:
        return parse_duration(value) if isinstance(value, str) else value
    except InvalidInput as error:
        raise ValueError(f"{error.message}. {error.advice}".strip()) from error


def without_controls(value: object) -> object:
    r"""In double quotes, TOML turns the start of "\temp" into a tab."""
    if isinstance(value, str) and (found := re.search("[\0-\x1f]", value)):
        raise ValueError(f"{found[0]!r} is a control character. {BACKSLASH_ADVICE}")
    return value


Text = Annotated[str, Field(min_length=1, max_length=4096), BeforeValidator(without_controls)]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
Duration = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False, json_schema_extra={"format": "duration"}),
    BeforeValidator(as_seconds),
]
Seconds = Annotated[Duration, Field(le=86400)]
Timeout = Annotated[Seconds, Field(description="The step fails after this long.")]
Encoding = Annotated[Text | None, Field(description='The code page of the file, such as "1251".')]
Resume = Annotated[bool, Field(description="Keep what an interrupted run copied of large files.")]
Excluded = Annotated[Texts, Field(description="Leave out what matches, as in .gitignore.")]
Verbatim = Annotated[
    str, StringConstraints(strip_whitespace=False, max_length=65536, pattern="^[^\\x00]*$")
]
