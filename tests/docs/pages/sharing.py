import json

from syncd.config import load_config
from tests.docs.pages.start_gpu_server import write_training
from tests.docs.reader import ROOT, fenced_blocks, parse

GPUS = 2


async def set_up(reader):
    write_training(reader)
    reader.add_slurm()
    # Otherwise the run on this machine would leave no line for Slurm.
    reader.before("syncctl run --each sweep.txt --slurm", "echo 'python train.py' >>sweep.txt")
    # The demo has no container runtime and no systemd, so only syncctl's part of these lines runs.
    for name in ("docker", "podman", "loginctl", "journalctl"):
        reader.program(name, f'echo {name} "$@"')
    reader.program("systemd-run", 'while [ "$1" != syncctl ]; do shift; done; exec "$@"')
    reader.write("train.sh", "#!/bin/sh\npython train.py\n")
    (reader.folder / "train.sh").chmod(0o755)


def check(reader, output):
    for expected in ("3 of 3 commands complete", "as Slurm job", "4 of 4 commands complete"):
        assert expected in output
    assert load_config(reader.folder / "etc/syncd/syncd.toml").sharing.max_devices_per_user == 2
    kernel = dict(fenced_blocks((ROOT / "docs" / "sharing.md").read_text()))["text"]
    parse(json.loads(kernel)["argv"])
