"""The fields of an `AttentionSpec`, and what follows from them."""

from dataclasses import KW_ONLY, MISSING, dataclass
from functools import cached_property
from typing import Any

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import BF16, FP8, FP16, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.expressions.inputs import InputType, input_types, parse_declarations
from nvrtc_kernels.core.extents import Extent, clamp
from nvrtc_kernels.core.fields import parse_count, settle
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.attention.expressions import COORDINATES, Formulas, parse_formulas
from nvrtc_kernels.ops.attention.functors import Functors, functors
from nvrtc_kernels.ops.attention.options import ATTENTION, LONGEST_SEQUENCE
from nvrtc_kernels.ops.attention.problem import NO_SERVED_BLOCKS, result_dtype

_OPERAND_DTYPES = (FP16, BF16, *FP8)
_LARGEST_HEADS = {"head_dim": 576, "head_dim_v": 512}
_TYPICAL = {"batch": 4, "heads": 32, "seq_q": 4096, "seq_kv": 4096}

LARGEST_NARROW_HEAD = 256
WIDE_COLUMNS = 128  # the kernels for wider heads have a multiple of these in their output


def _parse_head_size(given: Any, field: str) -> int:
    size = parse_count(given, field)
    if size > _LARGEST_HEADS[field]:
        raise UnsupportedError(
            f"{field} is {size}, which fits no GPU's registers and shared memory. Use at most "
            f"{_LARGEST_HEADS[field]}, and check that the head size is the last axis."
        )
    return size


def _parse_page_size(given: Any, field: str) -> int:
    size = parse_count(given, field)
    if size > LONGEST_SEQUENCE:
        raise SpecError(f"{field} is {size}. Keep it between 1 and {LONGEST_SEQUENCE:,}.")
    return size


def can_be_latent(head_dim: int, head_dim_v: int, mx: bool) -> bool:
    """Whether a kernel can take its values from the keys that it has loaded."""
    is_wide = head_dim > LARGEST_NARROW_HEAD
    return is_wide and head_dim_v <= head_dim and not head_dim_v % WIDE_COLUMNS and not mx


@dataclass(frozen=True)
class _OperandFields(Spec):
    head_dim: int = declare.value("int", "Of q and k.", MISSING, _parse_head_size, if_omitted=128)
    _: KW_ONLY
    head_dim_v: Any = declare.value("int", "Of v, if it differs.", None, _parse_head_size)
    dtype: Any = declare.dtype(_OPERAND_DTYPES, "Of q.", "bf16")
    dtype_kv: Any = declare.dtype(_OPERAND_DTYPES, "Of k and v, if it differs.")
    mx: bool = declare.switch("The FP8 operands are MXFP8.")
    latent: bool = declare.switch("v is a view of k's first columns, as in MLA.")
    page_size: int | None = declare.value("int", "Of a paged K and V.", None, _parse_page_size)
    packed: bool = declare.switch("Varlen. Then the lengths count all tokens.")
    batch: Extent = declare.extent("Sequences.")
    heads: Extent = declare.extent("Of q.")
    heads_k: Extent = declare.extent("Of k.")
    heads_v: Extent = declare.extent("Of v.")
    seq_q: Extent = declare.extent("Queries.", limit=LONGEST_SEQUENCE)
    seq_kv: Extent = declare.extent("Keys.", limit=LONGEST_SEQUENCE)


