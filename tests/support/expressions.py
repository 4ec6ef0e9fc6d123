"""Trees over 256 points, each beside its value written out in NumPy."""

import math

import numpy as np

from nvrtc_kernels.core.dtypes import FP16
from nvrtc_kernels.core.expressions.cpp import to_cpp
from nvrtc_kernels.core.expressions.tree import Element, Kind, Variable, apply

TABLE = np.arange(1, 16, dtype="float16").reshape(3, 5)

i, j = np.arange(256) // 16 - 8, np.arange(256) % 16 - 8
x, y = i * 0.75, j * 0.5
M, N = (Variable(name, Kind.INT) for name in "ij")
X, Y = (Variable(name, Kind.FLOAT) for name in "xy")
LESS, ODD = apply("<", M, N), apply("!=", apply("&", M, 1), 0)
erf = np.vectorize(math.erf)

with np.errstate(all="ignore"):
    CASES = {
        "+ - *": (apply("*", apply("-", M, apply("+", N, -3)), X), (i - (j - 3)) * x),
        "/ on integers": (apply("/", M, N), i / j),
        "// on integers": (apply("//", M, N), i // j),
        "% on integers": (apply("%", M, N), i % j),
        "// on floats": (apply("//", X, Y), x // y),
        "% on floats": (apply("%", X, Y), x % y),
        "** by a constant": (apply("//", apply("**", M, 3), 2), i**3 // 2),
        "** by a variable": (apply("**", 2, N), 2.0**j),
        "int64": (apply("//", apply("*", M, 2**40), 2**39), 2 * i),
        "negate twice": (apply("negate", apply("negate", X)), x),
        "abs": (apply("+", apply("abs", M), apply("abs", Y)), abs(i) + abs(y)),
        "bools add up": (apply("+", LESS, ODD), (i < j) * 1 + i % 2),
        "~ on a bool": (apply("|", apply("~", LESS), ODD), (i >= j) | (i % 2 == 1)),
        "~ on an integer": (apply("|", apply("~", M), N), ~i | j),
        "& on bools": (apply("&", apply("<=", X, Y), apply(">=", M, -2.5)), (x <= y) & (i >= -2.5)),
        "== and >": (apply("==", apply(">", M, N), True), i > j),
        "where": (apply("where", M, N, -math.inf), np.where(i, j, -np.inf)),
        "min keeps NaN": (apply("min", apply("log", X), N), np.minimum(np.log(x), j)),
        "max": (apply("max", M, N), np.maximum(i, j)),
        "clip": (apply("clip", X, -1, 2.5), x.clip(-1, 2.5)),
        "relu": (apply("+", apply("relu", M), apply("relu", Y)), i.clip(0) + y.clip(0)),
        "exp": (apply("exp", X), np.exp(x)),
        "sqrt": (apply("sqrt", M), np.sqrt(i)),
        "rsqrt": (apply("rsqrt", X), 1 / np.sqrt(x)),
        "tanh": (apply("tanh", X), np.tanh(x)),
        "erf": (apply("erf", Y), erf(y)),
        "sigmoid": (apply("sigmoid", apply("*", X, 30)), 1 / (1 + np.exp(-30 * x))),
        "silu": (apply("silu", X), x / (1 + np.exp(-x))),
        "gelu": (apply("gelu", X), x / 2 * (1 + erf(x / 2**0.5))),
        "gelu_tanh": (
            apply("gelu_tanh", X),
            x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        ),
        "extreme constants": (
            apply("where", LESS, 1e300, math.nan),
            np.where(i < j, np.inf, np.nan),
        ),
        "an index outside reads 0": (
            Element("table", FP16, (M, N)),
            np.pad(TABLE, 8)[i + 8, j + 8],
        ),
    }


def source():
    """A kernel that writes one row of `out` for each case."""
    trees = (tree for tree, _ in CASES.values())
    rows = "".join(f"p.out[{256 * n} + t] = {to_cpp(tree)};\n" for n, tree in enumerate(trees))
    return f"""#include "nk/primitives/functions.cuh"
struct Params {{
  float* out;
  const nk::fp16* table;
  long long table_shape[2], table_strides[2];
}};
extern "C" __global__ void evaluate(const __grid_constant__ Params p) {{
asm volatile("griddepcontrol.wait;" ::: "memory");
const int t = threadIdx.x, i = t / 16 - 8, j = t % 16 - 8;
const float x = i * 0.75f, y = j * 0.5f;
{rows}}}
"""
