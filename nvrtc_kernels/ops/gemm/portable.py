"""The `portable` GEMM kernel: its geometry, its limits and its own parameters."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod

from nvrtc_kernels.core.dtypes import FP16, FP32
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, ParamType, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops import portable
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.outcome import COMPILE_OPTIONS
from nvrtc_kernels.ops.gemm.tiling import Operands, Scaling, Tiling, Views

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
# For each thread, where much else is in registers, and where a step's scales are too.
_MOST_CROWDED_SUMS, _MOST_RESCALED_SUMS = 64, 32
_MOST_DEFAULT_STAGES = 6
_MOST_DEFAULT_BYTES = 160 * 1024  # a longer ring only takes from L1, and longer to start


@dataclass(frozen=True)
class PortableGemm(Tiling):
    """One kernel. The template reads these attributes."""

    stages: int
    widens: bool  # FP8 becomes fp16 in registers, on a GPU that cannot multiply it

    batch_axes = 2

    @property
    def config(self) -> GemmConfig:
        return GemmConfig(family="portable", tile=self.tile, stages=self.stages)

    @property
    def variant(self) -> Variant:
        return _variant(self)

    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None:
        own: dict[str, Argument] = {"depth": launch.depth(self, views)}
        for name, factors in (("a", views.a), ("b", views.b)):
            data = [each.data.broadcast_to(each.data.shape) for each in factors]
            own[name] = list(data)
            own[f"{name}_strides"] = tuple(x for each in data for x in each.byte_strides[:3])
        launch.add_steps(program, self, views, splits, target, own)

    @property
    def can_split(self) -> bool:
        return not self.operands.grouped

    @property
    def stores_directly(self) -> bool:
        return True

    @property
    def warps(self) -> tuple[int, int]:
        return WARPS[self.tile[0], self.tile[1]]

    @property
    def threads(self) -> int:
        return prod(self.warps) * portable.WARP_THREADS

    @property
    def math(self) -> str:
        if not self.operands.is_full_precision:
            return "Tensor"
        return "Fp32" if self.operands.dtype_a is FP32 else "Fp64"

    @property
    def atom(self) -> str | None:
        dtypes = (FP16, FP16) if self.widens else (self.operands.dtype_a, self.operands.dtype_b)
        return None if self.math == "Fp32" else portable.atom(*dtypes)

    @property
    def promotes(self) -> bool:
        operands = self.operands
        return operands.scaling is Scaling.EACH_STEP or (operands.promotes and not self.widens)

    @property
    def sums(self) -> int:
        return self.tile[0] * self.tile[1] // self.threads

    @property
    def enough_stages(self) -> int:
        return min(_MOST_DEFAULT_STAGES, _MOST_DEFAULT_BYTES // self.operand_tile_bytes)

    @property
    def can_be_built(self) -> bool:
        """Its sums fit in registers, and a tile whose rows run along K is a whole slab wide."""
        operands = self.operands
        is_crowded = self.promotes or self.widens or operands.is_full_precision
        majors = (operands.a_is_k_major, operands.b_is_k_major)
        spans = (span for span, major in zip(self.result_tile, majors, strict=True) if not major)
        most = _MOST_RESCALED_SUMS if operands.scaling is Scaling.EACH_STEP else _MOST_CROWDED_SUMS
        fits = not is_crowded or self.sums <= most
        return fits and all(span >= operands.step_depth for span in spans)


def kernels(operands: Operands, config: GemmConfig, target: Target) -> list[PortableGemm]:
    """Those that agree with `config`. They fill shared memory if its stages are unset."""
    if config.cluster not in (None, (1, 1)):
        raise SpecError(f"cluster is {config.cluster}, but portable kernels have none. Omit it.")
    widens, depth = operands.is_fp8 and not target.has_fp8_mma, operands.step_depth
    every = (PortableGemm(operands, (*shape, depth), (1, 1), 0, widens) for shape in WARPS)
    possible = [each for each in every if each.can_be_built]
    wanted = [each for each in possible if config.tile in (None, each.tile)]
    if not wanted:
        listed = ", ".join("{}x{}".format(*each.tile) for each in possible)
        raise SpecError(
            f"tile is {config.tile}, which has no portable kernel for these operands. Use K of "
            f"{depth}, and M x N in {listed}."
        )
    rooms = {each: target.shared_bytes // each.operand_tile_bytes for each in wanted}
    if config.stages and config.stages > (most := max(rooms.values())):
        raise SpecError(
            f"stages is {config.stages}, too many for shared memory on {target.name}. "
            f"Use at most {most}."
        )
    return [
        replace(each, stages=config.stages or min(room, each.enough_stages))
        for each, room in rooms.items()
        if room >= (config.stages or 2)
    ]


@cache
def _variant(kernel: PortableGemm) -> Variant:
    operands = kernel.operands
    own: dict[str, ParamType] = {"k_steps": INT, "depth": INT}
    for name, count in zip("ab", operands.parts, strict=True):
        own[name] = pointer_to("const char").array(count)
        own[f"{name}_strides"] = LONG.array(3 * count)
    return Variant(
        name=f"nk_gemm_portable_{kernel.label}_s{kernel.stages}",
        template="gemm_portable.cu.jinja",
        traits=kernel,
        params=launch.declare(operands, own),
        threads=kernel.threads,
        shared_bytes=kernel.stages * kernel.operand_tile_bytes,
        build_seconds=1 + kernel.sums / 128,
        sums="fast" if operands.fast and not kernel.widens else "accurate",
        options=COMPILE_OPTIONS,
    )
