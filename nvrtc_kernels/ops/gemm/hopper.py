"""The `hopper` GEMM kernel: its geometry, its limits and its parameters."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import FLOAT, INT, TENSOR_MAP, UINT, declare_params
from nvrtc_kernels.core.program import Argument, KernelStep, Scalar, TensorMap
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops import hopper
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.tiling import Operands, Tiling, require_known_cluster

# For each tile height, the widths whose sums fit in registers.
TILE_WIDTHS = {
    64: (64, 128, 192, 256),
    128: (64, 128, 192, 256),
    192: (64, 128, 192),
    256: (64, 128),
}
TILE_DEPTHS = (64, 128)

_MOST_DEFAULT_STAGES = 8
_CHUNK_REGISTERS = 16
_MOST_HELD_CHUNKS = 4
_WORKING_REGISTERS = 40  # for addresses and counters, beside the sums and the held chunks
_BAND_HEIGHT = 2048  # rows: about the side of the square that a full grid covers

_PARAMS = declare_params(
    a=TENSOR_MAP,
    b=TENSOR_MAP,
    c=TENSOR_MAP,
    d=TENSOR_MAP,
    alpha=FLOAT,
    beta=FLOAT,
    has_c=INT,
    transposed=INT,
    k_steps=INT,
    patches=UINT,
    patch_rows=UINT,
    patch_columns=UINT,
    band_rows=UINT,
    inner_batches=UINT,
)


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
    def atom(self) -> str:
        return hopper.mma_atom(self.tile[1], self.operands.dtype)

    @property
    def consumers(self) -> int:
        return 2 if self.tile[0] == 256 else self.tile[0] // hopper.MMA_ROWS

    @property
    def registers(self) -> hopper.Registers:
        return hopper.REGISTERS[self.consumers]

    @property
    def held_chunks(self) -> int:
        """How much of a finished tile waits in registers, to be stored under the next one."""
        sums = self.tile[0] * self.tile[1] // (self.consumers * hopper.WARPGROUP_THREADS)
        chunks = sums * self.operands.out_dtype.size // 4 // _CHUNK_REGISTERS
        room = (self.registers.consumer - sums - _WORKING_REGISTERS) // _CHUNK_REGISTERS
        return min(chunks, room, _MOST_HELD_CHUNKS)

    @property
    def box_a(self) -> tuple[int, int]:
        return self._box(self.tile[0], self.operands.a_is_k_major, sharers=self.cluster[1])

    @property
    def box_b(self) -> tuple[int, int]:
        return self._box(self.tile[1], self.operands.b_is_k_major, sharers=self.cluster[0])

    @property
    def stage_bytes(self) -> int:
        return self.operand_tile_bytes + 2 * hopper.BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.consumers * hopper.WRITER_BYTES

    def step(
        self, a: Tensor, b: Tensor, c: Tensor | None, d: Tensor, transposed: bool, target: Target
    ) -> KernelStep:
        outer_batches, inner_batches, m, n = d.shape
        k = a.shape[-1 if self.operands.a_is_k_major else -2]
        patch_rows, patch_columns = self.patch_grid(m, n)
        patches = outer_batches * inner_batches * patch_rows * patch_columns
        slab_columns = hopper.SLAB_ROW_BYTES // d.dtype.size
        band_rows = _BAND_HEIGHT // (self.tile[0] * self.cluster[0])
        arguments: dict[str, Argument] = {
            "a": TensorMap(a, self.box_a),
            "b": TensorMap(b, self.box_b),
            "c": None if c is None else TensorMap(c, (self.tile[0], slab_columns)),
            "d": TensorMap(d, (hopper.MMA_ROWS // 4, slab_columns)),
            "alpha": Scalar("alpha"),
            "beta": Scalar("beta"),
            "has_c": c is not None,
            "transposed": transposed,
            "k_steps": ceil_div(k, self.tile[2]),
            "patches": patches,
            "patch_rows": patch_rows,
            "patch_columns": patch_columns,
            "band_rows": min(band_rows, patch_rows),
            "inner_batches": inner_batches,
        }
        clusters = min(patches, self.resident_clusters(target))
        return KernelStep(self.variant, clusters * prod(self.cluster), arguments)

    def _box(self, span: int, k_major: bool, sharers: int) -> tuple[int, int]:
        rows, columns = (span, self.tile[2]) if k_major else (self.tile[2], span)
        return hopper.tile_box(rows, columns, self.operands.dtype, sharers)


def configure(
    operands: Operands, tile: tuple[int, ...], cluster: tuple[int, ...], stages: int | None
) -> HopperGemm:
    """Refuses what the kernel cannot do, and fills shared memory if `stages` is unset."""
    if tile[1] not in TILE_WIDTHS.get(tile[0], ()) or tile[2] not in TILE_DEPTHS:
        shapes = "; ".join(f"M = {m} with N in {widths}" for m, widths in TILE_WIDTHS.items())
        raise SpecError(
            f"tile is {tile}, which has no kernel. Use K in {TILE_DEPTHS}, and {shapes}."
        )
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
        params=_PARAMS,
        threads=(1 + kernel.consumers) * hopper.WARPGROUP_THREADS,
        shared_bytes=kernel.shared_bytes,
        cluster=(prod(kernel.cluster), 1, 1),
    )
