"""The parts of a launch that are specific to a comparison."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ghostgraft.orchestrator.comparison.entries import build_entries
from ghostgraft.orchestrator.comparison.runner import ComparisonRunner
from ghostgraft.orchestrator.comparison.table_export import write_tables
from ghostgraft.orchestrator.config.schedule import TrainingSchedule
from ghostgraft.orchestrator.config.schema import ComparisonConfig
from ghostgraft.orchestrator.inference.export import export_comparison_models
from ghostgraft.orchestrator.launch.pools import PoolFactory
from ghostgraft.orchestrator.launch.preparation import NewRunInputs, Workload
from ghostgraft.orchestrator.launch.resource_planner import ResourcePlanner
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.storage.manifest import ComparisonManifest, RunResult, find_reduced_image_sizes
from ghostgraft.orchestrator.storage.records import ComparisonEntry
from ghostgraft.orchestrator.storage.run import ComparisonRun
from ghostgraft.orchestrator.storage.run_log import RunLog
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.transforms.space_builder import build_space


class NewComparison:
    """A comparison whose inputs are checked and loaded, and whose run is not yet created.

    Args:
        config: Its settings.
        allowed_directories: If not empty, the data set must be inside one of these.
        watcher: Is told of each decision that the user might not expect.
    """

    def __init__(self, config: ComparisonConfig, allowed_directories: Sequence[Path], watcher: Watcher) -> None:
        self._config = config
        self.inputs = NewRunInputs(config, allowed_directories, watcher, always_trains=True)
        baseline = self.inputs.loaded_model
        classes = self.inputs.dataset.classes
        other_models = [load_model(name, config.block).with_classes(classes) for name in config.against or []]
        if config.ignored_settings:
            watcher.say(f"A comparison ignores these search settings: {', '.join(config.ignored_settings)}.")
        reduced_sizes = find_reduced_image_sizes(config.plan or [], self.inputs.imgsz)
        models = [loaded_model.model for loaded_model in (baseline, *other_models)]

        def build_all_entries() -> tuple[tuple[ComparisonEntry, ...], dict[str, bytes]]:
            imgsz = self.inputs.imgsz
            input_shapes = self.inputs.compute_input_shapes(models, reduced_sizes)
            min_imgsz = min(reduced_sizes, default=None)
            space = build_space(baseline.model, imgsz, "full", min_imgsz, input_shape=input_shapes[imgsz])
            space = space.model_copy(update={"input_shapes": input_shapes})
            return build_entries(config, baseline, space, other_models, input_shapes[imgsz])

        self._entries, self._weight_files = build_all_entries()  # before the slow steps, since it validates the plans
        if self.inputs.preprocess_dataset():
            self._entries, self._weight_files = build_all_entries()
        self.workload = self.inputs.load_workload(models, reduced_sizes)

    def create_manifest(self, planner: ResourcePlanner) -> ComparisonManifest:
        batch_size = planner.choose_batch_size()
        steps_per_epoch = self.inputs.count_steps_per_epoch(batch_size)
        training_steps = self.inputs.epoch_count * steps_per_epoch
        return ComparisonManifest(
            config=self._config,
            fitted_batch=batch_size,
            slot_kind=planner.slot_kind,
            schedule=TrainingSchedule(steps_per_epoch=steps_per_epoch, training_steps=training_steps),
            entries=self._entries,
            **self.inputs.get_manifest_fields(),
        )

    def get_weight_files(self) -> dict[str, bytes]:
        """Return the weights that entries start from, by their paths in the run."""
        return self._weight_files


def execute_comparison(run: ComparisonRun, workload: Workload, planner: ResourcePlanner, run_log: RunLog) -> RunResult:
    """Run all jobs of a comparison that are not yet recorded, and export its models and tables.

    Args:
        run: A run inside `mark_running`.
        workload: Its models and images.
        planner: Fits it to the connected cluster.
        run_log: Receives its progress.
    """
    manifest = run.manifest
    worker_slots = planner.plan_worker_slots(manifest.batch, len(manifest.entries) * len(manifest.config.seed_range))
    worker_count = worker_slots.get_capacity(planner.nodes)
    pools = PoolFactory(run, workload, run_log)
    runner = ComparisonRunner(run, run_log)
    with pools.open_pool(worker_slots, worker_slots.cpus) as worker_pool:
        runner.report_estimate(worker_pool, worker_count)
        runner.train_entries(worker_pool, worker_count)
    latency_slots = replace(worker_slots, limit=1, gpus=math.ceil(worker_slots.gpus))  # one worker, and no shared GPU
    with pools.open_pool(latency_slots, worker_slots.cpus) as latency_pool:
        runner.measure_latency(latency_pool)
    export_comparison_models(run)
    write_tables(run)
    return runner.create_result()
