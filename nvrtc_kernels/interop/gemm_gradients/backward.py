"""Takes the gradients of a GEMM's results back through its epilogue, to all that it reads."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from nvrtc_kernels.core.dtypes import BF16, FP64, INT32, WIDE_FLOATS, DType
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.expressions.tree import Element, Expression, Kind, Variable, apply
from nvrtc_kernels.interop.gemm_gradients.factors import FactorGradients
from nvrtc_kernels.interop.gemm_gradients.framework import Framework
from nvrtc_kernels.interop.gemm_gradients.saving import (
    describe_inputs,
    differentiate,
    real_dtype,
)
from nvrtc_kernels.interop.operands import Array, data_of, one_or_pair, shape_of, with_unit_axis
from nvrtc_kernels.ops.gemm.gradient import Term, epilogues_for
from nvrtc_kernels.ops.gemm.options import WEIGHTS
from nvrtc_kernels.ops.gemm.results import REDUCTIONS, Reduction
from nvrtc_kernels.ops.gemm.shapes import Groups, matrix_shape
from nvrtc_kernels.ops.gemm.vectors import missing_axes

FACTORS = ("a", *WEIGHTS)

Requests = list[tuple[Term, DType]]
Finish = Callable[..., Array]  # from what was requested, a gradient


class Backward:
    """Of one call. Vectors become matrices here, and gradients then get their own shapes back."""

    def __init__(
        self,
        framework: Framework,
        a: Any,
        b: list[Any],
        c: Array | None,
        offsets: Array | None,
        options: dict[str, Any],
    ) -> None:
        self._framework, self._c, self._offsets, self._options = framework, c, offsets, options
        self._given_factors, self._inputs = [a, *b], options.get("inputs") or {}
        self._shapes = [shape_of(x) for x in (a, b[0])]
        self._ranks = len(self._shapes[0]), len(self._shapes[1])
        count = None if offsets is None else offsets.shape[0]
        groups, self._whole = matrix_shape(self._shapes[0], self._shapes[1], count)
        self._is_grouped = groups is Groups.ALONG_M
        self._real = real_dtype(framework.dtype_of(data_of(a)))
        inputs = describe_inputs(framework, self._inputs)
        self._epilogue = differentiate(options.get("epilogue"), inputs, self._is_grouped)
        self._values: dict[str, Any] = {"beta": options.get("beta", 1.0)}
        for i, x in enumerate(self._inputs.values()):
            self._values[f"x{i}"] = x

    def gradients(
        self, results: Sequence[Array], upstream: Sequence[Array], wanted: Sequence[str]
    ) -> dict[str, Array]:
        """By their names among a call's arrays. One that is left out is zero."""
        self._results = results
        self._given = tuple(i for i, each in enumerate(upstream) if each is not None)
        for i in self._given:
            self._values[f"d{i}"] = self._for_result(upstream[i], i)
        for i, terms in self._epilogue.maxima(self._given).items():
            for name, term in zip((f"top{i}", f"ties{i}"), terms, strict=True):
                self._values[name] = self._for_result(self._run([(term, self._real)])[0], i)

        # All that is wanted of the epilogue comes from one pass.
        of_accs = [self._epilogue.gradient(acc, self._given) for acc in self._epilogue.accs]
        factors = [FACTORS.index(name) for name in wanted if name in FACTORS]
        dtype = self._framework.dtype_of(self._given_factors[factors[0]]) if factors else self._real
        at_hand = [tree and self._upstream(tree, dtype) for tree in of_accs]
        pairs = list(zip(of_accs, at_hand, strict=True)) if factors else []
        requests = [(Term(tree), dtype) for tree, known in pairs if tree and known is None]
        reads = [(name, *each) for name in wanted for each in self._reads(name, of_accs)]
        requests += [request for _, own, _ in reads for request in own]
        computed = iter(self._run(requests))

        found: dict[str, Array] = {}
        if factors:
            daccs = [next(computed) if tree and known is None else known for tree, known in pairs]
            found = self._of_factors(daccs, factors, dtype)
        for name, own, finish in reads:
            part = finish(*(next(computed) for _ in own))
            found[name] = found[name] + part if name in found else part
        return found

    # The pass through the epilogue.

    def _as_matrix(self, x: Array, reduction: Reduction | None = None) -> Array:
        for axis in missing_axes(*self._ranks, reduction):
            x = with_unit_axis(x, axis) if x.ndim >= -1 - axis else x
        return x

    def _for_result(self, x: Array, i: int) -> Array:
        """As an input, which broadcasts to the result's shape or is indexed by group."""
        reduction = self._epilogue.parts.reductions[i]
        if not reduction:
            return x
        if self._is_grouped and reduction.coordinate == "m":
            return x
        kept = [axis for axis in (-2, -1) if axis not in missing_axes(*self._ranks)]
        if reduction.axis not in kept:
            return x
        return with_unit_axis(x, kept.index(reduction.axis) - len(kept))

    def _run(self, requests: Requests) -> list[Array]:
        """One that asks for an upstream gradient as it is needs no work."""
        is_padded = self._is_grouped  # and then rows past the last group must become zero
        found = [
            None if is_padded or x.reduction else self._upstream(x.tree, y) for x, y in requests
        ]
        needed = [each for each, known in zip(requests, found, strict=True) if known is None]
        terms, dtypes = tuple(term for term, _ in needed), [dtype.name for _, dtype in needed]
        # Only the shapes of these matter.
        like, dtype = data_of(self._given_factors[0]), FP64 if self._real is FP64 else BF16
        shape_a, shape_b = self._shapes
        a = self._framework.empty(like, (*shape_a[:-1], 0), dtype)
        b = self._framework.empty(like, (*shape_b[:-2], 0, *shape_b[1:][-1:]), dtype)
        computed: list[Array] = []
        for text, names, count in epilogues_for(terms, self._epilogue.has_maximum):
            options = {"epilogue": text, "inputs": {name: self._value(name) for name in names}}
            options["out_dtype"] = tuple(dtypes[len(computed) :][:count])
            computed += self._framework.multiply(a, b, None, self._offsets, options)
        return [computed.pop(0) if each is None else each for each in found]

    def _upstream(self, tree: Expression, dtype: DType) -> Array | None:
        """If the tree is just one matrix's gradient, in this dtype."""
        for i in self._given:
            if tree == Variable(f"d{i}", Kind.FLOAT) and not self._epilogue.parts.reductions[i]:
                x = self._values[f"d{i}"]
                return x if self._framework.dtype_of(x) is dtype else None
        return None

    def _value(self, name: str) -> Any:
        if name not in self._values:
            self._values |= {f"z{i}": x for i, x in enumerate(self._preactivations())}
        return self._values[name]

    def _preactivations(self) -> Sequence[Array]:
        places = self._epilogue.results_to_save
        saved = [self._results[at] for at in places if at is not None]
        is_whole = len(saved) == len(places) and all(map(self._is_wide_float, saved))
        if is_whole and not self._epilogue.has_maximum:
            return saved
        a, *b = self._given_factors
        text = ", ".join(self._epilogue.preactivations) + ","
        options = self._options | {"epilogue": text, "out_dtype": self._real.name}
        c = None if self._c is None else self._framework.cast(self._c, self._real)
        results: Sequence[Array] = self._framework.multiply(
            a, one_or_pair(b), c, self._offsets, options
        )
        return results

    # The gradients of c, of the inputs, and of a and b.

    def _reads(self, name: str, of_accs: list[Expression | None]) -> list[tuple[Requests, Finish]]:
        """For each way that a tensor is read: what to ask of the pass, and how to finish that."""
        if name == "c" and self._values["beta"] and (trees := list(filter(None, of_accs))):
            tree = reduce(lambda x, y: apply("+", x, y), trees)
            is_scaled = self._values["beta"] != 1
            tree = apply("*", Variable("beta", Kind.FLOAT), tree) if is_scaled else tree
            return [self._of_bare(self._c, tree)]
        if name not in (inputs := list(map(argument_name, self._inputs))):
            return []
        x, found = self._values[number := f"x{inputs.index(name)}"], []
        for leaf in self._epilogue.reads_of(number):
            if of_leaf := self._epilogue.gradient(leaf, self._given):
                is_indexed = isinstance(leaf, Element)
                found.append(
                    self._of_indexed(x, leaf, of_leaf) if is_indexed else self._of_bare(x, of_leaf)
                )
        return found

    def _of_bare(self, x: Array, tree: Expression) -> tuple[Requests, Finish]:
        own, dtype = tuple(self._as_matrix(x).shape), self._framework.dtype_of(x)
        shape = (1, 1, *own)[-max(len(own), 2) :]
        name = "sum_n" if shape[-1] == 1 else "sum_m" if shape[-2] == 1 else None
        reduction = REDUCTIONS.get(name or "")
        is_batched = self._offsets is not None or max(self._ranks) > 2
        is_final = dtype in WIDE_FLOATS and shape[-2:] != (1, 1) and not is_batched

        def finish(part: Array) -> Array:
            summed = self._framework.sum_to(self._as_matrix(part, reduction), shape)
            return self._framework.cast(summed, dtype).reshape(x.shape)

        is_whole = not reduction and own == self._whole
        return [(Term(tree, reduction), dtype if is_final or is_whole else self._real)], finish

    def _of_indexed(self, x: Array, read: Any, tree: Expression) -> tuple[Requests, Finish]:
        framework, names = self._framework, [getattr(index, "cpp", None) for index in read.indices]
        dtype = framework.dtype_of(x)
        if self._is_grouped and names == ["g", "n"] and x.shape == self._shapes[1][::2]:
            request = Term(tree, REDUCTIONS["sum_m"]), dtype if dtype in WIDE_FLOATS else self._real
            return [request], lambda part: framework.cast(part, dtype)

        def finish(part: Array, *indices: Array) -> Array:
            # An index outside the tensor reads 0. It goes to a border here, which is cut off.
            places = [
                (at * 0 if name == "g" and size == 1 else at).clip(-1, size) + 1
                for at, size, name in zip(indices, x.shape, names, strict=True)
            ]
            total = framework.sum_at(tuple(size + 2 for size in x.shape), places, part)
            return framework.cast(total[(slice(1, -1),) * x.ndim], dtype)

        indices = [(Term(self._epilogue.from_saved(each)), INT32) for each in read.indices]
        return [(Term(tree), self._real), *indices], finish

    def _of_factors(self, of_accs: list[Any], wanted: list[int], dtype: DType) -> dict[str, Array]:
        framework = self._framework
        wide = [
            x if x is data_of(x) else framework.dequantize(x, dtype) for x in self._given_factors
        ]
        matrices = [None if each is None else self._as_matrix(each) for each in of_accs]
        rule = FactorGradients(framework, self._offsets, self._options)
        return {FACTORS[i]: x for i, x in rule.find(wide, matrices, wanted).items()}

    def _is_wide_float(self, x: Array) -> bool:
        return self._framework.dtype_of(x) in WIDE_FLOATS
