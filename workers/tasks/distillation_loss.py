"""The divergence between the outputs of two anchor-free heads, which may differ in `reg_max`."""

import torch
from torch import Tensor
from torch.nn import functional

from ghostgraft.workers.tasks.head_outputs import HeadOutputs

_DISTANCE_GAIN = 5.0  # of a side's error relative to the box's size, which approximates the loss in IoU


def compute_anchor_free_divergence(student: HeadOutputs, teacher: HeadOutputs) -> Tensor:
    """Implement `Task.compute_distillation_loss` for `student` and `teacher` heads with the same levels."""
    probabilities = teacher["scores"].sigmoid()
    confidence = probabilities.amax(dim=1)
    class_loss = functional.binary_cross_entropy_with_logits(student["scores"], probabilities, reduction="sum")
    student_sides = student["boxes"].unflatten(1, (4, -1))  # images, sides, bins, predictions
    teacher_sides = convert_box_outputs(teacher["boxes"], student_sides.shape[2]).unflatten(1, (4, -1))
    if student_sides.shape[2] == 1:  # each side is one distance, not a distribution
        box_sizes = (teacher_sides + teacher_sides.roll(2, dims=1)).clamp(min=1)
        side_losses = _DISTANCE_GAIN * (student_sides - teacher_sides).abs() / box_sizes
    else:
        side_losses = functional.kl_div(
            student_sides.log_softmax(2), teacher_sides.log_softmax(2), reduction="none", log_target=True
        )
    box_loss = (side_losses.sum(dim=(1, 2)) * confidence).sum()
    return (class_loss + box_loss) / confidence.sum().clamp(min=1)


def convert_box_outputs(boxes: Tensor, bin_count: int) -> Tensor:
    """Return a head's raw `boxes` as a head with `bin_count` bins for each side would give them.

    One bin is the expected distance. Otherwise the bins of the longest distances are dropped.
    """
    sides = boxes.unflatten(1, (4, -1))
    if bin_count == 1 and sides.shape[2] > 1:
        distances = torch.arange(sides.shape[2], dtype=sides.dtype, device=sides.device)
        return (sides.softmax(2) * distances[:, None]).sum(2)
    return sides[:, :, :bin_count].flatten(1, 2)
