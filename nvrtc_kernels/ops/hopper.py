"""Facts about Hopper kernels that the operators share. The headers assert what they rely on."""

from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BF16, E4M3, E5M2, FP16, FP32, INT8, DType
from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.targets import HOPPER, Target

WARPGROUP_THREADS = 128
MMA_ROWS = 64
MMA_DEPTH_BYTES = 32
SLAB_ROW_BYTES = 128
BARRIER_BYTES = 8
WRITER_BYTES = 2 * MMA_ROWS * SLAB_ROW_BYTES  # a consumer warpgroup's buffers for its results

_ATOM_NAMES = {FP16: "F16", BF16: "BF16", E4M3: "E4M3", E5M2: "E5M2", FP32: "TF32", INT8: "S8"}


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


def mma_atom(
    columns: int, a: DType, b: DType, a_from: str = "S", majors: tuple[str, str] = ("K", "K")
) -> str:
    """CUTLASS's wgmma atom. A comes from shared memory (S) or registers (R).

    Only 16-bit operands may be other than K-major.
    """
    dtypes = f"{'S32' if a is INT8 else 'F32'}{_ATOM_NAMES[a]}{_ATOM_NAMES[b]}"
    name = f"MMA_64x{columns}x{MMA_DEPTH_BYTES // b.size}_{dtypes}"
    if b.size != 2:
        return f"{name}_{a_from}S_TN" + "<>" * (a is not INT8)
    return f"{name}_{a_from}S<nk::Major::{majors[0]}, nk::Major::{majors[1]}>"


def tile_box(rows: int, columns: int, dtype: DType, sharers: int = 1) -> tuple[int, int]:
    """The TMA box with which each of a tile's sharers loads its part."""
    slab_columns = SLAB_ROW_BYTES // dtype.size
    by_slabs = columns // slab_columns % sharers == 0
    return rows if by_slabs else rows // sharers, slab_columns
