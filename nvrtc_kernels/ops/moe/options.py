"""The options of `moe`, and how its arguments become a call."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import BF16, FP16, FP32
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.options import Array, Arrays, Call, Constant, Inputs, Keywords
from nvrtc_kernels.ops.gemm.packed import split_packed

W_IN, W_OUT = ("w_in", "w_in[1]"), ("w_out",)  # the names of each GEMM's weights in a call
SAVED = "preactivations"
CONCATENATED, INTERLEAVED = FUSED = ("concatenated", "interleaved")
FLOATS = FP32, BF16, FP16


class LayerOptions(TypedDict, total=False):
    epilogue: Annotated[str | None, Constant(declare.value("str", "As 'silu(acc0) * acc1'."))]
    inputs: Annotated[Mapping[str, Any] | None, Inputs()]
    out_bias: Annotated[Any, Array(dtypes=FLOATS, help="Of the second GEMM's bias, if any.")]
    fused: Annotated[str | None, Constant(declare.choice(FUSED, "How w_in holds a pair."))]


class MoeOptions(LayerOptions, total=False):
    return_preactivations: Annotated[bool, Constant(declare.switch("Also return those."))]


LAYER, MOE = Keywords(LayerOptions), Keywords(MoeOptions)


def each_of(w_in: Any) -> list[Any]:
    """Dynamo traces this."""
    if not isinstance(w_in, (tuple, list)):
        return [w_in]
    if len(w_in) != len(W_IN):
        raise SpecError(f"w_in holds {len(w_in)}. Give one array, or a pair.")
    return list(w_in)


def operands(x: Any, experts: Any, weights: Any, w_in: Any, w_out: Any) -> Arrays:
    first = dict(zip(W_IN, each_of(w_in), strict=False))
    return {"x": x, "experts": experts, "weights": weights, **first, "w_out": w_out}


def packed_option(names: tuple[str, ...]) -> str:
    return f"packed {names[0]}"


def with_bytes(call: Call) -> Call:
    """In place of any packed weights."""
    for names in (W_IN, W_OUT):
        call = split_packed(call, names, packed_option(names))
    return call


def moe_call(arrays: Arrays, out: Any, options: Mapping[str, Any]) -> Call:
    given = out if isinstance(out, tuple | list) else [out]
    if len(given) > 2:
        raise SpecError(f"out holds {len(given)}. Give y, or (y, {SAVED}).")
    results = {name: x for name, x in zip(("out", SAVED), given, strict=False) if x is not None}
    return with_bytes(MOE.call(arrays, options, results))
