"""Stands in for the kernels, to test the code round them with no GPU.

A GEMM or a quantisation is lowered and interpreted. Attention is PyTorch's, in float64.
"""

import ctypes
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import pairwise
from types import MappingProxyType, SimpleNamespace

import numpy as np
import torch

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import parse_dtype
from nvrtc_kernels.core.expressions.inputs import argument_name
from nvrtc_kernels.core.scaled import join_results
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.attention.host_dropout import kept
from nvrtc_kernels.plans.dispatch import Dispatcher
from nvrtc_kernels.plans.validation import checked_results
from nvrtc_kernels.runtime.arrays.pytorch_refusals import require_plain_tensor
from tests.support.interpreter import Interpreter
from tests.support.torch_expressions import evaluate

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


def linear(x, weight, bias, in_tf32, out=None):
    """Whole models call this, so it is quicker than the interpreter."""
    require_no_gradient(x, weight, bias)
    if x.shape[-1] != weight.shape[-1] or (
        bias is not None and bias.shape[-1:] not in ((), (1,), weight.shape[:1])
    ):
        raise nk.SpecError("The shapes do not fit.")
    result = x.double() @ weight.double().mT + (0 if bias is None else bias)
    return result.to(x.dtype) if out is None else out.copy_(result)


def interpret(spec_type, call):
    require_no_gradient(*call.arrays.values())
    arrays = dict(call.arrays)
    spec = next(spec_type._implied(described(arrays), call.options))
    results = checked_results(spec, described(arrays), call.options)
    for x in results:
        dtype = getattr(torch, x.dtype.long_name)
        arrays.setdefault(x.buffer, torch.empty_strided(x.shape, x.strides, dtype=dtype))
    program = spec._lower(described(arrays), call.options, HOPPER, None)
    Interpreter(program, {name: placed(x) for name, x in arrays.items()}, call.scalars).run()
    names, scaled = [x.buffer for x in results], spec._result_wrapper(call.options)
    return join_results(arrays, names, scaled, spec._returns_tuple)


def described(arrays):
    return {
        name: Tensor(name, parse_dtype(x.dtype), tuple(x.shape), x.stride(), x.data_ptr() % 16 == 0)
        for name, x in arrays.items()
    }


def placed(x):
    storage = x.untyped_storage()
    memory = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    offset = x.storage_offset() * x.element_size()
    return SimpleNamespace(storage=np.frombuffer(memory, np.uint8), byte_offset=offset)


