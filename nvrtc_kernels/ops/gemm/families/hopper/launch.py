"""A `hopper` kernel's variant, its parameters, and their values for a call."""

from functools import cache
from math import prod

from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, TENSOR_MAP, Params
from nvrtc_kernels.core.program import Argument, Program, TensorMap, tma_can_write
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.arch import sm90
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.epilogue import COMPILE_OPTIONS
from nvrtc_kernels.ops.gemm.families.hopper import gather
from nvrtc_kernels.ops.gemm.families.hopper.geometry import WARP_ROWS, Geometry, chunk_columns
from nvrtc_kernels.ops.gemm.kernel import Views

_FEW_TILES = 4  # along a side of the result; then most loads come from memory, not L2
_TRANSPOSED_BOX_ROWS = 8


@cache
def variant(kernel: Geometry) -> Variant:
    return Variant(
        name=f"nk_gemm_sm90_{kernel.label}" + f"_s{kernel.stages}" * (not kernel.has_runtime_width),
        template="gemm/sm90.cu.jinja",
        traits=kernel,
        params=_params(kernel),
        threads=(1 + kernel.consumers_in_block) * sm90.WARPGROUP_THREADS,
        shared_bytes=kernel.shared_bytes,
        cluster=(prod(kernel.cluster), 1, 1),
        build_seconds=0.15 + kernel.accumulators / 155 + 0.15 * kernel.has_runtime_width,
        family=kernel.family,
        precision="fast" if kernel.operands.fast else "accurate",
        options=COMPILE_OPTIONS,
        blocks_per_sm=1 + kernel.shares_its_sm,
    )


def _params(kernel: Geometry) -> Params:
    operands = kernel.operands
    counts = (1, 1) if operands.interleaved else operands.tensor_counts
    sides = zip("ab", counts, kernel.trims, strict=True)
    fields = {name: TENSOR_MAP.array(count * (1 + trims)) for name, count, trims in sides}
    if not kernel.stores_directly:
        fields["c_map"] = TENSOR_MAP
        if kernel.stages_inputs:
            fields["input_maps"] = TENSOR_MAP.array(len(operands.epilogue.whole_inputs))
        if count := len(operands.epilogue.matrices):
            fields |= {"d_maps": TENSOR_MAP.array(count), "has_d_map": INT}
    fields |= gather.PARAMS if operands.gathers else {}
    fields |= {"k_steps": INT, "tile_columns": INT, "stages": INT}
    fields |= {"cluster": INT.array(2), "is_swap_ab": INT, "one_wave_stages": INT}
    return launch.declare(operands, fields)


def add_steps(
    program: Program, kernel: Geometry, views: Views, splits: int, target: Target
) -> None:
    own, is_swap_ab = _staging(kernel, views), kernel.operands.swaps_at_launch
    if is_swap_ab:
        d = views.d[0].transposed()
        views = views._replace(c=views.c and views.c.transposed(), d=[d], shape=d.shape)
    is_streamed = min(kernel.tile_grid(*views.shape[2:])) <= _FEW_TILES
    own |= _loading(kernel, views, is_streamed) | gather.arguments(views)
    own |= {"tile_columns": kernel.result_tile[1], "stages": kernel.stages}
    own |= {"cluster": kernel.cluster, "is_swap_ab": is_swap_ab}
    own |= {"one_wave_stages": kernel.one_wave_stages}
    launch.add_steps(program, kernel, views, splits, target, own)


def _loading(kernel: Geometry, views: Views, is_streamed: bool) -> dict[str, Argument]:
    operands = kernel.operands
    manner = {"rounds_to_tf32": operands.precision == "tf32", "is_streamed": is_streamed}
    arguments: dict[str, Argument] = {}
    for side, (name, factors) in enumerate((("a", views.a), ("b", views.b))):
        (full, columns), rows = kernel.boxes[side], factors[0].data.shape[-2]
        heights = [full * (rows >= full), rows % full] if kernel.trims[side] else [full]
        if operands.grouped and name == "a":
            heights = [min(full, rows)]
        tensors = [_from_any_row(x.data) if operands.groups_along_k else x.data for x in factors]
        arguments[name] = [
            TensorMap(x, (height, columns), **manner) if height else None
            for height in heights
            for x in tensors
        ]
    return arguments


def _from_any_row(operand: Tensor) -> Tensor:
    """Its inner batch axis then counts the rows that are skipped."""
    *_, rows, columns = operand.shape
    return operand.with_axes(
        (1, rows, rows, columns), (0, operand.strides[2], *operand.strides[2:])
    )


def _staging(kernel: Geometry, views: Views) -> dict[str, Argument]:
    if kernel.stores_directly:
        return {}
    c, is_swap_ab, rows = views.c, kernel.operands.swaps_at_launch, kernel.result_tile[0]
    c_box = sm90.MMA_ROWS if is_swap_ab else rows, chunk_columns(kernel.operands.epilogue.c_dtype)
    arguments: dict[str, Argument] = {"c_map": c and TensorMap(c, c_box)}
    if kernel.stages_inputs:
        inputs = (views.inputs[each.param] for each in kernel.operands.epilogue.whole_inputs)
        arguments["input_maps"] = [_input_map(each, views.shape, rows) for each in inputs]
    if views.d:
        # Any other is either one that TMA can write, or scratch memory with padded rows.
        has_d_map = tma_can_write(views.d[0]) or not kernel.writes_any_view
        d_rows = _TRANSPOSED_BOX_ROWS if is_swap_ab else WARP_ROWS
        maps = [TensorMap(each, (d_rows, chunk_columns(each.dtype))) for each in views.d]
        arguments |= {"d_maps": [maps[0] if has_d_map else None, *maps[1:]], "has_d_map": has_d_map}
    return arguments


def _input_map(tensor: Argument, shape: Shape, rows: int) -> TensorMap:
    """Any batch axis of the input's becomes the kernel's two."""
    assert isinstance(tensor, Tensor)
    step = tensor.strides[0] if tensor.rank == 3 else 0
    whole = tensor.with_axes(shape, (step * shape[1], step, *tensor.strides[-2:]))
    return TensorMap(whole, (rows, chunk_columns(tensor.dtype)))
