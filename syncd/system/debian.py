"""Whether this machine has the Debian package, whose files only apt may change."""

import sys
from pathlib import Path

ENVIRONMENT = Path("/usr/lib/syncd")


def is_installed() -> bool:
    return (ENVIRONMENT / ".made-by-make-deb").exists()


def is_running_program() -> bool:
    return is_installed() and Path(sys.prefix) == ENVIRONMENT


def install_command() -> str:
    return "sudo syncd install" if is_installed() else "sudo make install"
