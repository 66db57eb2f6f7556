"""A real sshd on loopback, whose system bus is a private one. Tests that use it need root."""

import asyncio
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

from syncd.util.processes import child_process
from tests.support.daemons import PROGRAMS, run

SSHD = shutil.which("sshd", path=f"/usr/sbin:{PROGRAMS}")
# Since OpenSSH 9.8, sshd runs sshd-session and sshd-auth, and expects them to be installed.
UNPACKED_HELPERS = list(PROGRAMS.parent.glob("system/usr/lib/openssh/sshd-*"))


async def set_up_ssh(folder, options=""):
    """Make keys, and `folder/ssh`, which uses only those keys and these options."""
    for key in ("host", "user"):
        await run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
    (folder / "ssh").write_text(
        f"#!/bin/sh\nexec {shutil.which('ssh')} -F none -i {folder}/user -o IdentityAgent=none "
        f'-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null {options} "$@"\n'
    )
    (folder / "ssh").chmod(0o755)
    users = Path("/etc/passwd").read_text() + "sshd:*:65533:65534::/run/sshd:/bin/false\n"
    (folder / "passwd").write_text(users)


@asynccontextmanager
async def serving_ssh(folder, port, bus_socket, settings=""):
    (folder / f"sshd-{port}.conf").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\n{settings}\n"
        + "".join(f"Sshd{path.name[5:]}Path {path}\n" for path in UNPACKED_HELPERS)
    )
    # In a mount namespace of its own, sshd finds its user, and our bus as the system bus.
    script = (
        "mount -t tmpfs -o mode=755 none /run; mkdir /run/sshd /run/dbus; "
        'ln -s "$2" /run/dbus/system_bus_socket; '
        'mount --bind "$1/passwd" /etc/passwd; exec "$0" -De -f "$1/sshd-$3.conf"'
    )
    command = ["unshare", "--mount", "sh", "-ec", script, SSHD, folder, bus_socket, str(port)]
    async with child_process(command, stderr=asyncio.subprocess.PIPE) as sshd:
        assert b"listening" in await sshd.stderr.readline()
        yield f"root@127.0.0.1:{port}"
