"""How attention is computed, as opposed to what."""

from dataclasses import dataclass
from typing import Any

from nvrtc_kernels.core.fields import parse_count, settle
from nvrtc_kernels.ops.families import FAMILIES, settle_tiling

MOST_PARTS = 256


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Fields that are left unset are chosen. For the sizes and counts, so is "auto".

    `tile` is one step's (queries, keys). `stages` counts the tiles of K and V in shared memory.
    `split_kv` is the most parts that a sequence's keys are cut into.
    """

    family: str | None = None
    tile: Any = None
    stages: Any = None
    split_kv: Any = None

    def __post_init__(self) -> None:
        settle_tiling(self, FAMILIES, 2, "split_kv")
        if self.split_kv is not None:
            settle(self, split_kv=min(parse_count(self.split_kv, "split_kv"), MOST_PARTS))
