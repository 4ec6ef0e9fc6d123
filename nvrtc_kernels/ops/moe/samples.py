"""Problems within a spec of a mixture of experts: random ones to check, and a typical one."""

from collections.abc import Iterator
from dataclasses import replace
from math import lcm, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import FP32, INT32, INT64, DType, parse_dtype
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.expressions.samples import random_inputs, random_values
from nvrtc_kernels.core.extents import clamp, round_up
from nvrtc_kernels.core.formats import BLOCKS
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.sampling import sample_extents
from nvrtc_kernels.core.scaled import scale_name
from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.problem import ProblemShape
from nvrtc_kernels.ops.gemm.reference import values_of_weights
from nvrtc_kernels.ops.gemm.samples import random_b
from nvrtc_kernels.ops.gemm.spec import GroupedGemmSpec
from nvrtc_kernels.ops.moe.fields import MoeFields
from nvrtc_kernels.ops.moe.options import FLOATS, INTERLEAVED, W_IN, W_OUT, packed_option
from nvrtc_kernels.ops.moe.problem import Sizes
from nvrtc_kernels.ops.weights.checkpoint import N_MULTIPLE

_REACH = Sizes(tokens=599, hidden=383, intermediate=319, experts=11, top=3)._asdict()
_TYPICAL = Sizes(tokens=2048, hidden=4096, intermediate=2048, experts=8, top=2)
_OCTAVES = 4  # that scales range over
_UNCHOSEN_SHARE = 0.05


def typical_call(spec: MoeFields) -> tuple[dict[str, Tensor], Options]:
    sizes = Sizes(*map(clamp, _TYPICAL, (getattr(spec, name) for name in Sizes._fields)))
    described: dict[str, tuple[DType, Shape]] = {
        "x": (parse_dtype(spec.dtype), (sizes.tokens, sizes.hidden)),
        "experts": (INT32, (sizes.tokens, sizes.top)),
        "weights": (FP32, (sizes.tokens, sizes.top)),
    }
    if spec.out_bias:
        described["out_bias"] = parse_dtype(spec.out_bias), (sizes.experts, sizes.hidden)
    given = []
    for name, shape in _input_shapes(spec, sizes).items():
        declared = spec._first._input_types[name]
        given.append((name, str(declared) if declared.axes is None else None))
        if declared.axes is not None:
            described[argument_name(name)] = declared.dtype, shape
    tensors = {name: Tensor.dense(name, *each) for name, each in described.items()}
    keys: list[tuple[str, Any]] = [("inputs", tuple(given))]
    scaled = []
    for names, (gemm, (groups, k, n)) in zip((W_IN, W_OUT), _as_stored(spec, sizes), strict=True):
        own, options = replace(gemm, n=n, k=k, groups=groups)._typical_call()
        roles = dict(zip(WEIGHTS, names, strict=False))
        roles |= {scale_name(role): scale_name(name) for role, name in roles.items()}
        for role in own.keys() & roles.keys():
            follows = roles.get(own[role].follows or "")
            tensors[roles[role]] = replace(own[role], buffer=roles[role], follows=follows)
        scaled += [(roles[role], layout) for role, layout in options.scaled]
        if packed := options.get("packed"):
            packings = tuple((roles[role], packing) for role, packing in packed.packings)
            keys.append((packed_option(names), packed._replace(packings=packings)))
    return tensors, Options([*keys, ("scaled", tuple(scaled))])


