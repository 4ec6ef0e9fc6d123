"""Takes the gradients of a GEMM's results back through its epilogue, to all that it reads."""

from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from nvrtc_kernels.core.dtypes import BOOL, FP32, INT64
from nvrtc_kernels.core.expressions.inputs import InputType
from nvrtc_kernels.core.expressions.tree import Element, Expression, Kind, Variable, apply
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.autograd import Place, Tensors
from nvrtc_kernels.interop.torch.factor_gradients import FactorGradients, Multiply
from nvrtc_kernels.interop.torch.quantize import dequantize
from nvrtc_kernels.ops.gemm.gradient import (
    Differentiated,
    Term,
    differentiated,
    epilogues_for,
    names_in,
)
from nvrtc_kernels.ops.gemm.results import MOST_RESULTS, REDUCTIONS, Reduction, result_dtypes
from nvrtc_kernels.ops.gemm.shapes import Groups, matrix_shape
from nvrtc_kernels.ops.gemm.vectors import missing_axes

# Each input's name, its dtype or the type of a number, and whether it needs a gradient.
Described = tuple[tuple[str, Any, bool], ...]
Requests = list[tuple[Term, Any]]  # each with its dtype
Finish = Callable[..., Tensor]  # from what was requested, a gradient

_NUMBERS = {"bool": BOOL, "int": INT64, "float": FP32}


def describe_inputs(inputs: Mapping[str, Any]) -> Described:
    """Dynamo traces this."""
    return tuple([(name, *_describe(x)) for name, x in inputs.items()])


def _describe(x: Any) -> tuple[Any, bool]:
    if isinstance(x, Tensor):
        return x.dtype, x.requires_grad
    is_whole = isinstance(x, (int, torch.SymInt))
    return "bool" if isinstance(x, bool) else "int" if is_whole else "float", False


