"""Five kinds of attention, each from one expression, beside PyTorch with a dense mask or bias."""

import torch

import nvrtc_kernels as nk

batch, heads, length = 2, 4, 1000
q, k, v = torch.randn(3, batch, heads, length, 64, dtype=torch.bfloat16, device="cuda")
j = torch.arange(length, device="cuda")
i = j[:, None]


def compare(o, dense, queries=q):
    operands = (x.float() for x in (queries, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*operands, dense)
    torch.testing.assert_close(o.float(), expected, atol=2e-2, rtol=2e-2)


# Documents packed in one sequence.
doc = torch.randint(5, (batch, length), device="cuda").sort().values
o = nk.attention(q, k, v, causal=True, mask="doc[b, i] == doc[b, j]", inputs={"doc": doc})
compare(o, (j <= i) & (doc[:, None, :, None] == doc[:, None, None]))

# A prefix LM: the prompt sees all of itself.
prompt = torch.tensor([100, 450], device="cuda")
o = nk.attention(q, k, v, mask="j <= i or j < prompt[b]", inputs={"prompt": prompt})
compare(o, (j <= i) | (j < prompt[:, None, None, None]))

# Chunked local attention.
o = nk.attention(q, k, v, causal=True, mask="i // size == j // size", inputs={"size": 256})
compare(o, (j <= i) & (i // 256 == j // 256))

# A table of relative positions.
table = torch.randn(heads, 65, device="cuda")
o = nk.attention(q, k, v, score="s + table[h, clip(j - i, -32, 32) + 32]", inputs={"table": table})
compare(o, table[:, (j - i).clip(-32, 32) + 32])

# Speculative decoding: the last tokens are a tree of drafts, and each sees its ancestors.
parents = [0, 0, 0, 1, 1, 2, 3]
tree = torch.eye(len(parents), dtype=torch.bool, device="cuda")
for node, parent in enumerate(parents):
    tree[node] |= tree[parent].clone()
drafts = q[:, :, -len(parents) :]
mask = "j < delta or tree[i, j - delta]"
o = nk.attention(drafts, k, v, align="bottom_right", mask=mask, inputs={"tree": tree})
compare(o, torch.nn.functional.pad(tree, (length - len(parents), 0), value=True), drafts)
