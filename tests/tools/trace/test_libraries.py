"""The cache of compiled libraries, and what is said when something is missing."""

import pytest

from syncd.errors import NotSupported
from syncd.tools.trace import libraries, recording
from syncd.tools.trace.libraries import CudaVersion, build_library
from tests.support.programs import needs


@pytest.fixture
def home(tmp_path, monkeypatch):
    """With a compiler that is quick, and counts its runs."""
    compiler = tmp_path / "cc"
    compiler.write_text(
        '#!/bin/sh\necho >> "$0.runs"\nwhile [ "$1" != -o ]; do shift; done\necho code > "$2"\n'
    )
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def compiler_runs(home):
    return len((home / "cc.runs").read_text())


def test_it_is_built_once_and_then_needs_no_compiler(home, monkeypatch):
    library = build_library("opencl", home)
    assert library.parent == home / "cache" / "syncd" / "trace"
    assert library.parent.stat().st_mode & 0o777 == 0o700
    monkeypatch.setenv("CC", "/absent")
    assert build_library("opencl", home) == library


def test_other_options_make_another_library(home):
    assert build_library("cuda", home, ["-Ia"]) != build_library("cuda", home, ["-Ib"])


def test_a_damaged_library_is_built_again(home):
    library = build_library("opencl", home)
    library.chmod(0o600)
    library.write_text("co")
    assert build_library("opencl", home).read_text() == "code\n"
    assert compiler_runs(home) == 2


@pytest.mark.parametrize("opened", ["cache", "cache/syncd/trace"])
def test_a_cache_that_others_can_write_is_not_used(home, opened):
    build_library("opencl", home)
    (home / opened).chmod(0o777)
    assert build_library("opencl", home) == home / "opencl.so"
    assert compiler_runs(home) == 2


@pytest.mark.parametrize("folder", ["cc/below-a-file", "with:colon"])
def test_an_unusable_cache_is_done_without(home, monkeypatch, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / folder))
    assert build_library("opencl", home) == home / "opencl.so"


@pytest.mark.parametrize(
    ("compiler", "words"),
    [
        ("/absent", "needs a C compiler"),
        pytest.param("gcc -nostdinc", "cannot build.*std", marks=needs("gcc")),
        ("'", "CC"),
    ],
)
def test_a_missing_compiler_is_explained(home, monkeypatch, compiler, words):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(NotSupported, match=words) as failure:
        build_library("opencl", home)
    assert "apt install gcc" in failure.value.advice
    assert not list((home / "cache").rglob("*.so"))


@pytest.fixture
def no_cuda(monkeypatch):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setattr(libraries, "_SYSTEM_TOOLKITS", ())
    monkeypatch.setattr(libraries.shutil, "which", lambda name: name if "/" in name else None)
    monkeypatch.setattr(libraries, "sys", type("sys", (), {"path": []}))


def test_missing_cupti_is_explained_and_the_command_still_runs(traced, no_cuda, monkeypatch):
    monkeypatch.setattr(recording, "has_cuda_driver", lambda: True)
    monkeypatch.setattr(libraries, "driver_version", lambda: CudaVersion(13, 0))
    run = traced("echo", "ran")
    assert (run.code, run.out) == (0, "ran\n")
    assert "CUDA is not traced" in run.err and "pip install 'nvidia-cuda-cupti<13.1'" in run.err


# As in NVIDIA's wheels.
WHEELS = {
    11: ["cuda_cupti/lib/libcupti.so.11.8", "cuda_cupti/include/cupti.h"],
    12: [
        "cuda_cupti/lib/libcupti.so.12",
        "cuda_cupti/include/cupti.h",
        "cuda_runtime/include/cuda.h",
        "cuda_runtime/include/driver_types.h",
        "cuda_nvcc/include/crt/host_defines.h",
    ],
    13: [
        "cu13/lib/libcupti.so.13",
        "cu13/include/cupti.h",
        "cu13/include/cuda.h",
        "cu13/include/driver_types.h",
        "cu13/include/crt/host_defines.h",
    ],
}


def python_with(folder, names):
    for name in names:
        path = folder / "lib" / "python3.12" / "site-packages" / "nvidia" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return [str(folder / "bin" / "python")]


def test_cupti_is_found_where_the_advised_pip_puts_it(tmp_path, no_cuda, monkeypatch):
    python_with(tmp_path, WHEELS[13])
    monkeypatch.setattr(libraries.shutil, "which", {"pip": f"{tmp_path}/bin/pip"}.get)
    assert libraries.find_cupti(["./a.out"], CudaVersion(13, 0)).library.is_relative_to(tmp_path)


@pytest.mark.parametrize(
    ("installed", "driver", "chosen"), [([12], 13, 12), ([12, 13], 12, 12), ([12, 13], 13, 13)]
)
def test_the_driver_decides_among_the_commands_own_wheels(
    no_cuda, tmp_path, installed, driver, chosen
):
    command = python_with(tmp_path, [name for major in installed for name in WHEELS[major]])
    found = libraries.find_cupti(command, CudaVersion(driver, 0))
    assert found.library == tmp_path / "lib/python3.12/site-packages/nvidia" / WHEELS[chosen][0]


@pytest.mark.parametrize(
    ("names", "driver", "words", "advice"),
    [
        (WHEELS[13], (12, 4), "too new for the driver", "'nvidia-cuda-cupti-cu12<12.5'"),
        (WHEELS[12][:-1], (12, 4), "lacks the header crt/", "'nvidia-cuda-nvcc-cu12<12.5'"),
        (WHEELS[11], (13, 0), "11.8 is too old", "'nvidia-cuda-crt<13.1'"),
        (WHEELS[11], (11, 8), "supports CUDA 11.8", "Upgrade the driver"),
    ],
)
def test_an_unusable_cupti_is_explained(no_cuda, tmp_path, names, driver, words, advice):
    with pytest.raises(NotSupported, match=words) as failure:
        libraries.find_cupti(python_with(tmp_path, names), CudaVersion(*driver))
    assert advice in failure.value.advice


@needs("gcc")
def test_headers_that_do_not_compile_are_not_blamed_on_the_compiler(no_cuda, home, monkeypatch):
    monkeypatch.setenv("CC", "gcc -fsyntax-only")
    monkeypatch.setattr(libraries, "driver_version", lambda: CudaVersion(12, 4))
    with pytest.raises(NotSupported, match=r"libcupti\.so\.12.*cannot build") as failure:
        libraries.build_injection(python_with(home, WHEELS[12]), home)
    assert "pip install" in failure.value.advice
