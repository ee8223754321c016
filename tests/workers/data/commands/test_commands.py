"""`data check` and `data prepare`."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import run_cli
from PIL import ExifTags, Image, ImageDraw

from ghostgraft import InputError
from ghostgraft.api.data import check_data, prepare_data
from ghostgraft.workers.data import apply_preprocessing, read_dataset, read_pixels, reader
from ghostgraft.workers.data.pixel_store import load_splits

ROWS = "0 .5 .5 .5 .5\n1 .25 .25 .1 .1\n"
CLEAN = (
    {f"set/images/{n}.png": n for n in range(10)}
    | {f"set/labels/{n}.txt": ROWS for n in range(10)}
    | {"set/data.yaml": "names: [crack, chip]\ntrain: images\n"}
)
INVALID_FILES = {
    "set/labels/1.txt": ROWS + "0 .5 .5 0 0\n2 .5 .5 .1 .1\n",
    "set/labels/2.txt": "0 20 10 4 4",
    "set/labels/lost\x1b.txt": ROWS,
    "set/images/3.png": b"junk",
}


def wait_for_stable_timestamps(root):
    """Return the data set's path once its files are older than a clock tick. Newer files are not cached."""
    time.sleep(0.03)
    return root / "set"


def test_check_reports_a_clean_data_set(write_files):
    root = write_files(CLEAN)
    report = json.loads(run_cli("data", "check", root / "set", "--json", "--sheet", root / "sheet.png").stdout)
    assert (report["images"], report["boxes"], report["classes"]) == (10, 20, ["crack", "chip"])
    assert (report["splits"], report["problems"]) == ({"train": 6, "val": 2, "test": 2}, [])
    assert report["class_counts"]["chip"] == report["splits"]
    tile = np.asarray(Image.open(report["sheet"]), int)[6:134, 6:262]  # the first black image, 256 by 128
    assert (tile[64, 64:66].max(), tile[64, 100:180].max()) == (pytest.approx(250, abs=30), pytest.approx(0, abs=30))


def test_every_problem_is_listed(write_files):
    data_path = write_files(CLEAN | INVALID_FILES) / "set"
    process = run_cli("data", "check", data_path, "--json", exit_code=2)
    problems = json.loads(process.stdout)["problems"]
    assert [(problem["file"], problem["line"], problem["stops"]) for problem in problems] == [
        ("labels/lost\\x1b.txt", None, True),
        ("labels/1.txt", 4, True),
        ("labels/2.txt", 1, True),
        ("images/3.png", None, True),
        ("labels/1.txt", 3, False),
    ]
    with pytest.raises(InputError) as error:
        read_dataset(data_path)
    assert process.stderr == f"Error: {error.value}\n"
    text = run_cli("data", "check", data_path, exit_code=2).stdout
    assert "  labels/1.txt, line 4: class id 2 is not one of the named classes" in text
    assert "Boxes with no area inside their image, skipped: 1\n  labels/1.txt, line 3\n" in text


def test_repeated_check_is_served_from_the_cache(write_files, monkeypatch):
    data_path = wait_for_stable_timestamps(write_files(CLEAN))
    first = check_data(data_path)
    monkeypatch.delattr(reader, "scan_dataset")
    assert check_data(data_path) == first


def test_problem_notes_are_cached_but_are_not_in_the_json(write_files, monkeypatch):
    data_path = wait_for_stable_timestamps(write_files(CLEAN | {"set/images/none.png": 77}))
    first = check_data(data_path)
    assert first.problem_notes == ("Images with no label file, taken as background: 1 (images/none.png).",)
    assert "problem_notes" not in first.model_dump()
    monkeypatch.delattr(reader, "scan_dataset")
    assert check_data(data_path).problem_notes == first.problem_notes


def test_only_changed_images_are_opened_again(write_files, monkeypatch):
    data_path = wait_for_stable_timestamps(write_files(CLEAN))
    read_dataset(data_path)
    opened_names = []
    read_header = reader.read_header

    def record_read_header(path, content):
        opened_names.append(path.name)
        return read_header(path, content)

    monkeypatch.setattr(reader, "read_header", record_read_header)
    write_files({"set/images/4.png": 44})
    read_dataset(data_path)
    assert opened_names == ["4.png"]


@pytest.mark.parametrize(
    "change",
    [
        {"set/labels/0.txt": ROWS.replace("1 .25", "0 .25")},
        {"set/images/0.png": 1},
        {"set/images/new.png": 77},
        {"set/later/a.png": 77},
    ],
)
def test_repeated_check_sees_a_change_with_a_restored_mtime(write_files, change):
    data_path = wait_for_stable_timestamps(
        write_files(CLEAN | {"set/data.yaml": CLEAN["set/data.yaml"] + "val: later"})
    )
    first = check_data(data_path / "data.yaml")
    mtimes = {path: path.stat().st_mtime_ns for path in data_path.rglob("*")}
    write_files(change)
    for path, mtime in mtimes.items():
        if path.is_dir() or path.stem == "0":
            os.utime(path, ns=(mtime, mtime))
    assert check_data(data_path / "data.yaml").model_dump(exclude={"sheet"}) != first.model_dump(exclude={"sheet"})


