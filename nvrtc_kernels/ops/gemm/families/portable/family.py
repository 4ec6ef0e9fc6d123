"""The `portable` family's side of the protocol, and its kernels for operands of one width."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import hypot, prod

from nvrtc_kernels.core.dtypes import FP16, FP32
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, ParamType, pointer_to
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.arch import sm80
from nvrtc_kernels.ops.arch.sm90 import SLAB_ROW_BYTES
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.converting import on_load_path
from nvrtc_kernels.ops.gemm.epilogue import COMPILE_OPTIONS
from nvrtc_kernels.ops.gemm.families.portable import converting
from nvrtc_kernels.ops.gemm.families.portable.rates import RATES, enough_stages
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.kernel import GemmKernel, Views, with_stages
from nvrtc_kernels.ops.gemm.paths import Operands, Scaling, direct_path, require_path
from nvrtc_kernels.ops.gemm.problem import ProblemShape

# For each tile's M and N, the warps along those.
WARPS = {
    (256, 128): (4, 2),
    (128, 256): (2, 4),
    (128, 128): (2, 4),
    (128, 64): (4, 2),
    (64, 128): (2, 4),
    (64, 64): (2, 2),
    (32, 128): (1, 4),
    (16, 128): (1, 4),
}
# Accumulators a thread, where much else is in registers, and where a step's scales are too.
_MOST_CROWDED, _MOST_RESCALED = 64, 32
_MOST_GROUPED_ROWS = 128  # beside a row-major B, a taller tile spills registers


@dataclass(frozen=True)
class PortableGemm(GemmKernel):
    stages: int
    widens: bool  # FP8 becomes fp16 in registers, on a GPU that cannot multiply it

    family = "portable"

    @classmethod
    def paths(cls, spec: GemmFields, config: GemmConfig, shape: ProblemShape) -> list[Operands]:
        require_path(spec, config, spec._can_convert_on_load)
        if on_load := on_load_path(spec, config, shape, converting.MOST_ROWS):
            return [on_load]
        operands = direct_path(spec, spec._result_layout == "col" and not spec._epilogue.paired)
        # Only values of 16 bits are quick to transpose as they are read.
        if operands.is_full_precision and not operands.groups_along_k:
            operands = replace(operands, a_is_k_major=True, b_is_k_major=True)
        return [operands]

    @classmethod
    def kernels(
        cls, operands: Operands, config: GemmConfig, target: Target
    ) -> Sequence[GemmKernel]:
        """They fill shared memory if the config's stages are unset."""
        if operands.converts:
            return converting.PortableConverting.kernels(operands, config, target)
        if config.cluster not in (None, (1, 1)):
            raise SpecError(f"cluster is {config.cluster}. Omit it: portable kernels have none.")
        widens, depth = operands.is_fp8 and not target.has_fp8_mma, operands.step_depth
        every = (cls(operands, (*shape, depth), (1, 1), 0, widens) for shape in WARPS)
        possible = [each for each in every if each.can_be_built]
        wanted = [each for each in possible if config.tile in (None, each.tile)]
        if not wanted:
            listed = ", ".join("{}x{}".format(*each.tile) for each in possible)
            raise SpecError(
                f"tile is {config.tile}, which has no portable kernel for these operands. Use K of "
                f"{depth}, and M x N in {listed}."
            )
        if operands.grouped and not operands.b_is_k_major and not config.tile:
            wanted = [each for each in wanted if each.tile[0] <= _MOST_GROUPED_ROWS]
        rooms = {each: target.shared_bytes // each.operand_tile_bytes for each in wanted}
        if config.stages and config.stages > (most := max(rooms.values())):
            raise SpecError(
                f"stages is {config.stages}, too many for shared memory on {target.name}. "
                f"Use at most {most}."
            )
        return with_stages(rooms, config.stages)

    def mma_microseconds(self, target: Target) -> float:
        (tile_m, tile_n, _), (down, across) = self.tile, self.warps
        rates = RATES[target.capability]
        rate = {
            "Tensor": rates.mma_bytes / self.operands.dtype_a.size / (1 + 3 * self.widens),
            "Fp32": rates.fp32_multiply_adds,
            "Fp64": rates.fp64_multiply_adds,
        }[self.math]
        # A row of a tile is written once, and read by each warp beside it.
        rows = tile_m * (1 + across) + tile_n * (1 + down)
        return hypot(prod(self.tile) / rate, rows * SLAB_ROW_BYTES / rates.shared_bytes)

    @property
    def variant(self) -> Variant:
        return _variant(self)

    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None:
        launch.add_steps(program, self, views, splits, target, launch.both_by_address(self, views))

    @property
    def stores_directly(self) -> bool:
        return True

    @property
    def reduced_block(self) -> tuple[int, int]:
        return self.result_tile[0] // self.warps[0], self.result_tile[1] // self.warps[1]

    @property
    def warps(self) -> tuple[int, int]:
        return WARPS[self.tile[0], self.tile[1]]

    @property
    def threads(self) -> int:
        return prod(self.warps) * sm80.WARP_THREADS

    @property
    def math(self) -> str:
        if not self.operands.is_full_precision:
            return "Tensor"
        return "Fp32" if self.operands.dtype_a is FP32 else "Fp64"

    @property
    def atom(self) -> str | None:
        dtypes = (FP16, FP16) if self.widens else (self.operands.dtype_a, self.operands.dtype_b)
        return None if self.math == "Fp32" else sm80.atom(*dtypes)

    @property
    def promotes(self) -> bool:
        operands = self.operands
        return operands.scaling is Scaling.EACH_STEP or (operands.promotes and not self.widens)

    @property
    def accumulators(self) -> int:
        return self.tile[0] * self.tile[1] // self.threads

    @property
    def enough_stages(self) -> int:
        return enough_stages(self.operand_tile_bytes)

    @property
    def can_be_built(self) -> bool:
        """Its accumulators fit, and a tile whose rows run along K is a whole slab wide, and has
        a row for every eight threads."""
        operands = self.operands
        is_crowded = self.promotes or self.widens or operands.is_full_precision
        is_crowded |= operands.gathers or operands.epilogue.is_crowded
        majors = (operands.a_is_k_major, operands.b_is_k_major)
        spans = (span for span, major in zip(self.result_tile, majors, strict=True) if not major)
        most = _MOST_RESCALED if operands.scaling is Scaling.EACH_STEP else _MOST_CROWDED
        fits = not is_crowded or self.accumulators <= most
        fits &= all(majors) or operands.step_depth >= self.threads // 8
        return fits and all(span >= operands.step_depth for span in spans)


@cache
def _variant(kernel: PortableGemm) -> Variant:
    operands = kernel.operands
    own: dict[str, ParamType] = {"k_steps": INT, "depth": INT}
    for name, count in zip("ab", operands.tensor_counts, strict=True):
        own[name] = pointer_to("const char").array(count)
        own[f"{name}_strides"] = LONG.array(3 * count)
    return Variant(
        name=f"nk_gemm_sm80_{kernel.label}_s{kernel.stages}",
        template="gemm/sm80.cu.jinja",
        traits=kernel,
        params=launch.declare(operands, own),
        threads=kernel.threads,
        shared_bytes=kernel.stages * kernel.operand_tile_bytes,
        build_seconds=1 + kernel.accumulators / 128,
        family=kernel.family,
        precision="fast" if operands.fast and not kernel.widens else "accurate",
        options=COMPILE_OPTIONS,
    )
