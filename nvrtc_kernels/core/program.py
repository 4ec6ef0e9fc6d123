"""What lowering returns: steps in order, over named buffers and scalars.

A program holds no address and no scalar's value, so one serves every call of the same form.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from nvrtc_kernels.core.dtypes import DType
from nvrtc_kernels.core.extents import round_up
from nvrtc_kernels.core.kernel import NO_CLUSTER, Dim3, Variant
from nvrtc_kernels.core.tensor import ALIGNMENT, Shape, Tensor

SCRATCH_ALIGNMENT = 256
_MOST_LOOPING_BLOCKS = 2**20
_L2_LINE_BYTES = 128
_TMA_STRIDE_LIMIT = 2**40


@dataclass(frozen=True)
class Scalar:
    """A number that the call supplies."""

    name: str
    default: float = 0  # for a call that does not


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of `tensor`. `box` spans its last axes."""

    tensor: Tensor
    box: Shape
    swizzle: int | None = None  # in bytes; by default the width of the box
    rounds_to_tf32: bool = False  # as it loads; the tensor cores alone would truncate
    is_streamed: bool = False  # read about once, so L2 should fetch it in longer runs


def tma_can_read(tensor: Tensor) -> bool:
    """Whether TMA can address `tensor` with its last axis innermost. Strides of 0 are fine."""
    outer = zip(tensor.shape[:-1], tensor.byte_strides, strict=False)
    return (
        tensor.aligned
        and (tensor.shape[-1] == 1 or tensor.strides[-1] == 1)
        and all(n == 1 or (0 <= s < _TMA_STRIDE_LIMIT and s % ALIGNMENT == 0) for n, s in outer)
    )


def tma_can_write(tensor: Tensor) -> bool:
    """TMA fills a row's last 16-byte unit with zeros, so a row must also end on one."""
    return tma_can_read(tensor) and tensor.shape[-1] * tensor.dtype.size % ALIGNMENT == 0


# A Tensor stands for its address, and None for zero bytes. A list fills an array.
Single = int | float | bytes | Shape | Scalar | Tensor | TensorMap | None
Argument = Single | list[Single]


@dataclass(frozen=True)
class KernelStep:
    """A launch. If `blocks` is one number, the kernel loops, and fewer clusters are correct too.

    It may start before the step ahead of it ends: every kernel of ours calls
    `wait_for_previous_kernel` before it writes to global memory, or relies on what it reads there.
    """

    variant: Variant
    blocks: int | Dim3
    arguments: Mapping[str, Argument]
    cluster: Dim3 = NO_CLUSTER  # for a kernel that was built without one


@dataclass(frozen=True)
class MemsetStep:
    """Zeroes the start of a buffer."""

    buffer: str
    size: int


Step = KernelStep | MemsetStep


@dataclass
class Program:
    steps: list[Step] = field(default_factory=list)
    scratch: dict[str, int] = field(default_factory=dict)  # each buffer's offset in the workspace
    views: dict[str, tuple[str, int]] = field(default_factory=dict)  # a buffer, and an offset in it
    _used_bytes: int = 0
    _most_bytes: int | None = None  # that were used before some were given back

    @property
    def workspace_bytes(self) -> int:
        most = self._most_bytes
        return self._used_bytes if most is None else max(most, self._used_bytes)

    def add_scratch(self, name: str, dtype: DType, shape: Shape) -> Tensor:
        """A new scratch tensor, whose rows are padded so that TMA can address them.

        Long rows start on lines of L2. Rows that straddle its sectors load at half the speed.
        """
        is_long = shape and shape[-1] * dtype.size > 8 * _L2_LINE_BYTES
        unit = _L2_LINE_BYTES if is_long else ALIGNMENT
        tensor = Tensor.dense(self._unused(name), dtype, shape, row_multiple=unit // dtype.size)
        self.scratch[tensor.buffer] = self._used_bytes
        self._used_bytes += round_up(tensor.span[1], SCRATCH_ALIGNMENT)
        return tensor

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Later steps reuse the scratch memory that is added meanwhile."""
        before = self._used_bytes
        yield
        self._most_bytes, self._used_bytes = self.workspace_bytes, before

    def add_view(self, name: str, tensor: Tensor, elements: int) -> Tensor:
        """The same view, starting this many elements later."""
        name, offset = self._unused(name), elements * tensor.dtype.size
        self.views[name] = tensor.buffer, offset
        follows = tensor.buffer if tensor.aligned and elements == 1 else None
        is_aligned = tensor.aligned and offset % ALIGNMENT == 0
        return replace(tensor, buffer=name, aligned=is_aligned, follows=follows, starts_with=None)

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}'") if name in self.scratch or name in self.views else name

    def add_kernel(
        self,
        variant: Variant,
        blocks: int | Dim3,
        known: Mapping[str, Argument],
        cluster: Dim3 = NO_CLUSTER,
    ) -> None:
        """It takes those of the known arguments that it declares."""
        arguments = {field.name: known[field.name] for field in variant.params.fields}
        blocks = min(blocks, _MOST_LOOPING_BLOCKS) if isinstance(blocks, int) else blocks
        self.steps.append(KernelStep(variant, blocks, arguments, cluster))

    def add_memset(self, tensor: Tensor) -> None:
        self.steps.append(MemsetStep(tensor.buffer, tensor.span[1]))

    @property
    def workspace(self) -> tuple[int, ...]:
        """Its size, and then the offset of each scratch buffer and of each view."""
        return self.workspace_bytes, *self.scratch.values(), *(x for _, x in self.views.values())

    @property
    def variants(self) -> list[Variant]:
        steps = (step for step in self.steps if isinstance(step, KernelStep))
        return list(dict.fromkeys(step.variant for step in steps))
