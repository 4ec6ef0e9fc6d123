"""A Llama-architecture model on our linear layers and attention, beside stock PyTorch.

    python examples/llama.py                        # random weights, about 1B parameters
    python examples/llama.py --config config.json   # random weights, in that shape
    python examples/llama.py --model HuggingFaceTB/SmolLM2-135M-Instruct    # a name, or a folder

Both sides prefill a left-padded batch, and then decode in a CUDA graph.
"""

import argparse
import copy
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, StaticCache
from transformers.models.llama.modeling_llama import LlamaMLP

import nvrtc_kernels.interop.torch as nkt
from nvrtc_kernels.interop.transformers import IMPLEMENTATION

ONE_BILLION = LlamaConfig(
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128_256,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
COMPARED_STEPS = 4
TIMED_ROUNDS = 5


class FusedMLP(LlamaMLP):
    def forward(self, x: Tensor) -> Tensor:
        weights = self.gate_proj.weight.T, self.up_proj.weight.T
        hidden = nkt.gemm(x.flatten(0, -2), weights, epilogue="silu(acc0) * acc1")
        return self.down_proj(hidden.unflatten(0, x.shape[:-1]))


def on_our_kernels(stock: Any) -> nn.Module:
    model = nkt.replace_linears(copy.deepcopy(stock))
    model.set_attn_implementation(IMPLEMENTATION)
    for module in model.modules():
        if type(module) is LlamaMLP and model.config.hidden_act == "silu":
            module.__class__ = LlamaMLP if model.config.mlp_bias else FusedMLP
    return model


class Generation:
    """Greedy decoding, with all its state at fixed addresses so that a graph can replay a step."""

    def __init__(self, model: Any, prompts: Tensor, is_real: Tensor, steps: int) -> None:
        self.model, self.prompts = model, prompts
        self.cache = StaticCache(model.config, max_cache_len=prompts.shape[1] + steps)
        self.mask = nn.functional.pad(is_real, (0, steps), value=True)
        self.prompt_positions = (is_real.cumsum(1) - 1).clamp(min=0)
        self.token, self.position = torch.zeros_like(prompts[:, :1]), prompts[:, :1].clone()
        self.prefill()
        self.decode = captured(lambda: self._forward(self.token, self.position))

    def prefill(self) -> Tensor:
        self.cache.reset()
        return self._forward(self.prompts, self.prompt_positions)

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        state = {"attention_mask": self.mask, "past_key_values": self.cache}
        logits = self.model(tokens, position_ids=positions, logits_to_keep=1, **state).logits
        self.token.copy_(logits.argmax(-1))
        self.position.copy_(positions[:, -1:] + 1)
        return logits


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    step()  # builds the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def logits_along(generation: Generation, tokens: Tensor) -> Tensor:
    """Every side is fed the same tokens, or one near tie would part them for good."""
    rows = [generation.prefill().float()]
    for token in tokens:
        generation.token.copy_(token)
        rows.append(generation.decode().to(torch.float32, copy=True))
    return torch.cat(rows)


def seconds(work: Callable[[], Tensor], times: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def load(arguments: argparse.Namespace) -> Any:
    options = {"dtype": torch.bfloat16, "attn_implementation": "sdpa"}
    if arguments.model:
        return AutoModelForCausalLM.from_pretrained(arguments.model, **options).cuda().eval()
    config = AutoConfig.from_pretrained(arguments.config) if arguments.config else ONE_BILLION
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, **options).eval()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a name on the Hugging Face Hub, or a folder")
    source.add_argument("--config", help="a config.json, to fill with random weights")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=1024, help="tokens in the longest prompt")
    parser.add_argument("--steps", type=int, default=64, help="tokens to decode")
    arguments = parser.parse_args()
    if min(arguments.batch, arguments.prompt, arguments.steps) < 1:
        parser.error("--batch, --prompt and --steps must be 1 or more")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return arguments


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    batch, longest, steps = arguments.batch, arguments.prompt, arguments.steps
    torch.manual_seed(0)
    stock = load(arguments)
    print(f"{stock.num_parameters() / 1e9:.2f}B parameters on {torch.cuda.get_device_name()}")

    prompts = torch.randint(stock.config.vocab_size, (batch, longest)).cuda()
    padding = torch.linspace(0, longest // 2, batch).long()
    is_real = (torch.arange(longest) >= padding[:, None]).cuda()
    models = {"ours": on_our_kernels(stock), "stock": stock, "fp32": copy.deepcopy(stock).float()}
    sides = {name: Generation(model, prompts, is_real, steps) for name, model in models.items()}

    tokens = torch.randint(stock.config.vocab_size, (min(steps, COMPARED_STEPS), batch, 1)).cuda()
    exact = logits_along(sides.pop("fp32"), tokens)
    errors = {
        name: (logits_along(side, tokens) - exact).abs().max() for name, side in sides.items()
    }

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for name in [*sides] * TIMED_ROUNDS:  # in turn, since a card's speed drifts
        times[name].append((seconds(sides[name].prefill, 1), seconds(sides[name].decode, steps)))
    print(f"{'':6}{'prefill, tokens/s':>20}{'decoding, tokens/s':>20}{'logits off fp32':>20}")
    for name, rounds in times.items():
        prefill, decoding = map(median, zip(*rounds, strict=True))
        rates = is_real.sum().item() / prefill, batch * steps / decoding
        print(f"{name:6}{rates[0]:20,.0f}{rates[1]:20,.0f}{errors[name]:20.4f}")
    if not errors["ours"] <= 2 * errors["stock"]:
        raise SystemExit("Our logits are further from fp32's than bf16 explains.")


if __name__ == "__main__":
    main()
