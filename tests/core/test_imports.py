"""Imports point one way, and importing changes nothing."""

import ast
import importlib.util
from pathlib import Path

import sparseengine as se
from core.cases import run_python

PACKAGE = Path(se.__file__).parent
# A part may import the parts before it in this list, and no others.
LAYERS = [
    "_version", "_C", "_arguments", "_stored", "_frame", "_backends", "_traced", "kernel_shape",
    "kernel_map", "key", "manager", "functional", "_rows", "tensor", "field", "_containers",
    "batching", "amp", "nn", "fusion", "deploy", "ops", "io", "tiling", "models",
    "segmentation", "compat", "_cli", "__main__",
]  # fmt: skip


def imports_at_run_time(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    typing_only = isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)
    for child in node.orelse if typing_only else ast.iter_child_nodes(node):
        yield from imports_at_run_time(child)


def imported_parts(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in imports_at_run_time(ast.parse(path.read_text())):
        prefix = ""
        if isinstance(node, ast.ImportFrom):
            prefix = (
                importlib.util.resolve_name("." * node.level + (node.module or ""), package) + "."
            )
        for alias in node.names:
            top, *rest = (prefix + alias.name).split(".")
            if top == "sparseengine" and rest:
                yield rest[0]


def test_imports_point_down():
    upward = []
    for path in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        part = Path(path.relative_to(PACKAGE).parts[0]).stem
        assert part in LAYERS, f"give {part} a place in LAYERS"
        allowed = LAYERS[: LAYERS.index(part) + 1]
        upward += [
            f"{path} imports {other}" for other in imported_parts(path) if other not in allowed
        ]
    assert not upward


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
