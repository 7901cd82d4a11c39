# The native module. The headers under csrc/ describe each function.
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, dtype

_Bounds = tuple[Sequence[int], Sequence[int]] | None

# runtime
def connect(
    allocate: Callable[[int, dtype, int], Tensor], current_stream: Callable[[int], int] | None, /
) -> None: ...
def borrow_openmp(gomp_parallel: int, /) -> None: ...
def borrow_intel_openmp(thread_number: int, push: int, fork: int, /) -> None: ...
def prepare_pages(address: int, nbytes: int, /) -> None: ...
def discard_pages(address: int, nbytes: int, /) -> None: ...
def set_shuffled(on: bool, /) -> None: ...
def start_counting() -> None: ...
def stop_counting() -> tuple[int, int, int, int]: ...

# coords
class Key:
    def attach(self, value: Any, /) -> Any: ...
    def coordinates(self) -> Tensor: ...
    def order(self) -> Tensor | None: ...
    def box(self) -> tuple[list[int], list[int]]: ...
    def stride(self) -> list[int]: ...
    def bounds(self) -> tuple[list[int], list[int]] | None: ...
    def parent(self) -> Key | None: ...
    def floor(self, stride: Sequence[int], /) -> Key: ...
    def expand(self, offsets: bytes, stride: Sequence[int], bounds: _Bounds, /) -> Key: ...
    def select(self, mask: Tensor, bounds: _Bounds, /) -> tuple[Key, Tensor, Tensor]: ...
    def locate(self, coordinates: Tensor, /) -> Tensor: ...
    def output_sites(
        self,
        offsets: bytes,
        stride: Sequence[int],
        slack: Sequence[int],
        rule: str,
        transposed: bool,
        /,
    ) -> Key: ...
    def layer_map(self, coarse: Key, offsets: bytes, /) -> KernelMap: ...

class KernelMap:
    def attach(self, value: Any, /) -> Any: ...
    def is_symmetric(self) -> bool: ...
    def pairs(self) -> tuple[Tensor, Tensor, Tensor]: ...
    def table(self, reverse: bool, /) -> Tensor: ...

class Manager:
    def insert(
        self,
        coordinates: Tensor,
        stride: Sequence[int],
        bounds: _Bounds,
        sort: bool,
        relative: Key | None,
        /,
    ) -> tuple[Key, Tensor | None, Tensor | None]: ...
    def kernel_map(self, input: Key, output: Key, offsets: bytes, /) -> KernelMap: ...
    def set_count(self) -> int: ...
    def map_count(self) -> int: ...

def cut_tiles(table: Tensor, tile_rows: int, /) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
def identity_tiles(
    rows: int, order: Tensor, slot_counts: Tensor, slot_offsets: Tensor, /
) -> None: ...
def reverse_table(
    order: Tensor, slot_counts: Tensor, slot_offsets: Tensor, neighbours: Tensor, rows: int, /
) -> Tensor: ...
def list_strips(
    slot_counts: Tensor, slot_offsets: Tensor, neighbours: Tensor, strip_rows: int, rows: int, /
) -> tuple[Tensor, Tensor, int]: ...

# detection/field_kernels.h
def list_neighbours(
    points: Tensor,
    starts: Tensor,
    members: Tensor,
    queries: Tensor | None,
    query_items: Tensor,
    beyond: float,
    most: int,
    /,
) -> tuple[Tensor, Tensor, Tensor]: ...
def sample_furthest(
    points: Tensor, starts: Tensor, members: Tensor, sample_starts: Tensor, /
) -> Tensor: ...
def components_of_edges(
    inputs: Tensor, outputs: Tensor, labels: Tensor | None, ignored: int, out: Tensor, /
) -> None: ...
def components_of_points(
    points: Tensor, starts: Tensor, members: Tensor, beyond: float, out: Tensor, /
) -> None: ...

# kernels
def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def multiply_add(steps: int, /) -> float: ...

class KeptWeights: ...

