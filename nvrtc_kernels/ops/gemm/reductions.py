"""An epilogue's reductions: room for their partial results, and the kernel that joins those."""

from functools import cache
from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.tensor import Shape, Tensor, merge_axes
from nvrtc_kernels.ops.arch.sm80 import WARP_THREADS
from nvrtc_kernels.ops.copy.lowering import add_copy
from nvrtc_kernels.ops.gemm.epilogue import BLOCK_STRIDES, Epilogue, Result

_THREADS = 1024

Block = tuple[int, int]  # the kernel's rows and columns that one warp reduces


class _Join(NamedTuple):
    operation: str
    real: DType
    dtype: DType


class Partials(NamedTuple):
    """Those of one reduction. For each matrix and each block, there is one for every line."""

    tensor: Tensor | None
    strides: tuple[int, int] = 0, 0  # of a matrix, and of a block
    blocks: int = 0
    block_rows: int = 0  # if the groups share the blocks, and so the offsets decide whose they are


def join_variant(epilogue: Epilogue, result: Result) -> Variant:
    assert result.reduction
    return _join_variant(_Join(result.reduction.operation, epilogue.real, result.dtype))


@cache
def _join_variant(join: _Join) -> Variant:
    params = declare_params(
        partials=pointer_to(f"const {join.real.cpp}"),
        strides=BLOCK_STRIDES,
        result=pointer_to(join.dtype.cpp),
        result_strides=LONG.array(2),
        offsets=pointer_to("const int"),
        offsets_stride=LONG,
        **dict.fromkeys(("matrices", "lines"), UINT),
        **dict.fromkeys(("blocks", "block_rows", "rows"), INT),
    )
    name = "nk_join_{}_{}_to_{}".format(*join)
    return Variant(name, "gemm/join_partials.cu.jinja", join, params, _THREADS)


def add_partials(
    program: Program, epilogue: Epilogue, shape: Shape, block: Block, is_grouped: bool
) -> list[Partials]:
    """`shape` is the kernel's. In a grouped GEMM, its batch is the groups."""
    found, matrices = [], prod(shape[:-2])
    for result in epilogue.reductions:
        axis = -2 if epilogue.runs_down(result) else -1
        blocks, lines = ceil_div(shape[axis], block[axis]), shape[-3 - axis]
        by_group, name = is_grouped and axis == -2, f"partial results of {result.name}"
        if is_grouped:
            tensor = program.add_scratch(name, epilogue.real, (blocks + matrices * by_group, lines))
            strides = tensor.strides[0] * by_group, tensor.strides[0]
        else:
            tensor = program.add_scratch(name, epilogue.real, (matrices, blocks, lines))
            strides = tensor.strides[0], tensor.strides[1]
        found.append(Partials(tensor, strides, blocks, block[0] * by_group))
    return found


def add_join(
    program: Program,
    variant: Variant,
    partials: Partials,
    result: Tensor,
    offsets: Tensor | None = None,
    rows: int = 0,
) -> None:
    """`result` has its batch axes, and then its lines."""
    if result.size == 0:
        return
    *batch, lines = result.shape
    is_in_place = len(merge_axes(tuple(batch), [result.strides])[0]) <= 1
    name = f"dense {result.buffer}"
    to = result if is_in_place else program.add_scratch(name, result.dtype, result.shape)
    (matrix_strides,) = merge_axes(tuple(batch), [to.strides])[1]
    offsets = offsets if partials.block_rows else None
    arguments: dict[str, Argument] = {
        "partials": partials.tensor,
        "strides": partials.strides,
        "result": to,
        "result_strides": (sum(matrix_strides), to.strides[-1]),
        "offsets": offsets,
        "offsets_stride": offsets.strides[0] if offsets else 0,
        "matrices": prod(batch),
        "lines": lines,
        "blocks": partials.blocks,
        "block_rows": partials.block_rows,
        "rows": rows,
    }
    program.add_kernel(variant, prod(batch) * ceil_div(lines, WARP_THREADS), arguments)
    if not is_in_place:
        add_copy(program, to, result)
