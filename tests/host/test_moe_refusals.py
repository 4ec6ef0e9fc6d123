"""NumPy operands are checked before the GPU is looked for."""

import ml_dtypes
import numpy as np
import pytest

import nvrtc_kernels as nk
from tests.host.test_scaled_refusals import refused
from tests.host.test_weights_refusals import halves, ints, packed

FP8 = np.zeros((4, 256, 192), ml_dtypes.float8_e4m3fn)
W = halves(4, 256, 96)
GIVEN = {"x": halves(5, 256), "experts": ints(5, 2), "weights": halves(5, 2)}
GIVEN |= {"w_in": (W, W), "w_out": W.mT}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"x": halves(1, 5, 256)}, "with any batch axes flattened into T"),
        ({"weights": halves(5, 3)}, "weights has (5, 3). Give (T, H), (T, top) and (T, top)"),
        ({"experts": halves(5, 2)}, "experts is fp16 and weights is fp16"),
        ({"x": np.zeros((5, 256), np.float32)}, "x is fp32, which has no kernel"),
        ({"w_out": W}, "w_out has shape (4, 256, 96). Give (E, I, 256). Did you mean its .mT?"),
        ({"w_in": (W.mT, W.mT)}, "Give (4, 256, 96). Did you mean its .mT?"),
        ({"w_in": (W, W[:3])}, "w_in has shape (3, 256, 96)"),
        ({"w_in": (W, W, W)}, "w_in holds 3. Give one array, or a pair"),
        ({"w_in": halves(4, 256, 192)}, "If it holds a pair, set fused"),
        ({"w_in": W}, "Give an epilogue in acc, such as 'gelu(acc)', or a pair"),
        ({"epilogue": "gelu(acc)"}, "w_in holds a pair, and the epilogue is 'gelu(acc)'"),
        ({"fused": "concatenated"}, "but w_in is a pair"),
        ({"w_in": halves(4, 256, 192), "fused": "concat"}, "Did you mean 'concatenated'"),
        ({"w_in": packed((4, 192, 256)).mT, "fused": "interleaved"}, "but w_in is packed"),
        ({"w_in": (packed((4, 96, 256)).mT, W)}, "w_in is a pair, whose matrices differ"),
        (
            {
                "w_in": nk.Scaled(FP8, np.ones((4, 2, 2), np.float32), (128, 128)),
                "fused": "concatenated",
            },
            "which do not split between its halves",
        ),
        ({"w_out": W.mT.astype(np.float32)}, "w_out is a grouped GEMM's b, and that refuses it"),
        ({"x": nk.Scaled(FP8[0, :5], np.float32(1))}, "x is a Scaled, which has no kernel"),
        ({"out_bias": halves(256)}, "out_bias has shape (256,). Give (4, 256)"),
        ({"epilogue": "acc0, acc1"}, "Give one value for each element"),
        ({"epilogue": "acc0 * m"}, "An expert's rows have no number"),
        ({"epilogue": "acc0 + b", "inputs": {"b": halves(4, 96)}}, "Reshape it, or index it"),
        ({"epilogue": "acc0 + b[g, n]", "inputs": {"b": halves(3, 96)}}, "but g takes 4 values"),
        ({"w_in": (halves(1025, 256, 0),) * 2, "w_out": halves(1025, 0, 256)}, "and 1,024"),
        ({"out": halves(5, 255)}, "Make it fp16 of shape (5, 256)"),
        ({"out": GIVEN["x"]}, "out overlaps x"),
        ({"out": (None, halves(2, 10, 96))}, "Set return_preactivations=True"),
    ],
)
def test_a_bad_call(changes, words):
    with refused(words, nk.Error):
        nk.moe(**GIVEN | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dy": halves(5, 96)}, "dy is fp16 of shape (5, 96). Give fp16 of shape (5, 256)"),
        ({"preactivations": halves(1, 10, 96)}, "Give fp16 of shape (2, 10, 96)"),
        ({"wrt": "x,out_bias"}, "wrt names 'out_bias', which is not a float tensor"),
        ({"wrt": "weigths"}, "Did you mean 'weights'"),
        ({"w_out": packed((4, 256, 96), group_size=32).mT}, "w_out has 8 bits or fewer"),
        ({"out": (None,) * 4}, "out holds 4, but the call returns 5"),
        (
            {"epilogue": "acc0 + b[g, n]", "inputs": {"b": halves(4, 99)}, "wrt": "b"},
            "For a gradient, give (4, 96)",
        ),
    ],
)
def test_a_bad_backward_call(changes, words):
    with refused(words, nk.Error):
        nk.moe_backward(**{"dy": GIVEN["x"], "preactivations": halves(2, 10, 96)} | GIVEN | changes)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"w_in": "int4"}, "w_in is 'int4'. Give a dict of a GEMM's fields"),
        ({"w_out": {"weight": "int4"}}, "w_out has no key 'weight'. Did you mean 'weights'"),
        ({"w_in": {"weights": "mxfp4", "group_size": 64}}, "group_size is 64"),
        ({"w_in": {"weights": "int4"}, "fused": "interleaved"}, "packed weights come as a pair"),
        ({"fused": "interleaved", "epilogue": "acc"}, "Use acc0 and acc1"),
        ({"epilogue": "acc * s", "inputs": {"s": "bf16[m]"}}, "inputs['s'] is declared as"),
    ],
)
def test_a_bad_spec(fields, words):
    with refused(words):
        nk.MoeSpec(**fields)
