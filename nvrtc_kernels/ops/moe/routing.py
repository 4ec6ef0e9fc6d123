"""The small kernels round the GEMMs: one sorts the choices by expert, and one combines rows."""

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
_COMBINE_THREADS = 128


class Routing(NamedTuple):
    """The GEMMs have a row for each choice, in the order of the experts and then of the tokens.

    The choices that name no expert come last, past the final offset.
    """

    offsets: Tensor
    row_of_choice: Tensor  # this and the next are -1 for those
    token_of_row: Tensor
    weight_of_row: Tensor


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
        "top": sizes.top,
        "experts": sizes.experts,
        "run": round_up(ceil_div(sizes.rows, blocks * _SORT_WARPS), WARP_THREADS),
    }
    for only_counts in (True, False) if blocks > 1 else (False,):
        own = arguments | {"only_counts": only_counts}
        program.steps.append(KernelStep(sort_variant(), (blocks, 1, 1), own))
    return routing


class _Combine(NamedTuple):
    source: DType
    result: DType
    width: int  # of a vector


@cache
def combine_variant(source: DType, result: DType) -> Variant:
    """Rows of fp32 are single numbers."""
    params = declare_params(
        **{"from": pointer_to(f"const {source.cpp}")},
        to=pointer_to(result.cpp),
        rows=pointer_to("const int"),
        weights=pointer_to("const float"),
        **dict.fromkeys(("from_stride", "to_stride"), LONG),
        **dict.fromkeys(("to_rows", "columns", "terms", "vectors", "team_log2"), INT),
    )
    traits = _Combine(source, result, 1 if source is FP32 else ALIGNMENT // source.size)
    name, template = f"nk_moe_combine_{source}_to_{result}", "moe/combine_rows.cu.jinja"
    return Variant(name, template, traits, params, _COMBINE_THREADS, blocks_per_sm=5)


def add_combine(
    program: Program,
    source: Tensor,
    rows: Tensor,
    result: Tensor,
    terms: int = 1,
    weights: Tensor | None = None,
) -> None:
    """Each row of `result` is the sum of the `terms` rows of `source` that `rows` lists for it."""
    if result.size == 0:
        return
    variant = combine_variant(source.dtype, result.dtype)
    width = variant.traits.width  # type: ignore[attr-defined]

    def has_whole_vectors(tensor: Tensor) -> bool:
        return width == 1 or tensor.buffer in program.scratch or tma_can_write(tensor)

    if source.size and not has_whole_vectors(source):
        source = add_repack(program, source)
    to = result
    if not has_whole_vectors(result):
        to = program.add_scratch(f"aligned {result.buffer}", result.dtype, result.shape)
    vectors = 1 if terms > 2 or width == 1 else 4
    team_log2 = (ceil_div(result.shape[1], width * vectors) - 1).bit_length()
    arguments: dict[str, Argument] = {
        "from": source,
        "from_stride": source.strides[0],
        "to": to,
        "to_stride": to.strides[0],
        "rows": rows,
        "weights": weights,
        "to_rows": result.shape[0],
        "columns": result.shape[1],
        "terms": terms,
        "vectors": vectors,
        "team_log2": team_log2,
    }
    blocks = ceil_div(result.shape[0] * 2**team_log2, _COMBINE_THREADS)
    program.add_kernel(variant, blocks, arguments)
    if to is not result:
        add_copy(program, to, result)


def add_gathered(program: Program, source: Tensor, routing: Routing) -> Tensor:
    """A copy with the token's row for each row of the GEMMs."""
    shape = routing.token_of_row.size, source.shape[1]
    gathered = program.add_scratch(f"gathered {source.buffer}", source.dtype, shape)
    add_combine(program, source, routing.token_of_row, gathered)
    return gathered
