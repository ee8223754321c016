"""The result table of a comparison, built from its stored jobs."""

import statistics
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from ghostgraft.orchestrator.objectives.scoring import compute_accuracy
from ghostgraft.orchestrator.storage.records import AuxiliaryJobKind, AuxiliaryJobRecord, ComparisonEntry
from ghostgraft.orchestrator.storage.run import ComparisonRun

_HEADER = ("", "Model", "mAP50", "mAP50-95", "Precision", "Recall", "Params (M)", "GFLOPs", "FPS", "Size (MB)")


class SeedStatistics(BaseModel, frozen=True):
    """One metric of one entry, over its seeds."""

    mean: float
    sd: float | None  # the sample standard deviation; None for one seed
    values: list[float]  # one for each seed that has been measured

    @classmethod
    def from_values(cls, values: list[float]) -> Self | None:
        if not values:
            return None
        standard_deviation = statistics.stdev(values) if len(values) > 1 else None
        return cls(mean=statistics.fmean(values), sd=standard_deviation, values=values)


class ComparisonRow(BaseModel, frozen=True):
    """The results of one entry. Accuracy is on the test split."""

    label: str
    name: str
    model: str
    plan: str
    map50: SeedStatistics | None
    map50_95: SeedStatistics | None
    precision: SeedStatistics | None
    recall: SeedStatistics | None
    params: int
    gflops: float
    fps: SeedStatistics | None
    file: str | None  # the exported model, relative to the run directory
    file_bytes: int | None


class Comparison(BaseModel, frozen=True):
    seeds: int
    test_images: int
    caption: str
    rows: list[ComparisonRow]  # the baseline first

    def format_cells(self) -> list[list[str]]:
        """Return the header and the rows, rounded for display."""
        return [list(_HEADER), *map(_format_row, self.rows)]


def build_comparison(run: ComparisonRun) -> Comparison:
    """Tabulate the jobs that `run` has completed so far."""
    seed_count = len(run.manifest.config.seed_range)
    image_count = run.manifest.data.images["test"]
    devices = {_describe_device(row) for row in run.auxiliary_jobs.rows if row.fps and row.kind == "speed"}
    shape = run.manifest.input_shapes.get(run.manifest.imgsz)
    shape_note = f", of {shape[0]}x{shape[1]} px in torch and fp32" if shape else ""
    seed_note = f"Mean ± standard deviation over {seed_count} seeds" if seed_count > 1 else "One seed, so no spread"
    device_note = "".join(f", on {device}" for device in sorted(devices))
    caption = (
        f"{seed_note}. Accuracy is in percent, on {image_count} test images at {run.manifest.imgsz} px. "
        f"FPS is for one image at a time{shape_note}{device_note}."
    )
    rows = [_build_row(run, entry) for entry in run.manifest.entries]
    return Comparison(seeds=seed_count, test_images=image_count, caption=caption, rows=rows)


def _describe_device(row: AuxiliaryJobRecord) -> str:
    """The host is given by its processor alone, since the table is made to be shared."""
    processor = (row.host or "").partition(" ")[2]
    return " ".join(
        filter(None, [row.device.split(" ")[0], processor, f"with threads={row.threads}" if row.threads else ""])
    )


def get_completed_jobs(run: ComparisonRun, kind: AuxiliaryJobKind, entry: ComparisonEntry) -> list[AuxiliaryJobRecord]:
    """Return the successful jobs of one `kind` that `run` has for `entry`, sorted by seed."""
    records = [
        record
        for record in run.auxiliary_jobs.rows
        if record.kind == kind and record.contender == entry.label and not record.error
    ]
    return sorted(records, key=lambda record: record.seed or 0)


def find_best_training(run: ComparisonRun, entries: Sequence[ComparisonEntry]) -> AuxiliaryJobRecord | None:
    """Return the best seed of the one of `entries` with the best mean in `run`, both by validation accuracy."""
    trainings_by_entry = filter(None, (get_completed_jobs(run, "train", entry) for entry in entries))
    best_trainings = max(trainings_by_entry, key=_compute_mean_accuracy, default=[])
    return max(best_trainings, key=_compute_record_accuracy, default=None)


def _compute_record_accuracy(record: AuxiliaryJobRecord) -> float:
    return compute_accuracy(record.map50 or 0, record.map50_95 or 0)


def _compute_mean_accuracy(records: Sequence[AuxiliaryJobRecord]) -> float:
    return statistics.fmean(map(_compute_record_accuracy, records))


def _build_row(run: ComparisonRun, entry: ComparisonEntry) -> ComparisonRow:
    test_records = get_completed_jobs(run, "test", entry)
    model_path = run.path / entry.model_file
    file_bytes = model_path.stat().st_size if model_path.exists() else None
    return ComparisonRow(
        label=entry.label,
        name=entry.name,
        model=entry.model,
        plan=entry.plan,
        map50=_aggregate_column(test_records, "map50"),
        map50_95=_aggregate_column(test_records, "map50_95"),
        precision=_aggregate_column(test_records, "precision"),
        recall=_aggregate_column(test_records, "recall"),
        params=entry.size.params,
        gflops=entry.size.gflops,
        fps=_aggregate_column(get_completed_jobs(run, "speed", entry), "fps"),
        file=entry.model_file if file_bytes else None,
        file_bytes=file_bytes,
    )


def _aggregate_column(records: Sequence[AuxiliaryJobRecord], column: str) -> SeedStatistics | None:
    return SeedStatistics.from_values([getattr(record, column) for record in records])


def _format_row(row: ComparisonRow) -> list[str]:
    return [
        row.label,
        row.name,
        *(_format_statistics(metric, scale=100) for metric in (row.map50, row.map50_95, row.precision, row.recall)),
        f"{row.params / 1e6:.2f}",
        f"{row.gflops:.3g}",
        _format_statistics(row.fps, scale=1),
        f"{row.file_bytes / 1e6:.1f}" if row.file_bytes else "",
    ]


def _format_statistics(metric: SeedStatistics | None, scale: int) -> str:
    if metric is None:
        return ""
    number_format = ".1f" if metric.mean < 100 else ".0f"
    text = f"{scale * metric.mean:{number_format}}"
    return text if metric.sd is None else f"{text} ±{scale * metric.sd:{number_format}}"
