"""Finds a model in a run, and restores it or its verified file."""

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.comparison.results import find_best_training
from ghostgraft.orchestrator.delivery.deployment import read_model_file
from ghostgraft.orchestrator.objectives.selection import get_best_trial, get_kept_trials, resolve_point
from ghostgraft.orchestrator.storage.delivery import VerifiedFile
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord, ModelRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import ComparisonRun, Run, SearchRun
from ghostgraft.orchestrator.storage.trust import check_code_trusted
from ghostgraft.search_spaces.model.builder import DetectionModel, ModelSpec
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.tasks.registry import get_task
from ghostgraft.workers.weights import deserialize_weights


def restore_model(run: Run, record: ModelRecord) -> DetectionModel:
    """Build the model in `record`, with its weights from `run` and the score offsets of its verified file.

    Raises:
        InputError: The run holds code that is not trusted.
    """
    weights = deserialize_weights(*(path.read_bytes() for path in run.get_model_weights(record)))
    stored_spec = run.get_model_spec(record)
    check_code_trusted(stored_spec)
    editor = ModelEditor(ModelSpec.model_validate(stored_spec).build_model())
    model = editor.restore_model(Plan.parse(record.plan), weights)
    if isinstance(run, SearchRun) and (score_offsets := run.get_score_offsets(record)):
        get_task(model).apply_score_offsets(model, score_offsets)
    return model


def find_verified_file(run: Run, record: ModelRecord) -> VerifiedFile | None:
    """Return the file of `record` that the last delivery evaluated and timed, if there is one."""
    return run.delivery.find_file(record.name) if isinstance(run, SearchRun) and run.delivery else None


def read_verified_file(run: Run, record: ModelRecord) -> ModelFile | None:
    """Return the content of the file that `find_verified_file` finds."""
    file = find_verified_file(run, record)
    return read_model_file(run, file) if file and isinstance(run, SearchRun) else None


def find_model(run: Run, plan: Plan | None, row: str | None = None, point: int | None = None) -> ModelRecord:
    """Return the record of a model whose weights are stored. By default it is the best model so far.

    Args:
        run: A search or a comparison, in any state.
        plan: Selects the model with this plan.
        row: Selects the entry of a comparison that has this label.
        point: Selects the point of a search's Pareto front that has this 1-based index.

    Raises:
        InputError: There is no such model.
    """
    if plan is not None and point is not None:
        raise InputError("--plan and --point both select a model. Give only one of them.")
    if isinstance(run, ComparisonRun):
        if point is not None:
            raise InputError(f"{run.path} is a comparison, and only a search has points. Choose a model with --plan.")
        return _find_training(run, plan, row)
    if row is not None:
        raise InputError(f"{run.path} is a search, and only a comparison has rows. Choose a model with --plan.")
    return _find_trial(run, plan) if point is None else resolve_point(run, point)


def _find_training(run: ComparisonRun, plan: Plan | None, label: str | None) -> AuxiliaryJobRecord:
    entries = run.manifest.entries
    matches = [entry for entry in entries if label in (None, entry.label)]
    if plan is not None:
        matches = [entry for entry in matches if entry.plan == str(plan)][:1]  # the empty plan means the baseline
    if not matches:
        rows = ", ".join(f"{entry.label} ({entry.plan or entry.name})" for entry in entries)
        raise InputError(f"This comparison has no such model. Its rows are: {rows}.")
    training = find_best_training(run, matches)
    if not training:
        raise InputError(f"{run.path} has not trained that model yet: it is {run.state}.")
    return training


def _find_trial(run: SearchRun, plan: Plan | None) -> TrialRecord:
    """Return the best trial so far, or the highest rung of `plan`."""
    if not run.trials.rows:
        raise InputError(f"{run.path} has no model yet: it is {run.state}, and its baseline is not scored.")
    best_trial = get_best_trial(run)
    if plan is None or str(plan) == best_trial.plan:
        return best_trial
    trials_by_plan = {trial.plan: trial for trial in get_kept_trials(run)}
    if str(plan) not in trials_by_plan:
        raise InputError(
            f"This run has no weights for {plan}: it was not tried, or was stopped too early. "
            f"`ghostgraft show {run.path}` lists the plans that can be exported."
        )
    return trials_by_plan[str(plan)]
