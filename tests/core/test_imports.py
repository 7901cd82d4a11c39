"""Imports point one way, and importing changes nothing."""

import ast
import graphlib
import importlib
import importlib.util
from pathlib import Path

import sparseengine as se
from core.cases import run_python
from sparseengine import _compat_api

PACKAGE = Path(se.__file__).parent
# A part may import the parts before it in this list, and no others.
LAYERS = [
    "_version", "_C", "_recording", "_arguments", "_stored", "_torch", "_backends", "kernel_shape",
    "_coords", "_primitives", "kernel_map", "key", "manager", "functional", "_tensor_base",
    "tensor", "field", "batching", "amp", "nn", "fusion", "_quantization", "ops", "io", "deploy",
    "tiling", "models", "segmentation", "_compat_api", "compat", "_cli", "__main__",
]  # fmt: skip


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


PATHS = {module_name(path): path for path in sorted(PACKAGE.rglob("*.py"))}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}
COMPAT = [name for name in PATHS if name.startswith("sparseengine.compat")]


def imports_at_run_time(node):
    """Also those inside functions."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    typing_only = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    for child in node.orelse if typing_only else ast.iter_child_nodes(node):
        yield from imports_at_run_time(child)


def own_imports(importer):
    """(module, name) for each import from this package; the name is None for a whole module."""
    package = ".".join(PATHS[importer].relative_to(PACKAGE.parent).parts[:-1])
    for node in imports_at_run_time(TREES[importer]):
        for alias in node.names:
            found = alias.name, None
            if isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative, package)
                whole = f"{source}.{alias.name}"
                found = (whole, None) if whole in PATHS else (source, alias.name)
            if found[0].partition(".")[0] == "sparseengine":
                yield found


def test_imports_point_down():
    upward = []
    for importer in PATHS.keys() - {"sparseengine"}:
        part = importer.split(".")[1]
        assert part in LAYERS, f"give {part} a place in LAYERS"
        allowed = LAYERS[: LAYERS.index(part) + 1]
        for module, name in own_imports(importer):
            if name != "__version__" and f"{module}.{name}".split(".")[1] not in allowed:
                upward.append(f"{importer} imports {module}")
    assert not upward


def test_no_modules_import_each_other_in_a_circle():
    graph = {importer: {module for module, _ in own_imports(importer)} for importer in PATHS}
    assert sum(map(len, graph.values())) > len(graph)
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the circle.


def test_compat_imports_public_names_and_its_one_internal_module():
    private = []
    for importer in COMPAT:
        for module, name in own_imports(importer):
            if module in COMPAT:
                continue
            hidden = "._" in module and module != _compat_api.__name__
            if hidden or (name and name not in importlib.import_module(module).__all__):
                private.append(f"{importer} imports {name} from {module}")
    assert not private


def private_attributes(names, context):
    """Those that the modules define (for ast.Store) or read (for ast.Load)."""
    found = set()
    for node in (node for name in names for node in ast.walk(TREES[name])):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, context):
            found.add(node.attr)
        elif context is ast.Store and isinstance(node, ast.ClassDef):
            found |= {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
            names_in_body = (n for member in node.body for n in ast.iter_child_nodes(member))
            found |= {n.id for n in names_in_body if isinstance(n, ast.Name)}
    return {name for name in found if name.startswith("_") and not name.endswith("__")}


def test_compat_reads_no_private_member_of_the_core():
    core = private_attributes(PATHS.keys() - set(COMPAT), ast.Store)
    assert {"_on_sites", "_bytes"} <= core
    foreign = private_attributes(COMPAT, ast.Load) - private_attributes(COMPAT, ast.Store)
    assert not foreign & core


SIDE_EFFECTS = """
import os, random, sys, threading, warnings, numpy, torch

def state():
    return (
        dict(os.environ), list(sys.path), list(sys.meta_path), list(warnings.filters),
        threading.active_count(), torch.get_num_threads(), torch.get_default_dtype(),
        torch.is_grad_enabled(), torch.cuda.is_initialized(), torch.get_rng_state().tolist(),
        random.getstate(), numpy.random.get_state()[1].tolist(), sorted(os.listdir()),
        dict(vars(torch.Tensor)), dict(vars(torch.nn.Module)),
    )

before, modules = state(), set(sys.modules)
import sparseengine
assert state() == before
own = {"sparseengine", *sys.stdlib_module_names}
foreign = {name for name in set(sys.modules) - modules if name.split(".")[0] not in own}
assert not foreign, foreign
"""


def test_importing_has_no_side_effects_and_loads_nothing_that_torch_has_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python(SIDE_EFFECTS).stdout == ""
