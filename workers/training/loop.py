"""The one training loop. Training on labels, block fitting and distillation differ only in the loss they pass it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ghostgraft.workers.device import Device
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.training.cuda_graph import GraphedStep, should_capture
from ghostgraft.workers.training.muon import Muon
from ghostgraft.workers.weights import Weights, add_prefix, select_prefix

StepCallback = Callable[[int], None]  # called with the index of each finished step

_MAX_GRADIENT_NORM = 10.0
_MAX_WARMUP_STEPS = 100
_FINAL_RATE_FACTOR = 0.02  # of the peak learning rate
_INITIAL_LOSS_SCALE = 1024.0
_LOSS_CHECK_INTERVAL = 32  # steps; each check synchronizes with the device
_LOG_LINE_COUNT = 5
_STATE_PREFIX = "optimiser."  # stored in checkpoints
_MUON_PREFIX = "muon."  # likewise


class TrainingLoop:
    """AdamW and Muon with a short warm-up, followed by a linear decay.

    Args:
        parameters: What to optimize. Those that do not require gradients are skipped.
        device: With fp16 as its training dtype, the loss is scaled.
        learning_rate: The peak of the schedule.
        total_steps: The length of the schedule.
        weight_decay: Applies to kernels, and not to biases or to BatchNorm.
        muon_parameters: Those of the kernels among `parameters` that Muon updates in place of AdamW.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        device: Device,
        *,
        learning_rate: float,
        total_steps: int,
        weight_decay: float = 0.0,
        muon_parameters: Sequence[nn.Parameter] = (),
    ) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        excluded = set(muon_parameters)
        kernels = [parameter for parameter in self._parameters if parameter.ndim > 1 and parameter not in excluded]
        vectors = [parameter for parameter in self._parameters if parameter.ndim <= 1]
        groups: list[dict[str, Any]] = [
            {"params": kernels, "weight_decay": weight_decay},
            {"params": vectors, "weight_decay": 0.0},
            # Listed so that the scaler unscales these gradients and detects their overflow. AdamW never sees them.
            {"params": list(muon_parameters)},
        ]
        self._current_rate = torch.zeros((), device=device.torch_device)
        self._optimizer = torch.optim.AdamW(groups, self._current_rate, betas=(0.9, 0.99), fused=True)
        self._muon = Muon(muon_parameters, self._current_rate, weight_decay)
        is_fp16 = device.training_dtype == torch.float16
        self._scaler = torch.GradScaler(device.torch_device.type, _INITIAL_LOSS_SCALE, enabled=is_fp16)
        self._learning_rate = learning_rate
        self._total_steps = total_steps
        self._device = device
        self._unchecked_losses: dict[int, Tensor] = {}  # by step
        self._logged_steps = range(0)

    def minimize_loss[Inputs](
        self,
        draw_inputs: Callable[[int], Inputs],
        compute_loss: Callable[[Inputs], Tensor],
        steps: range,
        on_step_end: StepCallback | None = None,
    ) -> None:
        """Run a part of the schedule.

        Args:
            draw_inputs: Returns a tensor or a tuple of tensors on the device, for the step with a given index. It
                runs before every step, and may also update in place a tensor that `compute_loss` reads.
            compute_loss: Returns the loss of those inputs. It may be captured as a CUDA graph until this call
                returns, so its operators must depend only on the inputs' shapes, and must not synchronize.
            steps: The indices of the steps to run.
            on_step_end: Called after each update of the parameters.

        Raises:
            FloatingPointError: If a loss is not finite. This is checked at intervals, and after the last step.
        """
        run_step: Callable[[Inputs], Tensor] = partial(self._run_step, compute_loss)
        if should_capture(self._device, len(steps)):
            run_step = GraphedStep(run_step, self._optimizer)
        self._logged_steps = steps[:: -max(len(steps) // _LOG_LINE_COUNT, 1)]
        for step in steps:
            self._current_rate.fill_(self._compute_learning_rate(step))
            self._unchecked_losses[step] = run_step(draw_inputs(step))
            if len(self._unchecked_losses) >= _LOSS_CHECK_INTERVAL:
                self._check_losses()
            if on_step_end:
                on_step_end(step)
            HEARTBEAT.record_beat()
        self._check_losses()

    def get_state(self) -> Weights:
        """Return the optimizer's state, under names that can be merged with a model's.

        Raises:
            FloatingPointError: If a loss since the last check was not finite, so that no checkpoint stores its update.
        """
        self._check_losses()
        state = {
            f"{index}.{name}": tensor
            for index, parameter_state in self._optimizer.state_dict()["state"].items()
            for name, tensor in parameter_state.items()
        }
        return add_prefix(_STATE_PREFIX, state) | add_prefix(_MUON_PREFIX, self._muon.get_state())

    def load_state(self, state: Weights) -> None:
        """Load the entries of `state` that came from `get_state`, and ignore the others."""
        muon_state = select_prefix(_MUON_PREFIX, state)
        if self._muon.get_state() and not muon_state:
            return  # in formats 1 to 3 AdamW had every kernel, so its indices do not apply
        self._muon.load_state(muon_state)
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        for key, tensor in select_prefix(_STATE_PREFIX, state).items():
            index, name = key.split(".")
            parameter = parameters[int(index)]
            # Fused AdamW iterates over raw memory, so each moment needs the layout of its parameter.
            restored = torch.empty_like(parameter).copy_(tensor) if tensor.ndim else tensor.to(parameter.device)
            self._optimizer.state[parameter][name] = restored

    def _run_step[Inputs](self, compute_loss: Callable[[Inputs], Tensor], inputs: Inputs) -> Tensor:
        loss = compute_loss(inputs)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM, foreach=True)
        self._muon.step()  # first, since it clears its gradients, so that AdamW skips its kernels
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss.detach()

    def _check_losses(self) -> None:
        """Read the losses since the last check from the device, and log those of `_logged_steps`."""
        if not self._unchecked_losses:
            return
        losses = torch.stack(list(self._unchecked_losses.values())).tolist()
        for step, loss in zip(self._unchecked_losses, losses, strict=True):
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss became {loss} at step {step}")
            if step in self._logged_steps:
                HEARTBEAT.log_lines.append(f"step {step + 1} of {self._total_steps}: loss {loss:.4g}")
        self._unchecked_losses.clear()

    def _compute_learning_rate(self, step: int) -> float:
        warmup_steps = min(self._total_steps // 10, _MAX_WARMUP_STEPS) + 1
        decay_factor = 1 - (1 - _FINAL_RATE_FACTOR) * step / self._total_steps
        return self._learning_rate * min((step + 1) / warmup_steps, decay_factor)


@contextmanager
def revert_if_worse(module: nn.Module, compute_loss: Callable[[], Tensor]) -> Iterator[None]:
    """Restore the weights of `module` if `compute_loss` is higher, or NaN, after the `with` block."""
    compute_loss = torch.no_grad()(compute_loss)
    initial_weights = deepcopy(module.state_dict())
    initial_loss = compute_loss()
    yield
    if not compute_loss() <= initial_loss:
        module.load_state_dict(initial_weights)
        HEARTBEAT.log_lines.append("the loss rose, so the initial weights were restored")
