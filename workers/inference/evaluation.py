"""Evaluating a model on a split."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.inference.zoom import zoom_labels, zoom_pixels
from ghostgraft.workers.jobs import DEFAULT_MAX_DETECTIONS
from ghostgraft.workers.tasks.base import Task
from ghostgraft.workers.tasks.metrics import Matches
from ghostgraft.workers.tasks.registry import get_task
from ghostgraft.workers.tasks.suppression import MIN_CONFIDENCE


def evaluate_model(
    model: DetectionModel,
    images: Images,
    runtime: TorchRuntime,
    batch_size: int,
    max_detections: int = DEFAULT_MAX_DETECTIONS,
    read_pixels: Callable[[np.ndarray], Tensor] | None = None,
) -> Matches:
    """Match a model's detections to the labels.

    Args:
        model: The model to evaluate.
        images: A split, or a part of one.
        runtime: Runs the model.
        batch_size: The number of images in a forward pass.
        max_detections: The limit per image.
        read_pixels: A result of `Device.create_image_reader` for `images`, which avoids uploading them again.
    """
    height, width = images.pixels.shape[1:3]
    network = runtime.load_model(model)
    task = get_task(model)
    detections = []
    for indices in np.split(np.arange(len(images)), range(batch_size, len(images), batch_size)):
        pixels = read_pixels(indices) if read_pixels else torch.from_numpy(images.pixels[indices])
        detections += task.decode_outputs(network(runtime.prepare_input(pixels)), (width, height), None, max_detections)
    return task.match_detections(detections, images, len(model.names))


def evaluate_network(
    run_network: Callable[[Tensor], Tensor],
    task: Task,
    images: Images,
    class_count: int,
    *,
    batch_size: int = 1,
    max_detections: int = DEFAULT_MAX_DETECTIONS,
    zoom: float = 1.0,
) -> Matches:
    """Match the detections of a deployable file to the labels, for mAP and for every operating point.

    Args:
        run_network: Maps a batch of uint8 NHWC pixels to the outputs that `task` decodes.
        task: The task of the model.
        images: A split, or a part of one.
        class_count: The number of classes of the model.
        batch_size: The largest batch that `run_network` gets.
        max_detections: The limit per image.
        zoom: The magnification at which the images are shown.
    """
    height, width = images.pixels.shape[1:3]
    multi_label, single_label = [], []
    for start in range(0, len(images), batch_size):
        outputs = run_network(torch.from_numpy(zoom_pixels(images.pixels[start : start + batch_size], zoom)))
        multi_label += task.decode_outputs(outputs, (width, height), None, max_detections)
        single_label += task.decode_outputs(outputs, (width, height), MIN_CONFIDENCE, max_detections)
    truth = zoom_labels(images, zoom)
    matches = task.match_detections(multi_label, truth, class_count)
    return replace(matches, single_label=task.match_detections(single_label, truth, class_count))
