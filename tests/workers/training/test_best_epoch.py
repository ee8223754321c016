from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import run_job

from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.context import JobContext, WorkerSetup
from ghostgraft.workers.data.pixel_store import Splits
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.jobs import Train
from ghostgraft.workers.training import checkpoints
from ghostgraft.workers.worker import Worker

JOB = Train(name="", plan=Plan(), steps=8, completed_steps=0, total_steps=8)  # four epochs


@pytest.fixture
def worker(tiny, splits):
    few_images = Splits(splits.train.select(slice(8)), splits.val.select(slice(4)), splits.test)
    setup = WorkerSetup(tiny.spec, few_images, batch_size=4, seed=0, thread_count=1, use_gpu=False, keep_best=True)
    return Worker(setup)


def test_best_epoch_is_kept_across_rungs_and_checkpoints(worker, monkeypatch):
    validate_model = JobContext.validate_model

    def train_model(job, weight_files, epoch_maps):
        """The epochs get `epoch_maps` in order. The job's final validation is real."""
        remaining_maps = list(epoch_maps)

        def fake_validation(context, model):
            if not remaining_maps:
                return validate_model(context, model)
            epoch_map = remaining_maps.pop(0)
            return SimpleNamespace(compute_map=lambda: (epoch_map, epoch_map))

        monkeypatch.setattr(JobContext, "validate_model", fake_validation)
        result = run_job(worker, job, weight_files)
        assert not remaining_maps
        return result.artifact

    monkeypatch.setattr(checkpoints, "_MIN_INTERVAL_SECONDS", 0)
    second_epoch_weights = train_model(JOB, [], [0.1, 0.5, 0.2, 0.3])
    [third_epoch_checkpoint] = HEARTBEAT.pending_checkpoints
    assert train_model(JOB, [third_epoch_checkpoint], [0.3]) == second_epoch_weights
    assert train_model(JOB, [third_epoch_checkpoint], [0.6]) != second_epoch_weights
    first_rung = train_model(replace(JOB, steps=5), [], [0.1, 0.5])
    assert train_model(replace(JOB, steps=3, completed_steps=5), [first_rung], [0.2, 0.3]) == second_epoch_weights


def test_initial_weights_depend_on_the_seed(worker):
    def get_initial_weights(seed):
        return run_job(worker, replace(JOB, steps=0, seed=seed)).artifact

    first = get_initial_weights(0)
    assert get_initial_weights(1) != first
    assert get_initial_weights(0) == first
