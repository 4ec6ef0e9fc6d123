"""The `portable` family: GEMMs on cp.async and mma.sync, for any GPU from Ampere on."""

from nvrtc_kernels.ops.gemm.families.portable.family import PortableGemm

FAMILY = PortableGemm
