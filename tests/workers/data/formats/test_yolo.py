import re
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ghostgraft.errors import InputError
from ghostgraft.workers.data import read_dataset

PATHS = "train: images/train\nval: images/val\ntest: images/test\n"
NAMES = "names: [crack, chip]\n"
ROWS = "0 0.5 0.5 0.5 0.25\n1 0.25 0.25 0.25 0.5\n"
BOXES = [[0.25, 0.375, 0.75, 0.625], [0.125, 0.0, 0.375, 0.5]]
LABEL = "labels/train/a0.txt"
ALIAS_BOMB = "a: &a [" + "x, " * 2100 + "]\nb: [" + "*a, " * 2100 + "]"
FAST_SETTINGS = settings(
    derandomize=True, max_examples=60, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def make_layout(image="images/{}/a{}.png", label="labels/{}/a{}.txt", splits=("train", "val", "test")):
    files = {}
    for index, split in enumerate(splits):
        files |= {image.format(split, index): index, label.format(split, index): ROWS}
    return files


CLEAN = make_layout() | {"data.yaml": PATHS + NAMES}
ROBOFLOW = make_layout("{}/images/a{}.png", "{}/labels/a{}.txt", ("train", "valid", "test"))
EQUIVALENT = {
    "path key": make_layout("x/images/{}/a{}.png", "x/labels/{}/a{}.txt") | {"data.yaml": "path: x\n" + PATHS + NAMES},
    "yaml elsewhere": make_layout() | {"config/set.yml": "path: ..\n" + PATHS + NAMES},
    "stale path key": CLEAN | {"data.yaml": "path: /nowhere/set\n" + PATHS + NAMES},
    "stale absolute": CLEAN | {"data.yaml": PATHS.replace("images", "/nowhere/set/images") + NAMES},
    "windows": CLEAN | {"data.yaml": PATHS.replace("images/", "C:\\My sets\\images\\") + NAMES},
    "roboflow": ROBOFLOW
    | {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + NAMES},
    "split directories": ROBOFLOW | {"data.yaml": "train: train\nvalid: valid\ntest: [test]\n" + NAMES},
    "list file": CLEAN
    | {"data.yaml": PATHS.replace("images/val", "val.txt") + NAMES, "val.txt": "\ufeff.\\images\\val\\a1.png\r\n\r\n"},
    "names map": CLEAN | {"data.yaml": "\ufeff" + PATHS + "nc: 2\r\nnames:\r\n  1: chip\r\n  0: crack\r\n"},
    "repeated key": CLEAN | {"data.yaml": "train: absent\n" + PATHS + NAMES},
    "deep metadata": CLEAN | {"data.yaml": PATHS + NAMES + "meta: " + "[" * 30 + "]" * 30},
    "upper case": make_layout("Images/{}/ü {}.PNG", "Labels/{}/ü {}.TXT")
    | {"data.yaml": PATHS.replace("im", "Im") + NAMES},
    "beside": make_layout("images/{}/a{}.png", "images/{}/a{}.txt")
    | {"data.yaml": PATHS + NAMES, "images/val/README.txt": "Taken in 2020.\n"},
    "bare": ROBOFLOW | {"classes.txt": "crack\r\nchip\r\n\r\n"},
    "nested": {f"set/{name}": content for name, content in CLEAN.items()} | {"__MACOSX/set/data.yaml": b"\0"},
    "unrelated files": CLEAN
    | dict.fromkeys(("images/val/._a1.png", "labels/val/._a1.txt", "labels/val.cache", "images/val/Thumbs.db"), b"\xff")
    | {"labels/val/classes.txt": "crack\nchip\n", "hyp.yaml": "lr0: 0.01\n"},
    "valid for val": make_layout(splits=("train", "valid", "test")) | {"data.yaml": PATHS + NAMES},
    "valid labels": make_layout(label="labels/{}/a{}.txt", splits=("train", "val", "test"))
    | {"data.yaml": PATHS.replace("/val", "/Valid").replace("val:", "Val:") + NAMES},
    "all upper case": make_layout("IMAGES/{}/A{}.PNG", "LABELS/{}/a{}.TXT", ("TRAIN", "VAL", "TEST"))
    | {"DATA.YAML": PATHS + NAMES},
    "quoted backslashes": CLEAN | {"data.yaml": re.sub(r"images/(\w+)", r'"C:\\Users\\images\\\1"', PATHS) + NAMES},
    "tabs": CLEAN | {"data.yaml": PATHS.replace(" ", "\t") + "names:\n\t- crack\n\t- chip\n"},
    "composed names": make_layout("images/{}/u\u0308{}.png", "labels/{}/\u00fc{}.txt") | {"data.yaml": PATHS + NAMES},
    "whole name": make_layout(label="labels/{}/a{}.png.txt") | {"data.yaml": PATHS + NAMES},
    "labels inside": make_layout(label="images/{}/txt/a{}.txt") | {"data.yaml": PATHS + NAMES},
    "labels above": make_layout("{}/photos/a{}.png", "{}/a{}.txt") | {"classes.txt": "crack\nchip"},
    "labels mirrored": make_layout("images/{0}/a.png", "annotations/{0}/a.txt") | {"data.yaml": PATHS + NAMES},
    "labels flat": make_layout(label="labels/a{1}.txt") | {"data.yaml": PATHS + NAMES},
    "named directories": make_layout("{}_img/a{}.png", "{}_txt/a{}.txt") | {"classes.txt": "crack\nchip"},
    "darknet": make_layout("obj/a{1}.png", "obj/a{1}.txt")
    | {"obj.names": "crack\nchip", "train.txt": "data/obj/a0.png", "valid.txt": "obj\\a1.png", "test.txt": "a2.png"},
    "wrapped": {f"test/{name}": content for name, content in ROBOFLOW.items()} | {"classes.txt": "crack\nchip"},
    "runs inside": ROBOFLOW
    | {"classes.txt": "crack\nchip", "test.txt": "Ask Kim.", "runs/train/args.yaml": "", "runs/train/batch.png": 9}
    | {"runs/train/weights/best.pt": b""},
    "notebooks": CLEAN
    | {"train.ipynb": "{}", "README.md": "#", "images/val/.ipynb_checkpoints/a1.png": 9, "images/.DS_Store": b"\0"},
    "typed": CLEAN | {LABEL: "\ufeff0.0\t.5  0.5 5e-1 0.25 \r\n\r\n 1.0 0.25 0.25 0.25 0.5"},
    "repeated row": CLEAN | {LABEL: ROWS + ROWS},
    "polygon": CLEAN | {LABEL: "0 0.25 0.375 0.75 0.5 0.5 0.625\n1 0.25 0.25 0.25 0.5\n"},
    "over the edge": CLEAN | {LABEL: "0 0.5 0.5 0.5 0.25\n1 0.25 0.1875 0.25 0.625\n"},
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_layouts_read_like_the_clean_set(write_files, name):
    clean = read_dataset(write_files({f"clean/{path}": content for path, content in CLEAN.items()}) / "clean/data.yaml")
    dataset = read_dataset(
        write_files({f"other/{path}": content for path, content in EQUIVALENT[name].items()}) / "other"
    )
    assert clean.notes[:-1] == ()
    assert dataset.classes == ("crack", "chip")
    for (sample,) in (dataset.train, dataset.val, dataset.test):
        assert (sample.width, sample.height) == (40, 20)
        assert (sample.boxes.tolist(), sample.boxes.dtype) == (BOXES, np.float32)
        assert (sample.classes.tolist(), sample.classes.dtype) == ([0, 1], np.int64)
    assert dataset.fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({LABEL: "\n2 .5 .5 .1 .1"}, "a0.txt, line 2: class id 2 is not one of the named classes, 0 to 1"),
        ({LABEL: "-1 .5 .5 .1 .1"}, "line 1: class id -1"),
        ({LABEL: "0.5 .5 .5 .1 .1"}, "line 1: class id 0.5"),
        ({LABEL: "0 20 10 4 4"}, "line 1: 20 is outside 0 to 1"),
        ({LABEL: "0 nan .5 .1 .1"}, "line 1: 'nan' is not a finite number"),
        ({LABEL: "0 0,5 0,5 0,1 0,1"}, "line 1: '0,5' is not a finite number"),
        ({LABEL: "0 .5 .5 -.1 .1"}, "line 1: the box has a negative"),
        ({LABEL: "0 .5 .5 .1"}, "line 1: expected 'class x y width height'"),
        ({LABEL: "0 .5 .5 .1 .1 .9"}, "line 1: expected 'class x y width height'"),
        ({LABEL: ROWS.encode("utf-16")}, "a0.txt, line 1: not UTF-8"),
        ({LABEL: ""}, "the training split has no boxes"),
        ({"labels/val/a1.txt": ""}, "the validation split has no boxes"),
        ({"labels/val/lost.txt": "\ufeff" + ROWS}, "lost.txt: no image of this name"),
        (
            {"images/val/b.png": 9, "labels/val/b.xml": "<bndbox>"},
            "b.xml: labels images/val/b.png, but the data set is YOLO",
        ),
        (
            {
                "data.yaml": PATHS.replace("images/test", "x/images") + NAMES,
                "x/images/.keep": "",
                "x/labels/a.txt": ROWS,
            },
            "x/labels/a.txt: no image of this name in x/images",
        ),
        ({"images/val/a1.png": b"junk"}, "a1.png: not a readable image"),
        ({"data.yaml": PATHS}, "no 'names' key"),
        ({"data.yaml": NAMES + "train: gone"}, "'train' names gone, which does not exist"),
        ({"data.yaml": NAMES + "train: labels"}, "'train' names labels, which holds no images"),
        ({"data.yaml": NAMES + "train: l.txt", "l.txt": "\ngone.png"}, "l.txt, line 2: there is no image gone.png"),
        ({"data.yaml": NAMES + "train: a: b"}, "data.yaml, line 2: not valid YAML"),
        ({"data.yaml": PATHS + NAMES + ALIAS_BOMB}, "data.yaml: it holds more than 4,194,304 values"),
        ({"data.yaml": PATHS + NAMES + "nc: 3"}, "'nc' is 3, but 'names' lists 2"),
        ({"data.yaml": PATHS + NAMES + "kpt_shape: [2, 2]"}, "pose data set"),
        ({"data.yaml": PATHS + "names: {1: a, 2: b}"}, "must be 0 to 1, but are 1, 2"),
        ({"data.yaml": PATHS + "names: [a, a]"}, "more than one class is named 'a'"),
        ({"data.yaml": PATHS + "names: a, b"}, "'names' must be a list"),
    ],
)
def test_error_names_the_file_line_and_cause(write_files, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_dataset(write_files(CLEAN | change))


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({}, "gone", "no such file or directory"),
        ({}, ".", "it holds no images"),
        ({"set.zip": b"PK"}, "set.zip", "not a readable zip"),
        ({"set.zip": b"PK"}, ".", "To read set.zip, give its path"),
        ({"set.tar": b""}, "set.tar", "not a data set"),
        ({"a.png": 0}, ".", "it holds images, but no labels"),
        ({"a.png": 0, "via.json": "{}"}, ".", "via.json: not a supported label format"),
        ({"a.png": 0, "a.json": '{\n"shapes'}, ".", "a.json, line 2: not valid JSON"),
        (make_layout(), ".", "holds YOLO labels, but nothing names the classes"),
        (
            {"a/0.png": 0, "b/0.png": 1, "labels/0.txt": ROWS, "classes.txt": "x\ny"},
            ".",
            "matches both a/0.png and b/0",
        ),
        ({"a/data.yaml": NAMES, "b/data.yaml": NAMES}, ".", "both describe a data set"),
        ({"classes.txt": "crack"}, ".", "the training split has no images"),
        (make_layout() | {"classes.txt": "crack\nchip\n\nwear"}, ".", "class 2 has no name"),
        ({"a/classes.txt": "x\ny", "b/classes.txt": "y\nx"}, ".", "names other classes"),
    ],
)
def test_path_that_is_not_one_data_set_is_rejected(write_files, files, path, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_files(files) / path)


