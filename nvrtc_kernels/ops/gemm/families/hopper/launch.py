"""A `hopper` kernel's variant, its parameters, and their values for a call."""

from functools import cache
from math import prod

from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, TENSOR_MAP, Params
from nvrtc_kernels.core.program import Argument, Program, TensorMap, tma_can_write
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.arch import sm90
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.epilogue import COMPILE_OPTIONS
from nvrtc_kernels.ops.gemm.families.hopper.geometry import Geometry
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
        threads=(1 + kernel.consumers) * sm90.WARPGROUP_THREADS,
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
        fields |= {"c_map": TENSOR_MAP, "d_map": TENSOR_MAP, "has_d_map": INT}
    fields |= {"k_steps": INT, "tile_columns": INT, "stages": INT}
    fields |= {"cluster": INT.array(2), "is_swap_ab": INT, "one_wave_stages": INT}
    return launch.declare(operands, fields)


def add_steps(
    program: Program, kernel: Geometry, views: Views, splits: int, target: Target
) -> None:
    own, is_swap_ab = _staging(kernel, views), kernel.operands.swaps_at_launch
    if is_swap_ab:
        views = views._replace(c=views.c and views.c.transposed(), d=views.d.transposed())
    is_streamed = min(kernel.tile_grid(*views.d.shape[2:])) <= _FEW_TILES
    own |= _loading(kernel, views, is_streamed)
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
        arguments[name] = [
            TensorMap(x.data, (height, columns), **manner) if height else None
            for height in heights
            for x in factors
        ]
    return arguments


def _staging(kernel: Geometry, views: Views) -> dict[str, Argument]:
    if kernel.stores_directly:
        return {}
    c, d, is_swap_ab = views.c, views.d, kernel.operands.swaps_at_launch
    d_box = _TRANSPOSED_BOX_ROWS if is_swap_ab else sm90.MMA_ROWS // 4, kernel.chunk_columns
    c_rows = sm90.MMA_ROWS if is_swap_ab else kernel.result_tile[0]
    has_d_map = tma_can_write(d) or not kernel.writes_any_view  # then it may be padded scratch
    return {
        "c_map": c and TensorMap(c, (c_rows, sm90.SLAB_ROW_BYTES // c.dtype.size)),
        "d_map": TensorMap(d, d_box) if has_d_map else None,
        "has_d_map": has_d_map,
    }
