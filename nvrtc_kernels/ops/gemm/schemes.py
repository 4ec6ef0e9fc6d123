"""The ways in which a GEMM's operands may share their scales, and which go together."""

from nvrtc_kernels.core.dtypes import BF16, FP8, DType
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.fields import parse_choice
from nvrtc_kernels.core.scaled import block_name
from nvrtc_kernels.ops.quantize.grid import ScaleGrid

SCHEMES = {
    "a": ("tensor", "row", "1x128", "128x128", "1x32"),
    "b": ("tensor", "column", "128x1", "128x128", "32x1"),
    "d": ("tensor", "row", "column"),
}


def parse_scheme(given: object, operand: str, dtype: DType) -> str | None:
    if given is None:
        return None
    field = f"scale_{operand}"
    name = block_name(given) if isinstance(given, tuple) else given
    scheme = parse_choice(name, field, SCHEMES[operand])
    if dtype not in FP8:
        raise SpecError(f"{field} is {scheme!r}, but {operand} is {dtype}. Only FP8 has scales.")
    return scheme


def is_mx(scheme: str | None) -> bool:
    return scheme in ("1x32", "32x1")


def is_blocked(scheme: str | None) -> bool:
    return scheme not in (None, "tensor", "row", "column")


def varies_by_line(scheme: str | None) -> bool:
    """Whether each row of a, or column of b, has scales of its own."""
    return scheme not in (None, "tensor", "128x128")


def possible(operand: str, grid: ScaleGrid | None) -> list[str | None]:
    """The schemes that an operand may be said to have, best first."""
    if grid is None:
        return [None]
    known = SCHEMES[operand]
    if operand == "d":
        if grid.scheme not in known:
            raise UnsupportedError(
                f"out has a scale per {grid.scheme}. Give one per {', '.join(known)}."
            )
        return list(known) if grid.scheme == "tensor" else [grid.scheme]
    if grid.scheme not in known:
        raise SpecError(
            f"{operand} has a scale per {grid.scheme}, which is along the wrong axis: K is "
            f"{'last' if operand == 'a' else 'second to last'}. Give one per {', '.join(known)}. "
            "For weights of (N, K), pass the Scaled's .mT."
        )
    return list(known[:2]) if grid.scheme == "tensor" else [grid.scheme]


def require_pair(dtypes: tuple[DType, DType], schemes: tuple[str | None, str | None]) -> None:
    pair = f"a is {dtypes[0]} and b is {dtypes[1]}"
    if any(map(is_mx, schemes)):
        if not all(is_mx(x) or dtype is BF16 for x, dtype in zip(schemes, dtypes, strict=True)):
            raise UnsupportedError(f"{pair}, and only one is MXFP8. Make the other MXFP8 or bf16.")
    elif (dtypes[0] in FP8) != (dtypes[1] in FP8):
        raise UnsupportedError(f"{pair}. Quantise both, or use bf16 with MXFP8.")
    elif dtypes[0] not in FP8 and dtypes[0] is not dtypes[1]:
        raise SpecError(f"{pair}. Cast one to the other's dtype.")
