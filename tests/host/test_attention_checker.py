"""The reference must follow the definition, and the checker must fail each kind of wrong result."""

import math

import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import E4M3, parse_dtype
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.ops.attention.reference import attention_reference
from nvrtc_kernels.ops.quantize.reference import values_of
from nvrtc_kernels.testbed.compare import compare

KINDS = [{"dtype": "fp16"}, {}, {"out_dtype": "fp32"}, {"dtype_kv": "e4m3"}]
KINDS += [{"dtype": "e4m3"}, {"dtype": "e5m2"}, {"dtype": "e4m3", "mx": True}]


@pytest.fixture(params=KINDS, ids=str)
def sample(request):
    extents = {"batch": 1, "heads": 1, "seq_q": 1024, "seq_kv": 1024}
    spec = nk.AttentionSpec(64, causal=True, **request.param, **extents)
    return next(spec._samples(np.random.default_rng(0)))


def as_a_kernel_would(sample, diagonal=0, dropped=slice(0)):
    q, k, v = (values_of(sample.arguments[name]).astype(np.float32) for name in "qkv")
    v[:, :, dropped] = 0
    scores = np.where(np.tri(1024, k=diagonal, dtype=bool), q @ k.mT / 8, -np.inf)
    weights = np.exp(scores)
    operands = sample.spec._variants(HOPPER, None)[0].traits.operands
    dtype = E4M3 if operands.is_fp8 else operands.dtype
    # In FP8, against the largest weight so far, a tile at a time.
    tops = np.maximum.accumulate(weights.reshape(1024, -1, 128).max(-1), -1).repeat(128, -1)
    unit = tops / 256 if operands.is_fp8 else 1
    rounded = (weights / unit).astype(dtype.numpy).astype(np.float32) * unit
    o = rounded @ v / weights.sum(-1, keepdims=True)
    return o.astype(parse_dtype(sample.spec.out_dtype).numpy), np.log(weights.sum(-1))


def verdicts(sample, o, stats):
    references = sample.spec._reference(sample)
    return [compare(name, x, references[name]).passed for name, x in (("out", o), ("stats", stats))]


def test_an_honest_result_passes(sample):
    assert verdicts(sample, *as_a_kernel_would(sample)) == [True, True]


@pytest.mark.parametrize("tile", [32, 64, 128])
def test_one_pass_fp8_rounding_passes_where_few_keys_hold_the_weight(tile):
    rng = np.random.default_rng(tile)
    q, k, v = (rng.standard_normal((1, 1, n, 64)).astype(E4M3.numpy) for n in (16_384, 256, 256))
    weights = np.exp(5 / 8 * q[0, 0].astype(float) @ k[0, 0].astype(float).T)
    tops = np.maximum.accumulate(weights.reshape(len(weights), -1, tile).max(-1), -1)
    unit = tops.repeat(tile, -1) / 256
    rounded = (weights / unit).astype(E4M3.numpy).astype(float) * unit
    o = rounded @ v[0, 0].astype(float) / weights.sum(-1, keepdims=True)
    reference = attention_reference(np.dtype("float32"), q, k, v, scale=5 / 8)["out"]
    assert compare("out", o, reference).passed
    assert not compare("out", 1.08 * o, reference).passed


def test_one_wrong_element_or_all_zeros_fail(sample):
    o, stats = as_a_kernel_would(sample)
    assert verdicts(sample, 0 * o, 0 * stats) == [False, False]
    o[0, 0, 1000, 3] += abs(o[0, 0, 1000]).max() / 8
    stats[0, 0, 1000] += 0.02
    assert verdicts(sample, o, stats) == [False, False]


def test_a_dropped_tile_of_v_fails(sample):
    assert verdicts(sample, *as_a_kernel_would(sample, dropped=slice(896, 912))) == [False, True]


def test_a_mask_that_is_off_by_one_fails(sample):
    assert verdicts(sample, *as_a_kernel_would(sample, diagonal=1)) == [False, False]


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_the_reference_follows_the_definition(align):
    extents = {"batch": 2, "heads": 4, "heads_k": 2, "heads_v": 1, "seq_q": 9, "seq_kv": 14}
    spec = nk.AttentionSpec(8, window=True, bias="fp32", **extents)
    rng = np.random.default_rng(1)
    sample = next(spec._samples(rng, scale=-0.3, align=align, left=3, right=1, padded=True))
    given, references = sample.arguments, spec._reference(sample)
    q, k, v = (given[name].astype(float) for name in "qkv")
    for row, (b, h, i) in enumerate(np.ndindex(2, 4, 9)):
        len_q, len_kv, start = (given[x][b] for x in ("seq_len_q", "seq_len_kv", "start_kv"))
        centre = i + (len_kv - len_q if align == "bottom_right" else 0)
        keys = [j for j in range(start, len_kv) if i < len_q and centre - 3 <= j <= centre + 1]
        scores = {j: -0.3 * q[b, h, i] @ k[b, h // 2, j] + given["bias"][0, h, i, j] for j in keys}
        stats = math.log(sum(map(math.exp, scores.values()))) if keys else -math.inf
        o = sum(math.exp(s - stats) * v[b, 0, j] for j, s in scores.items())
        assert references["stats"].values[row] == pytest.approx(stats)
        np.testing.assert_allclose(references["out"].values[row], o, atol=1e-12)


def test_modifiers_apply_in_their_order():
    fields = {"softcap": True, "bias": "fp32", "alibi_slopes": "fp32", "sinks": "fp32"}
    fields |= {"score": "s * gain", "mask": "(i + j + h) % 3", "inputs": {"gain": "fp32[j]"}}
    spec = nk.AttentionSpec(8, batch=1, heads=2, heads_k=2, heads_v=2, seq_q=5, seq_kv=9, **fields)
    sample = next(spec._samples(np.random.default_rng(0), scale=1, align="bottom_right"))
    given, (h, i, j) = sample.arguments, np.indices((2, 5, 9))
    q, k, v = (given[name][0].astype(float) for name in "qkv")
    scores = given["softcap"] * np.tanh(q @ k.mT / given["softcap"]) * given["inputs"]["gain"]
    scores += given["bias"][0] - given["alibi_slopes"][h] * abs(i + 4 - j)
    weights = np.exp(scores) * ((i + j + h) % 3 > 0)
    totals = weights.sum(-1) + np.exp(given["sinks"])[:, None]
    references = spec._reference(sample)
    np.testing.assert_allclose(references["stats"].values, np.log(totals).ravel(), atol=1e-5)
    expected = weights @ v / totals[..., None]
    np.testing.assert_allclose(references["out"].values, expected.reshape(10, 8), atol=1e-5)
