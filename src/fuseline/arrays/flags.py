"""`array.flags`."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fuseline.errors import ArgumentError

if TYPE_CHECKING:
    from fuseline.arrays.array import Lazy


class Flags:
    def __init__(self, array: Lazy) -> None:
        view = array._view
        self._array = array
        self.c_contiguous = self.contiguous = view.contiguous
        self.f_contiguous = self.fortran = view.transposed(range(array.ndim)[::-1]).contiguous
        self.forc, self.fnc = self.c_contiguous or self.f_contiguous, self.f_contiguous and not self.c_contiguous
        self.owndata, self.aligned, self.writebackifcopy = array._base is None, True, False

    @property
    def writeable(self) -> bool:
        return self._array._writeable

    @writeable.setter
    def writeable(self, allowed: bool) -> None:
        base = self._array._base
        if allowed and (isinstance(self._array, np.generic) or (base is not None and not base._writeable)):
            raise ArgumentError("cannot set WRITEABLE flag to True of this array")
        self._array._writeable = bool(allowed)

    behaved = property(lambda self: self.writeable)
    carray = property(lambda self: self.writeable and self.c_contiguous)
    farray = property(lambda self: self.writeable and self.fnc)

    _LETTERS: ClassVar = {"C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable", "A": "aligned"}
    _LETTERS |= {"X": "writebackifcopy", "B": "behaved", "CA": "carray", "FA": "farray"}

    _BITS: ClassVar = {"c_contiguous": 1, "f_contiguous": 2, "owndata": 4, "aligned": 256, "writeable": 1024}

    def __getitem__(self, name: str) -> bool:
        try:
            return bool(getattr(self, self._LETTERS.get(name, name.lower())))
        except AttributeError:
            raise KeyError("Unknown flag") from None

    def __setitem__(self, name: str, value: bool) -> None:
        if name not in ("W", "WRITEABLE"):
            raise KeyError("Unknown flag")
        self.writeable = value

    @property
    def num(self) -> int:
        return sum(bit for name, bit in self._BITS.items() if getattr(self, name))

    def __eq__(self, other: object) -> bool:
        return self.num == getattr(other, "num", None)

    def __repr__(self) -> str:
        return "".join(f"  {name.upper()} : {getattr(self, name)}\n" for name in list(self._LETTERS.values())[:6])
