"""The gradients of the tensors that scores read: a bias, ALiBi's slopes, and float inputs.

Each takes a pass of its own, which computes S and dP again and adds into fp32 sums.
"""

from dataclasses import replace
from functools import cache
from math import prod
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import FP32
from nvrtc_kernels.core.expressions.derivative import derivative
from nvrtc_kernels.core.expressions.inputs import INDEXED, argument_name
from nvrtc_kernels.core.expressions.tree import Element, Expression, walk
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.params import INT, LONG, UINT, declare_params, pointer_to
from nvrtc_kernels.core.program import Argument, Program
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.attention.backward.families.portable import PortableBackward
from nvrtc_kernels.ops.attention.backward.fields import BackwardFields
from nvrtc_kernels.ops.attention.backward.kernel import BackwardKernel, Operands
from nvrtc_kernels.ops.attention.backward.problem import BackwardProblem
from nvrtc_kernels.ops.attention.backward.variants import PREFIX, score_params
from nvrtc_kernels.ops.attention.params import functor_arguments
from nvrtc_kernels.ops.attention.problem import ARRAY_AXES
from nvrtc_kernels.ops.copy.summing import add_sum

_BLOCKS_PER_SM = 8  # to aim for, where the rows are summed
_MOST_INNER_ROWS = 32  # each score has its own copy of the functor and of its derivative


class Term(NamedTuple):
    """The places where the scores read a tensor, and the final score's derivative by each."""

    elements: tuple[Element, ...]
    slopes: tuple[Expression, ...]
    is_indexed: bool

    @property
    def is_by_head(self) -> bool:
        """Then it broadcasts to (B, H), and otherwise to the scores."""
        return ARRAY_AXES.get(self.elements[0].param) == "bh"


class TermKernel(NamedTuple):
    """The template reads these attributes."""

    steps: BackwardKernel  # whose loop it shares
    term: Term


def term_of(spec: BackwardFields, operands: Operands, name: str) -> Term | None:
    """None if no score reads the tensor. All that comes after a score only adds to it."""
    params, is_indexed = {name}, False
    if name not in ARRAY_AXES:
        formula = spec._formulas.score
        uses = [x for x in formula.uses if argument_name(x.name) == name] if formula else []
        params = {use.param for use in uses}
        is_indexed = any(INDEXED in (use.type.axes or ()) for use in uses)
    slopes: dict[Element, Expression] = {
        node: derivative(score, node)
        for score in operands.functors.scores
        for node in walk(score)
        if isinstance(node, Element) and node.param in params
    }
    return Term(tuple(slopes), tuple(slopes.values()), is_indexed) if slopes else None


def kernels_of(term: Term, operands: Operands, target: Target) -> list[TermKernel]:
    """Over queries, and then over keys for a tensor that varies with those and not with queries."""
    passes = []
    for gives in "q" if term.is_indexed or term.is_by_head else "qk":
        kernel = PortableBackward.configure(operands, gives, None, target)
        tile = kernel.outer_rows, min(kernel.inner_rows, _MOST_INNER_ROWS)
        passes.append(replace(kernel, tile=tile[:: -1 if kernel.is_over_keys else 1]))
    return [TermKernel(each, term) for each in passes]


def kernel_for(kernels: list[TermKernel], tensor: Tensor) -> TermKernel:
    if len(kernels) == 1:
        return kernels[0]
    _, _, queries, keys = _with_four_axes(tensor, kernels[0].term).shape
    return kernels[-1] if queries == 1 and keys > 1 else kernels[0]


@cache
def term_variant(kernel: TermKernel) -> Variant:
    steps, term = kernel
    sums = {"sums": pointer_to("float"), "sums_strides": LONG.array(4)}
    for element in term.elements if term.is_indexed else ():
        name, rank = f"{element.param}_sums", len(element.indices)
        sums |= {name: pointer_to("float"), f"{name}_shape": INT.array(rank)}
        sums[f"{name}_strides"] = LONG.array(rank)
    params = declare_params(
        **steps.operand_params,
        **score_params(steps.operands),
        **sums,
        **dict.fromkeys(("units", "parts", "summed_batch", "summed_heads", "group_heads"), UINT),
    )
    tile = "x".join(map(str, steps.tile))
    name = f"{PREFIX}_by_{term.elements[0].param}_{steps.operands.label}_{tile}"
    template = "attention/backward/term.cu.jinja"
    return Variant(name, template, kernel, params, steps.threads, steps.shared_bytes)


