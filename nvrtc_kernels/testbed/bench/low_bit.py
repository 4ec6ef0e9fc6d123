"""Weights of 4 and 8 bits against cuBLAS on the same values in bf16, and against Humming."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from nvrtc_kernels.ops.gemm.api import gemm
from nvrtc_kernels.ops.quantize.api import dequantize, quantize
from nvrtc_kernels.ops.weights.api import quantize_weights
from nvrtc_kernels.testbed.bench.race import Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row

WEIGHTS = ((28672, 4096), (4096, 14336), (6144, 4096))  # N x K, as in Llama-3-8B
_FOUR_BITS, _EIGHT_BITS = ("int4", "mxfp4"), ("int8", "e4m3")
_SIDE = 8192


def few_rows() -> Iterator[Row]:
    return _races(_FOUR_BITS, (1, 16))


def more_rows() -> Iterator[Row]:
    return _races(_FOUR_BITS, (64, 256, 4096))


def eight_bits() -> Iterator[Row]:
    return _races(_EIGHT_BITS, (1, 16))


def against_humming() -> Iterator[Row]:
    for m, (n, k) in product((1, 16, 64, 256, 4096), WEIGHTS):
        yield race(f"{m}x{n}x{k} int4", 2 * m * n * k, partial(_with_humming, m, n, k))


def quantizing() -> Iterator[Row]:
    """`clone` moves four bytes for each of our three, so 1.33 is the same bandwidth."""
    kinds: dict[str, Any] = {"per row": {"per": "row"}, "1x128": {"block": (1, 128)}}
    for case, options in (kinds | {"MXFP8": {"block": (1, 32)}}).items():
        yield race(f"{_SIDE}x{_SIDE}, {case}", 0, partial(_with_clone, options))


def race_low_bit(name: str, m: int, n: int, k: int) -> Row:
    def make_entrants() -> Entrants:
        x, ours, theirs = normal(m, k), normal(m, n), normal(m, n)
        w: Any = (
            partial(quantize, per="row")
            if name == "e4m3"
            else partial(quantize_weights, format=name)
        )(normal(n, k))
        b, wide = w.mT, dequantize(w).mT
        return Entrants(
            lambda: gemm(x, b, out=ours),
            lambda: torch.mm(x, wide, out=theirs),
            (x, w.data if name == "e4m3" else w._bytes),
        )

    return race(f"{m}x{n}x{k} {name}", 2 * m * n * k, make_entrants)


def _races(names: Sequence[str], counts: Sequence[int]) -> Iterator[Row]:
    return (race_low_bit(name, m, *shape) for m, name, shape in product(counts, names, WEIGHTS))


def _with_humming(m: int, n: int, k: int) -> Entrants:
    from humming.layer import HummingLayer

    x, ours, theirs = normal(m, k), normal(m, n), normal(m, n)
    w = quantize_weights(normal(n, k), "int4")
    b, stored = w.mT, w.unpack()
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized", "type": "int"}
    sizes = {"num_bits": 4, "strategy": "group", "group_size": 128}
    layer = HummingLayer(n, k, scheme | sizes, torch_dtype=x.dtype).cuda()
    layer.load_from_tensors({"weight_packed": stored["data"], "weight_scale": stored["scale"]})
    layer.transform()
    layer(x, theirs)  # compiles
    return Entrants(lambda: gemm(x, b, out=ours), lambda: layer(x, theirs), (x, w._bytes))


def _with_clone(options: dict[str, Any]) -> Entrants:
    x, copy = normal(2, _SIDE, _SIDE)
    scaled = quantize(x, **options)
    scale = scaled.scale.float().repeat_interleave(_SIDE // scaled.scale.shape[1], 1)
    expected = (x / scale).to(scaled.data.dtype).view(torch.int8)
    return Entrants(
        lambda: quantize(x, **options, out=scaled).data.view(torch.int8),
        lambda: copy.copy_(x),
        (x,),
        expected=lambda: expected,
        row_error=0,
    )
