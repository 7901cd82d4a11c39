import os
import random
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from segmentation.running import (
    CLASSES,
    LABELLED_BY_VERSION_1,
    SMALL,
    UNFINISHED_VERSION_1,
    VERSION_1,
    labels,
    run,
    scene,
    torchrun,
)
from sparseengine import io, segmentation
from sparseengine.models import SPVCNN, PointTransformer

CHECKPOINT = "runs/segment/checkpoint.pt"


@pytest.fixture(autouse=True)
def _scans(_in_an_empty_folder):
    io.write_points("train/a.laz", scene(101, 40))
    io.write_points("val/b.laz", scene(102, 30))


def load(path=CHECKPOINT):
    return torch.load(path, weights_only=True)


def train(*arguments):
    run("train", "--train", "train", *arguments)


def test_it_learns_and_its_score_is_that_of_the_file_it_writes(capsys):
    train("--val", "val", "--steps", 80, "--learning-rate", 0.02, *CLASSES, *SMALL)
    truth, predicted = labels("val/b.laz"), labels("runs/segment/labelled/b.laz")
    ious = [
        np.sum((truth == c) & (predicted == c)) / np.sum((truth == c) | (predicted == c))
        for c in (1, 2, 5, 6)
    ]
    assert capsys.readouterr().out.endswith(f"mIoU {np.mean(ious):.3f}\n")
    assert ious[1] > 0.9 and ious[2] > 0.6
    assert load()["classes"]["vegetation"] == [5, 4, 3]
    run("classify", "val", "--out", "again", "--model", CHECKPOINT)
    np.testing.assert_array_equal(labels("again/b.laz"), predicted)
    assert sorted(os.listdir("runs/segment")) == [
        "checkpoint.pt",
        "labelled",
        "truth-and-prediction.png",
    ]


@pytest.mark.parametrize(
    ("network", "kind"), [("spvcnn", SPVCNN), ("transformer", PointTransformer)]
)
@pytest.mark.slow
def test_the_other_networks_learn_and_their_checkpoints_say_which_they_are(network, kind):
    command = "--steps", 80, "--learning-rate", 0.02, *CLASSES, *SMALL
    train("--network", network, *command)
    assert type(segmentation.load_model(CHECKPOINT).unet) is kind
    run("classify", "val", "--out", "again", "--model", CHECKPOINT)
    assert np.mean(labels("again/b.laz") == labels("val/b.laz")) > 0.85
    with pytest.raises(SystemExit, match=f"network was {network}, and is now unet"):
        train("--resume", *command)
    with pytest.raises(SystemExit, match="--network cannot change a model"):
        train("--model", CHECKPOINT, "--network", "unet")
    train("--model", CHECKPOINT, "--steps", 1, "--classes", "ground=2", "rest=1,5,6")
    assert load()["network"] == network


@pytest.mark.parametrize("network", ["spvcnn", "transformer"])
def test_the_seed_alone_settles_a_run_of_the_other_networks(network):
    weights = []
    for unrelated in range(2):
        torch.manual_seed(unrelated)
        train("--network", network, "--steps", 2, *SMALL)
        weights.append(load()["weights"])
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def room(seed):
    """A floor (0), a wall (7) and a table top (300), of which only the last is red."""
    rng = np.random.default_rng(seed)
    xyz, kind = rng.uniform(0, 3, (9000, 3)), np.arange(9000) % 3
    xyz[kind == 0, 2], xyz[kind == 1, 0] = 0, 0
    xyz[kind == 2] = xyz[kind == 2] * [0.4, 0.3, 0] + [1, 1, 0.8]
    return io.PointCloud(xyz, {"label": np.array([0, 7, 300])[kind], "red": 200 * (kind == 2)})


@pytest.mark.slow
def test_it_learns_rooms_and_then_does_without_an_attribute():
    options = {"voxel_size": 0.08, "widths": [8] * 3, "crop_size": 24, "learning_rate": 0.02}
    model = segmentation.train(room(0), "room.pt", steps=80, **options)
    assert list(model.classes.values()) == [[0], [7], [300]] and model.task.attributes == ["red"]
    assert not load("room.pt")["training"]["recipe"]["terrain"]
    assert segmentation.evaluate(room(1), model).mean_iou > 0.9
    with pytest.warns(UserWarning, match="has no red"):
        result = segmentation.classify(io.PointCloud(room(1).xyz), model)
    assert np.mean(result["label"] == room(1)["label"]) > 0.7
    with pytest.raises(ValueError, match="needs a model with a ground class"):
        segmentation.classify(room(1), model, height_above_ground=True)
    with pytest.raises(ValueError, match="is for ASPRS codes"):
        segmentation.classify(room(1), model, only_unclassified=True)


