from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from faster_coco_eval import COCO, COCOeval_faster

from ghostgraft.workers.data.core.dataset import IgnoredBoxes
from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.detector import Detector
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.jobs import DEFAULT_MAX_DETECTIONS
from ghostgraft.workers.tasks.accuracy_comparison import compare_accuracy
from ghostgraft.workers.tasks.detection import DetectionTask
from ghostgraft.workers.tasks.metrics import Matches, match_detections

# Both follow COCO's matching and its 101 recall points. They differ only by rounding in the last digits of a sum.
TOLERANCE = 1e-6


def compute_coco_map(detections, truth, class_count):
    def create_annotation(image, box, label):
        x1, y1, x2, y2 = map(float, box)
        return {"image_id": image, "category_id": int(label), "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1.0}

    objects = [
        create_annotation(i, *label)
        for i in range(len(truth))
        for label in zip(truth.boxes[i], truth.classes[i], strict=True)
    ]
    objects += [
        create_annotation(image, *box) | {"iscrowd": 1}
        for image, ignored in enumerate(truth.ignored)
        for box in zip(ignored.boxes, ignored.classes, strict=True)
    ]
    labels = COCO(
        {
            "images": [{"id": image} for image in range(len(truth))],
            "categories": [{"id": label} for label in range(class_count)],
            "annotations": [{"id": index, "iscrowd": 0, **fields} for index, fields in enumerate(objects, 1)],
        }
    )
    results = [
        create_annotation(image, row[:4], row[5]) | {"score": float(row[4])}
        for image, rows in enumerate(detections)
        for row in rows
    ]
    evaluator = COCOeval_faster(labels, labels.loadRes(results), "bbox")
    evaluator.params.maxDets = [DEFAULT_MAX_DETECTIONS]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = np.ma.masked_equal(evaluator.eval["precision"][..., 0, 0], -1)
    return precision[0].mean(), precision.mean()


def generate_scenes(seed, jitter=3.0, image_count=30):
    """Return detections and labels. Objects overlap, and are detected inexactly, twice, as another class or never.

    Class 3 has no objects.
    """
    random = np.random.default_rng(seed)
    noise = np.random.default_rng([seed, 1])
    boxes = []
    classes = []
    detections = []
    for count in random.integers(0, 9, image_count):
        corner = random.uniform(0, 30, (count, 2))
        boxes.append(np.hstack([corner, corner + random.uniform(25, 40, (count, 2))]).astype(np.float32))
        classes.append(random.integers(0, 3, count))
        detected = random.integers(0, count or 1, 2 * count)
        labels = np.where(
            random.random(len(detected)) < 0.2, random.integers(0, 4, len(detected)), classes[-1][detected]
        )
        noisy_boxes = boxes[-1][detected] + jitter * noise.uniform(-1, 1, (len(detected), 4))
        detections.append(
            np.column_stack([noisy_boxes, -np.sort(-random.random(len(detected))), labels]).astype(np.float32)
        )
    return detections, Images(np.zeros((image_count, 1, 1, 3)), boxes, classes)


@pytest.mark.parametrize("seed", range(8))
def test_map_agrees_with_faster_coco_eval_on_overlapping_objects(seed):
    detections, truth = generate_scenes(seed, jitter=1 + seed)
    assert match_detections(detections, truth, 4).compute_map() == pytest.approx(
        compute_coco_map(detections, truth, 4), abs=TOLERANCE
    )


@pytest.mark.parametrize("seed", range(8))
def test_map_agrees_with_faster_coco_eval_on_crowd_boxes(seed):
    detections, truth = generate_scenes(seed, jitter=1 + seed)
    _, regions = generate_scenes(seed + 100)
    ignored = [
        IgnoredBoxes(boxes[:2], classes[:2], np.ones(len(boxes[:2]), bool))
        for boxes, classes in zip(regions.boxes, regions.classes, strict=True)
    ]
    with_crowds = replace(truth, ignored=ignored)
    actual = Matches.from_bytes(match_detections(detections, with_crowds, 4).to_bytes()).compute_map()
    assert actual == pytest.approx(compute_coco_map(detections, with_crowds, 4), abs=TOLERANCE)
    assert actual[1] > match_detections(detections, truth, 4).compute_map()[1] + 100 * TOLERANCE
    part = slice(1, None, 2)
    expected = compute_coco_map(detections[part], with_crowds.select(part), 4)
    assert match_detections(detections[part], with_crowds.select(part), 4).compute_map() == pytest.approx(
        expected, abs=TOLERANCE
    )


def test_matches_of_release_0_3_2_load_with_nothing_ignored():
    hits = np.tile([[False], [True]], 10)
    arrays = {"images": np.zeros(2, int), "classes": np.zeros(2, int), "hits": hits, "objects": np.array([[1]])}
    matches = Matches.from_bytes(safetensors.numpy.save(arrays))
    assert (matches.compute_map(), matches.compute_precision_recall()[0]) == ((0.5, 0.5), 0.5)
    ignoring = replace(matches, ignored=~hits)
    assert (ignoring.compute_map(), ignoring.compute_precision_recall()[0]) == ((1, 1), 1)


def test_map_agrees_with_faster_coco_eval_on_a_trained_model(teacher, splits):
    detections = Detector(teacher, TorchRuntime(detect_device(use_gpu=False))).detect_objects(splits.val.pixels[:])
    actual = match_detections(detections, splits.val, 4).compute_map()
    assert actual[0] > 0.8
    assert actual == pytest.approx(compute_coco_map(detections, splits.val, 4), abs=TOLERANCE)


def test_no_detections_score_zero():
    _, truth = generate_scenes(0)
    assert match_detections([np.empty((0, 6))] * len(truth), truth, 4).compute_map() == (0, 0)


def test_weighting_images_equals_repeating_them():
    detections, truth = generate_scenes(1)
    weights = np.random.default_rng(0).integers(0, 3, len(truth))
    indices = np.repeat(np.arange(len(truth)), weights)
    repeated = Images(truth.pixels[indices], [truth.boxes[i] for i in indices], [truth.classes[i] for i in indices])
    expected = match_detections([detections[i] for i in indices], repeated, 4).compute_map()
    assert Matches.from_bytes(match_detections(detections, truth, 4).to_bytes()).compute_map(weights) == pytest.approx(
        expected
    )


def test_interval_is_paired_and_narrows_with_more_images():
    def compute_interval_width(image_count):
        tight, loose = (match_detections(*generate_scenes(2, jitter, image_count), 4) for jitter in (2.0, 4.0))
        assert compare_accuracy(tight, tight, 0.25, seed=0, resample_count=20).map50_95.interval == (0, 0)
        low, high = compare_accuracy(tight, loose, 0.25, seed=0).map50_95.interval
        assert low < loose.compute_map()[1] - tight.compute_map()[1] < high < 0
        return high - low

    assert compute_interval_width(320) < compute_interval_width(20) / 2


def test_precision_and_recall_are_those_of_the_best_mean_f1():
    """After four detections, class 0 has 2 true positives in 3 for 2 objects, and class 2 has 1 in 1 for 4."""
    classes = np.array([0, 2, 0, 0, 1, 2, 0])
    hits = np.array([1, 1, 0, 1, 0, 0, 0], bool)
    matches = Matches(np.zeros(7, int), classes, np.tile(hits[:, None], 10), np.array([[2, 0, 4]]))
    assert np.nanmean(matches.compute_precision_recall(), axis=1) == pytest.approx(((2 / 3 + 1) / 2, (1 + 1 / 4) / 2))
    no_detections = Matches(np.zeros(0, int), np.zeros(0, int), np.zeros((0, 10), bool), np.array([[2]]))
    assert np.nansum(no_detections.compute_precision_recall()) == 0


@pytest.mark.parametrize(("confidence", "classes"), [(None, [1, 0]), (0.25, [1]), (0.7, [])])
def test_box_has_several_classes_in_evaluation_and_one_in_prediction(confidence, classes):
    [rows] = DetectionTask().decode_outputs(torch.tensor([10, 10, 4, 4, 0.3, 0.6]).view(1, 6, 1), (32, 32), confidence)
    assert rows[:, 5].tolist() == classes
