"""`fuseline bench`: array programs and loop programs, timed on fuseline and on the peers that are installed.

The array programs are loaded under a name outside this package, so that they pay what a user's code pays:
`jit` takes fuseline's own functions on trust, and inspects any other on each call.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING


def _as_a_users_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("_fuseline_workloads", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    from fuseline.cli.bench import _workloads as workloads
else:
    workloads = _as_a_users_module(Path(__file__).with_name("_workloads.py"))

__all__ = ["workloads"]
