"""The `hopper` family: persistent, warp-specialised GEMMs on TMA and wgmma."""

from nvrtc_kernels.ops.gemm.families.hopper.family import HopperGemm

FAMILY = HopperGemm
