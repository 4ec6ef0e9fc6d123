"""FP8 attention against cuDNN's, and MXFP8 against cuDNN in bf16, since it has none on Hopper."""

from collections.abc import Iterator
from itertools import product

from nvrtc_kernels.core.fields import PRECISIONS
from nvrtc_kernels.core.tensor import Shape
from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.ops.quantize.api import dequantize, quantize
from nvrtc_kernels.testbed.bench.cudnn_peer import cudnn_attention, cudnn_fp8_attention
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row

_SHAPE = (2, 16, 8192, 128)
_FP8_ROW_ERROR = 2**-3  # e4m3's epsilon, since the weights are rounded to it


def per_tensor() -> Iterator[Row]:
    for precision, causal in product(PRECISIONS, (False, True)):
        yield race_fp8(_SHAPE, causal, precision)


def mx() -> Iterator[Row]:
    for causal in (False, True):
        yield race_mx(_SHAPE, causal)


def race_fp8(shape: Shape, causal: bool, precision: str) -> Row:
    def make_entrants() -> Entrants:
        q, k, v = (quantize(normal(*shape)) for _ in "qkv")
        out = normal(*shape)
        return Entrants(
            lambda: attention(q, k, v, causal=causal, precision=precision, out=out),
            cudnn_fp8_attention(q, k, v, causal=causal),
            [each.data for each in (q, k, v)],
            # The peer's own result is too coarse to judge ours by.
            lambda: cudnn_attention(dequantize(q), dequantize(k), dequantize(v), causal=causal)(),
            _FP8_ROW_ERROR,
        )

    return race(f"{_case(shape, causal)}, {precision} sum", _flops(shape, causal), make_entrants)


def race_mx(shape: Shape, causal: bool) -> Row:
    def make_entrants() -> Entrants:
        blocks = ((1, 32), (1, 32), (32, 1))
        q, k, v = (quantize(normal(*shape), block=block, layout="128x4") for block in blocks)
        out = normal(*shape)
        return Entrants(
            lambda: attention(q, k, v, causal=causal, out=out),
            cudnn_attention(dequantize(q), dequantize(k), dequantize(v), causal=causal),
            [each.data for each in (q, k, v)],
        )

    return race(_case(shape, causal), _flops(shape, causal), make_entrants)


def _case(shape: Shape, causal: bool) -> str:
    return "{0},{1}/{1},{2},{3}".format(*shape) + ", causal" * causal


def _flops(shape: Shape, causal: bool) -> float:
    batch, heads, length, head_dim = shape
    return 4 * batch * heads * length**2 * head_dim / (2 if causal else 1)
