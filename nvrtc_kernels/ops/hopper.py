"""Facts about Hopper kernels that the operators share. The headers assert what they rely on."""

from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BF16, FP16, DType
from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.targets import HOPPER, Target

WARPGROUP_THREADS = 128
MMA_ROWS = 64
MMA_DEPTH = 16
SLAB_ROW_BYTES = 128
BARRIER_BYTES = 8
WRITER_BYTES = 2 * MMA_ROWS * SLAB_ROW_BYTES  # a consumer warpgroup's buffers for its results

_ATOM_NAMES = {FP16: "F16", BF16: "BF16"}


class Registers(NamedTuple):
    """Registers for each thread of the two roles."""

    producer: int
    consumer: int


# By the number of consumer warpgroups: with the producer's, they share an SM's 65,536 registers.
REGISTERS = {1: Registers(255, 255), 2: Registers(40, 232), 3: Registers(32, 160)}


def require_hopper(target: Target) -> None:
    if target.name != HOPPER.name:
        raise UnsupportedError(
            f"The target is {target.name}, but the kernels need Hopper ({HOPPER.name}). "
            "Use an H100 or H200."
        )


def mma_atom(columns: int, dtype: DType, operands: str = "SS") -> str:
    """The name of CUTLASS's wgmma atom. A comes from shared memory (SS) or registers (RS)."""
    return f"MMA_64x{columns}x16_F32{_ATOM_NAMES[dtype] * 2}_{operands}"


def tile_box(rows: int, columns: int, dtype: DType, sharers: int = 1) -> tuple[int, int]:
    """The TMA box with which each of a tile's sharers loads its part."""
    slab_columns = SLAB_ROW_BYTES // dtype.size
    by_slabs = columns // slab_columns % sharers == 0
    return rows if by_slabs else rows // sharers, slab_columns
