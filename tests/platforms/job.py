"""A user's job on an installed wheel, for .ci/platforms.

job.py work FOLDER NAME   trains and labels, and leaves checkpoints in FOLDER/NAME
job.py label FOLDER NAME  labels with the checkpoints of every platform
job.py compare FOLDER     fails unless each checkpoint gave the same labels everywhere
"""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import torch

import sparseengine as se
from sparseengine import io, segmentation
from sparseengine._backends import native

# On Windows a backslash separates folders; elsewhere it is part of the name.
AWKWARD = "relevé de Łódź\\été 2026"

CHILD = """
import multiprocessing

def name_engine():
    import MinkowskiEngine, spconv.pytorch
    return MinkowskiEngine.__name__

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(name_engine))
"""


def command(*arguments):
    """The installed command, with its output going to a pipe, which on Windows is not UTF-8."""
    program = Path(sysconfig.get_path("scripts"), "sparseengine")
    done = subprocess.run([program, *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return done.stdout.decode("ascii", "replace")


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        points = torch.rand(2000, 3, generator=torch.Generator().manual_seed(index))
        return se.functional.avg_pool(se.TensorField(points, points).voxelize(0.05), 3, 1)


def load_with_workers(start):
    conv = se.nn.Conv(3, 16)
    expected = [conv(x) for x in torch.utils.data.DataLoader(Scans(), 2, collate_fn=se.collate)]
    loader = torch.utils.data.DataLoader(
        Scans(), 2, num_workers=2, collate_fn=se.collate, multiprocessing_context=start
    )
    for x, wanted in zip(loader, expected, strict=True):
        assert torch.equal(conv(x).features, wanted.features)


def work(folder, name):
    assert "site-packages" in se.__file__ and native.USES_TORCH_THREADS
    assert ("neondot" if name == "arm" else "avx2") in native.host.instruction_sets()
    print(command(), flush=True)
    load_with_workers("spawn" if name == "arm" else None)  # qemu 7 cannot fork beside threads.

    place = folder / name / AWKWARD
    scan = place / "côte 1.laz"
    io.write_points(scan, segmentation.make_scene(5, 24))
    assert json.loads(command("info", scan, "--json"))
    command("classify", place / "*.laz", "--out", place / "étiquetés", "--preview")
    found = io.read_points(place / "étiquetés" / scan.name)["classification"]
    assert np.array_equal(found, segmentation.classify(io.read_points(scan))["classification"])
    assert len(set(found)) > 2
    truth = segmentation.make_scene(5, 40)  # The model scores only 0.83 on the small one.
    assert (segmentation.classify(truth)["classification"] == truth["classification"]).mean() > 0.9

    small = "--widths", 8, 16, 8, "--crop-size", 24, "--batch-size", 2, "--steps", 30
    command("train", "--train", scan, "--val", scan, "--out", place / "modèle", *small)
    [checkpoint] = (place / "modèle").glob("checkpoint*.pt")
    assert "IoU" in command("evaluate", scan, "--model", checkpoint)
    (folder / name / "checkpoint.pt").write_bytes(checkpoint.read_bytes())
    assert not list(place.rglob(".sparseengine-scratch-*"))

    (script := place / "démo.py").write_text(CHILD)
    launcher = [sys.executable, "-m", "sparseengine.compat", script]
    assert b"sparseengine" in subprocess.run(launcher, stdout=subprocess.PIPE, check=True).stdout


def label(folder, name):
    if not (scan := folder / "scan.laz").exists():
        io.write_points(scan, segmentation.make_scene(6, 24))
    models = {path.parent.name: path for path in folder.glob("*/checkpoint.pt")} | {"aerial": None}
    results = {}
    for origin, path in models.items():
        model = segmentation.load_model(path)
        results[origin] = segmentation.classify(io.read_points(scan), model)["classification"]
    results["int8"] = segmentation.classify(io.read_points(scan), int8=True)["classification"]
    np.savez(folder / name / "labels.npz", **results)


def compare(folder):
    results = {path.parent.name: np.load(path) for path in sorted(folder.glob("*/labels.npz"))}
    first, *others = results
    if not others:
        print("Only one platform was run, so no labels are compared.")
    for origin, expected in results[first].items():
        assert len(set(expected)) > 1
        for name in others:
            different = int((results[name][origin] != expected).sum())
            print(f"{origin}: {different} of {len(expected):,} labels differ, {name} to {first}")
            assert different <= len(expected) * (0.01 if origin == "int8" else 0.001)


if __name__ == "__main__":
    {"work": work, "label": label, "compare": compare}[sys.argv[1]](
        Path(sys.argv[2]), *sys.argv[3:]
    )
