"""RawKernel. Every check that does not depend on a value is made once for each layout of the arguments."""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from fuseline.arrays.array import Lazy, ndarray
from fuseline.codegen.tuning import Tuning
from fuseline.config import Config, get_config
from fuseline.config.rules import LANGUAGES
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.kernels.arguments import extents
from fuseline.kernels.raw.binding import MOST_LAYOUTS, Binder, Extent, Shortcut, remember
from fuseline.kernels.raw.building import Built, build
from fuseline.runtime.device import Device
from fuseline.runtime.log.recorder import record_call
from fuseline.runtime.log.records import lock
from fuseline.runtime.memory.placement import common_device, device_of

_MOST_BUILDS = 16


class RawKernel:
    """A kernel in CUDA C, PTX, OpenCL C or WGSL. It is compiled when it is first launched on a device.

    `source` is its text, or a dict from language to text. `defines` and `include_dirs` add to the settings of
    those names, and win over them.
    """

    def __init__(
        self,
        source: str | Mapping[str, str],
        name: str,
        language: str = "cuda",
        *,
        defines: Mapping[str, object] | None = None,
        include_dirs: Any = (),
    ) -> None:
        self._sources = dict(source) if isinstance(source, Mapping) else {language: source}
        if not self._sources or not set(self._sources) <= set(LANGUAGES):
            raise ArgumentError(f"a source's language is one of {', '.join(LANGUAGES)}, not {list(self._sources)}")
        if not all(isinstance(text, str) for text in (name, *self._sources.values())):
            raise ArgumentTypeError("a kernel's source and name must be strings")
        if any("\0" in text.rstrip("\0") for text in self._sources.values()):
            raise ArgumentError("a kernel's source cannot have a null character in it")
        self._sources = {key: text.rstrip("\0").removeprefix("\ufeff") for key, text in self._sources.items()}
        own = get_config().replace(defines=defines or {}, include_dirs=include_dirs)
        self._name, self._defines, self._folders = name, own.defines, own.include_dirs
        self._builds: dict[object, Built] = {}
        self._binders: dict[object, Binder] = {}
        self._shortcuts: dict[object, Shortcut] = {}

    def __repr__(self) -> str:
        return f"<RawKernel {self._name!r} in {', '.join(self._sources)}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_builds": {}, "_binders": {}, "_shortcuts": {}}

    def launch(self, shape: Any, *args: Any, group: Any = None, shared_bytes: int = 0) -> None:
        """Run it on `shape` threads, given as (x, y, z), in order with the operations on its arrays.

        With a `group`, the shape is rounded up to whole groups. `shared_bytes` is the size of the
        `extern __shared__` array, or of what each `__local` parameter points to.
        """
        storages, numbers = [], []
        layout: list[Any] = []
        for arg in args:
            if type(arg) is ndarray:
                storages.append(arg._storage)
                layout.append(arg._view if arg._writeable else (arg._view,))
            else:
                numbers.append(arg)
                layout.append(type(arg))
        key = (shape, group, shared_bytes, get_config(), common_device(storages), *layout)
        try:
            signature, converters, bindable = self._shortcuts[key]
        except (KeyError, TypeError):  # A shape that is a list has no hash.
            pass
        else:
            if bindable is None or bindable(storages):
                return record_call(signature, storages, tuple(map(operator.call, converters, numbers)))
        if shortcut := self._launch_with_checks(shape, args, group, shared_bytes):
            with contextlib.suppress(TypeError):
                remember(self._shortcuts, MOST_LAYOUTS, key, shortcut)

    def _launch_with_checks(self, shape: Any, args: Sequence[Any], group: Any, shared_bytes: Any) -> Shortcut | None:
        if not hasattr(shared_bytes, "__index__"):
            raise ArgumentTypeError(f"shared_bytes is {shared_bytes!r}, but must be a whole number")
        group = None if group is None else extents(group, "group", 1)
        extent = Extent(extents(shape, "shape", 0), group, operator.index(shared_bytes))
        placed = common_device(arg._storage for arg in args if isinstance(arg, Lazy))
        return self._built(placed, get_config()).launch(extent, args, placed)

    def _built(self, placed: Device | None, config: Config) -> Binder:
        if known := self._binders.get((placed, config)):
            return known
        defines, folders = {**config.defines, **self._defines}, self._folders + config.include_dirs
        with lock, (device := device_of(placed, config)).backend.active():
            device.residency.configure(config)
            choices = config.preferred_languages, config.translate_languages, device.backend.compiler.fingerprint
            key = (device, Tuning.of(config), choices, tuple(defines.items()), folders)
            if key not in self._builds:
                own = config.replace(defines=defines, include_dirs=folders)
                remember(self._builds, _MOST_BUILDS, key, build(self._sources, self._name, device.kernels, own))
            binder = Binder(self._name, self._builds[key], device, config)
        return remember(self._binders, _MOST_BUILDS, (placed, config), binder)
