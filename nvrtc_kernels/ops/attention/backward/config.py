"""How attention's gradient is computed, as opposed to what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvrtc_kernels.core import declare
from nvrtc_kernels.ops.families import family_field


@dataclass(frozen=True, kw_only=True)
class AttentionBackwardConfig:
    """Fields that are left unset are chosen. For the tile, so is "auto".

    `tile` is one step's (queries, keys) in a pass over keys. `fused` says whether that pass also
    gives dQ, where it can. Otherwise dQ takes a pass of its own, which needs less scratch memory.
    """

    family: str | None = family_field(Path(__file__).parent / "families")
    tile: Any = declare.sizes((2,), "Queries by keys, as 64x128.")
    fused: bool | None = declare.switch("Give dQ in the same pass as dK.", default=None)

    def __post_init__(self) -> None:
        declare.parse_fields(self)
