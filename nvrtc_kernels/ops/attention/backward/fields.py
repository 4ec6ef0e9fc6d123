"""The fields of an `AttentionBackwardSpec`, and what follows from them."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from nvrtc_kernels.core.dtypes import FP8, WIDE_FLOATS, DType, parse_dtype
from nvrtc_kernels.core.errors import SpecError, UnsupportedError, suggest
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.ops.attention.backward.options import WRT
from nvrtc_kernels.ops.attention.base import AttentionBase
from nvrtc_kernels.ops.attention.fields import LARGEST_NARROW_HEAD
from nvrtc_kernels.ops.attention.problem import ARRAY_AXES

_HEAD_MULTIPLE = 8


@dataclass(frozen=True)
class BackwardFields(AttentionBase):
    _: KW_ONLY
    wrt: str = WRT.own_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.page_size:
            raise UnsupportedError(
                "Paged keys have no backward pass. Train on dense or varlen ones."
            )
        if any(each in FP8 for each in (*self._dtypes, parse_dtype(self.out_dtype))):
            raise UnsupportedError("FP8 attention has no backward pass. Train in fp16 or bf16.")
        if self._is_wide or self.head_dim % _HEAD_MULTIPLE or self.head_dim_v % _HEAD_MULTIPLE:
            raise UnsupportedError(
                f"Heads of {self.head_dim} and {self.head_dim_v} have no backward pass. Use "
                f"multiples of {_HEAD_MULTIPLE} up to {LARGEST_NARROW_HEAD}; padding with zeros "
                "changes no result but the default scale."
            )
        if len(set(self._wanted.values())) < len(self._wanted):
            raise SpecError(f"wrt is {self.wrt!r}, which names an input twice. Name it once.")

    @cached_property
    def _differentiable(self) -> dict[str, DType]:
        """By their names among a call's arrays."""
        dtypes = dict.fromkeys("qkv", self.dtype) | {x: getattr(self, x) for x in ARRAY_AXES}
        found = {name: parse_dtype(dtype) for name, dtype in dtypes.items() if dtype}
        for name, (dtype, axes) in self._input_types.items():
            if axes is not None and dtype in WIDE_FLOATS:
                found[argument_name(name)] = dtype
        return found

    @cached_property
    def _wanted(self) -> dict[str, str]:
        """For each name in `wrt`, the array that it means. An operand comes before an input."""
        known, wanted = self._differentiable, {}
        for name in self.wrt.split(","):
            wanted[name] = name if name in known else argument_name(name)
            if wanted[name] not in known:
                inputs = [x for x in self._input_types if argument_name(x) in known]
                choices = [x for x in known if x.isidentifier()] + inputs
                raise SpecError(
                    f"wrt names {name!r}, which is not a float tensor of this call. "
                    f"{suggest(name, choices)}"
                )
        return wanted
