"""XLA's foreign function interface (FFI), in ctypes, so that a handler needs no compiled extension.

The structs follow xla/ffi/api/c_api.h, as far as their last field that we use.
"""

import ctypes
import re
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, Structure, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax

from nvrtc_kernels.core.errors import UnsupportedError

TARGET = "nvrtc_kernels"
KNOWN_VERSIONS = (0, 3), (0, 4)

_METADATA, _INTERNAL_ERROR = 1, 13
_CAN_BE_CAPTURED = 1  # a trait, which lets XLA put a call in a CUDA graph

_handlers: list[Any] = []  # XLA keeps only their addresses


def _struct(name: str, **fields: Any) -> Any:
    """Each starts with its size and a list of extensions."""
    head = {"struct_size": ctypes.c_size_t, "extensions": c_void_p}
    return type(name, (Structure,), {"_fields_": list((head | fields).items())})


_Version = _struct("Version", major=c_int, minor=c_int)
_NewError = _struct("NewError", message=c_char_p, code=c_int)
_GetStream = _struct("GetStream", context=c_void_p, stream=ctypes.c_uint64)
_Api = _struct(
    "Api",
    version=_Version,
    internal=c_void_p,
    new_error=PYFUNCTYPE(c_void_p, POINTER(_NewError)),
    unused=c_void_p * 3,
    get_stream=PYFUNCTYPE(c_void_p, POINTER(_GetStream)),
)
_Buffer = _struct("Buffer", dtype=c_int, data=ctypes.c_uint64, rank=c_int64, shape=POINTER(c_int64))
_Buffers = _struct("Buffers", count=c_int64, types=c_void_p, each=POINTER(POINTER(_Buffer)))
# A string is its address and its length.
_Attributes = _struct(
    "Attributes", count=c_int64, types=c_void_p, names=c_void_p, each=POINTER(POINTER(c_int64))
)
_CallFrame = _struct(
    "CallFrame",
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


class _Metadata(Structure):
    _fields_ = (("struct_size", ctypes.c_size_t), ("version", _Version), ("traits", c_int))


class _Extension(Structure):
    _fields_ = (
        ("struct_size", ctypes.c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


class _XlaError(Exception):
    """Holds the address of an error that XLA made, which goes back to XLA."""


class Frame:
    """One call from XLA. It has one attribute, a string, and its last result is a vector."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        operands, results, text = raw.operands, raw.results, raw.attributes.each[0]
        buffers = [x[0] for side in (operands, results) for x in side.each[: side.count]]
        self.attribute: bytes = ctypes.string_at(text[0], text[1])
        self.addresses: list[int] = [each.data for each in buffers]
        self.last_length: int = buffers[-1].shape[0]

    def stream(self) -> int:
        request = _GetStream(ctypes.sizeof(_GetStream), None, self._raw.context)
        if error := self._raw.api[0].get_stream(request):
            raise _XlaError(error)
        stream: int = request.stream
        return stream


def version() -> tuple[int, int]:
    """Of the installed FFI, if we know its structs."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    if (major, minor) not in KNOWN_VERSIONS:
        raise UnsupportedError(
            f"JAX {jax.__version__} has version {major}.{minor} of XLA's FFI, which this release "
            "does not know. Install JAX 0.10 or 0.11, or upgrade nvrtc-kernels."
        )
    return major, minor


def register(run: Callable[[Frame], None], platform: str) -> None:
    """What `run` raises reaches whoever waits for the call's results."""
    major, minor = version()

    def handle(address: int) -> Any:
        raw = _CallFrame.from_address(address)
        if raw.extensions and (first := _Extension.from_address(raw.extensions)).type == _METADATA:
            metadata = first.metadata[0]
            metadata.version = _Version(ctypes.sizeof(_Version), None, major, minor)
            metadata.traits = _CAN_BE_CAPTURED
            return None
        try:
            return run(Frame(raw))
        except _XlaError as error:
            return error.args[0]
        except BaseException as error:  # ctypes would only print it, and XLA would go on
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            request = _NewError(ctypes.sizeof(_NewError), None, message, _INTERNAL_ERROR)
            return raw.api[0].new_error(request)

    _handlers.append(handler := CFUNCTYPE(c_void_p, c_void_p)(handle))
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform=platform)
