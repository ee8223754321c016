"""The linear algebra of pruning. Feature maps are matrices here, with a row per position and a column per channel."""

from functools import lru_cache

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

_RIDGE = 1e-4


def flatten_positions(features: Tensor) -> Tensor:
    """Return NCHW `features` as a matrix."""
    return features.movedim(1, -1).flatten(0, -2)


def sample_positions(features: Tensor, max_count: int) -> Tensor:
    """Return up to `max_count` rows of NCHW `features`. All feature maps of one size give the same positions."""
    rows = flatten_positions(features)
    return rows[_sample_indices(len(rows), max_count, rows.device)]


@lru_cache(32)
def _sample_indices(row_count: int, max_count: int, device: torch.device) -> Tensor:
    permutation = torch.randperm(row_count, generator=torch.Generator().manual_seed(0))
    return permutation[:max_count].sort().values.to(device)


def solve_ridge_regression(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the matrix `mapping` for which `inputs @ mapping` approximates `targets`."""
    gram = (inputs.T @ inputs).double()
    gram.diagonal().mul_(1 + _RIDGE).add_(1e-6 * gram.diagonal().mean() + 1e-12)
    return torch.linalg.solve(gram, (inputs.T @ targets).double()).float()


def match_channels(features: Tensor, source_features: Tensor) -> Tensor:
    """Return, for each channel of `features`, the index of a similar channel of `source_features`.

    The indices are distinct if there are enough source channels.
    """
    distances = torch.cdist(features.T, source_features.T)
    if len(distances) > len(distances.T):
        return distances.argmin(dim=1)
    _, source_indices = linear_sum_assignment(distances.cpu().numpy())
    return torch.from_numpy(source_indices).to(features.device)


def select_channels(
    output_covariance: Tensor, gradient_covariance: Tensor | None, channel_count: int, group_count: int
) -> Tensor:
    """Greedily select the channels from which all channels can be reconstructed with the least cost in loss.

    Args:
        output_covariance: The uncentred covariance of a convolution's outputs.
        gradient_covariance: The same for the loss's gradient at these outputs, which weights the reconstruction
            error. None weights all channels equally.
        channel_count: The number of channels to select.
        group_count: The outputs are split into this many equal groups, and each group keeps as many channels.

    Returns:
        The ascending indices of the channels, on the CPU.
    """
    total_count = len(output_covariance)
    group_size = total_count // group_count
    identity = torch.eye(total_count, dtype=torch.float64)
    error_weights = identity if gradient_covariance is None else gradient_covariance.double().cpu()
    residual = output_covariance.double().cpu()  # what the selected channels do not explain
    weighted_residual = (error_weights + (0.05 * error_weights.diagonal().mean() + 1e-30) * identity) @ residual
    min_variance = 1e-9 * residual.diagonal().mean() + 1e-30
    is_selected = torch.zeros(group_count, group_size, dtype=torch.bool)
    for iteration in range(channel_count):
        gains = (residual * weighted_residual).sum(dim=0) / residual.diagonal().clamp(min=min_variance)
        group = iteration % group_count
        index_in_group = int(gains.view(group_count, -1)[group].masked_fill(is_selected[group], -torch.inf).argmax())
        is_selected[group, index_in_group] = True
        channel = group * group_size + index_in_group
        coefficients = residual[channel] / residual[channel, channel].clamp(min=min_variance)
        residual = residual - residual[:, channel].outer(coefficients)
        weighted_residual = weighted_residual - weighted_residual[:, channel].outer(coefficients)
    return torch.where(is_selected.flatten())[0]
