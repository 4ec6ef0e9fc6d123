"""The `hopper` GEMM kernel: its geometry, its limits and its parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from math import prod

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div, round_up
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import (
    FLOAT,
    INT,
    LONG,
    TENSOR_MAP,
    UINT,
    Params,
    ParamType,
    declare_params,
    pointer_to,
)
from nvrtc_kernels.core.program import Argument, KernelStep, Scalar, TensorMap
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops import hopper
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.tiling import Operands, Scaling, Tiling, Views, require_known_cluster
from nvrtc_kernels.ops.quantize.grid import SCALE_AXIS, ScaleGrid

# For each tile height, the widths whose sums fit in registers.
TILE_WIDTHS = {
    64: (64, 128, 192, 256),
    128: (64, 128, 192, 256),
    192: (64, 128, 192),
    256: (64, 128),
}
_CONVERTING_WIDTHS = dict.fromkeys((64, 128), (16, 32, 64, 128))

_MOST_DEFAULT_STAGES = 8
_CHUNK_REGISTERS = 16
_MOST_HELD_CHUNKS = 4
_WORKING_REGISTERS = 40  # for addresses and counters, beside the sums and the held chunks
_BAND_HEIGHT = 2048  # rows: about the side of the square that a full grid covers

_SCALE_LAYOUT = ParamType("nk::gemm::ScaleLayout", f"qqq{SCALE_AXIS.code}q", 8)


@dataclass(frozen=True)
class HopperGemm(Tiling):
    """One kernel. The template reads these attributes."""

    stages: int

    batch_axes = 2

    @property
    def config(self) -> GemmConfig:
        return GemmConfig(family="hopper", tile=self.tile, stages=self.stages, cluster=self.cluster)

    @property
    def variant(self) -> Variant:
        return _variant(self)

    @property
    def mainloop(self) -> str:
        if self.operands.converts:
            return "converting"
        return "promoting" if self.operands.promotes else "chained"

    @property
    def epilogue(self) -> str:
        return "direct" if self.stores_directly else "tma"

    @property
    def atom_columns(self) -> int:
        """When sums are promoted, one MMA's result must fit beside them."""
        width, room = self.tile[1], self._spare_registers
        parts = next((n for n in (1, 2) if width // n // 2 <= room), 3)
        return width // parts if self.operands.promotes else width

    @property
    def atom(self) -> str:
        operands = self.operands
        major_a, major_b = (
            "K" if x else "MN" for x in (operands.a_is_k_major, operands.b_is_k_major)
        )
        a, source = (operands.dtype_b, "R") if operands.converts else (operands.dtype_a, "S")
        return hopper.mma_atom(self.atom_columns, a, operands.dtype_b, source, (major_a, major_b))

    @property
    def consumers(self) -> int:
        return 2 if self.tile[0] == 256 else self.tile[0] // hopper.MMA_ROWS

    @property
    def registers(self) -> hopper.Registers:
        return hopper.REGISTERS[self.consumers]

    @property
    def held_chunks(self) -> int:
        """How much of a finished tile waits in registers, to be stored under the next one."""
        chunks = self._sums * self.operands.out_dtype.size // 4 // _CHUNK_REGISTERS
        room = self._spare_registers
        if self.operands.promotes:  # for an MMA's result, and for scales that are read meanwhile
            room -= self.atom_columns // 2 + 2 * _CHUNK_REGISTERS
        return min(chunks, max(room, 0) // _CHUNK_REGISTERS, _MOST_HELD_CHUNKS)

    @property
    def box_a(self) -> tuple[int, int]:
        operands = self.operands
        return self._box(self.tile[0], operands.dtype_a, operands.a_is_k_major, self.cluster[1])

    @property
    def box_b(self) -> tuple[int, int]:
        operands = self.operands
        return self._box(self.tile[1], operands.dtype_b, operands.b_is_k_major, self.cluster[0])

    @property
    def stage_bytes(self) -> int:
        scales = self._scale_bytes(Scaling.EACH_STEP)
        return self.operand_tile_bytes + 2 * hopper.BARRIER_BYTES + scales

    @property
    def shared_bytes(self) -> int:
        writers = 0 if self.stores_directly else self.consumers * hopper.WRITER_BYTES
        return self.stages * self.stage_bytes + writers + self._scale_bytes(Scaling.EACH_TILE)

    def step(self, views: Views, transposed: bool, target: Target) -> KernelStep:
        outer_batches, inner_batches, m, n = views.d.shape
        k = views.a.shape[-1 if self.operands.a_is_k_major else -2]
        patch_rows, patch_columns = self.patch_grid(m, n)
        patches = outer_batches * inner_batches * patch_rows * patch_columns
        band_rows = _BAND_HEIGHT // (self.tile[0] * self.cluster[0])
        arguments: dict[str, Argument] = {
            "a": TensorMap(views.a, self.box_a),
            "b": TensorMap(views.b, self.box_b),
            **self._result_arguments(views.c, views.d),
            "alpha": Scalar("alpha"),
            "beta": Scalar("beta"),
            "has_c": views.c is not None,
            "transposed": transposed,
            "k_steps": ceil_div(k, self.tile[2]),
            "patches": patches,
            "patch_rows": patch_rows,
            "patch_columns": patch_columns,
            "band_rows": min(band_rows, patch_rows),
            "inner_batches": inner_batches,
        }
        if self.operands.scaling is not Scaling.NONE:
            for name, grid in (("a", views.a_scales), ("b", views.b_scales)):
                arguments[f"{name}_scales"] = grid.view if grid else None
                arguments[f"{name}_scale_layout"] = self._scale_layout(grid) if grid else None
        clusters = min(patches, self.resident_clusters(target))
        return KernelStep(self.variant, clusters * prod(self.cluster), arguments)

    @property
    def _sums(self) -> int:
        return self.tile[0] * self.tile[1] // (self.consumers * hopper.WARPGROUP_THREADS)

    @property
    def _spare_registers(self) -> int:
        working = _WORKING_REGISTERS - 8 * (self.operands.promotes and self.consumers == 3)
        return self.registers.consumer - self._sums - working

    def _scale_bytes(self, when: Scaling) -> int:
        """Of a slot of the scales' ring, with its barriers."""
        group = self.operands.column_group
        words = self.tile[0] + round_up(self.tile[1] // group if group else 0, 2)
        return 4 * words + 2 * hopper.BARRIER_BYTES if self.operands.scaling is when else 0

    def _scale_layout(self, grid: ScaleGrid) -> tuple[int, ...]:
        span, depth = grid.axes()
        step_stride = {0: 0, 1: depth.per_1, 4: depth.per_4}[self.tile[2] >> depth.shift]
        return *grid.view.byte_strides[:2], step_stride, *span, depth.scales

    def _result_arguments(self, c: Tensor | None, d: Tensor) -> dict[str, Argument]:
        if self.stores_directly:
            sizes = {"rows": d.shape[2], "columns": d.shape[3]}
            return {"c": c, "d": d, "c_strides": c and c.strides, "d_strides": d.strides, **sizes}
        columns = hopper.SLAB_ROW_BYTES // d.dtype.size
        return {
            "c": c and TensorMap(c, (self.tile[0], columns)),
            "d": TensorMap(d, (hopper.MMA_ROWS // 4, columns)),
        }

    def _box(self, span: int, dtype: DType, k_major: bool, sharers: int) -> tuple[int, int]:
        rows, columns = (span, self.tile[2]) if k_major else (self.tile[2], span)
        return hopper.tile_box(rows, columns, dtype, sharers)


def configure(
    operands: Operands, tile: tuple[int, ...], cluster: tuple[int, ...], stages: int | None
) -> HopperGemm:
    """Refuses what the kernel cannot do, and fills shared memory if `stages` is unset."""
    widths: Mapping[int, tuple[int, ...]] = _CONVERTING_WIDTHS if operands.converts else TILE_WIDTHS
    depths = [64, 128] if operands.dtype_a.size == 2 else [128]
    if tile[1] not in widths.get(tile[0], ()) or tile[2] not in depths:
        shapes = "; ".join(f"M = {m} with N in {each}" for m, each in widths.items())
        raise SpecError(f"tile is {tile}, which has no kernel. Use K in {depths}, and {shapes}.")
    if operands.converts and cluster != (1, 1):
        raise SpecError(f"cluster is {cluster}. With dequantize='on_load', leave it out.")
    require_known_cluster(cluster)
    bare = HopperGemm(operands, tile, cluster, stages=0)
    most = (HOPPER.shared_bytes - bare.shared_bytes) // bare.stage_bytes
    if most < 2:  # a slot is released only once the next one is in use
        raise SpecError(f"tile is {tile}, and shared memory cannot hold two. Use a smaller one.")
    kernel = replace(bare, stages=stages or min(most, _MOST_DEFAULT_STAGES))
    if kernel.stages > most:
        raise SpecError(
            f"stages is {stages}, which with tile {tile} needs {kernel.shared_bytes:,} bytes of "
            f"shared memory, and {HOPPER.name} has {HOPPER.shared_bytes:,}. Use at most {most}."
        )
    return kernel


@cache
def _variant(kernel: HopperGemm) -> Variant:
    return Variant(
        name=f"nk_gemm_{kernel.label}_s{kernel.stages}",
        template="gemm_hopper.cu.jinja",
        traits=kernel,
        params=_params(kernel),
        threads=(1 + kernel.consumers) * hopper.WARPGROUP_THREADS,
        shared_bytes=kernel.shared_bytes,
        cluster=(prod(kernel.cluster), 1, 1),
        build_seconds=0.4 + kernel.tile[0] * kernel.tile[1] / 2**16,
        sums="fast" if kernel.operands.fast else "accurate",
    )


def _params(kernel: HopperGemm) -> Params:
    fields = dict.fromkeys("abcd", TENSOR_MAP)
    if kernel.stores_directly:
        result = kernel.operands.out_dtype.cpp
        fields |= {"c": pointer_to(f"const {result}"), "d": pointer_to(result)}
        fields |= dict.fromkeys(("c_strides", "d_strides"), LONG.array(4))
        fields |= {"rows": INT, "columns": INT}
    if kernel.operands.scaling is not Scaling.NONE:
        fields |= dict.fromkeys(("a_scales", "b_scales"), pointer_to("const char"))
        fields |= dict.fromkeys(("a_scale_layout", "b_scale_layout"), _SCALE_LAYOUT)
    return declare_params(
        **fields,
        alpha=FLOAT,
        beta=FLOAT,
        **dict.fromkeys(("has_c", "transposed", "k_steps"), INT),
        **dict.fromkeys(
            ("patches", "patch_rows", "patch_columns", "band_rows", "inner_batches"), UINT
        ),
    )
