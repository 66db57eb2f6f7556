"""What stands in a report for the names, addresses and ids of one machine."""

import hashlib
import os
import pwd
import re
import socket
from uuid import UUID

_FIRST_HUMAN_UID = 1000
_GUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# A path may hold spaces, so it is taken to last until the end of its clause.
_PRIVATE_PATH = re.compile(
    r"(?<![\w/])~?/(?!(?:usr|lib|lib64|etc|sys|dev|proc|org|run/dbus|var/lib/syncd)\b)"
    r"[^\s].*?(?=: |[`'\"\n]|$)"
)
_IDS = re.compile(
    rf"(?P<guid>{_GUID})"
    r"|(?P<address>(?<![\w.])(?!127\.|169\.254\.)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)"
    r"|(?<![\w:])(?:[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){5,7}|[0-9a-f:]+::[0-9a-f:]+)(?!\w))"
    r"|(?P<id>[0-9a-f]{12,}|[\w.+-]+@[\w-]+\.[a-z.]+)",
    re.IGNORECASE,
)


class Pseudonyms:
    """A value gets the same pseudonym throughout one report, and another in the next report."""

    def __init__(self) -> None:
        self._key = os.urandom(16)
        self._known: dict[str, str] = {}
        self._pattern = re.compile("(?!)")
        for user in pwd.getpwall():
            if user.pw_uid >= _FIRST_HUMAN_UID and user.pw_name != "nobody":
                self.hide(user.pw_name, "user")
                self.hide(user.pw_gecos.partition(",")[0], "user")
        for variable in ("USER", "LOGNAME", "SUDO_USER"):
            if os.environ.get(variable, "root") != "root":
                self.hide(os.environ[variable], "user")
        for host in (socket.gethostname(), socket.gethostname().partition(".")[0]):
            self.hide(host, "host")

    def digest(self, value: object) -> bytes:
        return hashlib.blake2s(ascii(value).lower().encode(), key=self._key).digest()

    def guid(self, value: object) -> str:
        return str(UUID(bytes=self.digest(str(value))[:16]))

    def of(self, value: str, kind: str) -> str:
        return self.guid(value) if kind == "guid" else f"{kind}-{self.digest(value)[:3].hex()}"

    def hide(self, value: str, kind: str) -> str:
        """Replace this value wherever it comes up later, and return its pseudonym."""
        if value:
            self._known[value] = self.of(value, kind)
            words = sorted(self._known, key=len, reverse=True)
            self._replacements = [self._known[word] for word in words]
            choices = "|".join(f"({re.escape(word)})" for word in words)
            self._pattern = re.compile(f"(?<![a-z])(?:{choices})(?![a-z])", re.IGNORECASE)
        return self._known.get(value, "")

    def in_name(self, name: str) -> str:
        """The name of a file or a key, without the hidden values."""
        return self._pattern.sub(lambda found: self._replacements[(found.lastindex or 1) - 1], name)

    def in_message(self, message: str) -> str:
        """Free text, also without addresses, ids, and paths outside the system's folders."""
        message = _PRIVATE_PATH.sub(lambda found: self.of(found[0], "path"), message)
        return self.in_name(_IDS.sub(lambda id: self.of(id[0], str(id.lastgroup)), message))
