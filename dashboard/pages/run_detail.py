"""The JSON document from which the page renders one run."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from pydantic import BaseModel

from ghostgraft.dashboard.messages import RunMessages, build_messages, format_export_command
from ghostgraft.dashboard.pages.table_updates import (
    CLASS_METRIC_FIELDS,
    TableUpdate,
    build_table_update,
    encode_position,
)
from ghostgraft.orchestrator.config.schedule import Schedule, TrainingSchedule
from ghostgraft.orchestrator.config.schema import DERIVED_FIELDS
from ghostgraft.orchestrator.objectives.pareto import find_pareto_front
from ghostgraft.orchestrator.objectives.selection import get_best_trial
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.orchestrator.storage.delivery import TestResult
from ghostgraft.orchestrator.storage.manifest import DatasetRecord
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord, JobRecord, RoundRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import Run, SearchRun
from ghostgraft.search_spaces.plan import Plan, Site
from ghostgraft.text import replace_surrogates

CostField = Literal["speedup", "params", "gflops"]

_COST_GETTERS: dict[CostField, Callable[[TrialRecord], float]] = {
    "speedup": lambda trial: -(trial.speedup or 1),  # a higher speed-up is a lower cost
    "params": lambda trial: trial.params,
    "gflops": lambda trial: trial.gflops,
}


class LayerInfo(BaseModel):
    kind: str
    params: int


class PlanNetwork(BaseModel):
    """The model under a plan."""

    params: list[int]  # of each layer
    removed: list[Site]


class ClassMetricsPair(BaseModel):
    """The `class_ap` and `class_recall` of two models on one split."""

    baseline: dict[str, Any]
    best: dict[str, Any]

    @classmethod
    def from_records(cls, baseline: JobRecord, best: JobRecord) -> "ClassMetricsPair":
        """Pair the per-class metrics of the job records of the `baseline` model and the `best` model."""
        return cls(
            baseline=baseline.model_dump(include=CLASS_METRIC_FIELDS), best=best.model_dump(include=CLASS_METRIC_FIELDS)
        )


class RunSetup(BaseModel):
    """The part of the manifest that the page shows. A comparison has no `layers`, `options` or `costs`."""

    config: dict[str, Any]
    teacher: str
    classes: list[str]
    schedule: Schedule | TrainingSchedule
    data: DatasetRecord
    libraries: dict[str, str]
    layers: list[LayerInfo] = []
    options: list[tuple[Site, list[str]]] = []  # of each site
    costs: list[CostField] = []  # the columns of a trial that hold its model's costs


class RunDetail(BaseModel):
    cursor: str
    summary: Summary  # without its rounds, which are in `tables`
    setup: RunSetup | None = None  # None until a queued run starts
    messages: RunMessages | None = None
    tables: dict[str, TableUpdate] = {}
    best: str | None = None  # the name of a row of trials
    network: PlanNetwork | None = None  # of the best model
    class_metrics: dict[str, ClassMetricsPair] = {}  # by split: `validation`, and `test` once that is evaluated
    rung_fronts: dict[CostField, list[list[int]]] = {}  # each rung's Pareto front, as indices of trials, cheapest first
    exports: list[str] = []  # the export command for each point of the summary's front
    cells: list[list[str]] | None = None  # a comparison's table, as the terminal shows it


def build_run_detail(run: Run, summary: Summary, version: str = "", cursor: str = "") -> RunDetail:
    """Return all that the page shows of a run, but of its tables only the rows after `cursor`.

    Args:
        run: A run that has started.
        summary: Its summary.
        version: Changes whenever the run does.
        cursor: From the previous response: a version, then a position in each table. An unknown one gets every row.
    """
    tables: dict[str, tuple[type[BaseModel], Sequence[BaseModel]]] = {
        "trials": (TrialRecord, run.trials.rows),
        "stages": (AuxiliaryJobRecord, run.auxiliary_jobs.rows),
        "rounds": (RoundRecord, run.rounds.rows),
    }
    known_positions = dict(zip(tables, cursor.split(".")[1:], strict=False))
    end_positions = [encode_position(rows, len(rows)) for _, rows in tables.values()]
    setup = _build_setup(run)
    detail = RunDetail(
        cursor=".".join([version, *end_positions]),
        summary=trim_summary(summary),
        setup=setup,
        messages=build_messages(summary),
        tables={
            name: build_table_update(row_type, rows, known_positions.get(name, ""))
            for name, (row_type, rows) in tables.items()
        },
        exports=[format_export_command(f"./{get_run_name(run)}", summary, point) for point in summary.front],
        cells=summary.comparison.format_cells() if summary.comparison else None,
    )
    if isinstance(run, SearchRun) and run.trials.rows:
        best = get_best_trial(run)
        detail.best = best.name
        detail.network = build_plan_network(run, best)
        detail.class_metrics = _collect_class_metrics(run, best, summary.test)
        detail.rung_fronts = {field: _find_rung_fronts(run, field) for field in setup.costs}
    return detail


def is_cursor_current(cursor: str, version: str) -> bool:
    """Whether `cursor` was issued for this `version` of the run."""
    return cursor.partition(".")[0] == version


def trim_summary(summary: Summary) -> Summary:
    """Drop the rounds and the per-class metrics, which the page gets from other fields."""
    test = summary.test and summary.test.model_copy(update={"classes": []})
    return summary.model_copy(update={"rounds": [], "test": test})


def get_run_name(run: Run) -> str:
    return replace_surrogates(run.path.name)


def build_plan_network(run: SearchRun, trial: TrialRecord) -> PlanNetwork:
    """Return the layer sizes of the model of `trial`, one of the trials of `run`."""
    space = run.manifest.space
    plan = Plan.parse(trial.plan)
    layer_params = [round(params) for params, *_ in space.compute_layer_costs(plan)]
    return PlanNetwork(params=layer_params, removed=space.get_removed_sites(plan))


def _build_setup(run: Run) -> RunSetup:
    manifest = run.manifest
    settings = manifest.config.model_dump(mode="json", exclude=set(DERIVED_FIELDS))
    setup = RunSetup(
        config=settings | {"imgsz": manifest.imgsz, "batch": manifest.batch},
        teacher=manifest.teacher,
        classes=list(manifest.classes),
        schedule=manifest.schedule,
        data=manifest.data,
        libraries=manifest.libraries,
    )
    if isinstance(run, SearchRun):
        space = run.manifest.space
        setup.layers = [LayerInfo(kind=layer.kind, params=layer.size.params) for layer in space.layers]
        setup.options = list(space.options.items())
        measures_latency = run.manifest.config.objective == "latency"
        setup.costs = [field for field in _COST_GETTERS if field != "speedup" or measures_latency]
    return setup


def _collect_class_metrics(run: SearchRun, best: TrialRecord, test: TestResult | None) -> dict[str, ClassMetricsPair]:
    pair_by_split = {"validation": ClassMetricsPair.from_records(run.baseline, best)}
    if test:
        baseline_metrics, best_metrics = (
            {
                "class_ap": [metrics.ap[index] for metrics in test.classes] or None,
                "class_recall": [metrics.recall[index] for metrics in test.classes],
            }
            for index in (0, 1)
        )
        pair_by_split["test"] = ClassMetricsPair(baseline=baseline_metrics, best=best_metrics)
    return pair_by_split


def _find_rung_fronts(run: SearchRun, cost_field: CostField) -> list[list[int]]:
    index_by_name = {trial.name: index for index, trial in enumerate(run.trials.rows)}
    scored_trials = [trial for trial in run.trials.rows if trial.round and trial.score is not None]
    fronts = []
    for rung in range(run.manifest.schedule.last_rung + 1):
        front = find_pareto_front([trial for trial in scored_trials if trial.rung == rung], _COST_GETTERS[cost_field])
        fronts.append([index_by_name[trial.name] for trial in front])
    return fronts
