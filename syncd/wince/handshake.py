"""The words and packets with which a handheld introduces itself, in both generations."""

import re
import struct
from dataclasses import dataclass
from enum import IntEnum
from uuid import UUID

from syncd.errors import InvalidInput, ProtocolError

MODERN_PORT = 990
LEGACY_PORT = 5679
WAKE_UP = b"\x7f"
LEGACY_PING = 0x12345678
UNLOCK_ON_DEVICE_KEY = 0xFFFFFFFF
MAX_INFO_BYTES = 2048
MAX_PASSWORD_LENGTH = 256

_MAX_NAME_LENGTH = 255
_MAX_ASCII_BYTES = 255
_MAX_COMPONENTS = 16
_LEGACY_HEADER = struct.Struct("<I2BHH6x2I3I")


class Word(IntEnum):
    """What a word means on a modern control connection."""

    HELLO = 0
    PING = 1
    PONG = 2
    HELLO_ANSWER = 3
    INFO = 4
    SESSION_REQUEST = 5
    VERSION_REQUEST = 6
    VERSION = 7
    SHOW_UNLOCK_SCREEN = 8
    UNLOCK_CONFIRMED = 12


@dataclass(frozen=True)
class Identity:
    """The info packet of either generation."""

    name: str
    platform: str
    model: str
    os_major: int
    os_minor: int
    os_build: int
    cpu_type: int
    partner_ids: tuple[int, ...] = ()
    guid: UUID | None = None
    # Modern only, and 0 without a password. A legacy handheld sends its key before the packet.
    password_key: int = 0


def words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}I", *values)


# ActiveSync 4.5: Windows Mobile 6 refuses older hosts.
HOST_VERSION = words(Word.VERSION, 8, 4, 5)
UNLOCK_ACKNOWLEDGEMENT = words(0, Word.UNLOCK_CONFIRMED)


