"""The families of kernels: which serves a target, and what all their configs share."""

from dataclasses import dataclass
from typing import Any

from nvrtc_kernels.core.errors import UnsupportedError
from nvrtc_kernels.core.fields import parse_choice, parse_count, parse_counts, settle
from nvrtc_kernels.core.targets import HOPPER, Target

FAMILIES = ("hopper", "portable")


@dataclass(frozen=True, kw_only=True)
class SoleConfig:
    """For an operator that has one kernel, and so nothing to choose."""

    family: str | None = None

    def __post_init__(self) -> None:
        if self.family is not None:
            settle(self, family=parse_choice(self.family, "family", ("portable",)))


def settle_tiling(config: Any, families: tuple[str, ...], sides: int, *counts: str) -> None:
    """Parses the family, the tile and the stages. There, and in `counts`, "auto" is unset."""
    for name in ("tile", "stages", *counts):
        if isinstance(given := getattr(config, name), str) and given.strip().lower() == "auto":
            settle(config, **{name: None})
    if config.family is not None:
        settle(config, family=parse_choice(config.family, "family", families))
    if config.tile is not None:
        settle(config, tile=parse_counts(config.tile, "tile", (sides,)))
    if config.stages is not None:
        settle(config, stages=parse_count(config.stages, "stages", least=2))


def family_for(given: str | None, target: Target) -> str:
    if given is None:
        return "hopper" if target.is_hopper else "portable"
    if given != "portable" and not target.is_hopper:
        raise UnsupportedError(
            f"The target is {target.name}, but the {given} family's kernels need Hopper "
            f"({HOPPER.name}). Leave the family out, or use 'portable'."
        )
    return given
