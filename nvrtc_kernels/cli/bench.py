"""`bench`: races our kernels against their peers."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from nvrtc_kernels.cli.gpu import usable_device
from nvrtc_kernels.cli.output import JsonFlag, finish, print_json, say
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.fields import parse_choice
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.testbed.bench import chart
from nvrtc_kernels.testbed.bench.groups import GROUPS, Group, with_open_peers
from nvrtc_kernels.testbed.bench.results import Race, Report, Row, read_report

GroupNames = Annotated[
    list[str] | None, typer.Argument(help=f"Any of {', '.join(GROUPS)}. By default, all.")
]


def bench(
    groups: GroupNames = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a chart: .svg, .png or .pdf.")] = None,
    results: Annotated[
        Path | None, typer.Option(help="A report saved from --json, in place of a run.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Race the peer on the same GPU. A ratio is the peer's time over ours, so more is better."""
    saved = read_report(results) if results else None
    known = list(saved.groups if saved else GROUPS)
    if not known:
        raise SpecError(f"{results} holds no groups. Give another report.")
    names = with_open_peers([parse_choice(x, "The group", known) for x in groups or known], known)
    if plot:
        chart.require_drawable(plot)
    machine = saved.machine if saved else _describe_machine(names)
    if not as_json:
        say(", ".join(f"{key} {value}" for key, value in machine.items()))
    races = {}
    for name in names:
        source = saved.groups[name] if saved else GROUPS[name]
        if isinstance(source, Group) and source.lacks_its_peer:
            print(f"Skipped {name}: {source.peer} is not installed.", file=sys.stderr)
            continue
        rows = source.rows if isinstance(source, Race) else source.run()
        races[name] = Race(source.peer, list(rows)) if as_json else _show(name, source.peer, rows)
    report = Report(machine, races)
    if as_json:
        print_json(report.as_json())
    if plot:
        chart.draw(report, plot)
    finish(all(row.correct for race in races.values() for row in race.rows))


def _describe_machine(names: list[str]) -> dict[str, str]:
    modules = {module for name in names for module in GROUPS[name].needs}
    return {"nvrtc": toolchain.versions()["nvrtc"], **(_gpu_and_peers(modules) if modules else {})}


def _gpu_and_peers(modules: set[str]) -> dict[str, str]:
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


def _show(name: str, peer: str, rows: Iterable[Row]) -> Race:
    """Each row as it comes."""
    say(f"\n{f'{name}, against {peer}':<48}{'ours':>13}{'peer':>13}{'ratio':>9}")
    shown = []
    for row in rows:
        say(_format(row))
        shown.append(row)
    race = Race(peer, shown)
    if len(shown) > 1 and shown[0].flops:
        say(f"  geometric mean {race.mean:.3f}, worst {race.worst:.3f}")
    return race


def _format(row: Row) -> str:
    times = (row.seconds, row.peer_seconds)
    columns = "".join(f"{t * 1e6:10.1f} us" if t < 1e-2 else f"{t * 1e3:10.1f} ms" for t in times)
    rate = f"{row.flops / row.seconds / 1e12:7.0f} TFLOP/s" if row.flops else ""
    verdict = "" if row.correct else "\n  Failed: the result differs from the peer's."
    return f"  {row.case:<46}{columns}{row.ratio:9.3f}{rate}{verdict}"
