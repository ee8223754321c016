"""The settings of `finetune`, which trains the delivered model of a run on new data."""

import math
from collections.abc import Mapping
from typing import Any

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.config.schema import RECIPE_SETTINGS, SearchConfig

FINE_TUNING_SETTINGS = (
    *("data", "out", "epochs", "batch", "seed", "max_drop", "confidence", *RECIPE_SETTINGS),
    *("address", "target", "cpus_per_trial", "gpus_per_trial", "teacher_cpus", "trial_timeout"),
)
MIN_DEFAULT_EPOCHS = 20
MIN_DEFAULT_STEPS = 500

_INHERITED_SETTINGS = {"runtime", "benchmark_command", "max_drop", "confidence", "seed"}


def load_fine_tuning_config(
    source_config: SearchConfig, model_settings: Mapping[str, Any], settings: Mapping[str, Any]
) -> SearchConfig:
    """Return the config of a fine-tuning.

    Args:
        source_config: That under which the starting model was delivered. It supplies the runtime and the limits.
        model_settings: The `model`, `imgsz`, `precision` and `preprocess` of the starting model.
        settings: The user's. None counts as not given.

    Raises:
        InputError: A setting is missing, invalid or not in `FINE_TUNING_SETTINGS`.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    if other_names := sorted(given.keys() - FINE_TUNING_SETTINGS):
        raise InputError(
            f"`finetune` does not take {other_names[0]!r}. It takes only: {', '.join(FINE_TUNING_SETTINGS)}."
        )
    inherited = source_config.model_dump(include=_INHERITED_SETTINGS)
    if source_config.runtime in ("onnx", "openvino"):
        inherited["threads"] = source_config.thread_count
    config = load_config({**inherited, **model_settings, **given})
    assert isinstance(config, SearchConfig)
    return config


def choose_epoch_count(config: SearchConfig, steps_per_epoch: int) -> int:
    """Return `config.epochs`, or a default that gives a small data set of `steps_per_epoch` enough steps."""
    return config.epochs or max(MIN_DEFAULT_EPOCHS, math.ceil(MIN_DEFAULT_STEPS / steps_per_epoch))
