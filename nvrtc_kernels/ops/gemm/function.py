"""`gemm`: finds the spec that its operands imply, and calls that spec's plan."""

from collections.abc import Iterator, Mapping
from typing import Any

from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.ops.gemm.arguments import Options, sort_arguments
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.implied import implied_fields
from nvrtc_kernels.ops.gemm.operands import possible_layouts, read_problem
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.plans.dispatch import Dispatcher


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    epilogue: str | None = None,
    inputs: Mapping[str, Any] | None = None,
    precision: str = "accurate",
    batch_invariant: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    config: GemmConfig | None = None,
    stream: Any = None,
) -> Any:
    """Returns epilogue(alpha * a @ b + beta * c).

    `a` is (..., M, K) and `b` is (..., K, N), with any strides, in fp64, fp32, fp16, bf16, int8 or
    FP8, which may be `Scaled`. Batch axes broadcast, and so does `c`, which may be `out` itself and
    is not read if `beta` is 0. `epilogue` is an expression in `acc`, the coordinates `g`, `m` and
    `n`, and the names of `inputs`. If `b` is a pair, it sees `acc0` and `acc1`.

    The result has the dtype of `out`, or else `out_dtype`, or else the operands' (bf16 for FP8,
    int32 for int8). `precision="tf32"` rounds fp32 operands to that, and "fast" leaves FP8 sums in
    the tensor cores' narrower accumulator. With `batch_invariant`, a row's bits do not depend on M
    or on the other rows.
    """
    arrays, scalars, formats, given = sort_arguments(a, b, c, alpha, beta, inputs, out)
    options = Options(
        formats, given, not scalars["alpha"], out_dtype, precision, epilogue, batch_invariant
    )
    return _dispatcher.call(arrays, scalars, options, config, stream)


def implied_specs(tensors: Tensors, options: Options) -> Iterator[GemmSpec]:
    """The specs that these operands lie within, best first."""
    problem, out = read_problem(tensors), tensors.get("out")
    own: dict[str, Any] = {**problem.extents, "batch_invariant": options.batch_invariant}
    for fields in implied_fields(tensors, options, problem.result_shape, GemmSpec._coordinates):
        for layout_d in possible_layouts(out, "row") if out and out.rank >= 2 else ["row"]:
            yield GemmSpec(**fields, **own, layout_d=layout_d)


_dispatcher = Dispatcher(implied_specs)
