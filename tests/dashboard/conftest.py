import shutil

import pytest
from browsing import ClusterPool, PruningPool, simulate_pruning_run, simulate_run


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A directory with one simulated run of each kind. Tests must not change them."""
    runs = tmp_path_factory.mktemp("runs")

    def should_fail(job):
        return 3 in job.plan.sites and len(job.plan) in (2, 3)

    simulate_run(runs / "greedy", ClusterPool(node_dies_at=25, should_fail=should_fail))
    simulate_run(runs / "optuna", strategy="optuna", trials=48, options=("ghost", "wide"))
    simulate_run(runs / "scratch", ClusterPool(crash_after=24), protocol="scratch")
    ladder_pool = PruningPool(int8_speedup=1.25)
    simulate_pruning_run(runs / "ladder", ladder_pool, holds_out=True)
    first_rung_2_index = next(index for index, job in enumerate(ladder_pool.jobs) if job.name.endswith("-2"))
    simulate_pruning_run(runs / "unfinished_ladder", PruningPool(crash_after=first_rung_2_index), holds_out=True)
    simulate_run(runs / "training_teacher", ClusterPool(crash_after=2))
    simulate_run(runs / "compared", task="compare", plan=["1=ghost", "2=ghost"])
    shutil.copytree(runs / "greedy", runs / "damaged")
    (runs / "damaged" / "trials" / "part-000000.parquet").write_bytes(b"PAR1")
    return runs
