"""Runs a dense random call as a paged or packed one, so that the dense reference judges it."""

from dataclasses import replace

import numpy as np

import nvrtc_kernels as nk
from nvrtc_kernels.ops.quantize.reference import data_of
from tests.support.attention_calls import DOCUMENTS, RELATIVE

Spec = nk.AttentionSpec
SERVED_SPECS = [
    Spec(128, causal=True, page_size=16),
    Spec(128, causal=True, packed=True),
    Spec(128, causal=True, packed=True, page_size=256, **DOCUMENTS),
    Spec(64, dtype="fp16", window=True, page_size=1, sinks="fp32"),
    Spec(64, packed=True, window=True, softcap=True, alibi_slopes="fp32", out_dtype="fp32"),
    Spec(256, page_size=1024, causal=True, window=True, sinks="bf16"),
    Spec(192, head_dim_v=128, packed=True, page_size=8, mask="(i // 70 + j // 150 + h) % 3"),
    Spec(40, head_dim_v=72, page_size=4, packed=True, dtype="fp16", **RELATIVE),
    Spec(96, page_size=32, bias="bf16", mask_tensor=True),
    Spec(128, dtype_kv="e4m3", page_size=16, packed=True, causal=True),
    Spec(128, dtype="e4m3", page_size=64, out_dtype="e4m3", sinks="fp32"),
    Spec(72, dtype="e5m2", head_dim_v=256, packed=True, causal=True, softcap=True),
    Spec(256, dtype="fp16", dtype_kv="e5m2", page_size=2, window=True),
    Spec(100, page_size=528, causal=True, packed=True),
    Spec(33, dtype_kv="e4m3", page_size=21, window=True),
    Spec(512, page_size=480, packed=True, causal=True, window=True),
]
LATENT = Spec(576, head_dim_v=512, latent=True, causal=True)


def dense_twin(spec):
    return replace(spec, page_size=None, packed=False)


def serve(call, spec, rng):
    """The arguments of the served call, and what puts its results where the dense call's go."""
    for name in set(call.scales) & set("qkv"):  # a pool, or packed tokens, has no batch axis
        scale = call.scales[name].scale.view
        scale[...] = scale[:1] if scale.ndim == 4 else scale
    arguments = call.arguments(lambda placed: placed.view) | call.lengths | call.options
    dense = {name: arguments.pop(name) for name in ("out", "stats", "amax")}
    (batch, _, seq_q, _), seq_kv = data_of(arguments["q"]).shape, data_of(arguments["k"]).shape[2]
    len_q, len_kv = (
        np.broadcast_to(np.ravel(call.lengths.get(name, most)).clip(0, most), batch).astype("i4")
        for name, most in (("seq_len_q", seq_q), ("seq_len_kv", seq_kv))
    )
    if spec.page_size:
        arguments |= _pages(arguments, len_kv, spec.page_size, rng)
    out = _rebuilt(dense["out"], np.empty_like(data_of(dense["out"])))
    if spec.packed:
        sides = [("q", "q", len_q), *[("kv", "kv", len_kv)] * (not spec.page_size)]
        for side, names, lengths in sides:
            arguments.pop(f"seq_len_{side}", None)
            arguments[f"offsets_{side}"] = np.cumsum([0, *lengths], dtype="i4")
            spare = int(rng.choice([0, 3, 150]))
            arguments |= {name: _packed(arguments[name], lengths, spare) for name in names}
        shape = (*data_of(arguments["q"]).shape[:2], spec.head_dim_v)
        out = _rebuilt(out, np.empty(shape, data_of(out).dtype))
        arguments["max_len_q"] = [None, 1, seq_q][rng.integers(3)]
    arguments |= {"out": (out, None, None), "return_stats": True, "return_amax": True}

    def unpack(o, stats, amax):
        dense["amax"][...], o = amax, data_of(o)
        if not spec.packed:
            data_of(dense["out"])[...], dense["stats"][...] = o, stats
            return
        data_of(dense["out"])[...], dense["stats"][...] = 0, -np.inf
        ends = arguments["offsets_q"]
        for b, length in enumerate(len_q):
            data_of(dense["out"])[b, :, :length] = o[ends[b] : ends[b + 1]].swapaxes(0, 1)
            dense["stats"][b, :, :length] = stats[:, ends[b] : ends[b + 1]]
        assert (o[ends[-1] :].astype("f4") == 0).all()
        assert (stats[:, ends[-1] :] == -np.inf).all()

    return arguments, unpack


def shuffled_pages(k, v, size):
    """Pools and their table, from PyTorch's dense K and V."""
    order = np.random.default_rng(0).permutation(len(k) * k.shape[2] // size)
    pools = (x.transpose(1, 2).reshape(len(order), size, *x.shape[1::2]) for x in (k, v))
    table = k.float().new_tensor(order.argsort()).int().view(len(k), -1)
    return *(x[order].transpose(1, 2) for x in pools), table


def _rebuilt(operand, data):
    if not isinstance(operand, nk.Scaled):
        return data
    scale = operand.scale[0] if operand.scale.ndim == 4 else operand.scale
    return nk.Scaled(data, scale[..., 0] if scale.ndim == data.ndim == 3 else scale)


def _packed(operand, lengths, spare):
    data = data_of(operand).swapaxes(1, 2)
    unused = np.full((spare, *data.shape[2:]), np.nan).astype(data.dtype)
    tokens = [entry[:length] for entry, length in zip(data, lengths, strict=True)]
    return _rebuilt(operand, np.concatenate([*tokens, unused]))


def _pages(arguments, lengths, size, rng):
    """Every unused page and slot holds NaN, and every unused entry of the table is wild."""
    width = -(-data_of(arguments["k"]).shape[2] // size)
    count = len(lengths) * width + 2
    table = rng.permutation(count)[2:].reshape(len(lengths), width).astype("i4")
    changed = {"page_table": table, "seq_len_kv": lengths}
    for name in "kv":
        data = data_of(arguments[name])
        order = (0, 2, 1, 3) if rng.integers(2) else (0, 1, 2, 3)
        shape = np.take((count, data.shape[1], size, data.shape[3]), order)
        pool = np.full(shape, np.nan, "f4").astype(data.dtype).transpose(order)
        for b, length in enumerate(lengths):
            j = np.arange(length)
            pool[table[b, j // size], :, j % size] = data[b, :, :length].swapaxes(0, 1)
        changed[name] = _rebuilt(arguments[name], pool)
    for name in {"bias", "mask"} & set(arguments):  # these reach as far as the table does
        if (keys := arguments[name].shape[-1]) > 1:
            changed[name] = arguments[name][..., np.arange(width * size) % keys]
    unused = np.arange(width) * size >= lengths[:, None]
    table[unused] = rng.choice([-1, 2**31 - 1, -(2**31), count], unused.sum())
    return changed
