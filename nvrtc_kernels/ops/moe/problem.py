"""A call of `moe`, or of its gradient, as one checked value."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BF16, FP16, INT32, INT64
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.expressions.inputs import Given, argument_name
from nvrtc_kernels.core.extents import MAX_EXTENT
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.ops.moe.options import FLOATS, W_IN, W_OUT
from nvrtc_kernels.ops.moe.weights import Weights

DTYPES = FP16, BF16
MOST_EXPERTS = 1024


class Sizes(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top: int

    @property
    def rows(self) -> int:
        """Of the GEMMs: one for each of each token's choices."""
        return self.tokens * self.top

    def saved_shape(self, is_paired: bool) -> Shape:
        return 1 + is_paired, self.rows, self.intermediate


@dataclass(frozen=True)
class Problem:
    tensors: Tensors
    given_inputs: Given
    sizes: Sizes
    w_in: Weights
    w_out: Weights

    @property
    def inputs(self) -> Tensors:
        """Those that are arrays, by their names in a call."""
        names = (argument_name(name) for name, number in self.given_inputs if number is None)
        return {name: self.tensors[name] for name in names}


def read_problem(tensors: Tensors, options: Options, fused: str | None) -> Problem:
    """Refuses operands that do not make one."""
    for name, _ in options.scaled:
        if name not in W_IN + W_OUT:
            raise UnsupportedError(f"{name} is a Scaled, which has no kernel. Give a plain array.")
    w_in, w_out = (Weights.named(names, tensors, options) for names in (W_IN, W_OUT))
    x, experts, weights = tensors["x"], tensors["experts"], tensors["weights"]
    if x.dtype not in DTYPES:
        raise UnsupportedError(f"x is {x.dtype}, which has no kernel. Use fp16 or bf16.")
    if experts.dtype not in (INT32, INT64) or weights.dtype not in FLOATS:
        raise SpecError(
            f"experts is {experts.dtype} and weights is {weights.dtype}. Give the experts' numbers "
            "in int32 or int64, and their weights in fp32, bf16 or fp16."
        )
    if fused and (w_in.packed or w_in.matrices[1:]):
        raise SpecError(
            f"fused is {fused!r}, but w_in is {'packed' if w_in.packed else 'a pair'}. Leave it "
            "out, and give the two halves as a pair."
        )
    bias = tensors.get("out_bias")
    shapes = [each.shape for each in (x, experts, weights, *w_in.matrices, *w_out.matrices)]
    sizes = read_sizes(*shapes, fused=fused, out_bias=bias.shape if bias else None)
    if sizes.rows > MAX_EXTENT:
        raise SpecError(f"experts has {sizes.rows:,} elements. Keep it within {MAX_EXTENT:,}.")
    return Problem(tensors, options.get("inputs", ()), sizes, w_in, w_out)


def read_sizes(
    x: Shape,
    experts: Shape,
    weights: Shape,
    *matrices: Shape,
    fused: str | None,
    out_bias: Shape | None,
) -> Sizes:
    """`matrices` are w_in's and then w_out. Fake tensors use this too, so sizes may be symbolic."""
    *of_in, of_out = matrices
    if len(x) != 2 or len(experts) != 2 or experts[0] != x[0] or weights != experts:
        raise SpecError(
            f"x has shape {x}, experts has {experts} and weights has {weights}. Give (T, H), "
            "(T, top) and (T, top), with any batch axes flattened into T."
        )
    if len(of_out) != 3 or of_out[2] != x[1]:
        raise SpecError(f"w_out has shape {of_out}. Give (E, I, {x[1]}).{_hint(of_out, 1, x[1])}")
    count, intermediate, hidden = of_out
    wanted = count, hidden, intermediate * (2 if fused else 1)
    for each in of_in:
        if each != wanted:
            is_double = len(each) == 3 and not fused and each[1:] == (hidden, 2 * intermediate)
            hint = " If it holds a pair, set fused." if is_double else _hint(each, 2, hidden)
            raise SpecError(f"w_in has shape {each} and w_out has {of_out}. Give {wanted}.{hint}")
    if out_bias is not None and out_bias != (count, hidden):
        raise SpecError(f"out_bias has shape {out_bias}. Give {(count, hidden)}.")
    return Sizes(x[0], hidden, intermediate, count, experts[1])


def _hint(shape: Shape, axis: int, hidden: int) -> str:
    return " Did you mean its .mT?" if len(shape) == 3 and shape[axis] == hidden else ""


def stand_ins(problem: Problem, depth: int) -> dict[str, Tensor]:
    """For the operands of a GEMM that the lowering will make."""
    return {
        "a": Tensor.dense(
            "its activations", problem.tensors["x"].dtype, (problem.sizes.rows, depth)
        ),
        "offsets": Tensor.dense("offsets", INT32, (problem.sizes.experts,)),
    }


@contextmanager
def about(name: str) -> Iterator[None]:
    """Says which weights a GEMM's refusal is about."""
    try:
        yield
    except (SpecError, UnsupportedError) as error:
        raise type(error)(f"{name} is a grouped GEMM's b, and that refuses it. {error}") from None
