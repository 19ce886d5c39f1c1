"""Streamflow misfit of a bucket model with snow, soil and groundwater stores, calibrated for many catchments."""

import numpy as np


def loss(params, precipitation, temperature, demand, observed):
    n_catchments, n_days = precipitation.shape
    sse = 0.0
    for c in range(n_catchments):
        melt_rate, capacity, threshold, k_fast, k_slow = params[c]
        snow, soil, ground = 0.0, 0.9 * capacity, 10.0
        for t in range(n_days):
            if temperature[c, t] < 0:
                snow += precipitation[c, t]
            else:
                melt = min(snow, melt_rate * temperature[c, t])
                snow -= melt
                soil += precipitation[c, t] + melt
            if soil > 0.7 * capacity:
                soil -= demand[c, t]
            else:  # a dry soil cannot meet the evaporative demand
                soil -= demand[c, t] * soil / (0.7 * capacity)
            if soil > capacity:
                ground += soil - capacity
                soil = capacity
            flow = k_slow * ground
            if ground > threshold:
                flow += k_fast * (ground - threshold)
            ground -= flow
            sse += (flow - observed[c, t]) ** 2
    return sse / observed.size


def inputs(size, seed=0):
    shape = n_catchments, n_days = {"small": (2, 20), "large": (200, 1825)}[size]
    rng = np.random.default_rng(seed)
    season = np.sin(2 * np.pi * np.arange(n_days) / 365)
    precipitation = (rng.random(shape) < 0.4) * rng.exponential(9.0, shape)
    temperature = 4.0 + 10.0 * season + 4.0 * rng.standard_normal(shape)
    demand = 0.25 * np.maximum(temperature, 0.0)
    params = np.array([3.0, 100.0, 20.0, 0.25, 0.04]) * rng.uniform(0.7, 1.3, (n_catchments, 5))
    return params, precipitation, temperature, demand, rng.gamma(2.0, 1.0, shape)


def jax_loss(params, precipitation, temperature, demand, observed):
    import jax
    import jax.numpy as jnp

    melt_rate, capacity, threshold, k_fast, k_slow = params.T
    per_wet_soil = 1 / (0.7 * capacity)

    # All catchments advance together. Recomputing a day is cheaper than storing its masks.
    @jax.checkpoint
    def day(stores, weather):
        (snow, soil, ground), (water, warmth, evaporation) = stores, weather
        melt = jnp.where(warmth < 0, 0.0, jnp.where(snow <= melt_rate * warmth, snow, melt_rate * warmth))
        rain = jnp.where(warmth < 0, 0.0, water)
        soil += rain + melt
        soil -= evaporation * jnp.where(soil * per_wet_soil > 1, 1.0, soil * per_wet_soil)
        excess = jnp.where(soil > capacity, soil - capacity, 0.0)
        ground += excess
        flow = k_slow * ground + k_fast * jnp.where(ground > threshold, ground - threshold, 0.0)
        return (snow + (water - rain) - melt, jnp.where(soil > capacity, capacity, soil), ground - flow), flow

    start = (jnp.zeros_like(capacity), 0.9 * capacity, jnp.full_like(capacity, 10.0))
    _, flow = jax.lax.scan(day, start, (precipitation.T, temperature.T, demand.T))
    return jnp.mean((flow - observed.T) ** 2)