def exact_attention(
    q,
    k,
    v,
    *,
    scale=None,
    causal=False,
    align=None,
    window=None,
    bias=None,
    mask=None,
    softcap=None,
    sinks=None,
    alibi_slopes=None,
    score=None,
    inputs=None,
    seq_len_kv=None,
    start_kv=None,
    dropout=0,
    seed=None,
    batch_invariant=False,
    first_b=0,
):
    """o and stats in float64, which autograd can follow."""
    assert q.dim() == k.dim() == v.dim() == 4
    assert len(q) == len(k) == len(v)
    k, v = (value_of(x).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    s = s if softcap is None else softcap * torch.tanh(s / softcap)
    axes = (torch.arange(size, device=q.device) for size in s.shape)
    names = dict(zip("bhij", torch.meshgrid(*axes, indexing="ij"), strict=True)) | (inputs or {})
    s = (s if score is None else evaluate(score, names | {"s": s})) + (0 if bias is None else bias)
    i, j = (torch.arange(size, device=q.device) for size in s.shape[2:])
    left, right = window or (None, None)
    assert align or len(i) == len(j) or not (causal or window)
    length = len(j) if seq_len_kv is None else seq_len_kv.view(-1, 1, 1, 1)
    ahead = j - i[:, None] - (length - len(i)) * (align == "bottom_right")
    s = s if alibi_slopes is None else s - alibi_slopes[..., None, None] * ahead.abs()
    if isinstance(mask, str):
        mask = MASKS[mask](**inputs) if mask in MASKS else evaluate(mask, names) != 0
    visible = [mask, j < length, ahead <= 0 if causal else None]
    visible += [None if left is None else -ahead <= left, None if right is None else ahead <= right]
    visible.append(None if start_kv is None else j >= start_kv.view(-1, 1, 1, 1))
    for each in visible:
        s = s if each is None else s.masked_fill(~each, -torch.inf)
    if sinks is not None:
        s = torch.cat([s, sinks.double()[:, None, None].expand(*s.shape[:3], 1)], -1)
    is_empty = (s == -torch.inf).all(-1, keepdim=True)
    s = s.masked_fill(is_empty, 0)
    weights = s.softmax(-1)[..., : len(j)].masked_fill(is_empty, 0)
    if dropout:
        weights = weights * dropout_mask(weights, dropout, seed, first_b) / (1 - dropout)
    return weights @ v, s.logsumexp(-1).masked_fill(is_empty[..., 0], -torch.inf)


def dropout_mask(like, share, seed, first_b):
    seed = seed.tolist() if isinstance(seed, torch.Tensor) else seed
    i, j = np.indices(like.shape[2:])
    heads = [kept(seed, share, first_b + b, h, i, j) for b, h in np.ndindex(like.shape[:2])]
    return torch.tensor(np.array(heads), device=like.device).view(like.shape)


def exact_varlen(q, k, v, offsets_q, offsets_kv=None, page_table=None, max_len_q=None, **options):
    o = q.new_zeros(*q.shape[:2], v.shape[-1], dtype=torch.float64)
    stats = o.new_full(q.shape[1::-1], -torch.inf)
    if page_table is not None:
        starts, lengths = options.pop("start_kv", None), options.pop("seq_len_kv")
    sides = (
        pairwise(x.tolist()) for x in (offsets_q, offsets_q if offsets_kv is None else offsets_kv)
    )
    for b, (queries, keys) in enumerate(zip(*sides, strict=True)):
        queries, own_kv = slice(*queries), [x[slice(*keys)] for x in (k, v)]
        if page_table is not None:
            own_kv = [x[page_table[b]].transpose(1, 2).flatten(0, 1)[: lengths[b]] for x in (k, v)]
            if starts is not None:
                options["start_kv"] = starts[b]
                for x in own_kv:
                    x[: starts[b]] = 0
        operands = (x.transpose(0, 1)[None] for x in (q[queries], *own_kv))
        own, stats[None, :, queries] = exact_attention(*operands, **options, first_b=b)
        o[queries] = own[0].transpose(0, 1)
    return o, stats


def exact_merge(o1, stats1, o2, stats2):
    stats = torch.logaddexp(stats1.double(), stats2.double())
    weights = [(x - stats).exp() for x in (stats1, stats2)]
    weights = [(x.T if o1.dim() == 3 else x)[..., None] for x in weights]
    return weights[0] * o1 + weights[1] * o2, stats


def forward_of(exact):
    def forward(q, k, v, *offsets, out=None, return_stats=False, **options):
        require_no_gradient(q, k, v, *options.values())
        assert q.dtype == k.dtype == v.dtype != torch.float32
        o, stats = exact(q, k, v, *offsets, **options)
        if out is None:
            return (o.to(q.dtype), stats.float()) if return_stats else o.to(q.dtype)
        return (out[0].copy_(o), out[1].copy_(stats)) if return_stats else out.copy_(o)

    return forward


def gradients_of(function, leaves, do, dstats, out):
    """A kernel runs below autograd, so this goes back above it."""
    keys, out = torch._C.DispatchKey, out or list(map(torch.empty_like, leaves))
    above = [keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView]
    with ExitStack() as stack:
        for key in above:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        leaves = [each.detach().double().requires_grad_() for each in leaves]
        o, stats = function(*leaves)
        upstream = do.double(), torch.zeros_like(stats) if dstats is None else dstats.double()
        pairs = [pair for pair in zip((o, stats), upstream, strict=True) if pair[0].requires_grad]
        results, upstream = zip(*pairs, strict=True)
        found = torch.autograd.grad(results, leaves, upstream, materialize_grads=True)
    return tuple(map(torch.Tensor.copy_, out, found))


def backward_of(exact):
    def backward(do, q, k, v, o, stats, *offsets, wrt, dstats, return_stats, out=None, **options):
        inputs = {argument_name(name): x for name, x in options.get("inputs", {}).items()}
        given = {"q": q, "k": k, "v": v} | options | inputs
        given = {
            name: x.detach() if isinstance(x, torch.Tensor) else x for name, x in given.items()
        }

        def function(*leaves):
            named = given | dict(zip(wrt.split(","), leaves, strict=True))
            named["inputs"] = {x: named.pop(argument_name(x)) for x in options.get("inputs", {})}
            return exact(*map(named.pop, "qkv"), *offsets, **named)

        return gradients_of(function, [given[name] for name in wrt.split(",")], do, dstats, out)

    return backward


attention, attention_varlen = forward_of(exact_attention), forward_of(exact_varlen)
attention_backward, attention_varlen_backward = (
    backward_of(exact_attention),
    backward_of(exact_varlen),
)


def merge_attention(*parts, out):
    return tuple(map(torch.Tensor.copy_, out, exact_merge(*parts)))


def merge_attention_backward(do, *parts, dstats, out):
    return gradients_of(exact_merge, parts, do, dstats, out)


class Deferred(partial):
    """In place of a Call."""

    arrays = MappingProxyType({})


def linear_call(*arguments, **keywords):
    return Deferred(linear, *arguments, **keywords)


def attention_call(q, k, v, out, options):
    return Deferred(attention, q, k, v, out=out, **options)


def calling(dispatcher):
    real, spec_type = dispatcher.call, dispatcher._spec

    def call(call, *rest):
        if isinstance(call, Deferred):
            return call()
        is_ours = all(isinstance(x, torch.Tensor) for x in call.arrays.values())
        return interpret(spec_type, call) if is_ours else real(call, *rest)

    return call


BACKEND = "nvrtc_kernels.interop.torch.backend"
MOCKED = {
    "gemm": ("linear_call",),
    "quantize": (),
    "weights": (),
    "moe": (),
    "attention": ("attention", "attention_varlen"),
    "attention.backward": ("attention_backward", "attention_varlen_backward"),
    "merge": ("merge_attention", "merge_attention_backward"),
}


def install(replace=setattr):
    for operator, names in MOCKED.items():
        api = import_module(f"nvrtc_kernels.ops.{operator}.api")
        for name in names:
            replace(api, name, globals()[name])
        for each in vars(api).values():
            if isinstance(each, Dispatcher):
                replace(each, "call", calling(each))
    unpacker = import_module("nvrtc_kernels.ops.weights.packed")._unpacker()
    replace(unpacker, "call", calling(unpacker))
    inspection = import_module("nvrtc_kernels.runtime.arrays.inspection")
    replace(inspection, "describe", described)
    replace(inspection, "read_back", lambda name, x, stream: x.numpy())
    layers = import_module("nvrtc_kernels.interop.torch.held_weights")
    replace(layers, "runs_on", lambda device: device.type == "cpu")
    replace(import_module(f"{BACKEND}.suitability"), "target_of", lambda device: HOPPER)
    replace(import_module(f"{BACKEND}.building"), "get_kernels", lambda units: ())
    replace(
        import_module("nvrtc_kernels.interop.torch.attention"), "attention_call", attention_call
    )
