"""The work in each phase of a search, in training steps, for the estimate of the remaining time."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ghostgraft.orchestrator.execution.job_runner import JobRunner
from ghostgraft.orchestrator.objectives.promotion import MAX_FINALISTS
from ghostgraft.orchestrator.objectives.selection import get_run_policy
from ghostgraft.orchestrator.storage.manifest import SearchManifest
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.orchestrator.strategies import STRATEGIES
from ghostgraft.search_spaces.plan import Choice, Plan, is_pruning
from ghostgraft.search_spaces.space import Space
from ghostgraft.workers.jobs import Distill, FitBlock, Job, Train

_FIXED_STEP_COST = 0.3  # of the batch, the teacher and the loss, relative to a step of the unpruned model


def list_blocks_to_fit(manifest: SearchManifest) -> list[Choice]:
    if not manifest.schedule.block_fitting_steps:
        return []
    return [choice for choice in manifest.space.choices if not is_pruning(choice)]


def balance_steps(jobs: Sequence[Job], space: Space) -> list[Job]:
    """Rescale the steps of concurrent `jobs` on plans of `space`, so that no worker waits for the largest student."""
    baseline_gflops = space.size(Plan()).gflops
    step_costs = [_FIXED_STEP_COST + space.size(job.plan).gflops / baseline_gflops for job in jobs]
    return [
        replace(job, steps=math.ceil(job.steps * statistics.fmean(step_costs) / step_cost))
        for job, step_cost in zip(jobs, step_costs, strict=True)
    ]


@dataclass(frozen=True)
class WorkEstimator:
    """Gives upper bounds: it assumes that the search spends its whole budget."""

    run: SearchRun
    job_runner: JobRunner

    def estimate_total(self) -> float:
        return (
            self.estimate_teacher() + self._estimate_measurements() + self.estimate_rounds() + self.estimate_finalists()
        )

    def estimate_teacher(self) -> float:
        manifest = self.run.manifest
        intervals = [] if manifest.teacher == "given" else manifest.schedule.get_teacher_intervals()
        return sum(self.job_runner.estimate_work(len(interval), Train) for interval in intervals)

    def estimate_rounds(self) -> float:
        """Return the work of the rounds that are not complete."""
        manifest = self.run.manifest
        strategy = STRATEGIES[manifest.config.strategy](manifest.space, manifest.config)
        job_type = Train if manifest.config.protocol == "scratch" else Distill
        work = 0.0
        for trial_count in strategy.estimate_round_sizes()[len(self.run.rounds.rows) :]:
            for steps in manifest.schedule.rung_steps:
                work += trial_count * self.job_runner.estimate_work(steps, job_type)
                trial_count = manifest.schedule.count_promotions(trial_count)
        return work

    def estimate_finalists(self) -> float:
        return MAX_FINALISTS * self.job_runner.estimate_work(self.run.manifest.schedule.finalist_steps)

    def _estimate_measurements(self) -> float:
        """Return the work of checking the teacher's files, of fitting blocks and of measuring sensitivity."""
        manifest = self.run.manifest
        work_per_block = self.job_runner.estimate_work(manifest.schedule.block_fitting_steps, FitBlock)
        work = len(list_blocks_to_fit(manifest)) * work_per_block
        work += 2 * len({"fp32", *manifest.config.precisions}) * self.job_runner.estimate_work(0)
        if get_run_policy(self.run).measures_sensitivity:
            work += len(manifest.space.atomic_choices) * self.job_runner.estimate_work(0)
        return work
