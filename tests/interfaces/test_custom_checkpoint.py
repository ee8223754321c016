"""Searches on a checkpoint or a data set that differs from the defaults."""

import json
from copy import deepcopy

import pandas
import pytest
import torch
import yaml
from helpers import IMGSZ, TINY_YAML, save_checkpoint

import ghostgraft
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.data import read_dataset
from ghostgraft.workers.data.pixel_store import load_splits
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.evaluation import evaluate_model
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("without_ray")


def test_a_one_channel_single_class_checkpoint_is_the_baseline_without_further_training(rings, tmp_path):
    (tmp_path / "grey.yaml").write_text(yaml.safe_dump(yaml.safe_load(TINY_YAML.read_text()) | {"channels": 1}))
    dataset = read_dataset(rings)
    splits = load_splits(dataset.map_classes(["item"], dict.fromkeys(dataset.classes, 0)), IMGSZ, 8, channels=1)
    device = detect_device(use_gpu=False)
    model = load_model(str(tmp_path / "grey.yaml")).with_classes(("item",)).model
    trainer = Trainer(model, BatchSampler(splits.train, 8, device), device, total_steps=300, seed=0)
    trainer.run_steps(range(300))
    trained = deepcopy(trainer.ema_model).half()
    checkpoint = save_checkpoint(trained, tmp_path / "best.pt", imgsz=IMGSZ, single_cls=True, fliplr=0.0, degrees=5.0)
    expected_map50, _ = evaluate_model(trained.float(), splits.val, TorchRuntime(device), 16).compute_map()
    (tmp_path / "space.yaml").write_text("sites: [1, 4]\noptions: [width]")

    settings = {"data": rings, "model": checkpoint, "space": tmp_path / "space.yaml", "degrees": 10}
    settings["precision"] = "fp32"
    settings |= {"trials": 2, "effort": 0.02, "max_drop": 50, "watcher": ghostgraft.Watcher()}
    latency_summary = ghostgraft.search(out=tmp_path / "latency", **settings)
    latency_jobs = pandas.read_parquet(latency_summary.run / "stages").query("kind == 'speed'")
    assert set(latency_jobs.status) == {"completed"}
    # On a busy machine, pruning this small a model may give no measurable speed-up, and so an empty front.
    summary = ghostgraft.search(out=tmp_path / "run", objective="flops", **settings)

    assert summary.baseline.map50 == pytest.approx(expected_map50, abs=0.005)
    assert (summary.cost.baseline_seconds, summary.failed_trials) == (0, 0)
    manifest = json.loads((summary.run / "run.json").read_text())
    assert (manifest["format_version"], manifest["recipe"]["fliplr"], manifest["recipe"]["degrees"]) == (4, 0, 10)
    exported = load_model(str(ghostgraft.export(summary.run, tmp_path / "pruned.pt", plan=summary.front[0].plan)))
    assert (exported.train_args["single_cls"], exported.train_args["fliplr"]) == (True, 0)
    assert exported.epochs == manifest["schedule"]["training"] // manifest["schedule"]["epoch"]
    assert exported.model(torch.zeros(1, 1, IMGSZ, IMGSZ))[0].shape[1] == 5
    test_directory = dataset.test[0].path.parent
    predictions = ghostgraft.predict(summary.run, test_directory, tmp_path / "predictions", confidence=0.05)
    assert {box.name for image in predictions.images for box in image.boxes} == {"item"}


def test_max_detections_covers_the_densest_image(teacher_pt, rings, tmp_path):
    dense_data = ghostgraft.prepare_data(rings, tmp_path / "dense").path
    rows = [f"0 {(index % 20 + 0.5) / 20} {(index // 20 + 0.5) / 20} 0.04 0.04" for index in range(400)]
    next((tmp_path / "dense").glob("labels/val/*.txt")).write_text("\n".join(rows))
    with pytest.raises(ghostgraft.InputError, match="detects almost nothing"):
        ghostgraft.search(data=dense_data, model=teacher_pt, out=tmp_path / "run", min_baseline_map50=1)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["max_detections"] == 400
