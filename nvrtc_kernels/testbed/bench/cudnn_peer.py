"""cuDNN's fused attention, through its Python front end."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import cudnn
import torch

# Our headers come with CUDA 12's runtime, which PyTorch loads beside its own.
os.environ.setdefault(
    "CUDNN_FRONTEND_CUDART_LIB_NAME", f"libcudart.so.{torch.version.cuda.split('.')[0]}"
)

_TYPES = {
    torch.float16: cudnn.data_type.HALF,
    torch.bfloat16: cudnn.data_type.BFLOAT16,
    torch.float32: cudnn.data_type.FLOAT,
}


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
    graph = cudnn.pygraph(
        io_data_type=_TYPES[q.dtype],
        intermediate_data_type=cudnn.data_type.FLOAT,
        compute_data_type=cudnn.data_type.FLOAT,
        handle=_handle(),
    )
    arrays = {"q": q, "k": k, "v": v} | ({} if bias is None else {"bias": bias})
    if seq_len_q is not None:
        arrays |= {
            "seq_len_q": seq_len_q.view(-1, 1, 1, 1),
            "seq_len_kv": seq_len_kv.view(-1, 1, 1, 1),
        }
    inputs = {name: graph.tensor_like(array) for name, array in arrays.items()}
    left, right = window
    outputs = graph.sdpa(
        **inputs,
        attn_scale=q.shape[-1] ** -0.5 if scale is None else scale,
        use_padding_mask=seq_len_q is not None,
        diagonal_alignment=getattr(cudnn.diagonal_alignment, align.upper()),
        diagonal_band_left_bound=None if left is None else left + 1,  # it counts the diagonal
        diagonal_band_right_bound=0 if causal else right,
        generate_stats=return_stats,
    )
    results = [q.new_empty(*q.shape[:3], v.shape[-1])]
    if return_stats:
        results.append(q.new_empty(*q.shape[:3], 1, dtype=torch.float32))
    buffers = {inputs[name]: array for name, array in arrays.items()}
    for output, result in zip(outputs, results, strict=False):
        output.set_output(True).set_dim(list(result.shape)).set_stride(list(result.stride()))
        output.set_data_type(_TYPES[result.dtype])
        buffers[output] = result
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = q.new_empty(max(graph.get_workspace_size(), 1), dtype=torch.uint8)

    def run() -> Any:
        cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(buffers, workspace, handle=_handle())
        return (results[0], results[1][..., 0]) if return_stats else results[0]

    return run


@cache
def _handle() -> Any:
    return cudnn.create_handle()
