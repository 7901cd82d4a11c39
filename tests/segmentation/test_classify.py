"""Which points get which values."""

import laspy
import numpy as np
import pytest

from segmentation.running import LABELLED_BY_VERSION_1, VERSION_1, blank, labels, run, scene
from sparseengine import io, segmentation
from sparseengine.segmentation import _checkpoint, classify


def classified(cloud, *options, name="a.laz"):
    io.write_points(name, cloud)
    run("classify", name, "--out", "out", *options)
    return io.read_points(f"out/{name}")


def test_the_shipped_model_labels_a_scan_and_changes_nothing_else(capsys):
    truth = scene()
    result = classified(blank(truth))
    assert np.mean(result["classification"] == truth["classification"]) > 0.95
    before = io.read_points("a.laz")
    assert result.attributes.keys() == before.attributes.keys()
    for name in before.attributes.keys() - {"classification"}:
        np.testing.assert_array_equal(result[name], before[name])
    np.testing.assert_array_equal(result.xyz, before.xyz)
    said = capsys.readouterr().err
    assert "100%" in said and "warning" not in said and "taken to be in metres" in said
    assert _checkpoint.SHIPPED.stat().st_size <= 4_000_000


def steep(cloud):
    cloud.xyz[:, 2] += 0.5 * (cloud.xyz[:, 0] - cloud.xyz[0, 0])
    return cloud


def with_low_outliers(cloud):
    cloud.xyz[::300, 2] -= np.random.default_rng(0).uniform(3, 20, len(cloud.xyz[::300]))
    return cloud


def bare(cloud):
    return io.PointCloud(cloud.xyz, {"classification": cloud["classification"]})


@pytest.mark.filterwarnings("ignore:.*return numbers")
@pytest.mark.parametrize("change", [steep, with_low_outliers, bare, lambda cloud: cloud[::8]])
def test_the_shipped_model_finds_ground_and_buildings_as_surveys_differ(change):
    scores = segmentation.evaluate(change(scene(103, 60))).iou
    assert scores["ground"] > 0.95 and scores["building"] > 0.88


def test_noise_and_withheld_points_keep_their_codes_and_sway_nothing():
    clean, rng = blank(scene()), np.random.default_rng(0)
    stray = clean[rng.integers(len(clean), size=3000)]
    stray.xyz[:, 2] += rng.uniform(-9, 9, 3000)
    stray.xyz[0] += 50_000
    codes = np.tile([7, 18, 9], 1000).astype(np.uint8)
    names = {n: np.r_[clean[n], stray[n]] for n in clean.attributes}
    names["classification"][len(clean) :] = codes
    names["withheld"] = names["classification"] == 9
    noisy = io.PointCloud(np.r_[clean.xyz, stray.xyz], names)
    result = classify(noisy)["classification"]
    np.testing.assert_array_equal(result, np.r_[classify(clean)["classification"], codes])
    assert set(classify(noisy, include_noise=True)["classification"]) <= {1, 2, 5, 6}


@pytest.mark.parametrize(
    ("options", "kept"),
    [(["--keep", "9,17", "3"], [3, 9, 17]), (["--only-unclassified"], [2, 3, 9, 17])],
)
def test_kept_codes_stay_and_still_give_context(options, kept):
    cloud = scene()
    old = np.resize(np.array([0, 1, 2, 3, 9, 17], np.uint8), len(cloud))
    expected = np.where(np.isin(old, kept), old, classified(cloud)["classification"])
    result = classified(cloud.with_attributes(classification=old), *options, name="b.laz")
    np.testing.assert_array_equal(result["classification"], expected)


def test_another_dimension_leaves_the_classification_alone_and_confidence_tells_errors():
    cloud = scene()
    result = classified(cloud, "--dimension", "Guess", "--confidence")
    np.testing.assert_array_equal(result["classification"], cloud["classification"])
    right, confidence = result["guess"] == cloud["classification"], result["confidence"]
    assert 0.95 < right.mean() < 1 and confidence.min() >= 0.25 and confidence.max() <= 1
    assert confidence[right].mean() > confidence[~right].mean() + 0.1


def test_height_above_ground_is_exact_on_a_slope_and_in_the_units_of_the_file():
    rng = np.random.default_rng(0)
    xy = rng.uniform(0, 120, (9000, 2))
    above = np.where(abs(xy - 60).max(1) < 20, 25.0, 0)
    above[0], xy[0] = -12, (20, 20)
    codes = np.where(above > 0, 6, np.where(above < 0, 7, 2)).astype(np.uint8)
    cloud = io.PointCloud(np.c_[xy, 0.4 * xy[:, 0] + above], {"classification": codes})
    result = classified(cloud, "--height-above-ground", "--only-unclassified", "--units", "ft")
    inner = abs(xy - 60).max(1) < 55
    np.testing.assert_allclose(result["height_above_ground"][inner], above[inner], atol=0.01)


def test_height_above_ground_follows_the_predicted_ground():
    cloud = scene()
    heights, codes = (
        classify(cloud, height_above_ground=True)["height_above_ground"],
        cloud["classification"],
    )
    assert np.percentile(abs(heights[codes == 2]), 95) < 0.15 and np.median(heights[codes == 6]) > 2