def layer_samples(spec: MoeFields, rng: np.random.Generator) -> Iterator[Sample]:
    for extents in sample_extents({x: getattr(spec, x) for x in Sizes._fields}, _REACH, rng):
        sizes = _with_whole_blocks(spec, Sizes(**extents))
        w_in, (w_out,) = (
            random_b(rng, gemm, shape, _OCTAVES, scale_layout="plain")
            for gemm, shape in _as_stored(spec, sizes)
        )
        arguments = {
            "x": activations(rng, (sizes.tokens, sizes.hidden), spec.dtype, w_in[0]),
            **_choices(rng, sizes),
            "w_in": tuple(w_in) if w_in[1:] else w_in[0],
            "w_out": w_out,
            "inputs": random_inputs(rng, spec._first._input_types, _input_shapes(spec, sizes)),
        }
        if spec.out_bias:
            shape = sizes.experts, sizes.hidden
            arguments["out_bias"] = random_values(rng, shape, parse_dtype(spec.out_bias), False)
        label = "{} tokens of {}, through {} wide experts: {} with top {}".format(*sizes)
        yield Sample(label, spec._with_extents(sizes._asdict()), arguments)


def activations(rng: np.random.Generator, shape: Shape, dtype: str, weights: Any) -> NDArray[Any]:
    """So small that their products with these weights are near 1."""
    some = values_of_weights(weights)[:1].astype(np.float64)
    size = sqrt(np.square(some).mean() * shape[1]) if some.any() else 1
    values = rng.standard_normal(shape, np.float32) / size
    return np.asarray(values.astype(parse_dtype(dtype).numpy))


def _choices(rng: np.random.Generator, sizes: Sizes) -> dict[str, NDArray[Any]]:
    """Uneven, with repeats. A few name no expert, and their weights are NaN."""
    shape, popularity = (sizes.tokens, sizes.top), rng.exponential(size=sizes.experts)
    experts = np.searchsorted(popularity.cumsum(), rng.random(shape) * popularity.sum())
    weights, unchosen = rng.uniform(-0.25, 1, shape), rng.random(shape) < _UNCHOSEN_SHARE
    experts[unchosen], weights[unchosen] = rng.choice([-1, sizes.experts], unchosen.sum()), np.nan
    return {
        "experts": experts.astype((INT32, INT64)[rng.integers(2)].numpy),
        "weights": weights.astype(FLOATS[rng.integers(len(FLOATS))].numpy),
    }


def _as_stored(spec: MoeFields, sizes: Sizes) -> list[tuple[GroupedGemmSpec, Shape]]:
    """For w_in and w_out, a GEMM whose b is like it, and its shape."""
    first, width = spec._plain_gemm("w_in"), sizes.intermediate
    if spec.fused:
        layout = "row" if first.layout_b == INTERLEAVED else first.layout_b
        first, width = spec._gemm(None, None, **dict(spec.w_in) | {"layout_b": layout}), 2 * width
    return [
        (first, (sizes.experts, sizes.hidden, width)),
        (spec._plain_gemm("w_out"), (sizes.experts, sizes.intermediate, sizes.hidden)),
    ]


def _input_shapes(spec: MoeFields, sizes: Sizes) -> dict[str, Shape]:
    shape = ProblemShape(sizes.rows, sizes.intermediate, sizes.hidden, sizes.experts)
    return spec._first._input_shapes(shape)


def _with_whole_blocks(spec: MoeFields, sizes: Sizes) -> Sizes:
    """The nearest within the spec that packed weights, or the scales of a fused pair, allow."""
    multiples = {"hidden": 1, "intermediate": 1}
    for name, axes in (("w_in", ["hidden", "intermediate"]), ("w_out", ["intermediate", "hidden"])):
        gemm = spec._plain_gemm(name)
        if gemm.weights:
            of_depth, of_rows = axes if gemm.layout_b == "col" else axes[::-1]
            multiples[of_depth] = lcm(multiples[of_depth], gemm.group_size)
            multiples[of_rows] = lcm(multiples[of_rows], N_MULTIPLE)
    if spec.fused and (block := BLOCKS.get(spec._first.scale_b)):
        multiples["intermediate"] = lcm(multiples["intermediate"], block[1])
    for name, multiple in multiples.items():
        size, extent = getattr(sizes, name), getattr(spec, name)
        tried = round_up(size, multiple), size - size % multiple, size
        sizes = sizes._replace(**{name: next(x for x in tried if clamp(x, extent) == x)})
    return sizes
