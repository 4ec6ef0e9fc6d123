"""A mixture-of-experts layer in two launches, with its activation and its weighting fused."""

import torch

import nvrtc_kernels as nk

experts, tokens, width, hidden = 8, 1000, 1024, 2048
bf16 = {"dtype": torch.bfloat16, "device": "cuda"}

x = torch.randn(tokens, width, **bf16)  # sorted by expert
chosen = torch.randint(experts, (tokens,), device="cuda").sort().values
offsets = chosen.bincount(minlength=experts).cumsum(0).int()
share = torch.rand(tokens, 1, **bf16)
gate, up = torch.randn(2, experts, hidden, width, **bf16) / width**0.5
down = torch.randn(experts, width, hidden, **bf16) / hidden**0.5

h = nk.grouped_gemm(x, (gate.mT, up.mT), offsets, epilogue="silu(acc0) * acc1")
y = nk.grouped_gemm(h, down.mT, offsets, epilogue="acc * share", inputs={"share": share})

for expert in range(experts):
    rows = chosen == expert
    gated = torch.nn.functional.silu(x[rows] @ gate[expert].T) * (x[rows] @ up[expert].T)
    torch.testing.assert_close(y[rows], gated @ down[expert].T * share[rows], atol=3e-2, rtol=3e-2)
