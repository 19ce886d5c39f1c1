"""Recovery of a plate's diffusivity map from its final temperature, by explicit 2-D heat conduction."""

import numpy as np


def loss(params, u0, wall_temperature, target, dt, dx):
    kappa = np.exp(params)
    r = kappa[1:-1, 1:-1] * dt / dx**2
    u = u0.copy()
    for n in range(len(wall_temperature)):
        u[1:-1, 1:-1] += r * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * u[1:-1, 1:-1])
        u[:, 0] = u[:, 1]  # insulated sides
        u[:, -1] = u[:, -2]
        u[0, :] = wall_temperature[n]
        u[-1, :] = 0.0
    return np.mean((u - target) ** 2)


def inputs(size, seed=0):
    rng = np.random.default_rng(seed)
    ny, nx, steps = {"small": (6, 7, 4), "large": (96, 112, 200), "huge": (2048, 2048, 100)}[size]
    y, x = np.meshgrid(np.linspace(0, 1, ny), np.linspace(0, 1, nx), indexing="ij")
    dx = 1.0 / (nx - 1)
    params = 0.3 * np.sin(5 * x) * np.cos(4 * y) + rng.uniform(-0.1, 0.1, (ny, nx))
    u0 = 10.0 * np.exp(-30 * ((x - 0.4) ** 2 + (y - 0.6) ** 2))
    wall_temperature = 3.0 + np.sin(np.linspace(0, 6, steps))
    target = 0.5 * u0 + 3.0 * np.exp(-8 * y) + 0.1 * rng.standard_normal((ny, nx))
    return params, u0, wall_temperature, target, 0.15 * dx**2, dx


def jax_loss(params, u0, wall_temperature, target, dt, dx):
    import jax.numpy as jnp
    from jax import lax

    r = jnp.exp(params)[1:-1, 1:-1] * dt / dx**2

    def step(u, wall):
        c = u[1:-1, 1:-1]
        c = c + r * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * c)
        c = jnp.concatenate([c[:, :1], c, c[:, -1:]], axis=1)
        edge = jnp.zeros((1, u.shape[1]))
        return jnp.concatenate([edge + wall, c, edge]), None

    u, _ = lax.scan(step, u0, wall_temperature)
    return jnp.mean((u - target) ** 2)
