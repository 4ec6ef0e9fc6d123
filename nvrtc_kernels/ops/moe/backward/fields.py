"""Which gradients a spec wants, and the GEMMs that make them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from nvrtc_kernels.core.dtypes import FP64
from nvrtc_kernels.core.errors import SpecError, UnsupportedError, suggest
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.expressions.tree import (
    Element,
    Expression,
    Kind,
    Variable,
    apply,
    constant,
    substitute,
)
from nvrtc_kernels.ops.gemm.gradient import Term, epilogues_for
from nvrtc_kernels.ops.gemm.results import REDUCTIONS
from nvrtc_kernels.ops.gemm.spec import GroupedGemmSpec
from nvrtc_kernels.ops.moe.backward.options import BACKWARD, OPERANDS, arrays_named
from nvrtc_kernels.ops.moe.fields import MoeFields
from nvrtc_kernels.ops.moe.options import FLOATS

# What the GEMM through the activation may give, beside a sum over each expert's rows for an input.
DZ, WEIGHTED, ROW_SUMS = ("dz0", "dz1"), "weighted activations", "row sums"


class Pass(NamedTuple):
    gemm: GroupedGemmSpec
    results: list[str]


@dataclass(frozen=True, kw_only=True)
class BackwardFields(BACKWARD.spec_fields(), MoeFields):  # type: ignore[misc]
    def __post_init__(self) -> None:
        super().__post_init__()
        inputs = {
            argument_name(x): x
            for x, y in self._first._input_types.items()
            if y.axes is not None and y.dtype in (*FLOATS, FP64)
        }
        known = [x for x in OPERANDS if x != "out_bias" or self.out_bias]
        for name in self.wrt.split(","):
            if arrays_named(name, is_pair=False)[0] not in (*known, *inputs):
                raise SpecError(
                    f"wrt names {name!r}, which is not a float tensor of this call. "
                    f"{suggest(name, [*known, *inputs.values()])}"
                )
        if len(set(self._wanted)) < len(self._wanted):
            raise SpecError(f"wrt is {self.wrt!r}. Name each tensor just once.")
        for name in {"w_in", "w_out"}.intersection(self._wanted):
            if self._plain_gemm(name)._converts_to:
                raise UnsupportedError(
                    f"{name} has 8 bits or fewer, and so no gradient. Leave it out of wrt."
                )
        for name in self._wanted_inputs:
            self._coordinates_of(name)

    @cached_property
    def _wanted(self) -> list[str]:
        """The arrays, in the order of their gradients."""
        return arrays_named(self.wrt, self._is_paired and not self.fused)

    @cached_property
    def _numbered_inputs(self) -> dict[str, str]:
        """What a gradient's epilogue calls each of the arguments."""
        return {argument_name(name): f"x{i}" for i, (name, _) in enumerate(self.inputs)}

    @property
    def _wanted_inputs(self) -> list[str]:
        return [name for name in self._wanted if name in self._numbered_inputs]

    def _coordinates_of(self, name: str) -> list[str]:
        """Along an input's last axes."""
        reads = self._derivatives.reads_of(self._numbered_inputs[name])
        if not any(isinstance(each, Element) for each in reads):
            return ["n"]
        indices = getattr(reads[0], "indices", ())
        names = [getattr(index, "cpp", "") for index in indices]
        if reads[1:] or sorted(names) not in (["g"], ["n"], ["g", "n"]):
            raise UnsupportedError(
                f"{name} has no gradient as the epilogue reads it. Read it in one way: bare, or "
                "at [g, n], [g] or [n]."
            )
        return names

    def _transposed_layout(self, name: str) -> str:
        return "row" if self._plain_gemm(name).layout_b == "col" else "col"

    @cached_property
    def _through_activation(self) -> list[Pass]:
        """Each multiplies the rows of dy by w_out.mT, which gives the activations' gradient.

        Its epilogue makes the activations again from the saved sums, z0 and z1.
        """
        found, wanted = self._derivatives, set(self._wanted)
        acc, weight = Variable("acc", Kind.FLOAT), Variable("weight", Kind.FLOAT)
        activation = found.from_saved(found.trees[0])

        def gradient(leaves: list[Expression]) -> Expression:
            tree = found.gradient(leaves[0], (0,)) if leaves else None
            upstream = apply("*", acc, weight)
            return substitute(tree or constant(0.0), {Variable("d0", Kind.FLOAT): upstream})

        terms: dict[str, Term] = {}
        if wanted & {"x", "w_in"}:
            terms |= {name: Term(gradient([x])) for name, x in zip(DZ, found.accs, strict=False)}
        if "w_out" in wanted:
            terms[WEIGHTED] = Term(apply("*", activation, weight))
        if "weights" in wanted:
            terms[ROW_SUMS] = Term(apply("*", activation, acc), REDUCTIONS["sum_n"])
        for name in self._wanted_inputs:
            reads = found.reads_of(self._numbered_inputs[name])
            terms[name] = Term(gradient(reads), REDUCTIONS["sum_m"])

        types = {"weight": "fp32[m]", "z0": f"{self.dtype}[m,n]", "z1": f"{self.dtype}[m,n]"}
        types |= {f"x{i}": declared for i, (_, declared) in enumerate(self.inputs)}
        passes, names, layout = [], iter(terms), self._transposed_layout("w_out")
        for text, read, count in epilogues_for(tuple(terms.values()), False):
            inputs = tuple((name, types[name]) for name in read if name in types)
            gemm = self._gemm(
                self.intermediate, self.hidden, layout_b=layout, epilogue=text, inputs=inputs
            )
            passes.append(Pass(gemm, [next(names) for _ in range(count)]))
        return passes

    @cached_property
    def _through_bias(self) -> Pass | None:
        """A GEMM whose K is 0, for its epilogue. It adds the bias's share to the row sums."""
        texts, inputs = {}, {"dy": f"{self.dtype}[m,n]"}
        if "weights" in self._wanted and self.out_bias:
            texts[ROW_SUMS] = "sum_n(dy * bias[g, n] + where(n == 0, earlier, 0.0))"
            inputs |= {"bias": f"{self.out_bias}[:,:]", "earlier": "fp32[m]"}
        if "out_bias" in self._wanted:
            texts["out_bias"], inputs["weight"] = "sum_m(dy * weight)", "fp32[m]"
        if not texts:
            return None
        dtypes = tuple("fp32" if name == ROW_SUMS else self.out_bias for name in texts)
        own: Any = {"epilogue": ", ".join(texts.values()) + ",", "inputs": tuple(inputs.items())}
        return Pass(self._gemm(self.hidden, 0, out_dtype=dtypes, **own), list(texts))

    @cached_property
    def _to_weights(self) -> GroupedGemmSpec:
        own = {"along": "k", "layout_a": "col", "layout_b": "row"}
        return GroupedGemmSpec._shared(k=self._rows, groups=self.experts, dtype=self.dtype, **own)

    @cached_property
    def _to_x(self) -> list[GroupedGemmSpec]:
        """One for each array of w_in. A second adds its product to the first's."""
        layout = self._transposed_layout("w_in")
        adding = {"epilogue": "acc + earlier", "inputs": (("earlier", f"{self.dtype}[m,n]"),)}
        each: Any = [{}, adding] if self._is_paired and not self.fused else [{}]
        return [self._gemm(self.hidden, None, layout_b=layout, **own) for own in each]
