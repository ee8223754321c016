"""Compare the time to a good Ghost plan with that of Ray Tune and ASHA calling `YOLO.train`, as a user would write it.

    python benchmarks/search_cost.py DATA --imgsz 96 --epochs 20 --keep DIRECTORY
    python benchmarks/asha.py DIRECTORY --goal score
    python benchmarks/asha.py DIRECTORY --goal size

DIRECTORY's teacher is a yolov5n. Tune samples plans with Optuna, and trains each as the teacher was trained, starting
from its weights where their shapes match. It stops at the first epoch that is as good as ghostgraft's model, or after
--timeout-factor times ghostgraft's wall time. Keep the machine otherwise idle.

Tune is judged only by its own objective. With `score` that is the paper's score, as for ghostgraft's search. With
`size` it is the size and accuracy of ghostgraft's model: Tune is told that size, and tries the smallest plan first.
"""

import os
import tempfile
import time
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas
import yaml
from common import create_parser
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from stock import TEACHER_FILE, create_offline_environment

from ghostgraft import show
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.workers.cluster.connection import connect_to_ray

GHOST_MODULES = {"Conv": "GhostConv", "C3": "C3Ghost"}
MAP50_KEY = "metrics/mAP50(B)"
MAP50_95_KEY = "metrics/mAP50-95(B)"
SIZE_TOLERANCE = 0.02  # as a share of the teacher's parameters
MAP50_95_TOLERANCE = 0.01


@dataclass(frozen=True)
class Metrics:
    size_ratio: float  # parameters, relative to the teacher's
    map50: float
    map50_95: float

    @property
    def score(self) -> float:
        return 0.94 * (self.map50 + self.map50_95) / 2 - 0.06 * self.size_ratio

    def __str__(self) -> str:
        return f"{self.size_ratio - 1:+.1%} parameters, mAP50-95 {self.map50_95:.3f}, score {self.score:.3f}"


@dataclass(frozen=True)
class Goal:
    """Reach the score of `reference`, or if `matches_size` is true, its size and mAP50-95."""

    reference: Metrics
    matches_size: bool

    def compute_objective(self, metrics: Metrics) -> float:
        return metrics.score - self._compute_excess_size(metrics) if self.matches_size else metrics.score

    def is_met(self, metrics: Metrics) -> bool:
        if not self.matches_size:
            return metrics.score >= self.reference.score
        is_accurate = metrics.map50_95 >= self.reference.map50_95 - MAP50_95_TOLERANCE
        return is_accurate and self._compute_excess_size(metrics) == 0

    def _compute_excess_size(self, metrics: Metrics) -> float:
        return max(metrics.size_ratio - self.reference.size_ratio - SIZE_TOLERANCE, 0)


@dataclass(frozen=True)
class TrialSetup:
    """What all of Tune's trials share."""

    teacher_path: Path
    teacher_yaml: dict[str, Any]
    teacher_params: int
    train_settings: dict[str, Any]
    environment: dict[str, str]


def train_plan(is_ghost_by_site: dict[str, bool], goal: Goal, setup: TrialSetup) -> None:
    """Run one Tune trial, which reports after every epoch."""
    os.environ.update(setup.environment)  # ultralytics reads these on import
    import torch
    import ultralytics

    ultralytics.settings.update(raytune=False)
    model_yaml = deepcopy(setup.teacher_yaml)
    for site, layer in enumerate(model_yaml["backbone"] + model_yaml["head"]):
        if is_ghost_by_site.get(str(site)):
            layer[2] = GHOST_MODULES[layer[2]]

    def report_epoch(trainer: "ultralytics.engine.trainer.BaseTrainer") -> None:
        size_ratio = sum(parameter.numel() for parameter in trainer.model.parameters()) / setup.teacher_params
        metrics = Metrics(size_ratio, trainer.metrics[MAP50_KEY], trainer.metrics[MAP50_95_KEY])
        objective = goal.compute_objective(metrics)
        tune.report({"objective": objective, "is_goal_met": goal.is_met(metrics), "description": str(metrics)})

    with tempfile.TemporaryDirectory() as directory:
        yaml_path = Path(directory, "yolov5n.yaml")
        yaml_path.write_text(yaml.safe_dump(model_yaml))
        model = ultralytics.YOLO(yaml_path).load(str(setup.teacher_path))
        model.add_callback("on_train_start", lambda trainer: torch.set_num_threads(1))
        model.add_callback("on_fit_epoch_end", report_epoch)
        model.train(**setup.train_settings, project=directory, device="cpu", cache="ram", plots=False)


