"""The `Task` protocol. Code outside this package gets a task from `registry.get_task`, and never inspects the head."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.recipe import DEFAULT_RECIPE, TrainingRecipe
from ghostgraft.workers.tasks.batches import Batch, BatchSampler
from ghostgraft.workers.tasks.head_outputs import HeadOutputs
from ghostgraft.workers.tasks.metrics import Matches

MAX_PREDICTIONS = 1000  # per image, as in `YOLO.predict`

# Takes the result of `compute_head_outputs` and its batch, and returns the mean loss per image.
# Like the distillation loss, it has static shapes and does not synchronize with the host.
LabelLoss = Callable[[list[HeadOutputs], Batch], Tensor]


class Task(Protocol):
    """Everything that depends on the kind of head. A task is immutable, and serves a teacher and all its students."""

    def fit_priors(self, model: DetectionModel, sampler: BatchSampler) -> None:
        """Adapt the head priors of `model`, such as anchors, to the labels of `sampler`, before training starts."""

    def copy_priors(self, model: DetectionModel, source: DetectionModel, levels: list[int]) -> None:
        """Copy the head's priors into a pruned model.

        Args:
            model: The pruned model.
            source: The model that it was pruned from.
            levels: The indices of the levels of `source` that `model` keeps.
        """

    def create_label_loss(self, model: DetectionModel, recipe: TrainingRecipe = DEFAULT_RECIPE) -> LabelLoss:
        """Return the loss of `model` against labels, with the gains and the unlabelled classes of `recipe`."""

    def compute_distillation_loss(self, student: HeadOutputs, teacher: HeadOutputs) -> Tensor:
        """Return the divergence of the `student`'s outputs from the `teacher`'s, which is lowest where they are equal.

        Each box is weighted by the teacher's confidence in it.
        """

    def decode_outputs(
        self,
        outputs: Tensor,
        image_size: tuple[int, int],
        confidence: float | None,
        max_detections: int = MAX_PREDICTIONS,
    ) -> list[np.ndarray]:
        """Return each image's detections after NMS: rows of xyxy, confidence and class, by descending confidence.

        Args:
            outputs: What a runtime returns for a batch.
            image_size: The width and height that boxes are clipped to.
            confidence: The threshold, with one class per box as in `YOLO.predict`. If None, a box may have several
                classes, as in `YOLO.val`.
            max_detections: The limit per image.

        Raises:
            FloatingPointError: If `outputs` are not finite.
        """

    def select_top_outputs(self, outputs: Tensor, prediction_count: int) -> Tensor:
        """Return the `prediction_count` most confident predictions in a runtime's `outputs` for one image."""

    def match_detections(self, detections: Sequence[np.ndarray], truth: Images, class_count: int) -> Matches:
        """Match detections to labels. The metrics are computed from the matches.

        Args:
            detections: The result of `decode_outputs`, with one array per image.
            truth: The same images, with their labels.
            class_count: The number of classes of the model.
        """

    def compute_score_offsets(
        self,
        model: DetectionModel,
        detections: Sequence[np.ndarray],
        teacher_detections: Sequence[np.ndarray],
        confidence: float,
    ) -> tuple[float, ...]:
        """Return a logit offset for each class of `model`.

        With them, it has about as many `detections` above `confidence` as there are `teacher_detections`.
        """

    def apply_score_offsets(self, model: DetectionModel, offsets: Sequence[float]) -> None:
        """Add `offsets` to the score logits of `model`, in place."""
