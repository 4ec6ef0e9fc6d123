"""What a benchmark reports, and how a saved report is read back."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from nvrtc_kernels.core.errors import SpecError

FORMAT_VERSION = 1

_MOST_BYTES = 2**22
_LEAST, _MOST = 1e-12, 1e12  # of a time or a ratio


@dataclass(frozen=True)
class Row:
    case: str
    seconds: float
    peer_seconds: float
    ratio: float  # the peer's time over ours, so more is better
    flops: float = 0
    correct: bool = True


@dataclass(frozen=True)
class Race:
    """One group's rows."""

    peer: str
    rows: Sequence[Row]

    @property
    def mean(self) -> float:
        return geometric_mean(row.ratio for row in self.rows)

    @property
    def worst(self) -> float:
        return min(row.ratio for row in self.rows)


@dataclass(frozen=True)
class Report:
    machine: Mapping[str, str]
    groups: Mapping[str, Race]

    def as_json(self) -> dict[str, Any]:
        groups = {
            name: {"mean": race.mean, "worst": race.worst, **asdict(race)}
            for name, race in self.groups.items()
        }
        return {"format": FORMAT_VERSION, "machine": self.machine, "groups": groups}


def paired_row(
    case: str, pairs: Sequence[tuple[float, float]], flops: float = 0, correct: bool = True
) -> Row:
    """From our time and the peer's, round by round."""
    ours, peer = (median(side) for side in zip(*pairs, strict=True))
    return Row(case, ours, peer, median(b / a for a, b in pairs), flops, correct)


def read_report(path: Path) -> Report:
    remedy = "Give a file that holds the output of `bench --json`."
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}. {remedy}") from None
    if len(content) > _MOST_BYTES:
        raise SpecError(f"{path} is over 4 MiB. {remedy}")
    try:
        saved = json.loads(content)
        if (version := saved["format"]) == FORMAT_VERSION:
            machine = {key: str(value) for key, value in saved["machine"].items()}
            return Report(machine, {name: _race(x) for name, x in saved["groups"].items()})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise SpecError(f"{path} is not a report ({error!r:.200}). {remedy}") from None
    raise SpecError(
        f"{path} has format {version!r:.20}, and this release reads {FORMAT_VERSION}. Upgrade."
    )


def _race(saved: dict[str, Any]) -> Race:
    rows = [Row(**row) for row in saved["rows"]]
    if not rows:
        raise ValueError("a group has no rows")
    for row in rows:
        is_sound = all(_LEAST < x < _MOST for x in (row.seconds, row.peer_seconds, row.ratio))
        is_sound &= isinstance(row.case, str) and isinstance(row.correct, bool)
        if not (is_sound and 0 <= row.flops < _MOST**2):
            raise ValueError(f"{row.case} has a value that no run gives")
    return Race(str(saved["peer"]), rows)
