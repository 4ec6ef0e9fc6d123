"""How a GEMM is computed, as opposed to what."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvrtc_kernels.core import declare
from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import settle
from nvrtc_kernels.ops.families import family_field, stages_field

# For each of the `collective` family's mainloop schedules, the epilogues that CUTLASS allows.
SCHEDULES = {
    "auto": ("auto",),
    "tma": ("no_smem",),
    "warp_specialized": ("no_smem", "tma"),
    "pingpong": ("no_smem", "tma"),
    "cooperative": ("no_smem", "tma"),
}


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """Fields that are left unset are chosen. For the sizes and counts, so is "auto".

    `tile` is one block's (M, N, K), and `cluster` counts blocks along (M, N) or (M, N, K). A
    column-major result is computed as the transposed product, so there M and N change places. So
    they do for a Hopper tile whose N is 16 or 32. `split_k` splits the last wave's tiles that many
    ways along K, and a second kernel adds them up. A cluster along K does that with no such kernel.
    The two schedules belong to the "collective" family, and imply it. `dequantize` says when MXFP8
    or narrow weights get 16 bits: "ahead", or "on_load", which computes the transposed product.
    `turned` is swap-AB: M and N change places once more, and the kernel transposes what it stores.
    With `pingpong`, two warpgroups take tiles in turn, so an epilogue runs under the other's MMAs.
    """

    family: str | None = family_field(Path(__file__).parent / "families")
    tile: Any = declare.sizes((3,), "As 128x256x64.")
    stages: Any = stages_field()
    cluster: Any = declare.sizes((2, 3), "As 2x1, or 1x1x2.")
    split_k: Any = declare.count("Splits of the last wave's tiles, or auto.")
    schedule: str | None = declare.choice(list(SCHEDULES), "Of a collective mainloop.")
    epilogue_schedule: str | None = declare.choice(("auto", "no_smem", "tma"), "Of its epilogue.")
    dequantize: str | None = declare.choice(("ahead", "on_load"), "When b gets 16 bits.")
    turned: bool | None = declare.switch("Swap A and B, and so the tile's M and N.", default=None)
    pingpong: bool | None = declare.switch("Two warpgroups take tiles in turn.", default=None)

    def __post_init__(self) -> None:
        declare.parse_fields(self)
        if self.cluster is not None and self.cluster[2:] == (1,):
            settle(self, cluster=self.cluster[:2])
        if self.schedule or self.epilogue_schedule:
            self._settle_schedules()

    def _settle_schedules(self) -> None:
        if self.family not in (None, "collective"):
            raise SpecError(f"family is {self.family!r}, which has no schedules. Use 'collective'.")
        settle(self, family="collective")
        if self.schedule and self.epilogue_schedule not in (None, *SCHEDULES[self.schedule]):
            pairs = "; ".join(f"{each} with {' or '.join(SCHEDULES[each])}" for each in SCHEDULES)
            raise SpecError(
                f"schedule is {self.schedule!r} and epilogue_schedule is "
                f"{self.epilogue_schedule!r}, which CUTLASS does not allow. Use one of: {pairs}."
            )
