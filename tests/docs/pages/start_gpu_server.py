GPUS = 2


def write_training(reader):
    """A script that says which devices are held for it, and a sweep over it."""
    reader.write("train.py", 'import os\nprint("training on", os.getenv("SYNCCTL_RESERVED"))\n')
    rates = ("0.1", "0.01", "0.001")
    reader.write("sweep.txt", "".join(f"python train.py --rate {rate}\n" for rate in rates))


async def set_up(reader):
    write_training(reader)
    reader.program("make", "")


def check(reader, output):
    for expected in ("training on simulated-", "3 of 3 commands complete", "released dev"):
        assert expected in output
