"""The `hopper` family: persistent, warp-specialised passes on TMA and wgmma."""

from dataclasses import dataclass, replace
from typing import Self

from nvrtc_kernels.core.dtypes import FP32, INT32
from nvrtc_kernels.core.params import TENSOR_MAP
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.arch import sm90
from nvrtc_kernels.ops.attention.backward.kernel import BackwardKernel, Operands
from nvrtc_kernels.ops.attention.backward.problem import BackwardProblem

_DQ_VALUES = 2 * sm90.MMA_ROWS**2  # of one step: a square block for each consumer
_RUN_QUERIES = 16  # by which dQ's sums are laid out
_CONSUMERS = 2
_MOST_HELD = 192
_ORDERS_BYTES = 4 * 80 + 8 * 64  # of units, and of steps
# Stages of the inner tile's two operands, and buffers for dQ. The first that fits is taken.
_PIPELINES = ((3, 3, 0), (2, 2, 0), (2, 1, 0))
_FUSED_PIPELINES = ((3, 3, 2), (2, 2, 2), (2, 2, 1))


@dataclass(frozen=True)
class HopperBackward(BackwardKernel):
    stages: int
    value_stages: int
    dq_stages: int

    family, arch, only_on, priority = "hopper", "sm90", HOPPER, 1
    outer_rows, inner_choices, is_persistent = _CONSUMERS * sm90.MMA_ROWS, (128, 64), True
    operand_params = {"operands": TENSOR_MAP.array(4)}  # noqa: RUF012
    registers = sm90.REGISTERS[_CONSUMERS]

    @classmethod
    def can_fuse(cls, operands: Operands) -> bool:
        most_columns = _DQ_VALUES // min(cls.inner_choices)
        return operands.fits_dk_and_dv and operands.head_dim_qk <= most_columns

    @classmethod
    def with_tile(cls, operands: Operands, gives: str, tile: Shape, target: Target) -> Self:
        bare = cls(operands, gives, tile, 0, 0, 0)
        for stages, value_stages, dq_stages in _FUSED_PIPELINES if bare.fuses_dq else _PIPELINES:
            kernel = replace(bare, stages=stages, value_stages=value_stages, dq_stages=dq_stages)
            if kernel.shared_bytes <= target.shared_bytes:
                break
        return kernel

    def fits(self, target: Target) -> bool:
        has_room = self.held_registers <= _MOST_HELD and self.shared_bytes <= target.shared_bytes
        return has_room and self.outer_columns >= self.operands.head_dim_qk

    def is_usual(self, target: Target) -> bool:
        return self.value_stages > 1 and not self.operands.functors.has_score

    def operand_arguments(self, operands: list[Tensor]) -> dict[str, Argument]:
        maps = (sm90.slab_map(x, (self.tile[i // 2],)) for i, x in enumerate(operands))
        return {"operands": [each if each.tensor.size else None for each in maps]}

    def add_scratch(self, program: Program, problem: BackwardProblem) -> dict[str, Argument]:
        claimed = program.add_scratch(f"claims of {self.gives}", INT32, (1,))
        if not self.fuses_dq:
            return {"claimed": claimed}
        (queries, keys), runs = self.tile, problem.tiles(problem.seq_q, _RUN_QUERIES)
        tiles = problem.heads * problem.padded_rows // queries
        # With one tile of keys, each share of dQ is the whole of it.
        values = problem.heads * runs * _RUN_QUERIES * self.outer_columns * (problem.seq_kv > keys)
        return {
            "claimed": claimed,
            "dq_sums": program.add_scratch("sums of dq", FP32, (max(values, 1),)),
            "dq_counters": program.add_scratch("counters of dq", INT32, (max(tiles, 1),)),
            "dq_runs": runs,
        }

    @property
    def threads(self) -> int:
        return (1 + _CONSUMERS) * sm90.WARPGROUP_THREADS

    @property
    def outer_columns(self) -> int:
        """Of Q or K. In a fused pass they are also those of dQ's blocks."""
        return _DQ_VALUES // self.tile[0] if self.fuses_dq else self.operands.head_dim_qk

    @property
    def atoms(self) -> dict[str, sm90.Atom]:
        operands, dtypes = self.operands, (self.operands.dtype,) * 2
        return {
            "ProductAtom": sm90.Atom(self.inner_rows, *dtypes),
            "ScoreSumAtom": sm90.Atom(operands.width_qk, *dtypes, "R", ("K", "MN")),
            "ValueSumAtom": sm90.Atom(operands.width_v, *dtypes, "R", ("K", "MN")),
            "DqAtom": sm90.Atom(sm90.MMA_ROWS, *dtypes, "S", ("MN", "MN")),
        }

    @property
    def shared_bytes(self) -> int:
        operands, (queries, keys) = self.operands, self.tile
        of_scores, of_values = map(operands.row_bytes, (operands.head_dim_qk, operands.head_dim_v))
        outer = self.outer_rows * (
            operands.row_bytes(self.outer_columns) + self.needs_ds * of_values
        )
        inner = self.inner_rows * (self.stages * of_scores + self.value_stages * of_values)
        dq = self.fuses_dq * 2 * keys * operands.row_bytes(queries)
        dq += self.dq_stages * _DQ_VALUES * FP32.size
        stats = queries * operands.stats_bytes * (self.stages if self.is_over_keys else 1)
        barriers = 2 * (1 + self.stages + self.value_stages + self.dq_stages)
        return outer + inner + dq + stats + _ORDERS_BYTES + barriers * sm90.BARRIER_BYTES


FAMILY = HopperBackward
