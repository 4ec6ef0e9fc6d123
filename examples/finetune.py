"""Fine-tunes a small public model on our attention, beside stock PyTorch.

    python examples/finetune.py                     # SmolLM2-135M, on Python's reference manual
    python examples/finetune.py --model openai-community/gpt2 --text notes.txt

Both sides start from the same weights and see the same batches, so their losses should agree.
"""

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, median

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import nvrtc_kernels.interop.torch as nkt
from nvrtc_kernels.interop.transformers import IMPLEMENTATION

REPORTED_STEPS = 20  # that each line of the table is a mean of


def train(model: nn.Module, batches: Tensor) -> tuple[list[float], float]:
    """Each step's loss, and the median seconds that a step took."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    losses, seconds = [], []
    for tokens in batches:
        started = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    return losses, median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--linears", action="store_true", help="use our linear layers too")
    given = parser.parse_args()

    text = given.text.read_text("utf-8-sig") if given.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(given.model)(text, verbose=False).input_ids)
    if len(tokens) < given.length:
        parser.error(f"The text has {len(tokens)} tokens, which is fewer than --length.")
    windows = tokens.unfold(0, given.length, 1)
    torch.manual_seed(0)
    batches = windows[torch.randint(len(windows), (given.steps, given.batch))].cuda()

    stock = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).cuda()
    ours = nkt.replace_linears(copy.deepcopy(stock)) if given.linears else copy.deepcopy(stock)
    ours.set_attn_implementation(IMPLEMENTATION)
    losses, seconds = zip(*(train(model, batches) for model in (ours, stock)), strict=True)

    print(f"{'steps':>9} {'ours':>8} {'stock':>8}")
    for first in range(0, given.steps, REPORTED_STEPS):
        last = min(first + REPORTED_STEPS, given.steps)
        print(f"{f'{first + 1}-{last}':>9}", *(f"{mean(each[first:last]):8.4f}" for each in losses))
    print(f"{'ms a step':>9}", *(f"{each * 1e3:8.1f}" for each in seconds))


if __name__ == "__main__":
    main()
