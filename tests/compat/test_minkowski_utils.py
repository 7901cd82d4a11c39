"""Quantizers, sparse products and the lesser modules, with the types that the original gives."""

import importlib
import types

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from compat.samples import ME, cloud, line
from compat.test_install import python
from sparseengine.compat.minkowski.utils.coords import get_coords_map
from sparseengine.compat.minkowski.utils.gradcheck import gradcheck

POINTS = np.array([[0.1, 0.1], [0.2, 0.2], [1.5, 0.1], [-0.5, 3.0], [-0.7, 3.5]])
LABELS = [1, 1, 0, 1, 0]
SITES, FIRST, INVERSE = [[0, 0], [1, 0], [-1, 3]], [0, 2, 3], [0, 0, 1, 2, 2]
MAPS = {"return_index": True, "return_inverse": True}


def described(results):
    return [(result.dtype, result.tolist()) for result in results]


@pytest.mark.parametrize(
    "labels",
    [
        LABELS,
        torch.tensor(LABELS),
        np.int32(LABELS)[:, None],
        *(np.array(LABELS, dtype) for dtype in ("u1", "u2", "i8", "f4", ">f8", "?")),
    ],
)
def test_arrays_with_labels_give_int32_arrays(labels):
    sites, features, *rest = ME.utils.sparse_quantize(POINTS, POINTS, labels, **MAPS)
    want = [SITES, [1, 0, -100], FIRST, INVERSE]
    assert described([sites, *rest]) == [(np.int32, values) for values in want]
    assert np.array_equal(features, POINTS[FIRST])


@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_tensors_with_labels_give_int64_labels(device, shape):
    points, labels = torch.tensor(POINTS), torch.IntTensor(LABELS).view(shape).to(device)
    sites, *rest = ME.utils.sparse_quantize(points, labels=labels, device=device, **MAPS)
    assert described([sites]) == [(torch.int32, SITES)]
    assert described(rest) == [(torch.int64, v) for v in ([1, 0, -100], FIRST, INVERSE)]


@pytest.mark.parametrize("label", [0.5, 2**40 + 1, 2.0**31])
def test_labels_that_int32_cannot_hold_are_kept(label):
    assert ME.utils.sparse_quantize(POINTS, labels=np.full(5, label))[1].tolist() == [label] * 3


def test_labels_override_return_maps_only():
    sites, labels = ME.utils.sparse_quantize(POINTS, labels=LABELS, return_maps_only=True)
    assert (sites.tolist(), labels.tolist()) == (SITES, [1, 0, -100])


def test_no_points_and_wrong_counts():
    results = ME.utils.sparse_quantize(POINTS[:0], labels=np.zeros((0, 1)), **MAPS)
    assert [result.shape for result in results] == [(0, 2), (0,), (0,), (0,)]
    for labels in (LABELS[1:], 3):
        with pytest.raises(ValueError, match="labels of shape"):
            ME.utils.sparse_quantize(POINTS, labels=labels)
    with pytest.raises(ValueError, match="4 features"):
        ME.utils.sparse_quantize(POINTS, POINTS[1:])


def test_a_list_of_sizes_is_float32_for_tensors():
    edge = torch.tensor([[0.1]], dtype=torch.float64)  # float32's 0.1 is a little larger.
    cells = [ME.utils.sparse_quantize(edge, quantization_size=size) for size in (0.1, [0.1])]
    assert [cell.item() for cell in cells] == [1, 0]
    assert ME.utils.sparse_quantize(torch.tensor([[1]]), quantization_size=[0.1]).item() == 10


@pytest.mark.parametrize(
    ("suffix", "form", "dtype"), [("np", np.array, np.int32), ("th", torch.tensor, torch.int64)]
)
def test_backend_quantizers(suffix, form, dtype):
    plain, labelled = (
        getattr(ME._C, f"{name}_{suffix}") for name in ("quantize", "quantize_label")
    )
    cells = form(np.floor(POINTS).astype(np.int32))
    want = [(dtype, values) for values in (FIRST, INVERSE, [1, 0, 255])]
    assert described(plain(cells)) == want[:2]
    assert described(labelled(cells, form(np.int32(LABELS)), 255)) == want
    assert plain(form([[-0.5], [0.5]]))[1].tolist() == [0, 0]


def test_the_backend_names_what_it_lacks():
    assert ME._C.CoordinateMapKey is ME.CoordinateMapKey
    with pytest.raises(AttributeError, match=r"ConvolutionForwardCPU.*Function classes"):
        _ = ME._C.ConvolutionForwardCPU


