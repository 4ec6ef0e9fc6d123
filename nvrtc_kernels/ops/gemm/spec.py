"""What a GEMM computes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nvrtc_kernels.core.dtypes import FP32, DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import Extent
from nvrtc_kernels.core.fields import parse_choice, parse_flag, settle
from nvrtc_kernels.core.spec import Call, Tensors
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.gemm.arguments import Options, sort_arguments
from nvrtc_kernels.ops.gemm.operands import LAYOUTS, read_problem, require_layout
from nvrtc_kernels.ops.gemm.outcome import COORDINATES
from nvrtc_kernels.ops.gemm.product import ProductSpec, usual_result


@dataclass(frozen=True, kw_only=True)
class GemmSpec(ProductSpec):
    """d = epilogue(alpha * a @ b + beta * c), for a of (..., m, k) and b of (..., k, n).

    An extent is a number, a range, or None for any; `batch` is the product of the batch axes.
    Layouts are "row" or "col", and default to those of `x @ w.T`. `dtype_b` and `out_dtype` default
    to `dtype`, but the result of FP8 is bf16, and of int8 is int32. `scale_a`, `scale_b` and
    `scale_d` say how a `Scaled` operand or result shares its scales: "tensor", "row" or "column",
    or a block, such as "1x128". `inputs` declares the epilogue's, as {"bias": "bf16[n]"}.
    Every kernel takes an optional c of any layout, so the spec says nothing of it.
    """

    batch: Extent = 1
    layout_d: str = "row"
    batch_invariant: bool = False

    _operator = "gemm"
    _extents = ("m", "n", "k", "batch")
    _in_place = frozenset({("c", "out")})
    _is_grouped = False
    _coordinates = COORDINATES
    _typical_count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(
            self,
            layout_d=parse_choice(self.layout_d, "layout_d", LAYOUTS),
            batch_invariant=parse_flag(self.batch_invariant, "batch_invariant"),
        )

    def _call(
        self,
        a: Any,
        b: Any,
        c: Any = None,
        *,
        alpha: Any = 1.0,
        beta: Any = 1.0,
        inputs: Any = None,
        out: Any = None,
    ) -> Call:
        arrays, scalars, formats, given = sort_arguments(a, b, c, alpha, beta, inputs, out)
        return Call(arrays, scalars, Options(formats, given, not scalars["alpha"]))

    def _extents_of(self, tensors: Tensors) -> dict[str, int]:
        return read_problem(tensors).extents

    def _shapes(self, extents: Mapping[str, int]) -> tuple[Shape, Shape, Shape]:
        m, n, k, batch = (extents[name] for name in self._extents)
        lead = () if batch == 1 else (batch,)
        return (*lead, m, k), (*lead, k, n), (*lead, m, n)

    def _result(self, tensors: Tensors) -> Tensor:
        shape = read_problem(tensors).result_shape
        if "out" in tensors and tensors["out"].rank >= 2:
            require_layout(tensors["out"], self.layout_d, "layout_d")
        order = list(range(len(shape)))
        if self._result_is_column_major:
            order[-2:] = order[-1], order[-2]
        result = Tensor.dense("out", self._dtypes[2], shape, order)
        if "c" in tensors:
            self._check_c(tensors["c"], result)
        return result

    @property
    def _result_is_column_major(self) -> bool:
        return self.layout_d == "col"

    @property
    def _may_split(self) -> bool:
        return not self.batch_invariant

    @property
    def _c_dtypes(self) -> list[DType]:
        widens = self._outcome.c_dtype is FP32
        return [self._dtypes[2], *[usual_result(self._dtypes[0])] * widens]

    def _check_c(self, c: Tensor, result: Tensor) -> None:
        if not c.broadcasts_to(result.shape):
            raise SpecError(
                f"c has shape {c.shape}, which does not broadcast to the result's {result.shape}. "
                "Give each of its axes the result's size, or 1."
            )
        if c.dtype not in self._c_dtypes:
            raise SpecError(
                f"c is {c.dtype} and the result is {result.dtype}. Cast c, or set out_dtype."
            )