@dataclass(frozen=True)
class AttentionFields(ATTENTION.spec_fields(), _OperandFields):  # type: ignore[misc]
    def __post_init__(self) -> None:
        super().__post_init__()
        dtype, dtype_kv = self._dtypes
        _require_compatible(dtype, dtype_kv, self.mx)
        settle(
            self,
            head_dim_v=self.head_dim_v or self.head_dim,
            out_dtype=self.out_dtype or result_dtype(dtype).name,
            dtype_kv=None if dtype_kv is dtype else dtype_kv.name,
            precision=self.precision if dtype in FP8 and not self.mx else "accurate",
            inputs=parse_declarations(self.inputs, tuple(COORDINATES)),
        )
        settle(self, **{each.text.field: each.text.text for each in self._formulas.given})
        if self.inputs and not self._formulas.given:
            raise SpecError(
                f"inputs has {list(dict(self.inputs))}, but no score or mask uses them."
            )
        if self.mask and self.mask_tensor:
            raise SpecError("mask and mask_tensor are both set. Read the tensor as an input.")
        _parse_head_size(self.head_dim_v, "head_dim_v")
        if self.latent and not can_be_latent(self.head_dim, self.head_dim_v, self.mx):
            raise UnsupportedError(
                f"latent is set, with heads of {self.head_dim} and {self.head_dim_v}. That needs "
                f"keys over {LARGEST_NARROW_HEAD}, values that are a multiple of {WIDE_COLUMNS} "
                "and no wider, and no MXFP8. Leave it out, and v is read apart from k."
            )
        if self.dropout and self.batch_invariant:
            raise UnsupportedError(
                "Dropout's mask depends on a sequence's place in the batch, so it cannot be "
                "batch_invariant. Leave one out."
            )
        if self.mx and (self.packed or self.page_size):
            raise UnsupportedError(NO_SERVED_BLOCKS)
        if self.dropout and (self.page_size or dtype_kv in FP8):
            raise UnsupportedError("Dropout has no kernel for pages or FP8. Leave it out.")
        if self.packed and (self.bias or self.mask_tensor):
            raise UnsupportedError(
                "A tensor as bias or mask has no kernel over varlen (packed) sequences. Index it "
                "in an expression, as in score='s + bias[b, h, i, j]'."
            )
        require_divisors(self.heads, self.heads_k, self.heads_v)

    @cached_property
    def _input_types(self) -> dict[str, InputType]:
        return input_types(self.inputs, tuple(COORDINATES))

    @cached_property
    def _formulas(self) -> Formulas:
        return parse_formulas(self.score, self.mask, self._input_types)

    @property
    def _dtypes(self) -> list[DType]:
        return [parse_dtype(name) for name in (self.dtype, self.dtype_kv or self.dtype)]

    @property
    def _is_wide(self) -> bool:
        return max(self.head_dim, self.head_dim_v) > LARGEST_NARROW_HEAD

    @property
    def _typical_shape(self) -> Shape:
        """Of the scores of the call at which its candidates are ranked."""
        return tuple(clamp(value, getattr(self, name)) for name, value in _TYPICAL.items())

    def _functors(self, stages_bias: bool) -> Functors:
        fields = {name: getattr(self, name) for name in ATTENTION.fields}
        return functors(fields, self._formulas, stages_bias)


def require_divisors(heads: Extent, heads_k: Extent, heads_v: Extent) -> None:
    for name, shared in (("k", heads_k), ("v", heads_v)):
        exact = isinstance(heads, int) and isinstance(shared, int)
        if exact and heads and (shared == 0 or heads % shared):  # type: ignore[operator]
            raise SpecError(
                f"q has {heads} heads and {name} has {shared}. Make heads_{name} a divisor of "
                "heads, and check that heads are the second axis."
            )


def _require_compatible(dtype: DType, dtype_kv: DType, mx: bool) -> None:
    pair = f"q is {dtype}, and k and v are {dtype_kv}"
    if dtype_kv not in FP8 and dtype is not dtype_kv:
        raise SpecError(f"{pair}. Cast them to one dtype.")
    if mx and dtype_kv not in FP8:
        raise SpecError(f"mx is set, but {pair}. Set dtype to 'e4m3' or 'e5m2'.")
    if mx and dtype is FP16:
        raise UnsupportedError(f"{pair} in MXFP8, whose range fp16 lacks. Cast q to bf16.")
