"""NumPy's generators, with NumPy's numbers, taking and giving fuseline arrays."""

import sys
from typing import Any

import numpy as np

from fuseline.numpy._fallback import call_numpy, is_installed
from fuseline.numpy._images import Images


class _LikeReal(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


def _method(real: type, name: str) -> Any:
    function = getattr(real, name)

    def method(self: Any, *args: Any, **options: Any) -> Any:
        caller = sys._getframe(1).f_code
        # A library that was handed this generator expects real arrays, and so do NumPy's methods from each other.
        if caller is Images.call.__code__ or is_installed(caller.co_filename):
            return function(self, *args, **options)
        return call_numpy(function.__get__(self), args, options)

    method.__name__, method.__doc__ = name, function.__doc__
    return method


def _rebuild(name: str, bit_generator: Any) -> Any:
    return globals()[name](bit_generator)


def _subclass(real: Any) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:
        _, (bit_generator,), *state = real.__reduce__(self)
        return _rebuild, (real.__name__, bit_generator), *state

    def spawn(self: Any, n_children: int) -> list[Any]:
        return [type(self)(child) for child in self.bit_generator.spawn(n_children)]

    names = [name for name in vars(real) if name[0] != "_" and name not in ("bit_generator", "get_state", "set_state")]
    members = {name: spawn if name == "spawn" else _method(real, name) for name in names}
    return _LikeReal(real.__name__, (real,), members | {"__reduce__": reduce, "__module__": __name__})


Generator, RandomState = _subclass(np.random.Generator), _subclass(np.random.RandomState)


def default_rng(seed: Any = None) -> Any:
    return seed if type(seed) is Generator else Generator(np.random.default_rng(seed).bit_generator)
