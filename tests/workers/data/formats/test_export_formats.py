"""Darknet's obj.data, NDJSON, CVAT and Label Studio, and YOLO sets with an incomplete or pasted data.yaml."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ghostgraft.api.data import check_data, prepare_data
from ghostgraft.errors import InputError
from ghostgraft.workers.data import read_dataset

CASES = Path(__file__).resolve().parents[4].parent / "shared" / "cases" / "datasets"
SPLITS = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
BOX = [0.25, 0.25, 0.75, 0.5]
IMAGES = {f"images/{index}.png": index for index in range(8)}
YOLO = IMAGES | {f"labels/{index}.txt": "0 .5 .375 .5 .25" for index in range(8)}
SPLIT_IMAGES = {f"images/{split}/{index}.png": index for index, split in enumerate(SPLITS)}
CVAT_BOX = '<box label="a" xtl="10" ytl="5" xbr="30" ybr="10"/>'
REGION = {"x": 25, "y": 25, "width": 50, "height": 25, "rectanglelabels": ["a"]}


def make_darknet(config="train = data/a.txt\nvalid=data/b.txt # held out\nnames = data/obj.names", name="obj.data"):
    paths = [f"C:\\darknet\\data\\obj\\{index}.png\r\n" for index in range(8)]
    return YOLO | {name: config, "obj.names": "a", "a.txt": "".join(paths[:4]), "b.txt": "".join(paths[4:])}


def make_ndjson(header=(), **fields):
    records = [{"type": "dataset", "path": ".", "class_names": {"0": "a"}} | dict(header)] + [
        {"file": f"{index}.png", "split": split, "annotations": {"boxes": [[0, 0.5, 0.375, 0.5, 0.25]]}} | fields
        for index, split in enumerate(SPLITS)
    ]
    return SPLIT_IMAGES | {"set.ndjson": "\n".join(map(json.dumps, records))}


def make_cvat(shapes=CVAT_BOX, subsets=SPLITS):
    images = "".join(
        f'\n<image name="{index}.png" subset="{subset.title()}" width="40" height="20">{shapes}</image>'
        for index, subset in enumerate(subsets)
    )
    meta = "<meta><project><labels><label><name>a</name></label></labels></project></meta>"
    return SPLIT_IMAGES | {"annotations.xml": f"<annotations>{meta}{images}</annotations>"}


def make_annotation(region=REGION, **fields):
    return {"result": [{"original_width": 40, "original_height": 20, "value": region}]} | fields


def make_label_studio(*annotations, url="/data/upload/1/0123abcd-{}.png", minimal=False):
    annotations = annotations or [make_annotation()]
    tasks = [
        {"id": index, "image": url.format(index), "label": [REGION]}
        if minimal
        else {"id": index, "data": {"photo": url.format(index)}, "annotations": annotations}
        for index in range(8)
    ]
    return SPLIT_IMAGES | {"project.json": "[\n" + ",\n".join(map(json.dumps, tasks)) + "]"}


OTHER_REGION = REGION | {"x": 0}
EQUIVALENT = {
    "obj.data": (make_darknet(), "obj.data"),
    "obj.data by its class file": (make_darknet(), "obj.names"),
    "obj.data in cfg": (make_darknet(name="cfg/parts.data"), "cfg/parts.data"),
    "ndjson": (make_ndjson(), "set.ndjson"),
    "ndjson with downloaded images": (make_ndjson({"path": None}, url="https://example.invalid/a.png"), "set.ndjson"),
    "ndjson polygons": (
        make_ndjson({"task": "segment"}, annotations={"segments": [[0, 0.25, 0.25, 0.75, 0.3, 0.5, 0.5]]}),
        "set.ndjson",
    ),
    "cvat": (make_cvat(CVAT_BOX + '<tag label="b"/><points label="a" points="1,1"/>'), "annotations.xml"),
    "cvat without subsets": (make_cvat(subsets=["default"] * 8), "annotations.xml"),
    "cvat polygon": (make_cvat('<polygon label="a" points="10,5;30,7;20,10"/>'), "annotations.xml"),
    "cvat ellipse": (
        make_cvat('<ellipse label="a" cx="20" cy="7.5" rx="2.5" ry="10" rotation="90"/>'),
        "annotations.xml",
    ),
    "cvat mask": (make_cvat('<mask label="a" rle="0" left="10" top="5" width="20" height="5"/>'), "annotations.xml"),
    "cvat rotation": (
        make_cvat('<box label="a" xtl="17.5" ytl="-2.5" xbr="22.5" ybr="17.5" rotation="90"/>'),
        "annotations.xml",
    ),
    "label studio": (make_label_studio(), "project.json"),
    "label studio minimal": (make_label_studio(minimal=True), "project.json"),
    "label studio local storage": (make_label_studio(url="/data/local-files/?d=my%20set%2F{}.png"), "project.json"),
    "label studio rotation": (
        make_label_studio(make_annotation(REGION | {"x": 75, "width": 12.5, "height": 100, "rotation": 90})),
        "project.json",
    ),
    "label studio polygon": (
        make_label_studio(make_annotation({"points": [[25, 25], [75, 30], [50, 50]], "polygonlabels": ["a"]})),
        "project.json",
    ),
    "label studio ellipse": (
        make_label_studio(
            make_annotation({"x": 50, "y": 37.5, "radiusX": 25, "radiusY": 12.5, "ellipselabels": ["a"]})
        ),
        "project.json",
    ),
    "label studio latest": (
        make_label_studio(
            make_annotation(OTHER_REGION), make_annotation(), make_annotation(OTHER_REGION, was_cancelled=True)
        ),
        "project.json",
    ),
    "label studio ground truth": (
        make_label_studio(make_annotation(ground_truth=True), make_annotation(OTHER_REGION)),
        "project.json",
    ),
    "yaml without train": (
        make_darknet()
        | {
            "data.yaml": "names: [a]",
            "train.txt": "0.png\n1.png\n2.png\n3.png",
            "val.txt": "4.png\n5.png\n6.png\n7.png",
        },
        "data.yaml",
    ),
    "unicode spaces": (
        YOLO
        | {"a.txt": "\n".join(list(IMAGES)[:4]), "b.txt": "\n".join(list(IMAGES)[4:])}
        | {"data.yaml": "train:\u00a0a.txt\u00a0# note\r\nval\u202f:\u3000b.txt\r\nnames:\r\n\u00a0\u00a0-\u00a0a"},
        "data.yaml",
    ),
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_format_is_read_by_directory_and_by_file(write_files, name):
    files, main_file = EQUIVALENT[name]
    root = write_files(files)
    dataset = read_dataset(root)
    assert read_dataset(root / main_file).fingerprint == dataset.fingerprint
    assert (dataset.classes, dataset.has_held_out_split) == (("a",), True)
    assert sorted(sample.path.stem for sample in dataset.train) == list("0123")
    assert (len(dataset.val), len(dataset.test)) == (2, 2)
    np.testing.assert_allclose([sample.boxes for sample in dataset.samples], [[BOX]] * 8, atol=1e-6)


@pytest.mark.parametrize(
    ("files", "main_file", "message"),
    [
        (make_darknet("names = obj.names\ntrain = absent.txt"), "obj.data", "line 2: 'train' names absent.txt"),
        (make_darknet() | {"b.txt": "\nabsent.png"}, "", "b.txt, line 2: there is no image absent.png"),
        (make_darknet() | {"other.data": "train = b.txt"}, "", "obj.data and other.data both describe"),
        (
            make_ndjson(file="x.png", url="https://example.invalid/x.png"),
            "",
            "line 2: the image x.png is only given by its 'url'",
        ),
        (make_ndjson({"task": "pose"}), "", "set.ndjson, line 1: 'task' is pose"),
        (make_ndjson({"class_names": {"1": "a"}}), "", "line 1: the ids in 'class_names' must be 0 to 0"),
        (make_ndjson(annotations={"boxes": [[3, 0.5, 0.5, 0.1, 0.1]]}), "", "line 2: class id 3 is not"),
        (make_ndjson(split=None), "", "line 2: an image record needs"),
        (IMAGES | {"set.ndjson": '{"class_names": {"0": "a"}}\n{"file"'}, "", "line 2: not valid JSON"),
        (make_cvat('<box label="a" xtl="1"/>'), "", "annotations.xml, line 2: <box> has no 'ytl'"),
        (make_cvat(subsets=[*SPLITS, "test"]), "", "line 10: there is no image Test/8.png"),
        (
            IMAGES | {"a.xml": "<annotations>\n<track/></annotations>"},
            "",
            "a.xml, line 2: <track> belongs to 'CVAT for video'",
        ),
        (make_label_studio(url="{}x.png"), "", "project.json, line 2, task 0: there is no image 0x.png"),
        (make_label_studio(make_annotation(REGION | {"x": 400})), "", "line 2, task 0: 400 is outside 0 to 100"),
        (IMAGES | {"a.json": '[\n{"rectanglelabels": }]'}, "", "a.json, line 2: not valid JSON"),
        (YOLO | {"data.yaml": "names: [a]\nval: images"}, "", "has no 'train' key"),
    ],
)
def test_error_names_the_file_line_and_cause(write_files, files, main_file, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_dataset(write_files(files) / main_file)


def test_obj_data_without_its_lists_falls_back_to_the_directory(write_files):
    dataset = read_dataset(write_files(make_darknet("train = data/train.txt")))
    assert (len(dataset.samples), dataset.has_held_out_split) == (8, False)
    assert "training list does not exist, ignored: 1 (obj.data, line 1)" in dataset.notes[0]


def test_skipped_label_studio_task_is_not_background(write_files):
    files = make_label_studio()
    tasks = json.loads(files["project.json"])
    tasks[0]["annotations"][0]["was_cancelled"] = True
    tasks[1]["annotations"][0]["result"] = []
    train = read_dataset(write_files(files | {"project.json": json.dumps(tasks)})).train
    assert {sample.path.stem: len(sample.boxes) for sample in train} == {"1": 0, "2": 1, "3": 1}


def test_export_directory_named_like_a_label_directory_is_the_root(write_files):
    root = write_files(
        {f"labelled/{name}": content for name, content in make_label_studio().items()} | {"other/0.png": 20}
    )
    assert read_dataset(root / "labelled" / "project.json").notes == read_dataset(root / "labelled").notes


def test_no_break_space_inside_a_class_name_is_kept(write_files):
    assert read_dataset(write_files(YOLO | {"data.yaml": "names:\u00a0[a\u00a0b]"})).classes == ("a\u00a0b",)


@pytest.mark.parametrize(
    "run",
    [
        {"project/first/args.yaml": "task: detect\nepochs: 3", "project/first/results.png": 20},
        {"runs/detect/predict2/0.png": 20, "runs/detect/predict2/labels/0.txt": "0 .5 .5 .1 .1"},
        {"yolov5/runs/val/exp/curve.png": 20},
    ],
)
def test_run_outputs_beside_the_data_are_ignored(write_files, run):
    root = write_files({f"set/{name}": content for name, content in (YOLO | {"classes.txt": "a"}).items()} | run)
    assert read_dataset(root).fingerprint == read_dataset(root / "set").fingerprint


@pytest.mark.skipif(not CASES.is_dir(), reason="the example data sets are not in ../shared/cases/datasets")
@pytest.mark.parametrize(
    ("name", "main_file", "counts"),
    [
        ("darknet-obj-data", "obj.data", [6, 3, 3]),
        ("ndjson", "arrows.ndjson", [6, 3, 3]),
        ("runs-beside-data", "dataset/classes.txt", [8, 2, 2]),
        ("yaml-without-train", "data.yaml", [8, 2, 2]),
        ("nbsp-in-yaml", "data.yaml", [6, 3, 3]),
        ("cvat-xml", "annotations.xml", [8, 2, 2]),
        ("label-studio-json", "project-1.json", [8, 2, 2]),
    ],
)
def test_example_data_sets_have_the_same_boxes(tmp_path, name, main_file, counts):
    def index_boxes(path):
        dataset = read_dataset(path)
        return {
            (sample.digest, dataset.classes[index], *np.round(box * 64, 2).tolist())
            for sample in dataset.samples
            for index, box in zip(sample.classes, sample.boxes, strict=True)
        }

    for path in (CASES / name, CASES / name / main_file):
        report = check_data(path)
        assert (report.usable, report.images, report.boxes, list(report.splits.values())) == (True, 12, 24, counts)
    prepare_data(CASES / name, tmp_path / "copy")
    assert index_boxes(tmp_path / "copy") == index_boxes(CASES / "runs-beside-data" / "dataset")
