"""The same models in JAX, as one would tune them for a GPU.

Images have their channels last, attention is cuDNN's, and statistics and losses are in float32.
Each takes the PyTorch model's state by name. A model with buffers also gives their new values.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from benchmarks.gpu import models

F32, HALF = jnp.float32, jnp.bfloat16


def linear(p, name, x):
    y = x @ p[f"{name}.weight"].astype(HALF).T
    return y + p[f"{name}.bias"].astype(HALF) if f"{name}.bias" in p else y


def conv(p, name, x, stride=1):
    kernel = p[f"{name}.weight"].astype(HALF)
    pads = [(kernel.shape[1] // 2,) * 2] * 2
    y = lax.conv_general_dilated(
        x.astype(HALF), kernel, (stride,) * 2, pads, dimension_numbers=("NHWC", "OHWI", "NHWC")
    )
    return y + p[f"{name}.bias"].astype(HALF) if f"{name}.bias" in p else y


def moments(x, axes):
    """In one pass, as Flax does."""
    x = x.astype(F32)
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.maximum((x * x).mean(axes, keepdims=True) - mean * mean, 0)


def normalized(p, name, x, mean, variance):
    weight, bias = (p[f"{name}.{part}"].astype(F32) for part in ("weight", "bias"))
    return ((x - mean) * (lax.rsqrt(variance + 1e-5) * weight) + bias).astype(x.dtype)


def cross_entropy(logits, labels):
    logits = logits.astype(F32)
    picked = jnp.where(labels[..., None] == jnp.arange(logits.shape[-1]), logits, 0).sum(-1)
    return jax.nn.logsumexp(logits, -1) - picked


def rms_norm(p, name, x):
    wide = x.astype(F32)
    scale = lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)
    return (wide * scale).astype(x.dtype) * p[f"{name}.weight"]


def rotated(x, positions):
    size = x.shape[-1]
    angles = positions[:, None, None] * 10000.0 ** -(jnp.arange(0, size, 2) / size)
    cos, sin, (a, b) = (
        jnp.cos(angles).astype(HALF),
        jnp.sin(angles).astype(HALF),
        jnp.split(x, 2, -1),
    )
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def llama_logits(p, ids, positions, attend):
    x = p["lm.model.embed_tokens.weight"][ids]
    for i in range(models.LAYERS):
        layer = f"lm.model.layers.{i}"
        h = rms_norm(p, f"{layer}.input_layernorm", x)
        q, k, v = (
            linear(p, f"{layer}.self_attn.{part}_proj", h).reshape(
                *ids.shape, -1, models.WIDTH // models.HEADS
            )
            for part in "qkv"
        )
        attended = attend(i, rotated(q, positions), rotated(k, positions), v)
        x = x + linear(p, f"{layer}.self_attn.o_proj", attended.reshape(x.shape))
        h = rms_norm(p, f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(p, f"{layer}.mlp.{part}_proj", h) for part in ("gate", "up"))
        x = x + linear(p, f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)
    return linear(p, "lm.lm_head", rms_norm(p, "lm.model.norm", x))


def llama(p, key, ids, heads=None):
    """On a mesh, `heads` says how attention's operands are split."""

    def causal(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")

    if heads is not None:
        causal = jax.shard_map(
            causal, mesh=heads.mesh, in_specs=heads.spec, out_specs=heads.spec, check_vma=False
        )
    positions = jnp.arange(ids.shape[1])
    logits = llama_logits(p, ids, positions, lambda _, *qkv: causal(*qkv))
    losses = cross_entropy(logits, jnp.roll(ids, -1, 1))
    return jnp.where(positions < positions[-1], losses, 0).sum() / (ids.size - len(ids)), {}


def decode(p, cache, ids):
    """`cache` has the position, and each layer's keys and values."""
    position, layers = cache[0], list(cache[1])

    def attend(i, q, k, v):
        pairs = zip(layers[i], (k, v), strict=True)
        layers[i] = [lax.dynamic_update_slice_in_dim(x, y, position, 1) for x, y in pairs]
        lengths = jnp.full(len(ids), position + 1)
        return jax.nn.dot_product_attention(
            q, *layers[i], key_value_seq_lengths=lengths, implementation="cudnn"
        )

    logits = llama_logits(p, ids, position[None], attend)
    return (position + 1, layers), logits[:, -1].argmax(-1, keepdims=True)


def encoder(p, key, ids, is_padding, labels):
    keys = iter(jax.random.split(key, 3 * models.LAYERS))

    def dropout(x):
        kept = jax.random.bernoulli(next(keys), 1 - models.DROPOUT, x.shape)
        return jnp.where(kept, x / (1 - models.DROPOUT), 0)

    def layer_norm(name, x):
        return normalized(p, name, x, *moments(x, -1))

    x = p["embed.weight"][ids]
    bias = jnp.where(is_padding, -1e9, 0).astype(HALF)[:, None, None]
    bias = jnp.broadcast_to(bias, (len(ids), 1, ids.shape[1], ids.shape[1]))
    for i in range(models.LAYERS):
        layer = f"encoder.layers.{i}"
        packed = x @ p[f"{layer}.self_attn.in_proj_weight"].T + p[f"{layer}.self_attn.in_proj_bias"]
        q, k, v = (
            y.reshape(*ids.shape, models.ENCODER_HEADS, -1) for y in jnp.split(packed, 3, -1)
        )
        attended = cudnn.dot_product_attention(
            q, k, v, bias, scale=q.shape[-1] ** -0.5, dropout_rate=models.DROPOUT
        )
        attended = linear(p, f"{layer}.self_attn.out_proj", attended.reshape(x.shape))
        x = layer_norm(f"{layer}.norm1", x + dropout(attended))
        hidden = dropout(jax.nn.gelu(linear(p, f"{layer}.linear1", x), approximate=False))
        x = layer_norm(f"{layer}.norm2", x + dropout(linear(p, f"{layer}.linear2", hidden)))
    return cross_entropy(linear(p, "head", x[:, 0]), labels).mean(), {}


def resnet(p, key, images, labels):
    running = {}

    def conv_norm(name, x, stride=1):
        x = conv(p, f"{name}.0", x, stride)
        statistics = moments(x, (0, 1, 2))
        for part, new in zip(("mean", "var"), statistics, strict=True):
            old = p[buffer := f"{name}.1.running_{part}"]
            running[buffer] = (0.9 * old + 0.1 * new.ravel()).astype(old.dtype)
        return normalized(p, f"{name}.1", x, *statistics)

    x = jax.nn.relu(conv_norm("stem", images, 2))
    pads = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)
    for i, (_, _, stride) in enumerate(models.STAGES):
        y = conv_norm(f"blocks.{i}.b", jax.nn.relu(conv_norm(f"blocks.{i}.a", x, stride)))
        x = jax.nn.relu(y + (conv_norm(f"blocks.{i}.skip", x, stride) if stride > 1 else x))
    return cross_entropy(linear(p, "head", x.mean((1, 2))), labels).mean(), running


