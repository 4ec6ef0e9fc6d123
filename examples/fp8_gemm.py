"""A linear layer with blockwise FP8 operands, and with MXFP8 weights under bf16 activations."""

import torch

import nvrtc_kernels as nk

x = torch.randn(16, 4096, dtype=torch.bfloat16, device="cuda")
w = torch.randn(1024, 4096, dtype=torch.bfloat16, device="cuda") / 64

blockwise = nk.gemm(nk.quantize(x, block=(1, 128)), nk.quantize(w, block=(128, 128)).mT)
weights_only = nk.gemm(x, nk.quantize(w, block=(1, 32), layout="128x4").mT)

exact = x.float() @ w.float().T
for y in (blockwise, weights_only):
    error = (y - exact).norm() / exact.norm()
    assert error < 0.05
    print(f"quantising changed the result by {error:.1%}")
