"""GEMMs against the open libraries quack and DeepGEMM, each in its default config."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from nvrtc_kernels.ops.gemm.api import gemm
from nvrtc_kernels.testbed.bench import fused_gemm, scaled_gemm
from nvrtc_kernels.testbed.bench.gemm import LARGE_SHAPES
from nvrtc_kernels.testbed.bench.race import Call, Entrants, normal, race
from nvrtc_kernels.testbed.bench.results import Row


def large() -> Iterator[Row]:
    def make_entrants(m: int, n: int, k: int) -> Entrants:
        x, w, ours, theirs = normal(m, k), normal(n, k).mT, normal(m, n), normal(m, n)
        return Entrants(partial(gemm, x, w, out=ours), _quack("gemm", x, w, out=theirs), (x, w))

    for m, n, k in LARGE_SHAPES:
        yield race(f"{m}x{n}x{k} bf16", 2 * m * n * k, partial(make_entrants, m, n, k))


def gelu() -> Iterator[Row]:
    def peer(x: Any, w: Any, bias: Any, out: Any) -> Call:
        return _activated(x, w, bias=bias, activation="gelu_tanh_approx", postact_out=out)

    return fused_gemm.gelu(peer)


def swiglu() -> Iterator[Row]:
    """quack takes the two weights with their rows interleaved."""

    def make_entrants() -> Entrants:
        x, w = normal(m, k), normal(2 * n, k).mT
        ours = partial(gemm, x, (w[:, 0::2], w[:, 1::2]), epilogue="silu(acc0) * acc1")
        return Entrants(ours, _activated(x, w, activation="swiglu"), (x, w))

    m, n, k = fused_gemm.SWIGLU_SHAPE
    yield race(f"{m}x{n}x{k}", 4 * m * n * k, make_entrants)


def grouped() -> Iterator[Row]:
    def peer(x: Any, w: Any, offsets: Any) -> Call:
        return _quack("gemm", x, w, cu_seqlens_m=torch.nn.functional.pad(offsets, (1, 0)))

    return fused_gemm.grouped(peer)


def blockwise() -> Iterator[Row]:
    import deep_gemm

    def multiply(x: Any, w: Any, out: Any) -> Any:
        weights = w.data.mT, w.scale.mT
        deep_gemm.fp8_gemm_nt((x.data, x.scale), weights, out, compiled_dims="nk")
        return out

    return scaled_gemm.blockwise(partial(partial, multiply))


def _quack(name: str, *operands: Any, **options: Any) -> Call:
    from quack import gemm_interface

    return partial(getattr(gemm_interface, name), *operands, tuned=False, **options)


def _activated(x: Any, w: Any, **options: Any) -> Call:
    call = _quack("gemm_act", x, w, store_preact=False, **options)
    return lambda: call()[1]
