"""The guest's disk: a small Debian with systemd, built once and kept outside the repository."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

SUITE = "bookworm"
PACKAGES = """
    linux-image-amd64 initramfs-tools zstd kmod udev systemd systemd-sysv libpam-systemd
    libnss-systemd dbus dbus-broker polkitd network-manager modemmanager ppp iproute2 nftables
    busybox procps man-db make python3 python3-venv python3-pytest pocl-opencl-icd
    dbus-user-session fuse3 libgfortran5
""".split()  # noqa: SIM905
BOOT_MODULES = "virtio_pci virtio_blk crc32c_generic ext4"
CHECKS_UNIT = """\
[Unit]
Requires=multi-user.target
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
ExecStart=mount -m -t 9p -o trans=virtio,msize=524288 share /share
ExecStart=sh /share/start.sh
StandardOutput=tty
TTYPath=/dev/ttyS1
"""


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "syncd-system-test"


def debian_mirror() -> str:
    """The mirror in DEBIAN_MIRROR, or else the one this machine's apt uses."""
    if mirror := os.environ.get("DEBIAN_MIRROR"):
        return mirror
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=False).stdout.split()
    if not mirrors:
        sys.exit("apt knows no Debian mirror: run apt-get update, or set DEBIAN_MIRROR")
    return mirrors[0]


def guest_image() -> Path:
    """A folder holding disk.img, vmlinuz and initrd.img, rebuilt when the recipe changes."""
    recipe = " ".join([SUITE, *PACKAGES, BOOT_MODULES, CHECKS_UNIT])
    image = cache_folder() / f"image-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not image.exists():
        draft = image.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _build(draft)
        draft.rename(image)
    return image


def _build(folder: Path) -> None:
    root = folder / "root"
    # The stock initramfs holds every storage driver, and is slow to make and to unpack.
    small_initramfs = (
        'mkdir -p "$1/etc/initramfs-tools/conf.d" "$1/usr/share/initramfs-tools/modules.d"'
        ' && echo MODULES=list > "$1/etc/initramfs-tools/conf.d/small"'
        f' && printf "%s\\n" {BOOT_MODULES} > "$1/usr/share/initramfs-tools/modules.d/disk"'
    )
    options = ["--mode=unshare", "--variant=apt", "--arch=amd64", "--dpkgopt=force-unsafe-io"]
    options += [f"--include={','.join(PACKAGES)}", f"--setup-hook={small_initramfs}"]
    subprocess.run(["mmdebstrap", *options, SUITE, root, debian_mirror()], check=True)
    (root / "etc/systemd/system/checks.service").write_text(CHECKS_UNIT)
    (root / "etc/hostname").write_text("guest\n")
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(next(root.glob(f"boot/{name}-*")), folder / name)
    subprocess.run(
        ["mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk.img", "4G"], check=True
    )
    shutil.rmtree(root)
