"""The options of `gemm` and `grouped_gemm`."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import BF16, BOOL, FP8, FP16, FP32, FP64, INT8, INT32
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import PRECISIONS, parse_fp32, parse_supported_dtype
from nvrtc_kernels.core.options import (
    Arrays,
    Call,
    Constant,
    Inputs,
    Keywords,
    Number,
    Scalars,
    Switch,
)
from nvrtc_kernels.ops.gemm.packed import split_packed
from nvrtc_kernels.ops.gemm.results import MOST_RESULTS, RESULTS
from nvrtc_kernels.ops.weights.packed import PackedWeights

OPERAND_DTYPES = (FP16, BF16, *FP8, FP32, FP64, INT8)
_RESULT_DTYPES = (*OPERAND_DTYPES, INT32, BOOL)
_PRECISIONS = (*PRECISIONS, "tf32")
WEIGHTS = ("b", "b[1]")  # the names of b, and of its partner in a pair
LINEAR_WEIGHT = "weight"  # in place of b, its transpose
_MAY_BE_PACKED = {PackedWeights, tuple}


class _OutDTypes(Constant):
    """One dtype, or one for each of an epilogue's results."""

    def __init__(self) -> None:
        names = ", ".join(map(str, _RESULT_DTYPES))
        help = f"Of the result, or of each, joined by commas. One of: {names}."
        super().__init__(declare.value("dtypes", help, parse=self._parse))

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> Any:
        return tuple(value) if type(value) is list else value

    @staticmethod
    def _parse(given: Any, name: str) -> Any:
        def parse(each: Any) -> str | None:
            return None if each is None else parse_supported_dtype(each, name, _RESULT_DTYPES).name

        given = given.split(",") if isinstance(given, str) and "," in given else given
        return tuple(map(parse, given)) if isinstance(given, tuple | list) else parse(given)


class _SharedOptions(TypedDict, total=False):
    alpha: Annotated[float, Number(default=1.0)]
    epilogue: Annotated[str | None, Constant(declare.value("str", "As 'gelu(acc + bias)'."))]
    inputs: Annotated[Mapping[str, Any] | None, Inputs()]
    precision: Annotated[str, Constant(declare.choice(_PRECISIONS, "fast is for FP8.", "accurate"))]
    out_dtype: Annotated[Any, _OutDTypes()]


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
    call = GEMM.call(arrays, options, None if out is None else _named(out))
    return split_packed(call, WEIGHTS) if type(b) in _MAY_BE_PACKED else call


def grouped_call(a: Any, b: Any, offsets: Any, out: Any, options: Mapping[str, Any]) -> Call:
    arrays = _paired(a, b) if type(b) is tuple else {"a": a, "b": b}
    arrays |= {} if offsets is None else {"offsets": offsets}
    call = GROUPED_GEMM.call(arrays, options, None if out is None else _named(out))
    return split_packed(call, WEIGHTS) if type(b) in _MAY_BE_PACKED else call


def _paired(a: Any, b: tuple[Any, ...]) -> dict[str, Any]:
    if len(b) != len(WEIGHTS):
        raise SpecError(f"b is a tuple of {len(b)}. Give one matrix, or a pair.")
    return {"a": a, **dict(zip(WEIGHTS, b, strict=True))}


def _named(out: Any) -> dict[str, Any]:
    if type(out) not in (tuple, list):
        return {"out": out}
    if len(out) > MOST_RESULTS:
        raise SpecError(f"out has {len(out)} entries. Give one for each of the epilogue's results.")
    return {name: each for name, each in zip(RESULTS, out, strict=False) if each is not None}
