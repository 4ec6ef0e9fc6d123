"""`bench`: races our kernels against their peers."""

from dataclasses import asdict
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Annotated, Any

import typer

from nvrtc_kernels.cli.gpu import usable_device
from nvrtc_kernels.cli.output import JsonFlag, finish, print_json, say
from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.fields import parse_choice
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.testbed.bench.groups import GROUPS
from nvrtc_kernels.testbed.bench.results import Row

GroupNames = Annotated[
    list[str] | None, typer.Argument(help=f"Any of {', '.join(GROUPS)}. By default, all.")
]


def bench(groups: GroupNames = None, as_json: JsonFlag = False) -> None:
    """Race the peer on the same GPU. A ratio is the peer's time over ours, so more is better."""
    names = [parse_choice(name, "The group", list(GROUPS)) for name in groups or GROUPS]
    report: dict[str, Any] = {"nvrtc": toolchain.versions()["nvrtc"]}
    if modules := {module for name in names for module in GROUPS[name].needs}:
        report |= _gpu_and_peers(modules)
    if not as_json:
        say(", ".join(f"{key} {value}" for key, value in report.items()))
    report["groups"] = {name: _run_group(name, quiet=as_json) for name in names}
    if as_json:
        print_json(report)
    finish(all(row["correct"] for group in report["groups"].values() for row in group["rows"]))


def _gpu_and_peers(modules: set[str]) -> dict[str, Any]:
    device = usable_device()
    remedy = "Install nvrtc-kernels with its bench extra, and PyTorch for CUDA."
    if missing := sorted(module for module in modules if find_spec(module) is None):
        raise UnsupportedError(f"The peers need the module {' and '.join(missing)}. {remedy}")
    import torch

    if not torch.cuda.is_available():
        raise UnsupportedError(f"PyTorch {torch.__version__} cannot use this GPU. {remedy}")
    cudnn = torch.backends.cudnn.version()
    release = f"{cudnn // 10_000}.{cudnn // 100 % 100}"
    return {"gpu": device.name, "torch": torch.__version__, "cudnn": release}


def _run_group(name: str, quiet: bool) -> dict[str, Any]:
    group, rows = GROUPS[name], []
    if not quiet:
        say(f"\n{f'{name}, against {group.peer}':<48}{'ours':>13}{'peer':>13}{'ratio':>9}")
    for row in group.run():
        rows.append(row)
        if not quiet:
            say(_format(row))
    ratios = [row.ratio for row in rows]
    mean, worst = geometric_mean(ratios), min(ratios)
    if len(rows) > 1 and group.needs and not quiet:
        say(f"  geometric mean {mean:.3f}, worst {worst:.3f}")
    return {"peer": group.peer, "mean": mean, "worst": worst, "rows": list(map(asdict, rows))}


def _format(row: Row) -> str:
    times = (row.seconds, row.peer_seconds)
    columns = "".join(f"{t * 1e6:10.1f} us" if t < 1e-2 else f"{t * 1e3:10.1f} ms" for t in times)
    rate = f"{row.flops / row.seconds / 1e12:7.0f} TFLOP/s" if row.flops else ""
    verdict = "" if row.correct else "\n  Failed: the result differs from the peer's."
    return f"  {row.case:<46}{columns}{row.ratio:9.3f}{rate}{verdict}"
