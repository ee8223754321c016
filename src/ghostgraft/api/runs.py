"""Searching from this machine, and reading runs."""

import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ghostgraft.dashboard.report import write_report
from ghostgraft.dashboard.server import DEFAULT_PORT
from ghostgraft.dashboard.terminal.progress import open_watcher
from ghostgraft.errors import InputError
from ghostgraft.extras import require_search_extra
from ghostgraft.orchestrator.config.image_size import check_input_shape, parse_image_size
from ghostgraft.orchestrator.config.loading import apply_resume_settings, load_config
from ghostgraft.orchestrator.config.schema import DEFAULT_IMGSZ, SearchConfig
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.reporting.summary import Summary, summarize_request, summarize_run
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_writer import reopen_run
from ghostgraft.orchestrator.storage.trust import check_address_trusted, mark_trusted
from ghostgraft.paths import expand_user, make_absolute
from ghostgraft.search_spaces.model_names import MAX_CLASSES
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Inspection

_DEMO_IMAGE_COUNTS = {"train": 400, "val": 100, "test": 100}
_DEMO_SETTINGS: dict[str, Any] = {"model": "yolov5n", "imgsz": 96, "epochs": 40}


def search(config: str | Path | None = None, *, watcher: Watcher | None = None, **settings: Any) -> Summary:
    """Run a search to completion.

    Args:
        config: A YAML file of settings.
        watcher: Receives progress and messages. By default they go to standard error.
        settings: The command line's flags, such as `data`, `model`, `out` and `max_drop`. They override `config`.
    """
    require_search_extra("search")
    run_config = load_config(settings, _resolve_path(config) if config else None, local=True)
    RunDirectory(run_config.out).check_available()
    if isinstance(run_config, SearchConfig):
        mark_trusted(run_config.benchmark_command)
    with open_watcher(watcher) as active_watcher:
        active_watcher.say(_format_dashboard_hint(run_config.out))
        from ghostgraft.orchestrator.launch.lifecycle import start_run

        return summarize_run(start_run(run_config, active_watcher, write_report))


def resume(run: str | Path, *, watcher: Watcher | None = None, **settings: Any) -> Summary:
    """Resume a run without repeating any finished job.

    Args:
        run: The run's directory.
        watcher: Receives progress and messages. By default they go to standard error.
        settings: A larger `rounds`, `trials` or `seeds`, the new location of `data`, or other resources, such as
            `address` and `workers`. Until a plan has been tried, also another `max_latency`.
    """
    require_search_extra("resume")
    with reopen_run(_resolve_path(run)) as stored_run:
        config = apply_resume_settings(
            stored_run.manifest.config, settings, has_candidates=len(stored_run.trials.rows) > 1
        )
        if not stored_run.result or config != stored_run.manifest.config:
            mark_trusted(settings.get("address"))
            check_address_trusted(config.address)
            stored_run.directory.stop_marker.unlink(missing_ok=True)
            with open_watcher(watcher) as active_watcher:
                from ghostgraft.orchestrator.launch.lifecycle import resume_run

                resume_run(stored_run, config, active_watcher, write_report)
        return summarize_run(stored_run)


def trust(run: str | Path) -> None:
    """Allow the `block` code and the `benchmark_command` that are stored in a run from another machine to execute."""
    manifest = open_run(_resolve_path(run)).manifest
    mark_trusted(*(model_spec.get("block") for model_spec in manifest.model_specs))
    if isinstance(manifest.config, SearchConfig):
        mark_trusted(manifest.config.benchmark_command)


def show(run: str | Path) -> Summary:
    """Return the state and the results so far of the run in the directory `run`, which may still be running."""
    directory = RunDirectory(_resolve_path(run))
    if directory.has_run and not directory.manifest_file.exists():
        return summarize_request(directory)
    return summarize_run(open_run(directory.path))


