import pytest
from simulation import SimulatedCrash, TablePool, simulate_run

from ghostgraft.workers.jobs import Checkpoint, LostAttempt


def test_checkpoint_survives_the_driver_and_a_lost_attempt_is_recorded(tmp_path):
    received_weights = []

    class CrashingPool(TablePool):
        def run_jobs(self, jobs):
            yield jobs[0], LostAttempt(error="Its node died.", loss_cause="node_died", seconds=3)
            yield jobs[0], Checkpoint(b"epoch 7")
            raise SimulatedCrash

    class RecordingPool(TablePool):
        def compute_result(self, job):
            received_weights.append([path.read_bytes() for path in job.weights])
            return super().compute_result(job)

    with pytest.raises(SimulatedCrash):
        simulate_run(tmp_path, CrashingPool({1: 0}))
    run = simulate_run(tmp_path, RecordingPool({1: 0}))
    assert received_weights[:2] == [[b"epoch 7"], [b"weights"]]
    assert [(record.kind, record.name, record.loss_cause) for record in run.auxiliary_jobs.rows[:2]] == [
        ("lost", "teacher-150", "node_died"),
        ("teacher", "teacher-150", None),
    ]
    assert not list(tmp_path.rglob("*.checkpoint.*"))
