"""What stands in a report for the names, addresses and ids of one machine."""

import errno
import hashlib
import os
import pwd
import re
import signal
import socket
from collections.abc import Iterable
from uuid import UUID

_GUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# What may be a pseudonym in the name of a file or a key.
PSEUDONYM = re.compile(rf"(?:user|host|mail|Handheld)-[0-9a-f]{{6}}|{_GUID}")

_FIRST_HUMAN_UID = 1000
_NAMES_OF_NO_ONE = {"", "root", "nobody", "syncd"}
_IDS = re.compile(rf"(?P<guid>{_GUID})|(?P<mail>(?<![\w.+-])[\w.+-]+@[\w-]+\.[a-z.]+)", re.I)
# A driver may print anything, so these terms are all that is kept of a message.
_TERMS = (
    *(each.name for each in signal.Signals),
    *map(os.strerror, errno.errorcode),
    r"CL_[A-Z_]+|exited with code \d+|nvml|amdgpu|i915|ipaq|rndis_host",
    r"[\w+-]+\.icd|lib[\w+-]+\.so(?:\.\d+)*",
    r"/dev/(?:nvidia[\w-]*|kfd|dxg|dri/renderD\d+|accel/accel\d+|tty[A-Z]+\d+)",
    # A PCI address, and a USB device's socket, vendor and product.
    r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.\d|USB [\d.-]+ [0-9a-f]{4}:[0-9a-f]{4}",
    _GUID,
)


class Pseudonyms:
    """A value gets the same pseudonym throughout one report, and another in the next report."""

    def __init__(self) -> None:
        self._key = os.urandom(16)
        self._known: dict[str, str] = {}
        self._words: list[str] = []
        self._pattern = re.compile("(?!)")
        users = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER")]
        for user in pwd.getpwall():
            if user.pw_uid >= _FIRST_HUMAN_UID or user.pw_uid == os.getuid():
                users += [user.pw_name, user.pw_gecos.partition(",")[0]]
        self.hide(users, "user")
        self.hide([socket.gethostname(), socket.gethostname().partition(".")[0]], "host")

    def digest(self, value: object) -> bytes:
        return hashlib.blake2s(ascii(value).lower().encode(), key=self._key).digest()

    def guid(self, value: object) -> str:
        return str(UUID(bytes=self.digest(str(value))[:16]))

    def of(self, value: str, kind: str) -> str:
        return self.guid(value) if kind == "guid" else f"{kind}-{self.digest(value)[:3].hex()}"

    def hide(self, values: Iterable[str], kind: str) -> None:
        """Replace these values wherever they come up later."""
        self._known = {value: self.of(value, kind) for value in values} | self._known
        words = self._known.keys() - _NAMES_OF_NO_ONE
        self._words = sorted(words, key=len, reverse=True)
        choices = "|".join(f"({re.escape(word)})" for word in self._words) or "(?!)"
        # An existing pseudonym matches too, so that no part of it is replaced again.
        self._pattern = re.compile(f"(?<![a-z])(?:{choices})(?![a-z])|{PSEUDONYM.pattern}", re.I)

    def in_name(self, name: str) -> str:
        """The name of a file or a key, without the hidden values, GUIDs and mail addresses."""
        return self._pattern.sub(self._for_word, _IDS.sub(self._for_id, name))

    def in_message(self, message: str) -> str:
        """Only the terms that are known to be safe, such as signals, errors and drivers."""
        return self.in_name(", ".join(re.findall(rf"(?<!\w)(?:{'|'.join(_TERMS)})\b", message)))

    def in_id(self, device_id: str) -> str:
        return re.sub(_GUID, lambda found: self.guid(found[0]), device_id)

    def _for_id(self, found: re.Match[str]) -> str:
        return self.of(found[0], str(found.lastgroup))

    def _for_word(self, found: re.Match[str]) -> str:
        return self._known[self._words[found.lastindex - 1]] if found.lastindex else found[0]
