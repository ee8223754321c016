"""Measuring a plan's sensitivity: the distance of its student's outputs from the teacher's."""

import math

import torch
from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.transforms.editor import restrict_to_strides
from ghostgraft.workers.distillation.activation_cache import ActivationCache
from ghostgraft.workers.distillation.student_factory import StudentFactory
from ghostgraft.workers.tasks.head_outputs import HeadOutputs, compute_head_outputs
from ghostgraft.workers.tasks.registry import get_task

_IMAGE_COUNT = 32


class SensitivityProbe:
    """Compares students with their teacher on fixed training images. This varies far less than mAP does.

    Args:
        factory: Supplies the teacher and the images.
        seed: Seeds the images. It should differ from the factory's, on whose images pruned students are refitted.
    """

    def __init__(self, factory: StudentFactory, seed: int) -> None:
        self._teacher = factory.teacher
        self._task = get_task(factory.teacher)
        batches = factory.draw_calibration_batches(seed, _IMAGE_COUNT)
        self._caches = [ActivationCache(factory.teacher, batch.images) for batch in batches]
        self._teacher_outputs: dict[tuple[float, ...], list[HeadOutputs]] = {}  # by the strides of the levels

    @torch.no_grad()
    def measure_distance(self, student: DetectionModel, first_changed_layer: int) -> float:
        """Return the distillation loss at the student's levels, minus that of the teacher against itself.

        Args:
            student: The model to compare.
            first_changed_layer: The layers before this index are the teacher's, so their outputs are cached.
        """
        compute_loss = self._task.compute_distillation_loss
        distances = []
        for cache, targets in zip(self._caches, self._get_teacher_outputs(student.stride), strict=True):
            outputs = compute_head_outputs(student, cache.images, cache.get_outputs_before(first_changed_layer))[0]
            distances.append(compute_loss(outputs, targets) - compute_loss(targets, targets))
        distance = torch.stack(distances).mean().item()
        if not math.isfinite(distance):
            raise FloatingPointError("the model's outputs are not finite")
        return distance

    def _get_teacher_outputs(self, strides: Tensor) -> list[HeadOutputs]:
        key = tuple(strides.tolist())
        if key not in self._teacher_outputs:
            teacher = restrict_to_strides(self._teacher, strides)
            self._teacher_outputs[key] = [compute_head_outputs(teacher, cache.images)[0] for cache in self._caches]
        return self._teacher_outputs[key]
