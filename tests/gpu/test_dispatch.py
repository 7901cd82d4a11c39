"""The choice of back end and the ordering of streams, with stand-ins for the card."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from sparseengine._backends import compiled, dispatch, native, portable, streams
from sparseengine._coords.row_map import RowMap
from sparseengine._coords.views import cached

ON_CARD = SimpleNamespace(is_cpu=False, device=torch.device("cuda", 0))
TRITON = object()


def with_triton():
    return TRITON, lambda device: None


def no_triton():
    raise ModuleNotFoundError("No module named 'triton'")


@pytest.mark.parametrize(
    ("module", "triton", "capability", "causes"),
    [
        (sys, with_triton, (8, 0), []),
        (sys, with_triton, (7, 5), ["capability 8.0"]),
        (sys, no_triton, (9, 0), ["No module named 'triton'"]),
        ("it was not built", with_triton, (9, 0), ["not built", "SPARSEENGINE_CUDA=1"]),
        ("it was not built", no_triton, (9, 0), ["SPARSEENGINE_CUDA=1", "No module named"]),
    ],
)
def test_one_warning_names_all_that_is_missing(monkeypatch, module, triton, capability, causes):
    monkeypatch.setattr(native, "load_cuda", lambda index: module)
    monkeypatch.setattr(dispatch, "_triton", triton)
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(dispatch, "backends_for", dispatch.backends_for.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gemm, rows = dispatch.gemm_backend(ON_CARD), dispatch.row_backend(ON_CARD)
    assert gemm is (portable if triton is no_triton or capability < (8, 0) else TRITON)
    assert rows is (compiled if module is sys else portable)
    assert len(caught) == bool(causes)
    assert all(cause in str(caught[0].message) for cause in causes)


@pytest.fixture
def card(monkeypatch):
    """`stream` is the current stream's handle, and `calls` lists what streams were told."""
    state = SimpleNamespace(stream=0, capturing=False, calls=[])

    class Stream(int):
        def wait_stream(self, other):
            state.calls.append(f"{self} waits for {other}")

    class OnCard(torch.Tensor):
        is_cuda = True

        def record_stream(self, stream):
            state.calls.append(f"{stream} holds it")

    state.tensor = lambda: torch.Tensor._make_subclass(OnCard, torch.zeros(4))
    monkeypatch.setattr(streams, "seen", {})
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: state.stream, False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: Stream(state.stream))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    return state


def test_another_stream_waits_once_for_a_cached_view(card):
    views = {}
    for card.stream in (3, 3, 5, 5, 3, 7):
        cached(views, "rows", lambda: [RowMap(None, card.tensor(), 4, 1), 4])
    assert card.calls == ["5 waits for 3", "5 holds it", "7 waits for 3", "7 holds it"]


def test_a_view_has_the_maker_of_its_storage(card):
    tensor = card.tensor()
    streams.claim(tensor)
    card.stream = 5
    cached({}, "part", lambda: tensor[:2])
    assert card.calls == ["5 waits for 0", "5 holds it"]


def test_a_graph_capture_waits_for_nothing(card):
    tensor = card.tensor()
    streams.claim(tensor)
    card.stream, card.capturing = 5, True
    streams.share(tensor)
    assert card.calls == []
    card.capturing = False
    streams.share(tensor)
    assert len(card.calls) == 2