def test_roboflow_paths_do_not_reach_an_export_in_the_parent_directory(write_files):
    inner_files = {f"set/train/images/{n}.png": n for n in range(5, 9)} | {
        f"set/train/labels/{n}.txt": ROWS for n in range(5, 9)
    }
    root = write_files(ROBOFLOW | inner_files | {"set/data.yaml": EQUIVALENT["roboflow"]["data.yaml"]})
    assert sorted(sample.path.stem for sample in read_dataset(root / "set").samples) == ["5", "6", "7", "8"]


def test_unlabelled_images_match_neither_predictions_nor_another_split(write_files):
    files = make_layout("images/{0}/a.png", "labels/{0}/a.txt") | {"data.yaml": PATHS + NAMES}
    files["predicted/val/a.txt"] = files.pop("labels/val/a.txt")
    with pytest.raises(InputError, match="the validation split has no boxes"):
        read_dataset(write_files(files))


def test_matched_label_file_is_not_reused_for_a_name_in_another_case(write_files):
    dataset = read_dataset(write_files(CLEAN | {"images/train/A0.png": 9}))
    assert {sample.path.name: len(sample.boxes) for sample in dataset.train} == {"a0.png": 2, "A0.png": 0}


def test_nc_without_names_generates_class_names(write_files):
    assert read_dataset(write_files(CLEAN | {"data.yaml": PATHS + "nc: 2"})).classes == ("class_0", "class_1")


