"""Which scaled formats each of a GEMM's operands may have, and which go together."""

from typing import Any

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import FP8, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.fields import parse_choice
from nvrtc_kernels.core.formats import FORMATS, PER_TENSOR, Format, block_name, shared_along
from nvrtc_kernels.ops.quantize.grid import ScaleGrid

FORMAT_NAMES = {
    "a": [each.name for each in shared_along(-1)],
    "b": [each.name for each in shared_along(-2)],
    "d": [each.name for each in FORMATS if not each.is_blocked],
}


def scale_field(operand: str) -> Any:
    def parse(given: object, field: str) -> str:
        name = block_name(given) if isinstance(given, tuple) else given
        return parse_choice(name, field, FORMAT_NAMES[operand])

    return declare.value("str", f"One per: {', '.join(FORMAT_NAMES[operand])}.", None, parse)


def possible(operand: str, grid: ScaleGrid | None) -> list[str | None]:
    """The formats that an operand may be said to have, best first."""
    if grid is None:
        return [None]
    known, name = FORMAT_NAMES[operand], grid.format.name
    if name not in known and operand == "d":
        raise UnsupportedError(f"out has a scale per {name}. Give one per {', '.join(known)}.")
    if name not in known:
        raise SpecError(
            f"{operand} has a scale per {name}, which is along the wrong axis: K is "
            f"{'last' if operand == 'a' else 'second to last'}. Give one per {', '.join(known)}. "
            "For weights of (N, K), pass the Scaled's .mT."
        )
    # One scale broadcasts as well as one for each line does.
    return [x for x in known if x in FORMAT_NAMES["d"]] if grid.format is PER_TENSOR else [name]


def require_pair(dtypes: list[DType], formats: list[Format | None]) -> None:
    pair = f"a is {dtypes[0]} and b is {dtypes[1]}"
    converted = [x and x.converts_to for x in formats]
    if (dtypes[0].bits, dtypes[1].bits) == (16, 8):  # b is converted, whatever its scales
        return
    if any(converted):
        if (converted[0] or dtypes[0]) is not (converted[1] or dtypes[1]):
            raise UnsupportedError(f"{pair}, and only one is MXFP8. Make the other MXFP8 or bf16.")
    elif (dtypes[0] in FP8) != (dtypes[1] in FP8):
        raise UnsupportedError(f"{pair}. Quantise both, or give a in fp16 or bf16.")
    elif dtypes[0] not in FP8 and dtypes[0] is not dtypes[1]:
        raise SpecError(f"{pair}. Cast one to the other's dtype.")
