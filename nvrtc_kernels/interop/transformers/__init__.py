"""Importing this gives Hugging Face Transformers an `attn_implementation` and an
`experts_implementation` named "nvrtc_kernels".

A model's eager attention defines what is right. So the model gets eager's masks, and whatever it
does with them has the effect that it has there.
"""

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from nvrtc_kernels.interop.transformers.attention import attend
from nvrtc_kernels.interop.transformers.experts import run_experts, trace_gates_on_loading
from nvrtc_kernels.interop.transformers.loading import admit_own_attention
from nvrtc_kernels.interop.transformers.masks import make_mask
from nvrtc_kernels.interop.transformers.paged import attend_paged
from nvrtc_kernels.interop.transformers.quantized import load_quantized

__all__ = ["IMPLEMENTATION", "load_quantized"]

IMPLEMENTATION = "nvrtc_kernels"

AttentionInterface.register(IMPLEMENTATION, attend)
AttentionInterface.register(f"paged|{IMPLEMENTATION}", attend_paged)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
admit_own_attention(IMPLEMENTATION)
ExpertsInterface.register(IMPLEMENTATION, run_experts)
trace_gates_on_loading(IMPLEMENTATION)
