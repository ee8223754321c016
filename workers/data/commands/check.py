"""`data check`: a report on a data set, which is cached until a file that it depends on changes."""

from pathlib import Path

from ghostgraft.workers.cache.file_cache import make_versioned_name, read_entry, write_entry
from ghostgraft.workers.data.core.box_sizes import compute_box_sizes
from ghostgraft.workers.data.core.filesystem import FileDependencies
from ghostgraft.workers.data.core.report import DataReport


def check_dataset(path: Path, sheet_path: Path | None, imgsz: int) -> DataReport:
    """Return the report on a data set. Its errors are listed in the report, and are not raised.

    Args:
        path: The data set's directory, zip or main file.
        sheet_path: Where to save the contact sheet. With None, it stays in the cache.
        imgsz: The input resolution at which box sizes are measured.
    """
    report, dependencies = _load_report(path, imgsz)
    return _copy_contact_sheet(report, path, dependencies, sheet_path) if sheet_path else report


def _load_report(path: Path, imgsz: int) -> tuple[DataReport, FileDependencies]:
    entry_name = make_versioned_name("check", path, imgsz)
    if entry := read_entry(entry_name):
        dependencies = FileDependencies(*entry["dependencies"])
        if dependencies.is_unchanged():
            return DataReport.model_validate(entry["report"]), dependencies
    from ghostgraft.workers.data.commands.report_builder import build_report, cache_contact_sheet
    from ghostgraft.workers.data.reader import scan_dataset

    scan = scan_dataset(path)
    dependencies = scan.context.filesystem.dependencies
    sheet_path = cache_contact_sheet(scan)
    report = build_report(scan, sheet_path)
    if report.boxes:
        report = report.model_copy(update={"box_sizes": compute_box_sizes(scan.samples, imgsz)})
    if sheet_path:
        dependencies.record_file_type(sheet_path)  # evicting the sheet invalidates the report
        fields = report.model_dump(mode="json") | {"problem_notes": report.problem_notes}
        write_entry(entry_name, {"dependencies": dependencies, "report": fields})
    return report, dependencies


def _copy_contact_sheet(
    report: DataReport, data_path: Path, dependencies: FileDependencies, sheet_path: Path
) -> DataReport:
    from PIL import Image

    from ghostgraft.workers.data.core.dataset import check_output_path
    from ghostgraft.workers.data.formats.path_names import IMAGE_SUFFIXES, filter_by_suffix

    images = filter_by_suffix(map(Path, dependencies.file_signatures), *IMAGE_SUFFIXES)
    for protected_path in {data_path, *(image.parent for image in images)}:
        check_output_path(sheet_path, protected_path, strict=True)
    if not report.sheet:
        return report
    sheet_path.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(report.sheet) as sheet:
        sheet.save(sheet_path, quality=95)
    return report.model_copy(update={"sheet": sheet_path})