def test_checking_needs_no_heavy_library(write_files):
    code = "import sys, ghostgraft.api.data as api; api.check_data(sys.argv[1]); print(*sys.modules)"
    data_path = wait_for_stable_timestamps(write_files(CLEAN))
    first, repeat = (
        subprocess.check_output([sys.executable, "-c", code, data_path], text=True).split() for _ in range(2)
    )
    assert not {"torch", "ray", "ultralytics", "cv2"} & set(first)
    assert "PIL.Image" in set(first) - set(repeat)


def test_copy_is_portable_and_reads_like_the_original(write_files):
    root = write_files(
        CLEAN | {"set/images/more/0.png": 20, "set/labels/more/0.txt": ROWS + ROWS, "set/images/none.png": 21}
    )
    noise = np.random.default_rng(0).integers(0, 2**16, (20, 40), np.uint16)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(noise).save(root / "set/images/1.png", exif=exif)
    run_cli("data", "prepare", root / "set", "--out", root / "copy")
    original = read_dataset(root / "set")
    copy = read_dataset(root / "copy")
    assert (check_data(root / "copy").problems, copy.classes) == ((), original.classes)

    def list_contents(samples):
        return sorted(
            (read_pixels(sample.path).tobytes(), sample.boxes.round(6).tolist(), list(sample.classes))
            for sample in samples
        )

    assert list(map(list_contents, copy.splits.values())) == list(map(list_contents, original.splits.values()))
    with Image.open(next((root / "copy").rglob("1.png"))) as image:
        assert (image.mode, image.size, dict(image.getexif())) == ("RGB", (20, 40), {})


@pytest.mark.parametrize(
    ("change", "output_name", "message"),
    [
        ({}, "set/copy", "is inside"),
        ({"copy/mine.txt": "x"}, "copy", "exists already"),
        (INVALID_FILES, "copy", "3 more"),
    ],
)
def test_rejected_copy_writes_nothing(write_files, change, output_name, message):
    root = write_files(CLEAN | change)
    before = set(root.rglob("*"))
    with pytest.raises(InputError, match=message):
        prepare_data(root / "set", root / output_name)
    assert set(root.rglob("*")) == before


@pytest.fixture
def ring_root(write_files):
    """A dark ring with a labelled pale spot. The last photo's spot lies far from its ring."""
    root = write_files({"set/classes.txt": "spot"})
    for index in range(4):
        photo = Image.new("RGB", (200, 100), (200, 200, 200))
        x = 10 if index == 3 else 103 + index
        y = 48
        ImageDraw.Draw(photo).ellipse((100 + index, 15, 170 + index, 85), outline=(20 + index,) * 3, width=12)
        ImageDraw.Draw(photo).rectangle((x, y, x + 3, y + 3), "white")
        photo.save(root / f"set/{index}.png")
        write_files({f"set/{index}.txt": f"0 {(x + 2) / 200} {(y + 2) / 100} {4 / 200} {4 / 100}"})
    return root


def test_labels_move_with_the_ring_crop(ring_root):
    notes = prepare_data(ring_root / "set", ring_root / "copy", preprocess="ring").notes
    assert "Crops that were widened to hold a box: 1 (3.png)." in notes
    copy = read_dataset(ring_root / "copy")
    for sample in copy.samples:
        rows, columns = np.nonzero(read_pixels(sample.path)[..., 0] == 0)  # white, inverted
        spot = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert (sample.boxes[0] * ([sample.width, sample.height] * 2)).round().tolist() == spot
        assert sample.height < 90

    def load_sorted_pixels(dataset):
        splits = load_splits(apply_preprocessing(dataset, "ring"), 64, 8)
        return sorted(image.tobytes() for images in vars(splits).values() for image in images.pixels[:])

    assert load_sorted_pixels(copy) == load_sorted_pixels(read_dataset(ring_root / "set"))


def test_photos_with_no_labels_can_be_preprocessed(ring_root):
    for file in (ring_root / "set").glob("*.txt"):
        file.unlink()
    report = prepare_data(ring_root / "set", ring_root / "copy", preprocess="ring")
    assert (report.usable, len(list((ring_root / "copy").rglob("*.png")))) == (False, 4)


def test_names_outside_a_windows_code_page_are_printed_and_json_stays_utf_8(write_files):
    files = {f"{index}.png": index for index in range(3)} | {f"{index}.txt": "0 .5 .5 .5 .5" for index in range(3)}
    root = write_files(files | {"classes.txt": "裂纹"})
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert r"\u88c2" in run_cli("data", "check", root, env=environment).stdout
    assert json.loads(run_cli("data", "check", root, "--json", env=environment).stdout)["classes"] == ["裂纹"]


def test_what_a_c_library_prints_stays_out_of_the_json(tmp_path):
    script = "import atexit, ctypes; atexit.register(ctypes.CDLL(None).printf, b'chatter'); import ghostgraft.__main__"
    process = subprocess.run([sys.executable, "-c", script, "data", "check", tmp_path, "--json"], capture_output=True)
    assert json.loads(process.stdout)["usable"] is False
    assert b"chatter" in process.stderr
