"""Whole networks as one graph, for `torch.compile(fullgraph=True)` and `torch.export`."""

from ._plan import MapPlan
from ._shapes import dynamic_rows

__all__ = ["MapPlan", "dynamic_rows"]
