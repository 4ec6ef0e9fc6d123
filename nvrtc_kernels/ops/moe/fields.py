"""The fields that the specs of a mixture of experts and of its gradient share."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import product
from typing import Any, Self

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.errors import SpecError, shown
from nvrtc_kernels.core.expressions import binding
from nvrtc_kernels.core.expressions.inputs import parse_declarations
from nvrtc_kernels.core.extents import MAX_EXTENT, Extent, bounds
from nvrtc_kernels.core.fields import require_same, settle
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.spec import Spec, require_known_keys
from nvrtc_kernels.core.tensor import Tensors
from nvrtc_kernels.ops.gemm.epilogue import COORDINATES, is_paired
from nvrtc_kernels.ops.gemm.gradient import Differentiated, differentiated
from nvrtc_kernels.ops.gemm.results import parts_of
from nvrtc_kernels.ops.gemm.spec import GroupedGemmSpec
from nvrtc_kernels.ops.moe.options import INTERLEAVED, LAYER
from nvrtc_kernels.ops.moe.problem import (
    DTYPES,
    MOST_EXPERTS,
    Problem,
    Sizes,
    about,
    read_problem,
    stand_ins,
)
from nvrtc_kernels.ops.moe.weights import Weights
from nvrtc_kernels.ops.weights.scheme import Scheme

SWIGLU = "silu(acc0) * acc1"
BARE_COORDINATES = {"n": COORDINATES["n"]}

_OF_WEIGHTS = ["dtype_b", "layout_b", "scale_b", *Scheme._fields]  # among a GEMM's fields

Fields = tuple[tuple[str, Any], ...]


def _parse_fields(given: Any, name: str) -> Fields:
    try:
        table = dict(given or ())
    except (TypeError, ValueError):
        raise SpecError(
            f"{name} is {shown(given)}. Give a dict of a GEMM's fields, as {{'weights': 'int4'}}."
        ) from None
    require_known_keys(table, _OF_WEIGHTS, name)
    return tuple(table.items())


def _weights_field(name: str) -> Any:
    return declare.value(
        "fields", f"A GEMM's field for {name}, as weights=int4.", (), _parse_fields
    )


def _fields_of(gemm: GroupedGemmSpec) -> Fields:
    return tuple(sorted(each for each in gemm._table().items() if each[0] in _OF_WEIGHTS))


@dataclass(frozen=True)
class _OperandFields(Spec):
    tokens: Extent = declare.extent("Rows of x.")
    hidden: Extent = declare.extent("Columns of x.")
    intermediate: Extent = declare.extent("Columns of an expert's activation.")
    experts: Extent = declare.extent("The matrices in w_out.", limit=MOST_EXPERTS)
    top: Extent = declare.extent("The experts that a token names.")
    _: KW_ONLY
    dtype: Any = declare.dtype(DTYPES, "Of x.", "bf16")
    w_in: Any = _weights_field("w_in")
    w_out: Any = _weights_field("w_out")


@dataclass(frozen=True)
class MoeFields(LAYER.spec_fields(), _OperandFields):  # type: ignore[misc]
    _extents = Sizes._fields
    _layer_extents = Sizes._fields[1:]

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = parts_of(self._activation)
        if parts.is_tuple or parts.reductions[0]:
            raise parts.text.error(parts.text.syntax, "Give one value for each element.")
        if row := parts.text.uses().get("m"):
            raise parts.text.error(row[0], "An expert's rows have no number. Use g and n.")
        if self.fused and not self._is_paired:
            raise SpecError(f"fused is {self.fused!r}. Use acc0 and acc1 in the epilogue.")
        settle(
            self,
            epilogue=None if parts.text.text == SWIGLU else parts.text.text,
            inputs=parse_declarations(self.inputs, tuple(BARE_COORDINATES)),
        )
        for name in ("w_in", "w_out"):
            with about(name):
                settle(self, **{name: _fields_of(self._plain_gemm(name))})
        if self.fused == INTERLEAVED and self.w_in == (("layout_b", "row"),):
            settle(self, w_in=(("layout_b", INTERLEAVED),))
        if self._first.weights and self.fused:
            raise SpecError(f"fused is {self.fused!r}, but packed weights come as a pair.")

    @classmethod
    def _implied(cls, tensors: Tensors, options: Options) -> Iterator[Self]:
        fields = cls._keywords.implied(tensors, options)
        problem = read_problem(tensors, options, fields["fused"])
        text = parts_of(SWIGLU if fields["epilogue"] is None else fields["epilogue"]).text
        w_in = problem.w_in.unfused(Program(), fields["fused"])
        _require_pair(w_in, is_paired(text), fields["epilogue"])
        sizes = problem.sizes
        inputs = binding.implied_declarations(
            [text], problem.given_inputs, tensors, (sizes.intermediate,), BARE_COORDINATES
        )
        choices = {
            "w_in": _implied_fields("w_in", w_in, stand_ins(problem, sizes.hidden)),
            "w_out": _implied_fields(
                "w_out", problem.w_out, stand_ins(problem, sizes.intermediate)
            ),
            "inputs": list(inputs),
        }
        for values in product(*choices.values()):
            yield cls._shared(
                dtype=tensors["x"].dtype, **fields, **dict(zip(choices, values, strict=True))
            )

    def _checked(self, tensors: Tensors, options: Options) -> Problem:
        """Refuses a call outside this spec."""
        problem = read_problem(tensors, options, self.fused)
        self._require_within((sizes := problem.sizes)._asdict())
        require_same(self.dtype, tensors["x"].dtype.name, "dtype")
        self._keywords.require(self, tensors, options)
        w_in, formula = problem.w_in.unfused(Program(), self.fused), self._first._formula
        _require_pair(w_in, self._is_paired, self.epilogue)
        binding.require_declared(self.inputs, problem.given_inputs, tensors, BARE_COORDINATES)
        binding.require_shapes(formula, tensors, (sizes.intermediate,), BARE_COORDINATES)
        binding.require_reach(formula, tensors, {"g": sizes.experts, "n": sizes.intermediate})
        for name, weights in (("w_in", w_in), ("w_out", problem.w_out)):
            gemm = self._plain_gemm(name)
            operands = {**stand_ins(problem, weights.matrices[0].shape[1]), **weights.tensors}
            with about(name):
                gemm._check(gemm._problem(operands, Options(weights.keys)))
        return problem

    def _extents_of(self, tensors: Tensors, options: Options) -> dict[str, int]:
        return read_problem(tensors, options, self.fused).sizes._asdict()

    @property
    def _activation(self) -> str:
        return SWIGLU if self.epilogue is None else str(self.epilogue)

    @property
    def _is_paired(self) -> bool:
        return is_paired(parts_of(self._activation).text)

    @cached_property
    def _derivatives(self) -> Differentiated:
        types = self._first._input_types
        inputs = tuple((name, x._replace(axes=x.axes and ())) for name, x in types.items())
        return differentiated(self._activation, inputs, is_grouped=True)

    # The GEMMs that it is made of.

    @property
    def _rows(self) -> Extent:
        least, most = (x * y for x, y in zip(bounds(self.tokens), bounds(self.top), strict=True))
        return range(min(least, MAX_EXTENT), min(most, MAX_EXTENT) + 1)

    def _gemm(
        self, n: Extent, k: Extent, kind: type[GroupedGemmSpec] = GroupedGemmSpec, /, **fields: Any
    ) -> GroupedGemmSpec:
        """With a row for each choice."""
        return kind._shared(m=self._rows, n=n, k=k, groups=self.experts, dtype=self.dtype, **fields)

    def _plain_gemm(self, name: str) -> GroupedGemmSpec:
        """By these weights, with no inputs."""
        epilogue = "acc0 * acc1" if name == "w_in" and self._is_paired else None
        return self._gemm(None, None, epilogue=epilogue, **dict(getattr(self, name)))

    @cached_property
    def _first(self) -> GroupedGemmSpec:
        return self._by_w_in(self._activation)

    def _by_w_in(
        self, epilogue: str, kind: type[GroupedGemmSpec] = GroupedGemmSpec
    ) -> GroupedGemmSpec:
        own = {"epilogue": epilogue, "inputs": self.inputs, **dict(self.w_in)}
        return self._gemm(self.intermediate, self.hidden, kind, **own)


def _implied_fields(name: str, weights: Weights, operands: Mapping[str, Any]) -> list[Fields]:
    keys = [*weights.keys, ("epilogue", "acc0 * acc1" if weights.matrices[1:] else None)]
    with about(name):
        gemms = GroupedGemmSpec._implied({**operands, **weights.tensors}, Options(keys))
        return list(map(_fields_of, gemms))


def _require_pair(w_in: Weights, is_wanted: bool, epilogue: str | None) -> None:
    if is_wanted and not w_in.matrices[1:]:
        raise SpecError(
            f"w_in is one matrix for each expert, and the epilogue is {epilogue!r}. Give an "
            "epilogue in acc, such as 'gelu(acc)', or a pair of weights."
        )
    if w_in.matrices[1:] and not is_wanted:
        raise SpecError(f"w_in holds a pair, and the epilogue is {epilogue!r}. Use acc0 and acc1.")
