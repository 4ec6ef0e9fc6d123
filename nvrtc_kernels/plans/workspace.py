"""Scratch memory that the caller supplies."""

from typing import Any

from nvrtc_kernels.core.errors import SpecError
from nvrtc_kernels.core.overlap import overlap, overlaps_itself
from nvrtc_kernels.core.tensor import ALIGNMENT
from nvrtc_kernels.plans.validation import require_writable
from nvrtc_kernels.runtime.arrays import intake
from nvrtc_kernels.runtime.arrays.library import tensor_of


def workspace_address(array: Any, needed: int, operands: intake.Operands) -> int:
    """Checks the array, and adds it to what `operands` keeps alive."""
    taken = intake.take_operands({"workspace": array}, None)
    intake.common_ordinal({form[0]: form[4] for form in (operands.forms[0], *taken.forms)})
    require_writable(["workspace"], taken.read_only)
    tensor, address = tensor_of(taken.forms[0]), int(taken.addresses[0])
    size = tensor.size * tensor.dtype.size
    if tensor.span != (0, size) or overlaps_itself(tensor) or not tensor.aligned:
        raise SpecError(
            f"workspace has strides {tensor.strides} and starts at {address:#x}. "
            f"Give a contiguous array that starts on a multiple of {ALIGNMENT} bytes."
        )
    if size < needed:
        raise SpecError(f"workspace has {size:,} bytes. Give it at least {needed:,}.")
    for form, operand_address in zip(operands.forms, operands.addresses, strict=True):
        if overlap(tensor, address, tensor_of(form), operand_address):
            raise SpecError(f"workspace overlaps {form[0]}. Give it memory of its own.")
    operands.owners += taken.owners
    return address
