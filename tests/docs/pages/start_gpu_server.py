GPUS = 2


def write_training(reader):
    """A script that says which devices are held for it, and a sweep over it."""
    reader.write("train.py", 'import os\nprint("training on", os.getenv("SYNCCTL_RESERVED"))\n')
    rates = ("0.1", "0.01", "0.001")
    reader.write("sweep.txt", "".join(f"python train.py --rate {rate}\n" for rate in rates))


async def set_up(reader):
    write_training(reader)
    reader.tested_by(
        "make deb",
        "tests/system_guest/checks/test_package.py::"
        "test_apt_installs_it_with_no_network_and_a_first_call_starts_the_daemon",
    )


def check(reader, output):
    for expected in ("training on simulated-", "3 of 3 commands complete", "released dev"):
        assert expected in output
