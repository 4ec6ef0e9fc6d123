"""nk.gemm and nk.attention in PyTorch's float64, to test the code round them with no GPU."""

import torch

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


def gemm(a, b, c=None, *, out, alpha=1, beta=1, epilogue=None, inputs=None, **manner):
    assert set(manner) <= {"precision", "batch_invariant", "out_dtype"}
    sums = [alpha * value_of(a) @ value_of(x) for x in (b if isinstance(b, tuple) else [b])]
    sums = [each if c is None else each + beta * c.double() for each in sums]
    result = EXPRESSIONS[epilogue](*sums, **inputs or {})
    assert result.shape == out.shape
    return out.copy_(result)


def attention(
    q,
    k,
    v,
    *,
    out,
    scale=None,
    causal=False,
    align=None,
    window=(None, None),
    bias=None,
    mask=None,
    softcap=None,
    sinks=None,
    score=None,
    inputs=None,
    seq_len_kv=None,
    return_stats=False,
):
    assert q.dim() == k.dim() == v.dim() == 4
    assert len(q) == len(k) == len(v)
    assert q.dtype == k.dtype == v.dtype != torch.float32
    k, v = (value_of(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    s = s if softcap is None else softcap * torch.tanh(s / softcap)
    s = EXPRESSIONS[score](s, **inputs or {}) + (0 if bias is None else bias)
    i, j = (torch.arange(size, device=q.device) for size in s.shape[2:])
    assert align or len(i) == len(j) or not (causal or any(window))
    i = i + (len(j) - len(i)) * (align == "bottom_right")
    mask = MASKS[mask](**inputs) if isinstance(mask, str) else mask
    visible = [mask, j <= i[:, None] if causal else None]
    visible.append(None if window[0] is None else j >= i[:, None] - window[0])
    visible.append(None if seq_len_kv is None else j < seq_len_kv.view(-1, 1, 1, 1))
    for each in visible:
        s = s if each is None else s.masked_fill(~each, -torch.inf)
    if sinks is not None:
        s = torch.cat([s, sinks.double()[:, None, None].expand(*s.shape[:3], 1)], -1)
    o, stats = s.softmax(-1)[..., : len(j)].nan_to_num(0) @ v, s.logsumexp(-1)
    return (out[0].copy_(o), out[1].copy_(stats)) if return_stats else out.copy_(o)
