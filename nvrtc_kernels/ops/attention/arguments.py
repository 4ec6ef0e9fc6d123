"""Sorts an attention call's arguments into arrays, launch scalars and options."""

from typing import Any, NamedTuple

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.inputs import Given, sort_inputs
from nvrtc_kernels.core.fields import parse_choice, parse_count, parse_flag, parse_fp32
from nvrtc_kernels.core.scaled import Formats, split_scaled
from nvrtc_kernels.core.spec import Call
from nvrtc_kernels.ops.attention.modifiers import OPEN_SIDE, PER_HEAD

ALIGNMENTS = ("top_left", "bottom_right")
LENGTHS = ("seq_len_q", "seq_len_kv", "start_kv")
OFFSETS = ("offsets_q", "offsets_kv")
_OPTIONAL_ARRAYS = (*LENGTHS, "bias", *PER_HEAD, "mask", "page_table")

MOST_DECODING_QUERIES = 64

_WIDEST_CAP = 2.0**64


class Options(NamedTuple):
    causal: bool = False
    window: bool = False
    align_is_given: bool = False
    scale_is_given: bool = False  # such a call has one more scalar, and so is another form
    return_stats: bool = False
    return_amax: bool = False
    out_dtype: Any = None
    precision: str = "accurate"
    formats: Formats = ()
    softcap: bool = False
    score: str | None = None
    mask: str | None = None  # a tensor is among the arrays
    inputs: Given = ()
    longest_q: int | None = None  # of packed sequences, as far as it can change the kernel


class Packing(NamedTuple):
    offsets_q: Any
    offsets_kv: Any
    max_len_q: Any
    max_len_kv: Any


def sort_arguments(
    q: Any,
    k: Any,
    v: Any,
    scale: Any,
    causal: Any,
    align: Any,
    window: Any,
    seq_len_q: Any,
    seq_len_kv: Any,
    start_kv: Any,
    bias: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    score: Any,
    mask: Any,
    inputs: Any,
    page_table: Any,
    precision: Any,
    return_stats: Any,
    return_amax: Any,
    out: Any,
    out_dtype: Any,
    packing: Packing | None = None,
) -> Call:
    arrays = {"q": q, "k": k, "v": v}
    mask, mask_tensor = (mask, None) if isinstance(mask, str) else (None, mask)
    optional = seq_len_q, seq_len_kv, start_kv, bias, alibi_slopes, sinks, mask_tensor, page_table
    for name, array in zip(_OPTIONAL_ARRAYS, optional, strict=True):
        if array is not None:
            arrays[name] = array
    longest_q = _sort_packing(packing, arrays) if packing else None
    return_stats = parse_flag(return_stats, "return_stats")
    return_amax = parse_flag(return_amax, "return_amax")
    if out is not None:
        arrays |= _given_results(out, ["out"] + ["stats"] * return_stats + ["amax"] * return_amax)

    left, right = (None, None) if window is None else _widths(window)
    scalars: dict[str, float] = {
        "left": OPEN_SIDE if left is None else left,
        "right": OPEN_SIDE if right is None else right,
        "bottom_right": align is not None
        and parse_choice(align, "align", ALIGNMENTS) != "top_left",
    } | ({} if scale is None else {"scale": parse_fp32(scale, "scale")})
    if softcap is not None:
        scalars["softcap"] = _cap(softcap)
    given = () if inputs is None else sort_inputs(inputs, arrays, scalars)
    options = Options(
        parse_flag(causal, "causal"),
        left is not None or right is not None,
        align is not None,
        scale is not None,
        return_stats,
        return_amax,
        out_dtype,
        precision,
        split_scaled(arrays),
        softcap is not None,
        score,
        mask,
        given,
        longest_q,
    )
    return Call(arrays, scalars, options)


def _sort_packing(packing: Packing, arrays: dict[str, Any]) -> int | None:
    if packing.offsets_q is None:
        raise SpecError(
            "offsets_q is None. Give the token at which each sequence starts, then the end."
        )
    arrays |= {name: x for name, x in zip(OFFSETS, packing, strict=False) if x is not None}
    if packing.max_len_kv is not None:
        parse_count(packing.max_len_kv, "max_len_kv", 0)
    if packing.max_len_q is None:
        return None
    return min(parse_count(packing.max_len_q, "max_len_q", 0), MOST_DECODING_QUERIES + 1)


def _cap(softcap: Any) -> float:
    cap = parse_fp32(softcap, "softcap")
    if not 1 / _WIDEST_CAP <= cap <= _WIDEST_CAP:
        raise SpecError(f"softcap is {cap}. Give a number from 2^-64 to 2^64, or None for no cap.")
    return cap


def _widths(window: Any) -> list[int | None]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise SpecError(f"window is {window!r}. Give (left, right), with None for an open side.")
    try:
        return [
            None if width is None else min(parse_count(width, f"window[{side}]", 0), OPEN_SIDE)
            for side, width in enumerate(window)
        ]
    except SpecError as error:
        raise SpecError(f"{error} None leaves a side open.") from None


def _given_results(out: Any, names: list[str]) -> dict[str, Any]:
    given = out if isinstance(out, tuple | list) else (out,)
    if len(given) != len(names):
        wanted = f"(o, {', '.join(names[1:])})" if names[1:] else "o alone, or set return_stats"
        raise SpecError(
            f"out holds {len(given)}, but the results number {len(names)}. Give {wanted}."
        )
    return {name: array for name, array in zip(names, given, strict=True) if array is not None}
