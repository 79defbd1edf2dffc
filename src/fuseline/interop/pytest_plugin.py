"""Under `fuseline run`, pytest loads this, so that test modules get both its rewriting and ours.

pytest's own loader would leave ours out. Its workers load this too, and are put on fuseline then.
"""

import ast
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from fuseline.frontend.source import rewrite_asserts
from fuseline.interop.activation import FOR_PYTEST, Activation, activate
from fuseline.interop.redirection import FileLoader, OwnModules


class _Asserts:
    """pytest's rewriting, with a `repr` for the disk cache."""

    def __init__(self, config: Any) -> None:
        self._config = config

    def __repr__(self) -> str:
        return f"pytest {sys.modules['_pytest'].__version__} {self._config.getini('enable_assertion_pass_hook')}"

    def __call__(self, module: ast.Module, source: bytes, path: str) -> None:
        rewrite_asserts(module, source, path, self._config)


class _Tests:
    def __init__(self, theirs: Any, own: OwnModules) -> None:
        self._theirs, self._own = theirs, own

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec: ModuleSpec | None = self._theirs.find_spec(name, path, target)
        if spec is not None and spec.origin in self._own:
            spec.loader = loader = FileLoader(name, str(spec.origin))
            loader.first = _Asserts(self._theirs.config)
        return spec


def pytest_addoption() -> None:
    """This is the first hook to be called, before any `conftest.py` is imported."""
    activate(activation := Activation(*json.loads(os.environ[FOR_PYTEST])))
    for theirs in [each for each in sys.meta_path if type(each).__name__ == "AssertionRewritingHook"][:1]:
        sys.meta_path.insert(0, _Tests(theirs, OwnModules(activation.folder, None)))
