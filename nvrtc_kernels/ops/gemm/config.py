"""How a GEMM is computed, as opposed to what."""

from dataclasses import dataclass
from typing import Any

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.fields import parse_choice, parse_count, parse_counts, parse_flag, settle
from nvrtc_kernels.ops.families import FAMILIES, settle_tiling

# For each of the `collective` family's mainloop schedules, the epilogues that CUTLASS allows.
SCHEDULES = {
    "auto": ("auto",),
    "tma": ("no_smem",),
    "warp_specialized": ("no_smem", "tma"),
    "pingpong": ("no_smem", "tma"),
    "cooperative": ("no_smem", "tma"),
}
_EPILOGUE_SCHEDULES = ("auto", "no_smem", "tma")
_DEQUANTIZE = ("ahead", "on_load")


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """Fields that are left unset are chosen. For the sizes and counts, so is "auto".

    `tile` is one block's (M, N, K), and `cluster` counts blocks along (M, N). A column-major result
    is computed as the transposed product, so there M and N change places. So they do for a Hopper
    tile whose N is 16 or 32. `split_k` cuts the last wave's tiles into that many parts along K.
    The two schedules belong to the "collective" family, and imply it. `dequantize` says when MXFP8
    operands become bf16: "ahead", or "on_load", which also computes the transposed product.
    `turned` makes M and N change places once more, and the kernel transposes what it stores.
    """

    family: str | None = None
    tile: Any = None
    stages: Any = None
    cluster: Any = None
    split_k: Any = None
    schedule: str | None = None
    epilogue_schedule: str | None = None
    dequantize: str | None = None
    turned: bool | None = None

    def __post_init__(self) -> None:
        settle_tiling(self, (*FAMILIES, "collective"), 3, "cluster", "split_k")
        if self.cluster is not None:
            cluster = parse_counts(self.cluster, "cluster", (2, 3))
            if cluster[2:] not in ((), (1,)):
                raise SpecError(f"cluster is {cluster}. Its third number must be 1.")
            settle(self, cluster=cluster[:2])
        if self.split_k is not None:
            settle(self, split_k=parse_count(self.split_k, "split_k"))
        if self.dequantize is not None:
            settle(self, dequantize=parse_choice(self.dequantize, "dequantize", _DEQUANTIZE))
        if self.turned is not None:
            settle(self, turned=parse_flag(self.turned, "turned"))
        if (self.schedule, self.epilogue_schedule) != (None, None):
            self._settle_schedules()

    def _settle_schedules(self) -> None:
        if self.family not in (None, "collective"):
            raise SpecError(f"family is {self.family!r}, which has no schedules. Use 'collective'.")
        settle(self, family="collective")
        for name, choices in (("schedule", SCHEDULES), ("epilogue_schedule", _EPILOGUE_SCHEDULES)):
            if (given := getattr(self, name)) is not None:
                settle(self, **{name: parse_choice(given, name, list(choices))})
        if self.schedule and self.epilogue_schedule not in (None, *SCHEDULES[self.schedule]):
            pairs = "; ".join(f"{each} with {' or '.join(SCHEDULES[each])}" for each in SCHEDULES)
            raise SpecError(
                f"schedule is {self.schedule!r} and epilogue_schedule is "
                f"{self.epilogue_schedule!r}, which CUTLASS does not allow. Use one of: {pairs}."
            )
