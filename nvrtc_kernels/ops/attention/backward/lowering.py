"""Turns a backward call into steps: preprocessing, the passes, and the sums after them."""

from itertools import chain
from typing import Any

from nvrtc_kernels.core.dtypes import FP32, INT32, UINT8, parse_dtype
from nvrtc_kernels.core.expressions.binding import bind_input
from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.gradients import gradient_name
from nvrtc_kernels.core.kernel import Variant
from nvrtc_kernels.core.program import Argument, Program, Scalar, tma_can_read, tma_can_write
from nvrtc_kernels.core.targets import Target
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.attention.backward import terms, variants
from nvrtc_kernels.ops.attention.backward.fields import BackwardFields
from nvrtc_kernels.ops.attention.backward.kernel import BackwardKernel
from nvrtc_kernels.ops.attention.backward.problem import PADDED_QUERIES, BackwardProblem
from nvrtc_kernels.ops.attention.backward.schedule import group_heads, schedule
from nvrtc_kernels.ops.attention.backward.selection import Passes, operands_of
from nvrtc_kernels.ops.attention.options import CU_SEQLENS, OPEN_SIDE
from nvrtc_kernels.ops.attention.params import functor_arguments, sequence_arguments
from nvrtc_kernels.ops.attention.passes.block_sparse import varies_by_head
from nvrtc_kernels.ops.copy.lowering import add_copy, add_repack, copy_variant
from nvrtc_kernels.ops.copy.summing import add_sum, add_zeros, sum_variant

Arguments = dict[str, Argument]

_MOST_PASSES = 3


def reachable(spec: BackwardFields, passes: Passes, target: Target) -> list[Variant]:
    """Every kernel that `Lowering` can add."""
    operands = operands_of(spec)
    found = [*map(variants.pass_variant, passes), _preprocess(spec, passes)]
    walkers = list(passes)
    for name in spec._wanted.values():
        found.append(sum_variant(spec._differentiable[name]))
        if name == "sinks":
            found.append(variants.sinks_variant(operands))
        elif term := terms.term_of(spec, operands, name):
            kernels = terms.kernels_of(term, operands, target)
            found += map(terms.term_variant, kernels)
            walkers += [each.steps for each in kernels]
    found += map(variants.visits_variant, filter(None, map(variants.lister_of, walkers)))
    found += [variants.CUTS_VARIANT] * spec.packed
    found += [copy_variant(parse_dtype(x), operands.dtype) for x in (spec.dtype, spec.out_dtype)]
    return list(dict.fromkeys(found))


def _preprocess(spec: BackwardFields, passes: Passes) -> Variant:
    queries = sum(each.tile[0] for each in passes if each.fuses_dq)
    return variants.preprocess_variant(variants.Preprocess(operands_of(spec), queries))


