"""Programs written with no regard to what is supported, against plain NumPy and differences."""

import math
from collections import defaultdict, namedtuple
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import combinations, islice, pairwise

import numpy as np
import pytest
import scipy.linalg as la
import scipy.sparse as sp
from checks import check_both
from numpy.fft import fft, fft2, fftfreq, fftshift, ifft, ifft2, irfft2, rfft2
from scipy import ndimage, signal, special, stats
from scipy.integrate import cumulative_trapezoid, simpson
from scipy.sparse.linalg import spsolve

rng = np.random.default_rng(1)
PROGRAMS = []


def normal(*shape):
    return rng.standard_normal(shape)


def program(*args):
    def register(f):
        PROGRAMS.append(pytest.param(f, args, id=f.__name__))
        return f

    return register


@program(normal(5, 5), 2)
def alternating_directions(u0, TSTEPS):
    u = u0.copy()
    N = len(u)
    v, p, q = (np.zeros(u.shape, dtype=u.dtype) for _ in range(3))
    DX, DT = 1.0 / N, 1.0 / TSTEPS
    mul1, mul2 = 2.0 * DT / DX**2, DT / (DX * DX)
    a = c = -mul1 / 2.0
    d = f = -mul2 / 2.0
    b, e = 1.0 + mul1, 1.0 + mul2
    for _ in range(1, TSTEPS + 1):
        v[0, 1:-1] = v[N - 1, 1:-1] = 1.0
        p[1:-1, 0], q[1:-1, 0] = 0.0, v[0, 1:-1]
        for j in range(1, N - 1):
            pivot = a * p[1:-1, j - 1] + b
            p[1:-1, j] = -c / pivot
            source = -d * u[j, : N - 2] + (1 + 2 * d) * u[j, 1:-1] - f * u[j, 2:]
            q[1:-1, j] = (source - a * q[1:-1, j - 1]) / pivot
        for j in range(N - 2, 0, -1):
            v[j, 1:-1] = p[1:-1, j] * v[j + 1, 1:-1] + q[1:-1, j]
        u[1:-1, 0] = u[1:-1, -1] = q[1:-1, 0] = 1.0
        for j in range(1, N - 1):
            pivot = d * p[1:-1, j - 1] + e
            p[1:-1, j] = -f / pivot
            source = -a * v[: N - 2, j] + (1 + 2 * a) * v[1:-1, j] - c * v[2:, j]
            q[1:-1, j] = (source - d * q[1:-1, j - 1]) / pivot
        for j in reversed(range(1, N - 1)):
            u[1:-1, j] = p[1:-1, j] * u[1:-1, j + 1] + q[1:-1, j]
    return np.square(u).mean()


@program(0.2 * normal(7))
def durbin(r):
    y = np.empty_like(r)
    alpha = -r[0]
    beta = 1.0
    y[0] = -r[0]
    for k in range(1, r.shape[0]):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + np.dot(np.flip(r[:k]), y[:k])) / beta
        y[:k] += alpha * np.flip(y[:k])
        y[k] = alpha
    return y @ la.toeplitz(np.r_[1.0, r[:-1]]) @ y + math.log(beta)


class YeeGrid:
    courant = 0.5

    def __init__(self, eps):
        self.eps = eps
        self.Ez = np.zeros_like(eps)
        self.Hx, self.Hy = np.zeros_like(eps), np.zeros_like(eps)
        self.time = 0
        self.probe = []

    def step(self):
        self.Hx[:, :-1] -= self.courant * np.diff(self.Ez, axis=1)
        self.Hy[:-1] += self.courant * np.diff(self.Ez, axis=0)
        inner = np.s_[1:, 1:]
        curl = (self.Hy[inner] - self.Hy[:-1, 1:]) - (self.Hx[inner] - self.Hx[1:, :-1])
        self.Ez[inner] += self.courant / self.eps[inner] * curl
        self.Ez[1, 2] += math.exp(-(((self.time - 4) / 2) ** 2)) * math.sin(0.9 * self.time)
        self.time += 1
        self.probe.append(self.Ez[-2, -2])


