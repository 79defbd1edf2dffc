"""Decide which of a script's arrays are ours.

A script starts on the real NumPy, so its small work runs at NumPy's own speed, and it does not wait for the runtime to
be imported. An array is ours if one of NumPy's functions or a library makes a large one, and NumPy then hands the work
on it to us. A script that speaks to fuseline, or whose settings do, *records*: all of its arrays are ours.
"""

import ast
import importlib
import re
import sys
import warnings
from collections.abc import Callable

from fuseline.config import TINY, Config, get_config, scope

# Elements of watched arrays, after which most of the warm-up is over. Until then the runtime would only call NumPy.
_CREDIT = 75_000_000
_WORK_AN_ELEMENT = 3  # Operators are not seen, so an element that a call has made stands for this many.
# Elements of one call, and of all of them, whose work takes the CPU about as long as a GPU takes to open.
_AT_ONCE_ON_A_GPU, _CPU_CREDIT = 1 << 24, 100_000_000
_IMPORT_DEPTH = 500
_SPEAKS_TO_US = re.compile(rb"\bimport\s[^#\n]*\bfuseline\b|\bfrom\s+fuseline\b|bfloat16|to_device")
_WITH_DEVICES = frozenset(("torch", "jax", "cupy", "warp", "paddle", "tensorflow"))  # libraries that have their own


class Tier:
    def __init__(self) -> None:
        self.records = True
        # Kernels can gain from the first size. But arrays stay real up to the second, until they have used the credit.
        self.watched, self.adopted = 1 << 17, 1 << 20
        self.has_arrays = False  # whether `fuseline.numpy` has been imported, before which no array is ours
        self._produced = 0  # elements of watched arrays
        self._called = 0
        self._waiting: list[Callable[[], None]] = []

    def __reduce__(self) -> str:
        """Rewritten code refers to it, and a function that is sent to another process must find that process's."""
        return "tier"

    @property
    def least(self) -> int:
        """The size from which a fresh array is adopted."""
        if self.records:
            return get_config().min_gpu_elements
        return self.watched if self._produced > _CREDIT else self.adopted

    @property
    def work_done(self) -> int:
        """About how many elements of large arrays NumPy has worked on."""
        return _WORK_AN_ELEMENT * min(self._produced, _CREDIT)

    def is_watched(self, size: int) -> bool:
        return size >= (self.least if self.records else self.watched)

    def takes(self, size: int) -> bool:
        """Count a new array of this size, and say whether it is to be ours."""
        if size >= self.watched:
            self._produced += size
            self.note_call(size)
        if size < self.least:
            return False
        self.load()
        return True

    @property
    def defers_the_gpu(self) -> bool:
        """A script starts on the CPU, since it may be over before a GPU has been opened."""
        return scope.provisional is not None and get_config() is scope.provisional

    def use_the_gpu(self) -> Config | None:
        """Call it between two of the script's operations. If that changes the settings, it gives them."""
        return get_config() if scope.end_provisional() else None

    def note_call(self, size: int) -> None:
        """Of one of NumPy's functions or a library's, on this many elements."""
        self._called += size
        if size >= _AT_ONCE_ON_A_GPU or self._called > _CPU_CREDIT:
            self.use_the_gpu()

    def load(self) -> None:
        if not self.has_arrays:
            sys.setrecursionlimit(sys.getrecursionlimit() + _IMPORT_DEPTH)  # The script may be deep in its own calls.
            try:
                importlib.import_module("fuseline.numpy")
            finally:
                sys.setrecursionlimit(sys.getrecursionlimit() - _IMPORT_DEPTH)

    def raise_deferred_errors(self) -> None:
        if self.has_arrays:
            importlib.import_module("fuseline.runtime.log.recorder").raise_deferred_errors()

    def once_loaded(self, action: Callable[[], None]) -> None:
        if self.has_arrays:
            action()
        else:
            self._waiting.append(action)

    def note_loaded(self) -> None:
        self.has_arrays = True
        while self._waiting:
            self._waiting.pop()()


tier = Tier()


def asks_for_records(config: Config) -> bool:
    """Whether a setting says where or when work is to run."""
    chosen = config.usage_level, config.execution_mode, config.memory_limit, config.random_stream
    is_usual = chosen == ("default", "auto", None, "numpy") and config.device in ("auto", "cpu")
    return not is_usual or config.host_fallback == "raise" or config.debug or config.min_gpu_elements != TINY


def _may_give_numpy_a_device(source: bytes) -> bool:
    """Whether a call has that keyword, other than one of a library with devices of its own."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gives them when it compiles the text.
            nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError, RecursionError):  # A cell may have magic commands.
        return True
    theirs, others = set[str](), set[str]()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                (theirs if package in _WITH_DEVICES else others).add(alias.asname or alias.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            others.add(node.id)
        elif isinstance(node, ast.arg):
            others.add(node.arg)
    calls = [node for node in nodes if isinstance(node, ast.Call) and any(x.arg == "device" for x in node.keywords)]
    return any(_root_of(call.func) not in theirs - others for call in calls)


def _root_of(node: ast.expr) -> str | None:
    """The first name of a dotted one."""
    return _root_of(node.value) if isinstance(node, ast.Attribute) else getattr(node, "id", None)


def speaks_to_us(source: bytes) -> bool:
    """Whether it may use what only our arrays and functions have. Data frames have a `to_numpy` too."""
    if _SPEAKS_TO_US.search(source) or (b"to_numpy" in source and not re.search(rb"pandas|polars", source)):
        return True
    return bool(re.search(rb"\bdevice *=", source)) and _may_give_numpy_a_device(source)
