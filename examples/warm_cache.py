"""Builds every kernel that a layer can need. This needs no GPU, so it can run in an image build."""

import nvrtc_kernels as nk

spec = nk.GemmSpec(m=range(1, 4097), n=4096, k=4096, dtype="bf16")
for kernel in nk.build(spec, target="sm_90a"):
    print(f"{kernel.name}: {kernel.registers} registers, in {kernel.path}")
