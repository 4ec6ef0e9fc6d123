"""GEMM calls on small integers, with vectors as operands or a batch that shares its weights."""

import numpy as np
from ml_dtypes import float8_e4m3fn

import nvrtc_kernels as nk

K, N = 256, 24
VECTORS = [((K,), (K, N)), ((5, K), (K,)), ((K,), (K,)), ((K,), (3, K, N)), ((2, 5, K), (K,))]
FOLDED = [
    *("plain", "c", "bias", "residual", "row scales", "block scales", "a pair"),
    *("a scale for each matrix", "the row's index", "a bias for each matrix", "own weights"),
]


def integers(rng, *shape, dtype=np.float16):
    return rng.integers(-2, 3, shape).astype(dtype)


def vector_call(shape_a, shape_b):
    rng = np.random.default_rng(0)
    a, b = integers(rng, *shape_a), integers(rng, *shape_b)
    product = np.asarray(a.astype(float) @ b.astype(float))
    c, gain = integers(rng, *product.shape), integers(rng, *product.shape[-1:])
    options = {"epilogue": "acc * gain", "inputs": {"gain": gain}}
    return {"a": a, "b": b, "c": c, **options}, (product + c) * gain


def folded_call(kind, rows):
    """Its arguments, its result, and whether it should fold."""
    rng = np.random.default_rng(0)
    a, b, other = integers(rng, *rows, K), integers(rng, N, K).T, integers(rng, N, K).T
    product, whole = a.astype(float) @ b.astype(float), integers(rng, *rows, N)
    per_matrix = np.arange(1, whole[..., 0, 0].size + 1).reshape(*rows[:-1], 1, 1)
    a8, b8 = a.astype(float8_e4m3fn), b.astype(float8_e4m3fn)

    def added(x):
        return {"epilogue": "acc + x", "inputs": {"x": x}}, product + x

    def scaled(scale, block=None):
        values = a * (scale.repeat(128, -1) if block else scale) @ b.astype(float)
        return {"a": nk.Scaled(a8, scale.astype("f4"), block), "b": b8}, values

    calls = {
        "plain": ({}, product),
        "c": ({"c": whole.astype("f4")}, product + whole),
        "bias": added(integers(rng, N)),
        "residual": added(whole),
        "row scales": scaled(rng.integers(1, 4, (*rows, 1))),
        "block scales": scaled(rng.integers(1, 4, (*rows, 2)), (1, 128)),
        "a pair": ({"b": (b, other), "epilogue": "acc0 - acc1"}, product - a @ other.astype(float)),
        "the row's index": ({"epilogue": "acc + m"}, product + np.arange(rows[-1])[:, None]),
        "a bias for each matrix": added((per_matrix * integers(rng, N)).astype("f2")),
        "a scale for each matrix": scaled(per_matrix),
        "own weights": ({"b": (b * (per_matrix % 2)).astype("f2")}, product * (per_matrix % 2)),
    }
    options, expected = calls[kind]
    folds = FOLDED.index(kind) < 7 or (kind.endswith("for each matrix") and rows[-1] == 1)
    return {"a": a, "b": b, "out_dtype": "fp32"} | options, expected, folds
