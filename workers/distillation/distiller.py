"""Recovering a student's accuracy by distilling the teacher's class and box distributions into it."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import trace_layers
from ghostgraft.search_spaces.transforms.editor import load_weights, restrict_to_strides
from ghostgraft.workers.device import Device
from ghostgraft.workers.distillation.activation_blend import SharpenedSiLU, replace_relu
from ghostgraft.workers.distillation.compression import Compression, Student
from ghostgraft.workers.tasks.batches import BatchInputs, BatchSampler
from ghostgraft.workers.tasks.distillation_loss import convert_box_outputs
from ghostgraft.workers.tasks.head_outputs import HeadOutputs, compute_head_outputs
from ghostgraft.workers.training.checkpoints import Checkpointer
from ghostgraft.workers.training.loop import StepCallback, TrainingLoop, revert_if_worse
from ghostgraft.workers.weights import Weights

_VALIDATION_BATCH_COUNT = 2
_FIRST_VALIDATION_STEP = 10**8  # beyond any job, since an earlier one may have had the same seed
_ACTIVATION_BLEND_SHARE = 0.4  # of the steps, over which SiLU becomes ReLU
_BATCH_NORM_TIME_CONSTANTS = 6  # that a distillation lasts at least, so that its final statistics are not stale


class Distiller:
    """Distils a teacher into one student.

    Args:
        compression: Supplies the loss and the hyperparameters.
        student: The student that `compression` built. It is trained in place.
        teacher: The fused teacher.
        sampler: Supplies batches at the student's input size.
        device: Where to train.
        seed: Seeds the batches.
    """

    def __init__(
        self,
        compression: Compression,
        student: Student,
        teacher: DetectionModel,
        sampler: BatchSampler,
        device: Device,
        seed: int,
    ) -> None:
        student.model.eval()
        self._compression = compression
        self._student = student
        self._teacher = restrict_to_strides(teacher, student.model.stride)
        self._sampler = sampler
        self._device = device
        self._seed = seed
        self._output_cache = compression.factory.teacher_outputs
        self._strides = tuple(student.model.stride.tolist())
        self._student_loss = compression.create_loss(student, sampler.recipe)

    def train_student(self, checkpointer: Checkpointer) -> None:
        """Run the remaining steps of `checkpointer`. The training is reverted if the loss on unseen batches rises."""
        module = self._student.trainable_module
        total_steps = checkpointer.remaining_steps.stop
        # A short distillation has no time to recover from large steps.
        learning_rate = self._student.learning_rate * min(math.sqrt(total_steps) / 10, 1)

        def compute_validation_loss() -> Tensor:
            unseen_steps = range(_FIRST_VALIDATION_STEP, _FIRST_VALIDATION_STEP + _VALIDATION_BATCH_COUNT)
            return torch.stack([self._compute_loss(self._draw_inputs(step)) for step in unseen_steps]).sum()

        with revert_if_worse(module, compute_validation_loss):
            self._set_batch_norm_mode(total_steps)
            loop = TrainingLoop(
                module.parameters(),
                self._device,
                learning_rate=learning_rate,
                total_steps=total_steps,
                weight_decay=self._compression.weight_decay,
                muon_parameters=self._student.muon_parameters,
            )
            if checkpointer.saved_state:
                load_weights(module, checkpointer.saved_state)
                loop.load_state(checkpointer.saved_state)

            def get_state() -> Weights:
                return module.state_dict() | loop.get_state()

            save_if_due = partial(checkpointer.save_if_due, get_state=get_state)
            first_step = checkpointer.remaining_steps.start
            blend_stop = round(_ACTIVATION_BLEND_SHARE * total_steps) if self._student.converts_silu else 0
            if first_step < blend_stop:
                self._blend_activation(loop, range(first_step, blend_stop), save_if_due)
            other_steps = range(max(first_step, blend_stop), total_steps)
            loop.minimize_loss(self._draw_inputs, self._compute_loss, other_steps, save_if_due)
            module.eval()

    def _set_batch_norm_mode(self, total_steps: int) -> None:
        if not self._student.trains_batch_norm:
            return
        for module in self._student.trainable_module.train().modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = min(max(module.momentum or 0, _BATCH_NORM_TIME_CONSTANTS / total_steps), 1)

    def _blend_activation(self, loop: TrainingLoop, steps: range, on_step_end: StepCallback) -> None:
        """Run `steps`, which end where the activation has become ReLU."""
        activation = SharpenedSiLU(self._device.torch_device)

        def draw_inputs(step: int) -> BatchInputs:
            activation.set_progress(step / steps.stop)
            return self._draw_inputs(step)

        with replace_relu(self._student.model, activation):
            loop.minimize_loss(draw_inputs, self._compute_loss, steps, on_step_end)

    def _draw_inputs(self, step: int) -> BatchInputs:
        mosaic = self._compression.is_mosaic_step(step)
        key = (step, mosaic, self._sampler.pixels_per_image, self._strides, self._student.box_bin_count)
        self._output_cache.select_batch(self._seed, key)
        return self._sampler.draw_inputs(self._seed, step, mosaic=mosaic)

    def _compute_loss(self, inputs: BatchInputs) -> Tensor:
        """The layers before the student's first change run only once, in the teacher."""
        batch = inputs.build_batch()
        with torch.no_grad(), self._device.autocast():
            shared_layers = trace_layers(self._teacher, batch.images, stop=self._student.first_changed_layer)
            shared_outputs = [output for _, output in shared_layers]
            teacher_outputs = self._output_cache.get_outputs(partial(self._run_teacher, batch.images, shared_outputs))
        with self._device.autocast():
            heads = compute_head_outputs(self._student.model, batch.images, shared_outputs)
        return self._student_loss(heads, teacher_outputs, batch)

    def _run_teacher(self, images: Tensor, shared_outputs: list[Tensor]) -> HeadOutputs:
        """The boxes are reduced to the student's bins here, so that the cache holds up to ten times as many batches."""
        outputs = compute_head_outputs(self._teacher, images, shared_outputs)[0]
        if bin_count := self._student.box_bin_count:
            return outputs | {"boxes": convert_box_outputs(outputs["boxes"], bin_count)}
        return outputs