def test_starting_from_a_model_keeps_what_it_knows_of_the_shared_classes():
    classes = ["--classes", "roof=6", "ground=2", "rest=1,5"]
    train("--model", "aerial", "--steps", 1, "--learning-rate", 1e-6, "--made-up", 2, *classes)
    model = segmentation.load_model(CHECKPOINT)
    cloud = scene()
    predicted = segmentation.classify(cloud, model)["classification"]
    assert list(model.classes) == ["roof", "ground", "rest"]
    for code in (2, 6):
        assert np.mean(predicted[cloud["classification"] == code] == code) > 0.9


def test_a_run_that_fails_at_once_keeps_the_earlier_model_and_can_be_resumed():
    train("--steps", 1, *SMALL)
    command = "--model", CHECKPOINT, "--steps", 9, "--learning-rate", 1e30
    for more in ([], ["--resume"]):
        with pytest.raises(SystemExit, match="lower --learning-rate"):
            train(*command, *more)
    assert load("runs/segment/checkpoint.1.pt")["training"]["step"] == 1


def test_what_training_leaves_out_is_said_and_its_own_results_are_not_learnt_from(capsys):
    command = "--val", "val", "--out", "train", "--classes", "a=2", "b=6", "ghost=9"
    train(*command, "--steps", 1, *SMALL)
    Path("train/labelled/b.laz").write_bytes(b"edited")
    train(*command, "--steps", 1, *SMALL)
    said = capsys.readouterr().out
    assert (
        said.count("in 1 scans") == 2 and "Codes in no class: 1, 5." in said and "'ghost'" in said
    )
    assert Path("train/labelled/b.laz.1.bak").read_bytes() == b"edited"


def test_a_saved_model_is_small_and_labels_alike():
    train("--steps", 20, *SMALL)
    model = segmentation.load_model(CHECKPOINT)
    segmentation.save_model("half.pt", model, half=True)
    assert Path("half.pt").stat().st_size < Path(CHECKPOINT).stat().st_size / 2
    a, b = (segmentation.classify(scene(), m) for m in (model, segmentation.load_model("half.pt")))
    assert np.mean(a["classification"] == b["classification"]) > 0.995


@pytest.mark.slow
def test_memory_does_not_grow_with_the_training_set():
    def peak(copies):
        for copy in range(copies):
            shutil.copy("train/a.laz", f"train/{copy}.laz")
        tracemalloc.start()
        train("--steps", 1, *SMALL)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(0)  # imports
    few, many = peak(2), peak(32)
    assert many - few < 30 * len(scene(101, 40)) * 2  # under 2 bytes for each point


