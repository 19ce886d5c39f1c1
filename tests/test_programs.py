"""Whole programs in the styles that people write, compiled, against plain NumPy and differences."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from checks import check_gradient
from scipy import stats
from scipy.spatial.distance import cdist, pdist
from scipy.special import expit, gammaln, logsumexp, softmax

rng = np.random.default_rng(0)
PROGRAMS = []


def normal(*shape):
    return rng.standard_normal(shape)


def program(*args):
    def register(f):
        PROGRAMS.append(pytest.param(f, args, id=f.__name__))
        return f

    return register


@program(0.5 * normal(15), normal(30))
def hidden_markov_model(theta, obs, K=3):
    log_A = theta[: K * K].reshape(K, K)
    log_A = log_A - logsumexp(log_A, axis=1, keepdims=True)
    mu, sigma = theta[K * K : K * K + K], np.exp(theta[-K:])
    log_B = stats.norm.logpdf(obs[:, None], mu, sigma)
    alpha = np.full(K, -np.log(K)) + log_B[0]
    for t in range(1, len(obs)):
        alpha = logsumexp(alpha[:, None] + log_A, axis=0) + log_B[t]
    return -logsumexp(alpha)


def layer_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


@program(0.4 * normal(4, 4, 4), normal(2, 10, 4))
def causal_attention(W, x, heads=2):
    B, T, D = x.shape
    q, k, v = [(layer_norm(x) @ w).reshape(B, T, heads, D // heads).transpose(0, 2, 1, 3) for w in W[:3]]
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(D // heads)
    mask = np.tril(np.ones((T, T), dtype=bool))
    weights = softmax(np.where(mask, scores, -np.inf), axis=-1)
    out = (weights @ v).transpose(0, 2, 1, 3).reshape(B, T, D) @ W[3]
    return np.mean((x + out) ** 2)


@program(normal(10, 2), normal(12, 2))
def sinkhorn(x, y, eps=1.0, tol=1e-12):
    C = cdist(x, y, "sqeuclidean")
    K = np.exp(-C / eps)
    a, b = np.ones(len(x)) / len(x), np.ones(len(y)) / len(y)
    u = np.ones_like(a)
    for _ in range(500):
        v = b / (K.T @ u)
        u_new = a / (K @ v)
        err = np.abs(u_new - u).max()
        u = u_new
        if err < tol:
            break
    return np.sum(u[:, None] * K * v[None, :] * C)


@program(0.5 * normal(14), {"county": rng.integers(10, size=40), "floor": rng.integers(2, size=40), "y": normal(40)})
def hierarchical_regression(theta, data):
    mu, log_tau, beta, log_sigma = theta[:4]
    tau, sigma = np.exp(log_tau), np.exp(log_sigma)
    alpha = mu + tau * theta[4:]
    lp = stats.norm(0, 5).logpdf(mu) + stats.halfcauchy.logpdf(tau, scale=2.5) + log_tau
    lp += stats.norm.logpdf(theta[4:]).sum() + stats.expon.logpdf(sigma) + log_sigma
    lp += stats.t.logpdf(data["y"], df=4, loc=alpha[data["county"]] + beta * data["floor"], scale=sigma).sum()
    return -lp


def thomas(a, b, c, d):
    n = len(d)
    b, d = b.copy(), d.copy()
    for i in range(1, n):
        w = a[i - 1] / b[i - 1]
        b[i] -= w * c[i - 1]
        d[i] -= w * d[i - 1]
    x = np.empty(n)
    x[-1] = d[-1] / b[-1]
    for i in range(n - 2, -1, -1):
        x[i] = (d[i] - c[i] * x[i + 1]) / b[i]
    return x


@program(0.3 * normal(13), normal(12))
def implicit_diffusion(log_kappa, u, steps=10, dt=0.1):
    k = dt * np.exp(log_kappa)
    for _ in range(steps):
        u = thomas(-k[1:-1], 1 + k[:-1] + k[1:], -k[1:-1], u)
    return u @ u


@dataclass
class Epidemic:
    beta: float
    gamma: float

    def __call__(self, t, y):
        s, i, r = y
        infections = self.beta * (1 + 0.2 * np.cos(t)) * s * i
        return np.array([-infections, infections - self.gamma * i, self.gamma * i])


class RungeKutta:
    def __init__(self, rhs, y0, dt):
        self.rhs, self.y, self.dt = rhs, np.asarray(y0, dtype=float), dt
        self.t = 0

    def step(self):
        f, t, y, h = self.rhs, self.t, self.y, self.dt
        k1 = f(t, y)
        k2 = f(t + h / 2, y + h / 2 * k1)
        k3 = f(t + h / 2, y + h / 2 * k2)
        k4 = f(t + h, y + h * k3)
        self.y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        self.t += h
        return self.y


@program(np.array([0.2, -1.0]), rng.poisson(20, 25))
def epidemic_fit(theta, cases):
    solver = RungeKutta(Epidemic(*np.exp(theta)), [0.99, 0.01, 0], dt=0.5)
    path = np.array([solver.step() for _ in range(len(cases))])
    return -stats.poisson.logpmf(cases, 200 * path[:, 1]).sum()


@program(normal(9, 9) + 9 * np.eye(9))
def lu_in_place(A):
    A = A.copy()
    n = A.shape[0]
    for i in range(n):
        for j in range(i):
            A[i, j] -= A[i, :j] @ A[:j, j]
            A[i, j] /= A[j, j]
        for j in range(i, n):
            A[i, j] -= A[i, :i] @ A[:i, j]
    return np.sum(np.sin(A))


@program(normal(10, 9), 3)
def gauss_seidel(A, sweeps):
    A = np.array(A)
    for _ in range(sweeps):
        for i in range(1, A.shape[0] - 1):
            A[i, 1:-1] += A[i - 1, :-2] + A[i - 1, 1:-1] + A[i - 1, 2:] + A[i, 2:] + A[i + 1, 1:-1]
            for j in range(1, A.shape[1] - 1):
                A[i, j] += A[i, j - 1]
                A[i, j] /= 7.0
    return (A**2).sum()


@program(normal(10, 4))
def gram_schmidt(A):
    A = A.copy()
    Q, R = np.zeros_like(A), np.zeros((A.shape[1], A.shape[1]), dtype=A.dtype)
    for k in range(A.shape[1]):
        R[k, k] = np.sqrt(np.dot(A[:, k], A[:, k]))
        Q[:, k] = A[:, k] / R[k, k]
        for j in range(k + 1, A.shape[1]):
            R[k, j] = np.dot(Q[:, k], A[:, j])
            A[:, j] -= Q[:, k] * R[k, j]
    return np.sum(Q[0]) + np.sum(R**3)


@program(0.3 * normal(3), np.where(rng.random(25) < 0.2, np.nan, normal(25)))
def kalman_filter_with_gaps(theta, ys):
    F, H = np.array([[1.0, 1.0], [0.0, expit(theta[0])]]), np.array([1.0, 0.0])
    Q, r = np.exp(theta[1]) * np.eye(2), np.exp(theta[2])
    m, P, ll = np.zeros(2), 10 * np.eye(2), 0
    for y in ys:
        m, P = F @ m, F @ P @ F.T + Q
        if np.isnan(y):
            continue
        s = H @ P @ H + r
        gain = P @ H / s
        ll += stats.norm.logpdf(y, H @ m, np.sqrt(s))
        m = m + gain * (y - H @ m)
        P = P - np.outer(gain, gain) * s
    return -ll


@program(0.3 * normal(4), normal(30, 3), rng.exponential(size=30), rng.random(30) < 0.7)
def censored_survival(theta, X, time, observed):
    shape, scale = np.exp(theta[0]), np.exp(X @ theta[1:])
    events = stats.weibull_min.logpdf(time[observed], shape, scale=scale[observed])
    censored = stats.weibull_min.logsf(time[~observed], shape, scale=scale[~observed])
    return -(events.sum() + censored.sum())


@program(0.3 * normal(5), normal(30, 3), rng.poisson(1.5, 30))
def zero_inflated_counts(theta, X, y):
    *beta, log_r, logit_pi = theta
    mu, r, pi = np.exp(X.dot(beta)), np.exp(log_r), expit(logit_pi)
    nb = gammaln(y + r) - gammaln(r) - gammaln(y + 1) + r * np.log(r / (r + mu)) + y * np.log(mu / (r + mu))
    ll = np.log1p(-pi) + nb
    ll[y == 0] = np.logaddexp(np.log(pi), ll[y == 0])
    return -ll.mean()


@program(normal(10), normal(12))
def soft_time_warping(x, y, gamma=0.5):
    n, m = len(x), len(y)
    R = np.full((n + 1, m + 1), np.inf)
    R[0, 0] = 0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            options = np.array([R[i - 1, j], R[i, j - 1], R[i - 1, j - 1]])
            R[i, j] = (x[i - 1] - y[j - 1]) ** 2 - gamma * logsumexp(-options / gamma)
    return R[n, m]


@program(np.array([100.0, 0.25, 0.03]), 30)
def american_put(market, steps, strike=103.0, maturity=1.0):
    spot, vol, rate = market
    dt = maturity / steps
    up = math.exp(vol * math.sqrt(dt))
    p = (math.exp(rate * dt) - 1 / up) / (up - 1 / up)
    prices = spot * up ** np.arange(-steps, steps + 1, 2)
    values = np.maximum(strike - prices, 0)
    for i in reversed(range(steps)):
        prices[: i + 1] *= up
        values[: i + 1] = math.exp(-rate * dt) * (p * values[1 : i + 2] + (1 - p) * values[: i + 1])
        np.maximum(values, strike - prices, out=values)
    return values[0]


@program(normal(20), pdist(normal(10, 5)))
def stress_of_an_embedding(flat, targets):
    d = pdist(flat.reshape(-1, 2))
    return np.sqrt(((d - targets) ** 2 / targets).sum() / targets.sum())


@program(np.array([0.5, 0.4, 1.3]), np.sort(rng.uniform(0, 10, 25)))
def hawkes_process(params, times):
    mu, alpha, beta = params
    excitation, terms = 0.0, [math.log(mu)]
    for previous, now in zip(times[:-1], times[1:], strict=True):
        excitation = math.exp(-beta * (now - previous)) * (1 + excitation)
        terms.append(math.log(mu + alpha * excitation))
    return mu * times[-1] + alpha / beta * sum(1 - math.exp(-beta * (times[-1] - t)) for t in times) - sum(terms)


@program(normal(10, 2), np.array([(i, (i + k) % 10) for i in range(10) for k in (1, 3)]))
def spring_network(x, edges, dt=0.05):
    v = np.zeros_like(x)
    i, j = edges.T
    for _ in range(12):
        d = x[j] - x[i]
        length = np.linalg.norm(d, axis=1, keepdims=True)
        pull = (length - 1) * d / length
        force = np.zeros_like(x)
        np.add.at(force, i, pull)
        np.add.at(force, j, -pull)
        v += dt * force
        x = x + dt * v
    return 0.5 * np.einsum("ij,ij->", v, v)


@program(1 + 0.1 * rng.random(16))
def shallow_water(h0, g=9.81, dx=0.1, end=0.1):
    U = np.stack([h0, np.zeros_like(h0)])
    t = 0.0
    while t < end:
        h, hu = U
        speed = np.max(np.abs(hu / h) + np.sqrt(g * h))
        dt = min(0.4 * dx / speed, end - t)
        F = np.array([hu, hu**2 / h + 0.5 * g * h**2])
        flux = 0.5 * (F + np.roll(F, -1, axis=1)) - 0.5 * speed * (np.roll(U, -1, axis=1) - U)
        U -= dt / dx * (flux - np.roll(flux, 1, axis=1))
        t += dt
    return np.sum(U[0] ** 3)


@pytest.mark.parametrize(("f", "args"), PROGRAMS)
def test_program(f, args):
    check_gradient(f, *args, compiled=True)
