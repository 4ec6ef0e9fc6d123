"""`torch.ops.nvrtc_kernels.gemm`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.ops.gemm import function


def gemm(
    a: Any,
    b: Any,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    epilogue: str | None = None,
    inputs: Mapping[str, Any] | None = None,
    precision: str = "accurate",
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`nk.gemm` as an operator. It has no gradient."""
    factors, scaled = schema.flatten_scaled([a, *b] if isinstance(b, tuple) else [a, b])
    settings = alpha, beta, epilogue, precision, batch_invariant
    arguments = (factors, c, out_dtype, *scaled, *schema.flatten_inputs(inputs), *settings)
    schema.refuse_gradients("gemm", arguments)
    return _operator(*arguments)


def _allocate(factors: list[Tensor], out_dtype: torch.dtype | None, **others: Any) -> Tensor:
    schema.refuse_gradients("gemm", [factors, *others.values()])
    a, b = factors[:2]
    of_bytes = torch.bfloat16 if a.is_floating_point() else torch.int32
    dtype = out_dtype or (of_bytes if a.element_size() == 1 else a.dtype)
    batch = schema.broadcast_batches("gemm", *factors)
    return a.new_empty((*batch, a.shape[-2], b.shape[-1]), dtype=dtype)


def _run(out: Tensor, factors: list[Tensor], **options: Any) -> None:
    a, *b = schema.restore_scaled(factors, *map(options.pop, schema.SCALED))
    inputs = schema.restore_inputs(*map(options.pop, schema.INPUTS))
    function.gemm(a, tuple(b) if b[1:] else b[0], inputs=inputs, out=out, **options)


_PARAMETERS = {
    "factors": "Tensor[]",
    "c": "Tensor?",
    "out_dtype": "ScalarType?",
    **schema.SCALED,
    **schema.INPUTS,
    "alpha": "float",
    "beta": "float",
    "epilogue": "str?",
    "precision": "str",
    "batch_invariant": "bool",
}
_operator = schema.define("gemm", _PARAMETERS, "Tensor", _run, _allocate)
