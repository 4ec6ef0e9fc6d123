"""GEMM problems within a spec: random ones to check, and a typical one to take notes on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import INT32, DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.expressions.samples import LARGEST_INTEGER, random_inputs, random_values
from nvrtc_kernels.core.fields import parse_choice, parse_fp32
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.sampling import sample_extents
from nvrtc_kernels.core.scaled import Scaled, scale_name
from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.interleaved import INTERLEAVED, halves
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.packed import PackedB
from nvrtc_kernels.ops.gemm.problem import LAYOUTS, SCALED, ProblemShape, dense_matrix
from nvrtc_kernels.ops.gemm.shapes import Groups, reduced_shape
from nvrtc_kernels.ops.gemm.vectors import without_unit_axes
from nvrtc_kernels.ops.quantize.samples import typical_scale, unblocked_shape, with_scales
from nvrtc_kernels.ops.weights.packed import Packing
from nvrtc_kernels.ops.weights.samples import packable, random_order, random_weights

FLAGS = {
    "alpha": declare.value("float", "Multiplies the product.", 1.0),
    "integers": declare.switch("Only small integers."),
}
C_FLAGS = {
    "beta": declare.value("float", "Multiplies c.", 0.0),
    "layout_c": declare.choice(LAYOUTS, "Of c, if it differs from the result's."),
}

_REACH = {"m": 2047, "n": 2047, "k": 1023, "batch": 2, "groups": 7}
_EXACT_BELOW = 2**24  # whole numbers below this are exact in fp32
_FAST_EXACT_BELOW = 2**13
_OCTAVES, _EXACT_OCTAVES = 8, 2  # that scales range over


def typical_call(spec: GemmFields) -> tuple[Tensors, Options]:
    sizes, tensors, scaled = spec._typical_shape, {}, []
    layouts = spec.layout_a, spec.layout_b, spec._result_layout
    sides = zip(spec._dtypes, spec._shapes(sizes), layouts, strict=True)
    matrices = dict(zip("abd", sides, strict=True))
    for name, side in SCALED.items():
        if name != WEIGHTS[1] or spec._epilogue.paired:
            tensors[name] = dense_matrix(name, *matrices[side])
            if per := getattr(spec, f"scale_{side}"):
                tensors[scale_name(name)], layout = typical_scale(tensors[name], per)
                scaled.append((name, layout))
    for name, _, dtype, reduction in spec._epilogue.results:
        shape = reduced_shape(matrices["d"][1], reduction, spec._groups, sizes.batch)
        result = dense_matrix(name, dtype, shape, "row" if reduction else spec._result_layout)
        tensors[name] = without_unit_axes(result, tensors, reduction)
    if spec.layout_b == INTERLEAVED:
        *lead, columns = tensors["b"].shape
        whole = Tensor.dense("b", tensors["b"].dtype, (*lead, 2 * columns))
        even, odd = halves(Program(), whole)
        tensors |= zip(WEIGHTS, (even, replace(odd, buffer=WEIGHTS[1])), strict=True)
    if spec._groups is not Groups.NONE:
        tensors["offsets"] = Tensor.dense("offsets", INT32, (sizes.batch,))
    for name, shape in spec._input_shapes(sizes).items():
        if (declared := spec._input_types[name]).axes is not None:
            tensors[argument_name(name)] = Tensor.dense(argument_name(name), declared.dtype, shape)
    keys: list[tuple[str, Any]] = [("scaled", tuple(scaled))]
    if spec._scheme:
        *lead, n, k = _stored(spec, matrices["b"][1])
        packings = {name: Packing(spec._scheme, n, k) for name in WEIGHTS if name in tensors}
        tensors |= {name: each.dense(name, tuple(lead)) for name, each in packings.items()}
        keys.append(("packed", PackedB(tuple(packings.items()), spec.layout_b == "col")))
    return tensors, Options(keys)


def gemm_samples(
    spec: GemmFields,
    rng: np.random.Generator,
    alpha: float = 1.0,
    beta: float = 0.0,
    layout_c: str | None = None,
    integers: bool = False,
) -> Iterator[Sample]:
    """Normal data, unless `integers`; then small integers, if these scalars keep sums exact."""
    alpha, beta = parse_fp32(alpha, "alpha"), parse_fp32(beta, "beta")
    usual_c = spec._result_layout
    layout_c = parse_choice(layout_c or usual_c, "layout_c", LAYOUTS)
    if beta and spec._groups is not Groups.NONE:
        raise SpecError(f"beta is {beta}, but a grouped GEMM has no c. Leave it out.")
    dtype_a, _, out_dtype = spec._dtypes
    for extents in sample_extents({x: getattr(spec, x) for x in spec._extents}, _REACH, rng):
        if spec._scheme:
            axes = _stored(spec, ("k", "n"))
            allowed = getattr(spec, axes[0]), getattr(spec, axes[1])
            extents |= zip(
                axes,
                packable(spec._scheme, tuple(map(extents.__getitem__, axes)), allowed),
                strict=True,
            )
        m, n, k, count = sizes = ProblemShape(*extents.values())
        shape_a, shape_b, shape = spec._shapes(sizes)
        kinds = [False] * (not integers) + [True] * _sums_are_exact(spec, k, alpha, beta)
        if not kinds:
            raise SpecError(
                f"With k = {k}, alpha = {alpha} and beta = {beta}, sums of integers are not exact. "
                "Use multiples of 1/16, or leave out `integers`."
            )
        for exact in kinds:
            octaves = _EXACT_OCTAVES if exact else _OCTAVES
            a = _matrix(rng, shape_a, dtype_a, spec.layout_a, exact)
            b = random_b(rng, spec, shape_b, octaves, exact)
            arguments: dict[str, Any] = {
                "a": with_scales(rng, a, spec.scale_a, octaves, exact),
                "b": tuple(b) if spec._epilogue.paired else b[0],
                "alpha": alpha,
                "inputs": random_inputs(rng, spec._input_types, spec._input_shapes(sizes), exact),
            }
            if beta:
                arguments |= {"beta": beta, "c": _matrix(rng, shape, out_dtype, layout_c, exact)}
            if spec._groups is not Groups.NONE:
                arguments["offsets"] = _offsets(rng, m if spec._is_grouped else k, count)
            scale = None
            if spec.scale_d:
                scale = np.float32(2) ** rng.uniform(-3, 3, unblocked_shape(shape, spec.scale_d))
                scale = np.asarray(scale, np.float32)
                arguments["out"] = Scaled(_matrix(rng, shape, out_dtype, usual_c, exact), scale)
            label = f"{count} x {m}x{n}x{k}, {'small integers' if exact else 'normal data'}"
            yield Sample(label, spec._with_extents(extents), arguments, exact, scale)


def _stored(spec: GemmFields, of_b: tuple[Any, ...]) -> tuple[Any, ...]:
    """From b's axes, those of packed weights."""
    return (*of_b[:-2], of_b[-1], of_b[-2]) if spec.layout_b == "col" else of_b


