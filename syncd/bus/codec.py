"""dbus-next's Message, with the body kept in wire form.

A received body is decoded only when it is read, so a refused call costs little. A body to send is
encoded once, so a cached reply costs little too.
"""

import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from io import FileIO
from typing import Any

import dbus_next
from dbus_next import MessageFlag, MessageType, SignatureTree, Variant
from dbus_next._private.constants import LITTLE_ENDIAN, PROTOCOL_VERSION, HeaderField
from dbus_next._private.marshaller import Marshaller
from dbus_next._private.unmarshaller import Unmarshaller
from dbus_next.validators import is_object_path_valid

from syncd.errors import InvalidInput, LimitExceeded, MalformedReply
from syncd.util.text import format_size

__all__ = ["Message", "MessageFlag", "MessageType", "Variant"]

FIXED_HEADER_BYTES = 16
# The system bus disconnects a peer that sends a message over 32 MiB.
MAX_BODY_BYTES = 16 * 2**20

_HEADER_SIGNATURE = "yyyyuua(yv)"
# The name and type of each header field, by its code.
_FIELDS = {
    field.value: (field.name.lower(), kind)
    for field, kind in zip(HeaderField, "osssussgu", strict=True)
}
_READ_WORD = {ord("l"): struct.Struct("<I").unpack_from, ord("B"): struct.Struct(">I").unpack_from}

# dbus-next's own cache of signatures never shrinks.
_parse_signature = lru_cache(maxsize=256)(SignatureTree)


class Encoded(bytes):
    """A body that is already in wire form."""


class Message(dbus_next.Message):
    """It owns its descriptors, as the open `files`."""

    # Each of these is None in a message whose type does not have that field.
    path: str
    member: str
    sender: str
    byte_order = LITTLE_ENDIAN
    # The body was over the receiver's limit, and was skipped.
    oversized = False

    def __init__(self, *, signature: str = "", files: Sequence[FileIO] = (), **fields: Any):
        tree: Any = _parse_signature(signature)
        super().__init__(signature=tree, unix_fds=[file.fileno() for file in files], **fields)
        self.files = files

    @property
    def body(self) -> list[Any]:
        """The arguments as plain values: variants are unwrapped, and each `h` is its file."""
        values = _Reader(self.encoded, self.byte_order).read_all(self.signature)
        try:
            return [
                self.files[value] if kind.token == "h" else value
                for kind, value in zip(self.signature_tree.types, values, strict=True)
            ]
        except IndexError:
            raise MalformedReply("a bus message lacks a descriptor that it names") from None

    @body.setter
    def body(self, values: Sequence[Any]) -> None:
        self.encoded = (
            values if isinstance(values, Encoded) else encode_body(self.signature, values)
        )

    def make_reply(self, error_name: str | None = None, **fields: Any) -> "Message":
        return Message(
            message_type=MessageType.ERROR if error_name else MessageType.METHOD_RETURN,
            error_name=error_name,
            reply_serial=self.serial,
            destination=self.sender,
            **fields,
        )

    def close(self) -> None:
        for file in self.files:
            file.close()

    def _marshall(self, negotiate_unix_fd: bool = True) -> bytes:
        """The inherited method would encode the body again."""
        values = vars(self) | {"unix_fds": len(self.unix_fds)}
        start = [LITTLE_ENDIAN, self.message_type.value, self.flags.value, PROTOCOL_VERSION]
        fields = [
            _encode_field(code, kind, values[name])
            for code, (name, kind) in _FIELDS.items()
            if values[name]
        ]
        joined = _join_aligned(fields)
        header = struct.pack("<4B3I", *start, len(self.encoded), self.serial, len(joined)) + joined
        return _join_aligned([header, self.encoded])


@lru_cache(maxsize=256)
def _encode_field(code: int, kind: str, value: object) -> Encoded:
    """Most messages have the same few paths, interfaces and members."""
    return encode_body("yv", [code, Variant(kind, value)])


def _join_aligned(parts: Iterable[bytes]) -> bytes:
    """Structs, a dictionary's entries and a body each start at a multiple of 8 bytes."""
    content = bytearray()
    for part in parts:
        content += bytes(-len(content) % 8) + part
    return bytes(content)


