"""Shifted-force Lennard-Jones energy of a periodic fluid with a cutoff; its gradient is minus the forces."""

import math

import numpy as np
from numba.extending import register_jitable


@register_jitable
def minimum_image(d, box):
    return d - box * np.rint(d / box)


def loss(params, box, cutoff):
    pos = params
    n = pos.shape[0]
    e_cut = 4.0 * (cutoff**-12 - cutoff**-6)
    f_cut = 24.0 * (2.0 * cutoff**-13 - cutoff**-7)
    energy = 0.0
    for i in range(n - 1):
        for j in range(i + 1, n):
            dx = minimum_image(pos[i, 0] - pos[j, 0], box)
            dy = minimum_image(pos[i, 1] - pos[j, 1], box)
            dz = minimum_image(pos[i, 2] - pos[j, 2], box)
            r2 = dx * dx + dy * dy + dz * dz
            if r2 >= cutoff * cutoff:
                continue
            inv6 = 1.0 / r2**3
            energy += 4.0 * inv6 * (inv6 - 1.0) - e_cut + f_cut * (math.sqrt(r2) - cutoff)
    return energy


def inputs(size, seed=0):
    rng = np.random.default_rng(seed)
    side, cutoff = {"small": (2, 1.18), "large": (12, 2.5)}[size]
    spacing = 1.2
    box = side * spacing
    lattice = np.indices((side,) * 3).reshape(3, -1).T * spacing
    pos = np.ascontiguousarray(lattice + rng.uniform(-0.12, 0.12, lattice.shape))
    i, j = np.triu_indices(len(pos), 1)
    while True:  # keep every pair clear of the cutoff sphere
        r = np.linalg.norm(minimum_image(pos[i] - pos[j], box), axis=1)
        grazing = i[np.abs(r - cutoff) < 2e-5]
        if grazing.size == 0:
            return pos, box, cutoff
        pos[grazing] += rng.uniform(-1e-3, 1e-3, (grazing.size, 3))


def jax_loss(params, box, cutoff):
    import jax
    import jax.numpy as jnp
    from jax import lax

    n = params.shape[0]
    e_cut = 4.0 * (cutoff**-12 - cutoff**-6)
    f_cut = 24.0 * (2.0 * cutoff**-13 - cutoff**-7)
    axes = [(c, jnp.concatenate([c, c])) for c in params.T]

    # Pairing atom i with atom (i + s) mod n for s <= n / 2 visits each pair once (twice at s = n / 2).
    def shell(s):
        ds = [c - lax.dynamic_slice_in_dim(ring, s, n) for c, ring in axes]
        r2 = sum((d - box * jnp.rint(d / box)) ** 2 for d in ds)
        near = r2 < cutoff * cutoff
        r2 = jnp.where(near, r2, 1.0)
        inv6 = 1.0 / r2**3
        e = 4.0 * inv6 * (inv6 - 1.0) - e_cut + f_cut * (jnp.sqrt(r2) - cutoff)
        return jnp.sum(jnp.where(near, e, 0.0))

    shifts = jnp.arange(1, n // 2 + 1)
    energies = lax.map(jax.checkpoint(shell, prevent_cse=False), shifts)
    return jnp.sum(jnp.where(2 * shifts == n, 0.5, 1.0) * energies)
