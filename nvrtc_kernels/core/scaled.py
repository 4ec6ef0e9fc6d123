"""A quantised operand, and how one is taken apart for a call and put together for a result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, final

import numpy as np

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.fields import parse_choice, settle
from nvrtc_kernels.core.formats import BLOCKS, FORMATS, LAYOUTS, block_name

# With four axes, (32, 1) blocks in the 128x4 layout lie as cuDNN has V's, which is not the
# transpose of how (1, 32) blocks lie. This names the transpose of either.
TRANSPOSED_LAYOUT = "128x4.mt"


class ScaleLayout(NamedTuple):
    """What a `Scaled` says of itself, beside its two arrays."""

    block: tuple[int, int] | None = None
    layout: str = "plain"

    def wrap(self, arrays: Mapping[str, Any], name: str) -> "Scaled":
        return Scaled(arrays[name], arrays[scale_name(name)], *self)


class ResultWrapper(Protocol):
    """Makes a call's first result into more than an array."""

    def wrap(self, arrays: Mapping[str, Any], name: str) -> Any: ...


ScaleLayouts = tuple[tuple[str, ScaleLayout], ...]  # of a call's scaled operands, by name


@final
@dataclass(frozen=True, eq=False)
class Scaled:
    """FP8 `data` whose value is data * scale.

    `block=(r, c)` gives one scale to each r x c block of the last two axes. With no `block`,
    `scale` broadcasts. `layout` is "plain", or "128x4" for cuDNN's and cuBLAS's tiles of MXFP8
    scales.
    """

    data: Any
    scale: Any
    block: tuple[int, int] | None = None
    layout: str = "plain"

    def __post_init__(self) -> None:
        block, layout = parse_scale_layout(self.block, self.layout, (*LAYOUTS, TRANSPOSED_LAYOUT))
        settle(self, block=block, layout=layout)
        if isinstance(self.scale, np.generic):
            settle(self, scale=np.asarray(self.scale))

    @property
    def _layout(self) -> ScaleLayout:
        return ScaleLayout(self.block, self.layout)

    @property
    def mT(self) -> "Scaled":
        """Swaps the last two axes."""
        data, scale, layout = _transposed(self.data, "data"), self.scale, self.layout
        if layout != "plain":
            if len(data.shape) == 4:
                layout = TRANSPOSED_LAYOUT if layout == "128x4" else "128x4"
        elif rank := len(getattr(scale, "shape", ())):
            scale = scale[:, None] if rank == 1 else _transposed(scale, "scale")
        return Scaled(data, scale, self.block and (self.block[1], self.block[0]), layout)


def parse_scale_layout(block: Any, layout: Any, layouts: Sequence[str] = LAYOUTS) -> ScaleLayout:
    """A block is a pair, or text such as "1x32"."""
    layout = parse_choice(layout, "layout", layouts)
    if block is not None:
        text = block_name(block) if isinstance(block, tuple | list) else str(block).strip().lower()
        if text not in BLOCKS:
            raise SpecError(
                f"block is {block!r}. Use one of {', '.join(map(str, BLOCKS.values()))}, or its "
                'name, such as "1x32". For a scale that broadcasts, leave it out.'
            )
        block = BLOCKS[text]
    if layout != "plain" and block not in (tiled := [x.block for x in FORMATS if x.may_be_tiled]):
        raise SpecError(
            f"layout is {layout!r} and block is {block}. Use that layout with "
            f"{' or '.join(map(str, tiled))}."
        )
    return ScaleLayout(block, layout)


def scale_name(operand: str) -> str:
    return f"{operand}.scale"


def split_scaled(arrays: dict[str, Any]) -> ScaleLayouts:
    """Replaces each scaled operand by its data, and adds its scale as an array of its own."""
    for each in arrays.values():  # every call comes here, and any() is slower
        if type(each) is Scaled:
            break
    else:
        return ()
    scaled = {name: each for name, each in arrays.items() if type(each) is Scaled}
    for name, each in scaled.items():
        arrays[name], arrays[scale_name(name)] = each.data, each.scale
    return tuple([(name, each._layout) for name, each in scaled.items()])


def join_results(
    arrays: Mapping[str, Any],
    names: Sequence[str],
    wrapper: ResultWrapper | None,
    is_tuple: bool = False,
) -> Any:
    """What a function returns, which is also what its `out` takes."""
    results = [arrays[name] for name in names if name != scale_name(names[0])]
    if wrapper:
        results[0] = wrapper.wrap(arrays, names[0])
    return tuple(results) if is_tuple or results[1:] else results[0]


def _transposed(array: Any, field: str) -> Any:
    try:
        return array.mT
    except (AttributeError, ValueError, RuntimeError) as error:
        raise UnsupportedError(
            f"{field} is a {type(array).__name__} whose .mT fails: {error}. "
            "Make a Scaled of transposed arrays yourself."
        ) from None
