"""What the forward call must write, beside its results, for the gradients to read."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from nvrtc_kernels.core.dtypes import FP32, FP64, WIDE_FLOATS, DType
from nvrtc_kernels.core.expressions.inputs import InputType, argument_name
from nvrtc_kernels.interop.gemm_gradients.framework import Framework
from nvrtc_kernels.ops.gemm.gradient import Differentiated, differentiated, names_in
from nvrtc_kernels.ops.gemm.results import MOST_RESULTS, result_dtypes


class Input(NamedTuple):
    name: str
    type: InputType  # a tensor's needs no axes
    is_wanted: bool = False  # its gradient


def describe_inputs(
    framework: Framework, inputs: Mapping[str, Any], wanted: Collection[str] = ()
) -> tuple[Input, ...]:
    """`wanted` has names among a call's arrays."""
    types = (
        InputType(framework.dtype_of(x), () if hasattr(x, "shape") else None)
        for x in inputs.values()
    )
    return tuple(
        Input(name, each, argument_name(name) in wanted)
        for name, each in zip(inputs, types, strict=True)
    )


def differentiate(
    epilogue: str | None, inputs: tuple[Input, ...], is_grouped: bool
) -> Differentiated:
    return differentiated(epilogue, tuple((x.name, x.type) for x in inputs), is_grouped)


@lru_cache(maxsize=256)
def saving(
    epilogue: str | None,
    out_dtype: Any,
    operand: DType,
    inputs: tuple[Input, ...],
    of_product: bool,
) -> tuple[str | None, Any]:
    """The epilogue and `out_dtype`, with any pre-activations that the gradients will read.

    What is not saved is computed again. So it is for a maximum, where rounding would make ties.
    """
    found = differentiate(epilogue, inputs, is_grouped=False)
    parts, places = found.parts, found.results_to_save
    leaves = [x for i, each in enumerate(inputs) if each.is_wanted for x in found.reads_of(f"x{i}")]
    given = range(len(parts.reductions))
    trees = [found.gradient(leaf, given) for leaf in (*leaves, *found.accs * of_product)]
    is_read = any(name.startswith("z") for name in names_in(list(filter(None, trees))))
    missing = [text for text, at in zip(found.preactivations, places, strict=True) if at is None]
    if not is_read or not missing or found.has_maximum or len(given) + len(missing) > MOST_RESULTS:
        return epilogue, out_dtype
    dtypes = result_dtypes(out_dtype, parts, operand)
    own = {x for x, reduction in zip(dtypes, parts.reductions, strict=True) if not reduction}
    own &= set(WIDE_FLOATS)
    saved = own.pop() if len(own) == 1 else FP64 if FP64 in own else real_dtype(operand)
    names = (each.name for each in (*dtypes, *[saved] * len(missing)))
    return ", ".join([*parts.texts, *missing]), tuple(names)


def real_dtype(operand: DType) -> DType:
    """That an epilogue computes in."""
    return FP64 if operand is FP64 else FP32
