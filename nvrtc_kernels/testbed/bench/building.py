"""Build times, beside a yardstick that scales with the machine: compiling cute/tensor.hpp."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.render import render, unit_of
from nvrtc_kernels.ops.attention.backward.spec import AttentionBackwardSpec
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.testbed.bench.results import Row

_YARDSTICK = '#include <cute/tensor.hpp>\nextern "C" __global__ void yardstick() {}\n'
_SPECS: list[Spec] = [GemmSpec(), AttentionSpec(128, causal=True), AttentionSpec(256)]
_SPECS += [AttentionBackwardSpec(128, causal=True), AttentionBackwardSpec(256)]


def cold_and_cached() -> Iterator[Row]:
    """Each default kernel, less the small helpers."""
    empty = unit_of("yardstick", _YARDSTICK, HOPPER.name)
    yardstick = _warm_seconds(partial(compile_unit, empty), 3)
    for spec in _SPECS:
        for variant in (each for each in spec._variants(HOPPER, None) if "_sm90_" in each.name):
            cold = _warm_seconds(partial(compile_unit, render(variant, HOPPER.name)), 1)
            yield Row(variant.name.removeprefix("nk_"), cold, yardstick, yardstick / cold)
    cached = _warm_seconds(lambda: get_kernel(render(variant, HOPPER.name)), 21)
    yield Row("a cached kernel", cached, yardstick, yardstick / cached)


def _warm_seconds(work: Callable[[], object], repeats: int) -> float:
    """Leaves out the first run, which also loads NVRTC and reads files from the disk."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times[1:])
