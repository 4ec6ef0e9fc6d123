"""Random calls on low-bit weights, whose other operands lie in memory in any way."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.sampling import uneven_normal
from nvrtc_kernels.ops.gemm.options import gemm_call, grouped_call
from nvrtc_kernels.ops.quantize.reference import values_of
from nvrtc_kernels.ops.quantize.samples import with_scales
from nvrtc_kernels.ops.weights import calls, reference, samples
from nvrtc_kernels.ops.weights.packed import Packing, unpack_call
from tests.support.placed_calls import PlacedCall
from tests.support.scaled_calls import as_placed, place
from tests.support.views import cast, dense_placed, placements

SCHEMES = [
    {"weights": "gptq", "ordered": True},
    {"weights": "gptq_v2", "group_size": 32, "scale_dtype": "bf16"},
    {"weights": "awq", "group_size": 64},
    {"weights": "int4"},
    {"weights": "int4", "zero_points": True, "scale_dtype": "fp32", "group_size": 32},
    {"weights": "int8", "scale_dtype": "fp16", "group_size": 64, "ordered": True},
    {"weights": "int8"},
    {"weights": "mxfp4"},
    {"weights": "nvfp4"},
]
BYTE_KINDS = [
    {"dtype_b": "e4m3"},
    {"dtype_b": "int8"},
    {"dtype_b": "e5m2", "scale_b": "tensor"},
    {"dtype_b": "e4m3", "scale_b": "column"},
    {"dtype_b": "e4m3", "scale_b": "128x128"},
    {"dtype_b": "e4m3", "scale_b": "128x1"},
    {"dtype_b": "e4m3", "scale_b": "32x1"},
]


def ids(kind):
    return "-".join(name if value is True else str(value) for name, value in kind.items())


def scheme_of(kind):
    return nk.GemmSpec(**kind)._scheme


def seeded(draw):
    return np.random.default_rng(draw(st.integers(0, 2**32)))


def shape_of_weights(rng, scheme, largest):
    """Now and then it is empty, or has one group that is no multiple of 128."""
    group = scheme.group_size
    n = 8 * int(rng.choice([0, *rng.integers(1, largest // 8, 20)]))
    k = group * int(rng.choice([0, *rng.integers(1 + scheme.ordered, largest // group + 2, 20)]))
    spans_k = group == 128 and not scheme.ordered and rng.random() < 0.3
    return n, k + 8 * int(rng.integers(1, 16)) * spans_k


def lead_of(rng):
    return tuple(rng.choice([2, 3, 1, 2, 3, 1, 2, 0], rng.choice([0, 0, 1, 1, 2, 3])).tolist())


def placed_weights(weights):
    return replace(weights, _bytes=dense_placed(weights._bytes))


def dense_result(like):
    return dense_placed(np.full(like.shape, 113).astype(like.dtype))


@st.composite
def pack_calls(draw, kind, largest=200):
    rng, scheme = seeded(draw), scheme_of(kind)
    shape = *lead_of(rng), *shape_of_weights(rng, scheme, largest)
    given = reference.to_checkpoint(scheme.weights, samples.random_fields(rng, scheme, shape, 8))
    if scheme.weights == "mxfp4" and draw(st.booleans()):  # as gpt-oss has them
        given["data"] = given["data"].reshape(*given["scale"].shape, 16)
        given["scale"] = given["scale"].view(np.uint8)
    if scheme.ordered and 0 not in shape and draw(st.booleans()):
        given["order"] = given["order"].reshape(-1, shape[-1])[0].astype(np.int64)
    parts = {name: draw(placements(x.shape, x.dtype, writable=True)) for name, x in given.items()}
    for name, placed in parts.items():
        placed.view[...] = given[name]
    call = calls.pack_call(scheme.weights, given, None)
    fields = reference.from_checkpoint(scheme.weights, given)
    expected = reference.pack_on_host(fields, call.options.get("weights").packing)._bytes
    arrays = parts | {"out": dense_result(expected)}
    return PlacedCall(nk.PackWeightsSpec, call._replace(arrays=arrays), {"out": expected})


@st.composite
def unpack_calls(draw, kind):
    packing = draw(pack_calls(kind))
    weights = packing.call.options.get("weights").wrap(packing.expected, "out")
    given = {f"out.{name}": x.view for name, x in packing.call.arrays.items() if name != "out"}
    call = unpack_call(placed_weights(weights), tuple(dense_result(x) for x in given.values()))
    return PlacedCall(nk.UnpackWeightsSpec, call, given if weights._bytes.size else {})


@st.composite
def quantize_calls(draw, name):
    rng, scheme = seeded(draw), scheme_of({"weights": name})
    if scheme.format.is_integer:
        scheme = scheme._replace(group_size=int(rng.choice([32, 64, 128])))
    shape = *lead_of(rng), *shape_of_weights(rng, scheme, 200)
    dtype, group = (
        parse_dtype(rng.choice(["fp16", "bf16", "fp32"])),
        samples.group_of(scheme, shape[-1]),
    )
    w = place(draw, uneven_normal(rng, shape, dtype))
    call = calls.quantize_call(w.view, name, group, None)
    packing = call.options.get("weights").packing
    fields = reference.quantize_on_host(w.view, packing.scheme, group)
    expected = reference.pack_on_host(fields, packing)._bytes
    arrays = {"w": w, "out": dense_result(expected)}
    return PlacedCall(nk.QuantizeWeightsSpec, call._replace(arrays=arrays), {"out": expected})


@st.composite
def dequantize_calls(draw, kind):
    rng, scheme = seeded(draw), scheme_of(kind)
    shape = *lead_of(rng), *shape_of_weights(rng, scheme, 600)
    fields = samples.random_fields(rng, scheme, shape, 8)
    weights = placed_weights(reference.pack_on_host(fields, Packing(scheme, *shape[-2:])))
    values = reference.values_of_fields(fields, scheme.weights).astype(np.float32)
    weights, values = (weights.mT, values.mT) if draw(st.booleans()) else (weights, values)
    out = draw(placements(values.shape, rng.choice(["fp16", "bf16", "fp32"]), writable=True))
    call = calls.dequantize_call(weights, None, out)
    return PlacedCall(nk.DequantizeWeightsSpec, call, {"out": values.astype(out.storage.dtype)})


@st.composite
def gemm_calls(draw, kind, dtype, largest):
    """Dense or grouped, alone or in a pair. Every sum is exact, and so is every weight."""
    rng, scheme = seeded(draw), scheme_of(kind)
    is_grouped, is_paired, is_transposed = rng.random(3) < (0.3, 0.3, 0.85)
    lead = (int(rng.integers(6)),) if is_grouped else lead_of(rng)
    largest = largest if len(lead) < 2 else 140
    if scheme:
        shape = *lead, *shape_of_weights(rng, scheme, largest)
        order = (
            samples.random_order(rng, scheme, shape)
            if scheme.ordered and rng.random() < 0.7
            else None
        )
        host = [
            samples.random_weights(rng, scheme, shape, 2, True, order) for _ in range(1 + is_paired)
        ]
        host = [x.mT if is_transposed else x for x in host]
        b, values = list(map(placed_weights, host)), list(map(reference.values_of_packed, host))
    else:
        shape = (
            *lead,
            *rng.choice([0, *rng.integers(1, largest, 9), *range(16, largest, 32)], 2).tolist(),
        )
        stored = (
            rng.integers(-4, 5, shape).astype(parse_dtype(kind["dtype_b"]).numpy)
            for _ in range(1 + is_paired)
        )
        b = [place(draw, with_scales(rng, x, kind.get("scale_b"), 2, True)) for x in stored]
        values = [values_of(as_placed(x)).astype(np.float64) for x in b]
    m, k = int(rng.choice([0, 1, 1, 7, 16, 17, 40, 64, 100, 129, 150, 300])), values[0].shape[-2]
    shared = (
        [size if rng.random() < 0.7 else 1 for size in lead]
        if lead
        else rng.choice([2, 3], rng.integers(2)).tolist()
    )
    a = place(
        draw,
        rng.integers(-2, 3, (m, k) if is_grouped else (*shared, m, k)).astype(
            parse_dtype(dtype).numpy
        ),
    )
    x, options = a.view.astype(np.float64), {"epilogue": "acc0 - 2 * acc1"} if is_paired else {}
    weights = values[0] - 2 * values[1] if is_paired else values[0]
    if is_grouped:
        ends, expected = (
            np.sort(rng.integers(0, m + 1, lead)).astype(np.int32),
            np.zeros((m, weights.shape[-1])),
        )
        for start, end, own in zip([0, *ends], ends, weights, strict=False):
            expected[start:end] = x[start:end] @ own
    else:
        expected = x @ weights
    out = draw(placements(expected.shape, rng.choice([dtype, "fp32"]), writable=True))
    b = tuple(b) if is_paired else b[0]
    if is_grouped:
        call = grouped_call(a, b, dense_placed(ends), out, options)
    else:
        call = gemm_call(a, b, None, out, options)
    spec_type = nk.GroupedGemmSpec if is_grouped else nk.GemmSpec
    return PlacedCall(spec_type, call, {"out": cast(expected, out.storage.dtype)})
