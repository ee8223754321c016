import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import batched_nms, box_convert

from ghostgraft.workers.tasks import suppression
from ghostgraft.workers.tasks.detection import DetectionTask
from ghostgraft.workers.tasks.suppression import copy_candidates_to_host, suppress_batch, suppress_image


class OperatorCounter(TorchDispatchMode):
    operator_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operator_count += 1
        return operator(*args, **kwargs or {})


def generate_outputs(seed, image_count=4, prediction_count=200):
    """Return crowded predictions of three classes. The first image has no candidate."""
    generator = torch.Generator().manual_seed(seed)
    centres, sizes, scores = torch.rand(image_count, 7, prediction_count, generator=generator).split([2, 2, 3], dim=1)
    scores = scores**8
    scores[0] = 0
    return torch.cat([40 * centres, 30 + 10 * sizes, scores], dim=1)


def compute_reference_detections(outputs, confidence, max_detections):
    boxes, scores = box_convert(outputs[:4].T, "cxcywh", "xyxy"), outputs[4:].T
    is_candidate = scores > 0.001 if confidence is None else (scores > confidence) & (scores == scores.amax(1, True))
    indices, classes = torch.where(is_candidate)
    rows = torch.column_stack([boxes[indices], scores[indices, classes], classes])
    return rows[batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.7)[:max_detections]].numpy()


@pytest.mark.parametrize("confidence", [None, 0.25, 1.0])
@pytest.mark.parametrize(("prediction_count", "max_detections"), [(200, 300), (200, 20), (1000, 300)])
def test_host_and_batched_nms_equal_torchvision(confidence, prediction_count, max_detections, monkeypatch):
    monkeypatch.setattr(suppression, "_BLOCK_SIZE", 64)
    outputs = generate_outputs(max_detections, prediction_count=prediction_count)
    for image_outputs, batched_rows in zip(outputs, suppress_batch(outputs, confidence, max_detections), strict=True):
        expected = compute_reference_detections(image_outputs, confidence, max_detections)
        np.testing.assert_array_equal(batched_rows, expected)
        np.testing.assert_array_equal(suppress_image(image_outputs.numpy(), confidence, max_detections), expected)
        if confidence:
            candidates = copy_candidates_to_host(image_outputs, confidence)
            np.testing.assert_array_equal(suppress_image(candidates, confidence, max_detections), expected)


def test_suppressed_box_does_not_suppress_the_next_in_a_chain():
    """Each of 21 boxes overlaps only its neighbours, and all have the same confidence."""
    outputs = torch.tensor([[10.0 * index, 0, 100, 100, 0.5] for index in range(21)]).T
    for rows in (suppress_image(outputs.numpy(), None, 300), *suppress_batch(outputs[None], None, 300)):
        assert rows[:, 0].tolist() == list(range(-50, 151, 20))


def test_candidate_limit_keeps_the_most_confident(monkeypatch):
    monkeypatch.setattr(suppression, "_MAX_CANDIDATES", 10)
    outputs = generate_outputs(0)[1:2]
    expected = compute_reference_detections(outputs[0], None, 300)
    expected = expected[expected[:, 4] >= outputs[0, 4:].flatten().topk(10).values[-1].item()]
    np.testing.assert_array_equal(suppress_image(outputs[0].numpy(), None, 300), expected)
    np.testing.assert_array_equal(suppress_batch(outputs, None, 300)[0], expected)


def test_operator_count_of_batched_nms_is_independent_of_the_batch_size():
    def count_operators(repeat_count):
        outputs = generate_outputs(0, image_count=2).repeat(repeat_count, 1, 1)
        with OperatorCounter() as counter:
            suppress_batch(outputs, None, 300)
        return counter.operator_count

    assert count_operators(1) == count_operators(4)


@pytest.mark.parametrize("row", [0, 5])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_outputs_raise(row, value):
    outputs = generate_outputs(0)
    outputs[0, row, 7] = value
    with pytest.raises(FloatingPointError):
        suppress_batch(outputs, None, 300)
    with pytest.raises(FloatingPointError):
        suppress_image(copy_candidates_to_host(outputs[0], 0.25), 0.25, 300)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("confidence", [None, 0.25])
@pytest.mark.parametrize("image_count", [1, 7])
def test_decoding_on_a_gpu_equals_decoding_on_the_host(confidence, image_count):
    outputs = generate_outputs(0, image_count + 1, prediction_count=1000)[1:]
    actual, expected = (
        DetectionTask().decode_outputs(tensor, (48, 48), confidence, 300) for tensor in (outputs.cuda(), outputs)
    )
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=1e-5)
