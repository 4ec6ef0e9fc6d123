"""The parameters that our own GEMM kernels share, and the steps of a call."""

from math import prod

from nvrtc_kernels.core.dtypes import INT32
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.params import (
    INT,
    LONG,
    UINT,
    Params,
    ParamType,
    declare_params,
    pointer_to,
)
from nvrtc_kernels.core.program import (
    Argument,
    KernelStep,
    Program,
    Scalar,
)
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.gemm.outcome import DEEPEST_INT8_SUM
from nvrtc_kernels.ops.gemm.reduction import Split, reduction_step, split
from nvrtc_kernels.ops.gemm.tiling import Operands, Scaling, Tiling, Views
from nvrtc_kernels.ops.quantize.grid import SCALE_AXIS, ScaleGrid

_BAND_HEIGHT = 2048  # rows: about the side of the square that a full grid covers
_NEIGHBOURS = 4
_SCALE_LAYOUT = ParamType("nk::gemm::ScaleLayout", f"qqq{SCALE_AXIS.code}q", 8)


def declare(operands: Operands, own: dict[str, ParamType]) -> Params:
    """`own` are a family's, and include k_steps."""
    fields, parts = dict(own), dict(zip("ab", operands.parts, strict=True))
    if operands.scaling is not Scaling.NONE:
        for name, count in parts.items():
            fields[f"{name}_scales"] = pointer_to("const char").array(count)
            fields[f"{name}_scale_layouts"] = _SCALE_LAYOUT.array(count)
    if operands.grouped:
        fields |= {"offsets": pointer_to("const int"), "offsets_stride": LONG, "groups": UINT}
    else:
        fields |= {"parts": pointer_to(operands.outcome.sum_dtype.cpp), "part_steps": INT}
        fields |= dict.fromkeys(("units", "whole_patches", "split_patches"), UINT)
    return declare_params(**fields, **operands.outcome.params)


def depth(kernel: Tiling, views: Views) -> int:
    return views.a[0].data.shape[-1 if kernel.operands.a_is_k_major else -2]


def add_steps(
    program: Program,
    kernel: Tiling,
    views: Views,
    splits: int,
    target: Target,
    own: dict[str, Argument],
) -> None:
    operands, (c, d, offsets) = kernel.operands, views[2:5]
    outer_batches, inner_batches, rows, columns = d.shape
    k_steps = ceil_div(depth(kernel, views), kernel.tile[2])
    patch_rows, patch_columns = kernel.patch_grid(rows, columns)
    finishing: dict[str, Argument] = {
        "c": c,
        "d": d,
        "c_strides": c and c.strides,
        "d_strides": d.strides,
        "alpha": Scalar("alpha"),
        "beta": Scalar("beta"),
        "has_c": c is not None,
        "rows": rows,
        "columns": columns,
        "patch_rows": patch_rows,
        "patch_columns": patch_columns,
        "band_rows": _band_rows(kernel, patch_rows, patch_columns, target),
        "inner_batches": inner_batches,
        **views.inputs,
    }
    arguments = own | finishing | _scales(kernel, views) | {"k_steps": k_steps}
    later = []
    if offsets:
        groups = offsets.shape[0]
        arguments |= {"offsets": offsets, "offsets_stride": offsets.strides[0], "groups": groups}
        units = (patch_rows + groups) * patch_columns  # at the most
    else:
        patches = outer_batches * inner_batches * patch_rows * patch_columns
        cut, parts = split(patches, k_steps, kernel.sure_clusters(target), splits), None
        if operands.outcome.sum_dtype is INT32 and depth(kernel, views) > DEEPEST_INT8_SUM:
            # Every tile is cut, into parts that fit int32. They are added up in int64.
            part_steps = min(cut.part_steps, DEEPEST_INT8_SUM // kernel.tile[2])
            cut = Split(0, patches, ceil_div(k_steps, part_steps), part_steps)
        if cut.split_patches:
            tiles = cut.parts * cut.split_patches * prod(kernel.cluster)
            size = tiles * prod(kernel.widest.tile[:2])
            parts = program.add_scratch("parts", operands.outcome.sum_dtype, (size,))
            later.append(reduction_step(kernel, cut, parts, finishing))
        units = cut.units
        arguments |= {"parts": parts, "part_steps": cut.part_steps, "units": units}
        arguments |= {"whole_patches": cut.whole_patches, "split_patches": cut.split_patches}
    blocks = min(units, kernel.resident_clusters(target)) * prod(kernel.cluster)
    cluster = prod(kernel.cluster) // kernel.variant.cluster_size
    program.steps += [KernelStep(kernel.variant, blocks, arguments, (cluster, 1, 1)), *later]


def _band_rows(kernel: Tiling, rows: int, columns: int, target: Target) -> int:
    """Small tiles wait for L2, which merges neighbouring blocks' requests for one line."""
    if kernel.runs_across(rows, columns):
        return 1
    is_one_wave = rows * columns <= kernel.resident_clusters(target)
    if kernel.has_short_steps and is_one_wave and rows > 2 * _NEIGHBOURS and rows % _NEIGHBOURS:
        return _NEIGHBOURS
    return min(_BAND_HEIGHT // (kernel.tile[0] * kernel.cluster[0]), rows)


def _scales(kernel: Tiling, views: Views) -> dict[str, Argument]:
    arguments: dict[str, Argument] = {}
    for name, factors in (("a", views.a), ("b", views.b)):
        if kernel.operands.scaling is not Scaling.NONE:
            grids = [factor.scales for factor in factors]
            arguments[f"{name}_scales"] = [x.view if x else None for x in grids]
            arguments[f"{name}_scale_layouts"] = [_scale_layout(kernel, x) for x in grids]
    return arguments


def _scale_layout(kernel: Tiling, grid: ScaleGrid | None) -> tuple[int, ...] | None:
    if grid is None:
        return None
    span, depth = grid.axes()
    step_stride = {0: 0, 1: depth.per_1, 4: depth.per_4}[kernel.tile[2] >> depth.shift]
    return *grid.view.byte_strides[:2], step_stride, *span, depth.scales
