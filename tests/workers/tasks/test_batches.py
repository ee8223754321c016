import numpy as np
import pytest
import torch

from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.tasks.batches import BatchSampler


@pytest.fixture
def sampler():
    """Draws from wide black images, each with one patch whose colour channel is its class."""
    random = np.random.default_rng(0)
    pixels = np.zeros((12, 64, 96, 3), np.uint8)
    classes = np.arange(12) % 3
    corners = random.integers(4, [60, 36], (12, 2))
    for image, (x, y), label in zip(pixels, corners, classes, strict=True):
        image[y : y + 20, x : x + 30, label] = 255
    boxes = np.hstack([corners, corners + np.array([30, 20])]).astype(np.float32)
    return BatchSampler(Images(pixels, list(boxes[:, None]), list(classes[:, None])), 8, detect_device())


@pytest.mark.parametrize("mosaic", [False, True])
def test_boxes_follow_their_pixels(sampler, mosaic):
    box_count = 0
    for step in range(10):
        batch = sampler.draw_batch(0, step, mosaic=mosaic)
        columns = (batch.image_indices, batch.boxes, batch.classes)
        for image_index, box, label in zip(
            *(column[batch.label_mask].cpu().numpy() for column in columns), strict=True
        ):
            image = batch.images[image_index].cpu()
            is_patch = image[label] - image.mean(dim=0) > 0.03
            x1, y1, x2, y2 = (box * [96, 64, 96, 64]).round().astype(int)
            assert is_patch[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].all()
            surroundings = is_patch[max(y1 - 3, 0) : y2 + 3, max(x1 - 3, 0) : x2 + 3]
            assert surroundings.sum() <= (x2 - x1 + 3) * (y2 - y1 + 3)
            box_count += 1
    assert box_count > 60


def test_batch_depends_only_on_seed_and_step(sampler):
    def draw_images(seed, step):
        return sampler.draw_batch(seed, step, mosaic=True).images

    first = draw_images(seed=0, step=5)
    assert not torch.equal(first, draw_images(seed=0, step=6))
    assert not torch.equal(first, draw_images(seed=1, step=5))
    assert torch.equal(first, draw_images(seed=0, step=5))


@pytest.mark.parametrize(("max_pixels", "expected_size"), [(1, 1), (5 * 64 * 64 - 1, 4), (10**9, 16)])
def test_pixel_limit_reduces_the_batch_size_of_a_copy(splits, max_pixels, expected_size):
    sampler = BatchSampler(splits.train, 16, detect_device(use_gpu=False))
    assert len(sampler.limit_pixels(max_pixels).draw_batch(0, 0, mosaic=True).images) == expected_size
    assert sampler.batch_size == 16


@pytest.mark.parametrize("box_count", [0, 4, 5, 37, 1000])
def test_padding_keeps_every_label_and_adds_at_most_half(box_count):
    boxes = np.tile(np.float32([8, 8, 24, 24]), (box_count, 1))
    images = Images(np.zeros((1, 32, 32, 3), np.uint8), [boxes], [np.zeros(box_count, int)])
    batch = BatchSampler(images, 8, detect_device()).draw_batch(0, 0, mosaic=False)
    assert batch.label_mask.sum() == 8 * box_count
    assert len(batch.boxes) <= max(1.5 * 8 * box_count, 32)
