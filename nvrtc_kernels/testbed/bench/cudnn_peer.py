"""cuDNN's fused attention, through its Python front end."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import cudnn
import torch

from nvrtc_kernels.core.scaled import Scaled

# Our headers come with CUDA 12's runtime, which PyTorch loads beside its own.
os.environ.setdefault(
    "CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{torch.version.cuda.split('.')[0]}"
)

_TYPES = {
    torch.float16: cudnn.data_type.HALF,
    torch.bfloat16: cudnn.data_type.BFLOAT16,
    torch.float32: cudnn.data_type.FLOAT,
    torch.float8_e4m3fn: cudnn.data_type.FP8_E4M3,
}
# A race of small calls has hundreds of sets of inputs, and planning takes milliseconds.
_attention_plans: dict[Any, tuple[Any, list[Any]]] = {}


def cudnn_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    align: str = "top_left",
    window: tuple[int | None, int | None] = (None, None),
    seq_len_q: Any = None,
    seq_len_kv: Any = None,
    bias: Any = None,
    return_stats: bool = False,
) -> Callable[[], Any]:
    """Plans the call that `nk.attention` would make. Give both lengths, as int32, or neither."""
    arrays = {"q": q, "k": k, "v": v} | ({} if bias is None else {"bias": bias})
    if seq_len_q is not None:
        arrays["seq_len_q"] = seq_len_q.view(-1, 1, 1, 1)
        arrays["seq_len_kv"] = seq_len_kv.view(-1, 1, 1, 1)
    results = [q.new_empty(*q.shape[:3], v.shape[-1])]
    if return_stats:
        results.append(q.new_empty(*q.shape[:3], 1, dtype=torch.float32))
    forms = [(name, x.shape, x.stride(), x.dtype) for name, x in arrays.items()]
    if (key := (*forms, scale, causal, align, window, return_stats)) not in _attention_plans:
        graph, (left, right) = _new_graph(q), window
        inputs = {name: graph.tensor_like(array) for name, array in arrays.items()}
        outputs = graph.sdpa(
            **inputs,
            attn_scale=q.shape[-1] ** -0.5 if scale is None else scale,
            use_padding_mask=seq_len_q is not None,
            diagonal_alignment=getattr(cudnn.diagonal_alignment, align.upper()),
            diagonal_band_left_bound=None if left is None else left + 1,  # it counts the diagonal
            diagonal_band_right_bound=0 if causal else right,
            generate_stats=return_stats,
        )
        _plan(graph, outputs, results)
        _attention_plans[key] = graph, [*inputs.values(), *outputs]
    graph, tensors = _attention_plans[key]
    execute = _bind(graph, dict(zip(tensors, [*arrays.values(), *results], strict=False)))

    def run() -> Any:
        execute()
        return (results[0], results[1][..., 0]) if return_stats else results[0]

    return run


def cudnn_training(
    do: Any, q: Any, k: Any, v: Any, *, causal: bool, dropout: float
) -> Callable[[], tuple[Any, ...]]:
    """Plans a forward and a backward call, which give dq, dk and dv."""
    o, stats = torch.empty_like(do), q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    gradients = [torch.empty_like(each) for each in (q, k, v)]
    seed, offset = (q.new_zeros(1, 1, 1, 1, dtype=torch.int64) for _ in range(2))

    def plan(
        method: str, results: list[Any], arrays: dict[str, Any], **options: Any
    ) -> Callable[[], None]:
        graph = _new_graph(q)
        inputs = {name: graph.tensor_like(array) for name, array in arrays.items()}
        buffers = {inputs[name]: array for name, array in arrays.items()}
        if dropout:
            state = {graph.tensor_like(each): each for each in (seed, offset)}
            buffers |= state
            options["dropout"] = dropout, *state
        options |= {
            "attn_scale": q.shape[-1] ** -0.5,
            "diagonal_band_right_bound": 0 if causal else None,
        }
        return _build(graph, buffers, getattr(graph, method)(**inputs, **options), results)

    operands = {"q": q, "k": k, "v": v}
    forward = plan("sdpa", [o, stats], operands, generate_stats=True)
    backward = plan("sdpa_backward", gradients, operands | {"o": o, "dO": do, "stats": stats})

    def run() -> tuple[Any, ...]:
        forward()
        backward()
        return tuple(gradients)

    return run


def cudnn_fp8_attention(q: Scaled, k: Scaled, v: Scaled, *, causal: bool) -> Callable[[], Any]:
    """On Hopper its result is FP8. It is returned as it is, with V's scale."""
    graph = _new_graph(q.data)
    scalars = {"descale_q": q.scale, "descale_k": k.scale, "descale_v": v.scale}
    scalars |= {"scale_s": q.scale.new_tensor(256), "descale_s": q.scale.new_tensor(1 / 256)}
    scalars["scale_o"] = 1 / v.scale
    arrays = {"q": q.data, "k": k.data, "v": v.data}
    arrays |= {name: value.view(1, 1, 1, 1) for name, value in scalars.items()}
    inputs = {name: graph.tensor_like(array) for name, array in arrays.items()}
    o, _, *amaxes = graph.sdpa_fp8(
        **inputs,
        attn_scale=q.data.shape[-1] ** -0.5,
        generate_stats=False,
        **({"right_bound": 0} if causal else {}),
    )
    results = [torch.empty_like(q.data), *(q.scale.new_empty(1, 1, 1, 1) for _ in amaxes)]
    execute = _build(graph, {inputs[name]: x for name, x in arrays.items()}, [o, *amaxes], results)

    def run() -> Any:
        execute()
        return results[0]

    return run


def _new_graph(operand: Any) -> Any:
    return cudnn.pygraph(
        io_data_type=_TYPES[operand.dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=_handle(),
    )


def _build(
    graph: Any, buffers: dict[Any, Any], outputs: Sequence[Any], results: Sequence[Any]
) -> Callable[[], None]:
    _plan(graph, outputs, results)
    return _bind(graph, buffers | dict(zip(outputs, results, strict=False)))


def _plan(graph: Any, outputs: Sequence[Any], results: Sequence[Any]) -> None:
    for output, result in zip(outputs, results, strict=False):
        output.set_output(True).set_dim(list(result.shape)).set_stride(list(result.stride()))
        output.set_data_type(_TYPES[result.dtype])
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])


def _bind(graph: Any, buffers: dict[Any, Any]) -> Callable[[], None]:
    workspace = torch.empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8, device="cuda")

    def execute() -> None:
        cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(buffers, workspace, handle=_handle())

    return execute


@cache
def _handle() -> Any:
    return cudnn.create_handle()
