"""The methods that alternatives.py compares with a search."""

import random
import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
import torch_pruning
from experiment import Entry, Experiment, LocalWorker

from ghostgraft.orchestrator.objectives.cost_model import CostModel
from ghostgraft.orchestrator.objectives.scheduling import ScheduleBuilder
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.storage.run import SearchRun, open_run
from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.jobs import Distill, FitBlock, JobResult
from ghostgraft.workers.tasks.batches import BatchSampler

WARM_UP_STEPS = 2  # torch selects its kernels in the first step
TIMED_STEPS = 40


class Method:
    """A way to get a faster model. By default it has one setting that trades accuracy for speed."""

    title: str
    needs_teacher = True  # if false, the teacher's training time is added to its budget

    def list_settings(self, experiment: Experiment) -> Sequence[float]:
        return ()

    def build_entry(self, experiment: Experiment, setting: Any) -> Entry:
        """Return the model for `setting`, before training."""
        raise NotImplementedError

    def build_calibrated_entry(self, experiment: Experiment, setting: float) -> Entry:
        """Return an untrained model whose latency is representative.

        Without BatchNorm statistics its activations would decay into denormal numbers, which are slow.
        """
        entry = self.build_entry(experiment, setting)
        for module in entry.model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        sampler = BatchSampler(experiment.load_splits(entry.imgsz).train, 4, experiment.device)
        entry.model.train()
        entry.model(sampler.draw_batch(0, 0, mosaic=False).images)
        return entry

    def produce_entry(self, experiment: Experiment, setting: Any) -> Entry:
        """Return the method's final model. By default it trains for the search's summed time."""
        budget_seconds = experiment.read_result("search")["seconds"]
        if not self.needs_teacher:
            budget_seconds += experiment.read_result("teacher")["seconds"]
        entry = self.build_entry(experiment, setting)
        experiment.train_entry(entry, WARM_UP_STEPS)
        start_time = time.process_time()
        experiment.train_entry(entry, TIMED_STEPS)
        seconds_per_step = (time.process_time() - start_time) / TIMED_STEPS
        return experiment.train_entry(entry, round(budget_seconds / seconds_per_step))


class NarrowerModel(Method):
    title = "A narrower YOLO, from scratch"
    needs_teacher = False

    def list_settings(self, experiment: Experiment) -> Sequence[float]:
        return 1 / 8, 1 / 16, 1 / 32

    def build_entry(self, experiment: Experiment, width: float) -> Entry:
        model_yaml = experiment.teacher.yaml | {"scales": {"n": [0.33, width, 1024]}}
        torch.manual_seed(0)
        model = ModelSpec(yaml=model_yaml, classes=experiment.dataset.classes).build_model()
        return Entry(model, experiment.imgsz, f"width {width:g}")


class UniformPruning(Method):
    title = "torch-pruning, uniform, then fine-tuned"

    def list_settings(self, experiment: Experiment) -> Sequence[float]:
        return 0.375, 0.5, 0.625, 0.75

    def build_entry(self, experiment: Experiment, pruning_ratio: float) -> Entry:
        model = deepcopy(experiment.teacher).train().requires_grad_(True)
        head = model.model[-1]
        pruner = torch_pruning.pruner.GroupNormPruner(
            model,
            torch.zeros(1, 3, experiment.imgsz, experiment.imgsz),
            importance=torch_pruning.importance.GroupMagnitudeImportance(),
            pruning_ratio=pruning_ratio,
            round_to=8,
            ignored_layers=[head.dfl, *(branch[-1] for branch in (*head.cv2, *head.cv3))],
        )
        pruner.step()
        return Entry(model, experiment.imgsz, f"{pruning_ratio:.0%} of the channels pruned")


class SmallerInput(Method):
    title = "A smaller input, fine-tuned"

    def list_settings(self, experiment: Experiment) -> Sequence[float]:
        return range(experiment.imgsz - 32, 32, -32)

    def build_entry(self, experiment: Experiment, imgsz: int) -> Entry:
        return Entry(deepcopy(experiment.teacher), imgsz, f"{imgsz} px")


