"""The names through which Python and the libraries use an object, with no mention of them in the program."""

import sys

import numpy as np


def _special(words: str) -> frozenset[str]:
    return frozenset(f"__{word}__" for word in words.split())


TEXT = _special("repr str format")
STORING = _special("setattr delattr")
COMPARISON = _special("eq ne lt le gt ge hash")
CONSTRUCTION = _special(
    "new init post_init del copy deepcopy reduce reduce_ex getstate setstate getnewargs getnewargs_ex replace "
    "init_subclass"
)
NOT_STATE = _special("class dict weakref mro bases base")  # The guard has checked what these give.
_INERT = _special("doc module sizeof dir subclasshook getformat") | NOT_STATE
_OF_BUILTINS = {name for kind in (int, float, list, dict, np.ndarray) for name in dir(kind) if name.startswith("__")}
_OTHERS = _special("call getattr enter exit next get set delete missing fspath bytes instancecheck subclasscheck")
SPECIAL = (_OTHERS | _OF_BUILTINS) - TEXT - STORING - COMPARISON - CONSTRUCTION - _INERT

USED_BY_LIBRARIES = frozenset(("keys", "dtype", "shape", "ndim", "size", "max", "min", "round", "default_factory"))
GIVE_CLASSES = frozenset(("mro",)) | _special("class mro bases base")
FORMATTING_FUNCTIONS = frozenset(("str", "repr", "format", "ascii"))
# These of the libraries' functions tell a traced number from a real one, and these methods must return a real one.
TAKE_REAL_NUMBERS = frozenset(
    ("builtins.type", "builtins.pow", "collections.deque", "itertools.permutations", "math.ldexp", "numpy.select")
)
if sys.version_info >= (3, 12):  # These keep the rounding errors of a sum only while its terms are real numbers.
    TAKE_REAL_NUMBERS |= {"builtins.sum", "math.sumprod"}
METHODS_OF_REAL_NUMBERS = frozenset(("choose",))  # of a real array, which ask for no `__array_function__`
GIVE_REAL_NUMBERS = _special("float int index hash")
# These find attributes by computed names.
REFLECTIVE_PACKAGES = frozenset(("copy", "dataclasses"))
REFLECTIVE_FUNCTIONS = frozenset(
    ("getattr", "hasattr", "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller")
)
REFLECTIVE_ATTRIBUTES = frozenset(("format", "format_map")) | _special(
    "dict getattribute setattr delattr getstate reduce"
)
HIDDEN_STATE = frozenset(("f_back", "f_globals", "f_locals", "tofile")) | _special(
    "globals closure subclasses builtins"
)


def is_machinery(name: str) -> bool:
    """Of a class's attribute that is not a special method: whether it is Python's own."""
    return name.startswith(("__", "_abc_"))
