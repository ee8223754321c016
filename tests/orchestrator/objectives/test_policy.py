"""Which selection policy a run gets, and what each policy does."""

import json

import pytest
from simulation import RecordingWatcher, SimulatedCrash, TablePool, simulate_run

from ghostgraft import show
from ghostgraft.orchestrator.config.loading import apply_resume_settings, load_config
from ghostgraft.orchestrator.objectives.policy import choose_policy_name, get_policy
from ghostgraft.orchestrator.objectives.selection import get_best_trial, get_kept_trials
from ghostgraft.orchestrator.storage.run_request import RunRequest
from ghostgraft.workers.jobs import MeasureSensitivity

COSTS = {1: 0.1, 2: 0.2, 3: 3.0}
OPTUNA_FLOPS = {"strategy": "optuna", "objective": "flops"}


def create_config(**settings):
    return load_config({"data": "data", "model": "yolov5n", "out": "run", **settings})


@pytest.mark.parametrize(
    ("settings", "expected_name"),
    [
        ({}, "multi_objective"),
        ({"objective": "params"}, "multi_objective"),
        ({"strategy": "ladder", "space": "ghost"}, "multi_objective"),
        ({"strategy": "ladder", "objective": "flops", "protocol": "scratch"}, "multi_objective"),
        ({"strategy": "optuna"}, "multi_objective"),
        (OPTUNA_FLOPS, "multi_objective"),
        ({"strategy": "optuna", "objective": "params"}, "multi_objective"),
        ({**OPTUNA_FLOPS, "protocol": "inherit", "space": {"options": ["ghost", "w50"]}}, "multi_objective"),
        ({"strategy": "optuna", "objective": "latency", "space": "ghost"}, "multi_objective"),
        ({**OPTUNA_FLOPS, "space": "ghost"}, "scalarized"),
        ({**OPTUNA_FLOPS, "space": {"options": ["ghost", "dcn"]}}, "scalarized"),
        ({**OPTUNA_FLOPS, "space": "full", "protocol": "scratch"}, "scalarized"),
        ({**OPTUNA_FLOPS, "space": "full", "deliver": "best"}, "scalarized"),
        ({**OPTUNA_FLOPS, "space": "full", "accuracy_weight": 0.94}, "scalarized"),
        ({**OPTUNA_FLOPS, "space": "full", "size_weight": 0.2}, "scalarized"),
        ({"strategy": "greedy"}, "scalarized"),
        ({"strategy": "greedy", "space": "full", "objective": "flops"}, "scalarized"),
        ({"preset": "rubber-ring"}, "scalarized"),
        ({"strategy": "greedy", "objective": "latency"}, "greedy_front"),
    ],
    ids=str,
)
def test_policy_of_a_new_run_is_the_same_when_it_is_queued_on_a_server(settings, expected_name):
    config = create_config(**settings)
    assert choose_policy_name(config) == expected_name
    request_json = RunRequest(config=config, allowed_directories=(), queued_at=0).model_dump_json()
    queued_config = RunRequest.model_validate_json(request_json).config
    assert choose_policy_name(queued_config) == expected_name
    assert choose_policy_name(apply_resume_settings(queued_config, {"trials": 100})) == expected_name


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ((900,), 1800, 1, 600)),
        ({"strategy": "ladder"}, ((0, 160, 600), 2000, 2, 600)),
        ({"strategy": "optuna"}, ((0, 160), 2000, 8, 600)),
        ({"strategy": "greedy", "objective": "latency"}, ((0, 160), 2000, 8, 600)),
        ({"strategy": "ladder", "protocol": "scratch"}, ((2500, 2500, 5000), 0, 3, 600)),
        ({"strategy": "greedy"}, ((0, 100), 2500, 8, 600)),
        ({"strategy": "greedy", "effort": 0.5, "early_stopping": False}, ((0, 50), 1250, 1, 300)),
        ({"protocol": "scratch"}, ((2500, 2500, 5000), 0, 3, 0)),
    ],
    ids=str,
)
def test_schedule_of_a_training_of_10_000_steps(settings, expected):
    config = create_config(**settings)
    schedule = get_policy(choose_policy_name(config)).create_schedule(config, epoch_count=100, steps_per_epoch=100)
    actual = (schedule.rung_steps, schedule.finalist_steps, schedule.reduction_factor, schedule.block_fitting_steps)
    assert actual == expected


@pytest.mark.parametrize(("objective", "cost_name"), [("flops", "FLOPs"), ("params", "parameters")])
def test_optuna_gives_a_front_for_a_size_objective(tmp_path, objective, cost_name):
    pool = TablePool(COSTS)
    watcher = RecordingWatcher()
    simulate_run(tmp_path, pool, watcher, space="full", strategy="optuna", objective=objective, early_stopping=False)
    summary = show(tmp_path)
    assert summary.selection_policy == "multi_objective"
    assert summary.best.plan == "1=ghost,2=ghost"
    assert {point.plan: point.rejection_code for point in summary.front}[summary.best.plan] is None
    assert len(summary.front) > 1
    assert MeasureSensitivity in {type(job) for job in pool.jobs}
    assert watcher.messages[0].startswith(
        f"Multi-objective search: it finds the Pareto front of mAP50-95 and {cost_name}"
    )
    assert not any("score" in message for message in watcher.messages)


