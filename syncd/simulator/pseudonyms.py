"""What stands in a report for the names, addresses and ids of one machine."""

import hashlib
import os
import pwd
import re
import socket
from uuid import UUID

_GUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# What may be a pseudonym in the name of a file or a key.
PSEUDONYM = re.compile(rf"(?:user|host|mail|link|Handheld)-[0-9a-f]{{6}}|{_GUID}")

_FIRST_HUMAN_UID = 1000
_NAMES_OF_NO_ONE = {"", "root", "nobody", "syncd"}
_IDS = re.compile(rf"(?P<guid>{_GUID})|(?P<mail>(?<![\w.+-])[\w.+-]+@[\w-]+\.[a-z.]+)", re.I)
_MORE_IDS = re.compile(
    f"{_IDS.pattern}|"
    # A path may hold spaces, so it is taken to last until the end of its clause.
    r"(?P<path>(?<![\w/])~?/(?!(?:usr|lib|lib64|etc|sys|dev|proc|org|run/dbus|var/lib/syncd)\b)"
    r"\S.*?(?=: |[`\"\n]|$))"
    r"|(?P<address>(?<![\w.])(?!127\.|169\.254\.)\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)"
    r"|(?<![\w:])(?:[0-9a-f]{1,4}(?::[0-9a-f]{1,4}){5,7}|[0-9a-f:]+::[0-9a-f:]+)(?!\w)"
    r"|(?<=host=)[^,]+)"
    r"|(?P<id>[0-9a-f]{12,})",
    re.I,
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
        self._known |= {name: self.of(name, "user") for name in users}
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
        pseudonym = self._known.setdefault(value, self.of(value, kind))
        words = self._known.keys() - _NAMES_OF_NO_ONE
        self._words = sorted(words, key=len, reverse=True)
        choices = "|".join(f"({re.escape(word)})" for word in self._words) or "(?!)"
        # An existing pseudonym matches too, so that no part of it is replaced again.
        self._pattern = re.compile(f"(?<![a-z])(?:{choices})(?![a-z])|{PSEUDONYM.pattern}", re.I)
        return pseudonym

    def in_name(self, name: str) -> str:
        """The name of a file or a key, without the hidden values, GUIDs and mail addresses."""
        return self._pattern.sub(self._for_word, _IDS.sub(self._for_id, name))

    def in_message(self, message: str) -> str:
        """Free text, also without addresses, long ids, and paths outside the system's folders."""
        return self._pattern.sub(self._for_word, _MORE_IDS.sub(self._for_id, message))

    def _for_id(self, found: re.Match[str]) -> str:
        return self.of(found[0], str(found.lastgroup))

    def _for_word(self, found: re.Match[str]) -> str:
        return self._known[self._words[found.lastindex - 1]] if found.lastindex else found[0]
