import collections
import contextlib
import os
import zlib

import pytest
import torch

from gpu.foreign import foreign_device
from sparseengine._backends import dispatch, native

DEVICES = {
    "cpu": "the tuned host kernels",
    "shuffled": "the CPU, with the executor acting as a GPU's",
    "triton": "as shuffled, with the Triton kernels interpreted",
    "portable": "the CPU, on the portable back end",
    "foreign": "the portable back end on a made-up device, which does not mix with the CPU",
    "cuda": "the first card",
    "cuda-stream": "the same, on a side stream",
}

collect_ignore = [
    "gpu/check_card.py",
    "gpu/compile_kernels.py",
    "platforms/job.py",
    "core/capped.py",
]  # Scripts.

# Triton decides at import whether a process interprets or compiles.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
else:
    torch.backends.cudnn.allow_tf32 = False  # Dense convolutions serve as references.


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=DEVICES,
        help="run only the tests that take a device, and on this one; may be repeated. "
        + "; ".join(f"{name}: {meaning}" for name, meaning in DEVICES.items()),
    )

    parser.addoption(
        "--cases",
        type=int,
        metavar="N",
        help="run at most N cases of each test, chosen by a hash of their names; for emulators",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "devices(*names): the devices on which a test makes sense")
    wanted = config.getoption("device", None) or ()
    if any(name.startswith("cuda") for name in wanted) and not torch.cuda.is_available():
        raise pytest.UsageError("--device asks for a card, but torch sees none")
    if "foreign" in wanted and len(set(wanted)) > 1:
        raise pytest.UsageError(
            "--device foreign changes torch for the whole run, so give it alone"
        )


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    chosen = metafunc.config.getoption("device", None)
    if marker := metafunc.definition.get_closest_marker("devices"):
        # The made-up device changes torch for the whole run, so it has to be asked for.
        names = [name for name in marker.args if name != "foreign" or name in (chosen or ())]
    else:
        names = chosen or ["cpu", "shuffled", "cuda", "cuda-stream"]
    names = [name for name in names if "cuda" not in name or torch.cuda.is_available()]
    # With no name left, pytest skips the test.
    metafunc.parametrize("device", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if most := config.getoption("cases", None):
        cases = collections.defaultdict(list)
        for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
            cases[item.nodeid.partition("[")[0]].append(item)
        kept = {item for group in cases.values() for item in group[:most]}
        items[:] = [item for item in items if item in kept]
    if chosen := config.getoption("device", None):
        items[:] = [
            item
            for item in items
            if hasattr(item, "callspec") and item.callspec.params.get("device") in chosen
        ]


@contextlib.contextmanager
def _side_stream():
    """The default stream is kept busy, so work that strays onto it comes too late."""
    torch.cuda.synchronize()
    torch.cuda._sleep(10_000_000)
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


@pytest.fixture
def device(request):
    """Where a test puts its tensors, with the back ends that DEVICES describes."""
    name = request.param
    if name.startswith("cuda"):
        with _side_stream() if name == "cuda-stream" else contextlib.nullcontext():
            yield torch.device("cuda", 0)
        return
    if name == "foreign":
        with foreign_device() as made_up:
            yield made_up
        return
    if name == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("Triton compiles for the card in this process")
        pytest.importorskip("triton", minversion="3.7")  # Older interpreters fail with numpy 2.4.
    with contextlib.nullcontext() if name == "cpu" else dispatch.simulated(name):
        yield torch.device("cpu")


@pytest.fixture(params=native.host.instruction_sets())
def instruction_set(request):
    before = native.host.instruction_set()
    native.host.use_instruction_set(request.param)
    assert native.host.instruction_set() == request.param
    yield
    native.host.use_instruction_set(before)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
