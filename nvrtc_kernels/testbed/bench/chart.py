"""Draws a report: a bar for each group's mean, and a dot for each of its cases."""

import io
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.testbed.bench.groups import GROUPS
from nvrtc_kernels.testbed.bench.results import Race, Report

# Each kind of file, and the field that would make two drawings of one report differ.
_DATES = {".svg": "Date", ".png": "Creation Time", ".pdf": "CreationDate"}
_AHEAD, _BEHIND, _INK = "#4c9f70", "#d98c4a", "#24292f"
_STYLE = {"svg.hashsalt": "0", "svg.fonttype": "none", "text.parse_math": False, "font.size": 9}
_TICKS = (0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 10, 30, 100, 300, 1000)


def require_drawable(path: Path) -> None:
    """Before the run, which is long."""
    if path.suffix.lower() not in _DATES or not path.parent.is_dir():
        raise SpecError(
            f"--plot is {path}. Give an .svg, .png or .pdf file, in a folder that exists."
        )
    if find_spec("matplotlib") is None:
        raise UnsupportedError("A chart needs matplotlib. Install nvrtc-kernels' bench extra.")


def draw(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Groups whose peer is only a yardstick are drawn if there is nothing else.
    rivals = {n: race for n, race in report.groups.items() if n not in GROUPS or GROUPS[n].is_rival}
    races, suffix, image = rivals or dict(report.groups), path.suffix.lower(), io.BytesIO()
    with rc_context(_STYLE):
        panels = _panels(races)
        heights = [1 + len(each) for each in panels.values()]
        figure = Figure(
            figsize=(8.6, 0.4 + sum(0.3 + 0.19 * x for x in heights)), layout="constrained"
        )
        grid = figure.add_gridspec(len(panels), height_ratios=heights)
        for place, (title, own) in enumerate(panels.items()):
            axes = figure.add_subplot(grid[place])
            axes.set_title(title, loc="left", fontsize="medium", weight="bold")
            _draw_races(axes, own)
        where = report.machine.get("gpu", "this machine")
        caption = f"The peer's time over ours, on {where}. Bars are means, and dots cases."
        figure.supxlabel(caption, fontsize="medium")
        figure.savefig(image, format=suffix[1:], dpi=150, metadata={_DATES[suffix]: None})
    try:
        path.write_bytes(image.getvalue())
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}. Give another file for --plot.") from None


def _panels(races: dict[str, Race]) -> dict[str, dict[str, Race]]:
    panels: dict[str, dict[str, Race]] = {"Kernels": {}, "Whole models": {}, "Host time": {}}
    for name, race in races.items():
        title = "Host time" if "host" in name else "Whole models" if "model" in name else "Kernels"
        panels[title][name] = race
    return {title: own for title, own in panels.items() if own}


def _draw_races(axes: Any, races: dict[str, Race]) -> None:
    for place, race in enumerate(races.values()):
        axes.barh(place, race.mean - 1, 0.7, left=1, color=_AHEAD if race.mean >= 1 else _BEHIND)
        ratios = [row.ratio for row in race.rows]
        axes.plot(ratios, [place] * len(ratios), ".", color=_INK, markersize=3, alpha=0.6)
        beside = axes.get_yaxis_transform()
        axes.text(1.01, place, f"{race.mean:.2f}", transform=beside, va="center", weight="bold")
    ratios = [1, *(row.ratio for race in races.values() for row in race.rows)]
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    axes.minorticks_off()
    axes.set_xlim(min(ratios) / 1.05, max(ratios) * 1.05)
    axes.set_yticks(range(len(races)), [f"{name}, vs {x.peer}" for name, x in races.items()])
    axes.set_ylim(len(races) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
