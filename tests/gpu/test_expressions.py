import numpy as np
import pytest

import nvrtc_kernels as nk
from tests.gpu.test_gemm import assert_passes
from tests.support.expressions import (
    CASES,
    RANDOM_INPUTS,
    assert_is_case,
    case_arguments,
    case_spec,
    random_expression,
)


@pytest.mark.parametrize("dtype", ["fp16", "fp64"])
@pytest.mark.parametrize("text", CASES)
def test_each_operation_means_what_it_does_in_python(text, dtype):
    assert_is_case(nk.Plan(case_spec(text, dtype))(**case_arguments(dtype)), text)


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions(seed):
    rng = np.random.default_rng(seed)
    text = f"{random_expression(rng, 4)} + {random_expression(rng, 2)} * acc"
    m, out_dtype = int(rng.choice([9, 150])), rng.choice(["fp32", "bf16"])
    spec = nk.GemmSpec(m, 136, 200, out_dtype=out_dtype, epilogue=text, inputs=RANDOM_INPUTS)
    assert_passes(spec, nk.GemmConfig(split_k=1 + seed % 2), seed=seed, alpha=0.125)


def test_the_longest_expression():
    term = "+".join(["tanh(acc*n)"] * 18)
    assert_passes(nk.GemmSpec(300, 264, 64, epilogue="-".join([f"({term})"] * 18)), alpha=2**-10)


def test_new_scalars_compile_nothing():
    a = np.ones((40, 40), "float16")
    nk.gemm(a, a, epilogue="acc * s + t", inputs={"s": 1.0, "t": 0})
    before = nk.stats().compiles
    for t in range(20):
        d = nk.gemm(a, a, epilogue="acc * s + t", inputs={"s": t / 4, "t": t})
        assert (d == 11 * t).all()
    assert nk.stats().compiles == before
