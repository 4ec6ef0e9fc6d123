"""The parameters that the kernels on our own schedulers share, and the steps of a call."""

from collections.abc import Sequence
from math import prod

from nvrtc_kernels.core.dtypes import INT32
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Dim3
from nvrtc_kernels.core.params import INT, LONG, UINT, Params, ParamType, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, KernelStep, Program, Scalar
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm.epilogue import DEEPEST_INT8_SUM
from nvrtc_kernels.ops.gemm.kernel import Factor, GemmKernel, Views
from nvrtc_kernels.ops.gemm.paths import Operands, Scaling
from nvrtc_kernels.ops.gemm.reductions import add_join, add_partials, join_variant
from nvrtc_kernels.ops.gemm.shapes import Groups
from nvrtc_kernels.ops.gemm.split_k import Split, reduce_step, reduced_block, split
from nvrtc_kernels.ops.quantize.grid import SCALE_AXIS, ScaleGrid

_SCALE_STRIDES = ParamType("nk::gemm::ScaleStrides", f"qqq{SCALE_AXIS.code}q", 8)


def declare(operands: Operands, own: dict[str, ParamType]) -> Params:
    """`own` are a family's, and include k_steps."""
    fields = dict(own)
    if operands.scaling is not Scaling.NONE:
        for name, count in zip("ab", operands.tensor_counts, strict=True):
            fields[f"{name}_scales"] = pointer_to("const char").array(count)
            fields[f"{name}_scale_strides"] = _SCALE_STRIDES.array(count)
    if operands.gathers:
        fields["row_indices"] = pointer_to("const int")
    if operands.groups is not Groups.NONE:
        fields |= {"depth": INT} if operands.groups_along_k else {}
        fields |= {"offsets": pointer_to("const int"), "offsets_stride": LONG, "groups": UINT}
    else:
        fields["partials"] = pointer_to(operands.epilogue.accumulator_dtype.cpp)
        fields |= {"split_steps": INT, "units": UINT, "whole_tiles": UINT, "split_tiles": UINT}
    return declare_params(**fields, **operands.epilogue.params)


def depth(kernel: GemmKernel, views: Views) -> int:
    return views.a[0].data.shape[-1 if kernel.operands.a_is_k_major else -2]


def by_address(name: str, factors: Sequence[Factor]) -> dict[str, Argument]:
    """For a kernel that reads them without a tensor map."""
    data = [each.data.broadcast_to(each.data.shape) for each in factors]
    return {name: list(data), f"{name}_strides": tuple(x for y in data for x in y.byte_strides[:3])}


def both_by_address(kernel: GemmKernel, views: Views) -> dict[str, Argument]:
    return by_address("a", views.a) | by_address("b", views.b) | {"depth": depth(kernel, views)}


def add_steps(
    program: Program,
    kernel: GemmKernel,
    views: Views,
    splits: int,
    target: Target,
    own: dict[str, Argument],
) -> None:
    epilogue, c, offsets = kernel.operands.epilogue, views.c, views.offsets
    outer_batches, inner_batches, rows, columns = views.shape
    k_steps = ceil_div(depth(kernel, views), kernel.tile[2])
    down, across = grid = kernel.tile_grid(rows, columns)
    tiles = outer_batches * inner_batches * down * across
    way = _split(kernel, tiles, depth(kernel, views), splits, target)
    is_joined = kernel.joined > 1 and way.splits > 1
    has_partials = way.split_tiles and not is_joined
    block = reduced_block(epilogue) if has_partials else kernel.reduced_block
    reductions = add_partials(program, epilogue, views.shape, block, kernel.operands.grouped)
    known: dict[str, Argument] = {
        "c": c,
        "c_strides": c and c.strides,
        "d": list(views.d),
        "d_strides": [each.strides for each in views.d],
        "reductions": [each.tensor for each in reductions],
        "reduction_strides": [each.strides for each in reductions],
        "alpha": Scalar("alpha", default=1),
        "beta": Scalar("beta", default=1),
        "has_c": c is not None,
        "rows": rows,
        "columns": columns,
        "cluster_tiles_m": down,
        "cluster_tiles_n": across,
        "swizzle_rows": kernel.swizzle_rows(grid, target),
        "inner_batches": inner_batches,
        **views.inputs,
    }
    of_epilogue = {name: known[name] for name in epilogue.params}
    arguments = own | of_epilogue | _scales(kernel, views) | {"k_steps": k_steps}
    if views.row_indices:
        arguments["row_indices"] = views.row_indices
    units, later = way.units, []
    if offsets:
        groups = offsets.shape[0]
        arguments |= {"offsets": offsets, "offsets_stride": offsets.strides[0], "groups": groups}
        if kernel.operands.groups_along_k:
            arguments["depth"] = depth(kernel, views)
        else:
            units = (down + groups) * across  # at the most
    else:
        partials = None
        if has_partials:
            count = way.splits * way.split_tiles * prod(kernel.cluster)
            size = count * prod(kernel.compiled.tile[:2])
            partials = program.add_scratch("partials", epilogue.accumulator_dtype, (size,))
            later.append(reduce_step(kernel, way, partials, of_epilogue))
        arguments |= {"partials": partials, "split_steps": way.split_steps, "units": units}
        arguments |= {"whole_tiles": way.whole_tiles, "split_tiles": way.split_tiles}
    blocks: int | Dim3 = min(units, kernel.resident_clusters(target)) * prod(kernel.cluster)
    cluster = prod(kernel.cluster) // kernel.variant.cluster_size, 1, 1
    if is_joined:
        cluster = 1, int(way.splits), 1  # which no replay can change
        blocks = tiles, cluster[1], 1
    program.steps += [KernelStep(kernel.variant, blocks, arguments, cluster), *later]
    for result, each, view in zip(epilogue.reductions, reductions, views.reduced, strict=True):
        add_join(program, join_variant(epilogue, result), each, view, offsets, rows)


def _split(kernel: GemmKernel, tiles: int, depth: int, splits: int, target: Target) -> Split:
    epilogue, k_steps = kernel.operands.epilogue, ceil_div(depth, kernel.tile[2])
    if kernel.joined > 1:
        return split(tiles, tiles, k_steps, kernel.joined)
    clusters = kernel.sure_clusters(target)
    # The two kernels reduce blocks of different sizes, so one of them must finish every tile.
    may_split = kernel.can_split and not (epilogue.reductions and tiles > clusters)
    way = split(tiles, tiles % clusters, k_steps, splits if may_split else 1)
    if epilogue.accumulator_dtype is INT32 and depth > DEEPEST_INT8_SUM:
        # Every tile is split, so that each partial result fits int32. They are added in int64.
        split_steps = min(way.split_steps, DEEPEST_INT8_SUM // kernel.tile[2])
        return Split(0, tiles, ceil_div(k_steps, split_steps), split_steps)
    return way


def _scales(kernel: GemmKernel, views: Views) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    for name, factors in (("a", views.a), ("b", views.b)):
        if kernel.operands.scaling is not Scaling.NONE:
            grids = [factor.scales for factor in factors]
            arguments[f"{name}_scales"] = [x.view if x else None for x in grids]
            arguments[f"{name}_scale_strides"] = [_scale_strides(kernel, x) for x in grids]
    return arguments


def _scale_strides(kernel: GemmKernel, grid: ScaleGrid | None) -> tuple[int, ...] | None:
    if grid is None:
        return None
    span, depth = grid.axes()
    step_stride = {0: 0, 1: depth.per_1, 4: depth.per_4}[kernel.tile[2] >> depth.shift]
    return *grid.view.byte_strides[:2], step_stride, *span, depth.scales
