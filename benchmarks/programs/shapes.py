"""Small programs in the shapes that slow public scripts have. loops.py times each as a script's own code."""

import numpy as np


def corners():
    """A relaxation sweep with edges and four scalar corner updates."""
    g = np.ones((130, 130), np.float32)
    g[60:70, 60:70] = 9
    for _ in range(3000):
        g[1:-1, 1:-1] = (g[:-2, 1:-1] + g[2:, 1:-1] + g[1:-1, :-2] + g[1:-1, 2:]) / 4
        g[0, 1:-1], g[-1, 1:-1], g[1:-1, 0], g[1:-1, -1] = g[1, 1:-1], g[-2, 1:-1], g[1:-1, 1], g[1:-1, -2]
        for i, inner_i in ((0, 1), (-1, -2)):
            for j, inner_j in ((0, 1), (-1, -2)):
                g[i, j] = (g[inner_i, j] + g[i, inner_j]) / 2
    return g.sum()


def strips():
    """Many in-place updates of thin strips of a vector field."""
    e, memory = np.linspace(0, 1, 48_000).reshape(160, 100, 1, 3), np.zeros((10, 100, 1, 3))
    for _ in range(2000):
        e *= 0.999
        for side in (np.s_[:10], np.s_[-10:]):
            strip = e[side]
            memory *= 0.9
            for c in range(3):
                memory[1:, :, :, c] += (strip[1:, :, :, c - 1] - strip[:-1, :, :, c - 1]) * 0.1
            e[side] += 0.01 * memory
    return e.sum()


def last_axis():
    """Nine fields in the last axis, each moved by its own offset."""
    moves = np.array([(a, b) for a in (-1, 0, 1) for b in (-1, 0, 1)])
    f = np.linspace(1, 2, 360_000).reshape(100, 400, 9)
    for _ in range(100):
        for q, (a, b) in enumerate(moves):
            f[:, :, q] = np.roll(np.roll(f[:, :, q], a, axis=0), b, axis=1)
    return f[3, 4].sum()


def survivors():
    """An active set that is compacted at each step, so that each step has a new length."""
    x, who, died = np.linspace(0, 1, 400_000), np.arange(400_000), np.zeros(400_000, int)
    for step in range(200):
        x = x * 1.01
        out = x > 1.5
        died[who[out]] = step
        x, who = x[~out], who[~out]
    return died.sum()


def new_lengths():
    """One long formula on inputs of ever new lengths."""
    total = 0.0
    for n in range(20_001, 20_041):
        x = np.linspace(0, 1, n)
        for k in range(60):
            x = np.where(x > 0.5, x * 0.9, x + 0.01 * k) * 0.99
        total += x.sum()
    return total


def scalar_math():
    """NumPy's functions on single numbers."""
    m, total = np.linspace(0, 6, 30), 0.0
    for _ in range(10_000):
        for i in range(30):
            total += np.abs(m[i] - 0.3 * np.sin(m[i])) / (1 - 0.3 * np.cos(m[i]))
    return total


def scalar_draws():
    """A count from a large mask, as the bound of many single draws."""
    np.random.seed(0)
    count = np.sum(np.linspace(0, 1, 50_000) < 0.02)
    return sum(np.random.randint(count) for _ in range(100_000))


def fields():
    """The float fields of a structured array."""
    cells = np.zeros((258, 258), [("a", "f8"), ("b", "f8")])
    a, b = cells["a"], cells["b"]
    for _ in range(500):
        a[1:-1] += 0.1 * (a[2:] + a[:-2] - 2 * a[1:-1]) + 0.01 * (1 - b[1:-1])
        b += 0.01 * (a * a - b)
    return a.sum()


PROGRAMS = corners, strips, last_axis, survivors, new_lengths, scalar_math, scalar_draws, fields
