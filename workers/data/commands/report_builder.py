"""Building a DataReport from a DatasetScan."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from ghostgraft.text import escape_unprintable
from ghostgraft.workers.cache.file_cache import CacheFullError, store_bytes
from ghostgraft.workers.data.commands.contact_sheet import render_contact_sheet
from ghostgraft.workers.data.core.dataset import SPLITS, Sample
from ghostgraft.workers.data.core.report import DataReport
from ghostgraft.workers.data.reader import DatasetScan


def build_report(scan: DatasetScan, sheet_path: Path | None) -> DataReport:
    """Return the counts and problems of `scan`, errors first, with `sheet_path` as the contact sheet."""
    diagnostics = scan.context.diagnostics
    classes = scan.source.classes if scan.source else ()
    splits = {split: scan.splits.get(split, []) for split in SPLITS}
    box_counts = {split: _count_boxes_by_class(samples, len(classes)) for split, samples in splits.items()}
    return DataReport(
        path=Path(escape_unprintable(str(scan.path))),
        usable=not diagnostics.errors and bool(classes),
        format=scan.source.format if scan.source else None,
        images=len(scan.samples),
        boxes=sum(len(sample.boxes) for sample in scan.samples),
        classes=classes,
        splits={split: len(samples) for split, samples in splits.items()},
        class_counts={
            name: {split: box_counts[split][index] for split in SPLITS} for index, name in enumerate(classes)
        },
        problems=tuple(sorted(diagnostics.problems, key=lambda problem: not problem.stops)),
        notes=diagnostics.format_notes(),
        problem_notes=diagnostics.format_warning_notes(),
        sheet=sheet_path,
        ignored_boxes=sum(len(sample.ignored) for sample in scan.samples),
    )


def cache_contact_sheet(scan: DatasetScan) -> Path | None:
    """Return the contact sheet's path in the cache; None if there is no image to show, or no writable cache."""
    diagnostics = scan.context.diagnostics
    if scan.source and scan.samples:
        problem_stems = {PurePosixPath(problem.file).stem for problem in diagnostics.problems}
        with diagnostics.collect_errors(), suppress(OSError, CacheFullError):
            return store_bytes(render_contact_sheet(scan.samples, scan.source.classes, problem_stems), ".jpg")
    return None


def _count_boxes_by_class(samples: Sequence[Sample], class_count: int) -> list[int]:
    class_ids = np.concatenate([np.zeros(0, int), *(sample.classes for sample in samples)])
    return np.bincount(class_ids, minlength=class_count).tolist()
