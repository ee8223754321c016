"""The measurements before the first round: the latency of sample plans, and the sensitivity of each option."""

import math
import random
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ghostgraft.orchestrator.execution.job_names import BASE_PLAN_PREFIX, SAMPLE_LATENCY_PREFIX, SENSITIVITY_PREFIX
from ghostgraft.orchestrator.execution.job_runner import JobRunner, require_any_success
from ghostgraft.orchestrator.objectives.cost_model import CostModel
from ghostgraft.orchestrator.objectives.scoring import compute_drop, find_lost_classes, get_map50_95
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.orchestrator.strategies.base import Measurements
from ghostgraft.search_spaces.plan import ACTIVATION, IMGSZ, LEVELS, Choice, Plan
from ghostgraft.search_spaces.space import Space
from ghostgraft.workers.jobs import Distill, MeasureLatency, MeasureSensitivity, Pool, Precision, StudentJob

_SAMPLE_PLAN_COUNT = 8
_SAMPLE_REPETITIONS = 5
_MIN_RECOVERABLE_RATIO = 0.7  # of the baseline's mAP50-95, which a base plan must keep before any distillation
_QUICKLY_RECOVERED_RATIO = 0.03  # of the same


@dataclass(frozen=True)
class SensitivityAnalysis:
    """Measures plans that are not distilled.

    Attributes:
        run: A search whose baseline has been scored.
        job_runner: Runs and records the measurements.
        space: The run's space, without the blocks that could not be fitted.
        block_weights: The fitted weights of each replacement block.
    """

    run: SearchRun
    job_runner: JobRunner
    space: Space
    block_weights: Mapping[Choice, Path]

    def fit_cost_model(self, latency_pool: Pool, precision: Precision, idle_pool: Pool | None = None) -> CostModel:
        """Return the cost model of the objective.

        Args:
            latency_pool: For latency, it times sample plans one by one, each beside the teacher.
            precision: That of the sample plans and of the teacher.
            idle_pool: If set, it measures sensitivity meanwhile, so that `measure_sensitivity` finds most of its jobs
                recorded. `latency_pool` must then have a single worker, on cores of its own.
        """
        config = self.run.manifest.config
        if config.objective != "latency":
            return CostModel.from_size(self.space, config.objective)
        fields = {"steps": _SAMPLE_REPETITIONS, "runtime": config.runtime, "precision": precision}
        jobs = [
            self._create_job(MeasureLatency, SAMPLE_LATENCY_PREFIX, plan, **fields) for plan in self._sample_plans()
        ]
        activity = "Measuring the latency of sample plans"
        if idle_pool:
            wait_for_records = self.job_runner.start_auxiliary_jobs(activity, "speed", jobs, latency_pool)
            self.measure_sensitivity(CostModel.from_size(self.space, "flops"), idle_pool)
            records = wait_for_records()
        else:
            records = self.job_runner.run_auxiliary_jobs(activity, "speed", jobs, latency_pool, sequential=True)
        speedups = {}
        baseline_latencies = []
        for record in require_any_success(records, activity):
            if record.speedup and record.latency_ms:
                speedups[Plan.parse(record.plan)] = record.speedup
                baseline_latencies.append(record.speedup * record.latency_ms)
        return CostModel.from_speedups(self.space, speedups, statistics.median(baseline_latencies))

    def measure_sensitivity(self, cost_model: CostModel, pool: Pool) -> Measurements:
        """Measure in `pool` each option that lowers `cost_model`, alone on the most conservative base plan."""
        base_plans = self._select_base_plans(cost_model, pool)
        base_plan = base_plans[0]
        plans_by_choice = {}
        for site, option in self.space.atomic_choices:
            plan = self.space.normalize_plan(base_plan.with_choice(site, option))
            if site not in (LEVELS, IMGSZ) and cost_model(plan) < cost_model(base_plan):
                plans_by_choice[site, option] = plan
        activity = "Measuring sensitivity"
        plans = [base_plan, *plans_by_choice.values()]
        records = self._measure_plans(activity, MeasureSensitivity, SENSITIVITY_PREFIX, plans, pool)
        base_record = records.pop(base_plan)
        require_any_success([base_record], activity)
        require_any_success(list(records.values()), activity)
        sensitivity = {
            choice: (records[plan].distance or 0) - (base_record.distance or 0)
            for choice, plan in plans_by_choice.items()
            if not records[plan].error
        }
        return Measurements(cost_model, base_plans, sensitivity)

    def _sample_plans(self) -> list[Plan]:
        """Return random plans with ever more sites. The last is the smallest plan, which shows the fixed latency."""
        generator = random.Random(self.run.manifest.config.seed)
        options = self.space.options
        site_counts = [
            math.ceil(len(options) * number / _SAMPLE_PLAN_COUNT) for number in range(1, _SAMPLE_PLAN_COUNT + 1)
        ]
        site_samples = [generator.sample(list(options), site_count) for site_count in site_counts]
        plans = [
            self.space.normalize_plan(Plan.from_choices({site: generator.choice(options[site]) for site in sites}))
            for sites in site_samples
        ]
        plans[-1] = self._find_smallest_plan()
        for name in self.space.activations:  # most students have it, and its saving must be told from that of pruning
            plans = [
                Plan.from_choices(
                    {site: option for site, option in plan if site != ACTIVATION}
                    | ({} if index % 3 == 2 else {ACTIVATION: name})
                )
                for index, plan in enumerate(plans)
            ]
        return list(dict.fromkeys(plans))

    def _find_smallest_plan(self) -> Plan:
        flops_model = CostModel.from_size(self.space, "flops")
        plan = Plan()
        for choice in self.space.choices:
            plan = min(plan, self.space.normalize_plan(plan.with_choice(*choice)), key=flops_model)
        return plan

    def _select_base_plans(self, cost_model: CostModel, pool: Pool) -> list[Plan]:
        """Return choices of head levels and image size: one that loses almost no accuracy, then more aggressive ones.

        They are judged by mAP, since the distance from the teacher does not show whether another level detects the
        same object.
        """
        level_plans = [Plan().with_choice(LEVELS, option) for option in self.space.levels]
        level_records = self._find_recoverable_plans(level_plans, pool)
        config = self.run.manifest.config
        max_drop = config.max_drop / 2
        if config.strategy == "progressive":  # it trains every plan at length
            max_drop = max(max_drop, 100 * _QUICKLY_RECOVERED_RATIO * get_map50_95(self.run.baseline))
        accurate_plans = [
            plan for plan, record in level_records.items() if compute_drop(record, self.run.baseline) <= max_drop
        ]
        conservative_plan = min([Plan(), *accurate_plans], key=cost_model)
        aggressive_plan = min([conservative_plan, *level_records], key=cost_model)
        resized_plans = [conservative_plan.with_choice(IMGSZ, str(imgsz)) for imgsz in self.space.smaller]
        # A smaller image is not cheaper if the cost is the parameter count.
        resized_plans = [plan for plan in resized_plans if cost_model(plan) < cost_model(conservative_plan)]
        resized_plans = list(self._find_recoverable_plans(resized_plans, pool))
        return list(dict.fromkeys([conservative_plan, aggressive_plan, *resized_plans[:1], *resized_plans[-1:]]))

    def _find_recoverable_plans(self, plans: Iterable[Plan], pool: Pool) -> dict[Plan, AuxiliaryJobRecord]:
        baseline = self.run.baseline
        min_accuracy = _MIN_RECOVERABLE_RATIO * get_map50_95(baseline)
        records = self._measure_plans("Evaluating base plans", Distill, BASE_PLAN_PREFIX, plans, pool)
        return {
            plan: record
            for plan, record in records.items()
            if get_map50_95(record) > min_accuracy and not find_lost_classes(record, baseline)
        }

    def _measure_plans(
        self, activity: str, job_type: type[StudentJob], prefix: str, plans: Iterable[Plan], pool: Pool
    ) -> dict[Plan, AuxiliaryJobRecord]:
        jobs = [self._create_job(job_type, prefix, plan) for plan in plans]
        records = self.job_runner.run_auxiliary_jobs(activity, "measure", jobs, pool)
        return {job.plan: record for job, record in zip(jobs, records, strict=True)}

    def _create_job(self, job_type: type[StudentJob], prefix: str, plan: Plan, **fields: Any) -> StudentJob:
        weights = (self.run.get_teacher_weights(), *(self.block_weights[choice] for choice in plan.blocks.items()))
        return job_type(name=f"{prefix}-{plan.digest}", plan=plan, weights=weights, **fields)
