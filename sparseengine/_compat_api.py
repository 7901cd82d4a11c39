"""All that `compat` may use of the core beyond its public names; a test holds it to this list."""

from . import _arguments as checks
from . import _recording as recording
from ._backends.streams import is_unfilled
from ._coords.geometry import Geometry, footprint
from ._coords.grid import Cells, Grid, divided, scaled
from ._coords.live import distinct_rows, insert, item_origins, unite, unite_rows
from ._coords.pairs import Pairs
from ._coords.row_map import RowMap
from ._coords.sites import Sites
from ._primitives.reduce import gather_max, merge_rows, move_rows, reduce_rows
from ._torch import cuda_on_cpu, tracing
from ._torch.fields import features_field
from .deploy._inputs import add_tensor_kind, add_tensor_parts
from .field import batch_items, same_points
from .functional._attention import MOST_GROUPS
from .functional._dense import dense_rows, scatter_dense
from .functional._gemm import Epilogue, WeightStandIn, convolve, float_weight
from .functional._interpolation import interpolation_map
from .functional._union import same_sites_moved
from .functional._voxelization import point_map
from .key import key_of, sites_of
from .nn import _fusing as fusing
from .nn._int8 import QUANTIZABLE
from .nn._normalization import SYNCHRONIZED, run_batch_norm

__all__ = [  # noqa: RUF022
    # Arguments, and torch's tools.
    "checks", "features_field", "tracing", "add_tensor_kind", "is_unfilled", "cuda_on_cpu",
    # Coordinate sets.
    "Cells", "Grid", "Sites", "scaled", "divided", "key_of", "sites_of", "insert",
    "distinct_rows", "item_origins", "unite", "unite_rows",
    # Maps.
    "Geometry", "footprint", "RowMap", "point_map", "interpolation_map", "batch_items",
    "same_points", "Pairs",
    # Features.
    "convolve", "Epilogue", "fusing", "reduce_rows", "move_rows", "merge_rows",
    "run_batch_norm", "SYNCHRONIZED", "dense_rows", "scatter_dense", "gather_max", "MOST_GROUPS",
    # ONNX.
    "recording", "add_tensor_parts", "same_sites_moved",
    # int8.
    "QUANTIZABLE", "WeightStandIn", "float_weight",
]  # fmt: skip
