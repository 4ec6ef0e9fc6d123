"""The options of `attention` and `attention_varlen`.

To add one, declare it here, give it its effect in functors.py, and repeat it in host_scores.py.
"""

from collections.abc import Mapping
from dataclasses import Field, dataclass
from typing import Annotated, Any, TypedDict

import numpy as np

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import FLOATS, FP8, WIDE_FLOATS
from nvrtc_kernels.core.errors import SpecError, shown
from nvrtc_kernels.core.fields import PRECISIONS, parse_choice, parse_count, parse_flag, parse_fp32
from nvrtc_kernels.core.options import (
    Array,
    Arrays,
    Call,
    Constant,
    Draw,
    Inputs,
    Keywords,
    Number,
    Option,
    OutDType,
    Scalars,
    Switch,
)
from nvrtc_kernels.core.tensor import Tensors

ALIGNMENTS = ("top_left", "bottom_right")
LENGTHS = ("seq_len_q", "seq_len_kv", "start_kv")
CU_SEQLENS = ("offsets_q", "offsets_kv")
MOST_DECODING_QUERIES = 64
DROPOUT_LEVELS = 2**16

# Sums of a position, the diagonal's offset and a window's width must fit int32.
LONGEST_SEQUENCE, OPEN_SIDE = 2**28, 2**30

_WIDEST_CAP = 2.0**64
_HAS_CAP = declare.switch("Cap the scores at random.")


class _Align(Option):
    type = "str"

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> bool:
        scalars["bottom_right"] = parse_choice(value, name, ALIGNMENTS) == "bottom_right"
        return True


class _Window(Option):
    """A spec with a window also serves calls without one."""

    type = "window"
    field = declare.switch("Random, unless a width is given.")

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> bool:
        if not isinstance(value, tuple | list) or len(value) != 2:
            raise SpecError(f"window is {value!r}. Give (left, right), with None for an open side.")
        try:
            for i, (side, width) in enumerate(zip(("left", "right"), value, strict=True)):
                width = OPEN_SIDE if width is None else parse_count(width, f"window[{i}]", 0)
                scalars[side] = min(width, OPEN_SIDE)
        except SpecError as error:
            raise SpecError(f"{error} None leaves a side open.") from None
        return value[0] is not None or value[1] is not None

    def implied(self, name: str, tensors: Tensors, key: Any) -> dict[str, Any]:
        return {name: bool(key)}

    def require(self, name: str, spec: Any, tensors: Tensors, key: Any) -> None:
        super().require(name, spec, tensors, key or spec.window)


class _Mask(Option):
    """An expression, which is compiled in, or else a tensor."""

    type = "mask"

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> str | None:
        if isinstance(value, str):
            return value
        arrays[name] = value
        return None

    def fields(self, name: str) -> dict[str, Field[Any]]:
        expression = declare.value("str", "As 'i // 512 == j // 512'.")
        return {name: expression, "mask_tensor": declare.switch("A random boolean mask.")}

    def implied(self, name: str, tensors: Tensors, key: Any) -> dict[str, Any]:
        return {name: key, "mask_tensor": name in tensors}

    def require(self, name: str, spec: Any, tensors: Tensors, key: Any) -> None:
        super().require(name, spec, tensors, spec.mask)  # a plan has its own expression


class _Dropout(Option):
    """A spec with dropout also serves calls without it."""

    type, default = "float", 0.0
    field = declare.switch("Drop weights at random.")

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> bool:
        share = parse_fp32(0 if value is None else value, name)
        if not 0 <= share < 1:
            raise SpecError(f"{name} is {share}. Give a probability, at least 0 and less than 1.")
        scalars["dropout_threshold"] = min(round(share * DROPOUT_LEVELS), DROPOUT_LEVELS - 1)
        scalars["keep_share"] = 1 - share
        return share > 0

    def implied(self, name: str, tensors: Tensors, key: Any) -> dict[str, Any]:
        return {name: bool(key)}

    def require(self, name: str, spec: Any, tensors: Tensors, key: Any) -> None:
        super().require(name, spec, tensors, key or spec.dropout)


class _Seed(Option):
    """A number, or else a device array of a seed and an offset."""

    type = "seed"

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> bool:
        if hasattr(value, "shape") and not isinstance(value, np.generic):
            arrays[name] = value
            return False
        if not isinstance(value, int | np.integer) or not -(2**63) <= value < 2**64:
            raise SpecError(
                f"{name} is {shown(value)}. Give a whole number of up to 64 bits, or a device "
                "array of two int64: a seed and an offset."
            )
        scalars["seed_value"] = (int(value) + 2**63) % 2**64 - 2**63
        return True