def _differentiated(epilogue: str | None, inputs: Described, is_grouped: bool) -> Differentiated:
    types = [
        InputType(_NUMBERS[kind]) if kind in _NUMBERS else InputType(schema.our_dtype(kind), ())
        for _, kind, _ in inputs
    ]
    return differentiated(
        epilogue, tuple(zip((x[0] for x in inputs), types, strict=True)), is_grouped
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def saving_for_backward(
    epilogue: str | None, out_dtype: Any, operand: torch.dtype, inputs: Described, of_product: bool
) -> tuple[str | None, Any]:
    """The epilogue and `out_dtype`, with any pre-activations that the gradients will read.

    What is not saved is computed again. So it is for a maximum, where rounding would make ties.
    """
    out_dtype = tuple(out_dtype) if isinstance(out_dtype, list) else out_dtype
    return _saving(epilogue, out_dtype, operand, inputs, of_product)


@lru_cache(maxsize=256)
def _saving(
    epilogue: str | None, out_dtype: Any, operand: torch.dtype, inputs: Described, of_product: bool
) -> tuple[str | None, Any]:
    found = _differentiated(epilogue, inputs, is_grouped=False)
    parts, places = found.parts, found.results_to_save
    leaves = [x for i, each in enumerate(inputs) if each[2] for x in found.reads_of(f"x{i}")]
    given = range(len(parts.reductions))
    trees = [found.gradient(leaf, given) for leaf in (*leaves, *found.accs * of_product)]
    is_read = any(name.startswith("z") for name in names_in(list(filter(None, trees))))
    missing = [text for text, at in zip(found.preactivations, places, strict=True) if at is None]
    if not is_read or not missing or found.has_maximum or len(given) + len(missing) > MOST_RESULTS:
        return epilogue, out_dtype
    dtypes = list(
        map(schema.torch_dtype, result_dtypes(out_dtype, parts, schema.our_dtype(operand)))
    )
    own = (x for x, reduction in zip(dtypes, parts.reductions, strict=True) if not reduction)
    saved = reduce(torch.promote_types, [*filter(_is_wide_float, own)] or [_real(operand)])
    texts = [*parts.texts, *missing]
    return ", ".join(texts), (*dtypes, *[saved] * len(missing))


def _is_wide_float(dtype: torch.dtype) -> bool:
    return bool(dtype.is_floating_point and dtype.itemsize > 1)


def _real(operand: torch.dtype) -> torch.dtype:
    return torch.float64 if operand is torch.float64 else torch.float32


class Backward:
    """Of one call. Vectors become matrices here, and gradients then get their own shapes back."""

    def __init__(
        self,
        multiply: Multiply,
        a: Any,
        b: list[Any],
        c: Tensor | None,
        offsets: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        self._multiply, self._c, self._offsets, self._options = multiply, c, offsets, options
        self._given_factors, self._inputs = [a, *b], options.get("inputs", {})
        self._shapes = [schema.shape_of(x) for x in (a, b[0])]
        self._ranks = len(self._shapes[0]), len(self._shapes[1])
        count = None if offsets is None else offsets.numel()
        groups, self._whole = matrix_shape(self._shapes[0], self._shapes[1], count)
        self._is_grouped = groups is Groups.ALONG_M
        self._real = _real(schema.data_of(a).dtype)
        described = describe_inputs(self._inputs)
        self._epilogue = _differentiated(options.get("epilogue"), described, self._is_grouped)
        self._values: dict[str, Any] = {"beta": options.get("beta", 1.0)}
        for i, x in enumerate(self._inputs.values()):
            self._values[f"x{i}"] = x

    def gradients(
        self, results: Tensors, upstream: Tensors, wanted: list[Place]
    ) -> dict[Place, Tensor]:
        self._results = results
        self._given = tuple(i for i, each in enumerate(upstream) if each is not None)
        for i in self._given:
            self._values[f"d{i}"] = self._for_result(upstream[i], i)
        for i, terms in self._epilogue.maxima(self._given).items():
            for name, term in zip((f"top{i}", f"ties{i}"), terms, strict=True):
                self._values[name] = self._for_result(self._run([(term, self._real)])[0], i)

        # All that is wanted of the epilogue comes from one pass.
        of_accs = [self._epilogue.gradient(acc, self._given) for acc in self._epilogue.accs]
        factors = [i for name, i in wanted if name == "factors" and i is not None]
        dtype = schema.data_of(self._given_factors[factors[0]]).dtype if factors else None
        at_hand = [tree and self._upstream(tree, dtype) for tree in of_accs]
        pairs = list(zip(of_accs, at_hand, strict=True)) if factors else []
        requests = [(Term(tree), dtype) for tree, known in pairs if tree and known is None]
        reads = [each for place in wanted for each in self._reads(place, of_accs)]
        requests += [request for _, own, _ in reads for request in own]
        computed = iter(self._run(requests))

        found: dict[Place, Tensor] = {}
        if factors:
            daccs = [next(computed) if tree and known is None else known for tree, known in pairs]
            found = self._of_factors(daccs, factors)
        for place, own, finish in reads:
            part = finish(*(next(computed) for _ in own))
            found[place] = found[place] + part if place in found else part
        return found

    # The pass through the epilogue.

    def _as_matrix(self, x: Tensor, reduction: Reduction | None = None) -> Tensor:
        for axis in missing_axes(*self._ranks, reduction):
            x = x.unsqueeze(axis) if x.dim() >= -1 - axis else x
        return x

    def _for_result(self, x: Tensor, i: int) -> Tensor:
        """As an input, which broadcasts to the result's shape or is indexed by group."""
        reduction = self._epilogue.parts.reductions[i]
        if not reduction:
            return x
        if self._is_grouped and reduction.coordinate == "m":
            return x
        kept = [axis for axis in (-2, -1) if axis not in missing_axes(*self._ranks)]
        return x.unsqueeze(kept.index(reduction.axis) - len(kept)) if reduction.axis in kept else x

    def _run(self, requests: Requests) -> list[Tensor]:
        """One that asks for an upstream gradient as it is needs no work."""
        is_padded = self._is_grouped  # and then rows past the last group must become zero
        found = [
            None if is_padded or x.reduction else self._upstream(x.tree, y) for x, y in requests
        ]
        needed = [each for each, known in zip(requests, found, strict=True) if known is None]
        terms, dtypes = tuple(term for term, _ in needed), [dtype for _, dtype in needed]
        # Only the shapes of these matter.
        like, dtype = schema.data_of(self._given_factors[0]), self._real
        dtype = dtype if dtype is torch.float64 else torch.bfloat16
        shape_a, shape_b = self._shapes
        a = like.new_empty((*shape_a[:-1], 0), dtype=dtype)
        b = like.new_empty((*shape_b[:-2], 0, *shape_b[1:][-1:]), dtype=dtype)
        computed: list[Tensor] = []
        for text, names, count in epilogues_for(terms, self._epilogue.has_maximum):
            options = {"epilogue": text, "inputs": {name: self._value(name) for name in names}}
            options["out_dtype"] = tuple(dtypes[len(computed) :][:count])
            computed += self._multiply(a, b, None, self._offsets, options)
        return [computed.pop(0) if each is None else each for each in found]

    def _upstream(self, tree: Expression, dtype: Any) -> Tensor | None:
        """If the tree is just one matrix's gradient, in this dtype."""
        for i in self._given:
            if tree == Variable(f"d{i}", Kind.FLOAT) and not self._epilogue.parts.reductions[i]:
                return x if (x := self._values[f"d{i}"]).dtype is dtype else None
        return None

    def _value(self, name: str) -> Any:
        if name not in self._values:
            self._values |= {f"z{i}": x for i, x in enumerate(self._preactivations())}
        return self._values[name]

    def _preactivations(self) -> Tensors:
        places = self._epilogue.results_to_save
        saved = [self._results[at] for at in places if at is not None]
        is_whole = len(saved) == len(places) and all(_is_wide_float(x.dtype) for x in saved)
        if is_whole and not self._epilogue.has_maximum:
            return saved
        a, *b = self._given_factors
        text = ", ".join(self._epilogue.preactivations) + ","
        c = self._c
        options = self._options | {"epilogue": text, "out_dtype": self._real}
        c = c if c is None or c.dtype is self._real else c.to(self._real)
        results: Tensors = self._multiply(a, tuple(b) if b[1:] else b[0], c, self._offsets, options)
        return results

    # The gradients of c, of the inputs, and of a and b.

    def _reads(
        self, place: Place, of_accs: list[Expression | None]
    ) -> list[tuple[Place, Requests, Finish]]:
        """For each way that a tensor is read: what to ask of the pass, and how to finish that."""
        name, index = place
        if name == "c" and self._values["beta"] and (trees := list(filter(None, of_accs))):
            tree = reduce(lambda x, y: apply("+", x, y), trees)
            is_scaled = self._values["beta"] != 1
            tree = apply("*", Variable("beta", Kind.FLOAT), tree) if is_scaled else tree
            return [(place, *self._of_bare(self._c, tree))]
        if name != "inputs_tensors":
            return []
        x, found = self._values[f"x{index}"], list[tuple[Place, Requests, Finish]]()
        for leaf in self._epilogue.reads_of(f"x{index}"):
            if of_leaf := self._epilogue.gradient(leaf, self._given):
                is_indexed = isinstance(leaf, Element)
                way = (
                    self._of_indexed(x, leaf, of_leaf) if is_indexed else self._of_bare(x, of_leaf)
                )
                found.append((place, *way))
        return found

    def _of_bare(self, x: Any, tree: Expression) -> tuple[Requests, Finish]:
        shape = (1, 1, *self._as_matrix(x).shape)[-max(self._as_matrix(x).dim(), 2) :]
        name = "sum_n" if shape[-1] == 1 else "sum_m" if shape[-2] == 1 else None
        reduction = REDUCTIONS.get(name or "")
        is_batched = self._offsets is not None or max(self._ranks) > 2
        is_final = _is_wide_float(x.dtype) and shape[-2:] != (1, 1) and not is_batched

        def finish(part: Tensor) -> Tensor:
            whole = self._as_matrix(part, reduction)
            return whole.sum_to_size(shape).to(x.dtype).reshape(x.shape)

        is_whole = not reduction and self._as_matrix(x).shape == self._whole
        return [(Term(tree, reduction), x.dtype if is_final or is_whole else self._real)], finish

    def _of_indexed(self, x: Tensor, read: Any, tree: Expression) -> tuple[Requests, Finish]:
        names = [getattr(index, "cpp", None) for index in read.indices]
        if self._is_grouped and names == ["g", "n"] and x.shape == self._shapes[1][::2]:
            dtype = x.dtype if _is_wide_float(x.dtype) else self._real
            return [(Term(tree, REDUCTIONS["sum_m"]), dtype)], lambda part: part.to(x.dtype)

        def finish(part: Tensor, *indices: Tensor) -> Tensor:
            # An index outside the tensor reads 0. It goes to a border here, which is cut off.
            places = [
                (at * 0 if name == "g" and size == 1 else at).clamp(-1, size).long() + 1
                for at, size, name in zip(indices, x.shape, names, strict=True)
            ]
            total = part.new_zeros([size + 2 for size in x.shape])
            return total.index_put(places, part, True)[(slice(1, -1),) * x.dim()].to(x.dtype)

        indices = [(Term(self._epilogue.from_saved(each)), torch.int32) for each in read.indices]
        return [(Term(tree), self._real), *indices], finish

    def _of_factors(self, of_accs: list[Any], wanted: list[int]) -> dict[Place, Tensor]:
        dtype = schema.data_of(self._given_factors[wanted[0]]).dtype
        wide = [x if isinstance(x, Tensor) else dequantize(x, dtype) for x in self._given_factors]
        matrices = [None if each is None else self._as_matrix(each) for each in of_accs]
        rule = FactorGradients(self._multiply, self._offsets, self._options)
        return {("factors", i): x for i, x in rule.find(wide, matrices, wanted).items()}