def test_data_yaml_may_exceed_the_limits_of_a_config_file(write_files):
    names = "".join(f"  {index}: class {index}\n" for index in range(10_000))
    assert len(read_dataset(write_files(CLEAN | {"data.yaml": f"{PATHS}names:\n{names}"})).classes) == 10_000


def test_names_stay_text(write_files):
    dataset = read_dataset(write_files(CLEAN | {"data.yaml": PATHS + "names: [no, on, 01, null]"}))
    assert dataset.classes == ("no", "on", "01", "null")


def test_notes_are_aggregated(write_files):
    change = {"images/train/b.png": 7, "images/train/c.png": 8, LABEL: ROWS + "0 .5 .5 0 .1\n1 1 .5 .2 .2\n" + ROWS}
    dataset = read_dataset(write_files(CLEAN | change))
    assert dataset.notes[:-1] == (
        "Boxes with no area inside their image, skipped: 1 (labels/train/a0.txt, line 3).",
        "Boxes over the edge of their image, clipped: 1 (labels/train/a0.txt, line 4).",
        "Boxes that repeat another, skipped: 2 (first: labels/train/a0.txt, line 5).",
        "Images with no label file, taken as background: 2 (first: images/train/b.png).",
    )
    assert sorted(sample.boxes.shape for sample in dataset.train) == [(0, 4), (0, 4), (3, 4)]


