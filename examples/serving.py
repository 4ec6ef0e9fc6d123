"""One step of a server: a prompt and two decoding sequences over a paged cache, in one call."""

import numpy as np

import nvrtc_kernels as nk

HEADS, HEADS_KV, HEAD_DIM, PAGE = 8, 2, 128, 16
rng = np.random.default_rng(0)

# The pools lie as (pages, page, heads, head size), and are given as transposed views.
k, v = rng.standard_normal((2, 192, PAGE, HEADS_KV, HEAD_DIM)).astype(np.float16).swapaxes(2, 3)
table = rng.permutation(192).astype(np.int32).reshape(3, 64)
offsets = np.int32([0, 300, 301, 302])  # 300 queries, then one, then one
lengths = np.int32([300, 1000, 77])  # of the keys, the new ones included
q = rng.standard_normal((302, HEADS, HEAD_DIM)).astype(np.float16)

o = nk.attention_varlen(
    q, k, v, offsets, page_table=table, seq_len_kv=lengths, causal=True, align="bottom_right"
)

# The second sequence again, as a prefix of 32 pages that others could share, and its own rest.
query = q[300][None, :, None]
prefix, rest = (
    nk.attention(query, k, v, page_table=pages, seq_len_kv=np.int32([keys]), return_stats=True)
    for pages, keys in ((table[1:2, :32], 512), (table[1:2, 32:], 488))
)
merged, _ = nk.merge_attention(*prefix, *rest)
np.testing.assert_allclose(merged[0, :, 0], o[300], atol=1e-3)
print("Passed")
