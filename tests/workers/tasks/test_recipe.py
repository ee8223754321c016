"""Training follows the recipe: its augmentation, its loss gains and its unlabelled classes."""

import colorsys

import numpy as np
import pytest
import torch

from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.context import JobContext, WorkerCache, WorkerSetup
from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.jobs import Job
from ghostgraft.workers.recipe import TrainingRecipe
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.tasks.head_outputs import compute_head_outputs
from ghostgraft.workers.tasks.registry import get_task

NO_AUGMENTATION = {"fliplr": 0, "scale": 0, "translate": 0, "hsv_s": 0, "hsv_v": 0, "mosaic": 0}
WIDTH = 96
HEIGHT = 64
BOX = (36, 22, 56, 34)


def draw_batch(channels=3, batch_size=64, **changes):
    """Augment a black image that holds one red box."""
    pixels = np.zeros((1, HEIGHT, WIDTH, channels), np.uint8)
    pixels[0, BOX[1] : BOX[3], BOX[0] : BOX[2], 0] = 153
    images = Images(pixels, [np.float32([BOX])], [np.array([0])])
    recipe = TrainingRecipe(**NO_AUGMENTATION | changes)
    batch = BatchSampler(images, batch_size, detect_device(use_gpu=False), recipe).draw_batch(0, 0, mosaic=True)
    boxes = batch.boxes[batch.label_mask].numpy() * [WIDTH, HEIGHT, WIDTH, HEIGHT]
    return batch, boxes, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("channels", [1, 3])
def test_recipe_without_augmentation_leaves_images_unchanged(channels):
    batch, boxes, original = draw_batch(channels)
    torch.testing.assert_close(batch.images, original.expand(64, -1, -1, -1), atol=1e-4, rtol=0)
    np.testing.assert_allclose(boxes, np.tile(BOX, (64, 1)), atol=1e-4)


@pytest.mark.parametrize(("flip", "axis"), [("fliplr", 3), ("flipud", 2)])
@pytest.mark.parametrize("probability", [0.25, 1])
def test_flips_have_their_probability(flip, axis, probability):
    batch, _, original = draw_batch(**{flip: probability})
    is_flipped = (batch.images - original.flip(axis)).abs().amax(dim=(1, 2, 3)) < 1e-4
    assert is_flipped.float().mean() == pytest.approx(probability, abs=0.12)


@pytest.mark.parametrize(
    "changes", [{"degrees": 180}, {"degrees": 30, "flipud": 0.5, "fliplr": 0.5, "scale": 0.3, "translate": 0.05}]
)
def test_boxes_enclose_their_pixels_tightly(changes):
    batch, boxes, _ = draw_batch(**changes)
    assert len(np.unique(boxes.round(), axis=0)) > 10
    for image, box in zip(batch.images, boxes, strict=True):
        rows, columns = np.nonzero((image[0] - image[1]).numpy() > 0.3)
        np.testing.assert_allclose([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], box, atol=1.5)


@pytest.mark.parametrize(("scale", "expected"), [(0.2, (0.8, 1.2)), ((1.0, 1.5), (1.0, 1.5))])
def test_zoom_spans_its_range(scale, expected):
    _, boxes, _ = draw_batch(scale=scale)
    zooms = (boxes[:, 2] - boxes[:, 0]) / (BOX[2] - BOX[0])
    assert (zooms.min(), zooms.max()) == pytest.approx(expected, abs=0.03)


def test_shift_spans_its_range():
    _, boxes, _ = draw_batch(translate=0.2)
    assert abs(boxes[:, 0] - BOX[0]).max() / WIDTH == pytest.approx(0.2, abs=0.02)


def test_mosaic_is_drawn_only_if_the_recipe_has_it():
    assert len(draw_batch(mosaic=1)[1]) != len(draw_batch(mosaic=0)[1]) == 64


@pytest.mark.parametrize(("setting", "component", "limit"), [("hsv_h", 0, 0.1), ("hsv_v", 2, 0.6 * 0.1)])
def test_colour_changes_span_their_range(setting, component, limit):
    batch, _, _ = draw_batch(**{setting: 0.1})
    values = np.array([colorsys.rgb_to_hsv(*pixel.tolist())[component] for pixel in batch.images[:, :, 28, 46]])
    changes = (values - (0, 1, 0.6)[component] + 0.5) % 1 - 0.5
    assert abs(changes).max() == pytest.approx(limit, rel=0.25)


@pytest.fixture(scope="module", params=["yolov5n", "yolo26n", "yolov5n-classic"])
def model(request):
    torch.manual_seed(0)
    return load_model(request.param).with_classes(("crack", "chip")).model.train()


def test_loss_is_linear_in_the_gains(model):
    batch, _, _ = draw_batch(batch_size=4)
    heads = compute_head_outputs(model, batch.images)

    def compute_loss(**gains):
        recipe = TrainingRecipe(**dict.fromkeys(("box", "cls", "dfl", "obj"), 0) | gains)
        return get_task(model).create_label_loss(model, recipe)(heads, batch).item()

    third_gain = "dfl" if "objects" not in heads[0] else "obj"
    terms = [compute_loss(**{name: 1}) for name in ("box", "cls", third_gain)]
    assert min(terms) > 0
    assert compute_loss(**{"box": 2, "cls": 3, third_gain: 4}) == pytest.approx(np.dot(terms, [2, 3, 4]), rel=1e-4)


@pytest.mark.parametrize("unlabelled", [(), (1,)])
def test_unlabelled_class_gets_no_gradient(model, unlabelled):
    batch, _, _ = draw_batch(batch_size=4)
    heads = compute_head_outputs(model, batch.images)
    loss = get_task(model).create_label_loss(model, TrainingRecipe(unlabelled_classes=unlabelled))(heads, batch)
    [gradient] = torch.autograd.grad(loss, heads[0]["scores"])
    assert gradient.ne(0).any(dim=(0, 2)).tolist() == [True, not unlabelled]


def test_model_with_another_kind_of_head_keeps_its_default_gains(splits):
    specs = [load_model(name).spec for name in ("yolov5n-classic", "yolov8n")]
    recipe = TrainingRecipe(fliplr=0, box=0.05, cls=0.3)
    setup = WorkerSetup(specs[0], splits, 16, 0, 1, use_gpu=False, other_model_specs=(specs[1],), recipe=recipe)
    device = detect_device(use_gpu=False)
    cache = WorkerCache(setup, device)
    jobs = [Job(name="job", plan=Plan(), model_index=index) for index in (0, 1)]
    recipes = [JobContext(job, [], setup, device, cache).sampler.recipe for job in jobs]
    assert recipes == [recipe, TrainingRecipe(fliplr=0)]
