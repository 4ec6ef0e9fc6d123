"""Epilogues, paired weights and groups, against the best that PyTorch has for each."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from nvrtc_kernels.ops.gemm.api import gemm, grouped_gemm
from nvrtc_kernels.testbed.bench.race import Call, Entrants, Peer, normal, race
from nvrtc_kernels.testbed.bench.results import Row

SWIGLU_SHAPE = 4096, 14336, 4096

_PYTORCHS_GROUPS = partial(partial, torch._grouped_mm)


def _cublas_gelu(x: Any, w: Any, bias: Any, out: Any) -> Call:
    return partial(torch._addmm_activation, bias, x, w, use_gelu=True, out=out)


def gelu(peer: Peer = _cublas_gelu) -> Iterator[Row]:
    for m, n, k in ((4096, 4096, 4096), (4096, 28672, 4096), (8192, 4096, 1024)):
        yield race(f"{m}x{n}x{k}", 2 * m * n * k, partial(_bias_and_gelu, m, n, k, peer))


def swiglu() -> Iterator[Row]:
    m, n, k = SWIGLU_SHAPE
    yield race(f"{m}x{n}x{k}", 4 * m * n * k, partial(_gated, m, n, k))


def interleaved() -> Iterator[Row]:
    for m, n, k in ((1, 14336, 4096), (64, 2880, 2880), (4096, 14336, 4096)):
        yield race(f"{m}x{n}x{k}", 4 * m * n * k, partial(_interleaved, m, n, k))


def grouped(peer: Peer = _PYTORCHS_GROUPS) -> Iterator[Row]:
    groups, m, n, k = 32, 512, 2048, 4096
    rng = np.random.default_rng(0)
    uneven = rng.multinomial(groups * m, rng.dirichlet(np.full(groups, 2)))
    for case, sizes in (("even", [m] * groups), ("uneven", uneven.tolist())):
        entrants = partial(_experts, sizes, n, k, peer)
        yield race(f"{groups} x {m}x{n}x{k}, {case}", 2 * groups * m * n * k, entrants)


def _bias_and_gelu(m: int, n: int, k: int, peer: Peer) -> Entrants:
    """cuBLASLt's GELU is the tanh form."""
    x, w, bias, ours, theirs = normal(m, k), normal(n, k), normal(n), normal(m, n), normal(m, n)
    return Entrants(
        lambda: gemm(x, w.mT, epilogue="gelu_tanh(acc + bias)", inputs={"bias": bias}, out=ours),
        peer(x, w.mT, bias, theirs),
        (x, w),
    )


def _gated(m: int, n: int, k: int) -> Entrants:
    x, gate, up = normal(m, k), normal(n, k), normal(n, k)
    return Entrants(
        lambda: gemm(x, (gate.mT, up.mT), epilogue="silu(acc0) * acc1"),
        lambda: torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT),
        (x, gate, up),
    )


def _interleaved(m: int, n: int, k: int) -> Entrants:
    x, w = normal(m, k), normal(k, 2 * n)

    def peer() -> torch.Tensor:
        both = x @ w
        return torch.nn.functional.silu(both[:, 0::2]) * both[:, 1::2]

    pair = w[:, 0::2], w[:, 1::2]
    return Entrants(lambda: gemm(x, pair, epilogue="silu(acc0) * acc1"), peer, (x, w))


def _experts(sizes: list[int], n: int, k: int, peer: Peer) -> Entrants:
    x, w = normal(sum(sizes), k), normal(len(sizes), n, k)
    offsets = torch.tensor(sizes, device="cuda").cumsum(0).int()
    return Entrants(lambda: grouped_gemm(x, w.mT, offsets), peer(x, w.mT, offsets), (x, w))