@program(normal(5, 5), 40)
def maxwell_design(density, steps):
    grid = YeeGrid(1 + 3 * special.expit(ndimage.gaussian_filter(density, sigma=0.7)))
    for _ in range(steps):
        grid.step()
    spectrum = np.fft.rfft(np.array(grid.probe) * np.hanning(steps))
    return np.abs(spectrum[5]) ** 2


@program(normal(6, 6), 0.01, 3)
def vorticity_spectral(w0, nu, nsteps, dt=0.02):
    n = w0.shape[0]
    kx, ky = np.meshgrid(fftfreq(n, 1 / n), np.fft.rfftfreq(n, 1 / n), indexing="ij")
    k2 = kx**2 + ky**2
    inverse_k2 = np.divide(1, k2, out=np.zeros_like(k2), where=k2 != 0)
    dealias = (np.abs(kx) <= n / 3) & (np.abs(ky) <= n / 3)

    def rhs(w_hat):
        psi = w_hat * inverse_k2
        u, v, wx, wy = [irfft2(1j * z, s=(n, n)) for z in (ky * psi, -kx * psi, kx * w_hat, ky * w_hat)]
        advection = rfft2(u * wx + v * wy)
        advection[~dealias] = 0
        return -advection - nu * k2 * w_hat

    w_hat = rfft2(w0)
    for _ in range(nsteps):
        k1 = rhs(w_hat)
        w_hat += dt * rhs(w_hat + 0.5 * dt * k1)
    return 0.5 * np.sum(irfft2(w_hat, s=w0.shape) ** 4)


@program(np.array([0.8, 0.05]), 4)
def lattice_boltzmann(params, Nt, Nx=8, Ny=6):
    tau, u0 = params
    cxs = np.array([0, 0, 1, 1, 1, 0, -1, -1, -1])
    cys = np.array([0, 1, 1, 0, -1, -1, -1, 0, 1])
    weights = np.array([4 / 9, 1 / 9, 1 / 36, 1 / 9, 1 / 36, 1 / 9, 1 / 36, 1 / 9, 1 / 36])
    X, Y = np.meshgrid(range(Nx), range(Ny))
    cylinder = (X - Nx / 4) ** 2 + (Y - Ny / 2) ** 2 < (Ny / 4) ** 2
    F = np.ones((Ny, Nx, 9)) * weights
    F[:, :, 3] += u0 * (1 + 0.2 * np.cos(2 * np.pi * X / Nx))
    for _ in range(Nt):
        for i, cx, cy in zip(np.arange(9), cxs, cys, strict=True):
            F[:, :, i] = np.roll(F[:, :, i], cx, axis=1)
            F[:, :, i] = np.roll(F[:, :, i], cy, axis=0)
        boundary = F[cylinder, :]
        boundary = boundary[:, [0, 5, 6, 7, 8, 1, 2, 3, 4]]
        rho = np.sum(F, 2)
        ux = np.sum(F * cxs, 2) / rho
        uy = np.sum(F * cys, 2) / rho
        Feq = np.zeros(F.shape)
        for i, (cx, cy, w) in enumerate(zip(cxs, cys, weights, strict=True)):
            cu = cx * ux + cy * uy
            Feq[:, :, i] = rho * w * (1 + 3 * cu + 9 * cu**2 / 2 - 3 * (ux**2 + uy**2) / 2)
        F += -(1.0 / tau) * (F - Feq)
        F[cylinder, :] = boundary
    ux[cylinder] = 0
    return 1e3 * np.mean(ux**2 + uy**2)


def pressure_poisson(p, b, h, tol=1e-13):
    for _ in range(2000):
        old = p.copy()
        p[1:-1, 1:-1] = (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - h**2 * b[1:-1, 1:-1]) / 4
        p[:, -1], p[:, 0] = p[:, -2], p[:, 1]
        p[0, :] = p[1, :]
        p[-1, :] = 0
        if np.allclose(p, old, rtol=0, atol=tol):
            break
    else:
        raise RuntimeError("the pressure did not converge")
    return p


