"""nk.gemm and nk.attention in PyTorch's float64, to test the code round them with no GPU."""

from functools import partial
from itertools import pairwise
from types import MappingProxyType

import torch

import nvrtc_kernels as nk
from nvrtc_kernels.runtime.arrays.pytorch_refusals import require_plain_tensor

EXPRESSIONS = {
    None: lambda acc, **_: acc,
    "acc + bias": lambda acc, bias: acc + bias,
    "acc * größe + row": lambda acc, größe, row: acc * größe + row,
    "silu(acc0) * acc1": lambda acc0, acc1: torch.nn.functional.silu(acc0) * acc1,
    "s + position": lambda s, position, **_: s + position,
}
MASKS = {
    "doc_q[b, i] == doc_k[b, j]": lambda doc_q, doc_k, **_: (
        doc_q[:, None, :, None] == doc_k[:, None, None]
    ),
    "doc_q[b, i] == doc_k[b, j] and keep": lambda keep, **docs: (
        keep & MASKS["doc_q[b, i] == doc_k[b, j]"](**docs)
    ),
}


def value_of(operand):
    if isinstance(operand, torch.Tensor):
        return operand.double()
    scale = operand.scale.double()
    for axis, size in zip((-2, -1), operand.block or (), strict=False):
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, operand.data.shape[axis])
    return operand.data.double() * scale


def require_no_gradient(*operands):
    for each in operands:
        if isinstance(each, torch.Tensor):
            require_plain_tensor("An operand", each)


def gemm(a, b, c=None, *, out=None, alpha=1, beta=1, epilogue=None, inputs=None, **manner):
    require_no_gradient(a, b, c, *(inputs or {}).values())
    assert set(manner) <= {"precision", "batch_invariant", "out_dtype"}
    sums = [alpha * value_of(a) @ value_of(x) for x in (b if isinstance(b, tuple) else [b])]
    sums = [each if c is None else each + beta * c.double() for each in sums]
    result = EXPRESSIONS[epilogue](*sums, **inputs or {})
    if out is None:
        return result.to(manner.get("out_dtype") or a.dtype)
    assert result.shape == out.shape
    return out.copy_(result)


def linear(x, weight, bias, in_tf32, out=None):
    if x.shape[-1] != weight.shape[-1] or (
        bias is not None and bias.shape[-1:] not in ((), (1,), weight.shape[:1])
    ):
        raise nk.SpecError("The shapes do not fit.")
    options = {} if bias is None else {"epilogue": "acc + bias", "inputs": {"bias": bias}}
    return gemm(x, weight.mT, out=out, **options)


def attention(
    q,
    k,
    v,
    *,
    out=None,
    scale=None,
    causal=False,
    align=None,
    window=None,
    bias=None,
    mask=None,
    softcap=None,
    sinks=None,
    score=None,
    inputs=None,
    seq_len_kv=None,
    start_kv=None,
    return_stats=False,
):
    require_no_gradient(q, k, v, bias, sinks)
    assert q.dim() == k.dim() == v.dim() == 4
    assert len(q) == len(k) == len(v)
    assert q.dtype == k.dtype == v.dtype != torch.float32
    k, v = (value_of(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    s = s if softcap is None else softcap * torch.tanh(s / softcap)
    s = EXPRESSIONS[score](s, **inputs or {}) + (0 if bias is None else bias)
    i, j = (torch.arange(size, device=q.device) for size in s.shape[2:])
    left, right = window or (None, None)
    assert align or len(i) == len(j) or not (causal or window)
    length = len(j) if seq_len_kv is None else seq_len_kv.view(-1, 1, 1, 1)
    ahead = j - i[:, None] - (length - len(i)) * (align == "bottom_right")
    mask = MASKS[mask](**inputs) if isinstance(mask, str) else mask
    visible = [mask, j < length, ahead <= 0 if causal else None]
    visible += [None if left is None else -ahead <= left, None if right is None else ahead <= right]
    visible.append(None if start_kv is None else j >= start_kv.view(-1, 1, 1, 1))
    for each in visible:
        s = s if each is None else s.masked_fill(~each, -torch.inf)
    if sinks is not None:
        s = torch.cat([s, sinks.double()[:, None, None].expand(*s.shape[:3], 1)], -1)
    o, stats = s.softmax(-1)[..., : len(j)].nan_to_num(0) @ v, s.logsumexp(-1)
    if out is None:
        return (o.to(q.dtype), stats.float()) if return_stats else o.to(q.dtype)
    return (out[0].copy_(o), out[1].copy_(stats)) if return_stats else out.copy_(o)


def attention_varlen(q, k, v, offsets_q, offsets_kv=None, *, out=None, **options):
    o = torch.zeros(*q.shape[:2], v.shape[2], dtype=q.dtype)
    sides = (
        pairwise(x.tolist()) for x in (offsets_q, offsets_q if offsets_kv is None else offsets_kv)
    )
    for queries, keys in zip(*sides, strict=True):
        queries, keys = slice(*queries), slice(*keys)
        operands = (x.transpose(0, 1)[None] for x in (q[queries], k[keys], v[keys]))
        o[queries] = attention(*operands, **options)[0].transpose(0, 1)
    return o if out is None else out.copy_(o)


class Deferred(partial):
    """In place of a Call."""

    arrays = MappingProxyType({})


def linear_call(*arguments, **keywords):
    return Deferred(linear, *arguments, **keywords)


def attention_call(q, k, v, out, options):
    return Deferred(attention, q, k, v, out=out, **options)


def calling(dispatcher):
    real = dispatcher.call
    return lambda call, *rest: call() if isinstance(call, Deferred) else real(call, *rest)
