"""`gemm`: finds the spec that its operands imply, and calls that spec's plan."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.operands import possible_layouts, read_problem
from nvrtc_kernels.ops.gemm.spec import GemmSpec, sort_arguments
from nvrtc_kernels.plans.dispatch import Dispatcher


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    out: Any = None,
    out_dtype: Any = None,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """Returns alpha * a @ b + beta * c, summed in fp32.

    `a` is (..., M, K) and `b` is (..., K, N), in fp16 or bf16 with any strides. Batch axes
    broadcast, and so does `c`, which may be `out` itself and is not read if `beta` is 0.
    The result has the dtype of `out`, or else `out_dtype`, or else the operands'.
    """
    arrays, scalars = sort_arguments(a, b, c, alpha, beta, out)
    return _dispatcher.call(arrays, scalars, out_dtype, config, stream)


def implied_specs(tensors: Tensors, out_dtype: Any) -> Iterator[GemmSpec]:
    """The specs that these operands lie within, best first."""
    problem = read_problem(tensors)
    out = tensors.get("out")
    if out_dtype is None and out is not None:
        out_dtype = out.dtype
    for layout_a, layout_b, layout_d in product(
        possible_layouts(tensors["a"], "row"),
        possible_layouts(tensors["b"], "col"),
        possible_layouts(out, "row") if out and out.rank >= 2 else ["row"],
    ):
        yield GemmSpec(
            **problem.extents,
            dtype=problem.dtype,
            out_dtype=out_dtype,
            layout_a=layout_a,
            layout_b=layout_b,
            layout_d=layout_d,
        )


_dispatcher = Dispatcher(implied_specs)
