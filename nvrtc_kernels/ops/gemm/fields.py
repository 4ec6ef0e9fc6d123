"""The fields that the specs of plain and grouped GEMMs share, and what follows from them."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import FP8, FP32, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.binding import Coordinates
from nvrtc_kernels.core.expressions.inputs import InputType, input_types, parse_declarations
from nvrtc_kernels.core.expressions.parse import Formula
from nvrtc_kernels.core.expressions.samples import input_shapes
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.extents import Extent, clamp
from nvrtc_kernels.core.fields import settle
from nvrtc_kernels.core.formats import BY_NAME, Format
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.gemm import epilogue, scales
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.interleaved import INTERLEAVED
from nvrtc_kernels.ops.gemm.options import OPERAND_DTYPES, SHARED
from nvrtc_kernels.ops.gemm.problem import LAYOUTS, ProblemShape, result_dtype

_TYPICAL_EXTENT = 4096  # what a range is ranked at, if it reaches that far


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
class GemmFields(SHARED.spec_fields(), _OperandFields):  # type: ignore[misc]
    _config_type = GemmConfig
    _is_grouped: ClassVar[bool]
    _coordinates: ClassVar[Coordinates]  # that a bare input may vary along
    _typical_batch: ClassVar[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(
            self,
            dtype_b=None if self.dtype_b == self.dtype else self.dtype_b,
            out_dtype=self.out_dtype or result_dtype(parse_dtype(self.dtype)).name,
            inputs=parse_declarations(self.inputs, tuple(self._coordinates)),
        )
        for operand, dtype, given in zip("abd", self._dtypes, self._formats, strict=True):
            if given and dtype not in FP8:
                raise SpecError(
                    f"scale_{operand} is {given.name!r}, but {operand} is {dtype}. "
                    "Only FP8 has scales."
                )
        scales.require_pair(self._dtypes, self._formats[:2])
        may_be_fast = self._dtypes[0] in FP8 and not any(x and x.is_blocked for x in self._formats)
        if not {"fast": may_be_fast, "tf32": self._dtypes[0] is FP32}.get(self.precision):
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
        return [parse_dtype(x) for x in (self.dtype, self.dtype_b or self.dtype, self.out_dtype)]

    @cached_property
    def _formats(self) -> list[Format | None]:
        return [BY_NAME.get(name) for name in (self.scale_a, self.scale_b, self.scale_d)]

    @property
    def _converts_to(self) -> DType | None:
        """The dtype in which both operands are multiplied, if one must be dequantised."""
        return next((x.converts_to for x in self._formats if x and x.converts_to), None)

    @cached_property
    def _input_types(self) -> dict[str, InputType]:
        return input_types(self.inputs, tuple(self._coordinates))

    @cached_property
    def _formula(self) -> Formula:
        text = read_text("acc" if self.epilogue is None else self.epilogue, "epilogue")
        acc = epilogue.acc_dtype(epilogue.accumulator_dtype(self._dtypes[0]), self._dtypes[2])
        return epilogue.parse_epilogue(text, self._input_types, acc)

    @cached_property
    def _epilogue(self) -> epilogue.Epilogue:
        accumulator = epilogue.accumulator_dtype(self._dtypes[0])
        return epilogue.epilogue_of(self._formula, accumulator, self._dtypes[2], self.scale_d)

    @property
    def _typical_shape(self) -> ProblemShape:
        typical = (*[_TYPICAL_EXTENT] * 3, self._typical_batch)
        return ProblemShape(*map(clamp, typical, (getattr(self, x) for x in self._extents)))

    def _coordinate_shape(self, shape: ProblemShape) -> Shape:
        """The shape that g, m and n count through."""
        return *self._shapes(shape)[1][:-2], shape.m, shape.n

    def _input_shapes(self, shape: ProblemShape) -> dict[str, Shape]:
        whole = self._coordinate_shape(shape)
        return input_shapes(self._input_types, [self._formula], whole, epilogue.COORDINATES)
