"""`gemm`: finds the spec that its operands imply, and calls that spec's plan."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from nvrtc_kernels.core.scaled import split_scaled
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.gemm import schemes
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.operands import possible_layouts, read_problem
from nvrtc_kernels.ops.gemm.spec import GemmSpec, Options, sort_arguments
from nvrtc_kernels.ops.quantize.grid import read_grids
from nvrtc_kernels.plans.dispatch import Dispatcher


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    precision: str = "accurate",
    out: Any = None,
    out_dtype: Any = None,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """Returns alpha * a @ b + beta * c, summed in fp32.

    `a` is (..., M, K) and `b` is (..., K, N), with any strides, in fp16, bf16 or FP8, which may be
    `Scaled`. Batch axes broadcast, and so does `c`, which may be `out` itself and is not read if
    `beta` is 0. The result has the dtype of `out`, or else `out_dtype`, or else the operands' (bf16
    for FP8). `precision="fast"` leaves FP8 sums in the tensor cores' narrower accumulator.
    """
    arrays, scalars = sort_arguments(a, b, c, alpha, beta, out)
    options = Options(split_scaled(arrays), out_dtype, precision)
    return _dispatcher.call(arrays, scalars, options, config, stream)


def implied_specs(tensors: Tensors, options: Options) -> Iterator[GemmSpec]:
    """The specs that these operands lie within, best first."""
    problem = read_problem(tensors)
    grids = read_grids(tensors, options.formats, allowed=("a", "b"))
    out, out_dtype = tensors.get("out"), options.out_dtype
    if out_dtype is None and out is not None:
        out_dtype = out.dtype
    for layout_a, layout_b, layout_d, scale_a, scale_b in product(
        possible_layouts(tensors["a"], "row"),
        possible_layouts(tensors["b"], "col"),
        possible_layouts(out, "row") if out and out.rank >= 2 else ["row"],
        schemes.possible("a", grids.get("a")),
        schemes.possible("b", grids.get("b")),
    ):
        yield GemmSpec(
            **problem.extents,
            dtype=problem.dtype,
            dtype_b=problem.dtype_b,
            out_dtype=out_dtype,
            layout_a=layout_a,
            layout_b=layout_b,
            layout_d=layout_d,
            scale_a=scale_a,
            scale_b=scale_b,
            precision=options.precision,
        )


_dispatcher = Dispatcher(implied_specs)
