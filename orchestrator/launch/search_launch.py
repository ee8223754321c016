"""The parts of a launch that are specific to a search."""

from collections.abc import Sequence
from pathlib import Path

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.loading import find_non_default_search_settings
from ghostgraft.orchestrator.config.schema import KNAPSACK_STRATEGIES, SearchConfig
from ghostgraft.orchestrator.delivery.deployment import write_deployment
from ghostgraft.orchestrator.inference.calibration_images import write_calibration_images
from ghostgraft.orchestrator.inference.export import export_checkpoint
from ghostgraft.orchestrator.inference.samples import write_samples
from ghostgraft.orchestrator.launch.pools import PoolFactory
from ghostgraft.orchestrator.launch.preparation import NewRunInputs, Workload, check_runtime_usable
from ghostgraft.orchestrator.launch.resource_planner import ResourcePlanner
from ghostgraft.orchestrator.objectives.policy import choose_policy_name, get_policy
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.search.runner import SearchRunner
from ghostgraft.orchestrator.storage.manifest import INITIAL_WEIGHTS_FILE, RunResult, SearchManifest
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.orchestrator.storage.run_log import RunLog
from ghostgraft.orchestrator.strategies import STRATEGIES
from ghostgraft.search_spaces.space import Space
from ghostgraft.search_spaces.space_spec import SpaceSpec
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.workers.data import Dataset
from ghostgraft.workers.weights import serialize_weights

_MIN_HOLDOUT_IMAGES = 150  # with objects, in each half of the validation split


class NewSearch:
    """A search whose inputs are checked and loaded, and whose run is not yet created.

    Args:
        config: Its settings.
        allowed_directories: If not empty, the data set must be inside one of these.
        watcher: Is told of each decision that the user might not expect.
    """

    def __init__(self, config: SearchConfig, allowed_directories: Sequence[Path], watcher: Watcher) -> None:
        check_runtime_usable(config)
        self._config = config
        self._policy_name = choose_policy_name(config)
        self._policy = get_policy(self._policy_name)
        self.inputs = NewRunInputs(config, allowed_directories, watcher)
        self._report_doubtful_settings(watcher)
        self._space = self._build_space()  # before the slow steps, since it validates the settings
        if self.inputs.preprocess_dataset():
            self._space = self._build_space()
        self.workload = self.inputs.load_workload([self.inputs.loaded_model.model], self._space.smaller)

    def create_manifest(self, planner: ResourcePlanner) -> SearchManifest:
        batch_size = planner.choose_batch_size()
        steps_per_epoch = self.inputs.count_steps_per_epoch(batch_size)
        return SearchManifest(
            config=self._config,
            fitted_batch=batch_size,
            slot_kind=planner.slot_kind,
            schedule=self._policy.create_schedule(self._config, self.inputs.epoch_count, steps_per_epoch),
            selection_policy=self._policy_name,
            teacher_cpus=planner.choose_teacher_cpus(self._config.teacher_cpus),
            model_spec=self.inputs.loaded_model.spec.model_dump(),
            space=self._space,
            uses_holdout=self._policy.uses_holdout and _can_hold_out(self.inputs.dataset),
            **self.inputs.get_manifest_fields(),
        )

    def get_weight_files(self) -> dict[str, bytes]:
        """Return the user's weights, if any, by their path in the run."""
        loaded_model = self.inputs.loaded_model
        if not loaded_model.has_weights:
            return {}
        return {f"weights/{INITIAL_WEIGHTS_FILE}": serialize_weights(loaded_model.model.state_dict())}

    def _report_doubtful_settings(self, watcher: Watcher) -> None:
        unused_settings = self._config.model_dump(include=set(self._policy.unused_settings))
        for name in find_non_default_search_settings(unused_settings):
            watcher.say(f"A multi-objective search ignores {name}={unused_settings[name]}.")
        if self.inputs.loaded_model.has_weights and self._config.protocol == "scratch":
            watcher.say("Candidates start from random weights and the teacher did not, so few may match it.")

    def _build_space(self) -> Space:
        config = self._config
        model = self.inputs.loaded_model.model
        input_shape = self.inputs.compute_input_shapes([model])[self.inputs.imgsz]
        space = build_space(
            model,
            self.inputs.imgsz,
            config.space,
            config.min_imgsz,
            input_shape=input_shape,
            max_box_side=self.inputs.compute_max_box_side(input_shape),
        )
        space = space.model_copy(update={"input_shapes": self.inputs.compute_input_shapes([model], space.smaller)})
        requests_blocks = config.block or (isinstance(config.space, SpaceSpec) and config.space.has_block_options)
        if config.strategy in KNAPSACK_STRATEGIES and not requests_blocks:
            space = space.prefer_pruning()
        if not space.choices:
            raise InputError(f"{config.model} has no site within this space, so there is nothing to replace.")
        return space


def execute_search(run: SearchRun, workload: Workload, planner: ResourcePlanner, run_log: RunLog) -> RunResult:
    """Run all jobs of a search that are not yet recorded, and export its best model.

    Args:
        run: A run inside `mark_running`.
        workload: Its model and images.
        planner: Fits it to the connected cluster.
        run_log: Receives its progress.
    """
    manifest = run.manifest
    strategy = STRATEGIES[manifest.config.strategy](manifest.space, manifest.config)
    max_concurrent_jobs = max([len(manifest.space.choices), *strategy.estimate_round_sizes()])
    worker_slots = planner.plan_worker_slots(manifest.batch, max_concurrent_jobs)
    teacher_slots = planner.plan_teacher_slots(worker_slots, manifest.teacher_cpus)
    pools = PoolFactory(run, workload, run_log, manifest.uses_holdout)
    runner = SearchRunner(run, run_log)
    runner.report_policy()
    with pools.open_pool(teacher_slots, manifest.teacher_cpus) as teacher_pool:
        if manifest.config.preset and not run.auxiliary_jobs.rows:
            slowdown = 1 if worker_slots.gpus else teacher_slots.cpus / worker_slots.cpus
            runner.report_estimate(teacher_pool, worker_slots.get_capacity(planner.nodes), slowdown)
        runner.train_teacher(teacher_pool)
    with pools.open_search_pools(planner, worker_slots) as (worker_pool, latency_pool):
        result = runner.run_search(worker_pool, latency_pool)
    write_outputs(run, result, workload, run.path)
    return result


def write_outputs(run: SearchRun, result: RunResult, workload: Workload, directory: Path) -> None:
    """Write the files of a delivery: the verified file, best.pt, the sample images and the calibration images.

    Args:
        run: The search. `result` becomes its `last_result`.
        result: Names the delivered model.
        workload: Supplies the images.
        directory: Receives the files, in the layout of a run.
    """
    run.last_result = result
    best_trial = run.get_trial(result.best)
    export_checkpoint(run, best_trial, directory / run.model_file.name)
    write_deployment(run, result, directory)
    write_samples(run, best_trial, workload.splits_by_size, directory / "samples")
    write_calibration_images(workload.splits.train, directory)


def _can_hold_out(dataset: Dataset) -> bool:
    """With fewer images, halving them adds more noise than the selection bias of choosing among a few finalists."""
    halves = (dataset.val[::2], dataset.val[1::2])
    return all(sum(len(sample.boxes) > 0 for sample in half) >= _MIN_HOLDOUT_IMAGES for half in halves)
