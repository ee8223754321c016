"""Searching from Python: other strategies and protocols."""

import shutil
from copy import deepcopy

import pandas
import pytest
import torch
import yaml
from helpers import save_checkpoint

import ghostgraft
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.evaluation import evaluate_model
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime


def copy_with_reversed_classes(data_yaml, directory):
    """Copy a data set of four classes, with the classes in reverse order and their names in title case."""
    shutil.copytree(data_yaml.parent, directory)
    description = yaml.safe_load(data_yaml.read_text())
    description["names"] = [name.title() for name in reversed(description["names"])]
    (directory / "data.yaml").write_text(yaml.safe_dump(description))
    for label_file in directory.rglob("*.txt"):
        label_file.write_text("".join(f"{3 - int(row[0])}{row[1:]}\n" for row in label_file.read_text().splitlines()))


def test_optuna_from_a_yaml_uses_the_checkpoint_and_matches_its_classes_by_name(
    request, rings, teacher, teacher_pt, splits, tmp_path
):
    if not torch.cuda.is_available():  # with a GPU, this test also covers its allocation by Ray
        request.getfixturevalue("without_ray")
    copy_with_reversed_classes(rings, tmp_path / "data")
    (tmp_path / "search.yaml").write_text("data: data\nspace: ghost\nstrategy: optuna\ntrials: 6\neffort: 0.1\n")

    ghostgraft.search(tmp_path / "search.yaml", model=teacher_pt, out=tmp_path / "run", precision="fp32")
    summary = ghostgraft.resume(tmp_path / "run", trials=10)

    assert (summary.trials, len(summary.rounds), summary.cost.baseline_seconds) == (10, 2, 0)
    matches = evaluate_model(teacher, splits.val, TorchRuntime(detect_device(use_gpu=False)), 16)
    assert summary.baseline.map50 == pytest.approx(matches.compute_map()[0], abs=0.02)
    ran_on_gpu = pandas.read_parquet(summary.run / "stages").query("kind != 'speed'").device.str.startswith("cuda")
    assert (ran_on_gpu == torch.cuda.is_available()).all()


def test_other_classes_are_fine_tuned_then_searched_from_scratch(without_ray, rings, teacher, tmp_path):
    pretrained = deepcopy(teacher)
    pretrained.names = dict(enumerate("wxyz"))
    checkpoint = save_checkpoint(pretrained, tmp_path / "other.pt")
    settings = {"imgsz": 64, "epochs": 2, "rounds": 1, "teacher_cpus": 1, "workers": 1, "protocol": "scratch"}
    summary = ghostgraft.search(data=rings, model=checkpoint, out=tmp_path / "run", precision="fp32", **settings)

    assert set(pandas.read_parquet(summary.run / "stages").kind) == {
        "teacher",
        "build",
        "check",
        "speed",
        "test",
        "zoom",
    }
    assert summary.baseline.map50 > 0.4  # two epochs from random weights stay near 0
    assert summary.failed_trials == 0
    assert summary.best == summary.baseline
    assert pandas.read_parquet(summary.run / "trials").query("round == 1").rung.max() == 2


def test_a_search_restores_the_callers_thread_count(tmp_path):
    torch.set_num_threads(3)
    try:
        with pytest.raises(ghostgraft.InputError):
            ghostgraft.search(data=tmp_path, model="yolov5n", out=tmp_path / "run")
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_a_tilde_with_an_unknown_user_is_an_ordinary_invalid_path():
    with pytest.raises(ghostgraft.InputError, match="~unknown-user/run holds no run"):
        ghostgraft.show("~unknown-user/run")