def unet(p, key, images, noise):
    def norm_conv(name, x):
        size = x.shape[-1] // models.GROUPS
        grouped = moments(x.reshape(*x.shape[:3], models.GROUPS, size), (1, 2, 4))
        statistics = (jnp.repeat(y[..., 0], size, -1) for y in grouped)
        return conv(p, f"{name}.2", jax.nn.silu(normalized(p, f"{name}.0", x, *statistics)))

    x, skips, depth = conv(p, "first", images), [], len(models.LEVELS) - 1
    for i in range(depth):
        skips.append(x)
        batch, height, _, channels = x.shape
        x = norm_conv(f"down.{i}", x.reshape(batch, height // 2, 2, -1, 2, channels).mean((2, 4)))
    for i in range(depth):
        x = norm_conv(f"up.{i}", jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1))
    return jnp.square(norm_conv("last", x).astype(F32) - noise).mean(), {}


def experts(p, key, x):
    scores = jax.nn.softmax(linear(p, "router", x).astype(F32))
    weights, chosen = lax.top_k(scores, models.CHOSEN)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=models.EXPERTS)
    gate, up = jnp.split(lax.ragged_dot(x[order // models.CHOSEN], p["up"], sizes), 2, -1)
    rows = lax.ragged_dot(jax.nn.silu(gate) * up, p["down"], sizes)[jnp.argsort(order)]
    mixed = (rows.reshape(len(x), models.CHOSEN, -1) * weights.astype(HALF)[..., None]).sum(1)
    return jnp.square((x + mixed).astype(F32)).mean(), {}


def adamw_step(model):
    """`state` is (weights, buffers, first moments, second moments, count)."""

    def step(state, key, *batch):
        weights, buffers, means, squares, count = state
        gradient = jax.value_and_grad(lambda w: model(w | buffers, key, *batch), has_aux=True)
        (loss, running), grads = gradient(weights)
        count += 1
        rate, root = 1e-3 / (1 - 0.9**count), jnp.sqrt(1 - 0.999**count)

        def update(*given):
            w, m, v, g = (x.astype(F32) for x in given)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w = w * (1 - 1e-5) - rate * m / (jnp.sqrt(v) / root + 1e-8)
            return [x.astype(given[0].dtype) for x in (w, m, v)]

        new = {k: update(weights[k], means[k], squares[k], grads[k]) for k in weights}
        weights, means, squares = ({k: new[k][i] for k in new} for i in range(3))
        return (weights, buffers | running, means, squares, count), loss

    return step
