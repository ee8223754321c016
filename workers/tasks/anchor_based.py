"""The task of classic YOLOv5's anchor head."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.recipe import DEFAULT_RECIPE, TrainingRecipe
from ghostgraft.workers.tasks.anchor_fitting import fit_anchors, sample_box_sizes
from ghostgraft.workers.tasks.anchor_loss import AnchorLoss
from ghostgraft.workers.tasks.base import LabelLoss
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.tasks.detection import DetectionTask, create_class_mask
from ghostgraft.workers.tasks.head_outputs import HeadOutputs


@dataclass(frozen=True)
class AnchorTask(DetectionTask):
    """The `Task` of `AnchorDetect`. Its priors are the anchor sizes, which are a buffer of the head.

    Attributes:
        uses_class_scores: Whether the head multiplies objectness by the class scores, which must then be distilled.
    """

    uses_class_scores: bool

    def fit_priors(self, model: DetectionModel, sampler: BatchSampler) -> None:
        anchors = model.model[-1].sizes
        anchors.copy_(fit_anchors(anchors.cpu(), sample_box_sizes(sampler)))

    def copy_priors(self, model: DetectionModel, source: DetectionModel, levels: list[int]) -> None:
        model.model[-1].sizes.copy_(source.model[-1].sizes[levels])

    def create_label_loss(self, model: DetectionModel, recipe: TrainingRecipe = DEFAULT_RECIPE) -> LabelLoss:
        loss = AnchorLoss(model.model[-1], recipe)
        mask_classes = create_class_mask(model, recipe)
        return lambda heads, batch: loss.compute_total(mask_classes(heads[0]), batch)

    def compute_distillation_loss(self, student: HeadOutputs, teacher: HeadOutputs) -> Tensor:
        # Class scores, like boxes, are meaningful only where there is an object, so objectness weights both.
        confidence = teacher["objects"].sigmoid()
        object_loss = functional.binary_cross_entropy_with_logits(student["objects"], confidence, reduction="sum")
        student_boxes = 2 * student["boxes"].sigmoid()  # offsets in cells, and square roots of sizes in anchors
        teacher_boxes = 2 * teacher["boxes"].sigmoid()
        box_losses = functional.smooth_l1_loss(student_boxes, teacher_boxes, reduction="none", beta=0.1)
        prediction_losses = box_losses.sum(dim=1, keepdim=True)
        if self.uses_class_scores:
            class_losses = functional.binary_cross_entropy_with_logits(
                student["scores"], teacher["scores"].sigmoid(), reduction="none"
            )
            prediction_losses = prediction_losses + class_losses.sum(dim=1, keepdim=True)
        return (object_loss + (prediction_losses * confidence).sum()) / confidence.sum().clamp(min=1)
