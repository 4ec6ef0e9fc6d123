"""How Q, K and V reach a kernel: by TMA, by TMA a page at a time, or row by row by cp.async."""

from nvrtc_kernels.core.params import INT, LONG, TENSOR_MAP, UINT, ParamType, pointer_to
from nvrtc_kernels.core.program import Argument, Program, tma_can_read
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.arch.sm90 import slab_map
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel, KvLoad
from nvrtc_kernels.ops.attention.passes.transpose_v import add_transposed_v
from nvrtc_kernels.ops.attention.tiling import Tiling
from nvrtc_kernels.ops.copy.lowering import add_repack
from nvrtc_kernels.ops.quantize.lowering import add_dequantized

# TMA must start a staged tile's columns on 16 bytes, and dropout draws for 16 keys at a time.
_ALIGNED_KEYS = 16


def load_params(kernel: AttentionKernel) -> dict[str, ParamType]:
    fields = {"q": kernel.query_params["q"], "kv": TENSOR_MAP.array(2), "key_alignment": INT}
    if kernel.operands.kv_load is KvLoad.CP_ASYNC:
        fields["kv"] = pointer_to("const char").array(2)
        fields |= {"kv_strides": LONG.array(6), "row_bytes": INT.array(2)}
    fields |= kernel.query_params
    if kernel.operands.is_paged:
        fields |= {"page_table": pointer_to("const int"), "table_strides": LONG.array(2)}
        fields |= {"page_shift": INT, "pages": UINT}
    return fields


def load_arguments(
    program: Program, kernel: AttentionKernel, tiling: Tiling
) -> dict[str, Argument]:
    operands, problem, keys = kernel.operands, tiling.problem, tiling.keys
    if not problem.seq_kv or not problem.batch:  # nothing is loaded
        return dict.fromkeys(load_params(kernel))

    def readable(name: str) -> Tensor:
        tensor, dtype = problem.views[name], operands.dtype if name == "q" else operands.stored
        if tensor.dtype is not dtype:
            grid = problem.scales.get(name) if problem.mx else None
            tensor = add_dequantized(program, tensor, grid, dtype)
        tensor = tensor if tma_can_read(tensor) else add_repack(program, tensor)
        is_pool = problem.page_size and name != "q"
        return tensor.broadcast_to(tensor.shape if is_pool else (problem.batch, *tensor.shape[1:]))

    q, k = readable("q"), readable("k")
    v = add_transposed_v(program, problem, keys) if operands.is_fp8 else readable("v")
    arguments = kernel.query_arguments(q, tiling)
    arguments["key_alignment"] = (
        _ALIGNED_KEYS if kernel.has_tma or operands.functors.has_dropout else 1
    )
    if problem.page_size:
        table = problem.tensors["page_table"]
        arguments |= {"page_table": table, "table_strides": table.strides, "pages": k.shape[0]}
        arguments["page_shift"] = problem.page_size.bit_length() - 1
    if operands.kv_load is KvLoad.CP_ASYNC:
        arguments |= {"kv": [k, v], "kv_strides": k.byte_strides[:3] + v.byte_strides[:3]}
        return arguments | {"row_bytes": tuple(x.shape[3] * x.dtype.size for x in (k, v))}
    if problem.page_size:  # a box lies within one page, and divides the tile
        keys = arguments["key_alignment"] = min(problem.page_size, keys & -keys)
    boxes = (k, keys), (v, operands.head_dim_v if operands.is_fp8 else keys)
    return arguments | {"kv": [slab_map(x, (rows,), kernel.reads_keys_once) for x, rows in boxes]}
