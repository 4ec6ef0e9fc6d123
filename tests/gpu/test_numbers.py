"""Values at the edges of a dtype's range, or of an operator's."""

import math

import ml_dtypes
import numpy as np
import pytest

import nvrtc_kernels as nk

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
INT32 = np.iinfo("int32")
PORTABLE = nk.GemmConfig(family="portable")


@pytest.mark.parametrize("place", [0, 70_000, -1])
@pytest.mark.parametrize("queries", [1, 128])
@pytest.mark.parametrize(
    ("dtype", "lead"),
    [(E4M3, 10), (E4M3, 13), (E4M3, 16), ("float16", 13), ("float16", 16), ("float16", 18)],
)
def test_many_small_weights_count_beside_a_large_one(dtype, lead, queries, place):
    q, k = np.zeros((1, 1, queries, 64), dtype), np.zeros((1, 1, 131_072, 64), dtype)
    q[..., 0], k[0, 0, place, 0] = 1, lead
    v = np.ones_like(k)
    v[0, 0, place, 1] = 0
    o = nk.attention(q, k, v, scale=1.0, out_dtype="fp32")
    rest = 131_071 / (131_071 + math.exp(lead))
    np.testing.assert_allclose(o[..., :2], np.broadcast_to([1, rest], (1, 1, queries, 2)), 0.02)


@pytest.mark.parametrize("precision", ["accurate", "fast"])
def test_the_last_channels_of_a_wide_fp8_head_count(precision):
    q, k, v = np.ones((3, 1, 1, 300, 256), E4M3)
    k[..., :128], k[..., 128:] = 16, 0.125  # each of the last is 2^-14 of the sum before it
    _, stats = nk.attention(q, k, v, precision=precision, return_stats=True)
    np.testing.assert_allclose(stats, 129 + math.log(300), atol=2e-3)


def test_fp8_scores_that_fall_without_end():
    q, k, v = np.ones((3, 1, 1, 4096, 64), E4M3)
    o, stats = nk.attention(q, k, v, score="-30 * j", return_stats=True)
    np.testing.assert_allclose(o.astype("float32"), 1, 2**-7)
    np.testing.assert_allclose(stats, 0, atol=2e-3)


@pytest.mark.parametrize("with_sink", [False, True])
@pytest.mark.parametrize("dtype", ["float32", BF16])
@pytest.mark.parametrize("split_kv", [None, 3, 1])
def test_a_row_whose_bias_is_all_the_least_float_is_the_mean(split_kv, dtype, with_sink):
    rng, least = np.random.default_rng(0), ml_dtypes.finfo(dtype).min
    q, k, v = (rng.standard_normal((1, 1, n, 64)).astype("float16") for n in (2, 5000, 5000))
    v[:, :, 4500:] += 8
    bias = np.zeros((2, 5000), dtype)
    bias[1] = least
    options = {"sinks": np.array([least], dtype)} if with_sink else {}
    o = nk.attention(q, k, v, bias=bias, config=nk.AttentionConfig(split_kv=split_kv), **options)
    mean = v[0, 0].sum(0, "float64") / (5000 + with_sink)
    np.testing.assert_allclose(o[0, 0, 1], mean, 2**-10)


def test_nan_scores_show_through_a_split():
    q, k = np.full((1, 1, 1, 64), np.nan, "float16"), np.ones((1, 1, 5000, 64), "float16")
    assert np.isnan(nk.attention(q, k, k)).all()


@pytest.mark.parametrize("queries", [4, 200])
def test_an_axis_of_one_broadcasts_under_b_and_h(queries):
    rng, doc = np.random.default_rng(0), np.arange(1000, dtype="int32")[None] // 100
    q, k, v = (rng.standard_normal((2, 4, n, 64)).astype("float16") for n in (queries, 1000, 1000))
    inputs = {"doc": doc, "t": rng.standard_normal((1, 1000), "float32")}
    whole = {name: x.repeat(4, 0) for name, x in inputs.items()}
    options = {"mask": "doc[b, i] == doc[b, j]", "score": "s + t[h, j]"}
    got, wanted = (nk.attention(q, k, v, inputs=each, **options) for each in (inputs, whole))
    np.testing.assert_array_equal(got, wanted)


def test_an_axis_of_one_broadcasts_under_g():
    a, bias = np.ones((3, 8, 8), "float16"), np.arange(8, dtype="float16")[None]
    options = {"epilogue": "acc + bias[g, n] + bias[g + 1, n]", "inputs": {"bias": bias}}
    assert (nk.gemm(a, a, **options) == 8 + bias).all()
    assert (nk.grouped_gemm(a[0], a, np.int32([2, 5, 8]), **options) == 8 + bias).all()


@pytest.mark.parametrize("offsets_kv", [None, [7, 50, 150]])
def test_tokens_before_the_first_offset_are_padding(offsets_kv):
    q, k, v = np.random.default_rng(0).standard_normal((3, 170, 2, 64)).astype("float16")
    cuts_q, cuts_kv = np.int32([40, 100, 160]), np.int32(offsets_kv or [40, 100, 160])
    q[:40] = k[: cuts_kv[0]] = v[: cuts_kv[0]] = np.nan
    o, stats = nk.attention_varlen(q, k, v, cuts_q, offsets_kv and cuts_kv, return_stats=True)
    rest = q[40:], k[cuts_kv[0] :], v[cuts_kv[0] :], cuts_q - 40, cuts_kv - cuts_kv[0]
    np.testing.assert_array_equal(o[40:], nk.attention_varlen(*rest))
    assert not o[:40].any()
    assert (stats[:, :40] == -np.inf).all()


