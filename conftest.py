"""The names that docstring examples take for granted."""

import pytest
import torch

import sparseengine as se


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(se=se, torch=torch)
