"""Tell the user's program from installed libraries and from fuseline."""

import os
import sys
import sysconfig
from functools import cache
from typing import Any


class _Packages(dict[str | None, bool]):
    """By a frame's `__package__`, whether it is ours. The commands are a program like any other."""

    def __missing__(self, package: str | None) -> bool:
        root, _, rest = (package or "").partition(".")
        return self.setdefault(package, root == "fuseline" and rest.partition(".")[0] != "cli")


OUR_PACKAGES = _Packages()
accelerated: list[str] = []  # how the real paths begin of the packages that count as the program's, wherever they are


@cache
def _installed_folders() -> tuple[str, ...]:
    return tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


_real = cache(os.path.realpath)


def is_accelerated(file: str) -> bool:
    return bool(accelerated) and _real(file).startswith(tuple(accelerated))


def is_installed(file: str) -> bool:
    """Whether a module's file belongs to a library, and not to the user's program. Compiled code always does."""
    if (is_compiled := file.endswith((".so", ".pyd"))) or is_accelerated(file):
        return is_compiled
    return file.startswith(_installed_folders()) or "site-packages" in file or "dist-packages" in file


def is_special(ufunc: Any) -> bool:
    """Whether it is one of `scipy.special`'s."""
    return vars(sys.modules.get("scipy.special", sys)).get(ufunc.__name__) is ufunc
