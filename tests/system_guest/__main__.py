"""`make test-system`: install syncd in a guest, and run checks/ there under real systemd.

The first argument names the parts to run, and the rest go to pytest.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tests.system_guest.image import cache_folder, guest_image
from tests.system_guest.machine import qemu_command
from tests.system_guest.packages import add_packages, host_matches_guest

HERE = Path(__file__).parent
REPOSITORY = HERE.parent.parent
LIMIT_SECONDS = 2 * 3600
# The guest's Python and C library, whatever this machine has.
GUEST_WHEELS = """
    --only-binary=:all: --python-version=3.11 --platform=manylinux2014_x86_64
    --platform=manylinux_2_28_x86_64
"""


def fill_share(share: Path, pytest_arguments: list[str]) -> None:
    shutil.rmtree(share, ignore_errors=True)
    shutil.copytree(HERE / "checks", share / "checks")
    shutil.copytree(REPOSITORY / ".ci", share / ".ci")
    for file in (HERE / "start.sh", REPOSITORY / "Makefile", REPOSITORY / "system.mk"):
        shutil.copy(file, share)
    (share / "arguments").write_text(shlex.join(pytest_arguments))


def add_wheels(share: Path) -> None:
    pip, wheels = [sys.executable, "-m", "pip", "--quiet"], share / "wheels"
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", wheels, REPOSITORY], check=True)
    ours = next(wheels.glob("syncd-*.whl"))
    subprocess.run([*pip, "download", *GUEST_WHEELS.split(), "--dest", wheels, ours], check=True)


# What each part needs in the shared folder, and the brokers that it must pass on.
PARTS = {
    "install": (add_wheels, ("dbus-broker", "dbus-daemon")),
    "package": (add_packages, ("dbus-broker",)),
}


def run_part(part: str, pytest_arguments: list[str]) -> None:
    prepare, brokers = PARTS[part]
    share = cache_folder() / f"share-{part}"
    fill_share(share, pytest_arguments)
    prepare(share)
    command = qemu_command(guest_image(), share)
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=LIMIT_SECONDS)
    if failed := [broker for broker in brokers if not (share / f"{broker}.passed").exists()]:
        sys.exit(f"Failed: {part}, on {' and '.join(failed)}. The guest's logs are in {share}.")
    print(f"Passed: {part}, on {' and '.join(brokers)}.")


def main() -> None:
    parts = sys.argv[1].split()
    if not parts or not set(parts) <= set(PARTS):
        sys.exit(f"PARTS takes one or more of: {' '.join(PARTS)}")
    if "package" in parts and not host_matches_guest():
        sys.exit(
            "A package fits the guest only if built on Debian 12 for amd64. Use PARTS=install."
        )
    for part in parts:
        run_part(part, sys.argv[2:])


main()
