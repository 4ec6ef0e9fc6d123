"""Generates an entry point for a CUTLASS operator type, and compiles it. This needs no GPU."""

from pathlib import Path

import nvrtc_kernels as nk

source = Path(__file__).with_name("contraction.cu").read_text()
kernel = nk.compile_operator(source, "Contraction", target="sm_90a")
assert "wgmma" in kernel.ptx
print(f"{len(kernel.cubin):,} bytes, {kernel.registers} registers, in {kernel.path}")
