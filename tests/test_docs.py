"""Runs the python blocks of each page from top to bottom, in an empty folder."""

import importlib
import re
from pathlib import Path

import pytest

from core.cases import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def program_of(page):
    """The blocks on their own line numbers, so that a traceback points into the page."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


@pytest.mark.parametrize("page", list(filter(program_of, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(program_of(page), encoding="utf-8")
    run_python(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, section in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)", prose):
        path = page.parent / target if target else page
        assert path.exists()
        if section:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert section in [
                re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings
            ]


@pytest.mark.parametrize(
    "part",
    [
        "",
        ".amp",
        ".compat",
        ".deploy",
        ".functional",
        ".io",
        ".models",
        ".nn",
        ".ops",
        ".segmentation",
        ".tiling",
    ],
)
def test_every_public_name_has_a_docstring_and_is_listed(part):
    module = importlib.import_module("sparseengine" + part)
    page = ROOT / "docs" / ("detection.md" if part == ".ops" else "api.md")
    code = re.findall(r"```.*?```|`[^`]*`", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    assert set(module.__all__) - set(re.findall(r"\w+", " ".join(code))) == set()
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
