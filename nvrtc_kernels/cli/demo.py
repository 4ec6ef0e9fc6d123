"""`demo`: the whole pipeline on one problem."""

import time
from typing import Annotated, Any

import numpy as np
import typer

from nvrtc_kernels.cli.gpu import usable_device
from nvrtc_kernels.cli.output import JsonFlag, finish, print_json, say
from nvrtc_kernels.core.errors import NoDeviceError
from nvrtc_kernels.core.spec import config_table
from nvrtc_kernels.jit.stats import stats
from nvrtc_kernels.ops.gemm.config import GemmConfig
from nvrtc_kernels.ops.gemm.spec import GemmSpec
from nvrtc_kernels.plans.build import build_variant
from nvrtc_kernels.plans.candidates import candidates, target_or_default
from nvrtc_kernels.plans.plan import Plan
from nvrtc_kernels.testbed.check import check
from nvrtc_kernels.testbed.staging import Staged
from nvrtc_kernels.testbed.timing import time_launches

_SIDE = 4096
_SPEC = GemmSpec(_SIDE, _SIDE, _SIDE)


def demo(
    with_source: Annotated[bool, typer.Option("--source", help="Print the CUDA C++ too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Generate, compile, cache, launch and check one GEMM. With no GPU, stop before the launch."""
    report: dict[str, Any] = {}

    def step(label: str, text: str, **facts: Any) -> None:
        report.update(facts)
        if not as_json:
            say(text, label=label)

    target = target_or_default(None)
    config: GemmConfig = candidates(_SPEC, target.name)[0]
    step("Spec", _written(_SPEC, _SPEC._table()), spec=_SPEC._table())
    step("Config", _written(config, config_table(config)), config=config_table(config))

    compiles, started = stats().compiles, time.perf_counter()
    kernel = build_variant(_SPEC._variants(target, config)[0], _SPEC, target, config)
    seconds, cached = time.perf_counter() - started, stats().compiles == compiles
    lines = kernel.source.splitlines()
    source = f", {len(lines)} lines of CUDA C++, which --source prints"
    if with_source:
        source = "\n" + "".join(f"\n    {line}".rstrip(" ") for line in lines) + "\n"
        report["source"] = kernel.source
    step("Source", kernel.name + source, kernel=kernel.name)
    nvrtc = "{}.{}".format(*kernel.nvrtc_version)
    how = "found in the cache" if cached else f"compiled by NVRTC {nvrtc}"
    step(
        "Build",
        f"{seconds:.3f} s, {how}: {len(kernel.cubin):,} bytes for {kernel.target}, "
        f"{kernel.registers} registers, {kernel.spill_bytes} bytes spilled",
        build_seconds=seconds,
        from_cache=cached,
    )
    step("Cache", str(kernel.path or "not writable"), path=kernel.path)

    try:
        device = usable_device()
    except NoDeviceError as error:
        step("Launch", f"Nothing was launched. {error}", launched=False, reason=str(error))
    else:
        step("Launch", device.name, launched=True, gpu=device.name)
        checked = check(_SPEC, config)
        step("Check", str(checked).replace("\n", "\n" + " " * 10), passed=checked.passed)
        sample = next(_SPEC._samples(np.random.default_rng(0)))
        (seconds,) = time_launches([Staged(sample, device).bind(Plan(_SPEC, config))], device)
        tflops = 2 * _SIDE**3 / seconds / 1e12
        step("Speed", f"{seconds * 1e6:.1f} us, {tflops:.0f} TFLOP/s", tflops=tflops)
    if as_json:
        print_json(report)
    finish(report.get("passed", True))


def _written(value: object, fields: dict[str, Any]) -> str:
    """As a user would write it, with only these fields."""
    return f"{type(value).__name__}({', '.join(f'{k}={v!r}' for k, v in fields.items())})"
