"""Files and folders that Windows CE itself manages, and that a copy must treat differently."""

import re

from syncd.handheld import names
from syncd.handheld.listing import Entry
from syncd.wince.win32 import Attribute

# Contacts and the calendar on Windows Mobile. It can be read, but Windows never closes it.
CONTACTS_FILE = names.fold("\\pim.vol")
NETWORK = "\\Network"
NETWORK_NOTE = f"left out {NETWORK}, which holds other machines' shares; name it to include it"

# The mail and settings databases at the root, and the registry's hives wherever they are.
_ALWAYS_OPEN = re.compile(r"\\(cemail|mxip_\w+)\.vol|.*\\(system|user)\.hv", re.IGNORECASE)


def is_always_open(path: str) -> bool:
    """Whether the system keeps this file to itself, so that no user can close it."""
    return bool(_ALWAYS_OPEN.fullmatch(path))


def is_network_folder(entry: Entry) -> bool:
    """It has a storage card's attributes, but its subfolders are on file servers."""
    mounted = entry.is_folder and bool(entry.attributes & Attribute.TEMPORARY)
    return mounted and names.fold(entry.path) == names.fold(NETWORK)