def random_b(
    rng: np.random.Generator,
    spec: GemmFields,
    shape: Shape,
    octaves: int,
    exact: bool = False,
    scale_layout: str | None = None,
) -> list[Any]:
    """One matrix, or a pair."""
    count = 1 + spec._epilogue.paired
    if scheme := spec._scheme:
        shape = _stored(spec, shape)
        order = random_order(rng, scheme, shape) if scheme.ordered else None
        packed = [random_weights(rng, scheme, shape, octaves, exact, order) for _ in range(count)]
        return [each.mT if spec.layout_b == "col" else each for each in packed]
    b: list[Any] = [
        with_scales(rng, each, spec.scale_b, octaves, exact, scale_layout)
        for _ in range(count)
        for each in [_matrix(rng, shape, spec._dtypes[1], spec.layout_b, exact)]
    ]
    return list(np.moveaxis(np.stack(b, -1), -1, 0)) if spec.layout_b == INTERLEAVED else b


def _sums_are_exact(spec: GemmFields, k: int, alpha: float, beta: float) -> bool:
    # In sixteenths, so that scalars such as 0.5 count too.
    largest = 16 * (abs(alpha) * k * LARGEST_INTEGER + abs(beta)) * LARGEST_INTEGER
    largest *= 2 ** (_EXACT_OCTAVES * (bool(spec.scale_a) + bool(spec.scale_b)))
    if scheme := spec._scheme:  # whose codes are larger, and which may have two scales
        largest *= 2 ** (
            scheme.format.encoding.bits - 1 + _EXACT_OCTAVES * (1 + scheme.format.has_global_scale)
        )
    if spec.precision == "fast" and k * LARGEST_INTEGER**2 >= _FAST_EXACT_BELOW:
        return False
    return (16 * alpha).is_integer() and (16 * beta).is_integer() and largest < _EXACT_BELOW


def _matrix(
    rng: np.random.Generator, shape: Shape, dtype: DType, layout: str, exact: bool
) -> NDArray[Any]:
    if layout == "row":
        return random_values(rng, shape, dtype, exact)
    return random_values(rng, (*shape[:-2], shape[-1], shape[-2]), dtype, exact).mT


def _offsets(rng: np.random.Generator, rows: int, groups: int) -> NDArray[np.int32]:
    """Some groups are empty, and a few rows may be left past the last."""
    shares = rng.exponential(size=groups) * (rng.random(groups) > 0.15) + 1e-9
    used = rows - rng.integers(rows // 16 + 1)
    return np.asarray(np.rint(np.cumsum(shares) / shares.sum() * used), np.int32)
