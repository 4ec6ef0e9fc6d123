"""How a GEMM is computed, as opposed to what."""

from dataclasses import dataclass

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_choice, parse_count, parse_counts, settle

FAMILIES = ("hopper",)


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """Fields that are left unset are chosen.

    `tile` is one block's (M, N, K), and `cluster` counts blocks along (M, N). A column-major result
    is computed as the transposed product, so there M and N change places.
    """

    family: str | None = None
    tile: tuple[int, ...] | None = None
    stages: int | None = None
    cluster: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.family is not None:
            settle(self, family=parse_choice(self.family, "family", FAMILIES))
        if self.tile is not None:
            settle(self, tile=parse_counts(self.tile, "tile", (3,)))
        if self.stages is not None:
            settle(self, stages=parse_count(self.stages, "stages", least=2))
        if self.cluster is not None:
            cluster = parse_counts(self.cluster, "cluster", (2, 3))
            if cluster[2:] not in ((), (1,)):
                raise SpecError(f"cluster is {cluster}. Its third number must be 1.")
            settle(self, cluster=cluster[:2])
