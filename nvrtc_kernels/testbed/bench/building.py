"""Build times, beside a yardstick that scales with the machine: compiling cute/tensor.hpp."""

import time
from collections.abc import Callable, Iterator
from statistics import median

from nvrtc_kernels.core.spec import Spec
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.jit.cache import get_kernel
from nvrtc_kernels.jit.compiler import compile_unit
from nvrtc_kernels.jit.render import render, unit_of
from nvrtc_kernels.ops.attention.spec import AttentionSpec
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.testbed.bench.results import Row

_YARDSTICK = '#include <cute/tensor.hpp>\nextern "C" __global__ void yardstick() {}\n'
_SPECS: dict[str, Spec] = {
    "GEMM": GemmSpec(4096, 4096, 4096),
    "attention": AttentionSpec(128, causal=True),
    "attention (head size 256)": AttentionSpec(256),
}


def cold_and_cached() -> Iterator[Row]:
    for name, spec in _SPECS.items():
        yield from _rows(name, spec)


def _rows(name: str, spec: Spec) -> Iterator[Row]:
    variant = spec._variants(HOPPER, None)[0]
    empty = unit_of("yardstick", _YARDSTICK, HOPPER.name)
    yardstick = _warm_seconds(lambda: compile_unit(empty), 1)
    cold = _warm_seconds(lambda: compile_unit(render(variant, HOPPER.name)), 1)
    yield Row(f"a cold {name} kernel", cold, yardstick, yardstick / cold)
    cached = _warm_seconds(lambda: get_kernel(render(variant, HOPPER.name)), 21)
    yield Row(f"a cached {name} kernel", cached, yardstick, yardstick / cached)


def _warm_seconds(work: Callable[[], object], repeats: int) -> float:
    """Leaves out the first run, which also loads NVRTC and reads files from the disk."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times[1:])
