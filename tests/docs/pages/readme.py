from tests.docs.pages import start_gpu_server

GPUS = 1
set_up = start_gpu_server.set_up


def check(reader, output):
    for expected in ("Compute units", '"Activity" s "free"', "training on simulated-"):
        assert expected in output
