import pytest
from helpers import build_once
from in_process import replace_ray

import ghostgraft
from ghostgraft import Watcher


@pytest.fixture(scope="session")
def delivered_search(rings, teacher_pt, tmp_path_factory):
    """The directory of a finished search with a Pareto front. Tests must not change it."""

    def run_search(directory):
        settings = {"objective": "params", "precision": "fp32", "trials": 3, "effort": 0.05, "max_drop": 0}
        with replace_ray():
            ghostgraft.search(
                data=rings, model=teacher_pt, out=directory / "run", gpus_per_trial=0, watcher=Watcher(), **settings
            )

    return build_once(tmp_path_factory, "delivered-search", run_search) / "run"
