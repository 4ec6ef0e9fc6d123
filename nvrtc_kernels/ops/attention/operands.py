"""Reads an attention problem from its operands, and refuses operands that do not make one."""

from dataclasses import dataclass
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BOOL, FP8, INT32, INT64, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.scaled import Formats
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.attention.arguments import LENGTHS
from nvrtc_kernels.ops.attention.modifiers import PER_HEAD
from nvrtc_kernels.ops.quantize.grid import Grids, read_grids

SCALED = ("q", "k", "v", "out")
MX_SCHEMES = {"q": "1x32", "k": "1x32", "v": "32x1"}  # along the axis that each is summed over


@dataclass(frozen=True)
class Problem:
    batch: int
    heads: int
    heads_k: int
    heads_v: int
    seq_q: int
    seq_kv: int
    head_dim: int
    head_dim_v: int
    dtype: DType
    dtype_kv: DType

    @property
    def score_shape(self) -> Shape:
        return self.batch, self.heads, self.seq_q, self.seq_kv


def read_problem(tensors: Tensors) -> Problem:
    q, k, v = (tensors[name] for name in "qkv")
    for tensor in (q, k, v):
        if tensor.rank != 4:
            raise SpecError(
                f"{tensor.buffer} has shape {tensor.shape}. Give (batch, heads, sequence, head "
                "size); a transposed view is used in place."
            )
    if k.dtype is not v.dtype:
        raise SpecError(f"k is {k.dtype} and v is {v.dtype}. Cast one.")
    for first, second, axis, what in (
        (q, k, 0, "batch"),
        (q, v, 0, "batch"),
        (q, k, 3, "head size"),
        (k, v, 2, "sequence length"),
    ):
        if first.shape[axis] != second.shape[axis]:
            raise SpecError(
                f"{first.buffer} has shape {first.shape} and {second.buffer} has {second.shape}. "
                f"Make their {what} (axis {axis}) the same."
            )
    (batch, heads, seq_q, head_dim), (_, heads_v, seq_kv, head_dim_v) = q.shape, v.shape
    problem = Problem(
        batch, heads, k.shape[1], heads_v, seq_q, seq_kv, head_dim, head_dim_v, q.dtype, k.dtype
    )
    for name in LENGTHS:
        if name in tensors:
            _check_lengths(tensors[name], batch)
    shapes = dict.fromkeys(("bias", "mask"), ("the scores'", problem.score_shape))
    shapes |= dict.fromkeys(PER_HEAD, ("(batch, heads),", (batch, heads)))
    for name, (what, shape) in shapes.items():
        if name in tensors and not tensors[name].broadcasts_to(shape):
            raise SpecError(
                f"{name} has shape {tensors[name].shape}, which does not broadcast to {what} "
                f"{shape}. Give each of its axes that size, or 1."
            )
    if "mask" in tensors and tensors["mask"].dtype is not BOOL:
        raise SpecError(
            f"mask is {tensors['mask'].dtype}. Give bools, true to keep; or add it, as bias."
        )
    return problem


class Scales(NamedTuple):
    grids: Grids
    mx: bool  # all the FP8 operands are MXFP8; if not, none is


def read_scales(tensors: Tensors, formats: Formats) -> Scales:
    grids = read_grids(tensors, formats, allowed=SCALED)
    for name, grid in grids.items():
        wanted = MX_SCHEMES.get(name)
        if grid.scheme not in ("tensor", wanted):
            kind = SpecError if grid.scheme in MX_SCHEMES.values() else UnsupportedError
            blocks = f", or per {wanted} block" if wanted else ""
            raise kind(
                f"{name} has a scale per {grid.scheme}, which attention does not take. Give one "
                f"per tensor, or per head in the shape {(*tensors[name].shape[:2], 1, 1)}{blocks}."
            )
    mx = [name for name, grid in grids.items() if grid.scheme != "tensor"]
    for name in "qkv":
        if mx and name not in mx and tensors[name].dtype in FP8:
            raise UnsupportedError(f"{mx[0]} is MXFP8 and {name} is other FP8. Make them alike.")
    return Scales(grids, bool(mx))


def _check_lengths(lengths: Tensor, batch: int) -> None:
    if lengths.dtype not in (INT32, INT64):
        raise SpecError(f"{lengths.buffer} is {lengths.dtype}. Give int32 or int64.")
    if lengths.size != 1 and lengths.shape not in ((batch,), (batch, 1, 1, 1)):
        raise SpecError(
            f"{lengths.buffer} has shape {lengths.shape}. "
            f"Give one value, or the shape ({batch},) or ({batch}, 1, 1, 1)."
        )