def frame_size(start: bytes | bytearray) -> tuple[int, int]:
    """The sizes of the header and of the body of the message that starts with these 16 bytes."""
    if start[0] not in _READ_WORD or start[3] != PROTOCOL_VERSION:
        raise MalformedReply("what came over the bus is not a D-Bus message")
    (body,), (fields,) = _READ_WORD[start[0]](start, 4), _READ_WORD[start[0]](start, 12)
    return FIXED_HEADER_BYTES + fields + -fields % 8, body


def decode(header: bytes, body: bytes, files: list[FileIO]) -> Message:
    """Build a message, which takes its descriptors from the front of `files`."""
    order, kind, flags, _, _, serial, pairs = _Reader(header, header[0]).read_all(_HEADER_SIGNATURE)
    # The specification asks receivers to ignore unknown fields.
    fields = {_FIELDS[code][0]: value for code, value in pairs if code in _FIELDS}
    try:
        count = fields.pop("unix_fds", 0)
        own, files[:] = files[:count], files[count:]
        message = Message(
            message_type=MessageType(kind),
            flags=MessageFlag(flags),
            serial=serial,
            body=Encoded(body),
            files=own,
            **fields,
        )
    except (TypeError, ValueError) as error:
        raise MalformedReply("a bus message has a damaged header") from error
    message.byte_order = order
    return message


def encode_body(signature: str, values: Sequence[object]) -> Encoded:
    return _within_limit(_Writer(signature, list(values)).marshall())


def encode_dictionary(entries: Iterable[Encoded]) -> Encoded:
    """A body that is one dictionary. Each entry is a key and its value, encoded as a body."""
    content = _join_aligned(entries)
    return _within_limit(struct.pack("<I4x", len(content)) + content)


def _within_limit(body: bytes) -> Encoded:
    if len(body) > MAX_BODY_BYTES:
        raise LimitExceeded(f"a bus message is larger than {format_size(MAX_BODY_BYTES)}")
    return Encoded(body)


class _Writer(Marshaller):
    """Refuses the strings for which the bus would disconnect us."""

    def write_string(self, value: str, kind: Any = None) -> Any:
        if kind.token == "o" and (value.endswith("\n") or not is_object_path_valid(value)):
            raise InvalidInput(f"{value!r} is not an object path")
        if "\0" in value:
            raise InvalidInput("text sent over the bus cannot hold a NUL")
        try:
            return super().write_string(value)
        except UnicodeEncodeError:
            raise InvalidInput("text sent over the bus must be valid Unicode") from None


class _Reader(Unmarshaller):
    """Decodes a complete buffer. The types that make up most of a listing take a short cut."""

    def __init__(self, data: bytes, byte_order: int) -> None:
        super().__init__(None)
        self._data, self._read_word = data, _READ_WORD[byte_order]
        vars(self).update(buf=data, endian=byte_order)

    def align(self, n: int) -> None:
        self.offset += -self.offset % n

    def read_string(self, _: Any = None) -> str:
        start = self.offset + -self.offset % 4 + 4
        end = start + self._read_word(self._data, start - 4)[0]
        if self._data[end] != 0:
            raise ValueError
        self.offset = end + 1
        return self._data[start:end].decode()

    def read_dict_entry(self, kind: Any) -> tuple[Any, Any]:
        self.offset += -self.offset % 8
        key, value = kind.children
        return self.readers[key.token](key), self.readers[value.token](value)

    def read_uint32(self, _: Any = None) -> Any:
        self.offset += -self.offset % 4 + 4
        return self._read_word(self._data, self.offset - 4)[0]

    def read_variant(self, _: Any = None) -> Any:
        start = self.offset + 1
        self.offset = start + self._data[start - 1] + 1
        (kind,) = _parse_signature(self._data[start : self.offset - 1].decode()).types
        return self.readers[kind.token](kind)

    def read_all(self, signature: str) -> list[Any]:
        """Decode all values. Call this only once."""
        try:
            return [self.read_argument(kind) for kind in _parse_signature(signature).types]
        except Exception as error:  # dbus-next raises many kinds, bare Exception among them
            raise MalformedReply("a bus message does not match its own signature") from error
        finally:
            # These bound methods form a cycle, which would keep the data until a collection.
            self.readers.clear()
