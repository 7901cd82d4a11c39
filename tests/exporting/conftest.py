import os

import pytest

from exporting.files import Exported


@pytest.fixture
def library():
    if not (path := os.environ.get("SPARSEENGINE_TEST_ONNX_LIBRARY")):
        pytest.skip("`make test-onnx` builds the operator library")
    return path


@pytest.fixture(params=["standard", "library"])
def export(request, tmp_path):
    """Exports in each of the two forms."""
    library = request.getfixturevalue("library") if request.param == "library" else None
    return lambda model, example: Exported(model, example, tmp_path / "model.onnx", library)
