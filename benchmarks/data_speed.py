"""Time `data check` against ultralytics' scan, and time the image cache. Prints the tables of docs/data.md.

    python benchmarks/data_speed.py check --images 10000 100000 --side 256
    python benchmarks/data_speed.py pixels --images 10000 100000 --side 256 --imgsz 128

The data sets are synthetic YOLO directories with seven boxes in each image, as COCO has. Each figure comes from a new
process, with the files in the page cache. Keep the machine otherwise idle.
"""

# Each step imports its own libraries, so that a process's time and memory include only what its step needs.
import argparse
import io
import json
import os
import pickle
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from common import create_parser, print_records

SPLITS = ("train", "val", "test")
DISTINCT_IMAGE_COUNT = 16
BOXES_PER_IMAGE = 7
BATCH_SIZE = 16
TIMED_BATCH_COUNT = 60
STRIDE = 32


def write_dataset(directory: Path, image_count: int, width: int) -> None:
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    jpegs = []
    for _ in range(DISTINCT_IMAGE_COUNT):
        noise = Image.fromarray(rng.integers(0, 256, (width // 4, width // 3, 3), np.uint8))
        buffer = io.BytesIO()
        noise.resize((width, width * 3 // 4)).save(buffer, "JPEG", quality=85)
        jpegs.append(buffer.getvalue())
    split_indices = np.split(np.arange(image_count), [image_count * 9 // 10, image_count * 19 // 20])
    for split, indices in zip(SPLITS, split_indices, strict=True):
        (directory / "images" / split).mkdir(parents=True)
        (directory / "labels" / split).mkdir(parents=True)
        for index in indices.tolist():
            jpeg = jpegs[index % DISTINCT_IMAGE_COUNT]
            comment_segment = b"\xff\xfe\x00\x0a%08d" % index  # makes each file unique
            (directory / "images" / split / f"{index}.jpg").write_bytes(jpeg[:2] + comment_segment + jpeg[2:])
            boxes = rng.uniform([0.2, 0.2, 0.05, 0.05], [0.8, 0.8, 0.3, 0.3], (BOXES_PER_IMAGE, 4)).round(6).tolist()
            rows = (" ".join(map(str, [box_index % 3, *box])) for box_index, box in enumerate(boxes))
            (directory / "labels" / split / f"{index}.txt").write_text("\n".join(rows))
    split_lines = "".join(f"{split}: images/{split}\n" for split in SPLITS)
    (directory / "data.yaml").write_text(f"{split_lines}names: [a, b, c]\n")


def time_ultralytics_scan(data_directory: Path) -> float:
    from ultralytics.data import YOLODataset
    from ultralytics.data.utils import img2label_paths

    scanned_count = 0
    start_time = time.perf_counter()
    for split in SPLITS:
        dataset = YOLODataset.__new__(YOLODataset)  # the scan alone, without the rest of a loader
        vars(dataset).update(data={"names": dict(enumerate("abc"))}, prefix="", fraction=1.0, augment=False)
        vars(dataset).update(use_keypoints=False, use_segments=False, use_obb=False, single_cls=False)
        dataset.im_files = dataset.get_img_files(str(data_directory / "images" / split))
        dataset.label_files = img2label_paths(dataset.im_files)
        scanned_count += len(dataset.cache_labels(data_directory.parent / "scan.cache")["labels"])
    seconds = time.perf_counter() - start_time
    assert scanned_count == len(list(data_directory.glob("images/*/*")))
    return seconds


def time_check(data_directory: Path) -> float:
    import ghostgraft.cli  # noqa: F401  (so that the process's time includes the command's imports)
    from ghostgraft.api.data import check_data

    start_time = time.perf_counter()
    assert check_data(data_directory).usable
    return time.perf_counter() - start_time


def time_decoding(data_directory: Path, imgsz: str) -> float:
    """Fill the image cache, and store the splits for `time_batch`."""
    from ghostgraft.workers.data import read_dataset
    from ghostgraft.workers.data.pixel_store import load_splits

    dataset = read_dataset(data_directory)
    start_time = time.perf_counter()
    splits = load_splits(dataset, int(imgsz), STRIDE)
    seconds = time.perf_counter() - start_time
    (data_directory.parent / "splits").write_bytes(pickle.dumps(splits))
    return seconds


def time_batch(data_directory: Path, storage: str) -> float:
    """Read all pixels as a worker does, and return the median seconds for a batch of mosaics.

    Args:
        data_directory: A data set that `time_decoding` has decoded.
        storage: "file" to draw batches from the cache file, or "memory" to draw them from an array.
    """
    import torch

    from ghostgraft.workers.device import detect_device
    from ghostgraft.workers.tasks.batches import BatchSampler

    torch.set_num_threads(1)
    images = pickle.loads((data_directory.parent / "splits").read_bytes()).train
    for start in range(0, len(images), BATCH_SIZE):
        images.pixels[start : start + BATCH_SIZE]
    if storage == "memory":
        images = replace(images, pixels=images.pixels[:])
    sampler = BatchSampler(images, BATCH_SIZE, detect_device(use_gpu=False))
    durations = []
    for step in range(TIMED_BATCH_COUNT):
        start_time = time.perf_counter()
        sampler.draw_batch(0, step, mosaic=True)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


STEPS = {step.__name__: step for step in (time_ultralytics_scan, time_check, time_decoding, time_batch)}


@dataclass(frozen=True)
class Measurement:
    step_seconds: float
    process_seconds: float
    peak_megabytes: float

    def format_times(self, digits: int = 2) -> str:
        return f"{self.step_seconds:.{digits}f} s ({self.process_seconds:.2f})"

    def format_ratios(self, other: "Measurement", digits: int) -> str:
        step_ratio = self.step_seconds / other.step_seconds
        return f"{step_ratio:.{digits}f} ({self.process_seconds / other.process_seconds:.{digits}f})"


def measure_step(step: Callable[..., float], data_directory: Path, *arguments: str) -> Measurement:
    """Call one of `STEPS` in a new process."""
    environment = os.environ | {
        "GHOSTGRAFT_CACHE": str(data_directory.parent / "cache"),
        "YOLO_CONFIG_DIR": str(data_directory.parent),
        "YOLO_VERBOSE": "false",
        "YOLO_OFFLINE": "true",
    }
    command = [sys.executable, __file__, "--step", step.__name__, str(data_directory), *arguments]
    start_time = time.perf_counter()
    output = subprocess.check_output(command, env=environment)
    process_seconds = time.perf_counter() - start_time
    return Measurement(process_seconds=process_seconds, **json.loads(output.splitlines()[-1]))


def run_step(name: str, data_directory: str, *arguments: str) -> None:
    """The entry point of the process that `measure_step` starts."""
    seconds = STEPS[name](Path(data_directory), *arguments)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    print(json.dumps({"step_seconds": seconds, "peak_megabytes": peak_megabytes}))


def fill_page_cache(data_directory: Path) -> None:
    for path in data_directory.glob("*/*/*"):
        path.read_bytes()


def measure_check(data_directory: Path) -> dict[str, str]:
    fill_page_cache(data_directory)
    scan = measure_step(time_ultralytics_scan, data_directory)
    fill_page_cache(data_directory)
    first = measure_step(time_check, data_directory)
    repeat = measure_step(time_check, data_directory)
    return {
        "ultralytics' scan": scan.format_times(),
        "First check": first.format_times(),
        "Repeat": repeat.format_times(digits=3),
        "Scan / first": scan.format_ratios(first, digits=2),
        "First / repeat": first.format_ratios(repeat, digits=1),
        "Peak memory": f"{first.peak_megabytes:.0f} MB",
    }


def measure_pixels(data_directory: Path, imgsz: int) -> dict[str, str]:
    fill_page_cache(data_directory)
    decoding = measure_step(time_decoding, data_directory, str(imgsz))
    from_file = measure_step(time_batch, data_directory, "file")
    from_memory = measure_step(time_batch, data_directory, "memory")
    cache_bytes = sum(path.stat().st_size for path in data_directory.parent.rglob("*.pixels"))
    return {
        "Cache": f"{cache_bytes / 1e9:.1f} GB",
        "Decoding": f"{decoding.step_seconds:.1f} s",
        "Its peak memory": f"{decoding.peak_megabytes:.0f} MB",
        "A reader's, with torch": f"{from_file.peak_megabytes:.0f} MB",
        "Time for a batch, file / memory": f"{from_file.step_seconds / from_memory.step_seconds:.2f}",
    }


def measure_row(arguments: argparse.Namespace, image_count: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_directory = Path(arguments.keep or temporary_directory, f"{image_count}-{arguments.side}", "data")
        shutil.rmtree(data_directory.parent / "cache", ignore_errors=True)
        if not (data_directory / "data.yaml").exists():
            write_dataset(data_directory, image_count, arguments.side)
        os.sync()  # or the first step's time would include writing the data set to disk
        kilobytes = (data_directory / "images" / "train" / "0.jpg").stat().st_size / 1000
        row = {"Images": f"{image_count:,} of {kilobytes:.0f} kB"}
        if arguments.table == "check":
            return row | measure_check(data_directory)
        return row | measure_pixels(data_directory, arguments.imgsz)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("table", choices=["check", "pixels"])
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--side", type=int, default=256, help="The width of the images.")
    parser.add_argument("--imgsz", type=int, default=128)
    parser.add_argument("--keep", type=Path, help="A directory in which to keep the data sets for reuse.")
    arguments = parser.parse_args()
    print_records(measure_row(arguments, image_count) for image_count in arguments.images)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--step"]:
        run_step(*sys.argv[2:])
    else:
        main()
