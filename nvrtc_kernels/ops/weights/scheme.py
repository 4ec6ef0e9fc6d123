"""A scheme is all about some packed weights that decides which kernels they need."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import BF16, E4M3, E8M0, FP16, FP32, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_count, require_same, settle
from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.weight_formats import WEIGHT_FORMATS, WeightFormat
from nvrtc_kernels.ops.weights.layout import Layout


class Scheme(NamedTuple):
    weights: str
    group_size: int  # a group that spans K is kept as groups of 128
    scale_dtype: str
    zero_points: bool
    ordered: bool

    @property
    def format(self) -> WeightFormat:
        return WEIGHT_FORMATS[self.weights]

    @property
    def layout(self) -> Layout:
        scale = parse_dtype(self.scale_dtype)
        return Layout(self.format.encoding, self.group_size, scale, self.zero_points)


@dataclass(frozen=True)
class SchemeFields(Spec):
    _: KW_ONLY
    weights: Any = declare.choice(list(WEIGHT_FORMATS), "The format of packed weights.")
    group_size: Any = declare.value(
        "int", "Weights that share a scale. 128 also serves one scale a row.", None, parse_count
    )
    scale_dtype: Any = declare.dtype((FP16, BF16, FP32, E8M0, E4M3), "Of those scales.")
    zero_points: bool = declare.switch("int4 weights come with zero points.")
    ordered: bool = declare.switch("Their columns were quantised out of order.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights is None:
            for name in (name for name in Scheme._fields if getattr(self, name)):
                raise SpecError(f"{name} is set, but weights is not. Name their format.")
            return
        own = WEIGHT_FORMATS[self.weights]
        allowed: dict[str, list[Any]] = {
            "group_size": list(own.group_sizes),
            "scale_dtype": [each.name for each in own.scale.dtypes],
            "zero_points": [True] if own.needs_zero else [False, True] if own.zero else [False],
            "ordered": [False, True] if own.is_integer else [False],
        }
        for name, values in allowed.items():
            if (value := getattr(self, name) or values[0]) not in values:
                listed = " or ".join(map(str, values))
                raise SpecError(f"{name} is {value}, but for {own.name} weights it is {listed}.")
            settle(self, **{name: value})

    @cached_property
    def _scheme(self) -> Scheme | None:
        return Scheme(*(getattr(self, name) for name in Scheme._fields)) if self.weights else None

    def _require_scheme(self, given: Scheme | None) -> None:
        require_same(self.weights, given and given.weights, "weights")
        for name, value in given._asdict().items() if given else ():
            require_same(getattr(self, name), value, name)
