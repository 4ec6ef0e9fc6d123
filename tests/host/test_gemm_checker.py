"""The checker must pass an honest result, and fail each kind of wrong one."""

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.sampling import sample_rows
from nvrtc_kernels.ops.quantize.reference import values_of
from nvrtc_kernels.testbed.check import Case, Report
from nvrtc_kernels.testbed.compare import compare
from tests.support.gemm_calls import DTYPE_PAIRS
from tests.support.scaled_calls import GEMM_KINDS

KINDS = [{"dtype": dtype, "out_dtype": out_dtype} for dtype, out_dtype in DTYPE_PAIRS] + GEMM_KINDS


@pytest.fixture(params=[(kind, exact) for kind in KINDS for exact in (0, 1)], ids=str)
def sample(request):
    kind, exact = request.param
    spec = nk.GemmSpec(40, 56, 1024, batch=2, **kind)
    return list(spec._samples(np.random.default_rng(0), alpha=0.5, beta=2))[exact]


def in_fp32(sample, depth=None):
    a, b, c = (values_of(sample.arguments[name]).astype(np.float32) for name in "abc")
    sums = 0.5 * (a[..., :depth] @ b[..., :depth, :]) + 2 * c
    return sums.astype(parse_dtype(sample.spec.out_dtype).numpy)


def judge(sample, result, **options):
    return compare("out", result, sample.spec._reference(sample)["out"], **options)


def test_an_honest_result_passes(sample):
    assert judge(sample, in_fp32(sample)).passed


@pytest.mark.parametrize("spoil", [lambda x: x * 1.02 + 0.01, lambda x: np.nan, lambda x: np.inf])
def test_one_wrong_element_is_found_and_shown(sample, spoil):
    result = in_fp32(sample)
    index = np.unravel_index(result.argmax(), result.shape)
    result[index] = spoil(result[index])
    report = Report((Case("case", (judge(sample, result),)),), command="the command")
    assert not report
    assert "1 of 4,480 elements" in str(report)
    assert f"out{list(map(int, index))} is" in str(report)
    assert "the command" in str(report)


def test_zeros_a_dropped_tile_and_a_broken_guard_fail(sample):
    assert not judge(sample, np.zeros_like(in_fp32(sample))).passed
    assert not judge(sample, in_fp32(sample, depth=1024 - 16)).passed
    assert not judge(sample, in_fp32(sample), guards_intact=False).passed


def test_sampled_rows_reach_both_ends_and_every_part():
    rows = sample_rows(66_000, budget=1100)
    assert (rows[0], rows[-1]) == (0, 65_999)
    assert np.diff(rows).max() <= 120
