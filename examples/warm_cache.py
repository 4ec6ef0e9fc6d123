"""Builds every kernel that a manifest can need. This needs no GPU, so it suits an image build."""

from pathlib import Path

import nvrtc_kernels as nk

for kernel in nk.precompile(Path(__file__).with_name("kernels.toml")):
    print(f"{kernel.name}: {kernel.registers} registers, in {kernel.path}")