@dataclass(eq=False)
class _MaxLength(Option):
    """A hint. Lengths past `most` all get one kernel, and so share a key."""

    type = "int"
    most: int

    def take(self, name: str, value: Any, arrays: Arrays, scalars: Scalars) -> int:
        return min(parse_count(value, name, 0), self.most)


def _parse_cap(given: Any, name: str) -> float:
    cap = parse_fp32(given, name)
    if not 1 / _WIDEST_CAP <= cap <= _WIDEST_CAP:
        raise SpecError(f"{name} is {cap}. Give a number from 2^-64 to 2^64, or None for no cap.")
    return cap


# Random values for `check`, given the scores' shape (b, h, i, j).
_draw_bias: Draw = lambda rng, shape: rng.standard_normal((1, *shape[1:]), np.float32)
_draw_cap: Draw = lambda rng, shape: 2 ** rng.uniform(0, 5)
_draw_slopes: Draw = lambda rng, shape: 2 ** rng.uniform(-8, -1, shape[1])
_draw_sinks: Draw = lambda rng, shape: rng.uniform(-2, 9, shape[1])


class AttentionOptions(TypedDict, total=False):
    scale: Annotated[float | None, Number()]
    causal: Annotated[bool, Constant(declare.switch("Hide the keys past the diagonal."))]
    align: Annotated[str | None, _Align()]
    window: Annotated[tuple[int | None, int | None] | None, _Window()]
    seq_len_q: Annotated[Any, Array()]
    seq_len_kv: Annotated[Any, Array()]
    start_kv: Annotated[Any, Array()]
    bias: Annotated[Any, Array("bhij", FLOATS, "The dtype of a bias.", _draw_bias)]
    softcap: Annotated[float | None, Number(None, _HAS_CAP, _draw_cap, _parse_cap)]
    alibi_slopes: Annotated[Any, Array("bh", WIDE_FLOATS, "The dtype of the slopes.", _draw_slopes)]
    sinks: Annotated[Any, Array("bh", WIDE_FLOATS, "The dtype of the sinks.", _draw_sinks)]
    score: Annotated[str | None, Constant(declare.value("str", "As 's + table[h, abs(i - j)]'."))]
    mask: Annotated[Any, _Mask()]
    inputs: Annotated[Mapping[str, Any] | None, Inputs()]
    dropout: Annotated[float, _Dropout()]
    seed: Annotated[Any, _Seed()]
    page_table: Annotated[Any, Array()]
    precision: Annotated[str, Constant(declare.choice(PRECISIONS, "fast is for FP8.", "accurate"))]
    batch_invariant: Annotated[bool, Constant(declare.switch("Bits that ignore the batch."))]
    return_stats: Annotated[bool, Switch()]
    return_amax: Annotated[bool, Switch()]
    out_dtype: Annotated[Any, OutDType((*FLOATS, *FP8))]


class VarlenOptions(AttentionOptions, total=False):
    max_len_q: Annotated[int | None, _MaxLength(MOST_DECODING_QUERIES + 1)]
    max_len_kv: Annotated[int | None, _MaxLength(0)]  # ignored: the planner reads the real lengths


ATTENTION, VARLEN = Keywords(AttentionOptions), Keywords(VarlenOptions)


def attention_call(q: Any, k: Any, v: Any, out: Any, options: Mapping[str, Any]) -> Call:
    arrays = {"q": q, "k": k, "v": v}
    return ATTENTION.call(arrays, options, None if out is None else _given_results(out, options))


def varlen_call(operands: tuple[Any, ...], out: Any, options: Mapping[str, Any]) -> Call:
    """`operands` are q, k, v and the two sets of offsets."""
    q, k, v, offsets_q, offsets_kv = operands
    arrays = {"q": q, "k": k, "v": v} | given_offsets(offsets_q, offsets_kv)
    return VARLEN.call(arrays, options, None if out is None else _given_results(out, options))


def without_hints(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in options.items() if name not in ("max_len_q", "max_len_kv")}


def given_offsets(offsets_q: Any, offsets_kv: Any) -> Arrays:
    if offsets_q is None:
        raise SpecError("offsets_q is None. Give the first token of each sequence, then the end.")
    return {"offsets_q": offsets_q} | ({} if offsets_kv is None else {"offsets_kv": offsets_kv})


def _given_results(out: Any, options: Mapping[str, Any]) -> Arrays:
    flags = {"stats": "return_stats", "amax": "return_amax"}
    names = ["out", *(x for x, flag in flags.items() if parse_flag(options.get(flag, 0), flag))]
    given = out if isinstance(out, tuple | list) else (out,)
    if len(given) != len(names):
        wanted = f"(o, {', '.join(names[1:])})" if names[1:] else "o alone, or set return_stats"
        raise SpecError(
            f"out holds {len(given)}, but the call returns {len(names)}. Give {wanted}."
        )
    return {name: x for name, x in zip(names, given, strict=True) if x is not None}