@pytest.mark.parametrize("kind", [{"mask_tensor": True}, {"score": "s + t[j]"}], ids=str)
def test_a_bias_combines_with_other_reads_at_the_largest_head(kind):
    inputs = {"t": "fp32[:]"} if "score" in kind else {}
    extents = {"batch": 1, "heads": 2, "seq_q": 304, "seq_kv": 304}
    report = nk.check(nk.AttentionSpec(256, bias="bf16", inputs=inputs, **kind, **extents))
    assert report, str(report)


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"config": PORTABLE}], ids=str)
@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize("depth", [131_071, 131_072, 400_000])
def test_int8_sums_past_int32(depth, rows, options):
    a, b = np.full((rows, depth), -128, "int8"), np.full((8, depth), -128, "int8")
    b[1], b[2, depth // 2 :] = 127, 127
    exact = np.broadcast_to(b.sum(1, "int64") * -128, (rows, 8))
    np.testing.assert_array_equal(nk.gemm(a, b.T, **options), exact.clip(INT32.min, INT32.max))
    np.testing.assert_array_equal(nk.gemm(a, b.T, epilogue="acc // 8", **options), exact // 8)
    np.testing.assert_allclose(nk.gemm(a, b.T, out_dtype="fp32", **options), exact, 2**-23)


@pytest.mark.parametrize(
    "text",
    ["acc * 100", "acc * 100 // 1000", "-acc * acc * acc * acc * acc", "acc ** 3", "acc + big"],
)
def test_an_integer_epilogue_gives_the_true_value_saturated(text):
    a, b = np.full((70, 4096), -128, "int8"), np.repeat(np.int8([[-128], [127], [1], [0]]), 4096, 1)
    values = [eval(text, {"acc": -128 * 4096 * int(x), "big": INT32.max}) for x in b[:, 0]]
    wanted = [min(max(each, INT32.min), INT32.max) for each in values]
    assert nk.gemm(a, b.T, epilogue=text, inputs={"big": INT32.max}).tolist() == [wanted] * 70


def test_integers_in_a_mask_do_not_wrap():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 300, 64)).astype("float16")
    o = nk.attention(q, k, v, mask="j <= i + far", inputs={"far": INT32.max})
    np.testing.assert_array_equal(
        o, nk.attention(q, k, v, mask="j <= i + far", inputs={"far": 300})
    )


@pytest.mark.parametrize(
    "config",
    [
        None,
        PORTABLE,
        nk.GemmConfig(split_k=2),
        pytest.param(
            nk.GemmConfig(family="collective"), marks=[pytest.mark.hopper, pytest.mark.slow]
        ),
    ],
    ids=["default", "portable", "split", "collective"],
)
@pytest.mark.parametrize("rows", [8, 200])
def test_an_alpha_of_zero_leaves_the_product_out(rows, config):
    a, b = np.full((rows, 256), np.nan, "float16"), np.full((136, 256), np.inf, "float16")
    c = np.random.default_rng(0).standard_normal((rows, 136)).astype("float16")
    np.testing.assert_array_equal(nk.gemm(a, b.T, c, alpha=0, beta=2, config=config), 2 * c)
    assert not nk.gemm(a, b.T, alpha=0, config=config).any()
    assert np.isnan(nk.gemm(a, b.T, c, beta=2, config=config)).all()


@pytest.mark.parametrize("dtype", ["float64", "float32", E4M3])
def test_an_alpha_of_zero_in_other_dtypes_and_groups(dtype):
    a = np.full((40, 64), np.nan, dtype)
    assert not nk.gemm(a, a.T, alpha=0).any()
    assert not nk.grouped_gemm(a, a.T[None], np.int32([40]), alpha=0).any()


@pytest.mark.parametrize("narrow", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", ["float16", BF16, "float32"])
def test_dequantising_saturates(dtype, narrow):
    x = np.full((2, 32), ml_dtypes.finfo(dtype).max, dtype)
    x[1] *= -1
    np.testing.assert_array_equal(nk.dequantize(nk.quantize(x, narrow, block=(1, 32)), x.dtype), x)


def test_dequantising_keeps_what_is_not_finite():
    data = np.array([[np.inf, -np.inf, np.nan, 1]] * 2).astype(ml_dtypes.float8_e5m2)
    result = nk.dequantize(nk.Scaled(data, np.float32([[2], [np.inf]])), "fp16")
    np.testing.assert_array_equal(result, [[np.inf, -np.inf, np.nan, x] for x in (2, np.inf)])


def test_the_sign_of_a_zero_reaches_the_kernel():
    a = np.ones((8, 8), "float16")
    for s in (0.0, -0.0, 0.0, np.float32(-0.0)):
        result = nk.gemm(a, a, epilogue="acc / s", inputs={"s": s})
        assert (result == math.copysign(math.inf, s)).all()
