"""The `Compression` protocol: everything in which block replacement and pruning differ."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import copy_with_layers
from ghostgraft.search_spaces.plan import REG_MAX, Plan
from ghostgraft.search_spaces.transforms.editor import load_weights
from ghostgraft.workers.distillation.student_factory import StudentFactory
from ghostgraft.workers.jobs import CompressionMethod
from ghostgraft.workers.recipe import TrainingRecipe
from ghostgraft.workers.tasks.batches import Batch
from ghostgraft.workers.tasks.head_outputs import HeadOutputs
from ghostgraft.workers.tasks.registry import get_task
from ghostgraft.workers.weights import Weights

# Takes the outputs of each of the student's heads, those of the teacher's first head, and their batch.
StudentLoss = Callable[[list[HeadOutputs], HeadOutputs, Batch], Tensor]


@dataclass(frozen=True)
class Student:
    """A model in the form in which it is distilled.

    Attributes:
        model: The whole model, on the device.
        first_changed_layer: The layers before this index have the same outputs as the teacher's.
        trainable_module: The part of `model` that distillation updates.
        artifact_module: The part of `model` whose weights are stored. The rest is the teacher's.
        can_fuse: Whether `model` is fused for its evaluation.
        learning_rate: The peak learning rate of a long distillation.
        trains_batch_norm: Whether BatchNorm normalizes by each batch, and updates its statistics.
        converts_silu: Whether its weights were fitted with SiLU in place of its ReLU.
        muon_parameters: The kernels that Muon updates. AdamW updates the rest.
        box_bin_count: The bins for each side of a box, if the teacher has more.
    """

    model: DetectionModel
    first_changed_layer: int
    trainable_module: nn.Module
    artifact_module: nn.Module
    can_fuse: bool
    learning_rate: float
    trains_batch_norm: bool = False
    converts_silu: bool = False
    muon_parameters: Sequence[nn.Parameter] = ()
    box_bin_count: int | None = None


class Compression(Protocol):
    """How the student of one plan is built and distilled.

    In each method, `weights` are the fitted replacement blocks of the plan. If `is_composed`, they are instead an
    artifact of an earlier distillation of the plan.

    Attributes:
        weight_decay: That of AdamW.
        factory: Builds the students of the teacher.
    """

    factory: StudentFactory
    weight_decay: float

    def build_model(self, weights: Weights, *, is_composed: bool) -> DetectionModel:
        """Return the student with the layers of its export, for evaluation and timing."""

    def build_student(self, weights: Weights, *, is_composed: bool) -> Student:
        """Return the student for distillation."""

    def create_loss(self, student: Student, recipe: TrainingRecipe) -> StudentLoss:
        """Return the loss of `student`. Any loss on labels has the gains of `recipe`."""

    def is_mosaic_step(self, step: int) -> bool:
        """Return whether the batch of the distillation step with the index `step` may use mosaics."""


@dataclass
class BlockReplacement:
    """Trains only the replacement blocks and their adapters.

    The other layers stay the teacher's. That recovers as much accuracy, and blocks of later rounds still fit them.
    """

    weight_decay = 0.0

    factory: StudentFactory
    plan: Plan

    def build_model(self, weights: Weights, *, is_composed: bool) -> DetectionModel:
        return self.factory.restore_model(self.plan, weights)  # an artifact is a set of blocks too

    def build_student(self, weights: Weights, *, is_composed: bool) -> Student:
        blocks = self.factory.editor.build_replacement_blocks(self.plan)
        load_weights(blocks, weights)
        self.factory.device.move_module(blocks)
        return Student(
            model=copy_with_layers(self.factory.teacher, blocks.by_site),
            first_changed_layer=self.factory.editor.find_first_changed_layer(self.plan),
            trainable_module=blocks,
            artifact_module=blocks,
            can_fuse=False,  # it shares the layers of the teacher, which is fused
            learning_rate=1e-3,
        )

    def create_loss(self, student: Student, recipe: TrainingRecipe) -> StudentLoss:
        task = get_task(student.model)
        return lambda heads, teacher_outputs, batch: task.compute_distillation_loss(heads[0], teacher_outputs)

    def is_mosaic_step(self, step: int) -> bool:
        return step % 2 == 1


@dataclass
class Pruning:
    """Trains every layer from the first changed one, against the teacher and the labels.

    It needs the labels because a student with fewer levels or a smaller input cannot just copy the teacher.

    Attributes:
        source_plan: If set, weights that are not composed are those of a trained student of this plan.
    """

    weight_decay = 0.05

    factory: StudentFactory
    plan: Plan
    source_plan: Plan | None = None

    def build_model(self, weights: Weights, *, is_composed: bool) -> DetectionModel:
        if is_composed:
            return self.factory.restore_model(self.plan, weights)
        if self.source_plan:
            return self.factory.prune_student(self.plan, self.source_plan, weights)
        return self.factory.prune_model(self.plan, weights)

    def build_student(self, weights: Weights, *, is_composed: bool) -> Student:
        model = self.build_model(weights, is_composed=is_composed)
        first_changed_layer = self.factory.editor.find_first_changed_layer(self.plan)
        trainable_module = model.model[first_changed_layer:]
        convs = [module for module in trainable_module.modules() if isinstance(module, nn.Conv2d)]
        # Output layers, which have a bias, and depthwise filters are not the dense hidden matrices that Muon is for.
        hidden_kernels = [conv.get_parameter("weight") for conv in convs if conv.groups == 1 and conv.bias is None]
        return Student(
            model=model,
            first_changed_layer=first_changed_layer,
            trainable_module=trainable_module,
            artifact_module=model,
            can_fuse=True,
            learning_rate=_compute_learning_rate(model),
            trains_batch_norm=True,
            converts_silu=not is_composed and self.factory.converts_silu(self.plan, self.source_plan or Plan()),
            muon_parameters=[kernel for kernel in hidden_kernels if kernel.requires_grad],
            box_bin_count=int(self.plan.pruning.get(REG_MAX, 0)) or None,
        )

    def create_loss(self, student: Student, recipe: TrainingRecipe) -> StudentLoss:
        task = get_task(student.model)
        label_loss = task.create_label_loss(student.model, recipe)

        def compute_loss(heads: list[HeadOutputs], teacher_outputs: HeadOutputs, batch: Batch) -> Tensor:
            return task.compute_distillation_loss(heads[0], teacher_outputs) + label_loss(heads, batch)

        return compute_loss

    def is_mosaic_step(self, step: int) -> bool:
        return False


def _compute_learning_rate(model: DetectionModel) -> float:
    """A wider student takes smaller steps: each has a larger effect, and it has more of the teacher to lose."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return min(max(2.5 / math.sqrt(parameter_count), 1e-3), 1e-2)


def create_compression(factory: StudentFactory, plan: Plan, source_plan: Plan | None = None) -> Compression:
    """Return the compression of `plan`, applied to the teacher of `factory` or to its student of `source_plan`."""
    if CompressionMethod.from_plan(plan) is CompressionMethod.PRUNING:
        return Pruning(factory, plan, source_plan)
    return BlockReplacement(factory, plan)