def describe_result(result: dict[str, Any]) -> str:
    return f"{result['description']}, at epoch {result['training_iteration']}"


class GoalStopper(tune.Stopper):
    """Stops all trials at the first result that meets the goal."""

    def __init__(self) -> None:
        self.winner_description: str | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if result["is_goal_met"] and not self.winner_description:
            self.winner_description = describe_result(result)
        return False

    def stop_all(self) -> bool:
        return self.winner_description is not None


def convert_to_stock_scale(summary: Summary, teacher_epochs: pandas.DataFrame) -> Metrics:
    """Return the delivered model's metrics on the scale of `YOLO.val`.

    The two evaluations differ, so its difference from the teacher in ghostgraft's is added to the teacher's result in
    `teacher_epochs`, which is the results.csv of `YOLO.train`.
    """
    teacher = teacher_epochs.loc[teacher_epochs[MAP50_95_KEY].idxmax()]
    return Metrics(
        size_ratio=summary.best.params / summary.baseline.params,
        map50=float(teacher[MAP50_KEY]) + summary.best.map50 - summary.baseline.map50,
        map50_95=float(teacher[MAP50_95_KEY]) + summary.best.map50_95 - summary.baseline.map50_95,
    )


def run_tune(
    goal: Goal, setup: TrialSetup, sites: list[str], stopper: GoalStopper, timeout: float
) -> tune.ExperimentAnalysis:
    epochs = setup.train_settings["epochs"]
    initial_plans = [dict.fromkeys(sites, True)] if goal.matches_size else None
    scheduler = tune.schedulers.ASHAScheduler(
        metric="objective", mode="max", max_t=epochs, grace_period=max(epochs // 4, 1), reduction_factor=3
    )
    with connect_to_ray(None), tempfile.TemporaryDirectory() as storage_directory:
        return tune.run(
            tune.with_parameters(train_plan, goal=goal, setup=setup),
            config={site: tune.choice([False, True]) for site in sites},
            search_alg=OptunaSearch(metric="objective", mode="max", seed=0, points_to_evaluate=initial_plans),
            scheduler=scheduler,
            num_samples=-1,
            max_concurrent_trials=os.cpu_count(),  # or plans are sampled before there are results to learn from
            raise_on_failed_trial=False,
            stop=stopper,
            time_budget_s=timeout,
            storage_path=storage_directory,
            verbose=0,
        )


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, help="The --keep directory of search_cost.py.")
    parser.add_argument("--goal", choices=["score", "size"], default="score")
    parser.add_argument("--timeout-factor", type=float, default=15, help="Tune's limit, in ghostgraft's wall times.")
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    manifest = open_run(directory / "ghost").manifest
    summary = show(directory / "ghost")
    search_seconds = float((directory / "ghost.seconds").read_text())
    reference = convert_to_stock_scale(summary, pandas.read_csv(directory / "stock" / "results.csv"))
    setup = TrialSetup(
        teacher_path=directory / TEACHER_FILE,
        teacher_yaml=manifest.model_spec["yaml"],
        teacher_params=summary.baseline.params,
        train_settings={
            "data": str(directory / "data" / "data.yaml"),
            "imgsz": manifest.imgsz,
            "epochs": manifest.schedule.epoch_count,
        },
        environment=create_offline_environment(directory),
    )
    goal = Goal(reference, matches_size=arguments.goal == "size")
    sites = [str(site) for site in manifest.space.options]
    stopper = GoalStopper()

    start_time = time.perf_counter()
    trials = run_tune(goal, setup, sites, stopper, arguments.timeout_factor * search_seconds).trials
    seconds = time.perf_counter() - start_time

    failed_count = sum(trial.status == trial.ERROR for trial in trials)
    print(f"ghostgraft, in {search_seconds:.0f} s: {reference}.")
    print(
        f"ASHA, in {seconds:.0f} s ({seconds / search_seconds:.1f}x): {stopper.winner_description or 'goal not met'}."
    )
    print(f"It started {len(trials)} trials, of which {failed_count} failed:")
    for trial in trials:
        if "description" in trial.last_result:
            print(f"  {describe_result(trial.last_result)}")


if __name__ == "__main__":
    main()
