"""`attention` and `attention_varlen`, which autograd and torch.compile can follow."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.attention_eager import UsualAttention, takes_usual_path
from nvrtc_kernels.interop.torch.attention_operators import OPTIONS, forward
from nvrtc_kernels.interop.torch.eager import autocast, is_plain_eager
from nvrtc_kernels.interop.torch.shortcuts import Shortcuts
from nvrtc_kernels.ops.attention import api
from nvrtc_kernels.ops.attention.options import AttentionOptions, VarlenOptions, attention_call
from nvrtc_kernels.runtime.arrays.pytorch import USUAL_TYPES

_MOST_SEED = 2**62
_shortcuts = Shortcuts(api.dispatcher)


def attention(q: Any, k: Any, v: Any, **options: Unpack[AttentionOptions]) -> Any:
    """`nk.attention` as an operator, with gradients. It has no `return_amax`, `out` or `config`.

    Unless `seed` is given, dropout draws one from PyTorch's generator.
    """
    if not is_dynamo_compiling():
        tensors = [q, k, v]
        others: list[Any] = []
        for name, value in options.items():
            if type(value) in USUAL_TYPES:
                tensors.append(value)
                others.append(name)
            else:
                others.append((name, value))
        if (o := _shortcuts.take(tensors, key := tuple(others))) is not None:
            return o
        if _is_one_launch((q, k, v), options):
            return _shortcuts.call(attention_call(q, k, v, None, options), tensors, key)
    return _attend([q, k, v], [None, None], options)


def attention_varlen(
    q: Any,
    k: Any,
    v: Any,
    offsets_q: Tensor,
    offsets_kv: Tensor | None = None,
    **options: Unpack[VarlenOptions],
) -> Any:
    """`nk.attention_varlen`, likewise."""
    operands = q, k, v, offsets_q, offsets_kv
    if not is_dynamo_compiling() and _is_one_launch(operands, options):
        return api.attention_varlen(*operands, **options)
    return _attend([q, k, v], [offsets_q, offsets_kv], options)


def _is_one_launch(operands: tuple[Any, ...], options: Mapping[str, Any]) -> bool:
    """Whether a call needs nothing of PyTorch: no dispatcher, gradient, cast or random seed."""
    values = [*operands, *OPTIONS.values(options)]
    if not is_plain_eager(*values) or options.get("dropout") or schema.needs_gradient(values):
        return False
    return not _needs_cast(operands[:3])


def _needs_cast(qkv: Any) -> bool:
    """Operands in 16 bits are taken as they are, even under autocast."""
    is_wide = any(isinstance(x, Tensor) and x.dtype is torch.float32 for x in qkv)
    return is_wide and (is_dynamo_compiling() or _is_any_autocast_enabled())


def _attend(qkv: list[Any], offsets: list[Tensor | None], options: Mapping[str, Any]) -> Any:
    qkv = [autocast(x) for x in qkv] if _needs_cast(qkv) else qkv
    if options.get("dropout") and options.get("seed") is None:
        # An ordinary random operation, so graphs, checkpointing and vmap all know what to do.
        like = qkv[0].data if isinstance(qkv[0], Scaled) else qkv[0]
        seed = torch.randint_like(like.new_empty(2, dtype=torch.int64), _MOST_SEED)
        options = {**options, "seed": seed}
    if not is_dynamo_compiling() and takes_usual_path(qkv, offsets, options):
        o, stats = UsualAttention.apply(*qkv, offsets, options)
        return (o, stats) if options.get("return_stats") else o

    operands, scaled = schema.flatten_scaled(qkv)
    arguments = (operands, *offsets, *scaled, *OPTIONS.flatten(options))
    tensors = schema.tensors_in(arguments)
    schema.refuse_unfit("attention", tensors)
    dtypes = [*[x.dtype for x in operands], options.get("out_dtype") or torch.float32]
    is_served = options.get("page_table") is not None or any(x.itemsize == 1 for x in dtypes)
    if is_served and schema.needs_gradient(tensors):
        raise UnsupportedError(
            "An argument of attention requires a gradient, but pages and FP8 have no backward "
            "pass. Call it under torch.no_grad(), or train on dense fp16 or bf16 tensors."
        )
    o, stats = forward(*arguments)
    return (o, stats) if options.get("return_stats") else o
