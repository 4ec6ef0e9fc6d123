"""Attention problems within a spec: random ones to check, and a typical one to take notes on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.dtypes import BOOL, FP8, INT32, parse_dtype
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.expressions.samples import input_shapes, random_inputs
from nvrtc_kernels.core.extents import bounds, ceil_div, clamp, round_up
from nvrtc_kernels.core.fields import parse_choice
from nvrtc_kernels.core.sampling import sample_extents
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.core.spec import Sample
from nvrtc_kernels.core.tensor import Shape, Tensor, Tensors
from nvrtc_kernels.ops.attention.expressions import COORDINATES
from nvrtc_kernels.ops.attention.fields import AttentionFields
from nvrtc_kernels.ops.attention.options import ALIGNMENTS, ATTENTION, CU_SEQLENS
from nvrtc_kernels.ops.attention.problem import ARRAY_AXES, MX_FORMATS
from nvrtc_kernels.ops.attention.reference import samples_every_row
from nvrtc_kernels.ops.quantize.samples import with_scales

FLAGS = {
    "scale": declare.value("float", "Else 1 / sqrt(head size)."),
    "align": declare.choice(ALIGNMENTS, "Else either."),
    "left": declare.value("int", "The window's width on this side.", turns_on="window"),
    "right": declare.value("int", "The window's width on this side.", turns_on="window"),
    "padded": declare.switch("Random lengths, with NaN beyond."),
}

_REACH = {"batch": 2, "heads": 7, "seq_q": 1023, "seq_kv": 1279}
_MOST_HEADS_TRIED = 512
_MASK_BLOCK = 200


def typical_tensors(spec: AttentionFields) -> Tensors:
    batch, heads, seq_q, seq_kv = spec._typical_shape
    rows = (seq_q, heads) if spec.packed else (batch, heads, seq_q)
    keys = (seq_kv, heads) if spec.packed else (batch, heads, seq_kv)
    forms: dict[str, tuple[Any, Shape]] = {}
    if spec.packed:
        forms |= dict.fromkeys(CU_SEQLENS[: 1 if spec.page_size else 2], (INT32, (batch + 1,)))
    if spec.page_size:
        pages = ceil_div(seq_kv, spec.page_size)
        keys, seq_kv = (batch * pages, heads, spec.page_size), pages * spec.page_size
        forms |= {"page_table": (INT32, (batch, pages)), "seq_len_kv": (INT32, (batch,))}
    forms |= {
        "q": (spec.dtype, (*rows, spec.head_dim)),
        "k": (spec._dtypes[1], (*keys, spec.head_dim)),
        "v": (spec._dtypes[1], (*keys, spec.head_dim_v)),
        "out": (spec.out_dtype, (*rows, spec.head_dim_v)),
        "mask": (spec.mask_tensor and BOOL, (seq_q, seq_kv)),
    }
    extents = {"b": batch, "h": heads, "i": seq_q, "j": seq_kv}
    for name, along in ARRAY_AXES.items():
        forms[name] = getattr(spec, name), tuple(extents[axis] for axis in along)
    for name, (dtype, axes) in spec._input_types.items():
        if axes is not None:
            forms[argument_name(name)] = dtype, (1,) * len(axes)
    tensors = {x: Tensor.dense(x, parse_dtype(dt), shape) for x, (dt, shape) in forms.items() if dt}
    if spec.latent:
        tensors["v"] = replace(tensors["v"], strides=tensors["k"].strides, starts_with="k")
    return tensors


def attention_samples(
    spec: AttentionFields,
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
        arguments |= _options(spec, rng, (batch, heads, seq_q, seq_kv))
        if padded and not spec.packed:
            _pad(arguments, rng)
        if spec.page_size:
            _page(arguments, rng, spec.page_size, shorten=padded and spec.packed)
        if spec.packed:
            _pack(arguments, rng, batch, padded)
        if spec.latent:
            arguments["v"] = arguments["k"][..., : spec.head_dim_v]
        for name in "qkv":
            if arguments[name].itemsize == 1:
                arguments[name] = _scaled(rng, arguments[name], name, spec)
        result_scale = None
        if parse_dtype(spec.out_dtype) in FP8:
            octaves = rng.uniform(-9, -5, (heads, 1, 1)[: 3 - spec.packed])
            result_scale = (2**octaves).astype(np.float32)
        label = f"{batch} x {heads}/{heads_k}/{heads_v} heads x {seq_q}x{seq_kv}"
        label += f", {arguments['align']}" * (spec.causal or spec.window)
        label += f", window {window}" * spec.window
        yield Sample(label, spec._with_extents(extents), arguments, result_scale=result_scale)


def _options(spec: AttentionFields, rng: np.random.Generator, scores: Shape) -> dict[str, Any]:
    batch, _, seq_q, seq_kv = scores
    shapes = input_shapes(spec._input_types, spec._formulas.given, scores, COORDINATES)
    arguments: dict[str, Any] = {"inputs": random_inputs(rng, spec._input_types, shapes)}
    for name, option in ATTENTION.items():
        if option.draw and (field := getattr(spec, name)):
            value = option.draw(rng, scores)
            arguments[name] = value if field is True else value.astype(parse_dtype(field).numpy)
    if spec.dropout:
        seed = rng.integers(-(2**63), 2**63, 2)
        arguments |= {
            "dropout": rng.uniform(0.05, 0.6),
            "seed": seed if seed[1] % 2 else int(seed[0]),
        }
    if spec.mask_tensor:  # in blocks that are empty, full or mixed
        shares = rng.choice([0, 0.5, 1], (seq_q // _MASK_BLOCK + 1, seq_kv // _MASK_BLOCK + 1))
        shares = shares[np.arange(seq_q)[:, None] // _MASK_BLOCK, np.arange(seq_kv) // _MASK_BLOCK]
        arguments["mask"] = rng.random((batch, 1, seq_q, seq_kv), np.float32) < shares
    return arguments


def _head_counts(spec: AttentionFields, near: int, rng: np.random.Generator) -> dict[str, int]:
    least, most = bounds(spec.heads)
    tried = range(max(least, min(near, 1)), min(most, least + _MOST_HEADS_TRIED) + 1)
    for heads in sorted(tried, key=lambda count: abs(count - near)):
        divisors = {}
        for name in ("heads_k", "heads_v"):
            low, high = bounds(getattr(spec, name))
            counts = range(max(low, 1), min(high, heads) + 1)
            divisors[name] = [n for n in counts if heads % n == 0] if heads else [low]
        if spec.latent:
            shared = [n for n in divisors["heads_k"] if n in divisors["heads_v"]]
            divisors = dict.fromkeys(divisors, shared[:1])
        if all(divisors.values()):
            return {"heads": heads} | {name: int(rng.choice(n)) for name, n in divisors.items()}
    raise SpecError(f"No heads_k and heads_v of {spec} divide its heads. Widen one of them.")


def _normal(rng: np.random.Generator, dtype: str, *shape: int) -> NDArray[Any]:
    return rng.standard_normal(shape, np.float32).astype(parse_dtype(dtype).numpy)


def _scaled(rng: np.random.Generator, data: NDArray[Any], name: str, spec: AttentionFields) -> Any:
    """Scales of q and k stay near 1, or the softmax would be flat."""
    octaves = 8 if name == "v" else 2 if spec.mx else 1
    if spec.packed or spec.page_size:
        shape = (data.shape[1], 1, 1)[: (data.ndim - 1) * int(rng.integers(2))]
        return Scaled(data, np.asarray(2 ** rng.uniform(-octaves, octaves, shape), np.float32))
    scheme = MX_FORMATS[name][0] if spec.mx else str(rng.choice(["tensor", "head", "matrix"]))
    return with_scales(rng, data, scheme, octaves)


def _whole_pages(spec: AttentionFields, keys: int) -> int:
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
    len_q = rng.integers(q.shape[2] // 4, q.shape[2] + 1, len(q), np.int32)
    len_kv = rng.integers(k.shape[2] // 4, k.shape[2] + 1, len(q), np.int32)
    start = rng.integers(0, len_kv // 2 + 1, len(q), np.int64)
    arguments |= {"seq_len_q": len_q, "seq_len_kv": len_kv, "start_kv": start}
    for b in range(len(q)):
        q[b, :, len_q[b] :] = np.nan
        for x in (k, v):
            x[b, :, : start[b]] = x[b, :, len_kv[b] :] = np.nan
