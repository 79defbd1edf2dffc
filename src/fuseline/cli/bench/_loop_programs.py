"""Six programs with loops, in the plain style of a scientist's script. Each makes its own data from one size.

They run from a copy of this file, so it imports only what such a script would. Numba can compile each as it stands.
"""

import math
from typing import Any

import numpy as np


def potential(n: int) -> Any:
    """Loops over elements: the electric potential on a grid above a ring of charges."""
    angles = np.linspace(0.0, 6.0, 48)
    x, y, charge = np.cos(angles), np.sin(angles), np.cos(3.0 * angles)
    v = np.zeros((n, n))
    for i in range(n):
        for j in range(n):
            for k in range(len(charge)):
                dx, dy = 4.0 * i / n - 2.0 - x[k], 4.0 * j / n - 2.0 - y[k]
                v[i, j] += charge[k] / math.sqrt(dx * dx + dy * dy + 0.01)
    return v


def shortest_paths(n: int) -> Any:
    """A loop over rows, with slices: the Floyd-Warshall algorithm."""
    np.random.seed(1)
    distance = np.random.random((n, n))
    for k in range(n):
        for i in range(n):
            distance[i, :] = np.minimum(distance[i, :], distance[i, k] + distance[k, :])
    return distance


def shallow_water(steps: int) -> Any:
    """A time loop of stencils: a hump of water spreads in a closed basin."""
    n = 100
    bell = np.exp(-(np.linspace(-4.0, 6.0, n) ** 2))
    h, u, v = np.outer(bell, bell), np.zeros((n + 1, n)), np.zeros((n, n + 1))
    for _ in range(steps):
        u[1:-1, :] -= 0.3 * (h[1:, :] - h[:-1, :]) + 0.001 * u[1:-1, :]
        v[:, 1:-1] -= 0.3 * (h[:, 1:] - h[:, :-1]) + 0.001 * v[:, 1:-1]
        h -= 0.3 * (u[1:, :] - u[:-1, :] + v[:, 1:] - v[:, :-1])
    return h


def epidemic(steps: int) -> Any:
    """An ODE of small arrays: the SEIR model, by the classic Runge-Kutta method."""

    def rates(y: Any) -> Any:
        infections = 0.5 * y[0] * y[2]
        return np.array([-infections, infections - 0.2 * y[1], 0.2 * y[1] - 0.1 * y[2], 0.1 * y[2]])

    dt, history = 200.0 / steps, np.zeros((steps, 4))
    y = np.array([0.999, 0.0, 0.001, 0.0])
    for step in range(steps):
        k1 = rates(y)
        k2 = rates(y + 0.5 * dt * k1)
        k3 = rates(y + 0.5 * dt * k2)
        k4 = rates(y + dt * k3)
        y = y + dt / 6.0 * (k1 + 2.0 * k2 + 2.0 * k3 + k4)
        history[step] = y
    return history


def neutrons(count: int) -> Any:
    """Scalar Monte Carlo: the depths at which a slab absorbs neutrons."""
    np.random.seed(2)
    absorbed = np.zeros(50)
    for _ in range(count):
        depth, direction = 0.0, 1.0
        while True:
            depth -= direction * math.log(1.0 - np.random.random())
            if depth < 0.0 or depth >= 5.0:
                break
            if np.random.random() < 0.1:
                absorbed[int(10.0 * depth)] += 1.0
                break
            direction = 2.0 * np.random.random() - 1.0
    return absorbed


def time_warping(n: int) -> Any:
    """Dynamic programming: the cost of aligning two signals."""
    t = np.linspace(0.0, 1.0, n)
    a, b = np.sin(20.0 * t), np.sin(20.0 * t * t)
    cost = np.full((n + 1, n + 1), np.inf)
    cost[0, 0] = 0.0
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            cost[i, j] = abs(a[i - 1] - b[j - 1]) + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost[1:, 1:]
