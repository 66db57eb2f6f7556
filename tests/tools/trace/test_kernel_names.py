"""The sample lists kernels that PyTorch 2.11 launched to train a transformer on an H100."""

from pathlib import Path

import pytest

from syncd.tools.trace.kernel_names import MAX_LENGTH, short_names

NAMES = (Path(__file__).parent / "samples" / "pytorch-kernels.txt").read_text().splitlines()
PARAMETERS = f"({', '.join(['float const*'] * 8)})"


def test_pytorchs_names_become_short_and_stay_different():
    short = set(short_names(NAMES).values())
    assert len(short) == len(NAMES) > 35
    assert all(len(name) <= MAX_LENGTH and "#" not in name for name in short)
    assert short >= {
        "vectorized_layer_norm_kernel",
        "elementwise_kernel<direct_copy_kernel_cuda>",
        "vectorized_elementwise_kernel<MulFunctor>",
        "vectorized_elementwise_kernel<FillFunctor, float>",
        "vectorized_elementwise_kernel<FillFunctor, unsigned char>",
        "reduce_kernel<128, sum_functor>",
        "sm80_xmma_gemm...tn_tilesize128x64x8_warpsize2x2x1",
    }


def test_a_return_type_is_not_taken_for_the_function():
    name = f"std::enable_if<!(false), void>::type gemvx::kernel<int, Strided<float> >{PARAMETERS}"
    assert short_names([name])[name] == "kernel<Strided>"


@pytest.mark.parametrize(
    "names",
    [
        [f"void scale<true, false>{PARAMETERS}", f"void scale<false, true>{PARAMETERS}"],
        [f"one::scale{PARAMETERS}", f"two::scale{PARAMETERS}", "scale"],
        ["a" * 99 + "b" + "a" * 99, "a" * 199, "(" * 200, "<" * 200],
    ],
)
def test_names_that_shorten_alike_still_differ(names):
    short = set(short_names(names).values())
    assert len(short) == len(names) and max(map(len, short)) < MAX_LENGTH + 10