@pytest.mark.slow
def test_training_killed_at_a_random_moment_resumes_to_the_same_weights(capsys):
    command = ["train", "--train", "train", "--steps", 60, "--save-every", 1, *SMALL]
    process = subprocess.Popen(
        [sys.executable, "-m", "sparseengine", *map(str, command), "--out", "killed"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
    )
    path = Path("killed/checkpoint.pt")
    step = random.randrange(1, 20)
    while not (path.exists() and load(path)["training"]["step"] >= step):
        assert process.poll() is None
        time.sleep(0.01)
    time.sleep(random.uniform(0, 0.03))
    process.kill()
    process.communicate()
    killed_at = load(path)["training"]["step"]
    assert killed_at < 60

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        run(*command, "--out", "killed", "--resume")
        run(*command, "--out", "unbroken", "--resume")
    finally:
        torch.set_num_threads(threads)
    assert f"Resuming at step {killed_at}." in capsys.readouterr().out
    resumed, unbroken = load(path)["weights"], load("unbroken/checkpoint.pt")["weights"]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert not list(Path("killed").glob("*scratch*"))


def test_a_run_begun_in_format_version_1_resumes(capsys):
    shutil.copy(UNFINISHED_VERSION_1, "old.pt")
    with pytest.raises(SystemExit, match="training scans, or their classes, have changed"):
        train("--checkpoint", "old.pt", "--resume")
    for clash in ("--model aerial", "--attributes red", "--voxel-size 0.5 3"):
        with pytest.raises(SystemExit, match="cannot resume"):
            train(
                "--train",
                LABELLED_BY_VERSION_1,
                "--checkpoint",
                "old.pt",
                "--resume",
                *clash.split(),
            )
    for step in (2, 4):
        run("train", "--train", LABELLED_BY_VERSION_1, "--checkpoint", "old.pt", "--resume")
        assert f"Resuming at step {step}." in capsys.readouterr().out
    before, after = load(UNFINISHED_VERSION_1)["weights"], load("old.pt")["weights"]
    assert 0 < (after["head.weight"] - before["head.weight"]).abs().max() < 0.02


def test_training_can_start_from_a_version_1_checkpoint():
    run(
        "train",
        "--train",
        LABELLED_BY_VERSION_1,
        "--model",
        VERSION_1,
        "--steps",
        20,
        "--variety",
        1,
        "--learning-rate",
        1e-4,
    )
    model = segmentation.load_model(CHECKPOINT)
    assert segmentation.evaluate(LABELLED_BY_VERSION_1, model).accuracy > 0.9


@pytest.mark.slow
def test_two_processes_train_and_score_under_torchrun():
    io.write_points("val/c.laz", scene(104, 12))
    done = torchrun("train", "--train", "train", "--val", "val", "--steps", 4, *SMALL)
    assert not done.returncode and done.stdout.count("mIoU") == 1
    assert load()["training"]["recipe"]["processes"] == 2
    assert str(segmentation.evaluate("val", segmentation.load_model(CHECKPOINT))) in done.stdout


@pytest.mark.slow
def test_the_demo_runs_under_torchrun():
    done = torchrun("train", "--steps", 2, *SMALL)
    assert not done.returncode and done.stdout.count("mIoU") == 1


def test_numpy_values_as_options_give_a_checkpoint_that_loads():
    options = {"steps": np.int64(1), "learning_rate": np.float64(0.01), "widths": np.full(3, 8)}
    segmentation.train("train", "a.pt", terrain=np.True_, **options)
    assert segmentation.load_model("a.pt").task.widths == [8, 8, 8]


def test_an_earlier_checkpoint_is_kept_and_resumes_only_its_own_run():
    command = ["--steps", 1, *SMALL]
    train(*command)
    first = Path(CHECKPOINT).read_bytes()
    train(*command, "--seed", 1)
    assert Path("runs/segment/checkpoint.1.pt").read_bytes() == first
    with pytest.raises(SystemExit, match="cannot resume: seed was 1, and is now 0"):
        train(*command, "--resume")
    with pytest.raises(SystemExit, match="cannot resume"):
        train(*command, "--seed", 1, "--train", "val", "--resume")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--val val", "--val needs --train"),
        ("--train train --halo 8", "--halo has no effect without --val"),
        ("--train train --val val --tile-size 2000", "no effect beyond"),
        ("--train train --show", "--show has no effect without --val"),
        ("--train train --out a --checkpoint b.pt", "--out has no effect"),
        ("--train train --model aerial --widths 8 8 8", "--widths cannot change a model"),
        ("--train train --attributes gps_time", "gps_time: it never varies"),
        ("--train train --attributes red", "no attribute 'red'"),
        ("--train train --columns x,y,z", "--columns has no effect"),
        ("--train train --made-up 2 --voxel-size 0.05", "--made-up scenes are aerial"),
        ("--train train --voxel-size 2 1", "the smallest and one up to"),
        ("--train train --widths 8 8", "2 L \\+ 1"),
        ("--train train --label intensity", "does not look like class codes"),
        ("--train train --val val --classes a=20 b=21", "no --val point"),
    ],
)
def test_mistakes_and_options_without_effect_are_refused_before_training(arguments, message):
    with pytest.raises(SystemExit, match=message):
        run("train", *arguments.split())
    assert not list(Path().rglob("*.pt"))
