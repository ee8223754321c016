import pytest
from simulation import SimulatedCrash, TablePool, simulate_run

from ghostgraft import show
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_request import RunRequest, write_request


def test_cost_is_summed_over_every_job(tmp_path):
    pool = TablePool({1: 0.1, 2: 0.2, 3: 0.3})
    simulate_run(tmp_path, pool, rounds=1)
    summary = show(tmp_path)
    assert dict(summary.cost) == {"baseline_seconds": 3, "search_seconds": len(pool.jobs) - 3}
    assert summary.warning is None


def test_weak_baseline_gives_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("simulation.BASELINE_ACCURACY", 0.001)
    simulate_run(tmp_path, TablePool({1: 0}), min_baseline_map50=0)
    assert "detects almost nothing" in show(tmp_path).warning


def test_interrupted_run_resumes_automatically_only_if_it_was_submitted_and_not_stopped(tmp_path):
    with pytest.raises(SimulatedCrash):
        simulate_run(tmp_path, TablePool({1: 0}, crash_after=0))
    assert not show(tmp_path).resumes_automatically
    run = open_run(tmp_path)
    write_request(run.directory, RunRequest(config=run.manifest.config, allowed_directories=(), queued_at=0))
    assert show(tmp_path).resumes_automatically
    run.directory.stop_marker.touch()
    assert not show(tmp_path).resumes_automatically
