"""Sampling how busy a GPU is."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_SAMPLE_INTERVAL_SECONDS = 0.5


@contextmanager
def sample_utilization() -> Iterator[list[float]]:
    """Yield a list of the shares of time in which the GPU ran a kernel of any process. It stays empty on a CPU."""
    samples: list[float] = []
    is_finished = threading.Event()

    def record_samples() -> None:
        gpu_id = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        command = ["nvidia-smi", f"--id={gpu_id}", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
        while not is_finished.wait(_SAMPLE_INTERVAL_SECONDS):
            samples.append(float(subprocess.check_output(command)) / 100)

    if torch.cuda.is_available():
        threading.Thread(target=record_samples, daemon=True).start()
    try:
        yield samples
    finally:
        is_finished.set()
