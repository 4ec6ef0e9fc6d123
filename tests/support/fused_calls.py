"""Random calls with epilogues, pairs, groups and every dtype, whose one right answer is known."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.ops.gemm.selection import FAMILIES
from nvrtc_kernels.ops.quantize.reference import values_of
from nvrtc_kernels.ops.quantize.samples import with_scales
from tests.support.mirrors import Mirror
from tests.support.scaled_calls import as_placed, batch_shape, place, rebuilt, sizes
from tests.support.views import Placed, cast


@dataclass
class Kind:
    """A spec, and its epilogue written out in NumPy, without any reductions."""

    spec: Any
    finish: Callable = lambda acc, **_: acc

    def __str__(self):
        return " ".join(map(str, (self.spec._operator, *self.spec._table().values())))


def gemm(epilogue=None, finish=Kind.finish, **fields):
    return Kind(nk.GemmSpec(batch=None, epilogue=epilogue, **fields), finish)


def grouped(epilogue=None, finish=Kind.finish, **fields):
    fields |= {"layout_a": "col", "layout_b": "row"} if "along" in fields else {}
    return Kind(nk.GroupedGemmSpec(epilogue=epilogue, **fields), finish)


def read_or_zero(table, i, j):
    inside = (i >= 0) & (i < table.shape[0]) & (j >= 0) & (j < table.shape[1])
    return np.where(inside, table[i % table.shape[0], j % table.shape[1]], 0)


BLOCKWISE = {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128"}
BY_LINE = {"dtype": "e4m3", "scale_a": "row", "scale_b": "column"}
BIASED = "relu(acc + bias)", lambda acc, bias, **_: (acc + bias).clip(0)
GATED = "relu(acc0) * acc1 + n", lambda acc0, acc1, n, **_: acc0.clip(0) * acc1 + n
DIFFERENCE = "acc0 - 2 * acc1", lambda acc0, acc1, **_: acc0 - 2 * acc1
LOOKED_UP = (
    "acc + table[g, n - 1]",
    lambda acc, table, g, n, **_: acc + read_or_zero(table, g * (len(table) > 1), n - 1),
)

SEVERAL = (
    "acc * r, sum_m(acc + r), acc - keep, max_n(acc + n), sum_n(keep * acc), max_m(acc - m)",
    lambda acc, r, keep, m, n, **_: (acc * r, acc + r, acc - keep, acc + n, keep * acc, acc - m),
)
OF_A_PAIR = (
    "(t := acc0 - acc1) + wide, acc1, sum_n(t), sum_m(g)",
    lambda acc0, acc1, wide, g, **_: (acc0 - acc1 + wide, acc1, acc0 - acc1, g),
)
WHOLE = {"r": "bf16[m,n]", "keep": "bool[m,n]"}

KINDS = [
    gemm(),
    gemm(*BIASED, inputs={"bias": "bf16[n]"}),
    gemm(
        "acc * int + größe - threadIdx",
        lambda acc, int, größe, threadIdx, **_: acc * int + größe - threadIdx,
        inputs={"int": "fp32[m]", "größe": "fp16[g,m,n]", "threadIdx": "float"},
        dtype="fp16",
        out_dtype="fp32",
    ),
    gemm(*GATED),
    gemm(*GATED, layout_b="interleaved"),
    gemm(*DIFFERENCE, dtype="fp16", out_dtype="fp32"),
    gemm("acc + m - g", lambda acc, m, g, **_: acc + m - g, out_dtype="e4m3", scale_d="row"),
    gemm(*DIFFERENCE, **BLOCKWISE),
    gemm(*LOOKED_UP, inputs={"table": "int64[:,:]"}, **BY_LINE, out_dtype="e5m2"),
    gemm(*DIFFERENCE, dtype_b="e4m3", scale_b="32x1"),
    gemm(dtype="int8"),
    gemm(*BIASED, inputs={"bias": "fp32[g,n]"}, dtype="int8", out_dtype="int8"),
    gemm(dtype="fp32", precision="tf32"),
    gemm(dtype="fp32"),
    gemm(*BIASED, inputs={"bias": "fp64[m]"}, dtype="fp64"),
    gemm(*GATED, dtype="fp64"),
    grouped(),
    grouped(*DIFFERENCE, layout_b="interleaved", dtype="fp16"),
    grouped(*GATED, dtype="fp16", out_dtype="fp32"),
    grouped(*LOOKED_UP, inputs={"table": "bf16[:,:]"}, **BLOCKWISE),
    grouped(*DIFFERENCE, **BY_LINE, out_dtype="e4m3", scale_d="tensor"),
    grouped(*BIASED, inputs={"bias": "fp32[m]"}, dtype="fp32"),
    grouped(dtype_b="e4m3", scale_b="32x1"),
    gemm(*SEVERAL, inputs=WHOLE, out_dtype=("bf16", "fp32", "fp32", "bf16", "fp32", "fp32")),
    gemm(*SEVERAL, inputs=WHOLE, dtype="fp64"),
    gemm(*OF_A_PAIR, inputs={"wide": "fp32[g,m,n]"}, out_dtype=("int8", "bf16", None, None)),
    gemm("acc, acc > 1", lambda acc, **_: (acc, acc > 1), out_dtype=(None, "bool")),
    gemm("sum_n(acc)", dtype="fp16"),
    gemm("acc + r, acc * keep", lambda acc, r, keep, **_: (acc + r, acc * keep), inputs=WHOLE),
    grouped(*SEVERAL, inputs=WHOLE),
    grouped(along="k"),
    grouped(*OF_A_PAIR, along="k", inputs={"wide": "fp16[g,m,n]"}, dtype="fp32"),
    grouped(along="k", dtype="fp64"),
]


@dataclass
class FusedCall:
    spec: Any
    arguments: dict[str, Any]
    expected: dict[str, np.ndarray] = field(repr=False)

    def __post_init__(self):
        self.parts, self.scalars, options = self.spec._call(**self.arguments)
        compiled = {"precision": self.spec.precision, "epilogue": self.spec.epilogue}
        self.options = Options([*options, *compiled.items()])
        self.tensors = {name: placed.tensor(name) for name, placed in self.parts.items()}
        first, second = self.parts["b"], self.parts.get("b[1]", self.parts["b"])
        is_next = first.storage is second.storage and second.offset == first.offset + 1
        if is_next and self.tensors["b"].aligned:
            self.tensors["b[1]"] = replace(self.tensors["b[1]"], follows="b")

    def run(self, device, config):
        mirrors = {id(placed.storage): Mirror(placed, device) for placed in self.parts.values()}

        def on_device(value):
            if isinstance(value, dict):
                return {name: on_device(each) for name, each in value.items()}
            if isinstance(value, tuple):
                return tuple(map(on_device, value))
            is_array = isinstance(value, Placed | nk.Scaled)
            return rebuilt(value, lambda x: mirrors[id(x.storage)].view(x)) if is_array else value

        options = {"precision": self.spec.precision, "epilogue": self.spec.epilogue}
        getattr(nk, self.spec._operator)(**on_device(self.arguments), **options, config=config)
        for name in self.expected:
            mirrors[id(self.parts[name].storage)].copy_back()

    def assert_done(self):
        for name, expected in self.expected.items():
            out = self.parts[name]
            np.testing.assert_array_equal(out.view.astype(float), expected.astype(float), name)
            assert out.untouched_outside_view()


def random_config(rng, spec, target):
    """Often none. Otherwise any tile that the spec might get, cut along K in any way."""
    if rng.random() < 0.4:
        return None
    sized = replace(spec, m=int(rng.choice([8, 4096])))
    offered = nk.candidates(sized, target.name, family=FAMILIES.choose(None, target).family)
    split_k = None if spec._has_groups else int(rng.choice([1, 2, 3, 7]))
    chosen = rng.choice(offered)
    if chosen.pingpong:
        return chosen
    return nk.GemmConfig(tile=chosen.tile, dequantize=chosen.dequantize, split_k=split_k)


@st.composite
def fused_calls(draw, kind, largest):
    rng, spec = np.random.default_rng(draw(st.integers(0, 2**32))), kind.spec
    (m, n, k), batch = sizes(rng, largest, 3), () if spec._has_groups else batch_shape(rng)
    m = m if rng.random() < 0.7 else m % 33
    groups = (int(rng.choice([1, 3, 8, 33, 70])),) if spec._has_groups else batch
    is_along_k = spec._has_groups and not spec._is_grouped
    of_a, of_b, batch = batch, () if is_along_k else groups, groups if is_along_k else batch
    shape, (dtype_a, dtype_b, out_dtype) = (*batch, m, n), spec._dtypes

    def integers(shape, dtype, scheme=None):
        values = rng.integers(-2, 3, shape).astype(parse_dtype(dtype).numpy)
        return place(draw, with_scales(rng, values, scheme, octaves=2, exact=True))

    def wide(operand):
        return values_of(as_placed(operand)).astype(np.float64)

    a = integers((*of_a, m, k), dtype_a, spec.scale_a)
    b = [integers((*of_b, k, n), dtype_b, spec.scale_b) for _ in range(1 + spec._epilogue.paired)]
    if spec.layout_b == "interleaved":
        w = integers((*groups, k, 2 * n), dtype_b)
        step, strides = w.strides[-1], (*w.strides[:-1], 2 * w.strides[-1])
        b = [Placed(w.storage, w.offset + i * step, b[0].shape, strides) for i in range(2)]
    arguments = {"a": a, "b": tuple(b) if b[1:] else b[0], "alpha": float(rng.choice([1, -2]))}
    names = {"m": np.arange(m)[:, None], "n": np.arange(n)}
    if spec._has_groups:
        ends = np.sort(rng.integers(0, (k if is_along_k else m) + 1, groups)).astype(np.int32)
        ends[-1] = rng.choice([ends[-1], k if is_along_k else m])
        arguments["offsets"] = place(draw, ends)
    if spec._is_grouped:
        names["g"] = (names["m"] >= arguments["offsets"].view).sum(axis=1, keepdims=True)
        live = names["g"] < groups[0]
        sums = [sum((names["g"] == g) * (wide(a) @ w) for g, w in enumerate(wide(x))) for x in b]
    else:
        names["g"], live = np.arange(prod(batch)).reshape(*batch, 1, 1), True
        of_depths = (np.arange(k)[:, None] >= arguments["offsets"].view).sum(1) if is_along_k else 0
        sums = [wide(a) * (not is_along_k or of_depths == names["g"]) @ wide(each) for each in b]
    addend = 0
    if not spec._has_groups and rng.random() < 0.4:
        arguments |= {"c": integers(shape, out_dtype), "beta": 3.0}
        addend = 3 * wide(arguments["c"])
    for name, each in zip(("acc0", "acc1") if b[1:] else ("acc",), sums, strict=True):
        names[name] = arguments["alpha"] * each + addend

    arguments["inputs"] = inputs = {}
    for name, (dtype, axes) in spec._input_types.items():
        if axes is None:
            inputs[name] = names[name] = float(rng.integers(-9, 9))
            continue
        own = (*batch * ("g" in axes), m if "m" in axes else 1, n if "n" in axes else 1)
        if ":" in axes:  # by g, which broadcasts, and by a column that may lie outside it
            own = int(rng.choice([1, prod(groups) + 1])), int(rng.integers(1, largest))
        inputs[name] = integers(own, dtype)
        names[name] = wide(inputs[name])

    found, expected, outs = kind.finish(**names), {}, []
    terms = found if spec._returns_tuple else [found]
    for values, (name, _, dtype, reduction) in zip(terms, spec._epilogue.results, strict=True):
        values = np.where(live, values, np.zeros(shape))
        if reduction:
            rows = [names["g"][:, 0] == g for g in range(*groups)] if spec._is_grouped else None
            values = reduced(values, reduction, rows)
        outs.append(place(draw, cast(values, dtype.numpy), writable=True))
        if spec.scale_d:
            lines = (m, 1) if spec.scale_d == "row" else ()
            scale = place(draw, np.asarray(2.0 ** rng.integers(-1, 4, lines), np.float32))
            outs[0], values = nk.Scaled(outs[0], scale), values / scale.view
        expected[name] = cast(values, dtype.numpy)
    arguments["out"] = tuple(outs) if spec._returns_tuple else outs[0]
    return FusedCall(spec, arguments, expected), rng


def reduced(values, reduction, rows_of_groups):
    if rows_of_groups and reduction.coordinate == "m":
        return np.array([reduced(values[rows], reduction, None) for rows in rows_of_groups])
    if reduction.operation == "sum":
        return values.sum(reduction.axis)
    return values.max(reduction.axis, initial=-np.inf)
