"""What keeps a search with many trials or many workers fast."""

import optuna
import pytest
from simulation import TablePool, simulate_run

from ghostgraft.orchestrator.storage.records import RoundRecord
from ghostgraft.orchestrator.storage.table import Table
from ghostgraft.orchestrator.strategies import tpe
from ghostgraft.workers.jobs import Distill


def test_plan_with_the_longest_previous_rung_starts_first(tmp_path):
    batches = []

    class UnevenPool(TablePool):
        def run_jobs(self, jobs):
            batches.append([job.plan.sites for job in jobs if isinstance(job, Distill)])
            return super().run_jobs(jobs)

        def compute_result(self, job):
            seconds = {(2,): 3, (3,): 2}.get(job.plan.sites, 1)
            return super().compute_result(job).model_copy(update={"seconds": seconds})

    simulate_run(tmp_path, UnevenPool({1: 0.1, 2: 0.2, 3: 0.3}), rounds=1, early_stopping=False)
    assert [batch for batch in batches if len(batch) == 3][-2:] == [[(1,), (2,), (3,)], [(2,), (3,), (1,)]]


def test_tpe_study_holds_the_recent_trials_and_the_best_older_ones(tmp_path, monkeypatch):
    studies = []
    create_study = optuna.create_study

    def record_study(**options):
        studies.append(create_study(**options))
        return studies[-1]

    monkeypatch.setattr(tpe, "_MAX_RECENT_TRIALS", 8)
    monkeypatch.setattr(tpe, "_MAX_OLDER_TRIALS", 2)
    monkeypatch.setattr(optuna, "create_study", record_study)
    run = simulate_run(tmp_path, TablePool(dict.fromkeys(range(1, 9), 0.1)), strategy="optuna", rounds=4)
    study_values = [trial.value for trial in studies[-1].trials if trial.value is not None]
    older_scores = sorted(trial.score for trial in run.trials.rows if trial.round in (1, 2) and trial.rung == 1)
    assert len(study_values) == 10
    assert study_values[:2] == pytest.approx(older_scores[-2:])


def test_rows_of_one_append_fill_consecutive_files(tmp_path, monkeypatch):
    monkeypatch.setattr("ghostgraft.orchestrator.storage.table._ROWS_PER_FILE", 3)
    rows = [RoundRecord(round=round_number) for round_number in range(8)]
    table = Table(tmp_path, RoundRecord)
    table.append(rows[0])
    table.append(*rows[1:])
    assert Table(tmp_path, RoundRecord).rows == table.rows == rows
