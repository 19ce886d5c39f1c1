"""Energy for restoring a blurred, noisy image: a misfit after a 3 x 3 blur, plus smoothed total variation."""

import numpy as np

WEIGHT = 0.05
SMOOTHING = 0.05


def blur(u):
    edges = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    corners = u[:-2, :-2] + u[:-2, 2:] + u[2:, :-2] + u[2:, 2:]
    return (4 * u[1:-1, 1:-1] + 2 * edges + corners) / 16


def loss(image, observed):
    dx = image[:-1, 1:] - image[:-1, :-1]
    dy = image[1:, :-1] - image[:-1, :-1]
    total_variation = np.sum(np.sqrt(dx**2 + dy**2 + SMOOTHING**2))
    return 0.5 * np.sum((blur(image) - observed) ** 2) + WEIGHT * total_variation


def inputs(size, seed=0):
    rows, columns = {"small": (10, 12), "large": (720, 960), "huge": (6000, 8000)}[size]
    rng = np.random.default_rng(seed)
    y, x = np.meshgrid(np.linspace(-1, 1, rows), np.linspace(-1, 1, columns), indexing="ij")
    truth = 0.3 + 0.1 * x + 0.5 * (x**2 + y**2 < 0.4)
    observed = blur(truth) + 0.1 * rng.standard_normal((rows - 2, columns - 2))
    return np.pad(observed, 1, mode="edge"), observed


def jax_loss(image, observed):
    import jax.numpy as jnp

    # The blur is separable.
    down = image[:-2] + 2 * image[1:-1] + image[2:]
    blurred = (down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]) / 16
    corner = image[:-1, :-1]
    dx, dy = image[:-1, 1:] - corner, image[1:, :-1] - corner
    return 0.5 * jnp.sum((blurred - observed) ** 2) + WEIGHT * jnp.sum(jnp.sqrt(dx**2 + dy**2 + SMOOTHING**2))


def torch_loss(image, observed):
    import torch
    import torch.nn.functional as F

    # The blur is separable.
    down = torch.add(image[:-2] + image[2:], image[1:-1], alpha=2)
    blurred = torch.add(down[:, :-2] + down[:, 2:], down[:, 1:-1], alpha=2) / 16
    corner = image[:-1, :-1]
    dx, dy = image[:-1, 1:] - corner, image[1:, :-1] - corner
    total_variation = (dx.square() + dy.square() + SMOOTHING**2).sqrt().sum()
    return 0.5 * F.mse_loss(blurred, observed, reduction="sum") + WEIGHT * total_variation
