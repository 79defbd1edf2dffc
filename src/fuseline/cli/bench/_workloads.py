"""Ten array programs, written the way NumPy users write them. Import them as `fuseline.cli.bench.workloads`.

Each takes the array namespace `xp` first, so one text serves NumPy and every peer.
"""

from typing import Any

from fuseline.cli.bench.cases import Case, Input


def _normal_cdf(xp: Any, x: Any) -> Any:
    k = 1.0 / (1.0 + 0.2316419 * xp.abs(x))
    poly = k * (0.31938153 + k * (-0.356563782 + k * (1.781477937 + k * (-1.821255978 + k * 1.330274429))))
    tail = 0.3989422804014327 * xp.exp(-0.5 * x * x) * poly
    return xp.where(x > 0, 1.0 - tail, tail)


def option_prices(xp: Any, spot: Any, strike: Any, years: Any) -> Any:
    """A long elementwise chain with two outputs."""
    rate, vol = 0.02, 0.3
    spread = vol * xp.sqrt(years)
    d1 = (xp.log(spot / strike) + (rate + 0.5 * vol * vol) * years) / spread
    n1, n2 = _normal_cdf(xp, d1), _normal_cdf(xp, d1 - spread)
    discounted = strike * xp.exp(-rate * years)
    return spot * n1 - discounted * n2, discounted * (1.0 - n2) - spot * (1.0 - n1)


def softmax(xp: Any, x: Any) -> Any:
    """Two row reductions, each feeding elementwise work."""
    e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def residual_norm(xp: Any, x: Any, skip: Any, gain: Any, bias: Any) -> Any:
    """Residual add and layer norm."""
    h = x + skip
    centred = h - xp.mean(h, axis=-1, keepdims=True)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + 1e-5) * gain + bias


def heat(xp: Any, u: Any) -> Any:
    """Twenty in-place stencil steps whose right side overlaps the left."""
    for _ in range(20):
        u[1:-1, 1:-1] = u[1:-1, 1:-1] + 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * u[1:-1, 1:-1]
        )
    return u


def heat_without_assignment(xp: Any, u: Any) -> Any:
    """The same for JAX, whose arrays cannot be assigned to."""
    for _ in range(20):
        c = u[1:-1, 1:-1]
        u = u.at[1:-1, 1:-1].set(c + 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4.0 * c))
    return u


def nbody(xp: Any, x: Any, y: Any, z: Any, mass: Any) -> Any:
    """All-pairs forces: N x N intermediates that need never exist."""
    dx, dy, dz = x[None, :] - x[:, None], y[None, :] - y[:, None], z[None, :] - z[:, None]
    r2 = dx * dx + dy * dy + dz * dz + 0.01
    w = mass[None, :] / (r2 * xp.sqrt(r2))
    return xp.sum(dx * w, axis=1), xp.sum(dy * w, axis=1), xp.sum(dz * w, axis=1)


def nearest_centre(xp: Any, points: Any, centres: Any) -> Any:
    """The assignment step of k-means: broadcast, reduce, reduce again."""
    d = points[:, None, :] - centres[None, :, :]
    return xp.amin(xp.sum(d * d, axis=-1), axis=1)


def column_stats(xp: Any, x: Any) -> Any:
    """Standardise columns: reductions along the strided axis."""
    centred = x - xp.mean(x, axis=0)
    return centred / xp.sqrt(xp.mean(centred * centred, axis=0))


def conjugate_gradient(xp: Any, diagonal: Any, b: Any) -> Any:
    """Twenty-five solver iterations of small steps joined by 0-d arrays."""
    x, r, p = 0.0 * b, b, b
    rr = xp.sum(r * r)
    for _ in range(25):
        ap = diagonal * p - xp.roll(p, 1) - xp.roll(p, -1)
        alpha = rr / xp.sum(p * ap)
        x, r = x + alpha * p, r - alpha * ap
        rr, previous = xp.sum(r * r), rr
        p = r + (rr / previous) * p
    return x


def mlp(xp: Any, x: Any, *layers: Any) -> Any:
    """Eight dense layers: matrix product, bias and ReLU."""
    for weight, bias in zip(layers[::2], layers[1::2], strict=True):
        x = xp.clip(x @ weight + bias, 0.0, None)
    return x


def warm_up(xp: Any, x: Any) -> Any:
    """Not timed with the rest: it makes a system load its compiler."""
    return xp.sum(x * x + 1.0, axis=0)


WARM_UP = Case(warm_up, lambda n: [Input((n, 100))], (100, 100, 100))

CASES = {
    "option_prices": Case(
        option_prices,
        lambda n: [Input((n,), 5, 30), Input((n,), 1, 100), Input((n,), 0.25, 10)],
        (1001, 1 << 22, 1 << 26),
        passes=5,
    ),
    "softmax": Case(softmax, lambda n: [Input((n, 4096), -8, 8)], (3, 2048, 32768), passes=2),
    "residual_norm": Case(
        residual_norm, lambda n: [Input((n, 1024))] * 2 + [Input((1024,))] * 2, (5, 8192, 131072), passes=3
    ),
    "heat_large": Case(heat, lambda n: [Input((n, n))], (33, 2048, 8192), power=2),
    "heat_small": Case(heat, lambda n: [Input((n, n))], (7, 256, 256), power=2),
    "nbody": Case(nbody, lambda n: [Input((n,))] * 3 + [Input((n,), 0.5, 1.5)], (67, 3072, 16384), power=2),
    "nearest_centre": Case(nearest_centre, lambda n: [Input((n, 16)), Input((64, 16))], (101, 1 << 15, 1 << 20)),
    "column_stats": Case(column_stats, lambda n: [Input((n, 200), 0, 10)], (57, 50_000, 1_000_000)),
    "conjugate_gradient": Case(
        conjugate_gradient, lambda n: [Input((n,), 2.01, 2.5), Input((n,))], (301, 1 << 16, 1 << 16)
    ),
    "mlp": Case(
        mlp,
        lambda n: [Input((n, 512)), *[Input(shape, gain=(6 / 512) ** 0.5) for shape in [(512, 512), (512,)] * 8]],
        (3, 64, 64),
    ),
}
