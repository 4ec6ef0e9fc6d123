"""Random attention problems within a spec."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core.dtypes import FP8, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.samples import input_shapes, random_inputs
from nvrtc_kernels.core.extents import bounds, clamp, round_up
from nvrtc_kernels.core.fields import parse_choice
from nvrtc_kernels.core.sampling import sample_extents
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.attention.arguments import ALIGNMENTS
from nvrtc_kernels.ops.attention.modifiers import COORDINATES
from nvrtc_kernels.ops.attention.operands import MX_SCHEMES
from nvrtc_kernels.ops.attention.reference import samples_every_row
from nvrtc_kernels.ops.quantize.samples import with_scales

if TYPE_CHECKING:
    from nvrtc_kernels.ops.attention.spec import AttentionSpec

_REACH = {"batch": 2, "heads": 7, "seq_q": 1023, "seq_kv": 1279}
_MOST_HEADS_TRIED = 512
_PATCH = 200


def attention_samples(
    spec: "AttentionSpec",
    rng: np.random.Generator,
    scale: float | None = None,
    align: str | None = None,
    left: int | None = None,
    right: int | None = None,
    padded: bool = False,
) -> Iterator[Sample]:
    """Normal data. What the options leave open is drawn, and padding is filled with NaN."""
    dtype_kv = spec.dtype_kv or spec.dtype
    for extents in sample_extents({name: getattr(spec, name) for name in _REACH}, _REACH, rng):
        extents |= _head_counts(spec, extents["heads"], rng)
        extents["seq_kv"] = _whole_pages(spec, extents["seq_kv"])
        batch, heads, seq_q, seq_kv, heads_k, heads_v = extents.values()
        entries = 1 if spec.packed else batch
        entries_kv = batch if spec.page_size else entries
        window = left, right
        if spec.window and window == (None, None):
            window = int(rng.integers(seq_kv + 1)), int(rng.integers(seq_kv // 4 + 1))
        arguments: dict[str, Any] = {
            "q": _normal(rng, spec.dtype, entries, heads, seq_q, spec.head_dim),
            "k": _normal(rng, dtype_kv, entries_kv, heads_k, seq_kv, spec.head_dim),
            "v": _normal(rng, dtype_kv, entries_kv, heads_v, seq_kv, spec.head_dim_v),
            "scale": scale,
            "align": parse_choice(align or rng.choice(ALIGNMENTS), "align", ALIGNMENTS),
            "window": window,
            "return_stats": True,
            "return_amax": samples_every_row(entries * heads * seq_q, seq_kv),
        }
        if spec.bias:
            arguments["bias"] = _normal(rng, spec.bias, 1, heads, seq_q, seq_kv)
        arguments |= _modifiers(spec, rng, (batch, heads, seq_q, seq_kv))
        if padded and not spec.packed:
            _pad(arguments, rng)
        if spec.page_size:
            _page(arguments, rng, spec.page_size, shorten=padded and spec.packed)
        if spec.packed:
            _pack(arguments, rng, batch, padded)
        for name in "qkv":
            if arguments[name].itemsize == 1:
                arguments[name] = _scaled(rng, arguments[name], name, spec)
        result_scale = None
        if parse_dtype(spec.out_dtype) in FP8:
            result_scale = (2 ** rng.uniform(-9, -5, (heads, 1, 1)[: 3 - spec.packed])).astype(
                np.float32
            )
        label = f"{batch} x {heads}/{heads_k}/{heads_v} heads x {seq_q}x{seq_kv}"
        label += f", {arguments['align']}" * (spec.causal or spec.window)
        label += f", window {window}" * spec.window
        yield Sample(label, spec._with_extents(extents), arguments, result_scale=result_scale)


def _modifiers(spec: "AttentionSpec", rng: np.random.Generator, scores: Shape) -> dict[str, Any]:
    batch, heads, seq_q, seq_kv = scores
    shapes = input_shapes(spec._input_types, spec._formulas.given, scores, COORDINATES)
    arguments: dict[str, Any] = {"inputs": random_inputs(rng, spec._input_types, shapes)}
    if spec.softcap:
        arguments["softcap"] = 2 ** rng.uniform(0, 5)
    if spec.alibi_slopes:
        slopes = 2 ** rng.uniform(-8, -1, heads)
        arguments["alibi_slopes"] = slopes.astype(parse_dtype(spec.alibi_slopes).numpy)
    if spec.sinks:
        arguments["sinks"] = rng.uniform(-2, 9, heads).astype(parse_dtype(spec.sinks).numpy)
    if spec.mask_tensor:  # in patches that are empty, full or mixed
        shares = rng.choice([0, 0.5, 1], (seq_q // _PATCH + 1, seq_kv // _PATCH + 1))
        shares = shares[np.arange(seq_q)[:, None] // _PATCH, np.arange(seq_kv) // _PATCH]
        arguments["mask"] = rng.random((batch, 1, seq_q, seq_kv), np.float32) < shares
    return arguments


def _head_counts(spec: "AttentionSpec", near: int, rng: np.random.Generator) -> dict[str, int]:
    least, most = bounds(spec.heads)
    tried = range(max(least, min(near, 1)), min(most, least + _MOST_HEADS_TRIED) + 1)
    for heads in sorted(tried, key=lambda count: abs(count - near)):
        divisors = {}
        for name in ("heads_k", "heads_v"):
            low, high = bounds(getattr(spec, name))
            counts = range(max(low, 1), min(high, heads) + 1)
            divisors[name] = [n for n in counts if heads % n == 0] if heads else [low]
        if all(divisors.values()):
            return {"heads": heads} | {name: int(rng.choice(n)) for name, n in divisors.items()}
    raise SpecError(f"No heads_k and heads_v of {spec} divide its heads. Widen one of them.")


def _normal(rng: np.random.Generator, dtype: str, *shape: int) -> NDArray[Any]:
    return rng.standard_normal(shape, np.float32).astype(parse_dtype(dtype).numpy)


def _scaled(rng: np.random.Generator, data: NDArray[Any], name: str, spec: "AttentionSpec") -> Any:
    """Scales of q and k stay near 1, or the softmax would be flat."""
    octaves = 8 if name == "v" else 2 if spec.mx else 1
    if spec.packed or spec.page_size:
        shape = (data.shape[1], 1, 1)[: (data.ndim - 1) * int(rng.integers(2))]
        return Scaled(data, np.asarray(2 ** rng.uniform(-octaves, octaves, shape), np.float32))
    scheme = MX_SCHEMES[name] if spec.mx else str(rng.choice(["tensor", "head", "matrix"]))
    return with_scales(rng, data, scheme, octaves)


def _whole_pages(spec: "AttentionSpec", keys: int) -> int:
    page = spec.page_size or 1
    for rounded in (round_up(keys, page), keys // page * page):
        if clamp(rounded, spec.seq_kv) == rounded:
            return rounded
    raise SpecError(f"seq_kv is {spec.seq_kv}. Make it a multiple of page_size, {page}.")


def _page(arguments: dict[str, Any], rng: np.random.Generator, size: int, shorten: bool) -> None:
    """Shuffles the pages into a pool."""
    batch, _, keys, _ = arguments["k"].shape
    lengths = rng.integers(0 if shorten else keys, keys + 1, batch, np.int32)
    arguments.setdefault("seq_len_kv", lengths)
    order = rng.permutation(batch * keys // size)
    arguments["page_table"] = np.argsort(order).astype(np.int32).reshape(batch, keys // size)
    for name in "kv":
        tokens = arguments[name].swapaxes(1, 2)
        for entry, length in zip(tokens, lengths, strict=True):
            entry[length:] = np.nan
        arguments[name] = tokens.reshape(len(order), size, *tokens.shape[2:])[order].swapaxes(1, 2)


def _pack(arguments: dict[str, Any], rng: np.random.Generator, batch: int, padded: bool) -> None:
    """Cuts the tokens into sequences: of random lengths if `padded`, or else of equal ones."""
    sides = {"offsets_q": "q"} | ({} if "page_table" in arguments else {"offsets_kv": "kv"})
    for offsets, names in sides.items():
        tokens = arguments[names[0]].shape[2]
        cuts = np.sort(rng.integers(0, tokens + 1, batch + 1))
        cuts[0] //= 4  # most tokens should be real
        cuts = (cuts if padded else np.linspace(0, tokens, batch + 1)).astype(np.int32)
        arguments[offsets] = cuts
        for name in names:
            arguments[name] = arguments[name][0].swapaxes(0, 1).copy()
            arguments[name][: cuts[0]] = arguments[name][cuts[-1] :] = np.nan


def _pad(arguments: dict[str, Any], rng: np.random.Generator) -> None:
    q, k, v = (arguments[name] for name in "qkv")
    len_q, len_kv = (
        rng.integers(x.shape[2] // 4, x.shape[2] + 1, len(q), np.int32) for x in (q, k)
    )
    start = rng.integers(0, len_kv // 2 + 1, len(q), np.int64)
    arguments |= {"seq_len_q": len_q, "seq_len_kv": len_kv, "start_kv": start}
    for b in range(len(q)):
        q[b, :, len_q[b] :] = np.nan
        for x in (k, v):
            x[b, :, : start[b]] = x[b, :, len_kv[b] :] = np.nan
