"""Put this process's program on fuseline, and the worker processes that it starts."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from fuseline import packages
from fuseline.arrays.kinds import running
from fuseline.config import configure, get_config
from fuseline.config.scope import begin_provisional
from fuseline.errors import ArgumentError
from fuseline.frontend.source import rewritings
from fuseline.interop import hot_loops
from fuseline.interop.boundary import handover
from fuseline.interop.callees import is_indifferent
from fuseline.interop.clocks import include_work_in
from fuseline.interop.redirection import SCRIPT, OwnModules, after_import, redirect_numpy
from fuseline.interop.rewriting import note_module
from fuseline.interop.tiers import asks_for_records, tier
from fuseline.profiling.fallbacks import tally

# Once it has freed a block of this size, glibc keeps smaller ones to use again, where it would map each anew.
_REUSED_BYTES = 30 << 20
_SPAWNERS = ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn", "loky.backend.spawn")
FOR_PYTEST = "_FUSELINE_PROGRAM"  # the environment variable from which its workers learn of the program


class Activation(NamedTuple):
    folder: str  # in and below which the program's modules are
    script: str | None = None
    accelerated: Sequence[str] = ()  # as in `packages`
    records: bool = False
    device: str = "auto"


def paths_of(name: str, folder: str) -> list[str]:
    """How the paths of a package's files begin. One that is not on the path may lie beside the program's folder."""
    if not name.isidentifier():
        raise ArgumentError(f"--accelerate takes the name of a whole package, as `import` does, and not {name!r}")
    if name in ("numpy", "fuseline", *sys.stdlib_module_names):
        raise ArgumentError(f"--accelerate takes a package that uses NumPy, and {name} is not one")
    spec = importlib.util.find_spec(name) or importlib.machinery.PathFinder.find_spec(name, [os.path.dirname(folder)])
    if spec is None:
        raise ArgumentError(
            f"there is no package named {name!r} to accelerate. Give the name that `import` takes, and install the "
            "package or add its folder to PYTHONPATH"
        )
    folders = [os.path.realpath(each) + os.sep for each in spec.submodule_search_locations or ()]
    return folders or [os.path.realpath(str(spec.origin))]


def _prepare_runtime() -> None:
    from fuseline.runtime.stepping import steps

    hot_loops.work.on_ours = steps.nanoseconds
    handover().let_json_take_scalars()
    if not tier.records:
        steps.warm_up(tier.work_done)


def activate(activation: Activation) -> None:
    """Only the first call does anything."""
    if running.script:
        return
    packages.accelerated += activation.accelerated
    if activation.device != "auto":
        configure(device=activation.device)
    tally.on = running.script = True
    tier.records = activation.records or asks_for_records(get_config())
    running.passes_for_real = None if tier.records else is_indifferent
    tier.once_loaded(_prepare_runtime)
    if tier.records:
        tier.load()
    elif get_config().device == "auto":
        begin_provisional(device="cpu")
    redirect_numpy(OwnModules(activation.folder, activation.script))
    for name in _SPAWNERS:
        after_import(name, partial(_activate_workers, activation))
    after_import("_pytest.config", partial(_activate_pytest, activation))
    after_import("timeit", include_work_in)
    np.empty(_REUSED_BYTES, np.uint8)


def _activate_pytest(activation: Activation, _: ModuleType) -> None:
    os.environ[FOR_PYTEST] = json.dumps(activation)
    plugins = [*os.environ.get("PYTEST_PLUGINS", "").split(","), "fuseline.interop.pytest_plugin"]
    os.environ["PYTEST_PLUGINS"] = ",".join(dict.fromkeys(filter(None, plugins)))


def _start_worker(activation: Activation, texts: Sequence[bytes]) -> None:
    """A worker that is sent the script's functions, and does not import it, needs its text to compile their loops."""
    activate(activation)
    for text in texts:
        note_module(text, str(activation.script), is_script=True)


class _Start(NamedTuple):
    """It activates the process that unpickles it."""

    activation: Activation
    texts: Sequence[str | bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_worker, (self.activation, self.texts)


def _activate_workers(activation: Activation, spawn: Any) -> None:
    """A new worker unpickles some facts about its parent before anything else."""
    prepared = spawn.get_preparation_data

    def get_preparation_data(*args: Any, **options: Any) -> dict[str, Any]:
        facts: dict[str, Any] = prepared(*args, **options)
        if activation.script and facts.pop("init_main_from_path", None):
            facts["init_main_from_name"] = SCRIPT
        is_imported = "init_main_from_name" in facts
        texts = [] if is_imported else [text for text, _ in rewritings(activation.script or "")]
        return facts | {"fuseline": _Start(activation._replace(records=tier.records), texts)}

    spawn.get_preparation_data = get_preparation_data
