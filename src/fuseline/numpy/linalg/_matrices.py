"""What the factorisations and their gradients both do to stacks of matrices."""

from typing import Any

from fuseline import numpy as xp
from fuseline.numpy.core.creation import positions


def adjoint(a: Any) -> Any:
    return a.mT.conj()


def depth(m: int, n: int) -> Any:
    """How far below the diagonal each place in a matrix lies."""
    return positions((m, n), (1, -1))


def hermitian(a: Any, lower: bool) -> Any:
    """The matrix that one triangle stands for."""
    below = depth(*a.shape[-2:])
    whole = xp.where(below > 0 if lower else below < 0, a, adjoint(a))
    return xp.where(below == 0, a.real, whole) if a.dtype.kind == "c" else whole
