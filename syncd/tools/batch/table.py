"""A job's table of handhelds, and how a docked handheld finds its row."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from syncd.errors import InvalidInput, SyncdError
from syncd.handheld import names
from syncd.handheld.device import Handheld
from syncd.models import HandheldInfo
from syncd.tools.batch.fields import JobTable, Text, local_path
from syncd.tools.batch.sheets import (
    MAX_CELL_LENGTH,
    MAX_ROWS_ABOVE_HEADER,
    Cells,
    Unusable,
    read_rows,
)
from syncd.util.text import WrongEncoding, decode_text
from syncd.wince.registry_values import KeyPath
from syncd.wince.win32 import CallFailed

# The keys that need no session, and the fields of HandheldInfo that they are compared with.
_LISTED_FACTS = {"name": "name", "id": "id", "link": "link", "cradle": "link"}
# What a CSV file has for a failed formula, in any language: #REF!, #¿NOMBRE?, #N/A and its words.
_ERROR = re.compile(
    r"#(?:[¡¿]?[^\W\d][\w./ ]*[!?]|[^\W\d]/[^\W\d]|NV|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI|NEDOSTUPNÝ)"
)
# The same from LibreOffice, a long number whose digits were dropped, and binary data.
_SPOILED = re.compile(r"Err:\d{3}|-?\d(?:[.,]\d+)?[Ee]\+\d{2,3}|.*\0.*", re.S)


def normalised(text: str) -> str:
    """Equal for headers or keys that differ only in letter case or spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


class UnitsSection(JobTable):
    file: Text = Field(description="A CSV file or an .xlsx workbook.")
    key: Text = Field(
        "name", description="The column that finds a handheld's row. Alone, it is name, id or link."
    )
    from_registry: Text | None = Field(None, description="Compare `key` with this registry value.")
    from_file: Text | None = Field(None, description="Compare `key` with this file's first line.")
    sheet: Text | None = Field(None, description="By default, the visible one that has `key`.")
    encoding: Text | None = Field(None, description="The code page of a CSV file.")
    from_file_encoding: Text | None = Field(None, description="The code page of `from_file`.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.from_registry and self.from_file:
            raise ValueError("give from_registry or from_file, not both")
        if not (self.from_registry or self.from_file or normalised(self.key) in _LISTED_FACTS):
            raise ValueError("a key other than name, id or link needs from_registry or from_file")
        try:
            names.remote_path(self.from_file or "")
            if self.from_registry and not KeyPath.parse(self.from_registry).parts:
                raise ValueError("from_registry must end with the name of a value")
        except InvalidInput as error:
            raise ValueError(f"{error.message}. {error.advice}") from error
        return self

    def listed_key(self, device: HandheldInfo) -> str | None:
        """The handheld's key, if it is one of the facts that the daemon lists."""
        if self.from_registry or self.from_file:
            return None
        return str(getattr(device, _LISTED_FACTS[normalised(self.key)]))

    async def read_key(self, handheld: Handheld) -> str:
        try:
            return await self._read_key(handheld)
        except CallFailed as failure:
            raise SyncdError(
                f"cannot find its row: {failure.message}",
                f"Store its {self.key} there once, with `syncctl push` or `syncctl reg set`.",
            ) from failure
        except WrongEncoding as error:
            error.advice = "Name its encoding, such as 1251 or utf-16le, with from_file_encoding."
            raise

    async def _read_key(self, handheld: Handheld) -> str:
        if self.from_file:
            data = await handheld.files.read_bytes(self.from_file, 16 * MAX_CELL_LENGTH)
            text, _ = decode_text(
                data, self.from_file, self.from_file_encoding, shared=self.encoding
            )
            return re.split("[\0\r\n]", text.strip())[0].strip()
        if self.from_registry:
            path = KeyPath.parse(self.from_registry)
            name = "" if path.parts[-1] == "@" else path.parts[-1]
            content = (await handheld.registry.get(path.parent, name)).content
            if isinstance(content, list):
                return "".join(content[:1])
            return content.hex() if isinstance(content, bytes) else str(content).strip()
        return self.listed_key(handheld.info) or ""


class BadRow(InvalidInput):
    """A fault of one row, which its message names."""


@dataclass(frozen=True)
class Row:
    file: Path
    number: int
    key: str
    # By normalised column name.
    cells: dict[str, str]
    # Why the whole row cannot be used, if it cannot.
    problem: str = ""

    def error(self, cause: str, advice: str = "") -> BadRow:
        return BadRow(f"{self.file}, row {self.number}: {cause}", advice)

    def require(self, column: str) -> str:
        if not (value := self.cells[column]):
            raise self.error(f"the cell in the column {column!r} is empty")
        if fault := self.fault(column):
            raise fault
        return value

    def fault(self, column: str) -> BadRow | None:
        """Why a cell is not the value that its author meant, if it is not."""
        if isinstance(value := self.cells[column], Unusable):
            cause = value.cause
        elif _SPOILED.fullmatch(value) or (_ERROR.fullmatch(value) and value.isupper()):
            cause = f"holds {value!r:.40}, which is not a real value"
        else:
            return None
        return self.error(
            f"the cell in the column {column!r} {cause}",
            "Correct its formula, or format the cell as text and type the value again.",
        )


class UnitsTable:
    def __init__(self, section: UnitsSection, folder: Path) -> None:
        self.section = section
        self.path = Path(local_path(folder, section.file))
        self._key_column = normalised(section.key)
        found = read_rows(self.path, self._is_header, section.sheet, section.encoding)
        if not found:
            raise InvalidInput(
                f"{self.path} has no column {section.key!r}",
                f"Put the column names in one of its first {MAX_ROWS_ABOVE_HEADER} rows.",
            )
        (number, header), *body = found
        columns = [normalised(name) for name in header]
        if repeated := [name for name in columns if name and columns.count(name) > 1]:
            raise InvalidInput(f"{self.path}, row {number}: two columns are named {repeated[0]!r}")
        self.rows = [self._row(columns, number, cells) for number, cells in body if cells != header]
        if not self.rows:
            raise InvalidInput(f"{self.path} has no rows below its header")
        self._by_key: defaultdict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            self._by_key[normalised(row.key)].append(row)

    def has(self, key: str) -> bool:
        return bool(key) and normalised(key) in self._by_key

    def row_for(self, key: str) -> Row:
        rows = self._by_key.get(normalised(key)) if key else None
        if not rows:
            raise SyncdError(
                f"{self.path.name} has no row whose {self.section.key} is {key!r}",
                "Add a row for it, and run the job again.",
            )
        self.check(rows[-1])
        return rows[-1]

    def check(self, row: Row) -> None:
        """Refuse a row that cannot be used by any step."""
        if row.problem:
            raise row.error(row.problem)
        first = self._by_key[normalised(row.require(self._key_column))][0]
        if first is not row:
            raise row.error(f"the key {row.key!r} is also in row {first.number}")

    def _is_header(self, cells: Cells) -> bool:
        return self._key_column in map(normalised, cells)

    def _row(self, columns: list[str], number: int, cells: Cells) -> Row:
        padded = cells + [""] * (len(columns) - len(cells))
        values = {column: cell for column, cell in zip(columns, padded, strict=False) if column}
        problem = ""
        # In a CSV file, this means that a separator inside a value has shifted the cells after it.
        if len(cells) > len(columns) and self.path.suffix.lower() != ".xlsx":
            problem = "it has more cells than the header; quote a value that holds the separator"
        return Row(self.path, number, values[self._key_column], values, problem)
