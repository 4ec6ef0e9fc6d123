"""The GEMMs on which the cost model is fitted, and the files that hold their timings."""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import nvrtc_kernels as nk
from nvrtc_kernels.core.targets import HOPPER, Target
from nvrtc_kernels.ops.gemm.heuristic import Heuristic
from nvrtc_kernels.ops.gemm.kernel import GemmKernel
from nvrtc_kernels.ops.gemm.selection import heuristic_for

# As each card's driver reports them. A card's timings are in <name>.csv.gz.
CARDS = {"h100": HOPPER, "h200": replace(HOPPER, memory_rate=4.81e6, l2_bytes=60 * 2**20)}

# The spec's fields for each kind of GEMM, and how many of 99 cases are of that kind.
KINDS: dict[str, tuple[dict[str, Any], int]] = {
    "bf16": ({}, 40),
    "row-b": ({"layout_b": "row"}, 10),
    "col-a": ({"layout_a": "col", "layout_b": "row"}, 7),
    "gelu": ({"epilogue": "gelu(acc + bias)", "inputs": {"bias": "bf16[n]"}}, 6),
    "swiglu": ({"epilogue": "silu(acc0) * acc1"}, 7),
    "fp8": ({"dtype": "e4m3", "scale_a": "tensor", "scale_b": "tensor"}, 8),
    "blockwise": ({"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128"}, 4),
    "int8": ({"dtype": "int8"}, 2),
    "tf32": ({"dtype": "fp32", "precision": "tf32"}, 2),
    "fp64": ({"dtype": "fp64"}, 1),
    "batched": ({}, 4),
    "grouped": ({}, 3),
    "portable": ({}, 3),
}
_HIDDEN_SIZES = (768, 1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 7168, 8192)
_EXPANSIONS = (0.25, 1, 1.5, 2.6875, 3, 3.5, 4, 7)
_MOST_FLOPS = 5e11
_SLOWER = {"fp64": 16, "tf32": 2, "swiglu": 2, "portable": 2}  # than bf16


class Case(NamedTuple):
    kind: str
    m: int
    n: int
    k: int
    batch: int

    @property
    def spec(self) -> Any:
        if self.kind == "grouped":
            return nk.GroupedGemmSpec(self.m, self.n, self.k, groups=self.batch)
        return nk.GemmSpec(self.m, self.n, self.k, batch=self.batch, **KINDS[self.kind][0])

    @property
    def config(self) -> nk.GemmConfig:
        return nk.GemmConfig(family="portable" if self.kind == "portable" else None)

    def heuristic(self, target: Target) -> Heuristic:
        spec = self.spec
        return heuristic_for(spec, self.config, spec._typical_shape, target)


@cache
def columns_of(kernel: GemmKernel) -> tuple[int, ...]:
    return *kernel.tile[:2], *kernel.cluster, kernel.joined, int(kernel.operands.swaps_at_launch)


def layers(seed: int) -> Iterator[Case]:
    """Shapes like those of transformers' layers, without end."""
    rng = random.Random(seed)

    def between(least: float, most: float) -> int:
        return round(2 ** rng.uniform(least, most))

    while True:
        (kind,) = rng.choices(list(KINDS), [share for _, share in KINDS.values()])
        hidden = rng.choice(_HIDDEN_SIZES)
        n, k = rng.sample([hidden, int(hidden * rng.choice(_EXPANSIONS)) // 64 * 64], 2)
        # The choice is hardest at a few hundred rows.
        m, batch = between(5, 10.5) if rng.random() < 0.35 else between(0, 13), 1
        if kind == "col-a":  # a weight's gradient
            m, n, k = n // 16 * 8, k // 16 * 8, 8 * between(5, 11)
        elif kind == "batched":
            m, n, k, batch = 8 * between(2, 7), 8 * between(2, 7), 8 * between(2, 7), between(1, 8)
        elif kind == "grouped":
            batch = rng.choice((8, 32, 64))
            m, n, k = batch * between(1, 9), min(n, 4096), min(k, 4096)
        repeats = batch if kind == "batched" else _SLOWER.get(kind, 1)
        if 2 * m * n * k * repeats < _MOST_FLOPS:
            yield Case(kind, m, n, k, batch)
