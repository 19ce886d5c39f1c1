"""Full-waveform-inversion misfit of one 2-D acoustic shot, as a function of the velocity model."""

import numpy as np


def loss(params, damping, wavelet, source, receivers, recorded, dt, dx):
    nz, nx = params.shape
    courant2 = (params * dt / dx) ** 2
    u = np.zeros((nz, nx))
    u_old = np.zeros((nz, nx))
    sz, sx = source[0], source[1]
    misfit = 0.0
    for it in range(wavelet.size):
        # The new wavefield overwrites the one from two steps ago.
        for i in range(1, nz - 1):
            for j in range(1, nx - 1):
                lap = u[i + 1, j] + u[i - 1, j] + u[i, j + 1] + u[i, j - 1] - 4.0 * u[i, j]
                d = damping[i, j]
                u_old[i, j] = (2.0 - d) * u[i, j] - (1.0 - d) * u_old[i, j] + courant2[i, j] * lap
        u_old[sz, sx] += courant2[sz, sx] * wavelet[it]
        u, u_old = u_old, u
        for r in range(receivers.shape[0]):
            residual = u[receivers[r, 0], receivers[r, 1]] - recorded[it, r]
            misfit += 0.5 * residual * residual
    return misfit


def inputs(size, seed=0):
    rng = np.random.default_rng(seed)
    nz, nx, nt, sponge, freq = {"small": (8, 10, 10, 2, 120.0), "large": (100, 140, 400, 15, 15.0)}[size]
    dt, dx = 0.0015, 0.01  # seconds and kilometres
    z, x = np.meshgrid(np.arange(nz), np.arange(nx), indexing="ij")
    velocity = 1.8 + 1.2 * z / nz + 0.02 * rng.standard_normal((nz, nx))
    depth = np.maximum.reduce([sponge - x, x - (nx - 1 - sponge), z - (nz - 1 - sponge), 0 * x])
    damping = 0.15 * (depth / sponge) ** 2
    phase = (np.pi * freq * (np.arange(nt) * dt - 1.0 / freq)) ** 2
    wavelet = 10.0 * (1.0 - 2.0 * phase) * np.exp(-phase)
    source = np.array([3, nx // 2], dtype=np.int64)
    columns = np.arange(sponge + 1, nx - sponge - 1, 2, dtype=np.int64)
    receivers = np.column_stack([np.full_like(columns, 2), columns])

    # Field data: the same shot over a model with a fast lens, plus noise.
    lens = 0.3 * np.exp(-30 * ((z / nz - 0.25) ** 2 + (x / nx - 0.55) ** 2))
    c2 = ((velocity + lens) * dt / dx) ** 2
    u, u_old = np.zeros((2, nz, nx))
    recorded = 0.002 * rng.standard_normal((nt, len(columns)))
    for it in range(nt):
        lap = sum(np.roll(u, s, a) for s in (1, -1) for a in (0, 1)) - 4.0 * u
        new = np.pad(((2.0 - damping) * u - (1.0 - damping) * u_old + c2 * lap)[1:-1, 1:-1], 1)
        new[3, nx // 2] += c2[3, nx // 2] * wavelet[it]
        u, u_old = new, u
        recorded[it] += u[2, columns]
    return velocity, damping, wavelet, source, receivers, recorded, dt, dx


def jax_loss(params, damping, wavelet, source, receivers, recorded, dt, dx):
    import jax.numpy as jnp
    from jax import lax

    c2 = (params * dt / dx) ** 2
    c2_in = c2[1:-1, 1:-1]
    d = damping[1:-1, 1:-1]

    def step(carry, kick):
        u, u_old = carry
        c = u[1:-1, 1:-1]
        lap = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * c
        new = jnp.pad((2.0 - d) * c - (1.0 - d) * u_old[1:-1, 1:-1] + c2_in * lap, 1)
        new = new.at[source[0], source[1]].add(kick)
        return (new, u), new[receivers[:, 0], receivers[:, 1]]

    rest = jnp.zeros_like(params)
    _, traces = lax.scan(step, (rest, rest), c2[source[0], source[1]] * wavelet)
    return 0.5 * jnp.sum((traces - recorded) ** 2)
