"""The best model's metrics beside the baseline's."""

from rich.table import Table

from ghostgraft.dashboard.delivery_messages import is_fine_tuning
from ghostgraft.dashboard.terminal.delivery import format_count_change
from ghostgraft.dashboard.terminal.layout import create_table
from ghostgraft.orchestrator.reporting.summary import ModelMetrics, Summary
from ghostgraft.orchestrator.storage.delivery import ClassErrors, ClassMetrics, FrontPoint, TestResult
from ghostgraft.text import escape_unprintable

_MAX_CLASS_ROWS = 12


def format_points(difference: float) -> str:
    """Format a difference in mAP as points. A point is 0.01."""
    return f"{100 * difference:+.1f} points"


def format_latency_cells(model: ModelMetrics | FrontPoint, *, is_measured: bool) -> dict[str, str]:
    """Return the Speed-up and Latency cells by column title, or no cells if `model` has no latency.

    Args:
        model: The model whose latency is shown.
        is_measured: If False, the values are marked as estimates.
    """
    if not model.speedup:
        return {}
    prefix = "" if is_measured else "≈"
    return {"Speed-up": f"{prefix}{model.speedup:.2f}x", "Latency": f"{prefix}{model.latency_ms:.2f} ms"}


def build_metrics_table(summary: Summary, baseline: ModelMetrics, best: ModelMetrics) -> Table:
    """Tabulate the cost and accuracy of the `baseline`, the reference and the `best` model of `summary`."""
    test = summary.test
    reference = None if is_fine_tuning(summary) else summary.reference
    table = create_table("", "Baseline", *(["Reference"] if reference else []), "Best", "Change", left_aligned=[""])

    def add_row(title: str, before: str, after: str, change: str = "", reference_cell: str = "") -> None:
        table.add_row(title, before, *([reference_cell] if reference else []), after, change)

    def add_size_row(title: str, format_spec: str, before: float, after: float) -> None:
        add_row(title, format(before, format_spec), format(after, format_spec), f"{after / before - 1:+.1%}")

    def add_accuracy_row(title: str, before: float, after: float, reference_cell: str = "") -> None:
        add_row(title, f"{before:.3f}", f"{after:.3f}", format_points(after - before), reference_cell)

    if summary.deployment:
        add_row("Precision", baseline.precision, best.precision, "", reference.precision if reference else "")
    if best.speedup:
        baseline_cells = format_latency_cells(baseline, is_measured=bool(test))
        best_cells = format_latency_cells(best, is_measured=bool(test))
        reference_latency = f"{reference.latency_ms:.2f} ms" if reference else ""
        change = f"{best_cells['Speed-up']} as fast"
        add_row("Latency", baseline_cells["Latency"], best_cells["Latency"], change, reference_latency)
    add_size_row("Parameters", ",", baseline.params, best.params)
    add_size_row("GFLOPs", ".3g", baseline.gflops, best.gflops)
    if best.imgsz != baseline.imgsz:
        add_size_row("Image size", "d", baseline.imgsz, best.imgsz)
    split = "Validation"
    if summary.held_out:
        split = "Held-out" if summary.deployment else "Validation (ranking half)"
    if not test:
        add_accuracy_row(f"{split} mAP50", baseline.map50, best.map50)
    reference_accuracy = f"{reference.map50_95:.3f}" if reference else ""
    add_accuracy_row(f"{split} mAP50-95", baseline.map50_95, best.map50_95, reference_accuracy)
    if test:
        add_accuracy_row("Test mAP50", test.baseline.map50, test.best.map50)
        add_accuracy_row("Test mAP50-95", test.baseline.map50_95, test.best.map50_95)
    if not summary.front and not is_fine_tuning(summary):
        add_row("Score", f"{baseline.score:.4f}", f"{best.score:.4f}", f"{best.score - baseline.score:+.4f}")
    return table


def build_class_table(test: TestResult) -> Table:
    """Tabulate the classes with the largest AP loss first. Without an operating point, recall replaces the errors."""
    classes = test.classes
    errors_by_class = {errors.name: errors for errors in test.operating_point.classes} if test.operating_point else {}
    titles = ["Class, on test", "AP50-95", "Points"]
    if errors_by_class:
        titles += ["Misses", "False alarms"]
    elif any(metrics.recall[0] is not None for metrics in classes):
        titles += ["Recall", "Points"]
    table = create_table(*titles, left_aligned=titles[:1], compact=True)
    for metrics in sorted(classes, key=_get_class_sort_key)[:_MAX_CLASS_ROWS]:
        cells = _format_change_cells(*metrics.ap) or ["no objects", ""]
        if metrics.name in errors_by_class:
            cells += _format_error_cells(errors_by_class[metrics.name])
        elif not errors_by_class:
            cells += _format_change_cells(*metrics.recall)
        table.add_row(escape_unprintable(metrics.name), *cells)
    if len(classes) > _MAX_CLASS_ROWS:
        table.add_row(f"and {len(classes) - _MAX_CLASS_ROWS} more in --json")
    return table


def _format_error_cells(errors: ClassErrors) -> list[str]:
    return [
        format_count_change(*errors.misses, errors.intervals.get("misses")),
        format_count_change(*errors.false_alarms, errors.intervals.get("false_alarms")),
    ]


def _get_class_sort_key(metrics: ClassMetrics) -> tuple[bool, float]:
    baseline_ap, best_ap = metrics.ap
    return baseline_ap is None, (best_ap or 0) - (baseline_ap or 0)


def _format_change_cells(before: float | None, after: float | None) -> list[str]:
    if before is None or after is None:
        return []
    return [f"{before:.3f} → {after:.3f}", f"{100 * (after - before):+.1f}"]
