"""Whole networks as one graph, for `torch.compile(fullgraph=True)`, `torch.export` and ONNX."""

from ._export import export_onnx
from ._plan import MapPlan
from ._shapes import dynamic_rows

__all__ = ["MapPlan", "dynamic_rows", "export_onnx"]
