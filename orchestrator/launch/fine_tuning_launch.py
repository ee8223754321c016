"""The parts of a launch that are specific to a fine-tuning."""

from collections.abc import Mapping
from typing import Any

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.fine_tuning import choose_epoch_count, load_fine_tuning_config
from ghostgraft.orchestrator.config.schema import RECIPE_SETTINGS, SearchConfig
from ghostgraft.orchestrator.inference.models import restore_model
from ghostgraft.orchestrator.launch.inputs import ClassMapping, ResolvedTeacher, match_class_names
from ghostgraft.orchestrator.launch.pools import PoolFactory
from ghostgraft.orchestrator.launch.preparation import NewRunInputs, Workload, check_runtime_usable
from ghostgraft.orchestrator.launch.resource_planner import ResourcePlanner
from ghostgraft.orchestrator.launch.search_launch import write_outputs
from ghostgraft.orchestrator.objectives.policy import get_policy
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.search.fine_tuning import STARTING_FILE_ARTIFACT, FineTuner
from ghostgraft.orchestrator.storage.manifest import INITIAL_WEIGHTS_FILE, RunResult, SearchManifest
from ghostgraft.orchestrator.storage.run import Run, SearchRun
from ghostgraft.orchestrator.storage.run_log import RunLog
from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.model.loader import LoadedModel
from ghostgraft.search_spaces.transforms.space_builder import build_space
from ghostgraft.workers.data import Dataset
from ghostgraft.workers.recipe import read_recipe
from ghostgraft.workers.tasks.registry import adapt_recipe
from ghostgraft.workers.weights import serialize_weights

_DELIVERY_WORKERS = 2  # one for each model


def create_fine_tuning_config(source: Run, settings: Mapping[str, Any]) -> SearchConfig:
    """Return the config of a fine-tuning of the delivered model of `source`, under the user's `settings`.

    Raises:
        InputError: `source` has delivered no model, or a setting is invalid.
    """
    if not isinstance(source, SearchRun):
        raise InputError(f"{source.path} is a comparison. `finetune` takes a search or a fine-tuning.")
    if not source.last_result:
        raise InputError(f"{source.path} has delivered no model yet: it is {source.state}.")
    model_settings = {
        "model": str(source.model_file),  # for display only
        "imgsz": source.get_input_shape(get_best_trial(source)),
        "precision": source.delivery.deployment.precision if source.delivery else "fp32",
        "preprocess": source.manifest.preprocess,
    }
    return load_fine_tuning_config(source.delivery_config, model_settings, settings)


class NewFineTuning:
    """A fine-tuning whose inputs are checked and loaded, and whose run is not yet created.

    Args:
        config: From `create_fine_tuning_config`.
        source: The run whose delivered model is trained. The new run copies all that it needs.
        watcher: Is told of each decision that the user might not expect.
    """

    def __init__(self, config: SearchConfig, source: SearchRun, watcher: Watcher) -> None:
        check_runtime_usable(config)
        self._config = config
        self._source = source
        self.inputs = _FineTuningInputs(config, source, watcher)
        self.inputs.preprocess_dataset()
        model = self.inputs.loaded_model.model
        input_shape = self.inputs.compute_input_shapes([model])[self.inputs.imgsz]
        self._space = build_space(model, self.inputs.imgsz, input_shape=input_shape).restrict_to(set())
        self.workload = self.inputs.load_workload([model], ())

    def create_manifest(self, planner: ResourcePlanner) -> SearchManifest:
        batch_size = planner.choose_batch_size()
        steps_per_epoch = self.inputs.count_steps_per_epoch(batch_size)
        epoch_count = choose_epoch_count(self._config, steps_per_epoch)
        delivery = self._source.delivery
        return SearchManifest(
            config=self._config,
            fitted_batch=batch_size,
            schedule=get_policy("finetune").create_schedule(self._config, epoch_count, steps_per_epoch),
            selection_policy="finetune",
            teacher_cpus=planner.choose_teacher_cpus(self._config.teacher_cpus),
            model_spec=self.inputs.loaded_model.spec.model_dump(),
            space=self._space,
            slot_kind=planner.slot_kind,
            starting_float_level=delivery.best_file.float_level if delivery else 0,
            **self.inputs.get_manifest_fields(),
        )

    def get_weight_files(self) -> dict[str, bytes]:
        """Return the starting model's weights and its verified file, by their paths in the run."""
        files = {f"weights/{INITIAL_WEIGHTS_FILE}": serialize_weights(self.inputs.loaded_model.model.state_dict())}
        if delivery := self._source.delivery:
            verified_path = self._source.get_weights_path(delivery.best_file.artifact)
            files[f"weights/{STARTING_FILE_ARTIFACT}"] = verified_path.read_bytes()
        return files


