"""What the package's checks need, made here because it would take minutes in the guest."""

import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.system_guest.image import SUITE, cache_folder

REPOSITORY = Path(__file__).parents[2]
EARLIER_RELEASE = "28a51a8"
# The guest's `make install` of that release finds its environment made, and does the rest.
INSTALL_EARLIER_RELEASE = f"""
mkdir clone && git -C "$1" archive {EARLIER_RELEASE} | tar -xC clone
/usr/bin/python3 -m venv opt/syncd && opt/syncd/bin/pip install --quiet ./clone
sed -i '1s|.*|#!/opt/syncd/bin/python|' opt/syncd/bin/syncd opt/syncd/bin/syncctl
rm -r $(find opt/syncd -type d -name tests -prune) clone/tests
touch opt/syncd/.made-by-make-install
tar -cf earlier.tar --owner=0 --group=0 clone opt/syncd
"""
# Without compression, which is slow to undo under emulation.
REPACK = """
dpkg-deb --raw-extract "$1"/dist/syncd_*.deb tree
dpkg-deb -Znone --root-owner-group --build tree "$2/this.deb"
sed -i 's/^Version: .*/&+next/' tree/DEBIAN/control
sed -i 's/^__version__ = "[^"]*/&+next/' tree/usr/lib/syncd/lib/*/site-packages/syncd/__init__.py
dpkg-deb -Znone --root-owner-group --build tree "$2/next.deb"
"""


def host_matches_guest() -> bool:
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    return (release, platform.machine()) == (SUITE, "x86_64")


def add_packages(share: Path) -> None:
    """this.deb, next.deb with a higher version, and earlier.tar if git has that release."""
    folder = share / "packages"
    folder.mkdir()
    subprocess.run(["make", "-C", REPOSITORY, "deb"], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        _run(REPACK, scratch, folder)
        earlier = cache_folder() / f"make-install-{EARLIER_RELEASE}.tar"
        if not earlier.exists() and _git_has_earlier_release():
            _run(INSTALL_EARLIER_RELEASE, scratch, folder)
            Path(shutil.move(f"{scratch}/earlier.tar", f"{earlier}.part")).rename(earlier)
    if earlier.exists():
        shutil.copy(earlier, folder / "earlier.tar")


def _git_has_earlier_release() -> bool:
    query = f"git cat-file -e {EARLIER_RELEASE}"
    return not subprocess.run(query, shell=True, cwd=REPOSITORY, capture_output=True).returncode


def _run(script: str, scratch: str, folder: Path) -> None:
    command = ["sh", "-ec", script, "sh", REPOSITORY, folder]
    subprocess.run(command, cwd=scratch, check=True, umask=0o022)
