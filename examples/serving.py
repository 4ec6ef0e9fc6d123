"""A small server loop on a public checkpoint, with a paged KV cache and continuous batching.

    python examples/serving.py                      # SmolLM2-135M
    python examples/serving.py --batch-invariant    # each request gets the bits that it would alone

Requests join and leave at any step. A new prompt shares its call with the others' decoding, and one
CUDA graph serves every step that only decodes. The model must have Llama's architecture.
"""

import argparse
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import nvrtc_kernels.interop.torch as nkt

PAGE = 16
STEPS_BETWEEN_ARRIVALS = 3
QUESTIONS = [
    "What is the capital of Japan?",
    "Write a short poem about the sea.",
    "Explain in two sentences why the sky is blue.",
    "Name three prime numbers.",
    "How does a bicycle pump work?",
    "Translate 'good morning' into French.",
]


@dataclass
class Request:
    tokens: list[int]  # the prompt, and then the answer
    most_tokens: int
    cached: int = 0  # of those tokens
    pages: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)


class Server:
    def __init__(self, model: Any, seats: int, most_tokens: int, is_invariant: bool) -> None:
        self.model, self.seats, self.is_invariant = model, seats, is_invariant
        self.width = -(-most_tokens // PAGE)  # of the page table
        self.free_pages = list(range(1, 1 + seats * self.width))  # empty seats write to page 0
        config, head_dim = model.config, model.model.layers[0].self_attn.head_dim
        shape = (1 + len(self.free_pages), PAGE, config.num_key_value_heads, head_dim)
        self.pools = torch.zeros(
            config.num_hidden_layers, 2, *shape, dtype=model.dtype, device=model.device
        )
        self.stop_tokens = (
            torch.tensor(model.generation_config.eos_token_id or []).view(-1).tolist()
        )
        self.running: list[Request] = []
        self.waiting: deque[Request] = deque()
        self.decoding_seconds: list[float] = []

        # PyTorch's own products and means add in an order that depends on the number of rows.
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.forward = partial(self._linear, layer)
            elif type(layer).__name__.endswith("RMSNorm"):
                weight, eps = layer.weight, layer.variance_epsilon
                layer.forward = partial(
                    nn.functional.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps
                )
        AttentionInterface.register("this server", self._attend)
        model.set_attn_implementation("this server")

        self.graph, self.graph_batch = torch.cuda.CUDAGraph(), self._describe([], seats)
        self._forward(self.graph_batch, longest=1)  # builds the kernels
        with torch.cuda.graph(self.graph):
            self.graph_logits = self._forward(self.graph_batch, longest=1)

    def step(self) -> None:
        """Gives every running request one more token."""
        while self.waiting and len(self.running) < self.seats:
            self.running.append(self.waiting.popleft())
        for request in self.running:
            while len(request.pages) * PAGE < len(request.tokens):
                request.pages.append(self.free_pages.pop())

        longest = max(len(each.tokens) - each.cached for each in self.running)
        if longest > 1:
            logits = self._forward(self._describe(self.running, len(self.running)), longest)
        else:
            for name, values in self._describe(self.running, self.seats).items():
                self.graph_batch[name].copy_(values)
            started = time.perf_counter()
            self.graph.replay()
            torch.cuda.synchronize()
            self.decoding_seconds.append(time.perf_counter() - started)
            logits = self.graph_logits.clone()

        chosen, staying = logits.argmax(-1).tolist(), []
        for request, row, token in zip(self.running, logits, chosen, strict=False):
            request.cached = len(request.tokens)
            request.tokens.append(token)
            request.logits.append(row)
            if token in self.stop_tokens or len(request.tokens) >= request.most_tokens:
                self.free_pages += request.pages
            else:
                staying.append(request)
        self.running = staying

    def _describe(self, requests: list[Request], seats: int) -> dict[str, Tensor]:
        """A step's tokens, end to end. An empty seat has one token and no keys."""
        requests = requests + [Request([0], 0, pages=[0])] * (seats - len(requests))
        new = [(each, i) for each in requests for i in range(each.cached, len(each.tokens))]
        batch = {
            "tokens": [each.tokens[i] for each, i in new],
            "positions": [i for _, i in new],
            "slots": [each.pages[i // PAGE] * PAGE + i % PAGE for each, i in new],
            "offsets": [0, *accumulate(len(each.tokens) - each.cached for each in requests)],
            "lengths": [len(each.tokens) if each.most_tokens else 0 for each in requests],
            "table": [each.pages + [0] * (self.width - len(each.pages)) for each in requests],
        }
        options = {"dtype": torch.int32, "device": self.model.device}
        return {name: torch.tensor(values, **options) for name, values in batch.items()}

    def _forward(self, batch: dict[str, Tensor], longest: int) -> Tensor:
        """The logits of each request's last token."""
        options = {"position_ids": batch["positions"][None], "use_cache": False}
        options |= {"logits_to_keep": batch["offsets"][1:] - 1, "batch": batch, "longest": longest}
        return self.model(batch["tokens"][None], **options).logits[0]

    def _attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **given: Any) -> Any:
        batch, pools = given["batch"], self.pools[layer.layer_idx]
        for pool, new in zip(pools, (k, v), strict=True):
            pool.flatten(0, 1)[batch["slots"]] = new[0].transpose(0, 1)
        o = nkt.attention_varlen(
            q[0].transpose(0, 1),
            *pools.transpose(2, 3),
            batch["offsets"],
            page_table=batch["table"],
            seq_len_kv=batch["lengths"],
            max_len_q=given["longest"],
            scale=given["scaling"],
            causal=True,
            align="bottom_right",
            batch_invariant=self.is_invariant,
        )
        return o[None], None

    def _linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        y = nkt.gemm(x[0], layer.weight.T, batch_invariant=self.is_invariant)[None]
        return y if layer.bias is None else y + layer.bias


def serve(server: Server, prompts: list[list[int]], new_tokens: int) -> list[Request]:
    requests = [Request(list(prompt), len(prompt) + new_tokens) for prompt in prompts]
    arriving = deque(requests)
    for step in count():
        if arriving and step % STEPS_BETWEEN_ARRIVALS == 0:
            server.waiting.append(arriving.popleft())
        if server.waiting or server.running:
            server.step()
        elif not arriving:
            break
    return requests


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seats", type=int, default=4, help="requests that run at once")
    parser.add_argument("--tokens", type=int, default=48, help="the most in an answer")
    parser.add_argument("--batch-invariant", action="store_true")
    given = parser.parse_args()
    if min(given.seats, given.tokens) < 1:
        parser.error("--seats and --tokens must be 1 or more")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    return given


@torch.no_grad()
def main() -> None:
    given = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16).cuda().eval()
    chats = [[{"role": "user", "content": question}] for question in given.questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    server = Server(
        model, given.seats, max(map(len, prompts)) + given.tokens, given.batch_invariant
    )

    together = serve(server, prompts, given.tokens)
    for question, prompt, request in zip(given.questions, prompts, together, strict=True):
        answer = tokenizer.decode(request.tokens[len(prompt) :], skip_special_tokens=True)
        print(f"{question!r}\n    {answer!r}")
    if server.decoding_seconds:
        print(f"A decoding step takes {median(server.decoding_seconds) * 1e3:.2f} ms.")

    alone = [serve(server, [prompt], given.tokens)[0] for prompt in prompts]
    same = sum(
        torch.equal(torch.stack(a.logits), torch.stack(b.logits))
        for a, b in zip(together, alone, strict=True)
    )
    print(f"{same} of {len(prompts)} requests have the same logits, bit for bit, as when alone.")


if __name__ == "__main__":
    main()