class _FineTuningInputs(NewRunInputs):
    """The model is restored from `source`, since best.pt may be rounded to fp16."""

    def __init__(self, config: SearchConfig, source: SearchRun, watcher: Watcher) -> None:
        self._source = source
        super().__init__(config, (), watcher)

    def _resolve_teacher(self, dataset: Dataset, always_trains: bool) -> ResolvedTeacher:
        manifest = self._source.manifest
        if not dataset.has_held_out_split:
            raise InputError(
                f"The data at {self._config.data} has no validation images, so the two models cannot be compared. "
                "Put images that neither model is trained on in images/val and labels/val, or under `val:` in "
                "data.yaml. `ghostgraft data prepare` splits a data set."
            )
        mapping, labelled_indices = _map_classes(dataset, manifest)
        trained_indices = manifest.recipe.classes or range(len(manifest.classes))
        unlabelled = () if manifest.recipe.single_cls else tuple(sorted(set(trained_indices) - labelled_indices))
        if unlabelled:
            names = ", ".join(repr(manifest.classes[index]) for index in unlabelled)
            self._watcher.say(f"The data has no box of {names}. The model may forget those classes, unchecked.")

        model = restore_model(self._source, get_best_trial(self._source))
        train_args = adapt_recipe(manifest.recipe, manifest.model_spec["yaml"], model.yaml).to_train_args()
        train_args["mosaic"] = 0  # a pruned student was distilled without mosaics, and they cost it accuracy
        recipe = read_recipe(train_args, self._config.model_dump(include=set(RECIPE_SETTINGS)))
        spec = ModelSpec.from_model(model, manifest.classes)
        loaded_model = LoadedModel(spec, model, has_weights=True, preprocess=manifest.preprocess)
        recipe = recipe.model_copy(update={"unlabelled_classes": unlabelled})
        return ResolvedTeacher("given", loaded_model, recipe, mapping)


def _map_classes(dataset: Dataset, manifest: SearchManifest) -> tuple[ClassMapping, set[int]]:
    """Return the mapping to the model's classes, and the indices of those that have boxes.

    A name that the source run's data had keeps its mapping, which may merge or drop it.
    """
    name_mapping = match_class_names(dataset.classes, manifest.classes)
    if manifest.recipe.single_cls:
        name_mapping = dict.fromkeys(dataset.classes, 0)
    source_mapping = manifest.data.class_mapping or {}
    mapping = {name: source_mapping.get(name, index) for name, index in name_mapping.items()}
    labelled_indices: set[int] = set()
    for split, samples in dataset.splits.items():
        names = {dataset.classes[index] for sample in samples for index in sample.classes.tolist()}
        if unknown_names := sorted(name for name in names if mapping[name] is None and name not in source_mapping):
            raise InputError(
                f"The data has classes that the model lacks: {', '.join(map(repr, unknown_names))}. The model has "
                f"{', '.join(map(repr, manifest.classes))}, and `finetune` keeps them. Rename the data's classes, or "
                "train a new head with `ghostgraft search --fine-tune`."
            )
        indices = {index for name in names if (index := mapping[name]) is not None}
        if not indices:
            raise InputError(f"The {split} split of the data has no box of the model's classes.")
        labelled_indices |= indices
    return mapping, labelled_indices


def execute_fine_tuning(run: SearchRun, workload: Workload, planner: ResourcePlanner, run_log: RunLog) -> RunResult:
    """Run all jobs of a fine-tuning that are not yet recorded, and export its delivered model.

    Args:
        run: A run inside `mark_running`.
        workload: Its model and images.
        planner: Fits it to the connected cluster.
        run_log: Receives its progress.
    """
    manifest = run.manifest
    worker_slots = planner.plan_worker_slots(manifest.batch, _DELIVERY_WORKERS)
    pools = PoolFactory(run, workload, run_log)
    fine_tuner = FineTuner(run, run_log)
    run_log.say(get_policy("finetune").describe_search(manifest.config))
    with pools.open_pool(
        planner.plan_teacher_slots(worker_slots, manifest.teacher_cpus), manifest.teacher_cpus
    ) as pool:
        trial = fine_tuner.train_model(pool)
    with pools.open_search_pools(planner, worker_slots) as (worker_pool, latency_pool):
        result = fine_tuner.deliver_model(trial, worker_pool, latency_pool)
    write_outputs(run, result, workload, run.path)
    return result
