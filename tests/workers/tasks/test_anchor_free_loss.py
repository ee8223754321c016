"""The static loss of anchor-free heads, against ultralytics' own."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ghostgraft.workers.recipe import DEFAULT_RECIPE
from ghostgraft.workers.tasks import assignment
from ghostgraft.workers.tasks.anchor_free_loss import AnchorFreeLoss
from ghostgraft.workers.tasks.batches import Batch

# isort: split
import ghostgraft.search_spaces.ultralytics_imports  # noqa: F401

# isort: split
from ultralytics.utils import DEFAULT_CFG
from ultralytics.utils.loss import E2ELoss, v8DetectionLoss
from ultralytics.utils.ops import xyxy2xywh

HEIGHT = 128
WIDTH = 320
CLASS_COUNT = 3
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def create_batch(label_counts, padding_count, device):
    """Boxes of log-uniform sides, so that some are thinner than a cell and some span the image."""
    image_indices = torch.arange(len(label_counts)).repeat_interleave(torch.tensor(label_counts))
    sizes = 0.02 ** torch.rand(len(image_indices), 2)
    starts = torch.rand_like(sizes) * (1 - sizes)
    columns = (image_indices, torch.cat([starts, starts + sizes], 1), torch.randint(CLASS_COUNT, image_indices.shape))
    padded = [torch.cat([column, column.new_zeros(padding_count, *column.shape[1:])]).to(device) for column in columns]
    return Batch(torch.empty(len(label_counts), 0, HEIGHT, WIDTH, device=device), *padded)


def create_outputs(batch, strides, bin_count):
    image_count = len(batch.images)
    features = [batch.images[..., ::stride, ::stride] for stride in strides]
    prediction_count = sum(level.shape[2] * level.shape[3] for level in features)
    boxes = torch.randn(image_count, 4, bin_count, prediction_count)
    boxes = boxes.exp() if bin_count == 1 else 2 * boxes - torch.arange(bin_count)[:, None] / 2
    scores = torch.randn(image_count, CLASS_COUNT, prediction_count) - 2
    logits = {"boxes": boxes.flatten(1, 2), "scores": scores}
    return {name: value.to(batch.images.device).requires_grad_() for name, value in logits.items()} | {
        "feats": features
    }


def compute_stock_loss(heads, batch, strides, bin_count):
    model = nn.Linear(1, 1, device=batch.images.device)
    model.args = DEFAULT_CFG
    model.model = [SimpleNamespace(stride=torch.tensor(strides).float(), nc=CLASS_COUNT, reg_max=bin_count)]
    mask = batch.label_mask
    columns = {"batch_idx": batch.image_indices, "cls": batch.classes, "bboxes": xyxy2xywh(batch.boxes)}
    labels = {name: column[mask].float() for name, column in columns.items()}
    if len(heads) == 1:
        losses, _ = v8DetectionLoss(model)(heads[0], labels)
    else:
        losses, _ = E2ELoss(model)({"one2many": heads[0], "one2one": heads[1]}, labels)
    return losses.sum() / len(batch.images)


def assert_equal_to_stock(batch, strides, bin_count, head_count):
    heads = [create_outputs(batch, strides, bin_count) for _ in range(head_count)]
    leaves = [head[name] for head in heads for name in ("boxes", "scores")]
    actual = AnchorFreeLoss(strides, DEFAULT_RECIPE).compute_total(heads, batch)
    expected = compute_stock_loss(heads, batch, strides, bin_count)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(loss, leaves) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("head_count", [1, 2])
@pytest.mark.parametrize("bin_count", [1, 4, 16])
@pytest.mark.parametrize("strides", [[8], [32], [16, 32], [8, 16, 32]], ids=str)
def test_loss_and_gradients_equal_the_stock_ones(strides, bin_count, head_count, device):
    torch.manual_seed(0)
    assert_equal_to_stock(create_batch([14, 0, 1, 30], 19, device), strides, bin_count, head_count)


@pytest.mark.parametrize("label_counts", [[0, 0], [2, 600]], ids=["empty", "dense"])
def test_empty_and_dense_batches_equal_the_stock_loss(label_counts):
    torch.manual_seed(0)
    assert_equal_to_stock(create_batch(label_counts, 32, "cpu"), [8, 16, 32], 16, head_count=2)


def test_loss_does_not_depend_on_the_chunk_size(monkeypatch):
    torch.manual_seed(0)
    batch = create_batch([20, 9], 3, "cpu")
    heads = [create_outputs(batch, [8, 16], 16)]
    loss = AnchorFreeLoss([8, 16], DEFAULT_RECIPE)
    expected = loss.compute_total(heads, batch)
    monkeypatch.setattr(assignment, "_CPU_CHUNK_PAIRS", 1)
    torch.testing.assert_close(loss.compute_total(heads, batch), expected)
