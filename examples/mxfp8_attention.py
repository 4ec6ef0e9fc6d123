"""MXFP8 attention on the operands that cuDNN takes on Blackwell, byte for byte."""

import torch

import nvrtc_kernels as nk

B, S, H, D = 2, 512, 2, 128
x = torch.randn(B, S, 3, H, D, dtype=torch.bfloat16, device="cuda")
packed = torch.empty_like(x, dtype=torch.float8_e4m3fn)

# Q and K have a scale for each 32 channels, and V for each 32 tokens.
operands = []
for i, block in enumerate([(1, 32), (1, 32), (32, 1)]):
    scale = torch.empty(B * H * S * D // 32, dtype=torch.uint8, device="cuda")
    scaled = nk.Scaled(packed[:, :, i].transpose(1, 2), scale, block, layout="128x4")
    operands.append(
        nk.quantize(x[:, :, i].transpose(1, 2), block=block, layout="128x4", out=scaled)
    )

o, stats, amax = nk.attention(
    *operands, causal=True, scale=0.123, return_stats=True, return_amax=True
)

q, k, v = (nk.dequantize(each, "fp32") for each in operands)
expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.123)
torch.testing.assert_close(o.float(), expected, atol=1e-2, rtol=1e-2)
assert o.transpose(1, 2).is_contiguous()  # stored as (B, S, H, D), like q
print(f"stats {tuple(stats.shape)}, amax {amax.item():.3f}")
