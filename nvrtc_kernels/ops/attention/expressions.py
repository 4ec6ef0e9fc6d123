"""The names that attention's `score` and `mask` may use, and their parsing."""

from typing import NamedTuple

from nvrtc_kernels.core.expressions.inputs import InputType
from nvrtc_kernels.core.expressions.parse import Formula, parse
from nvrtc_kernels.core.expressions.text import read_text
from nvrtc_kernels.core.expressions.tree import Kind, Variable
from nvrtc_kernels.core.extents import MAX_EXTENT
from nvrtc_kernels.ops.attention.options import LONGEST_SEQUENCE

COORDINATES = {name: slice(axis - 4, axis - 3 or None) for axis, name in enumerate("bhij")}
POSITIONS = 0, LONGEST_SEQUENCE

NAMES = {
    **{name: Variable(f"at.{name}", Kind.INT, (0, MAX_EXTENT)) for name in "bh"},
    "delta": Variable("at.delta", Kind.INT, (-LONGEST_SEQUENCE, LONGEST_SEQUENCE)),
    **{name: Variable(f"at.{name}", Kind.INT, POSITIONS) for name in ("len_q", "len_kv")},
    **{name: Variable(name, Kind.INT, POSITIONS) for name in "ij"},
}
SCORE = Variable("s", Kind.FLOAT)


class Formulas(NamedTuple):
    score: Formula | None
    mask: Formula | None

    @property
    def given(self) -> list[Formula]:
        return [formula for formula in self if formula]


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
