from hypothesis import given, settings
from hypothesis import strategies as st

import nvrtc_kernels as nk
from nvrtc_kernels.core.dtypes import BF16
from nvrtc_kernels.core.options import Options
from nvrtc_kernels.core.program import KernelStep, TensorMap
from nvrtc_kernels.core.targets import HOPPER
from nvrtc_kernels.core.tensor import Tensor
from tests.support.attention_calls import MODIFIED_SPECS, attention_calls
from tests.support.cards import cards, usual_card
from tests.support.interpreter import Interpreter

head_sizes = st.integers(1, 32).map(lambda n: 8 * n) | st.integers(1, 512)
DTYPES = [{"dtype": dtype} for dtype in ("fp16", "bf16", "e4m3")]
DTYPES += [{"dtype_kv": "e5m2"}, {"dtype": "e4m3", "mx": True}, {"dtype_kv": "e4m3", "mx": True}]
specs = st.builds(
    lambda head_dim, dtypes, **fields: nk.AttentionSpec(head_dim, **dtypes, **fields),
    head_sizes,
    head_dim_v=head_sizes,
    dtypes=st.sampled_from(DTYPES),
    out_dtype=st.sampled_from([None, "fp32", "e4m3"]),
    causal=st.booleans(),
    window=st.booleans(),
    batch_invariant=st.booleans(),
    bias=st.sampled_from([None, "bf16", "fp32"]),
)


@settings(max_examples=300)
@given(spec=specs | st.sampled_from(MODIFIED_SPECS), card=cards, data=st.data())
def test_any_call_lowers_to_the_specs_own_kernels_on_views_that_tma_takes(spec, card, data):
    call = data.draw(attention_calls(spec, longest=40))
    arguments = call.arguments(lambda placed: placed)
    arguments["out"] = tuple(map(arguments.pop, ("out", "stats", "amax")))
    arguments |= {name: x for name, x in call.options.items() if name != "causal"}
    parts, _, options = spec._call(**arguments, return_stats=True, return_amax=True)
    tensors = {name: placed.tensor(name) for name, placed in parts.items()}
    spec._results(tensors, options)
    program = spec._lower(tensors, options, card, None)
    assert set(program.variants) <= set(spec._variants(usual_card(card), None))
    interpreter = Interpreter(program, parts, {})
    for step in filter(lambda step: isinstance(step, KernelStep), program.steps):
        interpreter.check_launch(step)
        for argument in step.arguments.values():
            if isinstance(argument, TensorMap):
                interpreter.resolve(argument)


@settings(max_examples=300)
@given(specs | st.sampled_from(MODIFIED_SPECS), cards.map(usual_card))
def test_every_spec_has_a_kernel_that_fits(spec, target):
    kernel = spec._variants(target, None)[0]
    assert kernel.shared_bytes * kernel.blocks_per_sm <= target.shared_bytes
    assert kernel.traits.stages >= (4 if target.is_hopper and not spec._is_wide else 2)
    assert spec._variants(target, nk.candidates(spec, target.name)[0])[0] == kernel


def test_no_bias_is_ever_copied():
    tensors = {name: Tensor.dense(name, BF16, (1, 1, 4097, 64)) for name in ("q", "k", "v", "out")}
    for shape in ((4097, 4097), (4097, 1), (4097,)):
        tensors["bias"] = Tensor.dense("bias", BF16, shape)
        assert (
            nk.AttentionSpec(64, bias="bf16")
            ._lower(tensors, Options(), HOPPER, None)
            .workspace_bytes
            == 0
        )


def test_heads_share_their_lists_unless_the_mask_tells_them_apart():
    def scratch(**mask):
        spec = nk.AttentionSpec(64, batch=1, heads=64, seq_q=128, seq_kv=128 * 63, **mask)
        return nk.notes(spec, target="sm_90a").workspace_bytes

    assert scratch(mask="j % 2") == scratch(mask_tensor=True) == 256
    assert scratch(mask="j % 2 == h % 2") == 64 * 256


def test_the_result_ignores_strides_that_mean_nothing():
    assert Tensor("q", BF16, (2, 3, 5, 8), (0, 8, 24, 1)).meaningful_order == [0, 2, 1, 3]
    assert Tensor("q", BF16, (2, 1, 5, 8), (40, 1, 8, 1)).meaningful_order == [0, 1, 2, 3]


@given(extents=st.tuples(*[st.integers(1, 9000)] * 3), causal=st.booleans(), card=cards)
def test_a_spec_of_exact_extents_lists_the_kernel_of_any_card(extents, causal, card):
    heads, seq_q, seq_kv = extents
    spec = nk.AttentionSpec(64, causal=causal, batch=1, heads=heads, seq_q=seq_q, seq_kv=seq_kv)
    lengths = {"q": seq_q, "k": seq_kv, "v": seq_kv, "out": seq_q}
    tensors = {name: Tensor.dense(name, BF16, (1, heads, n, 64)) for name, n in lengths.items()}
    assert set(spec._lower(tensors, Options(), card, None).variants) <= set(
        spec._variants(usual_card(card), None)
    )


def test_tall_tiles_are_for_long_sequences():
    def queries(length):
        spec = nk.AttentionSpec(128, causal=True, seq_q=length, seq_kv=length)
        return nk.candidates(spec, "sm_90a")[0].tile[0]

    assert (queries(1024), queries(16_384)) == (128, 192)
