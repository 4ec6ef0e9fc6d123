"""How Q, K and V reach a kernel: by TMA, by TMA a page at a time, or row by row by cp.async."""

from math import gcd

from nvrtc_kernels.core.extents import ceil_div
from nvrtc_kernels.core.params import INT, LONG, TENSOR_MAP, UINT, ParamType, pointer_to
from nvrtc_kernels.core.program import Argument, Program, tma_can_read
from nvrtc_kernels.core.tensor import ALIGNMENT, Tensor
from nvrtc_kernels.ops.arch.sm90 import slab_map
from nvrtc_kernels.ops.attention.forward.kernel import AttentionKernel, KvLoad
from nvrtc_kernels.ops.attention.options import LONGEST_SEQUENCE
from nvrtc_kernels.ops.attention.passes.transpose_v import add_transposed_v
from nvrtc_kernels.ops.attention.tiling import Tiling
from nvrtc_kernels.ops.copy.lowering import add_repack
from nvrtc_kernels.ops.quantize.lowering import add_dequantized

# TMA must start a staged tile's columns on 16 bytes, and dropout draws for 16 keys at a time.
_ALIGNED_KEYS = 16
_WORD_BYTES = 4


def load_params(kernel: AttentionKernel) -> dict[str, ParamType]:
    fields = {"q": kernel.query_params["q"], "kv": TENSOR_MAP.array(2), "key_alignment": INT}
    if kernel.operands.kv_load is KvLoad.CP_ASYNC:
        fields["kv"] = pointer_to("const char").array(2)
        fields |= {"kv_strides": LONG.array(8), "row_bytes": INT.array(2)}
        fields |= {"kv_alignment": INT, "pages": UINT}
    fields |= kernel.query_params
    if kernel.operands.is_paged:
        fields |= {"page_table": pointer_to("const int"), "table_strides": LONG.array(2)}
        fields |= {"page_size": INT, "page_reciprocal": UINT, "page_shift": INT}
    return fields | ({"run_keys": INT} if kernel.operands.kv_load is KvLoad.PAGED_TMA else {})


def load_arguments(
    program: Program, kernel: AttentionKernel, tiling: Tiling, is_invariant: bool
) -> dict[str, Argument]:
    operands, problem, keys = kernel.operands, tiling.problem, tiling.keys
    if not problem.seq_kv or not problem.batch:  # nothing is loaded
        return dict.fromkeys(load_params(kernel))

    def readable(name: str) -> Tensor:
        tensor, dtype = problem.views[name], operands.dtype if name == "q" else operands.stored
        if problem.page_size and name != "q":  # a pool is read where it lies
            return tensor.broadcast_to(tensor.shape)
        if tensor.dtype is not dtype:
            grid = problem.scales.get(name) if problem.mx else None
            tensor = add_dequantized(program, tensor, grid, dtype)
        tensor = tensor if tma_can_read(tensor) else add_repack(program, tensor)
        return tensor.broadcast_to((problem.batch, *tensor.shape[1:]))

    q, k = readable("q"), readable("k")
    if operands.is_fp8:
        v = add_transposed_v(program, problem, keys)
    else:
        v = k if operands.is_latent else readable("v")
    run = gcd(problem.page_size or 0, keys & -keys)  # lies within one page, and divides the tile
    alignment = _ALIGNED_KEYS if kernel.has_tma or operands.functors.has_dropout else 1
    if kernel.has_tma and (is_invariant or operands.kv_load is KvLoad.PAGED_TMA):
        alignment = keys & -keys if is_invariant else run
    arguments = kernel.query_arguments(q, tiling) | {"key_alignment": alignment, "run_keys": run}
    if problem.page_size:
        arguments |= _page_arguments(problem.tensors["page_table"], problem.page_size)
    if operands.kv_load is KvLoad.CP_ASYNC:
        return arguments | {
            "kv": [k, v],
            "kv_strides": k.byte_strides + v.byte_strides,
            "row_bytes": tuple(x.shape[3] * x.dtype.size for x in (k, v)),
            "kv_alignment": min(_alignment(x, kernel) for x in (k, v)),
            "pages": k.shape[0],
        }
    rows = run if problem.page_size else keys
    # A latent row of 1,152 bytes would waste part of L2's longer fetches.
    is_streamed = kernel.reads_keys_once and not operands.is_latent
    boxes = (k, rows), (v, operands.head_dim_v if operands.is_fp8 else rows)
    return arguments | {"kv": [slab_map(x, (n,), is_streamed) for x, n in boxes]}


def _page_arguments(table: Tensor, size: int) -> dict[str, Argument]:
    """A key's page is found by a multiplication and a shift, which is exact for every key."""
    shift = (size - 1).bit_length()
    return {
        "page_table": table,
        "table_strides": table.strides,
        "page_size": size,
        "page_reciprocal": ceil_div(LONGEST_SEQUENCE << shift, size),
        "page_shift": shift,
    }


def _alignment(x: Tensor, kernel: AttentionKernel) -> int:
    """The bytes that one copy can take from a row."""
    row_bytes = x.shape[3] * x.dtype.size
    if tma_can_read(x) and not (kernel.is_decode and row_bytes % ALIGNMENT):
        return ALIGNMENT
    steps = row_bytes, *x.byte_strides[:3]
    has_words = x.aligned and x.strides[3] == 1 and not any(n % _WORD_BYTES for n in steps)
    return _WORD_BYTES if has_words else 1
