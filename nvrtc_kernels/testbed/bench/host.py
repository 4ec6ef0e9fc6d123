"""What a call costs the host, on a problem so small that the GPU never holds it up."""

import gc
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import nvrtc_kernels.interop.torch as nkt
from nvrtc_kernels.deploy.precompile import precompile
from nvrtc_kernels.ops.attention.api import attention
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.gemm.api import gemm
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.plans.launch import DeviceLaunch
from nvrtc_kernels.plans.plan import Plan
from nvrtc_kernels.runtime.commands import KernelCommand
from nvrtc_kernels.testbed.bench.race import Call, normal
from nvrtc_kernels.testbed.bench.results import Row, paired_row

_SIDE = 64
_CALLS = 300  # fewer than the driver's launch queue holds
_ROUNDS = 40
_NEW_SIZES, _CALLS_AT_ONCE = 4096, 64


def call() -> Iterator[Row]:
    a, b = _operands()
    yield _race_hosts(f"nk.gemm, {_SIDE}^3", lambda: gemm(a, b), lambda: torch.mm(a, b))


def other_calls() -> Iterator[Row]:
    """As a layer makes them when it decodes: on parameters, with gradients off."""
    x, layer = normal(1, 1, _SIDE), torch.nn.Linear(_SIDE, _SIDE).cuda().bfloat16()
    weight, bias, (q, k, v) = layer.weight, layer.bias, normal(3, 1, 8, 128, 64)
    theirs = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)
    races = {
        "nkt.linear": (partial(nkt.linear, x, weight, bias), partial(F.linear, x, weight, bias)),
        "nk.attention": (partial(attention, q, k, v, causal=True), theirs),
        "the attention drop-in": (
            partial(nkt.scaled_dot_product_attention, q, k, v, is_causal=True),
            theirs,
        ),
    }
    for case, sides in races.items():
        with torch.no_grad():
            row = _race_hosts(case, *sides)
        yield row


def new_shapes() -> Iterator[Row]:
    """The mean over calls that each have a size which neither side has seen. Kernels are built."""
    x, w = normal(_NEW_SIZES, 1024), normal(1024, 1024).T
    counts = 1 + np.random.default_rng(0).permutation(_NEW_SIZES)
    precompile([GemmSpec(), AttentionSpec(128)])
    yield _race_once("a new M", gemm, torch.mm, [(x[:m], w) for m in counts])

    def flash(q: Any, k: Any, v: Any) -> Any:
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    q, cache = normal(1, 32, 1, 128), normal(2, 8 * (_NEW_SIZES + 256) * 128)
    steps = [
        (q, *cache[:, : 8 * n * 128].view(2, 1, 8, n, 128)) for n in range(256, 256 + _NEW_SIZES)
    ]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        row = _race_once("a new key length", attention, flash, steps)
    yield row


def bound_launch() -> Iterator[Row]:
    launch = Plan(GemmSpec(_SIDE, _SIDE, _SIDE)).bind(*_operands())
    assert isinstance(launch, DeviceLaunch)
    (command,) = launch._commands(launch._place()[0], scratch=0)
    assert isinstance(command, KernelCommand)
    yield _race_hosts(f"a bound GEMM, {_SIDE}^3", launch, command.bare_launch())


def _operands() -> tuple[Any, Any]:
    a, weights = (torch.randn(_SIDE, _SIDE, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    return a, weights.T


def _race_hosts(case: str, ours: Call, peer: Call) -> Row:
    rounds = [[_seconds(side) for side in (ours, peer, peer, ours)] for _ in range(1 + _ROUNDS)]
    return paired_row(case, [((a + d) / 2, (b + c) / 2) for a, b, c, d in rounds[1:]])


def _race_once(case: str, ours: Any, peer: Any, calls: list[tuple[Any, ...]]) -> Row:
    totals, (first, *calls, last) = [0.0, 0.0], calls
    for side in (ours, peer):  # which loads its library
        side(*first)
        side(*last)
    gc.collect()  # or making these operands would set off a full collection, in either side's time
    for start in range(0, len(calls), _CALLS_AT_ONCE):
        for i, side in enumerate((ours, peer)):
            torch.cuda.synchronize()
            started = time.perf_counter()
            for operands in calls[start : start + _CALLS_AT_ONCE]:
                side(*operands)
            totals[i] += time.perf_counter() - started
    return paired_row(case, [(totals[0] / len(calls), totals[1] / len(calls))])


def _seconds(side: Call) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(_CALLS):
        side()
    return (time.perf_counter() - started) / _CALLS
