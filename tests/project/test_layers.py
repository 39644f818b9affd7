"""Layers import downwards only, and features do not import one another."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import memmapdict

PACKAGE = Path(memmapdict.__file__).parent
LAYERS = [
    {"errors", "lazy"},
    {"system", "schema"},
    {"kernels"},
    {"batch"},
    {"engine"},
    {"disk"},
    {"container"},
    {"replay", "loading", "activations", "formats"},
    {"api"},
    {"__init__"},
    {"integrations", "cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(module):
    name = [*module.split("."), ""][1]
    return name if name in LEVEL else "__init__"


@pytest.mark.parametrize("part", sorted(LEVEL))
def test_imports_only_lower_layers(part):
    files = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0].removesuffix(".py") == part]
    assert files
    for path in files:
        for module in imported_modules(path):
            if module.partition(".")[0] == "memmapdict":
                assert part_of(module) == part or LEVEL[part_of(module)] < LEVEL[part], f"{path} imports {module}"
            elif LEVEL[part] <= LEVEL["disk"]:
                assert module.partition(".")[0] not in ("torch", "tensordict"), f"{path} imports {module}"


def test_every_module_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts - {"schemas"} == set(LEVEL)  # in a wheel, the ready schemas lie in the package too


def test_importing_the_package_loads_no_heavy_library():
    heavy = "{'torch', 'tensordict', 'tqdm', 'click', 'h5py', 'ml_dtypes'}"
    code = f"import sys, memmapdict; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
