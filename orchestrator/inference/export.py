"""Exports a model of a run as a file that ultralytics loads."""

import tempfile
from pathlib import Path

from ghostgraft.atomic_write import write_atomically
from ghostgraft.orchestrator.comparison.results import find_best_training
from ghostgraft.orchestrator.inference.calibration_images import load_calibration_pixels
from ghostgraft.orchestrator.inference.export_options import ExportOptions
from ghostgraft.orchestrator.inference.models import find_verified_file, read_verified_file, restore_model
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.storage.records import ModelRecord
from ghostgraft.orchestrator.storage.run import ComparisonRun, Run, SearchRun
from ghostgraft.search_spaces.model.graph import get_input_channels
from ghostgraft.workers.inference.export import serialize_pt
from ghostgraft.workers.inference.file_builder import FileSpec, build_file
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.jobs import DEFAULT_MAX_DETECTIONS, Precision
from ghostgraft.workers.tasks.registry import adapt_recipe


def export_model(run: Run, record: ModelRecord, output_path: Path, options: ExportOptions, watcher: Watcher) -> None:
    """Export a model at the user's request. If `options` describe its verified file, that file is copied.

    Args:
        run: The run that trained it.
        record: Its row in that run.
        output_path: Has passed `options.check_output_path`.
        options: The kind of file.
        watcher: Is told how the file relates to the verified one.
    """
    file = read_verified_file(run, record)
    precision = options.resolve_precision(file.precision if file else None)
    if options.format == "pt":
        export_checkpoint(run, record, output_path, precision)
        return
    precision = precision or "fp32"
    if file:
        is_recalibrated = precision == "int8" and options.data is not None
        is_match = (file.format, file.precision, file.batch_size) == (options.format, precision, options.batch_size)
        if is_match and not is_recalibrated:
            _write_file(file, output_path)
            watcher.say(f"This is a copy of the verified {precision} file.")
            return
    _write_file(_build_model_file(run, record, options, precision), output_path)
    if file:
        watcher.say(
            f"This {precision} file was built anew. The run's accuracy and latency are those of the verified file: "
            f"--format {file.format} --precision {file.precision}, with a batch of 1."
        )
    elif precision == "int8":
        watcher.say("The accuracy of this int8 file has not been measured. Validate it before you deploy it.")


def export_checkpoint(run: Run, record: ModelRecord, output_path: Path, precision: Precision | None = None) -> None:
    """Write a model as a .pt.

    Args:
        run: The run that trained it.
        record: Its row in that run.
        output_path: Is overwritten.
        precision: fp32 or fp16. By default it is fp16 if that keeps the outputs, and otherwise fp32.
    """
    model = restore_model(run, record)
    manifest = run.manifest
    recipe = adapt_recipe(manifest.recipe, manifest.model_specs[0]["yaml"], model.yaml)
    train_args = recipe.to_train_args() | {"epochs": manifest.schedule.epoch_count}
    if manifest.max_detections > DEFAULT_MAX_DETECTIONS:
        train_args["max_det"] = manifest.max_detections
    # Given only a long side, ultralytics pads each image to its own aspect ratio, as the run's data was padded.
    imgsz = run.get_input_shape(record) if isinstance(manifest.config.imgsz, tuple) else run.get_imgsz(record)
    content = serialize_pt(model, imgsz, _get_metadata(run, record), train_args, precision)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output_path, content)


def export_comparison_models(run: ComparisonRun) -> None:
    """Export each entry's best seed to models/, and that of the best entry as the run's model."""
    entries = run.manifest.entries
    entries_by_path = {run.path / entry.model_file: [entry] for entry in entries} | {run.model_file: list(entries)}
    for output_path, candidates in entries_by_path.items():
        training = find_best_training(run, candidates)
        if training:
            export_checkpoint(run, training, output_path)


def _build_model_file(run: Run, record: ModelRecord, options: ExportOptions, precision: Precision) -> ModelFile:
    model = restore_model(run, record)
    verified = find_verified_file(run, record)
    spec = FileSpec(
        format=options.format,
        precision=precision,
        input_shape=run.get_input_shape(record),
        batch_size=options.batch_size,
        float_level=verified.float_level if verified else 0,
        for_gpu=isinstance(run, SearchRun) and run.manifest.config.runtime in ("cuda", "command"),
        metadata=_get_metadata(run, record),
    )
    if precision != "int8":
        return build_file(model, spec)
    return build_file(
        model, spec, load_calibration_pixels(run, spec.input_shape, get_input_channels(model), options.data)
    )


def _write_file(file: ModelFile, output_path: Path) -> None:
    """An OpenVINO model is a directory, which must not be left incomplete."""
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=output_path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, output_path.name)
        file.write_to(temporary_path)
        temporary_path.rename(output_path)


def _get_metadata(run: Run, record: ModelRecord) -> dict[str, str]:
    return {"plan": record.plan, "preprocess": run.manifest.preprocess}
