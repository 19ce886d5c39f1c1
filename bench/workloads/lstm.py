"""Mean squared error of a single-layer LSTM that makes a prediction at every time step."""

import numpy as np
from scipy.special import expit


def lstm_cell(params, x, h, c):
    gates = x @ params["Wx"] + h @ params["Wh"] + params["b"]
    i, f, g, o = np.split(gates, 4, axis=1)
    c = expit(f) * c + expit(i) * np.tanh(g)
    h = expit(o) * np.tanh(c)
    return h, c


def loss(params, xs, ys):
    _, batch, _ = xs.shape
    hidden = params["Wh"].shape[0]
    h = np.zeros((batch, hidden))
    c = np.zeros_like(h)
    states = []
    for x in xs:
        h, c = lstm_cell(params, x, h, c)
        states.append(h)
    pred = np.stack(states) @ params["Wy"] + params["by"]
    return np.mean((pred - ys) ** 2)


def inputs(size, seed=0):
    steps, batch, n_in, hidden, n_out = {"small": (8, 2, 3, 8, 1), "large": (100, 32, 32, 96, 8)}[size]
    rng = np.random.default_rng(seed)
    params = {
        "Wx": rng.standard_normal((n_in, 4 * hidden)) / np.sqrt(n_in),
        "Wh": rng.standard_normal((hidden, 4 * hidden)) / np.sqrt(hidden),
        "b": np.repeat([0.0, 1.0, 0.0, 0.0], hidden) + 0.1 * rng.standard_normal(4 * hidden),
        "Wy": rng.standard_normal((hidden, n_out)) / np.sqrt(hidden),
        "by": 0.1 * rng.standard_normal(n_out),
    }
    xs = rng.standard_normal((steps, batch, n_in))
    ys = np.sin(0.3 * np.cumsum(xs[:, :, :n_out], axis=0))
    return params, xs, ys


def jax_loss(params, xs, ys):
    import jax
    import jax.numpy as jnp

    def step(carry, x):
        h, c = carry
        i, f, g, o = jnp.split(x @ params["Wx"] + params["b"] + h @ params["Wh"], 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((xs.shape[1], params["Wh"].shape[0]), xs.dtype)
    _, states = jax.lax.scan(step, (zeros, zeros), xs)
    return jnp.mean((states @ params["Wy"] + params["by"] - ys) ** 2)


def torch_loss(params, xs, ys):
    import torch
    import torch.nn.functional as F

    zeros = xs.new_zeros(1, xs.shape[1], params["Wh"].shape[0])
    weights = [params["Wx"].T, params["Wh"].T, params["b"], torch.zeros_like(params["b"])]
    # torch.lstm is the functional form of nn.LSTM; its gate order is also i, f, g, o.
    states, _, _ = torch.lstm(
        xs,
        (zeros, zeros),
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=True,
        bidirectional=False,
        batch_first=False,
    )
    return F.mse_loss(states @ params["Wy"] + params["by"], ys)
