"""Under `batch_invariant`, a sequence's bits depend on nothing but the sequence."""

from dataclasses import replace

import pytest

import nvrtc_kernels as nk
from nvrtc_kernels.ops.quantize.reference import data_of
from tests.gpu.test_decoding import FAMILIES
from tests.gpu.test_gemm import assert_passes
from tests.gpu.test_served_attention import each
from tests.support.served_calls import LATENT, SERVED_SPECS, shuffled_pages

LAYERS = {
    "gqa": (8, 2, 128, "bfloat16", {}),
    "fp8": (8, 2, 128, "float8_e4m3fn", {}),
    "window": (8, 2, 128, "bfloat16", {"window": (1777, 0)}),
    "latent": (16, 1, 576, "bfloat16", {}),
    "latent, 64 heads": (64, 1, 576, "bfloat16", {}),
}
# Each sequence's queries and keys.
LENGTHS = [(1, 4700), (300, 2000), (2, 2500), (1, 9), (40, 40), (4, 3001), (1, 1100), (5, 4800)]
ROOM = 4800


@each([*SERVED_SPECS[:3], SERVED_SPECS[9], replace(LATENT, packed=True), nk.AttentionSpec(128)])
def test_the_results_are_right(spec):
    sizes = {"batch": 40, "heads": 4, "seq_q": 120 if spec.packed else 6, "seq_kv": 2560}
    assert_passes(replace(spec, batch_invariant=True, **sizes), padded=True)


@FAMILIES
@pytest.mark.parametrize("layer", LAYERS)
def test_the_batch_the_padding_and_the_pages_change_no_bit(torch, layer, family):
    heads, heads_kv, size, dtype, options = LAYERS[layer]
    options = options | {"causal": True, "align": "bottom_right", "batch_invariant": True}
    options |= {"config": nk.AttentionConfig(family=family), "out_dtype": "fp32"}
    torch.manual_seed(0)
    len_q, len_kv = torch.tensor(LENGTHS, device="cuda", dtype=torch.int32).T
    q = torch.randn(len(LENGTHS), heads, 300, size, device="cuda").bfloat16()
    k, v = torch.randn(2, len(q), heads_kv, ROOM, size, device="cuda").to(getattr(torch, dtype))

    def cache(k, v):
        return (k, k[..., :512]) if size == 576 else (k, v)

    alone = [
        nk.attention(q[[b], :, :n], *cache(*(x[b : b + 1, :, :keys] for x in (k, v))), **options)[0]
        for b, (n, keys) in enumerate(LENGTHS)
    ]

    shifted = [torch.cat([x[:, :, :37], x], 2) for x in (k, v)]
    padding = {"seq_len_q": len_q, "seq_len_kv": len_kv + 37, "start_kv": len_q.new_tensor(37)}
    padded = nk.attention(q, *cache(*shifted), **padding, **options)
    for o, wanted in zip(padded, alone, strict=True):
        assert torch.equal(o[:, : wanted.shape[1]], wanted)
        assert not o[:, wanted.shape[1] :].any()

    for page_size, order in (
        (16, [7, 6, 5, 4, 3, 2, 1, 0]),
        (480, [0, 3, 6] * 100),
        (5, [1, 0, 2]),
    ):
        *pools, table = shuffled_pages(k, v, page_size)
        tokens = torch.cat([q[b, :, : LENGTHS[b][0]] for b in order], 1).transpose(0, 1)
        offsets = torch.cat([len_q.new_zeros(1), len_q[order].cumsum(0).int()])
        served = {"page_table": table[order], "seq_len_kv": len_kv[order]}
        for hint in (None, int(len_q[order].max())):
            o = nk.attention_varlen(
                tokens, *cache(*pools), offsets, max_len_q=hint, **served, **options
            )
            assert torch.equal(o.transpose(0, 1), torch.cat([alone[b] for b in order], 1))


@pytest.mark.parametrize("out_dtype", ["fp32", "e4m3"])
@pytest.mark.parametrize(("heads", "size"), [(8, 128), (64, 320)])
def test_a_cluster_a_chain_and_the_combine_kernel_agree(torch, heads, size, out_dtype):
    """On Hopper, a lone sequence of the small heads gets a cluster, and most of a batch of the wide
    ones get chains."""
    torch.manual_seed(0)
    q = torch.randn(140, heads, 1, size, device="cuda").bfloat16()
    k, v = torch.randn(2, 140, 1, 2500, size, device="cuda").bfloat16()
    options = {"sinks": 8 * torch.rand(heads, device="cuda"), "out_dtype": out_dtype}

    def results(part, **own):
        o, stats = nk.attention(q[part], k[part], v[part], return_stats=True, **options, **own)
        return data_of(o).float(), stats

    whole = results(slice(None), batch_invariant=True)
    for part in (slice(1), slice(139, None)):
        for alone, among in zip(results(part, batch_invariant=True), whole, strict=True):
            assert torch.equal(alone, among[part])
    torch.testing.assert_close(
        whole, results(slice(None)), atol=4e-3, rtol=2**-3 * (out_dtype == "e4m3")
    )


def test_a_wrong_hint_still_gives_right_results(torch):
    q = torch.randn(90, 8, 128, device="cuda").bfloat16()
    k, v = torch.randn(2, 6000, 2, 128, device="cuda").bfloat16()
    offsets = torch.tensor([[0, 1, 90], [0, 3000, 6000]], device="cuda", dtype=torch.int32)
    o = nk.attention_varlen(q, k, v, *offsets, batch_invariant=True, max_len_q=1)
    torch.testing.assert_close(o, nk.attention_varlen(q, k, v, *offsets), atol=2e-3, rtol=1e-2)
