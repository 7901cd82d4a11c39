"""Compares a fused model with the original, and counts what was fused."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
from torch import nn

import sparseengine as se
from sparseengine._backends import dispatch


def trained(model, device):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.SyncBatchNorm) and norm.track_running_stats:
            for vector in (norm.running_mean, norm.running_var, *norm.parameters()):
                nn.init.uniform_(vector, 0.5, 1.5)
    return model.to(device).eval()


@contextlib.contextmanager
def epilogues(features):
    """Counts the norms and the activations that convolutions apply themselves."""
    backend, seen = dispatch.gemm_backend(features), Counter()
    real = backend.gather_gemm

    def noting(features, weight, offsets, bias, norm, eps, residual, slope):
        seen.update(norms=norm is not None, activations=slope is not None)
        return real(features, weight, offsets, bias, norm, eps, residual, slope)

    with mock.patch.object(backend, "gather_gemm", noting):
        yield seen


def check_fused(model, x, *args, **kwargs):
    """How many norms and activations the copy fuses. With gradients on, the model fuses none."""
    trained(model, x.features.device)
    before = copy.deepcopy(model.state_dict())
    fused = se.fuse(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(fused.state_dict(), before, rtol=0, atol=0)
    with epilogues(x.features) as seen:
        got = fused(x, *args, **kwargs).features
    with epilogues(x.features) as none:
        want = model(x, *args, **kwargs).features
    assert not +none
    tolerance = 0 if got.is_cpu else 1e-4
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
    return seen["norms"], seen["activations"]