@program(np.array([0.9, 1.1, 1.0, 0.8]))
def cavity_projection(lid, nt=2, dt=0.01, nu=0.1):
    n = lid.size
    _, h = np.linspace(0, 1, n, retstep=True)
    u, v, p = np.zeros((3, n, n))
    for _ in range(nt):
        u[-1] = lid
        (uy, ux), (vy, vx) = np.gradient(u, h), np.gradient(v, h)
        u_star = u + dt * (nu * ndimage.laplace(u) / h**2 - u * ux - v * uy)
        v_star = v + dt * (nu * ndimage.laplace(v) / h**2 - u * vx - v * vy)
        p = pressure_poisson(p, (np.gradient(u_star, h, axis=1) + np.gradient(v_star, h, axis=0)) / dt, h)
        py, px = np.gradient(p, h, edge_order=2)
        u, v = u_star - dt * px, v_star - dt * py
        for w in (u, v):
            w[[0, -1], :] = w[:, [0, -1]] = 0
    return np.hypot(u[1:-1, 1:-1], v[1:-1, 1:-1]).sum()


@program(0.3 * normal(3), normal(14, 3), rng.integers(1, 7, 14).astype(float), rng.random(14) < 0.7)
def cox_with_ties(beta, X, time, event, penalty=0.1):
    X = (X - X.mean(0)) / X.std(0, ddof=1)
    eta = X.dot(beta)
    risk = np.exp(eta - eta.max())
    loglik = 0
    for t in np.unique(time[event]):
        died = (time == t) & event
        d = died.sum()
        at_risk = risk[time >= t].sum()
        loglik += (eta[died] - eta.max()).sum()
        for k in range(d):
            loglik -= np.log(at_risk - k / d * risk[died].sum())
    return -loglik + penalty * np.linalg.norm(beta, 1)


Panel = namedtuple("Panel", "X Z y group")


