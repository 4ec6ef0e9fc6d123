"""Trains a small Flax transformer on packed documents, each with a prefix that is seen both ways.

Each document is a few random tokens, and then the same again. The model learns to copy them.
"""

import sys

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import nvrtc_kernels.interop.jax as nkj

VOCABULARY, WIDTH, HEADS, LAYERS = 32, 128, 2, 2
BATCH, DOCUMENTS, PREFIX, STEPS = 16, 8, 16, 100
MASK = "doc[i] == doc[j] and (j <= i or is_prefix[j])"

doc, position = jnp.divmod(jnp.arange(DOCUMENTS * 2 * PREFIX), 2 * PREFIX)
is_prefix = position < PREFIX


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.weight = nnx.Param(rngs.normal((inputs, outputs)) * inputs**-0.5)
        self.bias = nnx.Param(jnp.zeros(outputs))

    def __call__(
        self, x: jax.Array, epilogue: str = "acc + bias", **inputs: jax.Array
    ) -> jax.Array:
        operands = (each.astype(jnp.bfloat16) for each in (x, self.weight[...]))
        return nkj.gemm(*operands, epilogue=epilogue, inputs={"bias": self.bias[...], **inputs})


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first_norm, self.second_norm = (nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.qkv, self.out = Linear(WIDTH, 3 * WIDTH, rngs), Linear(WIDTH, WIDTH, rngs)
        self.up, self.down = Linear(WIDTH, 4 * WIDTH, rngs), Linear(4 * WIDTH, WIDTH, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.first_norm(x)).reshape(*x.shape[:2], 3, HEADS, -1)
        q, k, v = (qkv[:, :, i].swapaxes(1, 2) for i in range(3))
        o = nkj.attention(q, k, v, mask=MASK, inputs={"doc": doc, "is_prefix": is_prefix})
        x = self.out(o.swapaxes(1, 2).reshape(x.shape), "acc + bias + skip", skip=x)
        return self.down(
            self.up(self.second_norm(x), "gelu(acc + bias)"), "acc + bias + skip", skip=x
        )


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens, self.positions = (
            nnx.Embed(n, WIDTH, rngs=rngs) for n in (VOCABULARY, 2 * PREFIX)
        )
        self.blocks = nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))
        self.head = Linear(WIDTH, VOCABULARY, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = (self.tokens(tokens) + self.positions(position)) * WIDTH**0.5
        return self.head(self.blocks(x.astype(jnp.bfloat16))).astype(jnp.float32)


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, key: jax.Array) -> jax.Array:
    prefixes = jax.random.randint(key, (BATCH, DOCUMENTS, PREFIX), 0, VOCABULARY)
    tokens = jnp.tile(prefixes, 2).reshape(BATCH, -1)

    def loss_of(model: Model) -> jax.Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(
            model(tokens)[:, :-1], tokens[:, 1:]
        )
        return losses.mean(where=~is_prefix[1:])

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


model = Model(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)
for step, key in enumerate(jax.random.split(jax.random.key(0), STEPS), 1):
    loss = train_step(model, optimizer, key)
    if step == 1 or step % 20 == 0:
        print(f"step {step}: loss {loss:.3f}")
sys.exit(None if loss < 0.1 else "The model did not learn to copy.")
