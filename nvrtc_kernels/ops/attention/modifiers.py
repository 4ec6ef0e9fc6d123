"""What a caller adds to plain attention: a cap, slopes, sinks, and a score or mask of their own."""

from dataclasses import dataclass
from typing import NamedTuple

from nvrtc_kernels.core.dtypes import BOOL, FP32, DType
from nvrtc_kernels.core.expressions.binding import bind_input, declare_input, extents_of, view_along
from nvrtc_kernels.core.expressions.inputs import INDEXED, InputType, argument_name
from nvrtc_kernels.core.expressions.parse import Formula, parse
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.expressions.tree import Element, Expression, Kind, Variable, convert
from nvrtc_kernels.core.extents import MAX_EXTENT
from nvrtc_kernels.core.params import FLOAT, ParamType
from nvrtc_kernels.core.program import Argument, Scalar
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.tensor import Shape

COORDINATES = {name: slice(axis - 4, axis - 3 or None) for axis, name in enumerate("bhij")}

# Sums of a position, the diagonal's offset and a window's width must fit int32.
LONGEST_SEQUENCE, OPEN_SIDE = 2**28, 2**30
POSITIONS = 0, LONGEST_SEQUENCE

NAMES = {
    **{name: Variable(f"at.{name}", Kind.INT, (0, MAX_EXTENT)) for name in "bh"},
    "delta": Variable("at.delta", Kind.INT, (-LONGEST_SEQUENCE, LONGEST_SEQUENCE)),
    **{name: Variable(f"at.{name}", Kind.INT, POSITIONS) for name in ("len_q", "len_kv")},
    **{name: Variable(name, Kind.INT, POSITIONS) for name in "ij"},
}
SCORE = Variable("s", Kind.FLOAT)
PER_HEAD = ("alibi_slopes", "sinks")  # each broadcasts to (batch, heads)

Reads = tuple[tuple[str, InputType], ...]  # by parameter


class Formulas(NamedTuple):
    score: Formula | None
    mask: Formula | None

    @property
    def given(self) -> list[Formula]:
        return [formula for formula in self if formula]


@dataclass(frozen=True)
class Modifiers:
    """As a kernel knows them, so without the caller's names."""

    softcap: bool = False
    score: Expression | None = None
    slope: Expression | None = None
    sink: Expression | None = None
    mask: Expression | None = None
    reads: Reads = ()

    @property
    def params(self) -> dict[str, ParamType]:
        fields = {"softcap": FLOAT} if self.softcap else {}
        for param, used in self.reads:
            fields |= declare_input(param, used, FP32)
        return fields

    @property
    def label(self) -> list[str]:
        names = ("softcap", "score", "slope", "sink", "mask")
        return [name for name in names if getattr(self, name)]

    @property
    def only_mask(self) -> "Modifiers":
        reads = tuple((param, used) for param, used in self.reads if param.startswith("mask"))
        return Modifiers(mask=self.mask, reads=reads)


def parse_formulas(score: object, mask: object, inputs: dict[str, InputType]) -> Formulas:
    """Tensors are read with their own strides, since a copy of one may be Sq x Skv."""
    given = {"score": (score, NAMES | {"s": SCORE}), "mask": (mask, NAMES)}
    formulas = Formulas(
        *(
            None if text is None else parse(read_text(text, field), names, inputs, strided=True)
            for field, (text, names) in given.items()
        )
    )
    if formulas.mask and formulas.mask.tree.kind is Kind.FLOAT:
        text = formulas.mask.text
        raise text.error(text.syntax, "This is a float. Give a condition, or add it in `score`.")
    return formulas


def modifiers_of(
    formulas: Formulas, softcap: bool, per_head: list[DType | None], mask_tensor: bool
) -> Modifiers:
    reads = {use.param: use.type for formula in formulas.given for use in formula.uses}

    def element(param: str, dtype: DType, axes: str) -> Element:
        reads[param] = InputType(dtype, tuple(axes))
        return Element(param, dtype, tuple(NAMES[axis] for axis in axes))

    slope, sink = (
        element(name, dtype, "bh") if dtype else None
        for name, dtype in zip(PER_HEAD, per_head, strict=True)
    )
    score = convert(formulas.score.tree, Kind.FLOAT) if formulas.score else None
    mask = convert(formulas.mask.tree, Kind.BOOL) if formulas.mask else None
    mask = element("mask", BOOL, "bhij") if mask_tensor else mask
    return Modifiers(softcap, score, slope, sink, mask, tuple(reads.items()))


def modifier_arguments(
    modifiers: Modifiers, formulas: Formulas, tensors: Tensors, scores: Shape
) -> dict[str, Argument]:
    uses = {use.param: use for each in formulas.given for use in each.uses}
    arguments: dict[str, Argument] = {"softcap": Scalar("softcap")} if modifiers.softcap else {}
    for param, (_, axes) in modifiers.reads:
        name = argument_name(uses[param].name) if param in uses else param
        view = None if axes is None else tensors[name]
        if view and name in PER_HEAD:
            view = view.broadcast_to(scores[:2])
        elif view and axes is not None and INDEXED not in axes:
            view = view_along(view, axes, scores, COORDINATES)
            assert view  # each coordinate is one axis
        elif view:
            view = view.broadcast_to(
                uses[param].broadcast_shape(view.shape, extents_of(scores, COORDINATES))
            )
        arguments |= bind_input(param, view or Scalar(name))
    return arguments
