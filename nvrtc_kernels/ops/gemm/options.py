"""The options of `gemm` and `grouped_gemm`."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import BF16, FP8, FP16, FP32, FP64, INT8, INT32
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import PRECISIONS, parse_fp32
from nvrtc_kernels.core.options import Call, Constant, Inputs, Keywords, Number, OutDType, Switch

OPERAND_DTYPES = (FP16, BF16, *FP8, FP32, FP64, INT8)
_PRECISIONS = (*PRECISIONS, "tf32")
WEIGHTS = ("b", "b[1]")  # the names of b, and of its partner in a pair
LINEAR_WEIGHT = "weight"  # in place of b, its transpose


class _SharedOptions(TypedDict, total=False):
    alpha: Annotated[float, Number(default=1.0)]
    epilogue: Annotated[str | None, Constant(declare.value("str", "As 'gelu(acc + bias)'."))]
    inputs: Annotated[Mapping[str, Any] | None, Inputs()]
    precision: Annotated[str, Constant(declare.choice(_PRECISIONS, "fast is for FP8.", "accurate"))]
    out_dtype: Annotated[Any, OutDType((*OPERAND_DTYPES, INT32))]


class GemmOptions(_SharedOptions, total=False):
    beta: Annotated[float, Number(default=1.0)]
    batch_invariant: Annotated[bool, Constant(declare.switch("Never split K."))]


class GroupedGemmOptions(_SharedOptions, total=False):
    batch_invariant: Annotated[bool, Switch()]  # it always holds


SHARED, GEMM, GROUPED_GEMM = map(Keywords, (_SharedOptions, GemmOptions, GroupedGemmOptions))


def gemm_call(a: Any, b: Any, c: Any, out: Any, options: Mapping[str, Any]) -> Call:
    """With a beta of 0, c is left out."""
    arrays = _paired(a, b) if type(b) is tuple else {"a": a, "b": b}
    if c is not None and parse_fp32(options.get("beta", 1.0), "beta"):
        arrays["c"] = c
    return GEMM.call(arrays, options, None if out is None else {"out": out})


def grouped_call(a: Any, b: Any, offsets: Any, out: Any, options: Mapping[str, Any]) -> Call:
    arrays = _paired(a, b) if type(b) is tuple else {"a": a, "b": b}
    arrays |= {} if offsets is None else {"offsets": offsets}
    return GROUPED_GEMM.call(arrays, options, None if out is None else {"out": out})


def _paired(a: Any, b: tuple[Any, ...]) -> dict[str, Any]:
    if len(b) != len(WEIGHTS):
        raise SpecError(f"b is a tuple of {len(b)}. Give one matrix, or a pair.")
    return {"a": a, **dict(zip(WEIGHTS, b, strict=True))}