def test_scalarized_search_states_its_formula_first_and_has_no_front(tmp_path):
    pool = TablePool(COSTS)
    watcher = RecordingWatcher()
    run = simulate_run(tmp_path, pool, watcher, space="full", **OPTUNA_FLOPS, accuracy_weight=0.8, size_weight=0.2)
    formula = "0.8 * mean(mAP50, mAP50-95) - 0.2 * FLOPs / baseline FLOPs"
    assert watcher.messages[0].startswith(f"Scalarized search: it maximizes score = {formula}")
    assert watcher.messages[0].endswith("Total steps by rung: 0, 10; finalists 110.")
    assert watcher.messages[1].startswith("Baseline: score 0.2000, ")
    summary = show(tmp_path)
    assert (summary.selection_policy, summary.score_formula, summary.front) == ("scalarized", formula, [])
    assert MeasureSensitivity not in {type(job) for job in pool.jobs}
    assert min(trial.rung for trial in get_kept_trials(run) if trial.round) >= run.manifest.schedule.last_rung


def test_greedy_search_for_latency_ranks_by_the_score_and_delivers_from_the_front(tmp_path):
    pool = TablePool(COSTS)
    watcher = RecordingWatcher()
    run = simulate_run(tmp_path, pool, watcher, objective="latency")
    assert watcher.messages[0].startswith("Multi-objective search")
    assert "score = 0.94 * mean(mAP50, mAP50-95) - 0.06 * latency / baseline latency" in watcher.messages[0]
    assert MeasureSensitivity not in {type(job) for job in pool.jobs}
    assert run.rounds.rows[0].plan == "1=ghost"
    summary = show(tmp_path)
    assert summary.selection_policy == "greedy_front"
    assert [point.plan for point in summary.front if not point.rejection_code][:1] == [summary.best.plan]


def test_format_3_run_of_optuna_for_flops_resumes_as_a_scalarized_search(tmp_path):
    with pytest.raises(SimulatedCrash):
        simulate_run(tmp_path, TablePool(COSTS, crash_after=1), space="full", **OPTUNA_FLOPS)
    manifest_path = tmp_path / "run.json"
    manifest = json.loads(manifest_path.read_text())
    assert manifest.pop("selection_policy") == "multi_objective"
    del manifest["config"]["uses_paper_method"]
    manifest_path.write_text(json.dumps(manifest | {"format_version": 3}))

    for trial_limit in (2, 4):  # the second resume reads the upgraded manifest
        watcher = RecordingWatcher()
        simulate_run(tmp_path, TablePool(COSTS), watcher, trials=trial_limit)
        assert watcher.messages[0].startswith("Scalarized search")
        assert (show(tmp_path).selection_policy, show(tmp_path).front) == ("scalarized", [])


class ClassLosingPool(TablePool):
    """Every plan loses the second class, with no effect on the mean."""

    def compute_result(self, job):
        return super().compute_result(job).model_copy(update={"class_ap": (0.9, 0.1) if job.plan else (0.5, 0.5)})


@pytest.mark.parametrize(
    ("objective", "max_drop", "expected_plan"),
    [("params", 99, ""), ("params", 100, "1=ghost"), ("latency", 99, ""), ("latency", 100, "1=ghost")],
)
def test_lost_class_is_accepted_only_with_max_drop_100(tmp_path, objective, max_drop, expected_plan):
    run = simulate_run(tmp_path, ClassLosingPool({1: 0}), objective=objective, max_drop=max_drop)
    assert get_best_trial(run).plan == expected_plan


@pytest.mark.parametrize(("strategy", "expected_plan"), [("greedy", ""), ("ladder", "1=ghost")])
def test_score_below_the_baseline_is_rejected_only_by_a_scalarized_search(tmp_path, strategy, expected_plan):
    run = simulate_run(tmp_path, TablePool({1: 0.5}), strategy=strategy)
    assert run.rounds.rows[0].score < run.baseline.score
    assert get_best_trial(run).plan == expected_plan


def test_scalarized_search_rejects_a_trial_above_max_params(tmp_path):
    run = simulate_run(tmp_path, TablePool({1: 0}), max_params=949)
    assert run.rounds.rows[0].score > run.baseline.score
    assert get_best_trial(run).plan == ""


def test_front_rejects_a_more_accurate_model_that_is_larger(tmp_path):
    simulate_run(tmp_path, TablePool({1: 3}), options=("wide",), space="full", strategy="optuna", objective="params")
    summary = show(tmp_path)
    [point] = summary.front
    assert (point.rejection_code, point.objection) == ("no_gain", "1.05x the baseline's parameters: not smaller")
    assert summary.best.plan == ""
