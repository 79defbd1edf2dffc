"""NVRTC must accept every kernel that the emulator runs, and nothing reads what it makes of them.

So the sources wait here and are compiled many at a time, down to machine code but with little optimisation.
"""

import os
import re
from collections import defaultdict

from fuseline.errors import CompileError

try:
    from fuseline.backends.cuda import compiler
except ImportError:
    compiler = None

_BATCH = 40
_ARGUMENTS = "struct Arguments"
_seen = set()
_waiting = defaultdict(dict)  # by tuning and prelude, each source with the test that made it


def joined(sources):
    """Sources of the CUDA family as one, since starting a compiler costs more than most kernels."""
    preludes, bodies = zip(*(source.split(_ARGUMENTS) for source in sources), strict=True)
    named = (re.sub(r"(\w+)(\(const Arguments)", rf"\1_{n}\2", body) for n, body in enumerate(bodies))
    return max(preludes, key=len) + "".join(
        f"namespace k{n} {{\n{_ARGUMENTS}{body}}}\n" for n, body in enumerate(named)
    )


def add(source, tuning):
    if compiler and (key := hash((source, tuning))) not in _seen:
        _seen.add(key)
        _waiting[tuning, source.partition(_ARGUMENTS)[0]][source] = os.environ.get("PYTEST_CURRENT_TEST")


def _nvrtc(tuning):
    class Hasty(compiler.NvrtcCompiler):
        @property
        def _options(self):
            allowed = tuning.level > 1 and self._version >= (12, 9)  # Levels 0 and 1 give ptxas a level already.
            return [*super()._options, "--disable-warnings"] + ["--Ofast-compile=min"] * allowed

    return Hasty(90).tuned(tuning)


def _refusal(nvrtc, source):
    try:
        nvrtc.compile(source)
    except CompileError as error:
        return str(error)


def settle():
    """Compile all that waits. A refusal names the test whose kernel it is."""
    refusals = []
    while _waiting:
        (tuning, _), makers = _waiting.popitem()
        nvrtc, sources = _nvrtc(tuning), list(makers)
        for start in range(0, len(sources), _BATCH):
            batch = sources[start : start + _BATCH]
            if together := _refusal(nvrtc, joined(batch)):
                alone = [f"{makers[source]}: {why}\n{source}" for source in batch if (why := _refusal(nvrtc, source))]
                refusals += alone or [together]
    if refusals:
        raise CompileError("\n".join(refusals))
