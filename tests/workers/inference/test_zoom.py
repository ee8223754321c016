import numpy as np
import pytest

from ghostgraft.workers.data.core.dataset import IgnoredBoxes
from ghostgraft.workers.data.pixel_store import PADDING, Images
from ghostgraft.workers.inference.zoom import zoom_labels, zoom_pixels
from ghostgraft.workers.tasks.metrics import match_detections


def create_images(boxes, channels=3, ignored=()):
    pixels = np.zeros((1, 60, 120, channels), np.uint8)
    for left, top, right, bottom in boxes:
        pixels[0, top:bottom, left:right] = 255
    return Images(pixels, [np.array(boxes, np.float32).reshape(-1, 4)], [np.zeros(len(boxes), int)], ignored)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("zoom", [2 / 3, 1, 1.5])
def test_labels_follow_the_pixels(zoom, channels):
    images = create_images([[30, 12, 48, 36]], channels)
    pixels = zoom_pixels(images.pixels, zoom)
    rows, columns = np.nonzero(pixels[0, ..., 0] > 127)
    assert pixels.shape == images.pixels.shape
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert zoom_labels(images, zoom).boxes[0][0] == pytest.approx(expected, abs=0.01)
    assert (pixels[0, 0, 0] == (PADDING if zoom < 1 else 0)).all()


def test_cut_object_is_clipped_ignored_or_dropped_by_its_visible_share():
    truth = zoom_labels(create_images([[16, 20, 36, 30], [96, 20, 116, 30], [0, 0, 10, 8]]), 1.5)
    assert truth.boxes[0].tolist() == [[0, 15, 24, 30]]
    assert truth.ignored[0].boxes.tolist() == [[114, 15, 120, 30]]
    for detections in ([[0, 15, 24, 30, 0.5, 0]], [[115, 16, 120, 25, 0.9, 0], [0, 15, 24, 30, 0.5, 0]]):
        assert match_detections([np.array(detections)], truth, 1).compute_map() == (1, 1)


def test_ignored_boxes_are_zoomed_in_an_image_without_objects():
    ignored = IgnoredBoxes(np.array([[50, 20, 70, 40]], np.float32), np.array([0]), np.array([False]))
    [zoomed] = zoom_labels(create_images([], ignored=[ignored]), 1.5).ignored
    assert (zoomed.boxes.tolist(), zoomed.is_crowd.tolist()) == ([[45, 15, 75, 45]], [False])
