"""Training a detector on labels: the teacher, the models of a comparison, and candidates of the `scratch` protocol."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.device import Device
from ghostgraft.workers.tasks.batches import BatchInputs, BatchSampler
from ghostgraft.workers.tasks.head_outputs import compute_head_outputs
from ghostgraft.workers.tasks.registry import get_task
from ghostgraft.workers.training.loop import StepCallback, TrainingLoop
from ghostgraft.workers.weights import Weights, add_prefix, select_prefix

_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.05
_MOSAIC_SHARE = 0.8  # of the steps, from the start
_LIVE_PREFIX = "live."  # stored in checkpoints


class Trainer:
    """A training that can stop after any step, and resume exactly from its state.

    Args:
        model: The model to train in place. It is moved to `device`.
        sampler: Supplies the batches and the recipe.
        device: Where to train.
        total_steps: The length of the whole training, over all calls of `run_steps`.
        seed: Seeds the batches.

    Attributes:
        ema_model: An exponential moving average of `model`. This is the model to evaluate and to keep.
    """

    def __init__(
        self, model: DetectionModel, sampler: BatchSampler, device: Device, *, total_steps: int, seed: int
    ) -> None:
        device.move_module(model)
        self._model = model
        self._sampler = sampler
        self._device = device
        self._total_steps = total_steps
        self._seed = seed
        self._task = get_task(model)
        self.ema_model = deepcopy(model).eval()
        self._label_loss = self._task.create_label_loss(model, sampler.recipe)
        self._loop = TrainingLoop(
            model.parameters(),
            device,
            learning_rate=_LEARNING_RATE,
            total_steps=total_steps,
            weight_decay=_WEIGHT_DECAY,
        )
        self._live_tensors = _get_float_tensors(model)
        self._ema_tensors = _get_float_tensors(self.ema_model)

    def run_steps(self, steps: range, on_step_end: StepCallback | None = None) -> None:
        """Run the steps with the indices `steps`, and call `on_step_end` after each."""

        def finish_step(step: int) -> None:
            torch._foreach_lerp_(self._ema_tensors, self._live_tensors, max(20 / (step + 20), 1e-4))
            if on_step_end:
                on_step_end(step)

        if steps.start == 0:
            # Priors are among the weights, so the moving average and a resumed training get them too.
            self._task.fit_priors(self._model, self._sampler)
        self._model.train()
        self._loop.minimize_loss(self._draw_inputs, self._compute_loss, steps, finish_step)

    def get_state(self) -> Weights:
        """Return the weights of `ema_model` under their usual names, and the rest of the state under prefixes."""
        return self.ema_model.state_dict() | add_prefix(_LIVE_PREFIX, self._model.state_dict()) | self._loop.get_state()

    def load_state(self, state: Weights) -> None:
        """Restore the model, its EMA and the optimizer from `state`, a result of `get_state`."""
        self.ema_model.model.load_state_dict(select_prefix("model.", state))
        self._model.load_state_dict(select_prefix(_LIVE_PREFIX, state))
        self._loop.load_state(state)

    def _draw_inputs(self, step: int) -> BatchInputs:
        return self._sampler.draw_inputs(self._seed, step, mosaic=step < _MOSAIC_SHARE * self._total_steps)

    def _compute_loss(self, inputs: BatchInputs) -> Tensor:
        batch = inputs.build_batch()
        with self._device.autocast():
            heads = compute_head_outputs(self._model, batch.images)
        return self._label_loss(heads, batch)


def _get_float_tensors(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]
