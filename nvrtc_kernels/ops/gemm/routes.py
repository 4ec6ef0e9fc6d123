"""How a GEMM's operands reach a kernel: which way round, in what dtype, and with what scaling."""

from dataclasses import replace
from typing import TYPE_CHECKING

from nvrtc_kernels.core.dtypes import BF16, FP8
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.tensor import ALIGNMENT
from nvrtc_kernels.ops.gemm import schemes
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.cost import Shape
from nvrtc_kernels.ops.gemm.hopper import NARROW_WIDTHS
from nvrtc_kernels.ops.gemm.tiling import Operands, Scaling

if TYPE_CHECKING:
    from nvrtc_kernels.ops.gemm.product import ProductSpec

# On load, the weights are converted again for every 128 rows. Ahead, they move 5x the bytes.
_MOST_ROWS_ON_LOAD = 512
# Fewer have the narrow kernels, and more lose little by being rounded up to whole tiles.
_TURNED_ROWS = range(max(NARROW_WIDTHS) + 1, 4096)


def routes(spec: "ProductSpec", config: GemmConfig, shape: Shape) -> list[Operands]:
    """Those that agree with `config`, whose family is set, and that suit this shape."""
    usual, *others = _unturned(spec, config, shape.m)
    turned = replace(usual, turned=True)
    may_turn = usual.may_turn and config.family == "hopper"
    if config.turned and not may_turn:
        raise SpecError(
            "turned is True. Leave it out: it is for a 16-bit x @ w.T with a 16-bit result, and no "
            "epilogue, groups or narrow tile, in the hopper family."
        )
    if config.turned:
        return [turned]
    is_free = config.turned is None and not config.tile and not config.cluster
    rows, columns = (shape.n, shape.m) if usual.outcome.transposed else (shape.m, shape.n)
    suits = rows in _TURNED_ROWS and columns * usual.out_dtype.size % ALIGNMENT == 0
    return [usual, *others, *[turned] * (may_turn and is_free and suits)]


def _unturned(spec: "ProductSpec", config: GemmConfig, rows: int) -> list[Operands]:
    may_swap = not spec._is_grouped and config.family == "hopper"
    is_free = not config.tile and not config.cluster
    can_convert = may_swap and schemes.is_mx(spec.scale_b) and spec.layout_b == "col"
    if config.dequantize and not (can_convert if config.dequantize == "on_load" else spec._is_mx):
        raise SpecError(
            f"dequantize is {config.dequantize!r}. Leave it out: 'ahead' is for MXFP8 operands, "
            "and 'on_load' for an MXFP8 b that is column-major, in the hopper family."
        )
    if config.family == "portable":
        transposed = spec._result_is_column_major and not spec._outcome.paired
        operands = _oriented(spec, transposed)
        if operands.is_full_precision:  # only values of 16 bits can be transposed as they are read
            operands = replace(operands, a_is_k_major=True, b_is_k_major=True)
        return [operands]
    usual = "on_load" if can_convert and is_free and rows <= _MOST_ROWS_ON_LOAD else "ahead"
    if (config.dequantize or usual) == "on_load":
        outcome = replace(spec._outcome, transposed=True)
        weights = spec._dtypes[1]
        return [Operands(weights, BF16, True, True, outcome, Scaling.EACH_STEP, 0, narrow=True)]
    narrow = replace(_oriented(spec, transposed=True), b_is_k_major=True, narrow=True)
    if may_swap and config.tile and config.tile[1] in NARROW_WIDTHS:
        return [narrow]
    few_rows = may_swap and is_free and rows <= max(NARROW_WIDTHS) and spec.layout_a == "row"
    return [_oriented(spec, spec._result_is_column_major), *[narrow] * few_rows]


def _oriented(spec: "ProductSpec", transposed: bool) -> Operands:
    turn = -1 if transposed else 1
    dtype_a, dtype_b = ([BF16, BF16] if spec._is_mx else spec._dtypes[:2])[::turn]
    majors = [spec.layout_a == "row", spec.layout_b == "col"][::turn]
    if dtype_a.size == 1 or spec.precision == "tf32":
        majors = [True, True]  # their MMA takes no other layout, so any other is copied
    majors[0] |= spec._is_grouped  # TMA could not start a column of a at any group's first row
    scales = [spec.scale_a, spec.scale_b][::turn] if dtype_a in FP8 else [None, None]
    scaling = Scaling.EACH_TILE if any(scales) else Scaling.NONE
    return Operands(
        dtype_a,
        dtype_b,
        majors[0],
        majors[1],
        replace(spec._outcome, transposed=transposed),
        scaling=Scaling.EACH_STEP if any(map(schemes.is_blocked, scales)) else scaling,
        column_group=1 if schemes.varies_by_line(scales[1]) else 64,
        precision=spec.precision,
        grouped=spec._is_grouped,
    )
