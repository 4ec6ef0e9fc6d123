"""Facts about Hopper kernels that the operators share. The headers assert what they rely on."""

from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BF16, E4M3, E5M2, FP16, FP32, INT8, DType
from nvrtc_kernels.core.program import TensorMap
from nvrtc_kernels.core.tensor import Shape, Tensor

WARPGROUP_THREADS = 128
MMA_ROWS = 64
MMA_DEPTH_BYTES = 32
SLAB_ROW_BYTES = 128
BARRIER_BYTES = 8
WRITER_BYTES = 2 * MMA_ROWS * SLAB_ROW_BYTES  # a consumer warpgroup's buffers for its results
COMMON_WIDTHS = (16, 32, 64, 96, 128, 192, 256)  # in CUTLASS's main header of atoms

_ATOM_NAMES = {FP16: "F16", BF16: "BF16", E4M3: "E4M3", E5M2: "E5M2", FP32: "TF32", INT8: "S8"}


def slab_map(tensor: Tensor, rows: Shape, is_streamed: bool = False) -> TensorMap:
    """Its box is one swizzled row wide."""
    return TensorMap(tensor, (*rows, SLAB_ROW_BYTES // tensor.dtype.size), is_streamed=is_streamed)


class Registers(NamedTuple):
    """Registers for each thread of the two roles."""

    producer: int
    consumer: int


# By the number of consumer warpgroups: with the producer's, they share an SM's 65,536 registers.
REGISTERS = {1: Registers(255, 255), 2: Registers(40, 232), 3: Registers(32, 160)}


class Atom(NamedTuple):
    """A wgmma. A comes from shared memory (S) or registers (R).

    Only 16-bit operands may be other than K-major. The template reads these attributes.
    """

    columns: int
    a: DType
    b: DType
    a_from: str = "S"
    majors: tuple[str, str] = ("K", "K")

    @property
    def is_common(self) -> bool:
        return self.columns in COMMON_WIDTHS

    @property
    def cutlass_name(self) -> str:
        dtypes = f"{'S32' if self.a is INT8 else 'F32'}{_ATOM_NAMES[self.a]}{_ATOM_NAMES[self.b]}"
        name = f"MMA_64x{self.columns}x{MMA_DEPTH_BYTES // self.b.size}_{dtypes}_{self.a_from}S"
        if self.b.bits != 16:
            return f"{name}_TN" + "<>" * (self.a is not INT8)
        return "{}<nk::Major::{}, nk::Major::{}>".format(name, *self.majors)

    @property
    def instruction(self) -> str:
        shape = f"m64n{self.columns}k{MMA_DEPTH_BYTES // self.b.size}"
        dtypes = f"f32.{_ATOM_NAMES[self.a]}.{_ATOM_NAMES[self.b]}".lower()
        return f"wgmma.mma_async.sync.aligned.{shape}.{dtypes}"

    @property
    def immediates(self) -> str:
        """Neither operand is negated, and none that could be is transposed."""
        return "1, 1" + ", 0" * (self.b.bits == 16) * (1 + (self.a_from == "S"))
