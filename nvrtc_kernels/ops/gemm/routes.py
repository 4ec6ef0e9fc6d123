"""How a GEMM's operands reach a kernel: which way round, in what dtype, and with what scaling."""

from typing import TYPE_CHECKING, NamedTuple

from nvrtc_kernels.core.dtypes import BF16, FP8
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm import schemes
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.tiling import Operands, Scaling
from nvrtc_kernels.ops.hopper import require_hopper

if TYPE_CHECKING:
    from nvrtc_kernels.ops.gemm.spec import GemmSpec

# On load, the weights are converted again for every 128 rows. Ahead, they move 5x the bytes.
_MOST_ROWS_ON_LOAD = 512


class Route(NamedTuple):
    operands: Operands
    transposed: bool  # the kernel computes out.T = b.T @ a.T
    dequantize: str | None = None


def routes(spec: "GemmSpec", target: Target, config: GemmConfig | None, rows: int) -> list[Route]:
    """Those that agree with `config`, the best for this many rows first."""
    require_hopper(target)
    config = config or GemmConfig()
    found = [_usual(spec)]
    if schemes.is_mx(spec.scale_b) and spec.layout_b == "col" and config.family != "collective":
        _, weights, out_dtype = spec._dtypes
        operands = Operands(weights, BF16, out_dtype, True, True, Scaling.EACH_STEP, column_group=0)
        first = rows <= _MOST_ROWS_ON_LOAD and not config.tile and not config.cluster
        found.insert(0 if first else 1, Route(operands, True, "on_load"))
    agreeing = [route for route in found if config.dequantize in (None, route.dequantize)]
    if not agreeing:
        raise SpecError(
            f"dequantize is {config.dequantize!r}. Leave it out: 'ahead' is for MXFP8 operands, "
            "and 'on_load' for an MXFP8 b that is column-major, in the default family."
        )
    return agreeing


def _usual(spec: "GemmSpec") -> Route:
    """The kernel's result is row-major."""
    transposed = spec.layout_d == "col"
    turn = -1 if transposed else 1
    *dtypes, out_dtype = spec._dtypes
    dtype_a, dtype_b = dtypes[::turn]
    a_is_k_major, b_is_k_major = [spec.layout_a == "row", spec.layout_b == "col"][::turn]
    if spec._is_mx:
        return Route(
            Operands(BF16, BF16, out_dtype, a_is_k_major, b_is_k_major), transposed, "ahead"
        )
    if dtype_a not in FP8:
        return Route(Operands(dtype_a, dtype_b, out_dtype, a_is_k_major, b_is_k_major), transposed)

    scales = [spec.scale_a, spec.scale_b][::turn]
    scaling = Scaling.EACH_TILE if any(scales) else Scaling.NONE
    operands = Operands(
        dtype_a,
        dtype_b,
        out_dtype,
        a_is_k_major=True,  # FP8 wgmma takes no other layout, so any other is copied
        b_is_k_major=True,
        scaling=Scaling.EACH_STEP if any(map(schemes.is_blocked, scales)) else scaling,
        column_group=1 if schemes.varies_by_line(scales[1]) else 64,
        fast=spec.precision == "fast",
    )
    return Route(operands, transposed)
