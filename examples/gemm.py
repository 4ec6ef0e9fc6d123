"""A linear layer on PyTorch tensors: one call, then a launch that is bound once and repeated."""

import torch

import nvrtc_kernels as nk

x = torch.randn(512, 4096, dtype=torch.bfloat16, device="cuda")
w = torch.randn(1024, 4096, dtype=torch.bfloat16, device="cuda") / 64

y = nk.gemm(x, w.T)
torch.testing.assert_close(y, x @ w.T, atol=1e-2, rtol=2e-2)

plan = nk.Plan(nk.GemmSpec(m=range(1, 4097), n=1024, k=4096, dtype="bf16"))
launch = plan.bind(x, w.T, out=torch.empty_like(y))
assert torch.equal(launch(), y)
print(nk.stats())
