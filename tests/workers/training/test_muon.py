import pytest
import torch
from torch import nn

from ghostgraft.workers.device import detect_device
from ghostgraft.workers.training.loop import TrainingLoop
from ghostgraft.workers.training.muon import Muon


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (16, 4, 1, 1)])
def test_first_update_has_the_singular_vectors_of_the_gradient_and_equal_singular_values(shape):
    torch.manual_seed(0)
    kernels = [nn.Parameter(torch.zeros(shape).contiguous(memory_format=torch.channels_last)) for _ in range(2)]
    gradients = [scale * torch.randn(shape) for scale in (1e-3, 1e3)]
    for kernel, gradient in zip(kernels, gradients, strict=True):
        kernel.grad = gradient.clone()
    Muon(kernels, torch.tensor(0.1), weight_decay=0).step()
    for kernel, gradient in zip(kernels, gradients, strict=True):
        left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
        assert torch.cosine_similarity(-kernel.flatten(), (left @ right).flatten(), dim=0) > 0.97
        assert kernel.square().mean().sqrt().item() == pytest.approx(0.1 * 0.2, rel=0.25)
        assert kernel.grad is None


def test_overflowed_gradient_leaves_only_the_weight_decay():
    kernel = nn.Parameter(torch.ones(4, 4, 1, 1))
    kernel.grad = torch.full_like(kernel, torch.inf)
    Muon([kernel], torch.tensor(0.1), weight_decay=0.5).step()
    torch.testing.assert_close(kernel.data, torch.full_like(kernel, 0.95))


def test_state_of_adamw_alone_restarts_both_optimizers():
    """Runs of formats 1 to 3 have such checkpoints."""
    layer = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.Conv2d(4, 1, 1))
    options = {"device": detect_device(use_gpu=False), "learning_rate": 0.1, "total_steps": 2}

    def run_step(loop, step):
        loop.minimize_loss(lambda _: torch.ones(1, 2, 3, 3), lambda inputs: layer(inputs).sum(), range(step, step + 1))

    old_loop = TrainingLoop(layer.parameters(), **options)
    run_step(old_loop, 0)
    loop = TrainingLoop(layer.parameters(), muon_parameters=[layer[0].weight], **options)
    loop.load_state(old_loop.get_state())
    weight = layer[0].weight.clone()
    run_step(loop, 1)
    assert not torch.equal(layer[0].weight, weight)
