"""The `hopper` GEMM kernel's parameters, and their values for a call."""

from typing import TYPE_CHECKING

from nvrtc_kernels.core.params import (
    INT,
    TENSOR_MAP,
    Params,
)
from nvrtc_kernels.core.program import (
    Argument,
    Program,
    TensorMap,
    tma_can_write,
)
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops import hopper
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.tiling import Views

if TYPE_CHECKING:
    from nvrtc_kernels.ops.gemm.hopper import HopperGemm

_FEW_PATCHES = 4  # along a side of the result; then most loads come from memory, not L2
_TURNED_BOX_ROWS = 8


def declare(kernel: "HopperGemm") -> Params:
    operands = kernel.operands
    parts = dict(zip("ab", operands.parts, strict=True))
    sides = zip(parts.items(), kernel.trims, strict=True)
    fields = {name: TENSOR_MAP.array(count * (1 + trims)) for (name, count), trims in sides}
    if not kernel.stores_directly:
        fields |= {"c_map": TENSOR_MAP, "d_map": TENSOR_MAP, "has_d_map": INT}
    fields |= {"k_steps": INT, "tile_columns": INT, "stages": INT}
    fields |= {"cluster": INT.array(2), "is_turned": INT, "one_wave_stages": INT}
    return launch.declare(operands, fields)


def add_steps(
    program: Program, kernel: "HopperGemm", views: Views, splits: int, target: Target
) -> None:
    own, is_turned = _staging(kernel, views), kernel.operands.turned
    if is_turned:
        views = views._replace(c=views.c and views.c.transposed(), d=views.d.transposed())
    is_streamed = min(kernel.patch_grid(*views.d.shape[2:])) <= _FEW_PATCHES
    own |= _loading(kernel, views, is_streamed)
    own |= {"tile_columns": kernel.result_tile[1], "stages": kernel.stages}
    own |= {"cluster": kernel.cluster, "is_turned": is_turned}
    own |= {"one_wave_stages": kernel.one_wave_stages}
    launch.add_steps(program, kernel, views, splits, target, own)


def _loading(kernel: "HopperGemm", views: Views, is_streamed: bool) -> dict[str, Argument]:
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


def _staging(kernel: "HopperGemm", views: Views) -> dict[str, Argument]:
    if kernel.stores_directly:
        return {}
    c, d = views.c, views.d
    d_box = (
        _TURNED_BOX_ROWS if kernel.operands.turned else hopper.MMA_ROWS // 4,
        kernel.chunk_columns,
    )
    c_rows = hopper.MMA_ROWS if kernel.operands.turned else kernel.result_tile[0]
    has_d_map = tma_can_write(d) or not kernel.writes_any_view  # then it may be padded scratch
    return {
        "c_map": c and TensorMap(c, (c_rows, hopper.SLAB_ROW_BYTES // c.dtype.size)),
        "d_map": TensorMap(d, d_box) if has_d_map else None,
        "has_d_map": has_d_map,
    }
