"""What `show` prints of a verdict, a deployment file and an operating point."""

import shutil
from pathlib import Path

import pytest
from browsing import PruningPool, simulate_pruning_run
from rich.console import Console
from simulation import simulate_selection

from ghostgraft import show
from ghostgraft.dashboard.terminal.summary import render_summary
from ghostgraft.workers.jobs import EvaluateFile


def render_text(summary):
    """Return the unwrapped output, with each run of spaces collapsed to one."""
    console = Console(width=200, markup=False)
    with console.capture() as capture:
        console.print(render_summary(summary), crop=False)
    return "\n".join(" ".join(line.split()) for line in capture.get().splitlines())


class VetoingPool(PruningPool):
    """Every plan loses 5 points more on the test split."""

    def compute_result(self, job):
        result = super().compute_result(job)
        if isinstance(job, EvaluateFile) and job.split == "test" and job.plan:
            return result.model_copy(update={"map50_95": result.map50_95 - 0.05})
        return result


def test_the_verdict_comes_first_and_then_the_file_with_its_conditions(runs):
    summary = show(runs / "ladder")
    text = render_text(summary)
    verdict, reason, _, file, model, conditions = text.splitlines()[:6]
    assert verdict.startswith("Verdict: pass. The test split shows")
    assert reason == summary.verdict_reason
    assert file == f"Deployment file: {summary.deployment.path}"
    assert f"in int8: {summary.best.speedup:.2f}x as fast as the baseline" in model
    assert f"{summary.best.speedup / 1.25:.2f}x as fast as the reference" in model
    assert conditions.endswith("ONNX Runtime, 1 thread, input 64x64, on alpha (Simulated CPU).")
    for expected in ("Misses (objects) 20 → 20 (+0 to +0)", "10 → 10 (+0 to +0) 1 → 1", "0.67x 0.500 →", "read once"):
        assert expected in text


def test_vetoed_points_are_named_and_the_reference_is_delivered(tmp_path):
    summary = show(simulate_pruning_run(tmp_path / "run", VetoingPool(int8_speedup=1.5)))
    text = render_text(summary)
    assert "It is the reference, the unchanged teacher in int8: 1.50x as fast as the baseline" in text
    assert text.count("The test split vetoed point") == len(summary.test.vetoes) > 0
    assert "Vetoed on test" in text
    assert f"read {summary.test.reads} times" in text


def test_a_chosen_point_beyond_the_budget_fails(runs, tmp_path):
    run = shutil.copytree(runs / "ladder", tmp_path / "run")
    simulate_selection(run, VetoingPool(), point=1)
    text = render_text(show(run))
    assert text.startswith("Verdict: fail. The chosen model")
    assert "Chosen" in text
    assert "Recommended" not in text


def test_the_command_runtime_and_weak_classes_are_explained(runs):
    summary = show(runs / "ladder")
    deployment = summary.deployment.model_copy(update={"runtime": "command", "threads": None})
    text = render_text(summary.model_copy(update={"deployment": deployment, "weak_classes": ["\x1bchip"]}))
    assert "Accuracy is that of the same file in ONNX Runtime." in text
    assert r"says little of them: \x1bchip." in text


@pytest.mark.parametrize(("is_accepted", "expected"), [(True, "the fine-tuned model"), (False, "the starting model")])
def test_a_fine_tuning_is_compared_with_its_starting_model(runs, is_accepted, expected):
    summary = show(runs / "greedy")
    best = summary.best.model_copy(update={"plan": ""}) if is_accepted else summary.baseline
    text = render_text(summary.model_copy(update={"selection_policy": "finetune", "best": best}))
    assert f"It is {expected}" in text
    assert not [word for word in ("Reference", "reference", "Score", "Winner") if word in text]


def test_a_run_of_format_3_has_no_verdict():
    text = render_text(show(Path(__file__).parents[2] / "stored" / "format-3" / "run"))
    assert "is finished" in text.splitlines()[0]
    assert "Test mAP50-95" in text
