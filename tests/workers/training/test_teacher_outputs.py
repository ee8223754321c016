from unittest.mock import Mock

import pytest
import torch

from ghostgraft.workers.device import Device
from ghostgraft.workers.training import teacher_outputs
from ghostgraft.workers.training.teacher_outputs import TeacherOutputCache


def count_misses(cache, seed, step_count):
    compute_outputs = Mock()
    for step in range(step_count):
        compute_outputs.return_value = {"scores": torch.tensor([seed, step]), "feats": []}
        cache.select_batch(seed, step)
        assert cache.get_outputs(compute_outputs)["scores"].tolist() == [seed, step]
    return compute_outputs.call_count


@pytest.mark.parametrize(("device_name", "expected_misses"), [("cpu", [5, 2, 5, 2]), ("cuda", [5, 5, 5, 5])])
def test_first_batches_of_the_latest_seed_are_cached_on_a_cpu(monkeypatch, device_name, expected_misses):
    monkeypatch.setattr(teacher_outputs, "MAX_CACHED_BYTES", 3 * 16)
    cache = TeacherOutputCache(Device(torch.device(device_name), torch.float32))
    assert [count_misses(cache, seed, step_count=5) for seed in (0, 0, 1, 1)] == expected_misses
