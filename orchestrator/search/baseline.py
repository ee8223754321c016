"""Stopping a search whose baseline detects nothing, since every candidate would match it."""

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.storage.manifest import SearchManifest

_MIN_TINY_BOX_SHARE = 0.5  # from which box size is the likely cause


def check_baseline(manifest: SearchManifest, map50: float) -> None:
    """Raise InputError with the likely cause if the baseline's validation `map50` is below `min_baseline_map50`."""
    minimum = manifest.config.min_baseline_map50
    if map50 < minimum:
        raise InputError(
            f"The baseline detects almost nothing: its validation mAP50 is {map50:.3f}, below "
            f"min_baseline_map50={minimum:g}, so any candidate would match it. {_describe_likely_cause(manifest)}"
        )


def _describe_likely_cause(manifest: SearchManifest) -> str:
    box_sizes = manifest.data.box_sizes
    if box_sizes and box_sizes.tiny_share >= _MIN_TINY_BOX_SHARE:
        return f"The likely cause is that the boxes are too small. {box_sizes.format_summary()}"
    if manifest.teacher != "given":
        schedule = manifest.schedule
        return (
            f"The likely cause is too little training: epochs={schedule.epoch_count} gave "
            f"{schedule.training_steps:,} steps. Raise --epochs, and check the labels with `ghostgraft data check`."
        )
    if manifest.checkpoint_imgsz not in (None, manifest.imgsz):
        return f"The likely cause is imgsz={manifest.imgsz}: the model was trained at {manifest.checkpoint_imgsz}."
    return (
        "The likely cause is that the model was trained on other images, or that the labels' class numbers do not "
        "match their names. Check the labels with `ghostgraft data check`, or add --fine-tune to train it on this data."
    )
