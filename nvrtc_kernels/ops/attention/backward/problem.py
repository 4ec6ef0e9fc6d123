"""What a backward call has beside the forward call's operands, and how its rows are numbered."""

from dataclasses import dataclass
from functools import cached_property

from nvrtc_kernels.core.dtypes import FP32
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.tensor import Tensor, Tensors
from nvrtc_kernels.ops.attention.problem import Problem, read_problem, result_shapes

PADDED_QUERIES = 128  # in scratch memory, each sequence's queries are a multiple of this


@dataclass(frozen=True)
class BackwardProblem(Problem):
    def as_batch(self, tensor: Tensor) -> Tensor:
        """An operand or its gradient as (B, H, S, D). A varlen batch is one entry."""
        if self.packed:
            return tensor.broadcast_to((1, *tensor.shape)).permuted((0, 2, 1, 3))
        return tensor.broadcast_to(tensor.shape)

    def stats_strides(self, name: str) -> tuple[int, ...] | None:
        stats = self.tensors.get(name)
        return ((0,) * self.packed + stats.strides)[:3] if stats else None

    def tiles(self, tokens: int, size: int) -> int:
        """How many numbers the tiles of one head take in the whole batch, as in segments.cuh."""
        return (
            tokens // size + self.batch + 2 if self.packed else self.batch * ceil_div(tokens, size)
        )

    @cached_property
    def padded_rows(self) -> int:
        return self.tiles(self.seq_q, PADDED_QUERIES) * PADDED_QUERIES


def read_backward_problem(tensors: Tensors, options: Options) -> BackwardProblem:
    problem = BackwardProblem(**vars(read_problem(tensors, options)))
    shape, rows = result_shapes(tensors["q"].shape, tensors["v"].shape, problem.packed)
    for each in (tensors["o"], tensors["do"]):
        if each.shape != shape or each.dtype is not tensors["o"].dtype:
            raise SpecError(
                f"{each.buffer} is {each.dtype} of shape {each.shape}. Give o and do one dtype, "
                f"and the shape of the forward call's result, {shape}."
            )
    shapes = [rows] if problem.packed else [rows, (*rows, 1)]
    for each in filter(None, (tensors["stats"], tensors.get("dstats"))):
        if each.dtype is not FP32 or each.shape not in shapes:
            raise SpecError(
                f"{each.buffer} is {each.dtype} of shape {each.shape}. Give fp32 of shape {rows}, "
                "as the forward call's stats are."
            )
    return problem
