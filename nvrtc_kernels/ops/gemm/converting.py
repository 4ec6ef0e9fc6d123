"""What the families' converting kernels share. Those widen narrow weights as they load them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, Self

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.formats import MXFP8
from nvrtc_kernels.core.params import INT, LONG, Params, ParamType, pointer_to
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.weight_formats import Encoding
from nvrtc_kernels.ops.gemm import launch
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.fields import GemmFields
from nvrtc_kernels.ops.gemm.kernel import GemmKernel, with_stages
from nvrtc_kernels.ops.gemm.paths import Operands, Scaling
from nvrtc_kernels.ops.gemm.problem import ProblemShape
from nvrtc_kernels.ops.weights.layout import BLOCK_DEPTH, BLOCK_ROWS

TEMPLATE = "gemm/converting.cu.jinja"

# For a weight. The last is for FP8 and int8 that are not packed.
_INSTRUCTIONS = {Encoding.UINT4: 2.3, Encoding.E2M1: 2.9, Encoding.INT8: 2.7, None: 4.2}

Tiles = Sequence[tuple[int, int]]  # rows of a, and columns of b


def on_load_path(
    spec: GemmFields, config: GemmConfig, shape: ProblemShape, most_rows: int
) -> Operands | None:
    """If the weights can be converted on load, and that is what `config` or the problem asks for.

    On load, they are converted again for each tile of rows. Ahead, they move several times the
    bytes, and that includes experts which no token chose.
    """
    scales, scheme = spec._formats[1], spec._scheme
    # These are applied to the fp32 sums, where nothing overflows.
    scales_sums = (scales and not scales.is_blocked) or (scheme and scheme.format.has_global_scale)
    is_better = shape.m <= most_rows or not spec._may_split or scales_sums or spec.ordered
    is_free = not (config.tile or config.cluster or config.turned or config.pingpong)
    when = config.dequantize or ("on_load" if is_better and is_free else "ahead")
    if when == "ahead" or not spec._can_convert_on_load:
        return None
    assert spec._converts_to
    return Operands(
        spec._converts_to,
        spec._dtypes[1],
        True,
        True,
        spec._epilogue,
        Scaling.NONE if not scales else Scaling.EACH_TILE if scales_sums else Scaling.EACH_STEP,
        groups=spec._groups,
        packed=scheme and scheme.layout,
        is_mx=scales in MXFP8,
        gathers=spec._gathers,
    )


@dataclass(frozen=True)
class ConvertingGemm(GemmKernel):
    """A config gives the tile of the MMAs, which is the transpose of this one's."""

    stages: int

    stage_alignment: ClassVar[int]

    @classmethod
    def kernels(cls, operands: Operands, config: GemmConfig, target: Target) -> list[Self]:
        if config.cluster not in (None, (1, 1)):
            raise SpecError(
                f"cluster is {config.cluster}. With dequantize='on_load', leave it out."
            )
        possible, tiles = cls.possible_tiles(operands), cls.default_tiles(operands)
        if config.tile:
            tiles = [(config.tile[1], config.tile[0])]
            if tiles[0] not in possible or config.tile[2] != BLOCK_DEPTH:
                listed = ", ".join(f"{columns}x{rows}" for rows, columns in possible)
                raise SpecError(
                    f"tile is {config.tile}, which has no kernel that converts these weights on "
                    f"load. Use K of {BLOCK_DEPTH}, and columns of b x rows of a in {listed}."
                )
        bare = [cls(operands, (*tile, BLOCK_DEPTH), (1, 1), 0) for tile in tiles]
        rooms = {x: (target.shared_bytes - x.shared_bytes) // x.bytes_per_stage for x in bare}
        if (config.stages or 2) > (most := max(rooms.values())):
            raise SpecError(
                f"Shared memory on {target.name} is too small for {config.stages or 2} stages of "
                f"that tile, and holds {most}. Give fewer stages, or a smaller tile."
            )
        return with_stages(rooms, config.stages)

    @classmethod
    @abstractmethod
    def possible_tiles(cls, operands: Operands) -> Tiles: ...

    @classmethod
    @abstractmethod
    def default_tiles(cls, operands: Operands) -> Tiles: ...

    @property
    @abstractmethod
    def strips(self) -> int:
        """Of 16 columns, that each warp converts."""

    @property
    @abstractmethod
    def enough_stages(self) -> int: ...

    @property
    def bytes_per_stage(self) -> int:
        return round_up(self.operand_tile_bytes, self.stage_alignment)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.bytes_per_stage

    @property
    def config(self) -> GemmConfig:
        rows, columns, depth = self.tile
        return replace(super().config, tile=(columns, rows, depth), dequantize="on_load")

    @property
    def stores_directly(self) -> bool:
        return True

    @property
    def reduced_block(self) -> tuple[int, int]:
        return self.tile[0], self.result_tile[1] // self.warps

    @property
    def warps(self) -> int:
        """That multiply."""
        return self.tile[1] // (self.strips * BLOCK_ROWS)

    @property
    def accumulators(self) -> int:
        return self.strips * self.tile[0] // 2

    @property
    def conversion_instructions(self) -> float:
        """Of one step, counted for each lane."""
        packed = self.operands.packed
        return prod(self.tile[1:]) * _INSTRUCTIONS[packed.encoding if packed else None]

    def declare(self, own: dict[str, ParamType]) -> Params:
        """Unless `own` says otherwise, `b` is pointers and strides."""
        count = self.operands.tensor_counts[1]
        fields = {"b": pointer_to("const char").array(count), "b_strides": LONG.array(3 * count)}
        return launch.declare(
            self.operands,
            own
            | {x: y for x, y in fields.items() if x not in own}
            | {"k_steps": INT, "depth": INT},
        )
