"""Functions are found by name, in modules that are imported only when they may have it."""

import pytest

from fuseline.numpy.dispatch import registry

from support import run_python


@pytest.mark.parametrize("package", ["functions", "linalg", "random"])
def test_every_name_of_every_module_is_found(package):
    members = [pair for topic in registry._sources(package) for pair in registry._members(topic).items()]
    assert members and [path for path, function in members if registry.member(path) is not function] == []


def test_a_function_that_needs_no_compiler_imports_none():
    code = "import sys, fuseline.numpy as xp; xp.savez, xp.rot90, xp.allclose, xp.apply_along_axis; print(*sys.modules)"
    assert {"fuseline.graph.plan", "fuseline.kernels"}.isdisjoint(run_python(code=code).stdout.split())
