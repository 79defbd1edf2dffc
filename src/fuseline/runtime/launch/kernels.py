"""Load the program for a kernel's spec and schedule. Look in memory first, then on disk, and compile it last."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from fuseline.backends.disk_cache import DiskCache, kernels_on_disk
from fuseline.backends.protocol import Backend, Program
from fuseline.codegen.bounds import with_bounds_checks
from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.tuning import Tuning
from fuseline.config import Config
from fuseline.errors import CompileError
from fuseline.graph.ir.target import Target
from fuseline.profiling import compiling
from fuseline.profiling.clock import Clock, host_record
from fuseline.profiling.counters import counters
from fuseline.profiling.figures import COMPILE
from fuseline.profiling.history import Record
from fuseline.profiling.lines import Site, running_site
from fuseline.runtime.launch.checked import CheckedProgram
from fuseline.runtime.launch.sources import cached_source

if TYPE_CHECKING:
    from fuseline.backends.raw import Function
    from fuseline.codegen.templates.arrangement import Arrangement
    from fuseline.codegen.templates.choice import KernelKey
    from fuseline.graph.passes.spec import Spec
    from fuseline.graph.plan import Product

_Key: TypeAlias = "tuple[KernelKey, str, Tuning]"  # with the untuned compiler's fingerprint
_Compiled: TypeAlias = tuple[bytes, float, float, str]  # with when and in which thread
Blame: TypeAlias = Callable[[Any], Site | None]  # the line that a kernel is compiled for

REFUSED = "a compiler that accepts this kernel"
_ROUTINES = 16
_CHOICES = 1024


def here(_: object) -> Site | None:
    return running_site()


def refusal(error: CompileError) -> UnsupportedByDevice:
    return UnsupportedByDevice(f"{REFUSED} ({str(error)[:1000]})")


class KernelCache:
    def __init__(self, backend: Backend, clock: Clock) -> None:
        self.backend, self.clock = backend, clock
        self.began_compiling = 0.0  # the last time
        self._recent: OrderedDict[_Key, Program | UnsupportedByDevice] = OrderedDict()
        # This also has the programs that only plans still hold.
        self._loaded: WeakValueDictionary[_Key, Program | UnsupportedByDevice] = WeakValueDictionary()
        self._routines: dict[tuple[str, Tuning], bytes] = {}
        self._choices: dict[str, int] = {}  # of the tuner, by their names on disk
        self._chosen: dict[tuple[Spec | Product, tuple[int, ...], Target], tuple[KernelKey, Arrangement]] = {}
        self.raw: WeakKeyDictionary[object, Function] = WeakKeyDictionary()  # by the program's own kernel

    def drop(self) -> list[Callable[[], object]]:
        """Forget every kernel. Returns weak references to them."""
        dropped: list[object] = [*self._loaded.values(), *self.raw.values()]
        for cache in (self._recent, self._loaded, self._routines, self._choices, self._chosen, self.raw):
            cache.clear()
        return [ref(kernel) for kernel in dropped if not isinstance(kernel, UnsupportedByDevice)]

    def target(self, config: Config) -> Target:
        """The device's, as the templates should see it under these settings."""
        return self.backend.target if Tuning.of(config).level else replace(self.backend.target, unrolls=False)

    def arranged(self, work: Spec | Product, sizes: tuple[int, ...], config: Config) -> tuple[KernelKey, Arrangement]:
        """As the tuner chose, or else as the templates do."""
        from fuseline.codegen.templates import choice

        target = self.target(config)
        if Tuning.of(config).level == 3 and (own := self._chosen.get((work, sizes, target))):
            return own
        return choice.arrange(work, sizes, target)

    def choose(self, spec: Spec, sizes: tuple[int, ...], arrangement: Arrangement) -> None:
        self._chosen = dict([*self._chosen.items()][-_CHOICES:])
        self._chosen[spec, sizes, self.backend.target] = (spec, arrangement.schedule), arrangement

    def recall(self, name: str, config: Config) -> int | None:
        if name not in self._choices and (disk := kernels_on_disk(config)) and (stored := disk.read(name)):
            return stored[0]
        return self._choices.get(name)

    def keep(self, name: str, choice: int, config: Config) -> None:
        self._choices = dict([*self._choices.items()][-_CHOICES:]) | {name: choice}
        if disk := kernels_on_disk(config):
            disk.write(name, bytes([choice]))

    def printed(self, key: KernelKey, config: Config) -> tuple[Kernel, str]:
        from fuseline.codegen.templates import choice  # A compiled loop comes here only for `binary`.

        kernel = choice.build(key)
        if config.fast_math:
            kernel = replace(kernel, functions=[replace(function, exact=False) for function in kernel.functions])
        if config.debug:
            kernel = with_bounds_checks(kernel)
        return kernel, self.backend.compiler.source(kernel)

    def _to_load(self, key: KernelKey, config: Config) -> tuple[Kernel, str]:
        """The CPU loads a kernel by its arguments and names alone, so a later process need not build it again."""
        if not self.backend.host_memory or config.debug:
            return self.printed(key, config)
        facts = self.backend.compiler.fingerprint, config.fast_math
        return cached_source(key, facts, config, lambda: self.printed(key, config))

    def programs(
        self, keys: Iterable[KernelKey], config: Config, blame: Blame = here
    ) -> dict[KernelKey, Program | UnsupportedByDevice]:
        """Each program, or what the device lacks for it."""
        fingerprint = self.backend.compiler.fingerprint, Tuning.of(config)
        known = {key: self._loaded.get((key, *fingerprint)) if config.kernel_cache else None for key in keys}
        programs = {key: program for key, program in known.items() if program is not None}
        printed: dict[KernelKey, tuple[Kernel, str]] = {}
        for key in [key for key in known if key not in programs]:
            try:
                printed[key] = self._to_load(key, config)
            except UnsupportedByDevice as lack:
                programs[key] = UnsupportedByDevice(*lack.args)
        programs |= self._loaded_from(printed, config, blame)
        if config.kernel_cache:
            for key, program in programs.items():
                self._loaded[key, *fingerprint] = self._recent[key, *fingerprint] = program
                self._recent.move_to_end((key, *fingerprint))
            while len(self._recent) > config.kernel_cache_size:
                self._recent.popitem(last=False)
        return programs

    def _loaded_from(
        self, printed: dict[KernelKey, tuple[Kernel, str]], config: Config, blame: Blame
    ) -> dict[KernelKey, Program | UnsupportedByDevice]:
        """A GPU's compiler that refuses valid code would refuse it again, so the CPU gets that kernel."""
        try:
            owners = {source: key for key, (_, source) in printed.items()}
            binaries = self.binaries(owners, config, lambda source: blame(owners[source]))
            return {key: self._load(kernel, binaries[source], config) for key, (kernel, source) in printed.items()}
        except CompileError as error:
            if self.backend.host_memory:
                raise
            if len(printed) == 1:
                return dict.fromkeys(printed, refusal(error))
        return {key: self._loaded_from({key: own}, config, blame)[key] for key, own in printed.items()}

    def _load(self, kernel: Kernel, binary: bytes, config: Config) -> Program:
        program = self.backend.load(kernel, binary)
        return CheckedProgram(self.backend, kernel, program) if config.debug else program

    def binary(self, source: str, config: Config) -> bytes:
        """Of a routine. The last few are kept, since each layer of a network asks again."""
        binary = self._routines.get(key := (source, Tuning.of(config))) if config.kernel_cache else None
        binary = binary or self.binaries([source], config)[source]
        self._routines = dict([*self._routines.items()][-_ROUTINES:]) | {key: binary}
        return binary

    def binaries(self, sources: Iterable[str], config: Config, blame: Blame = here) -> dict[str, bytes]:
        """By source, from the disk or else from the compiler."""
        compiler = self.backend.compiler.tuned(Tuning.of(config))
        names = {source: DiskCache.name(compiler.fingerprint, source) for source in sources}
        disk = kernels_on_disk(config) if self.backend.has_binaries else None
        binaries = {source: binary for source, name in names.items() if disk and (binary := disk.read(name))}
        counters.disk_cache_hits += len(binaries)
        missing = [source for source in names if source not in binaries]
        self.began_compiling = began = perf_counter() if missing else self.began_compiling

        def timed(source: str) -> _Compiled:
            start = perf_counter()
            return compiler.compile(source), start, perf_counter(), threading.current_thread().name

        with compiling.counted():
            compiled = self._compile(timed, missing, config.max_concurrent_compilations)
        for source, (binary, start, stop, thread) in zip(missing, compiled, strict=True):
            counters.compiles += 1
            record = host_record(COMPILE, f"a kernel for {self.backend.info}", blame(source), start, stop, thread)
            record = replace(record, start=began, offsets=(start - began,))
            self.clock.add(record if self.backend.has_binaries else Record(record.work, began))
            binaries[source] = binary
            if disk:
                disk.write(names[source], binary)
        return binaries

    @staticmethod
    def _compile(compile: Callable[[str], _Compiled], sources: list[str], threads: int) -> list[_Compiled]:
        if min(len(sources), threads) > 1:
            try:
                from concurrent.futures import ThreadPoolExecutor

                with ThreadPoolExecutor(threads, "fuseline-compile") as pool:
                    return list(pool.map(compile, sources))
            except RuntimeError:
                pass  # No thread starts while the interpreter shuts down. A compiler's own error comes again below.
        return [compile(source) for source in sources]
