"""Layers import downwards only, nothing imports in a circle, and only `system` knows the operating system."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import memmapdict

PACKAGE = Path(memmapdict.__file__).parent
LAYERS = [
    {"errors", "lazy"},
    {"system"},
    {"schema"},
    {"kernels"},
    {"compression"},
    {"batch"},
    {"workers", "engine"},
    {"disk"},
    {"tables", "remote"},
    {"container"},
    {"replay", "loading", "activations", "formats", "summary"},
    {"api"},
    {"__init__", "_old_pickles"},
    {"integrations", "cli"},
    {"__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in sorted(PACKAGE.rglob("*.py"))
}
#: Modules, and names in them, that differ between operating systems or are missing on some.
PLATFORM = re.compile(
    r"(fcntl|resource|pwd|grp|termios|msvcrt)(\..*)?|ctypes\.(CDLL|cdll|util)|sys\.platform|mmap\.(MADV|MAP|PROT)_\w+"
    r"|os\.(p(read|write)v?|fork|register_at_fork|posix_\w+|POSIX_\w+|sched_\w+|sysconf|f?statvfs|fdatasync|memfd_create"
    r"|name|ftruncate|copy_file_range|sendfile|uname|gete?[ug]id|f?chown|SEEK_(DATA|HOLE)"
    r"|O_(NOFOLLOW|NONBLOCK|DIRECT|DIRECTORY|TMPFILE|PATH))"
)


def part_of(module):
    name = [*module.split("."), ""][1]
    return name if name in LEVEL else "__init__"


def modules_in(*parts):
    return [module for module in MODULES if part_of(module) in parts]


def running_nodes(node):
    """All but what is only for the type checker."""
    yield node
    typing_only = isinstance(node, ast.If) and re.fullmatch(r"(\w+\.)?TYPE_CHECKING", ast.unparse(node.test))
    for child in node.orelse if typing_only else ast.iter_child_nodes(node):
        yield from running_nodes(child)


def loaded_by(call, module):
    """What a call of `import_module` may load. The open part of an f-string is any string in the module that fits."""
    name = call.args[0]
    text = ast.unparse(name).lstrip("f")[1:-1] if isinstance(name, ast.Constant | ast.JoinedStr) else "{}"
    start, is_open, _ = text.replace("{__name__}", module).partition("{")
    if not is_open:
        return [start]
    strings = {node.value for node in ast.walk(MODULES[module]) if isinstance(node, ast.Constant)}
    return [name for name in MODULES if name.startswith(start) and name.removeprefix(start) in strings]


def imports(module, walk=ast.walk):
    """The dotted names that a module imports: at its top, inside functions, or through `import_module`."""
    for node in walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and re.search(r"\b(import_module|__import__)$", ast.unparse(node.func)):
            yield from loaded_by(node, module)


def home_of(name):
    """The module of ours that a dotted name is, or is in."""
    return name if name in MODULES or not name else home_of(name.rpartition(".")[0])


@pytest.mark.parametrize("part", sorted(LEVEL))
def test_imports_only_lower_layers(part):
    assert modules_in(part)
    for module in modules_in(part):
        for name in imports(module):
            if home_of(name):
                beside = {part, part_of(name)} <= {"__init__", "_old_pickles"}
                assert beside or part_of(name) == part or LEVEL[part_of(name)] < LEVEL[part], f"{module} imports {name}"
            elif LEVEL[part] <= LEVEL["disk"] and part != "batch":
                assert name.partition(".")[0] not in ("torch", "tensordict"), f"{module} imports {name}"


def test_no_import_cycle():
    graph = {module: {home_of(name) for name in imports(module, running_nodes)} - {"", module} for module in MODULES}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def platform_calls(module):
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Attribute):
            yield from filter(PLATFORM.fullmatch, [ast.unparse(node)])
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield from filter(PLATFORM.fullmatch, [".".join(ast.unparse(item).strip("'") for item in node.args[:2])])
        elif isinstance(node, ast.Constant) and re.match(r"/(proc|sys|dev)(/|$)", str(node.value)):
            yield node.value
    yield from filter(PLATFORM.fullmatch, imports(module))


@pytest.mark.parametrize("part", sorted(LEVEL.keys() - {"system"}))
def test_platform_calls_are_only_in_system(part):
    found = {f"{module}: {name}" for module in modules_in(part) for name in platform_calls(module)}
    assert not found, "\n".join(sorted(found))


def defined_names(module):
    """Functions, classes, variables and attributes."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield getattr(node, "attr", None) or node.id


@pytest.mark.parametrize("edge", ["cli", "integrations"])
def test_an_edge_uses_no_underscored_name_of_another_folder(edge):
    """Attributes are told by name. One of `self` is the edge's own, or its base class's in another library."""
    own = {name for module in modules_in(edge) for name in defined_names(module)}
    theirs = {name for module in MODULES if part_of(module) != edge for name in defined_names(module)} - own
    used = set()
    for module in modules_in(edge):
        used |= {
            (module, name)
            for name in imports(module)
            if home_of(name) and part_of(name) != edge and re.search(r"\._[^_]", name)
        }
        for node in ast.walk(MODULES[module]):
            private = isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr) and node.attr in theirs
            if private and ast.unparse(node.value) not in ("self", "super()"):
                used.add((module, ast.unparse(node)))
    assert not used, "\n".join(sorted(map(": ".join, used)))


def test_every_module_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts - {"schemas"} == set(LEVEL)  # in a wheel, the ready schemas lie in the package too


def test_importing_the_package_loads_no_heavy_library():
    heavy = "{'torch', 'tensordict', 'tqdm', 'click', 'h5py', 'ml_dtypes', 'pyarrow'}"
    code = f"import sys, memmapdict; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
