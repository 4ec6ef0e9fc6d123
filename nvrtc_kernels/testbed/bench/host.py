"""What a call costs the host, on a problem so small that the GPU never holds it up."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from nvrtc_kernels.ops.gemm.api import gemm
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.plans.launch import DeviceLaunch
from nvrtc_kernels.plans.plan import Plan
from nvrtc_kernels.runtime.commands import KernelCommand
from nvrtc_kernels.testbed.bench.race import Call, paired_row
from nvrtc_kernels.testbed.bench.results import Row

_SIDE = 64
_CALLS = 300  # fewer than the driver's launch queue holds
_ROUNDS = 40


def call() -> Iterator[Row]:
    a, b = _operands()
    yield _race_hosts(f"nk.gemm, {_SIDE}^3", lambda: gemm(a, b), lambda: torch.mm(a, b))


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


def _seconds(side: Call) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(_CALLS):
        side()
    return (time.perf_counter() - started) / _CALLS
