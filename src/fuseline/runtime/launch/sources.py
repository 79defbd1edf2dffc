"""Keep printed kernels on disk, since building and printing one takes longer than loading its machine code.

An entry's name covers all that decides the text: the spec and the schedule, the compiler and the settings, and our own
code that builds and prints. An operation is known there by its name, so a kernel with one from outside the op table,
or a user's kernel, is printed in every process.
"""

import contextlib
import hashlib
import io
import pickle
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.backends.disk_cache import DiskCache, fingerprint_of, support_on_disk
from fuseline.codegen.ir import Kernel
from fuseline.config import Config
from fuseline.graph.ops.table import OPS, Op


class _Namer(pickle.Pickler):
    def reducer_override(self, part: object) -> Any:
        if isinstance(part, Op) and OPS.get(part.name) is part:
            return slice, (part.name,)  # No key has a slice of its own.
        if isinstance(part, Op | Kernel):
            raise pickle.PicklingError("it has no name that holds in another process")
        return NotImplemented


def _digest(key: object) -> str | None:
    namer = _Namer(file := io.BytesIO())
    namer.fast = True  # With no memo, the bytes do not depend on which equal parts are one object.
    with contextlib.suppress(pickle.PicklingError):
        namer.dump(key)
        return hashlib.sha256(file.getvalue()).hexdigest()
    return None


def cached_source(
    key: object, facts: object, config: Config, printed: Callable[[], tuple[Kernel, str]]
) -> tuple[Kernel, str]:
    """What `printed` gives, but the kernel's functions may have no bodies. The facts count by their `repr`."""
    disk = support_on_disk(config)
    if not (disk and (digest := _digest(key)) and (ours := fingerprint_of("graph", "codegen", "backends/cpu"))):
        return printed()
    name = DiskCache.name(f"{ours} {np.__version__} {facts!r}", digest)
    if stored := disk.read(name):
        return pickle.loads(stored)  # type: ignore[no-any-return]
    kernel, source = printed()
    bare = replace(kernel, functions=[replace(function, shared=(), body=()) for function in kernel.functions])
    disk.write(name, pickle.dumps((bare, source)))
    return kernel, source
