"""How attention is computed, as opposed to what."""

from dataclasses import dataclass

from nvrtc_kernels.core.fields import parse_choice, parse_count, parse_counts, settle

FAMILIES = ("hopper", "portable")
MOST_PARTS = 256


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Fields that are left unset are chosen.

    `tile` is one step's (queries, keys). `stages` counts the tiles of K and V in shared memory.
    `split_kv` is the most parts that a sequence's keys are cut into.
    """

    family: str | None = None
    tile: tuple[int, ...] | None = None
    stages: int | None = None
    split_kv: int | None = None

    def __post_init__(self) -> None:
        if self.family is not None:
            settle(self, family=parse_choice(self.family, "family", FAMILIES))
        if self.tile is not None:
            settle(self, tile=parse_counts(self.tile, "tile", (2,)))
        if self.stages is not None:
            settle(self, stages=parse_count(self.stages, "stages", least=2))
        if self.split_kv is not None:
            settle(self, split_kv=min(parse_count(self.split_kv, "split_kv"), MOST_PARTS))
