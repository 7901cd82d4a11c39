"""Exported files, and scans to run them on."""

import numpy as np
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

import sparseengine as se


def open_session(file, library=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(file, options)


def flat(result):
    """What a file should give for a model's result."""
    for leaf in tree_leaves(result, is_leaf=lambda x: hasattr(x, "features")):
        yield getattr(leaf, "features", leaf)
        if not isinstance(leaf, torch.Tensor | se.TensorField):
            yield leaf.indices if hasattr(leaf, "indice_dict") else leaf.coordinates


class Exported:
    def __init__(self, model, example, path, library=None):
        se.deploy.export_onnx(model, example, path, library=library)
        self.model, self.path, self.session = model.eval(), path, open_session(path, library)

    def __call__(self, *tensors):
        names = [given.name for given in self.session.get_inputs()]
        return self.session.run(None, dict(zip(names, map(np.asarray, tensors), strict=True)))

    def check(self, tensors, *arguments):
        """The file on `tensors` against the model on `arguments`."""
        with torch.no_grad():
            expected = list(flat(self.model(*arguments)))
        outputs = self.session.get_outputs()
        for output, found, wanted in zip(outputs, self(*tensors), expected, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.numpy().dtype), output.name
            if wanted.is_floating_point():
                np.testing.assert_allclose(found, wanted, 1e-4, 1e-4, err_msg=output.name)
            else:
                np.testing.assert_array_equal(found, wanted, err_msg=output.name)


class BothForms(list):
    def __init__(self, model, example, folder, library):
        self.append(Exported(model, example, folder / "standard.onnx"))
        if library:
            self.append(Exported(model, example, folder / "library.onnx", library))

    def check(self, tensors, *arguments):
        for file in self:
            file.check(tensors, *arguments)


def scan(rows, items=(0,), low=0, high=12, channels=4, ndim=3, seed=0):
    """Features and distinct coordinates, with the batch items mixed."""
    generator = torch.Generator().manual_seed(seed)
    cells = torch.randint(low, high, (rows, ndim), generator=generator)
    batch = torch.tensor(items)[torch.randint(len(items), (rows, 1), generator=generator)]
    sites = torch.cat([batch, cells], 1).unique(dim=0).int()
    sites = sites[torch.randperm(len(sites), generator=generator)]
    return torch.randn(len(sites), channels, generator=generator), sites


def other_scans(low=0, high=12, **options):
    """Unlike `scan(300)`: larger, with an empty batch item, sorted, of one row and of none."""
    yield scan(1500, (0, 1, 3), low, high, seed=1, **options)
    features, sites = scan(200, (0, 1), low, high, seed=2, **options)
    yield features, sites.unique(dim=0)
    yield scan(1, (0,), low, high, seed=3, **options)
    yield scan(0, (0,), low, high, **options)


def trained_like(model):
    """With norms that change their input."""
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.3, 1)
            module.bias.data.normal_(0, 0.1)
    return model.eval()


class Calling(torch.nn.Module):
    """`function(layers, *inputs)` as a module."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.function(self.layers, *inputs)
