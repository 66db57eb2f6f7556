"""Decoding users' text files, and making any text safe to print."""

import json
import logging
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from syncd.errors import InvalidInput

MAX_TEXT_FILE_BYTES = 16 * 2**20
DEFAULT_CODE_PAGE = "cp1252"
ENCODING_VARIABLE = "SYNCD_ENCODING"
SET_THE_VARIABLE = f"set {ENCODING_VARIABLE}=cp1250"

_NOT_UNICODE = re.compile("[\x00\ud800-\udfff]")
# Controls, line separators, direction overrides and lone surrogates.
_NOT_PRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
)
_NOT_ASCII = re.compile(r"[^\0-\x7f]")
_ASCII_SEPARATOR = re.compile(r"(?=[\0-\x7f])\W")
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")

log = logging.getLogger(__name__)


class Decoded(NamedTuple):
    """The BOM and the line endings stay in `text`, so encoding it gives the same bytes."""

    text: str
    encoding: str


def well_formed(text: str) -> str:
    """Replace the characters that D-Bus or UTF-8 cannot encode: NULs and lone surrogates."""
    return _NOT_UNICODE.sub("\ufffd", text)


def printable(text: object) -> str:
    """Escape control characters, so that a terminal or log shows the text on one line."""
    return _NOT_PRINTABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def read_limited(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from error
    if len(data) > max_bytes:
        raise InvalidInput(f"{path} is larger than the limit of {format_size(max_bytes)}")
    return data


def read_text_file(
    path: Path,
    max_bytes: int = MAX_TEXT_FILE_BYTES,
    *,
    encoding: str | None = None,
    how_to_choose: str = SET_THE_VARIABLE,
) -> str:
    """Read a file as `decode_text` does. The result has no BOM, and its lines end in LF."""
    text = decode_text(read_limited(path, max_bytes), path, encoding, how_to_choose).text
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def decode_text(
    data: bytes, source: object, encoding: str | None = None, how_to_choose: str = SET_THE_VARIABLE
) -> Decoded:
    """Unicode is always read as Unicode. `encoding` is the code page for anything else.

    Without it or SYNCD_ENCODING, that is cp1252, and a warning says so. `how_to_choose` tells the
    user how to name another for this kind of file.
    """
    chosen = chosen_code_page(encoding)
    # This goes by the BOM, or without one by the NULs of UTF-16. It never guesses from the words.
    unicode = json.detect_encoding(data).removesuffix("-sig").replace("-", "_")
    if unicode in ("utf_16", "utf_32"):  # These codecs would drop the BOM.
        unicode += "_le" if data[0] == 0xFF else "_be"
    with suppress(UnicodeError):
        return Decoded(data.decode(unicode), unicode)
    text = decode_code_page(data, source, chosen, how_to_choose)
    if not chosen:
        warn_of_default_code_page(source, text, how_to_choose)
    return Decoded(text, chosen or DEFAULT_CODE_PAGE)


def chosen_code_page(encoding: str | None) -> str | None:
    """The codec that the user named, as `1251` or `gbk`, here or in the environment."""
    if not (encoding := encoding or os.environ.get(ENCODING_VARIABLE)):
        return None
    name = f"cp{encoding}" if encoding.isdigit() else encoding
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise InvalidInput(
            f"{encoding!r} is not an encoding", "Give a code page such as 1251, or a name: gbk."
        ) from None
    return name


def decode_code_page(data: bytes, source: object, code_page: str | None, how_to_choose: str) -> str:
    name = code_page or DEFAULT_CODE_PAGE
    try:
        return data.decode(name)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        place = f" (see line {line})" if b"\n" in data else ""
        raise InvalidInput(
            f"{source} is not text in Unicode or in {name}{place}",
            f"Save it as UTF-8, or name its encoding: for example, {how_to_choose}.",
        ) from error


def warn_of_default_code_page(source: object, text: str, how_to_choose: str) -> None:
    """Quote the first and last words that depend on the code page, so the user can judge them.

    In UTF-8 with one stray byte, the word with that byte is the only one that looks right.
    """
    first, last = _NOT_ASCII.search(text), _NOT_ASCII.search(text[::-1])
    if first and last:
        places = (first.start(), len(text) - last.end())
        words = " and ".join(dict.fromkeys(_quote_word(text, place) for place in places))
        message = (
            f"{source} is not Unicode, so it was read as {DEFAULT_CODE_PAGE}, which gives {words}."
            f" If that is wrong, save it as UTF-8, or name its encoding: for example,"
            f" {how_to_choose}."
        )
        _warn_once(printable(message))


def _quote_word(text: str, place: int) -> str:
    before = _ASCII_SEPARATOR.split(text[max(place - 20, 0) : place])[-1]
    after = _ASCII_SEPARATOR.split(text[place : place + 20])[0]
    line = text.count("\n", 0, place) + 1
    return repr(before + after) + (f" in line {line}" if "\n" in text else "")


@lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    """A job reads a template once for each handheld. With no handler, logging uses stderr."""
    log.warning("%s", message)


def parse_size(text: str) -> int:
    """Bytes in `64K`, `10 mb` or `1.5GiB`. Every unit is a power of 1024."""
    found = _SIZE.fullmatch(text)
    if not found:
        raise InvalidInput(f"{text!r} is not a size", "Write it like 4096, 64K, 10M or 1GiB.")
    number, unit = found.groups()
    scale: int = 1024 ** ("kmgt".index(unit.lower()) + 1) if unit else 1
    return round(float(number) * scale) if "." in number else int(number) * scale


def format_size(size: float) -> str:
    """`1536` as `1.5 KiB`."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.1f}".removesuffix(".0") + f" {_UNITS[power]}"


def count_of(count: int, noun: str) -> str:
    """`1 file`, `2 files`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
