"""The checker must pass an honest result, and fail each kind of wrong one."""

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.sampling import sample_rows
from nvrtc_kernels.ops.quantize.reference import values_of
from nvrtc_kernels.testbed.check import Case, Report
from nvrtc_kernels.testbed.compare import compare
from tests.support.expressions import erf
from tests.support.gemm_calls import DTYPE_PAIRS
from tests.support.scaled_calls import GEMM_KINDS

KINDS = [{"dtype": dtype, "out_dtype": out_dtype} for dtype, out_dtype in DTYPE_PAIRS] + GEMM_KINDS
KINDS += [{"dtype": "fp32"}, {"dtype": "fp32", "precision": "tf32"}]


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


@pytest.mark.parametrize(("dtype", "too_narrow"), [("fp64", np.float32), ("fp32", np.float16)])
def test_operands_that_lost_bits_fail(dtype, too_narrow):
    sample = next(nk.GemmSpec(40, 56, 1024, dtype=dtype)._samples(np.random.default_rng(0)))
    a, b = (sample.arguments[name] for name in "ab")
    assert judge(sample, a @ b).passed
    assert not judge(sample, a.astype(too_narrow).astype(a.dtype) @ b).passed


def test_an_int8_sum_that_is_off_by_one_fails():
    sample = next(nk.GemmSpec(40, 56, 1024, dtype="int8")._samples(np.random.default_rng(0)))
    result = sample.arguments["a"].astype(np.int32) @ sample.arguments["b"]
    assert judge(sample, result).passed
    assert judge(sample, result + 1).wrong == result.size


@pytest.mark.parametrize(("m", "n", "declared"), [(0, 9, "bf16[n]"), (7, 0, "fp32[m]")])
def test_an_empty_result_has_a_reference_whatever_its_inputs(m, n, declared):
    spec = nk.GemmSpec(m, n, 8, epilogue="acc + x", inputs={"x": declared})
    sample = next(spec._samples(np.random.default_rng(0)))
    assert spec._reference(sample)["out"].values.shape == (m, n)


def test_a_wrong_activation_a_lost_input_and_a_shifted_group_fail():
    fused = {"epilogue": "gelu(acc + bias)", "inputs": {"bias": "fp32[n]"}, "out_dtype": "fp32"}
    spec = nk.GroupedGemmSpec(90, 56, 64, groups=3, **fused)
    sample = next(spec._samples(np.random.default_rng(0), alpha=0.125))
    a, b, offsets, inputs = map(sample.arguments.get, ("a", "b", "offsets", "inputs"))

    def passes(cdf=lambda x: 1 + erf(x / 2**0.5), bias=inputs["bias"], ends=offsets):
        result = np.zeros((90, 56), np.float32)
        for weights, start, end in zip(b, [0, *ends], ends, strict=False):
            x = a[start:end].astype(np.float32) @ weights.astype(np.float32) / 8 + bias
            result[start:end] = x * cdf(x) / 2 if x.size else 0
        return judge(sample, result).passed

    assert passes()
    assert not passes(cdf=lambda x: 1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
    assert not passes(bias=0)
    assert not passes(ends=offsets - np.int32([0, 0, 1]))


def test_sampled_rows_reach_both_ends_and_every_part():
    rows = sample_rows(66_000, budget=1100)
    assert (rows[0], rows[-1]) == (0, 65_999)
    assert np.diff(rows).max() <= 120
