"""Epilogues over 16 x 16 points, each beside its value written out in NumPy, and random ones."""

import math

import numpy as np

import nvrtc_kernels as nk
from nvrtc_kernels.core.expressions.parse import FUNCTIONS
from nvrtc_kernels.core.expressions.tree import OPERATIONS

i, j = np.arange(-8, 8, dtype="int32")[:, None], np.arange(-8, 8, dtype="int32")
x, y = i * 0.75, j * 0.5
table = np.arange(1, 16, dtype="float16").reshape(3, 5)
erf = np.vectorize(math.erf)

INPUTS = {"i": i, "j": j, "x": x.astype("float32"), "y": y.astype("float32"), "table": table}
INPUTS |= {"odd": i % 2 == 1, "big": 2**40, "half": 0.5}
DECLARED = {"i": "int32[m]", "j": "int32[n]", "x": "fp32[m]", "y": "fp32[n]", "table": "fp16[:,:]"}
DECLARED |= {"odd": "bool[m]", "big": "int64", "half": "float"}

with np.errstate(all="ignore"):
    CASES = {
        "(i - (j + -3)) * x": (i - (j - 3)) * x,
        "i / j": i / j,
        "i // j": i // j,
        "i % j": i % j,
        "x // y": x // y,
        "x % y": x % y,
        "i ** 3 // 2": i**3 // 2,
        "2 ** j": 2.0**j,
        "i * big // 549755813888 + half": 2 * i + 0.5,
        "--x + +y": x + y,
        "abs(i) + abs(y)": abs(i) + abs(y),
        "(i < j) + odd": (i < j) * 1 + i % 2,
        "~(i < j) | odd": (i >= j) | (i % 2 == 1),
        "~i | j & 6": ~i | j & 6,
        "(x <= y) & (i >= -2.5)": (x <= y) & (i >= -2.5),
        "(i > j) == True != odd": (i > j) & (i % 2 == 0),
        "-2 < i <= j": (i > -2) & (i <= j),
        "i and y or 9": np.where(i * j, y, 9),
        "not j": j == 0,
        "x if odd else j": np.where(i % 2, x, j),
        "where(i, j, -1e999)": np.where(i, j, -np.inf),
        "min(log(x), j)": np.minimum(np.log(x), j),
        "max(i, j, 2)": np.maximum(i, j).clip(2),
        "clip(x, -1, 2.5)": x.clip(-1, 2.5),
        "relu(i) + relu(y)": i.clip(0) + y.clip(0),
        "exp(x)": np.exp(x),
        "sqrt(i)": np.sqrt(i),
        "rsqrt(x)": 1 / np.sqrt(x),
        "tanh(x)": np.tanh(x),
        "erf(y)": erf(y),
        "sigmoid(x * 30)": 1 / (1 + np.exp(-30 * x)),
        "silu(x)": x / (1 + np.exp(-x)),
        "gelu(x + y / 8)": (x + y / 8) / 2 * (1 + erf((x + y / 8) / 2**0.5)),
        "gelu_tanh(x)": x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
        "(i << j) + (i >> j) + (odd ^ (i < j)) + (i ^ j)": (
            (i << j.clip(0)) + (i >> j.clip(0)) + ((i % 2 == 1) ^ (i < j)) + (i ^ j)
        ),
        "(i << 70) >> 62": np.sign(i) + np.sign(i).clip(-1, 0),
        "sin(x) + cos(y) + floor(x)": np.sin(x) + np.cos(y) + np.floor(x),
        "log1p(x) + exp2(y)": np.log1p(x) + np.exp2(y),
        "ndtr(x)": (1 + erf(x / 2**0.5)) / 2,
        "fma(x, y, i)": x * y + i,
        "(t := x + y) * t": (x + y) ** 2,
        "table[i, j]": np.pad(table, 8)[i + 8, j + 8],
        "acc + 16 * m + n + g": np.arange(256).reshape(16, 16) + 1,
    }


def case_spec(text, dtype="fp16"):
    out_dtype = "fp64" if dtype == "fp64" else "fp32"
    return nk.GemmSpec(16, 16, 1, dtype=dtype, out_dtype=out_dtype, epilogue=text, inputs=DECLARED)


def case_arguments(dtype="fp16"):
    ones = np.ones((16, 1), dtype.replace("fp", "float"))
    return {"a": ones, "b": ones.T, "inputs": INPUTS}


def assert_is_case(values, text):
    expected = np.broadcast_to(CASES[text], (16, 16))
    np.testing.assert_allclose(values, expected, rtol=2e-5, atol=1e-6)


RANDOM_INPUTS = {"bias": "bf16[n]", "gain": "fp32[m]", "residual": "fp16[m,n]", "s": "float"}
RANDOM_INPUTS |= {"ids": "int32[:]", "keep": "bool[n]"}


def random_whole(rng, depth):
    """An integer or a bool, from the coordinates alone."""
    if depth == 0:
        return str(rng.choice(["m", "n", "g", "3", "-7", "True"]))
    forms = [f"({{}} {x} {{}})" for x in ("+", "-", "*", "&", "|", "<", ">=", "==", "and", "or")]
    forms += ["({} // ({} or 2))", "({} % ({} or 5))", "(not {})", "(-{})", "(~+{})", "abs({})"]
    forms += ["min({}, {})", "max({}, {}, {})", "({} if {} else {})", "({} < {} <= {})"]
    return rng.choice(forms).format(*(random_whole(rng, rng.integers(depth)) for _ in range(3)))


def random_expression(rng, depth):
    if depth == 0:
        return str(rng.choice(["acc", "acc / 8", "bias", "gain", "residual", "s", "1.5", "keep"]))
    first, *rest = (
        random_expression(rng, each) for each in (depth - 1, *rng.integers(depth, size=2))
    )
    name = rng.choice([rng.choice(FUNCTIONS), rng.choice(list("+-*/<"))])
    if name in FUNCTIONS:
        first = f"abs({first})" if name in ("log", "log1p", "sqrt", "rsqrt") else first
        first = f"clip({first}, -9, 9)" if name in ("sin", "cos") else first
        return f"{name}({', '.join([first, *rest][: OPERATIONS[name].arity])})"
    whole = random_whole(rng, 2)
    return f"({first} {name} {rng.choice([rest[0], rest[0], whole, f'ids[{whole}]'])})"
