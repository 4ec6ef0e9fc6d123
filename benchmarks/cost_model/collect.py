"""Times the launches that the cost model chooses among, on this card. It needs PyTorch.

python benchmarks/cost_model/collect.py benchmarks/cost_model/h100.csv.gz
"""

import argparse
import csv
import gzip
import random
from contextlib import ExitStack
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import torch
from cases import KINDS, Case, columns_of, layers

from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.program import Program
from nvrtc_kernels.core.tensor import Tensor
from nvrtc_kernels.ops.gemm.heuristic import Choice
from nvrtc_kernels.ops.gemm.lowering import add_gemm
from nvrtc_kernels.plans.build import build_variants
from nvrtc_kernels.runtime.arrays.plain import PLAIN
from nvrtc_kernels.runtime.device import Device, get_device
from nvrtc_kernels.runtime.executable import Executable
from nvrtc_kernels.runtime.streams import new_stream
from nvrtc_kernels.runtime.timing import captured, time_in_turn
from nvrtc_kernels.testbed.bench import gemm as bench

_HEADER = (
    "kind listed m n k batch tile_m tile_n cluster_m cluster_n cluster_k turned splits microseconds"
)
_FAVOURITES, _OUTSIDERS = 30, 15  # launches: the model's best, and a draw from its next hundred
_REPLAY_MICROSECONDS, _REPLAYS = 220, 3
_POOL_BYTES = 2**31


class Pool:
    """Random values, handed out in rotation, so that no call finds its operands in L2."""

    def __init__(self, dtype: Any) -> None:
        values = torch.randn(_POOL_BYTES // dtype.itemsize, dtype=torch.bfloat16, device="cuda")
        if dtype is torch.int8:
            values = (32 * values).clip(-127, 127)
        self._memory, self._used = values.to(dtype), 0

    def take(self, size: int) -> int:
        start = self._used if self._used + size <= _POOL_BYTES else 0
        self._used = start + round_up(size, 1024)
        return self._memory.data_ptr() + start


class Timer:
    def __init__(self, device: Device, stream: int) -> None:
        self._device, self._stream = device, stream
        self._pools = {name: Pool(torch.bfloat16) for name in ("out", "scratch")}
        for case in (Case(kind, None, None, None, None) for kind in KINDS):
            variants = case.spec._variants(device.target, case.config)
            kernels = build_variants(variants, case.spec, device.target, None)
            for kernel, variant in zip(kernels, variants, strict=True):
                device.load(kernel, variant)

    def microseconds(self, case: Case, choices: list[Choice]) -> list[float]:
        spec, target = case.spec, self._device.target
        tensors, options = spec._typical_call()
        problem = spec._problem(tensors, options)
        shares = np.random.default_rng(0).gamma(8, size=case.batch).cumsum()
        offsets = torch.tensor(np.rint(shares / shares[-1] * case.m), device="cuda").int()
        pools = [None if x.buffer == "offsets" else self._pool(x) for x in tensors.values()]
        sizes, scratch = [x.span[1] for x in tensors.values()], self._pools["scratch"].take(0)
        torch.cuda.synchronize()

        def call_of(choice: Choice) -> Any:
            add_gemm(program := Program(), problem, spec._formula, choice, target)
            run = Executable.of(program, self._device, list(tensors), PLAIN).run
            pairs = list(zip(pools, sizes, strict=True))
            return lambda: run(
                [x.take(n) if x else offsets.data_ptr() for x, n in pairs], self._stream, scratch
            )

        calls = [call_of(each) for each in choices]
        once = time_in_turn(self._stream, calls[:1] * 3)[-1] * 1e6
        count = max(2, min(24, round(_REPLAY_MICROSECONDS / once)))
        with ExitStack() as graphs:
            replays = [graphs.enter_context(captured(self._stream, [x] * count)) for x in calls]
            seconds = time_in_turn(self._stream, replays * (1 + _REPLAYS))[len(calls) :]
        return [median(seconds[i :: len(calls)]) / count * 1e6 for i in range(len(calls))]

    def _pool(self, tensor: Tensor) -> Pool:
        name = "out" if tensor.buffer == "out" else tensor.dtype.long_name
        if name not in self._pools:
            self._pools[name] = Pool(getattr(torch, name))
        return self._pools[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--cases", type=int, default=1100, help="beside those that bench lists")
    given, rng = parser.parse_args(), random.Random(0)
    shapes = *bench.LARGE_SHAPES, *bench.SMALL_SHAPES, *bench.HARD_SHAPES, *bench.swept_shapes()
    cases = dict.fromkeys(islice(layers(seed=23), given.cases), 0)
    cases |= {Case("bf16", *shape, 1): 1 for shape in shapes}
    with gzip.open(given.path, "wt") as file, get_device(0) as device, new_stream() as stream:
        timer, rows = Timer(device, stream), csv.writer(file)
        rows.writerow(_HEADER.split())
        for case, is_listed in cases.items():
            ranked = case.heuristic(device.target).rank(case.spec._typical_shape)
            rest = ranked[_FAVOURITES:][:100]
            choices = ranked[:_FAVOURITES] + rng.sample(rest, min(_OUTSIDERS, len(rest)))
            for each, time in zip(choices, timer.microseconds(case, choices), strict=True):
                launch = *columns_of(each.kernel), each.splits
                rows.writerow([case.kind, is_listed, *case[1:], *launch, f"{time:.4g}"])


if __name__ == "__main__":
    main()