class Yolo26(SmallerInput):
    title = "yolo26n, from scratch"
    needs_teacher = False

    def build_entry(self, experiment: Experiment, imgsz: int) -> Entry:
        return Entry(experiment.build_model("yolo26n"), imgsz, f"{imgsz} px")


class PaperPlan(Method):
    """The first paper's six Ghost layers. It cannot reach the latency, so it gets only the steps of `--space ghost`."""

    title = "The paper's plan"

    def produce_entry(self, experiment: Experiment, setting: object) -> Entry:
        worker = LocalWorker(experiment)
        plan = Plan.from_choices(dict.fromkeys((6, 7, 17, 20, 21, 23), "ghost"))
        blocks = [worker.run_job(FitBlock, Plan((choice,)), steps=600).artifact for choice in plan]
        result = worker.run_job(Distill, plan, blocks, steps=experiment.training_steps // 4)
        return Entry(worker.restore_model(plan, result), experiment.imgsz, plan.format_summary())


class RandomSearch(Method):
    """Random plans near the delivered model's latency, with the search's pruning, distillation and rungs."""

    title = "Random search in the same space"
    PLAN_COUNT = 64  # as many evaluations as the search spends on sensitivity and on its first rung
    SURVIVOR_COUNTS = (8, 4, 2)  # in the two later rungs, and as finalists

    def produce_entry(self, experiment: Experiment, setting: object) -> Entry:
        run = open_run(experiment.run_directory)
        ladder_config = run.manifest.config.model_copy(update={"strategy": "ladder"})
        lengths = (run.manifest.schedule.epoch_count, run.manifest.schedule.steps_per_epoch)
        schedule = ScheduleBuilder(ladder_config, *lengths).build_front_schedule()
        worker = LocalWorker(experiment)
        results = {plan: worker.run_job(Distill, plan) for plan in self._sample_plans(run)}
        step_counts = (*schedule.rung_steps[1:], schedule.finalist_steps)
        for survivor_count, steps in zip(self.SURVIVOR_COUNTS, step_counts, strict=True):
            survivors = self._rank_plans(results)[:survivor_count]
            results = {plan: self._distill_plan(worker, plan, results[plan], steps) for plan in survivors}
        winner = self._rank_plans(results)[0]
        return Entry(worker.restore_model(winner, results[winner]), experiment.imgsz, str(winner))

    def _sample_plans(self, run: SearchRun) -> list[Plan]:
        space = run.manifest.space
        speedups = {Plan.parse(record.plan): record.speedup for record in run.auxiliary_jobs.rows if record.speedup}
        cost_model = CostModel.from_speedups(space, speedups, 1)
        target_cost = cost_model(Plan.parse(get_best_trial(run).plan))
        rng = random.Random(0)
        plans: list[Plan] = []
        while len(plans) < self.PLAN_COUNT:
            density = rng.random()
            choices = {site: rng.choice(options) for site, options in space.options.items() if rng.random() < density}
            plan = space.normalize_plan(Plan.from_choices(choices))
            if 0.9 <= cost_model(plan) / target_cost <= 1.05 and plan not in plans:
                plans.append(plan)
        return plans

    @staticmethod
    def _rank_plans(results: dict[Plan, JobResult]) -> list[Plan]:
        return sorted(results, key=lambda plan: -(results[plan].map50_95 or 0))

    @staticmethod
    def _distill_plan(worker: LocalWorker, plan: Plan, previous: JobResult, steps: int) -> JobResult:
        artifacts = [previous.artifact] if previous.artifact else []
        return worker.run_job(Distill, plan, artifacts, is_composed=bool(artifacts), steps=steps, seed=steps)


METHODS: dict[str, Method] = {
    "narrower": NarrowerModel(),
    "pruned": UniformPruning(),
    "yolo26": Yolo26(),
    "smaller": SmallerInput(),
    "paper": PaperPlan(),
    "random": RandomSearch(),
}