@pytest.mark.parametrize(
    "options", [{"tile_size": 48}, {"max_points": 30_000}, {"max_points": 9_000}]
)
@pytest.mark.filterwarnings("ignore:.*thinner sets")
def test_tiles_and_split_tiles_agree_with_the_whole(options):
    cloud = scene(103, 60)
    whole, tiled = (classify(cloud, **o)["classification"] for o in ({"tile_size": 1024}, options))
    assert np.mean(whole == tiled) > (0.998 if "tile_size" in options else 0.96)


def test_thinning_a_tile_is_said():
    with pytest.warns(UserWarning, match="several thinner sets"):
        classify(scene(), max_points=5000)


def test_values_that_mark_missing_coordinates_and_far_strays_spoil_nothing():
    clean = blank(scene())
    cloud = clean[np.r_[: len(clean), 0, 0, 0, 0]]
    cloud.xyz[-4:] += [[0, 0, -3.4e38], [0, 0, 1e10], [3.4e38, 0, 0], [1e11, 0, 0]]
    result = classify(cloud)["classification"]
    np.testing.assert_array_equal(result[:-1], np.r_[classify(clean)["classification"], 0, 0, 0])


def test_codes_are_found_under_the_name_that_cloudcompare_gives_them():
    cloud = scene()
    old = np.resize(np.float32([0, 7, 9]), len(cloud))
    del cloud.attributes["classification"]
    result = classify(cloud.with_attributes(scalar_classification=old), only_unclassified=True)
    np.testing.assert_array_equal(result["classification"][old > 0], old[old > 0])
    assert result["classification"].all()


def test_turns_are_other_views_of_the_same_points():
    cloud = scene()
    one, eight = (classify(cloud, turns=turns, confidence=True) for turns in (1, 8))
    assert np.mean(eight["classification"] == cloud["classification"]) > 0.95
    assert not np.allclose(one["confidence"], eight["confidence"], atol=0.01)


def test_it_runs_on_any_device(device):
    cloud = scene(side=12)
    there = classify(cloud, segmentation.load_model().to(device))["classification"]
    assert np.mean(there == classify(cloud)["classification"]) > 0.995


@pytest.mark.parametrize("count", [0, 1, 2, 5])
@pytest.mark.parametrize("suffix", ["laz", "ply"])
def test_tiny_scans_are_written(count, suffix):
    options = "--height-above-ground", "--confidence", "--preview"
    result = classified(scene()[:count], *options, name=f"a.{suffix}")
    assert (
        len(result) == count and {"confidence", "height_above_ground"} <= result.attributes.keys()
    )


def test_old_point_formats_keep_their_flags():
    cloud, las = scene(), laspy.create(point_format=1, file_version="1.2")
    las.header.offsets = cloud.xyz.min(0)
    las.xyz, las.key_point = cloud.xyz, np.arange(len(cloud)) % 2
    las.write("old.las")
    run("classify", "old.las", "--out", "out")
    result = laspy.read("out/old.las")
    assert result.header.point_format.id == 1 and np.all(result.key_point == las.key_point)
    assert np.mean(result.classification == cloud["classification"]) > 0.9


def test_a_version_1_checkpoint_gives_the_labels_that_it_gave():
    result = classified(blank(io.read_points(LABELLED_BY_VERSION_1)), "--model", VERSION_1)
    # Instruction sets round differently, which may tip a tie.
    assert np.sum(result["classification"] != labels(LABELLED_BY_VERSION_1)) <= 1


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        (lambda c: io.PointCloud(c.xyz * 100, c.attributes), None, "its density"),
        (lambda c: c[np.arange(len(c)).repeat(25)], None, "its density"),
        (lambda c: io.PointCloud(c.xyz / 10, c.attributes), None, "only a few voxels"),
        (bare, None, "has no return numbers"),
        (lambda c: c.with_attributes(intensity=c["intensity"] * 0), VERSION_1, "has no intensity"),
        (lambda c: c.with_attributes(intensity=c["intensity"] * 30), VERSION_1, "another scale"),
    ],
)
def test_input_far_from_the_training_data_gets_a_warning(change, model, message):
    with pytest.warns(UserWarning, match=message):
        classify(change(scene(side=20)), segmentation.load_model(model))


def test_classify_file_writes_what_classify_gives_and_spares_its_source():
    io.write_points("a.laz", scene())
    segmentation.classify_file("a.laz", "out/b.ply")
    np.testing.assert_array_equal(
        labels("out/b.ply"), classify(io.read_points("a.laz"))["classification"]
    )
    with pytest.raises(FileExistsError, match="is an input"):
        segmentation.classify_file("a.laz", "a.laz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 2}, "a list of codes"),
        ({"model": "aerial"}, "must come from load_model"),
        ({"columns": ["x", "y", "z"]}, "has no effect"),
        ({"units": "yards"}, "units"),
    ],
)
def test_bad_arguments_name_their_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        classify(scene(side=12), **options)


def test_keeping_codes_of_an_unlabelled_scan_names_the_option():
    with pytest.raises(ValueError, match=r"--keep needs labels.*no attribute 'classification'"):
        classify(io.PointCloud(scene(side=12).xyz), keep=[9])


def test_a_readers_warning_names_the_commands_flag(capsys):
    np.savetxt("a.txt", scene(side=12).xyz, header="Ost Nord Hoehe", comments="")
    run("info", "a.txt")
    assert "(on the command line, --columns)" in capsys.readouterr().err
