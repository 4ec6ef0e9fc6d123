"""Real kernels that compile in a moment."""

import nvrtc_kernels as nk


def tiny(number=0, target="sm_90a", name="fill"):
    source = f'extern "C" __global__ void {name}(int* x) {{ *x = {number}; }}'
    return nk.compile(source, name, target=target)


def counting(work):
    """Its result, and how it moved the counts of hits, misses, compiles and shared hits."""
    before, result, after = nk.stats(), work(), nk.stats()
    names = ("hits", "misses", "compiles", "shared_hits")
    moved = {name: getattr(after, name) - getattr(before, name) for name in names}
    return result, {name: amount for name, amount in moved.items() if amount}


COMPILED = {"misses": 1, "compiles": 1}