def add_term(
    program: Program,
    spec: BackwardFields,
    problem: BackwardProblem,
    kernel: TermKernel,
    names: tuple[str, str],
    arguments: dict[str, Argument],
    target: Target,
) -> None:
    """`names` are those of the tensor and of its gradient."""
    (steps, term), gradient = kernel, problem.tensors[names[1]]
    batch, heads, rows = problem.batch, problem.heads, steps.outer_rows
    parts = ceil_div(problem.seq_kv if steps.is_over_keys else problem.seq_q, rows)
    own: dict[str, Argument] = {"summed_batch": 1, "summed_heads": 1, "group_heads": 1}
    enough_parts = min(parts, ceil_div(_BLOCKS_PER_SM * target.sm_count, batch * heads))
    if term.is_indexed:
        parts, result = enough_parts, _zeroed(program, gradient, gradient.shape)
        own |= _indexed_sums(spec, problem, kernel, names[0], result)
    elif (shape := _with_four_axes(gradient, term).shape)[2:] == (1, 1):  # a sum for each row first
        parts, sums = enough_parts, _zeroed(program, gradient, (batch, heads, enough_parts * rows))
        own |= {"sums": sums, "sums_strides": (*sums.strides, 0)}
        result, gradient = by_head(sums, gradient, shape[:2])
    else:
        result = _zeroed(program, gradient, gradient.shape)
        b, h, i, j = _with_four_axes(result, term).strides
        strides = (b, h, j, i) if steps.is_over_keys else (b, h, i, j)
        own |= {"sums": result, "sums_strides": strides}
        own |= {"summed_batch": batch // shape[0], "summed_heads": heads // shape[1]}
        batch, heads = shape[:2]
    own["units"] = units = batch * heads * parts
    program.add_kernel(term_variant(kernel), units, arguments | own | {"parts": parts})
    add_sum(program, result, gradient)


def by_head(sums: Tensor, gradient: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The arguments of `add_sum`, from dense sums of (B, H, n) to a gradient that is `shape` once
    it is viewed as (B, H)."""
    (batch, heads, terms), (along_b, along_h, _) = sums.shape, sums.strides
    kept = [axis for axis in range(gradient.rank) if gradient.shape[axis] > 1]
    strides = [stride for stride, size in zip((along_b, along_h), shape, strict=True) if size > 1]
    view = gradient.permuted(kept)
    summed = batch // shape[0], heads // shape[1] * terms
    return sums.with_axes((*view.shape, *summed), (*strides, along_b, 1)), view


def _zeroed(program: Program, gradient: Tensor, shape: tuple[int, ...]) -> Tensor:
    sums = program.add_scratch(f"sums of {gradient.buffer}", FP32, (prod(shape),))
    program.add_memset(sums)
    return Tensor.dense(sums.buffer, FP32, shape)


def _with_four_axes(tensor: Tensor, term: Term) -> Tensor:
    """With a stride of 0 along each coordinate that it does not vary along."""
    shape = (1, 1, 1, 1, *tensor.shape)
    if term.is_by_head:
        view = tensor.broadcast_to(shape[-2:])
        return view.with_axes((*view.shape, 1, 1), (*view.strides, 0, 0))
    return tensor.broadcast_to(shape[-4:])


def _indexed_sums(
    spec: BackwardFields, problem: BackwardProblem, kernel: TermKernel, name: str, sums: Tensor
) -> dict[str, Argument]:
    """Each place that reads the tensor gets the same view of its sums."""
    stand_in = replace(problem, tensors={**problem.tensors, name: sums})
    views = functor_arguments(kernel.steps.operands.functors, spec._formulas, stand_in)
    return {"sums": None, "sums_strides": None} | {
        f"{element.param}_sums{part}": views[element.param + part]
        for element in kernel.term.elements
        for part in ("", "_shape", "_strides")
    }
