"""The `portable` family's kernels that convert their weights on load."""

from dataclasses import dataclass
from functools import cached_property
from math import hypot, prod

from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import LONG, pointer_to
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.ops.arch import sm80
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.converting import TEMPLATE, ConvertingGemm, Tiles
from nvrtc_kernels.ops.gemm.epilogue import COMPILE_OPTIONS
from nvrtc_kernels.ops.gemm.families.portable.rates import RATES, enough_stages
from nvrtc_kernels.ops.gemm.kernel import Views
from nvrtc_kernels.ops.gemm.paths import Operands

MOST_ROWS = 512  # above which the weights are dequantised ahead

_TILES = [(rows, columns) for columns in (128, 256) for rows in (16, 32, 64, 128)]
_DEFAULT_TILES = ((16, 128), (16, 256), (32, 256), (64, 128), (64, 256))


@dataclass(frozen=True)
class PortableConverting(ConvertingGemm):
    family, stage_alignment = "portable", 128

    @classmethod
    def possible_tiles(cls, operands: Operands) -> Tiles:
        return _TILES

    @classmethod
    def default_tiles(cls, operands: Operands) -> Tiles:
        return _DEFAULT_TILES

    @property
    def strips(self) -> int:
        """Two share each read of a's tile, but one leaves room for more warps."""
        return 1 if self.tile[:2] == (16, 128) and not self.operands.epilogue.paired else 2

    @property
    def enough_stages(self) -> int:
        return enough_stages(self.bytes_per_stage)

    @property
    def atom(self) -> str:
        return sm80.atom(self.operands.dtype_a, self.operands.dtype_a)

    def mma_microseconds(self, target: Target) -> float:
        rates = RATES[target.capability]
        converting = self.conversion_instructions / rates.fp32_multiply_adds
        return hypot(prod(self.tile) * self.operands.dtype_a.size / rates.mma_bytes, converting)

    @cached_property
    def variant(self) -> Variant:
        return Variant(
            name=f"nk_gemm_sm80_{self.label}_s{self.stages}",
            template=TEMPLATE,
            traits=self,
            params=self.declare({"a": pointer_to("const char"), "a_strides": LONG.array(3)}),
            threads=self.warps * sm80.WARP_THREADS,
            shared_bytes=self.shared_bytes,
            build_seconds=1 + self.accumulators / 128,
            family=self.family,
            options=COMPILE_OPTIONS,
        )

    def add_steps(self, program: Program, views: Views, splits: int, target: Target) -> None:
        launch.add_steps(program, self, views, splits, target, launch.both_by_address(self, views))