@program(0.3 * normal(6), Panel(normal(13, 2), normal(13, 2), normal(13), np.repeat([0, 1, 2], [4, 6, 3])))
def mixed_effects(theta, data):
    p, q = data.X.shape[1], data.Z.shape[1]
    beta, packed, (log_sigma,) = np.split(theta, [p, p + q * (q + 1) // 2])
    L = np.zeros((q, q))
    L[np.tril_indices(q)] = packed
    np.fill_diagonal(L, np.exp(np.diag(L)))
    total = 0.0
    for g in range(data.group.max() + 1):
        rows = np.where(data.group == g)[0]
        Z = data.Z[rows]
        V = Z @ L @ L.T @ Z.T + np.exp(2 * log_sigma) * np.eye(len(rows))
        total += stats.multivariate_normal.logpdf(data.y[rows], mean=data.X[rows] @ beta, cov=V)
    prior = stats.halfcauchy(scale=2.5).logpdf(np.exp(log_sigma)) + stats.t(df=4).logpdf(beta).sum()
    return -(total + prior)


@program(np.array([-0.5, 1.2, -1.0]), normal(8))
def particle_filter(theta, returns, n_particles=20, seed=3):
    rng = np.random.default_rng(seed)
    mu, phi, sigma = theta[0], np.tanh(theta[1]), np.exp(theta[2])
    x = rng.normal(mu, sigma / np.sqrt(1 - phi**2), size=n_particles)
    logw = np.full(n_particles, -np.log(n_particles))
    loglik = 0.0
    for y in returns:
        x = mu + phi * (x - mu) + sigma * rng.standard_normal(n_particles)
        logw += stats.norm.logpdf(y, scale=np.exp(x / 2))
        step = special.logsumexp(logw)
        loglik += step
        logw -= step
        w = np.exp(logw)
        if 1 / np.sum(w**2) < 0.9 * n_particles:
            positions = (rng.random() + np.arange(n_particles)) / n_particles
            x = x[np.searchsorted(np.cumsum(w), positions)]
            logw.fill(-np.log(n_particles))
    return loglik


@program(np.array([0.4, 0.2, 0.1, 0.15, 0.7, 6.0]), normal(15))
def arma_garch(params, y):
    ar, ma, omega, alpha, beta, df = params.tolist()
    if alpha + beta >= 1 or omega <= 0:
        return np.inf
    resid = signal.lfilter([1, -ar], [1, ma], y - np.mean(y))
    variance = [np.var(resid)]
    for e in resid[:-1]:
        variance.append(omega + alpha * e**2 + beta * variance[-1])
    scale = np.sqrt(np.asarray(variance) * (df - 2) / df)
    return -stats.t.logpdf(resid, df, loc=0, scale=scale).sum()


@dataclass(frozen=True)
class Propagator:
    n: int
    pitch: float = 2e-6
    wavelength: float = 633e-9

    @cached_property
    def kz(self):
        f = fftfreq(self.n, d=self.pitch)
        return 2 * np.pi * np.emath.sqrt(self.wavelength**-2 - np.add.outer(f**2, f**2))

    def __call__(self, wave, z):
        return ifft2(fft2(wave) * np.exp(1j * self.kz * z))


@program(normal(2, 4, 4), rng.random((8, 8)))
def angular_spectrum(masks, target):
    n = masks.shape[-1]
    propagate = Propagator(2 * n)
    y, x = np.ogrid[-1 : 1 : 2j * n, -1 : 1 : 2j * n]
    wave = np.exp(-(x * x + y * y)).astype(complex)
    for phase in masks:
        wave *= np.exp(1j * np.pad(phase, n // 2))
        wave = propagate(wave, z=3e-5)
    intensity = abs(fftshift(fft2(wave, norm="ortho"))) ** 2
    return 1 - np.corrcoef(intensity.ravel(), target.flatten())[0, 1]


@program(np.array([0.1, 0.07, 0.12]), [1.0, 1.38, 2.3 + 0.01j, 1.38, 1.52], np.linspace(0.45, 0.65, 4))
def thin_films(thickness, indices, wavelengths, angle=30, polarisation="p"):
    n = np.array(indices, dtype=complex)
    cos = np.cos(np.arcsin(n[0] * np.sin(np.deg2rad(angle)) / n))
    admittance = {"s": n * cos, "p": n / cos}[polarisation]
    R = np.empty(len(wavelengths))
    for i, lam in enumerate(wavelengths):
        layers = []
        for d, nj, cj, eta in zip(thickness, n[1:-1], cos[1:-1], admittance[1:-1], strict=True):
            delta = 2 * np.pi * nj * d * cj / lam
            layers.append(
                np.array([[np.cos(delta), -1j * np.sin(delta) / eta], [-1j * eta * np.sin(delta), np.cos(delta)]])
            )
        B, C = reduce(np.matmul, layers, np.identity(2)) @ [1, admittance[-1]]
        r = (admittance[0] * B - C) / (admittance[0] * B + C)
        R[i] = (r * r.conjugate()).real
    return simpson(R, x=wavelengths)


def split_steps(psi, V, k, g, dt):
    kinetic = np.exp(-0.5j * dt * k**2)
    while True:
        psi = psi * np.exp(-0.5j * dt * (V + g * np.abs(psi) ** 2))
        psi = ifft(kinetic * fft(psi))
        psi = psi * np.exp(-0.5j * dt * (V + g * np.abs(psi) ** 2))
        yield psi


@program(0.3 * normal(4))
def condensate(coefficients, n=16, length=8.0):
    x = np.linspace(-length / 2, length / 2, n, endpoint=False)
    dx = x[1] - x[0]
    V = 0.5 * x**2 + np.polynomial.chebyshev.chebval(2 * x / length, coefficients)
    psi = np.exp(-((x - 0.5) ** 2) / 2) + 0j
    psi /= np.sqrt(np.vdot(psi, psi).real * dx)
    states = split_steps(psi, V, 2 * np.pi * fftfreq(n, dx), g=1.5, dt=0.05)
    centres = [np.trapezoid(x * np.abs(state) ** 2, dx=dx) for state in islice(states, 6)]
    return sum((b - a) ** 2 for a, b in pairwise(centres)) + centres[-1]


PAULI = {"I": np.eye(2), "X": np.array([[0, 1], [1, 0]]), "Y": np.array([[0, -1j], [1j, 0]]), "Z": np.diag([1, -1])}


def on_sites(n, operators):
    return reduce(np.kron, [PAULI[operators.get(site, "I")] for site in range(n)])


@program(normal(6))
def spin_chain(params, n=3, t=0.7):
    J, h = params[:3], params[3:]
    H = sum(J[a] * on_sites(n, {i: s, i + 1: s}) for i in range(n - 1) for a, s in enumerate("XYZ"))
    H = H + sum(h[i] * (on_sites(n, {i: "Z"}) + 0.3 * on_sites(n, {i: "X"})) for i in range(n))
    assert np.allclose(H, H.conj().T), "the Hamiltonian must be Hermitian"
    energies, states = np.linalg.eigh(H)
    psi = la.expm(-1j * t * on_sites(n, {0: "X", 1: "Y"})) @ states[:, 0]
    rho = np.trace(np.outer(psi, psi.conj()).reshape(2, 4, 2, 4), axis1=1, axis2=3)
    p = np.linalg.eigvalsh(rho)
    p = p[p > 1e-12]
    return energies[1] - energies[0] - np.sum(p * np.log2(p))


@program(np.array([36.0, 0.06, 0.2]))
def longstaff_schwartz(market, K=40.0, T=1.0, M=5, paths=60):
    S0, r, sigma = market
    dt = T / M
    z = np.random.RandomState(7).randn(M, paths // 2)
    z = np.concatenate((z, -z), axis=1)
    S = S0 * np.exp(np.cumsum((r - sigma**2 / 2) * dt + sigma * dt**0.5 * z, axis=0))
    payoff = np.maximum(K - S, 0)
    value = payoff[-1].copy()
    for t in range(M - 2, -1, -1):
        value *= np.exp(-r * dt)
        itm = payoff[t] > 0
        if not itm.any():
            continue
        fit = np.polyfit(S[t, itm] / K, value[itm], deg=2)
        exercise = np.flatnonzero(itm)[payoff[t, itm] > np.polyval(fit, S[t, itm] / K)]
        value[exercise] = payoff[t, exercise]
    return float(np.exp(-r * dt) * value.mean())


@dataclass
class Curve:
    times: np.ndarray
    forwards: np.ndarray
    integral: np.ndarray = field(init=False)

    def __post_init__(self):
        self.integral = cumulative_trapezoid(self.forwards, self.times, initial=0)

    def discount(self, t):
        return np.exp(-np.interp(t, self.times, self.integral))


BOOK = [
    {"kind": "swap", "desk": "rates", "maturity": 3, "strike": 0.03, "notional": 100},
    {"kind": "cap", "desk": "options", "maturity": 2, "strike": 0.025, "notional": -50, "vol": 0.3},
    {"kind": "swap", "desk": "rates", "maturity": 5, "strike": 0.035, "notional": -70},
]


@program(np.array([0.02, 0.025, 0.03, 0.033]))
def swap_book(forwards):
    curve = Curve(np.array([0, 1, 2.5, 6]), forwards)
    by_desk = defaultdict(float)
    for trade in BOOK:
        dates = np.arange(0.5, trade["maturity"] + 0.25, 0.5)
        P = curve.discount(dates)
        F, K = (P[:-1] / P[1:] - 1) / np.diff(dates), trade["strike"]
        match trade["kind"]:
            case "swap":
                flows = F - K
            case "cap":
                s = trade.get("vol", 0.2) * np.sqrt(dates[:-1])
                d1 = np.log(F / K) / s + s / 2
                flows = F * stats.norm.cdf(d1) - K * stats.norm.cdf(d1 - s)
        by_desk[trade["desk"]] += trade["notional"] * 0.5 * np.inner(P[1:], flows)
    return sum(v**2 for v in by_desk.values())


NODES = np.array([(i / 3, j / 3) for i in range(4) for j in range(4)])
TRIANGLES = np.array([t for k in range(11) if k % 4 < 3 for t in ((k, k + 4, k + 5), (k, k + 5, k + 1))])


@program(0.3 * normal(18), NODES, TRIANGLES)
def finite_elements(log_conductivity, nodes, triangles):
    n = len(nodes)
    corners = nodes[triangles]
    edges = np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)
    area = 0.5 * np.abs(np.linalg.det(edges[:, :2]))
    local = np.einsum("e,eik,ejk->eij", np.exp(log_conductivity) / (4 * area), edges, edges)
    rows = np.repeat(triangles, 3, axis=1).ravel()
    cols = np.tile(triangles, (1, 3)).ravel()
    K = sp.coo_matrix((local.ravel(), (rows, cols)), shape=(n, n)).tocsr()
    load = np.zeros(n)
    np.add.at(load, triangles, area[:, None] / 3)
    free = np.setdiff1d(np.arange(n), np.nonzero(nodes[:, 0] == 0)[0])
    u = np.zeros(n)
    u[free] = spsolve(K[free][:, free], load[free])
    return load @ u


def conjugate_gradients(apply, b, tol=1e-13):
    x, r = np.zeros_like(b), b.copy()
    p, rs = r.copy(), r.dot(r)
    while (norm := np.sqrt(rs)) > tol:
        Ap = apply(p)
        alpha = norm**2 / p.dot(Ap)
        x += alpha * p
        r -= alpha * Ap
        rs, previous = r.dot(r), rs
        p = r + rs / previous * p
    return x


@program(0.3 * normal(9), normal(3, 3))
def screened_poisson(log_absorption, source):
    n = source.shape[0]
    D = sp.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n))
    laplacian = sp.kron(sp.eye(n), D) + sp.kron(D, sp.eye(n))
    A = (laplacian + sp.diags(np.exp(log_absorption))).tocsc()
    u = conjugate_gradients(lambda v: A @ v, source.reshape(-1))
    return u.T @ laplacian.dot(u) + np.abs(np.ediff1d(log_absorption)).sum()


class Vector:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __sub__(self, other):
        return self + -1 * other

    def __rmul__(self, k):
        return Vector(k * self.x, k * self.y)

    def __abs__(self):
        return math.hypot(self.x, self.y)


class Body:
    def __init__(self, mass, state):
        self.mass = mass
        self.position, self.velocity = Vector(*state[:2]), Vector(*state[2:])


@program(normal(3, 4), 30)
def planets(states, steps, dt=0.005):
    bodies = [Body(mass, state) for mass, state in zip((1.0, 0.3, 0.1), states, strict=True)]
    closest = float("inf")
    for _ in range(steps):
        for a, b in combinations(bodies, 2):
            d = b.position - a.position
            closest = min(closest, abs(d))
            kick = dt / abs(d) ** 3
            a.velocity += (b.mass * kick) * d
            b.velocity -= (a.mass * kick) * d
        for body in bodies:
            body.position += dt * body.velocity
    return closest + max(abs(body.position) for body in bodies)


@program(normal(7), rng.integers(0, 4, (10, 3)))
def graded_responses(theta, answers, points=7):
    n_people, n_items = answers.shape
    slopes = np.log1p(np.exp(theta[:n_items]))
    cuts = np.hstack([-np.inf, np.cumsum(np.append(theta[3], np.exp(theta[4:6]))), np.inf])
    nodes, weights = np.polynomial.hermite.hermgauss(points)
    ability = math.sqrt(2) * nodes * np.exp(0.1 * theta[-1])
    eta = slopes[:, np.newaxis, np.newaxis] * ability[:, None]
    probabilities = np.diff(stats.logistic.cdf(cuts - eta), axis=-1)
    per_answer = probabilities[np.arange(n_items), :, answers]
    marginal = per_answer.prod(axis=1) @ (weights / np.sqrt(np.pi))
    if np.any(marginal <= 0):
        raise ValueError(f"impossible answers: {marginal.min():.3g}")
    return -np.log(marginal).sum() / n_people


# These call out of the kernel.
COMPILED = (finite_elements, particle_filter)


@pytest.mark.parametrize(("f", "args"), PROGRAMS)
def test_program(f, args):
    check_both(f, *args, compiled=f in COMPILED)
