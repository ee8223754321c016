"""Public data sets, as their authors saved them. They are not part of the repository."""

from pathlib import Path

import numpy as np
import pytest

from ghostgraft.errors import InputError
from ghostgraft.workers.data import read_dataset

DATA = Path(__file__).resolve().parents[3].parent / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not in ../shared/data")


@pytest.mark.parametrize(
    ("name", "images", "boxes", "classes", "note"),
    [
        ("neu-det/data.yaml", [1440, 180, 180], 4186, 6, "Boxes that repeat another, skipped: 3"),
        ("bccd", [205, 87, 72], 4886, 3, "Boxes with no area inside their image, skipped: 2"),
        ("marks-roboflow-yolo", [49, 11, 11], 95, 1, "the training images were divided"),
        ("marks-roboflow-coco", [49, 11, 11], 95, 1, "Dummy categories with no boxes, dropped: 1"),
        ("ball-screw-labelme", [56, 12, 12], 128, 1, "Images with no label file, taken as background: 11"),
    ],
)
def test_image_box_and_class_counts(name, images, boxes, classes, note):
    dataset = read_dataset(DATA / name)
    splits = (dataset.train, dataset.val, dataset.test)
    assert [len(split) for split in splits] == images
    assert sum(len(sample.boxes) for split in splits for sample in split) == boxes
    assert len(dataset.classes) == classes
    assert note in " ".join(dataset.notes)


def test_both_exports_of_the_marks_give_the_same_boxes_and_splits():
    yolo, coco = (read_dataset(DATA / f"marks-roboflow-{name}") for name in ("yolo", "coco"))
    assert yolo.classes == coco.classes
    for yolo_sample, coco_sample in zip(yolo.samples, coco.samples, strict=True):
        assert yolo_sample.digest == coco_sample.digest
        np.testing.assert_allclose(
            yolo_sample.boxes, coco_sample.boxes, atol=1 / 480
        )  # the COCO export rounds corners to pixels


def test_photos_with_no_labels_are_rejected():
    with pytest.raises(InputError, match="it holds images, but no labels"):
        read_dataset(DATA / "o-rings")
