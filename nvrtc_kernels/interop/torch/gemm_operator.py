"""`gemm` and `grouped_gemm`, which autograd and torch.compile can follow."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.options import Call
from nvrtc_kernels.interop.gemm_gradients.backward import FACTORS, Backward
from nvrtc_kernels.interop.operands import one_or_pair, shape_of
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.autograd import Differentiable, Named, Place, Tensors
from nvrtc_kernels.interop.torch.batching import register_vmap
from nvrtc_kernels.interop.torch.eager import is_plain_eager
from nvrtc_kernels.interop.torch.gemm_framework import PyTorch, describe_inputs, saving_for_backward
from nvrtc_kernels.interop.torch.options import OptionSchema
from nvrtc_kernels.ops.gemm import api
from nvrtc_kernels.ops.gemm.options import (
    GEMM,
    GROUPED_GEMM,
    GemmOptions,
    GroupedGemmOptions,
    gemm_call,
    grouped_call,
)
from nvrtc_kernels.ops.gemm.results import parts_of, result_dtypes
from nvrtc_kernels.ops.gemm.shapes import result_shapes

_OPTIONS, _GROUPED_OPTIONS = OptionSchema("gemm", GEMM), OptionSchema("grouped_gemm", GROUPED_GEMM)


def gemm(a: Any, b: Any, c: Tensor | None = None, **options: Unpack[GemmOptions]) -> Any:
    """`nk.gemm` as an operator, with gradients. It has no `out` or `config`."""
    return _multiply(a, b, c, None, options)


def grouped_gemm(a: Any, b: Any, offsets: Tensor, **options: Unpack[GroupedGemmOptions]) -> Any:
    """`nk.grouped_gemm`, likewise."""
    _GROUPED_OPTIONS.require_known(options)
    return _multiply(a, b, None, offsets, options)


def _multiply(
    a: Any, b: Any, c: Tensor | None, offsets: Tensor | None, options: Mapping[str, Any]
) -> Any:
    operands = [a, *b] if isinstance(b, tuple) else [a, b]
    if not is_dynamo_compiling():
        values = [*operands, c, offsets, *_OPTIONS.values(options)]
        if is_plain_eager(*values) and not schema.needs_gradient(values):
            return _launch(a, b, c, offsets, options)

    factors, scaled = schema.flatten_scaled(operands)
    epilogue, inputs = options.get("epilogue"), options.get("inputs") or {}
    count, is_tuple = _count_results(epilogue)
    tensors = schema.tensors_in([factors, c, offsets, *scaled, *_OPTIONS.flatten(options)])
    schema.refuse_unfit("gemm", tensors, takes_dtensors=False)
    if schema.needs_gradient(tensors):
        _refuse_narrow_gradients([*scaled[0], *[x for x in factors if x.dtype.itemsize == 1]])
        of_product = schema.needs_gradient([*factors, c])
        epilogue, dtypes = saving_for_backward(
            epilogue,
            options.get("out_dtype"),
            factors[0].dtype,
            describe_inputs(inputs),
            of_product,
        )
        options = {**options, "epilogue": epilogue, "out_dtype": dtypes}
    results = gemm_operator(factors, c, offsets, *scaled, *_OPTIONS.flatten(options))
    return tuple(results[:count]) if is_tuple else results[0]


def _launch(a: Any, b: Any, c: Any, offsets: Any, options: Mapping[str, Any]) -> Any:
    if offsets is None:
        return api.gemm(a, b, c, **options)
    return api.grouped_gemm(a, b, offsets, **options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _count_results(epilogue: str | None) -> tuple[int, bool]:
    parts = parts_of(epilogue)
    return len(parts.reductions), parts.is_tuple


def _refuse_narrow_gradients(tensors: list[Tensor]) -> None:
    if schema.needs_gradient(tensors):
        raise UnsupportedError(
            "An FP8 operand of gemm, or its scale, requires a gradient, which only wider operands "
            "have. Detach it."
        )


def flat_arguments(
    factors: list[Any], inputs: dict[str, Any], options: dict[str, Any]
) -> list[Any]:
    """Of the operator, for a product whose factors and inputs are a graph's nodes."""
    flat = factors, None, None, *schema.flatten_scaled(factors)[1], *_OPTIONS.flatten(options)
    named = dict(zip(_PARAMETERS, flat, strict=True))
    named |= {"inputs_tensors": list(inputs.values()), "inputs_names": " ".join(inputs)}
    return list(named.values())


def _allocate(factors: list[Tensor], offsets: Tensor | None, **flat: Any) -> list[Tensor]:
    a, parts = factors[0], parts_of(flat["epilogue"])
    b = schema.restore_scaled(factors, *map(flat.__getitem__, schema.SCALED))[1]
    groups = None if offsets is None else offsets.numel()
    shapes = result_shapes(tuple(a.shape), shape_of(b), groups, parts)
    out_dtype = _OPTIONS.restore(flat).get("out_dtype")
    dtypes = map(schema.torch_dtype, result_dtypes(out_dtype, parts, schema.our_dtype(a.dtype)))
    return [a.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _restore(flat: Named) -> tuple[Any, list[Any], dict[str, Any]]:
    a, *b = schema.restore_scaled(flat["factors"], *map(flat.__getitem__, schema.SCALED))
    return a, b, _OPTIONS.restore(flat)


def _run(out: list[Tensor], **flat: Any) -> None:
    a, b, options = _restore(flat)
    with torch.no_grad():  # `_rule` answers for the gradients
        _launch(a, one_or_pair(b), flat["c"], flat["offsets"], options | {"out": out})


def gemm_operator_call(out: list[Tensor] | None, **flat: Any) -> Call:
    a, b, options = _restore(flat)
    weights = one_or_pair(b)
    if flat["offsets"] is None:
        return gemm_call(a, weights, flat["c"], out, options)
    return grouped_call(a, weights, flat["offsets"], out, options)


def _rule(
    named: Named, results: Tensors, gradients: Tensors, wanted: list[Place]
) -> Mapping[Place, Tensor]:
    a, b, options = _restore(named)
    backward = Backward(PyTorch(_multiply), a, b, named["c"], named["offsets"], options)
    lists = {"factors": FACTORS, "inputs_tensors": [*map(argument_name, options.get("inputs", ()))]}
    places = {name if i is None else lists[name][i]: (name, i) for name, i in wanted}
    return {
        places[name]: x for name, x in backward.gradients(results, gradients, [*places]).items()
    }


_OPERANDS = {"factors": "Tensor[]", "c": "Tensor?", "offsets": "Tensor?"}
_PARAMETERS = _OPERANDS | schema.SCALED | _OPTIONS.parameters
gemm_operator = Differentiable("gemm", _PARAMETERS, "Tensor[]", _run, _allocate, _rule)
register_vmap(gemm_operator, can_fold=lambda named: False)