def gather_gemm(
    features: Tensor,
    weight: Tensor,
    inputs: Tensor,
    outputs: Tensor,
    starts: Tensor,
    input_order: Tensor | None,
    output_order: Tensor | None,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    residual: Tensor | None,
    negative_slope: float | None,
    out: Tensor,
    /,
) -> None: ...
def quantized_gemm(
    features: Tensor,
    weight: Tensor,
    inputs: Tensor,
    outputs: Tensor,
    starts: Tensor,
    input_order: Tensor | None,
    output_order: Tensor | None,
    input_factor: Tensor,
    zero_point: int,
    scale: Tensor,
    bias: Tensor | None,
    norm: Tensor | None,
    eps: float,
    residual: Tensor | None,
    negative_slope: float | None,
    kept: KeptWeights | None,
    levels: Tensor,
    out: Tensor,
    /,
) -> bool: ...
def weight_gradient(
    features: Tensor,
    grad: Tensor,
    inputs: Tensor,
    outputs: Tensor,
    starts: Tensor,
    input_order: Tensor | None,
    output_order: Tensor | None,
    out: Tensor,
    /,
) -> None: ...
def validate_indices(indices: Tensor, low: int, end: int, fault: Tensor, code: int, /) -> None: ...
def validate_order(order: Tensor, fault: Tensor, code: int, /) -> None: ...
def validate_pairs(
    inputs: Tensor,
    outputs: Tensor,
    starts: Tensor,
    input_rows: int,
    output_rows: int,
    fault: Tensor,
    code: int,
    /,
) -> None: ...
def group_pairs(targets: Tensor, rows: int, /) -> tuple[Tensor, Tensor]: ...
def gather_sum(
    features: Tensor,
    sources: Tensor | None,
    starts: Tensor | None,
    members: Tensor | None,
    pairs: int,
    longest: int,
    weights: Tensor | None,
    winners: Tensor | None,
    mean: bool,
    out: Tensor,
    /,
) -> None: ...
def gather_max(
    features: Tensor,
    sources: Tensor | None,
    starts: Tensor | None,
    members: Tensor | None,
    pairs: int,
    longest: int,
    out: Tensor,
    winners: Tensor,
    smallest: bool,
    /,
) -> None: ...
def encode_curve(cells: Tensor, bits: int, hilbert: bool, codes: Tensor, /) -> None: ...
def decode_curve(codes: Tensor, bits: int, hilbert: bool, cells: Tensor, /) -> None: ...
def pair_dot(
    left: Tensor, left_rows: Tensor | None, right: Tensor, right_rows: Tensor | None, out: Tensor, /
) -> None: ...
def moments(x: Tensor, starts: Tensor | None, members: Tensor | None, out: Tensor, /) -> None: ...
def normalize(
    x: Tensor,
    items: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    shift: Tensor,
    residual: Tensor | None,
    relu: bool,
    out: Tensor,
    /,
) -> None: ...
def standardize(
    x: Tensor,
    items: Tensor | None,
    moments: Tensor,
    shared: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    residual: Tensor | None,
    relu: bool,
    statistics: Tensor,
    out: Tensor,
    /,
) -> None: ...
def standardize_backward(
    grad: Tensor,
    gate: Tensor | None,
    x: Tensor,
    items: Tensor | None,
    sums: Tensor,
    rank: int,
    shared: int,
    statistics: Tensor,
    weight_grad: Tensor | None,
    bias_grad: Tensor | None,
    out: Tensor | None,
    gated: Tensor | None,
    /,
) -> None: ...
def gradient_sums(
    grad: Tensor,
    gate: Tensor | None,
    x: Tensor,
    starts: Tensor | None,
    members: Tensor | None,
    mean: Tensor,
    out: Tensor,
    /,
) -> None: ...
def normalize_backward(
    grad: Tensor,
    gate: Tensor | None,
    x: Tensor,
    items: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    slope: Tensor,
    shift: Tensor,
    out: Tensor,
    gated: Tensor | None,
    /,
) -> None: ...
