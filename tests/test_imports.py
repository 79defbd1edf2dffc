"""No module imports itself through others. Imports inside functions count, and those only for type checkers do not."""

import ast
import graphlib
from pathlib import Path

import fuseline

ROOT = Path(fuseline.__file__).parent


def imported_names(node):
    if isinstance(node, ast.Import):
        yield from ((alias.name, "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((node.module, alias.name) for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")):
        for child in ast.iter_child_nodes(node):
            yield from imported_names(child)


def test_modules_import_each_other_in_no_circle():
    files = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    needs = {
        name: {
            f"{module}.{member}" if f"{module}.{member}" in files else module
            for module, member in imported_names(ast.parse(path.read_text("utf-8")))
        }
        for name, path in files.items()
    }
    assert set(graphlib.TopologicalSorter(needs).static_order()) >= files.keys()
