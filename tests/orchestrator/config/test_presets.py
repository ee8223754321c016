import pytest
from simulation import RecordingWatcher, TablePool, simulate_run

from ghostgraft import InputError
from ghostgraft.orchestrator.config.loading import apply_resume_settings, load_config
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.workers.jobs import Train

PATH_SETTINGS = {"data": "data", "out": "run"}


def test_rubber_ring_is_the_first_paper():
    config = load_config(PATH_SETTINGS | {"preset": "rubber-ring"})
    assert (config.model, config.preprocess, config.epochs, config.keep) == ("yolov5s-classic", "ring", 300, "best")
    assert (config.task, config.strategy, config.protocol) == ("search", "greedy", "scratch")
    assert (config.early_stopping, config.rounds, config.trials) == (False, None, None)


def test_gd_yolo_is_the_second_papers_ablation():
    config = load_config(PATH_SETTINGS | {"preset": "gd-yolo"})
    assert (config.task, config.imgsz, config.epochs, config.batch) == ("compare", 640, 250, 32)
    assert [(plan.count("ghostv2"), plan.count("dcn")) for plan in config.plan] == [(4, 0), (4, 4)]


@pytest.mark.parametrize("task", [None, "search", "compare"])
@pytest.mark.parametrize("preset", ["rubber-ring", "gd-yolo"])
def test_a_preset_is_overridden_by_file_and_flags_and_is_idempotent(tmp_path, preset, task):
    file = tmp_path / "run.yaml"
    file.write_text(f"preset: {preset.upper()}\nepochs: 5\nimgsz: 96\npreprocess: None")
    config = load_config(PATH_SETTINGS | {"imgsz": 64, "task": task, "batch": None}, file)
    assert (config.epochs, config.imgsz, config.preprocess) == (5, 64, "none")
    assert bool(getattr(config, "plan", None)) == (config.task == "compare")
    assert load_config(config.model_dump(mode="json", exclude_unset=True)) == config
    assert apply_resume_settings(config, {}) == config


def test_an_unknown_preset_is_refused():
    with pytest.raises(InputError, match="'rubber-ring' or 'gd-yolo'"):
        load_config(PATH_SETTINGS | {"preset": "rubber", "model": "yolov5n"})


def test_the_first_paper_trains_everything_in_full_and_keeps_the_last_plan_not_below_the_baseline(tmp_path):
    """Sites 5 and 6 lower the score, and all six lose more than the default drop."""
    costs = {1: 0, 2: 0, 3: 0, 4: 0, 5: 0.6, 6: 0.7, 7: 5, 8: 6}
    pool = TablePool(costs)
    watcher = RecordingWatcher()
    run = simulate_run(tmp_path, pool, watcher, preset="rubber-ring")
    assert get_best_trial(run).plan == "1=ghost,2=ghost,3=ghost,4=ghost,5=ghost,6=ghost"
    assert run.result.reason == "the winner of round 7 scored below the baseline"
    training_count = 1 + sum(range(2, 9))
    assert sum(job.steps for job in pool.jobs if isinstance(job, Train)) == 400 * training_count
    cost_estimate, time_estimate = (message for message in watcher.messages if message.startswith("Estimated"))
    assert cost_estimate == "Estimated cost: up to 37 trainings, each of 40 epochs on 160 images at 64 px."
    assert "up to about 13 min" in time_estimate  # 19 consecutive trainings of 42 s, with evaluation
