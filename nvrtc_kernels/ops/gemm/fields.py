"""The fields that the specs of plain and grouped GEMMs share, and what follows from them."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import FP8, FP32, UINT8, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.expressions.binding import Coordinates
from nvrtc_kernels.core.expressions.inputs import InputType, input_types, parse_declarations
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.core.expressions.samples import input_shapes
from nvrtc_kernels.core.extents import Extent, clamp
from nvrtc_kernels.core.fields import settle
from nvrtc_kernels.core.formats import BY_NAME, Format
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm import epilogue, scales
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.interleaved import INTERLEAVED
from nvrtc_kernels.ops.gemm.options import OPERAND_DTYPES, SHARED
from nvrtc_kernels.ops.gemm.problem import LAYOUTS, ProblemShape
from nvrtc_kernels.ops.gemm.results import Parts, parts_of, result_dtype, result_dtypes
from nvrtc_kernels.ops.gemm.shapes import Groups
from nvrtc_kernels.ops.weights.scheme import SchemeFields

TYPICAL_EXTENT = 4096  # what a range is ranked at, if it reaches that far


def bare_coordinates(groups: Groups) -> Coordinates:
    """Those that a bare input may vary along."""
    return {name: epilogue.COORDINATES[name] for name in "gmn"[groups is Groups.ALONG_M :]}


@dataclass(frozen=True)
class _OperandFields(Spec):
    m: Extent = declare.extent("Rows of a.")
    n: Extent = declare.extent("Columns of b.")
    k: Extent = declare.extent("The summed axis.")
    _: KW_ONLY
    dtype: Any = declare.dtype(OPERAND_DTYPES, "Of a.", "bf16")
    dtype_b: Any = declare.dtype(OPERAND_DTYPES, "Of b, if it differs.")
    layout_a: str = declare.choice(LAYOUTS, "Of a.", "row")
    layout_b: str = declare.choice((*LAYOUTS, INTERLEAVED), "Of b.", "col")
    scale_a: Any = scales.scale_field("a")
    scale_b: Any = scales.scale_field("b")
    scale_d: Any = scales.scale_field("d")


@dataclass(frozen=True)
class GemmFields(SHARED.spec_fields(), SchemeFields, _OperandFields):  # type: ignore[misc]
    _config_type = GemmConfig
    _typical_batch: ClassVar[int]
    _gathers: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        names = tuple(each.name for each in self._result_dtypes)
        settle(
            self,
            dtype_b=None if self.dtype_b == self.dtype else self.dtype_b,
            out_dtype=names if self._parts.is_tuple else names[0],
            inputs=parse_declarations(self.inputs, tuple(self._coordinates)),
        )
        for operand, dtype, given in zip("abd", self._dtypes, self._formats, strict=True):
            if given and dtype not in FP8:
                raise SpecError(
                    f"scale_{operand} is {given.name!r}, but {operand} is {dtype}. "
                    "Only FP8 has scales."
                )
        if self.scale_d and self._parts.reductions[0]:
            raise SpecError(
                "The first result is a reduction, which has no scale. Put a matrix first."
            )
        if self.weights and (self.dtype_b or self._dtypes[0].bits != 16):
            raise UnsupportedError(
                f"a is {self.dtype}, and b is packed. Give a in fp16 or bf16, and no dtype_b."
            )
        scales.require_pair(self._dtypes, self._formats[:2])
        may_be_fast = self._dtypes[0] in FP8 and not any(x and x.is_blocked for x in self._formats)
        may_be_tf32 = self._dtypes[0] is FP32 and self._groups is not Groups.ALONG_K
        if not {"fast": may_be_fast, "tf32": may_be_tf32}.get(self.precision):
            settle(self, precision="accurate")
        if self.epilogue is None and self.inputs:
            raise SpecError(f"inputs has {list(dict(self.inputs))}, but no epilogue to use them.")
        text = self._formula.text.text
        settle(self, epilogue=None if text == "acc" and not self.inputs else text)
        if self.layout_b == INTERLEAVED and not self._can_interleave:
            raise SpecError(
                f"layout_b is {INTERLEAVED!r}, which is for a pair of 16-bit weights, with an "
                "epilogue in acc0 and acc1. Use 'row' or 'col'."
            )

    @abstractmethod
    def _shapes(self, shape: ProblemShape) -> tuple[Shape, Shape, Shape]:
        """Of a, b and the result."""

    @property
    def _groups(self) -> Groups:
        return Groups.NONE

    @property
    def _is_grouped(self) -> bool:
        """Along M, so that the groups share one matrix of results."""
        return self._groups is Groups.ALONG_M

    @property
    def _coordinates(self) -> Coordinates:
        return bare_coordinates(self._groups)

    @property
    def _returns_tuple(self) -> bool:  # type: ignore[override]
        return self._parts.is_tuple

    @property
    def _result_layout(self) -> str:
        return "row"

    @property
    def _may_split(self) -> bool:
        return False

    @property
    def _can_interleave(self) -> bool:
        return self._epilogue.paired and self._dtypes[0].bits == self._dtypes[1].bits == 16

    @property
    def _c_dtypes(self) -> list[DType]:
        return []

    @cached_property
    def _dtypes(self) -> list[DType]:
        """Of a, b and the first matrix of results, if there is one."""
        a, b = parse_dtype(self.dtype), parse_dtype(self.dtype_b or self.dtype)
        b = UINT8 if self.weights else b
        results = zip(self._result_dtypes, self._parts.reductions, strict=True)
        return [a, b, next((x for x, reduction in results if not reduction), result_dtype(a))]

    @cached_property
    def _parts(self) -> Parts:
        return parts_of(self.epilogue)

    @cached_property
    def _result_dtypes(self) -> tuple[DType, ...]:
        return result_dtypes(self.out_dtype, self._parts, parse_dtype(self.dtype))

    @cached_property
    def _formats(self) -> list[Format | None]:
        return [BY_NAME.get(name) for name in (self.scale_a, self.scale_b, self.scale_d)]

    @property
    def _converts_to(self) -> DType | None:
        """The dtype in which both operands are multiplied, if one must be dequantised."""
        if self._dtypes[1].bits < self._dtypes[0].bits:
            return self._dtypes[0]
        return next((x.converts_to for x in self._formats if x and x.converts_to), None)

    @property
    def _can_convert_on_load(self) -> bool:
        return bool(self._converts_to) and self._dtypes[1].bits == 8 and self.layout_b == "col"

    @cached_property
    def _input_types(self) -> dict[str, InputType]:
        return input_types(self.inputs, tuple(self._coordinates))

    @cached_property
    def _formula(self) -> Formula:
        acc = epilogue.acc_dtype(epilogue.accumulator_dtype(self._dtypes[0]), self._result_dtypes)
        return epilogue.parse_epilogue(self._parts, self._input_types, acc)

    @cached_property
    def _epilogue(self) -> epilogue.Epilogue:
        dtypes = self._result_dtypes, epilogue.accumulator_dtype(self._dtypes[0]), self._dtypes[2]
        return epilogue.epilogue_of(self._formula, self._parts, *dtypes, self.scale_d)

    @property
    def _typical_shape(self) -> ProblemShape:
        typical = (*[TYPICAL_EXTENT] * 3, self._typical_batch)
        return ProblemShape(*map(clamp, typical, (getattr(self, x) for x in self._extents)))

    def _coordinate_shape(self, shape: ProblemShape) -> Shape:
        """The shape that g, m and n count through."""
        _, of_b, of_result = self._shapes(shape)
        return *(of_b if self._is_grouped else of_result)[:-2], shape.m, shape.n

    def _input_shapes(self, shape: ProblemShape) -> dict[str, Shape]:
        whole = self._coordinate_shape(shape)
        return input_shapes(self._input_types, [self._formula], whole, epilogue.COORDINATES)
