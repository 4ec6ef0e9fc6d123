"""Sorts a GEMM call's arguments into arrays, scalars and options."""

from typing import Any, NamedTuple

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.inputs import Given, sort_inputs
from nvrtc_kernels.core.fields import parse_fp32
from nvrtc_kernels.core.scaled import Formats, split_scaled
from nvrtc_kernels.ops.gemm.operands import WEIGHTS


class Options(NamedTuple):
    formats: Formats = ()
    inputs: Given = ()
    alpha_is_zero: bool = False
    # A plan's spec has these already.
    out_dtype: Any = None
    precision: str = "accurate"
    epilogue: str | None = None
    batch_invariant: bool = False


def sort_arguments(
    a: Any, b: Any, c: Any, alpha: Any, beta: Any, inputs: Any, out: Any, offsets: Any = None
) -> tuple[dict[str, Any], dict[str, float], Formats, Given]:
    """With a beta of 0, c is left out."""
    arrays = {"a": a, "b": b}
    if type(b) is tuple:
        if len(b) != len(WEIGHTS):
            raise SpecError(f"b is a tuple of {len(b)}. Give one matrix, or a pair.")
        arrays |= zip(WEIGHTS, b, strict=True)
    scalars = {"alpha": parse_fp32(alpha, "alpha"), "beta": parse_fp32(beta, "beta")}
    if c is not None and scalars["beta"]:
        arrays["c"] = c
    if offsets is not None:
        arrays["offsets"] = offsets
    given = () if inputs is None else sort_inputs(inputs, arrays, scalars)
    if out is not None:
        arrays["out"] = out
    return arrays, scalars, split_scaled(arrays), given
