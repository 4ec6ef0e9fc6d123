"""Prints the seconds of a cold compile, and the peak memory of a step, for one model and back end.

python benchmarks/compile_cost.py GPT-2 train inductor
"""

import argparse
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["Llama", "GPT-2", "ViT"])
    parser.add_argument("mode", choices=["train", "prefill"])
    parser.add_argument("backend", choices=["inductor", "nvrtc_kernels"])
    parser.add_argument("--caches", type=Path, help="An empty folder to fill, and to keep.")
    given = parser.parse_args()
    with TemporaryDirectory() as temporary:
        for name in ("TORCHINDUCTOR_CACHE_DIR", "NVRTC_KERNELS_CACHE"):
            os.environ[name] = str((given.caches or Path(temporary)) / name)
        import torch

        from nvrtc_kernels.testbed.bench.compiled import MODELS, steps_of

        (case,) = (each for each in MODELS if given.model in each)
        step, started = steps_of(case, given.mode == "train")(given.backend), time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"{case}, {given.mode}, {given.backend}: {seconds:.1f} s, {peak:.2f} GB")


if __name__ == "__main__":
    main()
