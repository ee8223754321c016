"""Run `YOLO.train` with its fastest settings. This script imports nothing from ghostgraft.

python benchmarks/stock_train.py MODEL SETTINGS_JSON
"""

import json
import sys
from typing import Any

import torch
from ultralytics import YOLO
from ultralytics.engine import trainer


def train_model(model: YOLO, **settings: Any) -> None:
    """Train with `settings`. On a GPU it uses mixed precision, as ghostgraft does."""
    has_gpu = torch.cuda.is_available()
    amp = "bf16" if has_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else has_gpu
    trainer.check_amp = lambda *args, **kwargs: True  # the real check downloads a model
    model.train(cache="ram", plots=False, deterministic=False, amp=amp, **settings)


if __name__ == "__main__":
    train_model(YOLO(sys.argv[1]), **json.loads(sys.argv[2]))
