"""The small kernels round the GEMMs: one sorts the choices by expert, and two move rows."""

from functools import cache
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BF16, FP32, INT32, DType
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, KernelStep, Program, tma_can_write
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.ops.arch.sm80 import WARP_THREADS
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack
from nvrtc_kernels.ops.moe.problem import MOST_EXPERTS, Problem

_SORT_WARPS = 8
_CHOICES_PER_BLOCK = 1024  # below which one block is faster than a second launch
_MOST_SORT_BLOCKS = 64  # each reads the counts of all
_MOVE_THREADS = 128
COMBINE, DISPATCH = "combine", "dispatch"


class Routing(NamedTuple):
    """The GEMMs have a row for each choice, in the order of the experts and then of the tokens.

    The choices that name no expert come last, past the final offset.
    """

    offsets: Tensor
    row_of_choice: Tensor  # this and the next are -1 for those
    token_of_row: Tensor
    weight_of_row: Tensor
    top: int


@cache
def sort_variant() -> Variant:
    params = declare_params(
        **dict.fromkeys(("ids", "weights"), pointer_to("const void")),
        **dict.fromkeys(("id_strides", "weight_strides"), LONG.array(2)),
        **dict.fromkeys(("block_counts", *Routing._fields[:3]), pointer_to("int")),
        weight_of_row=pointer_to("float"),
        **dict.fromkeys(("choices", "top", "run"), UINT),
        **dict.fromkeys(("experts", "id_bits", "weight_bits", "weights_are_bf16"), INT),
        only_counts=INT,
    )
    threads = _SORT_WARPS * WARP_THREADS
    return Variant("nk_moe_sort", "moe/sort_choices.cu.jinja", MOST_EXPERTS, params, threads)


def add_sort(program: Program, problem: Problem) -> Routing:
    sizes, ids, weights = problem.sizes, problem.tensors["experts"], problem.tensors["weights"]
    routing = Routing(
        program.add_scratch("offsets", INT32, (sizes.experts,)),
        program.add_scratch("row of each choice", INT32, (sizes.rows,)),
        program.add_scratch("token of each row", INT32, (sizes.rows,)),
        program.add_scratch("weight of each row", FP32, (sizes.rows,)),
        sizes.top,
    )
    blocks = max(1, min(ceil_div(sizes.rows, _CHOICES_PER_BLOCK), _MOST_SORT_BLOCKS))
    arguments: dict[str, Argument] = {
        **routing._asdict(),
        "block_counts": program.add_scratch("counts", INT32, (blocks * (sizes.experts + 1),)),
        "ids": ids,
        "id_strides": ids.strides,
        "id_bits": ids.dtype.bits,
        "weights": weights,
        "weight_strides": weights.strides,
        "weight_bits": weights.dtype.bits,
        "weights_are_bf16": weights.dtype is BF16,
        "choices": sizes.rows,
        "experts": sizes.experts,
        "run": round_up(ceil_div(sizes.rows, blocks * _SORT_WARPS), WARP_THREADS),
    }
    for only_counts in (True, False) if blocks > 1 else (False,):
        own = arguments | {"only_counts": only_counts}
        program.steps.append(KernelStep(sort_variant(), (blocks, 1, 1), own))
    return routing


class Move(NamedTuple):
    """One of the kernels that move rows between the tokens' order and the experts'."""

    function: str
    source: DType
    result: DType

    @property
    def width(self) -> int:
        """Of a vector. Rows of fp32 are single numbers."""
        return 1 if self.source is FP32 else ALIGNMENT // self.source.size


@cache
def move_variant(move: Move) -> Variant:
    params = declare_params(
        **{"from": pointer_to(f"const {move.source.cpp}")},
        to=pointer_to(move.result.cpp),
        rows=pointer_to("const int"),
        weights=pointer_to("const float"),
        **dict.fromkeys(("from_stride", "to_stride"), LONG),
        **dict.fromkeys(("tokens", "columns", "top", "vectors", "team_log2"), INT),
    )
    name, template = "nk_moe_{}_{}_to_{}".format(*move), "moe/move_rows.cu.jinja"
    return Variant(name, template, move, params, _MOVE_THREADS, blocks_per_sm=6)


def add_combine(
    program: Program, rows: Tensor, routing: Routing, result: Tensor, weighs: bool = False
) -> None:
    """Each token's row of `result` is the sum of the rows of its choices."""
    if result.size == 0:
        return
    move, to = Move(COMBINE, rows.dtype, result.dtype), result
    if move.width > 1 and not tma_can_write(result):
        to = program.add_scratch(f"aligned {result.buffer}", result.dtype, result.shape)
    _add_move(program, move, rows, to, routing, weighs)
    if to is not result:
        add_copy(program, to, result)


def add_dispatch(program: Program, source: Tensor, routing: Routing) -> Tensor:
    """A copy of a token's row for each of its choices. The rows past those are not written."""
    shape = routing.token_of_row.size, source.shape[1]
    rows = program.add_scratch(f"rows of {source.buffer}", source.dtype, shape)
    if rows.size:
        source = source if tma_can_write(source) else add_repack(program, source)
        _add_move(program, Move(DISPATCH, source.dtype, source.dtype), source, rows, routing, False)
    return rows


def _add_move(
    program: Program, move: Move, source: Tensor, result: Tensor, routing: Routing, weighs: bool
) -> None:
    tokens, columns = (result if move.function == COMBINE else source).shape
    vectors = 1 if move.function == COMBINE and routing.top > 4 else 2
    team_log2 = (ceil_div(columns, move.width * vectors) - 1).bit_length()
    arguments: dict[str, Argument] = {
        "top": routing.top,
        "weights": routing.weight_of_row if weighs else None,
        "from": source,
        "from_stride": source.strides[0],
        "to": result,
        "to_stride": result.strides[0],
        "rows": routing.row_of_choice,
        "tokens": tokens,
        "columns": columns,
        "vectors": vectors,
        "team_log2": team_log2,
    }
    program.add_kernel(
        move_variant(move), ceil_div(tokens * 2**team_log2, _MOVE_THREADS), arguments
    )
