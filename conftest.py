"""The names that docstring examples take for granted."""

import pytest
import torch

import sparseengine as se

collect_ignore = ["sparseengine/_backends/triton"]  # It has no examples, and needs Triton.


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(se=se, torch=torch)
