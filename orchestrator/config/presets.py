"""The two papers' methods as settings. docs/papers.md says which values the papers specify."""

from typing import Any, Literal

PresetName = Literal["rubber-ring", "gd-yolo"]

_GHOSTV2_PLAN = "2=ghostv2,4=ghostv2,6=ghostv2,8=ghostv2"
_DCN_PLAN = "13=dcn,17=dcn,20=dcn,23=dcn"

_TRAINING_SETTINGS = {"model": "yolov5s-classic", "imgsz": 640, "keep": "best"}
_PRESETS: dict[str, dict[str, Any]] = {
    "rubber-ring": {**_TRAINING_SETTINGS, "task": "search", "preprocess": "ring", "epochs": 300},
    "gd-yolo": {**_TRAINING_SETTINGS, "task": "compare", "epochs": 250, "batch": 32},
}
_TASK_SETTINGS: dict[tuple[str, str], dict[str, Any]] = {
    ("rubber-ring", "search"): {
        "space": "ghost",
        "strategy": "greedy",
        "protocol": "scratch",
        "early_stopping": False,
        "max_drop": 100,  # so that the score alone decides
        "deliver": "last",
    },
    ("rubber-ring", "compare"): {"plan": ["6=ghost,7=ghost,17=ghost,20=ghost,21=ghost,23=ghost"]},
    ("gd-yolo", "search"): {"space": {"options": ["ghost", "ghostv2", "dcn"]}, "protocol": "scratch"},
    ("gd-yolo", "compare"): {"plan": [_GHOSTV2_PLAN, f"{_GHOSTV2_PLAN},{_DCN_PLAN}"]},
}


def apply_preset(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` merged over the defaults of the preset that they name. This is idempotent."""
    name = str(settings.get("preset")).lower()
    merged = _PRESETS.get(name, {}) | settings
    task = str(merged.get("task")).lower()
    return _TASK_SETTINGS.get((name, task), {}) | merged
