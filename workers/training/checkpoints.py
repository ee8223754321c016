"""Checkpointing a long job at the ends of its epochs, so that a crash repeats one epoch and not the whole job."""

import time
from collections.abc import Callable

import torch

from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.weights import Weights, add_prefix, select_prefix, serialize_weights

_PREFIX = "checkpoint."  # stored in checkpoints
_MIN_INTERVAL_SECONDS = 5.0  # shorter epochs are cheaper to repeat than to save


class Checkpointer:
    """Reads the checkpoint of a job's earlier attempt, and publishes new ones through the heartbeat.

    Args:
        steps: The indices of all of the job's steps.
        steps_per_epoch: The interval at which a checkpoint may be saved.
        weights: The job's weights, which include the last checkpoint if there is one.

    Attributes:
        saved_state: The state in that checkpoint. It is empty on a first attempt.
        remaining_steps: The indices of the steps after that checkpoint.
    """

    def __init__(self, steps: range, steps_per_epoch: int, weights: Weights) -> None:
        self.saved_state = select_prefix(_PREFIX, weights)
        self.remaining_steps = range(int(self.saved_state.pop("step", steps.start)), steps.stop)
        self._steps_per_epoch = steps_per_epoch
        self._last_save_time = time.monotonic()
        if self.saved_state:
            HEARTBEAT.log_lines.append(f"resuming from the checkpoint at step {self.remaining_steps.start}")

    def save_if_due(self, step: int, get_state: Callable[[], Weights]) -> None:
        """Save the result of `get_state` if the finished `step` ends an epoch, but not the job."""
        completed_steps = step + 1
        if completed_steps % self._steps_per_epoch or completed_steps >= self.remaining_steps.stop:
            return
        if time.monotonic() - self._last_save_time < _MIN_INTERVAL_SECONDS:
            return
        state = get_state() | {"step": torch.tensor(completed_steps)}
        HEARTBEAT.pending_checkpoints[:] = [serialize_weights(add_prefix(_PREFIX, state))]
        self._last_save_time = time.monotonic()
