"""Prints the table of errors in docs/scaled.md. Needs a GPU and PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch

import nvrtc_kernels as nk

LENGTHS = (1024, 16_384)
MX, MX_V = {"block": (1, 32)}, {"block": (32, 1)}

# How each operand is quantised, if at all, and the call's options.
GEMMS: dict[str, tuple[Any, ...]] = {
    "FP8, per tensor": ({}, {}, {}),
    "FP8, per tensor, fast sum": ({}, {}, {"precision": "fast"}),
    "FP8, per row and column": ({"per": "row"}, {"per": "row"}, {}),
    "FP8, blockwise": ({"block": (1, 128)}, {"block": (128, 128)}, {}),
    "MXFP8, ahead": (MX, MX, {"config": nk.GemmConfig(dequantize="ahead")}),
    "bf16 on MXFP8, on load": (None, MX, {}),
}
ATTENTIONS: dict[str, tuple[Any, ...]] = {
    "FP8": ({}, {}, {}, {}),
    "FP8, fast sum": ({}, {}, {}, {"precision": "fast"}),
    "bf16 on FP8": (None, {}, {}, {}),
    "MXFP8": (MX, MX, MX_V, {}),
}


def operand(how: dict[str, Any] | None, *shape: int) -> tuple[Any, Any, Any]:
    """What the kernel is given, its exact values, and the values that it was made from."""
    x = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    given = x if how is None else nk.quantize(x, **how)
    return given, (x if how is None else nk.dequantize(given, "fp32")).double(), x.double()


def errors(result: Any, *references: Any) -> list[float]:
    return [((result - each).norm() / each.norm()).item() for each in references]


def gemm_errors(k: int, how_x: Any, how_w: Any, options: Any) -> list[float]:
    (x, *xs), (w, *ws) = operand(how_x, 256, k), operand(how_w, 1024, k)
    result = nk.gemm(x, w.mT, out_dtype="fp32", batch_invariant=True, **options)
    return errors(result, *(a @ b.mT for a, b in zip(xs, ws, strict=True)))


def attention_errors(keys: int, how_q: Any, how_k: Any, how_v: Any, options: Any) -> list[float]:
    shapes = ((how_q, 512), (how_k, keys), (how_v, keys))
    given, *wide = zip(*(operand(how, 1, 2, n, 128) for how, n in shapes), strict=True)
    result = nk.attention(*given, out_dtype="fp32", **options)
    return errors(result, *((q @ k.mT / 128**0.5).softmax(-1) @ v for q, k, v in wide))


def rows() -> Iterator[list[str]]:
    yield ["path", *(f"kernel, at {length:,}" for length in LENGTHS), "with quantising"]
    yield ["---", "---:", "---:", "---:"]
    for operator, paths, measure in (
        ("GEMM", GEMMS, gemm_errors),
        ("attention", ATTENTIONS, attention_errors),
    ):
        for name, path in paths.items():
            short, long = (measure(length, *path) for length in LENGTHS)
            yield [f"{operator}: {name}", *(f"{error:.1e}" for error in (short[0], *long))]


if __name__ == "__main__":
    torch.manual_seed(0)
    for row in rows():
        print(f"| {' | '.join(row)} |")
