"""Every public function documents its parameters and its result."""

import importlib
import inspect
import re

import pytest

MODULES = [
    "sparseengine",
    "sparseengine.amp",
    "sparseengine.deploy",
    "sparseengine.functional",
    "sparseengine.io",
    "sparseengine.models",
    "sparseengine.ops",
    "sparseengine.segmentation",
    "sparseengine.tiling",
]


def public_functions(module_name):
    """By name. Any callable but a class counts, so that a decorator cannot hide a function."""
    module = importlib.import_module(module_name)
    members = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    return {name: f for name, f in members.items() if callable(f) and not inspect.isclass(f)}


FUNCTIONS = {name: f for module in MODULES for name, f in public_functions(module).items()}


def section(docstring, title):
    """The indented lines under a heading, or "" if there is no such heading."""
    found = re.search(rf"^{title}:\n((?:    .*\n|\n)*)", docstring + "\n", re.MULTILINE)
    return found[1].strip("\n") if found else ""


def problems(function):
    docstring = inspect.getdoc(function) or ""
    signature = inspect.signature(function)
    named = re.findall(r"^    \*{0,2}(\w+):\s+\S", section(docstring, "Args"), re.MULTILINE)
    found = []
    if named != list(signature.parameters):
        found.append(f"Args names {named}, but the parameters are {list(signature.parameters)}")
    has_result = signature.return_annotation not in (None, "None")
    if has_result and not (section(docstring, "Returns") or section(docstring, "Yields")):
        found.append("there is no Returns or Yields section")
    return found


@pytest.mark.parametrize("module_name", MODULES)
def test_each_module_has_functions_to_check(module_name):
    assert public_functions(module_name)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_parameters_and_result_are_documented(name):
    assert problems(FUNCTIONS[name]) == []


COMPLETE = """Summary.

Args:
    x: A description that goes
        on: in a second line.
    *rest: More.
    flag: A switch.

Returns:
    total: A number.
"""


def documented_as(docstring):
    def function(x, *rest, flag=False) -> int: ...

    function.__doc__ = docstring
    return function


@pytest.mark.parametrize("heading", ["Returns", "Yields"])
def test_a_complete_docstring_passes(heading):
    assert problems(documented_as(COMPLETE.replace("Returns", heading))) == []


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        pytest.param("    flag: A switch.\n", "", "Args", id="missing"),
        pytest.param("    flag:", "    gone: Stale.\n    flag:", "Args", id="extra"),
        pytest.param("    flag:", "    flags:", "Args", id="misspelt"),
        pytest.param("    flag:", "    flag: Twice.\n    flag:", "Args", id="repeated"),
        pytest.param(" A switch.", "", "Args", id="undescribed"),
        pytest.param("Args:", "Notes:", "Args", id="no Args"),
        pytest.param("Returns:", "Notes:", "Returns", id="no Returns"),
        pytest.param("    total: A number.\n", "", "Returns", id="empty Returns"),
    ],
)
def test_an_incomplete_docstring_fails(old, new, complaint):
    (problem,) = problems(documented_as(COMPLETE.replace(old, new)))
    assert complaint in problem


def test_only_a_function_annotated_to_return_none_may_omit_returns():
    def annotated() -> None: ...

    def postponed() -> "None": ...

    def unannotated(): ...

    assert problems(annotated) == problems(postponed) == []
    assert problems(unannotated)
