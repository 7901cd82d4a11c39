"""Cut-off and corrupted files give a ValueError: no other error, crash, hang or big allocation."""

import io as streams
import os
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from sparseengine import io

ROUNDS = int(os.environ.get("SPARSEENGINE_FUZZ_ROUNDS", "120"))
TOKENS = [
    b"\xff\xff\xff\x7f",
    b"\xff" * 8,
    b"\0" * 4,
    b"9" * 12,
    b"-",
    b" ",
    b"\n",
    b'"',
    b",",
    b"nan",
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def npy_bytes(array):
    np.save(stream := streams.BytesIO(), array)
    return stream.getvalue()


MESH_HEADER = (
    "ply\nformat {} 1.0\nelement vertex 2\nproperty float x\nproperty float y\nproperty float z\n"
    "property list uchar int seen_by\nelement face 2\nproperty list uchar int corners\nend_header\n"
)
SAMPLES = {
    "a.npy": npy_bytes(np.arange(40.0).reshape(10, 4)),
    "a.pts": b"3\n1.5 2.5 3.5 -7 1 2 3\n4.5 5.5 6.5 8 4 5 6\n7.5 8.5 9.5 9 7 8 9\n",
    "a.csv": b'Site\n"X";"Y";"Z";note\n1,5;2,5;3,5;"a;b"\n4,5;5,5;6,5;c\n',
    "a.bin": np.arange(40, dtype="<f4").tobytes(),
    "ascii.ply": MESH_HEADER.format("ascii").encode() + b"1 2 3 1 7\n4 5 6 2 8 9\n1 0\n2 0 1\n",
    "binary.ply": MESH_HEADER.format("binary_little_endian").encode()
    + struct.pack("<3fBi3fB2iBiB2i", 1, 2, 3, 1, 7, 4, 5, 6, 2, 8, 9, 1, 0, 2, 0, 1),
}


def fuzz(path):
    original, rng = path.read_bytes(), np.random.default_rng(0)
    refused = 0
    for _ in range(ROUNDS):
        data = bytearray(original)
        for _ in range(rng.integers(1, 4)):
            # Headers and tables, at either end, are where sizes are declared.
            at = int(rng.integers(-30, min(len(data), 1500))) % len(data)
            token = TOKENS[rng.integers(len(TOKENS))] if rng.random() < 0.5 else rng.bytes(1)
            data[at : at + (len(token) if rng.random() < 0.8 else rng.integers(3))] = token
        path.write_bytes(data)
        try:
            cloud = io.read_points(path)
        except ValueError as error:
            assert str(error).startswith(str(path))
            refused += 1
        else:
            assert np.isfinite(cloud.xyz).all() and len(cloud) <= len(data)
    assert refused


def test_fuzzed_files(save, survey):
    fuzz(save(survey(12)))


@pytest.mark.parametrize("name", SAMPLES)
def test_fuzzed_samples(read, name):
    fuzz(read(name, SAMPLES[name]).source)


def test_cut_off_files(save, survey):
    path = save(survey(40))
    data = path.read_bytes()
    # Text that ends within its last number looks whole.
    end = data.rindex(b" ") + 1 if save.encoding == "ascii" else len(data)
    for size in {*np.random.default_rng(0).integers(0, end, 60), 0, 1, end - 1}:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"cut off|is empty|is not a"):
            io.read_points(path)


@pytest.mark.parametrize("name", ["a.npy", "binary.ply", "ascii.ply", "a.pts"])
def test_cut_off_samples(read, name):
    data = SAMPLES[name]
    for size in range(len(data) - 2):
        with pytest.raises(ValueError, match=r"cut off|is empty|is not a|no points"):
            read(name, data[:size])


def assert_refused_cheaply(path):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"cut off|damaged|cannot hold"):
            io.read_points(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


def test_a_header_that_claims_billions(save, survey):
    path = save(survey(123))
    data = bytearray(path.read_bytes())
    if path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            claim = SAMPLES["a.npy"].replace(b"(10, 4), }        ", b"(4000000000, 4), }")
            archive.writestr("xyz.npy", claim)
    else:
        if path.suffix in (".las", ".laz"):
            struct.pack_into("<Q", data, 247, 4_000_000_000)
        path.write_bytes(data[:400].replace(b" 123\n", b" 4000000000\n") + data[400:])
    assert_refused_cheaply(path)


@pytest.mark.parametrize("field", ["records", "extended records", "chunks", "layer"])
def test_a_laz_that_claims_billions_of(tmp_path, survey, field):
    pytest.importorskip("lazrs")
    io.write_points(path := tmp_path / "a.laz", survey(10))
    data = bytearray(path.read_bytes())
    points_at, _, _, point_size = struct.unpack_from("<IIBH", data, 96)
    at = {
        "records": 100,
        "extended records": 243,
        "chunks": struct.unpack_from("<q", data, points_at)[0] + 4,
        "layer": points_at + 8 + point_size + 4,
    }[field]
    struct.pack_into("<I", data, at, 4_000_000_000)
    path.write_bytes(data)
    assert_refused_cheaply(path)
