"""Squared error of a float32 pre-norm block of causal multi-head self-attention."""

import math

import numpy as np

HEADS = 4
EPS = 1e-5


def layer_norm(x, gain, bias):
    return gain * (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + EPS) + bias


def softmax(z):
    e = np.exp(z - z.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def split_heads(x):
    batch, length, width = x.shape
    return x.reshape(batch, length, HEADS, width // HEADS).transpose(0, 2, 1, 3)


def loss(params, x, target):
    batch, length, width = x.shape
    h = layer_norm(x, params["gain"], params["bias"])
    q, k, v = split_heads(h @ params["Wq"]), split_heads(h @ params["Wk"]), split_heads(h @ params["Wv"])
    scores = q @ k.transpose(0, 1, 3, 2) / math.sqrt(width // HEADS)
    causal = np.tril(np.ones((length, length), dtype=bool))
    weights = softmax(np.where(causal, scores, -np.inf))
    mixed = (weights @ v).transpose(0, 2, 1, 3).reshape(batch, length, width)
    return np.mean((x + mixed @ params["Wo"] - target) ** 2)


def inputs(size, seed=0):
    batch, length, width = {"small": (2, 6, 16), "large": (8, 128, 128)}[size]
    rng = np.random.default_rng(seed)
    params = {name: rng.standard_normal((width, width)) / np.sqrt(width) for name in ("Wq", "Wk", "Wv", "Wo")}
    params |= {"gain": rng.normal(1.0, 0.1, width), "bias": rng.normal(0.0, 0.1, width)}
    x = rng.standard_normal((batch, length, width), dtype=np.float32)
    return {name: value.astype(np.float32) for name, value in params.items()}, x, np.roll(x, 1, axis=1)


def jax_loss(params, x, target):
    import jax
    import jax.numpy as jnp

    batch, length, width = x.shape
    x = x.reshape(-1, width)
    h = params["gain"] * jax.nn.standardize(x, epsilon=EPS) + params["bias"]
    q, k, v = (split_heads((h @ params[name]).reshape(batch, length, width)) for name in ("Wq", "Wk", "Wv"))
    scores = jnp.einsum("bhqd,bhkd->bhqk", q / math.sqrt(width // HEADS), k)
    weights = jax.nn.softmax(scores + jnp.triu(jnp.full((length, length), -jnp.inf, x.dtype), 1))
    mixed = jnp.einsum("bhqk,bhkd->bqhd", weights, v).reshape(-1, width)
    return jnp.mean((x + mixed @ params["Wo"] - target.reshape(-1, width)) ** 2)


def torch_loss(params, x, target):
    import torch.nn.functional as F

    h = F.layer_norm(x, x.shape[-1:], params["gain"], params["bias"], EPS)
    q, k, v = ((h @ params[name]).unflatten(2, (HEADS, -1)).transpose(1, 2) for name in ("Wq", "Wk", "Wv"))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    return F.mse_loss(x + mixed @ params["Wo"], target)
