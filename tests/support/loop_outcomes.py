"""Run a script under NumPy or under fuseline, and compare all that it leaves behind.

An outcome is a flat dict from a path, such as `model.a.dtype`, to a plain value, so the first difference has a name.
"""

import contextlib
import hashlib
import io
import itertools
import linecache
import random
import sys
import traceback
import types
import warnings
import zlib
from unittest import mock

import numpy as np

import fuseline as fl
import fuseline.numpy
from fuseline.arrays.array import ndarray
from fuseline.arrays.host import real_scalar
from fuseline.arrays.kinds import running
from fuseline.graph.ops.scalar import I64, constant
from fuseline.interop import boundary, hot_loops, loop_hooks
from fuseline.interop.boundary import HELPERS
from fuseline.interop.callees import is_indifferent
from fuseline.interop.rewriting import compile_rewritten
from fuseline.interop.tiers import tier
from fuseline.loops import variants
from fuseline.loops.teams import handover
from fuseline.loops.walk import entry

IMPORT = "import numpy as np"
ROUNDED = "approx"  # A path with this in it is compared with a tolerance, wide enough for float32.


@contextlib.contextmanager
def eagerly(functions=False):
    """Compile every loop at its first iteration, in every thread, and every function at its first call or never."""
    lightest = 0 if functions else 1 << 62
    with (
        mock.patch.object(hot_loops.work, "hot", 0),
        mock.patch.object(variants, "_MOST_VARIANTS", 6),  # Here no variant has to pay for itself.
        mock.patch.multiple(loop_hooks, _LIGHTEST_FUNCTION=lightest, _LIGHTEST_ITEM=lightest),
    ):
        yield


def _surroundings(names):
    """What a script is given from outside: a real array, and callables whose source a compiler must not rely on."""

    def scribble(array):
        array[0] += 1
        return array[-1]

    def fail_if(condition):
        if condition:
            raise LookupError

    def peek(name):
        return names.get(name, 0.5)

    given = {"peek": peek, "poke": names.__setitem__, "scribble": scribble, "fail_if": fail_if}
    return given | {"foreign": np.arange(80) * 0.125 - 1}


def _facts(path, value, arrays):
    """Pairs of a path and a plain value. The arrays that are met are added to `arrays`."""
    if isinstance(value, np.ndarray | ndarray):
        arrays[path] = real = np.asarray(value)
        yield f"{path}.type", "ndarray"
        yield f"{path}.dtype", str(value.dtype)
        yield f"{path}.shape", value.shape
        yield f"{path}.contiguity", (value.flags.c_contiguous, value.flags.f_contiguous)
        yield path, real.tolist()
    elif isinstance(value := real_scalar(value), np.generic):
        yield f"{path}.type", f"np.{value.dtype}"
        yield path, value.item()
    elif hasattr(value, "bit_generator"):
        yield path, value.bit_generator.state
    else:
        yield f"{path}.type", type(value).__name__ if not callable(value) else "callable"
        if value is None or isinstance(value, int | float | complex | str):
            yield path, hex(value) if type(value) is int and value.bit_length() > 1000 else value
        for suffix, part in _parts(value):
            yield from _facts(path + suffix, part, arrays)


def _parts(value):
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return [(f"[{key!r}]", item) for key, item in value.items()]
    if type(value).__module__ == "__main__":
        return [(f".{name}", item) for name, item in vars(value).items()]
    return []


def _sharing(arrays):
    """Pairs are many, so of a long list of arrays only the first are looked at."""
    paths = sorted(arrays, key=lambda path: (len(path), path))[:40]
    return [pair for pair in itertools.combinations(paths, 2) if np.shares_memory(*map(arrays.get, pair))]


def _run(code, names):
    """The type and the line of the exception, if any. Ours and NumPy's private ones count as their base."""
    try:
        exec(code, names)
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == code.co_filename]
        kinds = (kind for kind in type(error).__mro__ if not kind.__module__.startswith(("fuseline", "numpy._")))
        return next(kinds).__name__, lines[-1]
    return None


@contextlib.contextmanager
def on_the_real_numpy(adopted):
    """As for a script that does not record, whose arrays are ours from this size."""
    with (
        mock.patch.multiple(tier, records=False, watched=adopted, adopted=adopted),
        mock.patch.object(running, "passes_for_real", is_indifferent),
        mock.patch.object(boundary, "_PATIENCE", 2),
    ):
        yield


def outcome(source, compiled, functions=None, adopted=None, device="cpu"):
    """`functions` says whether they are compiled whole. With `adopted` at 0 the script records.

    By default both vary.
    """
    path = f"loop_{hashlib.sha1(source.encode()).hexdigest()[:12]}.py"
    adopted = (0, 0, 12, 1 << 20)[zlib.crc32(source[:200].encode()) % 4] if adopted is None else adopted
    xp, printed = fuseline.numpy if compiled and not adopted else np, io.StringIO()
    names = {"__name__": "__main__", "np": xp}
    names |= _surroundings(names)
    source = source.replace(IMPORT, "", 1)
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(contextlib.redirect_stdout(printed))
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        stack.callback(linecache.cache.pop, path, None)
        if compiled:
            stack.enter_context(fl.settings(device=device))
            if device != "cpu" and (least := (0, 12, None)[zlib.crc32(source[:120].encode()) % 3]) is not None:
                stack.enter_context(fl.settings(min_gpu_elements=least))  # so that small arrays live on the device
                stack.enter_context(mock.patch.object(entry, "TINY", least))
            if device != "cpu" and zlib.crc32(source[:160].encode()) % 2:  # so that small work has several groups too
                stack.enter_context(mock.patch.object(handover, "_groups", lambda *_: constant(2, I64)))
            stack.enter_context(eagerly(zlib.crc32(source[:80].encode()) % 3 == 0 if functions is None else functions))
            stack.enter_context(on_the_real_numpy(adopted) if adopted else contextlib.nullcontext())
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = types.ModuleType("__main__")  # The test runner's is an installed library's.
            names |= HELPERS
        code = compile_rewritten(source.encode(), path, is_script=True) if compiled else compile(source, path, "exec")
        random.seed(1)
        xp.random.seed(1)
        facts, arrays = {"exception": _run(code, names), "printed": printed.getvalue()}, {}
        for name in sorted(names.keys() - {"np"}):
            if not name.startswith("__"):
                facts.update(_facts(name, names[name], arrays))
        _, key, *rest = xp.random.get_state()
        facts["state of np.random"] = (hash(np.asarray(key).tobytes()), *rest)
        facts["state of random"] = hash(random.getstate())
        facts["shared memory"] = _sharing(arrays)
    return facts


def _agree(path, expected, found):
    """A float's `repr` has all of its bits, except for a NaN's sign and payload."""
    if repr(expected) == repr(found):
        return True
    if ROUNDED not in path or not isinstance(expected, float | list) or type(found) is not type(expected):
        return False
    return np.allclose(found, expected, rtol=1e-5, atol=1e-12, equal_nan=True)


def difference(source, **options):
    """The path of the first fact that differs, with NumPy's value and fuseline's. None if all agree."""
    plain, compiled = outcome(source, compiled=False), outcome(source, compiled=True, **options)
    for path in plain | compiled:
        expected, found = plain.get(path, "<missing>"), compiled.get(path, "<missing>")
        if not _agree(path, expected, found):
            return path, expected, found
    return None
