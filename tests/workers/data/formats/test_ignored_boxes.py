"""VOC `difficult`, COCO `iscrowd` and LabelMe `group_id`, from the label file to the score."""

import json
import shutil

import numpy as np
import pytest

from ghostgraft import InputError
from ghostgraft.api.data import prepare_data
from ghostgraft.workers import ring
from ghostgraft.workers.data import apply_preprocessing, read_dataset
from ghostgraft.workers.data.pixel_store import load_splits
from ghostgraft.workers.tasks.metrics import match_detections
from ghostgraft.workers.uploads.bundle import open_dataset, write_bundle

IMAGES = {f"set/{index}.png": index for index in range(3)}
OBJECT = [2, 2, 12, 12]
IGNORED = [20, 0, 40, 20]
INSIDE_IGNORED = [22, 2, 26, 6]
NOTE_OF_RELEASE_0_3_2 = (
    "With no validation or test split, the training images were divided: 1 to train, 1 to validate and 1 to test. "
    "A model that was already trained on this folder has seen them all."
)


def make_voc():
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    item = "<object><name>a</name><difficult>{}</difficult>{}</object>"
    xml = f"<annotation>{item.format(1, box.format(*IGNORED))}{item.format(0, box.format(*OBJECT))}</annotation>"
    return IMAGES | {f"set/{index}.xml": xml for index in range(3)}


def make_coco(crowd_category=1):
    annotations = [
        {"image_id": index, "category_id": category, "bbox": box, "iscrowd": is_crowd}
        for index in range(3)
        for category, box, is_crowd in ((1, [2, 2, 10, 10], 0), (crowd_category, [20, 0, 20, 20], 1))
    ]
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(3)]
    categories = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
    return IMAGES | {"set/a.json": json.dumps({"images": images, "annotations": annotations, "categories": categories})}


@pytest.mark.parametrize(
    ("files", "boxes", "expected_map"),
    [
        (make_voc(), [OBJECT], 1),
        (make_voc(), [IGNORED, IGNORED, OBJECT], 1),
        (make_voc(), [IGNORED], 0),
        (make_voc(), [INSIDE_IGNORED, OBJECT], 0.5),
        (make_coco(), [INSIDE_IGNORED, INSIDE_IGNORED, OBJECT], 1),
        (make_coco(crowd_category=2), [INSIDE_IGNORED, OBJECT], 0.5),
    ],
)
def test_detection_on_an_ignored_box_does_not_count(write_files, files, boxes, expected_map):
    splits = load_splits(read_dataset(write_files(files)), 40, 8)
    top_padding = np.array([0, 2, 0, 2])
    np.testing.assert_allclose(splits.train.boxes[0], [OBJECT + top_padding], atol=1e-5)
    detections = np.array([[*(box + top_padding), 1 / rank, 0] for rank, box in enumerate(boxes, 1)])
    assert match_detections([detections], splits.val, 2).compute_map() == pytest.approx((expected_map, expected_map))


def test_ignored_boxes_count_in_the_fingerprint(write_files):
    assert read_dataset(write_files(make_coco(1))).fingerprint != read_dataset(write_files(make_coco(2))).fingerprint


def test_class_mapping_renumbers_and_drops_boxes(write_files):
    dataset = read_dataset(write_files(make_coco(crowd_category=2)))
    mapped = dataset.map_classes(["b", "x", "a"], {"a": 2, "b": 0})
    assert (mapped.classes, mapped.fingerprint) == (("b", "x", "a"), dataset.fingerprint)
    assert (mapped.val[0].classes.tolist(), mapped.val[0].ignored.classes.tolist()) == ([2], [0])
    assert not dataset.map_classes(["a"], {"a": 0, "b": None}).val[0].ignored
    with pytest.raises(InputError, match="train split has no box of the classes that the model detects: b"):
        dataset.map_classes(["b"], {"a": None, "b": 0})


@pytest.mark.parametrize(("crop", "expected"), [((0, 0, 25, 20), [[0.8, 0, 1, 1]]), ((0, 0, 16, 20), [])])
def test_ring_crop_clips_ignored_boxes(write_files, tmp_path, monkeypatch, crop, expected):
    monkeypatch.setenv("GHOSTGRAFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ring, "find_ring", lambda pixels: ring.Crop(*crop))
    sample = apply_preprocessing(read_dataset(write_files(make_coco()) / "set"), "ring").val[0]
    assert sample.crop == crop
    np.testing.assert_allclose(sample.ignored.boxes, np.reshape(expected, (-1, 4)))


def test_bundle_keeps_ignored_boxes_and_reads_the_earlier_format(write_files, tmp_path):
    dataset = read_dataset(write_files(make_coco(crowd_category=2)))
    bundle = tmp_path / "store" / "named" / "a.bundle"
    bundle.parent.mkdir(parents=True)
    write_bundle(dataset, bundle)
    shutil.rmtree(tmp_path / "set")
    uploaded = open_dataset(bundle)
    ignored = uploaded.test[0].ignored
    assert (ignored.boxes.tolist(), ignored.classes.tolist(), ignored.is_crowd.tolist()) == (
        [[0.5, 0, 1, 1]],
        [1],
        [True],
    )
    assert not uploaded.has_held_out_split

    header, *images = (
        {key: value for key, value in json.loads(line).items() if key not in ("ignored", "has_held_out_split")}
        for line in bundle.read_text().splitlines()
    )
    for notes, expected in (([NOTE_OF_RELEASE_0_3_2], False), ([], True)):
        bundle.write_text("\n".join(map(json.dumps, [header | {"notes": notes}, *images])))
        assert (open_dataset(bundle).has_held_out_split, len(open_dataset(bundle).test[0].ignored)) == (expected, 0)


def test_prepare_omits_ignored_boxes_with_a_note(write_files, tmp_path):
    report = prepare_data(write_files(make_voc()) / "set", tmp_path / "copy")
    assert (report.boxes, report.ignored_boxes) == (3, 3)
    assert "left out of the copy: 3" in report.notes[-1]
    assert [len(sample.boxes) for sample in read_dataset(tmp_path / "copy").samples] == [1, 1, 1]


def test_labelme_shapes_with_one_label_and_group_id_are_one_object(write_files):
    groups = [("a", 0), ("a", 0), ("b", 0), ("a", 1), ("a", None), ("a", None)]
    shapes = [
        {"label": label, "group_id": group_id, "points": [[5 * index, 0], [5 * index + 4, 10]]}
        for index, (label, group_id) in enumerate(groups)
    ]
    labels = {f"set/{index}.json": json.dumps({"shapes": shapes}) for index in range(3)}
    sample = read_dataset(write_files(IMAGES | labels)).train[0]
    assert (sample.boxes[:, ::2] * 40).round().tolist() == [[0, 9], [10, 14], [15, 19], [20, 24], [25, 29]]
    assert sample.classes.tolist() == [0, 1, 0, 0, 0]
