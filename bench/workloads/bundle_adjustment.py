"""Squared reprojection error of 3-D points seen by pinhole cameras with radial distortion."""

import numpy as np


def rotate(rotvec, points):
    """Rodrigues' formula, one rotation vector per point."""
    angle = np.linalg.norm(rotvec, axis=1, keepdims=True)
    axis = rotvec / angle
    cos, sin = np.cos(angle), np.sin(angle)
    along = np.sum(axis * points, axis=1, keepdims=True)
    return cos * points + sin * np.cross(axis, points) + (1 - cos) * along * axis


def project(cameras, points):
    """A camera is a rotation vector, a translation, a focal length and two distortion coefficients."""
    local = rotate(cameras[:, :3], points) + cameras[:, 3:6]
    xy = local[:, :2] / local[:, 2:]
    focal, k1, k2 = cameras[:, 6:].T
    r2 = (xy**2).sum(axis=1)
    return xy * (focal * (1 + k1 * r2 + k2 * r2**2))[:, None]


def loss(params, camera_index, point_index, observed):
    cameras, points = params
    residuals = project(cameras[camera_index], points[point_index]) - observed
    return 0.5 * np.sum(residuals**2)


def inputs(size, seed=0):
    n_cameras, n_points, n_obs = {"small": (3, 10, 24), "large": (100, 20_000, 100_000)}[size]
    rng = np.random.default_rng(seed)
    axes = rng.standard_normal((n_cameras, 3))
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    cameras = np.hstack(
        [
            axes * rng.uniform(0.3, 1.2, (n_cameras, 1)),
            rng.normal([0.0, 0.0, 6.0], 0.3, (n_cameras, 3)),
            rng.normal([2.0, -0.1, 0.02], [0.1, 0.02, 0.005], (n_cameras, 3)),
        ]
    )
    points = rng.uniform(-1, 1, (n_points, 3))
    pairs = np.sort(rng.choice(n_points * n_cameras, n_obs, replace=False))
    point_index, camera_index = np.divmod(pairs, n_cameras)
    observed = project(cameras[camera_index], points[point_index]) + rng.normal(0, 0.005, (n_obs, 2))
    start = (cameras + rng.normal(0, 0.02, cameras.shape), points + rng.normal(0, 0.05, points.shape))
    return start, camera_index, point_index, observed


def jax_loss(params, camera_index, point_index, observed):
    import jax.numpy as jnp

    cameras, points = params
    # The axis and the trigonometry depend only on the camera, so they come before the gather.
    angle = jnp.linalg.norm(cameras[:, :3], axis=1, keepdims=True)
    per_camera = (cameras[:, :3] / angle, jnp.cos(angle), jnp.sin(angle), cameras[:, 3:])
    axis, cos, sin, rest = (a[camera_index] for a in per_camera)
    p = points[point_index]
    along = jnp.sum(axis * p, axis=1, keepdims=True)
    local = cos * p + sin * jnp.cross(axis, p) + (1 - cos) * along * axis + rest[:, :3]
    xy = local[:, :2] / local[:, 2:]
    r2 = jnp.sum(xy**2, axis=1)
    scale = rest[:, 3] * (1 + rest[:, 4] * r2 + rest[:, 5] * r2**2)
    return 0.5 * jnp.sum((xy * scale[:, None] - observed) ** 2)


def torch_loss(params, camera_index, point_index, observed):
    import torch

    cameras, points = params
    # The axis and the trigonometry depend only on the camera, so they come before the gather.
    rotvec, *rest = cameras.split([3, 3, 1, 1, 1], dim=1)
    angle = torch.linalg.vector_norm(rotvec, dim=1, keepdim=True)
    per_camera = (rotvec / angle, angle.cos(), angle.sin(), *rest)
    axis, cos, sin, shift, focal, k1, k2 = (a.index_select(0, camera_index) for a in per_camera)
    p = points.index_select(0, point_index)
    along = (axis * p).sum(dim=1, keepdim=True)
    local = cos * p + sin * torch.linalg.cross(axis, p) + (1 - cos) * along * axis + shift
    xy, depth = local.split([2, 1], dim=1)
    xy = xy / depth
    r2 = xy.square().sum(dim=1, keepdim=True)
    return 0.5 * (xy * (focal * (1 + k1 * r2 + k2 * r2.square())) - observed).square().sum()
