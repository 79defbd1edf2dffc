"""Keep rewritten modules in fuseline's disk cache, where plain Python never looks.

An entry's name covers all that decides its code: the text and its path, the interpreter, and our own code that rewrites
it. So a rewriting must depend on nothing else, and have no effect but on the tree, since a hit skips it.
"""

import ast
import hashlib
import marshal
import warnings
from collections.abc import Callable
from types import CodeType

from fuseline.backends.disk_cache import DiskCache, fingerprint_of, support_on_disk
from fuseline.config import get_config


def cached_code(source: bytes, path: str, rewrite: Callable[[ast.Module], ast.Module], variant: object) -> CodeType:
    """The `repr` of the variant tells different rewritings of one text apart."""
    ours = fingerprint_of("interop")
    disk = support_on_disk(get_config()) if ours else None
    name = DiskCache.name(f"{ours} {variant!r} {path!a}", hashlib.sha256(source).hexdigest())
    if disk and (stored := disk.read(name)):
        return marshal.loads(stored)  # type: ignore[no-any-return]
    with warnings.catch_warnings(record=True, action="always") as caught:
        code = compile(rewrite(ast.parse(source, path)), path, "exec", dont_inherit=True)
    if caught:  # Python gives them once for the text as it is written, and on every run of a script.
        compile(source, path, "exec", dont_inherit=True)
    elif disk:
        disk.write(name, marshal.dumps(code))
    return code
