"""Bad input gets a typed error that names the cause, before any GPU is looked for."""

import ml_dtypes
import numpy as np
import pytest

import nvrtc_kernels as nk


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


A, B, SQUARE = zeros(4, 8), zeros(8, 6), zeros(8, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"b": zeros(6, 8)}, nk.SpecError, r"\(4, 8\).*\(6, 8\).*transpose"),
        ({"a": zeros()}, nk.SpecError, "at least one axis"),
        ({"a": zeros(2, 4, 8), "b": zeros(3, 8, 6)}, nk.SpecError, "do not broadcast"),
        ({"b": B.astype(ml_dtypes.bfloat16)}, nk.SpecError, "a is fp16 and b is bf16"),
        ({"a": A.astype("complex64")}, nk.SpecError, "dtype of a is 'complex64'"),
        ({"a": A.astype(bool), "b": B.astype(bool)}, nk.UnsupportedError, "bool"),
        ({"a": [[1.0]]}, nk.SpecError, "a is a list"),
        ({"b": None}, nk.SpecError, "b is a NoneType"),
        ({"c": zeros(5, 6)}, nk.SpecError, r"c has shape \(5, 6\)"),
        ({"c": zeros(4, 6, dtype="float32")}, nk.SpecError, "c is fp32"),
        ({"out": zeros(6, 4)}, nk.SpecError, r"out is fp16 of shape \(6, 4\)"),
        ({"out": zeros(4, 6), "out_dtype": "fp32"}, nk.SpecError, "Make it fp32"),
        ({"out_dtype": "fp33"}, nk.SpecError, "Did you mean 'fp32'"),
        ({"out": np.ndarray((4, 6), "float16", zeros(9), 0, (2, 2))}, nk.SpecError, "itself"),
        ({"out": np.frombuffer(bytes(48), "float16").reshape(4, 6)}, nk.SpecError, "read-only"),
        ({"a": SQUARE, "b": zeros(8, 8), "out": SQUARE}, nk.SpecError, "out overlaps a"),
        ({"c": SQUARE[1:5, :6], "out": SQUARE[:4, :6]}, nk.SpecError, "very same view"),
        ({"alpha": "2"}, nk.SpecError, "alpha is a str"),
        ({"alpha": 1e39}, nk.SpecError, "fits fp32"),
        ({"beta": 1j}, nk.SpecError, "beta is 1j"),
        ({"config": (128, 128, 64)}, nk.SpecError, "or a GemmConfig"),
        ({"stream": "default"}, nk.SpecError, "stream is 'default'"),
    ],
)
def test_gemm_refuses(arguments, error, words):
    with pytest.raises(error, match=words):
        nk.gemm(**{"a": A, "b": B, **arguments})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"m": range(5, 9)}, "m = 4, but the spec has 5..8"),
        ({"batch": 2}, "batch = 1"),
        ({"dtype": "bf16"}, "dtype is fp16, but the spec's is bf16"),
        ({"layout_b": "col"}, "Set layout_b='row'"),
    ],
)
def test_a_plan_refuses_a_call_outside_its_spec(fields, words):
    plan = nk.Plan(nk.GemmSpec(**{"dtype": "fp16", "layout_b": "row", **fields}))
    with pytest.raises(nk.SpecError, match=words):
        plan(A, B)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tile": (128, 256, 64), "stages": 5}, "Use at most 4"),
        ({"tile": (192, 192, 128)}, "cannot hold two"),
        ({"tile": (100, 256, 64)}, "no kernel"),
        ({"tile": (128, 256)}, "tuple of 3"),
        ({"cluster": (3, 1)}, "no kernel"),
        ({"cluster": (2, 1, 2)}, "third number is at most 1"),
        ({"tile": (64, 16, 64), "cluster": (1, 1, 8)}, "at most 4"),
        ({"tile": (64, 16, 64), "cluster": (1, 1, 2), "split_k": 3}, "at most 1"),
        ({"family": "portable", "cluster": (1, 1, 2)}, "at most 1"),
        ({"tile": (64, 204, 64)}, "multiple of 8 above 32"),
        ({"cluster": (4, 4)}, "no kernel"),
        ({"tile": (64, 128, 128), "turned": True}, "has no swap-AB"),
        ({"tile": (64, 16, 64), "turned": True}, "turned is True"),
        ({"family": "portable", "turned": True}, "turned is True"),
        ({"turned": "yes"}, "True or False"),
        ({"stages": 1}, "2 or more"),
        ({"family": "hoper"}, "Did you mean 'hopper'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_before_compiling(fields, words):
    compiles = nk.stats().compiles
    with pytest.raises(nk.SpecError, match=words):
        nk.build(nk.GemmSpec(), "sm_90a", nk.GemmConfig(**fields))
    assert nk.stats().compiles == compiles


def test_an_unknown_target_is_refused():
    with pytest.raises(nk.SpecError, match="target is 'hopper'"):
        nk.build(nk.GemmSpec(), "hopper")
