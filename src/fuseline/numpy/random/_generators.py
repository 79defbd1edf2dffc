"""`Generator`, `RandomState` and the legacy functions. The classes are NumPy's own, with their draws overridden."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, to_numpy
from fuseline.arrays.containers import mapped
from fuseline.arrays.symbolic import pinned
from fuseline.numpy.dispatch.redraws import recording, refuse
from fuseline.numpy.random import _choices, _draws
from fuseline.numpy.random._calls import Method, drawing
from fuseline.numpy.random._draws import GLOBAL
from fuseline.numpy.random._forms import DISTRIBUTIONS

SUBMODULE = "random"


def _parameters(defaults: Mapping[str, Any]) -> str:
    listed = [name if value is inspect.Parameter.empty else f"{name}={value}" for name, value in defaults.items()]
    return ", ".join([*listed, "size=None"])


_FILLING = "size=None, dtype=float64, out=None"
_CHOOSING = "a, size=None, replace=True, p=None"
_CORRELATED = "mean, cov, size=None, check_valid='warn', tol=1e-8"
_SHARED = {name: Method(_draws.from_distribution, _parameters(row.defaults)) for name, row in DISTRIBUTIONS.items()}
_METHODS = _SHARED | {
    "random": Method(_draws.random, _FILLING),
    "standard_normal": Method(_draws.standard_normal, _FILLING),
    "standard_exponential": Method(_draws.standard_exponential, "size=None, dtype=float64, method='zig', out=None"),
    "standard_gamma": Method(_draws.standard_gamma, f"shape, {_FILLING}"),
    "integers": Method(_draws.integers, "low, high=None, size=None, dtype=int64, endpoint=False"),
    "choice": Method(_choices.choice, f"{_CHOOSING}, axis=0, shuffle=True"),
    "permutation": Method(_choices.permutation, "x, axis=0"),
    "shuffle": Method(_choices.shuffle, "x, axis=0"),
    "permuted": Method(_choices.permuted, "x, *, axis=None, out=None"),
    "multivariate_normal": Method(_choices.multivariate_normal, f"{_CORRELATED}, *, method='svd'"),
}
_LEGACY_METHODS = _SHARED | {
    **dict.fromkeys(("random", "random_sample"), Method(_draws.random, "size=None")),
    "rand": Method(_draws.random, "*size"),
    "randn": Method(_draws.standard_normal, "*size"),
    "standard_normal": Method(_draws.standard_normal, "size=None"),
    "standard_exponential": Method(_draws.standard_exponential, "size=None"),
    "standard_gamma": Method(_draws.standard_gamma, "shape, size=None"),
    "randint": Method(_draws.integers, "low, high=None, size=None, dtype=int"),
    "choice": Method(_choices.choice, _CHOOSING),
    "permutation": Method(_choices.permutation, "x"),
    "shuffle": Method(_choices.shuffle, "x"),
    "multivariate_normal": Method(_choices.multivariate_normal, _CORRELATED),
}


def _on_host(value: Any) -> Any:
    return to_numpy(value)[()] if isinstance(value, Lazy) else pinned(value)


def _stateful(real: Any) -> Any:
    """What looks at the state, or replaces it, cannot be replayed."""

    def stateful(*args: Any, **options: Any) -> Any:
        refuse(f"it uses a generator's {real.__name__}")
        return real(*mapped(args, _on_host), **mapped(options, _on_host))

    stateful.__name__, stateful.__doc__ = real.__name__, real.__doc__
    return stateful


class _LikeReal(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1]) if cls in _CLASSES else super().__instancecheck__(instance)


def _subclass(real: Any, methods: Mapping[str, Method], others: Mapping[str, Any]) -> Any:
    def __reduce__(self: Any) -> tuple[Any, ...]:
        _, (bit_generator,), *state = real.__reduce__(self)
        return globals()[real.__name__], (bit_generator,), *state

    names = [name for name in vars(real) if name[0] != "_" and name not in others]
    members = {name: drawing(real, name, methods.get(name)) for name in names} | dict(others)
    members |= {"__reduce__": _stateful(__reduce__), "__module__": "fuseline.numpy.random", "__doc__": real.__doc__}
    return _LikeReal(real.__name__, (real,), members)


def bit_generator(self: Any) -> Any:
    return self._bit_generator


def spawn(self: Any, n_children: int) -> list[Any]:
    return [type(self)(child) for child in self._bit_generator.spawn(n_children)]


_STATE = ("get_state", "set_state")
Generator = _subclass(
    np.random.Generator, _METHODS, {"bit_generator": property(_stateful(bit_generator)), "spawn": _stateful(spawn)}
)
RandomState = _subclass(
    np.random.RandomState, _LEGACY_METHODS, {name: _stateful(getattr(np.random.RandomState, name)) for name in _STATE}
)
_CLASSES = (Generator, RandomState)


def _seeded(seed: Any) -> Any:
    return Generator(np.random.default_rng(seed).bit_generator)


def default_rng(seed: Any = None) -> Any:
    if type(seed) is Generator:
        return seed
    generator = _seeded(seed := seed if type(seed) is int else mapped(seed, _on_host))
    if (seed is None or type(seed) is int) and (trace := recording()) is not None:
        (trace.generators[id(generator)],) = trace.note(None, lambda _: [_seeded(seed)], [generator])
    return generator


default_rng.__doc__ = np.random.default_rng.__doc__
_FUNCTIONS = {name: _stateful(getattr(GLOBAL, name)) for name in _STATE}
_FUNCTIONS |= {name: drawing(GLOBAL, "random_sample", _LEGACY_METHODS["random"]) for name in ("ranf", "sample")}
_FUNCTIONS |= {
    name: drawing(GLOBAL, name, _LEGACY_METHODS.get(name))
    for name in np.random.__all__
    if hasattr(GLOBAL, name) and name not in _STATE
}
globals().update(_FUNCTIONS)

__all__ = ["Generator", "RandomState", "default_rng"]
__all__.extend(_FUNCTIONS)
