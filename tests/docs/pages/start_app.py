async def set_up(reader):
    installing = "tests/packaging/test_wheel.py::test_it_runs_the_main_job_and_stages_the_service"
    reader.tested_by("python3 -m venv", installing)
    reader.tested_by("pip install", installing)


def check(reader, output):
    for expected in ("handheld Simulated_WM6", "/org/synce/dev0 free", "1 passed", "ao 3"):
        assert expected in output
