"""What `select` changes, decided from the stored front before any job runs."""

from collections.abc import Mapping, Sequence

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.objectives.promotion import RECOVERY_PER_RUNG
from ghostgraft.orchestrator.objectives.selection import get_front_points, get_kept_trials, resolve_point
from ghostgraft.orchestrator.storage.delivery import FrontPoint, SelectionRecord
from ghostgraft.orchestrator.storage.run import SearchRun


def create_selection(run: SearchRun, limits: Mapping[str, float | None], point: int | None = None) -> SelectionRecord:
    """Return the selection under which a finished search is delivered again.

    Args:
        run: The search.
        limits: Validated values of `max_drop`, `max_latency`, `max_params` or `confidence`. They are added to those
            of earlier selections. None counts as not given.
        point: The number of the point of the front to deliver, whatever its accuracy. An earlier choice is not kept.

    Raises:
        InputError: There is no such point, or no model of the run meets `max_params`.
    """
    all_limits = run.selection.limits | {name: value for name, value in limits.items() if value is not None}
    # A refused or failed `select` stores no selection, but its timings must not answer the next one.
    timing_job_count = sum(bool(record.timings) for record in run.auxiliary_jobs.rows)
    selection = SelectionRecord(number=timing_job_count + 1, limits=all_limits)
    config = run.manifest.config.model_copy(update=all_limits)
    front = get_front_points(run)
    if point is None:
        min_params = min(trial.params for trial in get_kept_trials(run))
        if not config.is_within_max_params(min_params):
            raise InputError(
                f"max_params={config.max_params} is out of reach: the smallest model of this run has {min_params:,}."
            )
        names = tuple(candidate.name for candidate in _find_likely_points(front, config) if candidate.stopped_early)
        return selection.model_copy(update={"trials_to_complete": names})

    trial = resolve_point(run, point)
    file = run.delivery.find_file(trial.name) if run.delivery else None
    return selection.model_copy(
        update={
            "chosen_trial": trial.name,
            "chosen_precision": file.precision if file else config.precisions[0],
            "chosen_float_level": file.float_level if file else 0,
            "trials_to_complete": (trial.name,) if front[point - 1].stopped_early else (),
        }
    )


def _find_likely_points(front: Sequence[FrontPoint], config: SearchConfig) -> list[FrontPoint]:
    """Return the cheapest point within `max_drop`, and the next cheaper one if more training may bring it within."""
    likely_points: list[FrontPoint] = []
    for point in front:
        if config.is_within_max_params(point.params) and point.drop <= config.max_drop + RECOVERY_PER_RUNG:
            likely_points.append(point)
            if point.drop <= config.max_drop:
                return likely_points[-2:]
    return likely_points[-1:]
