"""How attention is computed, as opposed to what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.fields import settle
from nvrtc_kernels.ops.families import family_field, stages_field

MOST_SPLITS = 256


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    """Fields that are left unset are chosen. For the sizes and counts, so is "auto".

    `tile` is one step's (queries, keys). `stages` counts the tiles of K and V in shared memory.
    `split_kv` is the most ways in which a sequence's keys are split.
    """

    family: str | None = family_field(Path(__file__).parent / "forward" / "families")
    tile: Any = declare.sizes((2,), "Queries by keys, as 128x128.")
    stages: Any = stages_field()
    split_kv: Any = declare.count("The most splits of the keys, or auto.")

    def __post_init__(self) -> None:
        declare.parse_fields(self)
        if self.split_kv is not None:
            settle(self, split_kv=min(self.split_kv, MOST_SPLITS))
