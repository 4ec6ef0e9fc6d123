"""How a mixture of experts is computed, as opposed to what."""

from dataclasses import dataclass, fields
from typing import Any, Self

from nvrtc_kernels.core import declare
from nvrtc_kernels.ops.gemm.config import GemmConfig

_OWN = ("tile", "cluster", "dequantize")  # that each GEMM has of its own


def _like_gemm(name: str) -> Any:
    (field,) = (each for each in fields(GemmConfig) if each.name == name)
    return declare.value(default=field.default, **field.metadata)


@dataclass(frozen=True, kw_only=True)
class MoeBackwardConfig:
    """If the family is left unset, it is chosen."""

    family: str | None = _like_gemm("family")

    def __post_init__(self) -> None:
        declare.parse_fields(self)


@dataclass(frozen=True, kw_only=True)
class MoeConfig(MoeBackwardConfig):
    """`GemmConfig`'s fields, for the GEMMs by `w_in` and by `w_out`. Unset ones are chosen."""

    tile_in: Any = _like_gemm("tile")
    cluster_in: Any = _like_gemm("cluster")
    dequantize_in: str | None = _like_gemm("dequantize")
    tile_out: Any = _like_gemm("tile")
    cluster_out: Any = _like_gemm("cluster")
    dequantize_out: str | None = _like_gemm("dequantize")

    @classmethod
    def _joining(cls, first: GemmConfig, second: GemmConfig) -> Self:
        sides = {"in": first, "out": second}
        own = {f"{name}_{side}": getattr(x, name) for side, x in sides.items() for name in _OWN}
        return cls(family=first.family, **own)

    def _split(self) -> list[GemmConfig]:
        return [
            GemmConfig(family=self.family, **{x: getattr(self, f"{x}_{side}") for x in _OWN})
            for side in ("in", "out")
        ]
