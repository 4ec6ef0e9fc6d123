"""`PackedWeights`: one array of bytes in our own layout, and what it takes to read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple, NoReturn, Self, final

from nvrtc_kernels.core.dtypes import UINT8
from nvrtc_kernels.core.errors import SpecError, UnsupportedError
from nvrtc_kernels.core.fields import settle
from nvrtc_kernels.core.options import Call, Options
from nvrtc_kernels.core.program import tma_can_read
from nvrtc_kernels.core.spec import OPERATORS
from nvrtc_kernels.core.tensor import Shape, Tensor
from nvrtc_kernels.ops.weights.scheme import Scheme
from nvrtc_kernels.plans.dispatch import Dispatcher


@dataclass(frozen=True)
class Packing:
    """What a kernel must know of a matrix of (n, k). `text` carries it through a framework."""

    scheme: Scheme = field(compare=False)
    n: int = field(compare=False)
    k: int = field(compare=False)
    text: str = field(init=False)

    def __post_init__(self) -> None:
        settle(self, text=" ".join(map(str, (*self.scheme, self.n, self.k))))

    @classmethod
    @lru_cache(maxsize=1024)
    def parse(cls, text: str) -> Self:
        name, group, scale, zero, ordered, n, k = text.split()
        return cls(
            Scheme(name, int(group), scale, zero == "True", ordered == "True"), int(n), int(k)
        )

    def dense(self, name: str, lead: Shape) -> Tensor:
        """The bytes. Each matrix is one row, so that they have as many axes as the weights."""
        size = self.scheme.layout.matrix_bytes(self.n, self.k, self.scheme.ordered)
        return Tensor.dense(name, UINT8, (*lead, 1, size))

    def require_fit(self, given: Tensor) -> None:
        is_whole = given.dtype.bits == 8 and given.shape[-2:] == self.dense("", ()).shape
        if not (is_whole and tma_can_read(given)):
            raise SpecError(
                f"{given.buffer} does not hold packed weights. Make it with pack_weights or "
                "quantize_weights."
            )


class Part(NamedTuple):
    """One of a checkpoint's tensors."""

    name: str  # as an argument of `pack_weights`
    dtype: str
    shape: Shape


class Origin(NamedTuple):
    """What the bytes were made from."""

    group: int
    parts: tuple[Part, ...]
    order: str = ""  # a digest of it, unless the columns are in order


class Wrapper(NamedTuple):
    """Makes a call's result into `PackedWeights`."""

    packing: Packing
    origin: Origin

    def wrap(self, arrays: Mapping[str, Any], name: str) -> "PackedWeights":
        return PackedWeights(arrays[name], *self)


@final
@dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """Low-bit weights of (..., N, K), from `pack_weights` or `quantize_weights`.

    Their `mT` is a GEMM's `b`. The layout is private, so to save them, save what `unpack` gives.
    """

    _bytes: Any
    _packing: Packing
    _origin: Origin
    _transposed: bool = False

    @property
    def format(self) -> str:
        return self._packing.scheme.weights

    @property
    def shape(self) -> Shape:
        n, k = self._packing.n, self._packing.k
        return *self._bytes.shape[:-2], *((k, n) if self._transposed else (n, k))

    @property
    def mT(self) -> "PackedWeights":
        """Swaps the last two axes, with no copy."""
        return PackedWeights(self._bytes, self._packing, self._origin, not self._transposed)

    def unpack(self, *, stream: Any = None) -> dict[str, Any]:
        """The checkpoint's tensors, bit for bit, by their names as arguments of `pack_weights`."""
        tensors = _unpacker().call(unpack_call(self, None), None, stream)
        return {part.name: each for part, each in zip(self._origin.parts, tensors, strict=True)}

    def __repr__(self) -> str:
        return f"PackedWeights({self.format!r}, shape={self.shape})"

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "PackedWeights cannot be saved, because their layout may change between releases. "
            "Save what unpack() gives, and pack that again."
        )

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self  # nothing changes them

    __copy__ = __deepcopy__


def require_packed(given: object, name: str) -> None:
    if type(given) is not PackedWeights:
        raise SpecError(f"{name} is a {type(given).__name__}. Give PackedWeights.")


def unpack_call(weights: PackedWeights, out: Any) -> Call:
    require_packed(weights, "weights")
    names = result_names(weights._origin)
    if out is not None and (type(out) is not tuple or len(out) != len(names)):
        raise SpecError(f"out must be a tuple of {len(names)} arrays, as unpack() gives.")
    arrays = {"packed": weights._bytes, **dict(zip(names, out or (), strict=False))}
    return Call(arrays, {}, Options([("weights", Wrapper(weights._packing, weights._origin))]))


def result_names(origin: Origin) -> list[str]:
    return [f"out.{part.name}" for part in origin.parts]


@cache
def _unpacker() -> Dispatcher:
    return Dispatcher(OPERATORS["unpack_weights"])  # whose module needs this one
