"""What kept records cannot show about the CUDA library. These tests need an NVIDIA GPU."""

import sys

import pytest

from syncd.tools.trace.libraries import has_cuda_driver
from tests.support.tracing import TRACED_PROGRAMS

pytestmark = pytest.mark.skipif(not has_cuda_driver(), reason="needs an NVIDIA GPU")


def test_reloaded_kernels_keep_their_names_and_arguments(traced):
    run = traced(sys.executable, TRACED_PROGRAMS / "reloading.py")
    assert run.launches == {"k1": 3, "k4": 3, "k7": 3, "k10": 3}
    for kernel in run.report["kernels"]:
        assert [f"k{each['index'] + 1}" for each in kernel["arguments"]] == [kernel["name"]]