class Lowering:
    def __init__(self, spec: BackwardFields, problem: BackwardProblem, target: Target) -> None:
        self._spec, self._problem, self._target = spec, problem, target
        self._program, self._operands = Program(), operands_of(spec)
        self._gradients = {array: gradient_name(name) for name, array in spec._wanted.items()}
        self._tables: dict[variants.VisitLister, Arguments] = {}

    def lower(self, passes: Passes) -> Program:
        program, problem = self._program, self._problem
        if not problem.heads or not problem.batch:
            for name in self._gradients.values():
                add_zeros(program, problem.tensors[name])
            return program
        self._views = {name: self._readable(name) for name in ("q", "do", "k", "v", "o")}
        self._common = self._score_arguments() | self._add_cuts()
        prepared = [self._prepare(each) for each in passes]
        self._add_preprocess(passes, [arguments for arguments, _ in prepared])
        for kernel, (arguments, results) in zip(passes, prepared, strict=True):
            self._add_pass(kernel, arguments, results)
        for name in self._gradients:
            if name == "sinks":
                self._add_sinks()
            elif name not in ("q", "k", "v"):
                self._add_term(name)
        return program

    def _readable(self, name: str) -> Tensor:
        program, dtype = self._program, self._operands.dtype
        tensor = self._problem.as_batch(self._problem.tensors[name])
        if tensor.size == 0 or (tensor.dtype is dtype and tma_can_read(tensor)):
            return tensor
        if tensor.dtype is dtype:
            return add_repack(program, tensor)
        cast = program.add_scratch(f"cast {name}", dtype, tensor.shape)
        add_copy(program, tensor, cast)
        return cast

    def _score_arguments(self) -> Arguments:
        problem, operands = self._problem, self._operands
        stats_bytes = problem.heads * problem.padded_rows * operands.stats_bytes
        return {
            **sequence_arguments(problem),
            **functor_arguments(operands.functors, self._spec._formulas, problem),
            **(bind_input("bias", problem.bias) if problem.bias else {}),
            **{name: getattr(problem, name) for name in ("batch", "heads", "padded_rows")},
            **dict.fromkeys(("visits", "visits_stride", "listed_heads")),  # until there is a table
            "right": Scalar("right", default=OPEN_SIDE),
            "scale": Scalar("scale", default=problem.head_dim**-0.5),
            "head_dims": (problem.head_dim, problem.head_dim_v),
            "heads_per_k": problem.heads // problem.heads_k,
            "heads_per_v": problem.heads // problem.heads_v,
            "row_stats": self._program.add_scratch("row stats", UINT8, (max(stats_bytes, 1),)),
        }

    def _add_cuts(self) -> Arguments:
        program, problem = self._program, self._problem
        if not problem.packed:
            return {"cuts": None}
        given = [problem.tensors.get(name, problem.tensors["offsets_q"]) for name in CU_SEQLENS]
        cuts = [
            program.add_scratch(f"cuts of {x}", INT32, (problem.batch + 3,)) for x in CU_SEQLENS
        ]
        own: Arguments = {"cuts": list(cuts), "cu_seqlens": list(given), "batch": problem.batch}
        own["cu_seqlens_strides"] = tuple(each.strides[0] for each in given)
        program.add_kernel(variants.CUTS_VARIANT, 1, sequence_arguments(problem) | own)
        return own

    def _walking(self, kernel: BackwardKernel) -> Arguments:
        """What any kernel takes that walks these tiles. This adds their table, if it is new."""
        loaded = [self._views[name] for name in ("q", "do", "k", "v")]
        arguments = self._common | kernel.operand_arguments(loaded)
        if not (lister := variants.lister_of(kernel)):
            return arguments
        if lister not in self._tables:
            program, problem, (queries, keys) = self._program, self._problem, kernel.tile
            heads = problem.heads if varies_by_head(lister.functors, problem) else 1
            rows = max(problem.padded_rows // queries * heads, 1)
            stride = 1 + ceil_div(problem.seq_kv, keys)
            visits = program.add_scratch(f"visits {kernel.tile}", INT32, (rows * stride,))
            table: Arguments = {"visits": visits, "visits_stride": stride, "listed_heads": heads}
            program.add_kernel(variants.visits_variant(lister), rows, arguments | table)
            self._tables[lister] = table
        return arguments | self._tables[lister]

    def _prepare(self, kernel: BackwardKernel) -> tuple[Arguments, dict[str, Tensor]]:
        """A pass's arguments, and where it writes each gradient."""
        problem, group = self._problem, group_heads(self._problem, kernel, self._target)
        groups = {name: problem.heads // (1 if name == "q" else group) for name in kernel.gives}
        results = {name: self._writable(name, count) for name, count in groups.items()}
        views = [results.get(name) for name in "qkv"]
        strides = (view.strides[:3] if view else (0, 0, 0) for view in views)
        return {
            **self._walking(kernel),
            **schedule(problem, kernel, group, self._target),
            **kernel.add_scratch(self._program, problem),
            "gradients": list(views),
            "gradient_strides": tuple(chain(*strides)),
            "is_partial": tuple(view is not None and view.dtype is FP32 for view in views),
        }, results

    def _gradient(self, name: str) -> Tensor:
        return self._problem.as_batch(self._problem.tensors[self._gradients[name]])

    def _writable(self, name: str, groups: int) -> Tensor:
        gradient = self._gradient(name)
        batch, heads, *rest = gradient.shape
        if gradient.size == 0 or (groups == heads and tma_can_write(gradient)):
            return gradient
        dtype = gradient.dtype if groups == heads else FP32
        return self._program.add_scratch(f"parts of d{name}", dtype, (batch, groups, *rest))

    def _add_preprocess(self, passes: Passes, of_passes: list[Arguments]) -> None:
        problem, rows = self._problem, [self._views[name] for name in ("do", "o", "q", "k")]
        claims: list[Any] = [each.get("claimed") for each in of_passes]
        arguments = self._common | (of_passes[0] if of_passes else {})  # a fused pass is alone
        arguments |= {
            "rows": list(rows),
            "row_strides": tuple(stride for each in rows for stride in each.strides[:3]),
            "lse": problem.tensors["stats"],
            "lse_strides": problem.stats_strides("stats"),
            "dlse": problem.tensors.get("dstats"),
            "dlse_strides": problem.stats_strides("dstats"),
            "claims": claims + [None] * (_MOST_PASSES - len(claims)),
        }
        blocks = max(problem.heads * problem.padded_rows // PADDED_QUERIES, 1)
        self._program.add_kernel(_preprocess(self._spec, passes), blocks, arguments)

    def _add_pass(
        self, kernel: BackwardKernel, arguments: Arguments, results: dict[str, Tensor]
    ) -> None:
        program, units = self._program, arguments["units"]
        assert isinstance(units, int)
        if units:
            blocks = min(units, self._target.sm_count) if kernel.is_persistent else units
            program.add_kernel(variants.pass_variant(kernel), blocks, arguments)
        for name, written in results.items():
            gradient = self._gradient(name)
            if written.dtype is FP32:
                parts, (b, h, *rest) = written.shape[1] // gradient.shape[1], written.strides
                by_head = written.with_axes((*gradient.shape, parts), (b, h * parts, *rest, h))
                add_sum(program, by_head, gradient)
            elif written.buffer != gradient.buffer:
                add_copy(program, written, gradient)

    def _add_sinks(self) -> None:
        program, problem = self._program, self._problem
        gradient, count = problem.tensors[self._gradients["sinks"]], problem.batch * problem.heads
        sums = program.add_scratch("sums of dsinks", FP32, (count,))
        own: Arguments = {"sums": sums, "sums_strides": (problem.heads, 1)}
        program.add_kernel(variants.sinks_variant(self._operands), count, self._common | own)
        by_entry = sums.with_axes((problem.batch, problem.heads, 1), (problem.heads, 1, 1))
        add_sum(program, *terms.by_head(by_entry, gradient, (1, 1, *gradient.shape)[-2:]))

    def _add_term(self, name: str) -> None:
        problem, term = self._problem, terms.term_of(self._spec, self._operands, name)
        gradient = problem.tensors[self._gradients[name]]
        if not term or 0 in (*problem.score_shape, gradient.size):
            add_zeros(self._program, gradient)
            return
        kernel = terms.kernel_for(terms.kernels_of(term, self._operands, self._target), gradient)
        names, arguments = (name, gradient.buffer), self._walking(kernel.steps)
        terms.add_term(self._program, self._spec, problem, kernel, names, arguments, self._target)
