"""Runs a model of a run on images and videos, which are preprocessed as its training images were."""

from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from ghostgraft.atomic_write import write_atomically
from ghostgraft.errors import InputError
from ghostgraft.orchestrator.inference.detectors import load_detector
from ghostgraft.orchestrator.inference.models import find_verified_file
from ghostgraft.orchestrator.inference.predictions import PREDICTIONS_FILE, Box, Prediction, Predictions, is_video
from ghostgraft.orchestrator.inference.videos import VideoReader, VideoWriter
from ghostgraft.orchestrator.progress import Progress, Watcher
from ghostgraft.orchestrator.storage.records import ModelRecord
from ghostgraft.orchestrator.storage.run import Run, SearchRun
from ghostgraft.search_spaces.model.graph import get_input_channels, get_max_stride
from ghostgraft.workers import ring
from ghostgraft.workers.data import read_pixels
from ghostgraft.workers.data.commands.contact_sheet import draw_boxes
from ghostgraft.workers.data.core.input_shapes import compute_input_shape, fit_size
from ghostgraft.workers.data.pixel_store import letterbox_image
from ghostgraft.workers.tasks.base import MAX_PREDICTIONS

_MIN_DECODED_FRACTION = 0.95  # of a video's declared frames; some containers only estimate their count


class Predictor:
    """Detects objects in images of any size.

    Args:
        run: The run that trained the model.
        record: The model's row in that run.
        confidence: The minimum confidence of a box.
        watcher: Receives the progress.
    """

    def __init__(self, run: Run, record: ModelRecord, confidence: float, watcher: Watcher) -> None:
        loaded = load_detector(run, record, use_gpu=True)
        self._detector = loaded.detector
        self._file = loaded.file
        self._plan = record.plan
        self._confidence = confidence
        self._watcher = watcher
        self._preprocess = run.manifest.preprocess
        self._max_detections = max(run.manifest.max_detections, MAX_PREDICTIONS)
        self._imgsz = run.get_imgsz(record)
        has_fixed_shape = loaded.file or isinstance(run.manifest.config.imgsz, tuple)
        self._input_shape = run.get_input_shape(record) if has_fixed_shape else None
        self._class_names = loaded.model.names
        self._stride = get_max_stride(loaded.model)
        self._channel_count = get_input_channels(loaded.model)
        self._notes: list[str] = []
        is_openvino_run = isinstance(run, SearchRun) and run.manifest.config.runtime == "openvino"
        if is_openvino_run and find_verified_file(run, record) and not loaded.file:
            watcher.say("OpenVINO is not installed, so the model runs in torch, and not as its verified file.")

    def write_predictions(self, sources: dict[str, Path], output_directory: Path) -> Predictions:
        """Write an annotated copy of each file, and predictions.json. An unreadable file is noted and skipped.

        Args:
            sources: Images and videos, keyed by the paths of their annotated copies relative to `output_directory`.
            output_directory: Is created if necessary.

        Raises:
            InputError: No file is readable.
        """
        predictions = []
        self._notes = []
        for index, (annotated_name, path) in enumerate(sources.items()):
            self._watcher.progress(Progress("Predicting", index, len(sources), None))
            annotate = self._annotate_video if is_video(path) else self._annotate_image
            try:
                predictions += annotate(path, output_directory, annotated_name)
            except InputError as error:
                self._notes.append(str(error))
        if not predictions:
            raise InputError(self._notes[0])
        result = Predictions(
            folder=output_directory,
            plan=self._plan,
            preprocess=self._preprocess,
            runtime=self._file.format if self._file else "torch",
            precision=self._file.precision if self._file else None,
            confidence=self._confidence,
            images=predictions,
            notes=self._notes,
        )
        write_atomically(output_directory / PREDICTIONS_FILE, result.model_dump_json(indent=1).encode())
        return result

    def _annotate_image(self, path: Path, output_directory: Path, annotated_name: str) -> list[Prediction]:
        pixels = read_pixels(path)
        prediction = self._predict_image(pixels, path, annotated_name)
        output_path = output_directory / annotated_name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        _draw_prediction(pixels, prediction).save(output_path, quality=95)
        if self._preprocess == "ring" and not prediction.ring:
            self._notes.append(f"{path}: no ring was found, so the whole photo was searched.")
        return [prediction]

    def _annotate_video(self, path: Path, output_directory: Path, annotated_name: str) -> list[Prediction]:
        predictions = []
        with (
            closing(VideoReader(path)) as reader,
            closing(VideoWriter(output_directory / annotated_name, reader.frame_rate)) as writer,
        ):
            for index, pixels in enumerate(reader):
                frame_count = max(reader.declared_frame_count, index + 1)
                self._watcher.progress(Progress(f"Predicting {path.name}", index, frame_count, None))
                predictions.append(self._predict_image(pixels, path, annotated_name, frame_index=index))
                writer.write_frame(np.asarray(_draw_prediction(pixels, predictions[-1])))
        if len(predictions) < max(_MIN_DECODED_FRACTION * reader.declared_frame_count, 1):
            self._notes.append(f"{path}: only {len(predictions)} of {reader.declared_frame_count} frames are readable.")
        if self._preprocess == "ring" and (missing_count := sum(not frame.ring for frame in predictions)):
            self._notes.append(f"{path}: no ring was found in {missing_count} frames, which were searched whole.")
        return predictions

    def _predict_image(
        self, pixels: np.ndarray, path: Path, annotated_name: str, frame_index: int | None = None
    ) -> Prediction:
        model_pixels, crop = ring.prepare(pixels) if self._preprocess == "ring" else (pixels, None)
        detections = self._detect_objects(model_pixels)
        if crop:
            detections[:, :4] += np.tile(crop[:2], 2)
        corners = detections[:, :4].round(1).tolist()
        confidences = detections[:, 4].tolist()
        class_ids = detections[:, 5].astype(int).tolist()
        boxes = [
            Box(class_id=class_id, name=self._class_names[class_id], confidence=round(confidence, 4), xyxy=xyxy)
            for xyxy, confidence, class_id in zip(corners, confidences, class_ids, strict=True)
        ]
        height, width = pixels.shape[:2]
        return Prediction(
            image=path, frame=frame_index, width=width, height=height, picture=annotated_name, ring=crop, boxes=boxes
        )

    def _detect_objects(self, pixels: np.ndarray) -> np.ndarray:
        """Return one row for each box: its xyxy in the coordinates of `pixels`, its confidence and its class."""
        height, width = pixels.shape[:2]
        input_shape = self._input_shape or compute_input_shape([(width, height)], self._imgsz, self._stride)
        scaled_size = fit_size((width, height), self._imgsz, input_shape)
        canvas, offset = letterbox_image(pixels, scaled_size, input_shape[::-1], self._channel_count)
        [detections] = self._detector.detect_objects(canvas[None], self._confidence, self._max_detections)
        normalized_boxes = ((detections[:, :4] - np.tile(offset, 2)) / np.tile(scaled_size, 2)).clip(0, 1)
        rows = np.column_stack([normalized_boxes * [width, height, width, height], detections[:, 4:]])
        has_area = (normalized_boxes[:, 2:] > normalized_boxes[:, :2]).all(axis=1)  # false if wholly in the padding
        return rows[has_area]


def _draw_prediction(pixels: np.ndarray, prediction: Prediction) -> Image.Image:
    image = Image.fromarray(pixels)
    boxes = prediction.boxes
    corners = np.array([box.xyxy for box in boxes]).reshape(-1, 4)
    captions = [f"{box.name} {box.confidence:.2f}" for box in boxes]
    draw_boxes(image, corners, [box.class_id for box in boxes], captions)
    return image
