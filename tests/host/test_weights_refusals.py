"""NumPy operands are checked before the GPU is looked for."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.ops.weights import reference, samples
from tests.host.test_scaled_refusals import refused
from tests.support.weight_calls import scheme_of

X = np.zeros((5, 256), np.float16)


def checkpoint(name, shape=(16, 256)):
    fields = samples.random_fields(np.random.default_rng(0), scheme_of({"weights": name}), shape, 2)
    return reference.to_checkpoint(name, fields)


def packed(shape=(16, 256), **kind):
    scheme = scheme_of({"weights": "int4"} | kind)
    return samples.random_weights(np.random.default_rng(0), scheme, shape, 2)


def ints(*shape):
    return np.zeros(shape, np.int32)


def halves(*shape):
    return np.ones(shape, np.float16)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("int4", {"data": ints(16, 32).astype(np.uint8)}, "data is uint8, but in int4 it is int32"),
        ("int4", {"data": ints(32)}, "Give each two axes or more"),
        (
            "int4",
            {"data": ints(12, 32), "scale": halves(12, 2)},
            "N = 12. Pad them to a multiple of 8",
        ),
        ("int4", {"scale": halves(2, 16)}, "Give (16, K / group)"),
        ("int4", {"scale": halves(16, 3)}, "holds weights of (16, 256)"),
        (
            "int4",
            {"scale": halves(16, 16)},
            "The group size is 16, but int4 has 32 or 64 or 128 or K = 256",
        ),
        ("int4", {"zero": ints(16, 2)}, "zero has shape (16, 2)"),
        ("int4", {"global_scale": 1.0}, "global_scale is given, but int4 weights have none"),
        ("int8", {"zero": ints(2, 2)}, "zero is given, but int8 weights have none"),
        ("gptq", {"zero": None}, "Give zero, the checkpoint's qzeros"),
        ("gptq", {"data": ints(256, 2)}, "gptq data of shape (256, 2) holds weights of (2, 2048)"),
        ("awq", {"data": ints(32, 16)}, "awq data of shape (32, 16) holds weights of (128, 32)"),
        ("gptq", {"order": np.arange(256)}, "each group, from 0 to 1, for exactly 128 columns"),
        ("gptq", {"order": ints(128)}, "order has shape (128,)"),
        ("gptq", {"order": halves(256)}, "order is fp16"),
        ("mxfp4", {"scale": halves(16, 8)}, "scale is fp16, but in mxfp4 it is e8m0 or uint8"),
        ("mxfp4", {"order": ints(256)}, "order is given, but mxfp4 weights have none"),
        ("nvfp4", {"global_scale": None}, "Give it, even if it is 1"),
        ("nvfp4", {"global_scale": np.ones(16, np.float32)}, "one number, or one for each matrix"),
    ],
)
def test_tensors_that_do_not_fit_their_format(name, changes, words):
    with refused(words):
        nk.pack_weights(name, **checkpoint(name) | changes)


@pytest.mark.parametrize(
    ("w", "name", "group", "words"),
    [
        (halves(16, 256), "nf4", None, "format is 'nf4'"),
        (halves(256), "int4", None, "Give (..., N, K)"),
        (ints(16, 256), "int4", None, "int32"),
        (halves(20, 256), "int4", None, "N = 20"),
        (halves(16, 80), "int4", None, "K = 80, which is not a multiple of 32"),
        (halves(16, 2880), "int4", 128, "K = 2880, which is not a multiple of 128"),
        (halves(16, 256), "mxfp4", 128, "The group size is 128, but mxfp4 has 32"),
    ],
)
def test_weights_that_cannot_be_quantised(w, name, group, words):
    with refused(words, nk.Error):
        nk.quantize_weights(w, name, group=group)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (X, packed(), "(16, 256)"),
        (X.astype(np.float32), packed().mT, "Give a in fp16 or bf16"),
        (X.astype(ml_dtypes.float8_e4m3fn), packed().mT, "Give a in fp16 or bf16"),
        (X, (packed().mT, packed(group_size=64).mT), "Pack the two alike"),
        (X, (packed().mT, halves(256, 16)), "Pack the two alike"),
        (X, (halves(256, 16), packed().mT), "Pack the two alike"),
        (packed(), X.T, "a is a PackedWeights"),
    ],
    ids=range(7),
)
def test_gemms_that_cannot_take_them(a, b, words):
    with refused(words, nk.Error):
        nk.gemm(a, b, epilogue="acc0 * acc1" if type(b) is tuple else None)


@pytest.mark.parametrize(
    ("fields", "config", "words"),
    [
        ({"group_size": 64}, {}, "group_size is set, but weights is not"),
        ({"weights": "nvfp4", "group_size": 32}, {}, "for nvfp4 weights it is 16"),
        ({"weights": "mxfp4", "ordered": True}, {}, "ordered is True"),
        ({"weights": "int4", "dtype_b": "e4m3"}, {}, "no dtype_b"),
        (
            {"weights": "int4"},
            {"dequantize": "on_load", "tile": (128, 48, 128)},
            "no kernel that converts",
        ),
        ({"weights": "int4"}, {"dequantize": "on_load", "stages": 99}, "too small for 99 stages"),
        ({"weights": "int4", "layout_b": "row"}, {"dequantize": "on_load"}, "column-major"),
    ],
    ids=str,
)
def test_specs_and_configs_with_no_kernel(fields, config, words):
    with refused(words, nk.Error):
        nk.notes(nk.GemmSpec(**fields), nk.GemmConfig(**config), "sm_90a")


def test_the_private_layout_is_never_saved():
    with refused("Save what unpack() gives", nk.UnsupportedError):
        pickle.dumps(packed())
