"""The benchmark groups, by name."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

from nvrtc_kernels.testbed.bench.results import Row


@dataclass(frozen=True)
class Group:
    peer: str
    module: str
    function: str
    needs: tuple[str, ...] = ("torch",)  # the peer's modules; with none, it needs no GPU
    is_rival: bool = True  # or else the peer is a yardstick, and no library that users would run
    optional_peer: str | None = None  # a package without which the group is skipped
    beside: str | None = None  # the group whose cases it takes to an open library

    @property
    def lacks_its_peer(self) -> bool:
        try:
            return bool(self.optional_peer) and find_spec(str(self.optional_peer)) is None
        except ModuleNotFoundError:
            return True

    def run(self) -> Iterator[Row]:
        rows: Iterator[Row] = getattr(
            import_module(f".{self.module}", __package__), self.function
        )()
        return rows


_CUDNN, _TRANSFORMERS = ("torch", "cudnn"), ("torch", "transformers")
_OPEN_LIBRARIES = {
    "DeepGEMM": "deep_gemm",
    "FlashAttention-4": "flash_attn.cute",
    "FlashInfer": "flashinfer",
    "Humming": "humming",
    "quack": "quack",
}


def _open(peer: str, module: str, function: str, beside: str | None = None) -> Group:
    return Group(peer, module, function, optional_peer=_OPEN_LIBRARIES[peer], beside=beside)


def with_open_peers(names: Sequence[str], known: Container[str]) -> list[str]:
    """Each group, followed by any that races its cases against an open library."""
    besides = {x.beside: [name] for name, x in GROUPS.items() if x.beside and name in known}
    return list(dict.fromkeys(x for name in names for x in (name, *besides.get(name, ()))))


GROUPS = {
    "gemm-large": Group("cuBLAS", "gemm", "large"),
    "gemm-large-quack": _open("quack", "open_gemm", "large", "gemm-large"),
    "gemm-small": Group("cuBLAS", "gemm", "small"),
    "gemm-odd": Group("cuBLAS", "gemm", "odd"),
    "gemm-sweep": Group("cuBLAS", "gemm", "sweep"),
    "gemm-hardest": Group("cuBLAS", "gemm", "hardest"),
    "gemm-shared": Group("cuBLAS", "gemm", "shared"),
    "gemm-training": Group("cuBLAS", "gemm", "gradients"),
    "gemm-batched": Group("cuBLAS", "gemm", "batched"),
    "gemm-other": Group("cuBLAS", "gemm", "other_dtypes"),
    "gemm-gelu": Group("cuBLASLt", "fused_gemm", "gelu"),
    "gemm-gelu-quack": _open("quack", "open_gemm", "gelu", "gemm-gelu"),
    "gemm-swiglu": Group("cuBLAS, then PyTorch", "fused_gemm", "swiglu"),
    "gemm-swiglu-quack": _open("quack", "open_gemm", "swiglu", "gemm-swiglu"),
    "gemm-interleaved": Group("cuBLAS, then PyTorch", "fused_gemm", "interleaved"),
    "gemm-grouped": Group("torch._grouped_mm", "fused_gemm", "grouped"),
    "gemm-grouped-quack": _open("quack", "open_gemm", "grouped", "gemm-grouped"),
    "moe": Group("torch._grouped_mm under Inductor", "moe", "against_inductor"),
    "moe-mxfp4": Group("our layer in bf16", "moe", "in_four_bits", is_rival=False),
    "attention": Group("cuDNN", "attention", "dense", needs=_CUDNN),
    "attention-fa4": _open("FlashAttention-4", "attention", "against_flash_attention", "attention"),
    "attention-short": Group("cuDNN", "attention", "short", needs=_CUDNN),
    "attention-short-fa4": _open(
        "FlashAttention-4", "attention", "short_against_flash_attention", "attention-short"
    ),
    "attention-padded": Group("cuDNN", "attention", "padded", needs=_CUDNN),
    "attention-custom": Group("FlexAttention", "custom_attention", "expressions"),
    "attention-custom-fa4": _open(
        "FlashAttention-4", "custom_attention", "against_flash_attention", "attention-custom"
    ),
    "attention-backward": Group("cuDNN", "training", "dense", needs=_CUDNN),
    "attention-backward-fa4": _open(
        "FlashAttention-4", "training", "against_flash_attention", "attention-backward"
    ),
    "attention-backward-custom": Group("FlexAttention", "training", "expressions"),
    "attention-backward-custom-fa4": _open(
        "FlashAttention-4",
        "training",
        "expressions_against_flash_attention",
        "attention-backward-custom",
    ),
    "attention-dropout": Group("cuDNN", "training", "dropout", needs=_CUDNN),
    "decode": Group("cuDNN", "decoding", "long", needs=_CUDNN),
    "decode-flashinfer": _open("FlashInfer", "decoding", "against_flashinfer", "decode"),
    "decode-short": Group("cuDNN", "decoding", "short", needs=_CUDNN),
    "decode-fp8": Group("cuDNN in bf16", "decoding", "fp8", needs=_CUDNN),
    "decode-other": Group("cuDNN", "decoding", "other", needs=_CUDNN),
    "decode-mla": _open("FlashInfer", "decoding", "latent"),
    "decode-mla-fp8": Group("our kernel in bf16", "decoding", "latent_in_fp8", is_rival=False),
    "decode-invariant": Group("our default", "decoding", "invariant", is_rival=False),
    "attention-packed": Group("our dense kernel", "packed_attention", "packed", is_rival=False),
    "attention-packed-fa4": _open(
        "FlashAttention-4", "packed_attention", "against_flash_attention", "attention-packed"
    ),
    "attention-wide": Group("PyTorch's attention", "attention", "wide", needs=_CUDNN),
    "gemm-fp8": Group("cuBLASLt", "scaled_gemm", "per_tensor"),
    "gemm-blockwise": Group("cuBLASLt", "scaled_gemm", "blockwise"),
    "gemm-blockwise-deepgemm": _open("DeepGEMM", "open_gemm", "blockwise", "gemm-blockwise"),
    "gemm-mxfp8": Group("cuBLAS in bf16", "scaled_gemm", "mx"),
    "gemm-w4": Group("cuBLAS in bf16", "low_bit", "few_rows"),
    "gemm-w4-humming": _open("Humming", "low_bit", "against_humming", "gemm-w4"),
    "gemm-w4-more": Group("cuBLAS in bf16", "low_bit", "more_rows"),
    "gemm-w8": Group("cuBLAS in bf16", "low_bit", "eight_bits"),
    "quantize": Group("a copy", "low_bit", "quantizing", is_rival=False),
    "attention-fp8": Group("cuDNN", "scaled_attention", "per_tensor", needs=_CUDNN),
    "attention-mxfp8": Group("cuDNN in bf16", "scaled_attention", "mx", needs=_CUDNN),
    "gemm-collective": Group("cuBLAS", "gemm", "collective"),
    "portable": Group("cuBLAS or FlashAttention-2", "portable", "both"),
    "host": Group("torch.mm's host time", "host", "call"),
    "host-calls": Group("PyTorch's host time", "host", "other_calls"),
    "host-new-shapes": Group("PyTorch's host time", "host", "new_shapes"),
    "model-eager": Group("stock Transformers", "models", "eager", _TRANSFORMERS),
    "model-decode": Group("Inductor with a CUDA graph", "models", "graphed", _TRANSFORMERS),
    "model-decode-w4": Group(
        "Inductor in bf16 with a CUDA graph", "models", "in_four_bits", _TRANSFORMERS
    ),
    "model-train": Group("the fastest stock PyTorch", "compiled", "train", _TRANSFORMERS),
    "model-prefill": Group("the fastest stock PyTorch", "compiled", "prefill", _TRANSFORMERS),
    "model-decode-backend": Group(
        "Inductor with a CUDA graph", "models", "on_our_backend", _TRANSFORMERS
    ),
    "jax": Group("JAX on cuDNN", "under_jax", "attention", optional_peer="jax"),
    "jax-host": Group("JAX's host time", "under_jax", "host", optional_peer="jax"),
    "launch": Group("a bare cuLaunchKernel", "host", "bound_launch", is_rival=False),
    "compile": Group(
        "compiling cute/tensor.hpp", "building", "cold_and_cached", (), is_rival=False
    ),
    "parallel": Group("one process", "parallel", "speed_up", (), is_rival=False),
    "policies": Group("all, in one process", "parallel", "policies", (), is_rival=False),
}
