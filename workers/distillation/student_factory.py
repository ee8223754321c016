"""Building the model of a plan from the teacher's weights."""

import math
from contextlib import nullcontext
from functools import cached_property

from torch import nn

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import get_max_stride
from ghostgraft.search_spaces.plan import ACTIVATION, Plan
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.workers.device import Device
from ghostgraft.workers.distillation.activation_blend import replace_relu
from ghostgraft.workers.distillation.weight_transfer import WeightSource
from ghostgraft.workers.inference.fusion import prepare_for_inference
from ghostgraft.workers.tasks.batches import Batch, BatchSampler
from ghostgraft.workers.training.teacher_outputs import TeacherOutputCache
from ghostgraft.workers.weights import Weights

# Each position of the coarsest feature map is one example for a regression, so small images must be many.
_CALIBRATION_POSITIONS = 1536
_MIN_CALIBRATION_IMAGES = 32
_MAX_CALIBRATION_IMAGES = 96
# A weight source computes its gradients in fp32, so a full batch would need twice the memory of training.
_MAX_BATCH_PIXELS = 4 * 640**2


class StudentFactory:
    """Builds the students of one teacher.

    Args:
        editor: Edits the teacher's architecture.
        teacher_weights: The weights of the trained teacher.
        sampler: Supplies training images at the teacher's input size.
        device: Where the models are built.
        seed: Seeds the calibration images of pruning.

    Attributes:
        teacher: The teacher, fused and frozen.
        teacher_outputs: Its outputs for the batches of earlier distillations.
    """

    def __init__(
        self, editor: ModelEditor, teacher_weights: Weights, sampler: BatchSampler, device: Device, seed: int
    ) -> None:
        self.editor = editor
        self.device = device
        self.teacher = prepare_for_inference(editor.restore_model(Plan(), teacher_weights), device)
        self.teacher_outputs = TeacherOutputCache(device)
        self._teacher_weights = teacher_weights
        self._sampler = sampler.limit_pixels(_MAX_BATCH_PIXELS)
        self._seed = seed

    def restore_model(self, plan: Plan, weights: Weights) -> DetectionModel:
        """Return the model of `plan` with `weights`, and with the teacher's weights where those have none."""
        model = self.editor.restore_model(plan, self._teacher_weights | weights)
        self.device.move_module(model)
        return model

    def prune_model(self, plan: Plan, block_weights: Weights) -> DetectionModel:
        """Return the model of `plan`: the teacher with the fitted blocks in `block_weights`, and then pruned."""
        if plan.blocks:
            return self.prune_student(plan, Plan.from_choices(plan.blocks), block_weights)
        return self._initialize_model(plan, Plan(), self._teacher_weight_source)

    def prune_student(self, plan: Plan, source_plan: Plan, source_weights: Weights) -> DetectionModel:
        """Return the model of `plan`, pruned from the student of `source_plan` that has `source_weights`."""
        return self._initialize_model(plan, source_plan, self._create_weight_source(source_plan, source_weights))

    def converts_silu(self, plan: Plan, source_plan: Plan) -> bool:
        """Whether `plan` has ReLU where the model of `source_plan`, from which it is pruned, has SiLU."""
        has_silu = any(isinstance(module, nn.SiLU) for module in self.teacher.model[0].modules())
        return has_silu and ACTIVATION in plan.sites and ACTIVATION not in source_plan.sites

    def draw_calibration_batches(self, seed: int, min_image_count: float) -> list[Batch]:
        """Return small training batches, seeded by `seed`, that hold at least `min_image_count` images in all."""
        batch_count = math.ceil(min_image_count / self._sampler.batch_size)
        return [self._sampler.draw_batch(seed, step, mosaic=step % 2 == 1) for step in range(batch_count)]

    @cached_property
    def _teacher_weight_source(self) -> WeightSource:
        return self._create_weight_source(Plan(), {})

    def _initialize_model(self, plan: Plan, source_plan: Plan, source: WeightSource) -> DetectionModel:
        """A student that converts SiLU is fitted with SiLU, since its distillation starts from that."""
        model = self.editor.apply_plan(plan)
        self.device.move_module(model)
        with replace_relu(model, nn.SiLU()) if self.converts_silu(plan, source_plan) else nullcontext():
            source.initialize_student(model, self.editor.find_first_changed_layer(plan))
        return model

    def _create_weight_source(self, plan: Plan, weights: Weights) -> WeightSource:
        positions_per_image = self._sampler.pixels_per_image / get_max_stride(self.teacher) ** 2
        image_count = _CALIBRATION_POSITIONS / positions_per_image
        image_count = min(max(image_count, _MIN_CALIBRATION_IMAGES), _MAX_CALIBRATION_IMAGES)
        model = self.restore_model(plan, weights)
        return WeightSource(model, self.draw_calibration_batches(self._seed, image_count), self._sampler.recipe)
