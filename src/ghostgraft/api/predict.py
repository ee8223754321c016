"""Running a run's model on images and videos."""

from pathlib import Path

from ghostgraft.dashboard.terminal.progress import open_watcher
from ghostgraft.errors import InputError
from ghostgraft.extras import require_search_extra
from ghostgraft.orchestrator.inference.predictions import PREDICTIONS_FILE, VIDEO_SUFFIXES, Predictions, is_video
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.storage.run import SearchRun, open_run
from ghostgraft.paths import expand_user, is_missing_or_empty
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.jobs import DEFAULT_CONFIDENCE

_IMAGE_OUTPUT_SUFFIXES = (".png", ".jpg", ".jpeg")  # the first is appended to any other name
_VIDEO_OUTPUT_SUFFIXES = (".mp4",)


def predict(
    run: str | Path,
    images: str | Path,
    out: str | Path,
    *,
    confidence: float | None = None,
    plan: str | None = None,
    point: int | None = None,
    row: str | None = None,
    watcher: Watcher | None = None,
) -> Predictions:
    """Detect objects with a run's best model, and write predictions.json and annotated copies of the inputs.

    The model runs as its verified file, if it has one whose runtime is installed. The run's preprocessing is applied.
    Boxes are in the coordinates of the original images, and are drawn on those.

    Args:
        run: The run's directory.
        images: An image, a video, or a directory of either.
        out: A new or empty output directory.
        confidence: The minimum confidence of a reported box. The default is the run's operating point.
        plan: Selects another model of the run by its plan.
        point: Selects a point of the Pareto front by its number, as `show` prints it.
        row: Selects a model of a comparison by its letter.
        watcher: Receives progress and messages. By default they go to standard error.
    """
    require_search_extra("predict")
    stored_run = open_run(expand_user(run).absolute())
    selected_plan = None if plan is None else Plan.parse(plan)
    if confidence is None:
        confidence = stored_run.delivery_config.confidence if isinstance(stored_run, SearchRun) else DEFAULT_CONFIDENCE
    if not 0 < confidence <= 1:
        raise InputError(f"confidence is {confidence}, and must be above 0 and at most 1.")
    output_directory = expand_user(out).absolute()
    sources = _collect_sources(expand_user(images).absolute(), output_directory)
    if not is_missing_or_empty(output_directory):
        raise InputError(f"{output_directory} exists and is not an empty directory. Choose another --out.")
    with open_watcher(watcher) as active_watcher:
        from ghostgraft.orchestrator.inference.models import find_model
        from ghostgraft.orchestrator.inference.predictor import Predictor

        predictor = Predictor(stored_run, find_model(stored_run, selected_plan, row, point), confidence, active_watcher)
        return predictor.write_predictions(sources, output_directory)


def _collect_sources(source: Path, output_directory: Path) -> dict[str, Path]:
    """Map each annotated copy's relative output path, which mirrors the layout of `source`, to its input file."""
    from ghostgraft.workers.data import check_output_path, list_images

    if not source.exists():
        raise InputError(f"{source}: no such file or directory.")
    if source.is_dir():
        check_output_path(output_directory, source)
        root = source
        # The annotated images of an earlier `predict` are not inputs.
        earlier_outputs = [file.parent for file in source.glob(f"*/{PREDICTIONS_FILE}")]
        paths = [
            path for path in list_images(source, *VIDEO_SUFFIXES) if not any(map(path.is_relative_to, earlier_outputs))
        ]
    else:
        root = source.parent
        paths = [source]
    if not paths:
        raise InputError(f"{source} holds no images or videos.")

    path_by_output_name: dict[str, Path] = {}
    for path in paths:
        output_name = path.relative_to(root).as_posix()
        suffixes = _VIDEO_OUTPUT_SUFFIXES if is_video(path) else _IMAGE_OUTPUT_SUFFIXES
        while output_name in path_by_output_name or not output_name.lower().endswith(suffixes):
            output_name += suffixes[0]
        path_by_output_name[output_name] = path
    return path_by_output_name
