import numpy as np
import pytest

from sparseengine import io

# suffix, encoding, and the modules that the format needs
FORMATS = [
    (".las", "binary", "laspy"),
    (".laz", "binary", "laspy lazrs"),
    (".ply", "binary", ""),
    (".ply", "binary_big_endian", ""),
    (".ply", "ascii", ""),
    (".pcd", "binary", ""),
    (".pcd", "binary_compressed", "lzf"),
    (".pcd", "ascii", ""),
    (".npz", "binary", ""),
]


@pytest.fixture
def survey():
    """Make a seeded cloud in map coordinates, with attributes of many types."""

    def make(count, seed=0):
        rng = np.random.default_rng(seed)
        xyz = rng.integers(0, 50_000, (count, 3)) / 1000 + [770_500, 6_277_500, 20]
        attributes = {
            "intensity": rng.integers(0, 2**16, count, np.uint16),
            "classification": rng.integers(0, 32, count, np.uint8),
            "gps_time": rng.uniform(0, 1e9, count),
            "offset": rng.integers(-(2**31), 2**31, count, np.int32),
            "normal": rng.normal(size=(count, 3)).astype(np.float32),
            **{c: rng.integers(0, 256, count, np.uint8) for c in ("red", "green", "blue")},
        }
        return io.PointCloud(xyz, attributes)

    return make


@pytest.fixture(params=FORMATS, ids=lambda f: f"{f[0][1:]}-{f[1]}")
def save(request, tmp_path):
    """Write points in each writable format in turn, and return the path."""
    suffix, encoding, modules = request.param
    for module in modules.split():
        pytest.importorskip(module)

    def write(points):
        io.write_points(tmp_path / f"scan{suffix}", points, encoding=encoding)
        return tmp_path / f"scan{suffix}"

    write.encoding = encoding
    return write


@pytest.fixture
def read(tmp_path):
    """Read text or bytes as a file of the given name."""

    def from_content(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return io.read_points(tmp_path / name, **options)

    return from_content
