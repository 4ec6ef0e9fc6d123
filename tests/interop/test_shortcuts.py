"""A drop-in that has seen a call before must still notice all that differs in the next."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import nvrtc_kernels as nk
import nvrtc_kernels.interop.torch as nkt
from nvrtc_kernels.plans.dispatch import Dispatcher, forget_all_forms

pytestmark = pytest.mark.usefixtures("on_gpu")

DEPTH = 4096  # so that K is split, in scratch memory


@pytest.fixture
def dispatches(monkeypatch):
    """Gets an entry for each call that takes no shortcut."""
    calls, real = [], Dispatcher.call
    monkeypatch.setattr(Dispatcher, "call", lambda *x: calls.append(x) or real(*x))
    return calls


@pytest.fixture
def warm(integers, dispatches):
    forget_all_forms()
    x, w = integers(8, DEPTH), integers(64, DEPTH)
    for _ in range(4):
        dispatches.clear()
        nkt.linear(x, w)
    assert not dispatches
    return x, w


def assert_right(x, w):
    assert torch.equal(nkt.linear(x, w), (x.double() @ w.double().T).to(x.dtype))


def test_other_tensors_of_the_same_form_take_it(warm, integers, dispatches):
    assert_right(integers(8, DEPTH), integers(64, DEPTH))
    assert not dispatches
    forget_all_forms()
    assert_right(*warm)
    assert dispatches


def test_tensors_of_the_same_shape_that_differ_otherwise(warm, integers):
    x, w = warm
    shifted = integers(8 * DEPTH + 1)[1:].view_as(x)
    for _ in range(4):
        assert_right(x.bfloat16(), w.bfloat16())
        assert_right(x, w.T.contiguous().T)
        assert_right(x[:1].expand_as(x), w)
        assert_right(torch._neg_view(x), w)
        assert_right(shifted, w)
        assert_right(x, w)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse)")
def test_tensors_with_no_plain_memory_are_refused(warm):
    x, w = warm
    freed = w.clone()
    freed.untyped_storage().resize_(0)
    for other in (freed, w.cpu(), w.to_sparse_csr(), torch.nested.nested_tensor(list(w))):
        with pytest.raises(nk.Error):
            nkt.linear(x, other)


def test_gradients_and_autocast(warm):
    x, w = warm
    leaf = w.clone().requires_grad_()
    for _ in range(4):
        with torch.no_grad():
            assert not nkt.linear(x, leaf).requires_grad
        assert nkt.linear(x, leaf).requires_grad
    with torch.autocast("cuda", torch.bfloat16):
        assert nkt.linear(x, w).dtype is torch.bfloat16
    with forward_ad.dual_level(), pytest.raises(nk.UnsupportedError):
        nkt.linear(forward_ad.make_dual(x, x), w)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_operator(warm, base):
    seen = []

    def note(self, function, types, arguments=(), keywords=None):
        seen.append(str(function))
        return function(*arguments, **keywords or {})

    method = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    with type("Mode", (base,), {method: note})():
        nkt.linear(*warm)
    assert any("nvrtc_kernels" in name for name in seen)


def test_on_another_stream_and_in_a_graph(warm, integers, dispatches):
    (x, w), graph = warm, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = nkt.linear(x, w)
    x.copy_(integers(8, DEPTH))
    graph.replay()
    assert not dispatches
    assert torch.equal(y, (x.double() @ w.double().T).half())


def test_attention_tells_its_options_apart(normal, dispatches):
    q, (k, v) = normal(2, 4, 3, 64), normal(2, 2, 2, 300, 64)
    short, long = (torch.tensor(each, device="cuda") for each in ([9, 200], [300, 100]))
    kinds = [{}, {"scale": 1.0}, {"scale": 0.5}, {"window": (9, 0), "align": "top_left"}]
    kinds += [{"causal": True, "align": align} for align in ("top_left", "bottom_right")]
    kinds += [{"seq_len_kv": short}, {"seq_len_kv": long}, {"start_kv": short}]
    expected = [nk.attention(q, k, v, **each) for each in kinds]
    for _ in range(4):
        dispatches.clear()
        for options, wanted in zip(kinds, expected, strict=True):
            assert torch.equal(nkt.attention(q, k, v, **options), wanted)
    assert not dispatches
