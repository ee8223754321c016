"""Ring preprocessing, comparisons, predictions and the presets, as a user runs them."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
from helpers import TINY_YAML
from in_process import invoke_cli, replace_ray
from PIL import Image

from ghostgraft import InputError, Watcher, export, predict, resume, show
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.data import read_dataset, write_rings
from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.tasks.metrics import match_detections

CPU_FLAGS = ["--imgsz", 64, "--gpus-per-trial", 0]
PRESET_OVERRIDES = ["--model", "yolov5n-classic", "--epochs", 1, *CPU_FLAGS]


@pytest.fixture(scope="module")
def comparison(rings, tmp_path_factory):
    """A finished `ghostgraft compare` from random weights, with ring preprocessing. test_released_runs.py uses Ray."""
    run = tmp_path_factory.mktemp("comparison") / "run"
    model_flags = ["--model", TINY_YAML, "--plan", "3=ghost", "--seeds", 1, "--epochs", 40, "--batch", 8]
    with replace_ray():
        result = invoke_cli("compare", "--data", rings, *model_flags, "--preprocess", "ring", *CPU_FLAGS, "--out", run)
    return SimpleNamespace(run=run, stdout=result.stdout)


@pytest.fixture(scope="module")
def photos(rings, tmp_path_factory):
    """The test images at three times the size, off centre on a larger canvas, and their transformed labels."""
    directory = tmp_path_factory.mktemp("photos")
    samples = read_dataset(rings).test
    for index, sample in enumerate(samples):
        ring = Image.open(sample.path).resize((192, 192))
        canvas = Image.new("RGB", (480, 300), ring.getpixel((0, 0)))
        canvas.paste(ring, (250, 40))
        canvas.save(directory / f"{index:02}.png")
    boxes = [192 * sample.boxes + [250, 40, 250, 40] for sample in samples]
    labels = Images(np.empty(len(samples)), boxes, [sample.classes for sample in samples])
    return SimpleNamespace(directory=directory, labels=labels)


@pytest.fixture(scope="module")
def small_rings(tmp_path_factory):
    """One batch of training images, for tests that check no accuracy."""
    return write_rings(tmp_path_factory.mktemp("small_rings"), train=16, val=8, test=8, size=64, seed=0)


def test_a_comparison_writes_its_table_in_every_format(comparison):
    summary = show(comparison.run)
    baseline, ghost = summary.comparison.rows
    assert min(baseline.map50.mean, ghost.map50.mean, baseline.recall.mean) > 0.4
    assert baseline.precision.mean > 0.25
    assert ghost.params < baseline.params
    assert ghost.gflops < baseline.gflops
    assert baseline.fps.mean > 1
    assert ghost.file_bytes == (comparison.run / "models" / "b.pt").stat().st_size
    assert f"{100 * ghost.map50.mean:.1f}" in comparison.stdout
    assert "b: tiny.yaml with ghost at 3" in comparison.stdout
    assert "| b | tiny.yaml with ghost at 3 |" in (comparison.run / "comparison.md").read_text()
    assert pandas.read_csv(comparison.run / "comparison.csv").map50[1] == pytest.approx(ghost.map50.mean)
    assert resume(comparison.run) == summary


def test_an_exported_model_records_its_ring_preprocessing(comparison, tmp_path):
    exported = load_model(str(export(comparison.run, tmp_path / "b.pt", plan="3=ghost")))
    assert exported.preprocess == "ring"
    parameter_count = sum(parameter.numel() for parameter in exported.model.parameters())
    assert parameter_count == show(comparison.run).comparison.rows[1].params


def test_predicted_boxes_match_the_labels_of_the_original_photos(comparison, photos, tmp_path):
    predictions = predict(
        comparison.run, photos.directory, tmp_path / "out", confidence=0.001, row="a", watcher=Watcher()
    )
    detections = [
        np.array([[*box.xyxy, box.confidence, box.class_id] for box in image.boxes]) for image in predictions.images
    ]
    test_map50 = show(comparison.run).comparison.rows[0].map50.mean
    assert match_detections(detections, photos.labels, 4).compute_map()[0] > 0.7 * test_map50
    assert all(image.ring[0] > 230 for image in predictions.images)


def test_predict_draws_on_the_original_and_reports_problem_images(comparison, photos, tmp_path):
    input_directory = tmp_path / "input" / "nested"
    input_directory.mkdir(parents=True)
    shutil.copy(photos.directory / "00.png", input_directory)
    Image.new("L", (50, 90), 200).save(input_directory / "blank.bmp")
    (input_directory / "broken.jpg").write_bytes(b"not an image")
    output_directory = tmp_path / "out"
    flags = ["--out", output_directory, "--confidence", 0.1]
    stdout = invoke_cli("predict", comparison.run, input_directory.parent, *flags).stdout
    assert "blank.bmp: no ring was found" in stdout
    assert "broken.jpg: not a readable image" in stdout
    ring, blank = json.loads((output_directory / "predictions.json").read_text())["images"]
    assert (ring["picture"], blank["picture"], blank["ring"]) == ("nested/00.png", "nested/blank.bmp.png", None)
    annotated = np.asarray(Image.open(output_directory / ring["picture"]))
    is_changed = annotated != np.asarray(Image.open(input_directory / "00.png"))
    assert 0 < is_changed.mean() < 0.15
    assert not is_changed[:, :200].any()


def test_predict_rejects_invalid_input_and_writes_nothing(comparison, photos, tmp_path):
    new_directory = tmp_path / "out"
    for images, output_directory, options, expected_message in [
        (photos.directory, photos.directory / "out", {}, "never written to"),
        (photos.directory / "00.png", photos.directory, {}, "not an empty directory"),
        (tmp_path / "missing", new_directory, {}, "no such file"),
        (comparison.run / "weights", new_directory, {}, "holds no images"),
        (comparison.run / "run.json", new_directory, {}, "not a readable image"),
        (photos.directory, new_directory, {"row": "z"}, r"rows are: a \(tiny.yaml\), b \(3=ghost\)"),
        (photos.directory, new_directory, {"confidence": 25}, "at most 1"),
    ]:
        with pytest.raises(InputError, match=expected_message):
            predict(comparison.run, images, output_directory, watcher=Watcher(), **options)
    assert not new_directory.exists()
    assert not (photos.directory / "out").exists()


def test_the_rubber_ring_preset_runs_at_a_small_scale(without_ray, small_rings, tmp_path):
    space_file = tmp_path / "space.yaml"
    space_file.write_text("sites: {7: ghost}")
    flags = ["--data", small_rings, *PRESET_OVERRIDES, "--space", space_file, "--out", tmp_path / "run", "--json"]
    result = invoke_cli("search", "--preset", "rubber-ring", "--min-baseline-map50", 0, "--precision", "fp32", *flags)
    progress = result.stderr
    assert progress.index("Estimated cost: up to") < progress.index("Estimated time") < progress.index("Baseline:")
    summary = json.loads(result.stdout)
    assert (summary["preprocess"], summary["rounds"][0]["plan"]) == ("ring", "7=ghost")


def test_the_gd_yolo_preset_runs_at_a_small_scale(without_ray, small_rings, tmp_path):
    flags = ["--data", small_rings, *PRESET_OVERRIDES, "--seeds", 1, "--out", tmp_path / "run", "--json"]
    result = invoke_cli("search", "--preset", "gd-yolo", *flags)
    assert "Estimated cost: 3 trainings" in result.stderr
    baseline, ghostv2, ghostv2_and_dcn = (row["params"] for row in json.loads(result.stdout)["comparison"]["rows"])
    assert ghostv2 < ghostv2_and_dcn < baseline
