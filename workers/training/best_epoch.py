"""Keeping the weights of a training's best epoch."""

import math

import torch

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.weights import Weights, add_prefix, select_prefix

# Both are stored in checkpoints.
_PREFIX = "best."
_FITNESS_KEY = "merit"


class BestEpoch:
    """The weights with the highest fitness so far. They are saved with the trainer's state, across jobs and rungs.

    Args:
        state: The state that the training resumes from, which may include an earlier result of `get_state`.

    Attributes:
        weights: Empty until an epoch has been recorded.
    """

    def __init__(self, state: Weights) -> None:
        self.weights = select_prefix(_PREFIX, state)
        self._fitness = float(self.weights.pop(_FITNESS_KEY, -math.inf))

    def record_epoch(self, model: DetectionModel, fitness: float) -> None:
        """Copy the weights of `model` if its `fitness` is the highest so far. The later epoch wins a tie."""
        if fitness >= self._fitness:
            self.weights = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
            self._fitness = fitness

    def get_state(self) -> Weights:
        if not self.weights:
            return {}
        return add_prefix(_PREFIX, self.weights | {_FITNESS_KEY: torch.tensor(self._fitness, dtype=torch.float64)})
