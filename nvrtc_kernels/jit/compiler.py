"""Runs NVRTC on a translation unit."""

import os
import re
from collections.abc import Callable
from typing import Any

from cuda.bindings import nvrtc

from nvrtc_kernels.core.errors import CompileError
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.render import Unit

_FIRST_ERROR = re.compile(r"^(.+?)\((\d+)\): (?:catastrophic )?error.*$", re.MULTILINE)


def compile_unit(unit: Unit) -> Kernel:
    headers = {**toolchain.forwarding_headers(), **unit.headers}
    options = [f"-arch={unit.target}", *unit.options, *toolchain.options()]
    status, program = nvrtc.nvrtcCreateProgram(
        unit.source.encode(),
        _file_name(unit).encode(),
        len(headers),
        [text.encode() for text in headers.values()],
        [name.encode() for name in headers],
    )
    _check(status)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), list(map(os.fsencode, options))
        )
        log = _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise _rejection(unit, log)
        return Kernel(
            name=unit.name,
            id=unit.id,
            target=unit.target,
            nvrtc_version=toolchain.nvrtc_version(),
            source=unit.source,
            ptx=_text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)),
            cubin=bytes(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)),
            log=log,
        )
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _file_name(unit: Unit) -> str:
    return f"{unit.name}.cu"


def _fetch(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytearray:
    status, size = get_size(program)
    _check(status)
    # Not bytes: for a size of 1, NVRTC would overwrite an object that the interpreter shares.
    buffer = bytearray(size)
    _check(*get(program, buffer))
    return buffer


def _text(buffer: bytearray) -> str:
    return buffer.rstrip(b"\0").decode(errors="replace")


def _check(status: Any) -> None:
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {status.name}. Run `nvrtc-kernels doctor`.")


def _rejection(unit: Unit, log: str) -> CompileError:
    summary, source_line = log.strip(), ""
    if error := _FIRST_ERROR.search(log):
        lines = {_file_name(unit): unit.source, **unit.headers}.get(error[1], "").split("\n")
        source_line = "".join(lines[int(error[2]) - 1 : int(error[2])]).strip()
        summary = f"{error[0]}\n    {source_line}".rstrip()
    return CompileError(f"NVRTC rejected {unit.name}:\n{summary}", log, source_line)
