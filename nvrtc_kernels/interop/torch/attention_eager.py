"""The usual call of eager training, in which only q, k and v need gradients.

Passing the options through an operator's schema would take more host time than both launches.
"""

from collections.abc import Mapping
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._C import is_grad_enabled

from nvrtc_kernels.interop.torch import schema
from nvrtc_kernels.interop.torch.attention_operators import OPTIONS, forward, gradient_rule
from nvrtc_kernels.interop.torch.autograd import Place
from nvrtc_kernels.interop.torch.eager import is_plain_eager
from nvrtc_kernels.ops.attention import api
from nvrtc_kernels.ops.attention.backward import api as backward_api

_DTYPES = torch.float16, torch.bfloat16
_PLACES: list[Place] = [("operands", i) for i in range(3)]


def takes_usual_path(qkv: list[Any], offsets: list[Any], options: Mapping[str, Any]) -> bool:
    others = OPTIONS.values(options)
    if not is_plain_eager(*qkv, *offsets, *others) or schema.needs_gradient(others):
        return False
    is_served = options.get("page_table") is not None or options.get("out_dtype") is not None
    return not is_served and all(isinstance(x, Tensor) and x.dtype in _DTYPES for x in qkv)


class UsualAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, offsets: list[Any], options: Any) -> Any:
        ctx.offsets, ctx.options = offsets, {**options, "return_stats": True}
        if options.get("inputs"):  # the caller may go on to change their dict
            ctx.options["inputs"] = dict(options["inputs"])
        if offsets[0] is None:
            o, stats = api.attention(q, k, v, **ctx.options)
        else:
            o, stats = api.attention_varlen(q, k, v, *offsets, **ctx.options)
        ctx.set_materialize_grads(False)
        # The rest are saved only so that autograd notices if they are written to.
        ctx.save_for_backward(
            q, k, v, o, stats, *schema.tensors_in(offsets + OPTIONS.values(options))
        )
        return o, stats

    @staticmethod
    def backward(ctx: Any, d_o: Tensor | None, d_stats: Tensor | None) -> tuple[Any, ...]:
        (q, k, v, o, stats), needs = ctx.saved_tensors[:5], ctx.needs_input_grad[:3]
        offsets, options = ctx.offsets, ctx.options
        if d_o is None or is_grad_enabled() or not is_plain_eager(d_o, d_stats):
            operands, scaled = schema.flatten_scaled([q, k, v])
            arguments = (operands, *offsets, *scaled, *OPTIONS.flatten(options))
            named = dict(zip(forward.names, arguments, strict=True))
            wanted = list(compress(_PLACES, needs))
            by_place = gradient_rule(named, (o, stats), (d_o, d_stats), wanted)
            return *map(by_place.get, _PLACES), None, None
        options = options | {"dstats": d_stats, "wrt": ",".join(compress("qkv", needs))}
        if offsets[0] is None:
            found = backward_api.attention_backward(d_o, q, k, v, o, stats, **options)
        else:
            found = backward_api.attention_varlen_backward(
                d_o, q, k, v, o, stats, *offsets, **options
            )
        gradients = iter(found)
        return *(next(gradients) if need else None for need in needs), None, None
