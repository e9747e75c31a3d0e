"""Reference solutions of the differential equations, on a grid of times by places."""

import numpy as np
from scipy.integrate import solve_ivp

BURGERS_VISCOSITY = 0.01 / np.pi
ALLEN_CAHN_DIFFUSION = 1e-4


def burgers(times: np.ndarray, places: np.ndarray, nodes: int = 200) -> np.ndarray:
    """u_t + u u_x = nu u_xx from u = -sin(pi x): the Cole-Hopf integral, by Gauss-Hermite."""
    points, weights = np.polynomial.hermite.hermgauss(nodes)
    feet = places[:, None] - np.sqrt(4 * BURGERS_VISCOSITY * times)[:, None, None] * points
    mass = weights * np.exp(-np.cos(np.pi * feet) / (2 * np.pi * BURGERS_VISCOSITY))
    return -(np.sin(np.pi * feet) * mass).sum(-1) / mass.sum(-1)


def allen_cahn(times: np.ndarray, count: int, refinement: int = 16) -> np.ndarray:
    """u_t = D u_xx + 5 (u - u^3), periodic, from u = x^2 cos(pi x), by Fourier collocation.

    The places are `count` even steps from -1, and the solver's grid is `refinement` times finer.
    """
    places = np.linspace(-1, 1, count * refinement, endpoint=False)
    decay = ALLEN_CAHN_DIFFUSION * (np.pi * np.arange(len(places) // 2 + 1)) ** 2

    def rate(_: float, u: np.ndarray) -> np.ndarray:
        return 5 * (u - u**3) - np.fft.irfft(decay * np.fft.rfft(u))

    start = places**2 * np.cos(np.pi * places)
    solution = solve_ivp(rate, (0, times[-1]), start, t_eval=times, rtol=1e-8, atol=1e-10)
    return solution.y.T[:, ::refinement]
