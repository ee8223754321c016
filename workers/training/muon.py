"""Muon: momentum whose update of each kernel is orthogonalized. It recovers a pruned model in far fewer steps.

`torch.optim.Muon` takes only matrices, and iterates in bf16, which is slow on most CPUs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ghostgraft.workers.weights import Weights

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_UPDATE_RMS = 0.2  # like that of AdamW, so that both can share a learning rate


class Muon:
    """Updates convolution kernels, each as a matrix with one row per output channel. No step synchronizes.

    Args:
        kernels: What to optimize.
        learning_rate: A scalar on their device, which the caller updates in place.
        weight_decay: Decoupled, as in AdamW.
    """

    def __init__(self, kernels: Sequence[nn.Parameter], learning_rate: Tensor, weight_decay: float) -> None:
        # Kernels of one shape are updated together, in batched operators.
        groups: dict[torch.Size, list[nn.Parameter]] = defaultdict(list)
        for kernel in kernels:
            groups[kernel.shape].append(kernel)
        self._groups = list(groups.values())
        self._momenta = [group[0].new_zeros(len(group), *group[0].flatten(1).shape) for group in self._groups]
        self._learning_rate = learning_rate
        self._weight_decay = weight_decay

    @torch.no_grad()
    def step(self) -> None:
        """Apply and clear the gradients. One that overflowed in fp16 counts as zero."""
        for kernels, momentum in zip(self._groups, self._momenta, strict=True):
            gradients = torch.stack([_take_gradient(kernel) for kernel in kernels]).flatten(2).nan_to_num(0, 0, 0)
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            directions = _orthogonalize(gradients.lerp(momentum, _MOMENTUM))
            updates = _UPDATE_RMS * math.sqrt(max(directions.shape[1:])) * directions.reshape(-1, *kernels[0].shape)
            updates = self._learning_rate * updates.add(torch.stack(list(kernels)), alpha=self._weight_decay)
            for kernel, update in zip(kernels, updates, strict=True):
                kernel.sub_(update)

    def get_state(self) -> Weights:
        return {str(index): momentum for index, momentum in enumerate(self._momenta)}

    def load_state(self, state: Weights) -> None:
        """Restore the momenta from `state`, a result of `get_state`."""
        for index, momentum in state.items():
            self._momenta[int(index)].copy_(momentum)


def _take_gradient(kernel: nn.Parameter) -> Tensor:
    gradient = torch.zeros_like(kernel) if kernel.grad is None else kernel.grad
    kernel.grad = None
    return gradient


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Return a batch of `matrices` with all singular values near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = matrices.bmm(matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
