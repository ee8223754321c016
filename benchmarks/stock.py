"""Helpers for comparing with stock ultralytics: a copy of the data that it can read, and a timed `YOLO.train`."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import yaml

from ghostgraft.workers.data import read_dataset

TEACHER_FILE = "teacher.pt"


def copy_as_yolo(data_path: Path, output_directory: Path) -> Path:
    """Copy a data set with ghostgraft's splits, and return the copy's data.yaml.

    ultralytics needs a copy, because it reads only YOLO labels and writes cache files beside them.
    """
    dataset = read_dataset(data_path)
    splits = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    for split, samples in splits.items():
        image_directory = output_directory / "images" / split
        label_directory = output_directory / "labels" / split
        image_directory.mkdir(parents=True, exist_ok=True)
        label_directory.mkdir(parents=True, exist_ok=True)
        for index, sample in enumerate(samples):
            shutil.copyfile(sample.path, image_directory / f"{index}{sample.path.suffix}")
            rows = [
                f"{class_id} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n"
                for class_id, (x1, y1, x2, y2) in zip(sample.classes, sample.boxes, strict=True)
            ]
            (label_directory / f"{index}.txt").write_text("".join(rows))
    split_paths = {split: f"images/{split}" for split in splits}
    data_yaml = output_directory / "data.yaml"
    data_yaml.write_text(yaml.safe_dump({**split_paths, "names": list(dataset.classes)}))
    return data_yaml


def create_offline_environment(config_directory: Path) -> dict[str, str]:
    """Return the variables with which ultralytics downloads nothing, and keeps its settings in `config_directory`."""
    (config_directory / "Ultralytics").mkdir(parents=True, exist_ok=True)
    (config_directory / "Ultralytics" / "Arial.ttf").touch()  # it downloads the font if the file is missing
    return {
        "YOLO_CONFIG_DIR": str(config_directory),
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_VERBOSE": "false",
    }


def train_stock_teacher(
    data_path: Path, model_name: str, imgsz: int, epochs: int, output_directory: Path, **other_settings: int
) -> float:
    """Run `YOLO.train` in a subprocess, and return its wall time in seconds.

    Args:
        data_path: A data set in any format that ghostgraft reads.
        model_name: An ultralytics architecture, the path of a model YAML, or that of a .pt to fine-tune.
        imgsz: The image size.
        epochs: The number of epochs.
        output_directory: Receives the data's copy in data/, the training's output in stock/, and `TEACHER_FILE`.
        other_settings: Further arguments of `YOLO.train`.
    """
    settings = {
        "data": str(copy_as_yolo(data_path, output_directory / "data")),
        "imgsz": imgsz,
        "epochs": epochs,
        "project": str(output_directory),
        "name": "stock",
        "exist_ok": True,
        **other_settings,
    }
    script = Path(__file__).with_name("stock_train.py")
    model_file = model_name if model_name.endswith(".pt") else str(Path(model_name).with_suffix(".yaml"))
    command = [sys.executable, str(script), model_file, json.dumps(settings)]
    start_time = time.perf_counter()
    subprocess.run(command, env=os.environ | create_offline_environment(output_directory), check=True)
    seconds = time.perf_counter() - start_time
    shutil.copyfile(output_directory / "stock" / "weights" / "best.pt", output_directory / TEACHER_FILE)
    return seconds
