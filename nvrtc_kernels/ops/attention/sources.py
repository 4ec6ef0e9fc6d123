"""How Q, K and V reach a kernel: by TMA, by TMA a page at a time, or gathered row by row."""

from dataclasses import replace
from typing import TYPE_CHECKING

from nvrtc_kernels.core.params import INT, LONG, TENSOR_MAP, UINT, ParamType, pointer_to
from nvrtc_kernels.core.program import Argument, Program, TensorMap, tma_can_read
from nvrtc_kernels.core.spec import Tensors
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.attention.operands import Scales
from nvrtc_kernels.ops.attention.planning import Tiling
from nvrtc_kernels.ops.attention.values import add_transposed_values
from nvrtc_kernels.ops.copy.lowering import add_repack
from nvrtc_kernels.ops.hopper import MMA_ROWS, SLAB_ROW_BYTES
from nvrtc_kernels.ops.quantize.lowering import add_dequantized

if TYPE_CHECKING:
    from nvrtc_kernels.ops.attention.kernel import AttentionKernel, Operands

LEAST_BOXED_PAGE = 8  # the rows of one swizzle pattern
_STAGED_KEYS = 16  # a staged tile's columns must start on 16 bytes


def source_params(operands: "Operands") -> dict[str, ParamType]:
    fields = {"q": TENSOR_MAP, "kv": TENSOR_MAP.array(2), "key_alignment": INT}
    if operands.source == "gathered":
        fields["kv"] = pointer_to("const char").array(2)
        fields |= {"kv_strides": LONG.array(6), "row_bytes": INT.array(2)}
    if operands.family == "portable":
        fields |= {"q": pointer_to("const char"), "q_strides": LONG.array(3), "query_bytes": INT}
    if operands.is_paged:
        fields |= {"page_table": pointer_to("const int"), "table_strides": LONG.array(2)}
        fields |= {"page_shift": INT, "pages": UINT}
    return fields


def source_arguments(
    program: Program, tensors: Tensors, scales: Scales, kernel: "AttentionKernel", tiling: Tiling
) -> dict[str, Argument]:
    operands, problem, keys = kernel.operands, tiling.problem, kernel.tile[1]
    if not problem.seq_kv or not problem.batch:  # nothing is loaded
        return dict.fromkeys(source_params(operands))

    def readable(name: str) -> Tensor:
        tensor, dtype = tensors[name], operands.dtype if name == "q" else operands.stored
        if tensor.dtype is not dtype:
            tensor = add_dequantized(
                program, tensor, scales.grids.get(name) if scales.mx else None, dtype
            )
        tensor = tensor if tma_can_read(tensor) else add_repack(program, tensor)
        is_pool = problem.page_size and name != "q"
        return tensor.broadcast_to(tensor.shape if is_pool else (problem.batch, *tensor.shape[1:]))

    q, k = readable("q"), readable("k")
    v = add_transposed_values(program, tensors, problem, keys) if operands.is_fp8 else readable("v")
    arguments: dict[str, Argument] = {"key_alignment": _STAGED_KEYS}
    if operands.family == "portable":
        arguments |= {"q": q, "q_strides": q.byte_strides[:3], "key_alignment": 1}
        arguments["query_bytes"] = q.shape[3] * q.dtype.size
    elif operands.is_planned:
        arguments["q"] = tensor_map(q.permuted((0, 2, 1, 3)), (tiling.box_queries, tiling.group))
    else:
        arguments["q"] = tensor_map(q, (MMA_ROWS,))
    if problem.page_size:
        table = tensors["page_table"]
        arguments |= {"page_table": table, "table_strides": table.strides, "pages": k.shape[0]}
        arguments["page_shift"] = problem.page_size.bit_length() - 1
    if operands.source == "gathered":
        arguments |= {"kv": [k, v], "kv_strides": k.byte_strides[:3] + v.byte_strides[:3]}
        return arguments | {"row_bytes": tuple(x.shape[3] * x.dtype.size for x in (k, v))}
    if problem.page_size:  # a box lies within one page, and divides the tile
        keys = arguments["key_alignment"] = min(problem.page_size, keys & -keys)
    value_rows = operands.width_v if operands.is_fp8 else keys
    maps = tensor_map(k, (keys,)), tensor_map(v, (value_rows,))
    return arguments | {"kv": [replace(x, is_streamed=kernel.reads_keys_once) for x in maps]}


def tensor_map(tensor: Tensor, rows: Shape) -> TensorMap:
    return TensorMap(tensor, (*rows, SLAB_ROW_BYTES // tensor.dtype.size))
