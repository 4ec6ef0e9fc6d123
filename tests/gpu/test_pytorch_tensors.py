"""PyTorch tensors that are more than their memory, or less."""

import numpy as np
import pytest

import nvrtc_kernels as nk
from tests.gpu.test_gemm import exact_product
from tests.gpu.test_launch import PLAN
from tests.support.driver import OwnGraph

COPY = "__global__ void copy(short* from, short* to) { to[threadIdx.x] = from[threadIdx.x]; }"


@pytest.fixture
def warm(integers):
    """Operands of a form that has been seen, so that the next call takes the warm path."""
    a, b, out = (integers(64, 64) for _ in range(3))
    nk.gemm(a, b), nk.gemm(a, b, out=out)
    return a, b, out


@pytest.mark.parametrize("size", [0, 4096])
@pytest.mark.parametrize("first", [0, 1])
def test_a_storage_that_was_shrunk_is_refused(warm, integers, first, size):
    x = integers(2, 64, 64)[first]
    x.untyped_storage().resize_(size)
    for operands, options in (((x, warm[1]), {}), (warm[:2], {"out": x})):
        with pytest.raises(nk.SpecError, match="storage was freed or resized"):
            nk.gemm(*operands, **options)


def test_a_fake_tensor_is_refused(torch, warm):
    fake = torch._subclasses.FakeTensorMode().from_tensor(warm[0])
    with pytest.raises(nk.UnsupportedError, match="b is a FakeTensor"):
        nk.gemm(warm[0], fake)


def test_distributed_tensors_are_refused(torch, warm):
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed import tensor

    import nvrtc_kernels.interop.torch as nkt

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        shared = tensor.DTensor.from_local(warm[0], tensor.init_device_mesh("cuda", (1,)))
        for call in (nk.gemm, nkt.gemm):
            with pytest.raises(nk.UnsupportedError, match="is a DTensor"):
                call(shared, shared, shared)
        with pytest.raises(nk.UnsupportedError, match="c is a AsyncCollectiveTensor"):
            nk.gemm(*warm[:2], collectives.AsyncCollectiveTensor(warm[2]))
    finally:
        torch.distributed.destroy_process_group()


def test_a_subclass_with_memory_of_its_own_is_taken(torch, warm):
    a, b, _ = warm
    tagged = a.as_subclass(type("Tagged", (torch.Tensor,), {}))
    assert torch.equal(nk.gemm(tagged, b), exact_product(a, b))


def test_transforms_and_traces_are_refused(torch, warm):
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    a, b, out = warm
    launch = PLAN.bind(a, b)
    with forward_ad.dual_level(), pytest.raises(nk.UnsupportedError, match="tangent"):
        nk.gemm(forward_ad.make_dual(a, out), b)
    for call in (lambda x: nk.gemm(x, b), lambda x: launch()):
        for trace in (make_fx(call), make_fx(call, pre_dispatch=True)):
            with pytest.raises(nk.UnsupportedError, match="tracing"):
                trace(a)
        with pytest.raises(nk.UnsupportedError, match="tracing"):
            torch.jit.trace(call, a)
    for transform, x in ((torch.func.vmap, a[None]), (torch.func.functionalize, a)):
        with pytest.raises(nk.UnsupportedError, match="transform"):
            transform(lambda x: nk.gemm(x, b))(x)


def test_a_mode_that_only_watches_and_torch_compile_get_the_right_result(torch, warm):
    from torch.utils.flop_counter import FlopCounterMode

    a, b, other = warm
    with FlopCounterMode(display=False):
        assert torch.equal(nk.gemm(a, b), exact_product(a, b))
    compiled = torch.compile(lambda x: nk.gemm(x + 1, b) * 2, backend="aot_eager")
    for x in (a, other, a[:23], a):
        assert torch.equal(compiled(x), 2 * exact_product(x + 1, b))


def test_a_view_that_is_negated_by_a_flag(torch, integers):
    z, b = torch.view_as_complex(integers(64, 64, 2).float()), integers(64, 64).float()
    assert torch.equal(nk.gemm(z.imag, b), z.imag @ b)
    negated = z.conj().imag
    assert torch.equal(nk.gemm(negated, b), -z.imag @ b)
    with pytest.raises(nk.SpecError, match="out is a view that PyTorch negates"):
        nk.gemm(b, b, out=negated)
    with pytest.raises(nk.UnsupportedError, match="resolve_neg"):
        nk.Plan(nk.GemmSpec(dtype="fp32", layout_b="row")).bind(negated, b)


@pytest.mark.parametrize("how", ["call", "launch", "graph", "own kernel", "mixed libraries"])
def test_autograd_is_told_of_a_result_written_in_place(torch, warm, how, request):
    a, b, out = warm
    if how == "mixed libraries":
        b = request.getfixturevalue("cupy").from_dlpack(b)
    write = {
        "launch": lambda: PLAN.bind(a, b, out=out),
        "graph": lambda: nk.Graph([PLAN.bind(a, b, out=out)]).launch,
        "own kernel": lambda: nk.bind(nk.compile(COPY, "copy"), a, out, grid=1, block=64),
    }.get(how, lambda: lambda: nk.gemm(a, b, out=out))()
    weight = torch.ones_like(a, requires_grad=True)
    of_read, of_written = (weight * a).sum(), (weight * out).sum()
    write()
    of_read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        of_written.backward()


@pytest.mark.parametrize("move", [lambda x: x.cpu().cuda(), lambda x: x.weight.resize_(999, 999)])
def test_a_launch_whose_tensor_has_moved_is_refused(torch, integers, move):
    layer = torch.nn.Linear(64, 64).half().cuda().requires_grad_(False)
    launch = PLAN.bind(integers(64, 64), layer.weight)
    graph = nk.Graph([launch])
    move(layer)
    for use in (launch, graph.launch, lambda: nk.Graph([launch])):
        with pytest.raises(nk.SpecError, match="has moved to other memory"):
            use()


def test_the_callers_graph_keeps_the_memory_of_a_tensor_that_moves(torch, warm, device):
    a, b, out = warm
    wanted = exact_product(a, b)
    with device:
        graph = OwnGraph(PLAN.bind(a, b, out=out))
        b.data = torch.zeros_like(b)
        others = [torch.full_like(a, np.nan) for _ in range(64)]
        graph.launch()
    assert torch.equal(out, wanted)
    assert all(each.isnan().all() for each in others)