def test_a_list_may_name_only_some_images(write_files):
    config = PATHS.replace("images/train", "l.txt") + NAMES
    extra = {"data.yaml": config, "l.txt": "images/train/a0.png", "images/train/b.png": 9, "labels/train/b.txt": ROWS}
    assert [sample.path.name for sample in read_dataset(write_files(CLEAN | extra)).train] == ["a0.png"]


def test_linked_images_keep_their_labels(write_files):
    root = write_files(CLEAN)
    shutil.move(root / "images", root / "store")
    (root / "images").symlink_to("store")
    (root / "store/train/loop").symlink_to(".")
    assert [sample.boxes.tolist() for sample in read_dataset(root).train] == [BOXES]


def test_nothing_is_written_or_downloaded(write_files, tmp_path):
    config = f"train: images/train\nval: gone\ntest: [images/val, images/test]\ndownload: touch {tmp_path}/x\n"
    root = write_files(CLEAN | {"data.yaml": config + NAMES})
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    assert read_dataset(root).notes[0].endswith("have no images, ignored: 1 (data.yaml, line 2, val: gone).")
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


@pytest.mark.parametrize(
    "change",
    [
        {"images/val/a1.png": 9},
        {LABEL: ROWS.replace("0.25\n", "0.26\n")},
        {"data.yaml": PATHS + "names: [chip, crack]"},
        {"data.yaml": "train: images/train\nval: images/test\ntest: images/val\n" + NAMES},
    ],
)
def test_fingerprint_follows_content(write_files, change):
    assert read_dataset(write_files(CLEAN)).fingerprint != read_dataset(write_files(change)).fingerprint


def test_map_classes_renumbers_a_copy(write_files):
    dataset = read_dataset(write_files(CLEAN | {"data.yaml": PATHS + "names: [a, b, c]"}))
    mapped = dataset.map_classes(["c", "a", "b"], {"c": 0, "a": 1, "b": 2})
    assert (mapped.classes, mapped.fingerprint) == (("c", "a", "b"), dataset.fingerprint)
    assert [split[0].classes.tolist() for split in (mapped.train, mapped.val, mapped.test)] == [[1, 2]] * 3
    assert dataset.train[0].classes.tolist() == [0, 1]


SORTED_COORDINATES = st.lists(st.integers(0, 64), min_size=2, max_size=2, unique=True).map(
    lambda pair: sorted(v / 64 for v in pair)
)


@FAST_SETTINGS
@given(
    st.integers(0, 1),
    SORTED_COORDINATES,
    SORTED_COORDINATES,
    st.sampled_from([" ", "\t", "  "]),
    st.sampled_from(["", "\n", "\r\n\r\n"]),
)
def test_a_written_box_reads_back(write_files, class_id, xs, ys, separator, end):
    row = separator.join(map(str, (class_id, sum(xs) / 2, sum(ys) / 2, xs[1] - xs[0], ys[1] - ys[0]))) + end
    (sample,) = read_dataset(write_files(CLEAN | {LABEL: row})).train
    assert (sample.classes.tolist(), sample.boxes.tolist()) == ([class_id], [[xs[0], ys[0], xs[1], ys[1]]])


@FAST_SETTINGS
@given(st.lists(st.floats(-1, 2).map(str) | st.text(max_size=3), min_size=3, max_size=6))
def test_any_row_gives_valid_boxes_or_names_its_line(write_files, fields):
    try:
        boxes = read_dataset(write_files(CLEAN | {LABEL: ROWS + " ".join(["0", *fields])})).train[0].boxes
    except InputError as error:
        assert "a0.txt, line " in str(error)
    else:
        assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= 1)).all()
