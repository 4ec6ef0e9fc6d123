"""`torch.ops.nvrtc_kernels.gemm`."""

from typing import Any, Unpack

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.eager import is_plain_eager
from nvrtc_kernels.interop.torch.options import OptionSchema
from nvrtc_kernels.ops.gemm import api
from nvrtc_kernels.ops.gemm.options import GEMM, GemmOptions
from nvrtc_kernels.ops.gemm.problem import result_dtype, result_shape

_OPTIONS = OptionSchema("gemm", GEMM)


def gemm(a: Any, b: Any, c: Tensor | None = None, **options: Unpack[GemmOptions]) -> Tensor:
    """`nk.gemm` as an operator. It has no gradient, `out` or `config`."""
    operands = [a, *b] if isinstance(b, tuple) else [a, b]
    if not is_dynamo_compiling() and is_plain_eager(*operands, c, *_OPTIONS.values(options)):
        return api.gemm(a, b, c, **options)
    factors, scaled = schema.flatten_scaled(operands)
    arguments = (factors, c, *scaled, *_OPTIONS.flatten(options))
    schema.refuse_gradients("gemm", arguments)
    return _operator(*arguments)


def _allocate(factors: list[Tensor], **flat: Any) -> Tensor:
    schema.refuse_gradients("gemm", [factors, *flat.values()])
    a, b = factors[:2]
    dtype = flat["out_dtype"] or schema.usual_dtype(result_dtype, a.dtype)
    return a.new_empty(result_shape(tuple(a.shape), tuple(b.shape)), dtype=dtype)


def _run(out: Tensor, factors: list[Tensor], c: Tensor | None, **flat: Any) -> None:
    a, *b = schema.restore_scaled(factors, *map(flat.pop, schema.SCALED))
    api.gemm(a, tuple(b) if b[1:] else b[0], c, out=out, **_OPTIONS.restore(flat))


_PARAMETERS = {"factors": "Tensor[]", "c": "Tensor?", **schema.SCALED, **_OPTIONS.parameters}
_operator = schema.define("gemm", _PARAMETERS, "Tensor", _run, _allocate)
