"""Constants and functions that tests of several packages share."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from filelock import FileLock

TINY_YAML = Path(__file__).parent / "tiny.yaml"
SITES = [1, 2, 3, 4, 7, 8]  # the layers of the tiny model that can be replaced
IMGSZ = 64
COMMAND = [sys.executable, "-m", "ghostgraft"]


def run_cli(*arguments, exit_code=0, **options):
    """Run `ghostgraft` in a subprocess, and assert its `exit_code`. `options` are passed to `subprocess.run`."""
    process = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert process.returncode == exit_code, process.stderr
    return process


def build_once(tmp_path_factory, name, build):
    """Return a directory that all xdist processes share. Tests must not write to it.

    Args:
        tmp_path_factory: pytest's fixture.
        name: Identifies the directory within the test session.
        build: Fills the empty directory that it is passed. The first process calls it while the others wait.
    """
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    directory = base_directory / f"shared-{name}"
    complete_marker = base_directory / f"shared-{name}.complete"
    with FileLock(base_directory / f"shared-{name}.lock"):
        if not complete_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)  # what a failed build left
            directory.mkdir()
            build(directory)
            complete_marker.touch()
    return directory


def run_job(worker, job, weight_files=()):
    """Run `job` on `worker`, assert that it succeeds, and return its result."""
    result = worker(job, list(weight_files))
    assert result.error is None, result.error
    return result


def save_checkpoint(model, path, **train_args):
    """Save `model` to `path` in the format of `YOLO.train`, and return `path`."""
    torch.save({"model": model, "ema": None, "train_args": train_args}, path)
    return path


@torch.no_grad()
def calibrate_batch_norm(model, imgsz=64):
    """Give a random model BatchNorm statistics under which its outputs depend on every layer."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model.train()(torch.rand(8, 3, imgsz, imgsz))
    return model.eval()


def wait_until(condition, timeout=150):
    """Poll `condition` for up to `timeout` seconds, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after timeout={timeout} seconds"
        time.sleep(0.1)
    return result


def create_guarded_environment(log_path):
    """Return an environment in which Python refuses any attempt to reach another host, and logs it to `log_path`."""
    python_paths = [str(Path(__file__).parent / "guard")]
    if os.environ.get("PYTHONPATH"):
        python_paths.append(os.environ["PYTHONPATH"])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "YOLO_"))}
    return inherited | {"PYTHONPATH": os.pathsep.join(python_paths), "GUARD_LOG": str(log_path)}
