"""Element types, and the many ways in which users spell them."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, cast

import numpy as np

from nvrtc_kernels.core.errors import SpecError, suggest


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. There is one instance of each."""

    name: str
    bits: int
    long_name: str  # as NumPy and PyTorch spell it
    cpp: str

    @property
    def size(self) -> int:
        """In bytes."""
        return self.bits // 8

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """ml_dtypes takes a second to import, so it waits until a dtype needs it."""
        module = np if hasattr(np, self.long_name) else import_module("ml_dtypes")
        return cast(np.dtype[Any], np.dtype(getattr(module, self.long_name)))

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_dtype, (self.name,)


FP64 = DType("fp64", 64, "float64", "double")
FP32 = DType("fp32", 32, "float32", "float")
FP16 = DType("fp16", 16, "float16", "nk::fp16")
BF16 = DType("bf16", 16, "bfloat16", "nk::bf16")
E4M3 = DType("e4m3", 8, "float8_e4m3fn", "nk::e4m3")
E5M2 = DType("e5m2", 8, "float8_e5m2", "nk::e5m2")
E8M0 = DType("e8m0", 8, "float8_e8m0fnu", "nk::e8m0")
INT8 = DType("int8", 8, "int8", "signed char")
UINT8 = DType("uint8", 8, "uint8", "unsigned char")
INT32 = DType("int32", 32, "int32", "int")
INT64 = DType("int64", 64, "int64", "long long")
BOOL = DType("bool", 8, "bool", "bool")

FP8 = (E4M3, E5M2)
FLOATS = (FP16, BF16, FP32)  # of 16 or 32 bits
WIDE_FLOATS = (*FLOATS, FP64)

_ALL = (FP64, FP32, FP16, BF16, E4M3, E5M2, E8M0, INT8, UINT8, INT32, INT64, BOOL)
_BY_SPELLING = {
    **{dtype.name: dtype for dtype in _ALL},
    **{dtype.long_name: dtype for dtype in _ALL},
    "double": FP64,
    "f64": FP64,
    "f32": FP32,
    "half": FP16,
    "f16": FP16,
}


def parse_dtype(given: object, field: str = "dtype") -> DType:
    """Reads our name for a dtype, or a NumPy, ml_dtypes, JAX or PyTorch dtype or its name."""
    if isinstance(given, np.dtype):
        spelling = given.name
    else:
        spelling = given.__name__ if isinstance(given, type) else str(given)
    dtype = _BY_SPELLING.get(spelling.strip().lower().removeprefix("torch."))
    if dtype is None:
        remedy = suggest(spelling, (known.name for known in _ALL))
        raise SpecError(f"{field} is {spelling!r}, which is not a known dtype. {remedy}")
    return dtype


def finfo(dtype: np.dtype[Any]) -> Any:
    return import_module("ml_dtypes").finfo(dtype)
