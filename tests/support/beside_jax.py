"""Lets PyTorch capture graphs in a process where JAX has used the GPU."""

from functools import cache


@cache
def make_captures_thread_local():
    """A thread of XLA's queries its streams every 5 s, which would ruin a global capture."""
    try:
        from torch.cuda import CUDAGraph
    except ImportError:
        return
    begin = CUDAGraph.capture_begin

    def capture_begin(graph, *pool, **options):
        begin(graph, *pool, **options | {"capture_error_mode": "thread_local"})

    CUDAGraph.capture_begin = capture_begin
