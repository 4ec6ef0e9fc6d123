"""One call of NVRTC, on plain values.

Run as a script, this is a build worker. To start quickly it imports nothing of the package, and
not cuda.bindings either, which takes a third as long to import as a GEMM takes to build.
"""

import ctypes
import os
import pickle
import signal
from typing import Any

Reply = dict[str, Any]  # "status" and "log"; on success also "symbol", "ptx" and "cubin"


def call_nvrtc(
    library: str,
    source: bytes,
    file_name: bytes,
    headers: dict[bytes, bytes],
    options: list[bytes],
    expression: bytes | None,
) -> Reply:
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
    texts, names = _strings(*headers.values()), _strings(*headers)
    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, file_name, len(headers), texts, names
    )
    if status:
        return {"status": nvrtc.nvrtcGetErrorString(status).decode(), "log": b""}

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            nvrtc[f"nvrtcGet{what}"](program, buffer)
        return buffer.raw

    try:
        if expression:
            nvrtc.nvrtcAddNameExpression(program, expression)
        status = nvrtc.nvrtcCompileProgram(program, len(options), _strings(*options))
        reply = {"status": nvrtc.nvrtcGetErrorString(status).decode(), "log": fetch("ProgramLog")}
        if not status:
            symbol = ctypes.c_char_p()
            if expression:
                nvrtc.nvrtcGetLoweredName(program, expression, ctypes.byref(symbol))
            reply |= {"symbol": symbol.value, "ptx": fetch("PTX"), "cubin": fetch("CUBIN")}
        return reply
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(*strings: bytes) -> Any:
    return (ctypes.c_char_p * len(strings))(*strings)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    # Under PYTHONUNBUFFERED, sys.stdout would drop the rest of a write that Ctrl-Z cut short.
    with os.fdopen(0, "rb") as requests, os.fdopen(1, "wb") as replies:
        while requests.peek():
            pickle.dump(call_nvrtc(*pickle.load(requests)), replies)
            replies.flush()


if __name__ == "__main__":
    serve()
