"""Imports ultralytics with its network probe, telemetry and package installer disabled, and re-exports its layers.

This module must be imported before any module of ultralytics.
"""

from ghostgraft.environment import override_environment

with override_environment(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false"):  # both are read on import
    from ultralytics.nn.modules import (
        C2PSA,
        C3,
        SPPF,
        A2C2f,
        Bottleneck,
        C2f,
        C3Ghost,
        C3k2,
        Concat,
        Conv,
        Detect,
        DWConv,
        GhostConv,
    )
    from ultralytics.nn.modules.block import ABlock
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils import checks
    from ultralytics.utils.ops import xywh2xyxy

# The program may have imported ultralytics earlier. With this flag set, a damaged image makes ultralytics run pip.
checks.AUTOINSTALL = False

__all__ = [
    "C2PSA",
    "C3",
    "SPPF",
    "A2C2f",
    "ABlock",
    "Bottleneck",
    "C2f",
    "C3Ghost",
    "C3k2",
    "Concat",
    "Conv",
    "DWConv",
    "Detect",
    "DetectionModel",
    "GhostConv",
    "xywh2xyxy",
]
