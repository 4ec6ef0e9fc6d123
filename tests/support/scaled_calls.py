"""Random calls with scaled operands, each part of which lies in memory in any way."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.sampling import uneven_normal
from nvrtc_kernels.core.scaled import split_scaled
from nvrtc_kernels.ops.quantize.reference import quantize_on_host, values_of
from nvrtc_kernels.ops.quantize.samples import SCHEMES, with_scales
from tests.support.interpreter import Interpreter
from tests.support.mirrors import Mirror
from tests.support.views import Placed, placements

FP8 = {"dtype": "e4m3"}
GEMM_KINDS = [
    FP8,
    {**FP8, "scale_a": "tensor", "scale_b": "tensor"},
    {**FP8, "dtype_b": "e5m2", "scale_a": "row", "scale_b": "column", "out_dtype": "fp32"},
    {**FP8, "scale_a": "1x128", "scale_b": "128x128"},
    {"dtype": "e5m2", "scale_a": "row", "scale_b": "128x1", "out_dtype": "fp16"},
    {**FP8, "scale_b": "column", "precision": "fast"},
    {**FP8, "scale_a": "1x32", "scale_b": "32x1"},
    {"dtype": "bf16", "dtype_b": "e5m2", "scale_b": "32x1", "out_dtype": "fp32"},
    {**FP8, "dtype_b": "bf16", "scale_a": "1x32"},
]
QUANTIZE_KINDS = [
    {"block": (1, 32), "layout": "128x4"},
    {"block": (32, 1), "layout": "128x4", "out_dtype": "e5m2"},
    {"block": (1, 32), "dtype": "fp16"},
    {"block": (1, 128)},
    {"block": (128, 1), "scale_dtype": "e8m0", "dtype": "fp32"},
    {"block": (128, 128), "out_dtype": "e5m2"},
    {"per": "tensor"},
    {"per": "matrix", "scale_dtype": "e8m0"},
    {"per": "head", "dtype": "fp32"},
    {"per": "row"},
    {"per": "column", "dtype": "fp16", "out_dtype": "e5m2"},
]
EDGES = [0, 1, 8, 31, 32, 33, 128, 129, 256]


@dataclass
class ScaledCall:
    """Each argument is a Placed, or a Scaled of two. The result is `expected`, bit for bit."""

    arguments: dict[str, Any]
    expected: dict[str, np.ndarray]
    options: dict[str, Any]

    def __post_init__(self):
        self.parts = dict(self.arguments)
        self.formats = split_scaled(self.parts)
        self.tensors = {name: placed.tensor(name) for name, placed in self.parts.items()}

    def interpret(self, program):
        Interpreter(program, self.parts, self.options).run()
        self.assert_done()

    def run(self, function, device, **options):
        mirrors = {id(placed): Mirror(placed, device) for placed in self.parts.values()}
        arrays = {
            name: rebuilt(x, lambda p: mirrors[id(p)].array) for name, x in self.arguments.items()
        }
        first = arrays.pop(next(iter(arrays)))
        function(first, **arrays, **self.options, **options)
        for name in self.expected:
            mirrors[id(self.parts[name])].copy_back()
        self.assert_done()

    def assert_done(self):
        for name, expected in self.expected.items():
            got = self.parts[name].view
            np.testing.assert_array_equal(got.astype(np.float64), expected.astype(np.float64))
            if got.itemsize == 1:
                np.testing.assert_array_equal(got.view(np.uint8), expected.view(np.uint8))
            assert self.parts[name].untouched_outside_view()


def rebuilt(operand, convert):
    if not isinstance(operand, nk.Scaled):
        return convert(operand)
    return nk.Scaled(convert(operand.data), convert(operand.scale), operand.block, operand.layout)


def place(draw, operand, writable=False, **layout):
    """Puts each part in a buffer of its own. A part that is broadcast loses some of its values."""

    def placed(values, is_run=False):
        if is_run:
            offset = draw(st.sampled_from([64, 64, 65]))
            storage = np.full(values.size + 128, np.nan, values.dtype)
            target = Placed(storage, offset, values.shape, (1,))
        else:
            target = draw(placements(values.shape, values.dtype, writable, **layout))
        if not writable:
            target.view[...] = values
        return target

    if not isinstance(operand, nk.Scaled):
        return placed(operand)
    scale = placed(operand.scale, is_run=operand.layout != "plain")
    return nk.Scaled(placed(operand.data), scale, operand.block, operand.layout)


def as_placed(operand):
    return rebuilt(operand, lambda placed: placed.view)


def sizes(rng, largest, count):
    """Not by Hypothesis, whose first few examples would all be tiny."""
    choices = [
        *rng.integers(1, largest, 9).tolist(),
        *(16 * rng.integers(1, largest // 16, 9)),
        *EDGES,
    ]
    return [min(int(n), largest) for n in rng.choice(choices, count)]


def batch_shape(rng, least_axes=0):
    axes = max(rng.choice([0, 0, 1, 2, 2, 3]), least_axes)
    return tuple(rng.choice([1, 2, 3, 0], axes, p=[0.3, 0.45, 0.22, 0.03]).tolist())


@st.composite
def scaled_gemm_calls(draw, kind, largest):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    spec, batch, (m, n, k) = nk.GemmSpec(**kind), batch_shape(rng), sizes(rng, largest, 3)
    arguments = {}
    for name, shape, dtype in (
        ("a", (m, k), spec.dtype),
        ("b", (k, n), spec.dtype_b or spec.dtype),
    ):
        shape = tuple(int(rng.choice([extent, extent, 1])) for extent in batch) + shape
        data = rng.integers(-2, 3, shape).astype(parse_dtype(dtype).numpy)
        scheme = getattr(spec, f"scale_{name}")
        scheme = "matrix" if scheme == "tensor" and rng.random() < 0.3 else scheme
        arguments[name] = place(draw, with_scales(rng, data, scheme, octaves=3, exact=True))
    a, b = (values_of(as_placed(arguments[name])).astype(np.float64) for name in "ab")
    options = {"alpha": float(rng.choice([1, -2])), "beta": 0.5}
    expected, out_dtype = options["alpha"] * (a @ b), parse_dtype(spec.out_dtype).numpy
    if rng.random() < 0.4:
        arguments["c"] = place(draw, rng.integers(-3, 4, expected.shape).astype(out_dtype))
        expected += options["beta"] * arguments["c"].view.astype(np.float64)
    expected = expected.astype(out_dtype)
    arguments["out"] = place(draw, expected, writable=True)
    return ScaledCall(arguments, {"out": expected}, options)


@st.composite
def quantize_calls(draw, spec, largest):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (*batch_shape(rng, least_axes=int(spec.per == "head")), *sizes(rng, largest, 2))
    x = place(draw, uneven_normal(rng, shape, parse_dtype(spec.dtype)))
    dtypes = (parse_dtype(name).numpy for name in (spec.out_dtype, spec.scale_dtype))
    result = quantize_on_host(x.view, *dtypes, *spec._scale_layout, spec.per)
    arguments = {"x": x, "out": place(draw, result, writable=True)}
    return ScaledCall(arguments, {"out": result.data, "out.scale": result.scale}, {})


@st.composite
def dequantize_calls(draw, spec, largest):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (*batch_shape(rng), *sizes(rng, largest, 2))
    data = rng.integers(0, 256, shape, np.uint8).view(parse_dtype(spec.dtype).numpy)
    scaled = place(draw, with_scales(rng, data, str(rng.choice(SCHEMES)), octaves=20))
    with np.errstate(all="ignore"):
        products = values_of(as_placed(scaled)).astype(np.float32)
        expected = products.astype(parse_dtype(spec.out_dtype).numpy)
    return ScaledCall(
        {"x": scaled, "out": place(draw, expected, writable=True)}, {"out": expected}, {}
    )