def session_request(request_id: int) -> bytes:
    return words(Word.SESSION_REQUEST, 4, request_id)


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.offset = 0

    def take(self, size: int) -> bytes:
        if self.offset + size > len(self._data):
            raise ProtocolError("the info packet is cut short")
        self.offset += size
        return self._data[self.offset - size : self.offset]

    def word(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def count(self, what: str, limit: int) -> int:
        if (count := self.word()) > limit:
            raise ProtocolError(f"the info packet's {what} is {count} long; the limit is {limit}")
        return count


def parse_modern_info(body: bytes) -> Identity:
    return _parse_modern(body)[0]


def without_password_key(body: bytes) -> bytes:
    """A modern info packet that is safe to log, because its password key is zeroed."""
    return with_password_key(body, 0)


def with_password_key(body: bytes, key: int) -> bytes:
    key_end = _parse_modern(body)[1]
    return body[: key_end - 4] + words(key) + body[key_end:]


def disguise_modern_info(body: bytes, other: Identity) -> bytes:
    """The packet with the name and the ids of `other`, and zeros from its password key on."""
    key_start = _parse_modern(body)[1] - 4
    numbers = 28 + 2 * int.from_bytes(body[24:28], "little") + 2
    return b"".join(
        (
            (other.guid or UUID(int=0)).bytes_le + body[16:24],
            words(len(other.name)) + (other.name + "\0").encode("utf-16-le"),
            body[numbers : numbers + 12] + words(other.partner_ids[0], 0),
            body[numbers + 20 : key_start] + bytes(len(body) - key_start),
        )
    )


def disguise_legacy_info(body: bytes, other: Identity) -> bytes:
    """The packet with the name and the ids of `other`, and only zeros between its texts."""
    name_at, platform_at, model_at = _LEGACY_HEADER.unpack_from(body)[7:]
    kept = bytearray(body[: _LEGACY_HEADER.size].ljust(len(body), b"\0"))
    for offset, text in ((platform_at, other.platform), (model_at, other.model)):
        end = offset + len(text.encode("utf-16-le"))
        kept[offset:end] = body[offset:end]
    # The new name may be longer than the old one, so it goes at the end.
    name = b"\0\0" + (other.name + "\0").encode("utf-16-le") if name_at else b""
    offsets = (name_at and len(body) + 2, platform_at, model_at)
    struct.pack_into("<5I", kept, _LEGACY_HEADER.size - 20, *other.partner_ids, *offsets)
    return bytes(kept) + name


def outline(body: bytes) -> bytes:
    """A packet of unknown layout with its zeros and small numbers, and `x` for all other bytes."""
    last_letter_of_a_text, no_small_number = rb"(?<=[^\0]\0)[^\0-\x1f]", rb"[^\0](?!\0\0\0)"
    return re.sub(b"%b|%b" % (last_letter_of_a_text, no_small_number), b"x", body)


def has_zero_text_offset(legacy_body: bytes) -> bool:
    return 0 in _LEGACY_HEADER.unpack_from(legacy_body)[7:]


def _parse_modern(body: bytes) -> tuple[Identity, int]:
    cursor = _Cursor(body)
    guid = UUID(bytes_le=cursor.take(16))
    os_major, os_minor = cursor.word(), cursor.word()
    name = _wide_text(cursor.take(2 * cursor.count("name", _MAX_NAME_LENGTH) + 2))
    build, cpu_type, partner_id = struct.unpack("<2xHI4xI4x", cursor.take(20))
    platform = _narrow_text(cursor.take(cursor.count("platform", _MAX_ASCII_BYTES)))
    model = _narrow_text(cursor.take(cursor.count("model", _MAX_ASCII_BYTES) + 1))
    cursor.take(8 * cursor.count("component list", _MAX_COMPONENTS))
    key = cursor.word()
    identity = Identity(
        name, platform, model, os_major, os_minor, build, cpu_type, (partner_id,), guid, key
    )
    return identity, cursor.offset


def encode_modern_info(identity: Identity) -> bytes:
    name = identity.name.encode("utf-16-le", "surrogatepass")
    platform = identity.platform.encode("latin-1", "replace") + b"\0\0"
    model = identity.model.encode("latin-1", "replace")
    return b"".join(
        (
            (identity.guid or UUID(int=0)).bytes_le,
            words(identity.os_major, identity.os_minor, len(name) // 2),
            name + b"\0\0",
            struct.pack("<2BH", identity.os_major, identity.os_minor, identity.os_build),
            words(identity.cpu_type, 0, (*identity.partner_ids, 0)[0], 0),
            words(len(platform)) + platform,
            words(len(model)) + model + b"\0",
            words(0, identity.password_key),
        )
    )


def parse_legacy_info(body: bytes) -> Identity:
    header = _LEGACY_HEADER.unpack(_Cursor(body).take(_LEGACY_HEADER.size))
    os_major, os_minor, build, cpu_type = header[1:5]
    # An offset of 0 stands for empty text.
    offsets = [offset or len(body) for offset in header[7:]]
    if any(not _LEGACY_HEADER.size <= offset <= len(body) for offset in offsets):
        raise ProtocolError("the info packet points at text outside itself")
    name, platform, model = (_wide_text(body[offset:]) for offset in offsets)
    return Identity(name, platform, model, os_major, os_minor, build, cpu_type, header[5:7])


def encode_legacy_info(identity: Identity) -> bytes:
    texts = [
        text.encode("utf-16-le", "surrogatepass") + b"\0\0"
        for text in (identity.name, identity.platform, identity.model)
    ]
    start = _LEGACY_HEADER.size
    offsets = (start, start + len(texts[0]), start + len(texts[0]) + len(texts[1]))
    version = (identity.os_major, identity.os_minor, identity.os_build)
    partners = (*identity.partner_ids, 0, 0)[:2]
    header = _LEGACY_HEADER.pack(start, *version, identity.cpu_type, *partners, *offsets)
    return header + b"".join(texts)


def encode_password(password: str, key: int) -> bytes:
    """The whole message: a 16-bit byte count, then the obfuscated password."""
    if len(password) > MAX_PASSWORD_LENGTH or "\0" in password:
        raise InvalidInput(f"a password has at most {MAX_PASSWORD_LENGTH} characters, and no NUL")
    plain = (password + "\0").encode("utf-16-le", "surrogatepass")
    return struct.pack("<H", len(plain)) + _xor(plain, key)


def decode_password(obfuscated: bytes, key: int) -> str:
    """The password in the bytes that follow the count."""
    return _wide_text(_xor(obfuscated, key))


def _xor(data: bytes, key: int) -> bytes:
    return bytes(byte ^ (key & 0xFF) for byte in data)


def _wide_text(data: bytes) -> str:
    return data.decode("utf-16-le", "replace").partition("\0")[0]


def _narrow_text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("latin-1")
