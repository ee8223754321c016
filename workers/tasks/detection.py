"""What the anchor-free and the anchor-based task share: both predict upright boxes with class scores."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.recipe import TrainingRecipe
from ghostgraft.workers.tasks.base import MAX_PREDICTIONS
from ghostgraft.workers.tasks.head_outputs import HeadOutputs
from ghostgraft.workers.tasks.metrics import Matches, match_detections
from ghostgraft.workers.tasks.score_offsets import apply_score_offsets, compute_score_offsets
from ghostgraft.workers.tasks.suppression import copy_candidates_to_host, suppress_batch, suppress_image

_MASKED_LOGIT = -100.0


class DetectionTask:
    """The decoding and metrics of `Task`, for outputs of the shape (images, xywh + class scores, predictions)."""

    def decode_outputs(
        self,
        outputs: Tensor,
        image_size: tuple[int, int],
        confidence: float | None,
        max_detections: int = MAX_PREDICTIONS,
    ) -> list[np.ndarray]:
        if outputs.is_cpu:
            detections = [
                suppress_image(image_outputs, confidence, max_detections) for image_outputs in outputs.numpy()
            ]
        elif len(outputs) == 1 and confidence is not None:  # the host is faster on so few candidates
            detections = [suppress_image(copy_candidates_to_host(outputs[0], confidence), confidence, max_detections)]
        else:
            detections = suppress_batch(outputs, confidence, max_detections)
        limits = np.array(image_size * 2, np.float32)
        for rows in detections:
            rows[:, :4] = np.minimum(np.maximum(rows[:, :4], 0), limits)
        return detections

    def select_top_outputs(self, outputs: Tensor, prediction_count: int) -> Tensor:
        confidences = outputs[0, 4:].amax(dim=0)
        return outputs[..., confidences.argsort(descending=True)[:prediction_count]]

    def match_detections(self, detections: Sequence[np.ndarray], truth: Images, class_count: int) -> Matches:
        return match_detections(detections, truth, class_count)

    def compute_score_offsets(
        self,
        model: DetectionModel,
        detections: Sequence[np.ndarray],
        teacher_detections: Sequence[np.ndarray],
        confidence: float,
    ) -> tuple[float, ...]:
        return compute_score_offsets(model, detections, teacher_detections, confidence)

    def apply_score_offsets(self, model: DetectionModel, offsets: Sequence[float]) -> None:
        apply_score_offsets(model, offsets)


def create_class_mask(model: DetectionModel, recipe: TrainingRecipe) -> Callable[[HeadOutputs], HeadOutputs]:
    """Return a function that masks the scores of `recipe.unlabelled_classes` in the outputs of `model`.

    The data does not say where these classes are absent, so their scores must get no loss and no gradient.
    """
    device = next(model.model[-1].parameters()).device
    class_indices = torch.tensor(recipe.unlabelled_classes, dtype=torch.long, device=device)

    def mask_classes(outputs: HeadOutputs) -> HeadOutputs:
        if not len(class_indices):
            return outputs
        return outputs | {"scores": outputs["scores"].index_fill(1, class_indices, _MASKED_LOGIT)}

    return mask_classes
