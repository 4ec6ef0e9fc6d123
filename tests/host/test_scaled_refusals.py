"""NumPy operands are checked before the GPU is looked for."""

import re

import ml_dtypes
import numpy as np
import pytest

import nvrtc_kernels as nk

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
A, B, QKV = np.zeros((200, 300), E4M3), np.zeros((300, 140), E4M3), np.zeros((2, 3, 200, 64), E4M3)


def scaled(data, shape, block=None, layout="plain", dtype=None):
    dtype = dtype or (np.uint8 if block and 32 in block else np.float32)
    return nk.Scaled(data, np.ones(shape, dtype), block, layout)


def refused(words, kind=nk.SpecError):
    return pytest.raises(kind, match=re.escape(words))


@pytest.mark.parametrize(
    ("a", "words"),
    [
        (scaled(A, (200, 2), (1, 128)), "a.scale has shape (200, 2), but a has shape (200, 300)"),
        (scaled(A, (3, 200), (1, 128)), "Give (200, 3)"),
        (scaled(A, (2, 200, 3), (1, 128)), "Give (200, 3)"),
        (scaled(A, (200,)), "does not broadcast to a's (200, 300). Give (200, 1)"),
        (scaled(A, (2000,), (1, 32), "128x4"), "holds 2,000 bytes"),
        (scaled(A, (200, 10), (1, 32), "128x4"), "give 3,072"),
        (scaled(A, (200, 10), (1, 32), dtype=np.float32), "give e8m0 or uint8"),
        (scaled(A, (), dtype=np.float64), "a.scale is fp64. Give fp32"),
        (scaled(A, (7, 300), (32, 1)), "a has a scale per 32x1, which is along the wrong axis"),
        (scaled(A, (300,)), "a has a scale per column"),
        (scaled(A.astype(BF16), ()), "a is a Scaled of bf16 data"),
        (nk.Scaled(A, np.broadcast_to(np.uint8(1), 3072), (1, 32), "128x4"), "not a dense run"),
        (nk.Scaled(A, 0.5), "a.scale is a float"),
    ],
)
def test_a_scale_that_does_not_fit(a, words):
    with refused(words):
        nk.gemm(a, B)


def test_weights_that_were_not_transposed():
    with refused("pass the Scaled's .mT"):
        nk.gemm(A, scaled(B, (300, 2), (1, 128)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"b": B.astype(BF16)}, "Quantise both, or give a in fp16 or bf16"),
        ({"a": scaled(A, (200, 10), (1, 32))}, "only one is MXFP8"),
        ({"a": scaled(A, A.shape)}, "a scale for every element"),
        ({"out": scaled(np.zeros((200, 140), E4M3), (200, 2), (1, 128))}, "out has a scale per"),
    ],
)
def test_gemms_with_no_kernel(arguments, words):
    with refused(words, nk.UnsupportedError):
        nk.gemm(**{"a": A, "b": B, **arguments})


@pytest.mark.parametrize(
    ("fields", "config", "words"),
    [
        ({"scale_a": "row"}, nk.GemmConfig(tile=(128, 128, 64)), "Use K in [128]"),
        ({}, nk.GemmConfig(dequantize="ahead"), "Leave it out"),
        ({"scale_a": "1x128"}, nk.GemmConfig(family="collective"), "one scale for each operand"),
        ({"scale_a": "row"}, nk.GemmConfig(family="collective"), "one scale for each operand"),
        ({}, nk.GemmConfig(schedule="tma"), "only the fast FP8 sum"),
    ],
)
def test_configs_that_do_not_fit(fields, config, words):
    with refused(words, nk.Error):
        nk.notes(nk.GemmSpec(dtype="e4m3", **fields), config, "sm_90a")


def test_a_plan_holds_its_operands_to_its_scales():
    with refused("The call's scale_a is row, but the spec's is tensor"):
        nk.Plan(nk.GemmSpec(dtype="e4m3", layout_b="row", scale_a="tensor"))(scaled(A, (200, 1)), B)
    with refused("The call's mx is False"):
        nk.Plan(nk.AttentionSpec(64, dtype="e4m3", mx=True))(QKV, QKV, QKV)


MX_QK, MX_V = scaled(QKV, (2, 3, 200, 2), (1, 32)), scaled(QKV, (2, 3, 7, 64), (32, 1))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"v": MX_QK}, "or per 32x1 block"),
        ({"k": MX_V}, "or per 1x32 block"),
        ({"v": QKV}, "q is MXFP8 and v is other FP8"),
        ({"v": scaled(QKV, (2, 3, 7, 64), (32, 1), "128x4")}, "give 6,144"),
        ({"q": scaled(QKV, (200, 1))}, "per head in the shape (3, 1, 1)"),
        ({"q": scaled(QKV, (3,))}, "does not broadcast"),
        ({"q": QKV.astype(np.float16)}, "Cast q to bf16"),
        ({"k": QKV.astype(BF16)}, "k is bf16 and v is e4m3"),
        ({"out": scaled(QKV.astype(BF16), ())}, "out is a Scaled of bf16 data"),
        ({"return_amax": True, "out": QKV.astype(BF16)}, "Give (o, amax)"),
        ({"return_amax": True, "out": (None, np.zeros(2, np.float32))}, "fp32 of shape ()"),
        ({"precision": "quick"}, "precision is 'quick'"),
    ],
)
def test_attention(arguments, words):
    with refused(words, nk.Error):
        nk.attention(**{"q": MX_QK, "k": MX_QK, "v": MX_V, **arguments})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"block": (1, 64)}, "block is (1, 64). Use one of (1, 32)"),
        ({"block": 32}, "block is 32"),
        ({"block": (1, 32), "per": "row"}, "Give only one"),
        ({"block": (1, 128), "layout": "128x4"}, "Use that layout with (1, 32) or (32, 1)"),
        ({"block": (1, 32), "scale_dtype": "fp32"}, "give e8m0 or uint8"),
        ({"per": "rows"}, "Did you mean 'row'?"),
        ({"per": "head"}, "Give (..., H, S, D)"),
        ({"dtype": "int8"}, "Use e4m3 or e5m2"),
        ({"out": A.copy()}, "out is not a Scaled"),
        ({"per": "row", "out": scaled(A.copy(), (1, 300))}, "fp32 of shape (200, 1)"),
        ({"x": np.zeros(5, BF16)}, "needs two axes or more"),
    ],
)
def test_quantize(arguments, words):
    with refused(words, nk.Error):
        nk.quantize(**{"x": A.astype(BF16), **arguments})


def test_dequantize_takes_only_a_scaled():
    with refused("scaled is a ndarray"):
        nk.dequantize(A)


def test_a_result_may_not_overlap_a_scale():
    out = np.zeros((200, 140), np.float32)
    with refused("out overlaps a.scale"):
        nk.gemm(nk.Scaled(A, out[:, :1]), B, out=out)
