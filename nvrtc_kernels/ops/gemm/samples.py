"""Random GEMM problems within a spec."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_choice, parse_fp32
from nvrtc_kernels.core.sampling import sample_extents
from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm.operands import LAYOUTS
from nvrtc_kernels.ops.quantize.samples import with_scales

if TYPE_CHECKING:
    from nvrtc_kernels.ops.gemm.spec import GemmSpec

_REACH = {"m": 2047, "n": 2047, "k": 1023, "batch": 2}
_LARGEST_INTEGER = 2
_EXACT_BELOW = 2**24  # whole numbers below this are exact in fp32
_FAST_EXACT_BELOW = 2**13
_OCTAVES, _EXACT_OCTAVES = 8, 2  # that scales range over


def gemm_samples(
    spec: "GemmSpec",
    rng: np.random.Generator,
    alpha: float = 1.0,
    beta: float = 0.0,
    layout_c: str | None = None,
    integers: bool = False,
) -> Iterator[Sample]:
    """Normal data, unless `integers`; then small integers, if these scalars keep sums exact."""
    alpha, beta = parse_fp32(alpha, "alpha"), parse_fp32(beta, "beta")
    layout_c = parse_choice(layout_c or spec.layout_d, "layout_c", LAYOUTS)
    for extents in sample_extents({name: getattr(spec, name) for name in _REACH}, _REACH, rng):
        m, n, k, batch = extents.values()
        lead = () if batch == 1 else (batch,)
        kinds = [False] * (not integers) + [True] * _sums_are_exact(spec, k, alpha, beta)
        if not kinds:
            raise SpecError(
                f"With k = {k}, alpha = {alpha} and beta = {beta}, sums of integers are not exact. "
                "Use multiples of 1/16, or leave out `integers`."
            )
        for exact in kinds:
            a = _matrix(rng, (*lead, m, k), spec.dtype, spec.layout_a, exact)
            b = _matrix(rng, (*lead, k, n), spec.dtype_b or spec.dtype, spec.layout_b, exact)
            octaves = _EXACT_OCTAVES if exact else _OCTAVES
            arguments: dict[str, Any] = {
                "a": with_scales(rng, a, spec.scale_a, octaves, exact),
                "b": with_scales(rng, b, spec.scale_b, octaves, exact),
                "alpha": alpha,
                "beta": beta,
            }
            if beta:
                arguments["c"] = _matrix(rng, (*lead, m, n), spec.out_dtype, layout_c, exact)
            label = f"{batch} x {m}x{n}x{k}, {'small integers' if exact else 'normal data'}"
            yield Sample(label, spec._with_extents(extents), arguments, exact)


def _sums_are_exact(spec: "GemmSpec", k: int, alpha: float, beta: float) -> bool:
    # In sixteenths, so that scalars such as 0.5 count too.
    largest = 16 * (abs(alpha) * k * _LARGEST_INTEGER + abs(beta)) * _LARGEST_INTEGER
    largest *= 2 ** (_EXACT_OCTAVES * (bool(spec.scale_a) + bool(spec.scale_b)))
    if spec.precision == "fast" and k * _LARGEST_INTEGER**2 >= _FAST_EXACT_BELOW:
        return False
    return (16 * alpha).is_integer() and (16 * beta).is_integer() and largest < _EXACT_BELOW


def _matrix(
    rng: np.random.Generator, shape: Shape, dtype: str, layout: str, exact: bool
) -> NDArray[Any]:
    stored = shape if layout == "row" else (*shape[:-2], shape[-1], shape[-2])
    values: NDArray[Any] = (
        rng.integers(-_LARGEST_INTEGER, _LARGEST_INTEGER + 1, stored, np.int8)
        if exact
        else rng.standard_normal(stored, np.float32)
    )
    values = values.astype(parse_dtype(dtype).numpy)
    return values if layout == "row" else values.mT
