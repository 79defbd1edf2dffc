"""From a spec and its schedule to a loaded program: from memory, else from disk, else from the compiler."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

from fuseline.backends.protocol import Backend, Program
from fuseline.codegen import templates
from fuseline.config import Config
from fuseline.graph.spec import Spec
from fuseline.observe.counters import counters
from fuseline.runtime.disk_cache import DiskCache

KernelKey: TypeAlias = tuple[Spec, Hashable]

_disk_cache = lru_cache(maxsize=8)(DiskCache)


class KernelCache:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._recent: OrderedDict[KernelKey, Program] = OrderedDict()
        self._loaded: WeakValueDictionary[KernelKey, Program] = WeakValueDictionary()  # also what plans hold

    def programs(self, keys: Iterable[KernelKey], config: Config) -> dict[KernelKey, Program]:
        known = {key: self._loaded.get(key) if config.kernel_cache else None for key in keys}
        programs = {key: program for key, program in known.items() if program is not None}
        programs |= self._build([key for key in known if key not in programs], config)
        if config.kernel_cache:
            for key, program in programs.items():
                self._loaded[key] = self._recent[key] = program
                self._recent.move_to_end(key)
            while len(self._recent) > config.kernel_cache_size:
                self._recent.popitem(last=False)
        return programs

    def _build(self, keys: list[KernelKey], config: Config) -> dict[KernelKey, Program]:
        compiler = self._backend.compiler
        kernels = [templates.build(*key) for key in keys]
        sources = [compiler.source(kernel) for kernel in kernels]
        names = {source: DiskCache.name(compiler.fingerprint, source) for source in sources}
        disk = _disk_cache(config.cache_dir, config.disk_cache_limit) if config.disk_cache else None
        binaries = {source: binary for source, name in names.items() if disk and (binary := disk.read(name))}
        counters.disk_cache_hits += len(binaries)
        missing = [source for source in names if source not in binaries]
        for source, binary in zip(missing, self._compile(missing, config.max_concurrent_compilations), strict=True):
            counters.compiles += 1
            binaries[source] = binary
            if disk:
                disk.write(names[source], binary)
        loaded = (self._backend.load(kernel, binaries[source]) for kernel, source in zip(kernels, sources, strict=True))
        return dict(zip(keys, loaded, strict=True))

    def _compile(self, sources: list[str], threads: int) -> list[bytes]:
        compile = self._backend.compiler.compile
        if min(len(sources), threads) > 1:
            try:
                from concurrent.futures import ThreadPoolExecutor

                with ThreadPoolExecutor(threads, "fuseline-compile") as pool:
                    return list(pool.map(compile, sources))
            except RuntimeError:
                pass  # No thread starts while the interpreter shuts down. A compiler's own error comes again below.
        return [compile(source) for source in sources]
