"""The content of predictions.json: the boxes that a model detected in each image or video frame."""

from pathlib import Path

from pydantic import BaseModel

from ghostgraft.workers.jobs import DEFAULT_CONFIDENCE, Precision, Preprocess

PREDICTIONS_FILE = "predictions.json"
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".wmv", ".asf", ".mpg", ".mpeg", ".mts")


class Box(BaseModel, frozen=True):
    class_id: int
    name: str
    confidence: float
    xyxy: tuple[float, float, float, float]  # in pixels of the upright, original image


class Prediction(BaseModel, frozen=True):
    image: Path  # or the video
    frame: int | None = None  # the 0-based index in the video
    width: int
    height: int
    picture: str  # the annotated copy, relative to the output directory
    ring: tuple[int, int, int, int] | None  # the crop, if the run preprocesses and a ring was found
    boxes: list[Box]  # the most confident first


class Predictions(BaseModel, frozen=True):
    folder: Path  # the output directory
    plan: str
    preprocess: Preprocess
    runtime: str = "torch"  # or "onnx" or "openvino", for the verified file
    precision: Precision | None = None  # of the verified file
    confidence: float = DEFAULT_CONFIDENCE
    images: list[Prediction]
    notes: list[str]  # each file that could not be read, and each image with no ring


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES
