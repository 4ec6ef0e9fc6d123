"""Compiles a translation unit into a kernel, or an error that points at the cause."""

import os
import re
from collections.abc import Callable

from nvrtc_kernels.core.errors import CompileError
from nvrtc_kernels.core.kernel import Kernel
from nvrtc_kernels.jit import toolchain
from nvrtc_kernels.jit.nvrtc_call import Reply, call_nvrtc
from nvrtc_kernels.jit.render import Unit

_FIRST_ERROR = re.compile(r"^(.+?)\((\d+)\): (?:catastrophic )?error.*$", re.MULTILINE)


def compile_unit(unit: Unit, call: Callable[..., Reply] = call_nvrtc) -> Kernel:
    headers = {**toolchain.forwarding_headers(), **unit.headers}
    reply = call(
        toolchain.nvrtc_library(),
        unit.source.encode(),
        _file_name(unit).encode(),
        {name.encode(): text.encode() for name, text in headers.items()},
        list(map(os.fsencode, [f"-arch={unit.target}", *unit.options, *toolchain.options()])),
        unit.expression and unit.expression.encode(),
    )
    log = _text(reply["log"])
    if "BUILTIN" in reply["status"]:
        raise CompileError(
            f"NVRTC, in {toolchain.nvrtc_library()}, could not load its builtins: {log.strip()} "
            "Install it again, or put its folder on LD_LIBRARY_PATH.",
            log,
        )
    if "ptx" not in reply:
        raise _rejection(unit, log or reply["status"])
    return Kernel(
        name=_text(reply["symbol"]) if unit.expression else unit.name,
        id=unit.id,
        target=unit.target,
        nvrtc_version=toolchain.nvrtc_version(),
        source=unit.source,
        ptx=_text(reply["ptx"]),
        cubin=reply["cubin"],
        log=log,
    )


def _file_name(unit: Unit) -> str:
    """NVRTC looks for headers beside the source, where the cache could not see them change."""
    return f"<memory>/{unit.name}.cu"


def _text(buffer: bytes) -> str:
    return buffer.rstrip(b"\0").decode(errors="replace")


def _rejection(unit: Unit, log: str) -> CompileError:
    summary, source_line = log.strip(), ""
    if error := _FIRST_ERROR.search(log):
        lines = {_file_name(unit): unit.source, **unit.headers}.get(error[1], "").split("\n")
        source_line = "".join(lines[int(error[2]) - 1 : int(error[2])]).strip()
        summary = f"{error[0]}\n    {source_line}".rstrip()
    message = f"NVRTC rejected {unit.expression or unit.name}:\n{summary}"
    return CompileError(message, log, source_line)
