"""Potential energy of a neo-Hookean sheet of triangles under gravity, with masses lumped at the vertices."""

import math

import numpy as np

MU = 1.0
LAMBDA = 4.0
GRAVITY = 0.1


def loss(positions, triangles, rest_inverse, rest_area):
    mass = np.zeros(len(positions))
    energy = 0.0
    for e in range(len(triangles)):
        a, b, c = triangles[e]
        edges = np.empty((2, 2))
        edges[:, 0] = positions[b] - positions[a]
        edges[:, 1] = positions[c] - positions[a]
        F = edges @ rest_inverse[e]
        log_J = math.log(F[0, 0] * F[1, 1] - F[0, 1] * F[1, 0])
        energy += rest_area[e] * (0.5 * MU * (np.sum(F**2) - 2) - MU * log_J + 0.5 * LAMBDA * log_J**2)
        for vertex in triangles[e]:
            mass[vertex] += rest_area[e] / 3
    return energy + GRAVITY * np.sum(mass * positions[:, 1])


def inputs(size, seed=0):
    side = {"small": 3, "large": 220}[size]
    rng = np.random.default_rng(seed)
    h = 1.0 / (side - 1)
    rest = h * (np.indices((side, side)).reshape(2, -1).T + rng.uniform(-0.1, 0.1, (side**2, 2)))
    corner = np.arange(side**2).reshape(side, side)[:-1, :-1].reshape(-1, 1, 1)
    triangles = (corner + np.array([[0, side, side + 1], [0, side + 1, 1]])).reshape(-1, 3)
    edges = (rest[triangles[:, 1:]] - rest[triangles[:, :1]]).transpose(0, 2, 1)
    positions = rest @ np.array([[1.2, 0.1], [0.0, 0.9]]) + h * rng.uniform(-0.05, 0.05, rest.shape)
    return np.ascontiguousarray(positions), triangles, np.linalg.inv(edges), 0.5 * np.linalg.det(edges)


def vectorised_energy(a, b, c, rest_inverse, rest_area, log):
    """From the corners of all triangles. Written out, as batched 2 x 2 products are slow."""
    (ux, uy), (vx, vy) = (b - a).T, (c - a).T
    p, q, r, s = rest_inverse.reshape(-1, 4).T
    F00, F01, F10, F11 = ux * p + vx * r, ux * q + vx * s, uy * p + vy * r, uy * q + vy * s
    log_J = log(F00 * F11 - F01 * F10)
    density = 0.5 * MU * (F00**2 + F01**2 + F10**2 + F11**2 - 2) + log_J * (0.5 * LAMBDA * log_J - MU)
    # Lumped masses weigh as much as the triangle does at its centroid, which spares the scatter.
    return (rest_area * (density + GRAVITY / 3 * (a + b + c)[:, 1])).sum()


def jax_loss(positions, triangles, rest_inverse, rest_area):
    import jax.numpy as jnp

    corners = (positions.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False) for index in triangles.T)
    return vectorised_energy(*corners, rest_inverse, rest_area, jnp.log)


def torch_loss(positions, triangles, rest_inverse, rest_area):
    import torch

    corners = (positions.index_select(0, index) for index in triangles.T)
    return vectorised_energy(*corners, rest_inverse, rest_area, torch.log)