def export(
    run: str | Path,
    out: str | Path,
    *,
    format: str = "pt",
    plan: str | None = None,
    point: int | None = None,
    precision: str | None = None,
    batch: int | None = None,
    dynamic: bool = False,
    data: str | Path | None = None,
    watcher: Watcher | None = None,
) -> Path:
    """Write a run's best model to a file that `ultralytics.YOLO` loads, and return its path.

    Args:
        run: The run's directory.
        out: A new path that ends in .pt, .onnx or _openvino_model, to match `format`.
        format: "pt", "onnx" or "openvino".
        plan: Selects another model of the run by its plan.
        point: Selects a point of the Pareto front by its number, as `show` prints it.
        precision: "fp32", "fp16", "int8", or "auto" for that of the verified file. The default is fp32, and for a .pt
            fp16 if that keeps its outputs.
        batch: The number of images in the input. The default is 1.
        dynamic: Whether the input takes any number of images.
        data: A data set whose training images calibrate int8, in place of those that the run holds.
        watcher: Receives messages. By default they go to standard error.
    """
    require_search_extra("export")
    from ghostgraft.orchestrator.inference.export_options import ExportOptions

    stored_run = open_run(_resolve_path(run))
    output_path = _resolve_path(out)
    selected_plan = None if plan is None else Plan.parse(plan)
    options = ExportOptions.parse(format, precision, batch, dynamic, make_absolute(Path(data)) if data else None)
    options.check_output_path(output_path)
    with open_watcher(watcher) as active_watcher:
        from ghostgraft.orchestrator.inference.export import export_model
        from ghostgraft.orchestrator.inference.models import find_model

        record = find_model(stored_run, selected_plan, point=point)
        export_model(stored_run, record, output_path, options, active_watcher)
    return output_path


def inspect(
    model: str | Path,
    *,
    classes: int | None = None,
    plan: str = "",
    imgsz: int | str | Sequence[int] = DEFAULT_IMGSZ,
    block: str | Path | None = None,
) -> Inspection:
    """Return a model's layers, the options at each site, and its size under a plan.

    Args:
        model: An architecture's name, a model YAML or a .pt file.
        classes: The number of classes. By default, that of `model`.
        plan: Such as `7=ghost,9=w50`. The empty plan is the unchanged model.
        imgsz: The input for which FLOPs are counted: the side of a square, or the height and the width.
        block: A Python file of custom options. It is executed.
    """
    require_search_extra("inspect")
    parsed_plan = Plan.parse(plan)
    image_size = parse_image_size(imgsz)
    if classes is not None and not 1 <= classes <= MAX_CLASSES:
        raise InputError(f"classes is {classes}, and must be from 1 to {MAX_CLASSES:,}.")
    from ghostgraft.search_spaces.model.graph import get_max_stride
    from ghostgraft.search_spaces.model.loader import load_model
    from ghostgraft.search_spaces.transforms.space_builder import build_space
    from ghostgraft.workers.data.core.input_shapes import compute_input_shape

    loaded_model = load_model(str(model), _resolve_path(block) if block else None)
    if classes is not None and classes != len(loaded_model.spec.classes):
        loaded_model = loaded_model.with_classes(tuple(map(str, range(classes))))
    min_imgsz = parsed_plan.get_imgsz(0)  # so that the space contains the plan's image size
    if isinstance(image_size, int):
        return build_space(loaded_model.model, image_size, "full", min_imgsz).inspect_plan(parsed_plan)
    stride = get_max_stride(loaded_model.model)
    check_input_shape(image_size, stride)
    space = build_space(loaded_model.model, max(image_size), "full", min_imgsz, input_shape=image_size)
    shapes = {size: compute_input_shape([image_size[::-1]], size, stride) for size in (space.imgsz, *space.smaller)}
    return space.model_copy(update={"input_shapes": shapes}).inspect_plan(parsed_plan)


def demo(out: str | Path | None = None, *, watcher: Watcher | None = None) -> Summary:
    """Run a small search on synthetic O-rings.

    Args:
        out: A new directory for the run. By default runs/demo, or the first unused runs/demo-N.
        watcher: Receives progress and messages. By default they go to standard error.
    """
    require_search_extra("demo")
    from ghostgraft.workers.data import write_rings

    run_directory = _resolve_path(out or _find_demo_directory())
    RunDirectory(run_directory).reserve_path()
    data = write_rings(run_directory / "rings", **_DEMO_IMAGE_COUNTS, size=96, seed=0)
    return search(data=data, out=run_directory, watcher=watcher, **_DEMO_SETTINGS)


def _find_demo_directory() -> Path:
    candidates = (Path("runs", "demo" if number == 1 else f"demo-{number}") for number in count(1))
    return next(path for path in candidates if not path.exists())


def _format_dashboard_hint(run_directory: Path) -> str:
    command = f"ghostgraft serve --runs {shlex.quote(str(run_directory.parent))}"
    url_segment = quote(run_directory.name, safe="", errors="replace")
    return f"To watch: `{command}`, then http://127.0.0.1:{DEFAULT_PORT}/#/runs/{url_segment}"


def _resolve_path(path: str | Path) -> Path:
    return expand_user(path).resolve()
