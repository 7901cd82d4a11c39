import os

import onnx_ir as ir
import pytest

import onnx
from exporting.files import BothForms
from sparseengine.deploy._onnx import convert


@pytest.fixture
def library():
    if not (path := os.environ.get("SPARSEENGINE_TEST_ONNX_LIBRARY")):
        pytest.skip("`make test-onnx` builds the operator library")
    return path


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Exports in both forms, or without the library in one. They share the slow recording."""
    record, recorded = convert.record, []

    def record_once(*arguments):
        if not recorded:
            recorded.append(ir.to_proto(record(*arguments)).SerializeToString())
        return ir.from_proto(onnx.load_from_string(recorded[0]))

    monkeypatch.setattr(convert, "record", record_once)
    library = os.environ.get("SPARSEENGINE_TEST_ONNX_LIBRARY")
    return lambda model, example: BothForms(model, example, tmp_path, library)