def test_collated_coordinates_stay_on_their_device(device):
    part = torch.ones(2, 1, device=device)
    assert ME.utils.sparse_collate([part], [part])[0].device == part.device


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float64])
def test_sparse_products_take_whole_numbers_of_any_type(device, dtype):
    rows, cols = torch.tensor([[2, 0, 2], [0, 1, 3]], dtype=dtype, device=device)
    mat, values = torch.randn(4, 2).to(device), torch.tensor([2.0, 3.0, 4.0], device=device)
    dense = mat.new_tensor([[0, 3, 0, 0], [0, 0, 0, 0], [2, 0, 0, 4]])
    assert_close(ME.spmm(rows, cols, values, (3, 4), mat), dense @ mat)
    mean, pairs, shares = ME.spmm_average(rows, cols, (3, 4), mat)
    assert (pairs.tolist(), shares.tolist()) == ([[0, 2, 2], [1, 0, 3]], [1, 0.5, 0.5])
    assert_close(mean, torch.stack([mat[1], 0 * mat[0], (mat[0] + mat[3]) / 2]))
    assert_close(ME.MinkowskiSPMMAverageFunction.apply(rows, cols, (3, 4), mat), mean)
    largest = ME.MinkowskiDirectMaxPoolingFunction.apply(cols, rows, mat, 3)
    assert_close(largest[2], mat[0].maximum(mat[3]))


@pytest.mark.parametrize("index", [0.5, torch.nan, torch.inf, -1.0])
def test_other_real_indices_are_refused(index):
    with pytest.raises(ValueError, match="rows must be"):
        ME.spmm(torch.tensor([index]), torch.zeros(1), torch.ones(1), (1, 1), torch.ones(1, 1))


def test_gradcheck_tells_right_from_wrong():
    x = cloud("cpu", shape=(3, 3))
    arguments = x.F.detach().requires_grad_(), x.coordinate_map_key, None, x.coordinate_manager
    assert gradcheck(ME.MinkowskiInstanceNormFunction(), arguments)
    wrong = types.SimpleNamespace(apply=lambda values: values * values.detach())
    assert not gradcheck(wrong, arguments[:1], raise_exception=False)


def test_rows_and_keys_across_strides(device):
    x = line({5: 1, 0: 1, 4: 1}, device)
    y, manager = ME.MinkowskiSumPooling(2, 2, dimension=1)(x), x.coordinate_manager
    fine, coarse = get_coords_map(x, y)
    assert (x.C[fine, 1].tolist(), y.C[coarse, 1].tolist()) == ([5, 0, 4], [4, 0, 4])
    assert manager._manager.get_coordinate_map_keys([2]) == [y.coordinate_map_key]
    assert manager._get_coordinate_map_key(2) == y.coordinate_map_key
    stride, name = manager.get_unique_coordinate_map_key(2)
    assert manager.insert_and_map(y.C, stride, name)[0].get_key() == ([2], name) != ([2], "")


def test_an_item_past_the_last_is_empty(device):
    coordinates, features = cloud(device).coordinates_and_features_at(3)
    assert (coordinates.shape, features.shape) == ((0, 2), (0, 3))


def test_summary_is_a_module_and_a_function():
    assert importlib.import_module(f"{ME.__name__}.utils.summary").summary is ME.utils.summary


BARE_IMPORTS = """
import importlib.util, os, sys
import MinkowskiEngine as ME
import MinkowskiEngineBackend._C as backend
from MinkowskiEngine.diagnostics import print_diagnostics
from sparse_matrix_functions import spmm_average

assert backend.quantize_np is ME.utils.quantization.quantize
os.mkdir("utils")  # Even a folder without __init__.py comes first.
importlib.invalidate_caches()
assert importlib.util.find_spec("utils").submodule_search_locations
os.rmdir("utils")
importlib.invalidate_caches()
from utils.gradcheck import gradcheck
from utils.quantization import sparse_quantize
assert gradcheck is ME.utils.gradcheck.gradcheck and sparse_quantize is ME.utils.sparse_quantize
"""


@pytest.mark.slow
def test_utils_is_found_last_by_its_bare_name(tmp_path):
    (tmp_path / "program.py").write_text(BARE_IMPORTS)
    done = python(tmp_path, "-m", "sparseengine.compat", "program.py")
    assert done.returncode == 0, done.stderr
