"""FP8 GEMM against cuBLASLt, and MXFP8 against cuBLAS in bf16, since it has none on Hopper."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from nvrtc_kernels.core.scaled import Scaled
from nvrtc_kernels.ops.gemm.api import gemm
from nvrtc_kernels.ops.quantize.api import dequantize, quantize
from nvrtc_kernels.testbed.bench.race import Call, Entrants, Peer, normal, race
from nvrtc_kernels.testbed.bench.results import Row


def _cublas(x: Any, w: Any, out: Any) -> Call:
    options = {"out_dtype": out.dtype, "use_fast_accum": False, "out": out}
    return partial(torch._scaled_mm, x.data, w.data, x.scale, w.scale, **options)


def per_tensor() -> Iterator[Row]:
    for side in (2048, 4096, 8192):
        yield race_fp8(side, side, side)
    for m in (4096, 16):
        yield race_fp8(m, 28672, 4096)


def blockwise(peer: Peer = _cublas) -> Iterator[Row]:
    for n in (4096, 28672):
        yield race_fp8(4096, n, 4096, blocks=True, peer=peer)


def mx() -> Iterator[Row]:
    yield race_mx(8192, 8192, 8192)
    yield race_mx(16, 28672, 4096)
    yield race_mx(16, 28672, 4096, only_weights=True)


def race_fp8(m: int, n: int, k: int, *, blocks: bool = False, peer: Peer = _cublas) -> Row:
    def make_entrants() -> Entrants:
        x = quantize(normal(m, k), block=(1, 128) if blocks else None)
        w = quantize(normal(n, k), block=(128, 128) if blocks else None).mT
        if blocks:  # cuBLASLt takes these only column-major
            x = Scaled(x.data, x.scale.mT.contiguous().mT, x.block)
        ours, theirs = normal(m, n), normal(m, n)
        return Entrants(lambda: gemm(x, w, out=ours), peer(x, w, theirs), (x.data, w.data))

    return race(f"{m}x{n}x{k}", 2 * m * n * k, make_entrants)


def race_mx(m: int, n: int, k: int, *, only_weights: bool = False) -> Row:
    def make_entrants() -> Entrants:
        x, w = (quantize(normal(rows, k), block=(1, 32), layout="128x4") for rows in (m, n))
        wide_x, wide_w = dequantize(x), dequantize(w)
        ours, theirs = normal(m, n), normal(m, n)
        return Entrants(
            lambda: gemm(wide_x if only_weights else x, w.mT, out=ours),
            lambda: torch.mm(wide_x, wide_w.mT, out=theirs),
            (x.data, w.data),
        )

    case = f"{m}x{n}x{k}" + ", bf16 activations" * only_weights
    return race(case, 2 * m * n * k, make_entrants)
