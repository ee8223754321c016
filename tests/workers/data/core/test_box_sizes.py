import json
from pathlib import Path

import numpy as np
import pytest
from helpers import run_cli

from ghostgraft import InputError
from ghostgraft.api.data import check_data
from ghostgraft.workers.data import Sample
from ghostgraft.workers.data.core.box_sizes import compute_box_sizes


def make_sample(width, height, *sides):
    boxes = np.array([[0, 0, 3 * side / width, side / height] for side in sides], np.float32).reshape(-1, 4)
    return Sample(Path(), width, height, boxes, np.zeros(len(sides), int))


def test_small_defects_in_large_photos_need_tiles():
    sizes = compute_box_sizes([make_sample(5472, 3648, 12, 12, 12, 100), make_sample(10, 10)], 640)
    assert (sizes.median_side, sizes.original_median_side, sizes.tiny_share) == (1.4, 12, 0.75)
    assert "75% of the boxes are under 4 px" in sizes.format_summary()
    assert "cut the images into tiles, since they would need imgsz 3648" in sizes.format_summary()


def test_recommended_imgsz_removes_the_warning():
    samples = [make_sample(1000, 500, 10)]
    assert "use imgsz 800" in compute_box_sizes(samples, 320).format_summary()
    expected = "At imgsz 800, the median box's shorter side is 8.0 px (10.0 px in the original images)."
    assert compute_box_sizes(samples, 800).format_summary() == expected


def test_check_reports_box_sizes_for_each_imgsz(write_files):
    labels = {f"{index}.txt": "0 .5 .5 .05 .5" for index in range(3)}
    root = write_files({f"{index}.png": index for index in range(3)} | labels | {"classes.txt": "a"})
    assert check_data(root).box_sizes.median_side == 32
    assert "Warning: At imgsz 32" in run_cli("data", "check", root, "--imgsz", "32").stdout
    assert json.loads(check_data(root, imgsz=32).model_dump_json())["box_sizes"]["tiny_share"] == 1
    with pytest.raises(InputError, match="imgsz must be from 1"):
        check_data(root, imgsz=0)
