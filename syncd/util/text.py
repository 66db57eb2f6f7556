"""Decoding users' text files, and making any text safe to print."""

import codecs
import os
import pwd
import re
from pathlib import Path
from typing import NamedTuple

from syncd.errors import InvalidInput

MAX_TEXT_FILE_BYTES = 16 * 2**20

_XML_ENCODING = re.compile(rb"""<\?xml\s[^>]{0,100}?encoding\s*=\s*["']([\w.-]{1,40})""")
_NOT_UNICODE = re.compile("[\x00\ud800-\udfff]")
# Controls, line separators, direction overrides and lone surrogates.
_NOT_PRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
)
_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,9})?)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


class WrongEncoding(InvalidInput):
    """Text is not in the encoding that was named for it, or is not Unicode if none was."""

    default_advice = (
        "Save it as UTF-8, or name its encoding, such as 1251 or utf-16le: with --encoding for"
        " `reg import` and `provision`, with the key `encoding` in the step or [units] that names"
        " it, and otherwise with SYNCD_ENCODING."
    )


class Decoded(NamedTuple):
    """`text` has no BOM, and keeps its line endings. `codec` is Python's name for the encoding."""

    text: str
    codec: str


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
    path: Path, max_bytes: int = MAX_TEXT_FILE_BYTES, *, encoding: str | None = None
) -> str:
    """Read a file as `decode_text` does, with its lines ending in LF."""
    return with_lf(decode_text(read_limited(path, max_bytes), path, encoding).text)


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_text(
    data: bytes, source: object, encoding: str | None = None, *, shared: str | None = None
) -> Decoded:
    """`encoding` is named for this very file, and `shared` for several.

    The first of these decides: a BOM, `encoding`, an XML declaration, `shared`, SYNCD_ENCODING.
    """
    import webencodings  # Every command prints text, and few decode any.

    own = encoding or declared_encoding(data)
    codec = named_codec(own or shared) or "utf-8"
    named = webencodings.Encoding(codec, codecs.lookup(codec))
    try:
        text, used = webencodings.decode(data, named, errors="strict")
    except UnicodeDecodeError as error:
        # The error counts from after any BOM.
        end = len(data) - len(error.object) + error.start
        before, used = webencodings.decode(data[:end], named)
        raise WrongEncoding(f"{source}, line {_last_line(before)}: not {used.name} text") from error
    # UTF-16 without a BOM passes for most other encodings. Old editors end a file with NULs.
    if (place := text.rstrip("\0").find("\0")) >= 0:
        line = _last_line(text[:place])
        raise WrongEncoding(f"{source}, line {line}: has a NUL, as UTF-16 without a BOM does")
    # A code page accepts almost any bytes, and a name for several files may not be meant for this.
    if not own and used is named and _is_utf8(data) and data.decode() != text:
        line = _last_line(re.split(r"[^\0-\x7f]", text, maxsplit=1)[0])
        raise WrongEncoding(
            f"{source}, line {line}: could be {codec} or UTF-8, which read it differently",
            "Open it in an editor that shows it correctly, and save it as UTF-8 with a BOM. Or name"
            " the right one for this file alone: with --encoding, or in a step of its own.",
        )
    return Decoded(text, used.codec_info.name)


def named_codec(encoding: str | None) -> str | None:
    """The codec for a name such as `1251` or `gbk`, or else for the one in SYNCD_ENCODING.

    These are Python's names. The web's labels lack `932`, and take `ascii` to mean cp1252.
    """
    if not (encoding := encoding or os.environ.get("SYNCD_ENCODING")):
        return None
    name = re.sub(r"(?i)^(?:windows-)?(?=\d+$)", "cp", encoding)
    try:
        b"\0".decode(name, "replace")
    except (LookupError, ValueError):
        raise WrongEncoding(
            f"{encoding!r} is not an encoding", "Give a code page such as 1251, or a name: gbk."
        ) from None
    return codecs.lookup(name).name


def declared_encoding(data: bytes) -> str | None:
    """What an XML declaration names. One that can be read as ASCII is not in UTF-16."""
    found = _XML_ENCODING.match(data)
    return re.sub("(?i)^utf-16.*", "utf-8", found[1].decode()) if found else None


def _is_utf8(data: bytes) -> bool:
    return b"\0" not in data and data.decode(errors="ignore").encode() == data


def _last_line(text: str) -> int:
    return with_lf(text).count("\n") + 1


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
    power = 0
    while power < len(_UNITS) - 1 and round(size / 1024**power, 1) >= 1024:
        power += 1
    return f"{size / 1024**power:.1f}".removesuffix(".0") + f" {_UNITS[power]}"


def count_of(count: int, noun: str) -> str:
    """`1 file`, `2 files`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
