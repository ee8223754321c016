"""The task of ultralytics' anchor-free head."""

from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.recipe import DEFAULT_RECIPE, TrainingRecipe
from ghostgraft.workers.tasks.anchor_free_loss import AnchorFreeLoss
from ghostgraft.workers.tasks.base import LabelLoss
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.tasks.detection import DetectionTask, create_class_mask
from ghostgraft.workers.tasks.distillation_loss import compute_anchor_free_divergence
from ghostgraft.workers.tasks.head_outputs import HeadOutputs


class AnchorFreeTask(DetectionTask):
    """The `Task` of YOLOv5u, YOLOv8 and later."""

    def fit_priors(self, model: DetectionModel, sampler: BatchSampler) -> None:
        """This head has no priors."""

    def copy_priors(self, model: DetectionModel, source: DetectionModel, levels: list[int]) -> None:
        """This head has no priors."""

    def create_label_loss(self, model: DetectionModel, recipe: TrainingRecipe = DEFAULT_RECIPE) -> LabelLoss:
        mask_classes = create_class_mask(model, recipe)
        loss = AnchorFreeLoss(model.model[-1].stride.tolist(), recipe)
        return lambda heads, batch: loss.compute_total([mask_classes(head) for head in heads], batch)

    def compute_distillation_loss(self, student: HeadOutputs, teacher: HeadOutputs) -> Tensor:
        return compute_anchor_free_divergence(student, teacher)
