"""One call of NVRTC, on plain values.

Run as a script, this is a build worker. It imports nothing of the package, to start quickly.
"""

import ctypes
import pickle
import signal
import sys
from collections.abc import Callable
from typing import Any

Reply = dict[str, Any]  # "status" and "log"; on success also "symbol", "ptx" and "cubin"


def call_nvrtc(
    source: bytes,
    file_name: bytes,
    headers: dict[bytes, bytes],
    options: list[bytes],
    expression: bytes | None,
) -> Reply:
    from cuda.bindings import nvrtc  # late, so that a worker can first choose the library

    status, program = nvrtc.nvrtcCreateProgram(
        source, file_name, len(headers), list(headers.values()), list(headers)
    )
    if status:
        return {"status": status.name, "log": b""}

    def fetch(get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        # Not bytes: for a size of 1, NVRTC would overwrite an object that the interpreter shares.
        buffer = bytearray(get_size(program)[1] or 0)
        if buffer:
            get(program, buffer)
        return bytes(buffer)

    try:
        if expression:
            nvrtc.nvrtcAddNameExpression(program, expression)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        reply = {"status": status.name, "log": log}
        if not status:
            reply["symbol"] = expression and nvrtc.nvrtcGetLoweredName(program, expression)[1]
            reply["ptx"] = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
            reply["cubin"] = fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return reply
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def serve(library: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    ctypes.CDLL(library)  # the parent's NVRTC, which may not be the first that a search finds
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        pickle.dump(call_nvrtc(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
