"""Many files: names, failures, reruns and ranks."""

import contextlib
import os
import re
import shutil
from io import BytesIO, TextIOWrapper
from pathlib import Path

import numpy as np
import pytest

from segmentation.running import VERSION_1, labels, run, scene, torchrun
from sparseengine import io
from sparseengine._cli.inputs import names_below_root


@pytest.fixture(autouse=True)
def _scans(_in_an_empty_folder):
    for seed, name in enumerate(["in/a.laz", "in/north/b.las", "in/z.ply"]):
        io.write_points(name, scene(seed, 12))


def results(folder="out"):
    files = [path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file()]
    return sorted(path.as_posix() for path in files if path.parent.name != ".sparseengine")


def labelled(capsys):
    return sorted(re.findall(r"Labelled: out/(\S+)", capsys.readouterr().out.replace("\\", "/")))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("in", "a.laz north/b.las z.ply"),
        ("in/a.laz in/north/b.las in/a.laz", "a.laz b.las"),
        ("in/a.laz other/a.laz", "in/a.laz other/a.laz"),
        ("in/a.laz in/z.ply --format ply --preview", "a.laz.ply a.laz.ply.png z.ply z.ply.png"),
        ("other/c.copc.laz", "c.laz"),
        ("in/a.laz other/a.copc.laz other/d.copc.COPC.laz", "a.laz a_copc.laz d.copc_COPC.laz"),
    ],
)
def test_each_scan_keeps_its_name(arguments, expected):
    for name in ("other/a.laz", "other/a.copc.laz", "other/c.copc.laz", "other/d.copc.COPC.laz"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy("in/a.laz", name)
    run("classify", *arguments.split(), "--out", "out")
    assert results() == expected.split()


def test_damaged_files_are_listed_at_the_end_and_stop_nothing():
    Path("in/cut.laz").write_bytes(Path("in/a.laz").read_bytes()[:-200])
    Path("in/empty.las").touch()
    listed = r"(?s)2 of 5 files failed.*cut.laz: is cut off.*empty.las: is empty"
    with pytest.raises(SystemExit, match=listed):
        run("classify", "in", "--out", "out")
    assert results() == ["a.laz", "north/b.las", "z.ply"]


@pytest.mark.slow
def test_a_rerun_does_only_what_this_model_has_not_finished(capsys):
    everything = ["a.laz", "north/b.las", "z.ply"]
    run("classify", "in", "--out", "out")
    assert labelled(capsys) == everything
    run("classify", "in", "--out", "out")
    assert labelled(capsys) == []
    Path("out/z.ply").unlink()
    io.write_points("in/a.laz", scene(9, 12))
    run("classify", "in", "--out", "out")
    assert labelled(capsys) == ["a.laz", "z.ply"]
    for other in (["--overwrite"], ["--preview"], ["--confidence"], ["--model", VERSION_1]):
        run("classify", "in", "--out", "out", *other)
        assert labelled(capsys) == everything
    assert not [name for name in results() if "bak" in name]


def test_a_rerun_sees_that_the_labels_beside_a_sweep_have_changed(capsys):
    np.random.default_rng(0).uniform(0, 20, (500, 4)).astype("f4").tofile("a.bin")
    for code in (40, 50):
        np.full(500, code, "u4").tofile("a.label")
        run("classify", "a.bin", "--out", "out")
        assert labelled(capsys) == ["a.bin.ply"]


def test_patterns_are_expanded_unless_they_name_a_file():
    shutil.copy("in/a.laz", "in/[b] été.laz")
    run("classify", "in/[b]*.laz", "in/?.ply", "--out", "out")
    assert results() == ["[b] été.laz", "z.ply"]
    with pytest.raises(SystemExit, match="no such file"):
        run("classify", "in/*.e57", "--out", "out")


def test_a_name_that_the_console_cannot_show_stops_nothing():
    shutil.copy("in/a.laz", "Łódź.laz")
    console = TextIOWrapper(BytesIO(), "cp1252")
    with contextlib.redirect_stdout(console):
        run("classify", "Łódź.laz", "--out", "out")
    assert b"\\u0141\xf3d\\u017a.laz" in console.buffer.getvalue() and results() == ["Łódź.laz"]


def test_a_result_that_was_edited_is_kept():
    run("classify", "in/a.laz", "--out", "out")
    io.write_points("out/a.laz", scene(5, 8))
    edited = Path("out/a.laz").read_bytes()
    run("classify", "in/a.laz", "--out", "out")
    assert Path("out/a.laz.1.bak").read_bytes() == edited
    assert len(labels("out/a.laz")) == len(labels("in/a.laz"))


def test_results_inside_the_input_folder_are_not_labelled_again():
    for _ in range(2):
        run("classify", "in", "--out", "in/done")
    assert results("in/done") == ["a.laz", "north/b.las", "z.ply"]


def test_the_result_of_another_source_with_the_same_name_is_kept():
    io.write_points("other/a.laz", scene(5, 8))
    run("classify", "in/a.laz", "--out", "out")
    first = Path("out/a.laz").read_bytes()
    run("classify", "other/a.laz", "--out", "out")
    assert Path("out/a.laz.1.bak").read_bytes() == first


def test_scans_that_lie_in_the_output_folder_are_inputs_and_never_replaced():
    shutil.copy("in/a.laz", "in/north/a.laz")
    with pytest.raises(SystemExit, match="is an input"):
        run("classify", "in", "--out", "in/north", "--overwrite")


def test_a_preview_of_an_earlier_result_is_drawn_again(capsys):
    for options in (["--preview"], ["--model", VERSION_1], ["--model", VERSION_1, "--preview"]):
        run("classify", "in/a.laz", "--out", "out", *options)
        assert labelled(capsys) == ["a.laz"]


def test_text_files_that_are_passed_over_are_mentioned(capsys):
    np.savetxt("in/b.txt", np.eye(3))
    run("classify", "in", "--out", "out")
    assert f"{Path('in/b.txt')}, were taken as notes" in capsys.readouterr().err


def test_reader_options_reach_the_files_that_take_them_and_dropped_rows_are_counted(capsys):
    xyz = scene(0, 12).xyz
    rows = [f"{i};{y:.2f};{x:.2f};{z:.2f}".replace(".", ",") for i, (x, y, z) in enumerate(xyz)]
    Path("in/t.csv").write_text("\n".join([*rows, "1;nan;2;3", "2;1;2;nan"]))
    run("classify", "in", "--out", "out", "--columns", "id,y,x,z", "--decimal", ",")
    np.testing.assert_allclose(io.read_points("out/t.csv.ply").xyz, xyz, rtol=0, atol=1e-6)
    assert "t.csv: dropped 2 rows" in capsys.readouterr().err


def test_adjoining_files_give_the_labels_of_the_whole_despite_a_damaged_neighbour(capsys):
    cloud = scene(103, 60)
    west = cloud.xyz[:, 0] < np.median(cloud.xyz[:, 0])
    for name, part in (
        ("whole.laz", cloud),
        ("parts/w.laz", cloud[west]),
        ("parts/e.ply", cloud[~west]),
    ):
        io.write_points(name, part)
    with open("parts/w.laz", "r+b") as file:  # some writers leave the header's bounds at zero
        file.seek(179)
        file.write(bytes(48))
    Path("parts/cut.laz").write_bytes(Path("parts/w.laz").read_bytes()[:-200])
    run("classify", "whole.laz", "--out", "out")
    whole, differences = labels("out/whole.laz"), []
    for options in ([], ["--adjoining"]):
        with pytest.raises(SystemExit, match="1 of 3 files failed"):
            run("classify", "parts", "--out", "out", *options)
        joined = np.r_[labels("out/w.laz"), labels("out/e.ply")]
        differences.append(np.sum(joined != np.r_[whole[west], whole[~west]]))
    assert differences[1] < differences[0] / 4 and differences[1] < len(cloud) / 2000


@pytest.mark.slow
def test_ranks_share_out_whole_files_and_report_failures_together():
    Path("in/empty.las").touch()
    done = torchrun("classify", "in", "--out", "two")
    assert done.returncode and done.stderr.count("1 of 4 files failed") == 1
    assert done.stdout.count("Labelled:") == 3 and re.search(r"/[12] files", done.stderr)
    Path("in/empty.las").unlink()
    run("classify", "in", "--out", "one")
    for name in results("one"):
        assert np.mean(labels(f"two/{name}") == labels(f"one/{name}")) > 0.999


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone", "gone: no such file"),
        ("in --out in", "is an input"),
        ("in --out in/a.laz", "--out names a folder"),
        ("in --model gone.pt", "there is no checkpoint or model"),
        ("in --model in/a.laz", "not a checkpoint"),
        ("in --device cuda:99", "not available"),
        ("in --columns x,y,z", "--columns has no effect"),
        ("in --decimal ,", "--decimal has no effect"),
        ("in --keep 9 --only-unclassified", "--keep 9 has no effect"),
        ("in/a.laz --keep 300", "uint8 labels cannot hold"),
        ("in --halo 2000000000", "no effect beyond 1024"),
        ("in/a.laz --adjoining", "no effect on one file"),
        ("in --dimension z", "cannot be written to 'z'"),
        ("in --dimension confidence --confidence", "cannot be written to"),
        ("in/a.laz --dimension " + "n" * 40, "LAS cannot hold the attribute"),
        ("bare.ply --keep 9", "no attribute 'classification'"),
    ],
)
def test_mistakes_end_with_their_cause_and_write_nothing(arguments, message):
    io.write_points("bare.ply", io.PointCloud(np.eye(3)))
    with pytest.raises(SystemExit, match=message):
        run("classify", "--out", "out", *arguments.split())
    assert results() == []


@pytest.mark.skipif(os.name != "nt", reason="only Windows has drives")
def test_namesakes_on_two_drives_stay_apart():
    names = names_below_root([Path("C:/north/a.laz"), Path("D:/a.laz")])
    assert [name.as_posix() for name in names.values()] == ["C/north/a.laz", "D/a.laz"]
